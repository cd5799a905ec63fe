"""The answer to one question of a conversation, and the figures in it."""

import re
from enum import StrEnum
from typing import Literal

from opsagent.domain.evidence import Curve, Gap
from opsagent.domain.model import Model
from opsagent.domain.report import Report, Usage
from opsagent.domain.signals import Signal
from opsagent.util.units import Instant, Unit, quantity

CHART_CELLS = 48  # the number of points in a figure's chart

MEAN = "mean"
_RATES = (Unit.PER_SECOND,)
_STATISTIC = re.compile(r"(?<![a-z\d])(p\d{2,3}|mean|avg|average|median)(?![a-z\d])")
_STATISTIC_SYNONYMS = {"avg": MEAN, "average": MEAN, "median": "p50", "p999": "p99.9"}


class Figure(Model):
    """One measured number, with the definition and the query needed to reproduce it."""

    service: str
    measure: str  # such as "p99 latency"
    value: float
    unit: Unit
    definition: str
    query: str
    at: Instant | None = None  # the query's evaluation time, if the source takes one
    curve: Curve | None = None

    @property
    def amount(self) -> str:
        """The value and unit. It has three significant digits, one more than a report shows."""
        value, unit = self.value, self.unit
        if unit is Unit.SECONDS:
            return (
                f"{_three_digits(value * 1000)} ms"
                if value < 0.9995
                else f"{_three_digits(value)} s"
            )
        if unit is Unit.RATIO:
            return f"{_three_digits(value * 100)}%"
        if unit in (Unit.BYTES, Unit.BYTES_PER_SECOND):
            power = min(4, max(0, int(abs(value)).bit_length() - 1) // 10)
            size = (
                f"{_three_digits(value / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
            )
            return size if unit is Unit.BYTES else f"{size}/s"
        return _three_digits(value) + quantity(0, unit).removeprefix("0")


class ShownLine(Model):
    time: Instant
    service: str
    text: str


class Measurement(Model):
    """The figures and log lines that the query role read for one window."""

    start: Instant
    end: Instant
    figures: tuple[Figure, ...]
    ranked: bool = False  # the figures are the rows of a top-N table
    lines: tuple[ShownLine, ...] = ()  # oldest first
    model_written: bool = False  # a model wrote the query; the figures are always measured


class Role(StrEnum):
    RECEPTION = "reception"
    KNOWLEDGE = "knowledge"
    QUERY = "query"
    INVESTIGATOR = "investigator"
    HUMAN = "human"


class Outcome(StrEnum):
    ANSWERED = "answered"
    ASKED_BACK = "asked_back"
    NOT_COVERED = "not_covered"  # the runbooks or the data have nothing on it
    HANDED_OFF = "handed_off"  # passed to another role without an answer
    FAILED = "failed"


class Citation(Model):
    kind: Literal["runbook", "incident", "query", "evidence"]
    text: str  # the citation as it is shown
    file: str | None = None
    heading: str | None = None
    id: str | None = None
    query: str | None = None


class Part(Model):
    """One role's contribution to an answer."""

    role: Role
    question: str
    stage: int = 1  # parts with the same stage are independent, and ran in parallel
    outcome: Outcome = Outcome.ANSWERED
    text: str = ""  # plain text that is complete without the fields below
    by_model: bool = False
    citations: tuple[Citation, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    report: Report | None = None  # set if this part ran an investigation


class Answer(Model):
    """The reply to one question, with the roles that handled it and the sources that they cite."""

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


# This docstring is sent to the model, as part of a JSON schema.
class Aggregation(StrEnum):
    """How a window becomes one number."""

    WHOLE = "whole"
    PEAK = "peak"
    LOWEST = "lowest"
    LATEST = "latest"


LOG_QUANTITIES = frozenset({Quantity.LINES, Quantity.ERROR_LINES, Quantity.TROUBLE_LINES})
# These have a value at each moment, where a rate or a percentile needs a stretch of time.
GAUGES = frozenset(
    {Quantity.CPU, Quantity.MEMORY, Quantity.HEAP, Quantity.POOL, Quantity.WAITERS}
    | {Quantity.DISK, Quantity.LAG}
)
# These are totals over a window. The other quantities are levels.
COUNTED_QUANTITIES = frozenset(
    {Quantity.REQUESTS, Quantity.ERRORS, Quantity.RESTARTS, Quantity.OOM_KILLS}
)
# For each quantity: its signal, a pattern for the measure, and the accepted units, best first.
_SERIES_CRITERIA: dict[Quantity, tuple[Signal, str, tuple[Unit, ...]]] = {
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


class FigureRequest(Model):
    """A figure that a user asked for, such as the peak p99 latency."""

    quantity: Quantity
    statistic: str = ""  # for latency: "p95", "p99.9" or "mean"; empty accepts any
    over: Aggregation = Aggregation.WHOLE

    @property
    def name(self) -> str:
        return f"{self.statistic} {self.quantity}".strip()

    @property
    def quantile(self) -> float | None:
        return float(self.statistic[1:]) / 100 if self.statistic.startswith("p") else None

    def titled(self, measure: str) -> str:
        """Return the measure with a word such as 'peak' in front, if that was asked for."""
        return measure if self.over is Aggregation.WHOLE else f"{self.over} {measure}"

    def fit(self, signal: Signal, measure: str, unit: Unit) -> int | None:
        """Rank how well a series matches this request. Lower is better; None means no match."""
        if self.quantity is Quantity.OOM_KILLS:
            return 0 if re.search(r"(?i)(?<![a-z])oom", measure) else None
        wanted_signal, pattern, units = _SERIES_CRITERIA[self.quantity]
        if signal is not wanted_signal or not re.search(pattern, measure.lower()):
            return None
        if units and unit not in units:
            return None
        rank = 2 * units.index(unit) if units else 0
        if self.quantity is not Quantity.LATENCY:
            return rank + (self.quantity is Quantity.MEMORY and "heap" in measure)
        if self.statistic and statistic_in(measure) != self.statistic:
            return None
        return rank + (statistic_in(measure) != "p99")


def statistic_in(text: str) -> str:
    """Return the statistic that the text names, such as 'p99' or 'mean', or '' if it names none."""
    match = _STATISTIC.search(text.lower())
    return _STATISTIC_SYNONYMS.get(match[1], match[1]) if match else ""


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e15 else f"{value:.3g}"
