"""Sorts notifications into episodes, each of which is investigated once.

An episode is known by its group, and by when its first and last alerts started. Once it has its
report, only digests of its alerts stay, so that deleting the report leaves no text behind.
"""

import json
from collections.abc import Iterable, Sequence
from enum import StrEnum
from hashlib import sha256
from sqlite3 import Connection
from typing import NamedTuple

from opsagent.domain.evidence import Alert, AlertGroup
from opsagent.util.units import DAY, MINUTE

MAX_WAITING = 100
# As in the history, trouble with a shorter pause than this is one incident.
_PAUSE = 30 * MINUTE
_FLICKER = MINUTE  # some senders date an alert anew each time that they send it
# Far beyond any repeat_interval, which Alertmanager's own five days of memory bound.
_REMEMBERED = 30 * DAY
_MAX_ALERTS = 2000  # of one episode; more would say nothing new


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
        f"SELECT {', '.join(_AlertEpisode._fields)} FROM episodes WHERE context = ? AND group_key = ? "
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
