"""Second looks: at single replicas and endpoints, and in finer steps around an onset."""

from collections import defaultdict
from dataclasses import replace

from opsagent.agents.extras import attempt
from opsagent.agents.facts import COARSE_STEP, around_onset
from opsagent.agents.metrics.growth import running_out
from opsagent.agents.metrics.readings import Reading, is_request_rate, read
from opsagent.analysis.change import Shift, find_shift
from opsagent.analysis.scale import floor_of
from opsagent.domain.context import Context
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.signals import BACKGROUND, SYMPTOMS, Signal
from opsagent.domain.time import Span
from opsagent.sources.protocols import MetricSource


def with_details(
    source: MetricSource, readings: list[Reading], scope: Scope, context: Context
) -> list[Reading]:
    """Adds the replicas and endpoints that went bad, a p99 that was left out, and a limit."""
    asked = [s for s, _ in readings if s.service in scope.services and s.signal is Signal.LATENCY]
    moved = asked + [series for series, shift in _strongest_first(readings) if shift.span]
    moved += [series for series, shift in readings if not shift.span and running_out(series)]
    found = attempt(
        "check single replicas and endpoints",
        lambda own: source.outliers(scope.with_baseline, scope.window, moved, own),
        context,
    )
    by_part = defaultdict(list)
    limits = [series for series in found or () if series.signal is Signal.OTHER]
    for series in (series for series in found or () if series not in limits):
        by_part[series.service, *sorted(series.labels.items())].append(series)
    traffic = {series.service: series for series, _ in readings if is_request_rate(series)}
    details = [
        reading
        for (service, *part), own in by_part.items()
        for reading in read(
            own if part or service not in traffic else [*own, traffic[service]], scope
        )
        if reading.shift.span and reading.series.signal not in BACKGROUND
    ]
    details += [Reading(one, Shift(one.values[0], one.values[-1])) for one in limits]
    better = {(series.service, series.signal) for series, _ in details if not series.labels}
    return [
        one for one in readings if (one.series.service, one.series.signal) not in better
    ] + details


def sharpened(
    source: MetricSource, readings: list[Reading], scope: Scope, context: Context
) -> list[Reading]:
    """A long window's steps blur an onset, and shrink a short incident to a single peak."""
    coarse = [one for one in _strongest_first(readings) if one.series.step > COARSE_STEP]
    times = {id(one): time for one in coarse if (time := _moment(one, scope))}
    if not (anchor := next((one for one in coarse if id(one) in times), None)):
        return readings
    step, moment = anchor.series.step, times[id(anchor)]
    near = [one for one in coarse if abs(times.get(id(one), 0) - moment) <= step]
    span, window = around_onset(moment, step, scope)
    like = [one.series for one in near]
    found = attempt("date the onset", lambda own: source.overview(span, own, like), context)
    fine = {series.identity: series for series in found or () if series.step < step}
    better = {id(one): _refined(one, fine.get(one.series.identity), window) for one in near}
    return [better.get(id(one), one) for one in readings]


def _strongest_first(readings: list[Reading]) -> list[Reading]:
    def interest(reading: Reading) -> tuple[bool, float, float]:
        series, shift = reading
        height = (shift.peak or 0) / (shift.during + floor_of(series))
        return series.signal not in BACKGROUND, shift.strength, height

    return sorted(readings, key=interest, reverse=True)


def _moment(reading: Reading, scope: Scope) -> float | None:
    series, shift = reading
    if shift.span:
        return None if series.signal in BACKGROUND else shift.span.start
    if shift.peak is None or series.signal not in SYMPTOMS:
        return None
    inside = series.times >= scope.start
    return float(series.times[inside][series.values[inside].argmax()])


def _refined(reading: Reading, fine: Series | None, window: Span) -> Reading:
    series, coarse = reading
    shift = find_shift(fine, window) if fine else None
    if not (fine and shift and shift.abnormal and shift.span) or shift.during < series.above:
        return reading
    if not coarse.span:
        return Reading(replace(series, query=fine.query), shift)
    span = Span(shift.span.start, max(shift.span.start, coarse.span.end))
    return Reading(series, replace(coarse, span=span))
