"""Who calls whom."""

from collections import defaultdict
from collections.abc import Iterable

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
        """All that the service calls, directly or not."""
        if service not in self._below:
            reached: set[str] = set()
            frontier = {service}
            while frontier:
                frontier = {c for name in frontier for c in self._callees.get(name, ())} - reached
                reached |= frontier
            self._below[service] = frozenset(reached - {service})
        return self._below[service]
