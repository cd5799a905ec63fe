"""States what changed in the traces as evidence."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
    late_rise,
    level_rise,
    quantile,
    rises_by_part,
    share_rise,
    strongest,
    usual_stretch,
)
from opsagent_traces.visits import Visit

_CURVE_POINTS, _EXAMPLES = 48, 3

# A call is absent where at most this share of requests makes it, and usual from this share.
_ABSENT, _USUAL = 0.05, 0.5
# What a count that goes from 0 to 1 scores on the log scale. A share would score far more.
_ONE_CALL = 7.0
# Requests of one shape come in streaks, as from one user or one job. A change has to outlast them.
_MIN_REQUESTS, _MIN_SECONDS = 15, 300
_MAX_FACTS = 3  # one early return removes many calls

_MEASURE = "network time"


class Measured(NamedTuple):
    service: str
    signal: Signal
    measure: str
    unit: Unit = Unit.SECONDS
    subtype: Subtype | None = None


@dataclass(frozen=True, slots=True)
class Facts:
    scope: Scope
    source: str  # the feeds' names
    namespaces: Mapping[str, str]

    def moved(
        self, subject: Measured, shift: TraceShift, where: str = "", verb: str = ""
    ) -> Evidence:
        if shift.quantile != MEDIAN:
            subject = subject._replace(measure=f"p{shift.quantile * 100:.0f} {subject.measure}")
        before, during = (quantity(level, subject.unit) for level in (shift.before, shift.during))
        text = f"{verb or f'rose from {before} to {during}'} at {self.scope.clock(shift.onset)}"
        if shift.ended:
            text += f", until {self.scope.clock(shift.ended)}"
        update = {"abnormal": True, "onset": shift.onset, "ended": shift.ended}
        fact = self._fact(subject, shift, f"{text}, {where}" if where else text)
        return fact.model_copy(update=update)

    def doubted(self, subject: Measured, readings: Readings) -> list[Evidence]:
        """For readings in which no shift was proven."""
        if not (shift := late_rise(readings, self.scope.window)):
            return []
        few = f"in the last {len(readings) - shift.stretch.start} sampled, too few to be sure"
        return [self.moved(subject, shift, few).model_copy(update={"tentative": True})]

    def steady(self, subject: Measured, readings: Readings) -> list[Evidence]:
        """Nothing where the readings are too few to show a change, or to rule one out."""
        if doubts := self.doubted(subject, readings):
            # Every caller shares these two. The doubt is raised where the trouble begins.
            return [] if subject.signal in (Signal.LATENCY, Signal.ERRORS) else doubts
        if not (stretch := usual_stretch(readings, self.scope.window)):
            return []
        if subject.unit is Unit.RATIO:
            shares = (float(part.mean()) for part in np.split(readings.values, [stretch.start]))
            shift = TraceShift(readings, stretch, next(shares), next(shares))
        elif (compared := Comparison(readings, stretch)) and compared.rise() < math.log(2):
            shift = compared.shift()
        else:
            return []
        before, during = (quantity(level, subject.unit) for level in (shift.before, shift.during))
        text = f"stayed at {during}" if before == during else f"stayed near {during} (was {before})"
        if subject.unit is Unit.RATIO and shift.during > shift.before:
            text = f"was {during} of {stretch.stop - stretch.start} sampled requests (was {before})"
        return [self._fact(subject, shift, text)]

    def _fact(self, subject: Measured, shift: TraceShift, text: str) -> Evidence:
        namespace, examples = self.namespaces.get(subject.service), _examples(shift)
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
            trace_ids=tuple(dict.fromkeys(one.trace.id for one in examples if shift.strength)),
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


def _examples(shift: TraceShift) -> list[TraceReading]:
    """Typical of the new level, as the slowest trace is often slow for reasons of its own."""
    start, stop = shift.stretch
    values = shift.readings.values[start:stop]
    if shift.during <= shift.before:
        typical = quantile(values)
    else:
        typical = quantile(values[values >= min(shift.during, values.max())], 0)
    nearest = np.argsort(np.abs(values - typical), kind="stable")[:_EXAMPLES]
    return [shift.readings.rows[start + n] for n in nearest]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def changed_calls(service: str, visits: Sequence[Visit], facts: Facts) -> list[Evidence]:
    by_operation = defaultdict(list)
    for visit in visits:
        # A request that failed stops short, which its error already tells.
        if visit.whole and not visit.failed:
            by_operation[visit.operation].append(visit)
    found = [fact for same in by_operation.values() for fact in _changes(service, same, facts)]
    return sorted(found, key=lambda fact: -fact.strength)[:_MAX_FACTS]


def _changes(service: str, visits: list[Visit], facts: Facts) -> Iterator[Evidence]:
    operation, targets = visits[0].operation, [_targets(visit) for visit in visits]
    if all(made == targets[0] for made in targets):
        return
    tallies = [Counter(made) for made in targets]
    for target in sorted(set().union(*targets)):
        counts = Readings.of(
            TraceReading(visit.trace, tally[target], operation)
            for visit, tally in zip(visits, tallies, strict=True)
        )
        subject = Measured(service, Signal.CALLS, f"calls {target}", Unit.COUNT)
        shift = level_rise(counts, facts.scope.window, floor=1.0)
        if shift and _outlasts_streaks(shift) and shift.during >= 2 * max(1.5, shift.before):
            before, during = (quantity(n, Unit.COUNT) for n in (shift.before, shift.during))
            verb = f"multiplied from {before} to {during} a request"
            repeated = subject._replace(subtype=Subtype.REPEATED_CALLS)
            yield facts.moved(repeated, shift, f"in {operation}", verb)
        elif shift := _turn(counts, facts, made=True):
            where = f"in {operation}, at {quantity(shift.during, Unit.COUNT)} a request"
            yield facts.moved(subject, shift, where, "appeared")
        elif shift := _turn(counts, facts, made=False):
            where = f"in {operation}, from {quantity(shift.before, Unit.COUNT)} a request"
            yield facts.moved(subject, shift, where, "vanished")


def _targets(visit: Visit) -> list[str]:
    return [f"to {hop.callee}" for hop in visit.hops] + [
        f"to {call.peer} ({call.operation})" if call.peer else f"named {call.operation}"
        for call in visit.peer_calls
    ]


def _outlasts_streaks(shift: TraceShift) -> bool:
    start, stop = shift.stretch
    lasted = shift.readings.times[stop - 1] - shift.onset >= _MIN_SECONDS
    goes_on = not shift.ended and stop - start >= _MIN_REQUESTS
    return start >= _MIN_REQUESTS and bool(lasted or goes_on)


def _turn(counts: Readings, facts: Facts, made: bool) -> TraceShift | None:
    """From absent to usual where `made`, and else the other way."""
    flags = replace(counts, values=((counts.values > 0) == made).astype(float))
    if not (shift := share_rise(flags, facts.scope.window)):
        return None
    rare, common = (shift.before, shift.during) if made else (1 - shift.during, 1 - shift.before)
    if rare > _ABSENT or common < _USUAL or not _outlasts_streaks(shift):
        return None
    start, stop = shift.stretch
    before, during = float(counts.values[:start].mean()), float(counts.values[start:stop].mean())
    return TraceShift(counts, shift.stretch, before, during, min(shift.strength, _ONE_CALL))


def own_time(service: str, visits: Sequence[Visit], facts: Facts) -> list[Evidence]:
    readings = (TraceReading(v.trace, v.own, v.operation) for v in visits if v.own is not None)
    return judged(Measured(service, Signal.OWN_TIME, "own time"), Readings.of(readings), facts)


def latency(service: str, visits: Sequence[Visit], facts: Facts) -> list[Evidence]:
    readings = Readings.of(TraceReading(v.trace, v.seconds, v.operation) for v in visits)
    return judged(Measured(service, Signal.LATENCY, "latency in traces"), readings, facts)


def peer_time(service: str, visits: Sequence[Visit], facts: Facts) -> Iterator[Evidence]:
    """For each call, so that more calls do not pass for slower ones."""
    by_peer = defaultdict(list)
    for visit in visits:
        for call in visit.peer_calls:
            by_peer[call.peer].append(TraceReading(visit.trace, call.seconds, call.operation))
    for peer, readings in sorted(by_peer.items()):
        measure = f"time in a call to {peer or 'an untraced peer'}"
        found = judged(Measured(service, Signal.PEER_TIME, measure), Readings.of(readings), facts)
        yield from (fact for fact in found if fact.abnormal)


def judged(
    subject: Measured, readings: Readings, facts: Facts, name_parts: bool = True
) -> list[Evidence]:
    if shift := slowdown(readings, facts.scope.window):
        where = f"in {listed(shift.readings.parts, 2)}" if name_parts else ""
        return [facts.moved(subject, shift, where)]
    return facts.steady(subject, readings)


def slowdown(readings: Readings, window: Span) -> TraceShift | None:
    """Its readings are those of the parts that slowed down, where these show it by themselves."""
    find = partial(level_rise, window=window)
    if not (shift := strongest(readings, find)):
        return None
    rises = rises_by_part(readings, shift)
    # A part that rose far less than the rest did so for another reason, or by chance.
    bar = max(MIN_RISE, max(rises.get(part, 0) for part in shift.readings.parts) / 3)
    slow = {part for part, rise in rises.items() if rise >= bar}
    if slow == set(shift.readings.parts):
        return shift
    together = find(readings.only(slow))
    return together if together and together.strength >= shift.strength / 2 else shift


def error_rate(service: str, visits: Sequence[Visit], facts: Facts) -> list[Evidence]:
    """Wherever they began."""
    known = (TraceReading(v.trace, v.failed, v.operation) for v in visits if v.failed is not None)
    readings = Readings.of(known)
    subject = Measured(service, Signal.ERRORS, "error rate in traces", Unit.RATIO)
    shift = share_rise(readings, facts.scope.window)
    return [facts.moved(subject, shift)] if shift else facts.steady(subject, readings)


def first_failures(service: str, visits: Sequence[Visit], facts: Facts) -> list[Evidence]:
    known = [visit for visit in visits if visit.failed is not None]
    readings = Readings.of(TraceReading(v.trace, v.began_failing, v.operation) for v in known)
    subject = Measured(service, Signal.ERRORS, "rate of errors that begin in it", Unit.RATIO)
    if not (shift := strongest(readings, partial(share_rise, window=facts.scope.window))):
        return facts.doubted(subject, readings)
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
    return [facts.moved(subject, shift, where)]


def unanswered_calls(visits: Sequence[Visit], facts: Facts) -> Iterator[Evidence]:
    """A service that is down has no spans, so only its callers' spans show it."""
    by_callee = defaultdict(list)
    for visit in visits:
        for hop in visit.hops:
            lost = hop.failed and not hop.answered
            by_callee[hop.callee].append(TraceReading(visit.trace, lost, visit.service))
    for callee, calls in sorted(by_callee.items()):
        measure = "rate of unanswered calls"
        subject = Measured(callee, Signal.ERRORS, measure, Unit.RATIO, Subtype.UNANSWERED_CALLS)
        readings = Readings.of(calls)
        if shift := strongest(readings, partial(share_rise, window=facts.scope.window)):
            rows = shift.readings.rows[shift.stretch.start : shift.stretch.stop]
            callers = listed(sorted({row.part for row in rows if row.value}), 2)
            yield facts.moved(subject, shift, f"from {callers}; they failed and it left no span")
        else:
            yield from facts.doubted(subject, readings)


def _failed_calls(visit: Visit) -> list[str]:
    calls = {f"to {hop.callee}" for hop in visit.hops if hop.given_up}
    for call in visit.peer_calls:
        if call.failed:
            calls.add(f"to {call.peer}" if call.peer else f"named {call.operation}")
    return sorted(calls)


Edges = dict[Call, list[TraceReading]]


class _NetworkCandidate(NamedTuple):
    """How well one service would account for some slow edges."""

    fit: tuple[int, int]
    slow: list[Call]
    shift: TraceShift


def network(visits: Sequence[Visit], facts: Facts) -> Iterator[Evidence]:
    edges, window = _edges(visits), facts.scope.window
    services = sorted({service for edge in edges for service in edge})
    claims = {name: claim for name in services if (claim := _claim(name, edges, window))}
    while claims:
        service = max(claims, key=lambda name: claims[name].fit)
        _, slow, shift = claims.pop(service)
        where = f"on {listed([_name(edge) for edge in slow], 3)}"
        yield facts.moved(Measured(service, Signal.NETWORK, _MEASURE), shift, where)
        services.remove(service)
        edges = {edge: readings for edge, readings in edges.items() if edge not in slow}
        for name in sorted({name for edge in slow for name in edge} & claims.keys()):
            del claims[name]
            if claim := _claim(name, edges, window):
                claims[name] = claim
    for service in services:
        inbound = (one for edge in edges if edge.callee == service for one in edges[edge])
        yield from facts.steady(Measured(service, Signal.NETWORK, _MEASURE), Readings.of(inbound))


def _edges(visits: Sequence[Visit]) -> Edges:
    edges = defaultdict(list)
    for visit in visits:
        for hop in visit.hops:
            if hop.gap is not None and hop.callee != visit.service:
                edge = Call(visit.service, hop.callee)
                edges[edge].append(TraceReading(visit.trace, hop.gap, _name(edge), hop.operation))
    return edges


def _name(edge: Call) -> str:
    return f"{edge.caller} → {edge.callee}"


def _claim(service: str, edges: Edges, window: Span) -> _NetworkCandidate | None:
    """Slow edges speak for it, and calm ones in that direction against. In a tie, the callee."""
    own = {_name(edge): edge for edge in edges if service in edge}
    readings = Readings.of(one for edge in own.values() for one in edges[edge])
    if not (shift := slowdown(readings, window)):
        return None
    rises = rises_by_part(readings, shift)
    slow = [own[name] for name in shift.readings.parts if rises.get(name, 0) >= MIN_RISE]
    if not slow:
        return None
    inward = [edge.callee == service for edge in slow]
    calm = [own[name] for name, rise in rises.items() if rise < MIN_RISE]
    against = sum((edge.callee == service) in inward for edge in calm)
    return _NetworkCandidate((len(slow) - against, sum(inward)), slow, shift)
