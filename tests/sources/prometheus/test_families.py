"""Each family of the catalogue, on real servers, with a fault that it must find."""

# ruff: noqa: E501 - one family a line reads best

from functools import partial
from statistics import median

import numpy as np
import pytest
import requests

from opsagent.sources.prometheus.catalogue import load_catalogue
from tests.support.exporters import FAULTS
from tests.support.scenes import Scenes

SCENES = Scenes()
POD = "{s}-7d9f8b6c4-x2x9q"
JOB = {"job": "shop/{s}"}
SPAN = {"service_name": "{s}", "span_kind": "SPAN_KIND_SERVER"}
SPAN_STATUS = ("status_code", "STATUS_CODE_UNSET", "STATUS_CODE_ERROR")
MESH = {"destination_canonical_service": "{s}", "source_workload": "web", "job": "envoy-stats"}
CODE = ("code", "200", "503")

# The counter (if it is not the histogram's own), the histogram, its unit, labels, and the status.
REQUEST_FAMILIES = {
    "micrometer": (None, "http_server_requests_seconds", 1, {"application": "{s}"}, ("outcome", "SUCCESS", "SERVER_ERROR")),
    "otel-http": (None, "http_server_request_duration_seconds", 1, JOB, ("http_response_status_code", "404", "500")),
    "otel-http-old": (None, "http_server_duration_milliseconds", 1000, JOB, ("http_status_code", "200", "500")),
    "flask": (None, "flask_http_request_duration_seconds", 1, JOB, ("status", "200", "500")),
    "http": ("http_requests_total", "http_request_duration_seconds", 1, JOB, CODE),
    "http-histogram": (None, "http_request_duration_seconds", 1, JOB, ("status", "2xx", "5xx")),
    "grpc": ("grpc_server_handled_total", "grpc_server_handling_seconds", 1, JOB | {"grpc_type": "unary"}, ("grpc_code", "NotFound", "Unavailable")),
    "grpc-official": (None, "grpc_server_call_duration_seconds", 1, JOB, ("grpc_status", "OK", "UNAVAILABLE")),
    "grpc-official-client": (None, "grpc_client_attempt_duration_seconds", 1, {"job": "web", "grpc_target": "dns:///{s}:50051"}, ("grpc_status", "OK", "UNAVAILABLE")),
    "coredns": ("coredns_dns_responses_total", "coredns_dns_request_duration_seconds", 1, JOB, ("rcode", "NXDOMAIN", "SERVFAIL")),
    "nginxlog": ("nginx_http_response_count_total", "nginx_http_response_time_seconds_hist", 1, JOB, ("status", "200", "502")),
    "nginx-lua": ("nginx_http_requests_total", "nginx_http_request_duration_seconds", 1, JOB, ("status", "200", "502")),
    "spring-cloud-gateway": (None, "spring_cloud_gateway_requests_seconds", 1, {"job": "web", "routeId": "{s}"}, ("httpStatusCode", "200", "503")),
    "otel-rpc": (None, "rpc_server_call_duration_seconds", 1, JOB, ("rpc_status_code", "OK", "INTERNAL")),
    "otel-rpc-old": (None, "rpc_server_duration_milliseconds", 1000, JOB, ("rpc_grpc_status_code", "0", "14")),
    "span-metrics": ("traces_span_metrics_calls_total", "traces_span_metrics_duration_milliseconds", 1000, SPAN, SPAN_STATUS),
    "span-metrics-old": ("calls_total", "latency", 1000, SPAN, SPAN_STATUS),
    "tempo": ("traces_spanmetrics_calls_total", "traces_spanmetrics_latency", 1, {"service": "{s}"}, SPAN_STATUS),
    "istio": ("istio_requests_total", "istio_request_duration_milliseconds", 1000, MESH | {"reporter": "destination"}, ("grpc_response_status", "0", "14")),
    "istio-callers": ("istio_requests_total", "istio_request_duration_milliseconds", 1000, MESH | {"reporter": "source"}, ("response_code", "200", "503")),
    "linkerd": ("response_total", "response_latency_ms", 1000, {"deployment": "{s}", "direction": "inbound"}, ("classification", "success", "failure")),
    "linkerd-callers": ("response_total", "response_latency_ms", 1000, {"deployment": "web", "dst_deployment": "{s}", "direction": "outbound"}, ("classification", "success", "failure")),
    "ingress-nginx": ("nginx_ingress_controller_requests", "nginx_ingress_controller_request_duration_seconds", 1, {"exported_service": "{s}", "service": "nginx"}, ("status", "2xx", "5xx")),
    "traefik": ("traefik_service_requests_total", "traefik_service_request_duration_seconds", 1, {"service": "{s}-80@kubernetes"}, CODE),
    "traefik-old": ("traefik_backend_requests_total", "traefik_backend_request_duration_seconds", 1, {"backend": "{s}"}, CODE),
    "envoy": ("envoy_cluster_upstream_rq_total", "envoy_cluster_upstream_rq_time", 1000, {"envoy_cluster_name": "outbound|80||{s}.shop.svc.cluster.local"}, "envoy_cluster_upstream_rq_xx"),
    "service-graph": ("traces_service_graph_request_total", "traces_service_graph_request_server_seconds", 1, {"client": "web", "server": "{s}"}, "traces_service_graph_request_failed_total"),
    "otel-http-client": (None, "http_client_request_duration_seconds", 1, {"job": "web", "server_address": "{s}"}, ("error_type", "404", "timeout")),
    "otel-http-client-old": (None, "http_client_duration_milliseconds", 1000, {"job": "web", "net_peer_name": "{s}.shop.svc"}, ("http_status_code", "200", "502")),
    "micrometer-client": (None, "http_client_requests_seconds", 1, {"application": "web", "client_name": "{s}"}, ("status", "200", "IO_ERROR")),
    "grpc-client": ("grpc_client_handled_total", "grpc_client_handling_seconds", 1, {"job": "web", "grpc_service": "shop.v1.{s}"}, ("grpc_code", "OK", "Internal")),
    "otel-rpc-client": (None, "rpc_client_duration_milliseconds", 1000, {"job": "web", "rpc_service": "shop.{s}"}, ("rpc_grpc_status_code", "0", "4")),
    "otel-database-client": (None, "db_client_operation_duration_seconds", 1, {"job": "web", "server_address": "{s}"}, ("error_type", "", "40P01")),
    "in no catalogue": ("django_http_responses_total_by_status_total", "django_http_requests_latency_seconds", 1, JOB, ("status", "200", "500")),
}  # fmt: skip

APP, HOST = {"app": "{s}"}, {"instance": "{s}:9100", "job": "exporters"}
CONTAINER = {"pod": POD, "container": "server", "namespace": "shop", "job": "kubelet"}
RESTARTS = "kube_pod_container_status_restarts_total"
# Labels, the kind of cause, and metrics: "name" or "name label=value", with + for a counter.
RESOURCE_FAULTS = {
    "hikari": (APP, "connection-pool", {"hikaricp_connections_active": (3, 20), "hikaricp_connections_max": 20}),
    "hikari-tracker": (APP, "connection-pool", {"hikaricp_active_connections": (3, 20), "hikaricp_max_connections": 20}),
    "otel-pool": (JOB, "connection-pool", {"db_client_connection_count db_client_connection_state=used": (3, 20), "db_client_connection_count db_client_connection_state=idle": (17, 0), "db_client_connection_max": 20}),
    "otel-pool-old": (JOB, "connection-pool", {"db_client_connections_usage state=used": (3, 20), "db_client_connections_max": 20}),
    "go-sql": (JOB, "connection-pool", {"go_sql_in_use_connections": (3, 20), "go_sql_max_open_connections": 20}),
    "tomcat": (APP, "queue-lag", {"tomcat_threads_busy_threads": (10, 200), "tomcat_threads_config_max_threads": 200}),
    "executor": (APP, "queue-lag", {"executor_queued_tasks": (0, 900)}),
    "micrometer-process": (APP, "cpu", {"process_cpu_usage": (0.1, 0.99)}),
    "jvm": (APP, "memory", {"jvm_memory_used_bytes area=heap": (2e8, 4e9)}),
    "jvm-gc": (APP, "memory", {"+jvm_gc_pause_seconds_sum": (0.002, 0.7)}),
    "jvm-otel": (JOB, "memory", {"jvm_memory_used_bytes jvm_memory_type=heap": (2e8, 4e9)}),
    "jvm-client": (JOB, "memory", {"+jvm_gc_collection_seconds_sum": (0.002, 0.7)}),
    "process": (JOB, "cpu", {"+process_cpu_seconds_total": (0.1, 1.9)}),
    "go": (JOB, "memory", {"go_goroutines": (80, 50_000)}),
    "cadvisor": (CONTAINER, "cpu", {"+container_cpu_usage_seconds_total": 0.5, "+container_cpu_cfs_throttled_periods_total": (0.1, 8), "+container_cpu_cfs_periods_total": 10}),
    "cadvisor/memory": (CONTAINER, "memory", {"+container_cpu_usage_seconds_total": 0.5, "container_memory_working_set_bytes": (6e8, 9.9e8), "container_spec_memory_limit_bytes": 1e9}),
    "cadvisor-docker": ({"name": "{s}"}, "cpu", {"+container_cpu_usage_seconds_total": (0.1, 2)}),
    "kube-pods": (CONTAINER, "crash", {RESTARTS: "restarts", "kube_pod_container_status_last_terminated_reason reason=Error": 1}),
    "kube-pods/oom": (CONTAINER, "memory", {RESTARTS: "restarts", "kube_pod_container_status_last_terminated_reason reason=OOMKilled": 1}),
    "kube-deployments": ({"deployment": "{s}"}, "crash", {"kube_deployment_status_replicas_available": (3, 0), "kube_deployment_spec_replicas": 3}),
    "node": (HOST, "disk", {"node_memory_MemAvailable_bytes": 5e9, "node_memory_MemTotal_bytes": 8e9, "node_filesystem_avail_bytes": (5e10, 1e7), "node_filesystem_size_bytes": 1e11}),
    "postgres": (HOST, "connection-pool", {"pg_up": 1, "pg_stat_activity_count state=active": (10, 60), "pg_stat_activity_count state=idle": (10, 40), "pg_settings_max_connections": 100}),
    "nginx": (HOST, "crash", {"nginx_up": (1, 0)}),
    "blackbox": ({"instance": "https://{s}/health", "job": "probes"}, "errors", {"probe_success": (1, 0)}),
    "mysql/8.4": (HOST, "queue-lag", {"mysql_up": 1, "mysql_slave_status_seconds_behind_source": (0, 700)}),
    "mysql/locks": (HOST, "lock", {"mysql_up": 1, "mysql_global_status_innodb_row_lock_current_waits": (0, 30)}),
    "mysql/read-only": (HOST, "config", {"mysql_up": 1, "mysql_global_variables_read_only": (0, 1)}),
    "postgres/waits": (HOST, "lock", {"pg_up": 1, "pg_stat_activity_count wait_event_type=Lock": (0, 30)}),
    "redis/hosted": (HOST, "connection-pool", {"redis_up": 1, "redis_connected_clients": (50, 1000), "redis_max_clients": 1000}),
    "mysql": (HOST, "crash", {"mysql_up": (1, 0)}),
    "redis": (HOST, "memory", {"redis_up": 1, "redis_memory_used_bytes": (5e8, 1e9), "redis_memory_max_bytes": 1e9}),
    "kafka": ({"consumergroup": "{s}", "topic": "orders", "job": "kafka"}, "queue-lag", {"kafka_consumergroup_lag": (20, 50_000)}),
}  # fmt: skip


def named(labels, service):
    return {key: value.format(s=service) for key, value in labels.items()}


def write_requests(counter, histogram, unit, labels, status, out, step):
    for service, failing, p99 in (("cart", 0, 0.1), ("checkout", step(0, 8), step(0.1, 1.5))):
        own = named(labels, service)
        if isinstance(status, str):
            out.counter(status, own | {"envoy_response_code_class": "5"}, failing)
            outcomes = [(own, 40)]
        else:
            label, good, bad = status
            outcomes = [
                (own | {label: good} if good else own, 40 - failing),
                (own | {label: bad}, failing),
            ]
        for series, rate in outcomes:
            out.requests(histogram, series, rate, p99, unit=unit)
            if counter:
                out.counter(counter, series, rate)


def write_resources(labels, metrics, out, step):
    for service in ("cart", "checkout"):
        for metric, levels in metrics.items():
            name, _, extra = metric.partition(" ")
            own = named(labels, service) | dict([extra.split("=")] if extra else [])
            if levels == "restarts":
                values = 4 + np.cumsum(step(0, service == "checkout")) // 4
            else:
                usual, faulty = levels if isinstance(levels, tuple) else (levels, levels)
                values = step(usual, faulty if service == "checkout" else usual)
            (out.counter if name[0] == "+" else out.gauge)(name.lstrip("+"), own, values)


for family, shape in REQUEST_FAMILIES.items():
    SCENES.add(family, scrape=60)(partial(write_requests, *shape))
for family, (labels, _, metrics) in RESOURCE_FAULTS.items():
    SCENES.add(family, scrape=60)(partial(write_resources, labels, metrics))
ROOMY_POOL = {"hikaricp_connections_active": (0, 3), "hikaricp_connections_max": 10}
SCENES.add("roomy pool", scrape=60)(partial(write_resources, APP, ROOMY_POOL))


@pytest.fixture(scope="module", params=["prometheus", "victoria-metrics"])
def server(request, tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), request.param) as url:
        yield url


def ask(investigate, server, family):
    run = investigate("what broke?", "--prometheus", server, "--at", SCENES.onset(family))
    assert (run.report["verdict"], run.report["degraded"]) == ("incident", False), run.gaps
    assert run.cause[0] == "checkout"
    # Where all of cart's requests get a 404, that is a doubt, but no failure.
    of_cart = [f for f in run.report["evidence"] if f["service"] != "checkout" and f["abnormal"]]
    assert {fact["signal"] for fact in of_cart} <= {"rejections"}
    for fact in (fact for fact in run.report["evidence"] if fact["abnormal"] and fact["onset"]):
        span = {"start": fact["onset"], "end": run.report["scope"]["end"], "step": 60}
        answer = requests.get(
            f"{server}/api/v1/query_range", {"query": fact["query"], **span}, timeout=30
        )
        [series] = answer.json()["data"]["result"]
        level = median(float(value) for _, value in series["values"])
        assert level == pytest.approx(fact["during"], rel=0.05), fact["statement"]
    return run


def test_every_family_has_a_fault_here():
    tested = {name.partition("/")[0] for name in (*REQUEST_FAMILIES, *RESOURCE_FAULTS, *FAULTS)}

    assert load_catalogue({}, "").keys() <= tested


@pytest.mark.parametrize("family", REQUEST_FAMILIES)
def test_requests_that_slow_down_and_begin_to_fail(investigate, server, family):
    run = ask(investigate, server, family)

    [latency], [errors], [traffic] = (
        run.facts("checkout", s) for s in ("latency", "errors", "traffic")
    )
    assert (latency["before"], latency["during"]) == pytest.approx((0.1, 1.5), rel=0.15)
    assert (errors["before"], errors["during"]) == pytest.approx((0, 0.2), rel=0.01)
    assert traffic["during"] == pytest.approx(40, rel=0.01)


@pytest.mark.parametrize("family", RESOURCE_FAULTS)
def test_a_resource_that_runs_out(investigate, server, family):
    assert ask(investigate, server, family).cause == ("checkout", RESOURCE_FAULTS[family][1])


def test_a_pool_that_gets_busier_but_stays_mostly_free_is_no_suspect(investigate, server):
    run = investigate("what broke?", "--prometheus", server, "--at", SCENES.onset("roomy pool"))

    assert run.report["suspects"] == []
    assert run.report["verdict"] != "incident"
    assert "No latency, error rate or logs" in run.gaps
