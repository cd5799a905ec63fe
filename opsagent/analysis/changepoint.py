"""Finds whether, when and how far a series moved away from its baseline.

Throughout, `first` is the index of the first sample in the window, `levels` are the values on a log
scale, and `heights` are levels above the baseline's median, in units of its spread.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import (
    ABNORMAL,
    DOUBTFUL,
    FULL_BASELINE_SAMPLES,
    MIN_BASELINE_SAMPLES,
)
from opsagent.domain.evidence import Counts
from opsagent.domain.signals import CONTEXT, VITAL_SIGNS, Floats, Series, Signal, median
from opsagent.util.units import Span, Unit

# Values are compared as log(value + floor), so that changes too small to matter cannot score.
_UNIT_FLOORS = {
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
_CAPACITY_SIGNALS = (Signal.CONNECTION_POOL, Signal.DISK, Signal.CPU, Signal.MEMORY)
_SCARCE_HEADROOM = 0.3

# A sample that is this many spreads from the baseline may be part of an episode.
_OUTLIER_HEIGHT = 2.5
_MIN_BURSTS = 3
_MIN_FLAPS = 3
_MAX_SEARCHES = 40
_MAX_EARLIER_EPISODES = 2  # with more, such swings are normal for the series


class Stretch(NamedTuple):
    """A range of sample indexes. `stop` is exclusive."""

    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Shift:
    """How a series moved in one episode, or its usual levels if it did not move."""

    before: float
    during: float
    strength: float = 0.0
    span: Span | None = None  # first to last sample at the new level; None if there is no episode
    ended: float | None = None
    tentative: bool = False  # enough for a doubt, but never for an incident
    blip: bool = False  # it recovered, and lasted barely long enough to count
    habit: bool = False  # it recovered, and the baseline has a similar spike
    typical: bool | None = None  # for a latency: whether the median changed too; None if unknown
    bursts: int = 0  # how many separate times it rose; 0 if it rose only once
    peak: float | None = None  # the highest value, if the series was normal apart from a spike
    trough: float | None = None  # the final level, if the series ended far below its baseline
    counts: Counts | None = None
    significance: float | None = None  # for counts only; for a level, it follows from the strength
    baseline_samples: int = FULL_BASELINE_SAMPLES

    @property
    def abnormal(self) -> bool:
        return self.strength >= ABNORMAL


def find_shifts(series: Series, window: Span, floor: float | None = None) -> list[Shift]:
    """Return each abnormal episode that reaches into the window, latest first.

    If there is none, return one shift, which is usually normal. Too few samples give an empty list.
    """
    first = int(np.searchsorted(series.times, window.start))
    if first == len(series.times) or len(series.times) <= MIN_BASELINE_SAMPLES:
        return []
    levels = scaled(series, floor)
    directions = (1, -1) if series.signal in CONTEXT or series.signal is Signal.OTHER else (1,)
    shifts = [
        shift for sign in directions for shift in _find_rises(series, sign * levels, first, window)
    ]
    if abnormal := [shift for shift in shifts if shift.abnormal]:
        return sorted(abnormal, key=lambda shift: -shift.span.end if shift.span else 0)
    strongest = max(shifts, key=lambda shift: shift.strength, default=None)
    return [
        _find_bursts(series, levels, first) or strongest or steady_levels(series, window, floor)
    ]


def find_shift(series: Series, window: Span, floor: float | None = None) -> Shift | None:
    """Return the episode that is still going on, or else the strongest one."""
    shifts = find_shifts(series, window, floor)
    return max(shifts, key=lambda shift: (not shift.ended, shift.strength), default=None)


def steady_levels(series: Series, window: Span, floor: float | None = None) -> Shift:
    """Return the median before and inside the window, for a series that has no episode."""
    first = int(np.searchsorted(series.times, window.start))
    split = first if first >= MIN_BASELINE_SAMPLES else max(first, len(series.values) // 2, 1)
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


def shift_during(series: Series, window: Span, like: Shift) -> Shift | None:
    """Measure how far a series moved during `like`, an episode of a related series."""
    assert like.span
    first, start = map(int, np.searchsorted(series.times, [window.start, like.span.start]))
    stop = int(np.searchsorted(series.times, like.span.end, side="right"))
    if start < MIN_BASELINE_SAMPLES or stop == start:
        return None
    levels = scaled(series)
    earlier = _high_stretches(series, _heights(series, levels, first), first, window)
    baseline = _baseline_positions(series, levels, first, start, earlier)
    shift = _measure(series, levels, baseline, first, Stretch(start, stop), like.blip)
    shift = replace(shift, span=like.span, ended=like.ended, bursts=like.bursts)
    return _weaken_if_habitual(shift, like.habit)


def shift_against(reference: Series, series: Series) -> Shift | None:
    """Measure how far a whole series is above `reference`, the same series at another time."""
    if len(reference.times) < FULL_BASELINE_SAMPLES:
        return None
    usual = scaled(replace(reference, tolerance=series.tolerance))
    rise = median(scaled(series)) - median(usual)
    return Shift(
        before=median(reference.values),
        during=median(series.values),
        strength=max(0.0, rise / spread(usual, _min_spread(series))),
        span=Span(float(series.times[0]), float(series.times[-1])),
    )


def lull_samples(step: float) -> int:
    """Return how many normal samples in a row end an episode."""
    return math.ceil(thresholds.LULL_SECONDS / step)


def best_stretch(gains: Floats, within: Stretch, min_length: int = 1) -> Stretch | None:
    """Return the stretch with the largest sum of gains, or None if no sum is positive."""
    if within.stop - within.start < min_length:
        return None
    totals = np.concatenate([[0.0], np.cumsum(gains[slice(*within)])])
    starts = totals[: len(totals) - min_length]
    sums = totals[min_length:] - np.minimum.accumulate(starts)
    if sums[last := int(sums.argmax())] <= 0:
        return None
    start = last - int(starts[last::-1].argmin())  # on a tie, take the shortest
    return Stretch(within.start + start, within.start + last + min_length)


def group_episodes(stretches: list[Stretch], times: Floats) -> list[list[Stretch]]:
    """Group stretches into episodes. Three or more close together are one flapping episode."""
    chains: list[list[Stretch]] = []
    for stretch in stretches:
        pause = times[stretch.start] - times[chains[-1][-1].stop - 1] if chains else math.inf
        if pause <= thresholds.FLAPPING_SECONDS:
            chains[-1].append(stretch)
        else:
            chains.append([stretch])
    return [
        group
        for chain in chains
        for group in ([chain] if len(chain) >= _MIN_FLAPS else [[stretch] for stretch in chain])
    ]


def floor_of(series: Series) -> float:
    """Return what is added to values before taking their log, so that tiny changes do not count."""
    if series.tolerance and series.signal is Signal.ERRORS:
        return min(series.tolerance, thresholds.ERROR_RATE) / 2
    return _SIGNAL_FLOORS.get((series.signal, series.unit), _UNIT_FLOORS[series.unit])


def _min_spread(series: Series) -> float:
    """Return the least spread to assume. It is lower if the settings tolerate less slowdown."""
    if series.tolerance and series.signal is Signal.LATENCY:
        return thresholds.MIN_SPREAD * min(1, math.log(series.tolerance, thresholds.SLOWDOWN))
    return thresholds.MIN_SPREAD


def scaled(series: Series, floor: float | None = None) -> Floats:
    """Return the values on the log scale on which they are compared."""
    floor = floor or floor_of(series)
    level = np.log(np.maximum(series.values, 0) + floor)
    if series.unit is Unit.RATIO and series.signal in _CAPACITY_SIGNALS:
        # From 70% to full is a small rise, but it uses up all the headroom.
        level -= np.log(np.clip(1 - series.values, 0, _SCARCE_HEADROOM) + floor)
    return np.asarray(level)


def spread(
    baseline: Floats, least: float = thresholds.MIN_SPREAD, *, with_blips: bool = False
) -> float:
    """Return the baseline's standard deviation, ignoring its most extreme 5% of samples.

    Spikes can widen it only so far, unless `with_blips` is set: blips in the baseline may excuse
    another blip, but not an outage.
    """
    deviations = np.sort(np.abs(baseline - median(baseline)))
    kept = deviations[: len(deviations) - math.ceil(len(deviations) / 20)]
    limit = (
        math.inf if with_blips else max(thresholds.MAX_SPREAD_FROM_OUTLIERS, 4 * median(deviations))
    )
    return max(least, min(limit, math.sqrt(float(np.mean(kept**2))))) if len(kept) else least


def opening_samples(count: int, first: int) -> int:
    """Return how many of the earliest samples to take as normal while the onset is unknown."""
    return max(first // 2, min(FULL_BASELINE_SAMPLES, max(MIN_BASELINE_SAMPLES, first, count // 4)))


def _heights(series: Series, levels: Floats, first: int) -> Floats:
    opening = opening_samples(len(levels), first)
    # If the earliest samples hold an earlier episode, the whole baseline has the lower median.
    baseline = min(levels[:opening], levels[: max(first, opening)], key=median)
    return (levels - median(baseline)) / spread(baseline, _min_spread(series))


def _min_samples(series: Series, window: Span) -> int:
    """Return how many samples a change must last: more than one spike can affect in a rate."""
    seconds = min(thresholds.SUSTAINED_SECONDS, window.seconds / 6)
    return max(series.smear + 1, math.ceil(seconds / series.step))


def _find_rises(series: Series, levels: Floats, first: int, window: Span) -> Iterator[Shift]:
    """Yield a shift for each episode of raised levels that reaches into the window."""
    heights, needed = _heights(series, levels, first), _min_samples(series, window)
    if heights[first:].max() <= _OUTLIER_HEIGHT:
        return
    stretches = _high_stretches(series, heights, first, window)
    # Bursts with hardly any baseline before them may be normal, so they are not grouped.
    in_window = [stretch for stretch in stretches if first < stretch.stop]
    early = [[stretch] for stretch in in_window if stretch.start < FULL_BASELINE_SAMPLES]
    later = [stretch for stretch in in_window if stretch.start >= FULL_BASELINE_SAMPLES]
    for group in early + group_episodes(later, series.times):
        whole = Stretch(group[0].start, group[-1].stop)
        ended = float(series.times[whole.stop]) if len(levels) - whole.stop >= needed else None
        inside = np.concatenate([np.arange(*stretch) for stretch in group])
        blip = bool(ended) and len(inside) < 2 * needed
        baseline = _baseline_positions(series, levels, first, whole.start, stretches)
        shift = _measure(series, levels, baseline, first, whole, blip, inside)
        earlier = heights[
            : min(whole.start, first) if first >= FULL_BASELINE_SAMPLES else whole.start
        ]
        habit = bool(ended and earlier.max() >= thresholds.HABIT_HEIGHT * median(heights[inside]))
        high = np.flatnonzero(heights[slice(*whole)] > _OUTLIER_HEIGHT)
        if len(levels) - whole.stop <= np.diff(high).max(initial=1):
            ended = None  # it paused for this long before, and came back
        bursts = len(group) if len(group) > 1 else 0
        strength = shift.strength * math.sqrt(len(inside) / (whole.stop - whole.start))
        shift = replace(shift, strength=strength, ended=ended, blip=blip, bursts=bursts)
        yield _weaken_if_habitual(shift, habit)


def _high_stretches(series: Series, heights: Floats, first: int, window: Span) -> list[Stretch]:
    """Return, in time order, every stretch that is high for long enough, in the baseline too."""
    needed = _min_samples(series, window)
    lull = max(needed + 1, lull_samples(series.step))
    # Gains are capped, so that one extreme sample cannot pull in its normal neighbours.
    gains = np.clip(heights - _OUTLIER_HEIGHT, -_OUTLIER_HEIGHT, _OUTLIER_HEIGHT)
    earliest = MIN_BASELINE_SAMPLES if first < FULL_BASELINE_SAMPLES else FULL_BASELINE_SAMPLES // 2
    stretches, waiting = [], [Stretch(earliest, len(heights))]
    for _ in range(_MAX_SEARCHES):
        if not waiting:
            break
        within = waiting.pop()
        if not (run := best_stretch(gains, within, needed)):
            continue
        # Noise just before a large jump is not its onset.
        bar = max(_OUTLIER_HEIGHT, median(heights[slice(*run)]) / 4)
        high = run.start + np.flatnonzero(heights[slice(*run)] > bar)
        pieces = np.split(high, np.flatnonzero(np.diff(high) > lull) + 1)
        stretches += [
            Stretch(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece) >= needed
        ]
        waiting += [Stretch(within.start, run.start), Stretch(run.stop, within.stop)]
    return sorted(stretches)


def _baseline_positions(
    series: Series, levels: Floats, first: int, start: int, episodes: list[Stretch]
) -> np.ndarray:
    """Return the indexes of the samples to compare with: the baseline without earlier episodes."""
    before = np.arange(min(start, first) if first >= FULL_BASELINE_SAMPLES else start)
    usual = median(levels[before])
    earlier = [
        episode
        for episode in episodes
        if episode.start < len(before)
        if median(levels[slice(*episode)]) - usual
        >= ABNORMAL * thresholds.MAX_SPREAD_FROM_OUTLIERS / 2
    ]
    if (
        not earlier
        or len(earlier) > _MAX_EARLIER_EPISODES
        or len(before) < 2 * FULL_BASELINE_SAMPLES
    ):
        return before
    return np.setdiff1d(before, np.concatenate([np.arange(*episode) for episode in earlier]))


def _weaken_if_habitual(shift: Shift, habit: bool) -> Shift:
    """Weaken a shift that has recovered, and that also occurred in the baseline."""
    weaker = shift.strength * thresholds.HABIT_FACTOR
    if not shift.blip and shift.during >= thresholds.SEVERE_RISE_FACTOR * shift.before > 0:
        weaker = max(weaker, min(shift.strength, DOUBTFUL))
    return replace(shift, strength=weaker, habit=True) if habit else shift


def _find_bursts(series: Series, levels: Floats, first: int) -> Shift | None:
    """Find spikes far above the baseline that either repeat or began in the last sample."""
    if first < FULL_BASELINE_SAMPLES or series.signal not in VITAL_SIGNS:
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
        if len(levels) - far[-1] > 2 * (far[-1] - far[0]) / (bursts - 1):  # two more are overdue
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


def _measure(
    series: Series,
    levels: Floats,
    baseline: np.ndarray,
    first: int,
    stretch: Stretch,
    blip: bool,
    inside: np.ndarray | None = None,
) -> Shift:
    inside = np.arange(*stretch) if inside is None else inside
    # Samples before the window date the onset, but do not count towards the level.
    inside = inside[inside >= first] if inside[-1] >= first else inside
    rise = median(levels[inside]) - median(levels[baseline])
    return Shift(
        before=median(series.values[baseline]),
        during=median(series.values[inside]),
        strength=max(0.0, rise / spread(levels[baseline], _min_spread(series), with_blips=blip)),
        span=Span(float(series.times[stretch.start]), float(series.times[stretch.stop - 1])),
        baseline_samples=len(baseline),
    )
