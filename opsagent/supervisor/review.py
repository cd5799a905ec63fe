"""A validated plan, less the tasks that a person drops before it runs."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT, Plan, Task, TaskRecord, TaskStatus
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.errors import UsageError
from opsagent.util.text import one_line
from opsagent.util.units import listed

_DROPPED = "Dropped in review."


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
