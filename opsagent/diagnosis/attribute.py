"""Scores each service by its unexplained severity, plus credit for the callers it explains."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import ASKED_WITHIN_SECONDS, BLUR_SECONDS, RELATED_SECONDS
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.ranking import Candidate, Ranking
from opsagent.diagnosis.severity import (
    Anomaly,
    blur_of,
    by_service,
    chance_factor,
    episode_total,
    episodes_of,
    harm_of,
    impact_factor,
    is_failure,
)
from opsagent.domain.diagnosis import Rule
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import CAUSES, LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal
from opsagent.util.units import MINUTE

_DELAYS = LOCALISED | {Signal.LATENCY}
# A callee's rise explains all of a caller's at this share of it, and none at a quarter of that.
# Less is enough if the callee rose more steeply, as one request may call it many times.
_EXPLAINING_SHARE, _SHARE_IF_STEEPER = 0.2, 0.05
# A few slow calls can slow most requests only if each request makes very many calls.
_SHARE_IF_RARE = 0.8
_MAX_MIRROR_RATIO = 2.5  # rises within this factor of each other may be the same event
_MIN_BUSIER_RATIO = 1.5


class _Factor(NamedTuple):
    rule: Rule
    factor: float
    facts: Sequence[Evidence] = ()


def attribute(anomalies: Sequence[Anomaly], inputs: Inputs) -> Ranking:
    """Rank the services that have anomalies by how likely each is to be the origin."""
    scorer = _Scorer(anomalies, inputs)
    return Ranking(map(scorer.candidate, scorer.by_service), inputs)


class _Scorer:
    def __init__(self, anomalies: Sequence[Anomaly], inputs: Inputs) -> None:
        self._inputs, self._graph = inputs, inputs.graph
        self.by_service = by_service(anomalies)
        self._explained: dict[Anomaly, tuple[float, Anomaly]] = {}  # the share and the origin
        self._felt_as: defaultdict[Anomaly, list[Anomaly]] = defaultdict(list)
        for service, effects in self.by_service.items():
            # Services that call each other would otherwise explain each other away.
            below = [n for n in self._graph.below(service) if service not in self._graph.below(n)]
            for origin in (a for name in sorted(below) for a in self.by_service.get(name, ())):
                for effect in effects:
                    share = share_explained(effect, origin)
                    if share > self._share_explained(effect):
                        self._explained[effect] = share, origin
                    if share >= 0.5 and effect.signal in SYMPTOMS:
                        self._felt_as[origin].append(effect)

    def candidate(self, service: str) -> Candidate:
        """Return the service as a candidate, scored by its stated fault or its best episode."""
        anomalies = self.by_service[service]
        applies = self._inputs.applies
        factors = {a: [f for f in self._factors(a) if applies(f.rule)] for a in anomalies}
        scored = (self._score_episode(episode, factors) for episode in episodes_of(anomalies))
        return max(scored, key=lambda candidate: (bool(candidate.fault), candidate.score))

    def _score_episode(
        self, episode: list[Anomaly], factors: dict[Anomaly, list[_Factor]]
    ) -> Candidate:
        """Score an episode one rule at a time, so that each rule's factor can be reported."""
        inputs, worth = self._inputs, {anomaly: anomaly.size for anomaly in episode}
        severity = episode_total(episode, worth.__getitem__)
        affected = {effect.service for anomaly in episode for effect in self._felt_as[anomaly]}
        heaviest = sorted(episode, key=lambda anomaly: -anomaly.severity)
        harm = harm_of(episode, inputs)
        candidate = Candidate(episode[0].service, heaviest, severity, harm, severity)
        candidate.affects = tuple(sorted(affected))
        rules = {factor.rule for anomaly in episode for factor in factors[anomaly]}
        for rule in sorted(rules, key=list(Rule).index):
            facts = []
            for anomaly in episode:
                for _, factor, others in (f for f in factors[anomaly] if f.rule is rule):
                    worth[anomaly] *= factor
                    facts += [anomaly.fact, *others] if factor != 1 else []
            candidate.rescore(episode_total(episode, worth.__getitem__), rule, facts)
        if not affected or all(anomaly.signal in CAUSES for anomaly in episode):
            normal = inputs.facts(candidate.service, *SYMPTOMS)
            score = candidate.score * impact_factor(episode, inputs)
            candidate.rescore(score, Rule.NO_IMPACT, normal)
        return candidate

    def _factors(self, anomaly: Anomaly) -> Iterator[_Factor]:
        yield from (_Factor(rule, factor) for rule, factor in anomaly.factors.items())
        # This applies to the service asked about too, or the question would bias the ranking.
        yield _Factor(Rule.CHANCE, chance_factor(anomaly.fact, self._inputs))
        yield _Factor(Rule.TIMING, self._timing_factor(anomaly))
        if crash := self._simultaneous_crash(anomaly):
            yield _Factor(Rule.BESIDE_A_CRASH, thresholds.VICTIM_FACTOR, [crash.fact])
        # Each of the other rules applies to the part that no callee explains.
        share = self._share_explained(anomaly)
        explained_part, rest = share * thresholds.VICTIM_FACTOR, 1 - share
        if share:
            by = self._explained[anomaly][1].fact
            yield _Factor(Rule.EXPLAINED_BY_CALLEE, explained_part + rest, [by])
        for rule, factor, facts in self._unexplained_factors(anomaly):
            yield _Factor(rule, (explained_part + rest * factor) / (explained_part + rest), facts)
            rest *= factor

    def _share_explained(self, anomaly: Anomaly) -> float:
        known = anomaly in self._explained and self._inputs.applies(Rule.EXPLAINED_BY_CALLEE)
        return self._explained[anomaly][0] if known else 0.0

    def _unexplained_factors(self, anomaly: Anomaly) -> Iterator[_Factor]:
        """Yield the factors for the part of an anomaly that no callee explains."""
        inputs, effects = self._inputs, self._felt_as[anomaly]
        asked = anomaly.service in inputs.scope.services
        if effects and anomaly.severity and anomaly.signal in SYMPTOMS | LOCALISED | {Signal.CRASH}:
            worst = max(effects, key=lambda effect: effect.severity)
            credit = thresholds.CALLER_CREDIT * min(1, worst.severity / anomaly.severity)
            yield _Factor(Rule.EXPLAINS_CALLERS, 1 + credit, [worst.fact])
        elif anomaly.signal in SYMPTOMS | {Signal.CRASH} and not asked:
            callers = sorted(self._graph.callers(anomaly.service))
            if watched := [fact for name in callers for fact in inputs.facts(name, anomaly.signal)]:
                yield _Factor(Rule.NOT_FELT_BY_CALLERS, thresholds.NOT_FELT_FACTOR, watched[:1])
        if busier := self._busier_mirror(anomaly):
            yield _Factor(Rule.MIRROR, thresholds.MIRROR_FACTOR, [busier.fact])

    def _timing_factor(self, anomaly: Anomaly) -> float:
        """Return a factor that falls slowly away from the time asked about, which may be off."""
        scope = self._inputs.scope
        if not scope.moment:
            return 1.0
        over = (scope.moment - MINUTE - anomaly.span.end) / RELATED_SECONDS
        away = abs(anomaly.span.start - scope.focus) if scope.focus else 0
        far = (away - max(ASKED_WITHIN_SECONDS, blur_of(anomaly.fact))) / RELATED_SECONDS
        return min(
            1 - (1 - thresholds.ENDED_EARLIER_FACTOR) * min(1, max(0, over)),
            1 - (1 - thresholds.FAR_ONSET_FACTOR) * min(1, max(0, far)),
        )

    def _simultaneous_crash(self, anomaly: Anomaly) -> Anomaly | None:
        """With no call graph, return another service's crash that began with this failure."""
        failure = anomaly.fact.onset and anomaly.signal in LOG_SIGNALS | {Signal.ERRORS}
        if not failure or any(service in self._graph for service in self.by_service):
            return None
        crashes = (
            other
            for service, others in self.by_service.items()
            for other in others
            if service != anomaly.service and other.signal is Signal.CRASH and other.fact.onset
            if abs(anomaly.span.start - other.span.start) <= BLUR_SECONDS
            and share_explained(anomaly, other)
            and self._inputs.components.may_call(anomaly.service, service)
        )
        return next(crashes, None)

    def _busier_mirror(self, anomaly: Anomaly) -> Anomaly | None:
        """For a service with no known callees, return the same symptom in a busier service."""
        graph, traffic = self._graph, self._inputs.traffic(anomaly.service)
        if anomaly.signal not in SYMPTOMS or not traffic:
            return None
        if anomaly.service not in graph or graph.callees(anomaly.service):
            return None
        alike = (
            other
            for service, others in self.by_service.items()
            if self._inputs.traffic(service) >= _MIN_BUSIER_RATIO * traffic
            and anomaly.service not in graph.below(service)
            for other in others
            if self._share_explained(other) < 0.5
            if _mirrors(anomaly, other, traffic / self._inputs.traffic(service))
        )
        return next(alike, None)


def share_explained(caller: Anomaly, callee: Anomaly) -> float:
    """Return how much of a caller's anomaly a callee's anomaly explains, from 0 to 1."""
    origin, effect = callee.fact, caller.fact
    latest = caller.span.start + max(blur_of(origin), blur_of(effect), caller.span.seconds / 4)
    if (
        not callee.coincides(caller)
        or callee.span.start > latest
        or origin.signal is Signal.TRAFFIC
    ):
        return 0.0
    if origin.signal is Signal.CALLS:
        return not origin.rose and effect.signal is Signal.ERRORS
    if effect.signal in LOG_SIGNALS or (effect.signal is Signal.CALLS and not effect.rose):
        lasts = callee.span.end >= caller.span.start + caller.span.seconds / 2
        weighty = callee.severity >= caller.severity / 2
        return lasts and weighty and _fails_callers(origin) and not kind_shown_by(effect)
    if effect.signal is Signal.PEER_TIME:  # a peer that has no spans may still have metrics
        return _share_by_size(origin, effect) if origin.signal is Signal.LATENCY else 0.0
    if effect.signal not in SYMPTOMS:
        return 0.0
    felt_as = Signal.LATENCY if origin.signal in _DELAYS else origin.signal
    if (felt_as, origin.unit) == (effect.signal, effect.unit):
        return _share_by_size(origin, effect)
    fails = _stalls(origin) or origin.signal is Signal.REJECTIONS
    return origin.signal is Signal.CRASH or (fails and effect.signal is Signal.ERRORS)


def explains(callee: Anomaly, caller: Anomaly) -> bool:
    return share_explained(caller, callee) >= 0.5


def rise_of(fact: Evidence) -> float:
    return (fact.during or 0.0) - (fact.before or 0.0)


def _share_by_size(callee: Evidence, caller: Evidence) -> float:
    """Return how much of the caller's rise the size of the callee's rise explains, from 0 to 1."""
    if rise_of(callee) <= 0 or rise_of(caller) <= 0:
        return float(rise_of(caller) <= 0)
    steeper = (callee.during or 0) * (caller.before or 0) >= (caller.during or 0) * (
        callee.before or 0
    )
    enough = _SHARE_IF_STEEPER if steeper else _EXPLAINING_SHARE
    if caller.typical and callee.typical is False:
        enough = _SHARE_IF_RARE
    share = rise_of(callee) / rise_of(caller) / enough
    return min(1.0, max(0.0, 1 + math.log(share, 4)))


def _stalls(fact: Evidence) -> bool:
    """Return whether a fact shows a delay long enough to time callers out."""
    return fact.signal in _DELAYS and (fact.during or 0) > thresholds.SLOW_SECONDS


def _fails_callers(fact: Evidence) -> bool:
    """Return whether a fact could make callers' requests fail. A mere warning could not."""
    if fact.pattern:
        return is_failure(fact.pattern) or bool(kind_shown_by(fact))
    return _stalls(fact) or fact.signal not in _DELAYS | {Signal.CPU, Signal.MEMORY, Signal.OTHER}


def _mirrors(quiet: Anomaly, busy: Anomaly, traffic_ratio: float) -> bool:
    quiet_fact, busy_fact = quiet.fact, busy.fact
    comparable = (quiet_fact.signal, quiet_fact.unit) == (busy_fact.signal, busy_fact.unit)
    together = abs(quiet.span.start - busy.span.start) <= max(
        blur_of(quiet_fact), blur_of(busy_fact)
    )
    if not (comparable and together and quiet.coincides(busy)):
        return False
    if quiet_fact.signal is Signal.LATENCY:
        return (
            rise_of(busy_fact) / _MAX_MIRROR_RATIO
            <= rise_of(quiet_fact)
            <= _MAX_MIRROR_RATIO * rise_of(busy_fact)
        )
    return rise_of(quiet_fact) * traffic_ratio <= _MAX_MIRROR_RATIO * rise_of(busy_fact)
