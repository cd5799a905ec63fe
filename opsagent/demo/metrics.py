"""The services' metrics, under names that an export might have."""

from collections.abc import Iterator

import numpy as np

from opsagent.demo.topology import ServiceRole, SimulatedService
from opsagent.demo.world import World
from opsagent.domain.signals import Floats
from opsagent.sources.in_memory import Column
from opsagent.util.units import MINUTE

_GC_CYCLE_SECONDS = 170
# Usual level and noise. Where a scenario moves one, every application has it, or merely having
# it would mark the culprit.
_PLATFORM = {
    "cpu_throttled_ratio": (0.01, 0.4),
    "memory_usage_ratio": (0.5, 0.004),
    "disk_usage_ratio": (0.55, 0.0005),
    "container_restarts": (0, 0),
    "container_oom_events": (0, 0),
}
_NODE = {"node_cpu_usage_ratio": (0.42, 0.05), "node_memory_usage_ratio": (0.6, 0.005)}
_CONSUMER = {"kafka_consumergroup_lag": (40, 0.03)}


def metric_columns(world: World, times: Floats) -> Iterator[Column]:
    for service in world.topology.monitored:
        for metric, values in signals(world, service, times).items():
            if (scraped := ~np.isnan(values)).any():
                yield Column(service.name, metric, times[scraped], values[scraped])


def signals(world: World, service: SimulatedService, times: Floats) -> dict[str, Floats]:
    """A NaN is a sample that is missing."""
    meter = _Meter(world, service, times)
    if service.role is ServiceRole.NODE:
        return meter.gauges(_NODE)
    down = world.flow(times).down(service.name) > 0
    measured = {name: np.where(down, np.nan, values) for name, values in meter.process().items()}
    moved = {(one.service, name) for one in world.scenario.effects for name in one.gauges}
    anywhere = {name for _, name in moved}
    others = {name: usual for name, usual in _PLATFORM.items() if name in anywhere}
    others |= {name: usual for name, usual in _CONSUMER.items() if (service.name, name) in moved}
    return measured | meter.gauges(others)


class _Meter:
    def __init__(self, world: World, service: SimulatedService, times: Floats) -> None:
        self._world, self._service, self._times = world, service, times
        self._flow = world.flow(times)

    def gauges(self, usual: dict[str, tuple[float, float]]) -> dict[str, Floats]:
        return {name: self._gauge(name, level, name, size) for name, (level, size) in usual.items()}

    def process(self) -> dict[str, Floats]:
        """What the process says of itself."""
        service, name, flow = self._service, self._service.name, self._flow
        load = self._world.busyness(self._times) * (1 + flow.load(name)) * self._noise("load", 0.04)
        errors = 0.0008 * self._noise("errors", 0.5)
        if (failing := flow.failing(name)).any():
            errors += failing * self._noise("failing", 0.06)
        cpu = 0.08 + 0.27 * load + np.minimum(0.1 * flow.queueing(name), 0.25)
        measured = {
            "requests_per_second": service.requests_per_second * load,
            "error_ratio": np.minimum(errors, 1),
            "latency_p99_seconds": (service.p99_seconds + flow.delay(name))
            * self._noise("p99", 0.06),
            "cpu_usage_ratio": self._gauge("cpu_usage_ratio", cpu, "cpu", 0.06),
        }
        if service.requests_per_second * MINUTE < 1:
            measured |= self._seldom(measured["latency_p99_seconds"])
        if service.heap_bytes:
            since = self._times - self._world.fault_start
            sawtooth = (since + len(name) * 40) / _GC_CYCLE_SECONDS % 1
            heap = service.heap_bytes * (0.85 + 0.3 * sawtooth)
            measured["heap_used_bytes"] = self._gauge("heap_used_bytes", heap, "heap", 0.02)
        if size := service.pool_size:
            active = np.round(0.3 * size * load * self._noise("pool", 0.12))
            held = self._added("pool_usage_ratio")
            measured["pool_usage_ratio"] = np.minimum(active / size + held, 1)
            waiting = self._gauge("pool_waiting_threads", 0, "waiting", 0.15)
            measured["pool_waiting_threads"] = np.round(waiting)
        return measured

    def _seldom(self, latency: Floats) -> dict[str, Floats]:
        """One request in some minutes, and no latency in the others."""
        service = self._service
        chance = self._world.uniform(f"{service.name}/asked", self._times // MINUTE)
        asked = (chance < service.requests_per_second * MINUTE) | (
            self._flow.delay(service.name) > 0
        )
        return {
            "requests_per_second": asked / MINUTE,
            "error_ratio": np.where(asked, 0, np.nan),
            "latency_p99_seconds": np.where(asked, latency, np.nan),
        }

    def _gauge(self, metric: str, usual: Floats | float, what: str, size: float) -> Floats:
        values = usual + self._added(metric)
        if size and values.any():
            values = values * self._noise(what, size)
        return np.minimum(values, 1) if metric.endswith("_ratio") else values

    def _added(self, metric: str) -> Floats:
        return self._flow.own(self._service.name, lambda effect: effect.gauges.get(metric, 0))

    def _noise(self, what: str, size: float) -> Floats:
        return self._world.noise(f"{self._service.name}/{what}", self._times, size)
