"""Sums a casefile up by rules: the conclusion, the reasoning and what to do."""

from opsagent.domain.report import DiagnosedFindings, Summary
from opsagent.supervisor.synthesis.actions import actions
from opsagent.supervisor.synthesis.conclusion import conclusion
from opsagent.supervisor.synthesis.deductions import with_deduced_advice
from opsagent.supervisor.synthesis.reasoning import inferences, ruled_out


def sum_up(case: DiagnosedFindings) -> Summary:
    advice = with_deduced_advice(case, actions(case))
    summary = Summary(conclusion(case), tuple(inferences(case)), tuple(ruled_out(case)), advice)
    if not case.alerts:
        return summary
    from opsagent.supervisor.synthesis.alerts import with_alerts_answered

    return with_alerts_answered(case, summary)
