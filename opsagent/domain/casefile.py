"""All that is known once the diagnosis is made, and what the supervisor says about it."""

from dataclasses import dataclass

from opsagent.domain.alerts import PlacedAlert
from opsagent.domain.diagnosis import Diagnosis, Suspect
from opsagent.domain.evidence import Evidence, Gap, Note, Statement
from opsagent.domain.plan import TaskRecord, TaskStatus
from opsagent.domain.report import Action
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal


@dataclass(frozen=True, slots=True)
class DiagnosedFindings:
    question: str
    scope: Scope
    diagnosis: Diagnosis
    evidence: tuple[Evidence, ...]  # what bears on the question, under its short ids
    notes: tuple[Note, ...]
    services_judged: int
    callees: tuple[str, ...]  # of the first suspect
    gaps: tuple[Gap, ...]
    tasks: tuple[TaskRecord, ...]
    degraded: bool  # by missing data, not by the model
    has_data: bool
    alerts: tuple[PlacedAlert, ...] = ()

    @property
    def culprit(self) -> Suspect | None:
        return self.diagnosis.suspects[0] if self.diagnosis.suspects else None

    @property
    def leading_alerts(self) -> list[PlacedAlert]:
        return [one for one in self.alerts if one.leads]

    @property
    def failed_tasks(self) -> list[TaskRecord]:
        return [task for task in self.tasks if task.sweeps and task.status is not TaskStatus.OK]

    @property
    def all_failed(self) -> bool:
        return len(self.failed_tasks) == sum(task.sweeps for task in self.tasks)

    def facts(self, service: str, *signals: Signal) -> list[Evidence]:
        return [f for f in self.evidence if f.service == service and f.signal in signals]

    def cited(self, suspect: Suspect) -> list[Evidence]:
        by_id = {fact.id: fact for fact in self.evidence}
        return [by_id[id_] for id_ in suspect.evidence]


@dataclass(frozen=True, slots=True)
class Summary:
    conclusion: str
    inferences: tuple[Statement, ...]
    ruled_out: tuple[Statement, ...]
    actions: tuple[Action, ...]
    models_conclusion: Statement | None = None
    second_opinion: Statement | None = None
    gaps: tuple[Gap, ...] = ()
