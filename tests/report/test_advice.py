"""Advice names what the evidence names, and reads well where it names nothing."""

import re

import pytest

from opsagent.domain.diagnosis import Kind
from opsagent.report.advice import _fill_template


@pytest.fixture
def report_text(investigate, telemetry):
    def ask():
        report = investigate("what broke?", *telemetry.flags()).report
        return "\n".join([report["summary"], *(action["text"] for action in report["actions"])])

    return ask


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_has_a_general_wording(kind):
    for template in kind.cause.texts.values():
        text = _fill_template(template, {"service": "api", "onset": "12:00"})

        assert not re.search(r"[][{}|]|  | [.,:]( |$)", text), text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "Main-1 - Connection is not available (total=20, active=20)",
            "pool Main-1 .*size from 20",
        ),
        (
            "dial tcp: lookup db.prod on 10.0.0.10:53: no such host",
            "up db.prod .*resolver 10.0.0.10",
        ),
        ("java.net.UnknownHostException: pay.example.com", "Look up pay.example.com from"),
        ("getaddrinfo ENOTFOUND redis", "Look up redis from"),
        ("Temporary failure in name resolution", "Look up the failing name"),
        (
            'Get "https://pay.example.com/v1": x509: certificate has expired or is not yet valid: '
            "current time 2026-02-10T12:00:01Z is after 2026-02-10T12:00:00Z",
            "Renew the certificate of pay.example.com, which expired at 2026-02-10T12:00:00Z",
        ),
        (
            'Get "https://pay.example.com/v1": x509: certificate has expired or is not yet valid: '
            "current time 2026-02-10T12:00:01Z is before 2026-02-11T12:00:00Z",
            "Check the clock of api",
        ),
        ("ENOSPC: System limit for number of file watchers reached", "^api began to fail"),
        ("write /data/wal/seg: no space left on device", "the volume that holds /data/wal/seg of"),
        ("accept tcp: too many open files", r"^(?!(?s:.*)(pool|database)).*file descriptors"),
        ("nf_conntrack: table full, dropping packet", r"^(?!(?s:.*)(pool|database)).*tracking"),
        ("failed\njava.lang.IllegalStateException: no cart", "its first IllegalStateException"),
    ],
)
def test_it_repeats_what_the_logs_name(report_text, telemetry, line, expected):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok", 5)
    telemetry.log("api", f"ERROR {line}", 30, since=0)

    assert re.search(expected, report_text())


def test_log_text_stays_text_and_masked(report_text, telemetry):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok", 5)
    telemetry.log("api", "ERROR bad {service} [a|b] password=hunter2secret", 30, since=0)

    text = report_text()

    assert "bad {service} [a|b]" in text
    assert "hunter2secret" not in text


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("cpu_throttled_ratio", "held back in 6.% of its periods"), ("cpu_ratio", "became CPU-bound")],
)
def test_throttling_is_told_from_load(report_text, telemetry, metric, expected):
    telemetry.service("api", latency_p99_seconds=1).metric("api", metric, 0.02, 0.65)

    assert re.search(expected, report_text())


def test_a_wrong_password_is_no_full_pool(report_text, telemetry):
    """So many lines that they are sampled, and some lose their exception to a slice's end."""
    cause = 'org.postgresql.util.PSQLException: FATAL: password authentication failed for "app"'
    telemetry.service("api", error_ratio=0.3).log("api", "INFO ok", 9)
    telemetry.log("api", f"ERROR Unable to acquire JDBC Connection\n{cause}", 100, since=0)

    assert re.search(
        "(?s)^A credential of api was refused.*password authentication failed", report_text()
    )


def test_a_warning_alone_is_not_called_a_failure(report_text, telemetry):
    telemetry.metric("api", "cpu_usage_cores", 0.3).log("api", "INFO ok", 9)
    telemetry.log("api", "WARN falling back to the old index", 600, since=0)

    assert "began to fail" not in report_text()


def test_a_service_that_fell_idle_is_checked_for_being_down(report_text, telemetry):
    telemetry.service("api", requests_per_second=0, error_ratio=1).log("api", "INFO ok", 9, until=0)

    assert re.search("(?s)^api stopped answering.*are running", report_text())


@pytest.mark.parametrize("errors", [0.5, None])
def test_a_crash_needs_no_error_lines_and_is_noticed(investigate, telemetry, errors):
    telemetry.service("api", error_ratio=errors).metric("api", "container_restarts", 0, 3)
    telemetry.log("api", "INFO ok", 9)

    run = investigate("what broke?", *telemetry.flags())

    assert run.cause == ("api", "crash")
    assert not run.report["inferences"]


def test_logs_agree_with_the_metric_that_changed_with_them(investigate, telemetry):
    telemetry.metric("api", "latency_p99_seconds", 0.1, 3, since=-300)
    telemetry.metric("api", "error_ratio", 0.001, 0.05)
    telemetry.log("api", "INFO ok", 9).log("api", "ERROR gave up", 5, since=0)

    [inference] = investigate("what broke?", *telemetry.flags()).report["inferences"]

    assert "agree in time" in inference["text"]


def test_a_figure_reads_the_same_in_evidence_and_advice(investigate, telemetry):
    telemetry.metric("api", "latency_p99_seconds", 0.1, 1)
    for time in range(int(telemetry.start), int(telemetry.end), 30):
        rate = 221.496 if time >= telemetry.onset else 50
        telemetry.rows.append((time, "api", "requests_per_second", rate))

    out = investigate("what broke?", *telemetry.flags()).out

    assert len(set(re.findall(r"22\d/s", out))) == 1
