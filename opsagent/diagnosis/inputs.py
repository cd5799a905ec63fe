"""The evidence, call graph, scope and settings that a diagnosis reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opsagent.diagnosis.components import Components
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.diagnosis import Rule, Tolerances
from opsagent.domain.evidence import Evidence, Gap, PlacedAlert
from opsagent.domain.scope import Place, Scope
from opsagent.domain.signals import Signal
from opsagent.util.units import Span


@dataclass(frozen=True)
class Inputs:
    evidence: Sequence[Evidence]
    graph: CallGraph
    scope: Scope
    gaps: Sequence[Gap] = ()
    alerts: Sequence[PlacedAlert] = ()
    tolerances: Tolerances = field(default_factory=Tolerances)
    places: Mapping[str, Place] = field(default_factory=dict)
    disabled: frozenset[Rule] = frozenset()  # to measure what each rule is worth

    def applies(self, rule: Rule) -> bool:
        return rule not in self.disabled

    def facts(self, service: str, *signals: Signal) -> list[Evidence]:
        """Return a service's facts with these signals, or with any. Changes are left out."""
        facts = self._by_service.get(service, ())
        return [fact for fact in facts if fact.signal in signals or not signals]

    def span(self, fact: Evidence) -> Span:
        """Return when a fact lasted. The window's ends stand in for an unknown onset or end."""
        return Span(fact.onset or self.scope.start, fact.ended or self.scope.end)

    def traffic(self, service: str) -> float:
        """Return the service's baseline requests a second, or zero if that is not known."""
        return max((fact.before or 0 for fact in self.facts(service, Signal.TRAFFIC)), default=0)

    @property
    def services(self) -> list[str]:
        """The services for which anything was measured."""
        return list(self._by_service)

    @cached_property
    def components(self) -> Components:
        return Components(self.places, self.evidence)

    @cached_property
    def _by_service(self) -> dict[str, list[Evidence]]:
        grouped = defaultdict(list)
        for fact in self.evidence:
            if fact.signal is not Signal.CHANGE:
                grouped[fact.service].append(fact)
        return dict(grouped)
