"""What a measurement is about. The diagnosis reads this, never the agent or the source."""

from enum import StrEnum


class Signal(StrEnum):
    LATENCY = "latency"
    CLIENT_LATENCY = "client-latency"
    OWN_TIME = "own-time"  # of a request, the part that is spent in no call to another service
    PEER_TIME = "peer-time"  # of a call to something that has no spans, such as a database
    NETWORK = "network"
    CALLS = "calls"  # how often a service calls another for one request
    ERRORS = "errors"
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


# What callers feel.
SYMPTOMS = frozenset({Signal.LATENCY, Signal.ERRORS})
# What can explain a symptom.
CAUSES = frozenset(
    {Signal.CPU, Signal.MEMORY, Signal.CONNECTION_POOL, Signal.DISK, Signal.QUEUE_LAG, Signal.CRASH}
)
# Time that was measured where it was lost, so that it explains the latency of callers.
LOCALISED = frozenset({Signal.OWN_TIME, Signal.PEER_TIME, Signal.NETWORK})
LOG_SIGNALS = frozenset({Signal.LOG_ERRORS, Signal.LOG_PATTERN})
# Moves for harmless reasons all day, so it never raises an alarm by itself.
CONTEXT = frozenset({Signal.TRAFFIC, Signal.THROUGHPUT})
# Without one of these, nothing shows whether a service is serving.
VITAL_SIGNS = SYMPTOMS | {Signal.LOG_ERRORS}
# Shown after everything else that moved.
BACKGROUND = CONTEXT | {Signal.CLIENT_LATENCY}

# As they read in a sentence.
SIGNAL_NAMES = {signal: signal.replace("-", " ") for signal in Signal} | {
    Signal.ERRORS: "error rate",
    Signal.NETWORK: "network time",
    Signal.CPU: "CPU",
    Signal.CONNECTION_POOL: "pool use",
    Signal.CRASH: "downtime",
    Signal.LOG_ERRORS: "error lines",
}
