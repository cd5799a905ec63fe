"""The history of a run's context."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

from opsagent.conversation.state import InMemoryStore, MemoryStore
from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.report import PastIncident, Report
from opsagent.errors import OutputError, UsageError
from opsagent.render.shared import as_json
from opsagent.runs.desk import Runtime
from opsagent.settings.files import data_folder
from opsagent.store import incidents
from opsagent.store.database import FILE, SIMULATED_FILE, Database, in_memory
from opsagent.store.incidents import HistoryEntry, read_id, similar

if TYPE_CHECKING:
    from sqlite3 import Connection

_MAX_SIMILAR = 3
_MAX_NAME_LENGTH = 100


def database(simulated: bool = False) -> Database:
    return Database(data_folder() / (SIMULATED_FILE if simulated else FILE))


def context_of(desk: Runtime) -> str:
    return desk.settings.context or ""


def search_incidents(
    desk: Runtime,
    words: str,
    services: Sequence[str],
    kind: Kind | None,
    most: int,
    context: Context,
) -> list[PastIncident]:
    from opsagent.store.incidents import search

    with _noting_failure(context), _reading(desk) as connection:
        found = search(connection, context_of(desk), words, services, kind, most)
        return [one.with_logs() for one in found]
    return []


def find(desk: Runtime, id_: str, context: Context) -> PastIncident | None:
    with _noting_failure(context), _reading(desk) as connection:
        entry = incidents.entry_of(connection, read_id(id_) or "")
        return entry.with_logs() if entry and entry.context == context_of(desk) else None
    return None


def save_report(report: Report, desk: Runtime) -> Report:
    """With similar past incidents, and the id under which it was saved."""
    if report.verdict is Verdict.OUT_OF_SCOPE:
        return report
    save = desk.choices.save_simulated if report.simulated else desk.choices.save
    lost = "Not saved." if save else "Not compared with past incidents."
    try:
        report = compared(report, desk)
        if not save:
            return report
        with database(report.simulated).writing() as connection:
            return added(connection, report, desk)
    except OutputError as error:
        warning = Gap(text=desk.mask(f"{lost} {error}"), warning=True)
        return report.model_copy(update={"gaps": (*report.gaps, warning)})


def memory_store(
    desk: Runtime, conversation: str | None, warn: Callable[[str], None]
) -> MemoryStore:
    if conversation is None:
        return InMemoryStore()
    from opsagent.store.conversations import ConversationKey, DatabaseMemoryStore

    name = conversation.strip()
    # Masked, two names could become one.
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and desk.mask(name) == name):
        raise UsageError(
            f"--conversation needs a name of 1 to {_MAX_NAME_LENGTH} characters, with no secret or "
            "e-mail address in it.",
            "Give one such as night-shift.",
        )
    return DatabaseMemoryStore(
        database(), ConversationKey(context_of(desk), desk.simulated, name), warn
    )


def compared(report: Report, desk: Runtime) -> Report:
    this = _entry(report, desk)

    def citing(past: list[HistoryEntry]) -> Report:
        alike = similar(this, past, _MAX_SIMILAR)
        return report.model_copy(update={"similar": tuple(one.as_past() for one in alike)})

    if report.simulated:
        return citing(_demo_entries(desk))
    with database().reading() as connection:  # which explains what a damaged row raises
        return citing(incidents.entries(connection, this.context))


def added(connection: "Connection", report: Report, desk: Runtime) -> Report:
    """Saves it in the caller's transaction, and gives it its id."""
    this = _entry(report, desk)
    day = datetime.fromtimestamp(this.asked, report.scope.zone)
    id_ = incidents.next_id(connection, day, report.simulated)
    saved = report.model_copy(update={"id": id_})
    quoted = [one.id for one in report.similar]
    incidents.add(connection, this._replace(id=id_), as_json(saved), quoted)
    return saved


def _entry(report: Report, desk: Runtime) -> HistoryEntry:
    return HistoryEntry.of(report, context_of(desk), desk.clock(None)[0])


@contextmanager
def _reading(desk: Runtime) -> Iterator["Connection"]:
    with in_memory() if desk.simulated else database().reading() as connection:
        for entry in _demo_entries(desk) if desk.simulated else ():
            incidents.add(connection, entry, "{}")
        yield connection


@contextmanager
def _noting_failure(context: Context) -> Iterator[None]:
    try:
        yield
    except OutputError as error:
        text = context.mask(f"Past incidents were not searched. {error}")
        context.gaps.append(Gap(text=text, warning=True))


def _demo_entries(desk: Runtime) -> list[HistoryEntry]:
    from opsagent.demo.past import PAST_INCIDENTS

    return [
        HistoryEntry(
            **one.model_dump(exclude={"time"}),
            context=context_of(desk),
            asked=one.time,
            began=one.time,
            ended=one.time,
            question="",
            services=one.service or "",
            signs="",
            resolved=one.time if one.fix else None,
        )
        for one in PAST_INCIDENTS
    ]
