"""Arithmetic on raw series: rates of counters, sums on a common grid, and quantiles."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opsagent.domain.signals import Floats, median

# A step shorter than the scrape interval repeats samples, which would give rates of zero.
_RATE_SECONDS = 60

Samples = tuple[Floats, Floats]


def averaged(times: Floats, values: Floats) -> Samples:
    """Sort the samples, and average those that share a time."""
    if (times[1:] > times[:-1]).all():
        return times, values
    times, index = np.unique(times, return_inverse=True)
    return times, np.bincount(index, values) / np.bincount(index)


def step_of(times: Floats) -> float:
    return median(np.diff(times)) if len(times) > 1 else float(_RATE_SECONDS)


def rate_steps(step: float) -> int:
    return max(1, round(_RATE_SECONDS / step))


def rate(times: Floats, values: Floats) -> Samples:
    """Return a counter's increase per second. After a reset, the whole new value counts."""
    growth = np.diff(values)
    total = np.concatenate([[0], np.cumsum(np.where(growth < 0, values[1:], growth))])
    now = np.arange(1, len(times))
    then = np.maximum(now - rate_steps(step_of(times)), 0)
    return times[now], (total[now] - total[then]) / (times[now] - times[then])


def looks_like_counter(series: Iterable[Samples]) -> bool:
    """Return whether the series rise often and hardly ever fall."""
    rises = falls = longest = 0
    for _, values in series:
        growth = np.diff(values)
        rises, falls = rises + int((growth > 0).sum()), falls + int((growth < 0).sum())
        longest = max(longest, len(growth))
    return rises >= max(5, longest / 5) and falls <= rises / 10


class Grid(NamedTuple):
    """The times at which several series are compared."""

    times: Floats
    exact: bool  # the series share their times, so a missing sample is absent and not just late

    @classmethod
    def of(cls, all_times: Sequence[Floats], *, sparse: bool = False) -> "Grid":
        """Take the shared times, or one time per step if the scrapes are staggered.

        With `sparse`, a series may have samples only when something happened.
        """
        if len(all_times) == 1:
            return cls(all_times[0], exact=True)
        union = np.unique(np.concatenate(all_times))
        if not (steps := [step_of(times) for times in all_times if len(times) > 1]):
            return cls(union, exact=True)
        aligned = np.diff(union).min() > min(steps) / 2
        if aligned or len(union) < 1.5 * max(map(len, all_times)):
            return cls(union, bool(aligned) and (sparse or max(steps) < 1.5 * min(steps)))
        cells = np.floor((union - union[0]) / min(steps) + 1e-6)
        return cls(union[np.flatnonzero(np.append(np.diff(cells) > 0, True))], exact=False)

    def combine(self, series: Iterable[Samples], operation: np.ufunc = np.add) -> Floats:
        """Aggregate the series. The result is NaN where none has a recent sample."""
        result = np.full(len(self.times), np.nan)
        for times, values in series:
            if not len(times):
                continue
            if self.exact:
                at = np.searchsorted(self.times, times)
            else:
                latest = np.searchsorted(times, self.times, side="right") - 1
                age = self.times - times[latest]
                at = np.flatnonzero((latest >= 0) & (age < 1.5 * step_of(times)))
                values = values[latest[at]]
            known = result[at]
            result[at] = np.where(np.isnan(known), values, operation(known, values))
        return result


def ratio(part: Floats, total: Floats) -> Floats:
    return part / np.where(total > 0, total, np.nan)


def quantile(fraction: float, buckets: Mapping[float, Floats]) -> Floats:
    """Interpolate within a bucket as Prometheus does, up to the last finite bound."""
    bounds = np.array(sorted(buckets))
    counts = np.maximum.accumulate(np.nan_to_num([buckets[bound] for bound in bounds]), axis=0)
    counts = np.vstack([np.zeros(counts.shape[1]), counts])
    edges = np.concatenate([[min(0, bounds[0])], bounds])
    edges[-1] = edges[-2] if np.isinf(edges[-1]) else edges[-1]
    rank, at = fraction * counts[-1], np.arange(counts.shape[1])
    upper = np.maximum((counts >= rank).argmax(axis=0), 1)
    below, above = counts[upper - 1, at], counts[upper, at]
    lower: Floats = edges[upper - 1]
    width: Floats = edges[upper] - lower
    return lower + width * ratio(rank - below, above - below)
