"""The files in fixtures/ are never regenerated: every release must open them."""

import json
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.app.options import RunOptions
from opsagent.app.runtime import ServerRuntime
from opsagent.conversation.state import Focus, Memory, parse_stored
from opsagent.publish.base import legacy_mark
from opsagent.render.markdown import as_markdown
from opsagent.server.alert_worker import AlertInvestigator
from opsagent.server.middleware import ServerLog
from opsagent.store import database, incidents, queue
from opsagent.store.conversations import ConversationKey, DatabaseMemoryStore
from opsagent.store.database import Database, StoreError
from opsagent.store.incidents import incident_id, parse_id, read_report
from opsagent.util.concurrency import Deadline
from tests.support.notifying import alert, alert_group

DIGESTS = {
    "INC-20260210-01": "76031e071c060858",
    "INC-20260211-01": "56ebdd0193692058",
    "INC-20260211-02": "d06c29568e0e2984",
}
NEW_COLUMN = ("ALTER TABLE incidents ADD team TEXT", "UPDATE incidents SET team = service")


def assert_whole(path, history):
    for id_, digest in DIGESTS.items():
        written = history("export", id_).out
        assert sha256(written.encode()).hexdigest().startswith(digest)
        assert len(read_report(written).evidence) == len(json.loads(written)["evidence"]) > 0
        assert id_ in history("show", id_, "-v").out
    assert "Stopped the migration." in history("show", "INC-20260210-01").out
    with Database(path).reading() as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert incidents._ids_with_term(connection, "等待") == {"INC-20260210-01"}
    memory = DatabaseMemoryStore(
        Database(path), ConversationKey("", False, "night"), pytest.fail, str
    )
    assert parse_stored(Focus, memory.load("focus")).subject.services == ("api",)
    assert (
        parse_stored(Memory, memory.load("knowledge")).exchanges[0].answer
        == "Yes: INC-20260210-01."
    )


def test_version_1_opens_whole_and_takes_more(version_1, history, trouble):
    assert_whole(version_1, history)

    assert trouble(1).report["id"] == "INC-20260211-03"
    assert_whole(version_1, history)
    with closing(sqlite3.connect(version_1)) as connection:
        assert database.version_of(connection) == len(database.MIGRATIONS)
        assert queue.enqueue(connection, "", 0, alert_group(), 0) == "queued"


def test_version_2_opens_whole(version_2, history):
    written = history("export", "INC-20260210-01").out
    report = read_report(written)
    memory = DatabaseMemoryStore(
        Database(version_2), ConversationKey("", False, "night"), pytest.fail, str
    )

    assert sha256(written.encode()).hexdigest().startswith("230d4028f8b236ac")
    assert len(report.evidence) == len(json.loads(written)["evidence"]) > 0
    assert "api · errors" in history("show", report.id).out
    assert parse_stored(Focus, memory.load("focus")).defaults.services == ("api",)
    assert "5.87%" in parse_stored(Memory, memory.load("query")).exchanges[0].answer
    with Database(version_2).writing() as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        # Were a digest to change, an upgrade would repeat tickets and investigations.
        blank = queue.Receipt("ec62ebac214751f4ec02", legacy_mark(report), "")
        assert [receipt.result for receipt in queue.related_receipts(connection, blank)] == [
            "OPS-1"
        ]
        for group in (alert_group(group="done"), alert_group(alert(1), group="waiting")):
            assert queue.enqueue(connection, "", 0, group, 0) == "known"


def test_the_alert_that_waits_in_version_2_gets_its_report(version_2, history, telemetry):
    export = telemetry.service("api", error_ratio=0.2).flags()[1]
    runtime, store = (
        ServerRuntime(RunOptions(paths=[export], now=str(int(telemetry.end)))),
        Database(version_2),
    )
    with store.reading() as connection:
        job = queue.next_due(connection, "", 0, float("inf"))

    AlertInvestigator(runtime, store, ServerLog(str), (), None).handle(job, Deadline(600))

    report = history("export", "INC-20260210-02").report
    assert (report["suspects"][0]["service"], report["alerts"][0]["labels"]["pod"]) == (
        "api",
        "api-1",
    )


def test_every_version_has_its_file():
    files = Path(__file__).with_name("fixtures").iterdir()

    assert {file.name for file in files} == {
        f"version-{n + 1}.db" for n in range(len(database.MIGRATIONS))
    }


def test_a_new_step_is_taken_by_the_first_write(version_1, history, trouble, monkeypatch):
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, NEW_COLUMN])
    before = version_1.read_bytes()

    assert_whole(version_1, history)
    with Database(version_1).reading() as connection:
        assert ("api",) in connection.execute("SELECT team FROM incidents").fetchall()
    assert version_1.read_bytes() == before

    assert trouble(9).report["id"]
    assert_whole(version_1, history)
    monkeypatch.setattr(database, "MIGRATIONS", database.MIGRATIONS[:-1])
    assert "newer opsagent" in history("list").err


def test_a_step_that_fails_leaves_the_old_version(version_1, monkeypatch):
    monkeypatch.setattr(
        database, "MIGRATIONS", [*database.MIGRATIONS, NEW_COLUMN, ("DROP TABLE missing",)]
    )
    before = version_1.read_bytes()

    with pytest.raises(StoreError), Database(version_1).writing():
        pass

    assert version_1.read_bytes() == before


def test_a_report_with_unknown_fields_and_words_still_opens(version_1, history):
    data = history("export", "INC-20260211-01").report
    data |= {"schema_version": 2, "cost": {"euros": 1}}
    data["scope"]["region"] = "eu"
    data["suspects"][0] |= {"kind": "gremlins", "owner": "team"}
    data["actions"][0]["urgency"] = "yesterday"
    for fact in data["evidence"]:
        fact |= {"signal": "vibes", "colour": "red"}
        if fact["id"] == data["suspects"][0]["evidence"][0]:
            del fact["query"]
    with Database(version_1).writing() as connection:
        connection.execute("UPDATE reports SET json = ?", [json.dumps(data)])

    report = read_report(json.dumps(data))

    assert (report.suspects[0].service, report.suspects[0].kind) == ("api", "gremlins")
    assert len(report.evidence) == len(data["evidence"]) - 1
    assert len(report.actions) == len(data["actions"]) - 1
    assert "api, gremlins" in as_markdown(report)
    assert "api · gremlins" in history("show", "INC-20260211-01").out
    assert history("export", "INC-20260211-01").out == json.dumps(data)


@pytest.mark.parametrize("written", ["", "[]", "{}", '{"question": 1, "scope": {"start": "x"}}'])
def test_what_is_no_report_is_none(written):
    assert read_report(written) is None


@given(st.dates(), st.integers(1, 99_999), st.sampled_from([str.lower, str.title, " {}\n".format]))
def test_ids_are_read_in_any_case(day, number, retyped):
    id_ = incident_id(day.isoformat().replace("-", ""), number)

    assert parse_id(retyped(id_)) == id_
