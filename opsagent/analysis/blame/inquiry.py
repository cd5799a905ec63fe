"""Applies the rules of blame around the ranking, and writes their results into a diagnosis."""

from collections.abc import Iterator, Sequence

from opsagent.analysis.blame.accused import follow_accusations
from opsagent.analysis.blame.common import (
    blame_shared_callee,
    gather_the_alike,
    guess_unseen_callees,
)
from opsagent.analysis.blame.edges import Mention, mentions
from opsagent.analysis.blame.hosts import Hosts
from opsagent.analysis.blame.lineup import Lineup, Ruling, deduction, explains, is_hearsay
from opsagent.analysis.blame.load import Load
from opsagent.analysis.blame.nodes import blame_node
from opsagent.analysis.blame.paths import path_to
from opsagent.analysis.blame.ungraphed import pick_origin
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.ranking import Standing, rank
from opsagent.analysis.standings import RELATED_SECONDS, onset_of
from opsagent.analysis.triggers import Triggers
from opsagent.domain.diagnosis import Confidence, Deduction, Diagnosis, Kind, Rule, Suspect
from opsagent.domain.evidence import Call, Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal


class Inquiry:
    def __init__(
        self, evidence: Sequence[Evidence], known: CallGraph, scope: Scope, triggers: Triggers
    ) -> None:
        self._known, self._scope = known, scope
        names = {fact.service for fact in evidence} | {n for call in known.calls for n in call}
        said = list(mentions(evidence, Hosts(names)))
        self._inferred = [one for one in said if self._is_news(one)]
        calls = (Call(one.fact.service, one.callee) for one in self._inferred)
        self._graph = CallGraph([*known.calls, *calls])
        self._load = Load(evidence, self._graph)
        self._storms = list(self._load.storms())
        effects = {id(fact) for storm in self._storms for fact in storm.effects}
        effects |= {id(fact) for fact in self._load.taken_in_stride()}
        # Without what retries, or harmless load, brought about.
        self.evidence = [fact for fact in evidence if id(fact) not in effects]
        self._lineup = lineup = Lineup(
            rank(self.evidence, self._graph, scope), evidence, self._graph
        )
        follow_accusations(lineup, said, triggers)
        if not (blame_shared_callee(lineup) or blame_node(lineup, evidence)):
            gather_the_alike(lineup)
            pick_origin(lineup, known)
            guess_unseen_callees(lineup, known)
        self.standings = lineup.ranked()

    def _is_news(self, mention: Mention) -> bool:
        caller, callee, known = mention.fact.service, mention.callee, self._known
        return callee not in known.callees(caller) and caller not in known.below(callee)

    def may_cause(self, origin: Standing, hurt: Standing) -> bool:
        if origin is hurt or hurt.service in origin.affects:
            return True
        if hurt.service in self._known and origin.service in self._known:
            together = any(mine.coincides(theirs) for mine in origin.clues for theirs in hurt.clues)
            return together and origin.service in self._graph.below(hurt.service)
        return abs(onset_of(origin) - onset_of(hurt)) <= RELATED_SECONDS

    def explained(self, diagnosis: Diagnosis) -> Diagnosis:
        suspects = tuple(map(self._completed, diagnosis.suspects))
        return diagnosis.model_copy(
            update={
                "suspects": suspects,
                "elsewhere": tuple(map(self._completed, diagnosis.elsewhere)),
                "deductions": tuple(self._deductions(suspects)) if suspects else (),
            }
        )

    def _completed(self, suspect: Suspect) -> Suspect:
        lineup, name = self._lineup, suspect.service
        ruling, own = lineup.rulings.get(name, Ruling()), lineup.standings[name]
        hurt = {
            one.service: one.harm
            for one in self.standings
            if one.service in own.affects
            or (one.harm and any(explains(a, b) for a in own.clues for b in one.clues))
        }
        cited = [*(fact.id for fact in ruling.facts), *suspect.evidence]
        return suspect.model_copy(
            update={
                "kind": suspect.kind
                if suspect.kind is Kind.CHANGE
                else ruling.kind or suspect.kind,
                "confidence": min(suspect.confidence, ruling.at_most, key=list(Confidence).index),
                "labels": {} if is_hearsay(own) else suspect.labels,
                "evidence": tuple(dict.fromkeys(cited)),
                "path": path_to(name, hurt, self._scope.services, self._graph),
                "measured": bool(lineup.facts(name)),
            }
        )

    def _deductions(self, suspects: Sequence[Suspect]) -> Iterator[Deduction]:
        """Those that bear on the first suspect, and the reason for each guess."""
        first = suspects[0]
        story = {first.service, *first.path}
        listed = {one.service for one in suspects}
        storms = [one for one in self._storms if one.traffic.service in {*story, *first.affects}]
        for storm in sorted(storms, key=lambda one: -one.traffic.strength)[:1]:
            yield deduction(Rule.RETRY_STORM, storm.traffic.service, storm.retriers, storm.shown_by)
        if first.kind is Kind.TRAFFIC and (entries := self._load.entries(first.service)):
            own = self._lineup.facts(first.service, Signal.TRAFFIC)
            yield deduction(Rule.SURGE, first.service, (f.service for f in entries), entries + own)
        told = [
            one
            for one in self._lineup.deductions
            if one.service in (listed if one.rule is Rule.UNSEEN_CALLEE else story)
        ]
        # The path already says that each hop names the next.
        yield from sorted(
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
                yield deduction(Rule.INFERRED_CALL, callee, [fact.service], [fact])
