"""Tells living servers from dead ones: each holds the lock of a numbered file while it lives.

The locks are SQLite's, as they work on every platform and end with their process.
"""

import sqlite3
from dataclasses import dataclass
from hashlib import sha256

from opsagent.store.database import Database, StoreError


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
