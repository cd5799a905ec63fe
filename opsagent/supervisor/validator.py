"""Trusts no plan. Repairs what it can, records each repair, and refuses the rest."""

from collections import Counter
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from itertools import count

from opsagent.domain.plan import REPORT_AGENT, Plan, Task
from opsagent.errors import PlanError
from opsagent.supervisor.planner import REPORT_INSTRUCTION

MIN_CAP = 4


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
