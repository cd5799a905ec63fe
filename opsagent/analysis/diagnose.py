"""From evidence to a verdict and ranked suspects."""

from collections import defaultdict
from collections.abc import Sequence

from opsagent.analysis.blame.inquiry import Inquiry
from opsagent.analysis.course import behind_a_crash, end_of, growth_began
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.kinds import kind_of
from opsagent.analysis.ranking import Standing
from opsagent.analysis.separate import incidents
from opsagent.analysis.standings import is_dated, onset_of
from opsagent.analysis.triggers import ROLLOUTS, Triggers
from opsagent.domain.diagnosis import Confidence, Diagnosis, Kind, Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import VITAL_SIGNS, Signal

# Scores. On a steady service, an incident is about 2.5 times the latency, or 1% errors. Twice
# the latency is too much to call healthy.
_INCIDENT, _DOUBT, _WORTH_NAMING = 0.6, 0.35, 0.06
# Sure takes about five times the latency or two signals, and a clear lead over the runner-up.
_SURE, _CLEAR_LEAD, _LEAD = 1.0, 1.5, 1.2
_MOST_SUSPECTS = 5
_MERE_SYMPTOMS = (Kind.ERRORS, Kind.LATENCY, Kind.UNKNOWN)


def diagnose(
    evidence: Sequence[Evidence], graph: CallGraph, scope: Scope, blind: bool
) -> Diagnosis:
    triggers = Triggers(evidence, graph)
    # A change may explain trouble, but is none.
    evidence = [fact for fact in evidence if fact.signal is not Signal.CHANGE]
    inquiry = Inquiry(evidence, graph, scope, triggers)
    standings, evidence = inquiry.standings, inquiry.evidence
    if scope.confined:
        asked = [one for one in standings if one.service in scope.services]
        severity = max((one.harm for one in asked), default=0.0)
        hurt = [one for one in asked if one.harm >= _DOUBT]
        related = [one for one in standings if any(inquiry.may_cause(one, h) for h in hurt)]
    else:
        harm_to_asked = [one.harm for one in standings if one.service in scope.services]
        severity = max([*harm_to_asked, *(one.gravity for one in standings)], default=0.0)
        related = standings
    if severity >= _INCIDENT:
        verdict = Verdict.INCIDENT
    elif severity >= _DOUBT or blind or unwatched(evidence, scope) is not None:
        verdict = Verdict.INCONCLUSIVE
    else:
        verdict = Verdict.HEALTHY
    named = [] if verdict is Verdict.HEALTHY else [s for s in related if s.score >= _WORTH_NAMING]
    if severity >= _DOUBT:
        named = named or related[:1]
    others = [one for one in standings if one not in related and one.gravity >= _INCIDENT]
    named, *separate = incidents(named, graph, scope, _INCIDENT)
    separate += incidents(others, graph, scope, _INCIDENT)
    elsewhere = [
        suspect
        for group in separate
        for suspect in _suspects(group, evidence, triggers, True)[: None if scope.confined else 1]
    ]
    diagnosis = Diagnosis(
        verdict=verdict,
        suspects=_suspects(
            _tie_broken(named, triggers), evidence, triggers, verdict is Verdict.INCIDENT
        ),
        elsewhere=tuple(elsewhere[:_MOST_SUSPECTS]),
    )
    return inquiry.explained(diagnosis)


def unwatched(evidence: Sequence[Evidence], scope: Scope) -> list[str] | None:
    """The asked-about services with no vital signs; [] if no service has any; else None."""
    watched = {fact.service for fact in evidence if fact.signal in VITAL_SIGNS}
    missing = [service for service in scope.services if service not in watched]
    return missing if missing or not watched else None


def _tie_broken(standings: list[Standing], triggers: Triggers) -> list[Standing]:
    """Of those with no clear lead over each other, one that was just released comes first."""
    for one in standings:
        level = standings[0].score < _LEAD * one.score and one.service not in standings[0].affects
        if level and is_dated(one) and triggers.just_released(one.service, onset_of(one)):
            return [one, *(other for other in standings if other is not one)]
    return standings


def _suspects(
    standings: list[Standing], evidence: Sequence[Evidence], triggers: Triggers, established: bool
) -> tuple[Suspect, ...]:
    suspects: list[Suspect] = []
    for standing in standings[:_MOST_SUSPECTS]:
        rival = max((other.score for other in standings if other is not standing), default=0.0)
        own = [fact for fact in evidence if fact.service == standing.service and fact.abnormal]
        kind, deciding = behind_a_crash(*kind_of(standing, own), own)
        facts = [*deciding, *(clue.fact for clue in standing.clues)]
        facts += [fact for fact in own if fact.signal is Signal.EXCEPTIONS]
        onset = growth_began(deciding) or (onset_of(standing) if is_dated(standing) else None)
        # A victim's trouble is explained already, whatever else it calls.
        victim = any(standing.service in earlier.affects for earlier in suspects)
        trigger = triggers.of(standing.service, onset, kind) if onset and not victim else None
        its_own = trigger and trigger.fact.service == standing.service
        if trigger and its_own and trigger.change.kind in ROLLOUTS and kind in _MERE_SYMPTOMS:
            kind = Kind.CHANGE
        suspects.append(
            Suspect(
                service=standing.service,
                labels=_agreed_labels(facts),
                kind=kind,
                trigger=trigger.fact.id if trigger else None,
                confidence=_confidence(standing, rival) if established else Confidence.LOW,
                onset=onset,
                ended=end_of(standing),
                evidence=tuple(dict.fromkeys(fact.id for fact in facts)),
                affects=standing.affects,
            )
        )
    return tuple(suspects)


def _agreed_labels(facts: list[Evidence]) -> dict[str, str]:
    """Two bad pods are not one."""
    values = defaultdict(set)
    for fact in facts:
        for key, value in fact.labels.items():
            values[key].add(value)
    return {key: next(iter(seen)) for key, seen in values.items() if len(seen) == 1}


def _confidence(standing: Standing, rival: float) -> Confidence:
    # With no onset, nothing shows that its callees were calm while it changed.
    clear = standing.score >= _CLEAR_LEAD * rival and is_dated(standing)
    if clear and standing.harm >= _SURE and standing.gravity >= _INCIDENT:
        return Confidence.HIGH
    leads = standing.gravity >= _INCIDENT and standing.score >= _LEAD * rival
    return Confidence.MEDIUM if leads else Confidence.LOW
