"""The plan that needs no model: every available worker sweeps, then the report is written."""

from collections.abc import Iterable
from dataclasses import dataclass

from opsagent.agents.base import Worker
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT, Plan, Task

REPORT_INSTRUCTION = "Lay out the diagnosis and its evidence."


@dataclass(frozen=True, slots=True)
class ProposedPlan:
    plan: Plan
    services: tuple[str, ...] = ()  # read into the question by a model, where rules found none
    gaps: tuple[Gap, ...] = ()


def rule_plan(workers: Iterable[Worker]) -> Plan:
    sweeps = [
        Task(id=f"task-{number}", agent=worker.id, instruction=worker.description)
        for number, worker in enumerate(workers, 1)
    ]
    report = Task(
        id=f"task-{len(sweeps) + 1}",
        agent=REPORT_AGENT,
        instruction=REPORT_INSTRUCTION,
        depends_on=tuple(task.id for task in sweeps),
    )
    return Plan(tasks=(*sweeps, report))
