"""Tells whether the facts so far explain an incident, so that a large source can be left unread."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from opsagent.agents.base import Assignment
from opsagent.agents.evidence import rules_out_healthy
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.signals import BACKGROUND, CAUSES, Signal
from opsagent.util.units import Span


def unread_gap(text: str, services: Iterable[str], signal: Signal, scope: Scope) -> Gap:
    """Build the gap for what a screen left out.

    It rules out `healthy` for the fleet, as the diagnosis may yet excuse what ended the screen.
    """
    return Gap(text=text, blind=not scope.confined, services=tuple(sorted(services)), signal=signal)


@dataclass(frozen=True)
class TroubleSoFar:
    """The trouble that a screen has found, before any diagnosis."""

    facts: Sequence[Evidence]
    assignment: Assignment

    @cached_property
    def troubled(self) -> list[str]:
        """The services with an abnormal fact, the worst first."""
        worst_first = sorted(self._abnormal, key=lambda fact: -fact.strength)
        return list(dict.fromkeys(fact.service for fact in worst_first))

    @cached_property
    def is_incident(self) -> bool:
        return any(rules_out_healthy(fact, self.assignment) for fact in self.facts)

    @cached_property
    def spares_the_gate(self) -> bool:
        """Whether only the named services decide the verdict, and none is in trouble."""
        scope = self.assignment.scope
        # Requests that stop arriving can fail a gate too, and their cause lies in another service.
        lost_traffic = any(
            fact.abnormal and (fact.during or 0) < (fact.before or 0)
            for fact in self.facts
            if fact.signal is Signal.TRAFFIC and fact.service in scope.services
        )
        return scope.confined and not (self._hurt or lost_traffic)

    @cached_property
    def causes(self) -> list[str]:
        """The services that show a cause, such as a full pool, which can explain the trouble."""
        began = min((f.onset or 0 for f in self._abnormal if f.service in self._hurt), default=0)
        near = self._hurt.union(*map(self._graph.below, self._hurt))
        return list(
            dict.fromkeys(
                fact.service
                for fact in self._abnormal
                if (fact.signal in CAUSES or fact.pattern) and kind_shown_by(fact)
                if not fact.tentative and (fact.ended or began) >= began
                if fact.service in near
            )
        )

    @cached_property
    def span(self) -> Span | None:
        """The time from the first onset to the last recovery, if all the trouble is dated."""
        facts = [fact for fact in self._abnormal if fact.service in self._hurt]
        if not (facts and all(fact.onset for fact in facts)):
            return None
        end = self.assignment.scope.end
        return Span(min(f.onset or 0 for f in facts), max(f.ended or end for f in facts))

    @cached_property
    def callees(self) -> set[str]:
        return {callee for name in self._hurt for callee in self._graph.callees(name)}

    @cached_property
    def may_come_from_anywhere(self) -> bool:
        """Whether no cause shows, and it is not known what a service in trouble calls."""
        return not (self.causes or all(map(self._graph.callees, self._hurt)))

    def is_contained_in(self, near: set[str], unread: Iterable[str]) -> bool:
        """Return whether a gate passes, or its trouble is explained among services known near."""
        # A service that the graph lacks could be anybody's callee.
        calls_are_known = all(name in self._graph for name in self._hurt.union(unread))
        explained = bool(self.causes) and calls_are_known and near.issuperset(self.troubled)
        return self.spares_the_gate or explained

    @cached_property
    def _graph(self) -> CallGraph:
        return CallGraph(self.assignment.calls)

    @cached_property
    def _abnormal(self) -> list[Evidence]:
        return [fact for fact in self.facts if fact.abnormal and fact.signal not in BACKGROUND]

    @cached_property
    def _hurt(self) -> set[str]:
        """The services whose trouble needs a cause: those that decide, and any below them."""
        scope = self.assignment.scope
        if scope.confined:
            hurt = {*scope.services}.intersection(self.troubled)
        else:
            hurt = {f.service for f in self.facts if rules_out_healthy(f, self.assignment)}
        below = {name for service in hurt for name in self._graph.below(service)}
        return hurt | below.intersection(self.troubled)
