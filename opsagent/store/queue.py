"""The server's queue of alert groups, their jobs, and the receipts of what was published."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256
from sqlite3 import Connection
from typing import NamedTuple

from opsagent.domain.evidence import Alert, AlertGroup
from opsagent.store.database import Database, StoreError
from opsagent.util.units import DAY, MINUTE

MAX_WAITING = 100
# As in the history, trouble with a shorter pause than this is one incident.
_PAUSE = 30 * MINUTE
_FLICKER = MINUTE  # some senders date an alert anew each time that they send it
# Far beyond any repeat_interval, which Alertmanager's own five days of memory bound.
_REMEMBERED = 30 * DAY
_MAX_ALERTS = 2000  # of one episode; more would say nothing new

# An onset moves by a step or two when the window does.
_SAME_ONSET = 5 * MINUTE


class QueueResult(StrEnum):
    QUEUED = "queued"
    KNOWN = "known"
    RESOLVED = "resolved"
    IGNORED = "ignored"
    REFUSED = "refused"


class _AlertEpisode(NamedTuple):
    number: int
    first: float
    last: float
    members: str  # digests of label sets
    resolved: bool
    alerts: str | None

    def holds(self, alert: Alert) -> bool:
        return self.first <= alert.started <= self.last

    def goes_on_with(self, firing: Sequence[Alert], new: Sequence[Alert]) -> bool:
        if not any(self.first - _PAUSE <= one.started <= self.last + _PAUSE for one in new):
            return False
        if any(map(self.holds, firing)):
            return True
        # An alert that starts again had ended, though `send_resolved: false` hides that.
        apart = (a for a in new if not self.first - _FLICKER < a.started < self.last + _FLICKER)
        return not self.resolved and set(self.members.split()).isdisjoint(map(_member, apart))


def take(
    connection: Connection, context: str, seat: int, group: AlertGroup, now: float
) -> QueueResult:
    """A refused notification leaves no trace, so it is new when it is sent again."""
    group = AlertGroup(key=group.key, alerts=tuple(a for a in group.alerts if not a.is_heartbeat))
    if not group.alerts:
        return QueueResult.IGNORED
    where, firing = (context, _digest(group.key)), group.firing
    connection.execute("DELETE FROM episodes WHERE due IS NULL AND heard < ?", [now - _REMEMBERED])
    rows = connection.execute(
        f"SELECT {', '.join(_AlertEpisode._fields)} FROM episodes "
        "WHERE context = ? AND group_key = ? "
        "ORDER BY number DESC",
        where,
    )
    known = list(map(_AlertEpisode._make, rows))
    new = [alert for alert in firing if not any(episode.holds(alert) for episode in known)]
    joined = next((episode for episode in known if episode.goes_on_with(firing, new)), None)
    if new and not joined and waiting(connection, context) >= MAX_WAITING:
        return QueueResult.REFUSED
    for episode in known:
        if episode is joined or any(map(episode.holds, group.alerts)):
            own = [*filter(episode.holds, firing), *(new if episode is joined else ())]
            _update(connection, episode, own, now)
    if joined or not new:
        return QueueResult.KNOWN if firing else QueueResult.RESOLVED
    starts, written = [alert.started for alert in new], _written(group.key, new)
    connection.execute(
        "INSERT INTO episodes (context, group_key, first, last, members, heard, seat, alerts, due) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [*where, min(starts), max(starts), _members("", new), now, seat, written, now],
    )
    return QueueResult.QUEUED


def waiting(connection: Connection, context: str) -> int:
    """How many episodes have no report yet."""
    query = "SELECT count(*) FROM episodes WHERE context = ? AND due IS NOT NULL AND report IS NULL"
    return int(connection.execute(query, [context]).fetchone()[0])


def read_group(written: str) -> AlertGroup:
    return AlertGroup.model_validate(json.loads(written))


def _update(
    connection: Connection, episode: _AlertEpisode, firing: list[Alert], now: float
) -> None:
    starts, written = [episode.first, episode.last, *(a.started for a in firing)], episode.alerts
    if written and firing:
        earlier = read_group(written)
        written = _written(earlier.key, [*earlier.alerts, *firing])
    members = _members(episode.members, firing)
    connection.execute(
        "UPDATE episodes SET first = ?, last = ?, members = ?, resolved = ?, heard = ?, alerts = ? "
        "WHERE number = ?",
        [min(starts), max(starts), members, not firing, now, written, episode.number],
    )


def _written(key: str, alerts: Iterable[Alert]) -> str:
    distinct = sorted({_member(one): one for one in alerts}.values(), key=lambda one: one.started)
    # The model's own JSON would round the times to seconds.
    return json.dumps(AlertGroup(key=key, alerts=tuple(distinct[:_MAX_ALERTS])).model_dump())


def _members(earlier: str, alerts: Iterable[Alert]) -> str:
    return " ".join(list(dict.fromkeys([*earlier.split(), *map(_member, alerts)]))[:_MAX_ALERTS])


def _member(alert: Alert) -> str:
    return _digest(repr((alert.name, sorted(alert.labels.items()))))


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:20]


class AlertJob(NamedTuple):
    number: int
    alerts: str | None  # until there is a report
    report: str | None
    destinations: str  # those that have yet to get it, with spaces between
    tries: int  # that ended in a failure which may pass
    crashes: int  # tries that the server did not survive


def seats(connection: Connection, context: str) -> set[int]:
    """Of the servers that have work left."""
    query = "SELECT DISTINCT seat FROM episodes WHERE context = ? AND due IS NOT NULL"
    return {seat for (seat,) in connection.execute(query, [context])}


def adopt(connection: Connection, context: str, vacant: int, seat: int) -> None:
    """Whatever was running there was cut off by its server's death."""
    connection.execute(
        "UPDATE episodes SET seat = ?, crashes = crashes + running, running = 0 "
        "WHERE context = ? AND seat = ? AND due IS NOT NULL",
        [seat, context, vacant],
    )


def next_due(connection: Connection, context: str, seat: int, now: float) -> AlertJob | None:
    row = connection.execute(
        f"SELECT {', '.join(AlertJob._fields)} FROM episodes "
        "WHERE context = ? AND seat = ? AND due <= ? AND NOT running ORDER BY due LIMIT 1",
        [context, seat, now],
    ).fetchone()
    return AlertJob._make(row) if row else None


def begin(connection: Connection, number: int) -> None:
    connection.execute("UPDATE episodes SET running = 1 WHERE number = ?", [number])


def put_back(connection: Connection, numbers: Collection[int]) -> None:
    connection.executemany(
        "UPDATE episodes SET running = 0 WHERE number = ?", [(number,) for number in numbers]
    )


def note_crash(connection: Connection, number: int) -> None:
    connection.execute(
        "UPDATE episodes SET running = 0, crashes = crashes + 1 WHERE number = ?", [number]
    )


def postpone(connection: Connection, number: int, until: float) -> None:
    connection.execute(
        "UPDATE episodes SET running = 0, tries = tries + 1, due = ? WHERE number = ?",
        [until, number],
    )


def note_report(connection: Connection, number: int, id_: str) -> None:
    connection.execute(
        "UPDATE episodes SET alerts = NULL, report = ?, tries = 0, crashes = 0 WHERE number = ?",
        [id_, number],
    )


def leave(connection: Connection, number: int, destinations: Sequence[str]) -> None:
    """With none left, the episode is finished."""
    connection.execute(
        "UPDATE episodes SET destinations = ? WHERE number = ?", [" ".join(destinations), number]
    )
    if not destinations:
        connection.execute(
            "UPDATE episodes SET alerts = NULL, due = NULL, running = 0 WHERE number = ?", [number]
        )


@dataclass(frozen=True, slots=True)
class WorkerLock:
    number: int
    lock: sqlite3.Connection

    def close(self) -> None:
        self.lock.close()


def first_vacant(database: Database, context: str) -> WorkerLock:
    number = 0
    while not (seat := if_vacant(database, context, number)):
        number += 1
    return seat


def if_vacant(database: Database, context: str, number: int) -> WorkerLock | None:
    folder = database.path.parent / "locks"
    path = folder / f"{database.path.stem}-{sha256(context.encode()).hexdigest()[:12]}-{number}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error:
            lock.close()
            raise
    except (OSError, sqlite3.Error) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            return None
        raise StoreError(
            f"Cannot lock {path}: {getattr(error, 'strerror', error)}.",
            "Make its folder writable, or set OPSAGENT_HOME.",
        ) from None
    return WorkerLock(number, lock)


class Receipt(NamedTuple):
    """Named as the columns are."""

    target: str  # a digest of the address
    mark: str  # of the findings
    subject: str  # of what was blamed and, except in a server, asked; whatever the window
    onset: float | None = None
    held_until: float = 0.0  # by whoever is sending it
    sent: float | None = None  # when the last request left that may have arrived
    result: str | None = None  # once it is known to have: a ticket's key, or else empty

    def began_with(self, other: "Receipt") -> bool:
        if self.onset is None or other.onset is None:
            return False
        return abs(self.onset - other.onset) <= _SAME_ONSET


_COLUMNS = ", ".join(Receipt._fields)


def related(connection: Connection, receipt: Receipt) -> list[Receipt]:
    """Those of the same target with its mark or its subject."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM receipts WHERE target = :target AND mark = :mark UNION "
        f"SELECT {_COLUMNS} FROM receipts WHERE target = :target AND subject = :subject",
        receipt._asdict(),
    )
    return list(map(Receipt._make, rows))


def put(connection: Connection, receipt: Receipt) -> None:
    places = ", ".join("?" * len(receipt))
    connection.execute(f"INSERT OR REPLACE INTO receipts ({_COLUMNS}) VALUES ({places})", receipt)
