"""The server's queue of alert groups, its workers' locks, and receipts for what was published.

Notifications are sorted into episodes, and each episode is investigated once. After that only
digests of its alerts are kept, so deleting the report leaves no text behind. Functions that take a
connection work within the caller's transaction.
"""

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
_MAX_PAUSE = 30 * MINUTE
_START_JITTER = MINUTE  # some senders give an alert a new start time whenever they resend it
# Far longer than any repeat_interval, which Alertmanager's five-day retention limits.
_RETENTION = 30 * DAY
_MAX_ALERTS = 2000  # of one episode; more would say nothing new

# An onset moves by a step or two when the window does.
_MAX_ONSET_SHIFT = 5 * MINUTE


class QueueResult(StrEnum):
    QUEUED = "queued"
    KNOWN = "known"
    RESOLVED = "resolved"
    IGNORED = "ignored"
    REFUSED = "refused"


class _AlertEpisode(NamedTuple):
    """An alert group's episode, identified by when its first and last alerts started."""

    number: int
    first: float
    last: float
    members: str  # digests of label sets
    resolved: bool
    alerts: str | None

    def holds(self, alert: Alert) -> bool:
        return self.first <= alert.started <= self.last

    def continues_with(self, firing: Sequence[Alert], new: Sequence[Alert]) -> bool:
        earliest, latest = self.first - _MAX_PAUSE, self.last + _MAX_PAUSE
        if not any(earliest <= alert.started <= latest for alert in new):
            return False
        if any(map(self.holds, firing)):
            return True
        # An alert that starts again had ended, though `send_resolved: false` hides that.
        earliest, latest = self.first - _START_JITTER, self.last + _START_JITTER
        apart = (alert for alert in new if not earliest < alert.started < latest)
        return not self.resolved and set(self.members.split()).isdisjoint(map(_member, apart))


def enqueue(
    connection: Connection, context: str, worker: int, group: AlertGroup, now: float
) -> QueueResult:
    """Queue a notification or add it to its episode. A refused one is not recorded at all."""
    group = AlertGroup(key=group.key, alerts=tuple(a for a in group.alerts if not a.is_heartbeat))
    if not group.alerts:
        return QueueResult.IGNORED
    where, firing = (context, _digest(group.key)), group.firing
    connection.execute("DELETE FROM episodes WHERE due IS NULL AND heard < ?", [now - _RETENTION])
    rows = connection.execute(
        f"SELECT {', '.join(_AlertEpisode._fields)} FROM episodes "
        "WHERE context = ? AND group_key = ? "
        "ORDER BY number DESC",
        where,
    )
    known = list(map(_AlertEpisode._make, rows))
    new = [alert for alert in firing if not any(episode.holds(alert) for episode in known)]
    joined = next((episode for episode in known if episode.continues_with(firing, new)), None)
    if new and not joined and count_waiting(connection, context) >= MAX_WAITING:
        return QueueResult.REFUSED
    for episode in known:
        if episode is joined or any(map(episode.holds, group.alerts)):
            its_alerts = [*filter(episode.holds, firing), *(new if episode is joined else ())]
            _update(connection, episode, its_alerts, now)
    if joined or not new:
        return QueueResult.KNOWN if firing else QueueResult.RESOLVED
    starts, group_json = [alert.started for alert in new], _group_json(group.key, new)
    connection.execute(
        "INSERT INTO episodes (context, group_key, first, last, members, heard, seat, alerts, due) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [*where, min(starts), max(starts), _members("", new), now, worker, group_json, now],
    )
    return QueueResult.QUEUED


def count_waiting(connection: Connection, context: str) -> int:
    """Return how many episodes have no report yet."""
    query = "SELECT count(*) FROM episodes WHERE context = ? AND due IS NOT NULL AND report IS NULL"
    return int(connection.execute(query, [context]).fetchone()[0])


def read_group(group_json: str) -> AlertGroup:
    return AlertGroup.model_validate(json.loads(group_json))


def _update(
    connection: Connection, episode: _AlertEpisode, firing: list[Alert], now: float
) -> None:
    starts, group_json = [episode.first, episode.last, *(a.started for a in firing)], episode.alerts
    if group_json and firing:
        earlier = read_group(group_json)
        group_json = _group_json(earlier.key, [*earlier.alerts, *firing])
    members = _members(episode.members, firing)
    connection.execute(
        "UPDATE episodes SET first = ?, last = ?, members = ?, resolved = ?, heard = ?, alerts = ? "
        "WHERE number = ?",
        [min(starts), max(starts), members, not firing, now, group_json, episode.number],
    )


def _group_json(key: str, alerts: Iterable[Alert]) -> str:
    by_member = {_member(alert): alert for alert in alerts}
    distinct = sorted(by_member.values(), key=lambda alert: alert.started)
    # The model's own JSON would round the times to seconds.
    return json.dumps(AlertGroup(key=key, alerts=tuple(distinct[:_MAX_ALERTS])).model_dump())


def _members(earlier: str, alerts: Iterable[Alert]) -> str:
    return " ".join(list(dict.fromkeys([*earlier.split(), *map(_member, alerts)]))[:_MAX_ALERTS])


def _member(alert: Alert) -> str:
    return _digest(repr((alert.name, sorted(alert.labels.items()))))


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:20]


# Jobs


class AlertJob(NamedTuple):
    """What is left to do for an episode: first its report, then each of its destinations."""

    number: int
    alerts: str | None  # until there is a report
    report: str | None
    destinations: str  # those that have yet to get it, with spaces between
    tries: int  # that ended in a temporary failure
    crashes: int  # tries that the server did not survive


def busy_workers(connection: Connection, context: str) -> set[int]:
    """Return the lock numbers of the workers that have jobs left."""
    query = "SELECT DISTINCT seat FROM episodes WHERE context = ? AND due IS NOT NULL"
    return {worker for (worker,) in connection.execute(query, [context])}


def adopt_jobs(connection: Connection, context: str, dead_worker: int, worker: int) -> None:
    """Take over a dead worker's jobs, counting a crash for each one that was running."""
    connection.execute(
        "UPDATE episodes SET seat = ?, crashes = crashes + running, running = 0 "
        "WHERE context = ? AND seat = ? AND due IS NOT NULL",
        [worker, context, dead_worker],
    )


def next_due(connection: Connection, context: str, worker: int, now: float) -> AlertJob | None:
    row = connection.execute(
        f"SELECT {', '.join(AlertJob._fields)} FROM episodes "
        "WHERE context = ? AND seat = ? AND due <= ? AND NOT running ORDER BY due LIMIT 1",
        [context, worker, now],
    ).fetchone()
    return AlertJob._make(row) if row else None


def start_job(connection: Connection, number: int) -> None:
    connection.execute("UPDATE episodes SET running = 1 WHERE number = ?", [number])


def release_jobs(connection: Connection, numbers: Collection[int]) -> None:
    connection.executemany(
        "UPDATE episodes SET running = 0 WHERE number = ?", [(number,) for number in numbers]
    )


def record_crash(connection: Connection, number: int) -> None:
    connection.execute(
        "UPDATE episodes SET running = 0, crashes = crashes + 1 WHERE number = ?", [number]
    )


def postpone(connection: Connection, number: int, until: float) -> None:
    connection.execute(
        "UPDATE episodes SET running = 0, tries = tries + 1, due = ? WHERE number = ?",
        [until, number],
    )


def record_report(connection: Connection, number: int, id_: str) -> None:
    connection.execute(
        "UPDATE episodes SET alerts = NULL, report = ?, tries = 0, crashes = 0 WHERE number = ?",
        [id_, number],
    )


def set_destinations(connection: Connection, number: int, destinations: Sequence[str]) -> None:
    """Record the destinations that still need the report. With none, the job is finished."""
    connection.execute(
        "UPDATE episodes SET destinations = ? WHERE number = ?", [" ".join(destinations), number]
    )
    if not destinations:
        connection.execute(
            "UPDATE episodes SET alerts = NULL, due = NULL, running = 0 WHERE number = ?", [number]
        )


# Worker locks


@dataclass(frozen=True, slots=True)
class WorkerLock:
    """A numbered lock file that a server holds while it runs, so others can tell it is alive.

    It is an SQLite lock, as those work on every platform and are released when the process ends.
    """

    number: int
    lock: sqlite3.Connection

    def close(self) -> None:
        self.lock.close()


def acquire_free_lock(database: Database, context: str) -> WorkerLock:
    """Acquire the free lock with the lowest number."""
    number = 0
    while not (lock := try_lock(database, context, number)):
        number += 1
    return lock


def try_lock(database: Database, context: str, number: int) -> WorkerLock | None:
    """Acquire the lock with this number, or return None if a running server holds it."""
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


# Receipts


class Receipt(NamedTuple):
    """One row of the `receipts` table: what was published where, without the report's text.

    A receipt outlives its investigation, as the ticket does.
    """

    target: str  # a digest of the address
    mark: str  # a digest of the findings
    subject: str  # a digest of the blame and, except in a server, the question; not the window
    onset: float | None = None
    held_until: float = 0.0  # a sender has claimed it until then
    sent: float | None = None  # when the last request that may have arrived was sent
    result: str | None = None  # set once delivery is confirmed: a ticket's key, or empty

    def began_with(self, other: "Receipt") -> bool:
        if self.onset is None or other.onset is None:
            return False
        return abs(self.onset - other.onset) <= _MAX_ONSET_SHIFT


_RECEIPT_COLUMNS = ", ".join(Receipt._fields)


def related_receipts(connection: Connection, receipt: Receipt) -> list[Receipt]:
    """Return the receipts for the same target that have the same mark or subject."""
    rows = connection.execute(
        f"SELECT {_RECEIPT_COLUMNS} FROM receipts WHERE target = :target AND mark = :mark UNION "
        f"SELECT {_RECEIPT_COLUMNS} FROM receipts WHERE target = :target AND subject = :subject",
        receipt._asdict(),
    )
    return list(map(Receipt._make, rows))


def save_receipt(connection: Connection, receipt: Receipt) -> None:
    places = ", ".join("?" * len(receipt))
    connection.execute(
        f"INSERT OR REPLACE INTO receipts ({_RECEIPT_COLUMNS}) VALUES ({places})", receipt
    )
