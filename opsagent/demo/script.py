"""The terms that a scenario is written in. Times are seconds from the world's `fault_start`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opsagent.demo.topology import SimulatedService
from opsagent.domain.signals import Floats
from opsagent.util.units import DAY, MINUTE

Shape = Callable[[Floats], Floats]  # how strong an effect is at each moment; 1 is full


def during(start: float, end: float) -> Shape:
    return lambda since: ((since >= start) & (since < end)).astype(float)


def ramp(start: float, full: float, end: float) -> Shape:
    return lambda since: np.clip((since - start) / (full - start), 0, 1) * (since < end)


def bursts(starts: tuple[float, ...], seconds: float) -> Shape:
    return lambda since: np.sum([during(one, one + seconds)(since) for one in starts], axis=0)


def recent(events: tuple[float, ...]) -> Shape:
    """How many there were in the last five minutes, which is how an export shows a counter."""
    return bursts(events, 5 * MINUTE)


def daily(shape: Shape, begins: float = 0) -> Shape:
    """The shape's times count from `begins`, on every day."""
    return lambda since: shape((since - begins) % DAY)


def always(since: Floats) -> Floats:
    return np.ones_like(since)


END = 50 * MINUTE  # when somebody mends it
OUTAGE = during(0, END)


class ScenarioLine(NamedTuple):
    per_minute: float
    level: str
    logger: str
    message: str


@dataclass(frozen=True, slots=True)
class Effect:
    """What happens in one service, at full strength. What others feel of it follows by itself."""

    service: str
    shape: Shape = OUTAGE
    delay: float = 0  # seconds, on its p99
    failing: float = 0  # a share of its requests
    load: float = 0  # more requests, as a multiple of the usual ones
    down: bool = False  # it refuses connections and reports nothing
    gauges: Mapping[str, float] = field(default_factory=dict)  # added to these metrics
    lines: tuple[ScenarioLine, ...] = ()


@dataclass(frozen=True, slots=True)
class Release:
    """A restart is a release of the version that was running."""

    time: float
    service: str
    previous: str
    version: str


def restarts(service: str, version: str, times: tuple[float, ...]) -> tuple[Release, ...]:
    return tuple(Release(time, service, version, version) for time in times)


@dataclass(frozen=True, slots=True)
class Scenario:
    effects: tuple[Effect, ...]
    releases: tuple[Release, ...] = ()
    additions: tuple[tuple[SimulatedService, tuple[str, ...]], ...] = ()  # each with its callers
    # Callers time out and log each bad call, and requests pile up in the front end.
    cascades: bool = True
    call_graph: bool = True
    traces: bool = True
