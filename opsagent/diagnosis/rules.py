"""Rules that find an origin which its own telemetry does not show, or which no graph leads to."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, NOTABLE, RELATED_SECONDS, RUNNER_UP_FACTOR
from opsagent.diagnosis.attribute import explains, rise_of
from opsagent.diagnosis.graph import CallGraph, FailedCall
from opsagent.diagnosis.ranking import Candidate, Ranking, ids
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
_SERVING = (Signal.TRAFFIC, Signal.LATENCY, Signal.OWN_TIME)
_GUESS_FACTOR = 0.5
_MAX_GUESSES = 2  # with more unseen callees, naming one says nothing
_STEEPER = 1.25  # more than noise could make it


def apply_rules(
    ranking: Ranking, calls: Sequence[FailedCall], known: CallGraph, triggers: Triggers
) -> None:
    """`known` is the call graph without the calls that error lines name."""
    applies = ranking.inputs.applies
    _follow_failed_calls(ranking, calls, triggers)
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


class _FailedCallLine(NamedTuple):
    caller: Candidate
    line: Anomaly
    failure: Kind


def _follow_failed_calls(ranking: Ranking, calls: Sequence[FailedCall], triggers: Triggers) -> None:
    complaints: defaultdict[str, list[_FailedCallLine]] = defaultdict(list)
    for fact, callee, failure in calls:
        caller = ranking.candidates.get(fact.service)
        line = next((one for one in caller.anomalies if one.fact is fact), None) if caller else None
        # A starved caller times out by itself.
        if caller and line and _tells_its_trouble(line, caller) and not caller.has_own_cause:
            complaints[callee].append(_FailedCallLine(caller, line, failure))
    # From the front end down, so that each hands on the blame that it was given.
    for callee in sorted(complaints, key=lambda name: (-len(ranking.graph.below(name)), name)):
        below = ranking.graph.below(callee)
        own = [one for one in complaints[callee] if one.caller.service not in below]
        if len({one.caller.service for one in own}) == 1:
            own = [one for one in own if not _may_be_its_own_fault(one, callee, ranking, triggers)]
        if own:
            _judge_callee(ranking, callee, own)


def _tells_its_trouble(line: Anomaly, caller: Candidate) -> bool:
    """A rare complaint about a side call does not explain a flood of other errors."""
    rates = [one.fact.during or 0 for one in caller.anomalies if one.fact.pattern]
    loud = (line.fact.during or 0) >= NOTABLE * max(rates)
    weighty = line.severity >= NOTABLE**2 * caller.anomalies[0].severity
    return loud and weighty and abs(line.span.start - caller.onset) <= RELATED_SECONDS


def _may_be_its_own_fault(
    complaint: _FailedCallLine, callee: str, ranking: Ranking, triggers: Triggers
) -> bool:
    """A trust store may be stale, and a bad release may call the wrong port."""
    caller, line, failure = complaint
    if failure is Kind.CERTIFICATE:
        return True
    if callee in ranking.candidates:
        return False
    other_causes = (one for one in caller.causes if one is not line)
    earlier = any(one.span.start < line.span.start - BLUR_SECONDS for one in other_causes)
    return earlier or bool(triggers.just_released(caller.service, caller.onset))


def _judge_callee(ranking: Ranking, callee: str, complaints: list[_FailedCallLine]) -> None:
    callers = list(dict.fromkeys(one.caller for one in complaints))
    names, lines = [one.service for one in callers], [one.line for one in complaints]
    facts, inputs = [line.fact for line in lines], ranking.inputs
    failure = max(complaints, key=lambda one: one.line.severity).failure
    own = ranking.candidates.get(callee)
    troubled = own and any(one.coincides(line) for one in own.anomalies for line in lines)
    if own and troubled and failure is not Kind.CERTIFICATE:
        # Its own trouble must be of a size with theirs, or be of a kind that fails calls.
        sizeable = own.harm >= NOTABLE**2 * max(one.harm for one in callers)
        origin, rule = ranking.origin_of(callee) or own, Rule.NAMED_AND_TROUBLED
        fits = (own.symptoms or own.causes) and sizeable and origin.service not in names
        if fits and inputs.applies(rule):
            ranking.blame(origin.service, callers, rule, facts)
            ranking.note(rule, callee, names, [*facts, own.anomalies[0].fact])
        return
    signals = [Signal(name) for name in failure.cause.callee.signals]
    looks_well = inputs.facts(callee, *signals) if signals else []
    if (looks_well and len(callers) == 1) or not inputs.applies(Rule.NAMED_BY_CALLERS):
        return
    # Where it serves what reaches it, the way to it is in doubt, and so are its callers.
    left = RUNNER_UP_FACTOR if looks_well else thresholds.VICTIM_FACTOR
    origin = ranking.blame(callee, callers, Rule.NAMED_BY_CALLERS, facts, lines, left)
    origin.kind, origin.cited = Kind.NETWORK if looks_well else failure, tuple(facts)
    if looks_well or len(callers) == 1:
        origin.limit(Confidence.MEDIUM)
    ranking.note(Rule.NAMED_BY_CALLERS, callee, names, facts)


# One cause for several services


def _blame_shared_callee(ranking: Ranking) -> bool:
    victims = [one for one in ranking.broke_together() if not _lies_within(one)]
    callees = sorted({name for one in victims for name in ranking.graph.callees(one.service)})
    shared = {
        name: callers
        for name in callees
        if len(callers := _hurt_callers(ranking, name, victims)) > 1 and victims[0] in callers
        if _showed_a_cause(ranking, name, callers[0]) or _is_unseen(ranking, name, callers[0])
    }
    if not shared:
        return False
    merit = {n: (_showed_a_cause(ranking, n, them[0]), len(them)) for n, them in shared.items()}
    best, *rivals = [name for name in shared if merit[name] == max(merit.values())]
    callers, seen = shared[best], merit[best][0]
    felt = [one.symptoms[0] for one in callers]
    facts = [one.fact for one in felt]
    origin = ranking.blame(best, callers, Rule.SHARED_CALLEE, facts, () if seen else felt)
    if not seen:
        origin.kind = _kind_of_symptom(felt[0])
        origin.limit(Confidence.LOW if rivals else Confidence.MEDIUM)
    names = (one.service for one in callers)
    ranking.note(Rule.SHARED_CALLEE, best, names, [origin.anomalies[0].fact, *facts])
    for name in (name for name in rivals[: _MAX_GUESSES - 1] if name not in ranking.candidates):
        _guess(ranking, name, origin.score, felt)
    return True


def _lies_within(one: Candidate) -> bool:
    """Waiting for a callee fills a pool or a queue. It explains no other cause."""
    own_time = any(anomaly.signal is Signal.OWN_TIME for anomaly in one.anomalies)
    return own_time or not all(kind.cause.backpressure for kind in one.kinds)


def _hurt_callers(ranking: Ranking, callee: str, victims: list[Candidate]) -> list[Candidate]:
    """None where as many of its callers were fine."""
    callers = ranking.graph.callers(callee)
    hurt = [one for one in victims if one.service in callers]
    calm = [n for n in callers - ranking.candidates.keys() if ranking.inputs.facts(n, *SYMPTOMS)]
    return hurt if len(hurt) > len(calm) else []


def _showed_a_cause(ranking: Ranking, name: str, victim: Candidate) -> bool:
    own = ranking.candidates.get(name)
    if not (own and own.causes and own.came_before(victim)):
        return False
    # Where it is seen to answer as usual, its load hurt nobody.
    return bool(own.symptoms) or _is_unseen(ranking, name, victim)


def _is_unseen(ranking: Ranking, name: str, victim: Candidate) -> bool:
    """Whether nothing would show it, if it had the trouble that the victim has."""
    facts = ranking.inputs.facts
    if any(not (fact.before or fact.during) for fact in facts(name, Signal.TRAFFIC)):
        return True  # with no request completed, an error rate of zero says nothing
    felt = victim.symptoms[0].signal
    return not facts(name, *_SHOWS_SYMPTOM.get(felt, (Signal.ERRORS, Signal.LOG_ERRORS)))


def _kind_of_symptom(symptom: Anomaly) -> Kind:
    return Kind.LATENCY if symptom.signal is Signal.LATENCY else Kind.ERRORS


def _gather_filling_pools(ranking: Ranking) -> None:
    """Only some of a store's clients may be seen to call it, though all their pools fill."""
    if not (unexplained := ranking.unexplained()):
        return
    top, *others = unexplained
    callers = ranking.graph.callers(top.service) & {*top.affects} & ranking.candidates.keys()
    for caller in (ranking.candidates[name] for name in sorted(callers)):
        pooled = (one for one in others if one.kinds == caller.kinds == {Kind.CONNECTION_POOL})
        if alike := [one for one in pooled if one.began_with(caller)]:
            facts = [one.causes[0].fact for one in (caller, *alike)]
            ranking.blame(top.service, alike, Rule.POOLS_FILL_TOGETHER, facts)
            top.limit(Confidence.MEDIUM)
            names = (one.service for one in alike)
            ranking.note(Rule.POOLS_FILL_TOGETHER, top.service, names, facts)
            return


def saturated_machines(evidence: Sequence[Evidence]) -> list[Evidence]:
    """What ran out in those that serve no requests. Cores or bytes may be any batch job's."""
    serving = {fact.service for fact in evidence if fact.signal in _SERVING}
    return [
        fact
        for fact in evidence
        if fact.abnormal and fact.signal in _RESOURCES and fact.unit in (Unit.RATIO, Unit.COUNT)
        if fact.service not in serving
    ]


def _blame_node(ranking: Ranking) -> bool:
    saturated = saturated_machines(ranking.inputs.evidence)
    machines = {fact.service for fact in saturated if fact.service not in ranking.graph}
    hurt = ranking.broke_together(but=machines)
    for node in (one for one in ranking.ranked() if one.service in machines):
        placed = {
            fact.service: fact
            for one in hurt
            for fact in ranking.inputs.facts(one.service)
            if fact.subtype is Subtype.PLACEMENT and fact.labels.get("node") == node.service
        }
        elsewhere = {name for name, fact in placed.items() if not fact.during}
        victims = [one for one in hurt if node.came_before(one) and one.service not in elsewhere]
        if len(victims) < 2:
            continue
        proof = [placed[one.service] for one in victims if one.service in placed]
        facts = [node.anomalies[0].fact, *(one.symptoms[0].fact for one in victims), *proof]
        ranking.blame(node.service, victims, Rule.SHARED_NODE, facts)
        if len(proof) < len(victims):
            node.limit(Confidence.MEDIUM)
        ranking.note(Rule.SHARED_NODE, node.service, (one.service for one in victims), facts)
        return True
    return False


# A callee that nothing clears


def _guess_unseen_callees(ranking: Ranking, known: CallGraph) -> None:
    """Where all else that the best candidate calls is fine, what cannot be seen is worth a look."""
    for top in ranking.ranked()[:1]:
        if top.kind or not top.symptoms or _lies_within(top) or top.causes:
            return
        callees = sorted(known.callees(top.service))
        unseen = [name for name in callees if _is_unseen(ranking, name, top)]
        if len(unseen) > _MAX_GUESSES:  # bytes still flow where no request completes
            unseen = [name for name in unseen if any(f.rose for f in ranking.inputs.facts(name))]
        hurt = [ranking.candidates[name] for name in callees if name in ranking.candidates]
        if len(unseen) > _MAX_GUESSES or any(one.harm >= _GUESS_FACTOR * top.harm for one in hurt):
            return
        # Trouble that was measured, and that nothing explains, comes before any guess.
        least = min(one.score for one in ranking.ranked()[:3] if one.service not in top.affects)
        for name in (name for name in unseen if name not in ranking.candidates):
            _guess(ranking, name, least, top.symptoms[:1])


def _guess(ranking: Ranking, name: str, rival_score: float, felt: list[Anomaly]) -> None:
    facts = [one.fact for one in felt]
    guess = Candidate(name, felt, rival_score, 0.0, _GUESS_FACTOR * rival_score)
    halved = Adjustment(rule=Rule.UNSEEN_CALLEE.value, factor=_GUESS_FACTOR, evidence=ids(facts))
    guess.adjustments, guess.kind, guess.max_confidence = (
        [halved],
        _kind_of_symptom(felt[0]),
        Confidence.LOW,
    )
    ranking.candidates[name] = guess
    ranking.note(Rule.UNSEEN_CALLEE, name, (fact.service for fact in facts), facts)


# Services that broke together, where nothing says who calls whom


def _pick_origin(ranking: Ranking, known: CallGraph) -> None:
    group = [one for one in ranking.unexplained() if one.symptoms]
    if len(group) < 2 or any(one.service in known for one in group) or group[0].kind:
        return
    if not (picked := _origin_among(group)) or not ranking.inputs.applies(picked[0]):
        return
    rule, origin, anomaly = picked
    others, best = [one for one in group if one is not origin], group[0].score
    facts = [anomaly.fact, *(one.symptoms[0].fact for one in others)]
    origin.rescore(best, rule, facts)
    origin.harm = max(origin.harm, group[0].harm)
    for one in others:
        one.rescore(min(one.score, RUNNER_UP_FACTOR * best), rule, facts)
    if rule is not Rule.CAUSE_OVER_SYMPTOM:
        origin.limit(Confidence.MEDIUM)
    ranking.note(rule, origin.service, (one.service for one in others), facts)


def _origin_among(group: list[Candidate]) -> tuple[Rule, Candidate, Anomaly] | None:
    if with_cause := [one for one in group if one.causes and not _was_busy_waiting(one, group)]:
        [origin, *others] = with_cause
        in_time = origin.onset <= group[0].onset + BLUR_SECONDS
        return (
            (Rule.CAUSE_OVER_SYMPTOM, origin, origin.causes[0]) if in_time and not others else None
        )
    first, second = sorted(group, key=lambda one: one.onset)[:2]
    blur = max(BLUR_SECONDS, *(one.fact.blur for one in first.anomalies))
    if second.onset - first.onset > blur and _could_spread(first, group[0]):
        return Rule.EARLIEST, first, first.symptoms[0]
    return None


def _was_busy_waiting(candidate: Candidate, group: list[Candidate]) -> bool:
    """Requests that pile up cost some CPU, memory and connections too."""
    felt = candidate.symptoms[0]
    steeper = (
        other
        for one in group
        for other in one.symptoms
        if other.signal is felt.signal and _steepness(other) >= _STEEPER * _steepness(felt)
    )
    # Had it waited for the other, much of that rise would be in its own.
    return candidate.causes[0].severity < felt.severity and any(
        explains(one, felt) and rise_of(felt.fact) >= NOTABLE * rise_of(one.fact) for one in steeper
    )


def _could_spread(origin: Candidate, worst: Candidate) -> bool:
    own = (one for one in origin.anomalies if one.signal in SYMPTOMS)
    return origin is worst or any(explains(a, b) for a in own for b in worst.anomalies)


def _steepness(one: Anomaly) -> float:
    before, during = one.fact.before or 0.0, one.fact.during or 0.0
    # Error rates start from about nothing, so that their ratio is noise.
    return during - before if one.signal is Signal.ERRORS or not before else during / before
