"""A measured signal of one service over time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from opsagent.domain.signals import Signal, Subtype
from opsagent.util.units import Unit

Floats = NDArray[np.float64]
# Anything beyond this is a stand-in for infinity, and would overflow a sum.
MAX_VALUE = 1e100


def median(values: Floats) -> float:
    # Many times quicker than np.median on arrays this small, and it imports nothing.
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    service: str
    signal: Signal
    measure: str  # what a person calls it: "p99 latency"
    unit: Unit
    times: Floats  # ascending
    values: Floats  # finite; a missing sample is left out
    query: str
    labels: Mapping[str, str] = field(default_factory=dict)
    # How many samples in a row one brief event can touch, as with a rate over several steps.
    smear: int = 1
    above: float = 0.0  # a rise that stays under this level does no harm
    subtype: Subtype | None = None
    quantile: float | None = None  # of a latency, such as 0.99
    requests: Floats | None = None  # for a share of requests: all of them a second, at each time
    tolerance: float | None = None  # the error rate or the slowdown that the settings name

    @property
    def step(self) -> float:
        return median(np.diff(self.times)) if len(self.times) > 1 else 0.0

    def at(self, positions: NDArray[np.bool_] | slice) -> "Series":
        """With only these samples."""
        requests = None if self.requests is None else self.requests[positions]
        times, values = self.times[positions], self.values[positions]
        return replace(self, times=times, values=values, requests=requests)

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for one series on any day."""
        return (self.service, self.signal, self.measure, *sorted(self.labels.items()))
