"""Runs an investigation, one method for each stage.

    question → scope → plan → sweep → diagnose → [plan → follow up → diagnose] → sum up → report

The stages in brackets need a model.

The supervisor queries no source for evidence. It sees only the question and what agents found.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING

from opsagent.agents.registry import Registry
from opsagent.domain.diagnosis import Hypothesis, Tolerances, Verdict
from opsagent.domain.events import (
    Context,
    Event,
    FoundSoFar,
    Listener,
    Planned,
    TaskEnded,
    TaskStarted,
)
from opsagent.domain.evidence import Call, Gap
from opsagent.domain.plan import Plan, TaskRecord, TaskStatus
from opsagent.domain.report import DiagnosedFindings, DryRun, Report, Summary
from opsagent.errors import NoWindowError, UsageError
from opsagent.report.builder import (
    References,
    RunDetails,
    build_report,
    out_of_scope_report,
    with_plain_names,
)
from opsagent.report.inferences import with_models_find
from opsagent.report.summary import summarise
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.location import RecordedRun
from opsagent.supervisor.case import Case
from opsagent.supervisor.changes import (
    asks_since_deploy,
    last_hour,
    mentions_deploy,
    since_latest_release,
    with_earlier_changes,
)
from opsagent.supervisor.digging import with_details
from opsagent.supervisor.findings import (
    declared_calls,
    diagnosis_inputs,
    placed_alerts,
)
from opsagent.supervisor.planner import MAX_FOLLOW_UPS, ProposedPlan, rule_plan
from opsagent.supervisor.scheduler import Scheduler, TaskOutcome
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS, Request, Scoped, find_scope
from opsagent.supervisor.tracker import RunTracker
from opsagent.util.concurrency import Deadline

if TYPE_CHECKING:
    from opsagent.supervisor.llm_steps import LlmSteps

# Shows a person the plan, and returns the one that they approve.
Review = Callable[[DryRun, ProposedPlan], ProposedPlan]


@dataclass(frozen=True)
class Supervisor:
    """Plans and runs investigations on one set of sources and agents."""

    sources: Sources
    registry: Registry
    aliases: Mapping[str, str]
    timeout: float
    mask: Callable[[str], str]
    llm_steps: "Callable[[Scoped, Listener], LlmSteps] | None" = None  # None without a model
    declared_calls: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tolerances: Tolerances = field(default_factory=Tolerances)
    record: Callable[[RecordedRun], None] | None = None

    def investigate(
        self,
        request: Request,
        listener: Listener = lambda event: None,
        *,
        references: References | None = None,
        review: Review | None = None,
        cancel: Deadline | None = None,  # for a run in a thread, which Ctrl-C does not reach
    ) -> Report:
        """Run every stage, and return the report."""
        with Deadline.all_within(cancel):
            tracker = RunTracker(self.mask(request.question), listener)
            scoped = self._scope(request, tracker)
            llm = self.llm_steps(scoped, tracker) if self.llm_steps else None
            proposed = self._plan(scoped, llm, tracker)
            if not proposed.plan.tasks:
                return self._refuse(scoped, proposed, tracker)
            if review:
                with tracker.paused():
                    proposed = review(self._dry_run(scoped, proposed, llm), proposed)
            scheduler = self._scheduler(scoped, llm, tracker)
            sweeps = replace(scheduler, on_outcomes=partial(self._announce, scoped, tracker))
            outcomes = sweeps.run(Plan(tasks=proposed.plan.sweeps), scoped.scope)
            swept_at = time.monotonic()
            case = self._diagnose(scoped, proposed, llm, scheduler, outcomes)
            if llm and case.findings.evidence:
                proposed, case = self._follow_up(scoped, proposed, llm, scheduler, case)
                swept_at = time.monotonic()
            self._record(scoped, case.findings)
            findings, summary = self._sum_up(case, proposed, llm)
        details = self._finish(findings, summary, proposed, llm, tracker, swept_at)
        places = self.sources.places()
        return build_report(findings, summary, details, places, self.mask, references)

    def dry_run(self, request: Request, listener: Listener = lambda event: None) -> DryRun:
        """Stop after the plan, and return it."""
        tracker = RunTracker(self.mask(request.question), listener)
        scoped = self._scope(request, tracker)
        llm = self.llm_steps(scoped, tracker) if self.llm_steps else None
        return self._dry_run(scoped, self._plan(scoped, llm, tracker), llm)

    def _scope(self, request: Request, emit: Listener) -> Scoped:
        """Work out which services and which window the question is about."""
        if not self.registry.available:
            reasons = [gap.text for gap in (*self.sources.notes, *self.registry.gaps)]
            raise UsageError(
                " ".join(["No agent can run.", *reasons]),
                "See `opsagent agents`. A plugin's file is loaded only with --plugin.",
            )
        if asks_since_deploy(request):
            request = self._since_deploy(request, emit)
        elif mentions_deploy(request) and not self.sources.extent:  # files are read whole
            with suppress(UsageError, NoWindowError):  # the report then says that it was not read
                request = self._since_deploy(request, emit)
        deadline = Deadline(min(MAX_SCOPING_SECONDS, self.timeout / 2))
        context = Context("scope", deadline, emit, self.mask)
        scoped = find_scope(request, self.sources, self.aliases, context)
        return replace(scoped, gaps=(*scoped.gaps, *self.registry.gaps, *self.sources.notes))

    def _since_deploy(self, request: Request, emit: Listener) -> Request:
        """Return the request with a window that starts at the latest release."""

        def emit_queries(event: Event) -> None:  # these tasks are no part of the plan
            if not isinstance(event, TaskStarted | TaskEnded):
                emit(event)

        scoped = self._scope(replace(request, when=last_hour(request, self.sources.extent)), emit)
        workers = self.registry.available
        scheduler = Scheduler(workers, self.timeout, emit_queries, self.mask, names=scoped.names)
        return replace(request, when=since_latest_release(scoped.scope, request.now, scheduler))

    def _plan(self, scoped: Scoped, llm: "LlmSteps | None", emit: Listener) -> ProposedPlan:
        """Plan the sweeps. The plan is empty if the question is not about operations."""
        proposed = ProposedPlan(rule_plan(self.registry.available.values()))
        if llm and not scoped.operational:
            # It may be in a language that only the model reads, so ask before anything is queried.
            proposed = llm.plan(proposed, None)
        else:
            proposed = proposed if scoped.operational else ProposedPlan(Plan())
            emit(Planned(proposed.plan, proposed.plan))
        if proposed.plan.tasks and scoped.unreadable_time:
            raise scoped.unreadable_time
        return proposed

    def _scheduler(self, scoped: Scoped, llm: "LlmSteps | None", emit: Listener) -> Scheduler:
        return Scheduler(
            self.registry.available,
            self.timeout,
            emit,
            self.mask,
            dig=llm.tool_loop() if llm else None,
            calls=self._calls(scoped),
            names=scoped.names,
            question=scoped.question,
            tolerances=self._tolerances(scoped),
            place_alerts=lambda found: placed_alerts(found, scoped, self.sources.places()),
        )

    def _announce(self, scoped: Scoped, emit: Listener, outcomes: Sequence[TaskOutcome]) -> None:
        """Offer a provisional conclusion. It is never an all-clear, as more may be found."""

        def conclusion() -> str:
            calls, places = self._calls(scoped), self.sources.places()
            inputs = diagnosis_inputs(scoped, outcomes, calls, (), places, self._tolerances(scoped))
            findings = Case(scoped.question, inputs, outcomes).findings
            if findings.diagnosis.verdict is Verdict.HEALTHY or not findings.culprit:
                return ""
            return self.mask(summarise(findings).conclusion)

        emit(FoundSoFar(cache(conclusion)))

    def _diagnose(
        self,
        scoped: Scoped,
        proposed: ProposedPlan,
        llm: "LlmSteps | None",
        scheduler: Scheduler,
        outcomes: Sequence[TaskOutcome],
    ) -> Case:
        """Diagnose what the tasks found. Fetch any evidence that is missing, and diagnose again."""
        gaps, calls = _planning_gaps(scoped, proposed, llm), self._calls(scoped)

        def diagnosed() -> Case:
            places = self.sources.places()
            inputs = diagnosis_inputs(scoped, outcomes, calls, gaps, places, scheduler.tolerances)
            return Case(scoped.question, inputs, outcomes, proposed.services)

        case = diagnosed()
        # If the trouble began before the baseline, no task has looked for changes at that time.
        if extended := with_earlier_changes(case.findings, outcomes, proposed.plan, scheduler):
            outcomes = extended
            case = diagnosed()
        if extended := with_details(case.findings, outcomes, scheduler):
            outcomes = extended
            case = diagnosed()
        # A replay must be as degraded as the run that was recorded.
        replayed = scoped.request.replayed
        if replayed and (missing := replayed.missing_from(case.findings.gaps, self.mask)):
            gaps = (*gaps, *missing)
            case = diagnosed()
        return case

    def _follow_up(
        self,
        scoped: Scoped,
        proposed: ProposedPlan,
        llm: "LlmSteps",
        scheduler: Scheduler,
        case: Case,
    ) -> tuple[ProposedPlan, Case]:
        """Have the model plan from the diagnosis, run its tasks, and diagnose again."""
        if scoped.operational:  # otherwise it has planned already
            proposed = llm.plan(proposed, case.findings)
        # A task is also told what was measured outside the plan.
        needs = tuple(outcome.record.id for outcome in case.outcomes)
        tasks = (t.model_copy(update={"depends_on": needs}) for t in proposed.plan.follow_ups)
        calls = frozenset(case.inputs.graph.calls)
        scheduler = replace(scheduler, calls=calls, suspects=case.findings.suspects)
        outcomes = scheduler.run(Plan(tasks=tuple(tasks)), scoped.scope, case.outcomes)
        gaps = proposed.gaps
        if replayed := scoped.request.replayed:  # a tool may have asked for what was not recorded
            gaps += tuple(replayed.missing_from(case.findings.gaps, self.mask))
        return proposed, case.followed_up(outcomes, gaps, proposed.services)

    def _record(self, scoped: Scoped, findings: DiagnosedFindings) -> None:
        """For --record, save the question, scope and settings that a replay needs."""
        if not self.record:
            return
        request, mask = scoped.request, self.mask
        narrowing = request.replayed or request
        aliases = {
            alias: name for alias, name in self.aliases.items() if scoped.names.resolve(name)
        }
        run = RecordedRun(
            question=scoped.question,
            now=request.now,
            time_flags=request.time_flags(mask),
            scope=scoped.scope,
            namespaces=tuple(map(mask, narrowing.namespaces)),
            labels=tuple(map(mask, narrowing.labels)),
            aliases={mask(alias): mask(name) for alias, name in aliases.items()},
            calls=frozenset(Call(*map(mask, call)) for call in self._calls(scoped)),
            degraded_by=tuple(gap.text for gap in findings.gaps if gap.partial),
            alerts=request.alerts,
            service_labels=request.service_labels,
            tolerances=self._tolerances(scoped),
        )
        self.record(run)

    def _sum_up(
        self, case: Case, proposed: ProposedPlan, llm: "LlmSteps | None"
    ) -> tuple[DiagnosedFindings, Summary]:
        """Write the summary by rules. A model may then propose another cause, and reword it."""

        def by_rules(findings: DiagnosedFindings) -> tuple[DiagnosedFindings, Summary]:
            summary = with_models_find(findings, summarise(findings))
            return findings, proposed.explain_dropped(findings, summary)

        def rerank(hypotheses: Sequence[Hypothesis]) -> tuple[DiagnosedFindings, Summary]:
            return by_rules(case.weighing(hypotheses))

        findings, summary = by_rules(case.findings)
        if llm and findings.evidence:
            return llm.sum_up(findings, summary, rerank)
        return findings, summary

    def _finish(
        self,
        findings: DiagnosedFindings,
        summary: Summary,
        proposed: ProposedPlan,
        llm: "LlmSteps | None",
        tracker: RunTracker,
        swept_at: float,
    ) -> RunDetails:
        """End the run, and return what its report says about the run itself."""
        plan, seconds = proposed.plan, time.monotonic() - swept_at
        report_task = TaskRecord.of(plan.tasks[-1], TaskStatus.OK, seconds=seconds)
        degraded = any(gap.degrades for gap in (*findings.gaps, *summary.gaps))
        return RunDetails(
            trace_id=tracker.trace_id,
            usage=tracker.end(findings.verdict, degraded),
            simulated=self.sources.simulated,
            degraded=degraded,
            tasks=tracker.with_offsets(proposed.with_dropped((*findings.tasks, report_task))),
            repairs=plan.repairs,
            model=tracker.model_use(llm.session.name, summary) if llm else None,
        )

    def _refuse(self, scoped: Scoped, proposed: ProposedPlan, tracker: RunTracker) -> Report:
        degraded = bool(proposed.gaps)
        usage = tracker.end(Verdict.OUT_OF_SCOPE, degraded)
        details = RunDetails(tracker.trace_id, usage, self.sources.simulated, degraded)
        scope = with_plain_names(scoped.scope, self.sources.places())
        return out_of_scope_report(scoped.question, scope, proposed.gaps, details)

    def _dry_run(self, scoped: Scoped, proposed: ProposedPlan, llm: "LlmSteps | None") -> DryRun:
        scope = scoped.scope.also_about(proposed.services)
        return DryRun(
            question=scoped.question,
            scope=with_plain_names(scope, self.sources.places()),
            tasks=tuple(TaskRecord.of(task, TaskStatus.PLANNED) for task in proposed.plan.tasks),
            follow_ups=MAX_FOLLOW_UPS if llm and scoped.operational else 0,
            repairs=proposed.plan.repairs,
            gaps=_planning_gaps(scoped, proposed, llm),
        )

    def _calls(self, scoped: Scoped) -> frozenset[Call]:
        """Return the calls that the sources have shown so far, and those in the settings."""
        declared = declared_calls(self.declared_calls, scoped.names, self.sources.places())
        return self.sources.known_calls() | declared

    def _tolerances(self, scoped: Scoped) -> Tolerances:
        """Return the team's thresholds, under the names that the services have in this run."""
        services = {
            service: tolerance
            for name, tolerance in self.tolerances.services.items()
            for service in scoped.names.resolve(name)
        }
        return self.tolerances.model_copy(update={"services": services})


def _planning_gaps(
    scoped: Scoped, proposed: ProposedPlan, llm: "LlmSteps | None"
) -> tuple[Gap, ...]:
    unread_skills = llm.skills.gaps if llm else ()
    return (*proposed.gaps, *proposed.dropped_gaps, *scoped.gaps, *unread_skills)
