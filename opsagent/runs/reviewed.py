"""An investigation whose plan a person sees, and may change, before it runs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from opsagent.domain.events import Listener
from opsagent.domain.plan import TaskRecord, TaskStatus
from opsagent.domain.report import DryRun, Report
from opsagent.errors import UsageError
from opsagent.runs.investigation import Investigation, investigation_of
from opsagent.supervisor.planner import Selection
from opsagent.supervisor.scope import Request
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.units import HOUR

_DURATION = re.compile(r"(\d+(\.\d+)? ?(s|m|h|d|w|min|minutes?|hours?|days?) ?)+")
_ONLY_CLOCKS = re.compile(r"\d\d?(:\d\d)? ?([ap]m)?( ?(to|-|–) ?\d\d?(:\d\d)? ?([ap]m)?)?")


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
