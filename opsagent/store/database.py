"""Opens the store, and migrates its tables."""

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

FILE, SIMULATED_FILE = "history.db", "demo.db"
# A write takes milliseconds, so this outlasts a queue of them; a report waits no longer.
LOCK_SECONDS = 3.0
_SMALLEST_PAGE = 512
_DAMAGED = ("is damaged", "It was left as it is. Restore it, or move it away to start a new one.")
_READ_ONLY = ("is read-only", "Make it and its folder writable, or set OPSAGENT_HOME.")
_FAULTS = {
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_FULL: ("is on a full disk", "Free some space."),
    sqlite3.SQLITE_BUSY: ("is locked by another program", "Try again when that has finished."),
}

# A released step is never edited: a change to the tables is one more step.
STEPS: list[tuple[str, ...]] = [
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        # The last number that each day gave out. It outlives the incidents, so no id comes twice.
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
    """In the caller's transaction, so that a step that fails leaves the older version whole."""
    for version in range(version_of(connection), len(STEPS)):
        for statement in STEPS[version]:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {version + 1}")


# Closing a file drops every lock that the process has on it, also another thread's.
_creating = threading.Lock()
# Threads take turns here. SQLite's wait has no queue, so one of many could miss every turn.
_turn = threading.RLock()


class StoreError(OutputError):
    """The store cannot be read or written. It is as it was before."""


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
        """Creates and migrates nothing: an older store is read through a copy in memory."""
        with _turn, self._explaining():
            if not self.path.exists():
                with in_memory() as empty:
                    yield empty
                return
            with closing(self._connect()) as connection:
                connection.execute("BEGIN")
                if self._checked_version(connection) == len(STEPS):
                    yield connection
                    return
                with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
                    connection.backup(copy)
                    connection.close()
                    migrate(copy)
                    yield copy

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of the block, or none of it."""
        with _turn, self._explaining():
            self._create()
            # Root may write anywhere, but whoever took the permission away meant it.
            if not all(one.stat().st_mode & stat.S_IWUSR for one in (self.path, self.path.parent)):
                raise self._refusal(*_READ_ONLY)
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
        with _creating, suppress(FileExistsError):
            if self.path.parent.stat().st_mode & stat.S_IWUSR:
                self.path.resolve().touch(mode=0o600, exist_ok=False)
            elif not self.path.exists():
                raise self._refusal(*_READ_ONLY)

    def _keep_private(self) -> None:
        """Before the first write, as SQLite gives its journal the mode of the file."""
        if self.path.stat().st_mode & 0o077:
            with suppress(PermissionError):  # some file systems have no modes
                self.path.chmod(0o600)

    def _connect(self) -> sqlite3.Connection:
        # SQLite would take a file of one byte for an empty database.
        if 0 < self.path.stat().st_size < _SMALLEST_PAGE:
            raise self._refusal(*_DAMAGED)
        # Even a reader asks to write, to roll back what a killed writer left.
        address = f"{self.path.absolute().as_uri()}?mode=rw"
        with _creating:
            return sqlite3.connect(address, timeout=LOCK_SECONDS, isolation_level=None, uri=True)

    def _checked_version(self, connection: sqlite3.Connection) -> int:
        version = version_of(connection)
        ours = connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID
        if not ours and (version or connection.execute("SELECT 1 FROM sqlite_master").fetchone()):
            raise self._refusal("is another program's database", "Move it, or set OPSAGENT_HOME.")
        if version > len(STEPS):
            raise self._refusal(
                f"is from a newer opsagent (version {version}; this one reads up to {len(STEPS)})",
                "It was left as it is. Upgrade opsagent.",
            )
        return version

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            primary = getattr(error, "sqlite_errorcode", 0) & 0xFF
            other = (f"cannot be used ({error})", "Check the file, and the space on its disk.")
            raise self._refusal(*_FAULTS.get(primary, other)) from None
        except OSError as error:
            fix = "Check its folder, or set OPSAGENT_HOME."
            raise self._refusal(f"cannot be opened ({error.strerror})", fix) from None
        except (ValueError, TypeError, AttributeError):
            # SQLite has no checksums, so a damaged row may hold anything.
            raise self._refusal(*_DAMAGED) from None

    def _refusal(self, state: str, fix: str) -> StoreError:
        return StoreError(f"The history {self.path} {state}.", fix)
