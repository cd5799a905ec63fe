"""Finds whether, when and how far a quantity rose in a sample of traces.

A reading is the quantity's value in one trace. A search locates the period of high readings, tests
it against chance, and gives it a strength on the same scale as metrics.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opsagent.plugin import Span
from opsagent_traces.model import Trace

# A detail that is seen less often than this gets no stratum of its own.
_MIN_STRATUM_READINGS = 10

_MIN_COUNT_BEFORE, _MIN_COUNT_DURING = 4, 3
_MAX_CUTS = 40  # the start and end points that the rough search tries
# As -log(p). It is strict because a run tests hundreds of quantities. Each is tested at many
# possible onsets too, so p is also divided by the number of readings.
_MIN_SIGNIFICANCE = 6.0
# The log likelihood ratio by which later readings must look normal for a shift to have ended.
_MIN_RECOVERY_LOG_RATIO = 6.0

# As for metrics, a level is log(value + floor) and a baseline's spread is at least 10%. A shift
# must be at least four spreads high, and must last.
_SECONDS_FLOOR, _RATIO_FLOOR = 0.005, 0.005
_MIN_SPREAD, _MIN_STRENGTH, _SUSTAINED_SECONDS = 0.1, 4.0, 45
MIN_RISE = _MIN_SPREAD * _MIN_STRENGTH
_FULL_STRENGTH_TRACES = 20  # a shift seen in fewer traces gets less strength
# One slow replica among several moves only the tail, which takes more readings to measure.
MEDIAN, _TAIL, _MIN_TAIL_READINGS = 0.5, 0.9, 40
_OUTLIER_FACTOR = 5  # times the usual duration, and at least twice its p95
_MOMENT_SECONDS, _MIN_MOMENTS = 10, 5
_MAX_BATCHES, _MIN_BATCH_SIZE = 12, 10
_TENTATIVE_STRENGTH = 8.0  # enough to prevent the verdict "healthy", too little for "incident"
_MAX_TENTATIVE_READINGS = 50  # among more readings, three high ones can be significant
# As for metrics, 10% of requests failing is a doubt, unless a sample of 5% could look like that.
_HIGH_SHARE, _TOLERATED_SHARE, _MAX_CHANCE = 0.1, 0.05, 0.01

Floats = NDArray[np.float64]
_Bools = NDArray[np.bool_]
_Positions = NDArray[np.intp]


class TraceReading(NamedTuple):
    trace: Trace
    value: float
    part: str  # what a statement would name: an operation or an edge
    detail: str = ""  # anything else that affects its usual level, such as an edge's operation


@dataclass(frozen=True, slots=True, eq=False)
class Readings:
    """Readings in order of time. Each is compared only within its stratum (part and detail)."""

    rows: list[TraceReading]
    times: Floats
    values: Floats
    strata: _Positions

    @classmethod
    def of(cls, readings: Iterable[TraceReading]) -> "Readings":
        """Keep one reading for each trace and stratum, as a trace's calls are not independent."""
        readings = list(readings)
        counts = Counter((reading.part, reading.detail) for reading in readings)
        numbers: dict[tuple[str, str], int] = {}
        repeats: defaultdict[tuple[float, str, int], list[TraceReading]] = defaultdict(list)
        for reading in readings:
            common = counts[reading.part, reading.detail] >= _MIN_STRATUM_READINGS
            stratum = (reading.part, reading.detail if common else "")
            number = numbers.setdefault(stratum, len(numbers))
            repeats[reading.trace.time, reading.trace.id, number].append(reading)
        keys = sorted(repeats)
        rows = [_median_reading(repeats[key]) for key in keys]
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
        """The parts, the most common first."""
        return [part for part, _ in Counter(row.part for row in self.rows).most_common()]

    def only(self, parts: Collection[str]) -> "Readings":
        kept = [n for n, row in enumerate(self.rows) if row.part in parts]
        rows = [self.rows[n] for n in kept]
        return Readings(rows, self.times[kept], self.values[kept], self.strata[kept])

    def by_stratum(self) -> Iterator[_Positions]:
        for number in sorted(set(self.strata.tolist())):
            yield np.flatnonzero(self.strata == number)

    def position(self, moment: float) -> int:
        return int(np.searchsorted(self.times, moment))


class ReadingRange(NamedTuple):
    """A period, as the indexes `start:stop` of its readings."""

    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class TraceShift:
    """A quantity's level before and during a period."""

    readings: Readings
    period: ReadingRange
    before: float
    during: float
    strength: float = 0.0
    quantile: float = MEDIAN

    @property
    def onset(self) -> float:
        return float(self.readings.times[self.period.start])

    @property
    def ended(self) -> float | None:
        """The time of its last reading, or None if it goes on. The next may come much later."""
        times, stop = self.readings.times, self.period.stop
        return float(times[stop - 1]) if stop < len(times) else None

    def range_in(self, other: Readings) -> ReadingRange:
        after = math.nextafter(self.ended or math.inf, math.inf)
        return ReadingRange(other.position(self.onset), other.position(after))


class Comparison:
    """Compares each reading with its own stratum's baseline, so a change of mix has no effect."""

    def __init__(
        self, readings: Readings, period: ReadingRange, floor: float = _SECONDS_FLOOR
    ) -> None:
        self.readings, self.period, self._floor = readings, period, floor
        levels = np.log(readings.values + floor)
        usual = np.full(len(levels), np.nan)
        for members in readings.by_stratum():
            if len(earlier := members[members < period.start]) > 1:
                usual[members] = quantile(levels[earlier])
        self.heights = levels - usual
        known = np.flatnonzero(~np.isnan(usual))
        inside = known[(known >= period.start) & (known < period.stop)]
        self.before, self.during = self.heights[known[known < period.start]], self.heights[inside]
        self._usual, self._values = usual[inside], readings.values[inside]

    def __bool__(self) -> bool:
        return len(self.during) > 1

    def rise(self, at: float = MEDIAN) -> float:
        """Return how far the quantile `at` rose, on the log scale."""
        return quantile(self.during, at) - quantile(self.before, at)

    def spread(self, at: float) -> float:
        """Return how far the quantile `at` varies anyway, through sampling error or drift."""
        error = float(self.before.std()) * math.sqrt(1 / len(self.before) + 1 / len(self.during))
        error *= 1.25 if at == MEDIAN else 1.7  # a quantile's standard error over the mean's
        batches = min(_MAX_BATCHES, len(self.before) // _MIN_BATCH_SIZE)
        if batches < _MIN_COUNT_BEFORE:
            return max(_MIN_SPREAD, error)
        levels = np.array([quantile(part, at) for part in np.array_split(self.before, batches)])
        drift = 1.5 * quantile(np.abs(levels - quantile(levels)))  # as a standard deviation
        return max(_MIN_SPREAD, error, drift)

    def shift(self, strength: float = 0.0, at: float = MEDIAN) -> TraceShift:
        usual = quantile(self._usual) + (0 if at == MEDIAN else quantile(self.before, at))
        before, during = round(math.exp(usual) - self._floor, 9), quantile(self._values, at)
        return TraceShift(self.readings, self.period, max(0.0, before), during, strength, at)


def level_rise(
    readings: Readings, window: Span, floor: float = _SECONDS_FLOOR
) -> TraceShift | None:
    """Find a rise in the median or the tail of durations or counts."""
    first = readings.position(window.start)
    if not len(readings) or np.ptp(np.log(readings.values + floor)) < MIN_RISE:
        return None
    if not (rough := _rough_range(_centred_scores(readings, _ranks), first)):
        return None
    if not (guess := Comparison(readings, rough, floor)):
        return None
    for at in (MEDIAN, _TAIL) if len(guess.during) >= _MIN_TAIL_READINGS else (MEDIAN,):
        if (rise := guess.rise(at)) < MIN_RISE:
            continue
        high = guess.heights > quantile(guess.before, at) + rise / 2
        period = _exact_range(high, rough, first)
        if not (period and _is_significant(readings, high, period)):
            continue
        if comparison := Comparison(readings, period, floor):
            size = comparison.rise(at) / comparison.spread(at)
            if strength := _strength(size, readings, period, high, window):
                return comparison.shift(strength, at)
    return None


def share_rise(readings: Readings, window: Span) -> TraceShift | None:
    """Find a rise in how often something happens, from readings that are 1 or 0."""
    first, high = readings.position(window.start), readings.values > 0
    rough = _rough_range(_centred_scores(readings, np.asarray), first) if high.any() else None
    period = rough and _exact_range(high, rough, first)
    if not (period and _is_significant(readings, high, period)):
        return None
    before, during = high[: period.start], high[period.start : period.stop]
    rise = math.log((during.mean() + _RATIO_FLOOR) / (_smoothed_share(before) + _RATIO_FLOOR))
    if not (strength := _strength(rise / _MIN_SPREAD, readings, period, high, window)):
        return None
    return TraceShift(readings, period, float(before.mean()), float(during.mean()), strength)


def outlier_rise(readings: Readings, window: Span) -> TraceShift | None:
    """Find a rise in how many durations are far above the usual, which may not move a quantile."""
    if not (period := default_range(readings, window)):
        return None
    if not (compared := Comparison(readings, period)):
        return None
    limit = max(math.log(_OUTLIER_FACTOR), quantile(compared.before, 0.95) + math.log(2))
    is_outlier = compared.heights > limit
    if not (shift := share_rise(replace(readings, values=is_outlier.astype(float)), window)):
        return None
    # One pause delays many requests, and a busy server's sample may hold them all.
    times = readings.times[slice(*shift.period)][is_outlier[slice(*shift.period)]]
    return shift if len(set(times // _MOMENT_SECONDS)) >= _MIN_MOMENTS else None


def late_rise(readings: Readings, window: Span) -> TraceShift | None:
    """Find a tentative shift: the last few readings are all over twice any earlier one."""
    if (count := len(readings)) > _MAX_TENTATIVE_READINGS:
        return None
    first = max(readings.position(window.start), _MIN_BATCH_SIZE, count - _MIN_BATCH_SIZE)
    for start in range(first, count - _MIN_COUNT_DURING + 1):
        compared = Comparison(readings, ReadingRange(start, count))
        enough = len(compared.during) == count - start and len(compared.before) >= _MIN_BATCH_SIZE
        if enough and compared.during.min() > compared.before.max() + math.log(2):
            return compared.shift(_TENTATIVE_STRENGTH)
    return None


def high_share(readings: Readings, window: Span) -> TraceShift | None:
    """Find a tentative shift: failures are common in the window, even if they were before."""
    first, high = readings.position(window.start), readings.values > 0
    before, during = high[:first], high[first:]
    failures, count = int(during.sum()), len(during)
    if failures < _MIN_COUNT_DURING or failures < _HIGH_SHARE * count:
        return None
    by_chance = math.fsum(
        math.exp(_log_binomial(count, n, _TOLERATED_SHARE)) for n in range(failures, count + 1)
    )
    if by_chance > _MAX_CHANCE:
        return None
    usual, period = float(before.mean()) if first else 0.0, ReadingRange(first, len(high))
    return TraceShift(readings, period, usual, failures / count, _TENTATIVE_STRENGTH)


def _log_binomial(count: int, hits: int, share: float) -> float:
    ways = math.log(math.comb(count, hits))
    return ways + hits * math.log(share) + (count - hits) * math.log(1 - share)


def strongest_shift(
    readings: Readings, find: Callable[[Readings], TraceShift | None]
) -> TraceShift | None:
    """Search all parts together and each alone, as the others could hide a shift in one."""
    parts = readings.parts
    alone = [readings.only({part}) for part in parts] if len(parts) > 1 else []
    shifts = filter(None, map(find, [readings, *alone]))
    return max(shifts, key=lambda shift: shift.strength, default=None)


def rises_by_part(readings: Readings, shift: TraceShift) -> dict[str, float]:
    """Return each part's rise during the shift, for the parts with enough readings."""
    rises = {}
    for part in readings.parts:
        subset = readings.only({part})
        if comparison := Comparison(subset, shift.range_in(subset)):
            rises[part] = comparison.rise(shift.quantile)
    return rises


def default_range(readings: Readings, window: Span) -> ReadingRange | None:
    """Return the window's readings, or the later half if few precede it. None if too few."""
    first, count = readings.position(window.start), len(readings)
    start = first if first >= _MIN_COUNT_BEFORE else count // 2
    return ReadingRange(start, count) if min(start, count - start) >= _MIN_COUNT_BEFORE else None


def quantile(values: Floats, share: float = 0.5) -> float:
    # Many times quicker than numpy's on arrays this small.
    ordered, place = np.sort(values), share * (len(values) - 1)
    low, high = ordered[int(place)], ordered[min(int(place) + 1, len(values) - 1)]
    return float(low + (high - low) * (place % 1))


def _median_reading(repeats: list[TraceReading]) -> TraceReading:
    if len(repeats) == 1:
        return repeats[0]
    return sorted(repeats, key=lambda reading: reading.value)[len(repeats) // 2]


def _rough_range(scores: Floats, first: int) -> ReadingRange | None:
    """Find about where zero-sum scores are highest. The range must reach `first` or beyond."""
    count = len(scores)
    if count < _MIN_COUNT_BEFORE + _MIN_COUNT_DURING or first >= count:
        return None
    cut_count = min(_MAX_CUTS, count - _MIN_COUNT_BEFORE + 1)
    cuts = np.linspace(_MIN_COUNT_BEFORE, count, cut_count).astype(int)
    totals = np.concatenate([[0.0], np.cumsum(scores)])[cuts]
    sizes = cuts - cuts[:, None]
    heights = (totals - totals[:, None]) / np.sqrt(np.maximum(sizes * (count - sizes), 1))
    heights[(sizes < _MIN_COUNT_DURING) | (cuts <= first)] = 0
    row, column = divmod(int(heights.argmax()), len(cuts))
    return ReadingRange(int(cuts[row]), int(cuts[column])) if heights[row, column] > 1e-9 else None


def _exact_range(high: _Bools, rough: ReadingRange, first: int) -> ReadingRange | None:
    """Find the likeliest start and end. Unless it clearly ended, it runs to the last reading."""
    # Refine twice, because a rough range that starts late counts early trouble as baseline.
    closer = _refine_range(high, rough, first)
    return closer and _refine_range(high, closer, first)


def _refine_range(high: _Bools, rough: ReadingRange, first: int) -> ReadingRange | None:
    usual = _smoothed_share(high[: rough.start])
    raised = _smoothed_share(high[rough.start : rough.stop])
    if raised <= usual:
        return None
    gains = np.where(high, math.log(raised / usual), math.log((1 - raised) / (1 - usual)))
    totals = np.concatenate([[0.0], np.cumsum(gains)])[_MIN_COUNT_BEFORE:]
    stop = int((totals - np.minimum.accumulate(totals)).argmax())
    start = int(totals[: stop + 1].argmin())
    if totals[stop] - totals[-1] < _MIN_RECOVERY_LOG_RATIO:
        stop = len(totals) - 1
    refined = ReadingRange(start + _MIN_COUNT_BEFORE, stop + _MIN_COUNT_BEFORE)
    return refined if stop - start >= _MIN_COUNT_DURING and refined.stop > first else None


def _smoothed_share(flags: _Bools) -> float:
    """Return the share of true flags, kept away from 0 and 1, which no sample can prove."""
    return (np.count_nonzero(flags) + 0.5) / (len(flags) + 1)


def _is_significant(readings: Readings, high: _Bools, period: ReadingRange) -> bool:
    """Test the period against earlier readings, then against later ones too in case of a lull."""
    max_p = math.exp(-_MIN_SIGNIFICANCE) / len(high)
    return all(_p_value(readings, high, period, end) <= max_p for end in {period.stop, len(high)})


def _p_value(readings: Readings, high: _Bools, period: ReadingRange, end: int) -> float:
    """Run Fisher's exact test, stratum by stratum, on the readings up to `end`."""
    log_factorials = np.concatenate([[0.0], np.cumsum(np.log(np.arange(1, len(high) + 1)))])
    chances, excess = np.ones(1), 0
    for members in readings.by_stratum():
        members = members[members < end]
        inside = members[(members >= period.start) & (members < period.stop)]
        highs, outside = int(high[members].sum()), len(members) - len(inside)
        ways = np.arange(max(0, highs - outside), min(highs, len(inside)) + 1)
        cells = (ways, len(inside) - ways, highs - ways, outside - highs + ways)
        logs = -np.sum([log_factorials[cell] for cell in cells], axis=0)
        weights = np.exp(logs - logs.max())
        chances = np.convolve(chances, weights / weights.sum())
        excess += int(high[inside].sum() - ways[0])
    return float(chances[excess:].sum())


def _strength(
    size: float, readings: Readings, period: ReadingRange, high: _Bools, window: Span
) -> float:
    """Discount `size` for a short period or few traces. Return 0 if it is then no shift."""
    start, stop = period
    # A period runs to the last reading unless it clearly ended, so only its high ones time it.
    raised = readings.times[start:stop][high[start:stop]]
    seconds = raised[-1] - raised[0] if len(raised) else 0.0
    lasted = seconds / min(_SUSTAINED_SECONDS, window.seconds / 6)
    if lasted < 1 and (stop < len(readings) or not high[-1]):
        return 0.0
    traces = len({readings.rows[n].trace.id for n in range(start, stop) if high[n]})
    strength = size * math.sqrt(min(1, traces / _FULL_STRENGTH_TRACES) * min(1, lasted))
    return strength if strength >= _MIN_STRENGTH else 0.0


def _centred_scores(readings: Readings, score: Callable[[Floats], Floats]) -> Floats:
    scores = np.zeros(len(readings))
    for members in readings.by_stratum():
        raw = score(readings.values[members])
        scores[members] = raw - raw.mean()
    return scores


def _ranks(values: Floats) -> Floats:
    """Return ranks between 0 and 1. Equal values get the same rank."""
    ordered = np.sort(values)
    places = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    return places / (2 * len(values))
