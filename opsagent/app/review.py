"""`--review`: a person sees the plan, and may drop tasks or move the window before it runs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from opsagent.app.runtime import OpenSources, Runtime
from opsagent.domain.plan import TaskRecord, TaskStatus
from opsagent.domain.report import DryRun, Report
from opsagent.errors import UsageError
from opsagent.supervisor.planner import ProposedPlan
from opsagent.supervisor.scope import Request
from opsagent.supervisor.supervisor import Review
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.units import HOUR

_DURATION = re.compile(r"(\d+(\.\d+)? ?(s|m|h|d|w|min|minutes?|hours?|days?) ?)+")
_TIMES_OF_DAY = re.compile(r"\d\d?(:\d\d)? ?([ap]m)?( ?(to|-|–) ?\d\d?(:\d\d)? ?([ap]m)?)?")


@dataclass
class PlanDraft:
    """The plan that a person edits. Each method raises `UsageError` for an edit that fails."""

    dry_run: DryRun
    proposed: ProposedPlan
    request: Request
    window_error: UsageError | None = None  # why the last window asked for could not be used

    @property
    def shown(self) -> DryRun:
        kept = [TaskRecord.of(task, TaskStatus.PLANNED) for task in self.proposed.plan.tasks]
        return self.dry_run.model_copy(update={"tasks": self.proposed.with_dropped(kept)})

    def drop(self, name: str) -> None:
        self.proposed = self.proposed.dropping(name)

    def keep(self, name: str) -> None:
        self.proposed = self.proposed.keeping(name)

    def move_window(self, when: str) -> None:
        """Move the window to `when`, which is written as for --at or --since."""
        times = TimeFlags(since=when) if _DURATION.fullmatch(when) else TimeFlags(at=when)
        now = self.request.now
        if _TIMES_OF_DAY.fullmatch(when):  # they are meant on the day that is shown
            now = min(now, self.dry_run.scope.end + 12 * HOUR)
        try:
            asked = asked_time("", times, now, self.request.zone)
        except UsageError as error:
            fix = "Give a past time, a range or a length: 22:00, 21:30 to 23:00, or 2h."
            raise UsageError(re.sub(r"--\w+", "the window", error.problem, count=1), fix) from None
        self.request = replace(self.request, time=times, when=asked)


class _WindowMovedError(Exception):
    """Stops a run before its tasks start, so that it can be planned again for another window."""

    def __init__(self, request: Request) -> None:
        self.request = request


def run_with_review(
    runtime: Runtime,
    opened: OpenSources,
    request: Request,
    run: Callable[[OpenSources, Request, Review], Report],
    edit: Callable[[PlanDraft], None],
) -> Report:
    """Plan and show the plan until it is approved, and then run it.

    `edit` returns when the person approves the plan or moves the window.
    """
    dropped_agents: list[str] = []
    window_error: UsageError | None = None

    def review(dry_run: DryRun, proposed: ProposedPlan) -> ProposedPlan:
        nonlocal dropped_agents, window_error
        draft = PlanDraft(dry_run, proposed.without_agents(dropped_agents), request, window_error)
        edit(draft)
        dropped_agents, window_error = draft.proposed.dropped_agents, None
        if draft.request is not request:
            raise _WindowMovedError(draft.request)
        return draft.proposed

    last_shown = request
    while True:
        try:
            return run(opened, request, review)
        except _WindowMovedError as moved:
            last_shown, request = request, moved.request
        except UsageError as error:  # such as a --service that has no data in the new window
            if request is last_shown:
                raise
            request, window_error = last_shown, error
        if opened.live:  # the servers' clients cache what they learn about one window
            opened = runtime.require_sources()
