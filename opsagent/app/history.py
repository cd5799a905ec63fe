"""The history of investigations: saving, searching and the work of the `history` commands."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

from opsagent.app.runtime import Runtime
from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.report import DiagnosedFindings, PastIncident, Report
from opsagent.errors import OutputError, UsageError
from opsagent.render.shared import as_json
from opsagent.settings.files import data_folder
from opsagent.store import conversations, incidents
from opsagent.store.conversations import ConversationKey
from opsagent.store.database import DEMO_FILE, HISTORY_FILE, Database, in_memory
from opsagent.store.incidents import HistoryEntry, parse_id
from opsagent.store.masked import masked_entry, masked_json
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE

_MAX_SIMILAR = 3
_MAX_RESOLUTION_LENGTH = 4000
_SECONDS_IN = {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}


def database(simulated: bool = False) -> Database:
    """Return the store. The demo's reports have one of their own."""
    return Database(data_folder() / (DEMO_FILE if simulated else HISTORY_FILE))


def save_report(report: Report, runtime: Runtime) -> Report:
    """Save the report if the options say so. Return it with its id, or with a warning."""
    if report.verdict is Verdict.OUT_OF_SCOPE or not _saves_reports(runtime):
        return report
    try:
        with database(report.simulated).writing() as connection:
            # If the comparison failed on a damaged row, it raises here too, before any write.
            if not report.similar:
                _most_similar(report, incidents.entries(connection, runtime.context_name), runtime)
            return insert_report(connection, report, runtime)
    except OutputError as error:
        warning = Gap(text=runtime.mask(f"Not saved. {error}"), warning=True)
        return report.model_copy(update={"gaps": (*report.gaps, warning)})


def insert_report(connection: Connection, report: Report, runtime: Runtime) -> Report:
    """Save the report in the caller's transaction, and return it with its id."""
    entry = _entry(report, runtime)
    day = datetime.fromtimestamp(entry.asked, report.scope.zone)
    id_ = incidents.next_id(connection, day, report.simulated)
    saved = report.model_copy(update={"id": id_})
    cited = [past.id for past in report.similar]
    incidents.add(connection, entry._replace(id=id_), as_json(saved), cited)
    return saved


def similar_incidents(
    findings: DiagnosedFindings, runtime: Runtime, gaps: list[Gap]
) -> list[PastIncident]:
    """Return the past incidents that are most like this one. A failure is added to `gaps`."""
    if runtime.simulated:
        return _most_similar(findings, _demo_entries(runtime), runtime)
    try:
        with database().reading() as connection:  # it explains the errors of a damaged row too
            past = incidents.entries(connection, runtime.context_name)
            return _most_similar(findings, past, runtime)
    except OutputError as error:
        if not _saves_reports(runtime):  # saving meets the same fault, and reports it
            gaps.append(Gap(text=f"Not compared with past incidents. {error}", warning=True))
        return []


def search_incidents(
    runtime: Runtime,
    words: str,
    services: Sequence[str],
    kind: Kind | None,
    limit: int,
    context: Context,
) -> list[PastIncident]:
    with _noting_failure(context), _reading(runtime) as connection:
        entries = incidents.search(connection, runtime.context_name, words, services, kind, limit)
        return [masked_entry(entry, runtime.mask).with_logs() for entry in entries]
    return []


def find_incident(runtime: Runtime, id_: str, context: Context) -> PastIncident | None:
    with _noting_failure(context), _reading(runtime) as connection:
        entry = incidents.entry_of(connection, parse_id(id_) or "")
        if entry and entry.context == runtime.context_name:
            return masked_entry(entry, runtime.mask).with_logs()
    return None


def _most_similar(
    report: Report | DiagnosedFindings, past: list[HistoryEntry], runtime: Runtime
) -> list[PastIncident]:
    entries = incidents.similar(_entry(report, runtime), past, _MAX_SIMILAR)
    return [masked_entry(entry, runtime.mask).as_past() for entry in entries]


def _saves_reports(runtime: Runtime) -> bool:
    return runtime.options.save_simulated if runtime.simulated else runtime.options.save


def _entry(report: Report | DiagnosedFindings, runtime: Runtime) -> HistoryEntry:
    return HistoryEntry.of(report, runtime.context_name, runtime.clock()[0])


@contextmanager
def _reading(runtime: Runtime) -> Iterator[Connection]:
    with in_memory() if runtime.simulated else database().reading() as connection:
        for entry in _demo_entries(runtime) if runtime.simulated else ():
            incidents.add(connection, entry, "{}")
        yield connection


@contextmanager
def _noting_failure(context: Context) -> Iterator[None]:
    try:
        yield
    except OutputError as error:
        text = f"Past incidents were not searched. {context.error_text(error)}"
        context.gaps.append(Gap(text=text, warning=True))


def _demo_entries(runtime: Runtime) -> list[HistoryEntry]:
    from opsagent.demo.past import PAST_INCIDENTS

    return [
        HistoryEntry(
            **incident.model_dump(exclude={"time"}),
            context=runtime.context_name,
            asked=incident.time,
            began=incident.time,
            ended=incident.time,
            question="",
            services=incident.service or "",
            signs="",
            resolved=incident.time if incident.fix else None,
        )
        for incident in PAST_INCIDENTS
    ]


@dataclass(frozen=True, slots=True)
class History:
    """The work of the `history` commands. An id is unique, so it is found in any context."""

    runtime: Runtime
    all_contexts: bool = False

    @property
    def _context(self) -> str | None:
        return None if self.all_contexts else self.runtime.context_name

    def entries(
        self,
        service: str | None = None,
        verdict: str | None = None,
        since: str | None = None,
        before: str | None = None,
    ) -> list[HistoryEntry]:
        """Return entries as they were saved. Pass those that are to be shown to `masked`."""
        first = float("-inf") if since is None else self._read_time("--since", since)
        last = float("inf") if before is None else self._read_time("--before", before)
        names = [service, self.runtime.settings.aliases.get(service, service)] if service else []
        with database().reading() as connection:
            return [
                entry
                for entry in incidents.entries(connection, self._context)
                if first <= entry.asked < last
                and verdict in (None, entry.verdict)
                and (not names or any(map(entry.concerns, names)))
            ]

    def masked(self, entries: Sequence[HistoryEntry]) -> list[HistoryEntry]:
        return [masked_entry(entry, self.runtime.mask) for entry in entries]

    def get_masked(self, id_: str) -> tuple[HistoryEntry, str]:
        """Return an entry and its report's JSON, to be shown."""
        entry, written = self.get(id_)
        return masked_entry(entry, self.runtime.mask), masked_json(written, self.runtime.mask)

    def get(self, id_: str) -> tuple[HistoryEntry, str]:
        """Return an entry and its report's JSON, as that was saved."""
        with database().reading() as connection:
            entry = _entry_by_id(connection, id_)
            return entry, incidents.report_json_of(connection, entry.id)

    def get_all(self) -> list[tuple[HistoryEntry, str]]:
        with database().reading() as connection:
            entries = incidents.entries(connection, self._context)
            return [(entry, incidents.report_json_of(connection, entry.id)) for entry in entries]

    def resolve(self, id_: str, cause: str | None, fix: str | None) -> HistoryEntry:
        """Record the cause and the fix. None keeps the stored text, and an empty one erases it."""
        given = {name: text for name, text in (("cause", cause), ("fix", fix)) if text is not None}
        if not given:
            raise UsageError("There is nothing to record.", "Give --cause, --fix or both.")
        if long := [name for name, text in given.items() if len(text) > _MAX_RESOLUTION_LENGTH]:
            raise UsageError(
                f"--{long[0]} has over {_MAX_RESOLUTION_LENGTH:,} characters.",
                "Shorten it, and link to the full account.",
            )
        masked = {name: self.runtime.mask(text).strip() or None for name, text in given.items()}
        self.get(id_)  # a wrong id must not create a store
        with database().writing() as connection:
            entry = _entry_by_id(connection, id_)
            cause, fix = masked.get("cause", entry.cause), masked.get("fix", entry.fix)
            when = self.runtime.clock()[0] if cause or fix else None
            entry = entry._replace(cause=cause, fix=fix, resolved=when)
            incidents.resolve(connection, entry)
        return entry

    def delete(self, ids: Sequence[str]) -> list[ConversationKey]:
        """Delete investigations and the conversations that quote them. Return those."""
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

    def _read_time(self, flag: str, text: str) -> float:
        now, zone = self.runtime.clock()
        if ago := re.fullmatch(r"(\d{1,6}) ?([mhdw])", text.strip().lower()):
            return now - int(ago[1]) * _SECONDS_IN[ago[2]]
        try:
            moment = datetime.fromisoformat(text.strip())
            return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
        except ValueError:
            raise UsageError(
                f"Cannot read {flag} {one_line(text, 40)!r}.",
                "Give a duration such as 12h, 30d or 2w, or a date such as 2026-09-18.",
            ) from None


def _entry_by_id(connection: Connection, text: str) -> HistoryEntry:
    if text.strip().upper().startswith("DEMO-"):
        raise UsageError(
            "The demo's reports are not in the history.",
            "`opsagent serve --demo` shows them. To publish one, give --publish with --demo.",
        )
    if not (id_ := parse_id(text)):
        raise UsageError(
            f"{one_line(text, 40)!r} is not an id.",
            "Give one such as INC-20260918-01; `opsagent history list` shows them.",
        )
    if not (entry := incidents.entry_of(connection, id_)):
        raise UsageError(f"The history has no {id_}.", "See `opsagent history list`.")
    return entry
