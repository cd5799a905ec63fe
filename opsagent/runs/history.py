"""What the `history` commands do."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

from opsagent.errors import UsageError
from opsagent.runs.desk import Runtime
from opsagent.runs.past import context_of, database
from opsagent.store import conversations, incidents
from opsagent.store.conversations import ConversationKey
from opsagent.store.incidents import HistoryEntry, read_id
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE

_UNITS = {"m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_MAX_RESOLUTION_LENGTH = 4000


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
