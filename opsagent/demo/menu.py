"""The scenarios that --scenario offers. Shell completion imports this, so it must load fast."""

from typing import NamedTuple


class ScenarioInfo(NamedTuple):
    story: str
    question: str = "what went wrong last night at 22:00?"


_SLOW = "why was gateway slow last night at 22:00?"
_FAILING = "why did order-service fail last night at 22:00?"

MENU = {
    "pool": ScenarioInfo(
        "A connection pool runs out after a release, as with --demo.",
        "why was order-service slow last night at 22:00?",
    ),
    "slow-dependency": ScenarioInfo("A service three calls deep slows down.", _SLOW),
    "unmonitored-dependency": ScenarioInfo("A service with no telemetry fails.", _FAILING),
    "traffic-surge": ScenarioInfo("Users send almost three times the requests.", _SLOW),
    "retry-storm": ScenarioInfo("Retries bury a service that had stumbled.", _SLOW),
    "memory-leak": ScenarioInfo("Memory grows for eleven hours, until the OOM kills."),
    "crash-loop": ScenarioInfo("A service dies soon after each start.", _FAILING),
    "bad-release": ScenarioInfo("A new version throws exceptions."),
    "kubernetes": ScenarioInfo("A rollout names an image that does not exist.", _FAILING),
    "certificate": ScenarioInfo("A partner's certificate expires.", _FAILING),
    "shared-database": ScenarioInfo("A busy database holds up four services.", _SLOW),
    "recovered": ScenarioInfo("A service fails for twelve minutes, then recovers."),
    "two-incidents": ScenarioInfo("Two unrelated faults overlap."),
    "nightly-job": ScenarioInfo(
        "A batch job loads a service, as it does every night.",
        "was anything wrong last night at 22:00?",
    ),
}
