"""Finds slow growth, replicas that differ from the rest, and changes that recur.

Comparing with the baseline misses slow growth, because the baseline was growing too.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, floor_of, scaled, spread
from opsagent.analysis.counts import EventCounts, bursts_in
from opsagent.analysis.thresholds import ABNORMAL, FULL_BASELINE_SAMPLES, MIN_BASELINE_SAMPLES
from opsagent.domain.signals import Floats, Series, median
from opsagent.util.units import MINUTE, Span

# A trend is fitted to the low points of this many stretches, as a heap's peaks are only garbage.
_STRETCHES, _MIN_RISING_STRETCHES = 12, 4
_MIN_FIT = 0.85  # a single step in the middle fits a straight line at 0.75
_MAX_STEP_SHARE = 0.45  # the largest share of the rise that one step may make up
_MIN_GROWTH = 0.01
# A restart or a full garbage collection frees at least this share.
_MIN_DROP_SHARE = 0.3
# Drops that are closer together than this are garbage collections, and not restarts.
_MIN_SEGMENT_SECONDS = 15 * MINUTE
# In the backward search for an onset, one normal sample offsets this many high ones.
_NORMAL_SAMPLE_WEIGHT = 3

# These only preselect replicas and endpoints. Those selected are then judged like any series.
_MIN_OUTLIER_RISE = math.log(1.5)
_MIN_OUTLIER_FACTOR = 3
_MAX_OUTLIERS = 3
_LATENCY_FLOOR, _MIN_REQUESTS = 0.005, 10
_ERROR_FLOOR, _MIN_FAILURES = 0.01, 5
_BUMP_SAMPLES, _MIN_BUMP_FACTOR = 3, 1.1

_Part = TypeVar("_Part", bound=Hashable)  # identifies a replica or an endpoint


@dataclass(frozen=True, slots=True)
class Trend:
    span: Span
    low: float
    high: float
    per_second: float
    dated: bool  # false if it was already rising at the first sample

    def share_of(self, series: Series) -> float:
        """Return the rise as a share of the starting level."""
        return (self.high - self.low) / (self.low + floor_of(series))


def find_trend(series: Series) -> Trend | None:
    """Find a steady rise that lasts until the final sample, and may follow a flat stretch."""
    if not (rough := _fit_trend(series)) or not rough.dated:
        return rough
    # A long flat start leaves few stretches for the rise, so fit again without most of it.
    near = series.times >= rough.span.start - rough.span.seconds / 2
    fine = _fit_trend(series.at(near))
    return fine if fine and fine.dated else rough


def split_at_drops(series: Series) -> list[Series]:
    """Split a series at its sudden drops, such as restarts cause in memory use."""
    values = series.values
    # Averaging into long steps can spread one drop over two of them.
    fell = np.flatnonzero(values[2:] < (1 - _MIN_DROP_SHARE) * values[:-2])
    firsts = fell[np.diff(fell, prepend=-2) > 1]
    bounds = pairwise([-2, *firsts, len(values) - 1])
    cuts = [slice(first + 2, last + 1) for first, last in bounds if last >= first + 2]
    return [series.at(cut) for cut in cuts]


def find_trend_across_restarts(series: Series, window: Span) -> Trend | None:
    """Find a rise that restarts keep resetting. The trend starts with the first of the rises."""
    trends: list[Trend] = []
    dated = False
    for segment in reversed(split_at_drops(series)):
        long = segment.times[-1] - segment.times[0] >= _MIN_SEGMENT_SECONDS
        if trend := find_trend(segment) if long else None:
            trends.append(trend)
            if dated := trend.dated:
                break
        elif segment.times[-1] < window.start:
            dated = bool(long or segment.times[0] > series.times[0])  # unless the data starts here
            break
    if not trends or trends[0].span.end < window.start - series.step:
        return None
    first, highest = trends[-1], max(trends, key=lambda candidate: candidate.high)
    span = Span(first.span.start, trends[0].span.end)
    return Trend(span, first.low, highest.high, highest.per_second, dated)


def find_level_onset(series: Series, level: float) -> Shift | None:
    """Find when the series rose to `level`, where it ends. Return None if it was always there."""
    levels = scaled(series)
    target = float(scaled(replace(series, values=np.array([level])))[0])
    lowest = float(np.sort(levels)[min(MIN_BASELINE_SAMPLES, len(levels)) - 1])
    gains = np.where(levels > (target + lowest) / 2, 1, -_NORMAL_SAMPLE_WEIGHT)
    start = len(levels) - 1 - int(np.cumsum(gains[::-1]).argmax())
    if start < MIN_BASELINE_SAMPLES or gains[start] < 0:
        return None
    calm = slice(max(0, start - 5 * FULL_BASELINE_SAMPLES), start)
    strength = (target - median(levels[calm])) / spread(levels[calm])
    span = Span(float(series.times[start]), float(series.times[-1]))
    shift = Shift(median(series.values[calm]), level, strength, span)
    return shift if strength >= ABNORMAL else None


def _fit_trend(series: Series) -> Trend | None:
    if len(series.times) < FULL_BASELINE_SAMPLES:
        return None
    parts = np.array_split(np.arange(len(series.times)), _STRETCHES)
    picked = [part[series.values[part].argsort()[len(part) // 4]] for part in parts]
    times, lows = series.times[picked], series.values[picked]
    if lows[-1] - lows[0] < _MIN_GROWTH * (lows[0] + floor_of(series)):
        return None
    knots = np.linspace(series.times[0], times[-_MIN_RISING_STRETCHES], 8 * _STRETCHES)
    fit, knot, low, slope = _best_hinge(times, lows, knots)
    rise = slope * (series.times[-1] - knot)
    if fit < _MIN_FIT or slope <= 0 or np.diff(lows).max() > _MAX_STEP_SHARE * rise:
        return None
    dated = bool(knot > series.times[parts[1][0]])
    start = knot if dated else float(series.times[0])
    low = low if dated else min(low, float(lows[0]))
    high = min(low + slope * (series.times[-1] - start), series.values.max())
    return Trend(Span(start, float(series.times[-1])), max(low, 0.0), float(high), slope, dated)


def _best_hinge(times: Floats, lows: Floats, knots: Floats) -> tuple[float, float, float, float]:
    """Fit lines that are flat until a knot. Return the best one's R², knot, level and slope."""
    since = np.maximum(times - knots[:, None], 0)
    across, up = since - since.mean(axis=1, keepdims=True), lows - lows.mean()
    slopes = across @ up / (across * across).sum(axis=1)
    fits = slopes * (across @ up) / (up @ up)
    # Every knot before the first low fits equally well, apart from rounding.
    best = int(np.flatnonzero(fits >= fits.max() - 1e-12)[-1])
    level = lows.mean() - slopes[best] * since[best].mean()
    return float(fits[best]), float(knots[best]), float(level), float(slopes[best])


class ReplicaTotals(NamedTuple):
    """A replica's or endpoint's totals in each step. `amount` is seconds spent, or failures."""

    amount: Floats
    requests: Floats


def latency_rises(
    totals: Mapping[_Part, ReplicaTotals], inside: NDArray[np.bool_], *, alike: bool
) -> dict[_Part, float]:
    """Return how far each part's mean latency rose, on a log scale."""
    return _part_rises(totals, inside, alike, _LATENCY_FLOOR, 0)


def error_rate_rises(
    totals: Mapping[_Part, ReplicaTotals], inside: NDArray[np.bool_], *, alike: bool
) -> dict[_Part, float]:
    """Return how far each part's error rate rose, on a log scale."""
    return _part_rises(totals, inside, alike, _ERROR_FLOOR, _MIN_FAILURES)


def pick_outliers(scores: Mapping[_Part, float]) -> list[_Part]:
    """Return the few parts that rose far more than the rest, or none if most of them rose."""
    ranked = sorted(scores, key=lambda part: -scores[part])
    bar = max(_MIN_OUTLIER_RISE, scores[ranked[0]] / 2) if ranked else 0
    worst = [part for part in ranked if scores[part] >= bar]
    rest = [scores[part] for part in ranked[len(worst) :]]
    if not worst or len(worst) > min(_MAX_OUTLIERS, len(rest)):
        return []
    return worst if scores[worst[-1]] >= _MIN_OUTLIER_FACTOR * float(np.median(rest)) else []


def latency_bump(series: Series, window: Span) -> float:
    """Return how far the 3-sample average of a latency exceeds its baseline peak, as a share."""
    first = int(np.searchsorted(series.times, window.start))
    if min(first, len(series.times) - first) < _BUMP_SAMPLES:
        return 0.0
    before, during = (
        np.convolve(part, np.ones(_BUMP_SAMPLES) / _BUMP_SAMPLES, "valid")
        for part in (series.values[:first], series.values[first:])
    )
    bar = max(before.max(), _MIN_BUMP_FACTOR * np.median(before)) or math.inf
    return max(0.0, float(during.max() / bar) - 1)


def _part_rises(
    totals: Mapping[_Part, ReplicaTotals],
    inside: NDArray[np.bool_],
    alike: bool,
    floor: float,
    least_amount: float,
) -> dict[_Part, float]:
    """Compare each part's worst step in the window with its baseline, on a log scale.

    If the parts are `alike`, as replicas are, a new one is compared with the baseline of them all.
    """
    before = {
        part: (float(amount[~inside].sum()), float(requests[~inside].sum()))
        for part, (amount, requests) in totals.items()
    }
    pooled = [sum(column) for column in zip(*before.values(), strict=True)]
    rises = {}
    for part, (amount, requests) in totals.items():
        spent, served = pooled if alike and not before[part][1] else before[part]
        if served and requests[inside].any():
            enough = inside & (requests >= _MIN_REQUESTS) & (amount >= least_amount)
            worst = (amount[enough] / requests[enough]).max(initial=0)
            rises[part] = max(0.0, math.log((worst + floor) / (spent / served + floor)))
    return rises


@dataclass(frozen=True, slots=True)
class Recurrence:
    times: int
    when: str  # completes "as it did ...", as in "on earlier days"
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


def happened_before(
    shift: Shift, earlier: Series, offset: float, floor: float | None = None
) -> bool:
    """Return whether `earlier`, `offset` seconds away, was about as high for about as long."""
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


def count_other_bursts(shift: Shift, history: EventCounts, floor: float) -> int:
    """Count the other, separate bursts in `history` that are of comparable size or larger."""
    if not (shift.span and shift.counts):
        return 0
    size = shift.counts.count * (1 - shift.before / shift.during) / max(1, shift.bursts)
    count, last = 0, -math.inf
    for span, excess in bursts_in(history, floor):
        # Bursts close together are one occurrence. Those close to this one are part of it.
        away = max(shift.span.start - span.end, span.start - shift.span.end)
        apart = min(span.start - last, away) > thresholds.FLAPPING_SECONDS
        brief = span.seconds <= thresholds.BURST_SECONDS
        if excess >= thresholds.SAME_BURST * size and brief and apart:
            count, last = count + 1, span.end
    return count
