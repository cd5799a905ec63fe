"""Decides the verdict, from the harm that was found and from how much could be checked."""

import math
from collections.abc import Iterator, Sequence

from opsagent.analysis import thresholds
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.severity import Anomaly, by_service, episodes_of, harm_of
from opsagent.domain.diagnosis import Coverage, Verdict
from opsagent.domain.evidence import Curve, Evidence, Gap, PlacedAlert
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, VITAL_SIGNS, Signal
from opsagent.util.units import MINUTE, Span, Unit, duration

# What a report's coverage lists, and the signals that cover each.
_AREAS = {
    "errors": {Signal.ERRORS},
    "latency": {Signal.LATENCY},
    "traffic": {Signal.TRAFFIC},
    "saturation": CAUSES - {Signal.CRASH},
    "logs": {Signal.LOG_ERRORS},
}
_COUNT_UNITS = (Unit.COUNT, Unit.PER_SECOND, Unit.PER_MINUTE)
_MIN_HOLE_SECONDS, _PROBES = 3 * MINUTE, 40


def decide_verdict(harm: float, inputs: Inputs) -> Verdict:
    """Return the verdict. `healthy` also needs enough data, no firing alert and no blind gap."""
    if (verdict := verdict_for(harm)) is not Verdict.HEALTHY:
        return verdict
    withheld = (
        services_without_data(inputs) is not None
        or firing_alerts(inputs.alerts, inputs.scope)
        or blind_gaps([*inputs.gaps, *data_gaps(inputs)], inputs.scope)
        or any(gap.partial for gap in inputs.gaps)
    )
    return Verdict.INCONCLUSIVE if withheld else Verdict.HEALTHY


def verdict_for(harm: float) -> Verdict:
    if harm >= thresholds.INCIDENT:
        return Verdict.INCIDENT
    return Verdict.INCONCLUSIVE if harm >= thresholds.DOUBT else Verdict.HEALTHY


def worst_harm(anomalies: Sequence[Anomaly], inputs: Inputs) -> float:
    """Return the highest harm among the services that decide the verdict."""
    return max((harm for harm, _ in harmful_episodes(anomalies, inputs)), default=0.0)


def harmful_episodes(
    anomalies: Sequence[Anomaly], inputs: Inputs
) -> Iterator[tuple[float, list[Anomaly]]]:
    """Yield each episode, with its harm, in the services that decide the verdict."""
    for service, its_anomalies in by_service(anomalies).items():
        if service in inputs.scope.services or not inputs.scope.confined:
            yield from (
                (harm_of(episode, inputs), episode) for episode in episodes_of(its_anomalies)
            )


def services_without_data(inputs: Inputs) -> list[str] | None:
    """Return the services asked about with no vital signs, [] if no service has any, or None."""
    seen = {service for service in inputs.services if inputs.facts(service, *VITAL_SIGNS)}
    missing = [service for service in inputs.scope.services if service not in seen]
    return missing if missing or not seen else None


def data_gaps(inputs: Inputs) -> Iterator[Gap]:
    """Yield a gap for each service asked about that has too little data in the window."""
    for service in inputs.scope.services:
        facts = inputs.facts(service, Signal.TRAFFIC, *VITAL_SIGNS)
        if seconds := _lost_seconds(facts, inputs.scope):
            text = f"There is no data on {service} for about {duration(seconds)} of the window."
            yield Gap(text=text, blind=True, services=(service,))
            continue
        traffic = inputs.facts(service, Signal.TRAFFIC)
        idle = bool(traffic) and not any(fact.during or fact.moved for fact in traffic)
        if idle and not any(_values_in(fact.curve, inputs.scope.window) for fact in traffic):
            text = f"{service} served no requests in the window, so none could fail or be slow."
            yield Gap(text=text, blind=True, services=(service,))
            continue
        for signal in (Signal.ERRORS, Signal.LATENCY):
            # Counts may have no samples while nothing fails, so they cannot show a hole.
            facts_of_signal = [
                f for f in inputs.facts(service, signal) if f.unit not in _COUNT_UNITS
            ]
            if seconds := _lost_seconds(facts_of_signal, inputs.scope):
                text = (
                    f"{service} stopped reporting its {signal} "
                    f"for about {duration(seconds)} of the window."
                )
                yield Gap(text=text, blind=True, services=(service,), signal=signal)


def _values_in(curve: Curve | None, window: Span) -> list[float]:
    """Return the non-zero values, from the first point that lies wholly in the window."""
    if not curve:
        return []
    first = math.ceil((window.start - curve.start) / (curve.end - curve.start) * len(curve.values))
    return list(filter(None, curve.values[max(0, first) :]))


def _lost_seconds(facts: Sequence[Evidence], scope: Scope) -> float:
    """Return the seconds of the window with no sample, or 0 if few or the baseline is as sparse."""
    curves = [fact.curve for fact in facts if fact.curve]
    if not curves or len(curves) < len(facts) or scope.baseline_start >= scope.start:
        return 0
    before = _missing_share(curves, Span(scope.baseline_start, scope.start))
    share = _missing_share(curves, scope.window)
    seconds = share * scope.window.seconds
    lost = before < thresholds.MISSING_DATA_SHARE / 2 and share >= thresholds.MISSING_DATA_SHARE
    return seconds if lost and seconds >= _MIN_HOLE_SECONDS else 0


def _missing_share(curves: Sequence[Curve], span: Span) -> float:
    def seen(curve: Curve, time: float) -> bool:
        index = int((time - curve.start) / (curve.end - curve.start) * len(curve.values))
        return 0 <= index < len(curve.values) and curve.values[index] is not None

    times = [span.start + (n + 0.5) * span.seconds / _PROBES for n in range(_PROBES)]
    return sum(not any(seen(curve, time) for curve in curves) for time in times) / _PROBES


def blind_gaps(gaps: Sequence[Gap], scope: Scope) -> list[Gap]:
    """Return the gaps that could hide trouble in the services that decide the verdict."""
    return [
        gap
        for gap in gaps
        if gap.blind
        if not (scope.confined and gap.services and {*gap.services}.isdisjoint(scope.services))
    ]


def firing_alerts(alerts: Sequence[PlacedAlert], scope: Scope) -> list[PlacedAlert]:
    """Return the alerts that bear on the question and still fire at the end of the window."""

    def concerns(placed: PlacedAlert) -> bool:
        if not {*placed.services}.isdisjoint(scope.services):
            return True
        # Most systems have alerts that always fire somewhere.
        standing = bool(placed.alert.query) and placed.alert.started <= scope.baseline_start
        return not (scope.confined or standing) and (placed.leads or bool(placed.services))

    return [
        placed
        for placed in alerts
        if (placed.alert.ended or scope.end) >= scope.end and not placed.alert.is_heartbeat
        if placed.alert.started <= scope.end + thresholds.RELATED_SECONDS and concerns(placed)
    ]


def coverage_of(inputs: Inputs) -> tuple[Coverage, ...]:
    """Return what was and was not checked for each service asked about, or else for all."""
    anywhere = {fact.signal for fact in inputs.evidence}
    coverage, lost = [], list(data_gaps(inputs))
    gaps = [*lost, *inputs.gaps]
    for service in inputs.scope.services or sorted(inputs.services):
        measured = {fact.signal for fact in inputs.facts(service)}
        measured -= {gap.signal for gap in lost if service in gap.services}
        unchecked = {
            area: _why_unchecked(service, area, bool(signals & anywhere), gaps)
            for area, signals in _AREAS.items()
            if not signals & measured
        }
        checked = tuple(area for area in _AREAS if area not in unchecked)
        checked += ("state",) if Signal.STATE in measured else ()
        coverage.append(Coverage(service=service, checked=checked, unchecked=unchecked))
    return tuple(coverage)


def unread_signals(service: str, gaps: Sequence[Gap]) -> set[Signal]:
    """Return the signals of a service that may exist, as a gap says why they were not read."""
    named = {gap.signal for gap in gaps if service in gap.services}
    return {signal for signals in _AREAS.values() if signals & named for signal in signals}


def _why_unchecked(service: str, area: str, others_have_it: bool, gaps: Sequence[Gap]) -> str:
    for gap in gaps:
        if gap.signal in _AREAS[area] and (service in gap.services or not gap.services):
            return gap.text
    what = "log lines" if area == "logs" else "such metric"
    if any(gap.partial for gap in gaps):
        return f"No {what} came back, and a source failed or answered only in part."
    if others_have_it:
        return f"The sources have no {what} under this name."
    return f"No source gave {'any log lines' if area == 'logs' else 'such a metric'}."
