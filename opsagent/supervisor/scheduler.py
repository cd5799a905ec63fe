"""Runs the tasks of a plan in parallel, each within its time limit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from opsagent.agents.base import Assignment, PlaceAlerts, Worker, with_task_id
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.diagnosis import Suspect, Tolerances
from opsagent.domain.events import Context, Listener, TaskEnded, TaskStarted
from opsagent.domain.evidence import Call, Finding, Gap
from opsagent.domain.plan import Plan, Task, TaskRecord, TaskStatus
from opsagent.domain.scope import Scope
from opsagent.errors import ModelError, OpsagentError, OutOfTimeError
from opsagent.util.concurrency import MAX_WAIT_SECONDS, Deadline, start_thread, wait_until_done
from opsagent.util.text import one_line
from opsagent.util.units import duration

_POOL_SIZE = 8
_WAITING_TIME_SHARE = 0.4  # of the time left, so that one slow source does not lose another


# A model's follow-up. It starts from an empty finding, and yields ever fuller ones.
Dig = Callable[[Worker, Assignment, Finding], Iterable[Finding]]


@dataclass(frozen=True, slots=True)
class TaskOutcome:
    """How a task ended, and what it found unless it failed."""

    record: TaskRecord
    finding: Finding | None = None


@dataclass(slots=True)
class _RunningTask:
    assignment: Assignment
    finding: Finding | None = None  # set after each step, so that a timeout cannot lose it


@dataclass(frozen=True, slots=True)
class _Sweep:
    """What other agents can wait for."""

    preview: Future[Finding | None] = field(default_factory=Future)
    finding: Future[Finding | None] = field(default_factory=Future)


def _settle(answer: Future[Finding | None], finding: Finding | None) -> None:
    with suppress(InvalidStateError):  # the first one stands
        answer.set_result(finding)


@dataclass(frozen=True)
class Scheduler:
    """Starts each task when those that it depends on have ended. A task fails on its own."""

    workers: Mapping[str, Worker]
    timeout: float
    emit: Listener
    mask: Callable[[str], str]
    dig: Dig | None = None
    calls: frozenset[Call] = frozenset()
    names: ServiceNames = field(default_factory=lambda: ServiceNames((), {}))
    tolerances: Tolerances = field(default_factory=Tolerances)
    question: str = ""
    optional: bool = False  # a second look, whose gaps degrade nothing
    place_alerts: PlaceAlerts = field(default=lambda found: [])
    suspects: Sequence[Suspect] = ()  # of the diagnosis so far
    on_outcomes: Callable[[Sequence[TaskOutcome]], None] = lambda ended: None  # as each task ends

    def run(self, plan: Plan, scope: Scope, done: Sequence[TaskOutcome] = ()) -> list[TaskOutcome]:
        """Run a plan, and return its outcomes in order. Its tasks may depend on those `done`."""
        waiting = list(plan.investigating)
        running: dict[Future[None], _RunningTask] = {}
        ended = {outcome.record.id: outcome for outcome in done}
        sweeps = {task.agent: _Sweep() for task in waiting if task.sweeps}
        try:
            while waiting or running:
                ready = [task for task in waiting if ended.keys() >= set(task.depends_on)]
                for task in ready[: _POOL_SIZE - len(running)]:
                    waiting.remove(task)
                    job = _RunningTask(self._assign(task, scope, ended, sweeps))
                    running[start_thread(partial(self._work, job), task.id)] = job
                for future in _next_to_end(running):
                    outcome = self._outcome(future, running.pop(future))
                    if outcome.record.sweeps:
                        _settle(sweeps[outcome.record.agent].preview, outcome.finding)
                        _settle(sweeps[outcome.record.agent].finding, outcome.finding)
                    self._end(outcome, ended)
        finally:
            for job in running.values():
                job.assignment.context.deadline.cancel()
        return [ended[task.id] for task in plan.investigating]

    def _assign(
        self,
        task: Task,
        scope: Scope,
        ended: Mapping[str, TaskOutcome],
        sweeps: Mapping[str, _Sweep],
    ) -> Assignment:
        deadline = Deadline(self.timeout)

        def wait_for(agent: str, *, early: bool = False) -> Finding | None:
            if not (sweep := sweeps.get(agent)):
                return None
            answer = sweep.preview if early else sweep.finding
            with context.sooner(_WAITING_TIME_SHARE) as limited:
                return answer.result() if wait_until_done(answer, limited.deadline) else None

        def offer_preview(finding: Finding) -> None:
            if task.sweeps:
                _settle(sweeps[task.agent].preview, finding)

        self.emit(TaskStarted(task))
        upstream = {need: finding for need in task.depends_on if (finding := ended[need].finding)}
        context = Context(task.id, deadline, self.emit, self.mask, optional=self.optional)
        known = (self.calls, self.names, self.tolerances, self.place_alerts)
        asked = (self.question, self.suspects)
        early = partial(wait_for, early=True)
        return Assignment(
            task, scope, upstream, context, *known, *asked, wait_for, offer_preview, early
        )

    def _work(self, job: _RunningTask) -> None:
        assignment, task = job.assignment, job.assignment.task
        worker = self.workers[task.agent]
        finding = worker.sweep(assignment) if task.sweeps else Finding(has_data=False)
        evidence = tuple(with_task_id(fact, task, n) for n, fact in enumerate(finding.evidence, 1))
        gaps = tuple(dict.fromkeys([*finding.gaps, *assignment.context.gaps]))
        job.finding = finding.model_copy(update={"evidence": evidence, "gaps": gaps})
        for fuller in (
            self.dig(worker, assignment, job.finding) if self.dig and not task.sweeps else ()
        ):
            job.finding = fuller

    def _outcome(self, future: Future[None], job: _RunningTask) -> TaskOutcome:
        task, context = job.assignment.task, job.assignment.context
        record = partial(TaskRecord.of, task, seconds=context.deadline.elapsed)
        error = future.exception() if future.done() else OutOfTimeError("")
        finding = job.finding
        context.deadline.cancel()  # aborts the requests that it still has in flight
        if error is None:
            return TaskOutcome(record(TaskStatus.OK), finding)
        if not finding:
            status = TaskStatus.TIMEOUT if isinstance(error, OutOfTimeError) else TaskStatus.FAILED
            return TaskOutcome(
                record(status, self._error_text(error, context.last_source or "It", context))
            )
        if not isinstance(error, ModelError):
            error = ModelError(self._error_text(error, "Its follow-up", context))
        gaps = (*finding.gaps, Gap.of_model(task.agent, error))
        return TaskOutcome(record(TaskStatus.OK), finding.model_copy(update={"gaps": gaps}))

    def _error_text(self, error: BaseException, awaited: str, context: Context) -> str:
        if isinstance(error, OutOfTimeError):
            text = f"{awaited} did not finish within {duration(context.deadline.seconds)}. "
            text += "Raise --timeout, or ask about a shorter window."
        elif isinstance(error, OpsagentError):
            text = str(error)
        else:
            text = f"{type(error).__name__}: {error}"
        return one_line(self.mask(text), 600)

    def _end(self, outcome: TaskOutcome, ended: dict[str, TaskOutcome]) -> None:
        ended[outcome.record.id] = outcome
        self.emit(TaskEnded(outcome.record))
        self.on_outcomes(list(ended.values()))


def _next_to_end(running: Mapping[Future[None], _RunningTask]) -> list[Future[None]]:
    """Wait until a task ends or runs out of time, and return all that have."""
    deadlines = {future: job.assignment.context.deadline for future, job in running.items()}
    soonest = min((deadline.remaining for deadline in deadlines.values()), default=0)
    wait(running, min(soonest, MAX_WAIT_SECONDS), FIRST_COMPLETED)
    return [future for future, due in deadlines.items() if future.done() or not due.remaining]
