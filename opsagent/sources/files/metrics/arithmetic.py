"""What Prometheus would compute from raw series: rates, sums and quantiles."""

from collections.abc import Iterable, Mapping

import numpy as np

from opsagent.domain.signals import Floats, median

Samples = tuple[Floats, Floats]
# A step shorter than the scrape interval repeats samples, which would give rates of zero.
_RATE_SECONDS = 60


def step_of(times: Floats) -> float:
    return median(np.diff(times)) if len(times) > 1 else float(_RATE_SECONDS)


def rate_steps(step: float) -> int:
    return max(1, round(_RATE_SECONDS / step))


def rate(times: Floats, values: Floats) -> Samples:
    """A second. After a reset, all of the new value is growth."""
    growth = np.diff(values)
    total = np.concatenate([[0], np.cumsum(np.where(growth < 0, values[1:], growth))])
    now = np.arange(1, len(times))
    then = np.maximum(now - rate_steps(step_of(times)), 0)
    return times[now], (total[now] - total[then]) / (times[now] - times[then])


def climbs(series: Iterable[Samples]) -> bool:
    """Whether these rise as counters do: often, and with hardly a fall."""
    rises = falls = most = 0
    for _, values in series:
        growth = np.diff(values)
        rises, falls = rises + int((growth > 0).sum()), falls + int((growth < 0).sum())
        most = max(most, len(growth))
    return rises >= max(5, most / 5) and falls <= rises / 10


def common_grid(all_times: Iterable[Floats]) -> Floats:
    """The times themselves after a range query; one for each step where scrapes are staggered."""
    union, steps, longest = np.empty(0), [], 0
    for times in all_times:
        union, longest = np.union1d(union, times), max(longest, len(times))
        if len(times) > 1:
            steps.append(step_of(times))
    if not steps or len(union) < 1.5 * longest:
        return union
    cells = np.floor((union - union[0]) / min(steps) + 1e-6)
    return union[np.flatnonzero(np.append(np.diff(cells) > 0, True))]


def combined(series: Iterable[Samples], grid: Floats, how: np.ufunc = np.add) -> Floats:
    """NaN where no series has a recent sample."""
    result = np.full(len(grid), np.nan)
    for times, values in series:
        if len(times):
            latest = np.searchsorted(times, grid, side="right") - 1
            recent = (latest >= 0) & (grid - times[latest] < 1.5 * step_of(times))
            own = np.where(recent, values[latest], np.nan)
            either = np.isnan(result) | ~recent
            result = np.where(either, np.fmax(result, own), how(result, own))
    return result


def ratio(part: Floats, whole: Floats) -> Floats:
    return part / np.where(whole > 0, whole, np.nan)


def quantile(share: float, buckets: Mapping[float, Floats]) -> Floats:
    """Linear inside a bucket. Past the last finite bound, that bound."""
    bounds = np.array(sorted(buckets))
    counts = np.maximum.accumulate(np.nan_to_num([buckets[bound] for bound in bounds]), axis=0)
    counts = np.vstack([np.zeros(counts.shape[1]), counts])
    edges = np.concatenate([[min(0, bounds[0])], bounds])
    edges[-1] = edges[-2] if np.isinf(edges[-1]) else edges[-1]
    rank, at = share * counts[-1], np.arange(counts.shape[1])
    upper = np.maximum((counts >= rank).argmax(axis=0), 1)
    below, above = counts[upper - 1, at], counts[upper, at]
    lower: Floats = edges[upper - 1]
    width: Floats = edges[upper] - lower
    return lower + width * ratio(rank - below, above - below)
