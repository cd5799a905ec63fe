"""The runbooks of a run."""

from opsagent.domain.context import Context
from opsagent.domain.knowledge import RunbookSection
from opsagent.domain.report import Report
from opsagent.runs.desk import Desk


def described(desk: Desk) -> list[str]:
    return []  # TEMPORARY


def search(desk: Desk, words: str, most: int, context: Context) -> list[RunbookSection]:
    return []  # TEMPORARY


def with_runbooks(report: Report, desk: Desk) -> Report:
    return report  # TEMPORARY
