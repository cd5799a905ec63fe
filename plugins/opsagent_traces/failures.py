"""Where errors begin: in a request that failed though no service that it called did."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from opsagent.plugin import Evidence, Signal, Unit, listed
from opsagent_traces.facts import Facts, Subject
from opsagent_traces.readings import Reading, Readings
from opsagent_traces.shifts import share_rise, strongest
from opsagent_traces.visits import Visit


def error_rate(service: str, visits: Sequence[Visit], facts: Facts) -> list[Evidence]:
    """Wherever they began."""
    known = (Reading(v.trace, v.failed, v.operation) for v in visits if v.failed is not None)
    readings = Readings.of(known)
    subject = Subject(service, Signal.ERRORS, "error rate in traces", Unit.RATIO)
    shift = share_rise(readings, facts.scope.window)
    return [facts.moved(subject, shift)] if shift else facts.steady(subject, readings)


def first_failures(service: str, visits: Sequence[Visit], facts: Facts) -> list[Evidence]:
    known = [visit for visit in visits if visit.failed is not None]
    readings = Readings.of(Reading(v.trace, v.began_failing, v.operation) for v in known)
    subject = Subject(service, Signal.ERRORS, "rate of errors that begin in it", Unit.RATIO)
    if not (shift := strongest(readings, partial(share_rise, window=facts.scope.window))):
        return []
    parts = set(shift.readings.parts)
    failed = [
        visit
        for visit in known
        if visit.began_failing and visit.operation in parts and visit.trace.time >= shift.onset
    ]
    operations = Counter(visit.operation for visit in failed)
    where = f"in {listed([name for name, _ in operations.most_common()], 2)}"
    peers = Counter(
        peer
        for visit in failed
        for peer in sorted(
            {call.peer or call.operation for call in visit.peer_calls if call.failed}
        )
    )
    for peer, count in peers.most_common(1):
        if count > len(failed) / 2:
            where += f", mostly on a failed call to {peer}"
    return [facts.moved(subject, shift, where)]
