"""Where a run's output goes: its progress, its audit log, and the report in the chosen format."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from opsagent.app.investigation import PlanDraft
from opsagent.app.runtime import RunOptions, Runtime
from opsagent.cli.console import Stderr, answer_to, print_out
from opsagent.cli.options import Format
from opsagent.domain.events import Event, Listener
from opsagent.domain.report import DryRun, PastIncident, Report
from opsagent.errors import OutputError, UsageError
from opsagent.render.progress import AuditLog, showing_progress
from opsagent.render.terminal import as_text

if TYPE_CHECKING:
    from opsagent.sources.recording.record import Recorder

_MENU = "Enter to run · drop TASK · keep TASK · window 22:00 | 21:30-23:00 | 2h · quit"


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


@contextmanager
def load_runtime(choices: RunOptions, stderr: Stderr) -> Iterator[Runtime]:
    """What a plugin prints inside the block cannot spoil the command's output."""
    with redirect_stdout(sys.stderr):
        desk = Runtime(choices)
        stderr.mask = desk.mask
        yield desk


def edit(draft: PlanDraft, stderr: Stderr) -> None:
    """Returns to run the plan, or to have it made for another window."""
    asked = draft.request
    _show(draft)
    if draft.complaint:
        stderr.say(f"{draft.complaint.problem} The window stays as it was.")
    while draft.request is asked:
        line = answer_to("review> ")
        if line is None or line.lower() in ("q", "quit", "exit", "n", "no"):
            raise KeyboardInterrupt
        if line.lower() in ("", "run", "y", "yes"):
            return
        try:
            _obey(line, draft)
        except UsageError as error:
            stderr.say(str(error))


def _obey(line: str, draft: PlanDraft) -> None:
    verb, _, rest = " ".join(line.split()).partition(" ")
    if verb.lower() == "window" and rest:
        return draft.move(rest)
    change = {"drop": draft.drop, "keep": draft.keep}.get(verb.lower())
    if not (change and rest):
        raise UsageError(_MENU)
    before = draft.selection
    try:
        for name in rest.replace(",", " ").split():
            change(name)
    except UsageError:
        draft.selection = before
        raise
    return _show(draft)


def _show(draft: PlanDraft) -> None:
    print(f"\n{as_text(draft.shown, False, sys.stderr)}\n{_MENU}", file=sys.stderr)
