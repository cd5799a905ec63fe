"""metric-agent: what changed in each service's metrics, and what stayed normal."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from opsagent.agents.facts import fact
from opsagent.agents.worker import Assignment
from opsagent.analysis.change import FULL_BASELINE, Shift, find_shift, shift_over, steady
from opsagent.analysis.discounts import repeats, weighed_by_requests
from opsagent.domain.errors import SourceError
from opsagent.domain.evidence import Evidence, Finding, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.time import MINUTE
from opsagent.domain.units import Unit, counted, listed
from opsagent.sources.protocols import MetricSource, Sources

_PER_REQUEST = (Signal.LATENCY, Signal.CLIENT_LATENCY, Signal.ERRORS)
# Failing every night is still failing.
_NEVER_ROUTINE = (Signal.ERRORS, Signal.CRASH, Signal.CONNECTION_POOL)
# The newest samples of one service may lag the others' by a few scrapes.
_SILENT_STEPS, _SILENT_SECONDS = 4, 3 * MINUTE
# Enough to withhold "healthy". Alone it is no incident: the service may have been retired.
_SILENCE_STRENGTH = 12.0


class _Reading(NamedTuple):
    series: Series
    shift: Shift


class MetricAgent:
    id = "metric-agent"
    description = (
        "Compare each service's traffic, errors, latency and saturation with its baseline."
    )

    def __init__(self, sources: Sources) -> None:
        self._source = sources.metrics

    def unavailable(self) -> str | None:
        return None if self._source else "No metrics were given (--prometheus or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        assert self._source
        scope = assignment.scope
        by_service: defaultdict[str, list[Series]] = defaultdict(list)
        for series in self._source.overview(scope.with_baseline, assignment.context):
            by_service[series.service].append(series)
        last_seen = {name: max(s.times[-1] for s in own) for name, own in by_service.items()}
        if (newest := max(last_seen.values(), default=0)) < scope.start:
            gap = Gap(text=f"{self._source.name} has no metrics of any service in the window.")
            return Finding(has_data=False, gaps=(gap,))
        readings = {name: _read(own, scope) for name, own in by_service.items()}
        moved = [reading for own in readings.values() for reading in own if reading.shift.span]
        routine = _routine(self._source, moved, assignment)
        evidence = [
            fact(series, shift, scope, routine=series in routine)
            for own in readings.values()
            for series, shift in own
        ]
        silent = (_silence(own, newest, scope) for own in by_service.values())
        evidence += filter(None, silent)
        unjudged = sorted(
            n for n, own in readings.items() if not own and last_seen[n] >= scope.start
        )
        text = f"Too few samples to judge {counted(len(unjudged), 'service')}: {listed(unjudged)}."
        return Finding(evidence=tuple(evidence), gaps=(Gap(text=text),) if unjudged else ())


def _read(own: list[Series], scope: Scope) -> list[_Reading]:
    """One reading for each signal of a service, or for each of its units that moved."""
    traffic = next(
        (s for s in own if (s.signal, s.unit) == (Signal.TRAFFIC, Unit.PER_SECOND)), None
    )
    groups: defaultdict[Signal, defaultdict[Unit, list[_Reading]]]
    groups = defaultdict(lambda: defaultdict(list))
    for series in own:
        if shift := find_shift(series, scope.window):
            groups[series.signal][series.unit].append(_Reading(series, shift))
    readings = []
    for signal, by_unit in groups.items():
        pooled = [_pooled(group, scope) for group in by_unit.values()]
        if traffic and signal in _PER_REQUEST:
            pooled = [
                _Reading(series, weighed_by_requests(shift, traffic)) for series, shift in pooled
            ]
        usual = max(next(iter(by_unit.values())), key=_is_headline).series
        moved = [reading for reading in pooled if reading.shift.abnormal]
        readings += moved or [_Reading(usual, steady(usual, scope.window))]
    return readings


def _is_headline(reading: _Reading) -> bool:
    return reading.series.measure.startswith("p99 ")


def _pooled(group: list[_Reading], scope: Scope) -> _Reading:
    """Percentiles of one latency vote together, so that a jumpy tail alone counts for less."""
    strongest = max(group, key=lambda reading: reading.shift.strength)
    if strongest.series.unit is not Unit.SECONDS or not strongest.shift.span:
        return strongest
    votes = [
        _Reading(series, shift)
        for series, _ in group
        if (shift := shift_over(series, scope.window, strongest.shift))
    ]
    mean = sum(vote.shift.strength for vote in votes) / len(votes)
    shown = next((v for v in votes if _is_headline(v) and v.shift.abnormal), strongest)
    return _Reading(
        shown.series, replace(shown.shift, strength=(strongest.shift.strength + mean) / 2)
    )


def _routine(source: MetricSource, moved: list[_Reading], assignment: Assignment) -> set[Series]:
    """The series that moved just as they did a day earlier."""
    failing = {series.service for series, _ in moved if series.signal in _NEVER_ROUTINE}
    if not (excusable := [reading for reading in moved if reading.series.service not in failing]):
        return set()
    scope, context = assignment.scope, assignment.context
    span = scope.with_baseline.shifted(scope.day_earlier)
    try:
        found = source.overview(span, context, like=[series for series, _ in excusable])
    except SourceError as error:
        context.note_gap(f"Could not compare with the day before: {error}", partial=True)
        return set()
    earlier = {series.identity: series for series in found}
    return {
        series
        for series, shift in excusable
        if (twin := earlier.get(series.identity)) and repeats(shift, twin, scope.day_earlier)
    }


def _silence(own: list[Series], newest: float, scope: Scope) -> Evidence | None:
    """A service that reported without a break, and then not at all while others went on."""
    series = max(own, key=lambda one: (one.times[-1], len(one.times)))
    last, step = float(series.times[-1]), series.step
    unbroken = len(series.times) >= FULL_BASELINE and (last - series.times[0]) / step < len(
        series.times
    )
    if not unbroken or newest - last < max(_SILENT_STEPS * step, _SILENT_SECONDS):
        return None
    return Evidence(
        service=series.service,
        signal=Signal.CRASH,
        measure="metrics",
        statement=f"metrics stopped after {scope.clock(last)}, while other services' went on",
        before=None,
        during=None,
        unit=Unit.UNKNOWN,
        abnormal=True,
        strength=_SILENCE_STRENGTH,
        onset=last + step,
        query=series.query,
    )
