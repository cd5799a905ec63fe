"""Every rule of the diagnosis: its name in a report, and what it says."""

from enum import StrEnum


class Rule(StrEnum):
    meaning: str

    def __new__(cls, name: str, meaning: str = "") -> "Rule":
        rule = str.__new__(cls, name)
        rule._value_, rule.meaning = name, meaning
        return rule

    # Severity
    WEAK_SIGNAL = "weak-signal", "this signal often moves for harmless reasons"
    BRIEF = "brief", "it recovered within minutes, and there are no counts to weigh it by"
    LITTLE_TRAFFIC = "little-traffic", "it serves far fewer requests than the service asked about"
    DOUBT_ONLY = "doubt-only", "this is enough for a doubt, but not for an incident"
    NO_IMPACT = "no-impact", "its latency and errors stayed normal"
    CHANCE = "chance", "among this many services, such a change can be chance"
    TOLERANCE = "tolerance", "the setting `thresholds` says how much matters"
    # Excuses
    RECURRING = "recurring", "it has happened again and again before"
    FIXED_BY_RELEASE = "fixed-by-release", "a release ended it as the window began"
    WARM_UP = "warm-up", "new replicas were warming up"
    CLIENT_HANG_UP = "client-hang-up", "clients hung up, and requests were served as usual"
    HARMLESS_BURST = "harmless-burst", "a burst of error lines passed, and no more requests failed"
    LOAD = "load", "it only followed the traffic, which was served as usual"
    EXTRA_REQUESTS = "extra-requests", "as many requests succeeded as before"
    CHRONIC = "chronic", "it was there all along, in a service that was not asked about"
    MEASURED_BETTER = "measured-better", "a metric says more than the log lines do"
    TRAFFIC_DIP = "traffic-dip", "traffic fell by less than half, in a service not asked about"
    RETRY_STORM = "retry-storm", "retries caused it"
    # Attribution
    EXPLAINED_BY_CALLEE = "explained-by-callee", "a service that it calls explains it"
    EXPLAINS_CALLERS = "explains-callers", "it explains the symptoms of its callers"
    NOT_FELT_BY_CALLERS = "not-felt-by-callers", "none of its callers felt it"
    MIRROR = "mirror", "a busier service shows the same, as one behind a proxy would"
    INDIRECT = "indirect", "lost traffic or an unknown figure says little about where the fault is"
    BESIDE_A_CRASH = "beside-a-crash", "its errors began as another service stopped"
    TIMING = "timing", "it began or ended well away from the time asked about"
    JUST_RELEASED = "just-released", "it was released just before, and its rival was not"
    INFERRED_CALL = "inferred-call", "a caller's error lines name it"
    NAMED_BY_CALLERS = "named-by-callers", "error lines name the target of failed calls"
    NAMED_AND_TROUBLED = "named-and-troubled", "error lines name a callee that was in trouble"
    UNSEEN_CALLEE = "unseen-callee", "a callee has no telemetry that could clear it"
    SHARED_CALLEE = "shared-callee", "services that broke together share a callee"
    POOLS_FILL_TOGETHER = "pools-fill-together", "several services' pools filled at once"
    SHARED_NODE = "shared-node", "a node was saturated just as several services broke"
    CAUSE_OVER_SYMPTOM = "cause-over-symptom", "only one service shows a cause"
    EARLIEST = "earliest", "one service broke well before the others"
    # Labels
    POINTS_TO_CALLEE = "points-to-callee", "its own evidence points to something that it calls"
    RAN_WELL_AFTER_RELEASE = "ran-well-after-release", "something else changed at the onset"
    LOGS_ALONE = "logs-alone", "only log lines show it, and they name no cause"
    SURGE = "surge", "traffic rose no later than the trouble"


def meaning_of_rule(name: str) -> str:
    """A stored report may name a rule that no longer exists."""
    return next((rule.meaning for rule in Rule if rule == name), "")
