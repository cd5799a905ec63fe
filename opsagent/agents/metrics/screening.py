"""Decides whose metrics to read, where reading all of a large fleet's would strain the server."""

from collections.abc import Mapping, Sequence

from opsagent.agents.base import Assignment
from opsagent.agents.evidence import is_overdue
from opsagent.agents.metrics.readings import is_request_rate
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series
from opsagent.util.units import MINUTE


def services_near_gate(task: Assignment) -> set[str]:
    """Return the named services, their callers, and all that they depend on."""
    graph, asked = CallGraph(task.calls), task.scope.services
    return {*asked}.union(*map(graph.below, asked), *map(graph.callers, asked))


def reported_throughout(overview: Sequence[Series], scope: Scope) -> bool:
    """Return whether each named service has requests from the baseline to the end.

    Otherwise only the rest of the fleet can tell whether it, or the monitoring, came or went.
    """
    steady = {
        series.service
        for series in filter(is_request_rate, overview)
        if series.times[0] <= scope.baseline_start + 2 * series.step + MINUTE
        if not is_overdue(series, scope.end, MINUTE)
    }
    return steady.issuperset(scope.services)


def services_to_examine(moved: Mapping[str, float], silent: set[str], task: Assignment) -> set[str]:
    """Return the services whose resources matter. `moved` has the strength of each one's change."""
    scope, graph = task.scope, CallGraph(task.calls)
    wanted = {*scope.services, *moved, *silent}
    if scope.confined:
        # A gate asks for the cause, and its callers show only the effect.
        causing = {*scope.services}.union(*map(graph.below, scope.services))
        wanted -= {name for name in wanted - causing if graph.below(name) & {*scope.services}}
    worse_callees = {
        name: {callee for callee in graph.callees(name) if moved.get(callee, 0) > strength}
        for name, strength in moved.items()
    }
    origins = {name for name in wanted if not worse_callees.get(name)}
    # A direct caller may have overloaded an origin. Those further up only suffer from it.
    callers = {name for name in wanted - origins if worse_callees[name] & origins}
    # A callee that served normally can still have one bad endpoint.
    return origins.union(callers, scope.services, *map(graph.callees, origins))
