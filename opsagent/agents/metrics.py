"""metric-agent: what changed in each service's metrics, and what stayed normal."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opsagent.agents.facts import fact, long_standing_fact
from opsagent.agents.worker import Assignment
from opsagent.analysis.change import (
    FULL_BASELINE,
    Shift,
    find_shift,
    shift_from,
    shift_over,
    steady,
)
from opsagent.analysis.discounts import repeats, weighed_by_requests
from opsagent.domain.errors import SourceError
from opsagent.domain.evidence import Evidence, Finding, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.time import MINUTE
from opsagent.domain.units import Unit, counted, listed
from opsagent.sources.protocols import MetricSource, Sources

_PER_REQUEST = (Signal.LATENCY, Signal.CLIENT_LATENCY, Signal.ERRORS, Signal.TRAFFIC)
_HEALTH = (Signal.LATENCY, Signal.ERRORS, Signal.CONNECTION_POOL)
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
        flat = [reading for own in readings.values() for reading in own]
        evidence = list(_facts(flat, _day_earlier(self._source, flat, assignment), scope))
        silent = (_silence(own, newest, scope) for own in by_service.values())
        evidence += filter(None, silent)
        unjudged = sorted(
            n for n, own in readings.items() if not own and last_seen[n] >= scope.start
        )
        text = f"Too few samples to judge {counted(len(unjudged), 'service')}: {listed(unjudged)}."
        return Finding(evidence=tuple(evidence), gaps=(Gap(text=text),) if unjudged else ())


def _read(own: list[Series], scope: Scope) -> list[_Reading]:
    """One reading for each signal of a service, or for each of its units that moved."""
    traffic = next(filter(_is_request_rate, own), None)
    groups: defaultdict[Signal, defaultdict[Unit, list[_Reading]]]
    groups = defaultdict(lambda: defaultdict(list))
    for series in own:
        if shift := find_shift(series, scope.window):
            groups[series.signal][series.unit].append(_Reading(series, shift))
    readings = []
    for signal, by_unit in groups.items():
        pooled = [_pooled(group, scope) for group in by_unit.values()]
        if signal in _PER_REQUEST:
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


def _day_earlier(
    source: MetricSource, readings: list[_Reading], assignment: Assignment
) -> dict[object, Series]:
    scope, context = assignment.scope, assignment.context
    like = [series for series, shift in readings if shift.span or series.signal in _HEALTH]
    try:
        found = source.overview(scope.with_baseline.shifted(scope.day_earlier), context, like)
    except SourceError as error:
        context.note_gap(f"Could not compare with the day before: {error}", partial=True)
        return {}
    return {series.identity: series for series in found}


def _facts(
    readings: list[_Reading], earlier: dict[object, Series], scope: Scope
) -> Iterator[Evidence]:
    """The day before excuses a shift that it had too, and exposes a baseline that was bad."""
    failing = {s.service for s, shift in readings if shift.span and s.signal in _NEVER_ROUTINE}
    traffic = {s.service: s for s, _ in readings if _is_request_rate(s)}
    for series, shift in readings:
        twin = earlier.get(series.identity)
        if twin and not shift.span and series.signal in _HEALTH:
            worse = shift_from(twin, series)
            if worse and weighed_by_requests(worse, traffic.get(series.service)).abnormal:
                yield long_standing_fact(series, worse, scope)
                continue
        repeated = bool(twin and repeats(shift, twin, scope.day_earlier))
        yield fact(series, shift, scope, routine=repeated and series.service not in failing)


def _is_request_rate(series: Series) -> bool:
    return (series.signal, series.unit) == (Signal.TRAFFIC, Unit.PER_SECOND)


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
