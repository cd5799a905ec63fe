"""Ranks a fault that an agent saw in a system's own state above the symptoms that follow it."""

from opsagent.analysis import thresholds
from opsagent.diagnosis.ranking import Candidate, Ranking
from opsagent.domain.diagnosis import Confidence, Rule
from opsagent.domain.signals import LOG_SIGNALS, Subtype


def apply_faults(ranking: Ranking) -> None:
    """Blame each faulty service for those that its fault explains."""
    for origin in [candidate for candidate in ranking.ranked() if candidate.fault]:
        fact = origin.fault
        assert fact
        assert fact.fault
        if fact.fault.inferred:
            origin.cap_confidence(Confidence.MEDIUM)
        origin.affects = tuple(sorted({*origin.affects, *fact.fault.explains} - {origin.service}))
        if not ranking.inputs.applies(Rule.FAULT):
            continue
        others = [other for other in ranking.ranked() if not other.fault and other is not origin]
        if victims := [other for other in others if _is_victim(other, origin, ranking)]:
            facts = [fact, *(victim.anomalies[0].fact for victim in victims)]
            ranking.blame(origin.service, victims, Rule.FAULT, facts)
            ranking.note(Rule.FAULT, origin.service, (victim.service for victim in victims), facts)
        # Error lines come with every fault, and with none, so they cannot outweigh a known one.
        for other in (other for other in others if other not in victims and _only_logs(other)):
            other.rescore(min(other.score, origin.score / 2), Rule.FAULT, [fact])


def _is_victim(other: Candidate, origin: Candidate, ranking: Ranking) -> bool:
    if other.service in origin.affects:
        return True
    graph, lead = ranking.graph, other.onset - origin.onset
    if other.has_own_cause or not other.shows_trouble or lead < -thresholds.BLUR_SECONDS:
        return False
    if origin.service in graph.below(other.service):
        return True
    # With its callers unknown, only the time can link them.
    return not graph.callers(origin.service) and origin.came_before(other)


def _only_logs(candidate: Candidate) -> bool:
    return all(
        anomaly.signal in LOG_SIGNALS or anomaly.doubt or anomaly.fact.subtype is Subtype.ACCESS_LOG
        for anomaly in candidate.anomalies
    )
