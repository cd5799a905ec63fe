import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from opsagent.store import database, incidents
from opsagent.store.database import Database

WRITER = """
import sys
from datetime import date
from pathlib import Path
from opsagent.store import incidents
from opsagent.store.database import Database
from opsagent.store.incidents import HistoryEntry

def add(connection, text):
    id_ = incidents.next_id(connection, date(2026, 9, 18))
    entry = HistoryEntry(id_, "", 0, 0, 0, "incident", "api", "cpu", text[:99], "", "api", "")
    incidents.add(connection, entry, text)
    return id_

store = Database(Path(sys.argv[1]))
"""
RACING = """
print(flush=True)
sys.stdin.read()
for turn in range(13):
    with store.writing() as connection:
        id_ = add(connection, f"{sys.argv[2]}/{turn}")
    print(id_, f"{sys.argv[2]}/{turn}")
"""
STALLING = """
with store.writing() as connection:
    incidents.delete(connection, ["INC-20260210-01"])
    add(connection, "x" * 8_000_000)  # more than the cache holds, so the file is half written
    print(flush=True)
    sys.stdin.read()
"""


def writer(script, *arguments):
    command = [sys.executable, "-c", WRITER + script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_eight_processes_get_distinct_ids_past_99_and_lose_nothing(tmp_path):
    path = tmp_path / "new" / "history.db"
    writers = [writer(RACING, path, number) for number in range(8)]
    for process in writers:
        process.stdout.readline()
    for process in writers:
        process.stdin.close()

    given = dict(line.split() for process in writers for line in process.stdout)

    assert [process.wait() for process in writers] == [0] * 8
    assert set(given) == {f"INC-20260918-{number:02}" for number in range(1, 105)}
    with Database(path).reading() as connection:
        assert {id_: incidents.report_json_of(connection, id_) for id_ in given} == given


def test_a_kill_in_mid_write_leaves_it_whole_and_private(version_1, history):
    version_1.chmod(0o644)
    before, size = history("export").out, version_1.stat().st_size
    with writer(STALLING, version_1) as stalled:
        stalled.stdout.readline()
        stalled.kill()

    assert version_1.stat().st_size > size
    assert [path.stat().st_mode & 0o777 for path in version_1.parent.iterdir()] == [0o600] * 2
    assert history("export").out == before
    assert sql(version_1, "PRAGMA integrity_check") == [("ok",)]


def test_a_new_store_is_private_whatever_the_umask(trouble, store):
    usual = os.umask(0)
    try:
        trouble(0)
    finally:
        os.umask(usual)

    assert store.stat().st_mode & 0o777 == 0o600


def another_programs(path):
    path.unlink()
    sql(path, "CREATE TABLE bookmarks (url)")


DAMAGE = {
    "text": (lambda path: path.write_bytes(b"notes\n" * 999), "is damaged"),
    "one byte": (lambda path: path.write_bytes(b"x"), "is damaged"),
    "cut short": (lambda path: os.truncate(path, 20_000), "is damaged"),
    "pages lost": (
        lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0")),
        "is damaged",
    ),
    "bad row": (lambda path: sql(path, "UPDATE incidents SET began = x'00'"), "is damaged"),
    "newer": (lambda path: sql(path, "PRAGMA user_version = 999"), "Upgrade opsagent"),
    "foreign": (another_programs, "another program's"),
    "read-only": (lambda path: path.chmod(0o400), "is read-only"),
    "read-only folder": (lambda path: path.parent.chmod(0o500), "is read-only"),
}


def assert_only_a_warning(run, message):
    assert (run.code, run.cause[0], run.report["degraded"]) == (0, "api", False)
    assert run.report["id"] is None
    assert message in run.err
    assert message in run.gaps


@pytest.mark.parametrize("harm", DAMAGE)
def test_an_unusable_store_is_a_warning_and_is_left_alone(version_1, trouble, history, harm):
    spoil, message = DAMAGE[harm]
    spoil(version_1)
    before = version_1.read_bytes()

    assert_only_a_warning(trouble(9, "--fail-on", "degraded"), message)
    if harm != "bad row":  # which `resolve` does not look at
        refused = history("resolve", "INC-20260210-01", "--fix", "x")
        assert (refused.code, message in refused.err) == (4, True)
    assert version_1.read_bytes() == before


def test_a_read_only_store_still_gives_similar_incidents(version_1, trouble):
    version_1.chmod(0o400)

    out = trouble(9, "--format", "terminal").out

    assert "Stopped the migration." in out
    assert "Warning   Not saved." in out


def test_a_full_store(version_1, trouble, monkeypatch):
    connect, before = Database._connect, version_1.read_bytes()

    def with_no_room(self):
        connection = connect(self)
        connection.execute("PRAGMA max_page_count = 1")  # which means its present size
        return connection

    monkeypatch.setattr(Database, "_connect", with_no_room)

    assert_only_a_warning(trouble(9), "full disk")
    assert version_1.read_bytes() == before


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_lock_that_stays_is_given_up_on(version_1, trouble, monkeypatch, lock):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.05)
    with closing(sqlite3.connect(version_1, isolation_level=None)) as other:
        other.execute(f"BEGIN {lock}")

        assert_only_a_warning(trouble(9), "is locked")


def test_a_home_that_is_a_file(trouble, home, monkeypatch):
    (home / "file").touch()
    monkeypatch.setenv("OPSAGENT_HOME", str(home / "file"))

    assert_only_a_warning(trouble(0), "cannot be opened")
