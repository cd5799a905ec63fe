"""The report, which every output format is a view of, and what it is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from opsagent.domain.diagnosis import (
    AnyKind,
    Coverage,
    Diagnosis,
    Episode,
    Hypothesis,
    Suspect,
    Verdict,
)
from opsagent.domain.evidence import Alert, Call, Evidence, Gap, Note, PlacedAlert, Statement
from opsagent.domain.model import Model
from opsagent.domain.plan import TaskRecord, TaskStatus
from opsagent.domain.scope import Scope
from opsagent.domain.signals import DETAILS, Signal
from opsagent.util.units import Instant


class RunbookSection(Model):
    file: str
    heading: str  # with the headings above it: "Order service > Pool exhausted"
    line: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}, {self.heading}"


class PastIncident(Model):
    id: str
    time: Instant  # its onset, or else the start of its window
    verdict: Verdict
    service: str | None = None
    kind: AnyKind | None = None
    summary: str
    # These two are recorded with `history resolve`.
    cause: str | None = None
    fix: str | None = None
    # Its abnormal log templates, if it was looked up for a question. They are never in a report.
    logs: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True)


class Urgency(StrEnum):
    NOW = "now"
    NEXT = "next"
    LATER = "later"


class Action(Statement):
    urgency: Urgency
    link: str | None = None  # the address that ends its text, if one does


class Moment(Statement):
    time: Instant
    alert: str | None = None  # the alert's name, if the moment is about one


class Usage(Model):
    queries: int = 0
    model_calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0


class Translation(Model):
    source: str  # a text of the report, as code wrote it
    text: str


class ModelUse(Model):
    name: str
    conclusion: Statement | None = None  # set if the model wrote the summary
    second_opinion: Statement | None = None
    hypotheses: tuple[Hypothesis, ...] = ()  # except those that were refuted
    # These count what the model wrote or asked for, and was left out.
    dropped_sentences: int = 0
    dropped_actions: int = 0
    dropped_hypotheses: int = 0
    dropped_tool_calls: int = 0
    skills: tuple[str, ...] = ()
    language: Literal["en", "zh"] = "en"  # of the views; the other fields keep the words of code
    translations: tuple[Translation, ...] = ()


class Report(Model):
    schema_version: Literal[1] = 1
    id: str | None = None  # its id in the history, if it was saved
    trace_id: str = ""
    question: str
    verdict: Verdict
    degraded: bool = False
    has_data: bool = True  # false if there was nothing to judge from
    simulated: bool = False
    summary: str
    scope: Scope
    onset: Instant | None = None
    suspects: tuple[Suspect, ...] = ()
    elsewhere: tuple[Suspect, ...] = ()
    episodes: tuple[Episode, ...] = ()
    coverage: tuple[Coverage, ...] = ()
    impact: tuple[Statement, ...] = ()
    timeline: tuple[Moment, ...] = ()
    alerts: tuple[Alert, ...] = ()  # those that were given, and those that fired in the window
    evidence: tuple[Evidence, ...] = ()
    inferences: tuple[Statement, ...] = ()  # reasoned from the evidence, not measured
    notes: tuple[Note, ...] = ()
    ruled_out: tuple[Statement, ...] = ()
    actions: tuple[Action, ...] = ()
    runbooks: tuple[RunbookSection, ...] = ()
    similar: tuple[PastIncident, ...] = ()
    gaps: tuple[Gap, ...] = ()
    tasks: tuple[TaskRecord, ...] = ()
    repairs: tuple[str, ...] = ()  # what was removed from a model's plan, such as unknown agents
    model: ModelUse | None = None
    usage: Usage = Usage()


class DryRun(Model):
    """What an investigation would do."""

    schema_version: Literal[1] = 1
    question: str
    scope: Scope
    tasks: tuple[TaskRecord, ...]
    follow_ups: int = 0  # how many tasks a model may add, once it has seen the sweeps
    repairs: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()


@dataclass(frozen=True, slots=True)
class DiagnosedFindings:
    """All that is known once the diagnosis is made. The summary and the report come from it."""

    question: str
    scope: Scope
    diagnosis: Diagnosis
    evidence: tuple[Evidence, ...]  # the facts that bear on the question, numbered E1, E2, …
    notes: tuple[Note, ...]
    services_judged: int
    callees: tuple[str, ...]  # the services that the first suspect calls
    gaps: tuple[Gap, ...]
    tasks: tuple[TaskRecord, ...]
    degraded: bool  # whether data is missing; a model's failure does not count here
    has_data: bool
    alerts: tuple[PlacedAlert, ...] = ()
    calls: tuple[Call, ...] = ()
    task_ids: Mapping[str, str] = field(default_factory=dict)  # E1 → the id that its task gave it

    @property
    def verdict(self) -> Verdict:
        return self.diagnosis.verdict

    @property
    def onset(self) -> float | None:
        return self.diagnosis.onset

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        return self.diagnosis.suspects

    @property
    def culprit(self) -> Suspect | None:
        """The first suspect, if there is one."""
        return self.suspects[0] if self.suspects else None

    @property
    def leading_alerts(self) -> list[PlacedAlert]:
        return [alert for alert in self.alerts if alert.leads]

    @property
    def alerts_in_question(self) -> list[PlacedAlert]:
        """The alerts that were given, then the new ones on the first suspect or its victims."""
        hurt = {name for s in self.suspects[:1] for name in (s.who, *s.affects)}
        cited = {f.threshold.alert for s in self.suspects for f in self.cited(s) if f.threshold}
        found = (
            placed
            for placed in self.alerts
            if not (placed.leads or placed.alert.is_heartbeat)
            if placed.alert.started > self.scope.baseline_start
            if placed.alert.name in cited or not hurt.isdisjoint(placed.services)
        )
        first = {suspect.who for suspect in self.suspects[:1]}
        return [*self.leading_alerts, *sorted(found, key=lambda p: first.isdisjoint(p.services))]

    @property
    def failed_tasks(self) -> list[TaskRecord]:
        return [task for task in self.tasks if task.sweeps and task.status is not TaskStatus.OK]

    @property
    def all_failed(self) -> bool:
        return len(self.failed_tasks) == sum(task.sweeps for task in self.tasks)

    def facts(self, service: str, *signals: Signal) -> list[Evidence]:
        own = (fact for fact in self.evidence if fact.service == service)
        return [fact for fact in own if fact.signal in signals and fact.subtype not in DETAILS]

    def cited(self, suspect: Suspect) -> list[Evidence]:
        by_id = {fact.id: fact for fact in self.evidence}
        return [by_id[id_] for id_ in suspect.evidence]


@dataclass(frozen=True, slots=True)
class Summary:
    """The sentences that are written about a diagnosis, by rules or by a model."""

    conclusion: str
    inferences: tuple[Statement, ...]
    ruled_out: tuple[Statement, ...]
    actions: tuple[Action, ...]
    models_conclusion: Statement | None = None
    second_opinion: Statement | None = None
    hypotheses: tuple[Hypothesis, ...] = ()
    language: Literal["en", "zh"] = "en"
    translations: tuple[Translation, ...] = ()
    gaps: tuple[Gap, ...] = ()
