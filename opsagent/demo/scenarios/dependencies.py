"""Trouble in something that others need."""

from dataclasses import replace

from opsagent.demo.script import END, Effect, Scenario, ScenarioLine, ramp
from opsagent.demo.topology import ServiceRole, SimulatedService

# Three calls from the front end by its only path, which no service of the shop itself is.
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


def _cannot_charge(message: str, failing: float, delay: float) -> Scenario:
    # Cached answers and open connections serve for a little longer.
    lines = (ScenarioLine(140, "ERROR", "shop.payment.Cards", message),)
    return Scenario((Effect("payment-service", ramp(0, 60, END), delay, failing, lines=lines),))


DNS = _cannot_charge(_UNKNOWN_HOST, failing=0.6, delay=1.2)
CERTIFICATE = _cannot_charge(_EXPIRED, failing=0.9, delay=0)
