"""Who calls whom: the shop, and larger systems that contain it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from random import Random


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
        return {name: [one for one in self.services if name in one.calls] for name in self.named}

    def share(self, caller: SimulatedService, callee: str) -> float:
        """Of the callee's requests, those that this caller sends."""
        everyone = sum(one.requests_per_second for one in self.callers[callee])
        return caller.requests_per_second / everyone

    def reach(self, caller: SimulatedService, callee: str) -> float:
        """Of the caller's requests, those that need the callee."""
        sent = self.named[callee].requests_per_second * self.share(caller, callee)
        return min(1, sent / caller.requests_per_second)

    def upstream(self, names: Iterable[str]) -> set[str]:
        """Those services, and all that depend on them."""
        found = set(names)
        callers = {caller.name for name in found for caller in self.callers[name]}
        return found | self.upstream(callers) if callers else found

    def adding(self, new: SimulatedService, callers: tuple[str, ...]) -> "Topology":
        rewired = (
            replace(one, calls=(*one.calls, new.name)) if one.name in callers else one
            for one in self.services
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

_TRADES = (
    "search", "review", "shipping", "pricing", "coupon", "wishlist", "tax", "media", "loyalty",
    "address", "returns", "seller", "banner", "invoice", "currency", "giftcard", "support", "geo",
)  # fmt: skip
_FORMS = ("api", "store", "engine", "proxy")
# These call no newcomer, so that a newcomer can call them without closing a circle.
_COMMON = ("inventory-service", "user-service")
_MAX_CALLEES, _MAX_DEPTH = 6, 4


def grown(size: int, seed: int) -> Topology:
    """The shop among other services, `size` in all."""
    chance, topology = Random(seed), SHOP
    depths = {"gateway": 0, "catalog-service": 1, "cart-service": 1, "order-service": 1}
    names = [f"{trade}-{form}" for trade in _TRADES for form in _FORMS]
    for name in chance.sample(names, size - len(SHOP.services)):
        roomy = [
            topology.named[one]
            for one, depth in depths.items()
            if depth < _MAX_DEPTH and len(topology.named[one].calls) < _MAX_CALLEES
        ]
        caller = chance.choice(roomy)
        new = SimulatedService(
            name,
            "/" + name.replace("-", "/"),
            max(1, caller.requests_per_second * chance.uniform(0.15, 0.8)),
            max(0.008, caller.p99_seconds * chance.uniform(0.3, 0.8)),
            chance.uniform(120e6, 900e6),
            (chance.choice(_COMMON),) if chance.random() < 0.15 else (),
            chance.choice((0, 0, 10, 20)),
        )
        topology, depths[name] = topology.adding(new, (caller.name,)), depths[caller.name] + 1
    return topology
