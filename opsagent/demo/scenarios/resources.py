"""A service gets more work than it can do, or runs out of something."""

from opsagent.demo.script import (
    END,
    Effect,
    Scenario,
    ScenarioLine,
    bursts,
    during,
    ramp,
    recent,
    restarts,
)
from opsagent.util.units import HOUR, MINUTE

SURGE = Scenario(
    (
        Effect("gateway", ramp(0, 90, END), load=1.7),
        Effect(
            "catalog-service",
            ramp(45, 120, END),
            delay=1.3,
            failing=0.02,
            gauges={"cpu_usage_ratio": 0.25},
        ),
    )
)

_LOCK = "Could not reserve item {id}: Lock wait timeout exceeded; try restarting transaction"
_STORM = ramp(30, 150, END)


def _retrying(callee: str) -> tuple[ScenarioLine, ...]:
    return (
        ScenarioLine(200, "WARN", "shop.web.Retry", f"Retrying call {{id}} to {callee}, attempt 3"),
    )


# The locks clear after four minutes. By then the retries alone keep it down.
RETRY_STORM = Scenario(
    (
        Effect(
            "inventory-service",
            during(0, 4 * MINUTE),
            delay=0.8,
            failing=0.15,
            lines=(ScenarioLine(90, "ERROR", "shop.stock.Reservations", _LOCK),),
        ),
        Effect("inventory-service", _STORM, delay=1.6, failing=0.2, load=2.6),
        Effect("catalog-service", _STORM, load=0.5, lines=_retrying("inventory-service")),
        Effect("order-service", _STORM, load=0.4, lines=_retrying("inventory-service")),
        Effect("gateway", _STORM, lines=_retrying("catalog-service") + _retrying("order-service")),
    )
)

THROTTLING = Scenario(
    (
        Effect(
            "catalog-service",
            delay=0.7,
            gauges={"cpu_throttled_ratio": 0.6, "cpu_usage_ratio": 0.55},
        ),
    )
)

# Three replicas reach their limit in turn. The gauges show the fullest.
_KILLS = (0, 6 * MINUTE, 13 * MINUTE)
_STARTED = ScenarioLine(2, "INFO", "shop.Application", "Started Application in 41.{took} seconds")
_KILLED = ScenarioLine(
    2, "WARN", "kubelet", "Container app was terminated: OOMKilled, exit code 137"
)
_LEAKED = {"memory_usage_ratio": 0.49, "heap_used_bytes": 270e6}
LEAK = Scenario(
    (
        Effect("cart-service", ramp(-11 * HOUR, 0, _KILLS[-1]), gauges=_LEAKED),
        Effect(
            "cart-service",
            ramp(-4 * MINUTE, 0, _KILLS[-1]),
            delay=0.3,
            gauges={"cpu_usage_ratio": 0.2},  # the collector's
        ),
        Effect(
            "cart-service",
            bursts(_KILLS, MINUTE),
            failing=0.3,
            lines=(_KILLED, _STARTED),
        ),
        Effect(
            "cart-service",
            recent(_KILLS),
            gauges={"container_restarts": 1, "container_oom_events": 1},
        ),
    ),
    releases=restarts("cart-service", "1.8.2", _KILLS),
)

_NO_SPACE = "Could not store order {id}\njava.io.IOException: No space left on device"
FULL_DISK = Scenario(
    (
        Effect("order-service", ramp(-5 * HOUR, 0, END), gauges={"disk_usage_ratio": 0.45}),
        Effect(
            "order-service",
            failing=0.35,
            lines=(ScenarioLine(160, "ERROR", "shop.order.Log", _NO_SPACE),),
        ),
    )
)

_POLL = (
    "[Consumer clientId=consumer-1, groupId=notifications] consumer poll timeout has expired. "
    "This means the time between subsequent calls to poll() was longer than max.poll.interval.ms"
)
# Nobody waits for a consumer, so no request shows it.
CONSUMER_LAG = Scenario(
    (
        Effect(
            "notification-service", ramp(0, END, END), gauges={"kafka_consumergroup_lag": 27_000}
        ),
        Effect(
            "notification-service",
            gauges={"cpu_usage_ratio": -0.1},
            lines=(ScenarioLine(0.6, "WARN", "o.a.k.c.c.i.ConsumerCoordinator", _POLL),),
        ),
    )
)
