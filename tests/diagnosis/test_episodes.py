"""Earlier trouble is neither part of the baseline nor merged with today's."""

import json

import pytest

from opsagent.util.units import MINUTE
from tests.support.alerts import alert, body
from tests.support.telemetry import ONSET, seconds_from

SLOW = {"latency_p99_seconds": 0.6}


@pytest.fixture
def files(telemetry):
    """A grave fault that recovered, and a milder one half an hour later that goes on."""
    telemetry.service("mail", error_ratio=0.9, since=-30 * MINUTE, until=-20 * MINUTE)
    return telemetry.service("api", **SLOW).flags()[:2]


def test_an_outage_in_the_baseline_does_not_hide_the_next(ask, telemetry):
    telemetry.metric("api", "requests_per_second", 50)
    for time in range(int(telemetry.start), int(telemetry.end), 30):
        bad = -60 * MINUTE <= time - ONSET < -35 * MINUTE or time >= ONSET
        telemetry.rows.append((time, "api", "error_ratio", 0.3 if bad else 0.001))

    run = ask()

    assert run.report["verdict"] == "incident"
    assert seconds_from(run.report["onset"], ONSET) <= 30
    assert run.facts("api", "errors")[0]["before"] == pytest.approx(0.001)


def test_grave_slowdowns_that_keep_coming_do_not_become_normal(ask, telemetry):
    for time in range(int(telemetry.start), int(telemetry.end), 30):
        slow = (time - ONSET) % (10 * MINUTE) in range(2 * MINUTE, 5 * MINUTE)
        telemetry.rows.append((time, "api", "latency_p99_seconds", 4 if slow else 0.1))

    assert ask().report["verdict"] != "healthy"


def test_the_end_of_a_surge_is_no_collapse(investigate, telemetry):
    for time in range(int(ONSET) - 360 * MINUTE, int(ONSET) + 20 * MINUTE, 30):
        rate = 200 if -75 * MINUTE <= time - ONSET < 0 else 20
        telemetry.rows.append((time, "api", "requests_per_second", rate))
        telemetry.rows.append((time, "api", "latency_p99_seconds", 0.1))

    assert investigate("what broke?", *telemetry.flags()).report["verdict"] == "inconclusive"


def test_what_goes_on_now_leads(investigate, files):
    run = investigate("what is wrong?", *files, "--since", "1h", "--now", int(ONSET + 10 * MINUTE))

    assert run.cause == ("api", "latency")


def test_what_went_on_at_the_time_asked_leads(investigate, files):
    assert investigate("what broke?", *files, "--at", int(ONSET - 25 * MINUTE)).cause[0] == "mail"


def test_a_long_window_lists_every_episode(investigate, files):
    flags = (*files, "--since", "70m", "--now", int(ONSET + 30 * MINUTE))

    first, second = investigate("what happened?", *flags).report["episodes"]

    assert (first["service"], second["service"], second["ended"]) == ("mail", "api", None)
    assert seconds_from(first["onset"], ONSET - 30 * MINUTE) <= 30
    assert seconds_from(first["ended"], ONSET - 20 * MINUTE) <= 30
    assert "Episodes" in investigate("what happened?", *flags, "--format", "terminal").out


def test_a_live_page_is_not_answered_with_what_had_recovered(investigate, telemetry, tmp_path):
    telemetry.service("api", error_ratio=0.9, since=-25 * MINUTE, until=-15 * MINUTE)
    page = tmp_path / "page.json"
    page.write_text(json.dumps(body(alert("Backlog", ONSET, service="api"))))
    flags = (*telemetry.flags()[:2], "--now", int(ONSET + 5 * MINUTE), "--since", "40m")

    report = investigate("why the page?", *flags, "--alert", page).report

    assert (report["verdict"], report["suspects"]) == ("inconclusive", [])
    assert [episode["service"] for episode in report["episodes"]] == ["api"]


@pytest.mark.parametrize("minutes", [-4, 0, 3, 4, 10])
def test_asking_early_or_late_does_not_change_the_verdict(investigate, telemetry, minutes):
    telemetry.service("api", latency_p99_seconds=0.28).service("mail")

    run = investigate("what broke?", *telemetry.flags()[:2], "--at", int(ONSET + minutes * MINUTE))

    assert (run.report["verdict"], run.cause) == ("incident", ("api", "latency"))
