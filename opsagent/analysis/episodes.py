"""Cuts a series into episodes: the stretches that stand out, and how they belong together."""

import math
from typing import NamedTuple

import numpy as np

from opsagent.analysis.thresholds import FLAPPING_SECONDS, LULL_SECONDS
from opsagent.domain.signals import Floats

_MIN_FLAPS = 3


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
