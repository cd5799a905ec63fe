"""Plans the sweeps, validates a model's follow-ups, and applies a person's edits to the plan."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from opsagent.agents.base import Worker
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT, Plan, Task, TaskRecord, TaskStatus
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.errors import UsageError
from opsagent.util.text import one_line
from opsagent.util.units import listed

MAX_FOLLOW_UPS = 2  # each sends its prompt twice, which is about 10 KB on the demo

_REPORT_INSTRUCTION = "Lay out the diagnosis and its evidence."
_DROPPED = "Dropped in review."


def rule_plan(workers: Iterable[Worker]) -> Plan:
    """Plan one sweep for each worker, and then the report."""
    sweeps = [
        Task(id=f"task-{number}", agent=worker.id, instruction=worker.description)
        for number, worker in enumerate(workers, 1)
    ]
    report = Task(
        id=f"task-{len(sweeps) + 1}",
        agent=REPORT_AGENT,
        instruction=_REPORT_INSTRUCTION,
        depends_on=tuple(task.id for task in sweeps),
    )
    return Plan(tasks=(*sweeps, report))


def validate(follow_ups: Sequence[Task], sweeps: Sequence[Task]) -> Plan:
    """Return the follow-ups that may run, and a repair for each of the others.

    Each waits for every sweep and for nothing else, so the plan always ends.
    """
    agents, needs = {task.agent for task in sweeps}, tuple(task.id for task in sweeps)
    jobs: dict[tuple[str, str], Task] = {}
    repairs = []
    for task in follow_ups:
        if task.agent not in agents:
            repairs.append(f"Dropped {task.id!r}: no agent {task.agent!r} is available.")
        elif (job := (task.agent, task.instruction.casefold())) in jobs:
            repairs.append(f"Dropped {task.id!r}: it repeats an earlier task.")
        else:
            jobs[job] = task.model_copy(update={"depends_on": needs, "sweeps": False})
    kept = list(jobs.values())
    while len(kept) > MAX_FOLLOW_UPS:
        load = Counter(task.agent for task in kept)  # the busiest agent gives up its last task
        kept.remove(extra := max(reversed(kept), key=lambda task: load[task.agent]))
        repairs.append(f"Dropped {extra.id!r}: at most {MAX_FOLLOW_UPS} tasks may follow up.")
    return Plan(tasks=tuple(kept), repairs=tuple(repairs))


@dataclass(frozen=True, slots=True)
class ProposedPlan:
    """A validated plan, and the tasks that a person dropped from it in --review."""

    whole: Plan
    services: tuple[str, ...] = ()  # that a model read into the question, where rules found none
    gaps: tuple[Gap, ...] = ()  # that arose in planning
    dropped_ids: frozenset[str] = frozenset()

    def with_follow_ups(self, proposed: Sequence[Task]) -> "ProposedPlan":
        """Add a model's tasks before the report. An agent that was dropped gets none."""
        added, (*sweeps, report) = validate(proposed, self.plan.sweeps), self.whole.tasks
        needs = tuple(task.id for task in (*sweeps, *added.tasks))
        tasks = (*sweeps, *added.tasks, report.model_copy(update={"depends_on": needs}))
        return replace(self, whole=Plan(tasks=tasks, repairs=added.repairs))

    def dropping(self, name: str) -> "ProposedPlan":
        fewer = replace(self, dropped_ids=self.dropped_ids | self._task_ids(name))
        if not fewer.plan.investigating:
            raise UsageError("That would leave no task to investigate.", "Keep one, or quit.")
        return fewer

    def keeping(self, name: str) -> "ProposedPlan":
        wanted = self._task_ids(name)
        agents = {task.agent for task in self.whole.tasks if task.id in wanted}
        sweeps = {task.id for task in self.whole.tasks if task.sweeps and task.agent in agents}
        return replace(self, dropped_ids=self.dropped_ids - wanted - sweeps)

    def without_agents(self, agents: Collection[str]) -> "ProposedPlan":
        ids = frozenset(task.id for task in self.whole.investigating if task.agent in agents)
        return replace(self, dropped_ids=ids)

    @property
    def dropped_agents(self) -> list[str]:
        return [t.agent for t in self.whole.investigating if t.sweeps and t.id in self.dropped_ids]

    @property
    def plan(self) -> Plan:
        """The plan without the dropped tasks. Dropping a sweep drops its agent's follow-ups too."""
        dropped = self.dropped_agents
        kept = [
            t for t in self.whole.tasks if t.id not in self.dropped_ids and t.agent not in dropped
        ]
        ids = {task.id for task in kept}

        def without_dropped_needs(task: Task) -> Task:
            needs = tuple(need for need in task.depends_on if need in ids)
            return task.model_copy(update={"depends_on": needs})

        return self.whole.model_copy(update={"tasks": tuple(map(without_dropped_needs, kept))})

    @property
    def dropped_gaps(self) -> tuple[Gap, ...]:
        """A gap for each dropped agent. Like a source that was not given, it degrades nothing."""
        return tuple(
            Gap(text=f"{agent} was dropped in review, so what it reads was not looked at.")
            for agent in self.dropped_agents
        )

    def explain_dropped(self, findings: DiagnosedFindings, summary: Summary) -> Summary:
        """If there is no data because agents were dropped, make the summary say so."""
        if findings.has_data or findings.failed_tasks or not (dropped := self.dropped_agents):
            return summary
        again = Action(text=f"Ask again, and keep {listed(dropped)}.", urgency=Urgency.NOW)
        conclusion = "Nothing to judge from: the tasks that were kept found no data."
        return replace(summary, conclusion=conclusion, actions=(again,))

    def with_dropped(self, records: Collection[TaskRecord]) -> tuple[TaskRecord, ...]:
        """Return the records in the plan's order, with a skipped one for each dropped task."""
        by_id = {record.id: record for record in records}
        return tuple(
            by_id.get(task.id) or TaskRecord.of(task, TaskStatus.SKIPPED, _DROPPED)
            for task in self.whole.tasks
        )

    def _task_ids(self, name: str) -> frozenset[str]:
        """Return the ids of the tasks with this id or agent, which may be short: `2`, `log`."""
        name = name.casefold()
        by_id = [t for t in self.whole.tasks if t.id.casefold() in (name, f"task-{name}")]
        agents = (name, f"{name}-agent", f"{name.removesuffix('s')}-agent")
        tasks = by_id or [task for task in self.whole.tasks if task.agent in agents]
        if not tasks or tasks[0].agent == REPORT_AGENT:
            known = ", ".join(task.id for task in self.whole.investigating)
            raise UsageError(
                f"No investigating task is called {one_line(name, 60)!r}.", f"Try: {known}."
            )
        return frozenset(task.id for task in tasks)
