"""question → scope → plan → validate → schedule → diagnose → sum up → report."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from opsagent.agents.registry import Registry
from opsagent.agents.report import write_report
from opsagent.domain.context import Context
from opsagent.domain.deadline import Deadline
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.events import Event, Listener, QuerySent
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import Plan, Status, TaskRecord
from opsagent.domain.report import DryRun, Report, Usage
from opsagent.sources.protocols import Sources
from opsagent.supervisor.casefile import assemble
from opsagent.supervisor.planner import rule_plan
from opsagent.supervisor.scheduler import Scheduler
from opsagent.supervisor.scope import Request, Scoped, find_scope
from opsagent.supervisor.synthesis import sum_up
from opsagent.supervisor.validator import validate

# Listing names is quick on a working server, and a dead one must not use up the tasks' time.
_MOST_SCOPING_SECONDS = 10.0
_OUT_OF_SCOPE = (
    "That does not look like a question about running services; "
    'name a service or a symptom, as in "why is checkout slow?".'
)


@dataclass(frozen=True)
class Supervisor:
    sources: Sources
    registry: Registry
    aliases: Mapping[str, str]
    timeout: float
    mask: Callable[[str], str]

    def dry_run(self, request: Request) -> DryRun:
        scoped = self._scope(request, lambda event: None)
        plan = self._plan(scoped)
        return DryRun(
            question=self.mask(request.question),
            scope=scoped.scope,
            tasks=tuple(TaskRecord.of(task, Status.PLANNED) for task in plan.tasks),
            repairs=plan.repairs,
            gaps=scoped.gaps,
        )

    def investigate(self, request: Request, listener: Listener = lambda event: None) -> Report:
        started, events = time.monotonic(), list[Event]()

        def emit(event: Event) -> None:
            events.append(event)
            listener(event)

        question = self.mask(request.question)
        scoped = self._scope(request, emit)
        plan = self._plan(scoped)
        if plan.tasks:
            report = self._run(question, scoped, plan, emit)
        else:
            verdict = Verdict.OUT_OF_SCOPE
            report = Report(
                question=question, verdict=verdict, summary=_OUT_OF_SCOPE, scope=scoped.scope
            )
        queries = sum(isinstance(event, QuerySent) for event in events)
        usage = Usage(queries=queries, seconds=round(time.monotonic() - started, 3))
        return report.model_copy(update={"usage": usage, "simulated": self.sources.simulated})

    def _scope(self, request: Request, emit: Listener) -> Scoped:
        deadline = Deadline(min(_MOST_SCOPING_SECONDS, self.timeout / 2))
        context = Context("scope", deadline, emit, self.mask)
        scoped = find_scope(request, self.sources, self.aliases, context)
        absent = (Gap(text=reason) for reason in self.registry.unavailable.values())
        return replace(scoped, gaps=(*scoped.gaps, *absent, *self.sources.notes))

    def _plan(self, scoped: Scoped) -> Plan:
        plan = rule_plan(self.registry.available.values()) if scoped.operational else Plan()
        return validate(plan, self.registry.available)

    def _run(self, question: str, scoped: Scoped, plan: Plan, emit: Listener) -> Report:
        scheduler = Scheduler(self.registry.available, self.timeout, emit, self.mask)
        outcomes = scheduler.run(plan, scoped.scope)
        started = time.monotonic()
        case = assemble(question, scoped.scope, outcomes, self.sources.calls, scoped.gaps)
        report = write_report(case, sum_up(case))
        closing = TaskRecord.of(plan.tasks[-1], Status.OK, seconds=time.monotonic() - started)
        return report.model_copy(update={"tasks": (*case.tasks, closing), "repairs": plan.repairs})
