"""What a run has found so far, and its diagnosis before and after a model adds to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.diagnosis import Hypothesis, Verdict
from opsagent.domain.evidence import Gap
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.signals import DETAILS
from opsagent.supervisor.findings import diagnose_findings, gaps_of_failed
from opsagent.supervisor.scheduler import TaskOutcome

_GRAVITY = (Verdict.HEALTHY, Verdict.INCONCLUSIVE, Verdict.INCIDENT)


@dataclass(frozen=True)
class Case:
    question: str
    inputs: Inputs
    outcomes: Sequence[TaskOutcome]
    also_about: Sequence[str] = ()  # services that a model read into the question

    @cached_property
    def findings(self) -> DiagnosedFindings:
        return diagnose_findings(self.question, self.inputs, self.outcomes, self.also_about)

    def followed_up(
        self, outcomes: Sequence[TaskOutcome], gaps: Sequence[Gap], also_about: Sequence[str]
    ) -> "Case":
        """Add what a model's tasks measured. That can make the verdict graver, but never milder."""
        found = [outcome.finding for outcome in outcomes if outcome.finding]
        gaps = [*gaps, *gaps_of_failed(outcomes), *(gap for one in found for gap in one.gaps)]
        inputs = replace(self.inputs, gaps=[*self.inputs.gaps, *gaps])
        unranked = Case(self.question, inputs, [*self.outcomes, *outcomes], also_about)
        facts = (fact for finding in found for fact in finding.evidence)
        if not (measured := [f for f in facts if not (f.model_written or f.subtype in DETAILS)]):
            return unranked
        ranked = replace(unranked, inputs=replace(inputs, evidence=[*inputs.evidence, *measured]))
        milder = _GRAVITY.index(ranked.findings.verdict) < _GRAVITY.index(self.findings.verdict)
        return unranked if milder else ranked

    def weighing(self, hypotheses: Sequence[Hypothesis]) -> DiagnosedFindings:
        """Diagnose again with hypotheses that cite `findings`. Its facts keep their ids."""
        ids = self.findings.task_ids
        cited = [
            hypothesis.model_copy(
                update={
                    "evidence": tuple(ids[id_] for id_ in hypothesis.evidence),
                    "trigger": hypothesis.trigger and ids[hypothesis.trigger],
                }
            )
            for hypothesis in hypotheses
        ]
        return diagnose_findings(
            self.question, self.inputs, self.outcomes, self.also_about, cited, list(ids.values())
        )
