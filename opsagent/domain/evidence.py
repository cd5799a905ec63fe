"""What a task finds: facts (`Evidence`), changes, alerts and gaps, gathered in a `Finding`."""

import re
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import Field

from opsagent.domain.causes import KIND_NAME
from opsagent.domain.model import Model
from opsagent.domain.signals import Signal, Subtype
from opsagent.errors import ModelDownError
from opsagent.util.units import Instant, Unit

# These alerts always fire, to show that alerting works or to inhibit other alerts.
HEARTBEATS = ("DeadMansSwitch", "InfoInhibitor", "Watchdog")
NO_SEVERITY = "none"


class Points(Model):
    """Evenly spaced values for a chart. A value is None where there was no sample."""

    start: Instant
    end: Instant
    values: tuple[float | None, ...]


class Curve(Points):
    """A measure over the baseline and the window."""

    detail: Points | None = None  # the time around a short episode, in finer steps


class Threshold(Model):
    """What an alerting rule compares a fact's value with."""

    alert: str  # the alert's name
    comparison: str | None = None  # such as ">"; None if the rule compares nothing
    value: float | None = None  # if it varies, its value at the onset
    curve: Curve | None = None  # only if it varies


class LogPattern(Model):
    template: str
    level: str
    exception: str | None = None
    cause: str = ""  # the line that names the exception
    example: str
    # These four describe the example.
    message: str = ""  # its text without the time, level and logger
    frame: str = ""  # the deepest stack frame in the application's own code
    address: str = ""  # the host:port that it could not use
    detail: str = ""  # the lines that a datastore logs with it, such as the statement
    new: bool  # the baseline has no such line
    speaks_of_failure: bool = False  # its text describes a failure, whatever its level
    first_seen: Instant
    peak_per_minute: float

    @property
    def short_cause(self) -> str:
        """The exception's line without its package."""
        return re.sub(r"^(?:\w+\.)+(?=[\w$]+(?::|$))", "", self.cause)

    @property
    def cause_repeats_message(self) -> bool:
        said = self.cause.partition(": ")[2].rstrip(".")
        return bool(said) and said in self.message

    @property
    def text(self) -> str:
        """All that the example says, for a search."""
        return f"{self.cause} {self.example}"


class Growth(Model):
    """A slow, steady rise, such as a memory leak."""

    per_hour: float  # in the fact's unit
    full_at: Instant | None = None  # when it will reach its limit, if one is in sight


class Counts(Model):
    """The number of events in one episode, or in the whole window if nothing changed."""

    count: int  # requests that failed or were rejected, or log lines
    total: int | None = None  # all requests, or all of the service's lines, in that time


class ChangeKind(StrEnum):
    """The kinds of change, ordered from the most to the least likely to do harm."""

    RELEASE = "release"
    CONFIGURATION = "configuration"
    COMMIT = "commit"
    SCALING = "scaling"
    RESTART = "restart"


class Change(Model):
    """Something that was done to a service, such as a release, a scaling or a restart."""

    kind: ChangeKind
    version: str | None = None  # the new version, tag or number of replicas
    previous: str | None = None
    commit: str | None = None
    remedy: bool = False  # its description calls it a rollback or a hotfix

    @property
    def name(self) -> str:
        """A short name, such as 'release 2.14.0' or 'a restart'."""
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
        """The name with details, such as 'release 2.14.0 (was 2.13.4, commit 3f9c2ab)'."""
        was = self.previous and self.kind is not ChangeKind.SCALING
        details = [f"was {self.previous}"] if was else []
        details += [f"commit {self.commit}"] if self.commit and self.version else []
        return f"{self.name} ({', '.join(details)})" if details else self.name

    @property
    def shrinks(self) -> bool:
        """Whether this change is known to have reduced the number of replicas."""
        try:
            replicas = float(self.version or "")
            return self.kind is ChangeKind.SCALING and replicas < float(self.previous or 1)
        except ValueError:
            return False

    def undoes(self, earlier: "Change") -> bool:
        """Return whether this change restores what `earlier` replaced."""
        restores = earlier.previous and earlier.previous in (self.version, self.commit)
        comparable = (self.kind is ChangeKind.SCALING) == (earlier.kind is ChangeKind.SCALING)
        return bool(restores) and comparable


class Impact(StrEnum):
    DOWN = "down"  # the service cannot work
    DEGRADED = "degraded"  # a part of it cannot, which is still an incident
    DOUBT = "doubt"  # it rules out `healthy`, but is no incident


class Fault(Model):
    """What is wrong in a state or an event, and what to do about it."""

    kind: str = Field(pattern=KIND_NAME)  # one of causes.toml, or the agent's own
    impact: Impact
    happened: str  # the start of the conclusion, such as "cart could not be scheduled"
    now: str
    next: str
    later: str
    explains: tuple[str, ...] = ()  # services whose trouble only follows from this
    inferred: bool = False  # the state suggests it, but does not say so


class Evidence(Model):
    """One fact: a measure of one service, before and during the window, and the query behind it."""

    # The scheduler fills in these two, so that parallel tasks cannot collide.
    id: str = ""
    agent: str = ""

    service: str
    full_name: str | None = None  # such as shop/checkout, if two services share the name
    labels: dict[str, str] = Field(default_factory=dict)
    signal: Signal
    subtype: Subtype | None = None
    measure: str  # such as "p99 latency"
    statement: str  # the fact as a sentence
    before: float | None  # the level in the baseline
    during: float | None  # the level in the episode, or in the window if nothing changed
    unit: Unit
    abnormal: bool
    # The size of the change on a log scale, in units of the baseline's spread.
    strength: float = 0.0
    # How unlikely the change is to be chance, as a log-likelihood ratio. None if not tested.
    significance: float | None = None
    counts: Counts | None = None
    onset: Instant | None = None
    # Timing error from sampling, in seconds: trouble may be dated too early, or a change too late.
    blur: float = Field(default=0.0, ge=0)
    ended: Instant | None = None  # None if it has not recovered
    routine: bool = False  # it changed, but a rule excuses the change
    recurrences: int = 0  # how many other times the same change was seen
    excuse: str | None = None  # the rule that excuses it, or that limits it to a doubt
    tentative: bool = False  # can make the verdict inconclusive, but never an incident
    typical: bool | None = None  # for a latency: whether the median changed too; None if unknown
    estimated: bool = False  # counted from a sample
    tool: str | None = None  # the follow-up tool that measured it; None if the sweep did
    model_written: bool = False  # a model wrote its query, so it is shown but never ranked
    query: str
    link: str | None = None  # opens the query in Grafana's Explore
    curve: Curve | None = None
    pattern: LogPattern | None = None
    change: Change | None = None
    fault: Fault | None = None
    growth: Growth | None = None
    threshold: Threshold | None = None
    trace_ids: tuple[str, ...] = ()  # example traces

    @property
    def who(self) -> str:
        """The service's name, qualified if another service has the same name."""
        return self.full_name or self.service

    @property
    def part(self) -> str:
        """The end of the measure if it covers only one value of a label, as " of version 2"."""
        ends = (f" of {name} {value}" for name, value in self.labels.items())
        return next(filter(self.measure.endswith, ends), "")

    @property
    def moved(self) -> bool:
        """Whether the measure changed, even if a rule excuses the change."""
        return self.abnormal or self.routine

    @property
    def rose(self) -> bool:
        return self.abnormal and (self.during or 0.0) > (self.before or 0.0)


class Statement(Model):
    """A sentence, and the ids of the facts that support it."""

    text: str
    evidence: tuple[str, ...] = ()
    by: str | None = None  # the role of the model that wrote it; None if code did

    @classmethod
    def citing(cls, text: str, facts: Iterable[Evidence]) -> "Statement":
        return cls(text=text, evidence=tuple(fact.id for fact in facts))


class Note(Statement):
    """A sentence that an agent's model wrote, and that passed the checks against its facts."""

    kind: Literal["saw", "normal", "infers"]


class Gap(Model):
    """Something that the investigation could not see, and how that affects the report."""

    text: str
    partial: bool = False  # a source answered only in part, which degrades the report
    blind: bool = False  # the missing data could hide trouble, so `healthy` is ruled out
    services: tuple[str, ...] = ()  # the services affected; empty if it may be any
    signal: Signal | None = None  # the signal that could not be checked
    model_failed: bool = False  # degrades the report, but does not affect the verdict
    broken_plugin: bool = False
    warning: bool = False  # needs a person's attention, although the findings are complete

    @property
    def degrades(self) -> bool:
        return self.partial or self.model_failed

    @classmethod
    def of_model(cls, role: str, error: Exception) -> "Gap":
        whose = "" if isinstance(error, ModelDownError) else f" as {role}"
        text = f"The model failed{whose}, so rules were used instead. {error}"
        return cls(text=text, model_failed=True)


class Call(NamedTuple):
    caller: str
    callee: str


class Alert(Model):
    name: str
    labels: dict[str, str] = Field(default_factory=dict)
    summary: str = ""
    started: Instant
    ended: Instant | None = None  # None while it fires
    query: str | None = None  # the query that found it; None if it was passed in
    expression: str | None = None  # its rule, as its sender gave it; untrusted
    runbook_url: str | None = None  # any text; views link it only if it is HTTP(S)

    @property
    def is_heartbeat(self) -> bool:
        return self.name in HEARTBEATS or self.labels.get("severity") == NO_SEVERITY


class AlertGroup(Model):
    """The alerts of one notification."""

    key: str  # the same in every notification about this group
    alerts: tuple[Alert, ...]
    dated: bool = Field(default=True, exclude=True)  # false if a start time was assumed

    @property
    def firing(self) -> tuple[Alert, ...]:
        return tuple(alert for alert in self.alerts if alert.ended is None)


class PlacedAlert(NamedTuple):
    """An alert, and the services that its labels were matched to."""

    alert: Alert
    services: tuple[str, ...]  # empty if its labels match no known service
    leads: bool = False  # the investigation is about this alert


class ListedAlert(NamedTuple):
    id: str
    state: str  # firing, silenced or inhibited
    subject: str  # the service that its labels seem to name
    alert: Alert

    @property
    def is_muted(self) -> bool:
        return self.state != "firing"


class FiringAlerts(NamedTuple):
    """The alerts that are firing at one moment, as the `alerts` command lists them."""

    alerts: list[ListedAlert]  # newest first, and the muted ones last
    at: float
    zone: ZoneInfo
    simulated: bool
    narrowed: bool  # filtered by service, namespace or label

    @property
    def empty_message(self) -> str:
        return "No firing alert matches." if self.narrowed else "No alert is firing."

    @property
    def simulation_note(self) -> str:
        """A note that the alerts are the demo's, or '' if they are real."""
        moment = datetime.fromtimestamp(self.at, self.zone)
        note = f"Simulated: the demo shop's alerts as they stood yesterday at {moment:%H:%M}."
        return note if self.simulated else ""


class Finding(Model):
    """The result of one task. It includes normal facts, which show what was ruled out."""

    evidence: tuple[Evidence, ...] = ()
    notes: tuple[Note, ...] = ()
    calls: tuple[Call, ...] = ()
    gaps: tuple[Gap, ...] = ()
    has_data: bool = True  # false if the source has no data in the window
    # How far back changes were listed. If an onset is earlier, the sweep runs once more.
    changes_since: Instant | None = None
    alerts: tuple[Alert, ...] = ()  # alerts that fired in the window; ignored from plugins
