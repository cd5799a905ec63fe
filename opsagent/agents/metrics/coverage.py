"""Reports metrics that are missing or not understood, so that they are not mistaken for health."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opsagent.agents.evidence import is_overdue, shift_fact, stopped_fact
from opsagent.agents.metrics.readings import is_request_rate, traffic_of
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, find_shift
from opsagent.analysis.counts import EventCounts, find_excesses
from opsagent.analysis.thresholds import FULL_BASELINE_SAMPLES, TRAFFIC_STOPPED
from opsagent.analysis.trend import happened_before
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.severity import fell_to
from opsagent.domain.evidence import Call, Evidence, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, SYMPTOMS, Series, Signal, Subtype, median
from opsagent.sources.matchers import is_redirect
from opsagent.util.units import HOUR, MINUTE, Span, Unit, listed, quantity

_MIN_MEAN_ONLY_SERVICES = 16
# Limits for metrics whose meaning is not known.
_MAX_UNKNOWN_FACTS, _MAX_COMPARED_SERIES = 8, 60
_MIN_SAMPLES, _MIN_EVENTS = 3, 20
_OF_COLLECTORS = (Subtype.COLLECTOR_FAILS, Subtype.COLLECTOR_NEEDED)
_MIN_HOLE_SECONDS = 3 * MINUTE  # a collector that came back sooner has hidden little


def latest_series(group: list[Series]) -> Series:
    return max(group, key=lambda series: (series.times[-1], len(series.times)))


def stopped_metrics(group: list[Series], newest: float, scope: Scope) -> Evidence | None:
    """Return a fact if a service reported steadily and then stopped while others went on."""
    # Prefer request metrics: a container can keep reporting after its process has stopped.
    serving = list(filter(is_request_rate, group))
    series = latest_series(serving or group)
    count, first, last = len(series.times), float(series.times[0]), float(series.times[-1])
    unbroken = count >= FULL_BASELINE_SAMPLES and last - first < count * series.step
    # Something that came and went without serving requests was a batch job.
    lasting = serving or first <= scope.baseline_start + FULL_BASELINE_SAMPLES * series.step / 2
    # One minute of silence proves little, but must stop a deploy gate on a requested service.
    asked = series.service in scope.services
    if not (unbroken and lasting and is_overdue(series, newest, MINUTE if asked else 3 * MINUTE)):
        return None
    what = "metrics" if is_overdue(latest_series(group), newest, MINUTE) else "request metrics"
    sure = bool(serving and series.values[-FULL_BASELINE_SAMPLES:].any()) and is_overdue(
        series, newest
    )
    return stopped_fact(
        replace(series, subtype=Subtype.METRICS_STOPPED), what, last, scope, sure=sure
    )


def tail_latency_gaps(
    overview: Sequence[Series], evidence: Sequence[Evidence], scope: Scope
) -> list[Gap]:
    """Return a gap if only the mean latency, and no p99, was read for many services."""
    latencies = [series for series in overview if series.signal is Signal.LATENCY]
    only_mean = {series.service for series in latencies} - {
        series.service for series in latencies if series.quantile
    }
    only_mean -= {fact.service for fact in evidence if fact.abnormal} | {*scope.services}
    if scope.confined or len(only_mean) < _MIN_MEAN_ONLY_SERVICES:
        return []
    text = (
        f"Only the mean latency of about {len(only_mean)} other services was read, "
        "so a slow tail in one of them can be missed."
    )
    return [Gap(text=text, blind=True, services=tuple(sorted(only_mean)))]


def coverage_gaps(
    source: str, by_service: Mapping[str, list[Series]], scope: Scope
) -> Iterator[Gap]:
    """Yield gaps for a source whose data ends early, and for services with no baseline."""
    newest = latest_series([series for group in by_service.values() for series in group])
    if is_overdue(newest, scope.end):
        last = scope.clock(float(newest.times[-1]))
        yield Gap(text=f"{source} has no metrics of any service after {last}.", blind=True)
    if scope.baseline_start < scope.start:
        for service in (name for name in scope.services if name in by_service):
            first = min(float(series.times[0]) for series in by_service[service])
            if first > scope.start:
                begin = scope.clock(first)
                yield Gap(text=f"{service} has no baseline: its metrics begin at {begin}.")


def unclear_statuses(
    unclear: Sequence[Series], by_service: Mapping[str, list[Series]], scope: Scope
) -> Iterator[Evidence | Gap]:
    """Yield facts and gaps for requests whose status is not known to be a success or failure."""
    for series in unclear:
        name, traffic = series.service, traffic_of(by_service.get(series.service, []))
        if not traffic or not (inside := traffic.times >= scope.start).any():
            continue
        rates = np.interp(traffic.times, series.times, series.values, left=0, right=0)
        shares = np.clip(rates / np.maximum(traffic.values, 1e-9), 0, 1)
        status = ", ".join(f"{key}={value}" for key, value in series.labels.items())
        if not status:
            text = f"The requests of {name} have no known status label, so failures cannot be seen."
            if all(other.requests is None for other in by_service[name]):
                yield Gap(text=text, services=(name,), signal=Signal.ERRORS)
            continue
        share = replace(series, times=traffic.times, values=shares, requests=traffic.values)
        share = replace(
            share, measure=f"share of requests with {status}", unit=Unit.RATIO, labels={}
        )
        events = EventCounts.of(share)
        assert events
        floor = thresholds.ERROR_RATE / 2
        risen = [shift for shift in find_excesses(events, scope.window, floor) if shift.abnormal]
        if redirects := is_redirect(series.labels):
            risen = [s for s in risen if s.during - s.before >= thresholds.REDIRECT_RISE]
        yield from (shift_fact(share, shift, scope) for shift in risen[:1])
        if not redirects and (risen or events.rate(inside) >= floor):
            text = (
                f"{quantity(events.rate(inside), Unit.RATIO)} of the requests of {name} have "
                f"{status}, and it is not known whether that is a failure. The catalogue's "
                "`failed` can say so."
            )
            yield Gap(text=text, blind=True, services=(name,), signal=Signal.ERRORS)


def unread_request_gaps(unknown: Sequence[Series], evidence: Sequence[Evidence]) -> Iterator[Gap]:
    """Yield a gap for each service whose failures show only in metrics that are not read."""
    measured = {fact.service for fact in evidence if fact.signal is Signal.ERRORS}
    names = defaultdict(list)
    for series in unknown:
        if series.subtype is Subtype.UNREAD_REQUESTS and series.values.any():
            names[series.service].append(series.measure)
    for service in sorted(names.keys() - measured):
        text = (
            f"The requests of {service} are counted in a form that is not understood: "
            f"{listed(sorted(names[service]), 1)}. Add it to the catalogue."
        )
        yield Gap(text=text, blind=True, services=(service,), signal=Signal.ERRORS)


def collector_gaps(checks: Sequence[Series], scope: Scope) -> Iterator[Gap]:
    """Yield a gap for whatever an exporter says that it could not read in the window.

    Many healthy stacks have a collector that never works. So it rules out `healthy` only if it
    worked earlier, or if the server shows other signs of having what the collector reads.
    """

    def subject(series: Series) -> tuple[str, ...]:
        return series.service, series.measure, series.labels.get("instance", "")

    needed = {
        subject(s) for s in checks if s.subtype is Subtype.COLLECTOR_NEEDED and s.values.any()
    }
    alike: defaultdict[tuple[str, str, bool], list[Series]] = defaultdict(list)
    for series in (series for series in checks if series.subtype is Subtype.COLLECTOR_FAILS):
        if (since := _failing_since(series, scope.window)) is not None:
            worked = (series.values[series.times < since] == 0).sum() >= _MIN_SAMPLES
            blind = bool(worked) or subject(series) in needed
            alike[series.measure, series.labels.get("fix", ""), blind].append(series)
    for (what, fix, blind), group in alike.items():
        services = sorted({series.service for series in group})
        names = sorted({s.labels["collector"] for s in group if "collector" in s.labels})
        which = f" (collector {listed(names)})" if names else ""
        risk = ", so trouble there would not show" if blind else ""
        text = f"The exporter of {listed(services)} could not read {what}{which}{risk}. {fix}"
        yield Gap(text=text, blind=blind, services=tuple(services))


def _failing_since(series: Series, window: Span) -> float | None:
    """Return when a run of failures began that lasts to the end, or hides part of the window."""
    edges = np.flatnonzero(np.diff(np.pad(series.values > 0, 1)))
    for first, after in edges.reshape(-1, 2)[::-1]:
        began, last = float(series.times[first]), float(series.times[after - 1])
        ongoing = after == len(series.times) and last >= window.start
        long = last - max(began, window.start) >= _MIN_HOLE_SECONDS
        if after - first >= min(_MIN_SAMPLES, len(series.times)) and (ongoing or long):
            return began
    return None


def sudden_changes(
    unknown: Sequence[Series], known: Sequence[Series], evidence: Sequence[Evidence], scope: Scope
) -> list[Evidence]:
    """Return facts for the few unknown metrics that left their earlier range or hit a limit."""
    limits = [series for series in unknown if series.subtype is Subtype.UNKNOWN_LIMIT]
    facts = list(_limit_facts([*known, *unknown], limits, scope))
    load = [f for f in evidence if f.moved and f.signal in (Signal.TRAFFIC, Signal.CPU) and f.onset]
    by_name = defaultdict(list)
    for series in (
        _as_rate(candidate)
        for candidate in unknown
        if candidate.subtype not in (Subtype.UNKNOWN_LIMIT, *_OF_COLLECTORS)
    ):
        by_name[series.measure].append(series)
    for series, alike in ((member, group) for group in by_name.values() for member in group):
        shift = _large_shift(series, scope)
        if shift and shift.span and not _swings_elsewhere(alike, shift.span.start):
            # Most metrics follow the service's load, which is judged separately.
            onsets = (fact.onset or 0 for fact in load if fact.service == series.service)
            if all(abs(onset - shift.span.start) > thresholds.RELATED_SECONDS for onset in onsets):
                change = shift_fact(series, replace(shift, tentative=True), scope)
                text = f"{change.statement}; its meaning is not known"
                facts.append(change.model_copy(update={"statement": text}))
    facts.sort(key=lambda fact: (fact.service not in scope.services, -fact.strength))
    return facts[:_MAX_UNKNOWN_FACTS]


def dropped_calls(evidence: Sequence[Evidence], calls: Iterable[Call]) -> Iterator[Evidence]:
    """Yield a fact for each caller that keeps serving while a service that it calls goes idle."""
    graph = CallGraph(calls)
    troubled = {f.service for f in evidence if f.abnormal and f.signal in SYMPTOMS | CAUSES}
    traffic = {fact.service: fact for fact in evidence if fact.signal is Signal.TRAFFIC}
    serving = {name for name, fact in traffic.items() if fact.rose or not fact.abnormal}
    by_caller = defaultdict(list)
    for name, fact in traffic.items():
        # With several callers, or trouble of its own, the idle service is more likely at fault.
        if (
            fell_to(fact, TRAFFIC_STOPPED)
            and name not in troubled
            and len(graph.callers(name)) == 1
        ):
            by_caller[next(iter(graph.callers(name)))].append(fact)
    for caller, idle in by_caller.items():
        if caller in serving:
            clearest = max(idle, key=lambda fact: fact.strength)
            others = sorted(fact.service for fact in idle if fact is not clearest)
            also = f", and those to {listed(others)} stopped too" if others else ""
            measure = f"calls to {clearest.service}"
            yield clearest.model_copy(
                update={
                    "service": caller,
                    "labels": {},
                    "signal": Signal.CALLS,
                    "measure": measure,
                    "statement": clearest.statement.replace(clearest.measure, measure, 1) + also,
                }
            )


def _as_rate(series: Series) -> Series:
    """Convert a series that only grows to a rate: it is a counter, whatever its name."""
    steps = np.diff(series.values)
    if series.unit is Unit.PER_SECOND or (steps < 0).any() or (steps > 0).sum() < len(steps) / 2:
        return series
    rates, measure = steps / np.diff(series.times), f"rate of {series.measure}"
    return replace(
        series, times=series.times[1:], values=rates, unit=Unit.PER_SECOND, measure=measure
    )


def _large_shift(series: Series, scope: Scope) -> Shift | None:
    """Return a lasting shift far outside the series' earlier range, if there is one."""
    if not len(series.values) or series.values.min() == series.values.max():
        return None
    # The unit is unknown, so the smallest change that matters is relative to the values.
    floor = float(np.abs(series.values).max()) / 50
    if not ((shift := find_shift(series, scope.window, floor)) and shift.abnormal and shift.span):
        return None
    before = series.values[series.times < shift.span.start - series.step]
    if len(before) < thresholds.FULL_BASELINE_SAMPLES:
        return None
    low, high = np.quantile(before, [0.05, 0.95])
    factor = thresholds.UNKNOWN_CHANGE_FACTOR
    outside = shift.during >= factor * high or shift.during <= low / factor
    seconds = shift.span.seconds + series.step
    lasts = seconds >= _MIN_SAMPLES * series.step or not shift.ended
    few = (
        series.unit is Unit.PER_SECOND and abs(shift.during - shift.before) * seconds < _MIN_EVENTS
    )
    hourly = shift.span.seconds < HOUR / 3 and happened_before(shift, series, -HOUR, floor)
    return shift if outside and lasts and not (few or hourly) else None


def _swings_elsewhere(alike: list[Series], until: float) -> bool:
    """Return whether other services show that large swings are usual for this metric."""
    earlier = (s.values[s.times < until - s.step] for s in alike[:_MAX_COMPARED_SERIES])
    ranges = (np.quantile(values, [0.05, 0.95]) for values in earlier if len(values))
    swinging = sum(high > thresholds.UNKNOWN_CHANGE_FACTOR * low for low, high in ranges)
    return bool(swinging >= max(2, min(len(alike), _MAX_COMPARED_SERIES) / 10))


def _limit_facts(
    all_series: Sequence[Series], limits: Sequence[Series], scope: Scope
) -> Iterator[Evidence]:
    """Yield a fact for each series of bytes that rose to a limit of the same service."""
    by_service = defaultdict(list)
    for limit in limits:
        by_service[limit.service].append(limit)
    for series in all_series:
        if series.unit is not Unit.BYTES or series.subtype is Subtype.UNKNOWN_LIMIT:
            continue
        before, now = (
            median(series.values[: thresholds.FULL_BASELINE_SAMPLES]),
            median(series.values[-3:]),
        )
        for limit in by_service[series.service]:
            ceiling = float(limit.values[-1])
            full = thresholds.NEARLY_FULL * ceiling
            if before < thresholds.SATURATED * ceiling and full <= now <= ceiling * 1.01:
                times = series.times
                span = Span(float(times[(series.values >= full).argmax()]), float(times[-1]))
                shift = Shift(before, now, thresholds.DOUBTFUL, span, tentative=True)
                fact = shift_fact(series, shift, scope)
                text = f"{fact.statement}, and {limit.measure} is {quantity(ceiling, Unit.BYTES)}"
                changes = {"signal": Signal.OTHER, "subtype": Subtype.UNKNOWN_METRIC}
                yield fact.model_copy(update={**changes, "statement": text})
                break
