"""Series with the labels that kube-prometheus-stack attaches."""

from contextlib import contextmanager

import numpy as np

from opsagent.util.units import HOUR

HTTP, OTEL = "http_server_requests_seconds", "http_server_request_duration_seconds"


def noisy(out, level, spread=0.05):
    return level * np.exp(np.random.default_rng(len(out.series)).normal(0, spread, len(out.times)))


def target(name, n=0, namespace="shop", revision="7d9f8b6c4", **more):
    ip = f"10.1.{sum(map(ord, name + namespace + revision)) % 250}.{n}:8080"
    own = {
        "job": name,
        "service": name,
        "container": name,
        "namespace": namespace,
        "endpoint": "http",
        "instance": ip,
    }
    return own | {"pod": f"{name}-{revision}-x2x9{'bcdfghjk'[n]}"} | more


def app(out, labels, p99=0.1, rate=40, failing=0, metric=HTTP, status="status", up=True, **more):
    for code, share in (("200", rate - failing), ("500", failing)):
        own = labels | more | {status: code}
        out.requests(metric, own, noisy(out, share), noisy(out, p99), buckets=False)
    if up:
        out.gauge("up", labels, 1)


def container(out, pod, cpu=0.2, mem=4e8, restarts=0):
    own = {k: pod[k] for k in ("namespace", "pod", "container")}
    kubelet = own | {
        "job": "kubelet",
        "service": "kps-kubelet",
        "endpoint": "https-metrics",
        "node": "n1",
        "instance": "10.0.0.1:10250",
        "metrics_path": "/metrics/cadvisor",
        "id": "/kubepods/" + pod["pod"],
        "image": "i",
        "name": "a1",
    }
    out.counter(
        "container_cpu_usage_seconds_total", kubelet | {"cpu": "total"}, noisy(out, cpu, 0.1)
    )
    out.gauge("container_memory_working_set_bytes", kubelet, noisy(out, mem, 0.01))
    out.gauge("kube_pod_container_status_restarts_total", kube_state(**own, uid="u"), restarts)


def kube_state(**more):
    return {
        "job": "kube-state-metrics",
        "service": "kps-kube-state-metrics",
        "endpoint": "http",
        "instance": "10.0.0.9:8080",
    } | more


def istio(out, caller, callee, reporter, code, rate, known=True):
    workload = callee if known else "unknown"
    pod = target(caller if reporter == "source" else callee)
    labels = {
        "job": "envoy-stats",
        "namespace": "shop",
        "pod": pod["pod"],
        "instance": pod["instance"],
        "container": "istio-proxy",
        "reporter": reporter,
        "source_workload": caller,
        "source_canonical_service": caller,
        "source_workload_namespace": "shop",
        "destination_workload": workload,
        "destination_canonical_service": workload,
        "destination_service_name": callee,
        "destination_service_namespace": "shop",
        "destination_workload_namespace": "shop" if known else "unknown",
        "response_code": code,
    }
    out.counter("istio_requests_total", labels, noisy(out, rate))
    out.requests(
        "istio_request_duration_milliseconds",
        labels,
        rate + 0 * out.times,
        noisy(out, 0.1),
        buckets=False,
        unit=1000,
    )


@contextmanager
def alive(out, start=-np.inf, end=np.inf):
    first = len(out.series)
    yield
    kept = []
    for name, labels, times, values in out.series[first:]:
        on = (times >= start) & (times < end)
        if on.any():
            base = (
                values[on][0]
                if name.endswith(("_count", "_sum", "seconds_total", "requests_total"))
                else 0
            )
            kept.append((name, labels, times[on], values[on] - base))
    out.series[first:] = kept


def onset(out):
    return out.times[-1] + out.step - HOUR / 2


def healthy(out, *names):
    for name in names or ("cart", "web"):
        app(out, target(name))
        container(out, target(name))
