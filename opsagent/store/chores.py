"""What is left to do for each episode: first its report, then each of its destinations."""

from collections.abc import Collection, Sequence
from sqlite3 import Connection
from typing import NamedTuple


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
