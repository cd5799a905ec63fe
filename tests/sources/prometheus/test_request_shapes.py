"""Requests are found in any library's spelling, and other counters are not mistaken for them."""

# ruff: noqa: E501 - one library a line reads best

import json
from functools import partial

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from tests.support.scenes import Scenes

SCENES = Scenes()
API = {"job": "api", "instance": "api:80"}
CODE = ("code", "200", "500")

# The counter if there is one, the histogram, its unit, further labels, and the status.
# Beside a counter, the histogram has no status.
LIBRARIES = {
    "grpc java": ("grpc_server_handled_total", "grpc_server_handled_latency_seconds", 1, {"grpc_type": "UNARY"}, ("code", "OK", "UNAVAILABLE")),
    "grpc python": ("grpc_server_handled_total", "grpc_server_handling_seconds", 1, {"grpc_type": "UNARY"}, ("grpc_code", "OK", "DEADLINE_EXCEEDED")),
    "otelgrpc": (None, "rpc_server_call_duration_seconds", 1, {}, ("rpc_response_status_code", "OK", "UNKNOWN")),
    "otelgrpc client": (None, "rpc_client_call_duration_seconds", 1, {"job": "web", "server_address": "api"}, ("rpc_response_status_code", "OK", "UNAVAILABLE")),
    "micrometer grpc": (None, "grpc_server_processing_duration_seconds", 1, {}, ("statusCode", "OK", "INTERNAL")),
    "micrometer observation": (None, "grpc_server_seconds", 1, {"error": "none"}, ("grpc_status_code", "OK", "ABORTED")),
    "micrometer otlp": (None, "http_server_requests_milliseconds", 1000, {}, ("status", "200", "500")),
    "micrometer with no unit": (None, "http_server_requests", 1000, {}, ("outcome", "SUCCESS", "SERVER_ERROR")),
    "otel with no unit": (None, "http_server_request_duration", 1, {}, ("http_response_status_code", "200", "503")),
    "old otel with no unit": (None, "http_server_duration", 1000, {}, ("http_status_code", "200", "503")),
    "span metrics": ("traces_span_metrics_calls", "traces_span_metrics_duration", 1000, {"service_name": "api", "span_kind": "SPAN_KIND_SERVER"}, ("otel_status_code", "OK", "ERROR")),
    "ruby": ("http_server_requests_total", "http_server_request_duration_seconds", 1, {}, CODE),
    "go-zero": ("http_server_requests_code_total", "http_server_requests_duration_ms", 1000, {}, CODE),
    "go-zero rpc": ("rpc_server_requests_code_total", "rpc_server_requests_duration_ms", 1000, {}, ("code", "0", "14")),
    "kratos": ("server_requests_code_total", "server_requests_seconds", 1, {}, ("code", "0", "500")),
    "nginxlog with a prefix": ("nginx_shop_http_response_count_total", "nginx_shop_http_response_time_seconds_hist", 1, {}, ("status", "200", "502")),
    "prometheus-net": ("http_requests_received_total", "http_request_duration_seconds", 1, {}, CODE),
    "traefik grpc": ("traefik_service_requests_total", "traefik_service_request_duration_seconds", 1, {"job": "traefik", "service": "api@docker", "protocol": "grpc"}, ("code", "0", "14")),
    "camel case": ("apiRequestsTotal", "apiRequestDurationMs", 1000, {}, ("httpStatus", "2XX", "5XX")),
    "count suffix": ("shop_request_count", "shop_request_latency_microseconds", 1e6, {}, ("status_class", "2xx", "5xx")),
    "words": ("shop_requests", "shop_request_duration", 1, {}, ("result", "Success", "Failure")),
    "flag": (None, "shop_handler_latency", 1000, {}, ("success", "true", "false")),
    "a runtime's prefix": (None, "node_http_request_duration_seconds", 1, {}, ("status_code", "200", "500")),
    "a service's name": (None, "message_service_http_duration_seconds", 1, {}, CODE),
    "a client's name": (None, "client_portal_http_server_duration_seconds", 1, {}, CODE),
}  # fmt: skip

# Each fails, beside a service that is only known by its CPU.
NOT_REQUESTS = {
    "http_client_requests_total": {},
    "outgoing_http_requests_total": {},
    "billing_http_requests_total": {"peer_service": "billing"},
    "grpc_client_calls_total": {},
    "shop_db_requests_total": {},
    "elasticsearch_http_requests_total": {},
    "redis_requests_total": {},
    "s3_requests_total": {},
    "promhttp_metric_handler_requests_total": {},
    "json_exporter_http_requests_total": {},
    "rest_client_requests_total": {},
    "apiserver_request_total": {},
    "kubelet_http_requests_total": {},
    "traefik_entrypoint_requests_total": {},
    "http_requests_total": {"handler": "prometheus"},
    "http_request_retries_total": {},
    "http_response_size_bytes_total": {},
    "http_requests_in_progress": {},
}


def write_library(counter, histogram, unit, labels, status, out, step):
    (label, good, bad), failing, p99 = status, step(0, 8), step(0.1, 1.5)
    for value, rate in ((good, 40 - failing), (bad, failing)):
        if counter:
            out.counter(counter, API | labels | {label: value}, rate)
        else:
            out.requests(histogram, API | labels | {label: value}, rate, p99, unit=unit)
    if counter:
        out.requests(histogram, API | labels, 40, p99, unit=unit)


def coarse(out, name, labels, p99):
    """Add a histogram with only a few buckets, between which a percentile is a poor guess."""
    first = len(out.series)
    out.requests(name, labels, 40, p99)
    kept = (None, "0.0932", "8.0615", "+Inf")
    out.series[first:] = [series for series in out.series[first:] if series[1].get("le") in kept]


def write_two_histograms(counter, rough, fine, out, step):
    out.counter(counter, API | {"status": "200"}, 40)
    coarse(out, rough, API | {"handler": "/a"}, step(0.1, 1.5))
    out.requests(fine, API, 40, step(0.1, 1.5))
    out.counter(counter, {"job": "web", "status": "200"}, 40)
    out.requests(rough, {"job": "web"}, 40, 0.1, buckets=False)


TWO_HISTOGRAMS = {
    "fastapi": ("http_requests_total", "http_request_duration_seconds", "http_request_duration_highr_seconds"),
    "fastapi with a prefix": ("shop_http_requests_total", "shop_http_request_duration_seconds", "shop_http_request_duration_highr_seconds"),
    "django": ("django_http_responses_total_by_status_total", "django_http_requests_latency_including_middlewares_seconds", "django_http_requests_latency_seconds_by_view_method"),
}  # fmt: skip

for name, library in LIBRARIES.items():
    SCENES.add(name, scrape=60)(partial(write_library, *library))
for name, metrics in TWO_HISTOGRAMS.items():
    SCENES.add(name, scrape=60)(partial(write_two_histograms, *metrics))


@SCENES.add(scrape=60)
def other_counters(out, step):
    out.counter("process_cpu_seconds_total", API, 0.1)
    for name, labels in NOT_REQUESTS.items():
        for code, rate in (("200", step(40, 20)), ("500", step(0, 20))):
            out.counter(name, API | labels | {"code": code}, rate)
    out.counter("jobs_total", API | {"status": "failed"}, 1)


@SCENES.add(scrape=60)
def failing_calls(out, step):
    out.counter("http_requests_total", API | {"code": "200"}, 40)
    for code, rate in (("200", step(40, 20)), ("500", step(0, 20))):
        out.requests("shop_client_duration_seconds", API | {"code": code}, rate, 0.1)


def ruby_among(count, out, step):
    """Write one histogram name, which has a status in some services and none in the others."""
    write_library(*LIBRARIES["ruby"], out, step)
    name = "http_server_request_duration_seconds"
    out.requests(name, {"job": "bare"}, 40, 0.1, buckets=False)
    for number in range(count):
        labels = {"job": f"otel{number}", "http_response_status_code": "200"}
        out.requests(name, labels, 40, 0.1, buckets=False)
        out.requests(name, {"job": f"ruby{number}"}, 40, 0.1, buckets=False)
        out.counter("http_server_requests_total", {"job": f"ruby{number}", "code": "200"}, 40)


for count in (2, 12):
    SCENES.add(f"ruby among {count}", scrape=60)(partial(ruby_among, count))


@pytest.fixture(scope="module", params=["prometheus", "victoria-metrics"])
def server(request, tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), request.param) as url:
        yield url


@pytest.fixture
def ask(investigate, server):
    return lambda scene, *flags: investigate(
        "what broke?", "--prometheus", server, "--at", SCENES.onset(scene), *flags
    )


@pytest.mark.parametrize("library", LIBRARIES)
def test_requests_are_measured_in_any_spelling(ask, library):
    run = ask(library)

    assert (run.report["verdict"], run.cause[0]) == ("incident", "api")
    [latency], [errors], [traffic] = (run.facts("api", s) for s in ("latency", "errors", "traffic"))
    assert (latency["before"], latency["during"]) == pytest.approx((0.1, 1.5), rel=0.15)
    assert (errors["before"], errors["during"]) == pytest.approx((0, 0.2), rel=0.01)
    assert traffic["during"] == pytest.approx(40, rel=0.01)
    assert not any(fact["during"] for fact in run.facts("api", "rejections"))
    assert "status" not in run.gaps


@pytest.mark.parametrize("library", TWO_HISTOGRAMS)
def test_the_finer_of_two_histograms_is_read(ask, library):
    run = ask(library)

    [latency] = run.facts("api", "latency")
    assert TWO_HISTOGRAMS[library][2] in latency["query"]
    assert (latency["before"], latency["during"]) == pytest.approx((0.1, 1.5), rel=0.15)
    assert ask(library, "--service", "web").facts("web", "latency")


def test_other_counters_are_not_a_services_requests(ask):
    evidence = ask("other_counters").report["evidence"]

    assert not [f["query"] for f in evidence if f["signal"] in ("errors", "traffic", "latency")]


def test_failing_calls_to_an_unknown_peer_withhold_the_all_clear(ask):
    assert ask("failing_calls").report["verdict"] == "inconclusive"


def test_a_status_is_read_from_whichever_metric_of_the_service_has_it(ask):
    few, many = ask("ruby among 2"), ask("ruby among 12")

    assert [fact["during"] for fact in many.facts("api", "errors")] == [pytest.approx(0.2, 0.01)]
    assert not many.facts("bare", "errors")
    assert many.gaps.count("no known status label") == 1
    assert few.report["usage"]["queries"] == many.report["usage"]["queries"]


def test_ask_gives_no_error_rate_for_requests_without_a_status(server):
    now = SCENES.onset("ruby among 2") + 1200

    def error_rates(service):
        flags = ["--prometheus", server, "--now", str(now), "--format", "json"]
        question = f"error rate of {service} in the last 10 minutes"
        answer = json.loads(CliRunner().invoke(app, ["ask", question, *flags]).stdout)
        measurements = answer["parts"][0]["measurements"]
        return [figure["value"] for measured in measurements for figure in measured["figures"]]

    assert error_rates("api") == [pytest.approx(0.2, rel=0.01)]
    assert (error_rates("otel0"), error_rates("bare")) == ([0], [])


def test_a_family_that_is_turned_off_is_not_found_by_its_shape(ask, home):
    (home / "config.toml").write_text("[catalogue.micrometer]\nenabled = false")

    assert not ask("micrometer otlp").facts("api", "errors")
