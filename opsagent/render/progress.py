"""Shows progress on standard error, and writes the audit log."""

import json
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from pydantic import BaseModel

from opsagent.domain.events import (
    Begun,
    Event,
    FoundSoFar,
    Listener,
    ModelAsked,
    Planned,
    Queried,
    QuestionAsked,
    RoleEnded,
    RoleStarted,
    RunEnded,
    RunFailed,
    RunStarted,
    TaskEnded,
    TaskStarted,
    Waited,
)
from opsagent.errors import OutputError, UsageError
from opsagent.util.text import one_line
from opsagent.util.units import counted

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.progress import Progress, TaskID

# Wait this long before showing a bar: one that only flashes is noise, and Rich is slow to import.
_QUIET_SECONDS = 0.4
_PROVISIONAL_AFTER_SECONDS = 2.0
_TRACE_ONLY_FIELDS = ("step", "failure")

_Advance = Callable[[int, int | None], None]


@contextmanager
def showing_progress(stream: TextIO) -> Iterator[Listener]:
    """Yield a listener that shows live rows on a terminal, or else one line for each task."""
    if stream.isatty():
        with _live_progress(stream) as listener:
            yield listener
        return

    def log(event: Event) -> None:
        if isinstance(event, TaskEnded):
            task = event.record
            print(f"{task.agent}: {task.status} in {task.seconds:.1f} s", file=stream, flush=True)

    yield log


@contextmanager
def showing_reading(stream: TextIO) -> Iterator[_Advance]:
    """Show a bar while files are read. Yield a function of the bytes read and their total."""
    due = time.monotonic() + _QUIET_SECONDS
    on_terminal = stream.isatty()
    bar: _Advance | None = None
    with ExitStack() as stack:

        def advance(done: int, total: int | None) -> None:
            nonlocal bar
            if not bar and on_terminal and time.monotonic() >= due:
                bar = stack.enter_context(_reading_bar(stream, done, total))
            if bar:
                bar(done, total)

        yield advance


def showing_wait(message: str, stream: TextIO) -> AbstractContextManager[object]:
    """Show a spinner while servers are queried, if `stream` is a terminal."""
    if not stream.isatty():
        return nullcontext()
    from rich.console import Console
    from rich.text import Text

    return Console(file=stream).status(Text(message, "dim"), spinner="line")


class AuditLog:
    """A listener that appends a run's events to a file, as JSON lines."""

    def __init__(self, path: Path) -> None:
        self._path, self._trace_id = path, ""
        self._failure: OSError | None = None
        self._lock = threading.Lock()
        try:
            # Only the owner may read it: it is masked, but still holds log lines.
            self._file: int | None = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            problem = f"Cannot write {path}: {error.strerror}."
            raise UsageError(problem, "Check the path given to --audit.") from error

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted | QuestionAsked):
            self._trace_id = event.trace_id
        if isinstance(event, Begun | FoundSoFar | Waited | RunFailed):
            return  # these serve traces and progress; a call is logged when it ends
        names = [field.name for field in fields(event) if field.name not in _TRACE_ONLY_FIELDS]
        record = {
            "time": datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="milliseconds"),
            "trace_id": self._trace_id,
            "event": re.sub(r"(?<=.)(?=[A-Z])", "_", type(event).__name__).lower(),
            **{name: getattr(event, name) for name in names},
        }
        line = json.dumps(record, default=BaseModel.model_dump, ensure_ascii=False) + "\n"
        with self._lock:
            try:
                if self._file is not None:
                    os.write(self._file, line.encode(errors="replace"))
            except OSError as error:  # a full disk must not lose the report
                self._failure = error

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
            self._file = None
        if self._failure:
            raise OutputError(
                f"The audit log {self._path} is incomplete: {self._failure.strerror}."
            )


@contextmanager
def _live_progress(stream: TextIO) -> Iterator[Listener]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    progress = Progress(
        SpinnerColumn(finished_text="•"),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.fields[state]}", style="dim", markup=False),
    )
    rows = _ProgressRows(progress)
    with Live(
        console=Console(file=stream),
        get_renderable=rows.with_provisional_finding,
        refresh_per_second=10,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ):
        yield rows.update


@dataclass
class _ProgressRows:
    progress: "Progress"
    running: "dict[str, TaskID]" = field(default_factory=dict)
    queries: Counter[str] = field(default_factory=Counter)
    started: float = field(default_factory=lambda: time.monotonic())
    found: FoundSoFar | None = None

    def with_provisional_finding(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        is_slow = time.monotonic() - self.started >= _PROVISIONAL_AFTER_SECONDS
        if not (is_slow and (found := self.found) and (conclusion := found.conclusion())):
            return self.progress
        text = Text.assemble(("Provisional, and may change: ", "bold yellow"), one_line(conclusion))
        return Group(self.progress, "", text)

    def update(self, event: Event) -> None:
        if isinstance(event, FoundSoFar | RunEnded):
            self.found = event if isinstance(event, FoundSoFar) else None
        self._update_rows(event)

    def _update_rows(self, event: Event) -> None:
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
        """Add a row, or update its state if it exists."""
        if (row := self.running.get(key)) is None:
            self.running[key] = self.progress.add_task(name, total=1, state=state)
        else:
            self.progress.update(row, state=state)

    def _end(self, key: str, state: str) -> None:
        if (row := self.running.pop(key, None)) is not None:
            self.progress.update(row, completed=1, state=state)


@contextmanager
def _reading_bar(stream: TextIO, done: int, total: int | None) -> Iterator[_Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    progress = Progress(
        "reading",
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        console=Console(file=stream),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = progress.add_task("", completed=done, total=total)
    with progress:
        yield lambda done, total: progress.update(task, completed=done, total=total)
