"""A release that rewords reports must not publish an incident a second time."""

import pytest

from opsagent.domain.evidence import Alert, Gap
from opsagent.domain.report import Report
from opsagent.publish import base
from opsagent.publish.base import DeliveryUnknownError, PublishError, findings_mark
from tests.support.destinations import done_but, failing

NAMES = ["slack", "jira", "webhook"]


def reworded(report):
    facts = [
        fact.model_copy(update={"statement": f"Now: {fact.statement}"}) for fact in report.evidence
    ]
    return report.model_copy(update={"evidence": tuple(facts), "id": None})


@pytest.fixture
def arrived(slack, jira, webhook):
    return lambda: len(slack.messages) + len(jira.tickets) + len(webhook.received)


@pytest.fixture
def saved_report(failing_api):
    return Report.model_validate(failing_api().report)


@pytest.fixture
def send_as_old_release(send, monkeypatch):
    def run(name, report):
        with monkeypatch.context() as patch:
            patch.setattr(base, "findings_mark", base.legacy_mark)
            send(name, report)

    return run


@pytest.mark.parametrize("name", NAMES)
def test_a_reworded_report_is_not_sent_again(arrived, send, report, name):
    undated = report.model_copy(update={"onset": None})  # so that Jira has only the mark to go by
    send(name, undated)

    assert send(name, reworded(undated)).startswith("Already published")
    assert arrived() == 1


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("repeat", [lambda report: report, reworded], ids=["stored", "run-again"])
def test_an_old_receipt_holds(arrived, send, send_as_old_release, saved_report, name, repeat):
    send_as_old_release(name, saved_report)

    assert send(name, repeat(saved_report)).startswith("Already published")
    assert arrived() == 1
    send(name, repeat(saved_report), again=True)
    assert arrived() == 2


def test_an_old_receipt_holds_back_nothing_new(
    slack, send, send_as_old_release, saved_report, command
):
    send_as_old_release("slack", saved_report)
    figures = {"during": 12345, "statement": "rose to 12,345"}
    facts = tuple(fact.model_copy(update=figures) for fact in saved_report.evidence)
    send("slack", saved_report.model_copy(update={"evidence": facts}))
    command("history", "resolve", saved_report.id, "--fix", "restarted it")
    send("slack", saved_report)

    assert len(slack.messages) == 3


def test_an_old_message_that_may_have_arrived_is_not_repeated(
    slack, send, send_as_old_release, saved_report
):
    slack.faults.append(done_but())
    for attempt, report in ((send_as_old_release, saved_report), (send, reworded(saved_report))):
        with pytest.raises(DeliveryUnknownError):
            attempt("slack", report)

    assert len(slack.messages) == 1


def test_a_webhook_retry_keeps_the_old_key(webhook, send, send_as_old_release, saved_report):
    webhook.faults += [failing(502)] * 4
    with pytest.raises(PublishError):
        send_as_old_release("webhook", saved_report)
    send("webhook", reworded(saved_report))

    keys = {request.headers["Idempotency-Key"] for request in webhook.requests}
    assert keys == {webhook.received[-1]["idempotency_key"]}


def test_jira_finds_an_old_ticket_with_no_receipt(jira, send, send_as_old_release, report, home):
    send_as_old_release("jira", report)
    (home / "history.db").unlink()

    assert send("jira").startswith("Already published")


def test_the_mark_ignores_the_wording_of_gaps_and_of_an_alerts_question(report):
    def mark(question, gap):
        changes = {"question": question, "gaps": (Gap(text=gap),), "evidence": ()}
        alert = Alert(name="Slow", started=report.onset)
        return findings_mark(report.model_copy(update={**changes, "alerts": (alert,)}))

    first = mark("Why did Slow fire?", "Cannot reach http://eu:9090.")
    assert first == mark("What set off Slow?", "http://eu:9090 is down.")
    assert first != mark("Why did Slow fire?", "Cannot reach http://us:9090.")
