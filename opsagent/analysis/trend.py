"""Finds slow growth, replicas that differ from the rest, and changes that recur."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, floor_of, scaled, spread
from opsagent.analysis.counts import Events, bursts_in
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

# Only a first sieve: what passes is then judged like any other series.
_MIN_RISE = math.log(1.5)
_AGAINST_THE_REST = 3
_MAX_PARTS = 3
_LATENCY_FLOOR, _MIN_REQUESTS = 0.005, 10
_ERROR_FLOOR, _MIN_FAILURES = 0.01, 5
_STIR_SAMPLES, _MIN_STIR = 3, 1.1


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


Part = TypeVar("Part", bound=Hashable)


class ReplicaTotals(NamedTuple):
    """Per step: seconds spent or failures, and requests."""

    amount: Floats
    requests: Floats


def slowing(
    tallies: Mapping[Part, ReplicaTotals], inside: NDArray[np.bool_], *, alike: bool
) -> dict[Part, float]:
    return _rises(tallies, inside, alike, _LATENCY_FLOOR, 0)


def failing_more(
    tallies: Mapping[Part, ReplicaTotals], inside: NDArray[np.bool_], *, alike: bool
) -> dict[Part, float]:
    return _rises(tallies, inside, alike, _ERROR_FLOOR, _MIN_FAILURES)


def _rises(
    tallies: Mapping[Part, ReplicaTotals],
    inside: NDArray[np.bool_],
    alike: bool,
    floor: float,
    least_amount: float,
) -> dict[Part, float]:
    """Each part's worst step in the window against its baseline, on a log scale.

    Replicas are `alike`, so a new one is held against the baseline of them all.
    """
    before = {
        part: (float(amount[~inside].sum()), float(requests[~inside].sum()))
        for part, (amount, requests) in tallies.items()
    }
    pooled = [sum(column) for column in zip(*before.values(), strict=True)]
    rises = {}
    for part, (amount, requests) in tallies.items():
        spent, served = pooled if alike and not before[part][1] else before[part]
        if served and requests[inside].any():
            enough = inside & (requests >= _MIN_REQUESTS) & (amount >= least_amount)
            worst = (amount[enough] / requests[enough]).max(initial=0)
            rises[part] = max(0.0, math.log((worst + floor) / (spent / served + floor)))
    return rises


def standing_out(scores: Mapping[Part, float]) -> list[Part]:
    """None where most parts moved: then it is the service that is ill."""
    ranked = sorted(scores, key=lambda part: -scores[part])
    worst = [p for p in ranked if scores[p] >= max(_MIN_RISE, scores[ranked[0]] / 2)]
    rest = [scores[part] for part in ranked[len(worst) :]]
    if not worst or len(worst) > min(_MAX_PARTS, len(rest)):
        return []
    return worst if scores[worst[-1]] >= _AGAINST_THE_REST * float(np.median(rest)) else []


def stir(series: Series, window: Span) -> float:
    """How far a mean latency rose over three samples, if by more than it did in the baseline."""
    first = int(np.searchsorted(series.times, window.start))
    if min(first, len(series.times) - first) < _STIR_SAMPLES:
        return 0.0
    before, during = (
        np.convolve(part, np.ones(_STIR_SAMPLES) / _STIR_SAMPLES, "valid")
        for part in (series.values[:first], series.values[first:])
    )
    bar = max(before.max(), _MIN_STIR * np.median(before)) or math.inf
    return max(0.0, float(during.max() / bar) - 1)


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
