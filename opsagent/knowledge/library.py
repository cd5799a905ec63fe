"""Keeps an index up to date, and in a file between runs.

That file is never written in place: a changed copy takes its name. So processes need no lock,
and a kill leaves either the old index or the new.
"""

import os
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from opsagent.domain.events import Context
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.knowledge.files import RunbookFile, files_in
from opsagent.knowledge.index import Index
from opsagent.version import __version__

Found = TypeVar("Found")

_FORMAT = 2  # raise it when splitting, stemming or the tables change
_MAX_KEPT = 16  # indexes, one for each set of folders and context
_DAMAGE = (sqlite3.Error, OSError, ValueError, MemoryError)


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
