"""Runs the breakdown and the search for rare lines on the first suspects."""

from collections.abc import Callable, Sequence
from functools import partial

from opsagent.agents.base import Lead
from opsagent.agents.digging import Trouble, if_exact
from opsagent.agents.logs.breakdown import LogBreakdown
from opsagent.agents.logs.rare_lines import RareLines
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import LOG_SIGNALS
from opsagent.sources.protocols import LogSource
from opsagent.util.concurrency import side_by_side

_MAX_SERVICES = 6


def details_in_logs(source: LogSource, lead: Lead) -> list[Evidence]:
    first = lead.suspects[0]

    def break_down(trouble: Trouble, context: Context) -> list[Evidence]:
        return LogBreakdown(source, trouble, context).facts()

    def find_rare_lines(context: Context) -> list[Evidence]:
        services = services_near(first.service, lead)
        search = RareLines(source, services, first.onset or 0, lead.scope, context)
        return search.facts(lead.swept, restarted=bool(first.trigger))

    logging = {fact.service for fact in lead.swept if fact.signal in LOG_SIGNALS}
    steps: list[tuple[str, Callable[[Context], Sequence[Evidence]]]] = [
        ("break logs down", partial(break_down, Trouble.of(lead, suspect.service)))
        for suspect in lead.suspects
        if suspect.service in logging
    ]
    steps.append(("look for rare lines", find_rare_lines))
    found = side_by_side(lambda step: if_exact(*step, lead.context), steps, len(steps))
    return [fact for facts in found for fact in facts]


def services_near(service: str, lead: Lead) -> tuple[str, ...]:
    """Return a service and those that it calls. If no call is known, a few services are all."""
    callees = sorted(CallGraph(lead.calls).callees(service))
    few = not lead.calls and len(lead.names.known) <= _MAX_SERVICES
    return tuple(dict.fromkeys([service, *(lead.names.known if few else callees)]))[:_MAX_SERVICES]
