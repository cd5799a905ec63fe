"""Rules that find an origin which has no telemetry, or which the call graph does not lead to."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import (
    BLUR_SECONDS,
    NOTABLE_SHARE,
    RELATED_SECONDS,
    RUNNER_UP_FACTOR,
)
from opsagent.diagnosis.attribute import explains, rise_of
from opsagent.diagnosis.calls import FailedCall
from opsagent.diagnosis.faults import apply_faults
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.ranking import Candidate, Ranking, fact_ids
from opsagent.diagnosis.roles import apply_roles
from opsagent.diagnosis.severity import Anomaly
from opsagent.diagnosis.triggers import Triggers
from opsagent.domain.diagnosis import Adjustment, Confidence, Kind, Rule
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import SYMPTOMS, Signal, Subtype
from opsagent.util.units import Unit

_SHOWS_SYMPTOM = {
    Signal.LATENCY: (Signal.LATENCY, Signal.OWN_TIME),
    Signal.ERRORS: (Signal.ERRORS,),
}
_RESOURCES = (Signal.CPU, Signal.MEMORY, Signal.DISK, Signal.CONNECTION_POOL)
_REQUEST_SIGNALS = (Signal.TRAFFIC, Signal.LATENCY, Signal.OWN_TIME)
_GUESS_FACTOR = 0.5
_MAX_GUESSES = 2  # with more unseen callees, naming one says nothing
_MIN_STEEPER_RATIO = 1.25  # a larger ratio than noise could produce


class _FailedCallLine(NamedTuple):
    caller: Candidate
    line: Anomaly
    failure: Kind


def apply_rules(
    ranking: Ranking, calls: Sequence[FailedCall], known: CallGraph, triggers: Triggers
) -> None:
    """Re-rank the candidates. `known` is the call graph without the calls inferred from logs."""
    applies = ranking.inputs.applies
    _follow_failed_calls(ranking, calls, triggers)
    apply_roles(ranking, calls, known, triggers)
    apply_faults(ranking)
    if applies(Rule.SHARED_CALLEE) and _blame_shared_callee(ranking):
        return
    if applies(Rule.SHARED_NODE) and _blame_node(ranking):
        return
    if applies(Rule.POOLS_FILL_TOGETHER):
        _gather_filling_pools(ranking)
    _pick_origin(ranking, known)
    if applies(Rule.UNSEEN_CALLEE):
        _guess_unseen_callees(ranking, known)


# A service that its callers' error lines name


def _follow_failed_calls(ranking: Ranking, calls: Sequence[FailedCall], triggers: Triggers) -> None:
    """Move blame from callers to the callees that their error lines name."""
    call_lines: defaultdict[str, list[_FailedCallLine]] = defaultdict(list)
    for fact, callee, failure in calls:
        caller = ranking.candidates.get(fact.service)
        anomalies = caller.anomalies if caller else []
        line = next((anomaly for anomaly in anomalies if anomaly.fact is fact), None)
        # A caller that is short of CPU, memory or disk times out by itself.
        if caller and line and _is_main_complaint(line, caller) and not caller.has_own_cause:
            call_lines[callee].append(_FailedCallLine(caller, line, failure))
    # Go from the front end down, so that blame is passed along a chain of calls.
    for callee in sorted(call_lines, key=lambda name: (-len(ranking.graph.below(name)), name)):
        below = ranking.graph.below(callee)
        upstream = [call for call in call_lines[callee] if call.caller.service not in below]
        if len({call.caller.service for call in upstream}) == 1:
            upstream = [
                c for c in upstream if not _may_be_its_own_fault(c, callee, ranking, triggers)
            ]
        if upstream:
            _judge_callee(ranking, callee, upstream)


def _is_main_complaint(line: Anomaly, caller: Candidate) -> bool:
    """Return whether a line is a main part of the caller's trouble, and not a rare side issue."""
    rates = [anomaly.fact.during or 0 for anomaly in caller.anomalies if anomaly.fact.pattern]
    loud = (line.fact.during or 0) >= NOTABLE_SHARE * max(rates)
    weighty = line.severity >= NOTABLE_SHARE**2 * caller.anomalies[0].severity
    return loud and weighty and abs(line.span.start - caller.onset) <= RELATED_SECONDS


def _may_be_its_own_fault(
    call: _FailedCallLine, callee: str, ranking: Ranking, triggers: Triggers
) -> bool:
    """Return whether the caller may be at fault, as with a stale trust store or a bad release."""
    caller, line, failure = call
    if failure is Kind.CERTIFICATE:
        return True
    if callee in ranking.candidates:
        return False
    other_causes = (anomaly for anomaly in caller.causes if anomaly is not line)
    earlier = any(anomaly.span.start < line.span.start - BLUR_SECONDS for anomaly in other_causes)
    return earlier or bool(triggers.just_released(caller.service, caller.onset))


def _judge_callee(ranking: Ranking, callee: str, call_lines: list[_FailedCallLine]) -> None:
    callers = list(dict.fromkeys(call.caller for call in call_lines))
    names = [caller.service for caller in callers]
    lines = [call.line for call in call_lines]
    facts, inputs = [line.fact for line in lines], ranking.inputs
    failure = max(call_lines, key=lambda call: call.line.severity).failure
    suspected = ranking.candidates.get(callee)
    troubled = suspected and any(a.coincides(line) for a in suspected.anomalies for line in lines)
    if suspected and troubled and failure is not Kind.CERTIFICATE:
        # The callee must show a symptom or a cause, and harm comparable to its callers'.
        sizeable = suspected.harm >= NOTABLE_SHARE**2 * max(candidate.harm for candidate in callers)
        origin, rule = ranking.origin_of(callee) or suspected, Rule.NAMED_AND_TROUBLED
        fits = suspected.shows_trouble and sizeable and origin.service not in names
        if fits and inputs.applies(rule):
            ranking.blame(origin.service, callers, rule, facts)
            ranking.note(rule, callee, names, [*facts, suspected.anomalies[0].fact])
        return
    signals = [Signal(name) for name in failure.cause.callee.signals]
    looks_well = inputs.facts(callee, *signals) if signals else []
    # A datastore times only the statements that it ran, and not those that still wait.
    looks_well = [fact for fact in looks_well if fact.subtype is not Subtype.SLOW_STATEMENTS]
    if (looks_well and len(callers) == 1) or not inputs.applies(Rule.NAMED_BY_CALLERS):
        return
    # If the callee's metrics are normal, suspect the network and keep the callers as runners-up.
    victim_share = RUNNER_UP_FACTOR if looks_well else thresholds.VICTIM_FACTOR
    origin = ranking.blame(callee, callers, Rule.NAMED_BY_CALLERS, facts, lines, victim_share)
    origin.kind, origin.cited = Kind.NETWORK if looks_well else failure, tuple(facts)
    if looks_well or len(callers) == 1:
        origin.cap_confidence(Confidence.MEDIUM)
    ranking.note(Rule.NAMED_BY_CALLERS, callee, names, facts)


# One cause for several services


def _blame_shared_callee(ranking: Ranking) -> bool:
    """Blame a callee that several victims share, and return whether there was one."""
    victims = [victim for victim in ranking.broke_together() if not _has_internal_cause(victim)]
    callees = sorted({name for victim in victims for name in ranking.graph.callees(victim.service)})
    shared = {
        name: callers
        for name in callees
        if len(callers := _hurt_callers(ranking, name, victims)) > 1 and victims[0] in callers
        if _showed_a_cause(ranking, name, callers[0]) or _is_unmonitored(ranking, name, callers[0])
    }
    if not shared:
        return False
    merit = {n: (_showed_a_cause(ranking, n, hurt[0]), len(hurt)) for n, hurt in shared.items()}
    best, *rivals = [name for name in shared if merit[name] == max(merit.values())]
    callers, seen = shared[best], merit[best][0]
    symptoms = [candidate.symptoms[0] for candidate in callers]
    facts = [anomaly.fact for anomaly in symptoms]
    origin = ranking.blame(best, callers, Rule.SHARED_CALLEE, facts, () if seen else symptoms)
    if not seen:
        origin.kind = _kind_of_symptom(symptoms[0])
        origin.cap_confidence(Confidence.LOW if rivals else Confidence.MEDIUM)
    names = (candidate.service for candidate in callers)
    ranking.note(Rule.SHARED_CALLEE, best, names, [origin.anomalies[0].fact, *facts])
    for name in (name for name in rivals[: _MAX_GUESSES - 1] if name not in ranking.candidates):
        _add_guess(ranking, name, origin.score, symptoms)
    return True


def _has_internal_cause(candidate: Candidate) -> bool:
    """Return whether a candidate shows a cause that waiting for a callee cannot explain."""
    own_time = any(anomaly.signal is Signal.OWN_TIME for anomaly in candidate.anomalies)
    return own_time or not all(kind.cause.backpressure for kind in candidate.kinds)


def _hurt_callers(ranking: Ranking, callee: str, victims: list[Candidate]) -> list[Candidate]:
    """Return the victims that call `callee`, or [] if as many of its callers were fine."""
    callers = ranking.graph.callers(callee)
    hurt = [candidate for candidate in victims if candidate.service in callers]
    calm = [n for n in callers - ranking.candidates.keys() if ranking.inputs.facts(n, *SYMPTOMS)]
    return hurt if len(hurt) > len(calm) else []


def _showed_a_cause(ranking: Ranking, name: str, victim: Candidate) -> bool:
    candidate = ranking.candidates.get(name)
    if not (candidate and candidate.causes and candidate.came_before(victim)):
        return False
    # If it is seen to answer as usual, its load hurt nobody.
    return bool(candidate.symptoms) or _is_unmonitored(ranking, name, victim)


def _is_unmonitored(ranking: Ranking, name: str, victim: Candidate) -> bool:
    """Return whether the service lacks the telemetry that would show the victim's symptom."""
    facts = ranking.inputs.facts
    if any(not (fact.before or fact.during) for fact in facts(name, Signal.TRAFFIC)):
        return True  # with no request completed, an error rate of zero says nothing
    signal = victim.symptoms[0].signal
    return not facts(name, *_SHOWS_SYMPTOM.get(signal, (Signal.ERRORS, Signal.LOG_ERRORS)))


def _kind_of_symptom(symptom: Anomaly) -> Kind:
    return Kind.LATENCY if symptom.signal is Signal.LATENCY else Kind.ERRORS


def _gather_filling_pools(ranking: Ranking) -> None:
    """Count services whose pools filled with a known caller's as victims of the same store."""
    if not (unexplained := ranking.unexplained()):
        return
    top, *others = unexplained
    callers = ranking.graph.callers(top.service) & {*top.affects} & ranking.candidates.keys()
    for caller in (ranking.candidates[name] for name in sorted(callers)):
        pooled = (peer for peer in others if peer.kinds == caller.kinds == {Kind.CONNECTION_POOL})
        if alike := [candidate for candidate in pooled if candidate.began_with(caller)]:
            facts = [candidate.causes[0].fact for candidate in (caller, *alike)]
            ranking.blame(top.service, alike, Rule.POOLS_FILL_TOGETHER, facts)
            top.cap_confidence(Confidence.MEDIUM)
            names = (candidate.service for candidate in alike)
            ranking.note(Rule.POOLS_FILL_TOGETHER, top.service, names, facts)
            return


def saturated_machines(evidence: Sequence[Evidence]) -> list[Evidence]:
    """Return the facts that show an exhausted resource in something that serves no requests.

    Cores and bytes do not count, since any batch job may use those.
    """
    serving = {fact.service for fact in evidence if fact.signal in _REQUEST_SIGNALS}
    return [
        fact
        for fact in evidence
        if fact.abnormal and fact.signal in _RESOURCES and fact.unit in (Unit.RATIO, Unit.COUNT)
        if fact.service not in serving
    ]


def _blame_node(ranking: Ranking) -> bool:
    """Blame a saturated node for services that broke together, and return whether there was one."""
    saturated = saturated_machines(ranking.inputs.evidence)
    machines = {fact.service for fact in saturated if fact.service not in ranking.graph}
    hurt = ranking.broke_together(excluding=machines)
    for node in (candidate for candidate in ranking.ranked() if candidate.service in machines):
        if any(step.rule == Rule.DATASTORE_FAULT for step in node.adjustments):
            continue
        placed = {
            fact.service: fact
            for candidate in hurt
            for fact in ranking.inputs.facts(candidate.service)
            if fact.subtype is Subtype.PLACEMENT and fact.labels.get("node") == node.service
        }
        elsewhere = {name for name, fact in placed.items() if not fact.during}
        tenants = [victim for victim in hurt if victim.service not in elsewhere]
        victims = list(filter(node.came_before, tenants))
        if len(victims) < 2:
            continue
        proof = [placed[victim.service] for victim in victims if victim.service in placed]
        facts = [node.anomalies[0].fact, *(victim.symptoms[0].fact for victim in victims), *proof]
        ranking.blame(node.service, victims, Rule.SHARED_NODE, facts)
        if len(proof) < len(victims):
            node.cap_confidence(Confidence.MEDIUM)
        ranking.note(Rule.SHARED_NODE, node.service, (victim.service for victim in victims), facts)
        return True
    return False


# A callee with no telemetry that could clear it


def _guess_unseen_callees(ranking: Ranking, known: CallGraph) -> None:
    """Add the best candidate's unmonitored callees as guesses, if its other callees are fine."""
    for top in ranking.ranked()[:1]:
        if top.kind or not top.symptoms or _has_internal_cause(top) or top.causes:
            return
        callees = sorted(known.callees(top.service))
        unseen = [name for name in callees if _is_unmonitored(ranking, name, top)]
        if len(unseen) > _MAX_GUESSES:  # bytes still flow where no request completes
            unseen = [name for name in unseen if any(f.rose for f in ranking.inputs.facts(name))]
        hurt = [ranking.candidates[name] for name in callees if name in ranking.candidates]
        callee_is_hurt = any(callee.harm >= _GUESS_FACTOR * top.harm for callee in hurt)
        if len(unseen) > _MAX_GUESSES or callee_is_hurt:
            return
        # Trouble that was measured, and that nothing explains, comes before any guess.
        least = min(peer.score for peer in ranking.ranked()[:3] if peer.service not in top.affects)
        for name in (name for name in unseen if name not in ranking.candidates):
            _add_guess(ranking, name, least, top.symptoms[:1])


def _add_guess(ranking: Ranking, name: str, rival_score: float, symptoms: list[Anomaly]) -> None:
    facts = [anomaly.fact for anomaly in symptoms]
    guess = Candidate(name, symptoms, rival_score, 0.0, _GUESS_FACTOR * rival_score)
    rule = Rule.UNSEEN_CALLEE
    halved = Adjustment(rule=rule.value, factor=_GUESS_FACTOR, evidence=fact_ids(facts))
    guess.adjustments, guess.kind = [halved], _kind_of_symptom(symptoms[0])
    guess.cap_confidence(Confidence.LOW)
    ranking.candidates[name] = guess
    ranking.note(rule, name, (fact.service for fact in facts), facts)


# Services that broke together, where nothing says who calls whom


def _pick_origin(ranking: Ranking, known: CallGraph) -> None:
    """With no call graph, rank first the service that alone shows a cause, or that broke first."""
    group = [candidate for candidate in ranking.unexplained() if candidate.symptoms]
    if len(group) < 2 or any(candidate.service in known for candidate in group) or group[0].kind:
        return
    if not (picked := _origin_among(group)) or not ranking.inputs.applies(picked[0]):
        return
    rule, origin, anomaly = picked
    others, best = [candidate for candidate in group if candidate is not origin], group[0].score
    facts = [anomaly.fact, *(candidate.symptoms[0].fact for candidate in others)]
    origin.rescore(best, rule, facts)
    origin.harm = max(origin.harm, group[0].harm)
    for candidate in others:
        candidate.rescore(min(candidate.score, RUNNER_UP_FACTOR * best), rule, facts)
    if rule is not Rule.CAUSE_OVER_SYMPTOM:
        origin.cap_confidence(Confidence.MEDIUM)
    ranking.note(rule, origin.service, (candidate.service for candidate in others), facts)


def _origin_among(group: list[Candidate]) -> tuple[Rule, Candidate, Anomaly] | None:
    if with_cause := [peer for peer in group if peer.causes and not _was_busy_waiting(peer, group)]:
        [origin, *others] = with_cause
        in_time = origin.onset <= group[0].onset + BLUR_SECONDS
        return (
            (Rule.CAUSE_OVER_SYMPTOM, origin, origin.causes[0]) if in_time and not others else None
        )
    first, second = sorted(group, key=lambda candidate: candidate.onset)[:2]
    blur = max(BLUR_SECONDS, *(anomaly.fact.blur for anomaly in first.anomalies))
    if second.onset - first.onset > blur and _could_spread(first, group[0]):
        return Rule.EARLIEST, first, first.symptoms[0]
    return None


def _was_busy_waiting(candidate: Candidate, group: list[Candidate]) -> bool:
    """Return whether a candidate's CPU, memory or pool use may come from waiting for another."""
    symptom = candidate.symptoms[0]
    steeper = (
        other
        for member in group
        for other in member.symptoms
        if other.signal is symptom.signal
        and _steepness(other) >= _MIN_STEEPER_RATIO * _steepness(symptom)
    )
    # If it had waited for the other, its own rise would include much of the other's.
    return candidate.causes[0].severity < symptom.severity and any(
        explains(anomaly, symptom)
        and rise_of(symptom.fact) >= NOTABLE_SHARE * rise_of(anomaly.fact)
        for anomaly in steeper
    )


def _could_spread(origin: Candidate, worst: Candidate) -> bool:
    symptoms = (anomaly for anomaly in origin.anomalies if anomaly.signal in SYMPTOMS)
    return origin is worst or any(explains(a, b) for a in symptoms for b in worst.anomalies)


def _steepness(anomaly: Anomaly) -> float:
    before, during = anomaly.fact.before or 0.0, anomaly.fact.during or 0.0
    # Error rates start from about nothing, so that their ratio is noise.
    return during - before if anomaly.signal is Signal.ERRORS or not before else during / before
