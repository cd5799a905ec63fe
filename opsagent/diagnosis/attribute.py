"""The fifth stage: scores each service by its own unexplained severity, plus what it explains."""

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
    episodes_of,
    harm_of,
    impact_factor,
    is_failure,
    total,
)
from opsagent.domain.diagnosis import Rule
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import CAUSES, LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal
from opsagent.util.units import MINUTE

_DELAYS = LOCALISED | {Signal.LATENCY}
# The share of a caller's rise that explains all of it, and a quarter of which explains none. Less
# will do where the callee's rise is the steeper one, as a request may call it many times.
_SHARE, _SHARE_IF_STEEPER = 0.2, 0.05
# A few slow calls cannot slow most requests, unless each makes so many that it meets one.
_SHARE_IF_RARE = 0.8
_ALIKE = 2.5  # rises within this factor of each other may be one and the same
_BUSIER = 1.5


class _Factor(NamedTuple):
    rule: Rule
    factor: float
    facts: Sequence[Evidence] = ()


def attribute(anomalies: Sequence[Anomaly], inputs: Inputs) -> Ranking:
    scorer = _Scorer(anomalies, inputs)
    return Ranking(map(scorer.candidate, scorer.by_service), inputs)


class _Scorer:
    def __init__(self, anomalies: Sequence[Anomaly], inputs: Inputs) -> None:
        self._inputs, self._graph = inputs, inputs.graph
        self.by_service = by_service(anomalies)
        self._explained: dict[Anomaly, tuple[float, Anomaly]] = {}  # how far, and by what
        self._felt_as: defaultdict[Anomaly, list[Anomaly]] = defaultdict(list)
        for service, own in self.by_service.items():
            # Services that call each other would otherwise explain each other away.
            below = [n for n in self._graph.below(service) if service not in self._graph.below(n)]
            for origin in (one for name in sorted(below) for one in self.by_service.get(name, ())):
                for effect in own:
                    share = explained(effect, origin)
                    if share > self._share_explained(effect):
                        self._explained[effect] = share, origin
                    if share >= 0.5 and effect.signal in SYMPTOMS:
                        self._felt_as[origin].append(effect)

    def candidate(self, service: str) -> Candidate:
        own = self.by_service[service]
        factors = {
            one: [found for found in self._factors(one) if self._inputs.applies(found.rule)]
            for one in own
        }
        scored = (self._scored(episode, factors) for episode in episodes_of(own))
        return max(scored, key=lambda one: one.score)

    def _scored(self, episode: list[Anomaly], factors: dict[Anomaly, list[_Factor]]) -> Candidate:
        """Applies one rule at a time, so that each has its own factor on the whole score."""
        inputs, worth = self._inputs, {one: one.size for one in episode}
        severity = total(episode, worth.__getitem__)
        felt = {effect.service for one in episode for effect in self._felt_as[one]}
        heaviest = sorted(episode, key=lambda one: -one.severity)
        found = Candidate(
            episode[0].service, heaviest, severity, harm_of(episode, inputs), severity
        )
        found.affects = tuple(sorted(felt))
        for rule in sorted({f.rule for one in episode for f in factors[one]}, key=list(Rule).index):
            facts = []
            for one in episode:
                for _, factor, others in (f for f in factors[one] if f.rule is rule):
                    worth[one] *= factor
                    facts += [one.fact, *others] if factor != 1 else []
            found.rescore(total(episode, worth.__getitem__), rule, facts)
        if not felt or all(one.signal in CAUSES for one in episode):
            normal = inputs.facts(found.service, *SYMPTOMS)
            found.rescore(found.score * impact_factor(episode, inputs), Rule.NO_IMPACT, normal)
        return found

    def _factors(self, one: Anomaly) -> Iterator[_Factor]:
        yield from (_Factor(rule, factor) for rule, factor in one.factors.items())
        # Also in a service that was asked about, or the question would choose the suspect.
        yield _Factor(Rule.CHANCE, chance_factor(one.fact, self._inputs))
        yield _Factor(Rule.TIMING, self._timeliness(one))
        if crash := self._crash_beside(one):
            yield _Factor(Rule.BESIDE_A_CRASH, thresholds.VICTIM_FACTOR, [crash.fact])
        # Each of the other rules applies to the part that no callee explains.
        share = self._share_explained(one)
        explained_part, rest = share * thresholds.VICTIM_FACTOR, 1 - share
        if share:
            by = self._explained[one][1].fact
            yield _Factor(Rule.EXPLAINED_BY_CALLEE, explained_part + rest, [by])
        for rule, factor, facts in self._of_the_unexplained(one):
            yield _Factor(rule, (explained_part + rest * factor) / (explained_part + rest), facts)
            rest *= factor

    def _share_explained(self, one: Anomaly) -> float:
        known = one in self._explained and self._inputs.applies(Rule.EXPLAINED_BY_CALLEE)
        return self._explained[one][0] if known else 0.0

    def _of_the_unexplained(self, one: Anomaly) -> Iterator[_Factor]:
        inputs, felt = self._inputs, self._felt_as[one]
        if felt and one.severity and one.signal in SYMPTOMS | LOCALISED | {Signal.CRASH}:
            worst = max(felt, key=lambda effect: effect.severity)
            credit = thresholds.CALLER_CREDIT * min(1, worst.severity / one.severity)
            yield _Factor(Rule.EXPLAINS_CALLERS, 1 + credit, [worst.fact])
        elif one.signal in SYMPTOMS | {Signal.CRASH} and one.service not in inputs.scope.services:
            callers = sorted(self._graph.callers(one.service))
            if watched := [fact for name in callers for fact in inputs.facts(name, one.signal)]:
                yield _Factor(Rule.NOT_FELT_BY_CALLERS, thresholds.NOT_FELT_FACTOR, watched[:1])
        if busier := self._mirrored(one):
            yield _Factor(Rule.MIRROR, thresholds.MIRROR_FACTOR, [busier.fact])

    def _timeliness(self, one: Anomaly) -> float:
        """Falls off gradually, since people ask some minutes early or late."""
        scope = self._inputs.scope
        if not scope.moment:
            return 1.0
        over = (scope.moment - MINUTE - one.span.end) / RELATED_SECONDS
        away = abs(one.span.start - scope.focus) if scope.focus else 0
        far = (away - max(ASKED_WITHIN_SECONDS, blur_of(one.fact))) / RELATED_SECONDS
        return min(
            1 - (1 - thresholds.ENDED_EARLIER_FACTOR) * min(1, max(0, over)),
            1 - (1 - thresholds.FAR_ONSET_FACTOR) * min(1, max(0, far)),
        )

    def _crash_beside(self, one: Anomaly) -> Anomaly | None:
        """With no call graph, failures that begin as another service stops are its doing."""
        failure = one.fact.onset and one.signal in LOG_SIGNALS | {Signal.ERRORS}
        if not failure or any(service in self._graph for service in self.by_service):
            return None
        crashes = (
            other
            for service, others in self.by_service.items()
            for other in others
            if service != one.service and other.signal is Signal.CRASH and other.fact.onset
            if abs(one.span.start - other.span.start) <= BLUR_SECONDS and explained(one, other)
        )
        return next(crashes, None)

    def _mirrored(self, one: Anomaly) -> Anomaly | None:
        """The same symptom in a busier service, where this one is at the end of the known calls."""
        graph, own = self._graph, self._inputs.traffic(one.service)
        if one.signal not in SYMPTOMS or not own:
            return None
        if one.service not in graph or graph.callees(one.service):
            return None
        alike = (
            other
            for service, others in self.by_service.items()
            if self._inputs.traffic(service) >= _BUSIER * own
            and one.service not in graph.below(service)
            for other in others
            if self._share_explained(other) < 0.5
            if _mirrors(one, other, own / self._inputs.traffic(service))
        )
        return next(alike, None)


def explained(caller: Anomaly, callee: Anomaly) -> float:
    """How far a callee's anomaly accounts for its caller's, from 0 to 1."""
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
        return _by_size(origin, effect) if origin.signal is Signal.LATENCY else 0.0
    if effect.signal not in SYMPTOMS:
        return 0.0
    felt_as = Signal.LATENCY if origin.signal in _DELAYS else origin.signal
    if (felt_as, origin.unit) == (effect.signal, effect.unit):
        return _by_size(origin, effect)
    fails = _stalls(origin) or origin.signal is Signal.REJECTIONS
    return origin.signal is Signal.CRASH or (fails and effect.signal is Signal.ERRORS)


def explains(callee: Anomaly, caller: Anomaly) -> bool:
    return explained(caller, callee) >= 0.5


def rise_of(fact: Evidence) -> float:
    return (fact.during or 0.0) - (fact.before or 0.0)


def _by_size(callee: Evidence, caller: Evidence) -> float:
    if rise_of(callee) <= 0 or rise_of(caller) <= 0:
        return float(rise_of(caller) <= 0)
    steeper = (callee.during or 0) * (caller.before or 0) >= (caller.during or 0) * (
        callee.before or 0
    )
    enough = _SHARE_IF_STEEPER if steeper else _SHARE
    if caller.typical and callee.typical is False:
        enough = _SHARE_IF_RARE
    share = rise_of(callee) / rise_of(caller) / enough
    return min(1.0, max(0.0, 1 + math.log(share, 4)))


def _stalls(fact: Evidence) -> bool:
    """Whether it is so slow that it may well be timing its callers out."""
    return fact.signal in _DELAYS and (fact.during or 0) > thresholds.SLOW_SECONDS


def _fails_callers(fact: Evidence) -> bool:
    """Whether its callers' requests could fail of it, as they could not of a warning."""
    if fact.pattern:
        return is_failure(fact.pattern) or bool(kind_shown_by(fact))
    return _stalls(fact) or fact.signal not in _DELAYS | {Signal.CPU, Signal.MEMORY, Signal.OTHER}


def _mirrors(quiet: Anomaly, busy: Anomaly, traffic_ratio: float) -> bool:
    mine, theirs = quiet.fact, busy.fact
    same_sort = (mine.signal, mine.unit) == (theirs.signal, theirs.unit)
    together = abs(quiet.span.start - busy.span.start) <= max(blur_of(mine), blur_of(theirs))
    if not (same_sort and together and quiet.coincides(busy)):
        return False
    if mine.signal is Signal.LATENCY:
        return rise_of(theirs) / _ALIKE <= rise_of(mine) <= _ALIKE * rise_of(theirs)
    return rise_of(mine) * traffic_ratio <= _ALIKE * rise_of(theirs)
