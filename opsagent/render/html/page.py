"""What the page of a report shows, chosen and put in order for its template."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.plan import TaskRecord
from opsagent.domain.report import Moment, Report
from opsagent.domain.signals import SYMPTOMS
from opsagent.render import shared
from opsagent.render.html.chart import Chart, Drawing, chart_of, spark_of
from opsagent.util.units import duration, quantity

_LEADING_CHARTS = 12  # the rest come after the reasoning
_CALM_CHARTS = 6
_FACTS_A_STOP = 3


class EvidenceChart(NamedTuple):
    fact: Evidence
    chart: Chart | None


class PathNode(NamedTuple):
    """A service on the path."""

    name: str
    facts: list[Evidence]


class Bar(NamedTuple):
    """A task's place in the run, in percent."""

    task: TaskRecord
    left: float
    width: float


@dataclass(frozen=True)
class Page:
    report: Report

    @cached_property
    def facts(self) -> dict[str, Evidence]:
        return {fact.id: fact for fact in self.report.evidence}

    @cached_property
    def links(self) -> dict[str, str]:
        return shared.links(self.report)

    @property
    def first(self) -> Suspect | None:
        return next(iter(self.report.suspects), None)

    @property
    def title(self) -> str:
        report = self.report
        if self.first and report.verdict is Verdict.INCIDENT:
            return f"{self.first.who}: {self.first.kind.replace('-', ' ')}"
        if report.verdict is Verdict.OUT_OF_SCOPE:
            return "Not investigated"
        if not report.has_data:
            return "No data to judge from"
        return "No incident found" if report.verdict is Verdict.HEALTHY else "No clear cause"

    @property
    def lasted(self) -> str:
        """Up to the recovery, or else to the end of the window."""
        if not (self.first and self.first.onset):
            return ""
        return duration(max(0.0, (self.first.ended or self.report.scope.end) - self.first.onset))

    @cached_property
    def figures(self) -> list[EvidenceChart]:
        """Every abnormal signal, most telling first. Where all is well, a few that say so."""
        report, chain = self.report, shared.chain(self.report)
        felt_first = sorted(report.evidence, key=lambda fact: fact.signal not in SYMPTOMS)
        ordered = {fact.id: fact for fact in (*chain, *felt_first)}.values()
        facts = [fact for fact in ordered if fact.abnormal and not fact.change]
        if report.verdict is Verdict.HEALTHY or not facts:
            facts = [fact for fact in chain if fact.curve and not fact.abnormal][
                :_CALM_CHARTS
            ] + facts
        return list(map(self._figure, facts))

    @property
    def leading_figures(self) -> list[EvidenceChart]:
        return self.figures[:_LEADING_CHARTS]

    @property
    def further_figures(self) -> list[EvidenceChart]:
        return self.figures[_LEADING_CHARTS:]

    @cached_property
    def charted(self) -> set[str]:
        return {figure.fact.id for figure in self.figures if figure.chart}

    @property
    def path(self) -> list[PathNode]:
        """Callers show what they felt, and the suspect what gave it away."""
        stops = []
        for name in self.first.path if self.first else ():
            facts = [fact for fact, _ in self.figures if fact.who == name and fact.abnormal]
            is_suspect = self.first and name == self.first.who
            facts.sort(key=lambda f: (bool(f.pattern), not is_suspect and f.signal not in SYMPTOMS))
            stops.append(
                PathNode(name, [fact for fact in facts if self.shift(fact)][:_FACTS_A_STOP])
            )
        return stops

    @cached_property
    def queries(self) -> dict[str, list[Evidence]]:
        """Each once, with the evidence that it gave."""
        gave = defaultdict(list)
        for fact in self.report.evidence:
            gave[fact.query].append(fact)
        return dict(gave)

    @property
    def bars(self) -> list[Bar]:
        timed = [(task, task.offset_seconds or 0.0) for task in self.report.tasks]
        percent = (max(start + task.seconds for task, start in timed) or 1) / 100
        return [
            Bar(task, round(start / percent, 1), round(task.seconds / percent, 1))
            for task, start in timed
        ]

    def citation(self, ids: Sequence[str]) -> list[tuple[str, Evidence | None]]:
        """The pieces of 'E1, E4–E7', each with the evidence that it names."""
        pieces = re.split(r"(E\d+)", shared.citation(ids))
        return [(piece, self.facts.get(piece)) for piece in pieces if piece]

    def tone(self, moment: Moment) -> str:
        if moment.alert:
            return "alert"
        if not (facts := [self.facts[id_] for id_ in moment.evidence if id_ in self.facts]):
            return "plain"
        if any(fact.change for fact in facts):
            return "change"
        suspects = (*self.report.suspects, *self.report.elsewhere)
        if any(one.ended == moment.time and facts[0].id in one.evidence for one in suspects):
            return "recovery"
        return "onset" if moment.time < self.report.scope.end else "plain"

    @staticmethod
    def shift(fact: Evidence) -> str:
        levels = (level for level in (fact.before, fact.during) if level is not None)
        return " → ".join(dict.fromkeys(quantity(level, fact.unit) for level in levels))

    @staticmethod
    def spark(fact: Evidence) -> Drawing | None:
        return spark_of(fact)

    def _figure(self, fact: Evidence) -> EvidenceChart:
        behind = [
            one
            for one in (*self.report.suspects, *self.report.elsewhere)
            if fact.id in one.evidence or fact.who in (one.who, *one.affects)
        ]
        trigger = next((self.facts.get(one.trigger) for one in behind if one.trigger), None)
        goes_on = bool(behind) and not behind[0].ended
        return EvidenceChart(fact, chart_of(fact, self.report.scope, trigger, goes_on))
