"""One question, ready to be run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent import app
from opsagent.domain.events import Context, Listener
from opsagent.domain.report import DryRun, Report
from opsagent.errors import UsageError
from opsagent.runs import links, manuals, past
from opsagent.runs.desk import OpenSources, Runtime, ShowReading, unseen
from opsagent.runs.traced import traced
from opsagent.supervisor.scope import Request, find_scope
from opsagent.supervisor.supervisor import Supervisor
from opsagent.timeparse.parse import TimeFlags
from opsagent.util.concurrency import Deadline

if TYPE_CHECKING:
    from opsagent.sources.recording.record import Recorder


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
        return past.save_report(self.unfiled(listener), self.desk)

    def unfiled(self, listener: Listener, cancel: Deadline | None = None) -> Report:
        """Once `cancel` is cancelled, it stops its work and raises `OutOfTimeError`."""
        with traced(self.desk, listener) as watched:
            report = replace(self.supervisor, cancel=cancel).investigate(self.request, watched)
        report = links.with_links(report, self.desk)
        return manuals.with_runbooks(report, self.desk, self._services)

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
    recorder = app.build_recorder(record) if record else None
    opened = desk.open_some(showing)
    return investigation_of(desk, opened, desk.request(question, times, opened), recorder)


def investigation_of(
    desk: Runtime, opened: OpenSources, request: Request, recorder: "Recorder | None" = None
) -> Investigation:
    supervisor = app.build_supervisor(
        desk.settings, opened.sources, desk.mask, desk.roster, recorder, opened.replayed
    )
    return Investigation(desk, supervisor, request, recorder)
