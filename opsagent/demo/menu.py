"""The scenarios that --scenario offers. Kept light, as shell completion imports it."""

from typing import NamedTuple


class Offer(NamedTuple):
    story: str
    question: str = "what went wrong last night at 22:00?"


_SLOW = "why was gateway slow last night at 22:00?"
_FAILING = "why did order-service fail last night at 22:00?"

MENU = {
    "pool": Offer(
        "A connection pool runs out after a release, as with --demo.",
        "why was order-service slow last night at 22:00?",
    ),
    "slow-dependency": Offer("A service three calls deep slows down.", _SLOW),
    "unmonitored-dependency": Offer("A service with no telemetry fails.", _FAILING),
    "traffic-surge": Offer("Users send almost three times the requests.", _SLOW),
    "retry-storm": Offer("Retries bury a service that had stumbled.", _SLOW),
    "memory-leak": Offer("Memory grows for eleven hours, until the OOM kills."),
    "crash-loop": Offer("A service dies soon after each start.", _FAILING),
    "bad-release": Offer("A new version throws exceptions."),
    "certificate": Offer("A partner's certificate expires.", _FAILING),
    "shared-database": Offer("A busy database holds up four services.", _SLOW),
    "recovered": Offer("A service fails for twelve minutes, and mends."),
    "two-incidents": Offer("Two unrelated faults overlap."),
    "nightly-job": Offer(
        "A batch job loads a service, as it does every night.",
        "was anything wrong last night at 22:00?",
    ),
}
