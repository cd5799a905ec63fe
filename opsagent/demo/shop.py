"""The simulated shop's metrics, logs and alerts, behind the same protocols as real sources."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from functools import lru_cache
from heapq import merge
from itertools import islice
from string import Formatter
from time import gmtime, strftime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from opsagent.analysis.logs.levels import is_kind
from opsagent.demo.simulation import (
    FAULT_HOUR,
    FAULT_MINUTE,
    Effect,
    Flow,
    ScenarioLine,
    ServiceRole,
    SimulatedService,
    Simulation,
    World,
)
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Call
from opsagent.domain.logs import LineFilter, LineRequest, LogLine
from opsagent.domain.signals import Floats
from opsagent.sources.alerts import contiguous_runs, fired_in
from opsagent.sources.in_memory import MAX_POINTS, Column, LocalLogs, TableMetrics, Tally
from opsagent.sources.protocols import Feeds, RuleReading, Samples, Sources
from opsagent.util.units import DAY, MINUTE, Span, Unit, round_step

_MAX_LINES_A_MINUTE = 100_000

_BOUNCE = "Could not deliver receipt {id} to customer{id}@example.com: 550 mailbox unavailable"
_CACHE_MISS = "Price cache miss for product {id}, reading from the database"
_ROUTINE_LINES = {
    "notification-service": ScenarioLine(4, "ERROR", "shop.mail.Sender", _BOUNCE),
    "catalog-service": ScenarioLine(2, "WARN", "shop.catalog.Prices", _CACHE_MISS),
}
_CLIENT_CLOSED = ScenarioLine(
    1.5, "WARN", "shop.web.Errors", "Client closed request {id} before the response"
)
_CHECKPOINT = ScenarioLine(0.2, "LOG", "", "checkpoint complete: wrote {id} buffers")
_NO_WORKER = ScenarioLine(
    240, "ERROR", "shop.gateway.Workers", "Request {id} rejected: all workers busy"
)
_MAX_ERRORS_A_MINUTE = 150  # the logger drops the rest
_QUARTERS = np.arange(0, MINUTE, MINUTE / 4)

_GC_CYCLE_SECONDS = 170
# Each metric's usual level and noise. If a scenario moves one, every application exports it, so
# that merely having the metric does not give the culprit away.
_PLATFORM = {
    "cpu_throttled_ratio": (0.01, 0.4),
    "memory_usage_ratio": (0.5, 0.004),
    "disk_usage_ratio": (0.55, 0.0005),
    "container_restarts": (0, 0),
    "container_oom_events": (0, 0),
}
_NODE = {"node_cpu_usage_ratio": (0.42, 0.05), "node_memory_usage_ratio": (0.6, 0.005)}
_CONSUMER = {"kafka_consumergroup_lag": (40, 0.03)}

SCRAPE_SECONDS = 15
_RETENTION_SECONDS = 4 * DAY
_Strength = Callable[[Floats], Floats]


class _AlertRule(NamedTuple):
    name: str
    above: float
    summary: str
    severity: str = "warning"
    wait: float = 2 * MINUTE  # Prometheus's `for`


_ALERT_RULES = {
    "latency_p99_seconds": _AlertRule("HighLatency", 1, "p99 latency is over 1 s"),
    "error_ratio": _AlertRule("HighErrorRate", 0.05, "over 5% of requests fail", "critical"),
    "pool_usage_ratio": _AlertRule("PoolAlmostFull", 0.9, "over 90% of the connections are in use"),
    "cpu_usage_ratio": _AlertRule("HighCpu", 0.9, "CPU use is over 90%"),
    "memory_usage_ratio": _AlertRule("HighMemory", 0.9, "memory use is over 90% of the limit"),
    "disk_usage_ratio": _AlertRule("DiskAlmostFull", 0.9, "the disk is over 90% full"),
    "kafka_consumergroup_lag": _AlertRule("ConsumerLag", 10_000, "over 10,000 messages wait"),
    "container_restarts": _AlertRule("Restarting", 0, "a container restarted", "critical", 0),
}


def open_shop(
    now: float,
    zone: ZoneInfo,
    seed: int = 1,
    feeds: Callable[[Simulation], Feeds] = lambda shop: {},
) -> Sources:
    return open_world(world_of_last_night(now, zone, seed), now, feeds)


def open_world(world: World, now: float, feeds: Callable[[Simulation], Feeds]) -> Sources:
    """Return the sources that serve a simulated world up to `now`."""
    names = {service.name for service in world.topology.monitored}
    calls = (Call(app.name, callee) for app in world.topology.monitored for callee in app.calls)
    known = frozenset(call for call in calls if call.callee in names)
    kept = Span((now - _RETENTION_SECONDS) // MINUTE * MINUTE, now)

    def services(span: Span) -> set[str]:
        return set(names) if span.overlaps(kept) else set()

    @lru_cache(4)  # the alerting rules read what the overview did
    def columns(span: Span) -> list[Column]:
        span = span.within(kept)
        step = round_step(max(SCRAPE_SECONDS, span.seconds / MAX_POINTS))
        times = step * np.arange(math.ceil(span.start / step), span.end // step + 1, dtype=float)
        return list(metric_columns(world, times)) if len(times) else []

    return Sources(
        metrics=TableMetrics("demo metrics", columns, services),
        logs=simulated_logs(world, kept),
        feeds=feeds(Simulation(world, kept)),
        calls=known if world.scenario.call_graph else frozenset(),
        alerts=ShopAlerts(columns),
        simulated=True,
    )


def world_of_last_night(now: float, zone: ZoneInfo, seed: int = 1) -> World:
    yesterday = datetime.fromtimestamp(now, zone).date() - timedelta(days=1)
    start = datetime.combine(yesterday, time(FAULT_HOUR, FAULT_MINUTE), zone)
    return World(start.timestamp(), seed)


@dataclass(frozen=True, slots=True)
class LogStatement:
    """One logging call, in Spring Boot's layout, or in PostgreSQL's if it has no logger.

    Its message may contain {id}, {wait} and {took}.
    """

    service: str
    level: str
    logger: str
    message: str
    per_minute: Callable[[Floats], Floats]

    def line(self, moment: float) -> LogLine:
        number = round(moment * 1000) * 2_654_435_761 >> 8 & 0xFFFFF
        stamp = strftime("%Y-%m-%dT%H:%M", gmtime(moment))
        header = f"{stamp}:{moment % MINUTE:06.3f}Z {self.level:>5} 1 --- [exec-{number % 40}]"
        text = self.message.format(id=number, wait=1500 + number % 9, took=3 + number % 90)
        if not self.logger:
            header = f"{stamp.replace('T', ' ')}:{moment % MINUTE:06.3f} UTC [{number % 900}]"
            return LogLine(moment, self.service, f"{header} {self.level}:  {text}")
        return LogLine(moment, self.service, f"{header} {self.logger} : {text}")

    def always_contains(self, text: str) -> bool:
        return any(text in literal for literal, *_ in Formatter().parse(self.message))


@dataclass(frozen=True)
class SimulatedLogs(LocalLogs):
    """The shop's log source. A line's text is generated only when it is read."""

    name: str
    statements: Sequence[LogStatement]
    kept: Span
    uniform: Callable[[str, Floats], Floats]

    def services(self, span: Span, context: Context) -> set[str]:
        names = {statement.service for statement in self.statements}
        return names if span.overlaps(self.kept) else set()

    def lines(self, span: Span) -> Iterator[LogLine]:
        return self._merged(list(self._matching(span, LineFilter())), span)

    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]:
        tallies: list[Tally] = [defaultdict(Counter) for _ in filters]
        for line_filter, tally in zip(filters, tallies, strict=True):
            for statement, times in self._matching(span, line_filter):
                context.deadline.check()
                tally[statement.service].update((times // step * step).astype(int).tolist())
        return tallies

    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]:
        filters = {request.filter for request in requests}
        passing = {wanted: list(self._matching(whole, wanted)) for wanted in filters}
        return [list(islice(self._merged(passing[r.filter], r.span), r.limit)) for r in requests]

    def _merged(self, passing: list[tuple[LogStatement, Floats]], span: Span) -> Iterator[LogLine]:
        lines = (map(statement.line, _inside(times, span).tolist()) for statement, times in passing)
        return merge(*lines)

    def _matching(self, span: Span, wanted: LineFilter) -> Iterator[tuple[LogStatement, Floats]]:
        for statement in self.statements:
            if wanted.services and statement.service not in wanted.services:
                continue
            # Only digits differ between the lines of one statement, and they set no level.
            example = statement.line(self.kept.start).text
            wording = _without_numbers(example)
            could_hold = all(_without_numbers(text) in wording for text in wanted.contains)
            excluded = any(text in example for text in wanted.excludes) or wanted.labels
            if excluded or not (could_hold and is_kind(example, wanted.kind)):
                continue
            times = self._times(statement, span.within(self.kept))
            for text in (part for part in wanted.contains if not statement.always_contains(part)):
                if any(map(str.isdigit, text)):
                    times = times[[text in statement.line(t).text for t in times.tolist()]]
            if len(times):
                yield statement, times

    def _times(self, statement: LogStatement, span: Span) -> Floats:
        name = f"{statement.service}/{statement.message}"
        minutes = np.arange(span.start // MINUTE, math.ceil(span.end / MINUTE), dtype=float)
        rates = statement.per_minute(minutes * MINUTE)
        if not rates.any():
            return np.empty(0)
        scatter = np.sqrt(3 * rates) * (self.uniform(f"{name}/count", minutes) - 0.5)
        counts = np.floor(rates + scatter + self.uniform(f"{name}/rounding", minutes))
        counts = np.maximum(counts, 0).astype(int)
        minute = np.repeat(minutes, counts)
        ordinal = np.arange(len(minute)) - np.repeat(np.cumsum(counts) - counts, counts)
        seconds = self.uniform(name, minute * _MAX_LINES_A_MINUTE + ordinal) * 59.9
        return _inside(np.sort(np.round(minute * MINUTE + seconds, 3)), span)


def _without_numbers(text: str) -> str:
    return re.sub("[0-9]+", "0", text)


def _inside(times: Floats, span: Span) -> Floats:
    first, stop = np.searchsorted(times, [span.start, span.end])
    return times[first:stop]


def simulated_logs(world: World, kept: Span) -> SimulatedLogs:
    """Return the shop's logs: routine lines, the scenario's lines, and errors about callees."""
    return SimulatedLogs("demo logs", list(_statements(world)), kept, world.uniform)


def _statements(world: World) -> Iterator[LogStatement]:
    topology, scenario = world.topology, world.scenario
    for service in topology.monitored:
        yield from _routine(world, service)
    for effect in scenario.effects:
        if topology.named[effect.service].monitored:
            yield from _scripted(world, effect)
    if not scenario.cascades:
        return
    for name in sorted(topology.upstream(effect.service for effect in scenario.effects)):
        for caller in topology.callers[name]:
            yield from _failed_call_lines(world, caller, topology.named[name])
    front = topology.services[0].name
    yield _statement(front, _NO_WORKER, lambda t: np.minimum(world.flow(t).shed(front) * 30, 1))


def _statement(service: str, line: ScenarioLine, strength: _Strength) -> LogStatement:
    def per_minute(minutes: Floats) -> Floats:
        moments = np.add.outer(minutes, _QUARTERS)
        mean = strength(moments.ravel()).reshape(moments.shape).mean(axis=1)
        return np.asarray(line.per_minute * mean)

    return LogStatement(service, line.level, line.logger, line.message, per_minute)


def _routine(world: World, service: SimulatedService) -> Iterator[LogStatement]:
    name = service.name

    def usual(line: ScenarioLine) -> LogStatement:
        def per_minute(minutes: Floats) -> Floats:
            flow = world.flow(minutes)
            busy = world.busyness(minutes) * (1 + flow.load(name)) * (1 - flow.down(name))
            return line.per_minute * busy

        return LogStatement(name, line.level, line.logger, line.message, per_minute)

    if service.role is ServiceRole.DATABASE:
        yield usual(_CHECKPOINT)
    if service.role is ServiceRole.APPLICATION:
        served = f"GET {service.route}/{{id}} 200 in {{took}}ms"
        sampled = min(6, service.requests_per_second * MINUTE)
        yield usual(ScenarioLine(sampled, "INFO", "shop.AccessLog", served))
    if name in _ROUTINE_LINES:
        yield usual(_ROUTINE_LINES[name])
    elif name.endswith("-proxy"):
        yield usual(_CLIENT_CLOSED)


def _scripted(world: World, effect: Effect) -> Iterator[LogStatement]:
    for line in effect.lines:
        yield _statement(effect.service, line, lambda t: effect.shape(t - world.fault_start))


def _failed_call_lines(
    world: World, caller: SimulatedService, callee: SimulatedService
) -> Iterator[LogStatement]:
    name = callee.name
    calls = caller.requests_per_second * world.topology.reach(caller, name) * MINUTE

    def failed_call(message: str, share: Callable[[Flow], Floats]) -> LogStatement:
        def lines(times: Floats) -> Floats:
            flow = world.flow(times)
            written = calls * share(flow) * (1 - flow.down(caller.name))
            return np.minimum(written, _MAX_ERRORS_A_MINUTE)

        return _statement(caller.name, ScenarioLine(1, "ERROR", "shop.web.Errors", message), lines)

    if callee.role is ServiceRole.DATABASE:
        yield failed_call(
            f"Query on jdbc:postgresql://{name}:5432/shop failed for request {{id}}\n"
            "org.postgresql.util.PSQLException: An I/O error occurred while sending to the "
            "backend.\nCaused by: java.net.SocketTimeoutException: Read timed out",
            lambda flow: flow.timed_out(name) + flow.failing(name),
        )
        return
    request = f'GET request for "http://{name}:8080{callee.route}/{{id}}"'
    yield failed_call(f"I/O error on {request}: Read timed out", lambda flow: flow.timed_out(name))
    yield failed_call(f"I/O error on {request}: Connection refused", lambda flow: flow.down(name))
    yield failed_call(
        f"500 Internal Server Error on {request}", lambda flow: flow.failing(name) - flow.down(name)
    )


def metric_columns(world: World, times: Floats) -> Iterator[Column]:
    for service in world.topology.monitored:
        for metric, values in service_metrics(world, service, times).items():
            if (scraped := ~np.isnan(values)).any():
                yield Column(service.name, metric, times[scraped], values[scraped])


def service_metrics(world: World, service: SimulatedService, times: Floats) -> dict[str, Floats]:
    """Return a service's metrics by name. NaN marks a missing sample."""
    meter = _Meter(world, service, times)
    if service.role is ServiceRole.NODE:
        return meter.gauges(_NODE)
    down = world.flow(times).down(service.name) > 0
    measured = {name: np.where(down, np.nan, values) for name, values in meter.process().items()}
    moved = {(effect.service, name) for effect in world.scenario.effects for name in effect.gauges}
    anywhere = {name for _, name in moved}
    others = {name: usual for name, usual in _PLATFORM.items() if name in anywhere}
    others |= {name: usual for name, usual in _CONSUMER.items() if (service.name, name) in moved}
    return measured | meter.gauges(others)


class _Meter:
    """Generates one service's metrics at the given times."""

    def __init__(self, world: World, service: SimulatedService, times: Floats) -> None:
        self._world, self._service, self._times = world, service, times
        self._flow = world.flow(times)

    def gauges(self, usual: dict[str, tuple[float, float]]) -> dict[str, Floats]:
        return {name: self._gauge(name, level, name, size) for name, (level, size) in usual.items()}

    def process(self) -> dict[str, Floats]:
        """Return the metrics that the process itself exports."""
        service, name, flow = self._service, self._service.name, self._flow
        load = self._world.busyness(self._times) * (1 + flow.load(name)) * self._noise("load", 0.04)
        errors = 0.0008 * self._noise("errors", 0.5)
        if (failing := flow.failing(name)).any():
            errors += failing * self._noise("failing", 0.06)
        cpu = 0.08 + 0.27 * load + np.minimum(0.1 * flow.queueing(name), 0.25)
        measured = {
            "requests_per_second": service.requests_per_second * load,
            "error_ratio": np.minimum(errors, 1),
            "latency_p99_seconds": (service.p99_seconds + flow.delay(name))
            * self._noise("p99", 0.06),
            "cpu_usage_ratio": self._gauge("cpu_usage_ratio", cpu, "cpu", 0.06),
        }
        if service.requests_per_second * MINUTE < 1:
            measured |= self._idle_metrics(measured["latency_p99_seconds"])
        if service.heap_bytes:
            since = self._times - self._world.fault_start
            sawtooth = (since + len(name) * 40) / _GC_CYCLE_SECONDS % 1
            heap = service.heap_bytes * (0.85 + 0.3 * sawtooth)
            measured["heap_used_bytes"] = self._gauge("heap_used_bytes", heap, "heap", 0.02)
        if size := service.pool_size:
            active = np.round(0.3 * size * load * self._noise("pool", 0.12))
            held = self._added("pool_usage_ratio")
            measured["pool_usage_ratio"] = np.minimum(active / size + held, 1)
            waiting = self._gauge("pool_waiting_threads", 0, "waiting", 0.15)
            measured["pool_waiting_threads"] = np.round(waiting)
        return measured

    def _idle_metrics(self, latency: Floats) -> dict[str, Floats]:
        """Return the metrics of a nearly idle service, with no latency between its requests."""
        service = self._service
        chance = self._world.uniform(f"{service.name}/asked", self._times // MINUTE)
        asked = (chance < service.requests_per_second * MINUTE) | (
            self._flow.delay(service.name) > 0
        )
        return {
            "requests_per_second": asked / MINUTE,
            "error_ratio": np.where(asked, 0, np.nan),
            "latency_p99_seconds": np.where(asked, latency, np.nan),
        }

    def _gauge(self, metric: str, usual: Floats | float, what: str, size: float) -> Floats:
        values = usual + self._added(metric)
        if size and values.any():
            values = values * self._noise(what, size)
        return np.minimum(values, 1) if metric.endswith("_ratio") else values

    def _added(self, metric: str) -> Floats:
        return self._flow.direct(self._service.name, lambda effect: effect.gauges.get(metric, 0))

    def _noise(self, what: str, size: float) -> Floats:
        return self._world.noise(f"{self._service.name}/{what}", self._times, size)


@dataclass(frozen=True)
class ShopAlerts:
    """Alerts from fixed thresholds on the shop's metrics. They know nothing of the scenario."""

    columns: Callable[[Span], Iterable[Column]]

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        return [
            alert
            for column in self.columns(span)
            if column.metric in _ALERT_RULES and len(column.times) > 1
            for alert in _alerts(column, _ALERT_RULES[column.metric], span)
            if fired_in(alert, window)
        ]

    def rules(
        self, alerts: Sequence[Alert], span: Span, window: Span, context: Context
    ) -> list[RuleReading]:
        readings = {
            (rule.name, column.service): _reading(column, rule)
            for column in self.columns(span)
            if (rule := _ALERT_RULES.get(column.metric)) and len(column.times) > 1
        }
        return [readings.get((a.name, a.labels.get("service", "")), RuleReading()) for a in alerts]


def _reading(column: Column, rule: _AlertRule) -> RuleReading:
    units = {"seconds": Unit.SECONDS, "ratio": Unit.RATIO}
    return RuleReading(
        query=f'demo metrics: service="{column.service}" metric="{column.metric}"',
        values=Samples(column.times, column.values),
        unit=units.get(column.metric.rpartition("_")[2], Unit.COUNT),
        comparison=">",
        limits=Samples(column.times[:1], np.array([rule.above], dtype=float)),
        held=column.times[column.values > rule.above],
        step=float(np.diff(column.times).min()),
    )


def _alerts(column: Column, rule: _AlertRule, span: Span) -> Iterator[Alert]:
    step = float((column.times[1:] - column.times[:-1]).min())
    high = column.times[column.values > rule.above]
    for times in (high[run] for run in contiguous_runs(high, step)):
        first, last = float(times[0]), float(times[-1])
        if last - first >= rule.wait:
            yield Alert(
                name=rule.name,
                labels={
                    "alertname": rule.name,
                    "service": column.service,
                    "severity": rule.severity,
                },
                summary=rule.summary,
                started=span.start if first - step < span.start else first + rule.wait,
                ended=last + step if last + step <= span.end else None,
                query=f'demo metrics: service="{column.service}" metric="{column.metric}" '
                f"> {rule.above:g} for {rule.wait:g}s",
            )
