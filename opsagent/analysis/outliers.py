"""Picks the few replicas or endpoints of a service that got worse while the rest did not."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from opsagent.domain.signals import Floats, Series
from opsagent.util.units import Span

Part = TypeVar("Part", bound=Hashable)

# Only a first sieve: what passes is then judged like any other series.
_MIN_RISE = math.log(1.5)
_AGAINST_THE_REST = 3
_MAX_PARTS = 3
_LATENCY_FLOOR, _MIN_REQUESTS = 0.005, 10
_ERROR_FLOOR, _MIN_FAILURES = 0.01, 5
_STIR_SAMPLES, _MIN_STIR = 3, 1.1


class ReplicaTotals(NamedTuple):
    """Per step: seconds spent or failures, and requests."""

    amount: Floats
    requests: Floats


def slowing(
    tallies: Mapping[Part, ReplicaTotals], inside: NDArray[np.bool_], *, alike: bool
) -> dict[Part, float]:
    return _rises(tallies, inside, alike, _LATENCY_FLOOR, 0)


def failing_more(
    tallies: Mapping[Part, ReplicaTotals], inside: NDArray[np.bool_], *, alike: bool
) -> dict[Part, float]:
    return _rises(tallies, inside, alike, _ERROR_FLOOR, _MIN_FAILURES)


def _rises(
    tallies: Mapping[Part, ReplicaTotals],
    inside: NDArray[np.bool_],
    alike: bool,
    floor: float,
    least_amount: float,
) -> dict[Part, float]:
    """Each part's worst step in the window against its baseline, on a log scale.

    Replicas are `alike`, so a new one is held against the baseline of them all.
    """
    before = {
        part: (float(amount[~inside].sum()), float(requests[~inside].sum()))
        for part, (amount, requests) in tallies.items()
    }
    pooled = [sum(column) for column in zip(*before.values(), strict=True)]
    rises = {}
    for part, (amount, requests) in tallies.items():
        spent, served = pooled if alike and not before[part][1] else before[part]
        if served and requests[inside].any():
            enough = inside & (requests >= _MIN_REQUESTS) & (amount >= least_amount)
            worst = (amount[enough] / requests[enough]).max(initial=0)
            rises[part] = max(0.0, math.log((worst + floor) / (spent / served + floor)))
    return rises


def standing_out(scores: Mapping[Part, float]) -> list[Part]:
    """None where most parts moved: then it is the service that is ill."""
    ranked = sorted(scores, key=lambda part: -scores[part])
    worst = [p for p in ranked if scores[p] >= max(_MIN_RISE, scores[ranked[0]] / 2)]
    rest = [scores[part] for part in ranked[len(worst) :]]
    if not worst or len(worst) > min(_MAX_PARTS, len(rest)):
        return []
    return worst if scores[worst[-1]] >= _AGAINST_THE_REST * float(np.median(rest)) else []


def stir(series: Series, window: Span) -> float:
    """How far a mean latency rose over three samples, if by more than it did in the baseline."""
    first = int(np.searchsorted(series.times, window.start))
    if min(first, len(series.times) - first) < _STIR_SAMPLES:
        return 0.0
    before, during = (
        np.convolve(part, np.ones(_STIR_SAMPLES) / _STIR_SAMPLES, "valid")
        for part in (series.values[:first], series.values[first:])
    )
    bar = max(before.max(), _MIN_STIR * np.median(before)) or math.inf
    return max(0.0, float(during.max() / bar) - 1)
