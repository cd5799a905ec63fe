"""Which reports the server holds back as repeats, and which it must send."""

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
def test_only_the_same_trouble_is_held_back(slack, jira, auto_publish, report, name):
    assert auto_publish(name)

    assert not auto_publish(name, of_another_alert(report, onset=report.onset + 60))
    assert auto_publish(name, of_another_alert(report, {"service": "mail"}))
    assert auto_publish(name, of_another_alert(report, {"kind": Kind.DISK}))
    assert auto_publish(
        name, of_another_alert(report, {"labels": {"cluster": "west"}}, question="West?")
    )
    assert auto_publish(name, of_another_alert(report, verdict=Verdict.INCONCLUSIVE))
    assert auto_publish(
        name, of_another_alert(report, onset=report.onset + HOUR, question="Again?")
    )


def test_a_later_alert_gets_a_message_but_no_ticket(slack, jira, auto_publish, report, monkeypatch):
    auto_publish("slack"), auto_publish("jira")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + HOUR)

    assert [auto_publish(name, of_another_alert(report)) for name in ("slack", "jira")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("status", [404, 502])
def test_a_message_that_may_be_missing_holds_back_no_other(slack, auto_publish, report, status):
    slack.faults.append(failing(status))
    with pytest.raises(PublishError):
        auto_publish("slack")

    assert auto_publish("slack", of_another_alert(report))
    assert len(slack.messages) == 1


def test_a_person_can_send_what_was_held_back(slack, jira, auto_publish, send, report):
    repeat = of_another_alert(report)
    calm = report.model_copy(update={"verdict": Verdict.HEALTHY, "suspects": (), "onset": None})
    assert [auto_publish("slack"), auto_publish("slack", repeat), auto_publish("jira", calm)] == [
        True,
        False,
        False,
    ]

    send("slack", repeat), send("jira", calm)

    assert (len(slack.messages), len(jira.tickets)) == (2, 1)
