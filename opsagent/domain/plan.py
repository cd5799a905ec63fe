"""The plan of an investigation: its tasks, and how each one ended."""

from enum import StrEnum

from opsagent.domain.model import Model

REPORT_AGENT = "report-agent"


class Task(Model):
    id: str
    agent: str
    instruction: str = ""
    depends_on: tuple[str, ...] = ()
    sweeps: bool = True  # false for a model's tasks, which follow up on the sweeps


class Plan(Model):
    tasks: tuple[Task, ...] = ()
    repairs: tuple[str, ...] = ()  # what the validator changed

    @property
    def investigating(self) -> tuple[Task, ...]:
        """The tasks that gather evidence, which are all but the report agent's."""
        return tuple(task for task in self.tasks if task.agent != REPORT_AGENT)

    @property
    def sweeps(self) -> tuple[Task, ...]:
        return tuple(task for task in self.investigating if task.sweeps)

    @property
    def follow_ups(self) -> tuple[Task, ...]:
        return tuple(task for task in self.investigating if not task.sweeps)


class TaskStatus(StrEnum):
    PLANNED = "planned"
    OK = "ok"
    FAILED = "failed"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"


class TaskRecord(Task):
    status: TaskStatus = TaskStatus.PLANNED
    error: str | None = None
    seconds: float = 0.0
    offset_seconds: float | None = None  # when it started, from the start of the run

    @classmethod
    def of(
        cls, task: Task, status: TaskStatus, error: str | None = None, seconds: float = 0.0
    ) -> "TaskRecord":
        return cls(**task.model_dump(), status=status, error=error, seconds=round(seconds, 3))
