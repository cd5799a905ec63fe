"""Signals, which say what a measurement is about, and series of measurements over time.

The diagnosis reads a fact's signal, and never the agent or the source that it came from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from opsagent.util.units import Unit

# Larger values stand for infinity, and would overflow a sum.
MAX_VALUE = 1e100


class Signal(StrEnum):
    LATENCY = "latency"
    CLIENT_LATENCY = "client-latency"
    OWN_TIME = "own-time"  # the part of a request's time that is not spent in calls
    PEER_TIME = "peer-time"  # time in calls to something without spans, such as a database
    NETWORK = "network"
    CALLS = "calls"  # how often a service calls another for one request
    ERRORS = "errors"
    REJECTIONS = "rejections"  # responses that blame the caller, such as a 401 or a 429
    TRAFFIC = "traffic"
    THROUGHPUT = "throughput"
    CPU = "cpu"
    MEMORY = "memory"
    CONNECTION_POOL = "connection-pool"
    DISK = "disk"
    QUEUE_LAG = "queue-lag"
    LOCKS = "locks"  # work that waits on a lock or a transaction in a datastore
    CRASH = "crash"
    STATE = "state"  # what a system says of itself, such as a pod that cannot be scheduled
    CHANGE = "change"
    LOG_ERRORS = "log-errors"
    LOG_PATTERN = "log-pattern"
    EXCEPTIONS = "exceptions"
    ALERT = "alert"  # the value that one of the team's alerting rules watches
    OTHER = "other"


class Subtype(StrEnum):
    """What exactly a signal measures, where that changes the diagnosis or the advice."""

    OOM_KILLS = "oom-kills"
    RESTARTS = "restarts"
    SCRAPES_FAIL = "scrapes-fail"
    SCRAPES_TIME_OUT = "scrapes-time-out"  # it hangs or is cut off, but may well be running
    EXPORTER_DOWN = "exporter-down"  # which says little about the server behind it
    SERVER_DOWN = "server-down"  # its exporter cannot connect to it
    READ_ONLY = "read-only"
    LONG_TRANSACTION = "long-transaction"
    SLOW_STATEMENTS = "slow-statements"
    REFUSED_WRITES = "refused-writes"
    EVICTIONS = "evictions"
    ROLLBACKS = "rollbacks"  # which many pools also send after each read
    PROBE = "probe"  # a check from outside, of the URL in the `url` label
    METRICS_STOPPED = "metrics-stopped"
    LOGS_STOPPED = "logs-stopped"
    THROTTLING = "throttling"
    GC_TIME = "gc-time"
    DISK_BUSY = "disk-busy"
    OPEN_FILES = "open-files"
    CONNTRACK = "conntrack"
    SERVER_CONNECTIONS = "server-connections"
    PROXY_OVERFLOW = "proxy-overflow"
    CONSUMER_LAG = "consumer-lag"
    REPLICATION_LAG = "replication-lag"
    LAGGING_REPLICA = "lagging-replica"  # as its primary sees it
    LOST_REPLICA = "lost-replica"  # which may have been removed on purpose
    BLOCKED_WORK = "blocked-work"
    UNANSWERED_CALLS = "unanswered-calls"
    REPEATED_CALLS = "repeated-calls"
    ACCESS_LOG = "access-log"  # counted in log lines, and not by the service's own metrics
    # The remaining subtypes belong to the signal `other`.
    PLACEMENT = "placement"  # a service's pods on the machine in the `node` label
    UNKNOWN_STATUS = "unknown-status"  # requests whose status may or may not mean failure
    UNKNOWN_METRIC = "unknown-metric"  # a metric whose meaning is unknown
    LOGS_FELL = "logs-fell"  # far fewer lines than before, which may mean fewer requests
    LOGGED_DURATION = "logged-duration"  # a duration in log lines, possibly of a request
    UNREAD_REQUESTS = "unread-requests"  # an unknown metric whose name suggests requests
    UNKNOWN_LIMIT = "unknown-limit"  # an unknown metric whose name suggests a limit
    COLLECTOR_FAILS = "collector-fails"  # 1 while an exporter cannot read a part of its server
    COLLECTOR_NEEDED = "collector-needed"  # above 0 while that part is known to be in use
    ASKED_FIGURE = "asked-figure"  # a metric that the question names, such as orders
    BREAKDOWN = "breakdown"  # the share of the harm that the value in the one label holds
    RARE_LINE = "rare-line"  # a line just before the onset that is not logged otherwise
    LOOKED_UP = "looked-up"  # what a tool found, such as a line, a count or nothing
    CONNECTION_HOLDER = "connection-holder"  # the connections of the client in the labels
    POOL_SIZE = "pool-size"
    CONNECTION_LIMIT = "connection-limit"
    OPEN_FILE_LIMIT = "open-file-limit"
    CONNTRACK_LIMIT = "conntrack-limit"
    MEMORY_LIMIT = "memory-limit"
    CPU_LIMIT = "cpu-limit"


# Signals that a service's callers notice.
SYMPTOMS = frozenset({Signal.LATENCY, Signal.ERRORS, Signal.REJECTIONS})
# Signals that can explain a symptom.
CAUSES = frozenset(
    {Signal.CPU, Signal.MEMORY, Signal.CONNECTION_POOL, Signal.DISK}
    | {Signal.QUEUE_LAG, Signal.LOCKS, Signal.CRASH}
)
# Signals that show where time was lost, and so can explain the latency of callers.
LOCALISED = frozenset({Signal.OWN_TIME, Signal.PEER_TIME, Signal.NETWORK})
LOG_SIGNALS = frozenset({Signal.LOG_ERRORS, Signal.LOG_PATTERN})
# Signals that often rise for harmless reasons. A fall in them also counts as a change.
CONTEXT = frozenset({Signal.TRAFFIC, Signal.THROUGHPUT})
# At least one of these is needed to tell whether a service is working.
VITAL_SIGNS = frozenset({Signal.LATENCY, Signal.ERRORS, Signal.LOG_ERRORS})
# Reports show these after every other signal that changed.
BACKGROUND = CONTEXT | {Signal.CLIENT_LATENCY}

# These facts say more about trouble that is already known, so no verdict or rank rests on them.
DETAILS = frozenset({Subtype.BREAKDOWN, Subtype.RARE_LINE, Subtype.LOOKED_UP})

# Each signal's name as it is written in a sentence.
SIGNAL_NAMES = {signal: signal.replace("-", " ") for signal in Signal} | {
    Signal.ERRORS: "error rate",
    Signal.REJECTIONS: "rejected requests",
    Signal.NETWORK: "network time",
    Signal.CPU: "CPU",
    Signal.CONNECTION_POOL: "pool use",
    Signal.LOCKS: "lock waits",
    Signal.CRASH: "downtime",
    Signal.LOG_ERRORS: "error lines",
}

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Series:
    """The samples of one measure of one service, and the query that returned them."""

    service: str
    signal: Signal
    measure: str  # its name in reports, such as "p99 latency"
    unit: Unit
    times: Floats  # ascending
    values: Floats  # finite; a missing sample is left out
    query: str
    labels: Mapping[str, str] = field(default_factory=dict)
    # How many samples in a row one brief event affects, as in a rate over several steps.
    smear: int = 1
    above: float = 0.0  # a rise that stays under this level does no harm
    subtype: Subtype | None = None
    quantile: float | None = None  # for a latency, such as 0.99
    requests: Floats | None = None  # for a share of requests: total requests a second, per sample
    tolerance: float | None = None  # the error rate or slowdown from the `thresholds` setting

    @cached_property
    def step(self) -> float:
        """The usual number of seconds between samples."""
        return median(np.diff(self.times)) if len(self.times) > 1 else 0.0

    def at(self, positions: NDArray[np.bool_] | slice) -> "Series":
        """Return a copy with only the samples at `positions`."""
        requests = None if self.requests is None else self.requests[positions]
        times, values = self.times[positions], self.values[positions]
        return replace(self, times=times, values=values, requests=requests)

    @property
    def identity(self) -> tuple[object, ...]:
        """A key that is the same for this series in any window."""
        return (self.service, self.signal, self.measure, *sorted(self.labels.items()))


def median(values: Floats) -> float:
    # On small arrays this is many times faster than np.median, and it triggers no import.
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
