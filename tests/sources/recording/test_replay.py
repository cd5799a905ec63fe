import shutil

import pytest

from opsagent.agents.logs import sampling
from opsagent.agents.logs.sweep import LogSweep
from opsagent.errors import OutOfTimeError
from tests.support.scripted_model import calling, sound_finding
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, ONSET

QUESTION = "what broke?"


@pytest.fixture
def calm(investigate, telemetry, folder):
    telemetry.service("api").log("api", "INFO ok {n}", 20).log("api", "WARN retry {n}", 12)
    return lambda: investigate(QUESTION, *telemetry.flags(), "--record", folder)


def test_last_night_is_the_recorded_night_anywhere(investigate, folder, findings, monkeypatch):
    first = investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, "--record", folder)
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    monkeypatch.setenv("OPSAGENT_TIMEZONE", "America/Lima")

    again = investigate(DEMO_QUESTION, "--from", folder, "--now", "2031-05-05T10:00Z")
    reworded = investigate("what broke yesterday at 22:00?", "--from", folder)

    assert first.cause == reworded.cause == ("order-service", "connection-pool")
    assert findings(again) == findings(first)
    assert again.report["simulated"]
    assert reworded.report["scope"] == first.report["scope"]


def test_files_and_settings_are_needed_no_more(
    failing_api, investigate, telemetry, folder, home, findings
):
    settings = home / "config.toml"
    settings.write_text('[aliases]\npost = "mail"\n[calls]\npost = ["api"]\n')
    telemetry.service("cart", error_ratio=0.1)
    first = failing_api("--service", "post", "--record", folder)
    shutil.rmtree(telemetry.folder)
    settings.write_text('[calls]\ncart = ["api"]\napi = ["mail"]\n')

    assert first.report["verdict"] == "healthy"
    assert findings(investigate(QUESTION, "--from", folder)) == findings(first)
    assert findings(investigate(QUESTION, "--from", folder, "--service", "post")) == findings(first)
    assert investigate("is api ok?", "--from", folder).cause == ("api", "errors")


def test_a_window_inside_is_answered_and_one_outside_is_a_gap(failing_api, investigate, folder):
    failing_api("--record", folder)

    def between(start, end):
        window = ("--start", int(ONSET + start * 60), "--end", int(ONSET + end * 60))
        return investigate(QUESTION, "--from", folder, *window)

    inside, outside = between(-5, 10), between(-3000, -2900)

    assert inside.cause == ("api", "errors")
    assert inside.facts("api", "log-errors")[0]["during"] == pytest.approx(30, abs=1)
    assert (outside.code, outside.report["verdict"]) == (3, "inconclusive")
    assert "The recording covers only" in outside.gaps


def test_time_that_was_not_recorded_is_never_healthy(investigate, telemetry, folder):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok {n}", 5).flags()
    source = ("--from", telemetry.folder)
    first = investigate(
        QUESTION,
        *source,
        "--start",
        "11:30",
        "--end",
        "11:55",
        "--now",
        int(ONSET + 3600),
        "--record",
        folder,
    )

    later = investigate(QUESTION, "--from", folder, "--start", "11:30", "--end", "12:20")

    assert first.report["verdict"] == "healthy"
    assert (later.report["verdict"], later.report["degraded"]) == ("inconclusive", True)


def test_a_release_that_asks_differently_gets_the_same_verdict(
    failing_api, investigate, folder, monkeypatch
):
    failing_api("--record", folder)
    monkeypatch.setattr(sampling, "_MAX_COUNTED_STEPS", 120)
    monkeypatch.setattr(sampling, "_SLICES", (2, 5))
    monkeypatch.setattr(sampling, "_MAX_SAMPLE_LINES", 800)

    again = investigate(QUESTION, "--from", folder)

    assert (again.cause, again.report["degraded"]) == (("api", "errors"), False)
    assert [fact["during"] for fact in again.facts("api", "log-pattern")] == [30]


def test_health_survives_other_sample_slices(calm, investigate, folder, monkeypatch):
    assert calm().report["verdict"] == "healthy"
    monkeypatch.setattr(sampling, "_SLICES", (2, 5))

    again = investigate(QUESTION, "--from", folder)

    assert again.report["verdict"] == "healthy"
    assert "holds only a sample" in again.gaps


def test_a_timeout_between_requests_stays_degraded(calm, investigate, folder, monkeypatch):
    def too_slow(*_):
        raise OutOfTimeError("")

    with monkeypatch.context() as slow:
        slow.setattr(LogSweep, "silences", too_slow)
        first = calm()

    again = investigate(QUESTION, "--from", folder)

    assert (again.report["verdict"], again.report["degraded"]) == ("inconclusive", True)
    assert first.report["gaps"][0] in again.report["gaps"]


def test_a_search_beyond_the_sample_is_a_gap(calm, investigate, folder, model, stored_text):
    model.script(
        "log-agent",
        calling("search_logs", service="api", keyword="password=hunter2"),
        sound_finding,
    )
    calm()
    model.script("log-agent", calling("search_logs", service="api", keyword="full"), sound_finding)

    again = investigate(QUESTION, "--from", folder)

    assert "hunter2" not in stored_text()
    assert "Refused: The recording of" in model.asked("log-agent")[-1].results[0]
    assert "has no such lines, but it holds only a sample" in again.gaps
