"""Fits the step and the rate window to the span and to how often the server scrapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opsagent.domain.time import MINUTE, Span, round_step
from opsagent.sources.prometheus.api import PrometheusApi

_POINTS = 240
_LOOKS = 20
_JITTER = 0.95  # a scrape that is a little late must not round the interval up
USUAL_SCRAPE = 15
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
    """Of the most slowly scraped service: the time between two samples over the samples between."""
    step = max(1, int(span.seconds // _LOOKS))
    looks = Span(span.end - _LOOKS * step, span.end)
    # The shorter reaches serve data that is only minutes old.
    for reach in ("10m", "1m", "10s"):
        elapsed = f"timestamp({metric}) - timestamp({metric} offset {reach})"
        promql = f"min by ({', '.join(by)}) (({elapsed}) / count_over_time({metric}[{reach}]) > 0)"
        if rows := api.query_range(promql, looks, step):
            slowest = max(float(row.values.min()) for row in rows)
            return round_step(min(slowest * _JITTER, _SLOWEST_SCRAPE))
    return USUAL_SCRAPE
