"""The simulated shop as a plugin sees it, so that the plugin's demo data agrees with the rest."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opsagent.demo.script import Release
from opsagent.demo.topology import ServiceRole
from opsagent.demo.world import World
from opsagent.domain.signals import Floats
from opsagent.util.units import Span

# A typical request spends this share of the p99 in the service itself.
_OWN_SHARE = 0.15
_NETWORK_SECONDS = 0.001
_USUAL_FAILURES = 0.0008
_TYPICAL_DELAY = 0.7  # of what the p99 gains


class Conduct(NamedTuple):
    """How a service treats a typical request at each of some moments."""

    own_seconds: Floats
    network_seconds: Floats  # there and back, on a call to it
    failure_chance: Floats  # of a failure that begins in it


@dataclass(frozen=True)
class Simulation:
    _world: World
    kept: Span  # there is no data outside it

    @property
    def routes(self) -> dict[str, str]:
        """By service. The first takes the users' requests."""
        services = self._world.topology.monitored
        return {one.name: one.route for one in services if one.role is ServiceRole.APPLICATION}

    @property
    def callees(self) -> dict[str, tuple[str, ...]]:
        return self._called(known=True)

    @property
    def peers(self) -> dict[str, tuple[str, ...]]:
        """What each service calls that is not in `routes`, such as a database."""
        return self._called(known=False)

    @property
    def traced(self) -> bool:
        return self._world.scenario.traces

    @property
    def releases(self) -> list[Release]:
        """A restart is a release of the version that was running."""
        return self._world.releases

    def conduct(self, service: str, times: Floats) -> Conduct:
        """Also of a peer."""
        flow = self._world.flow(times)
        usual = self._world.topology.named[service].p99_seconds * _OWN_SHARE
        delay = flow.own(service, lambda effect: effect.delay) + flow.queueing(service)
        failing = _USUAL_FAILURES + flow.own_failing(service) + flow.shed(service)
        return Conduct(
            own_seconds=usual + delay * _TYPICAL_DELAY,
            network_seconds=np.full(len(times), _NETWORK_SECONDS),
            failure_chance=np.minimum(failing, 1),
        )

    def down(self, service: str, times: Floats) -> Floats:
        """1 while it refuses connections and reports nothing, else 0."""
        return self._world.flow(times).down(service)

    def uniform(self, name: str, ticks: Floats) -> Floats:
        """Chance in (0, 1) that is always the same for one name and whole-numbered tick."""
        return self._world.uniform(name, ticks)

    def _called(self, known: bool) -> dict[str, tuple[str, ...]]:
        routes, named = self.routes, self._world.topology.named
        return {
            name: tuple(callee for callee in named[name].calls if (callee in routes) == known)
            for name in routes
        }
