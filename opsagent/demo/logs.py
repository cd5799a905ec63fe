"""The shop's log lines, in Spring Boot's layout."""

import math
import random
import time
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from opsagent.demo.world import SERVICES, STARVED, TIMEOUTS_PER_MINUTE, Service, World
from opsagent.domain.logs import LogLine
from opsagent.domain.time import MINUTE, Span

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


def lines(world: World, span: Span) -> Iterator[LogLine]:
    first, last = ((t - world.fault_start) / MINUTE for t in (span.start, span.end))
    for minute in range(math.floor(first), math.ceil(last)):
        yield from (line for line in _minute(world, minute) if line.time < span.end)


@lru_cache(maxsize=512)
def _minute(world: World, minute: int) -> list[LogLine]:
    chance = random.Random(f"{world.seed}/{minute}")
    start = world.fault_start + minute * MINUTE
    moment = np.array([start])
    busyness, starved = float(world.busyness(moment)[0]), bool(world.starved(moment)[0])
    stamp = time.strftime("%Y-%m-%dT%H:%M", time.gmtime(start))
    written = []
    for service in SERVICES:
        for per_minute, level, logger, message in _statements(service, busyness, starved):
            for _ in range(round(chance.gauss(per_minute, math.sqrt(per_minute) / 2))):
                second, number = chance.random() * 59.9, chance.getrandbits(20)
                text = message.format(id=number, wait=1500 + number % 9, took=3 + number % 90)
                header = (
                    f"{stamp}:{second:06.3f}Z {level:>5} 1 --- [exec-{number % 40}] {logger} : "
                )
                written.append(LogLine(round(start + second, 3), service.name, header + text))
    return sorted(written)


def _statements(
    service: Service, busyness: float, starved: bool
) -> Iterator[tuple[float, str, str, str]]:
    """Lines a minute, level, logger and message."""
    yield 6 * busyness, "INFO", "shop.AccessLog", f"GET {service.route}/{{id}} 200 in {{took}}ms"
    if service.name == "notification-service":
        yield 4 * busyness, "ERROR", "shop.mail.Sender", _BOUNCE
    if service.name == "catalog-service":
        yield 2 * busyness, "WARN", "shop.catalog.Prices", _CACHE_MISS
    if starved and service.name == STARVED:
        yield TIMEOUTS_PER_MINUTE, "ERROR", "o.h.e.jdbc.spi.SqlExceptionHelper", _POOL_TIMEOUT
    if starved and STARVED in service.calls:
        yield 12, "WARN", "shop.gateway.Proxy", _UPSTREAM
