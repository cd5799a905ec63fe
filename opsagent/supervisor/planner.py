"""Makes the plan by rules, validates any plan, and applies a person's edits to it."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import count

from opsagent.agents.base import Worker
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT, Plan, Task, TaskRecord, TaskStatus
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.errors import PlanError, UsageError
from opsagent.util.text import one_line
from opsagent.util.units import listed

REPORT_INSTRUCTION = "Lay out the diagnosis and its evidence."

MAX_TASKS = 4  # or one for each agent, if there are more agents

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
        instruction=REPORT_INSTRUCTION,
        depends_on=tuple(task.id for task in sweeps),
    )
    return Plan(tasks=(*sweeps, report))


def validate(plan: Plan, agents: Collection[str]) -> Plan:
    """Repair a plan where that is possible, noting each repair, and otherwise raise `PlanError`.

    An empty plan stays empty. Any other ends in one report task that depends on all the rest.
    """
    if not plan.tasks:
        return plan
    repair = _PlanRepair(plan)
    repair.admit(agents)
    repair.cut_dangling_dependencies()
    repair.drop_orphans()
    repair.refuse_cycles()
    repair.cap(max(MAX_TASKS, len(agents)))
    if not repair.tasks:
        raise PlanError("The plan has no task that an available agent can run.")
    report = repair.closing_report()
    return Plan(tasks=(*repair.tasks.values(), report), repairs=(*plan.repairs, *repair.repairs))


class _PlanRepair:
    """A plan while it is being repaired."""

    def __init__(self, plan: Plan) -> None:
        self._proposed = plan.tasks
        self._ids = {task.id for task in plan.tasks}
        self._report: Task | None = None
        self.tasks: dict[str, Task] = {}  # all but the report
        self.repairs: list[str] = []

    def _note_drop(self, task: Task, reason: str) -> None:
        self.repairs.append(f"Dropped {task.id!r}: {reason}.")

    def admit(self, agents: Collection[str]) -> None:
        """Keep the tasks that have their own id, an available agent, and work of their own."""
        ids, jobs = set(), set()
        for task in self._proposed:
            job = (
                task.agent,
                task.instruction.strip().casefold(),
                frozenset(self._ids.intersection(task.depends_on)),
            )
            if not task.id.strip() or task.id in ids:
                self._note_drop(task, "its id is blank or already taken")
            elif task.agent == REPORT_AGENT and not self._report:
                self._report = task
            elif task.agent == REPORT_AGENT or job in jobs:
                self._note_drop(task, "it repeats an earlier task")
            elif task.agent not in agents:
                self._note_drop(task, f"no agent {task.agent!r} is available")
            else:
                self.tasks[task.id] = task
                jobs.add(job)
            ids.add(task.id)

    def cut_dangling_dependencies(self) -> None:
        for task in list(self.tasks.values()):
            real = tuple(dict.fromkeys(need for need in task.depends_on if need in self._ids))
            if real != task.depends_on:
                self.repairs.append(f"Cut dangling or repeated dependencies of {task.id!r}.")
                self.tasks[task.id] = task.model_copy(update={"depends_on": real})

    def drop_orphans(self) -> None:
        report = {self._report.id} if self._report else set()
        while orphans := [
            task for task in self.tasks.values() if set(task.depends_on) - {*self.tasks, *report}
        ]:
            for task in orphans:
                self._note_drop(self.tasks.pop(task.id), "it depends on a dropped task")

    def refuse_cycles(self) -> None:
        graph = {task.id: task.depends_on for task in self.tasks.values()}
        if self._report:
            graph[self._report.id] = tuple(self.tasks)
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = " → ".join(map(repr, error.args[1]))
            raise PlanError(f"The plan's tasks wait for each other: {cycle}.") from None

    def cap(self, limit: int) -> None:
        while len(self.tasks) > limit:
            needed = {need for task in self.tasks.values() for need in task.depends_on}
            load = Counter(task.agent for task in self.tasks.values())
            leaves = [task for task in reversed(self.tasks.values()) if task.id not in needed]
            # The busiest agent gives one up, so that no agent loses its only task.
            extra = max(leaves, key=lambda task: load[task.agent])
            self._note_drop(self.tasks.pop(extra.id), f"at most {limit} tasks may investigate")

    def closing_report(self) -> Task:
        if not (report := self._report):
            free = next(id_ for n in count(1) if (id_ := f"task-{n}") not in self.tasks)
            self.repairs.append(f"Added the missing report task, {free!r}.")
            report = Task(id=free, agent=REPORT_AGENT, instruction=REPORT_INSTRUCTION)
        elif sorted(report.depends_on) != sorted(self.tasks):
            self.repairs.append(f"Made {report.id!r} depend on every investigating task.")
        return report.model_copy(update={"depends_on": tuple(self.tasks)})


@dataclass(frozen=True, slots=True)
class ProposedPlan:
    """A validated plan, and the tasks that a person dropped from it in --review."""

    whole: Plan
    services: tuple[str, ...] = ()  # that a model read into the question, where rules found none
    gaps: tuple[Gap, ...] = ()  # that arose in planning
    dropped_ids: frozenset[str] = frozenset()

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
