"""Fits the step and the rate window to the span and to how often the server scrapes."""

import math
from dataclasses import dataclass

from opsagent.util.units import MINUTE, Span, round_step

_POINTS = 240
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


def grid_for(span: Span, scrape: float, points: int = _POINTS) -> Grid:
    step = round_step(max(scrape, span.seconds / points))
    # A rate needs two samples even when one is late, and must leave none between its windows.
    window = math.ceil(max(step + scrape, 2.5 * scrape))
    end = span.end // min(step, MINUTE) * min(step, MINUTE)
    start = end - max(0, (end - span.start) // step) * step
    return Grid(Span(start, end), step, window)


def as_scrape_interval(seconds_between_samples: float) -> int:
    return round_step(min(seconds_between_samples * _JITTER, _SLOWEST_SCRAPE))
