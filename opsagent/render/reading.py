"""A progress bar while files are read."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

Advance = Callable[[int, int | None], None]
# A bar that only flashes is noise, and Rich takes time to import.
_QUIET_SECONDS = 0.4


@contextmanager
def showing_reading(stream: TextIO) -> Iterator[Advance]:
    """Yields a function that takes the bytes read, and their total where it is known."""
    due = time.monotonic() + _QUIET_SECONDS
    on_terminal = stream.isatty()
    bar: Advance | None = None
    with ExitStack() as stack:

        def advance(done: int, total: int | None) -> None:
            nonlocal bar
            if not bar and on_terminal and time.monotonic() >= due:
                bar = stack.enter_context(_bar(stream, done, total))
            if bar:
                bar(done, total)

        yield advance


@contextmanager
def _bar(stream: TextIO, done: int, total: int | None) -> Iterator[Advance]:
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
