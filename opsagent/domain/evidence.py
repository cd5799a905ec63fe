"""Measured facts, changes and alerts, and what one task found."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import Field

from opsagent.domain.model import Model
from opsagent.domain.signals import Signal, Subtype
from opsagent.errors import ModelDownError
from opsagent.util.units import Instant, Unit

# These fire by design: to show that alerting works, or to hold other alerts back.
HEARTBEATS = ("DeadMansSwitch", "InfoInhibitor", "Watchdog")
NO_SEVERITY = "none"


class Alert(Model):
    name: str
    labels: dict[str, str] = Field(default_factory=dict)
    summary: str = ""
    started: Instant
    ended: Instant | None = None  # None while it fires
    query: str | None = None  # that found it; None where it was handed in

    @property
    def is_heartbeat(self) -> bool:
        return self.name in HEARTBEATS or self.labels.get("severity") == NO_SEVERITY


class AlertGroup(Model):
    """What one notification holds."""

    key: str  # the same in every notification about this group
    alerts: tuple[Alert, ...]
    dated: bool = Field(default=True, exclude=True)  # false where a start had to be assumed

    @property
    def firing(self) -> tuple[Alert, ...]:
        return tuple(alert for alert in self.alerts if alert.ended is None)


class PlacedAlert(NamedTuple):
    alert: Alert
    services: tuple[str, ...]  # under the run's names; none where its labels name no known one
    leads: bool = False  # it is one of those that the investigation is about


class ListedAlert(NamedTuple):
    id: str
    state: str  # firing, silenced or inhibited
    subject: str  # the service that its labels seem to name
    alert: Alert

    @property
    def is_muted(self) -> bool:
        return self.state != "firing"


class Firing(NamedTuple):
    alerts: list[ListedAlert]  # newest first, and the muted ones last
    at: float
    zone: ZoneInfo
    simulated: bool
    narrowed: bool  # by service, namespace or label

    @property
    def if_empty(self) -> str:
        return "No alert that fires matches." if self.narrowed else "No alert fires."

    @property
    def remark(self) -> str:
        """Says so where the list is not of the present."""
        moment = datetime.fromtimestamp(self.at, self.zone)
        told = f"Simulated: the demo shop's alerts as they stood yesterday at {moment:%H:%M}."
        return told if self.simulated else ""


class ChangeKind(StrEnum):
    """From the likeliest to do harm."""

    RELEASE = "release"
    CONFIGURATION = "configuration"
    COMMIT = "commit"
    SCALING = "scaling"
    RESTART = "restart"


class Change(Model):
    kind: ChangeKind
    version: str | None = None  # what it brought: a version, a tag, a number of replicas
    previous: str | None = None
    commit: str | None = None
    remedy: bool = False  # a rollback or a hotfix, by its own account

    @property
    def name(self) -> str:
        """'release 2.14.0', or 'a restart'."""
        label = self.version or self.commit
        match self.kind:
            case ChangeKind.SCALING if self.version:
                since = f" from {self.previous}" if self.previous else ""
                return f"scaling{since} to {self.version} replica{'s' * (self.version != '1')}"
            case ChangeKind.SCALING:
                return "scaling"
            case ChangeKind.COMMIT if self.version and self.commit:
                return f"tag {self.version}"
            case ChangeKind.RESTART:
                return "a restart"
        noun = "configuration change" if self.kind is ChangeKind.CONFIGURATION else self.kind.value
        return f"{noun} {label}" if label else f"a {noun}"

    @property
    def described(self) -> str:
        """'release 2.14.0 (was 2.13.4, commit 3f9c2ab)'."""
        was = self.previous and self.kind is not ChangeKind.SCALING
        details = [f"was {self.previous}"] if was else []
        details += [f"commit {self.commit}"] if self.commit and self.version else []
        return f"{self.name} ({', '.join(details)})" if details else self.name

    @property
    def shrinks(self) -> bool:
        """Whether it is known to have taken replicas away."""
        try:
            replicas = float(self.version or "")
            return self.kind is ChangeKind.SCALING and replicas < float(self.previous or 1)
        except ValueError:
            return False

    def undoes(self, earlier: "Change") -> bool:
        back = earlier.previous and earlier.previous in (self.version, self.commit)
        return bool(back) and (self.kind is ChangeKind.SCALING) == (
            earlier.kind is ChangeKind.SCALING
        )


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
