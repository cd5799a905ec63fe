"""Finds whether, when and how far a quantity rose in a sample of traces."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opsagent.plugin import Span
from opsagent_traces.model import Trace

# A detail that is seen less often has no usual level of its own.
_COMMON = 10

MIN_BEFORE, MIN_DURING = 4, 3
_CUTS = 40
# As -log(p). Hundreds of quantities are tested in a run, and each at many possible onsets: the
# second is allowed for by adding the logarithm of the number of readings.
_SURPRISING = 6.0
# The log likelihood ratio by which later readings must look normal for a stretch to have ended.
_RECOVERED = 6.0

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

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Positions = NDArray[np.intp]


class TraceReading(NamedTuple):
    trace: Trace
    value: float
    part: str  # what a statement would name: an operation or an edge
    detail: str = ""  # what else may give it a level of its own


@dataclass(frozen=True, slots=True, eq=False)
class Readings:
    """In order of time. Only readings of one stratum are ever compared with each other."""

    rows: list[TraceReading]
    times: Floats
    values: Floats
    strata: Positions

    @classmethod
    def of(cls, readings: Iterable[TraceReading]) -> "Readings":
        """A trace counts once in a stratum, as its repeated calls share their luck."""
        readings = list(readings)
        seen = Counter((one.part, one.detail) for one in readings)
        numbers: dict[tuple[str, str], int] = {}
        repeats: defaultdict[tuple[float, str, int], list[TraceReading]] = defaultdict(list)
        for one in readings:
            stratum = (one.part, one.detail if seen[one.part, one.detail] >= _COMMON else "")
            number = numbers.setdefault(stratum, len(numbers))
            repeats[one.trace.time, one.trace.id, number].append(one)
        keys = sorted(repeats)
        rows = [_middle(repeats[key]) for key in keys]
        return cls(
            rows,
            np.array([key[0] for key in keys], dtype=float),
            np.array([row.value for row in rows], dtype=float),
            np.array([key[2] for key in keys], dtype=np.intp),
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def parts(self) -> list[str]:
        """The commonest first."""
        return [part for part, _ in Counter(row.part for row in self.rows).most_common()]

    def only(self, parts: Collection[str]) -> "Readings":
        kept = [n for n, row in enumerate(self.rows) if row.part in parts]
        rows = [self.rows[n] for n in kept]
        return Readings(rows, self.times[kept], self.values[kept], self.strata[kept])

    def by_stratum(self) -> Iterator[Positions]:
        for number in sorted(set(self.strata.tolist())):
            yield np.flatnonzero(self.strata == number)

    def position(self, moment: float) -> int:
        return int(np.searchsorted(self.times, moment))


def _middle(repeats: list[TraceReading]) -> TraceReading:
    if len(repeats) == 1:
        return repeats[0]
    return sorted(repeats, key=lambda one: one.value)[len(repeats) // 2]


def quantile(values: Floats, share: float = 0.5) -> float:
    # Many times quicker than numpy's on arrays this small.
    ordered, place = np.sort(values), share * (len(values) - 1)
    low, high = ordered[int(place)], ordered[min(int(place) + 1, len(values) - 1)]
    return float(low + (high - low) * (place % 1))


class ReadingRange(NamedTuple):
    start: int
    stop: int


def roughly(scores: Floats, first: int) -> ReadingRange | None:
    """Where scores that sum to zero are highest. It reaches the reading at `first` or beyond."""
    count = len(scores)
    if count < MIN_BEFORE + MIN_DURING or first >= count:
        return None
    cuts = np.linspace(MIN_BEFORE, count, min(_CUTS, count - MIN_BEFORE + 1)).astype(int)
    totals = np.concatenate([[0.0], np.cumsum(scores)])[cuts]
    sizes = cuts - cuts[:, None]
    heights = (totals - totals[:, None]) / np.sqrt(np.maximum(sizes * (count - sizes), 1))
    heights[(sizes < MIN_DURING) | (cuts <= first)] = 0
    row, column = divmod(int(heights.argmax()), len(cuts))
    return ReadingRange(int(cuts[row]), int(cuts[column])) if heights[row, column] > 1e-9 else None


def exactly(high: Flags, rough: ReadingRange, first: int) -> ReadingRange | None:
    """The likeliest ends. It runs on to the last reading unless it clearly ended."""
    # Twice, as a rough stretch that begins late takes early trouble for the usual.
    closer = _refined(high, rough, first)
    return closer and _refined(high, closer, first)


def _refined(high: Flags, rough: ReadingRange, first: int) -> ReadingRange | None:
    usual, raised = share(high[: rough.start]), share(high[rough.start : rough.stop])
    if raised <= usual:
        return None
    gains = np.where(high, math.log(raised / usual), math.log((1 - raised) / (1 - usual)))
    totals = np.concatenate([[0.0], np.cumsum(gains)])[MIN_BEFORE:]
    stop = int((totals - np.minimum.accumulate(totals)).argmax())
    start = int(totals[: stop + 1].argmin())
    if totals[stop] - totals[-1] < _RECOVERED:
        stop = len(totals) - 1
    found = ReadingRange(start + MIN_BEFORE, stop + MIN_BEFORE)
    return found if stop - start >= MIN_DURING and found.stop > first else None


def share(flags: Flags) -> float:
    """Never quite 0 or 1, which a sample cannot show."""
    return (np.count_nonzero(flags) + 0.5) / (len(flags) + 1)


def beyond_chance(readings: Readings, high: Flags, stretch: ReadingRange) -> bool:
    """Against what came before, and against that and what came after, in case it was a lull."""
    bar = math.exp(-_SURPRISING) / len(high)
    return all(_chance(readings, high, stretch, end) <= bar for end in {stretch.stop, len(high)})


def _chance(readings: Readings, high: Flags, stretch: ReadingRange, end: int) -> float:
    """Fisher's exact test, stratum by stratum, on the readings up to `end`."""
    log_factorials = np.concatenate([[0.0], np.cumsum(np.log(np.arange(1, len(high) + 1)))])
    chances, excess = np.ones(1), 0
    for members in readings.by_stratum():
        members = members[members < end]
        inside = members[(members >= stretch.start) & (members < stretch.stop)]
        highs, outside = int(high[members].sum()), len(members) - len(inside)
        ways = np.arange(max(0, highs - outside), min(highs, len(inside)) + 1)
        cells = (ways, len(inside) - ways, highs - ways, outside - highs + ways)
        logs = -np.sum([log_factorials[cell] for cell in cells], axis=0)
        weights = np.exp(logs - logs.max())
        chances = np.convolve(chances, weights / weights.sum())
        excess += int(high[inside].sum() - ways[0])
    return float(chances[excess:].sum())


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
