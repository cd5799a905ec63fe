"""Writes what a report says of a model's hypothesis that took the lead."""

from dataclasses import replace

from opsagent.domain.diagnosis import Standing
from opsagent.domain.evidence import Statement
from opsagent.domain.report import DiagnosedFindings, Summary


def with_models_find(case: DiagnosedFindings, summary: Summary) -> Summary:
    """Say whose find the first suspect is, and what rules alone made of it."""
    leading = (h for h in case.diagnosis.hypotheses if h.standing is Standing.LEADS)
    if not ((find := next(leading, None)) and (culprit := case.culprit)):
        return summary
    text = (
        f"The model proposed {culprit.service} ({culprit.kind}), and code checked its evidence, "
        f"its timing and the calls; {find.reason}."
    )
    credit = Statement(text=text, evidence=find.evidence)
    return replace(summary, inferences=(credit, *summary.inferences))
