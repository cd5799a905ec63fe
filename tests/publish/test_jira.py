import subprocess
import sys
import threading
import time

import pytest

from opsagent.publish import jira as project
from opsagent.publish.base import PublishError
from tests.support.destinations import done_but, failing

both = pytest.mark.parametrize("jira", [True, False], indirect=True, ids=["cloud", "data-center"])


def failure(send, *more):
    with pytest.raises(PublishError) as caught:
        send("jira", *more)
    return caught.value


def later(report, seconds, **changes):
    """Return the report that the same command gives once its window has moved."""
    scope = report.scope.model_copy(update={"end": report.scope.end + seconds})
    return report.model_copy(update={"scope": scope, **changes})


@both
def test_one_ticket_from_this_machine_or_another(jira, send, home):
    jira.lag = 1
    assert send("jira") == f"Published to Jira as OPS-1 ({jira.url}/browse/OPS-1)."
    assert send("jira").startswith("Already published to Jira as OPS-1")

    jira.lag = 0
    (home / "history.db").unlink()
    assert send("jira").startswith("Already published to Jira as OPS-1")
    assert "OPS-2" in send("jira", again=True)


@both
@pytest.mark.parametrize("fault", [done_but(), done_but(500), done_but(503), done_but(201)])
def test_a_lost_answer_is_made_up_for_by_a_search(jira, send, fault):
    jira.faults, jira.lag = [fault], 1

    assert send("jira").startswith("Published to Jira as OPS-1")
    assert len(jira.tickets) == 1


@pytest.mark.parametrize("moved", [0, 120])
def test_no_second_ticket_while_the_search_lags(jira, send, report, moved):
    jira.faults, jira.lag = [done_but()], 100

    assert failure(send).retryable
    error = failure(send, later(report, moved))
    assert error.retryable
    assert 0 < error.wait <= project.MAX_SEARCH_LAG_SECONDS

    jira.lag = 0
    assert send("jira", later(report, moved)).startswith("Already published to Jira as OPS-1")
    assert len(jira.tickets) == 1


def test_a_ticket_that_was_never_made_is_made_after_the_wait(jira, send, monkeypatch):
    jira.faults.append(failing(502))
    assert failure(send).retryable
    assert jira.tickets == []

    monkeypatch.setattr(project, "MAX_SEARCH_LAG_SECONDS", 0)
    assert send("jira").startswith("Published")


def test_a_moved_window_is_the_same_incident_and_a_new_onset_is_not(jira, send, report):
    send("jira")

    assert "OPS-1" in send("jira", later(report, 120, onset=report.onset + 30))
    assert "OPS-2" in send("jira", later(report, 3600, onset=report.onset + 3600))
    assert "OPS-3" in send("jira", report.model_copy(update={"question": "what else broke?"}))


def started(id_):
    words = [sys.executable, "-m", "opsagent", "publish", id_, "--to", "jira", "--yes"]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True)


def test_two_processes_make_one_ticket(jira, saved):
    def slowly(request, act):
        time.sleep(1)
        request.answer(*act())

    jira.faults, jira.lag = [slowly], 100

    said = sorted(process.communicate()[1] for process in [started(saved), started(saved)])

    assert [text.partition(" to Jira as OPS-1 ")[0] for text in said] == [
        "Already published",
        "Published",
    ]
    assert len(jira.tickets) == 1


def test_a_killed_process_leaves_the_ticket_in_doubt(jira, saved, command, monkeypatch):
    made = threading.Event()
    jira.faults, jira.lag = [lambda request, act: (act(), made.set(), request.hang())], 100
    with started(saved) as process:
        assert made.wait(60)
        process.kill()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 100)  # its hold has run out

    result = command("publish", saved, "--to", "jira", "--yes")

    assert (result.exit_code, len(jira.tickets)) == (4, 1)
    assert "An earlier try may have made a ticket" in result.stderr


def test_a_project_without_labels_is_searched_by_description(jira, send, home):
    jira.screen.remove("labels")
    send("jira")
    (home / "history.db").unlink()

    assert send("jira").startswith("Already published")


def test_required_fields_are_named_and_can_be_set(jira, send, monkeypatch):
    jira.required.add("components")
    said = str(failure(send))
    assert "(components: components is required)" in said
    assert "OPSAGENT_JIRA_FIELDS" in said

    monkeypatch.setenv("OPSAGENT_JIRA_FIELDS", '{"components": [{"name": "a"}], "labels": ["sre"]}')
    monkeypatch.setenv("OPSAGENT_JIRA_ISSUE_TYPE", "10001")
    send("jira")
    assert jira.tickets[0]["labels"][:2] == ["sre", "opsagent"]


@both
@pytest.mark.parametrize("name", ["TOKEN", "PROJECT", "ISSUE_TYPE", "URL"])
def test_a_wrong_setting_is_named(jira, send, monkeypatch, name):
    monkeypatch.setenv(f"OPSAGENT_JIRA_{name}", f"{jira.url}/browse" if name == "URL" else "Wrong")

    error = failure(send)

    assert (f"OPSAGENT_JIRA_{name}" in error.fix, error.retryable) == (True, False)


def test_a_missing_permission_is_named_and_a_429_is_retried(jira, send):
    jira.faults += [failing(403, {"errorMessages": ["No permission."]}), failing(429)]

    assert "may browse OPS and create issues" in str(failure(send))
    assert send("jira").startswith("Published")
