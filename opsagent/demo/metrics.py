"""The shop's metrics, under names that an export might have."""

from collections.abc import Iterator

import numpy as np

from opsagent.demo.world import SERVICES, STARVED, TIMEOUTS_PER_MINUTE, WAIT_SECONDS, Service, World
from opsagent.domain.series import Floats
from opsagent.domain.time import MINUTE
from opsagent.sources.table import Column

_GC_CYCLE_SECONDS = 170


def columns(world: World, times: Floats) -> Iterator[Column]:
    for service in SERVICES:
        for metric, values in signals(world, service, times).items():
            yield Column(service.name, metric, times, values)


def signals(world: World, service: Service, times: Floats) -> dict[str, Floats]:
    def noise(what: str, size: float) -> Floats:
        return world.noise(f"{service.name}/{what}", times, size)

    load = world.busyness(times) * noise("load", 0.04)
    requests = service.requests_per_second * load
    starved = world.starved(times) * (service.name == STARVED)
    waiting = starved + 0.97 * world.starved(times) * (STARVED in service.calls)
    failures = requests * 0.0008 * noise("errors", 0.5)
    failures += waiting * TIMEOUTS_PER_MINUTE / MINUTE * world.noise("timeouts", times, 0.06)
    sawtooth = (times - world.fault_start + len(service.name) * 40) / _GC_CYCLE_SECONDS % 1
    measured = {
        "requests_per_second": requests,
        "error_ratio": failures / requests,
        "latency_p99_seconds": (service.p99_seconds + waiting * WAIT_SECONDS) * noise("p99", 0.06),
        "cpu_usage_ratio": (0.08 + 0.27 * load) * (1 - 0.08 * starved) * noise("cpu", 0.06),
        "heap_used_bytes": service.heap_bytes * (0.85 + 0.3 * sawtooth) * noise("heap", 0.02),
    }
    if size := service.pool_size:
        active = np.maximum(np.round(0.3 * size * load * noise("pool", 0.12)), starved * size)
        measured["pool_usage_ratio"] = np.minimum(active / size, 1)
        measured["pool_waiting_threads"] = np.round(starved * 34 * noise("waiting", 0.15))
    return measured
