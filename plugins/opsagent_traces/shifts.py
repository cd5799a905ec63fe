"""Whether, when and how far readings rose, on the scale that metrics are judged on."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opsagent.plugin import Span
from opsagent_traces.readings import Flags, Floats, Readings, quantile
from opsagent_traces.stretch import (
    MIN_BEFORE,
    MIN_DURING,
    ReadingRange,
    beyond_chance,
    exactly,
    roughly,
    share,
)

# As for metrics: levels are log(value + floor), no baseline is steadier than ±10%, four such
# spreads make a shift, and it has to last.
SECONDS_FLOOR, _RATIO_FLOOR = 0.005, 0.005
_MIN_SPREAD, _ABNORMAL, _SUSTAINED_SECONDS = 0.1, 4.0, 45
MIN_RISE = _MIN_SPREAD * _ABNORMAL
# Fewer traces than this are anecdotes, and give less strength.
_ENOUGH_TRACES = 20
# One slow replica of several moves the tail alone. It takes this many readings to show a tail.
MEDIAN, _TAIL, _ENOUGH_FOR_TAIL = 0.5, 0.9, 40
_MAX_BATCHES, _MIN_BATCH = 12, 10
# Enough to withhold "healthy", and too little for an incident.
_DOUBTFUL = 8.0
_FEW_READINGS = 50  # among more, three high ones can pass the test against chance


@dataclass(frozen=True, slots=True)
class TraceShift:
    readings: Readings
    stretch: ReadingRange
    before: float
    during: float
    strength: float = 0.0
    quantile: float = MEDIAN

    @property
    def onset(self) -> float:
        return float(self.readings.times[self.stretch.start])

    @property
    def ended(self) -> float | None:
        """When it was last seen. In a sparse sample, the next reading may come much later."""
        times, stop = self.readings.times, self.stretch.stop
        return float(times[stop - 1]) if stop < len(times) else None

    def stretch_in(self, other: Readings) -> ReadingRange:
        after = math.nextafter(self.ended or math.inf, math.inf)
        return ReadingRange(other.position(self.onset), other.position(after))


class Comparison:
    """Each reading against its own stratum before the stretch, so that their mix cannot matter."""

    def __init__(
        self, readings: Readings, stretch: ReadingRange, floor: float = SECONDS_FLOOR
    ) -> None:
        self.readings, self.stretch, self._floor = readings, stretch, floor
        levels = np.log(readings.values + floor)
        usual = np.full(len(levels), np.nan)
        for members in readings.by_stratum():
            if len(earlier := members[members < stretch.start]) > 1:
                usual[members] = quantile(levels[earlier])
        self.heights = levels - usual
        known = np.flatnonzero(~np.isnan(usual))
        inside = known[(known >= stretch.start) & (known < stretch.stop)]
        self.before, self.during = self.heights[known[known < stretch.start]], self.heights[inside]
        self._usual, self._values = usual[inside], readings.values[inside]

    def __bool__(self) -> bool:
        return len(self.during) > 1

    def rise(self, at: float = MEDIAN) -> float:
        return quantile(self.during, at) - quantile(self.before, at)

    def spread(self, at: float) -> float:
        """How far that quantile strays by itself: through sampling, or from time to time."""
        error = float(self.before.std()) * math.sqrt(1 / len(self.before) + 1 / len(self.during))
        error *= 1.25 if at == MEDIAN else 1.7  # a quantile's standard error, against the mean's
        batches = min(_MAX_BATCHES, len(self.before) // _MIN_BATCH)
        if batches < MIN_BEFORE:
            return max(_MIN_SPREAD, error)
        levels = np.array([quantile(part, at) for part in np.array_split(self.before, batches)])
        drift = 1.5 * quantile(np.abs(levels - quantile(levels)))  # as a standard deviation
        return max(_MIN_SPREAD, error, drift)

    def shift(self, strength: float = 0.0, at: float = MEDIAN) -> TraceShift:
        usual = quantile(self._usual) + (0 if at == MEDIAN else quantile(self.before, at))
        before, during = round(math.exp(usual) - self._floor, 9), quantile(self._values, at)
        return TraceShift(self.readings, self.stretch, max(0.0, before), during, strength, at)


def level_rise(readings: Readings, window: Span, floor: float = SECONDS_FLOOR) -> TraceShift | None:
    first = readings.position(window.start)
    if not len(readings) or np.ptp(np.log(readings.values + floor)) < MIN_RISE:
        return None
    if not (rough := roughly(_centred(readings, _ranks), first)):
        return None
    if not (guess := Comparison(readings, rough, floor)):
        return None
    for at in (MEDIAN, _TAIL) if len(guess.during) >= _ENOUGH_FOR_TAIL else (MEDIAN,):
        if (rise := guess.rise(at)) < MIN_RISE:
            continue
        high = guess.heights > quantile(guess.before, at) + rise / 2
        stretch = exactly(high, rough, first)
        if not (stretch and beyond_chance(readings, high, stretch)):
            continue
        if found := Comparison(readings, stretch, floor):
            size = found.rise(at) / found.spread(at)
            if strength := _strength(size, readings, stretch, high, window):
                return found.shift(strength, at)
    return None


def share_rise(readings: Readings, window: Span) -> TraceShift | None:
    """For readings that are 1 where something happened, and else 0."""
    first, high = readings.position(window.start), readings.values > 0
    rough = roughly(_centred(readings, np.asarray), first) if high.any() else None
    stretch = rough and exactly(high, rough, first)
    if not (stretch and beyond_chance(readings, high, stretch)):
        return None
    before, during = high[: stretch.start], high[stretch.start : stretch.stop]
    rise = math.log((during.mean() + _RATIO_FLOOR) / (share(before) + _RATIO_FLOOR))
    if not (strength := _strength(rise / _MIN_SPREAD, readings, stretch, high, window)):
        return None
    return TraceShift(readings, stretch, float(before.mean()), float(during.mean()), strength)


def late_rise(readings: Readings, window: Span) -> TraceShift | None:
    """The last few readings are all over twice any earlier one: too few to prove, or to ignore."""
    if (count := len(readings)) > _FEW_READINGS:
        return None
    first = max(readings.position(window.start), _MIN_BATCH, count - _MIN_BATCH)
    for start in range(first, count - MIN_DURING + 1):
        found = Comparison(readings, ReadingRange(start, count))
        enough = len(found.during) == count - start and len(found.before) >= _MIN_BATCH
        if enough and found.during.min() > found.before.max() + math.log(2):
            return found.shift(_DOUBTFUL)
    return None


def strongest(
    readings: Readings, find: Callable[[Readings], TraceShift | None]
) -> TraceShift | None:
    """In all parts together, or in one alone, which the others would drown."""
    parts = readings.parts
    alone = [readings.only({part}) for part in parts] if len(parts) > 1 else []
    found = filter(None, map(find, [readings, *alone]))
    return max(found, key=lambda shift: shift.strength, default=None)


def rises_by_part(readings: Readings, shift: TraceShift) -> dict[str, float]:
    """During the shift, for the parts that were seen often enough."""
    parts = {part: readings.only({part}) for part in readings.parts}
    compared = {part: Comparison(own, shift.stretch_in(own)) for part, own in parts.items()}
    return {part: one.rise(shift.quantile) for part, one in compared.items() if one}


def usual_stretch(readings: Readings, window: Span) -> ReadingRange | None:
    """The window, or the later half where too little precedes it. None where too few are in it."""
    first, count = readings.position(window.start), len(readings)
    start = first if first >= MIN_BEFORE else count // 2
    return ReadingRange(start, count) if min(start, count - start) >= MIN_BEFORE else None


def _strength(size: float, of: Readings, stretch: ReadingRange, high: Flags, window: Span) -> float:
    """Zero for what is no shift."""
    start, stop = stretch
    lasted = (of.times[stop - 1] - of.times[start]) / min(_SUSTAINED_SECONDS, window.seconds / 6)
    if lasted < 1 and stop < len(of):
        return 0.0
    traces = len({of.rows[n].trace.id for n in range(start, stop) if high[n]})
    strength = size * math.sqrt(min(1, traces / _ENOUGH_TRACES) * min(1, lasted))
    return strength if strength >= _ABNORMAL else 0.0


def _centred(readings: Readings, score: Callable[[Floats], Floats]) -> Floats:
    scores = np.zeros(len(readings))
    for members in readings.by_stratum():
        own = score(readings.values[members])
        scores[members] = own - own.mean()
    return scores


def _ranks(values: Floats) -> Floats:
    """Between 0 and 1, and the same for equal values."""
    ordered = np.sort(values)
    places = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    return places / (2 * len(values))
