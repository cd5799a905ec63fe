"""What a server keeps from a destination, and what it must not."""

import time

import pytest

from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.publish.base import PublishError
from opsagent.util.units import HOUR
from tests.support.destinations import failing


def of_another_alert(report, blamed=None, **changes):
    first = report.suspects[0].model_copy(update=blamed or {})
    changes = {"question": "Why did the alert Other fire?", "suspects": (first,), **changes}
    return report.model_copy(update=changes)


@pytest.mark.parametrize("name", ["slack", "jira"])
def test_only_the_same_trouble_is_held_back(slack, jira, tell, report, name):
    assert tell(name)

    assert not tell(name, of_another_alert(report, onset=report.onset + 60))
    assert tell(name, of_another_alert(report, {"service": "mail"}))
    assert tell(name, of_another_alert(report, {"kind": Kind.DISK}))
    assert tell(name, of_another_alert(report, {"labels": {"cluster": "west"}}, question="West?"))
    assert tell(name, of_another_alert(report, verdict=Verdict.INCONCLUSIVE))
    assert tell(name, of_another_alert(report, onset=report.onset + HOUR, question="Again?"))


def test_a_later_alert_gets_a_message_but_no_ticket(slack, jira, tell, report, monkeypatch):
    tell("slack"), tell("jira")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + HOUR)

    assert [tell(name, of_another_alert(report)) for name in ("slack", "jira")] == [True, False]


@pytest.mark.parametrize("status", [404, 502])
def test_a_message_that_may_be_missing_holds_back_no_other(slack, tell, report, status):
    slack.faults.append(failing(status))
    with pytest.raises(PublishError):
        tell("slack")

    assert tell("slack", of_another_alert(report))
    assert len(slack.messages) == 1


def test_a_person_can_send_what_was_held_back(slack, jira, tell, send, report):
    repeat = of_another_alert(report)
    calm = report.model_copy(update={"verdict": Verdict.HEALTHY, "suspects": (), "onset": None})
    assert [tell("slack"), tell("slack", repeat), tell("jira", calm)] == [True, False, False]

    send("slack", repeat), send("jira", calm)

    assert (len(slack.messages), len(jira.tickets)) == (2, 1)
