"""States what changed in the traces as evidence."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opsagent.plugin import (
    Call,
    Curve,
    Evidence,
    Scope,
    Signal,
    Span,
    Subtype,
    Unit,
    listed,
    quantity,
)
from opsagent_traces.shifts import (
    MEDIAN,
    MIN_RISE,
    Comparison,
    Readings,
    TraceReading,
    TraceShift,
    default_range,
    high_share,
    late_rise,
    level_rise,
    outlier_rise,
    quantile,
    rises_by_part,
    share_rise,
    strongest_shift,
)
from opsagent_traces.visits import Visit

_CURVE_POINTS, _MAX_EXAMPLES = 48, 3

# A call counts as absent, or as usual, by the share of requests that make it.
_MAX_ABSENT_SHARE, _MIN_USUAL_SHARE = 0.05, 0.5
# The strength of a count that goes from 0 to 1. Judged as a share, it would score far more.
_MAX_CALL_STRENGTH = 7.0
# Similar requests come in streaks, such as from one user or job. A change has to outlast them.
_MIN_CHANGE_REQUESTS, _MIN_CHANGE_SECONDS = 15, 300
_MAX_CALL_FACTS = 3  # for one service, because a single early return removes many calls

_NETWORK_MEASURE, _LATENCY_MEASURE = "network time", "latency in traces"
_ORIGINATING_MEASURE = "rate of errors that begin in it"

_Edges = dict[Call, list[TraceReading]]


class TraceMeasure(NamedTuple):
    service: str
    signal: Signal
    measure: str
    unit: Unit = Unit.SECONDS
    subtype: Subtype | None = None


@dataclass(frozen=True, slots=True)
class FactBuilder:
    """Turns shifts and readings into `Evidence`."""

    scope: Scope
    source: str  # the feeds' names
    namespaces: Mapping[str, str]

    def abnormal(
        self, subject: TraceMeasure, shift: TraceShift, where: str = "", verb: str = ""
    ) -> Evidence:
        """State a shift. `verb` replaces "rose from ... to ...", and `where` is appended."""
        if shift.quantile != MEDIAN:
            subject = subject._replace(measure=f"p{shift.quantile * 100:.0f} {subject.measure}")
        before, during = (quantity(level, subject.unit) for level in (shift.before, shift.during))
        text = f"{verb or f'rose from {before} to {during}'} at {self.scope.clock(shift.onset)}"
        if shift.ended:
            text += f", until {self.scope.clock(shift.ended)}"
        update = {"abnormal": True, "onset": shift.onset, "ended": shift.ended}
        fact = self._fact(subject, shift, f"{text}, {where}" if where else text)
        return fact.model_copy(update=update)

    def tentative(self, subject: TraceMeasure, readings: Readings) -> list[Evidence]:
        """State a late rise that has too few readings to be proven, if there is one."""
        if not (shift := late_rise(readings, self.scope.window)):
            return []
        caveat = f"in the last {len(readings) - shift.period.start} sampled, too few to be sure"
        return [self.abnormal(subject, shift, caveat).model_copy(update={"tentative": True})]

    def high(self, subject: TraceMeasure, shift: TraceShift) -> Evidence:
        """State a share that is too high to be normal, but has no proven rise or onset."""
        before, during = (quantity(level, subject.unit) for level in (shift.before, shift.during))
        text = f"was {during} of {shift.period.stop - shift.period.start} sampled requests"
        fact = self._fact(subject, shift, f"{text} (was {before})" if shift.period.start else text)
        update = {"abnormal": True, "tentative": True}
        return fact.model_copy(update=update | ({} if shift.period.start else {"before": None}))

    def steady(self, subject: TraceMeasure, readings: Readings) -> list[Evidence]:
        """Describe readings with no proven shift. Return nothing if they are too few to judge."""
        if tentative := self.tentative(subject, readings):
            # Latency and errors spread to every caller, so report only where they begin.
            return [] if subject.signal in (Signal.LATENCY, Signal.ERRORS) else tentative
        if not (period := default_range(readings, self.scope.window)):
            return []
        if subject.unit is Unit.RATIO:
            shares = (float(part.mean()) for part in np.split(readings.values, [period.start]))
            shift = TraceShift(readings, period, next(shares), next(shares))
        elif (compared := Comparison(readings, period)) and compared.rise() < math.log(2):
            shift = compared.shift()
        else:
            return []
        before, during = (quantity(level, subject.unit) for level in (shift.before, shift.during))
        text = f"stayed at {during}" if before == during else f"stayed near {during} (was {before})"
        if subject.unit is Unit.RATIO and shift.during > shift.before:
            text = f"was {during} of {period.stop - period.start} sampled requests (was {before})"
        return [self._fact(subject, shift, text)]

    def _fact(self, subject: TraceMeasure, shift: TraceShift, text: str) -> Evidence:
        namespace, examples = self.namespaces.get(subject.service), _typical_readings(shift)
        query = f"{self.source}: service={json.dumps(subject.service, ensure_ascii=False)}"
        if (found_by := examples[0].trace.query) and found_by != self.source:
            query += f", such as {found_by}"
        return Evidence(
            service=subject.service,
            labels={"namespace": namespace} if namespace else {},
            signal=subject.signal,
            subtype=subject.subtype,
            measure=subject.measure,
            statement=f"{subject.measure} {text}",
            before=_rounded(shift.before),
            during=_rounded(shift.during),
            unit=subject.unit,
            abnormal=False,
            strength=round(shift.strength, 1),
            query=query,
            curve=self._curve(shift, subject.unit),
            trace_ids=tuple(dict.fromkeys(row.trace.id for row in examples if shift.strength)),
        )

    def _curve(self, shift: TraceShift, unit: Unit) -> Curve:
        start, end, readings = self.scope.baseline_start, self.scope.end, shift.readings
        cuts = np.searchsorted(readings.times, np.linspace(start, end, _CURVE_POINTS + 1)[1:-1])
        levels, ends = readings.values.tolist(), [0, *cuts.tolist(), len(readings)]
        values: list[float | None] = []
        for first, stop in pairwise(ends):
            if not (part := sorted(levels[first:stop])):
                values.append(None)
            elif unit is Unit.SECONDS:
                values.append(_rounded(part[int(len(part) * shift.quantile)]))
            else:
                values.append(_rounded(sum(part) / len(part)))
        return Curve(start=start, end=end, values=tuple(values))


def _typical_readings(shift: TraceShift) -> list[TraceReading]:
    """Pick readings typical of the new level. The slowest trace is often slow for other reasons."""
    start, stop = shift.period
    values = shift.readings.values[start:stop]
    if shift.during <= shift.before:
        typical = quantile(values)
    else:
        typical = quantile(values[values >= min(shift.during, values.max())], 0)
    nearest = np.argsort(np.abs(values - typical), kind="stable")[:_MAX_EXAMPLES]
    return [shift.readings.rows[start + n] for n in nearest]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def visit_readings(visits: Sequence[Visit], value: Callable[[Visit], float | None]) -> Readings:
    """Take one reading from each visit for which `value` is known."""
    return Readings.of(
        TraceReading(visit.trace, known, visit.operation)
        for visit in visits
        if (known := value(visit)) is not None
    )


def own_time(service: str, visits: Sequence[Visit], facts: FactBuilder) -> list[Evidence]:
    """Judge the time that the service spent on its requests while not waiting for a call."""
    subject = TraceMeasure(service, Signal.OWN_TIME, "own time")
    return judge_durations(subject, visit_readings(visits, lambda visit: visit.own_seconds), facts)


def latency(service: str, visits: Sequence[Visit], facts: FactBuilder) -> list[Evidence]:
    subject = TraceMeasure(service, Signal.LATENCY, _LATENCY_MEASURE)
    return judge_durations(subject, visit_readings(visits, lambda visit: visit.seconds), facts)


def slow_requests(service: str, visits: Sequence[Visit], facts: FactBuilder) -> list[Evidence]:
    """Report that a part of the service's requests became far slower, as with one bad replica."""
    readings = visit_readings(visits, lambda visit: visit.seconds)
    if not (shift := outlier_rise(readings, facts.scope.window)):
        return []
    durations = readings.values[shift.period.start : shift.period.stop]
    slow = durations[shift.readings.values[shift.period.start : shift.period.stop] > 0]
    usual = quantile(readings.values[: shift.period.start])
    timed = replace(shift, readings=readings, before=usual, during=quantile(slow))
    where = f"in {quantity(shift.during, Unit.RATIO)} of the sampled requests"
    return [facts.abnormal(TraceMeasure(service, Signal.LATENCY, _LATENCY_MEASURE), timed, where)]


def peer_time(service: str, visits: Sequence[Visit], facts: FactBuilder) -> Iterator[Evidence]:
    """Report slow calls to untraced peers. Time is per call, so more calls do not look slower."""
    by_peer = defaultdict(list)
    for visit in visits:
        for call in visit.peer_calls:
            by_peer[call.peer].append(TraceReading(visit.trace, call.seconds, call.operation))
    for peer, readings in sorted(by_peer.items()):
        measure = f"time in a call to {peer or 'an untraced peer'}"
        subject = TraceMeasure(service, Signal.PEER_TIME, measure)
        judged = judge_durations(subject, Readings.of(readings), facts)
        yield from (fact for fact in judged if fact.abnormal)


def judge_durations(
    subject: TraceMeasure, readings: Readings, facts: FactBuilder, name_parts: bool = True
) -> list[Evidence]:
    """State the slowdown in the readings, or else that they stayed steady."""
    if shift := _find_slowdown(readings, facts.scope.window):
        where = f"in {listed(shift.readings.parts, 2)}" if name_parts else ""
        return [facts.abnormal(subject, shift, where)]
    return facts.steady(subject, readings)


def _find_slowdown(readings: Readings, window: Span) -> TraceShift | None:
    """Find a slowdown, and narrow its readings to the slow parts if these alone still show it."""
    find = partial(level_rise, window=window)
    if not (shift := strongest_shift(readings, find)):
        return None
    rises = rises_by_part(readings, shift)
    # A part that rose far less than the rest did so for another reason, or by chance.
    threshold = max(MIN_RISE, max(rises.get(part, 0) for part in shift.readings.parts) / 3)
    slow = {part for part, rise in rises.items() if rise >= threshold}
    if slow == set(shift.readings.parts):
        return shift
    together = find(readings.only(slow))
    return together if together and together.strength >= shift.strength / 2 else shift


def error_rate(service: str, visits: Sequence[Visit], facts: FactBuilder) -> list[Evidence]:
    """Judge the share of the service's requests that failed, wherever the failure began."""
    readings = visit_readings(visits, lambda visit: visit.failed)
    subject = TraceMeasure(service, Signal.ERRORS, "error rate in traces", Unit.RATIO)
    shift = share_rise(readings, facts.scope.window)
    return [facts.abnormal(subject, shift)] if shift else facts.steady(subject, readings)


def originating_errors(service: str, visits: Sequence[Visit], facts: FactBuilder) -> list[Evidence]:
    """Report a rise in requests that failed although no service that they called did."""
    known = [visit for visit in visits if visit.failed is not None]
    readings = visit_readings(known, lambda visit: visit.began_failing)
    subject = TraceMeasure(service, Signal.ERRORS, _ORIGINATING_MEASURE, Unit.RATIO)
    if not (shift := strongest_shift(readings, partial(share_rise, window=facts.scope.window))):
        return facts.tentative(subject, readings)
    parts = set(shift.readings.parts)
    failed = [
        visit
        for visit in known
        if visit.began_failing and visit.operation in parts and visit.trace.time >= shift.onset
    ]
    operations = Counter(visit.operation for visit in failed)
    where = f"in {listed([name for name, _ in operations.most_common()], 2)}"
    calls = Counter(call for visit in failed for call in _failed_calls(visit))
    for call, count in calls.most_common(1):
        if count > len(failed) / 2:
            where += f", mostly on a failed call {call}"
    return [facts.abnormal(subject, shift, where)]


def unproven_errors(service: str, visits: Sequence[Visit], facts: FactBuilder) -> list[Evidence]:
    """Report many failures that begin in the service as a doubt, although no rise was proven."""
    known = [visit for visit in visits if visit.failed is not None]
    shift = high_share(visit_readings(known, lambda visit: visit.began_failing), facts.scope.window)
    subject = TraceMeasure(service, Signal.ERRORS, _ORIGINATING_MEASURE, Unit.RATIO)
    return [facts.high(subject, shift)] if shift else []


def _failed_calls(visit: Visit) -> list[str]:
    calls = {f"to {hop.callee}" for hop in visit.hops if hop.given_up}
    for call in visit.peer_calls:
        if call.failed:
            calls.add(f"to {call.peer}" if call.peer else f"named {call.operation}")
    return sorted(calls)


def unanswered_calls(visits: Sequence[Visit], facts: FactBuilder) -> Iterator[Evidence]:
    """Report failed calls that left no span in the callee, as happens when it is down."""
    by_callee = defaultdict(list)
    for visit in visits:
        for hop in visit.hops:
            lost = hop.failed and not hop.answered
            by_callee[hop.callee].append(TraceReading(visit.trace, lost, visit.service))
    for callee, calls in sorted(by_callee.items()):
        measure = "rate of unanswered calls"
        subject = TraceMeasure(callee, Signal.ERRORS, measure, Unit.RATIO, Subtype.UNANSWERED_CALLS)
        readings = Readings.of(calls)
        if shift := strongest_shift(readings, partial(share_rise, window=facts.scope.window)):
            rows = shift.readings.rows[shift.period.start : shift.period.stop]
            callers = listed(sorted({row.part for row in rows if row.value}), 2)
            yield facts.abnormal(subject, shift, f"from {callers}; they failed and it left no span")
        else:
            yield from facts.tentative(subject, readings)


def changed_calls(service: str, visits: Sequence[Visit], facts: FactBuilder) -> list[Evidence]:
    """Report the calls that appeared, vanished or multiplied in the service's requests."""
    by_operation = defaultdict(list)
    for visit in visits:
        # A failed request makes fewer calls, and is already reported as an error.
        if visit.complete and not visit.failed:
            by_operation[visit.operation].append(visit)
    groups = by_operation.values()
    changes = [fact for group in groups for fact in _call_changes(service, group, facts)]
    return sorted(changes, key=lambda fact: -fact.strength)[:_MAX_CALL_FACTS]


def _call_changes(service: str, visits: list[Visit], facts: FactBuilder) -> Iterator[Evidence]:
    operation, targets = visits[0].operation, [_call_targets(visit) for visit in visits]
    if all(called == targets[0] for called in targets):
        return
    tallies = [Counter(called) for called in targets]
    for target in sorted(set().union(*targets)):
        counts = Readings.of(
            TraceReading(visit.trace, tally[target], operation)
            for visit, tally in zip(visits, tallies, strict=True)
        )
        subject = TraceMeasure(service, Signal.CALLS, f"calls {target}", Unit.COUNT)
        shift = level_rise(counts, facts.scope.window, floor=1.0)
        if shift and _outlasts_streaks(shift) and shift.during >= 2 * max(1.5, shift.before):
            before, during = (quantity(n, Unit.COUNT) for n in (shift.before, shift.during))
            verb = f"multiplied from {before} to {during} a request"
            repeated = subject._replace(subtype=Subtype.REPEATED_CALLS)
            yield facts.abnormal(repeated, shift, f"in {operation}", verb)
        elif shift := _presence_shift(counts, facts, appeared=True):
            where = f"in {operation}, at {quantity(shift.during, Unit.COUNT)} a request"
            yield facts.abnormal(subject, shift, where, "appeared")
        elif shift := _presence_shift(counts, facts, appeared=False):
            where = f"in {operation}, from {quantity(shift.before, Unit.COUNT)} a request"
            yield facts.abnormal(subject, shift, where, "vanished")


def _call_targets(visit: Visit) -> list[str]:
    return [f"to {hop.callee}" for hop in visit.hops] + [
        f"to {call.peer} ({call.operation})" if call.peer else f"named {call.operation}"
        for call in visit.peer_calls
    ]


def _outlasts_streaks(shift: TraceShift) -> bool:
    start, stop = shift.period
    lasted = shift.readings.times[stop - 1] - shift.onset >= _MIN_CHANGE_SECONDS
    goes_on = not shift.ended and stop - start >= _MIN_CHANGE_REQUESTS
    return start >= _MIN_CHANGE_REQUESTS and bool(lasted or goes_on)


def _presence_shift(counts: Readings, facts: FactBuilder, appeared: bool) -> TraceShift | None:
    """Find a call going from absent to usual if `appeared`, or else from usual to absent."""
    flags = replace(counts, values=((counts.values > 0) == appeared).astype(float))
    if not (shift := share_rise(flags, facts.scope.window)):
        return None
    low, high = (shift.before, shift.during) if appeared else (1 - shift.during, 1 - shift.before)
    if low > _MAX_ABSENT_SHARE or high < _MIN_USUAL_SHARE or not _outlasts_streaks(shift):
        return None
    start, stop = shift.period
    before, during = float(counts.values[:start].mean()), float(counts.values[start:stop].mean())
    return TraceShift(counts, shift.period, before, during, min(shift.strength, _MAX_CALL_STRENGTH))


class _NetworkCandidate(NamedTuple):
    """How well a network problem at one service would explain the slow edges."""

    fit: tuple[int, int]  # slow edges less steady ones in the same direction; slow inbound edges
    slow: list[Call]
    shift: TraceShift


def network_time(visits: Sequence[Visit], facts: FactBuilder) -> Iterator[Evidence]:
    """Judge the network time of calls, and blame slow edges on the service that they share."""
    edges, window = _edge_readings(visits), facts.scope.window
    services = sorted({service for edge in edges for service in edge})
    scored = ((name, _network_candidate(name, edges, window)) for name in services)
    candidates = {name: candidate for name, candidate in scored if candidate}
    while candidates:
        service = max(candidates, key=lambda name: candidates[name].fit)
        _, slow, shift = candidates.pop(service)
        where = f"on {listed([_edge_name(edge) for edge in slow], 3)}"
        yield facts.abnormal(TraceMeasure(service, Signal.NETWORK, _NETWORK_MEASURE), shift, where)
        services.remove(service)
        edges = {edge: readings for edge, readings in edges.items() if edge not in slow}
        for name in sorted({name for edge in slow for name in edge} & candidates.keys()):
            del candidates[name]
            if candidate := _network_candidate(name, edges, window):
                candidates[name] = candidate
    for service in services:
        inbound = (reading for edge in edges if edge.callee == service for reading in edges[edge])
        subject = TraceMeasure(service, Signal.NETWORK, _NETWORK_MEASURE)
        yield from facts.steady(subject, Readings.of(inbound))


def _edge_readings(visits: Sequence[Visit]) -> _Edges:
    edges = defaultdict(list)
    for visit in visits:
        for hop in visit.hops:
            if hop.network_seconds is not None and hop.callee != visit.service:
                edge = Call(visit.service, hop.callee)
                name, seconds = _edge_name(edge), hop.network_seconds
                edges[edge].append(TraceReading(visit.trace, seconds, name, hop.operation))
    return edges


def _edge_name(edge: Call) -> str:
    return f"{edge.caller} → {edge.callee}"


def _network_candidate(service: str, edges: _Edges, window: Span) -> _NetworkCandidate | None:
    """Score `service` as the cause of its slow edges. In a tie, the callee wins."""
    by_name = {_edge_name(edge): edge for edge in edges if service in edge}
    readings = Readings.of(reading for edge in by_name.values() for reading in edges[edge])
    if not (shift := _find_slowdown(readings, window)):
        return None
    rises = rises_by_part(readings, shift)
    slow = [by_name[name] for name in shift.readings.parts if rises.get(name, 0) >= MIN_RISE]
    if not slow:
        return None
    inbound = [edge.callee == service for edge in slow]
    steady = [by_name[name] for name, rise in rises.items() if rise < MIN_RISE]
    against = sum((edge.callee == service) in inbound for edge in steady)
    return _NetworkCandidate((len(slow) - against, sum(inbound)), slow, shift)
