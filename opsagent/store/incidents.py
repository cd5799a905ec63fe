"""Investigations in the store. Each function works within its caller's transaction."""

import json
from collections.abc import Sequence
from datetime import date
from sqlite3 import Connection

from opsagent.analysis.service_names import search_terms
from opsagent.store.entry import LOG_SIGN, HistoryEntry, incident_id

_COLUMNS = ", ".join(HistoryEntry._fields)
_NUMBER = "(SELECT number FROM incidents WHERE id = ?)"


def next_id(connection: Connection, day: date, simulated: bool = False) -> str:
    key = f"{day:%Y%m%d}"
    connection.execute("INSERT OR IGNORE INTO days (day, last) VALUES (?, 0)", [key])
    connection.execute("UPDATE days SET last = last + 1 WHERE day = ?", [key])
    (last,) = connection.execute("SELECT last FROM days WHERE day = ?", [key]).fetchone()
    return incident_id(key, last, simulated)


def add(
    connection: Connection, entry: HistoryEntry, written: str, quoted: Sequence[str] = ()
) -> None:
    """`written` is the report's JSON, and `quoted` the ids of the incidents that it cites."""
    places = ", ".join("?" * len(entry))
    added = connection.execute(f"INSERT INTO incidents ({_COLUMNS}) VALUES ({places})", entry)
    number = added.lastrowid
    connection.execute("INSERT INTO reports (number, json) VALUES (?, ?)", [number, written])
    connection.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", [number, _terms(entry)])
    connection.executemany(
        "INSERT INTO quotes (quoted, number) VALUES (?, ?)", [(id_, number) for id_ in quoted]
    )


def entries(connection: Connection, context: str | None) -> list[HistoryEntry]:
    """The latest first. None is every context."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM incidents WHERE :context IS NULL OR context = :context "
        "ORDER BY asked DESC, number DESC",
        {"context": context},
    )
    return list(map(HistoryEntry._make, rows))


def page(connection: Connection, context: str, before: str | None, most: int) -> list[HistoryEntry]:
    """The last that were saved, or the last before the one with that id."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM incidents WHERE +context = ? "  # the plus spares a sort
        f"AND (? IS NULL OR number < {_NUMBER}) ORDER BY number DESC LIMIT ?",
        [context, before, before, most],
    )
    return list(map(HistoryEntry._make, rows))


def entry_of(connection: Connection, id_: str) -> HistoryEntry | None:
    row = connection.execute(f"SELECT {_COLUMNS} FROM incidents WHERE id = ?", [id_]).fetchone()
    return HistoryEntry._make(row) if row else None


def written_of(connection: Connection, id_: str) -> str:
    (text,) = connection.execute(f"SELECT json FROM reports WHERE number = {_NUMBER}", [id_])
    return str(text[0])


def holding(connection: Connection, term: str) -> set[str]:
    """The ids of those whose text has this term of `search_terms`."""
    rows = connection.execute(
        "SELECT id FROM incidents WHERE number IN (SELECT rowid FROM words WHERE words MATCH ?)",
        [f'"{term}"'],
    )
    return {id_ for (id_,) in rows}


def resolve(connection: Connection, entry: HistoryEntry) -> None:
    connection.execute(
        "UPDATE incidents SET cause = ?, fix = ?, resolved = ? WHERE id = ?",
        [entry.cause, entry.fix, entry.resolved, entry.id],
    )
    connection.execute(
        f"UPDATE words SET terms = ? WHERE rowid = {_NUMBER}", [_terms(entry), entry.id]
    )


def delete(connection: Connection, ids: Sequence[str]) -> None:
    for id_ in ids:
        for table, key in (("reports", "number"), ("quotes", "number"), ("words", "rowid")):
            connection.execute(f"DELETE FROM {table} WHERE {key} = {_NUMBER}", [id_])
        connection.execute("DELETE FROM incidents WHERE id = ?", [id_])
    for id_ in ids:
        _unquote(connection, id_)
    # Until its segments are merged, the index only marks a word as deleted.
    connection.execute("INSERT INTO words (words) VALUES ('optimize')")


def _unquote(connection: Connection, id_: str) -> None:
    """The one edit that a stored report ever gets: it would keep the deleted text alive."""
    quoting = "SELECT number, json FROM reports JOIN quotes USING (number) WHERE quoted = ?"
    for number, written in connection.execute(quoting, [id_]).fetchall():
        report = json.loads(written)
        report["similar"] = [one for one in report["similar"] if one["id"] != id_]
        text = json.dumps(report, indent=2, ensure_ascii=False) + "\n"
        connection.execute("UPDATE reports SET json = ? WHERE number = ?", [text, number])
    connection.execute("DELETE FROM quotes WHERE quoted = ?", [id_])


def _terms(entry: HistoryEntry) -> str:
    signs = [sign.removeprefix(LOG_SIGN) for sign in entry.signs.split("\n")]
    texts = [entry.question, entry.summary, entry.service, entry.kind, entry.cause, entry.fix]
    return " ".join(search_terms("\n".join(filter(None, [*texts, *signs]))))
