"""Runbooks and service names as teams have them."""

import pytest

BOOKS = {
    "KubePodCrashLooping.md": "# KubePodCrashLooping\nDescribe it.",
    "alerts.md": "# NodeFilesystemAlmostOutOfSpace\nPrune.\n# Consumer lag\nAdd some.",
    "checkout.md": "# checkout\n## High latency\nCheck ledger first.\n## Pool exhausted\nWait.",
    "ledger.md": "# Ledger\n## LedgerHighErrorRate\nUndo.\n## Lock wait timeout exceeded\nKill it.",
    "sms.md": "# 短信发送失败\n切换到备用通道。".encode("gbk"),
}


@pytest.fixture
def answer(books, ask_it, telemetry):
    for service in ("gateway", "ledger", "checkout", "mailer"):
        telemetry.service(service)
    flags = ("--runbooks", books(BOOKS), *telemetry.flags()[:2])
    return lambda question: ask_it(question, *flags).report


def headings(report):
    return [one["heading"].rpartition(" > ")[2] for one in report["citations"]]


@pytest.mark.parametrize(
    ("question", "wanted"),
    [
        ("runbook for a crash loop", ["KubePodCrashLooping"]),
        ("runbook for KubePodCrashLooping", ["KubePodCrashLooping"]),
        ("the disk is full", ["NodeFilesystemAlmostOutOfSpace"]),
        ("ledger has a high error rate", ["LedgerHighErrorRate"]),
        ("lag is through the roof", ["Consumer lag"]),
        ("短信发送失败怎么办", ["短信发送失败"]),
    ],
)
def test_the_section_for_a_question(answer, question, wanted):
    assert headings(answer(question)) == wanted
