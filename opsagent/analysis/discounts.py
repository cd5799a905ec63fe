"""Reasons to take a shift less seriously than its size suggests."""

import math
from dataclasses import replace

import numpy as np

from opsagent.analysis.change import Shift
from opsagent.analysis.scale import floor_of
from opsagent.domain.series import Series

# With fewer requests than this, a percentile or an error rate is a handful of anecdotes.
_ENOUGH_REQUESTS = 100
# Yesterday counts as the same where it went this much of the way, on a log scale.
_SAME_RISE = 0.8
# A nightly job does not start on the same second each night.
_JOB_JITTER_SECONDS = 600


def weighed_by_requests(shift: Shift, traffic: Series | None) -> Shift:
    """Traffic outside the shift counts too, as a stuck service completes no requests."""
    if not (shift.span and traffic):
        return shift
    inside = (traffic.times >= shift.span.start) & (traffic.times <= shift.span.end)
    rate = max(0.0, traffic.values.mean(), traffic.values[inside].mean() if inside.any() else 0)
    requests = rate * (shift.span.seconds + traffic.step)
    return replace(shift, strength=shift.strength * math.sqrt(min(1, requests / _ENOUGH_REQUESTS)))


def repeats(shift: Shift, earlier: Series, offset: float, floor: float | None = None) -> bool:
    """Whether the series, `offset` seconds from now, spent about as long at about this level."""
    if not shift.span:
        return False
    times = earlier.times - offset
    lasted = np.count_nonzero((times >= shift.span.start) & (times <= shift.span.end))
    nearby = np.abs(times - np.clip(times, shift.span.start, shift.span.end)) <= _JOB_JITTER_SECONDS
    floor = floor or floor_of(earlier)
    before, during = (math.log(max(level, 0) + floor) for level in (shift.before, shift.during))
    if not lasted or before == during:
        return False
    progress = (np.log(np.maximum(earlier.values[nearby], 0) + floor) - before) / (during - before)
    return bool(np.count_nonzero(progress >= _SAME_RISE) >= lasted / 2)
