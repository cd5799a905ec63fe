"""The events of a run, and the context that each task reports them through."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

from opsagent.domain.evidence import Gap
from opsagent.domain.plan import Plan, Task, TaskRecord
from opsagent.domain.signals import Signal
from opsagent.errors import OutOfTimeError
from opsagent.util.concurrency import Deadline, trace_context

_STEPS = count(1)


@dataclass(frozen=True, slots=True)
class Failure:
    kind: str  # one of a few names, fit to group by
    text: str

    @classmethod
    def of(cls, error: BaseException, text: str) -> "Failure":
        return cls("timeout" if isinstance(error, OutOfTimeError) else type(error).__name__, text)


@dataclass(frozen=True, slots=True)
class RunStarted:
    trace_id: str
    question: str


@dataclass(frozen=True, slots=True)
class QuestionAsked:
    """In a conversation. An investigation for it, of which there is one at most, shares its id."""

    trace_id: str
    question: str


@dataclass(frozen=True, slots=True)
class RoleStarted:
    role: str
    question: str


@dataclass(frozen=True, slots=True)
class RoleEnded:
    role: str
    outcome: str
    failure: Failure | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class Planned:
    raw: Plan
    validated: Plan


@dataclass(frozen=True, slots=True)
class Waited:
    """For a person, who may have ended the run."""

    seconds: float
    goes_on: bool


@dataclass(frozen=True, slots=True)
class TaskStarted:
    task: Task


@dataclass(frozen=True, slots=True)
class TaskEnded:
    record: TaskRecord


@dataclass(frozen=True, slots=True)
class Begun:
    """Something asked. The `CallEnded` with the same `step` follows, unless the work is cut off."""

    task_id: str
    step: int = field(default_factory=_STEPS.__next__, kw_only=True)
    # Set by an investigation, as a model may give one of its tasks the name of a role.
    in_run: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class QueryBegun(Begun):
    source: str
    query: str
    tool_call: int | None  # as in the `Errand` of its thread


@dataclass(frozen=True, slots=True)
class ToolBegun(Begun):
    tool: str
    call_id: str


@dataclass(frozen=True, slots=True)
class ModelAsked(Begun):
    role: str
    model: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """Something asked and answered, told once it has ended."""

    task_id: str
    input: object
    output: object
    error: str | None
    seconds: float
    step: int = field(default=0, kw_only=True)
    failure: Failure | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class Queried(CallEnded):
    source: str


@dataclass(frozen=True, slots=True)
class ToolCalled(CallEnded):
    tool: str


@dataclass(frozen=True, slots=True)
class ModelCalled(CallEnded):
    role: str
    model: str
    prompt_version: str
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class SkillsGiven:
    role: str
    skills: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class SentenceDropped:
    role: str
    text: str
    reason: str


@dataclass(frozen=True, slots=True)
class RunEnded:
    verdict: str
    degraded: bool
    seconds: float


@dataclass(frozen=True, slots=True)
class RunFailed:
    """For the trace of a question, which goes on without its investigation."""

    failure: Failure


Event = (
    RunStarted
    | QuestionAsked
    | RoleStarted
    | RoleEnded
    | Planned
    | Waited
    | TaskStarted
    | TaskEnded
    | Begun
    | CallEnded
    | SkillsGiven
    | SentenceDropped
    | RunEnded
    | RunFailed
)
Listener = Callable[[Event], None]


@dataclass(slots=True)
class Context:
    task_id: str
    deadline: Deadline
    emit: Listener = lambda event: None
    mask: Callable[[str], str] = str  # gaps and queries quote sources, so they pass through it
    gaps: list[Gap] = field(default_factory=list)
    last_source: str = ""  # whom a timeout was waiting for
    optional: bool = False  # the report is whole without this work, so its gaps degrade nothing

    @contextmanager
    def querying(self, source: str, query: str) -> Iterator[dict[str, int]]:
        """The block notes the size of the answer in what it is given; the data is not logged."""
        self.deadline.check()
        self.last_source = source
        size: dict[str, int] = {}
        source, query = self.mask(source), self.mask(query)
        self.emit(begun := QueryBegun(self.task_id, source, query, trace_context().tool_call))
        started, failure = self.deadline.elapsed, None
        try:
            yield size
        except BaseException as error:
            failure = Failure.of(error, self.mask(str(error)))
            raise
        finally:
            seconds = round(self.deadline.elapsed - started, 3)
            said = failure.text if failure else None
            self.emit(
                Queried(
                    self.task_id,
                    query,
                    size,
                    said,
                    seconds,
                    source,
                    step=begun.step,
                    failure=failure,
                )
            )

    @contextmanager
    def sooner(self, share: float) -> Iterator["Context"]:
        """For a step that must leave time for what follows. Its gaps are this context's."""
        own = replace(self, deadline=Deadline(self.deadline.remaining * share))
        timer = threading.Timer(own.deadline.seconds, own.deadline.cancel)
        timer.daemon = True
        timer.start()
        try:
            with self.deadline.aborting(own.deadline.cancel):
                yield own
        finally:
            timer.cancel()
            own.deadline.cancel()
            self.last_source = own.last_source

    def note_gap(
        self, text: str, *, partial: bool = False, blind: bool = False, signal: Signal | None = None
    ) -> None:
        partial = partial and not self.optional
        self.gaps.append(Gap(text=self.mask(text), partial=partial, blind=blind, signal=signal))
