"""Where metrics are missing or not understood, which must not pass for health."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opsagent.agents.evidence import is_overdue, shift_fact, stopped_fact
from opsagent.agents.metrics.readings import is_request_rate, traffic_of
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, find_shift
from opsagent.analysis.counts import Events, find_excesses
from opsagent.analysis.thresholds import FULL_BASELINE, TRAFFIC_STOPPED
from opsagent.analysis.trend import repeats
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.severity import fell_to
from opsagent.domain.evidence import Call, Evidence, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, SYMPTOMS, Series, Signal, Subtype, median
from opsagent.sources.matchers import is_redirect
from opsagent.util.units import HOUR, MINUTE, Span, Unit, listed, quantity

_MANY_SERVICES = 16

_MAX_FACTS, _MAX_COMPARED = 8, 60
_MIN_SAMPLES, _MIN_EVENTS = 3, 20


def latest(own: list[Series]) -> Series:
    return max(own, key=lambda series: (series.times[-1], len(series.times)))


def silence(own: list[Series], newest: float, scope: Scope) -> Evidence | None:
    """A service that reported without a break, and then not at all while others went on."""
    # Its container may go on reporting when the process in it no longer does.
    serving = list(filter(is_request_rate, own))
    series = latest(serving or own)
    count, first, last = len(series.times), float(series.times[0]), float(series.times[-1])
    unbroken = count >= FULL_BASELINE and last - first < count * series.step
    # What came and went without serving requests was a batch job.
    lasting = serving or first <= scope.baseline_start + FULL_BASELINE * series.step / 2
    # It is too early to be sure after a minute, but a gate must not pass.
    asked = series.service in scope.services
    if not (unbroken and lasting and is_overdue(series, newest, MINUTE if asked else 3 * MINUTE)):
        return None
    what = "metrics" if is_overdue(latest(own), newest, MINUTE) else "request metrics"
    sure = bool(serving and series.values[-FULL_BASELINE:].any()) and is_overdue(series, newest)
    return stopped_fact(
        replace(series, subtype=Subtype.METRICS_STOPPED), what, last, scope, sure=sure
    )


def unread_tails(
    overview: Sequence[Series], evidence: Sequence[Evidence], scope: Scope
) -> list[Gap]:
    """Among many services, a p99 is read only where there is a reason, or before an all-clear."""
    latencies = [one for one in overview if one.signal is Signal.LATENCY]
    only_mean = {one.service for one in latencies} - {
        one.service for one in latencies if one.quantile
    }
    only_mean -= {one.service for one in evidence if one.abnormal} | {*scope.services}
    if scope.confined or len(only_mean) < _MANY_SERVICES:
        return []
    text = (
        f"Only the mean latency of about {len(only_mean)} other services was read, "
        "so a slow tail in one of them can be missed."
    )
    return [Gap(text=text, blind=True, services=tuple(sorted(only_mean)))]


def coverage_gaps(
    source: str, by_service: Mapping[str, list[Series]], scope: Scope
) -> Iterator[Gap]:
    newest = latest([series for own in by_service.values() for series in own])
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
    """For the requests of which it is not known whether they failed."""
    for series in unclear:
        name, traffic = series.service, traffic_of(by_service.get(series.service, []))
        if not traffic or not (inside := traffic.times >= scope.start).any():
            continue
        rates = np.interp(traffic.times, series.times, series.values, left=0, right=0)
        shares = np.clip(rates / np.maximum(traffic.values, 1e-9), 0, 1)
        status = ", ".join(f"{key}={value}" for key, value in series.labels.items())
        if not status:
            text = f"The requests of {name} have no known status label, so failures cannot be seen."
            yield Gap(text=text, services=(name,), signal=Signal.ERRORS)
            continue
        share = replace(series, times=traffic.times, values=shares, requests=traffic.values)
        share = replace(
            share, measure=f"share of requests with {status}", unit=Unit.RATIO, labels={}
        )
        events = Events.of(share)
        assert events
        floor = thresholds.ERROR_RATE / 2
        risen = [one for one in find_excesses(events, scope.window, floor) if one.abnormal]
        if redirects := is_redirect(series.labels):
            risen = [one for one in risen if one.during - one.before >= thresholds.REDIRECT_RISE]
        yield from (shift_fact(share, shift, scope) for shift in risen[:1])
        if not redirects and (risen or events.rate(inside) >= floor):
            text = (
                f"{quantity(events.rate(inside), Unit.RATIO)} of the requests of {name} have "
                f"{status}, and it is not known whether that is a failure. The catalogue's "
                "`failed` can say so."
            )
            yield Gap(text=text, blind=True, services=(name,), signal=Signal.ERRORS)


def unread_requests(unknown: Sequence[Series], evidence: Sequence[Evidence]) -> Iterator[Gap]:
    """Where a service's failures could be seen only in metrics that are not read."""
    measured = {one.service for one in evidence if one.signal is Signal.ERRORS}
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


def sudden_changes(
    unknown: Sequence[Series], known: Sequence[Series], evidence: Sequence[Evidence], scope: Scope
) -> list[Evidence]:
    """The few that left their whole earlier range, or ran into a limit."""
    limits = [one for one in unknown if one.subtype is Subtype.UNKNOWN_LIMIT]
    found = list(_at_a_limit([*known, *unknown], limits, scope))
    load = [f for f in evidence if f.moved and f.signal in (Signal.TRAFFIC, Signal.CPU) and f.onset]
    by_name = defaultdict(list)
    for series in (_as_rate(one) for one in unknown if one.subtype is not Subtype.UNKNOWN_LIMIT):
        by_name[series.measure].append(series)
    for series, alike in ((one, group) for group in by_name.values() for one in group):
        shift = _marked_shift(series, scope)
        if shift and shift.span and not _swings_elsewhere(alike, shift.span.start):
            # Most figures of a service follow its load, which is judged by itself.
            own = (one.onset or 0 for one in load if one.service == series.service)
            if all(abs(onset - shift.span.start) > thresholds.RELATED_SECONDS for onset in own):
                one = shift_fact(series, replace(shift, tentative=True), scope)
                text = f"{one.statement}; its meaning is not known"
                found.append(one.model_copy(update={"statement": text}))
    found.sort(key=lambda one: (one.service not in scope.services, -one.strength))
    return found[:_MAX_FACTS]


def _as_rate(series: Series) -> Series:
    """What only ever grows is a counter, whatever its name."""
    steps = np.diff(series.values)
    if series.unit is Unit.PER_SECOND or (steps < 0).any() or (steps > 0).sum() < len(steps) / 2:
        return series
    rates, measure = steps / np.diff(series.times), f"rate of {series.measure}"
    return replace(
        series, times=series.times[1:], values=rates, unit=Unit.PER_SECOND, measure=measure
    )


def _marked_shift(series: Series, scope: Scope) -> Shift | None:
    if not len(series.values) or series.values.min() == series.values.max():
        return None
    # Its unit is unknown, so only its own size can say what is too small to matter.
    floor = float(np.abs(series.values).max()) / 50
    if not ((shift := find_shift(series, scope.window, floor)) and shift.abnormal and shift.span):
        return None
    before = series.values[series.times < shift.span.start - series.step]
    if len(before) < thresholds.FULL_BASELINE:
        return None
    low, high = np.quantile(before, [0.05, 0.95])
    factor = thresholds.UNKNOWN_CHANGE_FACTOR
    outside = shift.during >= factor * high or shift.during <= low / factor
    seconds = shift.span.seconds + series.step
    lasts = seconds >= _MIN_SAMPLES * series.step or not shift.ended
    few = (
        series.unit is Unit.PER_SECOND and abs(shift.during - shift.before) * seconds < _MIN_EVENTS
    )
    hourly = shift.span.seconds < HOUR / 3 and repeats(shift, series, -HOUR, floor)
    return shift if outside and lasts and not (few or hourly) else None


def _swings_elsewhere(alike: list[Series], until: float) -> bool:
    """Whether other services show that such swings are usual for this metric."""
    earlier = (one.values[one.times < until - one.step] for one in alike[:_MAX_COMPARED])
    ranges = (np.quantile(values, [0.05, 0.95]) for values in earlier if len(values))
    swinging = sum(high > thresholds.UNKNOWN_CHANGE_FACTOR * low for low, high in ranges)
    return bool(swinging >= max(2, min(len(alike), _MAX_COMPARED) / 10))


def _at_a_limit(
    series: Sequence[Series], limits: Sequence[Series], scope: Scope
) -> Iterator[Evidence]:
    """Bytes that rose to the value of a limit of the same service."""
    by_service = defaultdict(list)
    for limit in limits:
        by_service[limit.service].append(limit)
    for one in series:
        if one.unit is not Unit.BYTES or one.subtype is Subtype.UNKNOWN_LIMIT:
            continue
        before, now = median(one.values[: thresholds.FULL_BASELINE]), median(one.values[-3:])
        for limit in by_service[one.service]:
            most = float(limit.values[-1])
            full = thresholds.NEARLY_FULL * most
            if before < thresholds.SATURATED * most and full <= now <= most * 1.01:
                span = Span(float(one.times[(one.values >= full).argmax()]), float(one.times[-1]))
                shift = Shift(before, now, thresholds.DOUBTFUL, span, tentative=True)
                found = shift_fact(one, shift, scope)
                text = f"{found.statement}, and {limit.measure} is {quantity(most, Unit.BYTES)}"
                changes = {"signal": Signal.OTHER, "subtype": Subtype.UNKNOWN_METRIC}
                yield found.model_copy(update={**changes, "statement": text})
                break


def dropped_calls(evidence: Sequence[Evidence], calls: Iterable[Call]) -> Iterator[Evidence]:
    graph = CallGraph(calls)
    troubled = {f.service for f in evidence if f.abnormal and f.signal in SYMPTOMS | CAUSES}
    traffic = {fact.service: fact for fact in evidence if fact.signal is Signal.TRAFFIC}
    serving = {name for name, fact in traffic.items() if fact.rose or not fact.abnormal}
    by_caller = defaultdict(list)
    for name, fact in traffic.items():
        # Where it has several callers, or trouble of its own, the fault is more likely its own.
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
