"""The raw counters and gauges that Prometheus would have scraped from a world."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from stack.world import HOUR, Floats, StackPod, StackService, StackWorld

Labels = dict[str, str]
Series = tuple[Labels, Floats]

_BOUNDS = np.array([0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10])
_BUCKET_NAMES = [*map(str, _BOUNDS), "+Inf"]
_TYPICAL_IN_BUCKET = np.append(_BOUNDS * 0.7, 15)
_SERIES_PER_HISTOGRAM = len(_BUCKET_NAMES) + 3
_HEALTH_CHECK = "/actuator/health"
_POOL_SIZE = 20
_FAULT_DELAY_SECONDS = 1.5
_FAULT_ERROR_SHARE = 0.06
_MIB = 2**20


class StackMetrics:
    def __init__(self, world: StackWorld) -> None:
        self._world = world
        self._step = world.size.scrape_seconds
        self.times = np.arange(world.baseline_start, world.end + 1, self._step, dtype=float)
        self._rng = np.random.default_rng(world.seed)
        self._severity = world.severity(self.times)
        self._daily_load = 1 + 0.2 * np.sin(2 * np.pi * (self.times / (24 * HOUR) - 0.375))

    def __iter__(self) -> Iterator[Series]:
        """Yield every series. Request histograms make up the rest of the wanted number."""
        services = self._world.services
        pods = [(service, pod) for service in services for pod in service.pods]
        others = itertools.chain(*map(self._calls, services), *itertools.starmap(self._pod, pods))
        left = self._world.size.series
        for series in others:
            left -= 1
            yield series
        each, extra = divmod(math.ceil(left / _SERIES_PER_HISTOGRAM), len(pods))
        if each < 3:
            raise ValueError("Too few series for so many services.")
        for number, (service, pod) in enumerate(pods):
            for route in itertools.islice(_routes(service), each + (number < extra)):
                yield from self._histogram(service, pod, *route)

    def _calls(self, service: StackService) -> Iterator[Series]:
        rate = service.requests_per_second * self._daily_load / max(len(service.callers), 1)
        for caller in service.callers:
            edge = {"client": caller.name, "server": service.name}
            yield _named("traces_service_graph_request_total", edge), self._events(rate)

    def _pod(self, service: StackService, pod: StackPod) -> Iterator[Series]:
        target = _target(service, pod)
        yield _named("up", _scrape_labels(service, pod)), self._constant(1)
        yield from self._pool(service, target | {"pool": "HikariPool-1"})
        yield from self._jvm(target)
        yield from self._container(service, pod)

    def _pool(self, service: StackService, labels: Labels) -> Iterator[Series]:
        fault = self._fault_in(service)
        wanted = self._rng.poisson(4 * self._daily_load + 60 * fault).astype(float)
        active = np.minimum(wanted, _POOL_SIZE)
        for name, values in {
            "active": active,
            "idle": _POOL_SIZE - active,
            "pending": wanted - active,
            "max": self._constant(_POOL_SIZE),
            "timeout_total": self._events(fault * _FAULT_ERROR_SHARE * _pod_rate(service)),
        }.items():
            yield _named(f"hikaricp_connections_{name}", labels), values

    def _jvm(self, target: Labels) -> Iterator[Series]:
        for area, space, used in (
            ("heap", "G1 Eden Space", self._rng.uniform(20, 200, len(self.times))),
            ("heap", "G1 Old Gen", self._around(self._rng.uniform(250, 450), 0.02)),
            ("nonheap", "Metaspace", self._constant(110)),
        ):
            labels = target | {"area": area, "id": space}
            yield _named("jvm_memory_used_bytes", labels), np.round(used * _MIB)
        old = target | {"area": "heap", "id": "G1 Old Gen"}
        yield _named("jvm_memory_max_bytes", old), self._constant(1024 * _MIB)
        minor = target | {"action": "end of minor GC", "cause": "G1 Evacuation Pause"}
        pauses = self._events(0.3 * self._daily_load)
        yield _named("jvm_gc_pause_seconds_count", minor), pauses
        yield _named("jvm_gc_pause_seconds_sum", minor), pauses * 0.012
        yield _named("jvm_threads_live_threads", target), np.round(self._around(60, 0.03))
        yield _named("process_cpu_usage", target), self._around(0.2, 0.1) * self._daily_load

    def _container(self, service: StackService, pod: StackPod) -> Iterator[Series]:
        container = {"namespace": service.namespace, "pod": pod.name, "container": service.name}
        cadvisor = container | {"job": "kubelet", "instance": "10.200.0.1:10250"}
        cores = self._around(0.4, 0.1) * self._daily_load
        for name, values in {
            "cpu_usage_seconds_total": np.cumsum(cores) * self._step,
            "cpu_cfs_periods_total": np.cumsum(self._constant(10 * self._step)),
            "cpu_cfs_throttled_periods_total": self._events(0.05 * self._daily_load),
            "memory_working_set_bytes": np.round(self._around(900 * _MIB, 0.01)),
            "spec_memory_limit_bytes": self._constant(2048 * _MIB),
        }.items():
            yield _named(f"container_{name}", cadvisor), values
        state = container | {"job": "kube-state-metrics", "instance": "10.200.0.2:8080"}
        for name, labels, value in (
            ("status_restarts_total", {}, 0),
            ("info", {"image": f"{service.namespace}/{service.name}:1.8.2"}, 1),
            ("resource_limits", {"resource": "memory", "unit": "byte"}, 2048 * _MIB),
        ):
            yield _named(f"kube_pod_container_{name}", state | labels), self._constant(value)

    def _histogram(
        self, service: StackService, pod: StackPod, uri: str, status: str, share: float
    ) -> Iterator[Series]:
        failing = self._fault_in(service) * _FAULT_ERROR_SHARE
        shares = share + failing if status == "500" else share * (1 - failing)
        rate = shares * _pod_rate(service) * self._daily_load * self._around(1, 0.05)
        median = self._around(service.median_seconds, 0.08)
        median += self._severity * service.exposure * _FAULT_DELAY_SECONDS
        if uri == _HEALTH_CHECK:
            rate, median = self._constant(0.1), self._constant(0.002)
        # Durations are log-logistic, with a 99th percentile of 4.6 times the median.
        below = 1 / (1 + (median / _BOUNDS[:, None]) ** 3)
        counts = self._rng.poisson(np.diff(below, axis=0, prepend=0, append=1) * rate * self._step)
        totals = counts.cumsum(axis=0).cumsum(axis=1).astype(float)
        durations = _TYPICAL_IN_BUCKET[:, None]
        labels = _target(service, pod) | {"method": "GET", "uri": uri, "status": status}
        name = "http_server_requests_seconds"
        for bucket, values in zip(_BUCKET_NAMES, totals, strict=True):
            yield _named(f"{name}_bucket", labels | {"le": bucket}), values
        yield _named(f"{name}_count", labels), totals[-1]
        yield _named(f"{name}_sum", labels), (counts * durations).sum(axis=0).cumsum()
        yield _named(f"{name}_max", labels), ((counts > 0) * durations).max(axis=0)

    def _fault_in(self, service: StackService) -> Floats:
        return self._severity * (service is self._world.faulty)

    def _events(self, per_second: Floats) -> Floats:
        return self._rng.poisson(per_second * self._step).cumsum().astype(float)

    def _around(self, level: float, spread: float) -> Floats:
        return level * self._rng.lognormal(0, spread, len(self.times))

    def _constant(self, value: float) -> Floats:
        return np.full(len(self.times), float(value))


def _routes(service: StackService) -> Iterator[tuple[str, str, float]]:
    """Yield each route's URI, status and share of the traffic. Every pod has the first three."""
    base = f"/api/{service.subject}"
    yield base, "200", 0.5
    yield base, "500", 0.002
    yield _HEALTH_CHECK, "200", 0
    yield f"{base}/{{id}}", "200", 0.3
    yield f"{base}/{{id}}", "404", 0.01
    for version in itertools.count(2):
        yield f"/api/v{version}/{service.subject}", "200", 0.2 / version


def _pod_rate(service: StackService) -> float:
    return service.requests_per_second / len(service.pods)


def _scrape_labels(service: StackService, pod: StackPod) -> Labels:
    place = {"namespace": service.namespace, "pod": pod.name, "instance": pod.instance}
    return place | {"job": "kubernetes-pods"}


def _target(service: StackService, pod: StackPod) -> Labels:
    return _scrape_labels(service, pod) | {"application": service.name}


def _named(name: str, labels: Labels) -> Labels:
    return {"__name__": name} | labels
