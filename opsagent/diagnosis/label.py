"""Turns ranked candidates into suspects, each with a kind, onset, end, trigger and confidence."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, NOTABLE_SHARE, RELATED_SECONDS
from opsagent.diagnosis.attribute import explains
from opsagent.diagnosis.calls import failure_of_call
from opsagent.diagnosis.causes import is_oom_kill, kind_in_notice, kind_shown_by, symptom_shown_by
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.ranking import Candidate, Ranking, fact_ids
from opsagent.diagnosis.severity import Anomaly, is_failure
from opsagent.diagnosis.triggers import ROLLOUTS, Triggers
from opsagent.domain.diagnosis import Confidence, Kind, Rule, Suspect
from opsagent.domain.evidence import Evidence
from opsagent.domain.products import Role
from opsagent.domain.signals import LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal, Subtype

MAX_SUSPECTS = 5
_UNSEEN = (Subtype.SERVER_DOWN, Subtype.EXPORTER_DOWN, Subtype.METRICS_STOPPED)
_OVERLOAD_SIGNALS = (Signal.CPU, Signal.LATENCY, Signal.OWN_TIME)
# These may stay high after the harm is over: a heap keeps its size, and CPU works off a backlog.
_LINGERING_SIGNALS = (Signal.MEMORY, Signal.CPU)


def label_suspects(
    group: Sequence[Candidate], ranking: Ranking, triggers: Triggers, established: bool
) -> tuple[Suspect, ...]:
    """Return one incident's best candidates as suspects. Confidence is low unless `established`."""
    suspects: list[Suspect] = []
    inputs = ranking.inputs
    for candidate in group[:MAX_SUSPECTS]:
        abnormal = [fact for fact in inputs.facts(candidate.service) if fact.abnormal]
        abnormal = [fact for fact in abnormal if fact.growth or _is_during(fact, candidate, inputs)]
        kind, deciding = _kind_of(candidate, abnormal, inputs)
        facts = [*deciding, *(anomaly.fact for anomaly in candidate.anomalies)]
        facts += [fact for fact in abnormal if fact.signal is Signal.EXCEPTIONS]
        onset = deciding[0].onset if deciding[0].growth else None
        onset = onset or (candidate.onset if candidate.is_dated else None)
        # A victim's trouble is explained already, whatever else it calls.
        victim = any(candidate.service in earlier.affects for earlier in suspects)
        trigger = triggers.of(candidate.service, onset, kind) if onset and not victim else None
        rollout = trigger if trigger and trigger.change.kind in ROLLOUTS else None
        released = rollout and rollout.fact.service == candidate.service
        kind = kind if deciding[0].fault else candidate.kind or kind
        product = inputs.components.product(candidate.service)
        rival = max((other.score for other in group if other is not candidate), default=0.0)
        if not released and _may_be_failed_by_a_datastore(candidate, inputs):
            candidate.cap_confidence(Confidence.MEDIUM)
        suspects.append(
            Suspect(
                service=candidate.service,
                labels={} if candidate.is_seen_only_by_callers else _agreed_labels(facts),
                role=inputs.components.role(candidate.service),
                product=product.name if product else None,
                kind=Kind.CHANGE if released and kind.cause.symptom else kind,
                trigger=trigger.fact.id if trigger else None,
                confidence=_confidence(candidate, rival, inputs) if established else Confidence.LOW,
                onset=onset,
                ended=None if _outlasts_its_lines(candidate, ranking) else _end_of(candidate),
                evidence=fact_ids(
                    [*facts, *candidate.cited] if facts[0].fault else [*candidate.cited, *facts]
                ),
                affects=candidate.affects,
                path=_path_to(candidate, ranking),
                measured=bool(inputs.facts(candidate.service)),
                severity=round(candidate.severity, 3),
                score=round(candidate.score, 3),
                adjustments=tuple(candidate.adjustments),
            )
        )
    return tuple(suspects)


def _is_during(fact: Evidence, candidate: Candidate, inputs: Inputs) -> bool:
    """Return whether a fact overlaps a candidate's trouble or ended shortly before it.

    A surge that began much earlier counts, as it can take a while to use up a service's headroom.
    """
    end = max(anomaly.span.end for anomaly in candidate.anomalies)
    ended = fact.ended or inputs.scope.end
    return (fact.onset or 0) <= end + BLUR_SECONDS and ended >= candidate.onset - RELATED_SECONDS


def _kind_of(
    candidate: Candidate, abnormal: list[Evidence], inputs: Inputs
) -> tuple[Kind, list[Evidence]]:
    """Return a candidate's kind and the facts that decide it, with a slow climb first."""
    stated = candidate.fault or candidate.anomalies[0].fact
    if stated.fault:
        return Kind.named(stated.fault.kind), [stated]
    kind, deciding = _strongest_cause(candidate, inputs)
    surges = [
        fact
        for fact in abnormal
        if fact.signal is Signal.TRAFFIC and fact.rose and inputs.applies(Rule.SURGE)
        if -3 * RELATED_SECONDS <= (fact.onset or 0) - candidate.onset <= BLUR_SECONDS
    ]
    doubled = any((fact.during or 0) >= 2 * (fact.before or 0) for fact in surges)
    strained = kind is Kind.ERRORS and any(fact.signal in _OVERLOAD_SIGNALS for fact in abnormal)
    # Some kinds too often have other causes for a mild rise in traffic to explain them.
    enough = doubled if kind.cause.surge == "doubled" else kind.cause.surge == "any"
    if surges and (enough or strained):
        return Kind.TRAFFIC, [*surges, *deciding]
    # A crash that follows running out of memory is reported as `memory`.
    memory = [fact for fact in abnormal if kind_shown_by(fact) is Kind.MEMORY]
    ran_out = [fact for fact in memory if fact.growth or fact.pattern or is_oom_kill(fact)]
    if kind is Kind.CRASH and ran_out:
        kind, deciding = Kind.MEMORY, [*ran_out, *deciding]
    climbs = [fact for fact in abnormal if fact.growth and kind_shown_by(fact) is kind]
    return kind, [*climbs, *deciding]


def _strongest_cause(candidate: Candidate, inputs: Inputs) -> tuple[Kind, list[Evidence]]:
    """Return the most severe cause that is notable or was logged at the onset, else the symptom."""
    by_kind: defaultdict[Kind, list[Anomaly]] = defaultdict(list)
    for anomaly in candidate.anomalies:
        at_onset = abs(anomaly.span.start - candidate.onset) <= BLUR_SECONDS
        counts = (anomaly.fact.pattern and at_onset) or anomaly in candidate.strongest(
            NOTABLE_SHARE
        )
        if counts and (kind := kind_shown_by(anomaly.fact)):
            by_kind[kind].append(anomaly)
    _fold_effects_into_causes(by_kind)
    # Connections that are taken by blocked statements are not freed by ending the idle ones.
    if piled_up := [a for a in by_kind.get(Kind.QUEUE_LAG, ()) if _took_connections(a, by_kind)]:
        return Kind.QUEUE_LAG, [anomaly.fact for anomaly in piled_up]
    if by_kind:
        kind = max(by_kind, key=lambda key: sum(anomaly.severity for anomaly in by_kind[key]))
        return kind, [anomaly.fact for anomaly in by_kind[kind]]
    # A datastore's errors beside slow statements are mostly those statements timing out.
    slow = (a for a in candidate.anomalies if a.fact.subtype is Subtype.SLOW_STATEMENTS)
    fact = next(slow, candidate.anomalies[0]).fact
    # Fewer outgoing calls, while its callers' requests fail, mean that it fails partway.
    caller_errors = (f for name in candidate.affects for f in inputs.facts(name, Signal.ERRORS))
    if fact.signal is Signal.CALLS and not fact.rose and any(f.abnormal for f in caller_errors):
        return Kind.ERRORS, [fact]
    return symptom_shown_by(fact), [fact]


def _fold_effects_into_causes(by_kind: defaultdict[Kind, list[Anomaly]]) -> None:
    if any(is_oom_kill(anomaly.fact) for anomaly in by_kind.get(Kind.MEMORY, ())):
        by_kind[Kind.MEMORY] += by_kind.pop(Kind.CRASH, [])
    # A datastore that is full or blocked turns its exporter away too.
    unseen = all(anomaly.fact.subtype in _UNSEEN for anomaly in by_kind.get(Kind.CRASH, ()))
    if unseen and (
        blocking := [kind for kind in (Kind.CONNECTION_POOL, Kind.LOCK) if kind in by_kind]
    ):
        by_kind[blocking[0]] += by_kind.pop(Kind.CRASH, [])
    if Kind.LOCK in by_kind and not all(anomaly.doubt for anomaly in by_kind[Kind.LOCK]):
        for effect in (Kind.CONNECTION_POOL, Kind.QUEUE_LAG):  # waiting sessions pile up
            by_kind[Kind.LOCK] += by_kind.pop(effect, [])
    if Kind.CPU in by_kind:  # a starved process is slow to read its sockets
        by_kind[Kind.CPU] += by_kind.pop(Kind.NETWORK, [])


def _took_connections(work: Anomaly, by_kind: Mapping[Kind, list[Anomaly]]) -> bool:
    """Return whether a server's blocked work had piled up by the time it ran out of connections."""
    full = by_kind.get(Kind.CONNECTION_POOL, [])
    of_server = any(a.fact.subtype in (Subtype.SERVER_CONNECTIONS, *_UNSEEN) for a in full)
    is_first = all(work.span.start <= anomaly.span.start for anomaly in full)
    return work.fact.subtype is Subtype.BLOCKED_WORK and of_server and is_first


def _outlasts_its_lines(candidate: Candidate, ranking: Ranking) -> bool:
    """Return whether victims still suffer from a cause that is logged only as it begins."""
    lines = [anomaly.fact.pattern for anomaly in candidate.causes]
    victims = filter(None, map(ranking.candidates.get, candidate.affects))
    notices = bool(lines) and all(line and kind_in_notice(line.template) for line in lines)
    return notices and any(not _end_of(victim) for victim in victims)


def _end_of(candidate: Candidate) -> float | None:
    """Return when the symptoms ended, or None if they or something as severe still go on."""
    if candidate.fault:
        return candidate.fault.ended
    main = candidate.strongest(0.5)
    symptoms = [anomaly for anomaly in candidate.anomalies if anomaly.signal in SYMPTOMS]
    symptoms = [anomaly for anomaly in symptoms if anomaly.severity >= symptoms[0].severity / 2]
    ongoing = [anomaly for anomaly in main if not anomaly.fact.ended]
    recovered = symptoms and all(anomaly.fact.ended for anomaly in symptoms)
    if recovered and (symptoms[0] in main or not ongoing):
        lesser = (
            not other.fact.growth
            and (other.signal in _LINGERING_SIGNALS or other.severity < symptoms[0].severity)
            for other in ongoing
        )
        return max(anomaly.span.end for anomaly in symptoms) if all(lesser) else None
    return None if ongoing else max(anomaly.span.end for anomaly in main)


def _agreed_labels(facts: list[Evidence]) -> dict[str, str]:
    """Return the labels that have only one value in the facts: two bad pods name no pod."""
    values = defaultdict(set)
    for fact in facts:
        for key, value in fact.labels.items():
            values[key].add(value)
    return {key: next(iter(seen)) for key, seen in values.items() if len(seen) == 1}


def _confidence(candidate: Candidate, rival: float, inputs: Inputs) -> Confidence:
    strong = candidate.harm >= thresholds.INCIDENT and candidate.score >= thresholds.DOUBT
    # With no onset, nothing shows that its callees were calm while it changed.
    clear = candidate.score >= thresholds.CLEAR_LEAD * rival and candidate.is_dated
    severe = candidate.harm >= thresholds.HIGH_CONFIDENCE_SEVERITY
    if strong and clear and severe and not _may_lie_elsewhere(candidate, inputs):
        confidence = Confidence.HIGH
    else:
        leads = strong and candidate.score >= thresholds.LEAD * rival
        confidence = Confidence.MEDIUM if leads else Confidence.LOW
    return min(confidence, candidate.max_confidence, key=list(Confidence).index)


def _may_lie_elsewhere(candidate: Candidate, inputs: Inputs) -> bool:
    lines = all(anomaly.signal in LOG_SIGNALS for anomaly in candidate.anomalies)
    if lines and not (candidate.causes or candidate.kind) and inputs.applies(Rule.LOGS_ALONE):
        return True  # a victim logs errors just as an origin does
    return _points_to_callee(candidate, inputs) or any(
        gap.blind and not gap.services for gap in inputs.gaps if gap.signal is None
    )


def _may_be_failed_by_a_datastore(candidate: Candidate, inputs: Inputs) -> bool:
    """Return whether only its requests show trouble, and it may call a datastore.

    A datastore can refuse or stall one client, as at a role's limit, with no mark in its metrics.
    """
    components, service = inputs.components, candidate.service
    is_explained = candidate.causes or candidate.kind or candidate.fault
    is_seen_inside = any(a.fact.pattern or a.signal in LOCALISED for a in candidate.anomalies)
    if is_explained or is_seen_inside or components.role(service) is not Role.APPLICATION:
        return False
    return inputs.applies(Rule.POINTS_TO_CALLEE) and any(
        store in inputs.graph.callees(service)
        or (not inputs.graph.callers(store) and components.may_call(service, store))
        for store in inputs.services
        if components.role(store) is Role.DATASTORE
    )


def _points_to_callee(candidate: Candidate, inputs: Inputs) -> bool:
    """Return whether a candidate's evidence shows that its outgoing calls failed or were slow."""
    exempt = candidate.is_seen_only_by_callers or candidate.has_own_cause
    exempt = exempt or inputs.components.role(candidate.service) is Role.DATASTORE
    if exempt or not inputs.applies(Rule.POINTS_TO_CALLEE):
        return False
    abnormal = (fact for fact in inputs.facts(candidate.service) if fact.abnormal)
    for fact in (fact for fact in abnormal if _is_during(fact, candidate, inputs)):
        line = fact.pattern
        if fact.signal in (Signal.PEER_TIME, Signal.CLIENT_LATENCY):
            return True
        if line and is_failure(line) and failure_of_call(line.text):
            return True
    return False


def _path_to(origin: Candidate, ranking: Ranking) -> tuple[str, ...]:
    hurt = {
        other.service: other.harm
        for other in ranking.candidates.values()
        if other.service in origin.affects
        or (other.harm and any(explains(a, b) for a in origin.anomalies for b in other.anomalies))
    }
    return ranking.graph.path_to(origin.service, hurt, ranking.inputs.scope.services)
