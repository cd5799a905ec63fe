"""The ranking rules on small incidents, through the whole command."""

import pytest

from opsagent.util.units import MINUTE


@pytest.fixture
def ask(investigate, telemetry):
    return lambda: investigate("what is wrong with web?", *telemetry.flags())


def first(run):
    return run.report["verdict"], run.report["suspects"][0]["service"]


def test_a_service_that_stops_calling_its_callees_is_blamed(telemetry, ask):
    telemetry.service("web", error_ratio=0.04).call("web", "till", "bank").call("till", "mail")
    for name, stops in (("till", None), ("bank", 0), ("mail", 0)):
        telemetry.metric(name, "requests_per_second", 0.3, stops, until=3 * MINUTE + 1)
    telemetry.end = telemetry.onset + 3 * MINUTE

    run = ask()

    assert first(run) == ("incident", "till")
    [dropped] = run.facts("till", "calls")
    assert dropped["statement"].startswith("calls to ")
    assert "stopped too" in dropped["statement"]


def test_nor_is_it_blamed_where_it_waits_for_another(telemetry, ask):
    telemetry.service("web", latency_p99_seconds=5).service("stock", latency_p99_seconds=5)
    telemetry.service("mail", requests_per_second=0).call("web", "stock").call("web", "mail")

    assert first(ask()) == ("incident", "stock")


@pytest.mark.parametrize(("median", "origin"), [(None, "web"), (1.2, "db")])
def test_a_few_slow_calls_do_not_explain_a_slow_median(telemetry, ask, median, origin):
    telemetry.call("web", "db")
    telemetry.metric("web", "latency_p50_seconds", 0.05, 3)
    telemetry.metric("web", "latency_p99_seconds", 0.3, 9)
    telemetry.metric("db", "latency_p50_seconds", 0.01, median)
    telemetry.metric("db", "latency_p99_seconds", 0.03, 1.5)

    assert first(ask()) == ("incident", origin)


def test_a_proxy_yields_to_the_busier_service_that_it_mirrors(telemetry, ask):
    telemetry.service("web").service("search", latency_p99_seconds=2)
    telemetry.metric("lb", "latency_p99_seconds", 0.03, 2).metric("lb", "requests_per_second", 5)
    telemetry.call("web", "search").call("web", "lb")

    assert first(ask()) == ("incident", "search")


@pytest.mark.parametrize(("traffic", "alarm"), [(0.05, False), (50, True)])
def test_a_handful_of_failures_is_no_incident(telemetry, ask, traffic, alarm):
    telemetry.metric("web", "requests_per_second", traffic)
    telemetry.metric("web", "error_ratio", 0, 0.1, until=10 * MINUTE)

    assert (ask().report["verdict"] == "incident") is alarm


def test_a_latency_of_zero_is_no_baseline(telemetry, ask):
    telemetry.service("web").metric("admin", "latency_p99_seconds", 0, 0.4)

    assert ask().report["verdict"] == "healthy"


@pytest.mark.parametrize(("earlier", "alarm"), [(True, False), (False, True)])
def test_a_blip_that_came_before_is_a_habit(telemetry, ask, earlier, alarm):
    telemetry.metric("web", "latency_p99_seconds", 0.1, 0.35, until=5 * MINUTE)
    if earlier:
        telemetry.rows[20:22] = [(*row[:3], 0.35) for row in telemetry.rows[20:22]]

    assert (ask().report["verdict"] == "incident") is alarm


def test_a_callees_warning_does_not_explain_a_new_error(telemetry, ask):
    telemetry.call("web", "till", "stock").log("web", "INFO ok {n}", 20)
    telemetry.log("till", "ERROR cannot price basket {n}", 12, since=0)
    telemetry.log("stock", "WARN shelf {n} is empty", 90, since=0)

    assert first(ask()) == ("incident", "till")


@pytest.mark.parametrize(("days", "verdict"), [(1, "inconclusive"), (2, "healthy")])
def test_a_known_failure_all_along_withholds_health_unless_it_is_old(telemetry, ask, days, verdict):
    for days_ago in range(days):
        telemetry.log("web", "INFO ok {n}", 20, days_ago=days_ago)
        telemetry.log("web", "ERROR write {n}: no space left on device", 9, days_ago=days_ago)

    run = ask()

    assert run.report["verdict"] == verdict
    assert "all along" in run.facts("web", "log-pattern")[0]["statement"]


def test_a_callee_that_completes_nothing_while_bytes_flow_is_a_guess(telemetry, ask):
    telemetry.service("web", error_ratio=0.6)
    for name, bytes_then in (("users", 9e5), ("mail", None), ("admin", None)):
        telemetry.call("web", name).metric(
            name, "network_transmit_bytes_per_second", 2e5, bytes_then
        )
        telemetry.metric(name, "requests_per_second", 0).metric(name, "error_ratio", 0)

    assert [suspect["service"] for suspect in ask().report["suspects"]] == ["web", "users"]


def test_two_that_might_each_be_the_answer_stay_rivals(telemetry, ask):
    telemetry.service("web").call("web", "search").call("web", "mail")
    telemetry.service("search", latency_p99_seconds=2, since=150).service("mail", error_ratio=0.1)

    report = ask().report

    assert {suspect["service"] for suspect in report["suspects"]} == {"search", "mail"}
    assert report["suspects"][0]["confidence"] != "high"


@pytest.mark.parametrize(
    ("line", "verdict"),
    [("WARN call {n} is deprecated", "inconclusive"), ("GET /{n} 404", "inconclusive")],
)
def test_a_loud_line_that_is_no_error_is_no_incident(telemetry, ask, line, verdict):
    telemetry.service("web").log("web", "INFO ok {n}", 20).log("web", line, 600, since=0)

    assert ask().report["verdict"] == verdict


@pytest.mark.parametrize(("median_known", "alarm"), [(True, False), (False, True)])
def test_a_p99_is_a_few_requests_only_where_the_median_says_so(telemetry, ask, median_known, alarm):
    telemetry.end = telemetry.onset + MINUTE
    telemetry.metric("web", "requests_per_second", 2).metric("web", "latency_p99_seconds", 0.2, 0.9)
    if median_known:
        telemetry.metric("web", "latency_p50_seconds", 0.05)

    assert (ask().report["verdict"] == "incident") is alarm
