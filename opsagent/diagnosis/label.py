"""The last stage: each suspect's kind, onset, end, trigger and confidence."""

from collections import defaultdict
from collections.abc import Sequence

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, NOTABLE, RELATED_SECONDS
from opsagent.diagnosis.attribute import explains
from opsagent.diagnosis.causes import is_oom_kill, kind_shown_by, symptom_shown_by
from opsagent.diagnosis.graph import failure_of_call
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.ranking import Candidate, Ranking, ids
from opsagent.diagnosis.severity import Anomaly, is_failure
from opsagent.diagnosis.triggers import ROLLOUTS, Triggers
from opsagent.domain.diagnosis import Confidence, Kind, Rule, Suspect
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import LOG_SIGNALS, SYMPTOMS, Signal

MAX_SUSPECTS = 5
_STRAIN = (Signal.CPU, Signal.LATENCY, Signal.OWN_TIME)
# These may stay up after the harm is over: a heap keeps its size, and a backlog is worked off.
_LINGERING = (Signal.MEMORY, Signal.CPU)


def label(
    group: Sequence[Candidate], ranking: Ranking, triggers: Triggers, established: bool
) -> tuple[Suspect, ...]:
    """The best of one incident's candidates. Unless it is `established`, all are guesses."""
    suspects: list[Suspect] = []
    inputs = ranking.inputs
    for one in group[:MAX_SUSPECTS]:
        own = [fact for fact in inputs.facts(one.service) if fact.abnormal]
        own = [fact for fact in own if fact.growth or _is_during(fact, one, inputs)]
        kind, deciding = _kind_of(one, own, inputs)
        facts = [*deciding, *(anomaly.fact for anomaly in one.anomalies)]
        facts += [fact for fact in own if fact.signal is Signal.EXCEPTIONS]
        onset = deciding[0].onset if deciding[0].growth else None
        onset = onset or (one.onset if one.is_dated else None)
        # A victim's trouble is explained already, whatever else it calls.
        victim = any(one.service in earlier.affects for earlier in suspects)
        trigger = triggers.of(one.service, onset, kind) if onset and not victim else None
        released = (
            trigger and trigger.fact.service == one.service and trigger.change.kind in ROLLOUTS
        )
        rival = max((other.score for other in group if other is not one), default=0.0)
        suspects.append(
            Suspect(
                service=one.service,
                labels={} if one.is_seen_only_by_callers else _agreed_labels(facts),
                kind=Kind.CHANGE if released and kind.cause.symptom else one.kind or kind,
                trigger=trigger.fact.id if trigger else None,
                confidence=_confidence(one, rival, inputs) if established else Confidence.LOW,
                onset=onset,
                ended=_end_of(one),
                evidence=ids([*one.cited, *facts]),
                affects=one.affects,
                path=_path_to(one, ranking),
                measured=bool(inputs.facts(one.service)),
                severity=round(one.severity, 3),
                score=round(one.score, 3),
                adjustments=tuple(one.adjustments),
            )
        )
    return tuple(suspects)


def _is_during(fact: Evidence, one: Candidate, inputs: Inputs) -> bool:
    """A surge may take a while to use up a service's headroom, and has then not ended."""
    end = max(anomaly.span.end for anomaly in one.anomalies)
    ended = fact.ended or inputs.scope.end
    return (fact.onset or 0) <= end + BLUR_SECONDS and ended >= one.onset - RELATED_SECONDS


def _kind_of(one: Candidate, own: list[Evidence], inputs: Inputs) -> tuple[Kind, list[Evidence]]:
    """And the facts that decide it, a slow climb first."""
    kind, deciding = _strongest_cause(one, inputs)
    surges = [
        fact
        for fact in own
        if fact.signal is Signal.TRAFFIC and fact.rose and inputs.applies(Rule.SURGE)
        if -3 * RELATED_SECONDS <= (fact.onset or 0) - one.onset <= BLUR_SECONDS
    ]
    doubled = any((fact.during or 0) >= 2 * (fact.before or 0) for fact in surges)
    strained = kind is Kind.ERRORS and any(fact.signal in _STRAIN for fact in own)
    # Some kinds too often have other causes for a mild rise in traffic to explain them.
    enough = doubled if kind.cause.surge == "doubled" else kind.cause.surge == "any"
    if surges and (enough or strained):
        return Kind.TRAFFIC, [*surges, *deciding]
    # A process that ran out of memory did not just crash.
    memory = [fact for fact in own if kind_shown_by(fact) is Kind.MEMORY]
    ran_out = [fact for fact in memory if fact.growth or fact.pattern or is_oom_kill(fact)]
    if kind is Kind.CRASH and ran_out:
        kind, deciding = Kind.MEMORY, [*ran_out, *deciding]
    return kind, [*(fact for fact in own if fact.growth and kind_shown_by(fact) is kind), *deciding]


def _strongest_cause(one: Candidate, inputs: Inputs) -> tuple[Kind, list[Evidence]]:
    """A cause must be weighty, or be logged right at the onset."""
    by_kind: defaultdict[Kind, list[Anomaly]] = defaultdict(list)
    for anomaly in one.anomalies:
        said_so = anomaly.fact.pattern and abs(anomaly.span.start - one.onset) <= BLUR_SECONDS
        if (kind := kind_shown_by(anomaly.fact)) and (said_so or anomaly in one.weighing(NOTABLE)):
            by_kind[kind].append(anomaly)
    if any(is_oom_kill(anomaly.fact) for anomaly in by_kind.get(Kind.MEMORY, ())):
        by_kind[Kind.MEMORY] += by_kind.pop(Kind.CRASH, [])
    if Kind.CPU in by_kind:  # a starved process is slow to read its sockets
        by_kind[Kind.CPU] += by_kind.pop(Kind.NETWORK, [])
    if by_kind:
        kind = max(by_kind, key=lambda key: sum(anomaly.severity for anomaly in by_kind[key]))
        return kind, [anomaly.fact for anomaly in by_kind[kind]]
    fact = one.anomalies[0].fact
    # Work that is cut short, while its callers' requests fail, has failed.
    failing = any(f.abnormal for name in one.affects for f in inputs.facts(name, Signal.ERRORS))
    if fact.signal is Signal.CALLS and not fact.rose and failing:
        return Kind.ERRORS, [fact]
    return symptom_shown_by(fact), [fact]


def _end_of(one: Candidate) -> float | None:
    """It is over when callers no longer feel it, unless something as grave goes on."""
    main = one.weighing(0.5)
    felt = [anomaly for anomaly in one.anomalies if anomaly.signal in SYMPTOMS]
    felt = [anomaly for anomaly in felt if anomaly.severity >= felt[0].severity / 2]
    going_on = [anomaly for anomaly in main if not anomaly.fact.ended]
    if felt and all(anomaly.fact.ended for anomaly in felt) and (felt[0] in main or not going_on):
        lesser = (
            not other.fact.growth
            and (other.signal in _LINGERING or other.severity < felt[0].severity)
            for other in going_on
        )
        return max(anomaly.span.end for anomaly in felt) if all(lesser) else None
    return None if going_on else max(anomaly.span.end for anomaly in main)


def _agreed_labels(facts: list[Evidence]) -> dict[str, str]:
    """Two bad pods are not one."""
    values = defaultdict(set)
    for fact in facts:
        for key, value in fact.labels.items():
            values[key].add(value)
    return {key: next(iter(seen)) for key, seen in values.items() if len(seen) == 1}


def _confidence(one: Candidate, rival: float, inputs: Inputs) -> Confidence:
    strong = one.harm >= thresholds.INCIDENT and one.score >= thresholds.DOUBT
    # With no onset, nothing shows that its callees were calm while it changed.
    clear = one.score >= thresholds.CLEAR_LEAD * rival and one.is_dated
    if strong and clear and one.harm >= thresholds.SURE and not _may_lie_elsewhere(one, inputs):
        found = Confidence.HIGH
    else:
        leads = strong and one.score >= thresholds.LEAD * rival
        found = Confidence.MEDIUM if leads else Confidence.LOW
    return min(found, one.max_confidence, key=list(Confidence).index)


def _may_lie_elsewhere(one: Candidate, inputs: Inputs) -> bool:
    lines = all(anomaly.signal in LOG_SIGNALS for anomaly in one.anomalies)
    if lines and not (one.causes or one.kind) and inputs.applies(Rule.LOGS_ALONE):
        return True  # a victim logs errors just as an origin does
    return _points_to_callee(one, inputs) or any(
        gap.blind and not gap.services for gap in inputs.gaps if gap.signal is None
    )


def _points_to_callee(one: Candidate, inputs: Inputs) -> bool:
    """Whether its own evidence tells of calls that failed or were slow."""
    exempt = one.is_seen_only_by_callers or one.has_own_cause
    if exempt or not inputs.applies(Rule.POINTS_TO_CALLEE):
        return False
    for fact in (f for f in inputs.facts(one.service) if f.abnormal and _is_during(f, one, inputs)):
        line = fact.pattern
        if fact.signal in (Signal.PEER_TIME, Signal.CLIENT_LATENCY):
            return True
        if line and is_failure(line) and failure_of_call(f"{line.cause} {line.example}"):
            return True
    return False


def _path_to(origin: Candidate, ranking: Ranking) -> tuple[str, ...]:
    hurt = {
        one.service: one.harm
        for one in ranking.candidates.values()
        if one.service in origin.affects
        or (one.harm and any(explains(a, b) for a in origin.anomalies for b in one.anomalies))
    }
    return ranking.graph.path_to(origin.service, hurt, ranking.inputs.scope.services)
