import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import opsagent
from tests.support.telemetry import DEMO_NOW, DEMO_QUESTION, ONSET


@pytest.fixture
def folder(telemetry):
    return telemetry.service("api", error_ratio=0.2).service("mail").flags()[1]


def test_it_returns_the_commands_report_and_prints_nothing(investigate, folder, capfd):
    at = datetime.fromtimestamp(ONSET, UTC)

    report = opsagent.investigate("what broke?", paths=folder, at=at, services="api")

    assert capfd.readouterr() == ("", "")
    assert isinstance(report, opsagent.Report)
    assert report.verdict is opsagent.Verdict.INCIDENT
    flags = ("--from", folder, "--at", int(ONSET), "--service", "api")
    assert report.summary == investigate("what broke?", *flags).report["summary"]


def test_a_duration_may_be_a_timedelta(folder):
    now = datetime.fromtimestamp(ONSET + 600, UTC)

    report = opsagent.investigate("ok?", paths=[folder], since=timedelta(minutes=20), now=now)

    assert (report.scope.start, report.scope.end) == (ONSET - 600, ONSET + 600)


def test_calls_side_by_side_keep_their_own_answers(folder):
    def verdict(service):
        return opsagent.investigate("ok?", paths=folder, services=service, at=str(ONSET)).verdict

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(verdict, ["api", "mail"] * 3)) == ["incident", "healthy"] * 3


def test_wrong_usage_is_raised_with_no_secret_in_it(folder):
    with pytest.raises(opsagent.UsageError) as raised:
        opsagent.investigate("what broke?", paths=folder / "password=hunter22")

    assert "Cannot read" in raised.value.problem
    assert "hunter22" not in str(raised.value)


def test_importing_it_loads_no_library():
    script = "import sys, opsagent; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert not {"numpy", "pydantic", "requests", "rich", "typer"} & {*loaded}


def test_ask_answers_and_follows_up_in_a_named_conversation():
    where = {"demo": True, "now": DEMO_NOW, "tz": "Europe/Berlin", "conversation": "night"}

    first = opsagent.ask(DEMO_QUESTION, **where)
    second = opsagent.ask("what should I do about it?", **where)

    assert isinstance(first, opsagent.Answer)
    assert first.parts[0].report.suspects[0].service == "order-service"
    assert "Roll back order-service" in second.answer


def test_ask_refuses_a_wrong_argument():
    with pytest.raises(opsagent.UsageError, match="different places"):
        opsagent.ask("why is it slow?", demo=True, loki="http://127.0.0.1:1")
