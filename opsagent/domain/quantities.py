"""What can be asked for by name, and which measured signal is that thing."""

import re
from enum import StrEnum

from opsagent.domain.model import Model
from opsagent.domain.signals import Signal
from opsagent.util.units import Unit


class Quantity(StrEnum):
    LATENCY = "latency"
    ERROR_RATE = "error rate"
    ERRORS = "failed requests"
    TRAFFIC = "traffic"
    REQUESTS = "requests"
    CPU = "CPU"
    THROTTLING = "CPU throttling"
    MEMORY = "memory"
    HEAP = "heap"
    GC = "GC time"
    POOL = "pool use"
    WAITERS = "pool waiters"
    DISK = "disk use"
    LAG = "lag"
    RESTARTS = "restarts"
    OOM_KILLS = "OOM kills"
    LINES = "log lines"
    ERROR_LINES = "error lines"
    TROUBLE_LINES = "warning and error lines"


class Over(StrEnum):
    """How a window becomes one number."""

    WHOLE = "whole"
    PEAK = "peak"
    LOWEST = "lowest"


OF_LOGS = frozenset({Quantity.LINES, Quantity.ERROR_LINES, Quantity.TROUBLE_LINES})
# Counted over a window, where the others have a level.
TALLIES = frozenset({Quantity.REQUESTS, Quantity.ERRORS, Quantity.RESTARTS, Quantity.OOM_KILLS})
MEAN = "mean"

_RATES = (Unit.PER_SECOND,)
# The signal, a pattern that the measure must match, and the units that will do, best first.
_FITS: dict[Quantity, tuple[Signal, str, tuple[Unit, ...]]] = {
    Quantity.LATENCY: (Signal.LATENCY, "^(?!longest)", (Unit.SECONDS, Unit.UNKNOWN)),
    Quantity.ERROR_RATE: (Signal.ERRORS, "", (Unit.RATIO, Unit.UNKNOWN)),
    Quantity.ERRORS: (Signal.ERRORS, "^(?!network|rollback)", (Unit.RATIO, *_RATES)),
    Quantity.TRAFFIC: (Signal.TRAFFIC, "", (*_RATES, Unit.UNKNOWN)),
    Quantity.REQUESTS: (Signal.TRAFFIC, "", _RATES),
    Quantity.CPU: (Signal.CPU, "^(?!.*throttl)", ()),
    Quantity.THROTTLING: (Signal.CPU, "throttl", ()),
    Quantity.MEMORY: (Signal.MEMORY, "^(?!.*gc)", (Unit.BYTES, Unit.RATIO, Unit.UNKNOWN)),
    Quantity.HEAP: (Signal.MEMORY, "heap", ()),
    Quantity.GC: (Signal.MEMORY, r"\bgc\b", ()),
    Quantity.POOL: (
        Signal.CONNECTION_POOL,
        "^(?!.*(wait|pending|timeout|files|conntrack))",
        (Unit.RATIO, Unit.COUNT),
    ),
    Quantity.WAITERS: (Signal.CONNECTION_POOL, "wait|pending", ()),
    Quantity.DISK: (Signal.DISK, "^(?!.*busy)", ()),
    Quantity.LAG: (Signal.QUEUE_LAG, "lag|backlog|queue", ()),
    Quantity.RESTARTS: (Signal.CRASH, "restart", ()),
}
_STATISTIC = re.compile(r"(?<![a-z\d])(p\d{2,3}|mean|avg|average|median)(?![a-z\d])")
_SYNONYMS = {"avg": MEAN, "average": MEAN, "median": "p50", "p999": "p99.9"}


def statistic_in(text: str) -> str:
    """'p99' or 'mean'; empty where the text names neither."""
    found = _STATISTIC.search(text.lower())
    return _SYNONYMS.get(found[1], found[1]) if found else ""


class FigureRequest(Model):
    quantity: Quantity
    statistic: str = ""  # of latency: "p95", "p99.9" or "mean"; empty for whichever there is
    over: Over = Over.WHOLE

    @property
    def name(self) -> str:
        return f"{self.statistic} {self.quantity}".strip()

    @property
    def quantile(self) -> float | None:
        return float(self.statistic[1:]) / 100 if self.statistic.startswith("p") else None

    def titled(self, measure: str) -> str:
        return measure if self.over is Over.WHOLE else f"{self.over} {measure}"

    def fit(self, signal: Signal, measure: str, unit: Unit) -> int | None:
        """Lower is better; None where that is another thing."""
        if self.quantity is Quantity.OOM_KILLS:
            return 0 if re.search(r"(?i)(?<![a-z])oom", measure) else None
        own, pattern, units = _FITS[self.quantity]
        if signal is not own or not re.search(pattern, measure.lower()):
            return None
        if units and unit not in units:
            return None
        rank = 2 * units.index(unit) if units else 0
        if self.quantity is not Quantity.LATENCY:
            return rank + (self.quantity is Quantity.MEMORY and "heap" in measure)
        if self.statistic and statistic_in(measure) != self.statistic:
            return None
        return rank + (statistic_in(measure) != "p99")
