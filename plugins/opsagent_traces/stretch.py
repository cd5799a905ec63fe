"""Finds the stretch of readings that stands out, and whether chance could have made it."""

import math
from typing import NamedTuple

import numpy as np

from opsagent_traces.readings import Flags, Floats, Readings

MIN_BEFORE, MIN_DURING = 4, 3
_CUTS = 40
# As -log(p). Hundreds of quantities are tested in a run, and each at many possible onsets: the
# second is allowed for by adding the logarithm of the number of readings.
_SURPRISING = 6.0
# The log likelihood ratio by which later readings must look normal for a stretch to have ended.
_RECOVERED = 6.0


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
