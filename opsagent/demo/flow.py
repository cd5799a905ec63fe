"""How a scenario's effects spread: delay and failure up the call graph, and load down it."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from opsagent.demo.script import Effect, Scenario
from opsagent.demo.topology import SimulatedService, Topology
from opsagent.domain.signals import Floats

_PASSED_ON = 0.97  # a cache or a fallback hides the rest
# A call that this share of requests makes decides the caller's p99.
_TAIL_REACH = 0.05
# Calls begin to time out at this delay, and this share more does with each further second.
_PATIENCE_SECONDS, _LATE_A_SECOND, _MAX_LATE = 1.0, 0.04, 0.3
# The front end's workers are held by bad calls, so requests that need none of them suffer too.
_QUEUEING, _RETRY_SECONDS, _SHED_A_SECOND = 0.7, 12.0, 0.025


class Flow:
    """The state of the services at some moments, worked out when it is asked for."""

    def __init__(self, topology: Topology, scenario: Scenario, since: Floats) -> None:
        self._topology, self._scenario, self._since = topology, scenario, since
        self._nothing = np.zeros_like(since)
        self._touched = topology.upstream(effect.service for effect in scenario.effects)
        self.delay, self.failing = cache(self._delay), cache(self._failing)
        self.load = cache(self._load)

    def own(self, name: str, amount: Callable[[Effect], float]) -> Floats:
        effects = (one for one in self._scenario.effects if one.service == name and amount(one))
        return self._sum(amount(one) * one.shape(self._since) for one in effects)

    def down(self, name: str) -> Floats:
        return self.own(name, lambda effect: effect.down)

    def own_failing(self, name: str) -> Floats:
        return self.own(name, lambda effect: effect.failing + effect.down)

    def late(self, name: str) -> Floats:
        """The share of calls to it that the caller gives up on."""
        over = (self.delay(name) - _PATIENCE_SECONDS) * self._scenario.cascades
        return np.clip(over * _LATE_A_SECOND, 0, _MAX_LATE)

    def queueing(self, name: str) -> Floats:
        """Seconds that requests wait for a worker of the front end."""
        front = self._topology.services[0]
        if name != front.name or not self._scenario.cascades:
            return self._nothing
        retrying = np.minimum(self._inherited_failing(front) * _RETRY_SECONDS, 2)
        return self._inherited_delay(front) * _QUEUEING + retrying

    def shed(self, name: str) -> Floats:
        """The share of requests that find no worker."""
        return np.maximum(self.queueing(name) - 0.3, 0) * _SHED_A_SECOND

    def _delay(self, name: str) -> Floats:
        inherited = self._inherited_delay(self._topology.named[name])
        return self.own(name, lambda effect: effect.delay) + inherited + self.queueing(name)

    def _failing(self, name: str) -> Floats:
        inherited = self._inherited_failing(self._topology.named[name])
        return np.minimum(self.own_failing(name) + inherited + self.shed(name), 1)

    def _load(self, name: str) -> Floats:
        """Requests beyond the usual, as a multiple of those."""
        topology = self._topology
        sent = (topology.share(one, name) * self.load(one.name) for one in topology.callers[name])
        return self.own(name, lambda effect: effect.load) + self._sum(sent)

    def _inherited_delay(self, caller: SimulatedService) -> Floats:
        felt = [
            min(1, reach / _TAIL_REACH) * self.delay(name) for name, reach in self._needs(caller)
        ]
        return np.asarray(_PASSED_ON * np.max([self._nothing, *felt], axis=0))

    def _inherited_failing(self, caller: SimulatedService) -> Floats:
        return _PASSED_ON * self._sum(
            reach * (self.failing(name) + self.late(name)) for name, reach in self._needs(caller)
        )

    def _needs(self, caller: SimulatedService) -> list[tuple[str, float]]:
        touched = (name for name in caller.calls if name in self._touched)
        return [(name, self._topology.reach(caller, name)) for name in touched]

    def _sum(self, parts: Iterable[Floats]) -> Floats:
        return sum(parts, self._nothing)
