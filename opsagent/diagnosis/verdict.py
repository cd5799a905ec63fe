"""The third stage: the verdict, from the harm that is left and from what was covered."""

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
AREAS = {
    "errors": {Signal.ERRORS},
    "latency": {Signal.LATENCY},
    "traffic": {Signal.TRAFFIC},
    "saturation": CAUSES - {Signal.CRASH},
    "logs": {Signal.LOG_ERRORS},
}
_COUNT_UNITS = (Unit.COUNT, Unit.PER_SECOND, Unit.PER_MINUTE)
_HOLE_SECONDS, _PROBES = 3 * MINUTE, 40


def worst_harm(anomalies: Sequence[Anomaly], inputs: Inputs) -> float:
    """Of the services that decide the verdict."""
    return max((harm for harm, _ in harmful_episodes(anomalies, inputs)), default=0.0)


def harmful_episodes(
    anomalies: Sequence[Anomaly], inputs: Inputs
) -> Iterator[tuple[float, list[Anomaly]]]:
    for service, own in by_service(anomalies).items():
        if service in inputs.scope.services or not inputs.scope.confined:
            yield from ((harm_of(episode, inputs), episode) for episode in episodes_of(own))


def verdict_for(harm: float) -> Verdict:
    if harm >= thresholds.INCIDENT:
        return Verdict.INCIDENT
    return Verdict.INCONCLUSIVE if harm >= thresholds.DOUBT else Verdict.HEALTHY


def decide(harm: float, inputs: Inputs) -> Verdict:
    """`healthy` is earned: seen, nothing left over, and nothing unread."""
    if (verdict := verdict_for(harm)) is not Verdict.HEALTHY:
        return verdict
    withheld = (
        unseen(inputs) is not None
        or firing_alerts(inputs.alerts, inputs.scope)
        or unread([*inputs.gaps, *holes(inputs)], inputs.scope)
        or any(gap.partial for gap in inputs.gaps)
    )
    return Verdict.INCONCLUSIVE if withheld else Verdict.HEALTHY


def unseen(inputs: Inputs) -> list[str] | None:
    """The services asked about that have no vital sign; [] if none at all has one; else None."""
    seen = {service for service in inputs.services if inputs.facts(service, *VITAL_SIGNS)}
    missing = [service for service in inputs.scope.services if service not in seen]
    return missing if missing or not seen else None


def holes(inputs: Inputs) -> Iterator[Gap]:
    """Where too little of the window was measured to vouch for a service that was asked about."""
    for service in inputs.scope.services:
        everything = inputs.facts(service, Signal.TRAFFIC, *VITAL_SIGNS)
        if seconds := _lost_seconds(everything, inputs.scope):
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
            # A count of failures has no sample while there is none. A share has.
            own = [f for f in inputs.facts(service, signal) if f.unit not in _COUNT_UNITS]
            if seconds := _lost_seconds(own, inputs.scope):
                text = (
                    f"{service} stopped reporting its {signal} "
                    f"for about {duration(seconds)} of the window."
                )
                yield Gap(text=text, blind=True, services=(service,), signal=signal)


def _values_in(curve: Curve | None, window: Span) -> list[float]:
    """Those above zero, from the first point that lies wholly in the window."""
    if not curve:
        return []
    first = math.ceil((window.start - curve.start) / (curve.end - curve.start) * len(curve.values))
    return list(filter(None, curve.values[max(0, first) :]))


def _lost_seconds(facts: Sequence[Evidence], scope: Scope) -> float:
    """How much of the window has no sample, if that is much and the baseline had them all."""
    curves = [fact.curve for fact in facts if fact.curve]
    if not curves or len(curves) < len(facts) or scope.baseline_start >= scope.start:
        return 0
    before = _unseen_share(curves, Span(scope.baseline_start, scope.start))
    share = _unseen_share(curves, scope.window)
    seconds = share * scope.window.seconds
    lost = before < thresholds.HOLE_SHARE / 2 and share >= thresholds.HOLE_SHARE
    return seconds if lost and seconds >= _HOLE_SECONDS else 0


def _unseen_share(curves: Sequence[Curve], span: Span) -> float:
    def seen(curve: Curve, time: float) -> bool:
        index = int((time - curve.start) / (curve.end - curve.start) * len(curve.values))
        return 0 <= index < len(curve.values) and curve.values[index] is not None

    times = [span.start + (n + 0.5) * span.seconds / _PROBES for n in range(_PROBES)]
    return sum(not any(seen(curve, time) for curve in curves) for time in times) / _PROBES


def unread(gaps: Sequence[Gap], scope: Scope) -> list[Gap]:
    """The gaps that could hide trouble in the services that decide the verdict."""
    return [
        gap
        for gap in gaps
        if gap.blind
        if not (scope.confined and gap.services and {*gap.services}.isdisjoint(scope.services))
    ]


def firing_alerts(alerts: Sequence[PlacedAlert], scope: Scope) -> list[PlacedAlert]:
    """Those that still fire at the end of the window, on a service that the question is about."""

    def concerns(one: PlacedAlert) -> bool:
        if not {*one.services}.isdisjoint(scope.services):
            return True
        # Most systems have alerts that always fire somewhere.
        standing = bool(one.alert.query) and one.alert.started <= scope.baseline_start
        return not (scope.confined or standing) and (one.leads or bool(one.services))

    return [
        one
        for one in alerts
        if (one.alert.ended or scope.end) >= scope.end and not one.alert.is_heartbeat
        if one.alert.started <= scope.end + thresholds.RELATED_SECONDS and concerns(one)
    ]


def coverage_of(inputs: Inputs) -> tuple[Coverage, ...]:
    """For the services asked about, or else for all."""
    anywhere = {fact.signal for fact in inputs.evidence}
    found, lost = [], list(holes(inputs))
    gaps = [*lost, *inputs.gaps]
    for service in inputs.scope.services or sorted(inputs.services):
        own = {fact.signal for fact in inputs.facts(service)}
        own -= {gap.signal for gap in lost if service in gap.services}
        unchecked = {
            area: _why_unchecked(service, area, bool(signals & anywhere), gaps)
            for area, signals in AREAS.items()
            if not signals & own
        }
        checked = tuple(area for area in AREAS if area not in unchecked)
        found.append(Coverage(service=service, checked=checked, unchecked=unchecked))
    return tuple(found)


def _why_unchecked(service: str, area: str, others_have_it: bool, gaps: Sequence[Gap]) -> str:
    for gap in gaps:
        if gap.signal in AREAS[area] and (service in gap.services or not gap.services):
            return gap.text
    what = "log lines" if area == "logs" else "such metric"
    if any(gap.partial for gap in gaps):
        return f"No {what} came back, and a source failed or answered only in part."
    if others_have_it:
        return f"The sources have no {what} under this name."
    return f"No source gave {'any log lines' if area == 'logs' else 'such a metric'}."
