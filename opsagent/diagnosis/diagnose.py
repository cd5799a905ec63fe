"""Runs the stages of a diagnosis: suppress, severity, verdict, graph, attribute, label.

The verdict depends only on harm and coverage. Timing and the call graph only order the suspects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opsagent.analysis import thresholds
from opsagent.diagnosis.attribute import attribute
from opsagent.diagnosis.calls import failed_calls, upstream_calls
from opsagent.diagnosis.episodes import (
    group_into_incidents,
    leading_episode,
    other_episodes,
    since_alert_began,
)
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.label import MAX_SUSPECTS, label_suspects
from opsagent.diagnosis.load import retry_storms, surging_entry_points
from opsagent.diagnosis.ranking import Candidate, Ranking
from opsagent.diagnosis.rules import apply_rules
from opsagent.diagnosis.severity import Anomaly, anomalies_in
from opsagent.diagnosis.suppress import suppress
from opsagent.diagnosis.triggers import Triggers
from opsagent.diagnosis.verdict import coverage_of, decide_verdict, verdict_for, worst_harm
from opsagent.domain.diagnosis import Deduction, Diagnosis, Episode, Kind, Rule, Suspect, Verdict
from opsagent.domain.evidence import Call, Evidence
from opsagent.domain.signals import Signal


def diagnose(inputs: Inputs) -> tuple[Diagnosis, Sequence[Evidence]]:
    """Return the diagnosis, and the evidence with its excuses applied."""
    inputs = suppress(inputs)
    all_anomalies = anomalies_in(inputs)
    anomalies = since_alert_began(all_anomalies, inputs)
    harm = worst_harm(anomalies, inputs)
    verdict = decide_verdict(harm, inputs)

    leading = _Attribution(leading_episode(anomalies, inputs), inputs)
    suspects, elsewhere = leading.suspects(verdict, harm)
    episodes = _episodes(
        all_anomalies, leading, [*suspects[:1], *elsewhere], verdict_for(harm), inputs
    )
    diagnosis = Diagnosis(
        verdict=verdict,
        suspects=suspects,
        elsewhere=elsewhere,
        deductions=tuple(leading.deductions(suspects)),
        episodes=tuple(sorted(episodes, key=lambda episode: episode.onset or 0)),
        coverage=coverage_of(inputs),
    )
    return diagnosis, inputs.evidence


class _Attribution:
    """Ranks the services that may have caused a set of anomalies."""

    def __init__(self, anomalies: Sequence[Anomaly], inputs: Inputs) -> None:
        self._known = known = inputs.graph
        calls = list(failed_calls([anomaly.fact for anomaly in anomalies], inputs))
        self._inferred = [
            call
            for call in calls
            if inputs.applies(Rule.INFERRED_CALL)
            if call.callee not in known.callees(call.fact.service)
            if call.fact.service not in known.below(call.callee)
        ]
        edges = (Call(call.fact.service, call.callee) for call in self._inferred)
        inputs = replace(inputs, graph=CallGraph([*known.calls, *edges, *upstream_calls(inputs)]))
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
        """Return the suspects for the question, and those of separate incidents."""
        ranking, scope = self.ranking, self.ranking.inputs.scope
        related = ranked = ranking.ranked()
        if scope.confined:
            asked = [candidate for candidate in ranked if candidate.service in scope.services]
            hurt = [candidate for candidate in asked if candidate.harm >= thresholds.DOUBT] or asked
            hurt = hurt if harm >= thresholds.DOUBT else []
            related = [origin for origin in ranked if any(self._may_cause(origin, h) for h in hurt)]
        named = [candidate for candidate in related if candidate.score >= thresholds.MIN_SCORE]
        named = [] if verdict is Verdict.HEALTHY else named
        named = named or related[: harm >= thresholds.DOUBT]
        explained = {name for origin in related for name in (origin.service, *origin.affects)}
        others = [c for c in ranked if c.service not in explained and _stands_alone(c)]
        first, *separate = group_into_incidents(named, ranking.inputs)
        separate += group_into_incidents(others, ranking.inputs)
        count = None if scope.confined else 1
        labelled = (label_suspects(group, ranking, self._triggers, True) for group in separate)
        elsewhere = [suspect for group in labelled for suspect in group[:count]]
        first = self._released_first(first)
        suspects = label_suspects(first, ranking, self._triggers, verdict is Verdict.INCIDENT)
        return suspects, tuple(elsewhere[:MAX_SUSPECTS])

    def _may_cause(self, origin: Candidate, hurt: Candidate) -> bool:
        if origin is hurt or hurt.service in origin.affects:
            return True
        if hurt.service in self._known and origin.service in self._known:
            together = any(a.coincides(b) for a in origin.anomalies for b in hurt.anomalies)
            return together and origin.service in self.ranking.graph.below(hurt.service)
        near = self.ranking.inputs.components.may_call(hurt.service, origin.service)
        return near and abs(origin.onset - hurt.onset) <= thresholds.RELATED_SECONDS

    def _released_first(self, group: list[Candidate]) -> list[Candidate]:
        """Among candidates that are nearly tied, put one that was just released first."""
        for candidate in group if self.ranking.inputs.applies(Rule.JUST_RELEASED) else ():
            tied = group[0].score < thresholds.LEAD * candidate.score
            tied = tied and candidate.service not in group[0].affects and candidate.is_dated
            release = (
                self._triggers.just_released(candidate.service, candidate.onset) if tied else None
            )
            if release:
                if candidate is not group[0]:
                    candidate.rescore(1.01 * group[0].score, Rule.JUST_RELEASED, [release.fact])
                return [candidate, *(other for other in group if other is not candidate)]
        return group

    def deductions(self, suspects: Sequence[Suspect]) -> Iterator[Deduction]:
        """Yield the reasoning about the first suspect, and the reason for each guessed suspect."""
        if not suspects:
            return
        ranking, first = self.ranking, suspects[0]
        on_path, listed = {first.service, *first.path}, {suspect.service for suspect in suspects}
        relevant = [
            deduction
            for deduction in ranking.deductions
            if deduction.service in (listed if deduction.rule is Rule.UNSEEN_CALLEE else on_path)
        ]
        ranking.deductions = []
        involved = {*on_path, *first.affects}
        storms = [storm for storm in self._storms if storm.traffic.service in involved]
        for storm in sorted(storms, key=lambda storm: -storm.traffic.strength)[:1]:
            ranking.note(Rule.RETRY_STORM, storm.traffic.service, storm.retriers, storm.shown_by)
        entries = surging_entry_points(first.service, ranking.inputs)
        if first.kind is Kind.TRAFFIC and entries:
            traffic = ranking.inputs.facts(first.service, Signal.TRAFFIC)
            ranking.note(Rule.SURGE, first.service, (f.service for f in entries), entries + traffic)
        # The path already says that each hop names the next.
        hop = Rule.NAMED_AND_TROUBLED
        steps = [step for step in relevant if step.service == first.service or step.rule is not hop]
        ranking.deductions += sorted(steps, key=lambda step: step.service != first.service)
        cited = {id_ for deduction in relevant for id_ in deduction.evidence}
        for fact, callee, _ in self._inferred:
            if {fact.service, callee} <= on_path and fact.id not in cited:
                ranking.note(Rule.INFERRED_CALL, callee, [fact.service], [fact])
        yield from ranking.deductions


def _stands_alone(candidate: Candidate) -> bool:
    """Return whether a candidate is an incident itself, and not just the victim of another."""
    return candidate.harm >= thresholds.INCIDENT and candidate.score >= thresholds.DOUBT


def _episodes(
    anomalies: Sequence[Anomaly],
    leading: _Attribution,
    named: Sequence[Suspect],
    verdict: Verdict,
    inputs: Inputs,
) -> Iterator[Episode]:
    """Yield an episode for each named suspect, and for all other trouble in the window."""
    candidates = leading.ranking.candidates
    named = [suspect for suspect in named if candidates[suspect.service].harm >= thresholds.DOUBT]
    reported = [a for suspect in named for a in candidates[suspect.service].strongest(0.5)]
    episodes = [(suspect, verdict_for(candidates[suspect.service].harm)) for suspect in named]
    if named and verdict is Verdict.INCIDENT:
        episodes[0] = named[0], verdict
    for members in other_episodes(anomalies, reported, inputs):
        harm = worst_harm(members, inputs)
        suspects, _ = _Attribution(members, inputs).suspects(verdict_for(harm), harm)
        episodes += [(suspect, verdict_for(harm)) for suspect in suspects[:1]]
    for suspect, its_verdict in episodes:
        yield Episode(
            service=suspect.service,
            kind=suspect.kind,
            verdict=its_verdict,
            onset=suspect.onset,
            ended=suspect.ended,
            affects=suspect.affects,
            evidence=suspect.evidence,
        )
