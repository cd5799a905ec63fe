"""What the shop's services log."""

from collections.abc import Iterator

from opsagent.demo.journal import Journal, Statement
from opsagent.demo.world import SERVICES, STARVED, TIMEOUTS_PER_MINUTE, World
from opsagent.domain.time import Span

_POOL_TIMEOUT = (
    "HikariPool-1 - Connection is not available, request timed out after {wait}ms\n"
    "java.sql.SQLTransientConnectionException: HikariPool-1 - Connection is not available, "
    "request timed out after {wait}ms.\n"
    "\tat com.zaxxer.hikari.pool.HikariPool.getConnection(HikariPool.java:181)\n"
    "\tat shop.order.OrderRepository.save(OrderRepository.java:58)"
)
_BOUNCE = "Could not deliver receipt {id} to customer{id}@example.com: 550 mailbox unavailable"
_UPSTREAM = f"Upstream {STARVED} answered 503 for POST /orders/{{id}} after {{wait}}ms"
_CACHE_MISS = "Price cache miss for product {id}, reading from the database"


def journal(world: World, kept: Span) -> Journal:
    return Journal("demo logs", list(_statements(world)), kept, world.uniform)


def _statements(world: World) -> Iterator[Statement]:
    def usual(service: str, rate: float, level: str, logger: str, message: str) -> Statement:
        return Statement(service, level, logger, message, lambda t: rate * world.busyness(t))

    def starving(service: str, rate: float, level: str, logger: str, message: str) -> Statement:
        return Statement(service, level, logger, message, lambda t: rate * world.starved(t))

    for service in SERVICES:
        served = f"GET {service.route}/{{id}} 200 in {{took}}ms"
        yield usual(service.name, 6, "INFO", "shop.AccessLog", served)
        if STARVED in service.calls:
            yield starving(service.name, 12, "WARN", "shop.gateway.Proxy", _UPSTREAM)
    yield usual("notification-service", 4, "ERROR", "shop.mail.Sender", _BOUNCE)
    yield usual("catalog-service", 2, "WARN", "shop.catalog.Prices", _CACHE_MISS)
    logger = "o.h.e.jdbc.spi.SqlExceptionHelper"
    yield starving(STARVED, TIMEOUTS_PER_MINUTE, "ERROR", logger, _POOL_TIMEOUT)
