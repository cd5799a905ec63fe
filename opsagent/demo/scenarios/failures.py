"""A service breaks by itself: after a release, long ago, for a while, or beside another."""

from dataclasses import replace

from opsagent.demo.scenarios.dependencies import CERTIFICATE
from opsagent.demo.scenarios.resources import THROTTLING
from opsagent.demo.script import (
    END,
    Effect,
    Release,
    Scenario,
    ScenarioLine,
    bursts,
    during,
    ramp,
    recent,
    restarts,
)
from opsagent.util.units import HOUR, MINUTE

# It lives for a minute after each start, and is then down for two.
_DEATHS = tuple(float(n * MINUTE) for n in range(0, 48, 3))
_STARTS = tuple(death + 2 * MINUTE for death in _DEATHS)
_FATAL = (
    "Settlement thread died, shutting down\njava.lang.IllegalArgumentException: Unknown currency "
    "in batch {id}\n\tat shop.payment.Settlement.run(Settlement.java:112)"
)
CRASH_LOOP = Scenario(
    (
        Effect("payment-service", bursts(_DEATHS, 2 * MINUTE), down=True),
        Effect("payment-service", recent(_STARTS), gauges={"container_restarts": 1}),
        Effect(
            "payment-service",
            bursts(_STARTS, MINUTE),
            delay=0.4,
            gauges={"cpu_usage_ratio": 0.4},
            lines=(
                ScenarioLine(
                    2, "INFO", "shop.Application", "Started Application in 21.{took} seconds"
                ),
                ScenarioLine(2, "ERROR", "shop.Application", _FATAL),
            ),
        ),
    ),
    releases=restarts("payment-service", "5.2.0", _STARTS),
)

_NULL = (
    'Request {id} failed\njava.lang.NullPointerException: Cannot invoke "Coupon.code()" because '
    '"coupon" is null\n\tat shop.cart.Totals.discount(Totals.java:41)'
)
_THROWING = Effect(
    "cart-service", failing=0.18, lines=(ScenarioLine(150, "ERROR", "shop.web.Errors", _NULL),)
)
BAD_RELEASE = Scenario(
    (replace(_THROWING, shape=ramp(0, 2 * MINUTE, END)),),  # replica by replica
    releases=(Release(-MINUTE, "cart-service", "1.8.2", "1.9.0"),),
)
RECOVERED = Scenario((replace(_THROWING, shape=during(0, 12 * MINUTE)),))
BEGAN_EARLIER = Scenario((Effect("inventory-service", during(-5 * HOUR, END), delay=0.9),))
TWO_AT_ONCE = Scenario(
    (*CERTIFICATE.effects, replace(THROTTLING.effects[0], shape=during(7 * MINUTE, END)))
)
