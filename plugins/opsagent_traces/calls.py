"""Calls that appeared, vanished or multiplied, counted for each request of one operation."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opsagent.plugin import Evidence, Signal, Subtype, Unit, quantity
from opsagent_traces.facts import Facts, Measured
from opsagent_traces.readings import Readings, TraceReading
from opsagent_traces.shifts import TraceShift, level_rise, share_rise
from opsagent_traces.visits import Visit

# A call is absent where at most this share of requests makes it, and usual from this share.
_ABSENT, _USUAL = 0.05, 0.5
# What a count that goes from 0 to 1 scores on the log scale. A share would score far more.
_ONE_CALL = 7.0
# Requests of one shape come in streaks, as from one user or one job. A change has to outlast them.
_MIN_REQUESTS, _MIN_SECONDS = 15, 300
_MAX_FACTS = 3  # one early return removes many calls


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
