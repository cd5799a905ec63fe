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

MIN_CAP = 4

_DROPPED = "Dropped in review."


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


def validate(plan: Plan, agents: Collection[str]) -> Plan:
    """An empty plan stays empty. Any other ends in one report task that depends on the rest."""
    if not plan.tasks:
        return plan
    draft = _PlanRepair(plan)
    draft.admit(agents)
    draft.cut_dangling_dependencies()
    draft.drop_orphans()
    draft.refuse_cycles()
    draft.cap(max(MIN_CAP, len(agents)))
    if not draft.tasks:
        raise PlanError("The plan has no task that an available agent can run.")
    report = draft.closing_report()
    return Plan(tasks=(*draft.tasks.values(), report), repairs=(*plan.repairs, *draft.repairs))


class _PlanRepair:
    def __init__(self, plan: Plan) -> None:
        self._proposed = plan.tasks
        self._ids = {task.id for task in plan.tasks}
        self._report: Task | None = None
        self.tasks: dict[str, Task] = {}  # the investigating ones
        self.repairs: list[str] = []

    def _note_drop(self, task: Task, reason: str) -> None:
        self.repairs.append(f"Dropped {task.id!r}: {reason}.")

    def admit(self, agents: Collection[str]) -> None:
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

    def cap(self, most: int) -> None:
        while len(self.tasks) > most:
            needed = {need for task in self.tasks.values() for need in task.depends_on}
            load = Counter(task.agent for task in self.tasks.values())
            leaves = [task for task in reversed(self.tasks.values()) if task.id not in needed]
            # The busiest agent gives one up, so that no agent loses its only task.
            extra = max(leaves, key=lambda task: load[task.agent])
            self._note_drop(self.tasks.pop(extra.id), f"at most {most} tasks may investigate")

    def closing_report(self) -> Task:
        if not (report := self._report):
            free = next(id_ for n in count(1) if (id_ := f"task-{n}") not in self.tasks)
            self.repairs.append(f"Added the missing report task, {free!r}.")
            report = Task(id=free, agent=REPORT_AGENT, instruction=REPORT_INSTRUCTION)
        elif sorted(report.depends_on) != sorted(self.tasks):
            self.repairs.append(f"Made {report.id!r} depend on every investigating task.")
        return report.model_copy(update={"depends_on": tuple(self.tasks)})


@dataclass(frozen=True, slots=True)
class Selection:
    whole: Plan
    unwanted: frozenset[str] = frozenset()

    def dropping(self, name: str) -> "Selection":
        fewer = replace(self, unwanted=self.unwanted | self._named(name))
        if not fewer.plan.investigating:
            raise UsageError("That would leave no task to investigate.", "Keep one, or quit.")
        return fewer

    def keeping(self, name: str) -> "Selection":
        wanted = self._named(name)
        agents = {task.agent for task in self.whole.tasks if task.id in wanted}
        sweeps = {task.id for task in self.whole.tasks if task.sweeps and task.agent in agents}
        return replace(self, unwanted=self.unwanted - wanted - sweeps)

    def without_agents(self, agents: Collection[str]) -> "Selection":
        ids = frozenset(task.id for task in self.whole.investigating if task.agent in agents)
        return replace(self, unwanted=ids)

    @property
    def dropped_agents(self) -> list[str]:
        return [t.agent for t in self.whole.investigating if t.sweeps and t.id in self.unwanted]

    @property
    def plan(self) -> Plan:
        """A follow-up goes with its agent's sweep; other tasks only stop waiting."""
        idle = self.dropped_agents
        kept = [t for t in self.whole.tasks if t.id not in self.unwanted and t.agent not in idle]
        ids = {task.id for task in kept}

        def freed(task: Task) -> Task:
            needs = tuple(need for need in task.depends_on if need in ids)
            return task.model_copy(update={"depends_on": needs})

        return self.whole.model_copy(update={"tasks": tuple(map(freed, kept))})

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """Like a source that was not given, it degrades nothing."""
        return tuple(
            Gap(text=f"{agent} was dropped in review, so what it reads was not looked at.")
            for agent in self.dropped_agents
        )

    def accounting_for(self, case: DiagnosedFindings, summary: Summary) -> Summary:
        """No data is no surprise where those who would have read it were dropped."""
        if case.has_data or case.failed_tasks or not (idle := self.dropped_agents):
            return summary
        again = Action(text=f"Ask again, and keep {listed(idle)}.", urgency=Urgency.NOW)
        conclusion = "Nothing to judge from: the tasks that were kept found no data."
        return replace(summary, conclusion=conclusion, actions=(again,))

    def with_dropped(self, records: Collection[TaskRecord]) -> tuple[TaskRecord, ...]:
        by_id = {record.id: record for record in records}
        return tuple(
            by_id.get(task.id) or TaskRecord.of(task, TaskStatus.SKIPPED, _DROPPED)
            for task in self.whole.tasks
        )

    def _named(self, name: str) -> frozenset[str]:
        """By its id or its agent, either of which may be cut short: `2`, `log`."""
        name = name.casefold()
        by_id = [t for t in self.whole.tasks if t.id.casefold() in (name, f"task-{name}")]
        agents = (name, f"{name}-agent", f"{name.removesuffix('s')}-agent")
        found = by_id or [task for task in self.whole.tasks if task.agent in agents]
        if not found or found[0].agent == REPORT_AGENT:
            known = ", ".join(task.id for task in self.whole.investigating)
            raise UsageError(
                f"No investigating task is called {one_line(name, 60)!r}.", f"Try: {known}."
            )
        return frozenset(task.id for task in found)
