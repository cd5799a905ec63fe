"""Every scenario, by name."""

from opsagent.demo.menu import MENU
from opsagent.demo.scenarios import calm, dependencies, failures, pool, resources
from opsagent.demo.script import Scenario
from opsagent.errors import UsageError

SCENARIOS = {
    "pool": pool.EXHAUSTED_POOL,
    "slow-dependency": dependencies.SLOW,
    "failing-dependency": dependencies.FAILING,
    "unmonitored-dependency": dependencies.UNMONITORED,
    "shared-database": dependencies.DATABASE,
    "unmonitored-database": dependencies.UNMONITORED_DATABASE,
    "shared-node": dependencies.NODE,
    "dns": dependencies.DNS,
    "certificate": dependencies.CERTIFICATE,
    "traffic-surge": resources.SURGE,
    "retry-storm": resources.RETRY_STORM,
    "cpu-throttling": resources.THROTTLING,
    "memory-leak": resources.LEAK,
    "full-disk": resources.FULL_DISK,
    "consumer-lag": resources.CONSUMER_LAG,
    "crash-loop": failures.CRASH_LOOP,
    "bad-release": failures.BAD_RELEASE,
    "began-earlier": failures.BEGAN_EARLIER,
    "recovered": failures.RECOVERED,
    "two-incidents": failures.TWO_AT_ONCE,
    "nightly-job": calm.NIGHTLY_JOB,
    "morning-ramp": calm.MORNING_RAMP,
    "rolling-restart": calm.ROLLING_RESTART,
    "idle-service": calm.IDLE_SERVICE,
    "steady-errors": calm.STEADY_ERRORS,
    "single-spike": calm.SPIKE,
}


def offered(name: str) -> Scenario:
    if name in MENU:
        return SCENARIOS[name]
    width = max(map(len, MENU))
    choices = "".join(
        f'\n  {one:{width}}  {offer.story}\n  {"":{width}}  Ask "{offer.question}"'
        for one, offer in MENU.items()
    )
    raise UsageError(f"The demo has no scenario {name!r}.", f"Choose one of these:{choices}")
