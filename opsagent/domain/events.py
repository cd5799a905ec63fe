"""The events of a run, and the `Context` through which a task emits them.

Listeners may be called from any thread. All text in an event is already masked.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

from opsagent.domain.evidence import Gap
from opsagent.domain.plan import Plan, Task, TaskRecord
from opsagent.domain.signals import Signal
from opsagent.errors import OutOfTimeError
from opsagent.util.concurrency import Deadline, trace_context

_STEP_NUMBERS = count(1)

Dropped = Literal["sentence", "action", "hypothesis"]


@dataclass(frozen=True, slots=True)
class Failure:
    kind: str  # "timeout" or an exception class name, so failures can be grouped by it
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
    """A conversation got a question. If that starts an investigation, the two share a trace id."""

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
    """The run waited for a person to review the plan. `goes_on` is false if they ended the run."""

    seconds: float
    goes_on: bool


@dataclass(frozen=True, slots=True)
class TaskStarted:
    task: Task


@dataclass(frozen=True, slots=True)
class TaskEnded:
    record: TaskRecord


@dataclass(frozen=True, slots=True)
class FoundSoFar:
    """More evidence is in. Diagnosing takes time, so only a listener that needs it does so."""

    conclusion: Callable[[], str]  # returns "" if nothing is suspected yet


@dataclass(frozen=True, slots=True)
class Begun:
    """A call started. A `CallEnded` with the same `step` follows, unless the work is cut off."""

    task_id: str
    step: int = field(default_factory=_STEP_NUMBERS.__next__, kw_only=True)
    # True inside an investigation. The id cannot show this: a model may name a task after a role.
    in_run: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class QueryBegun(Begun):
    source: str
    query: str
    tool_call: int | None  # copied from the thread's `TraceContext`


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
    """A call to a source, a tool or a model ended, with a result or an error."""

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
    """Something that a model wrote failed a check, and was left out."""

    role: str
    text: str
    reason: str
    kind: Dropped = "sentence"


@dataclass(frozen=True, slots=True)
class RunEnded:
    verdict: str
    degraded: bool
    seconds: float


@dataclass(frozen=True, slots=True)
class RunFailed:
    """An investigation raised an error. The question that started it, if any, continues."""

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
    | FoundSoFar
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
    """What a task passes to every request: its deadline, listener, masking and gaps."""

    task_id: str
    deadline: Deadline
    emit: Listener = lambda event: None
    mask: Callable[[str], str] = str  # applied to gaps and queries, which quote sources
    gaps: list[Gap] = field(default_factory=list)
    last_source: str = ""  # the source that was queried last, for timeout messages
    optional: bool = False  # if true, gaps in this work do not degrade the report
    # Read first from a server that refuses to answer for all: those asked about, then neighbours.
    asked_about: tuple[str, ...] = ()
    neighbours: tuple[str, ...] = ()

    @contextmanager
    def querying(self, source: str, query: str) -> Iterator[dict[str, int]]:
        """Check the deadline, and emit events for the start and the end of a query.

        The block records the size of the result in the yielded dict. The data is never logged.
        """
        self.deadline.check()
        self.last_source = source
        size: dict[str, int] = {}
        source, query = self.mask(source), self.mask(query)
        self.emit(begun := QueryBegun(self.task_id, source, query, trace_context().tool_call))
        started, failure = self.deadline.elapsed, None
        try:
            yield size
        except BaseException as error:
            failure = Failure.of(error, self.error_text(error))
            raise
        finally:
            seconds = round(self.deadline.elapsed - started, 3)
            outcome = (size, failure.text if failure else None, seconds)
            self.emit(
                Queried(self.task_id, query, *outcome, source, step=begun.step, failure=failure)
            )

    @contextmanager
    def sooner(self, share: float) -> Iterator["Context"]:
        """Yield a context with only `share` of the remaining time. It shares this one's gaps."""
        shorter = replace(self, deadline=Deadline(self.deadline.remaining * share))
        timer = threading.Timer(shorter.deadline.seconds, shorter.deadline.cancel)
        timer.daemon = True
        timer.start()
        try:
            with self.deadline.aborting(shorter.deadline.cancel):
                yield shorter
        finally:
            timer.cancel()
            shorter.deadline.cancel()
            self.last_source = shorter.last_source

    def error_text(self, error: BaseException) -> str:
        """Return an error's message, masked, as it may quote a server or a user."""
        return self.mask(str(error))

    def note_gap(
        self,
        text: str,
        *,
        partial: bool = False,
        blind: bool = False,
        signal: Signal | None = None,
        services: tuple[str, ...] = (),
    ) -> None:
        """Record something that could not be seen. `Gap` explains the flags."""
        partial = partial and not self.optional
        text, services = self.mask(text), tuple(map(self.mask, services))
        gap = Gap(text=text, partial=partial, blind=blind, signal=signal, services=services)
        self.gaps.append(gap)
