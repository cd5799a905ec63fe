"""Whether a change has happened before: at the same time of day, every hour, or in bursts."""

import math
from dataclasses import dataclass

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.counts import Events, bursts_in
from opsagent.analysis.scale import floor_of
from opsagent.domain.signals import Series


@dataclass(frozen=True, slots=True)
class Recurrence:
    times: int
    when: str  # completes "as it did", as in "on two earlier days"
    unchecked: bool = False  # it happened once, and there is no data from further back
    daily: bool = False

    @classmethod
    def of(cls, hours: int, days: int, *, unchecked: bool) -> "Recurrence":
        parts = [
            *(["once in the hours before" if hours == 1 else "in the hours before"] * bool(hours)),
            *(["a day earlier" if days == 1 else "on earlier days"] * bool(days)),
        ]
        return cls(hours + days, " and ".join(parts), unchecked and bool(days), bool(days))

    @property
    def is_routine(self) -> bool:
        return self.times >= thresholds.MIN_RECURRENCES


def repeats(shift: Shift, earlier: Series, offset: float, floor: float | None = None) -> bool:
    """Whether the series, `offset` seconds from now, spent about as long at about this level."""
    if not shift.span:
        return False
    times = earlier.times - offset
    lasted = np.count_nonzero((times >= shift.span.start) & (times <= shift.span.end))
    away = np.abs(times - np.clip(times, shift.span.start, shift.span.end))
    floor = floor or floor_of(earlier)
    before, during = (math.log(max(level, 0) + floor) for level in (shift.before, shift.during))
    if not lasted or before == during:
        return False
    nearby = earlier.values[away <= thresholds.JOB_JITTER_SECONDS]
    progress = (np.log(np.maximum(nearby, 0) + floor) - before) / (during - before)
    longest = np.sort(progress)[-math.ceil(thresholds.SAME_DURATION * lasted) :]
    return bool(longest.mean() >= thresholds.SAME_RISE)


def other_bursts(shift: Shift, history: Events, floor: float) -> int:
    """How many other, separate bursts there were of about this size or more."""
    if not (shift.span and shift.counts):
        return 0
    size = shift.counts.count * (1 - shift.before / shift.during) / max(1, shift.bursts)
    found, last = 0, -math.inf
    for span, excess in bursts_in(history, floor):
        # Bursts in close succession are one occurrence, as are the first signs of this one.
        away = max(shift.span.start - span.end, span.start - shift.span.end)
        apart = min(span.start - last, away) > thresholds.FLAPPING_SECONDS
        brief = span.seconds <= thresholds.BURST_SECONDS
        if excess >= thresholds.SAME_BURST * size and brief and apart:
            found, last = found + 1, span.end
    return found
