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
from opsagent.runbooks.documents import RunbookFile, find_runbooks, read_runbook, split_sections
from opsagent.runbooks.terms import Phrase, index_text, split_camel_case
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

_INDEX_VERSION = 4  # raise it when decoding, masking, splitting, stemming or the tables change
_MAX_CACHED_INDEXES = 16  # there is one for each set of folders and context
_DAMAGED_INDEX_ERRORS = (sqlite3.Error, OSError, ValueError, MemoryError)

Column = Literal["heading", "above", "body"]
_Result = TypeVar("_Result")


class IndexedSection(NamedTuple):
    file: str
    line: int
    last_line: int
    heading: str


class Index:
    """The SQLite FTS5 index of the runbooks' masked text."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    @classmethod
    def empty(cls, fingerprint: str) -> "Index":
        database = sqlite3.connect(":memory:", isolation_level=None)
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO made VALUES (?)", (fingerprint,))
        return cls(database)

    def has_fingerprint(self, fingerprint: str) -> bool:
        return self.database.execute("SELECT * FROM made").fetchall() == [(fingerprint,)]

    def is_current(self, files: Sequence[RunbookFile]) -> bool:
        return self._keys() == set(map(_file_key, files))

    def _keys(self) -> set[str]:
        return {key for (key,) in self.database.execute("SELECT key FROM files")}

    def update(self, files: Sequence[RunbookFile], context: Context) -> None:
        """Index the changed files. On a timeout, finished files stay, and the next run resumes."""
        run, present, wanted = self.database.execute, self._keys(), {_file_key(f): f for f in files}
        run("BEGIN")
        try:
            for key in present - wanted.keys():
                run(
                    "DELETE FROM terms WHERE rowid IN (SELECT id FROM sections WHERE file=?)", [key]
                )
                run("DELETE FROM sections WHERE file = ?", [key])
                run("DELETE FROM files WHERE key = ?", [key])
            for key in (key for key in wanted if key not in present):
                context.deadline.check()
                self._add(key, wanted[key], context)
        finally:
            self.database.commit()

    def _add(self, key: str, file: RunbookFile, context: Context) -> None:
        run, name = self.database.execute, context.mask(file.name)
        text, problem = read_runbook(file)
        for section in split_sections(text, name, context.mask):
            heading = " > ".join(section.headings)
            row = (key, section.line, section.last_line, heading, section.quote)
            id_ = run("INSERT INTO sections VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            titles = (section.headings[-1], " ".join([section.labels, *section.headings[:-1]]))
            terms = (id_, *map(index_text, [*map(split_camel_case, titles), section.body]))
            run("INSERT INTO terms (rowid, heading, above, body) VALUES (?, ?, ?, ?)", terms)
        run("INSERT INTO files VALUES (?, ?, ?)", (key, name, problem))

    def problems(self) -> list[str]:
        query = "SELECT name || ' ' || problem FROM files WHERE problem != '' ORDER BY name"
        return [problem for (problem,) in self.database.execute(query)]

    def file_names(self) -> list[str]:
        query = "SELECT name FROM files WHERE key IN (SELECT file FROM sections) ORDER BY name"
        return [name for (name,) in self.database.execute(query)]

    def size(self) -> int:
        return int(self.database.execute("SELECT count(*) FROM sections").fetchone()[0])

    def matching(self, wordings: Iterable[Phrase], *columns: Column) -> set[int]:
        """Return the sections with any of these phrases. Terms are words, never FTS5 syntax."""
        if not (any_of := " OR ".join(f'"{" ".join(wording)}"' for wording in wordings if wording)):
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


@dataclass(frozen=True, slots=True)
class RunbookLibrary:
    """Keeps the index of some folders up to date, and caches it between runs.

    The cache file is replaced, never written in place, so processes need no lock.
    """

    folders: tuple[Path, ...]  # absolute
    cache: Path | None = None  # a folder; without one, the index stays in memory
    owner: str = ""  # contexts have secrets of their own, so each has its own index
    masks: tuple[str, ...] = ()  # everything that decides what is masked

    def consult(self, search: Callable[[Index], _Result], context: Context) -> _Result:
        """Bring the index up to date, and return the result of `search` on it."""
        files = find_runbooks(self.folders, context)
        if not files:
            places = ", ".join(map(str, self.folders))
            context.note_gap(f"There is no runbook (.md, .txt or .rst) in {places}.")
        fingerprint = _digest(_INDEX_VERSION, __version__, self.folders, self.masks)
        with suppress(*_DAMAGED_INDEX_ERRORS):
            if self.cache and self._cache_file(self.cache).is_file():
                address = f"{self._cache_file(self.cache).absolute().as_uri()}?mode=ro&immutable=1"
                with closing(sqlite3.connect(address, uri=True)) as database:
                    if (cached := Index(database)).has_fingerprint(fingerprint):
                        if cached.is_current(files):
                            return _search_and_note_problems(cached, search, context)
                        copy = Index(sqlite3.connect(":memory:", isolation_level=None))
                        database.backup(copy.database)
                        return self._update_and_search(copy, files, search, context)
        try:
            return self._update_and_search(Index.empty(fingerprint), files, search, context)
        except sqlite3.Error as error:
            raise SourceError(
                f"Cannot index the runbooks: {error}.", "Python's SQLite must have FTS5."
            ) from None

    def _cache_file(self, cache: Path) -> Path:
        return cache / f"runbooks-{_digest(self.folders, self.owner)[:16]}.sqlite"

    def _update_and_search(
        self,
        index: Index,
        files: list[RunbookFile],
        search: Callable[[Index], _Result],
        context: Context,
    ) -> _Result:
        with closing(index.database):
            try:
                index.update(files, context)
            except OutOfTimeError:
                self._save(index)
                raise
            self._save(index)
            return _search_and_note_problems(index, search, context)

    def _save(self, index: Index) -> None:
        """Write the index to the cache. A failure only makes the next run slower."""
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
                Path(name).replace(self._cache_file(self.cache))
            finally:
                Path(name).unlink(missing_ok=True)
            by_age = sorted(self.cache.glob("runbooks-*"), key=lambda path: -path.stat().st_mtime)
            for old in by_age[_MAX_CACHED_INDEXES:]:
                old.unlink()


def _search_and_note_problems(
    index: Index, search: Callable[[Index], _Result], context: Context
) -> _Result:
    result = search(index)
    if problems := index.problems():
        more = f" {len(problems) - 3} more have such problems." * (len(problems) > 3)
        context.note_gap(" ".join(f"The runbook {problem}." for problem in problems[:3]) + more)
    return result


def _file_key(file: RunbookFile) -> str:
    """Identify one version of a file. It is a hash, as the name may contain a secret."""
    return sha256(os.fsencode(f"{file.path}\0{file.name}\0{file.stamp}")).hexdigest()[:24]


def _digest(*parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()
