import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer

import pytest
import trustme

from opsagent.domain.report import Report
from opsagent.publish import base
from opsagent.publish.base import PublishError
from opsagent.render.shared import as_json
from tests.support import servers
from tests.support.destinations import SLACK_PATH, Slack, done_but, failing
from tests.support.stand_ins import Request


def failure(send, name):
    with pytest.raises(PublishError) as caught:
        send(name)
    assert "s3cr" not in str(caught.value)
    return caught.value


def test_many_threads_send_one_message(slack, send):
    with ThreadPoolExecutor(6) as pool:
        said = sorted(pool.map(send, ["slack"] * 6))

    assert said == [f"Already published to Slack at {slack.url}."] * 5 + [
        f"Published to Slack at {slack.url}."
    ]
    assert len(slack.messages) == 1


def test_a_report_is_known_by_its_findings(slack, send, report):
    send("slack")
    send("slack", Report.model_validate_json(as_json(report)))
    send("slack", report.model_copy(update={"trace_id": "0" * 32, "id": "INC-20260311-01"}))
    assert len(slack.messages) == 1

    other_figures = report.evidence[0].model_copy(update={"before": 1, "during": 2})
    send("slack", report.model_copy(update={"evidence": (other_figures, *report.evidence[1:])}))
    send("slack", report.model_copy(update={"question": "and now?"}))
    assert len(slack.messages) == 3


def test_a_busy_slack_is_waited_for_within_bounds(slack, send, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    slack.faults += [failing(429, "rate_limited", **{"Retry-After": 3600})]
    error = failure(send, "slack")
    assert (error.retryable, error.wait, waits) == (True, 3600, [])

    slack.faults += [failing(503)] * 4
    assert failure(send, "slack").retryable

    slack.faults += [failing(429, "rate_limited", **{"Retry-After": 7})]
    send("slack")
    assert (round(waits[-1]), len(slack.messages)) == (7, 1)


@pytest.mark.parametrize("fault", [done_but(), done_but(504)])
def test_a_message_that_may_have_arrived_is_not_repeated(slack, send, fault):
    slack.faults.append(fault)

    errors = [failure(send, "slack"), failure(send, "slack")]

    assert all("may have arrived" in str(error) and not error.retryable for error in errors)
    assert len(slack.messages) == 1
    send("slack", again=True)
    assert len(slack.messages) == 2


def test_a_dripping_answer_is_cut_off(slack, send, monkeypatch):
    monkeypatch.setattr(base, "MAX_REQUEST_SECONDS", 0.5)
    slack.faults.append(lambda request, act: request.drip(b"HTTP/1.1 200 OK\r\nX: "))

    assert "did not answer within" in str(failure(send, "slack"))


def test_a_message_that_never_left_can_be_retried(send, monkeypatch):
    monkeypatch.setenv("OPSAGENT_SLACK_URL", f"http://127.0.0.1:{servers.free_port()}{SLACK_PATH}")

    for error in (failure(send, "slack"), failure(send, "slack")):
        assert error.retryable
        assert "refused. Check OPSAGENT_SLACK_URL" in str(error)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (failing(404, "no_service"), "not been revoked"),
        (failing(410, "channel_is_archived"), "Unarchive"),
        (failing(200, "<html>Sign in</html>"), "it sent: an HTML page"),
        (failing(400, f"no {SLACK_PATH} here"), "no [masked] here"),
    ],
)
def test_a_refusal_is_explained_and_leaves_no_doubt(slack, send, fault, said):
    slack.faults.append(fault)

    error = failure(send, "slack")

    assert (said in str(error), error.retryable) == (True, False)
    assert send("slack").startswith("Published")


def test_the_webhook_gets_the_report_and_one_key_for_every_try(
    webhook, send, auto_publish, report, monkeypatch
):
    monkeypatch.setenv("OPSAGENT_WEBHOOK_TOKEN", "bearer-token")
    monkeypatch.setenv("OPSAGENT_WEBHOOK_HEADERS", '{"X-Team": "blue"}')
    webhook.faults += [done_but(), failing(502)]

    auto_publish("webhook", link="https://ops.example.com/r/1")
    send("webhook")

    body, headers = webhook.received[-1], [request.headers for request in webhook.requests]
    assert [sent["Idempotency-Key"] for sent in headers] == [body["idempotency_key"]] * 3
    assert (headers[0]["Authorization"], headers[0]["X-Team"]) == ("Bearer bearer-token", "blue")
    assert as_json(Report.model_validate(body["report"])) == as_json(report)
    assert (body["schema_version"], body["link"]) == (1, "https://ops.example.com/r/1")
    assert body["markdown"].startswith("# Incident: order-service")


@pytest.mark.parametrize("status", [302, 307])
def test_no_redirect_is_followed(slack, webhook, send, status):
    webhook.faults.append(failing(status, Location=slack.url + webhook.path))

    assert "no redirect is followed" in str(failure(send, "webhook"))
    assert slack.requests == []


def test_an_answer_cannot_give_away_a_plain_address(webhook, send, monkeypatch):
    monkeypatch.setenv("OPSAGENT_WEBHOOK_URL", f"{webhook.url}/swordfish?key=abcd")

    assert "(Cannot POST [masked])" in str(failure(send, "webhook"))


def test_nothing_is_sent_without_receipts(slack, send, home):
    (home / "history.db").write_text("not a database")

    assert "is damaged" in str(failure(send, "slack"))
    assert slack.requests == []


def test_an_untrusted_certificate_leaves_no_doubt_and_a_ca_file_mends_it(send, home, monkeypatch):
    authority, tls, slack = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Slack()
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(home / "ca.pem")
    with HTTPServer(("127.0.0.1", 0), Request) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.respond = slack.respond
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}{SLACK_PATH}"
        monkeypatch.setenv("OPSAGENT_SLACK_URL", url)
        try:
            assert "OPSAGENT_SLACK_CA_FILE" in str(failure(send, "slack"))
            monkeypatch.setenv("OPSAGENT_SLACK_CA_FILE", str(home / "ca.pem"))
            send("slack")
        finally:
            server.shutdown()

    assert len(slack.messages) == 1
