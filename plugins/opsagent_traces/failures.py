"""Where errors begin: in a request that failed though no service that it called did."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from opsagent.plugin import Evidence, Signal, Subtype, Unit, listed
from opsagent_traces.facts import Facts, Measured
from opsagent_traces.readings import Readings, TraceReading
from opsagent_traces.shifts import share_rise, strongest
from opsagent_traces.visits import Visit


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
