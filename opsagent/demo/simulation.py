"""Simulates a system of services, and how a fault spreads through it.

Delay and failures spread up the call graph, and load spreads down. A scenario's times are seconds
from the world's `fault_start`.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, cached_property
from random import Random
from typing import NamedTuple

import numpy as np

from opsagent.domain.signals import Floats
from opsagent.util.units import DAY, HOUR, MINUTE, Span

_NAME_PREFIXES = (
    "search", "review", "shipping", "pricing", "coupon", "wishlist", "tax", "media", "loyalty",
    "address", "returns", "seller", "banner", "invoice", "currency", "giftcard", "support", "geo",
)  # fmt: skip
_NAME_SUFFIXES = ("api", "store", "engine", "proxy")
# These call no added service, so added services can call them without making a cycle.
_SHARED_CALLEES = ("inventory-service", "user-service")
_MAX_CALLEES, _MAX_DEPTH = 6, 4

END = 50 * MINUTE  # when the fault is fixed

_PASSED_ON = 0.97  # a cache or a fallback hides the rest
# A call that this share of requests makes decides the caller's p99.
_TAIL_REACH = 0.05
# Calls begin to time out at this delay, and the share that does grows with each further second.
_TIMEOUT_SECONDS, _TIMEOUTS_A_SECOND, _MAX_TIMEOUT_SHARE = 1.0, 0.04, 0.3
# The front end's workers are held by bad calls, so requests that need none of them suffer too.
_QUEUEING, _RETRY_SECONDS, _SHED_A_SECOND = 0.7, 12.0, 0.025

_POOL_TIMEOUT_LINE = (
    "HikariPool-1 - Connection is not available, request timed out after {wait}ms\n"
    "java.sql.SQLTransientConnectionException: HikariPool-1 - Connection is not available, "
    "request timed out after {wait}ms.\n"
    "\tat com.zaxxer.hikari.pool.HikariPool.getConnection(HikariPool.java:181)\n"
    "\tat shop.order.OrderRepository.save(OrderRepository.java:58)"
)
_UPSTREAM_LINE = "Upstream order-service answered 503 for POST /orders/{id} after {wait}ms"

FAULT_HOUR, FAULT_MINUTE = 22, 3
_BUSIEST_HOUR = 19
_MAX_NOISE = 0.75  # more would make a sample a hundred times the usual, which is a fault

# A typical request spends this share of the p99 in the service itself.
_OWN_SHARE = 0.15
_NETWORK_SECONDS = 0.001
_USUAL_FAILURES = 0.0008
_TYPICAL_DELAY = 0.7  # of what the p99 gains


class ServiceRole(Enum):
    APPLICATION = "application"
    DATABASE = "database"
    NODE = "node"


@dataclass(frozen=True, slots=True)
class SimulatedService:
    name: str
    route: str = ""
    requests_per_second: float = 0
    p99_seconds: float = 0
    heap_bytes: float = 0
    calls: tuple[str, ...] = ()
    pool_size: int = 0
    role: ServiceRole = ServiceRole.APPLICATION
    monitored: bool = True


@dataclass(frozen=True)
class Topology:
    services: tuple[SimulatedService, ...]  # the first takes the users' requests

    @cached_property
    def named(self) -> dict[str, SimulatedService]:
        return {service.name: service for service in self.services}

    @cached_property
    def monitored(self) -> list[SimulatedService]:
        return [service for service in self.services if service.monitored]

    @cached_property
    def callers(self) -> dict[str, list[SimulatedService]]:
        return {name: [s for s in self.services if name in s.calls] for name in self.named}

    def share(self, caller: SimulatedService, callee: str) -> float:
        """Return the share of the callee's requests that this caller sends."""
        total = sum(other.requests_per_second for other in self.callers[callee])
        return caller.requests_per_second / total

    def reach(self, caller: SimulatedService, callee: str) -> float:
        """Return the share of the caller's requests that need the callee."""
        sent = self.named[callee].requests_per_second * self.share(caller, callee)
        return min(1, sent / caller.requests_per_second)

    def upstream(self, names: Iterable[str]) -> set[str]:
        """Return these services and all that depend on them."""
        services = set(names)
        callers = {caller.name for name in services for caller in self.callers[name]}
        return services | self.upstream(callers) if callers else services

    def adding(self, new: SimulatedService, callers: tuple[str, ...]) -> "Topology":
        rewired = (
            replace(old, calls=(*old.calls, new.name)) if old.name in callers else old
            for old in self.services
        )
        return Topology((*rewired, new))


SHOP = Topology(
    (
        SimulatedService(
            "gateway",
            "/api",
            160,
            0.26,
            310e6,
            ("catalog-service", "cart-service", "order-service", "user-service"),
        ),
        SimulatedService(
            "catalog-service", "/products", 85, 0.06, 720e6, ("inventory-service",), 30
        ),
        SimulatedService("cart-service", "/cart", 45, 0.035, 260e6, ("catalog-service",)),
        SimulatedService("user-service", "/users", 30, 0.045, 290e6, (), 10),
        SimulatedService(
            "order-service",
            "/orders",
            40,
            0.21,
            540e6,
            ("inventory-service", "payment-service", "notification-service"),
            20,
        ),
        SimulatedService("inventory-service", "/stock", 60, 0.04, 380e6, (), 20),
        SimulatedService("payment-service", "/payments", 12, 0.15, 330e6, (), 10),
        SimulatedService("notification-service", "/messages", 9, 0.08, 210e6),
    )
)


def grow_shop(size: int, seed: int) -> Topology:
    """Return the shop with random services added, `size` in all."""
    random, topology = Random(seed), SHOP
    depths = {"gateway": 0, "catalog-service": 1, "cart-service": 1, "order-service": 1}
    names = [f"{trade}-{form}" for trade in _NAME_PREFIXES for form in _NAME_SUFFIXES]
    for name in random.sample(names, size - len(SHOP.services)):
        with_room = [
            topology.named[candidate]
            for candidate, depth in depths.items()
            if depth < _MAX_DEPTH and len(topology.named[candidate].calls) < _MAX_CALLEES
        ]
        caller = random.choice(with_room)
        new = SimulatedService(
            name,
            "/" + name.replace("-", "/"),
            max(1, caller.requests_per_second * random.uniform(0.15, 0.8)),
            max(0.008, caller.p99_seconds * random.uniform(0.3, 0.8)),
            random.uniform(120e6, 900e6),
            (random.choice(_SHARED_CALLEES),) if random.random() < 0.15 else (),
            random.choice((0, 0, 10, 20)),
        )
        topology, depths[name] = topology.adding(new, (caller.name,)), depths[caller.name] + 1
    return topology


Shape = Callable[[Floats], Floats]  # how strong an effect is at each moment; 1 is full


def during(start: float, end: float) -> Shape:
    return lambda since: ((since >= start) & (since < end)).astype(float)


def ramp(start: float, full: float, end: float) -> Shape:
    return lambda since: np.clip((since - start) / (full - start), 0, 1) * (since < end)


def bursts(starts: tuple[float, ...], seconds: float) -> Shape:
    return lambda since: np.sum([during(start, start + seconds)(since) for start in starts], axis=0)


def recent(events: tuple[float, ...]) -> Shape:
    """Count the events of the last five minutes, which is how an export shows a counter."""
    return bursts(events, 5 * MINUTE)


def daily(shape: Shape, begins: float = 0) -> Shape:
    """Repeat a shape every day, with its times counted from `begins`."""
    return lambda since: shape((since - begins) % DAY)


def always(since: Floats) -> Floats:
    return np.ones_like(since)


OUTAGE = during(0, END)


class ScenarioLine(NamedTuple):
    per_minute: float
    level: str
    logger: str
    message: str


@dataclass(frozen=True, slots=True)
class Effect:
    """What happens in one service at full strength. `Flow` works out the effect on others."""

    service: str
    shape: Shape = OUTAGE
    delay: float = 0  # seconds, on its p99
    failing: float = 0  # a share of its requests
    load: float = 0  # more requests, as a multiple of the usual ones
    down: bool = False  # it refuses connections and reports nothing
    gauges: Mapping[str, float] = field(default_factory=dict)  # added to these metrics
    lines: tuple[ScenarioLine, ...] = ()


@dataclass(frozen=True, slots=True)
class Release:
    """A deploy. A restart is a release of the version that was already running."""

    time: float
    service: str
    previous: str
    version: str


def restarts(service: str, version: str, times: tuple[float, ...]) -> tuple[Release, ...]:
    return tuple(Release(time, service, version, version) for time in times)


@dataclass(frozen=True, slots=True)
class Scenario:
    effects: tuple[Effect, ...]
    releases: tuple[Release, ...] = ()
    additions: tuple[tuple[SimulatedService, tuple[str, ...]], ...] = ()  # each with its callers
    # Callers time out and log each bad call, and requests pile up in the front end.
    cascades: bool = True
    call_graph: bool = True
    traces: bool = True
    cluster: bool = False  # the shop runs on Kubernetes


class Flow:
    """The services' delay, failures and load at the given times, computed on demand."""

    def __init__(self, topology: Topology, scenario: Scenario, since: Floats) -> None:
        self._topology, self._scenario, self._since = topology, scenario, since
        self._nothing = np.zeros_like(since)
        self._touched = topology.upstream(effect.service for effect in scenario.effects)
        self.delay, self.failing = cache(self._delay), cache(self._failing)
        self.load = cache(self._load)

    def direct(self, name: str, amount: Callable[[Effect], float]) -> Floats:
        """Add up an amount over the effects that the scenario puts directly on this service."""
        effects = (effect for effect in self._scenario.effects if effect.service == name)
        return self._sum(amount(e) * e.shape(self._since) for e in effects if amount(e))

    def down(self, name: str) -> Floats:
        return self.direct(name, lambda effect: effect.down)

    def direct_failing(self, name: str) -> Floats:
        return self.direct(name, lambda effect: effect.failing + effect.down)

    def timed_out(self, name: str) -> Floats:
        """Return the share of calls to the service that time out."""
        over = (self.delay(name) - _TIMEOUT_SECONDS) * self._scenario.cascades
        return np.clip(over * _TIMEOUTS_A_SECOND, 0, _MAX_TIMEOUT_SHARE)

    def queueing(self, name: str) -> Floats:
        """Return the seconds that requests wait for a worker of the front end."""
        front = self._topology.services[0]
        if name != front.name or not self._scenario.cascades:
            return self._nothing
        retrying = np.minimum(self._inherited_failing(front) * _RETRY_SECONDS, 2)
        return self._inherited_delay(front) * _QUEUEING + retrying

    def shed(self, name: str) -> Floats:
        """Return the share of requests that are rejected because no worker is free."""
        return np.maximum(self.queueing(name) - 0.3, 0) * _SHED_A_SECOND

    def _delay(self, name: str) -> Floats:
        inherited = self._inherited_delay(self._topology.named[name])
        return self.direct(name, lambda effect: effect.delay) + inherited + self.queueing(name)

    def _failing(self, name: str) -> Floats:
        inherited = self._inherited_failing(self._topology.named[name])
        return np.minimum(self.direct_failing(name) + inherited + self.shed(name), 1)

    def _load(self, name: str) -> Floats:
        """Return the extra requests, as a multiple of the usual number."""
        share, callers = self._topology.share, self._topology.callers[name]
        sent = (share(caller, name) * self.load(caller.name) for caller in callers)
        return self.direct(name, lambda effect: effect.load) + self._sum(sent)

    def _inherited_delay(self, caller: SimulatedService) -> Floats:
        delays = [
            min(1, reach / _TAIL_REACH) * self.delay(name) for name, reach in self._needs(caller)
        ]
        return np.asarray(_PASSED_ON * np.max([self._nothing, *delays], axis=0))

    def _inherited_failing(self, caller: SimulatedService) -> Floats:
        return _PASSED_ON * self._sum(
            reach * (self.failing(name) + self.timed_out(name))
            for name, reach in self._needs(caller)
        )

    def _needs(self, caller: SimulatedService) -> list[tuple[str, float]]:
        touched = (name for name in caller.calls if name in self._touched)
        return [(name, self._topology.reach(caller, name)) for name in touched]

    def _sum(self, parts: Iterable[Floats]) -> Floats:
        return sum(parts, self._nothing)


_STARVED = during(0, 38 * MINUTE)

EXHAUSTED_POOL = Scenario(
    (
        Effect(
            "gateway",
            _STARVED,
            lines=(ScenarioLine(12, "WARN", "shop.gateway.Proxy", _UPSTREAM_LINE),),
        ),
        Effect(
            "order-service",
            _STARVED,
            delay=1.59,
            failing=0.077,
            gauges={"pool_usage_ratio": 1, "pool_waiting_threads": 34, "cpu_usage_ratio": -0.0275},
            lines=(
                ScenarioLine(180, "ERROR", "o.h.e.jdbc.spi.SqlExceptionHelper", _POOL_TIMEOUT_LINE),
            ),
        ),
    ),
    releases=(Release(-3 * MINUTE, "order-service", "2.13.4", "2.14.0"),),
    cascades=False,
)

SERVICES = SHOP.services
_HARMLESS_RELEASE = Release(-11 * MINUTE, "user-service", "3.8.0", "3.8.1")


@dataclass(frozen=True)
class World:
    """A system and its scenario. It is a pure function of time, so results are repeatable."""

    fault_start: float
    seed: int = 1
    scenario: Scenario = EXHAUSTED_POOL
    size: int = len(SERVICES)  # before the scenario's own additions
    noisiness: float = 1

    @cached_property
    def topology(self) -> Topology:
        topology = grow_shop(self.size, self.seed)
        for service, callers in self.scenario.additions:
            topology = topology.adding(service, callers)
        return topology

    @property
    def releases(self) -> list[Release]:
        planned = (_HARMLESS_RELEASE, *self.scenario.releases)
        return [replace(release, time=self.fault_start + release.time) for release in planned]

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
        """Return values in (0, 1), hashed from the seed, the name and each tick with splitmix64."""
        salt = np.uint64(zlib.crc32(f"{self.seed}/{name}".encode()) << 32)
        bits = ticks.astype(np.int64).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return np.asarray(((bits >> np.uint64(11)).astype(float) + 0.5) / 2**53)

    def noise(self, name: str, times: Floats, size: float) -> Floats:
        """Return factors around 1: jitter from sample to sample, on top of a slow drift."""
        since = times - self.fault_start
        knots, between = np.divmod(since, 5 * MINUTE)
        first, second = (self.uniform(f"{name}/drift", knots + n) - 0.5 for n in (0, 1))
        drift = first + (second - first) * between / (5 * MINUTE)
        chance = self.uniform(name, since)
        jitter = np.log(chance / (1 - chance)) / 1.8  # logistic: a bell curve with longer tails
        size = min(size * self.noisiness, _MAX_NOISE)
        return np.asarray(np.exp(size * (jitter + drift)))


class Conduct(NamedTuple):
    """How a service handles a typical request at each of the given times."""

    own_seconds: Floats
    network_seconds: Floats  # there and back, on a call to it
    failure_chance: Floats  # of a failure that begins in it


@dataclass(frozen=True)
class Simulation:
    """The simulated shop as plugins see it, so that their demo data agrees with the rest."""

    _world: World
    kept: Span  # there is no data outside it

    @property
    def routes(self) -> dict[str, str]:
        """Each application's route, by service. The first service takes the users' requests."""
        services = self._world.topology.monitored
        return {app.name: app.route for app in services if app.role is ServiceRole.APPLICATION}

    @property
    def callees(self) -> dict[str, tuple[str, ...]]:
        return self._called(known=True)

    @property
    def peers(self) -> dict[str, tuple[str, ...]]:
        """What each service calls that is not in `routes`, such as a database."""
        return self._called(known=False)

    @property
    def cluster(self) -> bool:
        """Whether the shop runs on Kubernetes."""
        return self._world.scenario.cluster

    @property
    def traced(self) -> bool:
        return self._world.scenario.traces

    @property
    def releases(self) -> list[Release]:
        """The releases. A restart is a release of the version that was already running."""
        return self._world.releases

    def conduct(self, service: str, times: Floats) -> Conduct:
        """Return how a service, or one of the `peers`, handles a request at these times."""
        # Only delay and failures are given, so the demo's traces show no timeouts or retries.
        flow = self._world.flow(times)
        usual = self._world.topology.named[service].p99_seconds * _OWN_SHARE
        delay = flow.direct(service, lambda effect: effect.delay) + flow.queueing(service)
        failing = _USUAL_FAILURES + flow.direct_failing(service) + flow.shed(service)
        return Conduct(
            own_seconds=usual + delay * _TYPICAL_DELAY,
            network_seconds=np.full(len(times), _NETWORK_SECONDS),
            failure_chance=np.minimum(failing, 1),
        )

    def down(self, service: str, times: Floats) -> Floats:
        """Return 1 while the service refuses connections and reports nothing, else 0."""
        return self._world.flow(times).down(service)

    def uniform(self, name: str, ticks: Floats) -> Floats:
        """Return random values in (0, 1) that are fixed for each name and whole-numbered tick."""
        return self._world.uniform(name, ticks)

    def _called(self, known: bool) -> dict[str, tuple[str, ...]]:
        routes, named = self.routes, self._world.topology.named
        return {
            name: tuple(callee for callee in named[name].calls if (callee in routes) == known)
            for name in routes
        }
