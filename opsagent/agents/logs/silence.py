"""A service that stopped logging, or logs far less than it did."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opsagent.agents.facts import is_overdue, shift_fact, stopped_fact
from opsagent.agents.logs.timeline import Timeline
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.thresholds import DOUBTFUL, FULL_BASELINE, RELATED_SECONDS, TRAFFIC_COLLAPSE
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineCounts, LineFilter
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype, median
from opsagent.sources.protocols import LogSource
from opsagent.util.units import MINUTE, Span, Unit

_UNBROKEN_SHARE = 0.95
# With fewer lines missing, the silence may be chance.
_MIN_MISSING_LINES = 50


def silences(
    source: LogSource, counts: LineCounts, timeline: Timeline, scope: Scope
) -> Iterator[Evidence]:
    """Those that logged all along without a break, and then not at all while others went on."""
    newest = max(max(steps) for steps in counts.by_service.values())
    for service, steps in counts.by_service.items():
        lines = timeline.binned(steps)
        logged = np.flatnonzero(lines)
        if len(logged) < max(FULL_BASELINE, _UNBROKEN_SHARE * (logged.max(initial=0) + 1)):
            continue
        times = timeline.times[logged]
        series = Series(service, Signal.CRASH, "logs", Unit.COUNT, times, lines[logged], "")
        missing = median(series.values) * (newest - times[-1]) / timeline.step
        query = source.count_query(LineFilter(services=(service,)), timeline.step)
        if is_overdue(series, newest) and missing >= _MIN_MISSING_LINES:
            stopped = replace(series, query=query, subtype=Subtype.LOGS_STOPPED)
            yield stopped_fact(stopped, "logs", max(steps), scope, sure=True)
        elif service in scope.services:
            rates = timeline.series(service, Signal.OTHER, "log lines", lines, query)
            if fall := _collapse(rates):
                yield shift_fact(replace(rates, subtype=Subtype.LOGS_FELL), fall, scope)


def _collapse(rates: Series) -> Shift | None:
    """A fall to a small part of the earliest rate, which lasts until the end of the logs."""
    values, usual = rates.values, median(rates.values[:FULL_BASELINE])
    busy = np.flatnonzero(values > TRAFFIC_COLLAPSE * usual)
    start = int(busy[-1]) + 1 if len(busy) else len(values)
    seconds = (len(values) - start) * rates.step
    if seconds < RELATED_SECONDS or usual * seconds / MINUTE < _MIN_MISSING_LINES:
        return None
    span = Span(float(rates.times[start]), float(rates.times[-1]))
    return Shift(usual, median(values[start:]), DOUBTFUL, span, tentative=True)
