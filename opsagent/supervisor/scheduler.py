"""Runs a plan's investigating tasks side by side, and always ends on time."""

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial

from opsagent.agents.worker import Assignment, Worker
from opsagent.domain import threads
from opsagent.domain.context import Context
from opsagent.domain.deadline import Deadline
from opsagent.domain.errors import OpsagentError, OutOfTimeError
from opsagent.domain.events import Listener, TaskEnded, TaskStarted
from opsagent.domain.evidence import Finding
from opsagent.domain.plan import Plan, Status, Task, TaskRecord
from opsagent.domain.scope import Scope
from opsagent.domain.text import one_line
from opsagent.domain.units import duration

_POOL_SIZE = 8
# A chain of tasks gets this many timeouts in all, however long it is.
TIMEOUTS_PER_RUN = 2
# On Windows, Ctrl-C does not interrupt a wait.
_LONGEST_WAIT = 0.2


@dataclass(frozen=True, slots=True)
class Outcome:
    record: TaskRecord
    finding: Finding | None = None


@dataclass(frozen=True)
class Scheduler:
    workers: Mapping[str, Worker]
    timeout: float
    emit: Listener
    mask: Callable[[str], str]

    def run(self, plan: Plan, scope: Scope) -> list[Outcome]:
        """The plan must be a validated one. Outcomes come in its order."""
        whole_run = Deadline(self.timeout * TIMEOUTS_PER_RUN)
        waiting = list(plan.investigating)
        running: dict[Future[Finding], Assignment] = {}
        ended: dict[str, Outcome] = {}
        try:
            while waiting or running:
                ready = [task for task in waiting if ended.keys() >= set(task.depends_on)]
                for task in ready[: _POOL_SIZE - len(running)]:
                    waiting.remove(task)
                    if seconds := min(self.timeout, whole_run.remaining):
                        assignment = self._assign(task, scope, ended, Deadline(seconds))
                        running[threads.start(partial(self._work, assignment), task.id)] = (
                            assignment
                        )
                    else:
                        reason = "The run's time was up before it could start."
                        self._end(Outcome(TaskRecord.of(task, Status.SKIPPED, reason)), ended)
                for future in _next_to_end(running):
                    self._end(self._outcome(future, running.pop(future)), ended)
        finally:
            for assignment in running.values():
                assignment.context.deadline.cancel()
        return [ended[task.id] for task in plan.investigating]

    def _assign(
        self, task: Task, scope: Scope, ended: Mapping[str, Outcome], deadline: Deadline
    ) -> Assignment:
        self.emit(TaskStarted(task))
        upstream = {need: found for need in task.depends_on if (found := ended[need].finding)}
        return Assignment(task, scope, upstream, Context(task.id, deadline, self.emit, self.mask))

    def _work(self, assignment: Assignment) -> Finding:
        task = assignment.task
        finding = self.workers[task.agent].sweep(assignment)
        evidence = tuple(
            fact.model_copy(update={"id": f"{task.id}.{number}", "agent": task.agent})
            for number, fact in enumerate(finding.evidence, 1)
        )
        gaps = tuple(dict.fromkeys([*finding.gaps, *assignment.context.gaps]))
        return finding.model_copy(update={"evidence": evidence, "gaps": gaps})

    def _outcome(self, future: Future[Finding], assignment: Assignment) -> Outcome:
        deadline = assignment.context.deadline
        record = partial(TaskRecord.of, assignment.task, seconds=deadline.elapsed)
        error = future.exception() if future.done() else OutOfTimeError("")
        deadline.cancel()  # frees whatever it still has in flight
        if error is None:
            return Outcome(record(Status.OK), future.result())
        if isinstance(error, OutOfTimeError):
            waited_for = assignment.context.last_source
            problem = f"{waited_for} did not finish" if waited_for else "It did not finish"
            text = f"{problem} within {duration(deadline.seconds)}."
            fix = "Raise --timeout, or ask about a shorter window."
            return Outcome(record(Status.TIMEOUT, self.mask(f"{text} {fix}")))
        text = (
            str(error) if isinstance(error, OpsagentError) else f"{type(error).__name__}: {error}"
        )
        return Outcome(record(Status.FAILED, one_line(self.mask(text), 600)))

    def _end(self, outcome: Outcome, ended: dict[str, Outcome]) -> None:
        ended[outcome.record.id] = outcome
        self.emit(TaskEnded(outcome.record))


def _next_to_end(running: Mapping[Future[Finding], Assignment]) -> list[Future[Finding]]:
    deadlines = {future: assignment.context.deadline for future, assignment in running.items()}
    soonest = min((deadline.remaining for deadline in deadlines.values()), default=0)
    wait(running, min(soonest, _LONGEST_WAIT), FIRST_COMPLETED)
    return [future for future, due in deadlines.items() if future.done() or not due.remaining]
