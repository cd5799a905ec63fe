"""Where a run's output goes: its progress, its audit log, and the report in the chosen format."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from opsagent.cli.options import Format
from opsagent.cli.printing import print_out
from opsagent.domain.events import Event, Listener
from opsagent.domain.report import DryRun, PastIncident, Report
from opsagent.errors import OutputError
from opsagent.render.progress import AuditLog, showing_progress

if TYPE_CHECKING:
    from opsagent.sources.recording.record import Recorder


class RunListeners:
    """Tells a run's events to the audit log and to the progress display."""

    def __init__(self, audit: AuditLog | None) -> None:
        self._audit, self._display = audit, ExitStack()
        self._progress: Listener | None = None

    def __call__(self, event: Event) -> None:
        for listener in (self._audit, self._progress):
            if listener:
                listener(event)

    def show_progress(self) -> None:
        self._progress = self._display.enter_context(showing_progress(sys.stderr))

    def clear_progress(self) -> None:
        """Before a report or a question, which the display would overwrite."""
        self._progress = None
        self._display.close()


@contextmanager
def listening(audit: Path | None) -> Iterator[RunListeners]:
    with closing(AuditLog(audit)) if audit else nullcontext() as log:
        watchers = RunListeners(log)
        watchers.show_progress()
        try:
            yield watchers
        finally:
            watchers.clear_progress()


@contextmanager
def saving(recorder: "Recorder | None") -> Iterator[None]:
    """Saves before the block writes the report. Neither one's failure costs the other."""
    try:
        if recorder:
            recorder.save()
    except OutputError as unsaved:
        try:
            yield
        except OutputError as unwritten:
            raise OutputError(f"{unsaved}\n{unwritten.problem}", unwritten.fix) from unwritten
        raise
    yield


def write(
    document: Report | DryRun,
    chosen: Format,
    path: Path | None,
    verbose: bool,
    outcome: PastIncident | None = None,
) -> None:
    """`outcome` is what the history has of a stored report."""
    _send(partial(_rendered, document, chosen, verbose, outcome), chosen, path)


def deliver(text: str, chosen: Format, path: Path | None = None) -> None:
    _send(lambda stream: text, chosen, path)


def _send(render: Callable[[TextIO], str], chosen: Format, path: Path | None) -> None:
    if path is None:
        _print(render(sys.stdout), chosen)
        return
    try:
        path.write_text(render(io.StringIO()), "utf-8")
    except OSError as error:
        _send(render, chosen, None)
        raise OutputError(
            f"Cannot write {path}: {error.strerror}.",
            "The report went to standard output instead; check the path given to --output.",
        ) from error


def _rendered(
    document: Report | DryRun,
    chosen: Format,
    verbose: bool,
    outcome: PastIncident | None,
    stream: TextIO,
) -> str:
    if chosen is Format.JSON:
        from opsagent.render.shared import as_json

        return as_json(document)
    if chosen is Format.MARKDOWN:
        from opsagent.render.markdown import as_markdown

        return as_markdown(document, outcome)
    if chosen is Format.HTML:
        from opsagent.render.html import as_html

        return as_html(document, outcome)
    from opsagent.render.terminal import as_text

    return as_text(document, verbose, stream, outcome)


def _print(text: str, chosen: Format) -> None:
    if chosen is not Format.TERMINAL and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # documents are UTF-8 whatever the locale
    print_out(text)
