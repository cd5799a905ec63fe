"""Tests counts, such as failed requests or log lines, against the baseline's rate.

A count needs no minimum duration: 557 failures in 30 seconds stand out, and three in an hour
do not. The test is a Poisson likelihood ratio, divided by the baseline's own burstiness.
"""

import math
from dataclasses import dataclass

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import (
    Shift,
    Stretch,
    best_stretch,
    floor_of,
    grouped,
    lull_samples,
    opening_samples,
)
from opsagent.analysis.thresholds import FULL_BASELINE, MIN_BASELINE, MIN_SPREAD
from opsagent.domain.evidence import Counts
from opsagent.domain.signals import Floats, Series, median
from opsagent.util.units import MINUTE, Span, Unit

_SECONDS_IN = {Unit.PER_SECOND: 1, Unit.PER_MINUTE: MINUTE}
_MIN_RISE = 1.4  # a little under the rise that is abnormal on a steady series
_MAX_SEARCHES = 120
_MIN_FLAP_SHARE = 0.05  # of the largest burst
# A block of the baseline is earlier trouble from this many times its usual count, plus a few.
_TROUBLE_FACTOR, _TROUBLE_EVENTS = 4, 8
# A gap that should have held this many events is a lull, and not chance.
_MISSED_EVENTS = 7
# However slow the trickle, enough of something that never happened before is an incident.
_STRENGTH_IF_NEW = 12.0


@dataclass(frozen=True, slots=True)
class Events:
    """A series as events in each step, out of so many requests or so much time."""

    series: Series
    counts: Floats
    exposure: Floats

    @classmethod
    def of(cls, series: Series) -> "Events | None":
        """None for a share whose number of requests is not known."""
        if series.unit is Unit.RATIO and series.requests is not None:
            # A share has no sample where there was no request, so the usual gap may be longer.
            gaps = np.sort(np.diff(series.times))
            exposure = series.requests * (gaps[len(gaps) // 4] if len(gaps) else 0)
        elif series.unit in _SECONDS_IN:
            exposure = np.full(len(series.times), series.step / _SECONDS_IN[series.unit])
        else:
            return None
        return cls(series, np.maximum(series.values, 0) * exposure, exposure)

    def rate(self, where: np.ndarray | slice) -> float:
        exposure = float(self.exposure[where].sum())
        return float(self.counts[where].sum()) / exposure if exposure > 0 else 0.0

    def counted(self, where: np.ndarray | slice) -> Counts:
        count, total = (round(float(one[where].sum())) for one in (self.counts, self.exposure))
        return Counts(count=count, total=total if self.series.unit is Unit.RATIO else None)


@dataclass(frozen=True, slots=True)
class _Baseline:
    count: float
    exposure: float
    burstiness: float  # its variance over that of independent events

    @property
    def rate(self) -> float:
        return self.count / self.exposure if self.exposure > 0 else 0.0

    def significance(self, count: float, exposure: float) -> float:
        if min(self.exposure, exposure) <= 0 or count <= self.rate * exposure:
            return 0.0
        pooled = (count + self.count) / (exposure + self.exposure)
        parts = ((count, exposure), (self.count, self.exposure))
        return sum(n * math.log(n / (pooled * e)) for n, e in parts if n > 0) / self.burstiness


def supported_strength(events: float) -> float:
    """The most strength that so many events beyond the usual can support."""
    return 8 * math.log1p(max(0.0, events) / thresholds.COUNT_SCALE)


def find_excesses(
    events: Events, window: Span, floor: float | None = None, weight: float = 1.0
) -> list[Shift]:
    """Each abnormal episode that reaches into the window, the latest first.

    Where there is none, the window's totals; and nothing where samples are too few.
    `weight` is how many ordinary events one of these is worth.
    """
    series = events.series
    first = int(np.searchsorted(series.times, window.start))
    if first == len(series.times) or len(series.times) <= MIN_BASELINE:
        return []
    floor = floor or floor_of(series)
    opening = first if first >= FULL_BASELINE else opening_samples(len(series.times), first)
    shifts = []
    if events.counts[first:].any():
        baseline = _baseline(events, np.arange(opening))
        stretches = _stretches(events, baseline, floor, weight, short=first < FULL_BASELINE)
        for group in _episodes(events, [one for one in stretches if one.stop > first]):
            if first < FULL_BASELINE:
                calm = np.ones(group[0].start, bool)
                for earlier in stretches:
                    calm[slice(*earlier)] = False
                baseline = _baseline(events, np.flatnonzero(calm))
            shifts.append(_shift(events, baseline, group, first, floor, weight))
    if abnormal := [shift for shift in reversed(shifts) if shift.abnormal]:
        return abnormal
    inside = slice(first, None)
    return [Shift(events.rate(slice(opening)), events.rate(inside), counts=events.counted(inside))]


def _episodes(events: Events, stretches: list[Stretch]) -> list[list[Stretch]]:
    """By time. A blip shortly before an outage is not its onset."""
    sizes = {one: float(events.counts[slice(*one)].sum()) for one in stretches}
    least = _MIN_FLAP_SHARE * max(sizes.values(), default=0)
    blips = [one for one in stretches if sizes[one] < least]
    large = [one for one in stretches if sizes[one] >= least]
    return sorted(grouped(large, events.series.times) + grouped(blips, events.series.times))


def stands_out(events: Events, window: Span) -> float:
    """The significance of the window's busiest few steps, however small their rise, or zero."""
    first = int(np.searchsorted(events.series.times, window.start))
    baseline, best = _baseline(events, np.arange(first)), 0.0
    for steps in (1, 3, 10, 30):
        if steps <= len(events.counts) - first:
            count = np.convolve(events.counts[first:], np.ones(steps), "valid").max()
            best = max(best, baseline.significance(float(count), steps * float(events.exposure[0])))
    return best if best >= thresholds.MIN_SIGNIFICANCE else 0.0


def bursts_in(events: Events, floor: float) -> list[tuple[Span, float]]:
    """Each stretch that stands out from the series as a whole, with its events beyond the usual."""
    baseline, times = _baseline(events, np.arange(len(events.counts))), events.series.times
    return [
        (
            Span(float(times[start]), float(times[stop - 1])),
            float((events.counts - baseline.rate * events.exposure)[start:stop].sum()),
        )
        for start, stop in _stretches(events, baseline, floor, 1.0, earliest=0)
    ]


def _baseline(events: Events, positions: np.ndarray) -> _Baseline:
    """Without the blocks that hold earlier trouble."""
    # Overlapping rate windows make neighbours alike, so the scatter is taken of whole blocks.
    series = events.series
    size = min(2 * series.smear - 1, max(1, len(positions) // MIN_BASELINE))
    starts = np.arange(0, len(positions), size)
    counts = np.add.reduceat(events.counts[positions], starts)
    exposure = np.add.reduceat(events.exposure[positions], starts)
    counts, exposure = counts[exposure > 0], exposure[exposure > 0]
    if not len(counts):
        return _Baseline(0.0, 0.0, 1.0)
    rates, half = counts / exposure, len(counts) // 2
    # Trouble may fill most of either half, or all but the first few blocks.
    opening = rates[: max(MIN_BASELINE - 1, len(rates) // 10)]
    usual = min(median(rates[: half + 1]), median(rates[half:]), float(opening.max()))
    calm = counts <= _TROUBLE_FACTOR * usual * exposure + _TROUBLE_EVENTS
    counts, exposure = counts[calm], exposure[calm]
    count, whole = float(counts.sum()), float(exposure.sum())
    if count <= 0 or len(counts) < 2:
        return _Baseline(count, whole, 1.0)
    expected = exposure * count / whole
    burstiness = float(((counts - expected) ** 2).sum()) / count * len(counts) / (len(counts) - 1)
    return _Baseline(count, whole, max(1.0, burstiness))


def _stretches(
    events: Events,
    baseline: _Baseline,
    floor: float,
    weight: float,
    earliest: int = MIN_BASELINE,
    *,
    short: bool = False,
) -> list[Stretch]:
    """Every significant stretch, in the baseline too, by time.

    A `short` baseline proves little, so a stretch is then also tested against all before it.
    """
    counts, exposure, series = events.counts, events.exposure, events.series
    # The rate above which a step speaks for trouble. In time, a slow trickle adds up.
    least = floor / 2 if series.unit is Unit.RATIO else floor / 30
    bar = max(_MIN_RISE * baseline.rate, baseline.rate + least)
    lull = max(series.smear, lull_samples(series.step))
    gains, found, waiting = counts - bar * exposure, [], [Stretch(earliest, len(counts))]
    for _ in range(_MAX_SEARCHES):
        if not waiting:
            break
        within = waiting.pop()
        if not (run := best_stretch(gains, within)):
            continue
        # Again with a bar that suits this run, so that a stray event is not its onset.
        rate = events.rate(slice(*run))
        finer = max(bar, (rate - bar) / math.log(rate / bar))
        run = best_stretch(counts - finer * exposure, run) or run
        high = run.start + np.flatnonzero(gains[slice(*run)] > 0)
        longest = int(np.diff(high).argmax()) if len(high) > 1 else 0
        gap = Stretch(int(high[longest]) + 1, int(high[min(longest + 1, len(high) - 1)]))
        missed = (rate - baseline.rate) * float(exposure[slice(*gap)].sum())
        if gap.stop - gap.start >= lull and missed >= _MISSED_EVENTS:
            waiting += [Stretch(within.start, gap.start), Stretch(gap.stop, within.stop)]
            continue
        totals = float(counts[slice(*run)].sum()), float(exposure[slice(*run)].sum())
        against = [baseline, _baseline(events, np.arange(run.start))] if short else [baseline]
        significance = max(one.significance(*totals) for one in against)
        if weight * significance >= thresholds.MIN_SIGNIFICANCE:
            found.append(run)
            waiting += [Stretch(within.start, run.start), Stretch(run.stop, within.stop)]
    joined: list[Stretch] = []
    for run in sorted(found):
        if joined and run.start - joined[-1].stop < lull:
            run = Stretch(joined.pop().start, run.stop)
        joined.append(run)
    return joined


def _shift(
    events: Events,
    baseline: _Baseline,
    group: list[Stretch],
    first: int,
    floor: float,
    weight: float,
) -> Shift:
    series, start, stop = events.series, group[0].start, group[-1].stop
    whole = np.concatenate([np.arange(*one) for one in group])
    inside = whole[whole >= first]  # what came before dates it, but is no figure of the window
    before, during = baseline.rate, events.rate(inside)
    count, exposure = float(events.counts[inside].sum()), float(events.exposure[inside].sum())
    totals = float(events.counts[whole].sum()), float(events.exposure[whole].sum())
    significance = weight * baseline.significance(*totals)
    felt = during
    if series.unit is Unit.RATIO:
        seconds = max(thresholds.ERROR_RATE_SECONDS, (stop - start) * series.step)
        felt = before + (during - before) * min(1.0, len(whole) * series.step / seconds)
    size = math.log((felt + floor) / (before + floor)) / MIN_SPREAD
    if felt < during:  # requests that fail in one moment are not independent
        significance = min(significance, 2 * size)
    if series.unit is not Unit.RATIO and during > 10 * before:
        size = max(size, _STRENGTH_IF_NEW)
    strength = min(size, significance, supported_strength(weight * (count - before * exposure)))
    # It is over once the calm has outlasted its own gaps, and the usual wait for an event.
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
