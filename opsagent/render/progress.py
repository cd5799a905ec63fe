"""Each task's progress, on standard error: live on a terminal, a line a task anywhere else."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TextIO

from opsagent.domain.events import (
    Event,
    Listener,
    ModelAsked,
    Planned,
    Queried,
    RoleEnded,
    RoleStarted,
    RunStarted,
    TaskEnded,
    TaskStarted,
)
from opsagent.util.units import counted

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


@contextmanager
def showing_progress(stream: TextIO) -> Iterator[Listener]:
    if stream.isatty():
        with _live(stream) as listener:
            yield listener
        return

    def log(event: Event) -> None:
        if isinstance(event, TaskEnded):
            task = event.record
            print(f"{task.agent}: {task.status} in {task.seconds:.1f} s", file=stream, flush=True)

    yield log


@contextmanager
def _live(stream: TextIO) -> Iterator[Listener]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    progress = Progress(
        SpinnerColumn(finished_text="•"),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.fields[state]}", style="dim", markup=False),
        console=Console(file=stream),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with progress:
        yield _Rows(progress).show


@dataclass
class _Rows:
    progress: "Progress"
    running: "dict[str, TaskID]" = field(default_factory=dict)
    queries: Counter[str] = field(default_factory=Counter)

    def show(self, event: Event) -> None:
        match event:
            case RoleStarted(role):
                self._end("router", "ok")
                self._start(role, role)
            case RoleEnded(role, outcome):
                self._end(role, outcome.replace("_", " "))
            case RunStarted():
                self._start("planner", "planner", "finding the services")
            case Planned():
                self._end("planner", "ok")
            case ModelAsked(task_id):
                self._start(task_id, task_id, "waiting for the model")
            case TaskStarted(task):
                self._start(task.id, task.agent)
            case Queried(task_id) if task_id in self.running:
                self.queries[task_id] += 1
                self._start(task_id, task_id, counted(self.queries[task_id], "query", "queries"))
            case TaskEnded(record):
                self._end(record.id, record.status)

    def _start(self, key: str, name: str, state: str = "") -> None:
        """Of a row that is there already, only the state changes."""
        if (row := self.running.get(key)) is None:
            self.running[key] = self.progress.add_task(name, total=1, state=state)
        else:
            self.progress.update(row, state=state)

    def _end(self, key: str, state: str) -> None:
        if (row := self.running.pop(key, None)) is not None:
            self.progress.update(row, completed=1, state=state)
