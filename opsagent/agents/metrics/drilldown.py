"""Closer looks at replicas, endpoints, onsets and nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opsagent.agents.base import Assignment, attempt
from opsagent.agents.evidence import COARSE_STEP, around_onset
from opsagent.agents.metrics.lookback import running_out
from opsagent.agents.metrics.readings import Reading, is_request_rate, prepared, read, shifts_of
from opsagent.analysis.changepoint import Shift, floor_of
from opsagent.analysis.limits import weighed_by_requests
from opsagent.diagnosis.rules import saturated_machines
from opsagent.domain.diagnosis import Tolerance
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import BACKGROUND, SYMPTOMS, Series, Signal, Subtype
from opsagent.sources.matchers import any_of
from opsagent.sources.protocols import MetricSource, PromqlSource
from opsagent.util.units import MINUTE, Span, Unit, counted, listed

_MAX_FINE_LOOKS = 4

# A node holds about a hundred pods, which bounds the answer.
_MAX_NODES = 3
# Just before the onset, as a node under pressure evicts its pods.
_LOOK_BACK_SECONDS = 2 * MINUTE
_Labels = tuple[tuple[str, str], ...]


def with_details(
    source: MetricSource, readings: list[Reading], assignment: Assignment
) -> list[Reading]:
    """Adds the replicas and endpoints that went bad, a p99 that was left out, and a limit."""
    scope, context = assignment.scope, assignment.context
    asked = [s for s, _ in readings if s.service in scope.services and s.signal is Signal.LATENCY]
    moved = asked + [series for series, shift in _strongest_first(readings) if shift.span]
    moved += [series for series, shift in readings if not shift.span and running_out(series)]
    found = attempt(
        "check single replicas and endpoints",
        lambda own: source.outliers(scope.with_baseline, scope.window, moved, own),
        context,
    )
    by_part: defaultdict[tuple[str, _Labels], list[Series]] = defaultdict(list)
    limits = [series for series in found or () if series.signal is Signal.OTHER]
    for series in (series for series in found or () if series not in limits):
        by_part[series.service, tuple(sorted(series.labels.items()))].append(series)
    # A service's p99 is read together with its mean and its traffic, so that it cannot hide them.
    for (service, part), own in by_part.items():
        if not part and any(series.signal is Signal.LATENCY for series in own):
            known = {s.identity: s for s, _ in readings if s.service == service}.values()
            new = {series.identity for series in own}
            own += [s for s in known if s.signal is Signal.LATENCY and s.identity not in new]
        if not part:
            own += [s for s, _ in readings if s.service == service and is_request_rate(s)][:1]
    details = [
        reading
        for (service, _), own in by_part.items()
        for reading in read(prepared(own, assignment.tolerances.of(service)), scope)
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
    waiting = [one for one in coarse if id(one) in times]
    waiting.sort(key=lambda one: scope.confined and one.series.service not in scope.services)
    better: dict[int, Reading] = {}
    for _ in range(_MAX_FINE_LOOKS):
        if not waiting:
            break
        step, moment = waiting[0].series.step, times[id(waiting[0])]
        near = [one for one in coarse if abs(times.get(id(one), 0) - moment) <= step]
        better |= _in_finer_steps(
            source, near, readings, around_onset(moment, step, scope), context
        )
        # Further looks are only for what users felt.
        waiting = [
            one for one in waiting if id(one) not in better and one.series.signal in SYMPTOMS
        ]
    if peaks := sorted({one.series.service for one in waiting if not one.shift.span}):
        text = (
            f"Did not look closely at short peaks in {listed(peaks)}, so a brief incident there "
            "can be missed. Ask about a shorter window."
        )
        context.note_gap(text, blind=not {*peaks}.isdisjoint(scope.services))
    return [better.get(id(one), one) for one in readings]


def _in_finer_steps(
    source: MetricSource,
    near: list[Reading],
    readings: list[Reading],
    spans: tuple[Span, Span],
    context: Context,
) -> dict[int, Reading]:
    (span, window), services = spans, {one.series.service for one in near}
    like = [one.series for one in near]
    like += [s for s, _ in readings if s.service in services and is_request_rate(s)]
    found = attempt("date the onset", lambda own: source.overview(span, own, like), context) or []
    found = [series for series in found if series.step < near[0].series.step]
    own = (prepared([s for s in found if s.service == name], Tolerance()) for name in services)
    fine = {series.identity: series for some in own for series in some}
    traffic = {series.service: series for series in found if is_request_rate(series)}
    return {
        id(one): _refined(
            one, fine.get(one.series.identity), traffic.get(one.series.service), window
        )
        for one in near
    }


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


def _refined(
    reading: Reading, fine: Series | None, traffic: Series | None, window: Span
) -> Reading:
    series, coarse = reading
    shifts = [shift for shift in shifts_of(fine, window) if shift.abnormal] if fine else []
    shift = max(shifts, key=lambda one: one.strength, default=None)
    if not (fine and shift and shift.span):
        return reading
    if not coarse.span:
        peak = weighed_by_requests(shift, fine, traffic)
        return Reading(replace(series, query=fine.query), peak) if peak.abnormal else reading
    if shift.counts and shift.ended and coarse.span.end <= window.end:  # it holds the whole episode
        return Reading(series, replace(shift, before=coarse.before))
    span = Span(shift.span.start, max(shift.span.start, coarse.span.end))
    return Reading(series, replace(coarse, span=span))


def placements(
    source: PromqlSource | None, evidence: Sequence[Evidence], context: Context
) -> Iterator[Evidence]:
    hurt = sorted({fact.service for fact in evidence if fact.abnormal and fact.signal in SYMPTOMS})
    full = sorted(saturated_machines(evidence), key=lambda fact: -fact.strength)
    onsets = [fact.onset for fact in full if fact.onset]
    if not (source and onsets and len(hurt) > 1):
        return
    nodes = list(dict.fromkeys(fact.service for fact in full if fact.onset))[:_MAX_NODES]
    query = f"kube_pod_info{{{any_of('node', nodes)}}}"
    query = f"max by (cluster, namespace, pod, node) ({query})"
    span = Span(onsets[0] - _LOOK_BACK_SECONDS, onsets[0])
    pods = attempt("place pods on nodes", lambda own: source.evaluate(query, span, own), context)
    counts = Counter((pod.labels.get("node", ""), pod.service) for pod in pods or ())
    for node in sorted({node for node, _ in counts}):
        for service in hurt:
            count = counts[node, service]
            yield Evidence(
                service=service,
                labels={"node": node},
                signal=Signal.OTHER,
                subtype=Subtype.PLACEMENT,
                measure="pods on the node",
                statement=f"had {counted(count, 'pod')} on {node}",
                before=count,
                during=count,
                unit=Unit.COUNT,
                abnormal=False,
                query=query,
            )
