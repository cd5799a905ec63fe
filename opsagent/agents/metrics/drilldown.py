"""Follow-up queries: single replicas and endpoints, finer steps at an onset, and pods on nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from opsagent.agents.base import Assignment, attempt
from opsagent.agents.evidence import COARSE_STEP, around_onset
from opsagent.agents.metrics.lookback import is_running_out
from opsagent.agents.metrics.readings import (
    Reading,
    is_request_rate,
    prepare_series,
    read_service,
    shifts_of,
)
from opsagent.agents.states import placement_fact
from opsagent.analysis.changepoint import Shift, floor_of
from opsagent.analysis.limits import weigh_by_requests
from opsagent.diagnosis.rules import saturated_machines
from opsagent.domain.diagnosis import Tolerance
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import BACKGROUND, SYMPTOMS, Series, Signal
from opsagent.sources.matchers import any_of
from opsagent.sources.protocols import MetricSource, PromqlSource
from opsagent.util.units import MINUTE, Span, listed

_MAX_FINE_QUERIES, _SHORT_EPISODE_STEPS = 4, 8
_MAX_NODES = 3  # a node holds about a hundred pods, so this bounds the response
# Pods are listed just before the onset, because a node under pressure evicts them.
_PLACEMENT_LEAD_SECONDS = 2 * MINUTE

_Labels = tuple[tuple[str, str], ...]


def with_details(
    source: MetricSource, readings: list[Reading], assignment: Assignment
) -> list[Reading]:
    """Add readings for bad replicas and endpoints, and for any p99 or limit not yet read."""
    scope, context = assignment.scope, assignment.context
    asked = [s for s, _ in readings if s.service in scope.services and s.signal is Signal.LATENCY]
    moved = asked + [series for series, shift in _strongest_first(readings) if shift.span]
    moved += [series for series, shift in readings if not shift.span and is_running_out(series)]
    outliers = attempt(
        "check single replicas and endpoints",
        lambda ctx: source.outliers(scope.with_baseline, scope.window, moved, ctx),
        context,
    )
    by_part: defaultdict[tuple[str, _Labels], list[Series]] = defaultdict(list)
    limits = [series for series in outliers or () if series.signal is Signal.OTHER]
    for series in (series for series in outliers or () if series not in limits):
        by_part[series.service, tuple(sorted(series.labels.items()))].append(series)
    # A normal p99 must not hide a change in the mean or the traffic, so judge all three.
    for (service, part), group in by_part.items():
        if not part and any(series.signal is Signal.LATENCY for series in group):
            known = {s.identity: s for s, _ in readings if s.service == service}.values()
            new = {series.identity for series in group}
            group += [s for s in known if s.signal is Signal.LATENCY and s.identity not in new]
        if not part:
            group += [s for s, _ in readings if s.service == service and is_request_rate(s)][:1]
    details = [
        reading
        for (service, _), group in by_part.items()
        for reading in read_service(prepare_series(group, assignment.tolerances.of(service)), scope)
        if reading.shift.span and reading.series.signal not in BACKGROUND
    ]
    details += [
        Reading(limit, Shift(limit.values[0], limit.values[-1]))
        for limit in limits
        if limit.times[-1] >= scope.start
    ]
    better = {(series.service, series.signal) for series, _ in details if not series.labels}
    return [r for r in readings if (r.series.service, r.series.signal) not in better] + details


def with_finer_onsets(
    source: MetricSource, readings: list[Reading], scope: Scope, context: Context
) -> list[Reading]:
    """Read onsets and peaks again in finer steps, since a long window's steps blur them."""
    coarse = [r for r in _strongest_first(readings) if r.series.step > COARSE_STEP]
    times = {id(reading): time for reading in coarse if (time := _time_to_refine(reading, scope))}
    waiting = [reading for reading in coarse if id(reading) in times]
    waiting.sort(key=lambda r: scope.confined and r.series.service not in scope.services)
    better: dict[int, Reading] = {}
    for _ in range(_MAX_FINE_QUERIES):
        if not waiting:
            break
        step, moment = waiting[0].series.step, times[id(waiting[0])]
        near = [reading for reading in coarse if abs(times.get(id(reading), 0) - moment) <= step]
        span, window = around_onset(moment, step, scope)
        # A coarse step would make a short episode look half as long again.
        if (ended := waiting[0].shift.ended) and ended - moment <= _SHORT_EPISODE_STEPS * step:
            end = max(window.end, min(scope.end, ended + step))
            span, window = Span(span.start, end), Span(window.start, end)
        better |= _in_finer_steps(source, near, readings, (span, window), context)
        # After the first query, refine only symptoms that users notice.
        waiting = [r for r in waiting if id(r) not in better and r.series.signal in SYMPTOMS]
    if peaks := sorted({reading.series.service for reading in waiting if not reading.shift.span}):
        text = (
            f"Did not look closely at short peaks in {listed(peaks)}, so a brief incident there "
            "can be missed. Ask about a shorter window."
        )
        context.note_gap(text, blind=not {*peaks}.isdisjoint(scope.services))
    return [better.get(id(reading), reading) for reading in readings]


def placement_facts(
    source: PromqlSource | None, evidence: Sequence[Evidence], context: Context
) -> Iterator[Evidence]:
    """Yield how many pods of each affected service ran on each saturated node."""
    affected = sorted({f.service for f in evidence if f.abnormal and f.signal in SYMPTOMS})
    saturated = sorted(saturated_machines(evidence), key=lambda fact: -fact.strength)
    onsets = [fact.onset for fact in saturated if fact.onset]
    if not (source and onsets and len(affected) > 1):
        return
    nodes = list(dict.fromkeys(fact.service for fact in saturated if fact.onset))[:_MAX_NODES]
    query = f"kube_pod_info{{{any_of('node', nodes)}}}"
    query = f"max by (cluster, namespace, pod, node) ({query})"
    span = Span(onsets[0] - _PLACEMENT_LEAD_SECONDS, onsets[0])
    pods = attempt("place pods on nodes", partial(source.evaluate, query, span), context)
    counts = Counter((pod.labels.get("node", ""), pod.service) for pod in pods or ())
    for node in sorted({node for node, _ in counts}):
        for service in affected:
            yield placement_fact(service, node, counts[node, service], query)


def _in_finer_steps(
    source: MetricSource,
    near: list[Reading],
    readings: list[Reading],
    spans: tuple[Span, Span],
    context: Context,
) -> dict[int, Reading]:
    (span, window), services = spans, {reading.series.service for reading in near}
    wanted = [reading.series for reading in near]
    wanted += [s for s, _ in readings if s.service in services and is_request_rate(s)]
    fetched = (
        attempt("date the onset", lambda ctx: source.overview(span, ctx, wanted), context) or []
    )
    fetched = [series for series in fetched if series.step < near[0].series.step]
    groups = (
        prepare_series([s for s in fetched if s.service == name], Tolerance()) for name in services
    )
    fine = {series.identity: series for group in groups for series in group}
    traffic = {series.service: series for series in fetched if is_request_rate(series)}
    return {
        id(reading): _refined(
            reading, fine.get(reading.series.identity), traffic.get(reading.series.service), window
        )
        for reading in near
    }


def _strongest_first(readings: list[Reading]) -> list[Reading]:
    def priority(reading: Reading) -> tuple[bool, float, float]:
        series, shift = reading
        height = (shift.peak or 0) / (shift.during + floor_of(series))
        return series.signal not in BACKGROUND, shift.strength, height

    return sorted(readings, key=priority, reverse=True)


def _time_to_refine(reading: Reading, scope: Scope) -> float | None:
    series, shift = reading
    if shift.span:
        return None if series.signal in BACKGROUND else shift.span.start
    if shift.peak is None or series.signal not in SYMPTOMS:
        return None
    inside = series.times >= scope.start
    return float(series.times[inside][series.values[inside].argmax()])


def _refined(
    reading: Reading, fine: Series | None, traffic: Series | None, window: Span
) -> Reading:
    """Correct a coarse reading with the shift in the finer series, if that has one."""
    series, coarse = reading
    shifts = [shift for shift in shifts_of(fine, window) if shift.abnormal] if fine else []
    shift = max(shifts, key=lambda shift: shift.strength, default=None)
    if not (fine and shift and shift.span):
        return reading
    if not coarse.span:
        peak = weigh_by_requests(shift, fine, traffic)
        return Reading(replace(series, query=fine.query), peak) if peak.abnormal else reading
    if shift.ended and coarse.span.end <= window.end:  # the whole episode is inside
        if shift.counts:
            return Reading(series, replace(shift, before=coarse.before))
        if coarse.ended and len(shifts) == 1:
            return Reading(series, replace(coarse, span=shift.span, ended=shift.ended))
    span = Span(shift.span.start, max(shift.span.start, coarse.span.end))
    return Reading(series, replace(coarse, span=span))
