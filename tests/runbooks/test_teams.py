"""Runbooks and service names as teams have them."""

import pytest

BOOKS = {
    "KubePodCrashLooping.md": "# KubePodCrashLooping\nDescribe it.",
    "alerts.md": "# NodeFilesystemAlmostOutOfSpace\nPrune.\n# Consumer lag\nAdd some.",
    "checkout.md": "# checkout\n## High latency\nCheck ledger first.\n## Pool exhausted\nWait.",
    "ledger.md": "# Ledger\n## LedgerHighErrorRate\nUndo.\n## Lock wait timeout exceeded\nKill it.",
    "mysql.md": "# MySQL\n## 主从延迟\n看从库。\n## Slow queries\nAdd an index.",
    "sms.md": "# 短信发送失败\n切换到备用通道。".encode("gbk"),
}


@pytest.fixture
def answer(books, ask_it, telemetry):
    for service in ("gateway", "ledger", "checkout", "mailer"):
        telemetry.service(service)
    flags = ("--runbooks", books(BOOKS), *telemetry.flags()[:2])
    return lambda question: ask_it(question, *flags).report


def headings(report):
    return [citation["heading"].rpartition(" > ")[2] for citation in report["citations"]]


@pytest.mark.parametrize(
    ("question", "wanted"),
    [
        ("runbook for a crash loop", ["KubePodCrashLooping"]),
        ("runbook for KubePodCrashLooping", ["KubePodCrashLooping"]),
        ("the disk is full", ["NodeFilesystemAlmostOutOfSpace"]),
        ("ledger has a high error rate", ["LedgerHighErrorRate"]),
        ("lag is through the roof", ["Consumer lag"]),
        ("gateway is crash looping", ["KubePodCrashLooping"]),
        ("mailer is crash looping", ["KubePodCrashLooping"]),
        ("replication lag", ["主从延迟"]),
        ("checkout latency", ["High latency"]),
        ("ledger latency", []),
        ("mailer's pool is exhausted", []),
        ("billing-service pool exhausted", []),
        ("zookeeper is crash looping", []),
        ("短信发送失败怎么办", ["短信发送失败"]),
    ],
)
def test_the_section_for_a_question(answer, question, wanted):
    assert headings(answer(question)) == wanted


def test_one_word_too_many_gets_a_pointer_and_no_quote(answer):
    report = answer("lag is bananas")
    assert (report["parts"][0]["outcome"], report["citations"]) == ("not_covered", [])
    assert 'For "lag" alone, there is alerts.md:3' in report["answer"]


@pytest.mark.parametrize(("service", "cited"), [("checkout", ["checkout.md"]), ("mailer", [])])
def test_a_report_never_cites_another_services(books, investigate, telemetry, service, cited):
    for name in ("checkout", "mailer"):
        telemetry.service(name, latency_p99_seconds=3 if name == service else None)
    report = investigate("what broke?", *telemetry.flags(), "--runbooks", books(BOOKS)).report
    assert report["suspects"][0]["service"] == service
    assert [citation["file"] for citation in report["runbooks"]] == cited


def test_the_runbook_for_an_incident_is_the_one_for_its_logs(books, investigate, ask_it, telemetry):
    telemetry.service("ledger", error_ratio=0.2).log("ledger", "INFO ok", 2)
    telemetry.log("ledger", "ERROR Lock wait timeout exceeded", 20, since=0)
    id_ = investigate("what broke?", *telemetry.flags()).report["id"]
    flags = ("--runbooks", books(BOOKS), "--conversation", "night")
    ask_it(f"what was {id_}?", *flags)
    report = ask_it("what does the runbook say?", *flags).report
    assert headings(report) == ["Lock wait timeout exceeded"]
