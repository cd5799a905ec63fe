"""`--since deploy`: a window that starts at the latest release of the services asked about."""

import re
from dataclasses import replace

from opsagent.diagnosis.triggers import ROLLOUTS, dated
from opsagent.domain.plan import Plan, Task
from opsagent.domain.scope import Scope
from opsagent.errors import NoWindowError, UsageError
from opsagent.supervisor.request import Request
from opsagent.supervisor.scheduler import Scheduler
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
