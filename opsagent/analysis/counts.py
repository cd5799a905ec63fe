"""Tests counts, such as failed requests or log lines, against the baseline's rate.

A count needs no minimum duration: 557 failures in 30 seconds stand out, and three in an hour
do not. The test is a Poisson likelihood ratio, divided by the baseline's own burstiness.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import (
    Shift,
    Stretch,
    best_stretch,
    floor_of,
    group_episodes,
    lull_samples,
    opening_samples,
)
from opsagent.analysis.thresholds import FULL_BASELINE_SAMPLES, MIN_BASELINE_SAMPLES, MIN_SPREAD
from opsagent.domain.evidence import Counts
from opsagent.domain.signals import Floats, Series, median
from opsagent.util.units import MINUTE, Span, Unit

_SECONDS_IN = {Unit.PER_SECOND: 1, Unit.PER_MINUTE: MINUTE}
_MIN_RISE = 1.4  # slightly less than the rise that is abnormal on a steady series
_MAX_SEARCHES = 120
_MIN_FLAP_SHARE = 0.05  # a burst below this share of the largest one is a blip
# A baseline block counts as earlier trouble above this many times its usual count, plus a few.
_TROUBLE_FACTOR, _TROUBLE_EVENTS = 4, 8
# A pause in which this many events were expected is a real lull, and not chance.
_MISSED_EVENTS = 7
# Enough events of a kind that was rare or absent before are an incident, however low their rate.
_STRENGTH_IF_NEW = 12.0


@dataclass(frozen=True, slots=True)
class EventCounts:
    """A series as the number of events in each step.

    `exposure` is what the events are counted out of: requests for a ratio, and time for a rate.
    """

    series: Series
    counts: Floats
    exposure: Floats

    @classmethod
    def of(cls, series: Series) -> "EventCounts | None":
        """Convert a series. Return None unless it is a rate, or a ratio with request counts."""
        if series.unit is Unit.RATIO and series.requests is not None:
            # A ratio has no sample in a step without requests, so the median interval is too long.
            intervals = np.sort(np.diff(series.times))
            exposure = series.requests * (intervals[len(intervals) // 4] if len(intervals) else 0)
        elif series.unit in _SECONDS_IN:
            exposure = np.full(len(series.times), series.step / _SECONDS_IN[series.unit])
        else:
            return None
        return cls(series, np.maximum(series.values, 0) * exposure, exposure)

    def rate(self, where: np.ndarray | slice) -> float:
        exposure = float(self.exposure[where].sum())
        return float(self.counts[where].sum()) / exposure if exposure > 0 else 0.0

    def counted(self, where: np.ndarray | slice) -> Counts:
        count, total = (round(float(part[where].sum())) for part in (self.counts, self.exposure))
        return Counts(count=count, total=total if self.series.unit is Unit.RATIO else None)


@dataclass(frozen=True, slots=True)
class _Baseline:
    count: float
    exposure: float
    burstiness: float  # the variance, divided by that of independent events

    @property
    def rate(self) -> float:
        return self.count / self.exposure if self.exposure > 0 else 0.0

    def significance(self, count: float, exposure: float) -> float:
        """Return the log-likelihood ratio that `count` comes from a rate above the baseline's."""
        if min(self.exposure, exposure) <= 0 or count <= self.rate * exposure:
            return 0.0
        pooled = (count + self.count) / (exposure + self.exposure)
        parts = ((count, exposure), (self.count, self.exposure))
        return sum(n * math.log(n / (pooled * e)) for n, e in parts if n > 0) / self.burstiness


def find_excesses(
    events: EventCounts, window: Span, floor: float | None = None, weight: float = 1.0
) -> list[Shift]:
    """Return each abnormal episode that reaches into the window, latest first.

    If there is none, return the window's totals. With too few samples, return nothing. `weight` is
    how many ordinary events one of these events is worth.
    """
    series = events.series
    first = int(np.searchsorted(series.times, window.start))
    if first == len(series.times) or len(series.times) <= MIN_BASELINE_SAMPLES:
        return []
    floor = floor or floor_of(series)
    opening = first if first >= FULL_BASELINE_SAMPLES else opening_samples(len(series.times), first)
    shifts = []
    if events.counts[first:].any():
        baseline = _estimate_baseline(events, np.arange(opening))
        short = first < FULL_BASELINE_SAMPLES
        stretches = _significant_stretches(events, baseline, floor, weight, short=short)
        stretches = [
            part for whole in stretches for part in _cut_at_calm_start(events, whole, first)
        ]
        in_window = [stretch for stretch in stretches if stretch.stop > first]
        for group in _group_by_size(events, in_window):
            if short:
                normal = np.ones(group[0].start, bool)
                for earlier in stretches:
                    normal[slice(*earlier)] = False
                baseline = _estimate_baseline(events, np.flatnonzero(normal))
            shifts.append(_measure_episode(events, baseline, group, first, floor, weight))
    if abnormal := [shift for shift in reversed(shifts) if shift.abnormal]:
        return abnormal
    inside = slice(first, None)
    return [Shift(events.rate(slice(opening)), events.rate(inside), counts=events.counted(inside))]


def peak_significance(events: EventCounts, window: Span) -> float:
    """Return the significance of the window's busiest steps, or 0 if they could be chance."""
    first = int(np.searchsorted(events.series.times, window.start))
    baseline, best = _estimate_baseline(events, np.arange(first)), 0.0
    for steps in (1, 3, 10, 30):
        if steps <= len(events.counts) - first:
            count = np.convolve(events.counts[first:], np.ones(steps), "valid").max()
            best = max(best, baseline.significance(float(count), steps * float(events.exposure[0])))
    return best if best >= thresholds.MIN_SIGNIFICANCE else 0.0


def bursts_in(events: EventCounts, floor: float) -> list[tuple[Span, float]]:
    """Return each burst that stands out from the whole series, with its number of extra events."""
    baseline, times = _estimate_baseline(events, np.arange(len(events.counts))), events.series.times
    return [
        (
            Span(float(times[start]), float(times[stop - 1])),
            float((events.counts - baseline.rate * events.exposure)[start:stop].sum()),
        )
        for start, stop in _significant_stretches(events, baseline, floor, 1.0, earliest=0)
    ]


def supported_strength(events: float) -> float:
    """Return the highest strength that this number of extra events can justify."""
    return 8 * math.log1p(max(0.0, events) / thresholds.COUNT_SCALE)


def _estimate_baseline(events: EventCounts, positions: np.ndarray) -> _Baseline:
    """Estimate the rate and burstiness at `positions`, leaving out blocks with earlier trouble."""
    # Overlapping rate windows correlate neighbouring samples, so variance is measured on blocks.
    series = events.series
    size = min(2 * series.smear - 1, max(1, len(positions) // MIN_BASELINE_SAMPLES))
    starts = np.arange(0, len(positions), size)
    counts = np.add.reduceat(events.counts[positions], starts)
    exposure = np.add.reduceat(events.exposure[positions], starts)
    counts, exposure = counts[exposure > 0], exposure[exposure > 0]
    if not len(counts):
        return _Baseline(0.0, 0.0, 1.0)
    rates, half = counts / exposure, len(counts) // 2
    # Trouble may fill most of either half, or all but the first few blocks.
    opening = rates[: max(MIN_BASELINE_SAMPLES - 1, len(rates) // 10)]
    usual = min(median(rates[: half + 1]), median(rates[half:]), float(opening.max()))
    normal = counts <= _TROUBLE_FACTOR * usual * exposure + _TROUBLE_EVENTS
    counts, exposure = counts[normal], exposure[normal]
    count, whole = float(counts.sum()), float(exposure.sum())
    if count <= 0 or len(counts) < 2:
        return _Baseline(count, whole, 1.0)
    expected = exposure * count / whole
    burstiness = float(((counts - expected) ** 2).sum()) / count * len(counts) / (len(counts) - 1)
    return _Baseline(count, whole, max(1.0, burstiness))


def _significant_stretches(
    events: EventCounts,
    baseline: _Baseline,
    floor: float,
    weight: float,
    earliest: int = MIN_BASELINE_SAMPLES,
    *,
    short: bool = False,
) -> list[Stretch]:
    """Return every significant stretch in time order, including those in the baseline.

    A `short` baseline proves little, so each stretch is then also tested against all earlier steps.
    """
    counts, exposure, series = events.counts, events.exposure, events.series
    # `bar` is the rate above which a step suggests trouble. It is low, as a trickle adds up.
    least = floor / 2 if series.unit is Unit.RATIO else floor / 30
    bar = max(_MIN_RISE * baseline.rate, baseline.rate + least)
    lull = max(series.smear, lull_samples(series.step))
    gains, significant, waiting = counts - bar * exposure, [], [Stretch(earliest, len(counts))]
    for _ in range(_MAX_SEARCHES):
        if not waiting:
            break
        within = waiting.pop()
        if not (run := best_stretch(gains, within)):
            continue
        # Search again with a bar fitted to this run, so that a stray event is not its onset.
        rate = events.rate(slice(*run))
        finer = max(bar, (rate - bar) / math.log(rate / bar))
        run = best_stretch(counts - finer * exposure, run) or run
        high = run.start + np.flatnonzero(gains[slice(*run)] > 0)
        longest = int(np.diff(high).argmax()) if len(high) > 1 else 0
        pause = Stretch(int(high[longest]) + 1, int(high[min(longest + 1, len(high) - 1)]))
        missed = (rate - baseline.rate) * float(exposure[slice(*pause)].sum())
        if pause.stop - pause.start >= lull and missed >= _MISSED_EVENTS:
            waiting += [Stretch(within.start, pause.start), Stretch(pause.stop, within.stop)]
            continue
        totals = float(counts[slice(*run)].sum()), float(exposure[slice(*run)].sum())
        references = (
            [baseline, _estimate_baseline(events, np.arange(run.start))] if short else [baseline]
        )
        significance = max(reference.significance(*totals) for reference in references)
        if weight * significance >= thresholds.MIN_SIGNIFICANCE:
            significant.append(run)
            waiting += [Stretch(within.start, run.start), Stretch(run.stop, within.stop)]
    joined: list[Stretch] = []
    for run in sorted(significant):
        if joined and run.start - joined[-1].stop < lull:
            run = Stretch(joined.pop().start, run.stop)
        joined.append(run)
    return joined


def _cut_at_calm_start(events: EventCounts, stretch: Stretch, first: int) -> list[Stretch]:
    """Split off earlier trouble if the window opens in a pause, even one too short for a lull."""
    start, stop = stretch
    if not start < first < stop:
        return [stretch]
    rate, step = events.rate(slice(start, stop)), events.series.step
    high = start + np.flatnonzero((events.counts > rate / 4 * events.exposure)[start:stop])
    pauses = [
        (int(before) + 1, int(after))
        for before, after in pairwise(high)
        if after >= first and (after - before - 1) * step >= thresholds.SUSTAINED_SECONDS
        if rate * events.exposure[before + 1 : after].sum() >= 3 * _MISSED_EVENTS
    ]
    # With more pauses in the window, it flaps.
    if len(pauses) != 1 or pauses[0][0] > first + events.series.smear:
        return [stretch]
    return [Stretch(start, pauses[0][0]), Stretch(pauses[0][1], stop)]


def _group_by_size(events: EventCounts, stretches: list[Stretch]) -> list[list[Stretch]]:
    """Group stretches by time. Blips are grouped apart, so that none becomes an outage's onset."""
    sizes = {stretch: float(events.counts[slice(*stretch)].sum()) for stretch in stretches}
    least = _MIN_FLAP_SHARE * max(sizes.values(), default=0)
    blips = [stretch for stretch in stretches if sizes[stretch] < least]
    large = [stretch for stretch in stretches if sizes[stretch] >= least]
    times = events.series.times
    return sorted(group_episodes(large, times) + group_episodes(blips, times))


def _measure_episode(
    events: EventCounts,
    baseline: _Baseline,
    group: list[Stretch],
    first: int,
    floor: float,
    weight: float,
) -> Shift:
    """Measure one episode. Its strength is limited by its size, its significance and its count."""
    series, start, stop = events.series, group[0].start, group[-1].stop
    whole = np.concatenate([np.arange(*stretch) for stretch in group])
    inside = whole[whole >= first]  # earlier steps only date the onset
    before, during = baseline.rate, events.rate(inside)
    count, exposure = float(events.counts[inside].sum()), float(events.exposure[inside].sum())
    totals = float(events.counts[whole].sum()), float(events.exposure[whole].sum())
    significance = weight * baseline.significance(*totals)
    averaged = during
    if series.unit is Unit.RATIO:
        seconds = max(thresholds.ERROR_RATE_SECONDS, (stop - start) * series.step)
        averaged = before + (during - before) * min(1.0, len(whole) * series.step / seconds)
    size = math.log((averaged + floor) / (before + floor)) / MIN_SPREAD
    if averaged < during:  # requests that fail in one moment are not independent
        significance = min(significance, 2 * size)
    if series.unit is not Unit.RATIO and during > 10 * before:
        size = max(size, _STRENGTH_IF_NEW)
    strength = min(size, significance, supported_strength(weight * (count - before * exposure)))
    # It has ended once it is quiet for longer than its own pauses, and events are overdue.
    high = start + np.flatnonzero(events.counts[start:stop] > before * events.exposure[start:stop])
    quiet, pause = len(series.times) - stop, int(np.diff(high).max(initial=1))
    overdue = (during - before) * float(events.exposure[stop:].sum()) >= _MISSED_EVENTS / 2
    over = quiet > max(pause, thresholds.SUSTAINED_SECONDS / series.step) and overdue
    return Shift(
        before,
        during,
        max(0.0, strength),
        Span(float(series.times[start]), float(series.times[stop - 1])),
        ended=float(series.times[stop]) if over else None,
        bursts=len(group) if len(group) > 1 else 0,
        counts=events.counted(inside),
        significance=significance,
    )
