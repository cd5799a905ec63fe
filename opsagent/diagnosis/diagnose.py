"""Runs the stages: suppress, severity, verdict, graph, attribute, label.

The verdict depends on harm and coverage alone. Timing and the call graph only order the suspects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opsagent.analysis import thresholds
from opsagent.diagnosis.attribute import attribute
from opsagent.diagnosis.episodes import incidents, leading_episode, other_episodes, since_the_page
from opsagent.diagnosis.graph import CallGraph, failed_calls
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.label import MAX_SUSPECTS, label
from opsagent.diagnosis.load import retry_storms, surging_entry_points
from opsagent.diagnosis.ranking import Candidate, Ranking
from opsagent.diagnosis.rules import apply_rules
from opsagent.diagnosis.severity import Anomaly, anomalies_in
from opsagent.diagnosis.suppress import suppress
from opsagent.diagnosis.triggers import Triggers
from opsagent.diagnosis.verdict import coverage_of, decide, verdict_for, worst_harm
from opsagent.domain.diagnosis import Deduction, Diagnosis, Episode, Kind, Rule, Suspect, Verdict
from opsagent.domain.evidence import Call, Evidence
from opsagent.domain.signals import Signal


def diagnose(inputs: Inputs) -> tuple[Diagnosis, Sequence[Evidence]]:
    """The diagnosis, and the evidence with the excuses that it was given."""
    inputs = suppress(inputs)
    everything = anomalies_in(inputs)
    anomalies = since_the_page(everything, inputs)
    harm = worst_harm(anomalies, inputs)
    verdict = decide(harm, inputs)

    leading = _Attribution(leading_episode(anomalies, inputs), inputs)
    suspects, elsewhere = leading.suspects(verdict, harm)
    episodes = _episodes(
        everything, leading, [*suspects[:1], *elsewhere], verdict_for(harm), inputs
    )
    diagnosis = Diagnosis(
        verdict=verdict,
        suspects=suspects,
        elsewhere=elsewhere,
        deductions=tuple(leading.deductions(suspects)),
        episodes=tuple(sorted(episodes, key=lambda one: one.onset or 0)),
        coverage=coverage_of(inputs),
    )
    return diagnosis, inputs.evidence


class _Attribution:
    """The ranking of the services that may be behind some anomalies."""

    def __init__(self, anomalies: Sequence[Anomaly], inputs: Inputs) -> None:
        self._known = known = inputs.graph
        calls = list(failed_calls([one.fact for one in anomalies], inputs.services, known))
        self._inferred = [
            call
            for call in calls
            if inputs.applies(Rule.INFERRED_CALL)
            if call.callee not in known.callees(call.fact.service)
            if call.fact.service not in known.below(call.callee)
        ]
        edges = (Call(call.fact.service, call.callee) for call in self._inferred)
        inputs = replace(inputs, graph=CallGraph([*known.calls, *edges]))
        self._storms = list(retry_storms(inputs)) if inputs.applies(Rule.RETRY_STORM) else []
        if effects := {fact.id for storm in self._storms for fact in storm.effects}:
            inputs = replace(inputs, evidence=[f for f in inputs.evidence if f.id not in effects])
        self._triggers = Triggers(inputs)
        self.ranking: Ranking = attribute(
            [a for a in anomalies if a.fact.id not in effects], inputs
        )
        apply_rules(self.ranking, calls, known, self._triggers)

    def suspects(
        self, verdict: Verdict, harm: float
    ) -> tuple[tuple[Suspect, ...], tuple[Suspect, ...]]:
        """Those that bear on the question, and those of separate incidents."""
        ranking, scope = self.ranking, self.ranking.inputs.scope
        related = ranked = ranking.ranked()
        if scope.confined:
            asked = [one for one in ranked if one.service in scope.services]
            hurt = [one for one in asked if one.harm >= thresholds.DOUBT] or asked
            hurt = hurt if harm >= thresholds.DOUBT else []
            related = [one for one in ranked if any(self._may_cause(one, other) for other in hurt)]
        named = [one for one in related if one.score >= thresholds.MIN_SCORE]
        named = [] if verdict is Verdict.HEALTHY else named
        named = named or related[: harm >= thresholds.DOUBT]
        others = [one for one in ranked if one not in related and _stands_alone(one)]
        first, *separate = incidents(named, ranking.graph, scope)
        separate += incidents(others, ranking.graph, scope)
        elsewhere = [
            suspect
            for group in separate
            for suspect in label(group, ranking, self._triggers, True)[
                : None if scope.confined else 1
            ]
        ]
        first = self._released_first(first)
        suspects = label(first, ranking, self._triggers, verdict is Verdict.INCIDENT)
        return suspects, tuple(elsewhere[:MAX_SUSPECTS])

    def _may_cause(self, origin: Candidate, hurt: Candidate) -> bool:
        if origin is hurt or hurt.service in origin.affects:
            return True
        if hurt.service in self._known and origin.service in self._known:
            together = any(a.coincides(b) for a in origin.anomalies for b in hurt.anomalies)
            return together and origin.service in self.ranking.graph.below(hurt.service)
        return abs(origin.onset - hurt.onset) <= thresholds.RELATED_SECONDS

    def _released_first(self, group: list[Candidate]) -> list[Candidate]:
        """Of those with no clear lead over each other, one that was just released comes first."""
        for one in group if self.ranking.inputs.applies(Rule.JUST_RELEASED) else ():
            tied = group[0].score < thresholds.LEAD * one.score
            tied = tied and one.service not in group[0].affects and one.is_dated
            if tied and (release := self._triggers.just_released(one.service, one.onset)):
                if one is not group[0]:
                    one.rescore(1.01 * group[0].score, Rule.JUST_RELEASED, [release.fact])
                return [one, *(other for other in group if other is not one)]
        return group

    def deductions(self, suspects: Sequence[Suspect]) -> Iterator[Deduction]:
        """Those that bear on the first suspect, and the reason for each guess."""
        if not suspects:
            return
        ranking, first = self.ranking, suspects[0]
        story, listed = {first.service, *first.path}, {one.service for one in suspects}
        told = [
            one
            for one in ranking.deductions
            if one.service in (listed if one.rule is Rule.UNSEEN_CALLEE else story)
        ]
        ranking.deductions = []
        storms = [one for one in self._storms if one.traffic.service in {*story, *first.affects}]
        for storm in sorted(storms, key=lambda one: -one.traffic.strength)[:1]:
            ranking.note(Rule.RETRY_STORM, storm.traffic.service, storm.retriers, storm.shown_by)
        entries = surging_entry_points(first.service, ranking.inputs)
        if first.kind is Kind.TRAFFIC and entries:
            own = ranking.inputs.facts(first.service, Signal.TRAFFIC)
            ranking.note(Rule.SURGE, first.service, (f.service for f in entries), entries + own)
        # The path already says that each hop names the next.
        ranking.deductions += sorted(
            (
                d
                for d in told
                if d.service == first.service or d.rule is not Rule.NAMED_AND_TROUBLED
            ),
            key=lambda one: one.service != first.service,
        )
        cited = {id_ for one in told for id_ in one.evidence}
        for fact, callee, _ in self._inferred:
            if {fact.service, callee} <= story and fact.id not in cited:
                ranking.note(Rule.INFERRED_CALL, callee, [fact.service], [fact])
        yield from ranking.deductions


def _stands_alone(one: Candidate) -> bool:
    """Whether it is an incident, and not just the victim of another."""
    return one.harm >= thresholds.INCIDENT and one.score >= thresholds.DOUBT


def _episodes(
    anomalies: Sequence[Anomaly],
    leading: _Attribution,
    named: Sequence[Suspect],
    verdict: Verdict,
    inputs: Inputs,
) -> Iterator[Episode]:
    """Of the suspects already named, and of all other trouble in the window."""
    candidates = leading.ranking.candidates
    named = [one for one in named if candidates[one.service].harm >= thresholds.DOUBT]
    told = [anomaly for one in named for anomaly in candidates[one.service].weighing(0.5)]
    found = [(one, verdict_for(candidates[one.service].harm)) for one in named]
    if named and verdict is Verdict.INCIDENT:
        found[0] = named[0], verdict
    for members in other_episodes(anomalies, told, inputs):
        harm = worst_harm(members, inputs)
        suspects, _ = _Attribution(members, inputs).suspects(verdict_for(harm), harm)
        found += [(one, verdict_for(harm)) for one in suspects[:1]]
    for one, own_verdict in found:
        yield Episode(
            service=one.service,
            kind=one.kind,
            verdict=own_verdict,
            onset=one.onset,
            ended=one.ended,
            affects=one.affects,
            evidence=one.evidence,
        )
