"""The chain of calls from where the trouble was felt to where it began."""

import heapq
from collections.abc import Mapping, Sequence

from opsagent.analysis.graph import CallGraph


def path_to(
    origin: str, harm: Mapping[str, float], asked: Sequence[str], graph: CallGraph
) -> tuple[str, ...]:
    """`harm` has those that suffered with the origin. Empty where none of them calls it."""
    routes = _routes(origin, harm, graph)
    starts = [name for name in routes if name in harm and name != origin]
    fronts = [a for a in starts if not any(a in graph.below(b) for b in starts)] or starts
    choices = [name for name in starts if name in asked] or fronts
    start = max(choices, key=lambda name: (len(routes[name]), harm[name], name), default=None)
    return routes[start] if start else ()


def _routes(origin: str, harm: Mapping[str, float], graph: CallGraph) -> dict[str, tuple[str, ...]]:
    """From each caller, by way of the fewest services that did not suffer, then the shortest."""
    routes: dict[str, tuple[str, ...]] = {}
    queue: list[tuple[int, int, float, tuple[str, ...]]] = [(0, 1, 0.0, (origin,))]
    while queue:
        calm, length, relief, route = heapq.heappop(queue)
        if route[0] not in routes:
            routes[route[0]] = route
            for caller in graph.callers(route[0]) - routes.keys():
                cost = calm + (caller not in harm), length + 1, relief - harm.get(caller, 0.0)
                heapq.heappush(queue, (*cost, (caller, *route)))
    return routes
