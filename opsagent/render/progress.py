"""Each task's progress, on standard error: live on a terminal, a line a task anywhere else."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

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
from opsagent.domain.units import counted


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
    from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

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
    rows: dict[str, TaskID] = {}
    queries = Counter[str]()

    def show(event: Event) -> None:
        match event:
            case RoleStarted(role):
                if "router" in rows:
                    progress.remove_task(rows.pop("router"))
                rows[role] = progress.add_task(role, total=1, state="")
            case RoleEnded(role, outcome) if role in rows:
                progress.update(rows.pop(role), completed=1, state=outcome.replace("_", " "))
            case RunStarted():
                rows["planner"] = progress.add_task(
                    "planner", total=1, state="finding the services"
                )
            case Planned() if "planner" in rows:
                progress.update(rows["planner"], completed=1, state="ok")
            case ModelAsked(task_id):
                if task_id not in rows:
                    rows[task_id] = progress.add_task(task_id, total=1, state="")
                progress.update(rows[task_id], state="waiting for the model")
            case TaskStarted(task):
                rows[task.id] = progress.add_task(task.agent, total=1, state="")
            case Queried(task_id) if task_id in rows:
                queries[task_id] += 1
                progress.update(rows[task_id], state=counted(queries[task_id], "query", "queries"))
            case TaskEnded(record) if record.id in rows:
                progress.update(rows.pop(record.id), completed=1, state=record.status)

    with progress:
        yield show
