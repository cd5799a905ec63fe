"""Reasons to take a shift less seriously than its size suggests."""

import math
import re
from dataclasses import replace

import numpy as np

from opsagent.analysis.change import Shift
from opsagent.analysis.scale import floor_of
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.units import Unit

# With fewer requests than this, a percentile or an error rate is a handful of anecdotes.
_ENOUGH_REQUESTS = 100
# A few slow or failed requests are no incident, whatever their share.
_ENOUGH_HARMED = 8
_QUANTILE = re.compile(r"(?<![a-z])p(\d{2,3})(?!\d)", re.IGNORECASE)
# Yesterday counts as the same where it went this much of the way, on a log scale.
_SAME_RISE = 0.8
# A nightly job does not start on the same second each night.
_JOB_JITTER_SECONDS = 600


def quantile_of(series: Series) -> float | None:
    return float(f"0.{found[1]}") if (found := _QUANTILE.search(series.measure)) else None


def weighed_by_requests(
    shift: Shift, series: Series, traffic: Series | None, *, alone: bool = True
) -> Shift:
    """`alone` says that no other percentile shows how far down the slowness reaches."""
    if not (shift.span and traffic):
        return shift
    inside = (traffic.times >= shift.span.start) & (traffic.times <= shift.span.end)
    rate = max(0.0, traffic.values[inside].mean() if inside.any() else 0)
    # A stuck service completes no requests, so its usual traffic counts. A failed one is complete.
    if series.signal is not Signal.ERRORS or not rate:
        rate = max(rate, traffic.values.mean())
    seconds = shift.span.seconds + traffic.step
    requests = rate * seconds
    harmed = math.inf
    if series.signal is Signal.ERRORS and series.unit is Unit.RATIO:
        harmed = requests * shift.during
    elif quantile := quantile_of(series):
        # Where a step has few requests, its p99 is the slowest one.
        slowest = min(requests, seconds / (series.step * series.smear))
        harmed = max(slowest, requests * (1 - quantile))
        if alone:  # it may be anything from those to all
            harmed = math.sqrt(harmed * requests)
    share = math.sqrt(min(1, requests / _ENOUGH_REQUESTS)) * min(1, harmed / _ENOUGH_HARMED)
    return replace(shift, strength=shift.strength * share)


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
