"""Levels that are bad whatever the baseline says."""

import numpy as np

from opsagent.analysis.change import DOUBTFUL, Shift
from opsagent.domain.series import Series, median
from opsagent.domain.signals import Signal
from opsagent.domain.time import Span
from opsagent.domain.units import Unit

_MANY_FAIL, _MOST_FAIL = 0.1, 0.5
_FULL = 0.95


def past_a_limit(series: Series, window: Span) -> Shift | None:
    inside = series.times >= window.start
    is_down = series.signal is Signal.CRASH and series.above
    if not ((series.unit is Unit.RATIO or is_down) and inside.any()):
        return None
    values, times = series.values[inside], series.times[inside]
    if series.signal is Signal.ERRORS:
        level = float(np.mean(values))
        strength = DOUBTFUL * ((level >= _MANY_FAIL) + 2 * (level >= _MOST_FAIL))
    elif is_down:
        level = median(values)
        strength = 3 * DOUBTFUL * (level >= series.above)
    else:
        level = median(values)
        strength = DOUBTFUL * (
            series.signal in (Signal.CONNECTION_POOL, Signal.DISK) and level >= _FULL
        )
    return (
        Shift(level, level, strength, Span(float(times[0]), float(times[-1]))) if strength else None
    )
