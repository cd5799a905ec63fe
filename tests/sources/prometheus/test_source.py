"""Each scene has days of its own in one real Prometheus."""

import numpy as np
import pytest
import requests

from opsagent.util.units import DAY, HOUR, MINUTE
from tests.support import servers, stand_ins
from tests.support.exposition import Exposition
from tests.support.scripted_model import calling, restated, sound_finding
from tests.support.telemetry import ONSET, seconds_from

HOSTILE = 'a"b\\c{}|.*'
SECRETS = ("ann@example.com", "hunter" + "22", "tok" + "-9f8e7d6c", "line" + "-secret")
SCENES = {}


def scene(scrape=15):
    def register(write):
        onset = ONSET - 3 * DAY * len(SCENES)
        SCENES[write.__name__] = (write, onset, scrape)
        return write

    return register


def exposed(write, onset, scrape):
    out = Exposition(np.arange(onset - 1.5 * HOUR, onset + HOUR / 2, float(scrape)))
    write(out, lambda usual, faulty: np.where(out.times >= onset, faulty, usual))
    return str(out)


@scene()
def otel(out, step):
    name = "http_server_request_duration_seconds"
    for job, failures in (("shop/checkout", step(0, 4)), ("shop/cart", 0)):
        out.requests(name, {"job": job, "http_response_status_code": "200"}, 36, 0.1)
        out.requests(name, {"job": job, "http_response_status_code": "404"}, 4, 0.1)
        out.requests(name, {"job": job, "http_response_status_code": "500"}, failures, 0.1)


@scene()
def no_buckets(out, step):
    name = "http_server_requests_seconds"
    plain = {"application": "billing", "service": "billing-metrics", "status": "200"}
    out.requests(name, plain | {"uri": "/pay"}, 20, step(0.1, 1.0), buckets=False)
    out.requests(name, plain | {"uri": "/actuator/health"}, 500, 0.001, buckets=False)
    out.requests(name, {"exported_service": "search", "service": "collector"}, 20, 0.1)


@scene(scrape=60)
def process(out, step):
    out.counter("process_cpu_seconds_total", {"job": "indexer"}, step(0.1, 1.9))
    out.gauge("process_resident_memory_bytes", {"job": "indexer"}, 3e8)


@scene(scrape=60)
def generic(out, step):
    for service, latency in ((HOSTILE, step(40, 900)), ("calm", 40)):
        out.gauge("edge_latency_ms", {"svc": service}, latency)
        out.gauge("success_percent", {"svc": service}, 99.9)
        out.gauge("worker_memory_bytes", {"svc": service}, 2e8)
        out.gauge("widgets", {"svc": service}, 3)
        out.counter("jobs_failed_total", {"svc": service}, 0.01)
        out.requests("render_duration_seconds", {"svc": service}, 10, 0.2, buckets=False)


@scene()
def counts(out, step):
    out.requests("http_server_requests_seconds", {"app": "api", "status": "200"}, 20, 0.1)
    wobble = np.random.default_rng(1).integers(0, 4, len(out.times))
    out.gauge("shelved_widgets_count", {"app": "api"}, step(10, 400) + wobble)
    out.counter("painted_widgets_count", {"app": "api"}, 5)


@scene()
def idle(out, step):
    out.gauge("http_server_requests_seconds_count", {"app": "admin", "status": "200"}, 7)
    out.gauge("http_server_requests_seconds_sum", {"app": "admin", "status": "200"}, 1)


@scene()
def dead(out, step):
    alive = step(1, np.nan)
    for instance in ("a:80", "b:80"):
        target = {"job": "spring", "instance": instance}
        requests_total = alive * 50 * (out.times - out.times[0])
        out.gauge(
            "http_server_requests_seconds_count", target | {"application": "pay"}, requests_total
        )
        out.gauge("up", target, step(1, 0))


@scene()
def secrets(out, step):
    labels = {"app": "api", "owner": SECRETS[0], "password": SECRETS[1]}
    out.requests("http_server_requests_seconds", {"app": "api"}, 20, 0.1, buckets=False)
    out.gauge("widgets", labels, step(1, 900))


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    texts = (exposed(*entry) for entry in SCENES.values())
    folder = tmp_path_factory.mktemp("prometheus")
    with servers.prometheus(folder, texts) as url:
        yield url


@pytest.fixture
def ask(investigate, prometheus):
    def run(name, *flags, url=prometheus):
        return investigate("what broke?", "--prometheus", url, "--at", int(SCENES[name][1]), *flags)

    return run


def test_opentelemetry_errors_that_only_begin_with_the_incident(ask):
    run = ask("otel", "--service", "checkout")

    assert run.cause == ("checkout", "errors")
    assert run.report["suspects"][0]["labels"] == {"namespace": "shop"}
    [errors] = run.facts("checkout", "errors")
    assert (errors["before"], errors["during"]) == pytest.approx((0, 4 / 44), rel=0.01)
    assert seconds_from(errors["onset"], SCENES["otel"][1]) <= MINUTE
    assert run.facts("checkout", "latency")[0]["during"] == pytest.approx(0.1, rel=0.15)


def test_a_mean_stands_in_only_for_the_service_without_buckets(ask):
    run = ask("no_buckets", "--service", "billing", "--service", "search")

    assert run.cause == ("billing", "latency")
    assert [fact["measure"] for fact in run.facts("billing", "latency")] == ["mean latency"]
    assert [fact["measure"] for fact in run.facts("search", "latency")] == ["p99 latency"]
    assert run.facts("billing", "traffic")[0]["during"] == 20


def test_process_metrics_scraped_once_a_minute(ask):
    run = ask("process")

    assert run.cause == ("indexer", "cpu")
    [cpu] = run.facts("indexer", "cpu")
    assert (cpu["before"], cpu["during"], cpu["unit"]) == (0.1, 1.9, "cores")
    assert run.facts("indexer", "memory")[0]["during"] == 3e8


def test_unknown_metrics_are_read_by_their_words(ask, prometheus):
    run = ask("generic")

    assert run.cause == (HOSTILE, "latency")
    [latency] = run.facts(HOSTILE, "latency")
    assert (latency["before"], latency["during"]) == (0.04, 0.9)
    assert run.facts(HOSTILE, "traffic")[0]["during"] == 10
    assert run.facts(HOSTILE, "memory")[0]["during"] == 2e8
    assert "widgets" in run.gaps
    params = {"query": latency["query"], "time": SCENES["generic"][1] + 600}
    answer = requests.get(f"{prometheus}/api/v1/query", params, timeout=30).json()
    assert [row["metric"] for row in answer["data"]["result"]] == [{"svc": HOSTILE}]


def test_a_service_with_no_requests_gives_nan_and_is_not_called_healthy(ask):
    run = ask("idle")

    assert run.report["verdict"] == "inconclusive"
    assert all({"errors", "latency"} <= {*row["unchecked"]} for row in run.report["coverage"])
    assert run.report["coverage"]


def test_a_service_whose_scrapes_have_failed_for_two_minutes_has_crashed(investigate, prometheus):
    gate = ("--service", "pay", "--since", "10m", "--now", int(SCENES["dead"][1] + 2 * MINUTE))

    run = investigate("is it ok?", "--prometheus", prometheus, *gate)

    assert (run.report["verdict"], run.cause) == ("incident", ("pay", "crash"))


def test_a_service_label_that_is_not_there_names_the_setting(ask, monkeypatch):
    monkeypatch.setenv("OPSAGENT_PROMETHEUS_SERVICE_LABEL", "nope")

    assert "OPSAGENT_PROMETHEUS_SERVICE_LABEL" in ask("otel").err


def test_a_path_prefix_is_kept_and_a_warning_marks_the_answer_partial(ask, prometheus):
    def thanos(request):
        answer = requests.get(prometheus + request.path.removeprefix("/thanos"), timeout=30).json()
        warned = answer | {"warnings": ["store eu-1 is down"]}
        request.answer(200 if request.path.startswith("/thanos/api/") else 404, warned)

    with stand_ins.serving(thanos) as url:
        run = ask("otel", "--service", "cart", url=f"{url}/thanos/")

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", True)
    assert run.gaps.count("store eu-1 is down") == 1


@pytest.mark.parametrize(
    ("status", "message"), [(422, "would load too many samples"), (503, "query timed out")]
)
def test_one_refused_query_costs_only_its_own_signal(ask, prometheus, status, message):
    def refusing(request):
        if "histogram_quantile" in request.path:
            request.answer(status, {"status": "error", "error": message})
        else:
            request.answer(200, requests.get(prometheus + request.path, timeout=30).text)

    with stand_ins.serving(refusing) as url:
        run = ask("otel", url=url)

    assert run.cause == ("checkout", "errors")
    assert run.report["degraded"]
    assert "Could not measure p99 latency" in run.gaps
    assert message in run.gaps


@pytest.mark.parametrize("slow", ["histogram_quantile", "topk"])
def test_one_query_that_hangs_does_not_cost_the_others(ask, prometheus, slow):
    def hanging(request):
        if slow in request.path:
            return request.hang()
        return request.answer(200, requests.get(prometheus + request.path, timeout=30).text)

    with stand_ins.serving(hanging) as url:
        run = ask("no_buckets" if slow == "topk" else "otel", "--timeout", 5, url=url)

    assert (run.report["verdict"], run.report["degraded"]) == ("incident", True)
    assert "Raise --timeout" in run.gaps


def test_a_models_own_promql_is_shown_and_marked_but_never_ranked(ask, model):
    model.script(
        "metric-agent", calling("query_metric", promql="sum by (app) (widgets)"), sound_finding
    )
    model.script("summary", lambda asked: {"conclusion": restated(asked)})

    run = ask("secrets")

    [curve] = [fact for fact in run.facts("api", "other") if fact["tool"]]
    assert (curve["before"], curve["during"], curve["model_written"]) == (1, 900, True)
    assert curve["statement"].startswith("Model-written query, not ranked")
    assert curve["id"] not in [
        id_ for suspect in run.report["suspects"] for id_ in suspect["evidence"]
    ]
    assert "Model-written" not in model.asked("summary")[0].text


def test_secrets_in_a_label_an_error_body_and_a_line_never_reach_the_model(
    ask, prometheus, model, home, three_rounds
):
    onset = SCENES["secrets"][1]

    def both_servers(request):
        if "boom" in request.path:
            request.answer(500, f"upstream said: Authorization: Bearer {SECRETS[2]}")
        elif not request.path.startswith("/loki"):
            request.answer(200, requests.get(prometheus + request.path, timeout=30).text)
        elif "query_range" not in request.path:
            request.answer(
                200, {"status": "success", "data": ["app" if "labels" in request.path else "api"]}
            )
        else:
            counts = [[onset + 15 * n, "1"] for n in range(-280, 100)]
            line = [str(int(onset) * 10**9), f"ERROR login secret={SECRETS[3]}"]
            values = counts if "_over_time" in request.path else [line]
            result = {"metric": {"app": "api"}, "stream": {"app": "api"}, "values": values}
            request.answer(200, {"status": "success", "data": {"result": [result]}})

    queries = [calling("query_metric", promql=promql) for promql in ("widgets", "boom")]
    model.script("metric-agent", *queries, sound_finding)
    model.script("log-agent", calling("search_logs", service="api", keyword="login"), sound_finding)

    with stand_ins.serving(both_servers) as url:
        run = ask("secrets", "--loki", url, "--audit", "audit.jsonl", url=url)

    results = [*model.asked("metric-agent")[-1].results, *model.asked("log-agent")[-1].results]
    assert ["[masked]" in result for result in results] == [True] * 3
    seen = run.out + run.err + (home / "audit.jsonl").read_text()
    seen += "".join(asked.raw.decode() for asked in model.requests)
    assert [secret for secret in SECRETS if secret in seen] == []
    assert not run.report["degraded"]


@pytest.mark.parametrize("question", ["what broke?", "check shelved_widgets_count"])
def test_a_gauge_that_is_named_like_a_counter_is_read_as_a_level(investigate, prometheus, question):
    run = investigate(question, "--prometheus", prometheus, "--at", int(SCENES["counts"][1]))

    assert run.report["verdict"] != "healthy"
    [during] = {round(f["during"], -1) for f in run.facts("api", "other") if "shel" in f["measure"]}
    assert during == 400


def test_a_counter_with_no_total_in_its_name_is_read_as_a_rate(investigate, prometheus):
    flags = ("--prometheus", prometheus, "--at", int(SCENES["counts"][1]))

    facts = investigate("check painted_widgets_count", *flags).facts("api", "other")

    assert [f["during"] for f in facts if "painted" in f["measure"]] == [pytest.approx(5)]
