"""The answer to one question of a conversation, and the figures in it."""

import re
from enum import StrEnum
from typing import Literal

from opsagent.domain.evidence import Curve, Gap
from opsagent.domain.model import Model
from opsagent.domain.report import Report, Usage
from opsagent.domain.signals import Signal
from opsagent.util.units import Instant, Unit, quantity

CHART_CELLS = 48

MEAN = "mean"
_RATES = (Unit.PER_SECOND,)
_STATISTIC = re.compile(r"(?<![a-z\d])(p\d{2,3}|mean|avg|average|median)(?![a-z\d])")
_SYNONYMS = {"avg": MEAN, "average": MEAN, "median": "p50", "p999": "p99.9"}


class Figure(Model):
    """One number, and all that it takes to get it again."""

    service: str
    measure: str  # "p99 latency"
    value: float
    unit: Unit
    definition: str
    query: str
    at: Instant | None = None  # when to evaluate the query, where a server can
    curve: Curve | None = None

    @property
    def amount(self) -> str:
        """Three digits, one more than in a report: here the number is the answer."""
        value, unit = self.value, self.unit
        if unit is Unit.SECONDS:
            return f"{_digits(value * 1000)} ms" if value < 0.9995 else f"{_digits(value)} s"
        if unit is Unit.RATIO:
            return f"{_digits(value * 100)}%"
        if unit in (Unit.BYTES, Unit.BYTES_PER_SECOND):
            power = min(4, max(0, int(abs(value)).bit_length() - 1) // 10)
            size = f"{_digits(value / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
            return size if unit is Unit.BYTES else f"{size}/s"
        return _digits(value) + quantity(0, unit).removeprefix("0")


def _digits(value: float) -> str:
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e15 else f"{value:.3g}"


class ShownLine(Model):
    time: Instant
    service: str
    text: str


class Measurement(Model):
    start: Instant
    end: Instant
    figures: tuple[Figure, ...]
    ranked: bool = False  # the figures are the rows of a top-N table
    lines: tuple[ShownLine, ...] = ()  # oldest first
    model_written: bool = False  # the query is, never the figures


class Role(StrEnum):
    RECEPTION = "reception"
    KNOWLEDGE = "knowledge"
    QUERY = "query"
    INVESTIGATOR = "investigator"
    HUMAN = "human"


class Outcome(StrEnum):
    ANSWERED = "answered"
    ASKED_BACK = "asked_back"
    NOT_COVERED = "not_covered"  # the material or the data has nothing on it
    HANDED_OFF = "handed_off"  # with no answer of its own
    FAILED = "failed"


class Citation(Model):
    kind: Literal["runbook", "incident", "query", "evidence"]
    text: str  # as a person would write it down
    file: str | None = None
    heading: str | None = None
    id: str | None = None
    query: str | None = None


class Part(Model):
    """What one role said."""

    role: Role
    question: str
    stage: int = 1  # the parts of one stage are independent, and ran at the same time
    outcome: Outcome = Outcome.ANSWERED
    text: str = ""  # plain, and complete without the fields below
    by_model: bool = False
    citations: tuple[Citation, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    report: Report | None = None  # of an investigation that was run just now


class Answer(Model):
    schema_version: Literal[1] = 1
    trace_id: str = ""
    question: str
    answer: str
    route: tuple[Role, ...]
    hops: int
    skills: tuple[str, ...] = ()
    citations: tuple[Citation, ...] = ()
    parts: tuple[Part, ...]
    timezone: str
    degraded: bool = False
    gaps: tuple[Gap, ...] = ()
    usage: Usage = Usage()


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
