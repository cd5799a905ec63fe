"""What commands share once they run: the runtime, progress, `--review`, and writing output.

This module is heavy, so commands import it only after their flags have been read.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TextIO

from opsagent.app.options import RunOptions
from opsagent.app.review import PlanDraft
from opsagent.app.runtime import Runtime
from opsagent.cli.console import Stderr, print_out, prompt
from opsagent.cli.options import Format
from opsagent.domain.events import Event, Listener
from opsagent.domain.report import DryRun, PastIncident, Report
from opsagent.errors import OutputError, UsageError
from opsagent.render.progress import AuditLog, showing_progress, showing_reading
from opsagent.render.shared import as_json
from opsagent.util.files import replace_file

_REVIEW_MENU = "Enter to run · drop TASK · keep TASK · window 22:00 | 21:30-23:00 | 2h · quit"


@contextmanager
def load_runtime(options: RunOptions, stderr: Stderr) -> Iterator[Runtime]:
    """Load the plugins and settings. What a plugin prints inside the block goes to stderr."""
    with redirect_stdout(sys.stderr):
        runtime = Runtime(options, partial(showing_reading, sys.stderr))
        stderr.mask = runtime.mask
        yield runtime


class RunListeners:
    """Passes a run's events to the audit log and the progress display."""

    def __init__(self, audit: Path | None) -> None:
        self._audit_path, self._display = audit, ExitStack()
        self._audit: AuditLog | None = None
        self._progress: Listener | None = None
        self._may_show = True

    def __call__(self, event: Event) -> None:
        # Both open at the first event. Before it, files are read with a bar of their own, and
        # a new audit log could land in the folder of --from or --record.
        if self._audit_path and not self._audit:
            self._audit = AuditLog(self._audit_path)
        if self._may_show:
            self.show_progress()
        for listener in (self._audit, self._progress):
            if listener:
                listener(event)

    def show_progress(self) -> None:
        self._may_show = False
        self._progress = self._display.enter_context(showing_progress(sys.stderr))

    def hide_progress(self) -> None:
        """Close the display, which would overwrite a report or a prompt."""
        self._may_show, self._progress = False, None
        self._display.close()

    def close(self) -> None:
        self.hide_progress()
        if self._audit:
            self._audit.close()


def write_report(
    document: Report | DryRun,
    output_format: Format,
    path: Path | None,
    verbose: bool,
    resolution: PastIncident | None = None,
) -> None:
    """Render and write a report. `resolution` is what the history knows about a saved one."""

    def render(stream: TextIO) -> str:  # each view loads a library of its own
        if output_format is Format.JSON:
            return as_json(document)
        if output_format is Format.MARKDOWN:
            from opsagent.render.markdown import as_markdown

            return as_markdown(document, resolution)
        if output_format is Format.HTML:
            from opsagent.render.html import as_html

            return as_html(document, resolution)
        from opsagent.render.terminal import as_text

        return as_text(document, verbose, stream, resolution)

    write_rendered(render, output_format, path)


def write_text(text: str, output_format: Format, path: Path | None = None) -> None:
    write_rendered(lambda stream: text, output_format, path)


def write_rendered(
    render: Callable[[TextIO], str], output_format: Format, path: Path | None, what: str = "report"
) -> None:
    """Write to `path`, or to standard output if there is none or it cannot be written."""
    if path is None:
        text = render(sys.stdout)
        if output_format is not Format.TERMINAL and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # documents are UTF-8 whatever the locale
        print_out(text)
        return
    try:
        replace_file(path, render(io.StringIO()).encode())
    except OSError as error:
        write_rendered(render, output_format, None)
        raise OutputError(
            f"Cannot write {path}: {error.strerror}.",
            f"The {what} went to standard output instead; check the path given to --output.",
        ) from error


def edit_plan(draft: PlanDraft, listeners: RunListeners, stderr: Stderr) -> None:
    """Run the dialogue of --review, until the plan is approved or the window is moved."""
    request = draft.request
    listeners.hide_progress()
    _show_plan(draft)
    if draft.window_error:
        stderr.say(f"{draft.window_error.problem} The window stays as it was.")
    while draft.request is request:
        line = prompt("review> ")
        if line is None or line.lower() in ("q", "quit", "exit", "n", "no"):
            raise KeyboardInterrupt
        if line.lower() in ("", "run", "y", "yes"):
            break
        try:
            _apply_edit(line, draft)
        except UsageError as error:
            stderr.say(str(error))
    listeners.show_progress()


def _apply_edit(line: str, draft: PlanDraft) -> None:
    verb, _, rest = " ".join(line.split()).partition(" ")
    if verb.lower() == "window" and rest:
        return draft.move_window(rest)
    change = {"drop": draft.drop, "keep": draft.keep}.get(verb.lower())
    if not (change and rest):
        raise UsageError(_REVIEW_MENU)
    before = draft.proposed
    try:
        for name in rest.replace(",", " ").split():
            change(name)
    except UsageError:
        draft.proposed = before
        raise
    return _show_plan(draft)


def _show_plan(draft: PlanDraft) -> None:
    from opsagent.render.terminal import as_text

    print(f"\n{as_text(draft.shown, False, sys.stderr)}\n{_REVIEW_MENU}", file=sys.stderr)
