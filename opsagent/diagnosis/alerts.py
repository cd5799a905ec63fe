"""Counts the team's own alerts, after the measured evidence has been diagnosed without them.

An alert says that something matters, but not why. So it can make an incident, and it names the
first suspect only when nothing measured explains it.
"""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, RELATED_SECONDS
from opsagent.diagnosis.diagnose import diagnose
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.label import MAX_SUSPECTS
from opsagent.diagnosis.triggers import Triggers
from opsagent.domain.diagnosis import (
    Adjustment,
    Confidence,
    Diagnosis,
    Episode,
    Kind,
    Rule,
    Suspect,
    Verdict,
)
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import CAUSES, SYMPTOMS, Signal

# A rule that averages over a long range crosses its threshold well after the trouble began.
_MAX_LAG_SECONDS = 3 * RELATED_SECONDS


def diagnose_with_alerts(inputs: Inputs) -> tuple[Diagnosis, Sequence[Evidence]]:
    """Return the diagnosis, and the evidence with its excuses applied."""
    measured = [fact for fact in inputs.evidence if fact.signal is not Signal.ALERT]
    diagnosis, judged = diagnose(replace(inputs, evidence=measured))
    alerts = [fact for fact in inputs.evidence if fact.signal is Signal.ALERT]
    if not (alerts and inputs.applies(Rule.ALERTED)):
        return diagnosis, [*judged, *alerts]
    inputs = replace(inputs, evidence=judged)
    alerts = [_with_shared_excuse(fact, inputs) for fact in alerts]
    scope, given = inputs.scope, {p.alert.name for p in inputs.alerts if p.leads}
    crossed = [fact for fact in alerts if fact.abnormal]
    asked_about = [fact for fact in crossed if fact.threshold and fact.threshold.alert in given]
    # Another alert's trouble is no answer about the one that was given.
    deciding = asked_about if given else crossed
    deciding = [fact for fact in deciding if fact.service in scope.services or not scope.confined]
    if diagnosis.verdict is Verdict.INCIDENT:
        suspects = tuple(_citing(suspect, asked_about) for suspect in diagnosis.suspects)
        diagnosis = diagnosis.model_copy(update={"suspects": suspects})
    elif deciding:
        diagnosis = _as_incident(diagnosis, deciding, inputs)
    return diagnosis, [*judged, *alerts]


def _with_shared_excuse(alert: Evidence, inputs: Inputs) -> Evidence:
    """Excuse an alert that began and ended with a harmless change, such as a nightly job."""
    for fact in inputs.facts(alert.service, *SYMPTOMS, *CAUSES) if alert.abnormal else ():
        lasts = inputs.span(fact).end + RELATED_SECONDS >= inputs.span(alert).end
        if fact.routine and lasts and _began_with(alert, fact.onset, RELATED_SECONDS):
            text = f"{alert.statement}, during a harmless change in its {fact.measure}"
            state = {"abnormal": False, "routine": True, "excuse": fact.excuse}
            return alert.model_copy(update={**state, "statement": text})
    return alert


def _citing(suspect: Suspect, alerts: Sequence[Evidence]) -> Suspect:
    own = (fact.id for fact in alerts if fact.service == suspect.service)
    return suspect.model_copy(update={"evidence": (*suspect.evidence, *own)})


def _as_incident(diagnosis: Diagnosis, alerts: list[Evidence], inputs: Inputs) -> Diagnosis:
    """Blame what was measured as the first alert crossed, or else the alert's own service."""
    scope = inputs.scope
    alerts = sorted(
        alerts, key=lambda f: (f.service not in scope.services, bool(f.ended), f.onset or 0)
    )
    first = alerts[0]
    measured = [*diagnosis.suspects, *diagnosis.elsewhere]
    measured.sort(key=lambda suspect: (suspect.kind.cause.symptom, -(suspect.score or 0)))
    origins = [
        suspect
        for suspect in measured
        for severe in [(suspect.severity or 0) >= thresholds.INCIDENT]
        if _explains(suspect, first, inputs, firm=severe or suspect in diagnosis.elsewhere)
    ]
    suspects = [_blamed_for(first, origin, inputs) for origin in origins[:1]]
    ceiling = thresholds.RUNNER_UP_FACTOR * (suspects[0].score or 0) if suspects else None
    for service in dict.fromkeys(fact.service for fact in alerts):
        if all(suspect.service != service for suspect in suspects):
            own = [fact for fact in alerts if fact.service == service]
            suspects.append(_suspect_of(own, ceiling, inputs))
    named = {suspect.service for suspect in suspects}
    suspects += (suspect for suspect in diagnosis.suspects if suspect.service not in named)
    lead = suspects[0]
    episode = Episode(
        verdict=Verdict.INCIDENT,
        **lead.model_dump(include={"service", "kind", "onset", "ended", "affects", "evidence"}),
    )
    others = (
        other
        for other in diagnosis.episodes
        if other.service != lead.service or not _began_with(first, other.onset, _MAX_LAG_SECONDS)
    )
    return diagnosis.model_copy(
        update={
            "verdict": Verdict.INCIDENT,
            "suspects": tuple(suspects[:MAX_SUSPECTS]),
            "elsewhere": tuple(s for s in diagnosis.elsewhere if s not in origins[:1]),
            # The deductions are about the first suspect of the measured evidence.
            "deductions": diagnosis.deductions if origins[:1] == [*diagnosis.suspects[:1]] else (),
            "episodes": tuple(sorted([episode, *others], key=lambda e: e.onset or 0)),
        }
    )


def _explains(suspect: Suspect, alert: Evidence, inputs: Inputs, *, firm: bool) -> bool:
    """Return whether measured trouble could have set an alert off.

    A mere doubt needs a known call as well. For `firm` trouble, it is enough that the calls do
    not rule it out.
    """
    over = suspect.ended and suspect.ended < (alert.onset or 0) - RELATED_SECONDS
    if over or not _began_with(alert, suspect.onset, _MAX_LAG_SECONDS):
        return False
    if suspect.kind is Kind.UNKNOWN:  # it says no more than the alert does
        return False
    graph, origin, victim = inputs.graph, suspect.service, alert.service
    if origin == victim or victim in suspect.affects or origin in graph.below(victim):
        return True
    return firm and (origin not in graph or victim not in graph or victim in graph.below(origin))


def _began_with(alert: Evidence, onset: float | None, lag: float) -> bool:
    return onset is not None and -BLUR_SECONDS <= (alert.onset or 0) - onset <= lag


def _blamed_for(alert: Evidence, origin: Suspect, inputs: Inputs) -> Suspect:
    own = alert.service == origin.service
    linked = own or origin.service in inputs.graph.below(alert.service)
    adjustment = Adjustment(rule=Rule.ALERTED.value, factor=1, evidence=(alert.id,))
    # With no known call, only the time ties the two together.
    victims = {*origin.affects, alert.service} if linked and not own else origin.affects
    return origin.model_copy(
        update={
            "confidence": Confidence.MEDIUM if linked else Confidence.LOW,
            "evidence": (*origin.evidence, alert.id) if own else origin.evidence,
            "affects": tuple(sorted(victims)),
            "adjustments": (*origin.adjustments, adjustment),
        }
    )


def _suspect_of(alerts: Sequence[Evidence], ceiling: float | None, inputs: Inputs) -> Suspect:
    """Return a service that only its alerts accuse. It scores at most `ceiling`."""
    first, severity = alerts[0], thresholds.INCIDENT
    onset = first.onset or inputs.scope.start
    trigger = Triggers(inputs).of(first.service, onset, Kind.UNKNOWN) if ceiling is None else None
    factor = 1 if ceiling is None else round(min(1, ceiling / severity), 3)
    behind = Adjustment(rule=Rule.CAUSE_OVER_SYMPTOM.value, factor=factor, evidence=())
    seen = bool(inputs.facts(first.service))
    return Suspect(
        service=first.service,
        kind=Kind.UNKNOWN,
        trigger=trigger.fact.id if trigger else None,
        confidence=Confidence.MEDIUM if seen and ceiling is None else Confidence.LOW,
        onset=onset,
        ended=max(fact.ended or 0 for fact in alerts) if all(f.ended for f in alerts) else None,
        evidence=tuple(fact.id for fact in alerts),
        severity=severity,
        score=round(severity * factor, 3),
        adjustments=(behind,) if factor < 1 else (),
    )
