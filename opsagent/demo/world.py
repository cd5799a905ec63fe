"""A system, what befalls it, and its chance."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opsagent.demo.flow import Flow
from opsagent.demo.scenarios.pool import EXHAUSTED_POOL
from opsagent.demo.script import Release, Scenario
from opsagent.demo.topology import SHOP, Topology, grown
from opsagent.domain.signals import Floats
from opsagent.util.units import DAY, HOUR, MINUTE

SERVICES = SHOP.services
FAULT_HOUR, FAULT_MINUTE = 22, 3
_BUSIEST_HOUR = 19
_MAX_NOISE = 0.75  # more would make a sample a hundred times the usual, which is a fault
_HARMLESS_RELEASE = Release(-11 * MINUTE, "user-service", "3.8.0", "3.8.1")


@dataclass(frozen=True)
class World:
    """A pure function of time, so any window can be asked for, and always gives the same."""

    fault_start: float
    seed: int = 1
    scenario: Scenario = EXHAUSTED_POOL
    size: int = len(SERVICES)  # before the scenario's own additions
    noisiness: float = 1

    @cached_property
    def topology(self) -> Topology:
        topology = grown(self.size, self.seed)
        for service, callers in self.scenario.additions:
            topology = topology.adding(service, callers)
        return topology

    @property
    def releases(self) -> list[Release]:
        planned = (_HARMLESS_RELEASE, *self.scenario.releases)
        return [replace(one, time=self.fault_start + one.time) for one in planned]

    def flow(self, times: Floats) -> Flow:
        key = times.tobytes()
        if (flow := self._flows.get(key)) is None:
            flow = self._flows[key] = Flow(self.topology, self.scenario, times - self.fault_start)
        return flow

    @cached_property
    def _flows(self) -> dict[bytes, Flow]:
        return {}

    def busyness(self, times: Floats) -> Floats:
        peak = self.fault_start + (_BUSIEST_HOUR - FAULT_HOUR) * HOUR
        return 0.8 + 0.25 * np.cos(2 * np.pi * (times - peak) / DAY)

    def uniform(self, name: str, ticks: Floats) -> Floats:
        """In (0, 1), hashed from the seed, the name and each tick with splitmix64."""
        salt = np.uint64(zlib.crc32(f"{self.seed}/{name}".encode()) << 32)
        bits = ticks.astype(np.int64).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return np.asarray(((bits >> np.uint64(11)).astype(float) + 0.5) / 2**53)

    def noise(self, name: str, times: Floats, size: float) -> Floats:
        """A factor around 1: jitter from sample to sample, on top of a slow drift."""
        since = times - self.fault_start
        knots, between = np.divmod(since, 5 * MINUTE)
        first, second = (self.uniform(f"{name}/drift", knots + n) - 0.5 for n in (0, 1))
        drift = first + (second - first) * between / (5 * MINUTE)
        chance = self.uniform(name, since)
        jitter = np.log(chance / (1 - chance)) / 1.8  # logistic: a bell curve with longer tails
        size = min(size * self.noisiness, _MAX_NOISE)
        return np.asarray(np.exp(size * (jitter + drift)))
