"""What happens during a run. Listeners are called from any thread."""

from collections.abc import Callable
from dataclasses import dataclass

from opsagent.domain.plan import Task, TaskRecord


@dataclass(frozen=True, slots=True)
class TaskStarted:
    task: Task


@dataclass(frozen=True, slots=True)
class TaskEnded:
    record: TaskRecord


@dataclass(frozen=True, slots=True)
class QuerySent:
    task_id: str
    source: str
    query: str


Event = TaskStarted | TaskEnded | QuerySent
Listener = Callable[[Event], None]
