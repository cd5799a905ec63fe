"""What a measurement is about, and a series of it over time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from opsagent.util.units import Unit

# Anything beyond this is a stand-in for infinity, and would overflow a sum.
MAX_VALUE = 1e100


class Signal(StrEnum):
    LATENCY = "latency"
    CLIENT_LATENCY = "client-latency"
    OWN_TIME = "own-time"  # of a request, the part that is spent in no call to another service
    PEER_TIME = "peer-time"  # of a call to something that has no spans, such as a database
    NETWORK = "network"
    CALLS = "calls"  # how often a service calls another for one request
    ERRORS = "errors"
    REJECTIONS = "rejections"  # answers that blame the caller, such as a 401 or a 429
    TRAFFIC = "traffic"
    THROUGHPUT = "throughput"
    CPU = "cpu"
    MEMORY = "memory"
    CONNECTION_POOL = "connection-pool"
    DISK = "disk"
    QUEUE_LAG = "queue-lag"
    CRASH = "crash"
    CHANGE = "change"
    LOG_ERRORS = "log-errors"
    LOG_PATTERN = "log-pattern"
    EXCEPTIONS = "exceptions"
    OTHER = "other"


class Subtype(StrEnum):
    """What exactly a signal measures, where that changes the diagnosis or the advice."""

    OOM_KILLS = "oom-kills"
    RESTARTS = "restarts"
    SCRAPES_FAIL = "scrapes-fail"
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
    BLOCKED_WORK = "blocked-work"
    UNANSWERED_CALLS = "unanswered-calls"
    REPEATED_CALLS = "repeated-calls"
    # The rest are of the signal `other`.
    PLACEMENT = "placement"  # a service's pods on the machine in the `node` label
    UNKNOWN_STATUS = "unknown-status"  # requests of which it is not known whether they failed
    UNKNOWN_METRIC = "unknown-metric"  # a figure whose meaning is not known
    LOGS_FELL = "logs-fell"  # far fewer lines than before, which may be fewer requests
    LOGGED_DURATION = "logged-duration"  # a duration in log lines, which may be a request's
    UNREAD_REQUESTS = "unread-requests"  # unknown too, with a name that speaks of requests
    UNKNOWN_LIMIT = "unknown-limit"  # unknown too, with a name that speaks of a limit
    POOL_SIZE = "pool-size"
    CONNECTION_LIMIT = "connection-limit"
    OPEN_FILE_LIMIT = "open-file-limit"
    CONNTRACK_LIMIT = "conntrack-limit"
    MEMORY_LIMIT = "memory-limit"
    CPU_LIMIT = "cpu-limit"


# What callers feel.
SYMPTOMS = frozenset({Signal.LATENCY, Signal.ERRORS, Signal.REJECTIONS})
# What can explain a symptom.
CAUSES = frozenset(
    {Signal.CPU, Signal.MEMORY, Signal.CONNECTION_POOL, Signal.DISK, Signal.QUEUE_LAG, Signal.CRASH}
)
# Time that was measured where it was lost, so that it explains the latency of callers.
LOCALISED = frozenset({Signal.OWN_TIME, Signal.PEER_TIME, Signal.NETWORK})
LOG_SIGNALS = frozenset({Signal.LOG_ERRORS, Signal.LOG_PATTERN})
# These rise for harmless reasons all day, and can also fall.
CONTEXT = frozenset({Signal.TRAFFIC, Signal.THROUGHPUT})
# Without one of these, nothing shows whether a service is serving.
VITAL_SIGNS = frozenset({Signal.LATENCY, Signal.ERRORS, Signal.LOG_ERRORS})
# Shown after everything else that moved.
BACKGROUND = CONTEXT | {Signal.CLIENT_LATENCY}

# As they read in a sentence.
SIGNAL_NAMES = {signal: signal.replace("-", " ") for signal in Signal} | {
    Signal.ERRORS: "error rate",
    Signal.REJECTIONS: "rejected requests",
    Signal.NETWORK: "network time",
    Signal.CPU: "CPU",
    Signal.CONNECTION_POOL: "pool use",
    Signal.CRASH: "downtime",
    Signal.LOG_ERRORS: "error lines",
}

Floats = NDArray[np.float64]


def median(values: Floats) -> float:
    # Many times quicker than np.median on arrays this small, and it imports nothing.
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    service: str
    signal: Signal
    measure: str  # what a person calls it: "p99 latency"
    unit: Unit
    times: Floats  # ascending
    values: Floats  # finite; a missing sample is left out
    query: str
    labels: Mapping[str, str] = field(default_factory=dict)
    # How many samples in a row one brief event can touch, as with a rate over several steps.
    smear: int = 1
    above: float = 0.0  # a rise that stays under this level does no harm
    subtype: Subtype | None = None
    quantile: float | None = None  # of a latency, such as 0.99
    requests: Floats | None = None  # for a share of requests: all of them a second, at each time
    tolerance: float | None = None  # the error rate or the slowdown that the settings name

    @property
    def step(self) -> float:
        return median(np.diff(self.times)) if len(self.times) > 1 else 0.0

    def at(self, positions: NDArray[np.bool_] | slice) -> "Series":
        """With only these samples."""
        requests = None if self.requests is None else self.requests[positions]
        times, values = self.times[positions], self.values[positions]
        return replace(self, times=times, values=values, requests=requests)

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for one series on any day."""
        return (self.service, self.signal, self.measure, *sorted(self.labels.items()))
