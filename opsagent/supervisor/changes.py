"""Extra searches for changes: the latest release, and a trigger older than the window."""

import re
from collections.abc import Sequence
from dataclasses import replace

from opsagent.analysis.thresholds import RELATED_SECONDS, TRIGGER_SECONDS
from opsagent.diagnosis.triggers import ROLLOUTS, dated_changes
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import Plan, Task
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import NoWindowError, UsageError
from opsagent.supervisor.scheduler import Scheduler, TaskOutcome
from opsagent.supervisor.scope import Request
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.units import DAY, HOUR, Span, listed

_DEPLOY_WORDS = (
    r"(?:the |our |my |this |that )?(?:last |latest )?(?:deploy(?:ment)?|release|roll-?out)"
)
_SINCE_DEPLOY = re.compile(
    rf"(?i)\bsince (?:{_DEPLOY_WORDS}|(?:we|i|it was) (?:last )?(?:deployed|released))\b"
    r"|(?:发布|上线|部署)(?:以来|之后|以后|后)"
)
_AFTER_DEPLOY = (
    rf"(?i)\b(?:after|following|(?:fine|ok|worked|working) (?:before|until)) {_DEPLOY_WORDS}\b"
)
_NO_RELEASE_FIX = (
    "Give --since a duration such as 10m, "
    "or see docs/reference/changes.md for where releases are read."
)
# A gate nearly always finds its release in the last hour, which is far cheaper to search.
_LOOKBACK_SECONDS = (HOUR, DAY)


def with_earlier_changes(
    diagnosed: DiagnosedFindings, outcomes: Sequence[TaskOutcome], plan: Plan, scheduler: Scheduler
) -> list[TaskOutcome] | None:
    """Search for changes again from before the onset. Return None if that was covered."""
    if not (onset := diagnosed.diagnosis.onset):
        return None
    short = {  # the tasks that did not look far enough back
        outcome.record.id
        for outcome in outcomes
        if outcome.finding and (outcome.finding.changes_since or 0) > onset - TRIGGER_SECONDS
    }
    tasks = [task.model_copy(update={"depends_on": ()}) for task in plan.tasks if task.id in short]
    if not tasks:
        return None
    earlier = diagnosed.scope.model_copy(update={"baseline_start": onset - TRIGGER_SECONDS})
    again = replace(scheduler, dig=None, optional=True).run(Plan(tasks=tuple(tasks)), earlier)
    by_id = {outcome.record.id: outcome for outcome in again}
    return [
        _joined(outcome, by_id[outcome.record.id]) if outcome.record.id in by_id else outcome
        for outcome in outcomes
    ]


def _joined(first: TaskOutcome, second: TaskOutcome) -> TaskOutcome:
    """Add the older changes that the second search found to the outcome of the first."""
    assert first.finding
    since = first.finding.changes_since or 0
    failed = Gap(text=f"Could not look for changes before the onset: {second.record.error}")
    older = [
        fact.model_copy(update={"id": f"{fact.id}-earlier"})
        for fact in (second.finding.evidence if second.finding else ())
        if fact.change and (fact.onset or since) < since
    ]
    # "No release since then" says nothing of an earlier onset.
    newer = [f for f in first.finding.evidence if f.change or f.signal is not Signal.CHANGE]
    unreleased = [f for f in (second.finding.evidence if second.finding else ()) if not f.onset]
    older += [fact.model_copy(update={"id": f"{fact.id}-earlier"}) for fact in unreleased]
    gaps = (*first.finding.gaps, *(second.finding.gaps if second.finding else [failed]))
    merged = first.finding.model_copy(update={"evidence": (*newer, *older), "gaps": gaps})
    return replace(first, finding=merged)


def asks_since_deploy(request: Request) -> bool:
    """Whether the window starts at the latest release.

    It does not if the question also names a time, as in "since the deploy at 14:00".
    """
    flags, replayed = request.time, request.replayed
    if request.when or (request.alerts and request.question_is_generated and flags == TimeFlags()):
        return False
    if flags == TimeFlags():
        repeats = replayed and replayed.asks_the_same(request.question)
        named = _SINCE_DEPLOY.search(request.question) and not repeats
        return bool(named) and not asked_time(request.question, flags, request.now, request.zone)
    if not re.fullmatch(_DEPLOY_WORDS, (flags.since or "").strip(), re.IGNORECASE):
        return False
    if replace(flags, since=None) != TimeFlags():
        raise UsageError(
            "--since deploy cannot be used with --at, --start or --end.",
            "To look at an earlier release, move the present with --now.",
        )
    return not (replayed and replayed.time_flags == request.time_flags(str))


def mentions_deploy(request: Request) -> bool:
    """Whether the only time is one such as "10 minutes after the deploy".

    Unlike "since the deploy", that asks for no exact window, so it is no error to find no release.
    """
    if request.when or request.alerts or request.replayed or request.time != TimeFlags():
        return False
    return bool(re.search(_AFTER_DEPLOY, request.question)) and not asked_time(
        request.question, request.time, request.now, request.zone
    )


def last_hour(request: Request, extent: Span | None) -> AskedTime:
    """Return the last hour that has data, in which to list the services."""
    end = min(request.now, extent.end) if extent else request.now
    return AskedTime(Span(end - HOUR, end), None)


def since_latest_release(scope: Scope, now: float, scheduler: Scheduler) -> AskedTime:
    """Return the window since the latest release of the services asked about, or else of any.

    With several services, it starts at the earliest of their latest releases.
    """
    agents = [worker.id for worker in scheduler.workers.values() if worker.lists_changes]
    plan = Plan(tasks=tuple(Task(id=f"releases-{agent}", agent=agent) for agent in agents))
    if not agents:
        raise UsageError("There is no source of releases to find the deploy in.", _NO_RELEASE_FIX)
    latest: dict[str, float] = {}
    for seconds in _LOOKBACK_SECONDS:
        start = scope.end - seconds
        outcomes = scheduler.run(
            plan, scope.model_copy(update={"start": start, "baseline_start": start})
        )
        findings = [outcome.finding for outcome in outcomes if outcome.finding]
        faults = [outcome.record.error for outcome in outcomes if not outcome.finding]
        faults += [gap.text for finding in findings for gap in finding.gaps if gap.partial]
        if faults:  # an older release would pass for the latest
            raise NoWindowError(f"Could not look for the latest release: {faults[0]}")
        for seen in dated_changes(fact for finding in findings for fact in finding.evidence):
            if seen.change.kind in ROLLOUTS and scope.end - DAY <= seen.time < scope.end:
                latest[seen.fact.service] = max(seen.time, latest.get(seen.fact.service, 0))
        if latest and latest.keys() >= {*scope.services}:
            break
    times = [latest[name] for name in scope.services if name in latest]
    if not (times or (latest and not scope.services)):
        whom = listed(list(scope.services)) or "any service"
        raise UsageError(f"No release of {whom} was found in the last day.", _NO_RELEASE_FIX)
    released = min(times) if times else max(latest.values())
    # Files may end too soon after the release to judge it. Ending the window now shows that gap.
    end = now if scope.end - released < RELATED_SECONDS else scope.end
    return AskedTime(Span(released, end), None)
