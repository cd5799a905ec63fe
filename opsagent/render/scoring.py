"""`eval`'s progress, on standard error: a bar on a terminal, a line a case anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TextIO

from opsagent.domain.scorecard import CaseResult
from opsagent.util.units import counted


@contextmanager
def showing_scoring(stream: TextIO, total: int) -> Iterator[Callable[[CaseResult], None]]:
    if stream.isatty():
        with _bar(stream, total) as advance:
            yield advance
        return
    done = count(1)

    def log(case: CaseResult) -> None:
        took = "" if case.seconds is None else f" in {case.seconds:.1f} s"
        line = f"[{next(done)}/{total}] {case.name}: {case.miss or 'right'}{took}"
        print(line, file=stream, flush=True)

    yield log


@contextmanager
def _bar(stream: TextIO, total: int) -> Iterator[Callable[[CaseResult], None]]:
    from rich import progress as bars
    from rich.console import Console

    progress = bars.Progress(
        "scoring",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", style="dim", markup=False),
        console=Console(file=stream),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, misses = progress.add_task("", total=total), 0

    def advance(case: CaseResult) -> None:
        nonlocal misses
        misses += case.miss is not None
        progress.update(task, advance=1, description=counted(misses, "miss", "misses"))

    with progress:
        yield advance
