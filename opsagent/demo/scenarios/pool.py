"""The default demo."""

from opsagent.demo.script import Effect, Release, Scenario, ScenarioLine, during
from opsagent.util.units import MINUTE

_TIMEOUT = (
    "HikariPool-1 - Connection is not available, request timed out after {wait}ms\n"
    "java.sql.SQLTransientConnectionException: HikariPool-1 - Connection is not available, "
    "request timed out after {wait}ms.\n"
    "\tat com.zaxxer.hikari.pool.HikariPool.getConnection(HikariPool.java:181)\n"
    "\tat shop.order.OrderRepository.save(OrderRepository.java:58)"
)
_UPSTREAM = "Upstream order-service answered 503 for POST /orders/{id} after {wait}ms"
_STARVED = during(0, 38 * MINUTE)

EXHAUSTED_POOL = Scenario(
    (
        Effect(
            "gateway", _STARVED, lines=(ScenarioLine(12, "WARN", "shop.gateway.Proxy", _UPSTREAM),)
        ),
        Effect(
            "order-service",
            _STARVED,
            delay=1.59,
            failing=0.077,
            gauges={"pool_usage_ratio": 1, "pool_waiting_threads": 34, "cpu_usage_ratio": -0.0275},
            lines=(ScenarioLine(180, "ERROR", "o.h.e.jdbc.spi.SqlExceptionHelper", _TIMEOUT),),
        ),
    ),
    releases=(Release(-3 * MINUTE, "order-service", "2.13.4", "2.14.0"),),
    cascades=False,
)
