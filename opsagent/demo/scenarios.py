"""The faults that the demo can simulate. Each says what happens, never what to diagnose."""

import math
from dataclasses import replace

from opsagent.demo.menu import MENU
from opsagent.demo.simulation import (
    END,
    EXHAUSTED_POOL,
    SHOP,
    Effect,
    Release,
    Scenario,
    ScenarioLine,
    ServiceRole,
    SimulatedService,
    always,
    bursts,
    daily,
    during,
    ramp,
    recent,
    restarts,
)
from opsagent.errors import UsageError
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
        *(Effect(app.name, _DAYTIME, delay=0.4 * app.p99_seconds) for app in SHOP.services),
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

# An added service, as none in the shop is three calls from the front end by its only path.
_FRAUD = SimulatedService("fraud-service", "/checks", 12, 0.07, 450e6)
_BEHIND_PAYMENT = ((_FRAUD, ("payment-service",)),)
_NO_SCORE = (
    "Could not score payment {id}\njava.lang.IllegalStateException: Rule set is not loaded\n"
    "\tat shop.fraud.Scorer.score(Scorer.java:74)"
)
SLOW = Scenario((Effect(_FRAUD.name, delay=2.2),), additions=_BEHIND_PAYMENT)
FAILING = Scenario(
    (
        Effect(
            _FRAUD.name,
            failing=0.45,
            lines=(ScenarioLine(40, "ERROR", "shop.fraud.Api", _NO_SCORE),),
        ),
    ),
    additions=_BEHIND_PAYMENT,
)
UNMONITORED = Scenario(
    (Effect(_FRAUD.name, delay=3, failing=0.3),),
    additions=((replace(_FRAUD, monitored=False), ("payment-service",)),),
)
_DATABASE = SimulatedService("shop-db", "", 140, 0.012, role=ServiceRole.DATABASE)
_CLIENTS = ("user-service", "order-service", "inventory-service", "payment-service")
_SLOW_QUERY = "duration: {wait}.{took} ms  execute <unnamed>: SELECT * FROM ledger WHERE ref = $1"
_NO_CONNECTION = "HikariPool-1 - Connection is not available, request timed out after {wait}ms"
DATABASE = Scenario(
    (
        Effect(
            _DATABASE.name,
            delay=1.9,
            gauges={"cpu_usage_ratio": 0.7},
            lines=(ScenarioLine(60, "LOG", "", _SLOW_QUERY),),
        ),
        # Slow queries hold connections, so each client looks as if its own pool were at fault.
        *(
            Effect(
                client,
                ramp(0, 45, END),
                failing=0.01,
                gauges={"pool_usage_ratio": 0.7, "pool_waiting_threads": 6},
                lines=(
                    ScenarioLine(15, "ERROR", "o.h.e.jdbc.spi.SqlExceptionHelper", _NO_CONNECTION),
                ),
            )
            for client in _CLIENTS
        ),
    ),
    additions=((_DATABASE, _CLIENTS),),
)
UNMONITORED_DATABASE = replace(
    DATABASE, additions=((replace(_DATABASE, monitored=False), _CLIENTS),)
)
_TENANTS = {"user-service": 0.5, "cart-service": 0.35, "payment-service": 0.9}
NODE = Scenario(
    (
        Effect("node-2", gauges={"node_cpu_usage_ratio": 0.62}),
        *(
            Effect(tenant, delay=delay, gauges={"cpu_usage_ratio": -0.04})
            for tenant, delay in _TENANTS.items()
        ),
    ),
    additions=tuple(
        (SimulatedService(f"node-{n}", role=ServiceRole.NODE), ()) for n in (1, 2, 3, 4)
    ),
)
_CHARGE = 'I/O error on POST request for "https://api.cards.example.com/charges/{id}": '
_UNKNOWN_HOST = _CHARGE + (
    "api.cards.example.com\njava.net.UnknownHostException: api.cards.example.com: "
    "Temporary failure in name resolution"
)
_EXPIRED = _CHARGE + (
    "PKIX path validation failed\njavax.net.ssl.SSLHandshakeException: PKIX path validation "
    "failed: java.security.cert.CertPathValidatorException: validity check failed"
)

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
            gauges={"cpu_usage_ratio": 0.2},  # garbage collection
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
MISSING_IMAGE = Scenario(
    (Effect("payment-service", during(0, math.inf), down=True),),
    releases=(Release(0, "payment-service", "3.2.0", "3.2.1"),),
    cluster=True,
)
RECOVERED = Scenario((replace(_THROWING, shape=during(0, 12 * MINUTE)),))
BEGAN_EARLIER = Scenario((Effect("inventory-service", during(-5 * HOUR, END), delay=0.9),))


def _cannot_charge(message: str, failing: float, delay: float) -> Scenario:
    # Cached answers and open connections serve for a little longer.
    lines = (ScenarioLine(140, "ERROR", "shop.payment.Cards", message),)
    return Scenario((Effect("payment-service", ramp(0, 60, END), delay, failing, lines=lines),))


DNS = _cannot_charge(_UNKNOWN_HOST, failing=0.6, delay=1.2)
CERTIFICATE = _cannot_charge(_EXPIRED, failing=0.9, delay=0)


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
TWO_AT_ONCE = Scenario(
    (*CERTIFICATE.effects, replace(THROTTLING.effects[0], shape=during(7 * MINUTE, END)))
)

SCENARIOS = {
    "pool": EXHAUSTED_POOL,
    "slow-dependency": SLOW,
    "failing-dependency": FAILING,
    "unmonitored-dependency": UNMONITORED,
    "shared-database": DATABASE,
    "unmonitored-database": UNMONITORED_DATABASE,
    "shared-node": NODE,
    "dns": DNS,
    "certificate": CERTIFICATE,
    "traffic-surge": SURGE,
    "retry-storm": RETRY_STORM,
    "cpu-throttling": THROTTLING,
    "memory-leak": LEAK,
    "full-disk": FULL_DISK,
    "consumer-lag": CONSUMER_LAG,
    "crash-loop": CRASH_LOOP,
    "bad-release": BAD_RELEASE,
    "kubernetes": MISSING_IMAGE,
    "began-earlier": BEGAN_EARLIER,
    "recovered": RECOVERED,
    "two-incidents": TWO_AT_ONCE,
    "nightly-job": NIGHTLY_JOB,
    "morning-ramp": MORNING_RAMP,
    "rolling-restart": ROLLING_RESTART,
    "idle-service": IDLE_SERVICE,
    "steady-errors": STEADY_ERRORS,
    "single-spike": SPIKE,
}


def scenario_named(name: str) -> Scenario:
    """Return the scenario with this name, or raise a `UsageError` that lists the choices."""
    if name in MENU:
        return SCENARIOS[name]
    width = max(map(len, MENU))
    choices = "".join(
        f'\n  {choice:{width}}  {info.story}\n  {"":{width}}  Ask "{info.question}"'
        for choice, info in MENU.items()
    )
    raise UsageError(f"The demo has no scenario {name!r}.", f"Choose one of these:{choices}")
