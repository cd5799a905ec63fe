"""The simulated shop as a plugin sees it, so that the plugin's demo data agrees with the rest."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opsagent.demo.world import SERVICES, STARVED, WAIT_SECONDS, Release, World
from opsagent.domain.series import Floats
from opsagent.domain.time import Span

# A typical request spends this share of the p99 in the service itself.
_OWN_SHARE = 0.15
_NETWORK_SECONDS = 0.001
_USUAL_FAILURES, _STARVED_FAILURES = 0.0008, 0.08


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
        return {service.name: service.route for service in SERVICES}

    @property
    def callees(self) -> dict[str, tuple[str, ...]]:
        return {service.name: service.calls for service in SERVICES}

    @property
    def releases(self) -> list[Release]:
        return self._world.releases

    def conduct(self, service: str, times: Floats) -> Conduct:
        usual = next(one.p99_seconds for one in SERVICES if one.name == service) * _OWN_SHARE
        starved = self._world.starved(times) * (service == STARVED)
        return Conduct(
            own_seconds=usual + starved * WAIT_SECONDS * 0.7,
            network_seconds=np.full(len(times), _NETWORK_SECONDS),
            failure_chance=_USUAL_FAILURES + starved * _STARVED_FAILURES,
        )

    def uniform(self, name: str, ticks: Floats) -> Floats:
        """Chance in (0, 1) that is always the same for one name and whole-numbered tick."""
        return self._world.uniform(name, ticks)
