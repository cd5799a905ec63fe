"""Opens the store for one transaction, migrates it, and refuses a file that a write could harm."""

import sqlite3
import stat
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from opsagent.errors import OutputError

APPLICATION_ID = int.from_bytes(b"OPSA")

HISTORY_FILE, DEMO_FILE = "history.db", "demo.db"
# A write takes milliseconds, so this is enough for many of them and still delays a report little.
LOCK_SECONDS = 3.0
_MIN_PAGE_BYTES = 512
_DAMAGED = ("is damaged", "It was left as it is. Restore it, or move it away to start a new one.")
_READ_ONLY = ("is read-only", "Make it and its folder writable, or set OPSAGENT_HOME.")
_SQLITE_PROBLEMS = {
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_FULL: ("is on a full disk", "Free some space."),
    sqlite3.SQLITE_BUSY: ("is locked by another program", "Try again when that has finished."),
}

# Closing a file drops all of the process's locks on it, including those of other threads.
_file_lock = threading.Lock()
# Threads queue on this lock, because SQLite's busy wait is unfair and could starve one.
_access_lock = threading.RLock()

# A store's version is the number of these that it has had. Never edit a released one; add another.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        # The last id number of each day. It outlives deleted incidents, so no id is reused.
        "CREATE TABLE days (day TEXT PRIMARY KEY, last INTEGER NOT NULL)",
        """CREATE TABLE incidents (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            context TEXT NOT NULL,
            asked REAL NOT NULL,
            began REAL NOT NULL,
            ended REAL NOT NULL,
            verdict TEXT NOT NULL,
            service TEXT,
            kind TEXT,
            question TEXT NOT NULL,
            summary TEXT NOT NULL,
            services TEXT NOT NULL,
            signs TEXT NOT NULL,
            cause TEXT,
            fix TEXT,
            resolved REAL
        )""",
        "CREATE INDEX incidents_by_context ON incidents (context, asked)",
        "CREATE TABLE reports (number INTEGER PRIMARY KEY, json TEXT NOT NULL)",
        """CREATE TABLE quotes (
            quoted TEXT NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (quoted, number)
        )""",
        "CREATE VIRTUAL TABLE words USING fts5 (terms, tokenize = 'porter ascii')",
        """CREATE TABLE shelves (
            context TEXT NOT NULL,
            demo INTEGER NOT NULL,
            conversation TEXT NOT NULL,
            owner TEXT NOT NULL,
            used REAL NOT NULL,
            text TEXT NOT NULL,
            PRIMARY KEY (context, demo, conversation, owner)
        )""",
    ),
    (
        """CREATE TABLE episodes (
            number INTEGER PRIMARY KEY,
            context TEXT NOT NULL,
            group_key TEXT NOT NULL,
            first REAL NOT NULL,
            last REAL NOT NULL,
            members TEXT NOT NULL,
            resolved INTEGER NOT NULL DEFAULT 0,
            heard REAL NOT NULL,
            seat INTEGER NOT NULL,
            alerts TEXT,
            report TEXT,
            destinations TEXT NOT NULL DEFAULT '',
            due REAL,
            tries INTEGER NOT NULL DEFAULT 0,
            running INTEGER NOT NULL DEFAULT 0,
            crashes INTEGER NOT NULL DEFAULT 0
        )""",
        "CREATE INDEX episodes_by_group ON episodes (context, group_key)",
        "CREATE INDEX episodes_by_due ON episodes (context, due) WHERE due IS NOT NULL",
        """CREATE TABLE receipts (
            target TEXT NOT NULL,
            mark TEXT NOT NULL,
            subject TEXT NOT NULL,
            onset REAL,
            held_until REAL NOT NULL,
            sent REAL,
            result TEXT,
            PRIMARY KEY (target, mark)
        )""",
        "CREATE INDEX receipts_by_subject ON receipts (target, subject)",
    ),
]


def version_of(connection: Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: Connection) -> None:
    """Apply the missing migrations in the caller's transaction, so a failure changes nothing."""
    for version in range(version_of(connection), len(MIGRATIONS)):
        for statement in MIGRATIONS[version]:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {version + 1}")


class StoreError(OutputError):
    """The store cannot be read or written. Nothing in it was changed."""


@contextmanager
def in_memory() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        migrate(connection)
        yield connection


@dataclass(frozen=True, slots=True)
class Database:
    path: Path

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Open the store to read. The file is never changed: an old one is migrated in memory."""
        with _access_lock, self._translating_errors():
            if not self.path.exists():
                with in_memory() as empty:
                    yield empty
                return
            with closing(self._connect()) as connection:
                connection.execute("BEGIN")
                if self._checked_version(connection) == len(MIGRATIONS):
                    yield connection
                    return
                with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
                    connection.backup(copy)
                    connection.close()
                    migrate(copy)
                    yield copy

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Open the store for one write transaction, creating and migrating it if needed."""
        with _access_lock, self._translating_errors():
            self._create()
            # Respect a read-only mode even as root, who could write anyway.
            if not all(
                path.stat().st_mode & stat.S_IWUSR for path in (self.path, self.path.parent)
            ):
                raise self._error(*_READ_ONLY)
            with closing(self._connect()) as connection:
                connection.execute("PRAGMA secure_delete = ON")
                connection.execute("BEGIN IMMEDIATE")
                self._checked_version(connection)
                self._keep_private()
                migrate(connection)
                yield connection
                connection.execute("COMMIT")

    def _create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _file_lock, suppress(FileExistsError):
            if self.path.parent.stat().st_mode & stat.S_IWUSR:
                self.path.resolve().touch(mode=0o600, exist_ok=False)
            elif not self.path.exists():
                raise self._error(*_READ_ONLY)

    def _keep_private(self) -> None:
        """Make the file private before the first write, as SQLite's journal copies its mode."""
        if self.path.stat().st_mode & 0o077:
            with suppress(PermissionError):  # some file systems have no modes
                self.path.chmod(0o600)

    def _connect(self) -> sqlite3.Connection:
        # SQLite would take a file of one byte for an empty database.
        if 0 < self.path.stat().st_size < _MIN_PAGE_BYTES:
            raise self._error(*_DAMAGED)
        # Even a reader asks to write, to roll back what a killed writer left.
        address = f"{self.path.absolute().as_uri()}?mode=rw"
        with _file_lock:
            return sqlite3.connect(address, timeout=LOCK_SECONDS, isolation_level=None, uri=True)

    def _checked_version(self, connection: sqlite3.Connection) -> int:
        version = version_of(connection)
        ours = connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID
        if not ours and (version or connection.execute("SELECT 1 FROM sqlite_master").fetchone()):
            raise self._error("is another program's database", "Move it, or set OPSAGENT_HOME.")
        if version > len(MIGRATIONS):
            raise self._error(
                f"is from a newer opsagent (version {version}; "
                f"this one reads up to {len(MIGRATIONS)})",
                "It was left as it is. Upgrade opsagent.",
            )
        return version

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn errors from SQLite and the file system into a `StoreError` with a fix."""
        try:
            yield
        except sqlite3.Error as error:
            primary = getattr(error, "sqlite_errorcode", 0) & 0xFF
            other = (f"cannot be used ({error})", "Check the file, and the space on its disk.")
            raise self._error(*_SQLITE_PROBLEMS.get(primary, other)) from None
        except OSError as error:
            fix = "Check its folder, or set OPSAGENT_HOME."
            raise self._error(f"cannot be opened ({error.strerror})", fix) from None
        except (ValueError, TypeError, AttributeError):
            # SQLite has no checksums, so a damaged row may hold anything.
            raise self._error(*_DAMAGED) from None

    def _error(self, state: str, fix: str) -> StoreError:
        return StoreError(f"The history {self.path} {state}.", fix)
