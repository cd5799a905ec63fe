"""The one document that every output format is a view of."""

from enum import StrEnum
from typing import Literal

from opsagent.domain.alerts import Alert
from opsagent.domain.diagnosis import Coverage, Episode, Suspect, Verdict
from opsagent.domain.evidence import Evidence, Gap, Note, Statement
from opsagent.domain.knowledge import PastIncident, RunbookSection
from opsagent.domain.model import Model
from opsagent.domain.plan import TaskRecord
from opsagent.domain.scope import Scope
from opsagent.util.units import Instant


class Urgency(StrEnum):
    NOW = "now"
    NEXT = "next"
    LATER = "later"


class Action(Statement):
    urgency: Urgency


class Moment(Statement):
    time: Instant
    alert: str | None = None  # its name, where the moment is an alert's


class Usage(Model):
    queries: int = 0
    model_calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0


class ModelUse(Model):
    name: str
    conclusion: Statement | None = None  # where the summary is the model's
    second_opinion: Statement | None = None
    dropped_sentences: int = 0  # they failed the check against the evidence
    skills: tuple[str, ...] = ()


class Report(Model):
    schema_version: Literal[1] = 1
    id: str | None = None  # in the history, where it was saved
    trace_id: str = ""
    question: str
    verdict: Verdict
    degraded: bool = False
    has_data: bool = True  # false where there was nothing to judge from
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
    alerts: tuple[Alert, ...] = ()  # those that were handed in, and those that fired in the window
    evidence: tuple[Evidence, ...] = ()
    inferences: tuple[Statement, ...] = ()  # reasoned from the evidence, not measured
    notes: tuple[Note, ...] = ()
    ruled_out: tuple[Statement, ...] = ()
    actions: tuple[Action, ...] = ()
    runbooks: tuple[RunbookSection, ...] = ()
    similar: tuple[PastIncident, ...] = ()
    gaps: tuple[Gap, ...] = ()
    tasks: tuple[TaskRecord, ...] = ()
    repairs: tuple[str, ...] = ()
    model: ModelUse | None = None
    usage: Usage = Usage()


class DryRun(Model):
    """What an investigation would do."""

    schema_version: Literal[1] = 1
    question: str
    scope: Scope
    tasks: tuple[TaskRecord, ...]
    repairs: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
