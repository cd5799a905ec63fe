"""Normal-looking data that proves nothing must not give the verdict `healthy`."""

import pytest

from opsagent.util.units import MINUTE
from tests.support.telemetry import ONSET, USUAL


@pytest.fixture
def ask(investigate, telemetry):
    def run(*flags):
        telemetry.service("cart")
        return investigate("is checkout ok?", *telemetry.flags(), "--service", "checkout", *flags)

    return run


def all_but(telemetry, left_out):
    for name, usual in USUAL.items():
        if name != left_out:
            telemetry.metric("checkout", name, usual)
    return telemetry


def test_a_calm_service_is_healthy(ask, telemetry):
    telemetry.service("checkout")

    assert ask().report["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("metric", "area"), [("error_ratio", "errors"), ("latency_p99_seconds", "latency")]
)
def test_a_vital_sign_that_stops_while_traffic_goes_on_is_unchecked(ask, telemetry, metric, area):
    all_but(telemetry, metric).metric("checkout", metric, USUAL[metric], end=ONSET)

    report = ask().report

    assert report["verdict"] == "inconclusive"
    assert area in report["coverage"][0]["unchecked"]


def test_a_service_that_serves_no_requests_is_not_healthy(ask, telemetry):
    all_but(telemetry, "requests_per_second").metric("checkout", "requests_per_second", 0)

    assert ask().report["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("level", "verdict"),
    [(0.9, "inconclusive"), (60, "inconclusive"), (0.002, "healthy"), (2, "healthy")],
)
def test_an_error_metric_with_no_unit_is_doubted_where_it_may_be_high(
    ask, telemetry, level, verdict
):
    all_but(telemetry, "error_ratio").metric("checkout", "error_rate", level)

    assert ask().report["verdict"] == verdict


@pytest.mark.parametrize(("seconds", "verdict"), [(30, "inconclusive"), (2, "healthy")])
def test_a_latency_that_is_very_high_all_along_is_a_doubt(ask, telemetry, seconds, verdict):
    all_but(telemetry, "latency_p99_seconds").metric("checkout", "latency_p99_seconds", seconds)

    assert ask().report["verdict"] == verdict


@pytest.mark.parametrize(("metrics", "verdict"), [(False, "inconclusive"), (True, "healthy")])
def test_log_lines_that_collapse_are_a_doubt_without_a_traffic_metric(
    ask, telemetry, metrics, verdict
):
    telemetry.log("checkout", "INFO paid {n}", 100, until=0).log("checkout", "INFO paid {n}", 6)
    if metrics:
        telemetry.service("checkout")

    assert ask().report["verdict"] == verdict


def test_files_that_end_halfway_through_the_window_are_not_healthy(investigate, telemetry):
    files = telemetry.service("checkout").flags()[:2]
    now = int(telemetry.end + 15 * MINUTE)

    run = investigate("is checkout ok?", *files, "--since", "30m", "--now", now)

    assert run.report["verdict"] == "inconclusive"
