"""The history of a run's context."""

from collections.abc import Callable, Sequence

from opsagent.conversation.memory import PassingShelves, Shelves
from opsagent.domain.context import Context
from opsagent.domain.diagnosis import Kind
from opsagent.domain.knowledge import PastIncident
from opsagent.domain.report import Report
from opsagent.runs.desk import Desk


def search(
    desk: Desk, words: str, services: Sequence[str], kind: Kind | None, most: int, context: Context
) -> list[PastIncident]:
    return []  # TEMPORARY


def find(desk: Desk, id_: str, context: Context) -> PastIncident | None:
    return None  # TEMPORARY


def filed(report: Report, desk: Desk) -> Report:
    """With similar past incidents, and the id under which it was saved."""
    return report  # TEMPORARY


def shelves(desk: Desk, conversation: str | None, warn: Callable[[str], None]) -> Shelves:
    return PassingShelves()  # TEMPORARY
