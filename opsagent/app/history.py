"""Saves reports, and finds similar incidents and runbooks for them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from os.path import realpath
from pathlib import Path
from sqlite3 import Connection
from typing import TYPE_CHECKING

from opsagent.app.runtime import Runtime
from opsagent.conversation.state import InMemoryStore, MemoryStore
from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.report import PastIncident, Report, RunbookSection
from opsagent.errors import OutOfTimeError, OutputError, UsageError
from opsagent.render.shared import as_json
from opsagent.settings.files import cache_folder, data_folder, expanded
from opsagent.store import conversations, incidents
from opsagent.store.conversations import ConversationKey
from opsagent.store.database import FILE, SIMULATED_FILE, Database, in_memory
from opsagent.store.incidents import HistoryEntry, read_id, similar
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE

if TYPE_CHECKING:
    from opsagent.runbooks.index import RunbookLibrary

_MAX_SIMILAR = 3
_MAX_NAME_LENGTH = 100

_UNITS = {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_MAX_RESOLUTION_LENGTH = 4000

_DEMO = Path(__file__).parents[1] / "demo" / "runbooks"
_MAX_CITING_SECONDS = 10  # for which a finished report may wait on a first indexing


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


@dataclass(frozen=True, slots=True)
class History:
    """Ids are unique over all contexts, so one that is named is found in any of them."""

    desk: Runtime
    all_contexts: bool = False

    @property
    def _context(self) -> str | None:
        return None if self.all_contexts else context_of(self.desk)

    def entries(
        self,
        service: str | None = None,
        verdict: str | None = None,
        since: str | None = None,
        before: str | None = None,
    ) -> list[HistoryEntry]:
        first = float("-inf") if since is None else self._instant("--since", since)
        last = float("inf") if before is None else self._instant("--before", before)
        names = [service, self.desk.settings.aliases.get(service, service)] if service else []
        with database().reading() as connection:
            return [
                one
                for one in incidents.entries(connection, self._context)
                if first <= one.asked < last
                and verdict in (None, one.verdict)
                and (not names or any(map(one.concerns, names)))
            ]

    def opened(self, id_: str) -> tuple[HistoryEntry, str]:
        """With its report's JSON, as it was written."""
        with database().reading() as connection:
            entry = _named(connection, id_)
            return entry, incidents.written_of(connection, entry.id)

    def all_opened(self) -> list[tuple[HistoryEntry, str]]:
        with database().reading() as connection:
            entries = incidents.entries(connection, self._context)
            return [(one, incidents.written_of(connection, one.id)) for one in entries]

    def resolve(self, id_: str, cause: str | None, fix: str | None) -> HistoryEntry:
        """What is not given stays, and what is given as empty is taken back."""
        given = {name: text for name, text in (("cause", cause), ("fix", fix)) if text is not None}
        if not given:
            raise UsageError("There is nothing to record.", "Give --cause, --fix or both.")
        if long := [name for name, text in given.items() if len(text) > _MAX_RESOLUTION_LENGTH]:
            raise UsageError(
                f"--{long[0]} has over {_MAX_RESOLUTION_LENGTH:,} characters.",
                "Shorten it, and link to the full account.",
            )
        masked = {name: self.desk.mask(text).strip() or None for name, text in given.items()}
        self.opened(id_)  # a wrong id must not create a store
        with database().writing() as connection:
            entry = _named(connection, id_)
            cause, fix = masked.get("cause", entry.cause), masked.get("fix", entry.fix)
            when = self.desk.clock(None)[0] if cause or fix else None
            entry = entry._replace(cause=cause, fix=fix, resolved=when)
            incidents.resolve(connection, entry)
        return entry

    def delete(self, ids: Sequence[str]) -> list[ConversationKey]:
        """Returns the conversations that went with them, as those quote their text."""
        with database().writing() as connection:
            incidents.delete(connection, ids)
            quoting = conversations.mentioning(connection, ids)
            conversations.forget(connection, quoting)
        return quoting

    def conversations(self) -> dict[ConversationKey, float]:
        with database().reading() as connection:
            return conversations.last_used(connection, self._context)

    def forget(self, keys: Sequence[ConversationKey]) -> None:
        with database().writing() as connection:
            conversations.forget(connection, keys)

    def _instant(self, flag: str, text: str) -> float:
        now, zone = self.desk.clock(None)
        if ago := re.fullmatch(r"(\d{1,6}) ?([mhdw])", text.strip().lower()):
            return now - int(ago[1]) * _UNITS[ago[2]]
        try:
            moment = datetime.fromisoformat(text.strip())
            return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
        except ValueError:
            raise UsageError(
                f"Cannot read {flag} {one_line(text, 40)!r}.",
                "Give a duration such as 12h, 30d or 2w, or a date such as 2026-09-18.",
            ) from None


def _named(connection: Connection, text: str) -> HistoryEntry:
    if text.strip().upper().startswith("DEMO-"):
        raise UsageError(
            "The demo's reports are not in the history.",
            "`opsagent serve --demo` shows them. To publish one, give --publish with --demo.",
        )
    if not (id_ := read_id(text)):
        raise UsageError(
            f"{one_line(text, 40)!r} is not an id.",
            "Give one such as INC-20260918-01; `opsagent history list` shows them.",
        )
    if not (entry := incidents.entry_of(connection, id_)):
        raise UsageError(f"The history has no {id_}.", "See `opsagent history list`.")
    return entry


def _folders(desk: Runtime) -> tuple[Path, ...]:
    usual = (_DEMO,) if desk.simulated else desk.settings.runbooks
    return tuple(dict.fromkeys(map(expanded, desk.choices.runbooks or usual)))


def described(desk: Runtime) -> list[str]:
    folders = _folders(desk)
    return ["the demo's runbooks" if one == _DEMO else f"the runbooks in {one}" for one in folders]


def _library(desk: Runtime) -> "RunbookLibrary":
    from opsagent.runbooks.index import RunbookLibrary

    settings, folders = desk.settings, _folders(desk)
    return RunbookLibrary(
        tuple(dict.fromkeys(Path(realpath(folder)) for folder in folders)),
        None if folders == (_DEMO,) else cache_folder(),
        settings.context or "",
        (*settings.mask, "", *sorted(settings.secrets)),
    )


def file_names(desk: Runtime, context: Context) -> list[str]:
    if not _folders(desk):
        return []
    context.last_source = "The runbooks' index"
    return _library(desk).consult(lambda index: index.file_names(), context)


def search_runbooks(desk: Runtime, words: str, most: int, context: Context) -> list[RunbookSection]:
    if not _folders(desk):
        return []
    from opsagent.runbooks.search import best_sections

    context.last_source = "The runbooks' index"
    return _library(desk).consult(lambda index: best_sections(index, words, most), context)


def with_runbooks(
    report: Report, desk: Runtime, services: Callable[[Context], list[str]]
) -> Report:
    if report.verdict is not Verdict.INCIDENT or not report.suspects or not _folders(desk):
        return report
    deadline = Deadline(min(desk.settings.timeout, _MAX_CITING_SECONDS))
    context, section = Context("runbooks", deadline, mask=desk.mask), None
    try:
        from opsagent.runbooks.search import section_for

        known = services(context)
        section = _library(desk).consult(lambda index: section_for(index, report, known), context)
    except OutOfTimeError:
        context.note_gap("No runbook is cited: indexing is not finished. The next run goes on.")
    except Exception as error:  # noqa: BLE001 - nothing here may cost the report
        context.note_gap(f"No runbook is cited. {error}")
    runbooks = (section,) if section else ()
    return report.model_copy(update={"runbooks": runbooks, "gaps": (*report.gaps, *context.gaps)})
