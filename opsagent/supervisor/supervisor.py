"""Runs an investigation: scope, plan, sweep, diagnose, sum up and report."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from opsagent.agents.registry import Registry
from opsagent.analysis.thresholds import RELATED_SECONDS
from opsagent.domain.diagnosis import Tolerances, Verdict
from opsagent.domain.events import (
    Begun,
    Context,
    Event,
    Listener,
    ModelCalled,
    Planned,
    Queried,
    RunEnded,
    RunStarted,
    SentenceDropped,
    SkillsGiven,
    TaskEnded,
    TaskStarted,
    Waited,
)
from opsagent.domain.evidence import Call, Gap
from opsagent.domain.plan import REPORT_AGENT, Plan, TaskRecord, TaskStatus
from opsagent.domain.report import DiagnosedFindings, DryRun, ModelUse, Report, Usage
from opsagent.errors import UsageError
from opsagent.report.builder import write_report
from opsagent.report.summary import sum_up
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.location import RecordedRun
from opsagent.supervisor.changes import (
    asks_since_deploy,
    since_latest_release,
    with_earlier_changes,
)
from opsagent.supervisor.findings import assemble, inputs_of, nearest_namesakes, placed, plainly
from opsagent.supervisor.planner import ProposedPlan, Selection, rule_plan, validate
from opsagent.supervisor.scheduler import Scheduler, TaskOutcome
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS, Request, Scoped, find_scope
from opsagent.timeparse.grammar import AskedTime
from opsagent.util.concurrency import Deadline, trace_context
from opsagent.util.units import HOUR, Span

if TYPE_CHECKING:
    from opsagent.supervisor.llm_steps import LlmSteps

_OUT_OF_SCOPE = (
    "That does not look like a question about running services; "
    'name a service or a symptom, as in "why is checkout slow?".'
)


class RunTracker:
    def __init__(self, question: str, listener: Listener) -> None:
        self._started = time.monotonic()
        self._trace_id = trace_context().question or secrets.token_hex(16)
        self._listener = listener
        self._events: list[Event] = []
        self._offsets: dict[str, float] = {}
        self(RunStarted(self._trace_id, question))

    def __call__(self, event: Event) -> None:
        if isinstance(event, TaskStarted):  # one that is run again keeps its first record
            self._offsets.setdefault(event.task.id, self._usage().seconds)
        elif isinstance(event, TaskEnded):
            event = TaskEnded(self._with_offset(event.record))
        self._events.append(event)
        self._listener(replace(event, in_run=True) if isinstance(event, Begun) else event)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While a person is waited for, which is not the run's time."""
        started, goes_on = time.monotonic(), False
        try:
            yield
            goes_on = True
        finally:
            self(Waited(time.monotonic() - started, goes_on))

    def close(self, report: Report) -> Report:
        events = list(self._events)
        calls = [event for event in events if isinstance(event, ModelCalled)]
        usage = self._usage()
        skills = {name for e in events if isinstance(e, SkillsGiven) for name in e.skills}
        answered = any(not call.error for call in calls)
        model = report.model and report.model.model_copy(
            update={
                "dropped_sentences": sum(isinstance(event, SentenceDropped) for event in events),
                "skills": tuple(sorted(skills)) if answered else (),
            }
        )
        self(RunEnded(report.verdict, report.degraded, usage.seconds))
        tasks = self._in_time(report.tasks)
        return report.model_copy(
            update={"trace_id": self._trace_id, "usage": usage, "model": model, "tasks": tasks}
        )

    def _usage(self) -> Usage:
        return usage_of(list(self._events), time.monotonic() - self._started)

    def _with_offset(self, record: TaskRecord, otherwise: float | None = None) -> TaskRecord:
        return record.model_copy(update={"offset_seconds": self._offsets.get(record.id, otherwise)})

    def _in_time(self, records: Sequence[TaskRecord]) -> tuple[TaskRecord, ...]:
        """The report's task is not scheduled. It begins as the last of the others ends."""
        ends = [self._offsets[one.id] + one.seconds for one in records if one.id in self._offsets]
        last = round(max(ends, default=0.0), 3)
        return tuple(
            self._with_offset(one, last if one.agent == REPORT_AGENT else None) for one in records
        )


def usage_of(events: list[Event], seconds: float) -> Usage:
    calls = [event for event in events if isinstance(event, ModelCalled)]
    waited = sum(event.seconds for event in events if isinstance(event, Waited))
    return Usage(
        queries=sum(isinstance(event, Queried) for event in events),
        model_calls=len(calls),
        prompt_tokens=sum(call.prompt_tokens for call in calls),
        completion_tokens=sum(call.completion_tokens for call in calls),
        seconds=round(seconds - waited, 3),
    )


@dataclass(frozen=True, slots=True)
class _Prepared:
    request: Request
    question: str
    scoped: Scoped
    proposed: ProposedPlan
    counsel: "LlmSteps | None"
    ledger: RunTracker
    selection: Selection

    @property
    def gaps(self) -> tuple[Gap, ...]:
        unread_skills = self.counsel.skills.gaps if self.counsel else ()
        return (*self.proposed.gaps, *self.selection.gaps, *self.scoped.gaps, *unread_skills)


@dataclass(frozen=True)
class Supervisor:
    sources: Sources
    registry: Registry
    aliases: Mapping[str, str]
    timeout: float
    mask: Callable[[str], str]
    # Where a model is named: makes its counsel for one question.
    engage: "Callable[[str, Scoped, Listener], LlmSteps] | None" = None
    declared_calls: Mapping[str, Sequence[str]] = field(default_factory=dict)
    record: Callable[[RecordedRun], None] | None = None
    tolerances: Tolerances = field(default_factory=Tolerances)
    cancel: Deadline | None = None  # for a run in a thread, which Ctrl-C does not reach
    review: Callable[[DryRun, Selection], Selection] | None = None  # waits for a person

    def dry_run(self, request: Request, listener: Listener = lambda event: None) -> DryRun:
        return self._as_planned(self._prepare(request, listener))

    def investigate(self, request: Request, listener: Listener = lambda event: None) -> Report:
        with Deadline.all_within(self.cancel):
            run = self._prepare(request, listener)
            if self.review and run.proposed.plan.tasks:
                with run.ledger.paused():
                    run = replace(run, selection=self.review(self._as_planned(run), run.selection))
            report = self._carry_out(run) if run.proposed.plan.tasks else _turned_away(run)
        report = placed(report, self.sources.places())
        return run.ledger.close(report.model_copy(update={"simulated": self.sources.simulated}))

    def _prepare(self, request: Request, listener: Listener) -> _Prepared:
        self._need_an_agent()
        question = self.mask(request.question)
        ledger = RunTracker(question, listener)
        if asks_since_deploy(request):
            request = replace(request, when=self._since_deploy(request, ledger))
        scoped = self._scope(request, ledger)
        counsel = self.engage(question, scoped, ledger) if self.engage else None
        proposed = counsel.plan(self.registry) if counsel else self._plan_by_rules(scoped, ledger)
        if proposed.plan.tasks and scoped.unreadable_time:
            raise scoped.unreadable_time
        return _Prepared(
            request, question, scoped, proposed, counsel, ledger, Selection(proposed.plan)
        )

    def _as_planned(self, run: _Prepared) -> DryRun:
        plan, scope = run.proposed.plan, run.scoped.scope
        return DryRun(
            question=run.question,
            scope=plainly(scope.also_about(run.proposed.services), self.sources.places()),
            tasks=tuple(TaskRecord.of(task, TaskStatus.PLANNED) for task in plan.tasks),
            repairs=plan.repairs,
            gaps=run.gaps,
        )

    def _need_an_agent(self) -> None:
        if not self.registry.available:
            why = [gap.text for gap in (*self.sources.notes, *self.registry.gaps)]
            raise UsageError(
                self.mask(" ".join(["No agent can run.", *why])),
                "See `opsagent agents`. A plugin's file is loaded only with --plugin.",
            )

    def _scope(self, request: Request, emit: Listener) -> Scoped:
        deadline = Deadline(min(MAX_SCOPING_SECONDS, self.timeout / 2))
        context = Context("scope", deadline, emit, self.mask)
        scoped = find_scope(request, self.sources, self.aliases, context)
        return replace(scoped, gaps=(*scoped.gaps, *self.registry.gaps, *self.sources.notes))

    def _since_deploy(self, request: Request, emit: Listener) -> AskedTime:
        end = min(request.now, self.sources.extent.end) if self.sources.extent else request.now
        scoped = self._scope(replace(request, when=AskedTime(Span(end - HOUR, end), None)), emit)
        workers, names = self.registry.available, scoped.names
        # Its tasks are no part of the plan, but its queries are the run's.
        quiet = partial(_only_queries, emit)
        scheduler = Scheduler(workers, self.timeout, quiet, self.mask, names=names)
        found = since_latest_release(scoped.scope, scheduler)
        if found.window.seconds < RELATED_SECONDS:  # files may end too soon after it to tell
            return AskedTime(Span(found.window.start, request.now), None)
        return found

    def _plan_by_rules(self, scoped: Scoped, emit: Listener) -> ProposedPlan:
        raw = rule_plan(self.registry.available.values()) if scoped.operational else Plan()
        plan = validate(raw, self.registry.available)
        emit(Planned(raw, plan))
        return ProposedPlan(plan)

    def _calls(self, run: _Prepared) -> frozenset[Call]:
        names, places = run.scoped.names, self.sources.places()
        pairs = {
            Call(caller, callee)
            for name, callees in self.declared_calls.items()
            for caller in names.resolve(name) or [name]
            for other in callees
            for callee in nearest_namesakes(caller, names.resolve(other) or [other], places)
        }
        return self.sources.known_calls() | pairs

    def _tolerances(self, run: _Prepared) -> Tolerances:
        """With the services under the names that they have in this run."""
        resolve, own = run.scoped.names.resolve, self.tolerances.services
        services = {found: one for name, one in own.items() for found in resolve(name)}
        return self.tolerances.model_copy(update={"services": services})

    def _carry_out(self, run: _Prepared) -> Report:
        plan, scope, counsel = run.selection.plan, run.scoped.scope, run.counsel
        dig = counsel.tool_loop() if counsel else None
        workers, calls, names = self.registry.available, self._calls(run), run.scoped.names
        tolerances = self._tolerances(run)
        scheduler = Scheduler(
            workers, self.timeout, run.ledger, self.mask, dig, calls, names, tolerances
        )
        outcomes = scheduler.run(plan, scope)
        started, calls = time.monotonic(), self._calls(run)

        def diagnosed(outcomes: Sequence[TaskOutcome], gaps: Sequence[Gap]) -> DiagnosedFindings:
            places = self.sources.places()
            inputs = inputs_of(run.scoped, outcomes, calls, gaps, places, tolerances)
            return assemble(run.question, inputs, outcomes, run.proposed.services)

        case = diagnosed(outcomes, run.gaps)
        if fuller := with_earlier_changes(case, outcomes, plan, scheduler):
            outcomes = fuller
            case = diagnosed(outcomes, run.gaps)
        replayed = run.request.replayed
        if replayed and (missing := replayed.missing_from(case.gaps, self.mask)):
            case = diagnosed(outcomes, (*run.gaps, *missing))
        if self.record:
            self.record(self._as_recorded(run, case, calls))
        summary, model = run.selection.accounting_for(case, sum_up(case)), None
        if counsel:
            summary = counsel.sum_up(case, summary) if case.evidence else summary
            model = ModelUse(
                name=counsel.session.name,
                conclusion=summary.models_conclusion,
                second_opinion=summary.second_opinion,
            )
        closing = TaskRecord.of(plan.tasks[-1], TaskStatus.OK, seconds=time.monotonic() - started)
        tasks = run.selection.with_dropped((*case.tasks, closing))
        return write_report(case, summary).model_copy(
            update={"tasks": tasks, "repairs": plan.repairs, "model": model}
        )

    def _as_recorded(
        self, run: _Prepared, case: DiagnosedFindings, calls: frozenset[Call]
    ) -> RecordedRun:
        request, mask, resolve = run.request, self.mask, run.scoped.names.resolve
        narrowing = request.replayed or request
        return RecordedRun(
            question=run.question,
            now=request.now,
            time_flags=request.time_flags(mask),
            scope=run.scoped.scope,
            namespaces=tuple(map(mask, narrowing.namespaces)),
            labels=tuple(map(mask, narrowing.labels)),
            aliases={mask(alias): mask(to) for alias, to in self.aliases.items() if resolve(to)},
            calls=frozenset(Call(*map(mask, call)) for call in calls),
            degraded_by=tuple(gap.text for gap in case.gaps if gap.partial),
            alerts=run.scoped.alerts,
            service_labels=run.scoped.service_labels,
            tolerances=self._tolerances(run),
        )


def _only_queries(emit: Listener, event: Event) -> None:
    if not isinstance(event, TaskStarted | TaskEnded):
        emit(event)


def _turned_away(run: _Prepared) -> Report:
    return Report(
        question=run.question,
        verdict=Verdict.OUT_OF_SCOPE,
        summary=_OUT_OF_SCOPE,
        scope=run.scoped.scope,
        degraded=bool(run.proposed.gaps),
        gaps=run.proposed.gaps,
    )
