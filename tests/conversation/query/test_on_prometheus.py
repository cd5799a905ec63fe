"""Each number is checked against its own query on a real server, and against what was written."""

import math
from datetime import datetime

import numpy as np
import pytest
import requests

from tests.support import remote_write, servers
from tests.support.exposition import LOG_SPREAD, Z_99, Exposition
from tests.support.scripted_model import calling
from tests.support.talking import talk

NOW = datetime.fromisoformat("2026-02-11T01:00:00Z").timestamp()
TIMES = np.arange(NOW - 26 * 3600, NOW + 1, 60.0)
# Yesterday, from 12:00 to 13:00, checkout was ten times as busy and as slow, and half failed.
BAD = (TIMES >= NOW - 13 * 3600) & (TIMES < NOW - 12 * 3600)
MEAN_OVER_P99 = math.exp(-Z_99 * LOG_SPREAD + LOG_SPREAD**2 / 2)


def fleet():
    out = Exposition(TIMES)
    checkout = {"application": "checkout", "namespace": "shop", "env": "prod"}
    for status, rate in (("200", np.where(BAD, 50, 9.9)), ("503", np.where(BAD, 50, 0.1))):
        labels = checkout | {"status": status, "uri": "/pay"}
        out.requests("http_server_requests_seconds", labels, rate, np.where(BAD, 2, 0.2))
    staging = checkout | {"namespace": "test", "env": "staging", "status": "200", "uri": "/pay"}
    out.requests("http_server_requests_seconds", staging | {"application": "canary"}, 1, 5)
    out.gauge("process_cpu_usage", checkout, np.where(BAD, 0.9, 0.3))
    out.gauge("jvm_memory_used_bytes", checkout | {"area": "heap", "id": "old"}, 2**29)
    out.gauge("hikaricp_connections_active", checkout | {"pool": "a"}, np.where(BAD, 10, 2))
    out.gauge("hikaricp_connections_max", checkout | {"pool": "a"}, 10)
    otel = {"service_name": "cart", "namespace": "shop", "env": "prod", "http_status_code": "200"}
    out.requests("http_server_duration_milliseconds", otel, 4, 0.05, unit=1000)
    for code, rate in (("OK", 18), ("NotFound", 1), ("Internal", 1)):
        out.counter("grpc_server_handled_total", {"job": "ledger", "grpc_code": code}, rate)
    # One service under two labels, as after a change of instrumentation.
    for labels, rate in (({"app": "mail", "job": "pods"}, 2), ({"job": "mail"}, 3)):
        out.counter("http_requests_total", labels | {"code": "200"}, rate)
    out.counter("http_requests_total", {"job": "pods", "code": "200"}, 7)
    pod = {"pod": "checkout-7d9f8b6c4-x2x9q", "namespace": "shop"}
    out.gauge("kube_pod_container_status_restarts_total", pod, 4 + np.cumsum(BAD) // 20)
    out.gauge("kafka_consumergroup_lag", {"consumergroup": "mail", "topic": "a"}, 70)
    out.gauge("kafka_consumergroup_lag", {"consumergroup": "mail", "topic": "b"}, 30)
    out.gauge("render_latency_p95_ms", {"job": "pdf"}, np.where(BAD, 900, 40))
    out.native("http_server_request_duration_seconds", {"service_name": "search"}, 5, 0.3)
    return out


@pytest.fixture(scope="module", params=["prometheus", "prometheus3", "cortex"])
def server(request, tmp_path_factory):
    with servers.receiver(tmp_path_factory.mktemp("numbers"), request.param) as url:
        remote_write.write(url, fleet())
        yield url


@pytest.fixture
def ask(query, server):
    return lambda text, *flags: query(text, "--prometheus", server, "--now", int(NOW), *flags)


def directly(server, figure):
    params = {"query": figure["query"], "time": figure["at"]}
    rows = requests.get(f"{server}/api/v1/query", params, timeout=60).json()["data"]["result"]
    return [float(row["value"][1]) for row in rows]


# The bad hour has 10 of the day's 33 parts of traffic, so the day's p99 is that hour's p96.7.
DAY_P99 = 2 * math.exp((1.838 - Z_99) * LOG_SPREAD)


@pytest.mark.parametrize(
    ("question", "expected", "tolerance"),
    [
        ("what was checkout's p99 yesterday?", DAY_P99, 0.04),
        ("checkout 昨天的 p99 是多少", DAY_P99, 0.04),
        ("peak p99 of checkout yesterday", 2, 0.06),
        ("checkout's median latency now", 0.2 * math.exp(-Z_99 * LOG_SPREAD), 0.04),
        ("mean latency of checkout yesterday", (23 * 0.2 + 20) / 33 * MEAN_OVER_P99, 0.002),
        ("checkout error rate yesterday", (23 * 0.1 + 50) / 330, 0.002),
        ("checkout error rate now", 0.01, 1e-6),
        ("how many requests did checkout serve yesterday", 330 * 3600, 0.002),
        ("how many errors did checkout have in the last hour", 360, 0),
        ("lowest traffic of checkout yesterday", 10, 1e-6),
        ("average CPU of checkout yesterday", (23 * 0.3 + 0.9) / 24, 0.002),
        ("checkout's peak pool use yesterday", 1, 0),
        ("checkout memory now", 2**29, 0),
        ("how often did checkout restart yesterday", 3, 0),
        ("p99 of cart over 2 hours", 0.05, 0.06),
        ("how many errors did cart have today", 0, 0),
        ("how many requests did cart serve in 3h", 4 * 3 * 3600, 0),
        ("error rate of ledger", 0.05, 1e-6),
        ("how many requests did mail get in the last hour", 5 * 3600, 0),
        ("consumer lag of mail now", 100, 0),
        ("p95 of pdf yesterday", 0.04, 1e-6),
        ("p50 of search now", 0.3, 0.1),
        ("how many requests did search serve in the last hour", 5 * 3600, 0),
    ],
)
def test_a_number_is_its_querys_and_the_true_one(ask, server, question, expected, tolerance):
    [figure] = ask(question)["figures"]

    assert directly(server, figure) == [figure["value"]]
    assert figure["value"] == pytest.approx(expected, rel=tolerance)
    assert figure["curve"]["values"]


def test_a_ranking_takes_in_every_family(ask, server):
    figures = ask("top 4 services by traffic")["figures"]

    assert [figure["service"] for figure in figures[:3]] == ["ledger", "checkout", "pods"]
    assert [figure["value"] for figure in figures] == pytest.approx([20, 10, 7, 5])
    assert all(figure["value"] in directly(server, figure) for figure in figures)


@pytest.mark.parametrize("flags", [("--label", "env=prod"), ("--namespace", "shop")])
def test_flags_narrow_a_ranking(ask, flags):
    assert ask("which service is slowest?")["figures"][0]["service"] == "canary"
    narrowed = ask("which service is slowest?", *flags)["figures"]
    assert [figure["service"] for figure in narrowed] == ["checkout", "cart"]


def test_a_number_costs_two_queries_beyond_listing_the_services(ask):
    listing = ask("checkout")["answer"]["usage"]["queries"]
    assert ask("checkout p99")["answer"]["usage"]["queries"] == listing + 2


@pytest.mark.parametrize(
    ("question", "outcome", "said"),
    [
        ("p99 of ledger", "not_covered", "no data on p99 latency for ledger"),
        ("p50 of pdf", "not_covered", "The source has render_latency_p95_ms"),
        ("checkout p99 5 days ago", "not_covered", "No service has data"),
        ("p99 of chekout", "asked_back", "The nearest: checkout"),
        ("how many 404s did checkout return", "not_covered", 'cannot apply "404s"'),
    ],
)
def test_what_is_missing_is_said(ask, question, outcome, said):
    part = ask(question)
    assert (part["outcome"], part["figures"]) == (outcome, [])
    assert said in part["text"]


def test_a_models_query_is_marked_and_run_by_code(ask, server, model):
    promql = 'sum(increase(http_server_requests_seconds_count{status="503"}[1h]))'
    model.script("query", calling("find_metric_names", contains="_count"), {"promql": promql})

    part = ask("how many 503s did checkout return in the last hour?")

    [figure] = part["figures"]
    assert "http_server_requests_seconds_count" in model.asked("query")[1].results[0]
    assert part["by_model"]
    assert part["measurements"][0]["model_written"]
    assert directly(server, figure) == [figure["value"]] == [pytest.approx(360)]


def test_a_models_unsafe_query_is_not_run(ask, model):
    model.script("query", {"promql": '{job=~".+"}'})

    part = ask("how many 404s did checkout return?")

    assert (part["outcome"], part["figures"]) == ("not_covered", [])
    assert "was not run" in part["answer"]["gaps"][0]["text"]


@pytest.fixture(scope="module")
def namesakes(tmp_path_factory):
    out = Exposition(TIMES[-90:])
    for name, place, rate in (("pay", "prod", 9), ("pay", "staging", 2), ("cart", "prod", 5)):
        out.counter("http_requests_total", {"app": name, "namespace": place, "code": "200"}, rate)
    with servers.receiver(tmp_path_factory.mktemp("places"), "prometheus") as url:
        remote_write.write(url, out)
        yield url


def test_a_place_in_the_question_chooses_among_namesakes(namesakes):
    chat = talk(demo=False, prometheus=namesakes, now=str(int(NOW)))

    def rates(question):
        measurements = chat.ask(question).parts[0].measurements
        return [round(figure.value) for item in measurements for figure in item.figures]

    assert rates("traffic of pay in staging") == [2]
    assert rates("and cart?") == []
    assert rates("and in production?") == [5]
    assert rates("top services by traffic in the prod namespace") == [9, 5]
    assert rates("traffic of cart in staging") == []
    report = chat.ask("is pay in staging ok?").parts[0].report
    assert report.summary.startswith("No sign of an incident in staging/pay or"), report.summary
