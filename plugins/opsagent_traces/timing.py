"""Where a service's time went: into itself, or into something that has no spans."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from opsagent.plugin import Evidence, Signal, Span, listed
from opsagent_traces.facts import Facts, Measured
from opsagent_traces.readings import Readings, TraceReading
from opsagent_traces.shifts import MIN_RISE, TraceShift, level_rise, rises_by_part, strongest
from opsagent_traces.visits import Visit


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
