"""A service that stopped logging."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opsagent.agents.facts import is_overdue, stopped_fact
from opsagent.agents.logs.timeline import Timeline
from opsagent.analysis.thresholds import FULL_BASELINE
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineCounts, LineFilter
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series, median
from opsagent.domain.signals import Signal, Subtype
from opsagent.domain.units import Unit
from opsagent.sources.protocols import LogSource

_UNBROKEN_SHARE = 0.95
# With fewer lines missing, the silence may be chance.
_LEAST_MISSING_LINES = 50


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
        if is_overdue(series, newest) and missing >= _LEAST_MISSING_LINES:
            query = source.count_query(LineFilter(services=(service,)), timeline.step)
            stopped = replace(series, query=query, subtype=Subtype.LOGS_STOPPED)
            yield stopped_fact(stopped, "logs", max(steps), scope, sure=True)
