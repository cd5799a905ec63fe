"""The scale on which values are compared, and how much a baseline varies on it."""

import math

import numpy as np

from opsagent.analysis import thresholds
from opsagent.domain.signals import Floats, Series, Signal, median
from opsagent.util.units import Unit

# Values are compared as log(value + floor), so that changes too small to matter cannot score.
_FLOORS = {
    Unit.SECONDS: 0.005,
    Unit.RATIO: 0.05,
    Unit.CORES: 0.02,
    Unit.BYTES: 32e6,
    Unit.BYTES_PER_SECOND: 1e4,
    Unit.PER_SECOND: 0.5,
    Unit.PER_MINUTE: 1.0,
    Unit.COUNT: 1.0,
    Unit.UNKNOWN: 0.05,
}
_SIGNAL_FLOORS = {
    (Signal.ERRORS, Unit.RATIO): thresholds.ERROR_RATE / 2,
    (Signal.REJECTIONS, Unit.RATIO): thresholds.REJECTION_FLOOR,
    (Signal.ERRORS, Unit.PER_SECOND): 0.05,
    (Signal.CRASH, Unit.PER_SECOND): 0.001,
}
_FILLING = (Signal.CONNECTION_POOL, Signal.DISK, Signal.CPU, Signal.MEMORY)
_SCARCE_HEADROOM = 0.3


def floor_of(series: Series) -> float:
    if series.tolerance and series.signal is Signal.ERRORS:
        return min(series.tolerance, thresholds.ERROR_RATE) / 2
    return _SIGNAL_FLOORS.get((series.signal, series.unit), _FLOORS[series.unit])


def min_spread_of(series: Series) -> float:
    """A team that minds a smaller slowdown than usual needs it to stand out as much."""
    if series.tolerance and series.signal is Signal.LATENCY:
        return thresholds.MIN_SPREAD * min(1, math.log(series.tolerance, thresholds.SLOWDOWN))
    return thresholds.MIN_SPREAD


def scaled(series: Series, floor: float | None = None) -> Floats:
    floor = floor or floor_of(series)
    level = np.log(np.maximum(series.values, 0) + floor)
    if series.unit is Unit.RATIO and series.signal in _FILLING:
        # From 70% to full is a small rise, but all of the headroom.
        level -= np.log(np.clip(1 - series.values, 0, _SCARCE_HEADROOM) + floor)
    return np.asarray(level)


def spread(
    baseline: Floats, least: float = thresholds.MIN_SPREAD, *, with_blips: bool = False
) -> float:
    """The standard deviation, but for the wildest sample in twenty.

    The baseline's own blips can excuse another blip, and nothing more.
    """
    deviations = np.sort(np.abs(baseline - median(baseline)))
    kept = deviations[: len(deviations) - math.ceil(len(deviations) / 20)]
    most = (
        math.inf if with_blips else max(thresholds.MAX_SPREAD_FROM_OUTLIERS, 4 * median(deviations))
    )
    return max(least, min(most, math.sqrt(float(np.mean(kept**2))))) if len(kept) else least
