"""Measured facts, and what one task found."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import Field

from opsagent.domain.alerts import Alert
from opsagent.domain.change import Change
from opsagent.domain.model import Model
from opsagent.domain.signals import Signal, Subtype
from opsagent.errors import ModelDownError
from opsagent.util.units import Instant, Unit


class Curve(Model):
    """Evenly spaced values to draw; None where there was no sample."""

    start: Instant
    end: Instant
    values: tuple[float | None, ...]


class LogPattern(Model):
    template: str
    level: str
    exception: str | None = None
    cause: str = ""  # the exception's own line
    example: str
    new: bool
    speaks_of_failure: bool = False  # by its words, whatever its level
    first_seen: Instant
    peak_per_minute: float


class Growth(Model):
    """A slow, steady climb."""

    per_hour: float  # in the fact's unit
    full_at: Instant | None = None  # where a limit is in sight


class Counts(Model):
    """The events of one episode, or of the window where nothing moved."""

    count: int  # requests that failed or were rejected, or log lines
    total: int | None = None  # all requests, or all of the service's lines, in the same time


class Evidence(Model):
    # The scheduler fills in these two, so that parallel tasks cannot collide.
    id: str = ""
    agent: str = ""

    service: str
    full_name: str | None = None  # such as shop/checkout, where the service has a namesake
    labels: dict[str, str] = Field(default_factory=dict)
    signal: Signal
    subtype: Subtype | None = None
    measure: str
    statement: str
    before: float | None
    during: float | None
    unit: Unit
    abnormal: bool
    # How many of the baseline's own spreads it moved by, on a log scale.
    strength: float = 0.0
    # How unlikely it is by chance, as a log-likelihood ratio. None where that was not tested.
    significance: float | None = None
    counts: Counts | None = None
    onset: Instant | None = None
    # Seconds by which sampling may have dated trouble too early, or a change too late.
    blur: float = Field(default=0.0, ge=0)
    ended: Instant | None = None
    routine: bool = False  # it moved, but has an excuse
    recurrences: int = 0  # how many other times the same was seen
    excuse: str | None = None  # the name of the rule that excuses it, or limits it to a doubt
    tentative: bool = False  # enough for a doubt, never for an incident
    typical: bool | None = None  # of a latency: whether its median moved, where that is known
    estimated: bool = False  # counted from a sample
    tool: str | None = None  # the follow-up that measured it; None for a sweep
    model_written: bool = False  # a model wrote its query, so it is shown but never ranked
    query: str
    link: str | None = None  # opens the query in Grafana's Explore
    curve: Curve | None = None
    pattern: LogPattern | None = None
    change: Change | None = None
    growth: Growth | None = None
    trace_ids: tuple[str, ...] = ()  # examples

    @property
    def who(self) -> str:
        return self.full_name or self.service

    @property
    def moved(self) -> bool:
        return self.abnormal or self.routine

    @property
    def rose(self) -> bool:
        return self.abnormal and (self.during or 0.0) > (self.before or 0.0)


class Statement(Model):
    """A sentence, and the evidence that it rests on."""

    text: str
    evidence: tuple[str, ...] = ()
    by: str | None = None  # the role in which a model wrote it; None where code did

    @classmethod
    def citing(cls, text: str, facts: Iterable[Evidence]) -> "Statement":
        return cls(text=text, evidence=tuple(fact.id for fact in facts))


class Note(Statement):
    """A checked sentence from a worker's model."""

    kind: Literal["saw", "normal", "infers"]


class Gap(Model):
    """Something that could not be seen."""

    text: str
    partial: bool = False  # a source answered only in part, which degrades the report
    blind: bool = False  # what is unseen could have shown trouble, so health cannot be claimed
    services: tuple[str, ...] = ()  # whom it concerns; empty where that may be any
    signal: Signal | None = None  # the signal that it keeps from being checked
    model_failed: bool = False  # degrades the report, but has no bearing on the verdict
    broken_plugin: bool = False
    warning: bool = False  # for a person to act on, though the findings are whole

    @property
    def degrades(self) -> bool:
        return self.partial or self.model_failed

    @classmethod
    def of_model(cls, role: str, error: Exception) -> "Gap":
        whose = "" if isinstance(error, ModelDownError) else f" as {role}"
        return cls(text=f"The model failed{whose}, so rules stood in. {error}", model_failed=True)


class Call(NamedTuple):
    caller: str
    callee: str


class Finding(Model):
    """One task's result. Its normal evidence is what it ruled out."""

    evidence: tuple[Evidence, ...] = ()
    notes: tuple[Note, ...] = ()
    calls: tuple[Call, ...] = ()
    gaps: tuple[Gap, ...] = ()
    has_data: bool = True  # false where the source holds nothing in the window
    # Where its list of changes begins. For an earlier onset, the sweep is run once more.
    changes_since: Instant | None = None
    alerts: tuple[Alert, ...] = ()  # that fired in the window; a plugin's are not read
