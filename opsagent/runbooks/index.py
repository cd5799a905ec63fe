"""The full-text index of the runbooks, kept up to date between runs."""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from opsagent.domain.events import Context
from opsagent.domain.report import RunbookSection
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.runbooks.documents import RunbookFile, files_in, read, split
from opsagent.runbooks.terms import Phrase, indexed, with_names_apart
from opsagent.version import __version__

_SCHEMA = """
CREATE TABLE made (fingerprint TEXT);
CREATE TABLE files (key TEXT PRIMARY KEY, name TEXT, problem TEXT);
CREATE TABLE sections (
    id INTEGER PRIMARY KEY, file TEXT, line INTEGER, last_line INTEGER, heading TEXT, quote TEXT
);
CREATE INDEX by_file ON sections (file);
CREATE VIRTUAL TABLE terms USING fts5(heading, above, body, tokenize = 'ascii');
"""

_FORMAT = 3  # raise it when decoding, splitting, stemming or the tables change
_MAX_KEPT = 16  # indexes, one for each set of folders and context
_DAMAGE = (sqlite3.Error, OSError, ValueError, MemoryError)

Column = Literal["heading", "above", "body"]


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


Found = TypeVar("Found")


@dataclass(frozen=True, slots=True)
class RunbookLibrary:
    folders: tuple[Path, ...]  # absolute
    cache: Path | None = None  # a folder; with none, the index lives in memory
    owner: str = ""  # contexts have secrets of their own, so each has its own index
    masks: tuple[str, ...] = ()  # all that decides what is masked

    def consult(self, look: Callable[[Index], Found], context: Context) -> Found:
        files = files_in(self.folders, context)
        if not files:
            places = ", ".join(map(str, self.folders))
            context.note_gap(f"There is no runbook (.md, .txt or .rst) in {places}.")
        fingerprint = _digest(_FORMAT, __version__, self.folders, self.masks)
        with suppress(*_DAMAGE):
            if self.cache and self._file(self.cache).is_file():
                address = f"{self._file(self.cache).absolute().as_uri()}?mode=ro&immutable=1"
                with closing(sqlite3.connect(address, uri=True)) as database:
                    if (kept := Index(database)).made_with(fingerprint):
                        if kept.holds(files):
                            return _looked(kept, look, context)
                        copy = Index(sqlite3.connect(":memory:", isolation_level=None))
                        database.backup(copy.database)
                        return self._updated(copy, files, look, context)
        try:
            return self._updated(Index.empty(fingerprint), files, look, context)
        except sqlite3.Error as error:
            raise SourceError(
                f"Cannot index the runbooks: {error}.", "Python's SQLite must have FTS5."
            ) from None

    def _file(self, cache: Path) -> Path:
        return cache / f"runbooks-{_digest(self.folders, self.owner)[:16]}.sqlite"

    def _updated(
        self,
        index: Index,
        files: list[RunbookFile],
        look: Callable[[Index], Found],
        context: Context,
    ) -> Found:
        with closing(index.database):
            try:
                index.update(files, context)
            except OutOfTimeError:
                self._keep(index)
                raise
            self._keep(index)
            return _looked(index, look, context)

    def _keep(self, index: Index) -> None:
        """Where that fails, the next run only takes longer."""
        if not self.cache:
            return
        with suppress(OSError, sqlite3.Error):
            self.cache.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.cache.mkdir(0o700, exist_ok=True)
            handle, name = tempfile.mkstemp(".part", "runbooks-", self.cache)  # owner-only
            os.close(handle)
            try:
                with closing(sqlite3.connect(name)) as copy:
                    copy.execute("PRAGMA journal_mode = OFF")
                    index.database.backup(copy)
                Path(name).replace(self._file(self.cache))
            finally:
                Path(name).unlink(missing_ok=True)
            by_age = sorted(self.cache.glob("runbooks-*"), key=lambda one: -one.stat().st_mtime)
            for old in by_age[_MAX_KEPT:]:
                old.unlink()


def _looked(index: Index, look: Callable[[Index], Found], context: Context) -> Found:
    found = look(index)
    if problems := index.problems():
        more = f" {len(problems) - 3} more have such faults." * (len(problems) > 3)
        context.note_gap(" ".join(f"The runbook {one}." for one in problems[:3]) + more)
    return found


def _digest(*parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()
