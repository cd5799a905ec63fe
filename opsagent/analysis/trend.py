"""Slow climbs, which no baseline shows because the baseline climbed too; and old beginnings."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from opsagent.analysis.changepoint import Shift
from opsagent.analysis.scale import floor_of, scaled, spread
from opsagent.analysis.thresholds import ABNORMAL, FULL_BASELINE, MIN_BASELINE
from opsagent.domain.signals import Floats, Series, median
from opsagent.util.units import MINUTE, Span

# A climb is fitted to the low points of this many stretches: a heap's peaks are only garbage.
_STRETCHES, _MIN_RISING = 12, 4
_MIN_FIT = 0.85  # a single step in the middle fits a straight line at 0.75
_MAX_STEP = 0.45  # of the whole climb
_MIN_GROWTH = 0.01
# A restart or a full collection gives back at least this share.
_DROP = 0.3
# Garbage collection comes round sooner than this.
_MIN_TOOTH_SECONDS = 15 * MINUTE
# A calm sample ends a search backwards sooner than a high one extends it.
_CALM_COUNTS = 3


@dataclass(frozen=True, slots=True)
class Trend:
    span: Span
    low: float
    high: float
    per_second: float
    dated: bool  # false where it was climbing already at the first sample

    def share_of(self, series: Series) -> float:
        return (self.high - self.low) / (self.low + floor_of(series))


def climb_in(series: Series) -> Trend | None:
    """Flat, or nothing, and then a steady rise up to the last sample."""
    if not (rough := _fitted(series)) or not rough.dated:
        return rough
    # A long flat past leaves few stretches to the climb, so it is fitted again without.
    near = series.times >= rough.span.start - rough.span.seconds / 2
    fine = _fitted(series.at(near))
    return fine if fine and fine.dated else rough


def _fitted(series: Series) -> Trend | None:
    if len(series.times) < FULL_BASELINE:
        return None
    parts = np.array_split(np.arange(len(series.times)), _STRETCHES)
    picked = [part[series.values[part].argsort()[len(part) // 4]] for part in parts]
    times, lows = series.times[picked], series.values[picked]
    if lows[-1] - lows[0] < _MIN_GROWTH * (lows[0] + floor_of(series)):
        return None
    knots = np.linspace(series.times[0], times[-_MIN_RISING], 8 * _STRETCHES)
    fit, knot, low, slope = max(_hinge(times, lows, float(knot)) for knot in knots)
    rise = slope * (series.times[-1] - knot)
    if fit < _MIN_FIT or slope <= 0 or np.diff(lows).max() > _MAX_STEP * rise:
        return None
    dated = bool(knot > series.times[parts[1][0]])
    start = knot if dated else float(series.times[0])
    low = low if dated else min(low, float(lows[0]))
    high = min(low + slope * (series.times[-1] - start), series.values.max())
    return Trend(Span(start, float(series.times[-1])), max(low, 0.0), float(high), slope, dated)


def _hinge(times: Floats, lows: Floats, knot: float) -> tuple[float, float, float, float]:
    """How well a line that bends upwards at the knot fits; the knot, the level and the slope."""
    since = np.maximum(times - knot, 0)
    across, up = since - since.mean(), lows - lows.mean()
    slope = float(across @ up / (across @ across))
    fit = slope * float(across @ up) / float(up @ up)
    return fit, knot, float(lows.mean() - slope * since.mean()), slope


def teeth(series: Series) -> list[Series]:
    """The stretches between sudden drops."""
    values = series.values
    # Averaging into long steps can spread one drop over two of them.
    fell = np.flatnonzero(values[2:] < (1 - _DROP) * values[:-2])
    firsts = fell[np.diff(fell, prepend=-2) > 1]
    bounds = pairwise([-2, *firsts, len(values) - 1])
    cuts = [slice(first + 2, last + 1) for first, last in bounds if last >= first + 2]
    return [series.at(cut) for cut in cuts]


def climb_between_restarts(series: Series, window: Span) -> Trend | None:
    """Of a process that is killed at the top and starts over. It begins with the first tooth."""
    found: list[Trend] = []
    dated = False
    for tooth in reversed(teeth(series)):
        long = tooth.times[-1] - tooth.times[0] >= _MIN_TOOTH_SECONDS
        if climb := climb_in(tooth) if long else None:
            found.append(climb)
            if dated := climb.dated:
                break
        elif tooth.times[-1] < window.start:
            dated = bool(long or tooth.times[0] > series.times[0])  # unless it was only cut short
            break
    if not found or found[0].span.end < window.start - series.step:
        return None
    first, highest = found[-1], max(found, key=lambda one: one.high)
    span = Span(first.span.start, found[0].span.end)
    return Trend(span, first.low, highest.high, highest.per_second, dated)


def start_of_level(series: Series, level: float) -> Shift | None:
    """When the series rose to the level at which it ends. None if it was there all along."""
    levels = scaled(series)
    target = float(scaled(replace(series, values=np.array([level])))[0])
    lowest = float(np.sort(levels)[min(MIN_BASELINE, len(levels)) - 1])
    gains = np.where(levels > (target + lowest) / 2, 1, -_CALM_COUNTS)
    start = len(levels) - 1 - int(np.cumsum(gains[::-1]).argmax())
    if start < MIN_BASELINE or gains[start] < 0:
        return None
    calm = slice(max(0, start - 5 * FULL_BASELINE), start)
    strength = (target - median(levels[calm])) / spread(levels[calm])
    span = Span(float(series.times[start]), float(series.times[-1]))
    shift = Shift(median(series.values[calm]), level, strength, span)
    return shift if strength >= ABNORMAL else None
