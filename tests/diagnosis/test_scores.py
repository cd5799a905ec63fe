"""Each suspect's score can be worked out from the report, and `high` has to be earned."""

import math

import pytest

from opsagent.domain.diagnosis import Rule
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION

FAILING = {"error_ratio": 0.3, "latency_p99_seconds": 2}


@pytest.mark.parametrize("scenario", ["pool", "slow-dependency", "shared-database", "retry-storm"])
def test_a_score_is_the_severity_times_each_rules_factor(investigate, scenario):
    report = investigate(
        "what broke last night at 22:00?", "--scenario", scenario, *DEMO_FLAGS
    ).report
    ids = {fact["id"] for fact in report["evidence"]}

    assert any(suspect["adjustments"] for suspect in report["suspects"])
    for suspect in report["suspects"]:
        factors = [adjustment["factor"] for adjustment in suspect["adjustments"]]
        assert suspect["score"] == pytest.approx(
            suspect["severity"] * math.prod(factors), rel=0.02, abs=0.003
        )
        for adjustment in suspect["adjustments"]:
            assert adjustment["rule"] in list(Rule)
            assert adjustment["evidence"]
            assert set(adjustment["evidence"]) <= ids


@pytest.mark.parametrize("view", [("--format", "terminal", "-v"), ("--format", "html")])
def test_the_views_show_them(investigate, view):
    first = investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS).report["suspects"][0]

    shown = investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, *view).out

    assert f"{first['score']:.2f}" in shown
    assert first["adjustments"][0]["rule"] in shown


@pytest.mark.parametrize(
    ("line", "sure"),
    [("ERROR null price in cart {n}", True), ("ERROR dial tcp 10.0.0.7:80: i/o timeout", False)],
)
def test_a_service_whose_own_lines_point_on_is_not_blamed_with_high_confidence(
    ask, telemetry, line, sure
):
    telemetry.service("web", **FAILING).log("web", "INFO ok {n}", 5).log("web", line, 60, since=0)

    assert (ask().report["suspects"][0]["confidence"] == "high") is sure


@pytest.mark.parametrize(
    "line",
    [
        "could not resolve checkoutservice",
        "curl: (6) Could not resolve host: checkoutservice",
        "getaddrinfo ENOTFOUND checkoutservice",
        "java.net.UnknownHostException: checkoutservice",
        "DNS resolution failed for checkoutservice:5050",
        "dial tcp: lookup checkoutservice on 10.96.0.10:53: no such host",
    ],
)
def test_a_service_that_cannot_be_resolved_is_the_suspect(ask, telemetry, line):
    telemetry.service("web", **FAILING).log("web", "INFO ok {n}", 5)
    telemetry.log("web", f"ERROR {line}", 60, since=0)

    assert ask().cause[0] == "checkoutservice"


def test_a_service_with_little_traffic_ranks_below_a_busy_one(ask, telemetry):
    telemetry.service("web").service("api", latency_p99_seconds=0.4).call("web", "api")
    telemetry.metric("cron", "requests_per_second", 0.5).call("web", "cron")
    telemetry.metric("cron", "latency_p99_seconds", 0.1, 0.6)

    assert ask(about="why is web slow?").cause[0] == "api"


def test_a_small_dip_in_another_services_traffic_has_a_named_excuse(ask, telemetry):
    telemetry.service("api").service("mail", requests_per_second=28)

    report = ask().report

    assert report["verdict"] == "healthy"
    assert "traffic-dip" in {fact["excuse"] for fact in report["evidence"]}
