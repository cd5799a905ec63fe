"""Finds whether, when and how far a series moved away from its baseline."""

import math
from dataclasses import dataclass, replace

import numpy as np

from opsagent.domain.series import Floats, Series, median
from opsagent.domain.signals import CONTEXT, Signal
from opsagent.domain.time import Span
from opsagent.domain.units import Unit

# With fewer, the baseline becomes whatever precedes the onset that the data shows.
FULL_BASELINE = 12
LEAST_BASELINE = 4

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
    (Signal.ERRORS, Unit.RATIO): 0.005,
    (Signal.ERRORS, Unit.PER_SECOND): 0.05,
    (Signal.CRASH, Unit.PER_SECOND): 0.001,
}
# No baseline is taken to be steadier than ±10%, or a flat one would make any wobble an alarm.
_LEAST_SPREAD = 0.1
# In spreads: a sample this far out may belong to a shift, and a level this far out is one.
_OUTLYING = 2.5
ABNORMAL = 4.0
_SUSTAINED_SECONDS = 45


@dataclass(frozen=True, slots=True)
class Shift:
    before: float
    during: float
    strength: float = 0.0
    span: Span | None = None  # first to last sample at the new level; None where there is none
    ended: float | None = None

    @property
    def abnormal(self) -> bool:
        return self.strength >= ABNORMAL


def floor_of(series: Series) -> float:
    return _SIGNAL_FLOORS.get((series.signal, series.unit), _FLOORS[series.unit])


def find_shift(series: Series, window: Span, floor: float | None = None) -> Shift | None:
    """None where there are too few samples to compare."""
    first = int(np.searchsorted(series.times, window.start))
    if first == len(series.times) or len(series.times) <= LEAST_BASELINE:
        return None
    scaled = _scaled(series, floor)
    directions = (1, -1) if series.signal in CONTEXT else (1,)
    shifts = [s for sign in directions if (s := _rise(series, sign * scaled, first, window))]
    if shifts:
        return max(shifts, key=lambda shift: shift.strength)
    return steady(series, window)


def steady(series: Series, window: Span) -> Shift:
    """The usual level before and inside the window."""
    first = int(np.searchsorted(series.times, window.start))
    split = first if first >= LEAST_BASELINE else max(first, len(series.values) // 2)
    return Shift(median(series.values[:split]), median(series.values[split:]))


def shift_over(series: Series, window: Span, like: Shift) -> Shift | None:
    """How far a series moved during the shift of a sibling."""
    assert like.span
    first, start = np.searchsorted(series.times, [window.start, like.span.start])
    stop = np.searchsorted(series.times, like.span.end, side="right")
    if start < LEAST_BASELINE or stop == start:
        return None
    shift = _measured(series, _scaled(series), int(first), int(start), int(stop))
    return replace(shift, span=like.span, ended=like.ended)


def shift_from(reference: Series, series: Series) -> Shift | None:
    """How far the whole of a series stands above the same series at another time."""
    if len(reference.times) < FULL_BASELINE:
        return None
    usual = _scaled(reference)
    return Shift(
        before=median(reference.values),
        during=median(series.values),
        strength=max(0.0, (median(_scaled(series)) - median(usual)) / _spread(usual)),
        span=Span(float(series.times[0]), float(series.times[-1])),
    )


def _scaled(series: Series, floor: float | None = None) -> Floats:
    return np.log(np.maximum(series.values, 0) + (floor or floor_of(series)))


def _rise(series: Series, scaled: Floats, first: int, window: Span) -> Shift | None:
    count, step = len(scaled), series.step
    lasting = math.ceil(min(_SUSTAINED_SECONDS, window.seconds / 6) / step)
    needed = max(series.smear + 1, lasting)
    # The trouble may have begun before the window, so only the earliest samples set the bar.
    opening = max(first // 2, min(FULL_BASELINE, max(LEAST_BASELINE, first, count // 4)))
    heights = (scaled - median(scaled[:opening])) / _spread(scaled[:opening])
    earliest = LEAST_BASELINE if first < FULL_BASELINE else FULL_BASELINE // 2
    if not (run := _highest_run(heights, earliest, first, needed)):
        return None
    start, stop = run
    ended = float(series.times[stop]) if count - stop >= needed else None
    return replace(_measured(series, scaled, first, start, stop), ended=ended)


def _measured(series: Series, scaled: Floats, first: int, start: int, stop: int) -> Shift:
    reference = slice(0, min(start, first) if first >= FULL_BASELINE else start)
    rise = median(scaled[start:stop]) - median(scaled[reference])
    return Shift(
        before=median(series.values[reference]),
        during=median(series.values[start:stop]),
        strength=max(0.0, rise / _spread(scaled[reference])),
        span=Span(float(series.times[start]), float(series.times[stop - 1])),
    )


def _highest_run(heights: Floats, earliest: int, first: int, needed: int) -> tuple[int, int] | None:
    """The stretch of at least `needed` samples that stands out most and reaches the window."""
    if heights[max(first, earliest) :].max(initial=0) <= _OUTLYING:
        return None
    # Capped, so that one wild sample cannot carry its ordinary neighbours.
    gains = np.clip(heights - _OUTLYING, -_OUTLYING, _OUTLYING)
    run = _best_stretch(gains, earliest, first, needed)
    if not run:
        return None
    # Noise just before a large jump is not its onset.
    start, stop = run
    bar = max(_OUTLYING, median(heights[start:stop]) / 4)
    high = start + np.flatnonzero(heights[start:stop] > bar)
    if len(high) < needed or high[-1] < first:
        return None
    return int(high[0]), int(high[-1]) + 1


def _best_stretch(gains: Floats, earliest: int, first: int, needed: int) -> tuple[int, int] | None:
    totals = np.concatenate([[0.0], np.cumsum(gains)])
    stops = np.arange(max(first + 1, earliest + needed), len(totals))
    if not len(stops):
        return None
    lowest = np.minimum.accumulate(totals[earliest:])
    sums = totals[stops] - lowest[stops - needed - earliest]
    stop = int(stops[sums.argmax()])
    start = earliest + int(totals[earliest : stop - needed + 1].argmin())
    return (start, stop) if sums.max() > 0 else None


def _spread(scaled: Floats) -> float:
    """The standard deviation, but for the wildest sample in twenty."""
    deviations = np.sort(np.abs(scaled - median(scaled)))
    kept = deviations[: len(deviations) - math.ceil(len(deviations) / 20)]
    return max(_LEAST_SPREAD, math.sqrt(float(np.mean(kept**2))))
