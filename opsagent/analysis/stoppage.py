"""Requests that stop altogether. On a quiet service that is too small a fall for a shift."""

import math

from opsagent.analysis.change import FULL_BASELINE, Shift
from opsagent.domain.series import Series, median
from opsagent.domain.time import Span

COLLAPSED = 0.05  # of the usual rate
_LEAST_MISSING_REQUESTS, _LEAST_SECONDS = 20, 60
_MOST_STRENGTH = 20.0


def stoppage(traffic: Series, window: Span) -> Shift | None:
    times, values = traffic.times, traffic.values
    if len(values) <= FULL_BASELINE or (usual := median(values[:FULL_BASELINE])) <= 0:
        return None
    idle = values <= COLLAPSED * usual
    start = stop = int(idle.argmax())
    # Traffic that paused before comes in bursts.
    if not idle.any() or start < FULL_BASELINE or times[start] < window.start:
        return None
    while stop < len(idle) and idle[stop]:
        stop += 1
    seconds = (stop - start) * traffic.step
    missing = median(values[:start]) * seconds
    if stop - start < 2 or seconds < _LEAST_SECONDS or missing < _LEAST_MISSING_REQUESTS:
        return None
    return Shift(
        before=median(values[:start]),
        during=median(values[start:stop]),
        strength=min(_MOST_STRENGTH, 2 * math.sqrt(missing)),
        span=Span(float(times[start]), float(times[stop - 1])),
        ended=float(times[stop]) if len(times) - stop >= 2 else None,
    )
