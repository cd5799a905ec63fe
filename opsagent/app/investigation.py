"""Prepares and runs one investigation."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent.app import links
from opsagent.app.history import save_report, with_runbooks
from opsagent.app.runtime import (
    OpenSources,
    Runtime,
    ShowReading,
    build_recorder,
    build_supervisor,
    unseen,
)
from opsagent.domain.events import Context, Event, Failure, Listener, RunFailed
from opsagent.domain.evidence import AlertGroup
from opsagent.domain.plan import TaskRecord, TaskStatus
from opsagent.domain.report import DryRun, Report
from opsagent.errors import UsageError
from opsagent.sources.alerts import MAX_BYTES, read_webhook
from opsagent.supervisor.alerts import leading
from opsagent.supervisor.planner import Selection
from opsagent.supervisor.scope import Request, find_scope
from opsagent.supervisor.supervisor import Supervisor
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.concurrency import Deadline, trace_context, working_for
from opsagent.util.units import HOUR, listed

if TYPE_CHECKING:
    from opsagent.sources.recording.record import Recorder
    from opsagent.tracing.export import Sender

_ASKING = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)

_STDIN = Path("-")

_DURATION = re.compile(r"(\d+(\.\d+)? ?(s|m|h|d|w|min|minutes?|hours?|days?) ?)+")
_ONLY_CLOCKS = re.compile(r"\d\d?(:\d\d)? ?([ap]m)?( ?(to|-|–) ?\d\d?(:\d\d)? ?([ap]m)?)?")


def traced(desk: Runtime, listener: Listener) -> AbstractContextManager[Listener]:
    """The trace is sent from another thread, once the block has ended."""
    if not (_is_asked_for() and _sender().is_ready()):
        return nullcontext(listener)
    return (_within_question if trace_context().question else _new_trace)(desk, listener)


@contextmanager
def _within_question(desk: Runtime, listener: Listener) -> Iterator[Listener]:
    """Its events reach that question's trace already."""
    try:
        yield listener
    except Exception as error:
        listener(RunFailed(Failure.of(error, desk.mask(str(error)))))
        raise


@contextmanager
def _new_trace(desk: Runtime, listener: Listener) -> Iterator[Listener]:
    from opsagent.tracing.spans import RunTrace, SpanTree, surrounding_span

    sender, tree, failure = _sender(), SpanTree(), None

    def tell_both(event: Event) -> None:
        tree(event)
        listener(event)

    try:
        with working_for(tool_call=0):
            yield tell_both
    except BaseException as error:
        failure = Failure.of(error, str(error))
        raise
    finally:
        if root := tree.close(failure):
            sender.send(RunTrace(tree.id, root, surrounding_span(), desk.settings, desk.mask))


def flush_traces() -> None:
    """Waits briefly for those that are unsent. Only an end that skips `atexit` needs it."""
    if _is_asked_for():
        _sender().flush()


def _sender() -> "Sender":
    from opsagent.tracing.export import current_sender

    return current_sender()


def _is_asked_for() -> bool:
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    none = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    return not (disabled or none) and any(os.environ.get(name, "").strip() for name in _ASKING)


@dataclass(frozen=True, slots=True)
class Investigation:
    desk: Runtime
    supervisor: Supervisor
    request: Request
    recorder: "Recorder | None"

    def plan(self, listener: Listener) -> DryRun:
        with traced(self.desk, listener) as watched:
            return self.supervisor.dry_run(self.request, watched)

    def report(self, listener: Listener = lambda event: None) -> Report:
        return save_report(self.unfiled(listener), self.desk)

    def unfiled(self, listener: Listener, cancel: Deadline | None = None) -> Report:
        """Once `cancel` is cancelled, it stops its work and raises `OutOfTimeError`."""
        with traced(self.desk, listener) as watched:
            report = replace(self.supervisor, cancel=cancel).investigate(self.request, watched)
        report = links.with_links(report, self.desk)
        return with_runbooks(report, self.desk, self._services)

    def _services(self, context: Context) -> list[str]:
        sources = self.supervisor.sources
        if places := sources.places():
            return [place.name for place in places.values()]
        with replace(context, gaps=[]).sooner(0.2) as hurried:
            return find_scope(self.request, sources, {}, hurried).names.known


def prepare(
    desk: Runtime,
    question: str,
    times: TimeFlags,
    record: Path | None = None,
    showing: ShowReading = unseen,
) -> Investigation:
    if not question.strip():
        raise UsageError("The question is empty.", 'Ask one, such as "why is checkout slow?".')
    recorder = build_recorder(record) if record else None
    opened = desk.open_some(showing)
    return investigation_of(desk, opened, desk.request(question, times, opened), recorder)


def investigation_of(
    desk: Runtime, opened: OpenSources, request: Request, recorder: "Recorder | None" = None
) -> Investigation:
    supervisor = build_supervisor(
        desk.settings, opened.sources, desk.mask, desk.roster, recorder, opened.replayed
    )
    return Investigation(desk, supervisor, request, recorder)


def prepare_for_alerts(
    desk: Runtime,
    group: AlertGroup,
    question: str | None = None,
    times: TimeFlags | None = None,
    record: Path | None = None,
    showing: ShowReading = unseen,
) -> Investigation:
    """A question, times and --service beat what the alerts say."""
    if not group.alerts:
        raise UsageError("There is no alert to investigate.", "Give one, or ask a question.")
    recorder = build_recorder(record) if record else None
    opened = desk.open_some(showing)
    asked = (question or "").strip()
    request = desk.request(asked or _question_about(group), times or TimeFlags(), opened)
    request = replace(request, alerts=group.alerts, own_words=bool(asked))
    return investigation_of(desk, opened, request, recorder)


def read_alerts(desk: Runtime, given: Path | bytes) -> AlertGroup:
    """A file, standard input for `-`, or the body itself."""
    if isinstance(given, bytes):
        body, origin = given, "the body"
    else:
        origin = "standard input" if given == _STDIN else str(given)
        try:
            body = _piped(desk) if given == _STDIN else _stored(given)
        except OSError as error:
            fix = "Give --alert a file that holds a webhook's body, or - for standard input."
            if str(given).isalnum():
                fix += f" For an alert that fires: opsagent alerts {given}"
            raise UsageError(f"Cannot read {origin}: {error.strerror}.", fix) from None
    return read_webhook(body, origin, desk.mask, desk.clock(None)[0])


def _stored(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _piped(desk: Runtime) -> bytes:
    if _STDIN in desk.choices.paths:
        raise UsageError(
            "--alert - and --from - cannot both read standard input.", "Give one of them a file."
        )
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("Nothing is piped to --alert -.", "Pipe a body in, or name a file.")
    return sys.stdin.buffer.read(MAX_BYTES + 1)


def _question_about(group: AlertGroup) -> str:
    names = list(dict.fromkeys(alert.name for alert in leading(group.alerts)))
    return f"Why did the alert{'s' * (len(names) > 1)} {listed(names, 2)} fire?"


@dataclass
class PlanDraft:
    """What the person changes. Each method raises `UsageError` for what it cannot do."""

    planned: DryRun
    selection: Selection
    request: Request
    complaint: UsageError | None = None  # about the window that was last asked for

    @property
    def shown(self) -> DryRun:
        kept = [TaskRecord.of(task, TaskStatus.PLANNED) for task in self.selection.plan.tasks]
        return self.planned.model_copy(update={"tasks": self.selection.with_dropped(kept)})

    def drop(self, name: str) -> None:
        self.selection = self.selection.dropping(name)

    def keep(self, name: str) -> None:
        self.selection = self.selection.keeping(name)

    def move(self, when: str) -> None:
        """Takes what --at or --since does."""
        times = TimeFlags(since=when) if _DURATION.fullmatch(when) else TimeFlags(at=when)
        now = self.request.now
        if _ONLY_CLOCKS.fullmatch(when):  # they are meant on the day that is shown
            now = min(now, self.planned.scope.end + 12 * HOUR)
        try:
            asked = asked_time("", times, now, self.request.zone)
        except UsageError as error:
            fix = "Give a past time, a range or a length: 22:00, 21:30 to 23:00, or 2h."
            raise UsageError(re.sub(r"--\w+", "the window", error.problem, count=1), fix) from None
        self.request = replace(self.request, time=times, when=asked)


class _WindowMovedError(Exception):
    """Ends a run before its tasks: another window has other services, and may get another plan."""


@dataclass
class Review:
    ready: Investigation
    edit: Callable[[PlanDraft], None]  # returns once the plan is approved, or the window is moved
    _draft: PlanDraft | None = None
    _complaint: UsageError | None = None

    def report(self, listener: Listener) -> Report:
        last_shown = self.ready.request
        while True:
            supervisor = replace(self.ready.supervisor, review=self._approved)
            try:
                return replace(self.ready, supervisor=supervisor).report(listener)
            except _WindowMovedError:
                assert self._draft
                last_shown = self.ready.request
                self.ready = _asking(self.ready, self._draft.request)
            except UsageError as error:  # such as a --service that has no data in the new window
                if self.ready.request is last_shown:
                    raise
                self.ready, self._complaint = _asking(self.ready, last_shown), error

    def _approved(self, planned: DryRun, whole: Selection) -> Selection:
        selection = whole.without_agents(
            self._draft.selection.dropped_agents if self._draft else ()
        )
        self._draft = PlanDraft(planned, selection, self.ready.request, self._complaint)
        self._complaint = None
        self.edit(self._draft)
        if self._draft.request is not self.ready.request:
            raise _WindowMovedError
        return self._draft.selection


def _asking(ready: Investigation, request: Request) -> Investigation:
    """Servers keep what they learn of one span, so they are opened anew. Files stay read."""
    desk = ready.desk
    if desk.choices.paths or desk.choices.demo:
        return replace(ready, request=request)
    return investigation_of(desk, desk.open_some(), request, ready.recorder)
