"""Things that move the charts and that nobody should be woken for."""

from opsagent.demo.script import (
    Effect,
    Scenario,
    ScenarioLine,
    always,
    bursts,
    daily,
    during,
    ramp,
    restarts,
)
from opsagent.demo.topology import SHOP, SimulatedService
from opsagent.util.units import HOUR, MINUTE

NIGHTLY_JOB = Scenario(
    (
        Effect(
            "inventory-service",
            daily(during(0, 25 * MINUTE)),
            delay=0.09,
            gauges={"cpu_usage_ratio": 0.45, "pool_usage_ratio": 0.3, "heap_used_bytes": 200e6},
            lines=(
                ScenarioLine(10, "INFO", "shop.stock.Recount", "Recounted batch {id} in {wait}ms"),
                ScenarioLine(
                    5, "WARN", "org.hibernate.SQL_SLOW", "Slow query took {wait} milliseconds"
                ),
            ),
        ),
    )
)

# From 07:00 to 07:20, and until the evening.
_DAYTIME = daily(ramp(0, 20 * MINUTE, 11 * HOUR), begins=9 * HOUR - 3 * MINUTE)
MORNING_RAMP = Scenario(
    (
        Effect("gateway", _DAYTIME, load=1.6),
        *(Effect(one.name, _DAYTIME, delay=0.4 * one.p99_seconds) for one in SHOP.services),
    )
)

# Each new replica is slow until its code is compiled, and each old one drops a few requests.
_REPLACED = (0, 2 * MINUTE, 4 * MINUTE)
ROLLING_RESTART = Scenario(
    (
        Effect("catalog-service", bursts(_REPLACED, 15), failing=0.004),
        Effect(
            "catalog-service",
            bursts(_REPLACED, 30),
            delay=0.12,
            gauges={"cpu_usage_ratio": 0.3},
            lines=(
                ScenarioLine(
                    3, "INFO", "o.s.b.w.e.tomcat.GracefulShutdown", "Graceful shutdown complete"
                ),
                ScenarioLine(
                    3, "INFO", "shop.Application", "Started Application in 18.{took} seconds"
                ),
            ),
        ),
        Effect(
            "catalog-service",
            lambda since: ramp(0, 5 * MINUTE, HOUR)(since) - ramp(5 * MINUTE, HOUR, HOUR)(since),
            gauges={"heap_used_bytes": -250e6},
        ),
    ),
    releases=restarts("catalog-service", "4.1.7", _REPLACED[:1]),
)

# The one request stays in the export's rate window for two minutes.
IDLE_SERVICE = Scenario(
    (Effect("report-service", during(0, 2 * MINUTE), delay=9),),
    additions=((SimulatedService("report-service", "/reports", 0.006, 0.3, 180e6), ()),),
)

_REJECTED = "Charge {id} failed\nshop.payment.UnsupportedCardException: Unknown card scheme"
STEADY_ERRORS = Scenario(
    (
        Effect(
            "payment-service",
            always,
            failing=0.04,
            lines=(ScenarioLine(28, "ERROR", "shop.payment.Cards", _REJECTED),),
        ),
    )
)

SPIKE = Scenario((Effect("catalog-service", during(0, 15), delay=1.4, failing=0.01),))
