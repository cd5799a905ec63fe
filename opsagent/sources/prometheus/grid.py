"""Fits the step and the rate window to the span and to how often the server scrapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opsagent.domain.time import HOUR, MINUTE, Span, round_step
from opsagent.sources.prometheus.api import PrometheusApi

_POINTS = 240
_LOOKS = 20
_USUAL_SCRAPE = 15
_SLOWEST_SCRAPE = 5 * MINUTE


@dataclass(frozen=True, slots=True)
class Grid:
    span: Span
    step: int
    window: int

    @property
    def smear(self) -> int:
        return math.ceil(self.window / self.step)


def grid_for(span: Span, scrape: float) -> Grid:
    step = round_step(max(scrape, span.seconds / _POINTS))
    # A rate needs two samples even when one is late, and must leave none between its windows.
    window = math.ceil(max(step + scrape, 2.5 * scrape))
    end = span.end // min(step, MINUTE) * min(step, MINUTE)
    start = end - max(0, (end - span.start) // step) * step
    return Grid(Span(start, end), step, window)


def scrape_interval(api: PrometheusApi, metric: str, by: Sequence[str], span: Span) -> int:
    """Of the most slowly scraped service, from how many samples fall in a stretch of time.

    A stretch that the data does not fill overstates it, so each service's best stretch counts.
    """
    step = max(1, int(span.seconds // _LOOKS))
    looks = Span(span.end - _LOOKS * step, span.end)
    intervals: dict[frozenset[tuple[str, str]], float] = {}
    for seconds in (MINUTE, 10 * MINUTE, HOUR):
        if seconds == HOUR and max(intervals.values(), default=math.inf) <= 2 * MINUTE:
            break
        promql = f"max by ({', '.join(by)}) (count_over_time({metric}[{seconds}s]))"
        for row in api.query_range(promql, looks, step):
            if (most := float(row.values.max())) >= 2:
                key = frozenset(row.labels.items())
                # Both ends of a range may hold a sample, or only one: hence a tenth of slack.
                intervals[key] = min(0.9 * seconds / (most - 1), intervals.get(key, math.inf))
    return round_step(min(max(intervals.values(), default=_USUAL_SCRAPE), _SLOWEST_SCRAPE))
