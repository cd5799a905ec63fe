"""Advice for trouble that is already over."""

from opsagent.domain.diagnosis import Suspect
from opsagent.domain.report import DiagnosedFindings


def unless_recovered(case: DiagnosedFindings, suspect: Suspect, remedy: str) -> str:
    if not suspect.ended:
        return remedy
    return f"It recovered at {case.scope.clock(suspect.ended)}. If it returns: {remedy}"
