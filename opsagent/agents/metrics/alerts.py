"""Adds the alerts that fired to a sweep. They rule `healthy` out, but name no suspect."""

from dataclasses import replace

from opsagent.agents.worker import Assignment
from opsagent.domain.evidence import Finding
from opsagent.errors import OpsagentError, OutOfTimeError
from opsagent.sources.protocols import AlertSource

# The sweep is done by now, and should not wait long for what can only withhold an all-clear.
_MAX_SECONDS, _SHARE_OF_TIME_LEFT = 5.0, 0.5


def with_fired_alerts(found: Finding, source: AlertSource, assignment: Assignment) -> Finding:
    scope, context = assignment.scope, replace(assignment.context, gaps=[])
    share = min(_SHARE_OF_TIME_LEFT, _MAX_SECONDS / max(context.deadline.remaining, 1))
    alerts = []
    try:
        with context.sooner(share) as hurried:
            alerts = source.fired(scope.with_baseline, scope.window, hurried)
    except OpsagentError as error:
        why = "it took too long." if isinstance(error, OutOfTimeError) else str(error)
        context.note_gap(f"Could not read which alerts fired: {why}", blind=True)
    # What was measured is whole, but an alert that was not read may be firing.
    unread = {"partial": False, "blind": True}
    gaps = [gap.model_copy(update=unread) if gap.partial else gap for gap in context.gaps]
    return found.model_copy(update={"alerts": tuple(alerts), "gaps": (*found.gaps, *gaps)})
