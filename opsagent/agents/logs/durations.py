"""Notices a rising duration in ordinary log lines, as in an access log with no metrics."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opsagent.agents.facts import shift_fact
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Floats, Series, Signal, Subtype, median
from opsagent.util.units import Span, Unit

# A number under a name for a duration, with a unit, or with three decimals as proxies write.
_DURATION = re.compile(
    r"""
    (?<![\w.-])(?P<name>(?i:u?rt|[\w.]{0,30}?(?:duration|latency|elapsed|took|_?time|_ms)\w{0,12}))
        "?[=:\ ]\ ?"?(?P<value>\d{1,7}(?:\.\d{1,9})?)(?P<unit>\ ?(?:ms|µs|us|s)\b)?(?![\w:.-])
    | (?<![^\ (=\[])(?P<bare>\d{1,7}(?:\.\d{1,9})?)(?P<bare_unit>\ ?(?:ms|µs|us|s)\b)
    | (?<=\ )(?P<seconds>\d{1,3}\.\d{3})(?![^\ ])
    """,
    re.VERBOSE,
)
_SECONDS_IN = {"s": 1, "ms": 1e-3, "µs": 1e-6, "us": 1e-6}
_MAX_CHARACTERS = 600
_MIN_LINES = 10
_SLOWDOWN = (
    2 * thresholds.SLOWDOWN
)  # a sample mixes endpoints, so the bar is higher than a metric's


def slower_lines(lines: Iterable[LogLine], query: str, scope: Scope) -> Iterator[Evidence]:
    """At most one doubt for each service. A sample of lines is no measured latency."""
    samples: defaultdict[tuple[str, str, Unit], list[tuple[float, float]]] = defaultdict(list)
    for line in lines:
        for position, found in enumerate(_DURATION.finditer(line.text[:_MAX_CHARACTERS])):
            value = float(found["value"] or found["bare"] or found["seconds"])
            unit = (found["unit"] or found["bare_unit"] or "").strip()
            name = found["name"] or ("a duration" if not position else f"duration {position + 1}")
            key = line.service, name, Unit.SECONDS if unit else Unit.UNKNOWN
            samples[key].append((line.time, value * _SECONDS_IN.get(unit, 1)))
    best: dict[str, Evidence] = {}
    for (service, name, unit_of_values), pairs in samples.items():
        times, values = np.array(sorted(pairs)).T
        if shift := _rise(times, values, scope):
            measure = f"{name} in its log lines"
            series = Series(service, Signal.OTHER, measure, unit_of_values, times, values, query)
            one = shift_fact(replace(series, subtype=Subtype.LOGGED_DURATION), shift, scope)
            best.setdefault(service, one.model_copy(update={"estimated": True}))
    yield from best.values()


def _rise(times: Floats, values: Floats, scope: Scope) -> Shift | None:
    """The latest lines are nearly all far slower than nearly all of the earliest."""
    if len(values) < 3 * _MIN_LINES:
        return None
    opening = values[: max(_MIN_LINES, len(values) // 4)]
    bar = max(float(np.quantile(opening, 0.9)), _SLOWDOWN * median(opening))
    # Slow lines must outnumber the others three to one.
    totals = np.cumsum(np.where(values > bar, 1, -3)[::-1])
    start = len(values) - 1 - int(totals.argmax())
    if bar <= 0 or totals.max() < _MIN_LINES or start < _MIN_LINES or times[-1] < scope.start:
        return None
    span = Span(float(times[start]), float(times[-1]))
    before, during = median(values[:start]), median(values[start:])
    return Shift(before, during, thresholds.DOUBTFUL, span, tentative=True)
