"""Finds whether, when and how far a series moved away from its baseline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import (
    ABNORMAL,
    DOUBTFUL,
    FLAPPING_SECONDS,
    FULL_BASELINE,
    LULL_SECONDS,
    MIN_BASELINE,
)
from opsagent.domain.evidence import Counts
from opsagent.domain.signals import CONTEXT, VITAL_SIGNS, Floats, Series, Signal, median
from opsagent.util.units import Span, Unit

_MIN_FLAPS = 3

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

# In spreads: a sample this far out may belong to a shift.
_OUTLYING = 2.5
_MIN_BURSTS = 3
_MAX_SEARCHES = 40
_MAX_EARLIER_EPISODES = 2  # with more, swinging is the nature of the series


class Stretch(NamedTuple):
    """Positions in a series; `stop` is the first one outside."""

    start: int
    stop: int


def lull_samples(step: float) -> int:
    """How many calm samples in a row end an episode."""
    return math.ceil(LULL_SECONDS / step)


def best_stretch(gains: Floats, within: Stretch, min_length: int = 1) -> Stretch | None:
    """The stretch with the largest sum of gains, if that is positive."""
    if within.stop - within.start < min_length:
        return None
    totals = np.concatenate([[0.0], np.cumsum(gains[slice(*within)])])
    starts = totals[: len(totals) - min_length]
    sums = totals[min_length:] - np.minimum.accumulate(starts)
    if sums[last := int(sums.argmax())] <= 0:
        return None
    start = last - int(starts[last::-1].argmin())  # of equal ones, the shortest
    return Stretch(within.start + start, within.start + last + min_length)


def grouped(stretches: list[Stretch], times: Floats) -> list[list[Stretch]]:
    """One group for each episode. Three or more bursts in close succession are one that flaps."""
    chains: list[list[Stretch]] = []
    for stretch in stretches:
        if chains and times[stretch.start] - times[chains[-1][-1].stop - 1] <= FLAPPING_SECONDS:
            chains[-1].append(stretch)
        else:
            chains.append([stretch])
    return [
        group
        for chain in chains
        for group in ([chain] if len(chain) >= _MIN_FLAPS else [[one] for one in chain])
    ]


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


@dataclass(frozen=True, slots=True)
class Shift:
    before: float
    during: float
    strength: float = 0.0
    span: Span | None = None  # first to last sample at the new level; None where there is none
    ended: float | None = None
    tentative: bool = False
    blip: bool = False  # over almost as soon as it counted
    habit: bool = False  # it has recovered, and the baseline had the same
    typical: bool | None = None  # of a latency: whether its median moved, where that is known
    bursts: int = 0  # how many separate times it rose, where it did not stay up
    peak: float | None = None  # of a series that stayed normal but for a spike
    trough: float | None = None  # where one that did not rise ended, if far lower
    counts: Counts | None = None
    significance: float | None = None  # of a count; a level's follows from its strength
    baseline_samples: int = FULL_BASELINE

    @property
    def abnormal(self) -> bool:
        return self.strength >= ABNORMAL


def find_shifts(series: Series, window: Span, floor: float | None = None) -> list[Shift]:
    """Each abnormal episode that reaches into the window, the latest first.

    Where there is none, one shift that is not abnormal; and nothing where samples are too few.
    """
    first = int(np.searchsorted(series.times, window.start))
    if first == len(series.times) or len(series.times) <= MIN_BASELINE:
        return []
    levels = scaled(series, floor)
    directions = (1, -1) if series.signal in CONTEXT or series.signal is Signal.OTHER else (1,)
    shifts = [s for sign in directions for s in _rises(series, sign * levels, first, window)]
    if abnormal := [shift for shift in shifts if shift.abnormal]:
        return sorted(abnormal, key=lambda shift: -shift.span.end if shift.span else 0)
    strongest = max(shifts, key=lambda shift: shift.strength, default=None)
    return [_bursts(series, levels, first) or strongest or steady(series, window, floor)]


def find_shift(series: Series, window: Span, floor: float | None = None) -> Shift | None:
    """The episode that is still going on, or else the strongest."""
    shifts = find_shifts(series, window, floor)
    return max(shifts, key=lambda shift: (not shift.ended, shift.strength), default=None)


def steady(series: Series, window: Span, floor: float | None = None) -> Shift:
    """The usual level before and inside the window."""
    first = int(np.searchsorted(series.times, window.start))
    split = first if first >= MIN_BASELINE else max(first, len(series.values) // 2, 1)
    levels, values = scaled(series, floor), series.values[split:]
    if not len(values):
        return Shift(median(series.values), median(series.values))
    heights = (levels[split:] - median(levels[:split])) / spread(levels[:split])
    return Shift(
        before=median(series.values[:split]),
        during=median(values),
        peak=float(values.max()) if heights.max() >= 2 * ABNORMAL else None,
        trough=median(values[-3:]) if median(heights[-3:]) <= -2 * ABNORMAL else None,
    )


def shift_over(series: Series, window: Span, like: Shift) -> Shift | None:
    """How far a series moved during the shift of a sibling."""
    assert like.span
    first, start = map(int, np.searchsorted(series.times, [window.start, like.span.start]))
    stop = int(np.searchsorted(series.times, like.span.end, side="right"))
    if start < MIN_BASELINE or stop == start:
        return None
    levels = scaled(series)
    earlier = _episodes(series, _heights(series, levels, first), first, window)
    calm = _calm(series, levels, first, start, earlier)
    shift = _measured(series, levels, calm, first, Stretch(start, stop), like.blip)
    shift = replace(shift, span=like.span, ended=like.ended, bursts=like.bursts)
    return _as_habit(shift, like.habit)


def shift_from(reference: Series, series: Series) -> Shift | None:
    """How far the whole of a series stands above the same series at another time."""
    if len(reference.times) < FULL_BASELINE:
        return None
    usual = scaled(replace(reference, tolerance=series.tolerance))
    rise = median(scaled(series)) - median(usual)
    return Shift(
        before=median(reference.values),
        during=median(series.values),
        strength=max(0.0, rise / spread(usual, min_spread_of(series))),
        span=Span(float(series.times[0]), float(series.times[-1])),
    )


def opening_samples(count: int, first: int) -> int:
    """How many of the earliest samples show the usual level, whenever the trouble began."""
    return max(first // 2, min(FULL_BASELINE, max(MIN_BASELINE, first, count // 4)))


def _heights(series: Series, levels: Floats, first: int) -> Floats:
    opening = opening_samples(len(levels), first)
    # The opening may hold an earlier episode, and then the whole baseline is calmer.
    calm = min(levels[:opening], levels[: max(first, opening)], key=median)
    return (levels - median(calm)) / spread(calm, min_spread_of(series))


def _needed(series: Series, window: Span) -> int:
    """The samples that a change must last: more than one spike can linger in a rate."""
    seconds = min(thresholds.SUSTAINED_SECONDS, window.seconds / 6)
    return max(series.smear + 1, math.ceil(seconds / series.step))


def _rises(series: Series, levels: Floats, first: int, window: Span) -> Iterator[Shift]:
    heights, needed = _heights(series, levels, first), _needed(series, window)
    if heights[first:].max() <= _OUTLYING:
        return
    stretches = _episodes(series, heights, first, window)
    # With next to no baseline before them, bursts may be what this series always does.
    early = [[one] for one in stretches if first < one.stop and one.start < FULL_BASELINE]
    later = [one for one in stretches if first < one.stop and one.start >= FULL_BASELINE]
    for group in early + grouped(later, series.times):
        whole = Stretch(group[0].start, group[-1].stop)
        ended = float(series.times[whole.stop]) if len(levels) - whole.stop >= needed else None
        inside = np.concatenate([np.arange(*one) for one in group])
        blip = bool(ended) and len(inside) < 2 * needed
        calm = _calm(series, levels, first, whole.start, stretches)
        shift = _measured(series, levels, calm, first, whole, blip, inside)
        earlier = heights[: min(whole.start, first) if first >= FULL_BASELINE else whole.start]
        habit = bool(ended and earlier.max() >= thresholds.HABIT_HEIGHT * median(heights[inside]))
        high = np.flatnonzero(heights[slice(*whole)] > _OUTLYING)
        if len(levels) - whole.stop <= np.diff(high).max(initial=1):
            ended = None  # it was calm as long before, and came back
        bursts = len(group) if len(group) > 1 else 0
        strength = shift.strength * math.sqrt(len(inside) / (whole.stop - whole.start))
        shift = replace(shift, strength=strength, ended=ended, blip=blip, bursts=bursts)
        yield _as_habit(shift, habit)


def _episodes(series: Series, heights: Floats, first: int, window: Span) -> list[Stretch]:
    """Every stretch that stands out for long enough, in the baseline too, by time."""
    needed = _needed(series, window)
    lull = max(needed + 1, lull_samples(series.step))
    # Capped, so that one wild sample cannot carry its ordinary neighbours.
    gains = np.clip(heights - _OUTLYING, -_OUTLYING, _OUTLYING)
    earliest = MIN_BASELINE if first < FULL_BASELINE else FULL_BASELINE // 2
    found, waiting = [], [Stretch(earliest, len(heights))]
    for _ in range(_MAX_SEARCHES):
        if not waiting:
            break
        within = waiting.pop()
        if not (run := best_stretch(gains, within, needed)):
            continue
        # Noise just before a large jump is not its onset.
        bar = max(_OUTLYING, median(heights[slice(*run)]) / 4)
        high = run.start + np.flatnonzero(heights[slice(*run)] > bar)
        pieces = np.split(high, np.flatnonzero(np.diff(high) > lull) + 1)
        found += [Stretch(int(one[0]), int(one[-1]) + 1) for one in pieces if len(one) >= needed]
        waiting += [Stretch(within.start, run.start), Stretch(run.stop, within.stop)]
    return sorted(found)


def _calm(
    series: Series, levels: Floats, first: int, start: int, episodes: list[Stretch]
) -> np.ndarray:
    """The positions of the samples to compare with: the baseline, without earlier trouble."""
    before = np.arange(min(start, first) if first >= FULL_BASELINE else start)
    usual = median(levels[before])
    earlier = [
        one
        for one in episodes
        if one.start < len(before)
        if median(levels[slice(*one)]) - usual >= ABNORMAL * thresholds.MAX_SPREAD_FROM_OUTLIERS / 2
    ]
    if not earlier or len(earlier) > _MAX_EARLIER_EPISODES or len(before) < 2 * FULL_BASELINE:
        return before
    return np.setdiff1d(before, np.concatenate([np.arange(*one) for one in earlier]))


def _as_habit(shift: Shift, habit: bool) -> Shift:
    weaker = shift.strength * thresholds.HABIT_FACTOR
    if not shift.blip and shift.during >= thresholds.GRAVE_FACTOR * shift.before > 0:
        weaker = max(weaker, min(shift.strength, DOUBTFUL))
    return replace(shift, strength=weaker, habit=True) if habit else shift


def _bursts(series: Series, levels: Floats, first: int) -> Shift | None:
    """Spikes far above anything in the baseline, again and again or only just now."""
    if first < FULL_BASELINE or series.signal not in VITAL_SIGNS:
        return None
    usual, width = median(levels[:first]), spread(levels[:first])
    bar = max(levels[:first].max() + math.log(2), usual + 2 * ABNORMAL * width)
    if not len(far := first + np.flatnonzero(levels[first:] > bar)):
        return None
    bursts = 1 + int(np.count_nonzero(np.diff(far) > 1))
    height = (median(levels[far]) - usual) / width
    ended = None
    if bursts >= _MIN_BURSTS:
        strength = height * math.sqrt(len(far) / (far[-1] - far[0] + 1))
        if len(levels) - far[-1] > 2 * (far[-1] - far[0]) / (bursts - 1):  # two are overdue
            ended = float(series.times[far[-1] + 1])
    elif far[-1] == len(levels) - 1:
        strength, far = DOUBTFUL, far[far > far[-1] - series.smear]  # too early to tell
    else:
        return None
    span = Span(float(series.times[far[0]]), float(series.times[far[-1]]))
    before, during = median(series.values[:first]), median(series.values[far])
    if bursts < _MIN_BURSTS:
        return Shift(before, during, strength, span, tentative=True)
    return Shift(before, during, strength, span, ended, bursts=bursts)


def _measured(
    series: Series,
    levels: Floats,
    calm: np.ndarray,
    first: int,
    stretch: Stretch,
    blip: bool,
    inside: np.ndarray | None = None,
) -> Shift:
    inside = np.arange(*stretch) if inside is None else inside
    # What came before the window dates the episode, but is no figure of the window.
    inside = inside[inside >= first] if inside[-1] >= first else inside
    rise = median(levels[inside]) - median(levels[calm])
    return Shift(
        before=median(series.values[calm]),
        during=median(series.values[inside]),
        strength=max(0.0, rise / spread(levels[calm], min_spread_of(series), with_blips=blip)),
        span=Span(float(series.times[stretch.start]), float(series.times[stretch.stop - 1])),
        baseline_samples=len(calm),
    )
