"""Runs one investigation. The command line, the server and the Python API all call this."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent.app import history
from opsagent.app.review import PlanDraft, run_with_review
from opsagent.app.runbooks import runbook_for
from opsagent.app.runtime import OpenSources, Runtime
from opsagent.app.tracing import traced
from opsagent.domain.events import Context, Listener
from opsagent.domain.evidence import AlertGroup, Evidence, Gap
from opsagent.domain.report import DiagnosedFindings, DryRun, PastIncident, Report, RunbookSection
from opsagent.domain.scope import Scope
from opsagent.errors import OutputError, UsageError
from opsagent.render.shared import safe_link
from opsagent.settings.schema import GrafanaSettings
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.location import check_folder_is_empty
from opsagent.supervisor.scope import Request, find_scope
from opsagent.supervisor.supervisor import Review
from opsagent.util.concurrency import Deadline
from opsagent.util.units import listed

if TYPE_CHECKING:
    from opsagent.sources.recording.record import Recorder

_STDIN = Path("-")


class UnsavedRecordingError(OutputError):
    """The recording could not be written. It carries the report, which must not be lost too."""

    def __init__(self, cause: OutputError, report: Report) -> None:
        super().__init__(cause.problem, cause.fix)
        self.report = report


def investigate(
    runtime: Runtime,
    question: str = "",
    alerts: AlertGroup | None = None,
    *,
    listener: Listener = lambda event: None,
    record: Path | None = None,
    edit_plan: Callable[[PlanDraft], None] | None = None,
    cancel: Deadline | None = None,
    caller_saves: bool = False,
) -> Report:
    """Investigate a question or a group of alerts, and return the report.

    `edit_plan` lets a person change the plan before it runs. When `cancel` is cancelled, the
    work stops and `OutOfTimeError` is raised. The report is saved if the options say so,
    unless the caller does that itself.
    """
    _check_asked(question, alerts)
    recorder = _recorder(record) if record else None
    opened = runtime.require_sources()
    request = _request(runtime, opened, question, alerts)
    run = partial(run_request, runtime, listener=listener, cancel=cancel, recorder=recorder)
    if edit_plan:
        report = run_with_review(runtime, opened, request, run, edit_plan)
    else:
        report = run(opened, request)
    if not caller_saves:
        report = history.save_report(report, runtime)
    try:
        if recorder:
            recorder.save()
    except OutputError as error:
        raise UnsavedRecordingError(error, report) from error
    return report


def plan_only(
    runtime: Runtime, question: str, alerts: AlertGroup | None, listener: Listener
) -> DryRun:
    """Return the scope and the plan of an investigation, and run none of its tasks."""
    _check_asked(question, alerts)
    opened = runtime.require_sources()
    request, supervisor = _request(runtime, opened, question, alerts), runtime.supervisor(opened)
    with traced(runtime, listener) as traced_listener:
        return supervisor.dry_run(request, traced_listener)


def run_request(
    runtime: Runtime,
    opened: OpenSources,
    request: Request,
    review: Review | None = None,
    *,
    listener: Listener,
    cancel: Deadline | None = None,
    recorder: "Recorder | None" = None,
) -> Report:
    """Run the supervisor on sources that are already open. The report is not saved."""
    supervisor = runtime.supervisor(opened, recorder)
    references = _TeamReferences(runtime, supervisor.sources, request)
    with traced(runtime, listener) as traced_listener:
        return supervisor.investigate(
            request, traced_listener, references=references, review=review, cancel=cancel
        )


@dataclass(frozen=True)
class _TeamReferences:
    """Finds what a report refers to in the team's Grafana, runbooks and history."""

    runtime: Runtime
    sources: Sources
    request: Request

    def link(self, fact: Evidence, scope: Scope) -> str | None:
        """Return a plugin's own link if it is safe, or else one to Grafana. No server is asked."""
        settings = self.runtime.settings
        link, grafana = safe_link(fact.link), settings.table("grafana", GrafanaSettings)
        if link or self.sources.simulated or not (grafana.url or grafana.public_url):
            return link
        from opsagent.app.links import explore_link  # loads the PromQL parser

        return safe_link(explore_link(fact, scope, settings))

    def runbooks(self, findings: DiagnosedFindings, gaps: list[Gap]) -> list[RunbookSection]:
        return runbook_for(findings, self.runtime, self._known_services, gaps)

    def similar(self, findings: DiagnosedFindings, gaps: list[Gap]) -> list[PastIncident]:
        return history.similar_incidents(findings, self.runtime, gaps)

    def _known_services(self, context: Context) -> list[str]:
        if places := self.sources.places():
            return [place.name for place in places.values()]
        with replace(context, gaps=[]).sooner(0.2) as brief:
            return find_scope(self.request, self.sources, {}, brief).names.known


def _check_asked(question: str, alerts: AlertGroup | None) -> None:
    if alerts is None and not question.strip():
        raise UsageError("The question is empty.", 'Ask one, such as "why is checkout slow?".')
    if alerts is not None and not alerts.alerts:
        raise UsageError("There is no alert to investigate.", "Give one, or ask a question.")


def _recorder(folder: Path) -> "Recorder":
    from opsagent.sources.recording.record import Recorder

    check_folder_is_empty(folder)
    return Recorder(folder)


def _request(
    runtime: Runtime, opened: OpenSources, question: str, group: AlertGroup | None
) -> Request:
    if group is None:
        return runtime.request(question, opened)
    from opsagent.supervisor.alerts import leading_alerts

    names = list(dict.fromkeys(alert.name for alert in leading_alerts(group.alerts)))
    generated = f"Why did the alert{'s' * (len(names) > 1)} {listed(names, 2)} fire?"
    request = runtime.request(question.strip() or generated, opened)
    return replace(request, alerts=group.alerts, question_is_generated=not question.strip())


def read_alerts(runtime: Runtime, body: Path | bytes) -> AlertGroup:
    """Read a webhook's body from bytes, from a file, or from standard input for `-`."""
    from opsagent.sources.alerts import MAX_WEBHOOK_BYTES, read_webhook

    origin = "the body"
    if isinstance(body, Path):
        path, origin = body, "standard input" if body == _STDIN else str(body)
        try:
            body = (
                _read_stdin(runtime, MAX_WEBHOOK_BYTES)
                if path == _STDIN
                else _read(path, MAX_WEBHOOK_BYTES)
            )
        except OSError as error:
            fix = "Give --alert a file that holds a webhook's body, or - for standard input."
            if str(path).isalnum():
                fix += f" For an alert that fires: opsagent alerts {path}"
            raise UsageError(f"Cannot read {origin}: {error.strerror}.", fix) from None
    return read_webhook(body, origin, runtime.mask, runtime.clock()[0])


def _read(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        return file.read(limit + 1)


def _read_stdin(runtime: Runtime, limit: int) -> bytes:
    if _STDIN in runtime.options.paths:
        raise UsageError(
            "--alert - and --from - cannot both read standard input.", "Give one of them a file."
        )
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("Nothing is piped to --alert -.", "Pipe a body in, or name a file.")
    return sys.stdin.buffer.read(limit + 1)
