"""The time between a caller's span and its callee's, put down to the service that it follows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsagent.plugin import Call, Evidence, Signal, Span, listed
from opsagent_traces.facts import Facts, Measured
from opsagent_traces.readings import Readings, TraceReading
from opsagent_traces.shifts import MIN_RISE, TraceShift, rises_by_part
from opsagent_traces.timing import slowdown
from opsagent_traces.visits import Visit

_MEASURE = "network time"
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
