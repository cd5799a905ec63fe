"""Extra searches for changes: the latest release, and a trigger older than the window."""

import re
from collections.abc import Sequence
from dataclasses import replace

from opsagent.analysis.thresholds import TRIGGER_SECONDS
from opsagent.diagnosis.triggers import ROLLOUTS, dated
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

_DEPLOY = r"(?:the |our |my |this |that )?(?:last |latest )?(?:deploy(?:ment)?|release|roll-?out)"
_IN_A_QUESTION = re.compile(
    rf"(?i)\bsince (?:{_DEPLOY}|(?:we|i|it was) (?:last )?(?:deployed|released))\b"
    r"|(?:发布|上线|部署)(?:以来|之后|以后|后)"
)
_FIX = "Give --since a duration such as 10m, or see docs/changes.md for where releases are read."
# A gate nearly always finds its release in the first, which is far cheaper to search.
_LOOKS_BACK = (HOUR, DAY)


def with_earlier_changes(
    case: DiagnosedFindings, outcomes: Sequence[TaskOutcome], plan: Plan, scheduler: Scheduler
) -> list[TaskOutcome] | None:
    """Asks those who list changes once more, from before the onset. None if there is no need."""
    if not (onset := case.diagnosis.onset):
        return None
    short = {
        one.record.id
        for one in outcomes
        if one.finding and (one.finding.changes_since or 0) > onset - TRIGGER_SECONDS
    }
    tasks = [task.model_copy(update={"depends_on": ()}) for task in plan.tasks if task.id in short]
    if not tasks:
        return None
    earlier = case.scope.model_copy(update={"baseline_start": onset - TRIGGER_SECONDS})
    again = replace(scheduler, dig=None, optional=True).run(Plan(tasks=tuple(tasks)), earlier)
    by_id = {one.record.id: one for one in again}
    return [
        _joined(one, by_id[one.record.id]) if one.record.id in by_id else one for one in outcomes
    ]


def _joined(first: TaskOutcome, second: TaskOutcome) -> TaskOutcome:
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
    found = first.finding.model_copy(update={"evidence": (*newer, *older), "gaps": gaps})
    return replace(first, finding=found)


def asks_since_deploy(request: Request) -> bool:
    """A time in the question wins, as in "since the deploy at 14:00"."""
    flags, replayed = request.time, request.replayed
    if request.when or (request.alerts and not request.own_words and flags == TimeFlags()):
        return False
    if flags == TimeFlags():
        repeats = replayed and replayed.asks_the_same(request.question)
        named = _IN_A_QUESTION.search(request.question) and not repeats
        return bool(named) and not asked_time(request.question, flags, request.now, request.zone)
    if not re.fullmatch(_DEPLOY, (flags.since or "").strip(), re.IGNORECASE):
        return False
    if replace(flags, since=None) != TimeFlags():
        raise UsageError(
            "--since deploy cannot be used with --at, --start or --end.",
            "To look at an earlier release, move the present with --now.",
        )
    return not (replayed and replayed.time_flags == request.time_flags(str))


def since_latest_release(scope: Scope, scheduler: Scheduler) -> AskedTime:
    """For several services, the earliest of their latest releases; for none, any service's."""
    agents = [worker.id for worker in scheduler.workers.values() if worker.lists_changes]
    plan = Plan(tasks=tuple(Task(id=f"releases-{agent}", agent=agent) for agent in agents))
    if not agents:
        raise UsageError("There is no source of releases to find the deploy in.", _FIX)
    latest: dict[str, float] = {}
    for seconds in _LOOKS_BACK:
        start = scope.end - seconds
        outcomes = scheduler.run(
            plan, scope.model_copy(update={"start": start, "baseline_start": start})
        )
        faults = [one.record.error for one in outcomes if not one.finding]
        faults += [g.text for one in outcomes if one.finding for g in one.finding.gaps if g.partial]
        if faults:  # an older release would pass for the latest
            raise NoWindowError(f"Could not look for the latest release: {faults[0]}")
        findings = filter(None, (outcome.finding for outcome in outcomes))
        for one in dated(fact for finding in findings for fact in finding.evidence):
            if one.change.kind in ROLLOUTS and scope.end - DAY <= one.time < scope.end:
                latest[one.fact.service] = max(one.time, latest.get(one.fact.service, 0))
        if latest and latest.keys() >= {*scope.services}:
            break
    times = [latest[name] for name in scope.services if name in latest]
    if not (times or (latest and not scope.services)):
        whom = listed(list(scope.services)) or "any service"
        raise UsageError(f"No release of {whom} was found in the last day.", _FIX)
    return AskedTime(Span(min(times) if times else max(latest.values()), scope.end), None)
