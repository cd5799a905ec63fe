"""Keeps the sweep within what the source may scan, and says what that leaves out."""

from opsagent.agents.worker import Assignment
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.evidence import Gap
from opsagent.sources.protocols import LogSource
from opsagent.util.units import counted, listed


def narrow_to_budget(source: LogSource, assignment: Assignment) -> Gap | None:
    scope, graph = assignment.scope, CallGraph(assignment.calls)
    # A cause lies below a service more often than above it.
    near = [
        name
        for side in (graph.callees, graph.callers)
        for service in scope.services
        for name in sorted(side(service))
    ]
    wanted = list(dict.fromkeys([*scope.services, *near]))
    if not (skipped := source.fit_budget(scope.with_baseline, wanted, assignment.context)):
        return None
    unread = [name for name in wanted if name in skipped]
    names = listed([*unread, *(name for name in skipped if name not in unread)])
    text = (
        f"Skipped the logs of {counted(len(skipped), 'service')} to stay within the scan budget: "
        f"{names}. Name a service, shorten the window, or raise OPSAGENT_LOKI_SCAN_BUDGET."
    )
    return Gap(text=text, partial=bool(unread) or not scope.confined)
