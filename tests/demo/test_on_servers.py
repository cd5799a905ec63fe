"""The demo's telemetry in real Prometheus, under Micrometer's names, and in real Loki."""

from datetime import datetime
from pathlib import Path
from statistics import median
from zoneinfo import ZoneInfo

import pytest
import requests

from opsagent.demo import shop
from opsagent.demo.shop import world_of_last_night
from opsagent.util.units import HOUR, MINUTE, Span
from tests.support import servers, stand_ins
from tests.support.exposition import micrometer_shop
from tests.support.telemetry import DEMO_FLAGS, DEMO_NOW, DEMO_QUESTION, seconds_from

RECORDING = Path(__file__).parents[1] / "recordings" / "loki-demo.json.gz"
WORLD = world_of_last_night(datetime.fromisoformat(DEMO_NOW).timestamp(), ZoneInfo("Europe/Berlin"))
EVENING = Span(WORLD.fault_start - 5.5 * HOUR, WORLD.fault_start - 3.5 * HOUR)
NIGHT = Span(WORLD.fault_start - 1.5 * HOUR, WORLD.fault_start + HOUR / 2)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    texts = (micrometer_shop(WORLD, span) for span in (EVENING, NIGHT))
    with servers.prometheus(tmp_path_factory.mktemp("prometheus"), texts) as url:
        yield url


@pytest.fixture(scope="module", params=["real", "replayed"])
def shop_loki(request, tmp_path_factory):
    if request.param == "replayed":
        with stand_ins.replaying(RECORDING) as url:
            yield url
        return
    with servers.loki(tmp_path_factory.mktemp("loki")) as real:
        servers.push(
            real, [ln for s in (EVENING, NIGHT) for ln in shop.simulated_logs(WORLD, s).lines(s)]
        )
        if request.config.getoption("--record-loki"):
            with stand_ins.recording(real, RECORDING) as url:
                yield url
        else:
            yield real


@pytest.fixture
def dead():
    return f"http://127.0.0.1:{servers.free_port()}"


def test_finds_the_pool(investigate, prometheus, shop_loki):
    run = investigate(DEMO_QUESTION, "--prometheus", prometheus, "--loki", shop_loki, *DEMO_FLAGS)

    report = run.report
    assert (run.code, report["verdict"], report["degraded"]) == (0, "incident", False)
    assert not report["simulated"]
    assert run.cause == ("order-service", "connection-pool")
    assert report["suspects"][0]["confidence"] == "high"
    assert report["suspects"][0]["labels"] == {"pool": "HikariPool-1"}
    assert seconds_from(report["onset"], WORLD.fault_start) <= MINUTE
    for signal in ("cpu", "traffic", "memory"):
        assert [fact["abnormal"] for fact in run.facts("order-service", signal)] == [False]
    [latency] = run.facts("order-service", "latency")
    assert (latency["before"], latency["during"]) == pytest.approx((0.21, 1.8), rel=0.1)
    [timeouts] = run.facts("order-service", "log-pattern")
    assert "Connection is not available" in timeouts["statement"]
    assert timeouts["during"] == pytest.approx(180, rel=0.05)
    assert not timeouts["estimated"]
    assert "@example.com" not in run.out


def test_logs_give_the_same_facts_as_they_do_with_no_server(investigate, shop_loki):
    def log_facts(*source):
        evidence = investigate(DEMO_QUESTION, *source, *DEMO_FLAGS).report["evidence"]
        facts = (f for f in evidence if f["agent"] == "log-agent" and f["abnormal"])
        return sorted((f["service"], f["signal"], f["onset"], f["during"]) for f in facts)

    live, simulated = log_facts("--loki", shop_loki), log_facts("--demo")

    assert [fact[:3] for fact in live] == [fact[:3] for fact in simulated] != []
    assert [fact[3] for fact in live] == pytest.approx([fact[3] for fact in simulated], abs=1)


def test_the_evening_is_healthy(investigate, prometheus, shop_loki):
    question = "was anything wrong yesterday at 18:00?"
    run = investigate(question, "--prometheus", prometheus, "--loki", shop_loki, *DEMO_FLAGS)

    assert (run.report["verdict"], run.report["suspects"]) == ("healthy", [])


def test_each_query_in_the_report_gives_the_figure_that_it_backs(investigate, prometheus):
    report = investigate(DEMO_QUESTION, "--prometheus", prometheus, *DEMO_FLAGS).report

    assert len(report["evidence"]) >= 8
    for fact in report["evidence"]:
        span = {"start": fact["onset"] or report["scope"]["start"], "end": report["scope"]["end"]}
        params = {"query": fact["query"], "step": 30, **span}
        answer = requests.get(f"{prometheus}/api/v1/query_range", params, timeout=30).json()
        [series] = answer["data"]["result"]
        values = [float(value) for _, value in series["values"]]
        assert median(values) == pytest.approx(fact["during"], rel=0.01), fact["statement"]


def test_without_loki_the_metrics_carry_a_degraded_report(investigate, prometheus, dead):
    sources = ("--prometheus", prometheus, "--loki", dead)
    run = investigate(DEMO_QUESTION, *sources, *DEMO_FLAGS, "--fail-on", "degraded")

    assert (run.code, run.report["degraded"]) == (1, True)
    assert run.cause == ("order-service", "connection-pool")
    assert f"Loki at {dead}" in run.gaps
    statuses = {task["agent"]: task["status"] for task in run.report["tasks"]}
    assert statuses == {
        "log-agent": "failed",
        "metric-agent": "ok",
        "change-agent": "ok",
        "report-agent": "ok",
    }


def test_without_prometheus_the_logs_carry_a_degraded_report(investigate, shop_loki, dead):
    run = investigate(DEMO_QUESTION, "--prometheus", dead, "--loki", shop_loki, *DEMO_FLAGS)

    assert (run.code, run.report["degraded"]) == (0, True)
    assert run.cause == ("order-service", "connection-pool")


def test_a_degraded_run_is_never_healthy(investigate, prometheus, dead):
    question = "was anything wrong yesterday at 18:00?"
    run = investigate(question, "--prometheus", prometheus, "--loki", dead, *DEMO_FLAGS)

    assert run.report["verdict"] == "inconclusive"
    assert "log-agent could not look" in run.report["summary"]


def test_a_window_with_no_data_is_not_a_failure_and_not_health(investigate, prometheus, shop_loki):
    sources = ("--prometheus", prometheus, "--loki", shop_loki)
    run = investigate("what broke?", "--at", "2026-03-01T10:00", *sources, *DEMO_FLAGS)

    assert (run.code, run.report["verdict"], run.report["degraded"]) == (3, "inconclusive", False)
    assert "no data in the window" in run.report["summary"]


def test_an_unknown_service_lists_real_names_and_not_the_scrape_job(investigate, prometheus):
    run = investigate(DEMO_QUESTION, "--service", "spring", "--prometheus", prometheus, *DEMO_FLAGS)

    assert run.code == 2
    assert "No service 'spring'" in run.err
