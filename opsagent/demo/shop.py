"""The simulated shop's metrics, logs and alerts, offered as sources."""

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
from opsagent.sources.alerts import fired_in, unbroken
from opsagent.sources.in_memory import MAX_POINTS, Column, LocalLogs, TableMetrics, Tally
from opsagent.sources.protocols import Feeds, Sources
from opsagent.util.units import DAY, MINUTE, Span, round_step

_MAX_A_MINUTE = 100_000

_BOUNCE = "Could not deliver receipt {id} to customer{id}@example.com: 550 mailbox unavailable"
_CACHE_MISS = "Price cache miss for product {id}, reading from the database"
_ROUTINE = {
    "notification-service": ScenarioLine(4, "ERROR", "shop.mail.Sender", _BOUNCE),
    "catalog-service": ScenarioLine(2, "WARN", "shop.catalog.Prices", _CACHE_MISS),
}
_GRUMBLE = ScenarioLine(
    1.5, "WARN", "shop.web.Errors", "Client closed request {id} before the response"
)
_CHECKPOINT = ScenarioLine(0.2, "LOG", "", "checkpoint complete: wrote {id} buffers")
_NO_WORKER = ScenarioLine(
    240, "ERROR", "shop.gateway.Workers", "Request {id} rejected: all workers busy"
)
_MAX_COMPLAINTS_A_MINUTE = 150  # the logger drops the rest
_QUARTERS = np.arange(0, MINUTE, MINUTE / 4)

_GC_CYCLE_SECONDS = 170
# Usual level and noise. Where a scenario moves one, every application has it, or merely having
# it would mark the culprit.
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


@dataclass(frozen=True, slots=True)
class LogStatement:
    """One logging call, in Spring Boot's layout, or with no logger in PostgreSQL's.

    Its message may hold {id}, {wait} and {took}.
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

    def always_says(self, text: str) -> bool:
        return any(text in literal for literal, *_ in Formatter().parse(self.message))


@dataclass(frozen=True)
class SimulatedLogs(LocalLogs):
    name: str
    statements: Sequence[LogStatement]
    kept: Span
    uniform: Callable[[str, Floats], Floats]

    def services(self, span: Span, context: Context) -> set[str]:
        return {one.service for one in self.statements} if span.overlaps(self.kept) else set()

    def lines(self, span: Span) -> Iterator[LogLine]:
        return self._merged(list(self._passing(span, LineFilter())), span)

    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]:
        tallies: list[Tally] = [defaultdict(Counter) for _ in filters]
        for line_filter, tally in zip(filters, tallies, strict=True):
            for statement, times in self._passing(span, line_filter):
                context.deadline.check()
                tally[statement.service].update((times // step * step).astype(int).tolist())
        return tallies

    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]:
        passing = {one: list(self._passing(whole, one)) for one in {r.filter for r in requests}}
        return [list(islice(self._merged(passing[r.filter], r.span), r.limit)) for r in requests]

    def _merged(self, passing: list[tuple[LogStatement, Floats]], span: Span) -> Iterator[LogLine]:
        return merge(*(map(one.line, _inside(times, span).tolist()) for one, times in passing))

    def _passing(self, span: Span, wanted: LineFilter) -> Iterator[tuple[LogStatement, Floats]]:
        for statement in self.statements:
            if wanted.services and statement.service not in wanted.services:
                continue
            # Only digits differ between the lines of one statement, and they set no level.
            example = statement.line(self.kept.start).text
            could_hold = all(_wording(text) in _wording(example) for text in wanted.contains)
            if not (could_hold and is_kind(example, wanted.kind)):
                continue
            times = self._times(statement, span.within(self.kept))
            for text in (one for one in wanted.contains if not statement.always_says(one)):
                if any(map(str.isdigit, text)):
                    times = times[[text in statement.line(one).text for one in times.tolist()]]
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
        seconds = self.uniform(name, minute * _MAX_A_MINUTE + ordinal) * 59.9
        return _inside(np.sort(np.round(minute * MINUTE + seconds, 3)), span)


def _wording(text: str) -> str:
    return re.sub("[0-9]+", "0", text)


def _inside(times: Floats, span: Span) -> Floats:
    first, stop = np.searchsorted(times, [span.start, span.end])
    return times[first:stop]


Strength = Callable[[Floats], Floats]


def journal(world: World, kept: Span) -> SimulatedLogs:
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
            yield from _complaints(world, caller, topology.named[name])
    front = topology.services[0].name
    yield _statement(front, _NO_WORKER, lambda t: np.minimum(world.flow(t).shed(front) * 30, 1))


def _statement(service: str, line: ScenarioLine, strength: Strength) -> LogStatement:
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
    if name in _ROUTINE:
        yield usual(_ROUTINE[name])
    elif name.endswith("-proxy"):
        yield usual(_GRUMBLE)


def _scripted(world: World, effect: Effect) -> Iterator[LogStatement]:
    for line in effect.lines:
        yield _statement(effect.service, line, lambda t: effect.shape(t - world.fault_start))


def _complaints(
    world: World, caller: SimulatedService, callee: SimulatedService
) -> Iterator[LogStatement]:
    name = callee.name
    calls = caller.requests_per_second * world.topology.reach(caller, name) * MINUTE

    def complaint(message: str, share: Callable[[Flow], Floats]) -> LogStatement:
        def lines(times: Floats) -> Floats:
            flow = world.flow(times)
            written = calls * share(flow) * (1 - flow.down(caller.name))
            return np.minimum(written, _MAX_COMPLAINTS_A_MINUTE)

        return _statement(caller.name, ScenarioLine(1, "ERROR", "shop.web.Errors", message), lines)

    if callee.role is ServiceRole.DATABASE:
        yield complaint(
            f"Query on jdbc:postgresql://{name}:5432/shop failed for request {{id}}\n"
            "org.postgresql.util.PSQLException: An I/O error occurred while sending to the "
            "backend.\nCaused by: java.net.SocketTimeoutException: Read timed out",
            lambda flow: flow.late(name) + flow.failing(name),
        )
        return
    request = f'GET request for "http://{name}:8080{callee.route}/{{id}}"'
    yield complaint(f"I/O error on {request}: Read timed out", lambda flow: flow.late(name))
    yield complaint(f"I/O error on {request}: Connection refused", lambda flow: flow.down(name))
    yield complaint(
        f"500 Internal Server Error on {request}", lambda flow: flow.failing(name) - flow.down(name)
    )


def metric_columns(world: World, times: Floats) -> Iterator[Column]:
    for service in world.topology.monitored:
        for metric, values in signals(world, service, times).items():
            if (scraped := ~np.isnan(values)).any():
                yield Column(service.name, metric, times[scraped], values[scraped])


def signals(world: World, service: SimulatedService, times: Floats) -> dict[str, Floats]:
    """A NaN is a sample that is missing."""
    meter = _Meter(world, service, times)
    if service.role is ServiceRole.NODE:
        return meter.gauges(_NODE)
    down = world.flow(times).down(service.name) > 0
    measured = {name: np.where(down, np.nan, values) for name, values in meter.process().items()}
    moved = {(one.service, name) for one in world.scenario.effects for name in one.gauges}
    anywhere = {name for _, name in moved}
    others = {name: usual for name, usual in _PLATFORM.items() if name in anywhere}
    others |= {name: usual for name, usual in _CONSUMER.items() if (service.name, name) in moved}
    return measured | meter.gauges(others)


class _Meter:
    def __init__(self, world: World, service: SimulatedService, times: Floats) -> None:
        self._world, self._service, self._times = world, service, times
        self._flow = world.flow(times)

    def gauges(self, usual: dict[str, tuple[float, float]]) -> dict[str, Floats]:
        return {name: self._gauge(name, level, name, size) for name, (level, size) in usual.items()}

    def process(self) -> dict[str, Floats]:
        """What the process says of itself."""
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
            measured |= self._seldom(measured["latency_p99_seconds"])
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

    def _seldom(self, latency: Floats) -> dict[str, Floats]:
        """One request in some minutes, and no latency in the others."""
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
        return self._flow.own(self._service.name, lambda effect: effect.gauges.get(metric, 0))

    def _noise(self, what: str, size: float) -> Floats:
        return self._world.noise(f"{self._service.name}/{what}", self._times, size)


class _AlertRule(NamedTuple):
    name: str
    above: float
    summary: str
    severity: str = "warning"
    wait: float = 2 * MINUTE  # Prometheus's `for`


_RULES = {
    "latency_p99_seconds": _AlertRule("HighLatency", 1, "p99 latency is over 1 s"),
    "error_ratio": _AlertRule("HighErrorRate", 0.05, "over 5% of requests fail", "critical"),
    "pool_usage_ratio": _AlertRule("PoolAlmostFull", 0.9, "over 90% of the connections are in use"),
    "cpu_usage_ratio": _AlertRule("HighCpu", 0.9, "CPU use is over 90%"),
    "memory_usage_ratio": _AlertRule("HighMemory", 0.9, "memory use is over 90% of the limit"),
    "disk_usage_ratio": _AlertRule("DiskAlmostFull", 0.9, "the disk is over 90% full"),
    "kafka_consumergroup_lag": _AlertRule("ConsumerLag", 10_000, "over 10,000 messages wait"),
    "container_restarts": _AlertRule("Restarting", 0, "a container restarted", "critical", 0),
}


@dataclass(frozen=True)
class ShopAlerts:
    columns: Callable[[Span], Iterable[Column]]

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        return [
            alert
            for column in self.columns(span)
            if column.metric in _RULES and len(column.times) > 1
            for alert in _alerts(column, _RULES[column.metric], span)
            if fired_in(alert, window)
        ]


def _alerts(column: Column, rule: _AlertRule, span: Span) -> Iterator[Alert]:
    step = float((column.times[1:] - column.times[:-1]).min())
    high = column.times[column.values > rule.above]
    for times in (high[run] for run in unbroken(high, step)):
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


def world_of_last_night(now: float, zone: ZoneInfo, seed: int = 1) -> World:
    yesterday = datetime.fromtimestamp(now, zone).date() - timedelta(days=1)
    return World(
        datetime.combine(yesterday, time(FAULT_HOUR, FAULT_MINUTE), zone).timestamp(), seed
    )


def open_shop(
    now: float,
    zone: ZoneInfo,
    seed: int = 1,
    feeds: Callable[[Simulation], Feeds] = lambda shop: {},
) -> Sources:
    return open_world(world_of_last_night(now, zone, seed), now, feeds)


def open_world(world: World, now: float, feeds: Callable[[Simulation], Feeds]) -> Sources:
    names = {service.name for service in world.topology.monitored}
    calls = (Call(one.name, callee) for one in world.topology.monitored for callee in one.calls)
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
        logs=journal(world, kept),
        feeds=feeds(Simulation(world, kept)),
        calls=known if world.scenario.call_graph else frozenset(),
        alerts=ShopAlerts(columns),
        simulated=True,
    )
