"""What happens during a run. Listeners are called from any thread. All text is masked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from opsagent.domain.plan import Plan, Task, TaskRecord
from opsagent.errors import OutOfTimeError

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
