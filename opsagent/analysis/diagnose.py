"""From evidence to a verdict and ranked suspects."""

from collections import defaultdict
from collections.abc import Sequence

from opsagent.analysis.causes import is_oom_kill, kind_shown_by
from opsagent.analysis.clues import BLUR_SECONDS, Clue
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.ranking import Standing, rank
from opsagent.analysis.triggers import ROLLOUTS, Triggers
from opsagent.domain.diagnosis import Confidence, Diagnosis, Kind, Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import VITAL_SIGNS, Signal
from opsagent.domain.time import MINUTE

# Scores. On a steady service, an incident is about 2.5 times the latency, or 1% errors. Half of
# that score is too much to call healthy.
_INCIDENT = 0.65
_DOUBT = _INCIDENT / 2
_WORTH_NAMING = _INCIDENT / 6
# Sure takes twice an incident's score, and a clear lead over the runner-up.
_SURE, _CLEAR_LEAD, _LEAD = 2 * _INCIDENT, 1.6, 1.2
_MOST_SUSPECTS = 5
# With no call graph, trouble is taken to be related where it began this close in time.
_RELATED_SECONDS = 5 * MINUTE
_MERE_SYMPTOMS = (Kind.ERRORS, Kind.LATENCY, Kind.UNKNOWN)
_KIND_WITHOUT_A_CAUSE = {
    **dict.fromkeys((Signal.LATENCY, Signal.OWN_TIME, Signal.PEER_TIME), Kind.LATENCY),
    **dict.fromkeys((Signal.TRAFFIC, Signal.CALLS), Kind.UNKNOWN),
}


def diagnose(
    evidence: Sequence[Evidence], graph: CallGraph, scope: Scope, blind: bool
) -> Diagnosis:
    triggers = Triggers(evidence, graph)
    # A change may explain trouble, but is none.
    evidence = [fact for fact in evidence if fact.signal is not Signal.CHANGE]
    standings = rank(evidence, graph, scope)
    if scope.confined:
        asked = [one for one in standings if one.service in scope.services]
        severity = max((one.harm for one in asked), default=0.0)
        hurt = [one for one in asked if one.harm >= _DOUBT]
        related = [one for one in standings if any(_may_cause(one, h, graph) for h in hurt)]
    else:
        harm_to_asked = [one.harm for one in standings if one.service in scope.services]
        severity = max([*harm_to_asked, *(one.score for one in standings)], default=0.0)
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
    others = [one for one in standings if one not in related and one.score >= _INCIDENT]
    return Diagnosis(
        verdict=verdict,
        suspects=_suspects(
            _tie_broken(named, triggers), evidence, triggers, verdict is Verdict.INCIDENT
        ),
        elsewhere=_suspects(others, evidence, triggers, established=True),
    )


def unwatched(evidence: Sequence[Evidence], scope: Scope) -> list[str] | None:
    """The asked-about services with no vital signs; [] if no service has any; else None."""
    watched = {fact.service for fact in evidence if fact.signal in VITAL_SIGNS}
    missing = [service for service in scope.services if service not in watched]
    return missing if missing or not watched else None


def _may_cause(origin: Standing, hurt: Standing, graph: CallGraph) -> bool:
    if origin is hurt:
        return True
    if hurt.service in graph and origin.service in graph:
        together = any(mine.coincides(theirs) for mine in origin.clues for theirs in hurt.clues)
        return together and origin.service in graph.below(hurt.service)
    return abs(_onset(origin) - _onset(hurt)) <= _RELATED_SECONDS


def _tie_broken(standings: list[Standing], triggers: Triggers) -> list[Standing]:
    """Of those with no clear lead over each other, one that was just released comes first."""
    for one in standings:
        level = standings[0].score < _LEAD * one.score and one.service not in standings[0].affects
        if level and _is_dated(one) and triggers.just_released(one.service, _onset(one)):
            return [one, *(other for other in standings if other is not one)]
    return standings


def _suspects(
    standings: list[Standing], evidence: Sequence[Evidence], triggers: Triggers, established: bool
) -> tuple[Suspect, ...]:
    suspects: list[Suspect] = []
    for standing in standings[:_MOST_SUSPECTS]:
        rival = max((other.score for other in standings if other is not standing), default=0.0)
        own = [fact for fact in evidence if fact.service == standing.service and fact.abnormal]
        kind, deciding = _kind(standing, own)
        facts = [*deciding, *(clue.fact for clue in standing.clues)]
        facts += [fact for fact in own if fact.signal is Signal.EXCEPTIONS]
        endings = [clue.fact.ended for clue in _main_clues(standing)]
        onset = _onset(standing) if _is_dated(standing) else None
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
                confidence=_confidence(standing.score, rival) if established else Confidence.LOW,
                onset=onset,
                ended=max(filter(None, endings)) if all(endings) else None,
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


def _confidence(score: float, rival: float) -> Confidence:
    if score >= _SURE and score >= _CLEAR_LEAD * rival:
        return Confidence.HIGH
    return Confidence.MEDIUM if score >= max(_INCIDENT, _LEAD * rival) else Confidence.LOW


def _main_clues(standing: Standing) -> list[Clue]:
    return [clue for clue in standing.clues if clue.weight >= standing.clues[0].weight / 2]


def _is_dated(standing: Standing) -> bool:
    return all(clue.fact.onset for clue in _main_clues(standing))


def _onset(standing: Standing) -> float:
    return min(clue.span.start for clue in _main_clues(standing))


def _kind(standing: Standing, own: list[Evidence]) -> tuple[Kind, list[Evidence]]:
    """And the facts that decide it. A cause must be weighty, or be logged right at the onset."""
    by_kind: defaultdict[Kind, list[Clue]] = defaultdict(list)
    for clue in standing.clues:
        weighty = clue.weight >= standing.clues[0].weight / 4
        said_so = clue.fact.pattern and abs(clue.span.start - _onset(standing)) <= BLUR_SECONDS
        if (kind := kind_shown_by(clue.fact)) and (weighty or said_so):
            by_kind[kind].append(clue)
    if any(is_oom_kill(clue.fact) for clue in by_kind.get(Kind.MEMORY, ())):
        by_kind[Kind.MEMORY] += by_kind.pop(Kind.CRASH, [])
    if Kind.CPU in by_kind:  # a starved process is slow to read its sockets
        by_kind[Kind.CPU] += by_kind.pop(Kind.NETWORK, [])
    if by_kind:
        kind = max(by_kind, key=lambda one: sum(clue.weight for clue in by_kind[one]))
        deciding = [clue.fact for clue in by_kind[kind]]
    else:
        deciding = [standing.clues[0].fact]
        kind = _KIND_WITHOUT_A_CAUSE.get(deciding[0].signal, Kind.ERRORS)
    surges = [
        fact
        for fact in own
        if fact.signal is Signal.TRAFFIC
        and fact.rose
        and -_RELATED_SECONDS <= (fact.onset or 0) - _onset(standing) <= BLUR_SECONDS
    ]
    if surges and kind in (Kind.CPU, Kind.LATENCY, Kind.ERRORS):
        return Kind.TRAFFIC, [*surges, *deciding]
    return kind, deciding
