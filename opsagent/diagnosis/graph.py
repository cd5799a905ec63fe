"""The call graph."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from opsagent.domain.evidence import Call


class CallGraph:
    def __init__(self, calls: Iterable[Call]) -> None:
        self._callees: defaultdict[str, set[str]] = defaultdict(set)
        self._callers: defaultdict[str, set[str]] = defaultdict(set)
        self._below: dict[str, frozenset[str]] = {}
        self.calls = tuple(calls)
        for caller, callee in self.calls:
            if caller != callee:
                self._callees[caller].add(callee)
                self._callers[callee].add(caller)

    def __contains__(self, service: str) -> bool:
        return bool(self._callees.get(service) or self._callers.get(service))

    def callers(self, service: str) -> set[str]:
        return self._callers.get(service, set())

    def callees(self, service: str) -> set[str]:
        return self._callees.get(service, set())

    def below(self, service: str) -> frozenset[str]:
        """Return every service that this one calls, directly or indirectly."""
        if service not in self._below:
            reached: set[str] = set()
            frontier = {service}
            while frontier:
                frontier = {c for name in frontier for c in self._callees.get(name, ())} - reached
                reached |= frontier
            self._below[service] = frozenset(reached - {service})
        return self._below[service]

    def path_to(
        self, origin: str, harm: Mapping[str, float], asked: Sequence[str]
    ) -> tuple[str, ...]:
        """Return the chain of calls from where the trouble was felt down to `origin`.

        `harm` holds the services that were hurt with the origin. The path is empty if none calls
        it.
        """
        routes = self._routes(origin, harm)
        starts = [name for name in routes if name in harm and name != origin]
        fronts = [a for a in starts if not any(a in self.below(b) for b in starts)] or starts
        choices = [name for name in starts if name in asked] or fronts
        start = max(choices, key=lambda name: (len(routes[name]), harm[name], name), default=None)
        return routes[start] if start else ()

    def _routes(self, origin: str, harm: Mapping[str, float]) -> dict[str, tuple[str, ...]]:
        """Return each caller's route to `origin`: fewest unharmed services, then shortest."""
        routes: dict[str, tuple[str, ...]] = {}
        queue: list[tuple[int, int, float, tuple[str, ...]]] = [(0, 1, 0.0, (origin,))]
        while queue:
            calm, length, relief, route = heapq.heappop(queue)
            if route[0] not in routes:
                routes[route[0]] = route
                for caller in self.callers(route[0]) - routes.keys():
                    cost = calm + (caller not in harm), length + 1, relief - harm.get(caller, 0.0)
                    heapq.heappush(queue, (*cost, (caller, *route)))
        return routes
