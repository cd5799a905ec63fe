"""Writes what a report says of a model's hypothesis that took the lead."""

from dataclasses import replace

from opsagent.domain.diagnosis import Standing
from opsagent.domain.evidence import Statement
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.domain.signals import Subtype
from opsagent.report.inferences import unless_recovered


def with_models_find(case: DiagnosedFindings, summary: Summary) -> Summary:
    """Say whose find the first suspect is, and name a log line that is its trigger."""
    leading = (h for h in case.diagnosis.hypotheses if h.standing is Standing.LEADS)
    if not ((find := next(leading, None)) and (culprit := case.culprit)):
        return summary
    text = (
        f"The model proposed {culprit.service} ({culprit.kind}), and code checked its evidence, "
        f"its timing and the calls; {find.reason}."
    )
    credit = Statement(text=text, evidence=find.evidence)
    summary = replace(summary, inferences=(credit, *summary.inferences))
    line = next((fact for fact in case.evidence if fact.id == culprit.trigger), None)
    if not (line and line.onset and line.subtype is Subtype.RARE_LINE):
        return summary
    remedy = f"Find what changed in {line.service} at {case.scope.clock(line.onset)}, and undo it."
    undo = Action(
        text=unless_recovered(case, culprit, remedy), urgency=Urgency.NOW, evidence=(line.id,)
    )
    later = (
        action.model_copy(update={"urgency": Urgency.NEXT})
        if action.urgency is Urgency.NOW
        else action
        for action in summary.actions
    )
    conclusion = summary.conclusion
    if line.statement not in conclusion:
        conclusion += f" The likely trigger, in {line.service}: {line.statement}."
    return replace(summary, conclusion=conclusion, actions=(undo, *later))
