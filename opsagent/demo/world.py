"""The shop's services, and how they behave at any moment."""

import zlib
from dataclasses import dataclass

import numpy as np

from opsagent.domain.evidence import Call
from opsagent.domain.series import Floats
from opsagent.domain.time import DAY, HOUR, MINUTE


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    route: str
    requests_per_second: float
    p99_seconds: float
    heap_bytes: float
    calls: tuple[str, ...] = ()
    pool_size: int = 0


SERVICES = (
    Service(
        "gateway",
        "/api",
        160,
        0.26,
        310e6,
        ("catalog-service", "cart-service", "order-service", "user-service"),
    ),
    Service("catalog-service", "/products", 85, 0.06, 720e6, ("inventory-service",), 30),
    Service("cart-service", "/cart", 45, 0.035, 260e6, ("catalog-service",)),
    Service("user-service", "/users", 30, 0.045, 290e6, (), 10),
    Service(
        "order-service",
        "/orders",
        40,
        0.21,
        540e6,
        ("inventory-service", "payment-service", "notification-service"),
        20,
    ),
    Service("inventory-service", "/stock", 60, 0.04, 380e6, (), 20),
    Service("payment-service", "/payments", 12, 0.15, 330e6, (), 10),
    Service("notification-service", "/messages", 9, 0.08, 210e6),
)
CALLS = frozenset(Call(service.name, callee) for service in SERVICES for callee in service.calls)

STARVED = "order-service"
FAULT_HOUR, FAULT_MINUTE = 22, 3
FAULT_SECONDS = 38 * MINUTE
TIMEOUTS_PER_MINUTE = 180
WAIT_SECONDS = 1.59
_BUSIEST_HOUR = 19


@dataclass(frozen=True, slots=True)
class Release:
    time: float
    service: str
    previous: str
    version: str


@dataclass(frozen=True, slots=True)
class World:
    """A pure function of time, so any window can be asked for, and always gives the same."""

    fault_start: float
    seed: int = 1

    @property
    def releases(self) -> list[Release]:
        on_the_hour = self.fault_start - FAULT_MINUTE * MINUTE
        return [
            Release(on_the_hour - 8 * MINUTE, "user-service", "3.8.0", "3.8.1"),
            Release(on_the_hour, STARVED, "2.13.4", "2.14.0"),
        ]

    def starved(self, times: Floats) -> Floats:
        """1 while the pool is exhausted, else 0."""
        since = times - self.fault_start
        return ((since >= 0) & (since < FAULT_SECONDS)).astype(float)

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
        return np.asarray(np.exp(size * (jitter + drift)))
