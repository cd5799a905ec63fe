"""Estimates how much each service logged, at a small share of the cost of counting it."""

import math
from collections import defaultdict
from collections.abc import Callable

from opsagent.domain.logs import LineCounts
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

_SLICES, _SLICE_SHARE = 6, 1 / 200
_LATE_SECONDS = 60  # the newest lines may still be on their way
# Lines or bytes by service, for a span and a step.
Tally = Callable[[Span, int], LineCounts]


def bytes_by_service(
    tally: Tally, span: Span, indexed: int, fits: Callable[[float], bool]
) -> dict[str, float]:
    """The index knows of a past storm, but not of the newest lines; a slice at the end does."""
    moments = [span.end - _LATE_SECONDS - n * span.seconds / _SLICES for n in range(_SLICES)]
    slices = [_rates(tally, span, moments[0])]
    if not (indexed and slices[0] and fits(indexed + sum(slices[0].values()) * span.seconds)):
        slices += side_by_side(lambda t: _rates(tally, span, t), moments[1:], PARALLEL_QUERIES)
    sizes: defaultdict[str, float] = defaultdict(float)
    for rates in slices:
        for service, rate in rates.items():
            sizes[service] += rate * span.seconds / len(slices)
    return dict(sizes)


def steady_lines(tally: Tally, span: Span, step: int) -> dict[str, dict[int, int]]:
    """A service that logs at both ends of the span is taken to do so in between."""
    moments = (span.start + 2 * _slice_of(span), span.end - step - _LATE_SECONDS)
    first, last = side_by_side(lambda moment: _rates(tally, span, moment), moments, 2)
    starts = range(int(span.start), int(span.end), step)
    return {
        name: dict.fromkeys(starts, math.ceil((first[name] + last[name]) / 2 * step))
        for name in sorted(first.keys() & last.keys())
    }


def _rates(tally: Tally, span: Span, until: float) -> dict[str, float]:
    """Per second, in a short slice of the span."""
    step = _slice_of(span)
    end = until // step * step
    counts = tally(Span(end - step, end), step)
    return {name: sum(steps.values()) / step for name, steps in counts.by_service.items()}


def _slice_of(span: Span) -> int:
    return max(1, round(span.seconds * _SLICE_SHARE))
