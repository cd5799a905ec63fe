"""Advice names what the evidence names, and reads well where it names nothing."""

import re

import pytest

from opsagent.analysis.causes import cause_of
from opsagent.domain.diagnosis import Kind
from opsagent.supervisor.synthesis.advice import filled


@pytest.fixture
def told(investigate, telemetry):
    def ask():
        report = investigate("what broke?", *telemetry.flags()).report
        return "\n".join([report["summary"], *(action["text"] for action in report["actions"])])

    return ask


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_has_a_general_wording(kind):
    for template in (cause_of(kind).happened, *cause_of(kind).actions):
        text = filled(template, {"service": "api", "onset": "12:00"})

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
        ("write /data/wal/seg: no space left on device", "the volume that holds /data/wal/seg of"),
        ("accept tcp: too many open files", r"^(?!(?s:.*)(pool|database)).*file descriptors"),
        ("nf_conntrack: table full, dropping packet", r"^(?!(?s:.*)(pool|database)).*tracking"),
        ("failed\njava.lang.IllegalStateException: no cart", "its first IllegalStateException"),
    ],
)
def test_it_repeats_what_the_logs_name(told, telemetry, line, expected):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok", 5)
    telemetry.log("api", f"ERROR {line}", 30, since=0)

    assert re.search(expected, told())


def test_log_text_stays_text_and_masked(told, telemetry):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok", 5)
    telemetry.log("api", "ERROR bad {service} [a|b] password=hunter2secret", 30, since=0)

    text = told()

    assert "bad {service} [a|b]" in text
    assert "hunter2secret" not in text


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("cpu_throttled_ratio", "held back in 6.% of its periods"), ("cpu_ratio", "became CPU-bound")],
)
def test_throttling_is_told_from_load(told, telemetry, metric, expected):
    telemetry.service("api", latency_p99_seconds=1).metric("api", metric, 0.02, 0.65)

    assert re.search(expected, told())
