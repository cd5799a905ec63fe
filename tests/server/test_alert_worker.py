import time

import pytest

from opsagent.app import history
from opsagent.app.history import History
from opsagent.app.options import RunOptions
from opsagent.app.runtime import ServerRuntime
from opsagent.publish.base import PublishError
from opsagent.server import alert_worker
from opsagent.server.middleware import ServerLog
from opsagent.store import queue
from opsagent.util.concurrency import Deadline
from tests.support.notifying import alert_group
from tests.support.stand_ins import serving


class Night:
    """Does the server's chores one by one, with no wait, and stands in for the destinations."""

    def __init__(self, monkeypatch, choices, faults=None):
        self.runtime, self.database = ServerRuntime(choices), history.database()
        self.sent, self.faults = [], faults or {}
        monkeypatch.setattr(alert_worker, "publish_if_new", self.publish_if_new)
        self.investigator = alert_worker.AlertInvestigator(
            self.runtime, self.database, ServerLog(str), ["slack", "jira"], "https://ops.example"
        )
        with self.database.writing() as connection:
            queue.enqueue(connection, "", 0, alert_group(), time.time())

    def publish_if_new(self, runtime, report, destination, link):
        self.sent.append((destination, link))
        if faults := self.faults.get(destination):
            raise faults.pop()
        return "Published.", True

    def step(self):
        with self.database.writing() as connection:
            queue.adopt_jobs(connection, "", 0, 0)
            if job := queue.next_due(connection, "", 0, float("inf")):
                queue.start_job(connection, job.number)
        if job:
            self.investigator.handle(job, Deadline(600))
        return job

    def finish(self):
        assert not all(self.step() for _ in range(30))
        return [destination for destination, _ in self.sent]

    @property
    def entries(self):
        return History(self.runtime).entries()


@pytest.fixture
def night(monkeypatch, files):
    return lambda **faults: Night(monkeypatch, RunOptions(paths=[files[1]]), faults)


def test_each_destination_gets_the_link_once(night):
    (calm := night()).finish()

    link = f"https://ops.example/reports/{calm.entries[0].id}.html"
    assert calm.sent == [("slack", link), ("jira", link)]


@pytest.mark.parametrize(
    ("faults", "tries"),
    [
        ([PublishError("Busy.", retryable=True)] * 2, 3),
        ([PublishError("Busy.", retryable=True)] * 99, len(alert_worker.PUBLISHING_WAITS) + 1),
        ([PublishError("It may have arrived.")], 1),
        ([KeyError("a bug")], 1),
    ],
)
def test_only_a_failure_that_may_pass_is_tried_again(night, capsys, faults, tries):
    troubled = night(slack=faults[:])

    assert troubled.finish() == ["slack", "jira", *["slack"] * (tries - 1)]
    assert len(troubled.entries) == 1
    assert "did not reach slack" in capsys.readouterr().err


@pytest.mark.parametrize(("asked", "waited"), [(0, 5), (600, 600), (10**9, 3600)])
def test_the_next_try_waits_as_long_as_the_destination_asks(night, asked, waited):
    busy = night(slack=[PublishError("Busy.", retryable=True, wait=asked)])
    before = time.time()
    busy.step(), busy.step()

    with busy.database.reading() as connection:
        assert not queue.next_due(connection, "", 0, before + waited - 1)
        assert queue.next_due(connection, "", 0, time.time() + waited).destinations == "slack"


def test_a_death_while_publishing_repeats_nothing_that_was_done(night):
    deadly = night(jira=[SystemExit()] * 99)
    deadly.step()
    for _ in range(alert_worker.MAX_CRASHES):
        with pytest.raises(SystemExit):
            deadly.step()

    assert deadly.finish() == ["slack", *["jira"] * alert_worker.MAX_CRASHES]
    assert len(deadly.entries) == 1


def test_a_deleted_report_is_not_published_and_leaves_no_text(home, night):
    (calm := night()).step()
    History(calm.runtime).delete([calm.entries[0].id])

    assert calm.finish() == []
    assert b"HighErrorRate" not in (home / "history.db").read_bytes()


def test_sources_that_stay_down_are_waited_for_and_then_reported(monkeypatch):
    with serving(lambda request: request.answer(403, "down")) as url:
        dark = Night(monkeypatch, RunOptions(prometheus=url))
        for _ in alert_worker.INVESTIGATION_WAITS:
            dark.step()
        assert (dark.entries, dark.sent) == ([], [])

        assert dark.finish() == ["slack", "jira"]
    assert [one.verdict for one in dark.entries] == ["inconclusive"]


@pytest.mark.parametrize("mended", [True, False])
def test_broken_settings_delay_an_alert_but_do_not_lose_it(home, night, mended):
    waiting = night()
    (home / "config.toml").write_text("timeout = 'soon'")
    for _ in range(len(alert_worker.INVESTIGATION_WAITS) + (not mended)):
        waiting.step()
    (home / "config.toml").unlink()

    assert waiting.finish() == ["slack", "jira"]
    (entry,) = waiting.entries
    assert entry.verdict == ("incident" if mended else "inconclusive")
    assert ("timeout is wrong" in entry.summary) is not mended
