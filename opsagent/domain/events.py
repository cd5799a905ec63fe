"""What happens during a run. Listeners are called from any thread. All text is masked."""

from collections.abc import Callable
from dataclasses import dataclass

from opsagent.domain.plan import Plan, Task, TaskRecord


@dataclass(frozen=True, slots=True)
class RunStarted:
    trace_id: str
    question: str


@dataclass(frozen=True, slots=True)
class QuestionAsked:
    """In a conversation. An investigation for it is a run of its own."""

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


@dataclass(frozen=True, slots=True)
class Planned:
    raw: Plan
    validated: Plan


@dataclass(frozen=True, slots=True)
class TaskStarted:
    task: Task


@dataclass(frozen=True, slots=True)
class TaskEnded:
    record: TaskRecord


@dataclass(frozen=True, slots=True)
class Exchange:
    """Something asked and answered, told once it has ended."""

    task_id: str
    input: object
    output: object
    error: str | None
    seconds: float


@dataclass(frozen=True, slots=True)
class Queried(Exchange):
    source: str


@dataclass(frozen=True, slots=True)
class ToolCalled(Exchange):
    tool: str


@dataclass(frozen=True, slots=True)
class ModelCalled(Exchange):
    role: str
    model: str
    prompt_version: str
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class ModelAsked:
    task_id: str
    role: str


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


Event = (
    RunStarted
    | QuestionAsked
    | RoleStarted
    | RoleEnded
    | Planned
    | TaskStarted
    | TaskEnded
    | Exchange
    | ModelAsked
    | SkillsGiven
    | SentenceDropped
    | RunEnded
)
Listener = Callable[[Event], None]
