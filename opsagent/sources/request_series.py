"""Turns what a log source counted in an access log into traffic, error and latency series."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.util.units import Unit

QUANTILES = (0.5, 0.99)
_SHARES = {5: (Signal.ERRORS, "error rate"), 4: (Signal.REJECTIONS, "rejection rate")}
_IN_LOG = "in its access log"


@dataclass
class RequestTally:
    """One service's requests. Times are the starts of steps."""

    query: str = ""
    # By the status's first digit, and then by time.
    counts: defaultdict[int, Counter[int]] = field(default_factory=partial(defaultdict, Counter))
    # By quantile: the query, and the duration at each time.
    durations: dict[float, tuple[str, dict[int, float]]] = field(default_factory=dict)
    unit: Unit = Unit.SECONDS

    def series(self, service: str, step: int) -> Iterator[Series]:
        """Yield nothing if no request succeeded, as the service may log only its failures."""
        if not any(self.counts.get(digit) for digit in (1, 2, 3)):
            return
        starts = [time for counts in self.counts.values() for time in counts]
        times = np.arange(min(starts), max(starts) + 1, step)
        by_status = {
            digit: np.array([self.counts[digit][time] for time in times.tolist()], float)
            for digit in range(1, 6)
        }
        total = np.sum(list(by_status.values()), axis=0)
        build = partial(Series, service, subtype=Subtype.ACCESS_LOG)
        steps, served = times.astype(float), total > 0
        if len(times) > 2:  # the first and last step are only partly covered
            rates, measure = total[1:-1] / step, f"traffic {_IN_LOG}"
            yield build(Signal.TRAFFIC, measure, Unit.PER_SECOND, steps[1:-1], rates, self.query)
        # The counts are derived from the shortest usual interval, which sparse requests lengthen.
        intervals = np.sort(np.diff(steps[served]))
        seconds = intervals[len(intervals) // 4] if len(intervals) else step
        for digit, (signal, name) in _SHARES.items():
            shares, requests = by_status[digit][served] / total[served], total[served] / seconds
            samples = Unit.RATIO, steps[served], shares, self.query
            yield build(signal, f"{name} {_IN_LOG}", *samples, requests=requests)
        for quantile, (query, by_time) in sorted(self.durations.items()):
            if by_time:
                at, values = np.array(sorted(by_time.items()), float).T
                measure = f"p{quantile * 100:.0f} latency {_IN_LOG}"
                yield build(
                    Signal.LATENCY, measure, self.unit, at, values, query, quantile=quantile
                )
