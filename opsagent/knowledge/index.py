"""The FTS5 index of some runbooks' masked text."""

import os
import sqlite3
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Literal, NamedTuple

from opsagent.domain.events import Context
from opsagent.domain.report import RunbookSection
from opsagent.knowledge.files import RunbookFile, read
from opsagent.knowledge.sections import split
from opsagent.knowledge.words import Phrase, indexed, with_names_apart

Column = Literal["heading", "above", "body"]

_SCHEMA = """
CREATE TABLE made (fingerprint TEXT);
CREATE TABLE files (key TEXT PRIMARY KEY, name TEXT, problem TEXT);
CREATE TABLE sections (
    id INTEGER PRIMARY KEY, file TEXT, line INTEGER, last_line INTEGER, heading TEXT, quote TEXT
);
CREATE INDEX by_file ON sections (file);
CREATE VIRTUAL TABLE terms USING fts5(heading, above, body, tokenize = 'ascii');
"""


class IndexedSection(NamedTuple):
    file: str
    line: int
    last_line: int
    heading: str


def _key(file: RunbookFile) -> str:
    """A hash, as a file's name may be something to mask."""
    return sha256(os.fsencode(f"{file.path}\0{file.name}\0{file.stamp}")).hexdigest()[:24]


class Index:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    @classmethod
    def empty(cls, fingerprint: str) -> "Index":
        database = sqlite3.connect(":memory:", isolation_level=None)
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO made VALUES (?)", (fingerprint,))
        return cls(database)

    def made_with(self, fingerprint: str) -> bool:
        return self.database.execute("SELECT * FROM made").fetchall() == [(fingerprint,)]

    def holds(self, files: Sequence[RunbookFile]) -> bool:
        return self._keys() == set(map(_key, files))

    def _keys(self) -> set[str]:
        return {key for (key,) in self.database.execute("SELECT key FROM files")}

    def update(self, files: Sequence[RunbookFile], context: Context) -> None:
        """When time runs out, it holds whole files, so that the next run can go on from there."""
        run, held, wanted = self.database.execute, self._keys(), {_key(f): f for f in files}
        run("BEGIN")
        try:
            for key in held - wanted.keys():
                run(
                    "DELETE FROM terms WHERE rowid IN (SELECT id FROM sections WHERE file=?)", [key]
                )
                run("DELETE FROM sections WHERE file = ?", [key])
                run("DELETE FROM files WHERE key = ?", [key])
            for key in (key for key in wanted if key not in held):
                context.deadline.check()
                self._add(key, wanted[key], context)
        finally:
            self.database.commit()

    def _add(self, key: str, file: RunbookFile, context: Context) -> None:
        run, name = self.database.execute, context.mask(file.name)
        text, problem = read(file)
        for one in split(text, name, context.mask):
            row = (key, one.line, one.last_line, " > ".join(one.headings), one.quote)
            id_ = run("INSERT INTO sections VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            titles = (one.headings[-1], " ".join([one.labels, *one.headings[:-1]]))
            terms = (id_, *map(indexed, [*map(with_names_apart, titles), one.body]))
            run("INSERT INTO terms (rowid, heading, above, body) VALUES (?, ?, ?, ?)", terms)
        run("INSERT INTO files VALUES (?, ?, ?)", (key, name, problem))

    def problems(self) -> list[str]:
        found = "SELECT name || ' ' || problem FROM files WHERE problem != '' ORDER BY name"
        return [problem for (problem,) in self.database.execute(found)]

    def file_names(self) -> list[str]:
        found = "SELECT name FROM files WHERE key IN (SELECT file FROM sections) ORDER BY name"
        return [name for (name,) in self.database.execute(found)]

    def size(self) -> int:
        return int(self.database.execute("SELECT count(*) FROM sections").fetchone()[0])

    def having(self, wordings: Iterable[Phrase], *columns: Column) -> set[int]:
        """The sections with any of these. Terms hold no quotes, so they cannot be syntax."""
        if not (any_of := " OR ".join(f'"{" ".join(one)}"' for one in wordings if one)):
            return set()
        query = f"{{{' '.join(columns)}}} : ({any_of})"
        rows = self.database.execute("SELECT rowid FROM terms WHERE terms MATCH ?", (query,))
        return {id_ for (id_,) in rows}

    def entry(self, id_: int) -> IndexedSection:
        return IndexedSection(*self._row("name, line, last_line, heading", id_))

    def section(self, id_: int) -> RunbookSection:
        file, heading, line, text = self._row("name, heading, line, quote", id_)
        return RunbookSection(file=file, heading=heading, line=line, text=text)

    def _row(self, columns: str, id_: int) -> sqlite3.Row:
        query = f"SELECT {columns} FROM sections JOIN files ON key = file WHERE id = ?"
        row: sqlite3.Row | None = self.database.execute(query, (id_,)).fetchone()
        if row is None:
            raise sqlite3.DatabaseError("the index names a section that it does not hold")
        return row
