"""Which services and which window a run is about: those of its question, or of its alerts."""

from collections.abc import Mapping
from dataclasses import replace

from opsagent.domain.events import Context
from opsagent.sources.protocols import Sources
from opsagent.supervisor.question_scope import scope_of_question
from opsagent.supervisor.request import Request, Scoped

__all__ = ["MOST_SCOPING_SECONDS", "Request", "Scoped", "find_scope"]

# Listing names is quick on a working server, and a dead one must not use up the tasks' time.
MAX_SCOPING_SECONDS = 10.0


def find_scope(
    request: Request, sources: Sources, aliases: Mapping[str, str], context: Context
) -> Scoped:
    replayed = request.replayed
    alerts, labels = request.alerts, (replayed or request).service_labels
    if replayed and not alerts and replayed.asks_the_same(context.mask(request.question)):
        alerts = replayed.alerts
    if alerts:
        from opsagent.supervisor.alerts.scoping import scope_of_alerts

        request = replace(request, alerts=alerts, service_labels=labels)
        scoped = scope_of_alerts(request, sources, aliases, context)
    else:
        scoped = scope_of_question(request, sources, aliases, context)
    return replace(scoped, alerts=alerts, service_labels=labels)
