"""Runs the workers' tools for a caller from outside, such as an engineer's own agent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from opsagent.agents.base import Lead, Tool
from opsagent.domain.events import Context, Listener
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.report import Report
from opsagent.domain.signals import Subtype
from opsagent.errors import SourceError, UsageError
from opsagent.supervisor.findings import declared_calls
from opsagent.supervisor.planner import rule_plan
from opsagent.supervisor.scheduler import Scheduler
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS, Request, find_scope
from opsagent.supervisor.supervisor import Supervisor
from opsagent.util.concurrency import Deadline, run_with_deadline, side_by_side


@dataclass(frozen=True, slots=True)
class Measurement:
    """The tools that answer one question, each on its own source."""

    tools: tuple[str, ...]
    needs: str  # the data that any of them reads, such as "metrics or logs"
    sweeps: tuple[str, ...] = ()  # the agents whose sweeps the tools build on


def measure(
    supervisor: Supervisor,
    request: Request,
    measurement: Measurement,
    arguments: Mapping[str, object],
    report: Report,
    emit: Listener,
) -> tuple[list[Evidence], list[Gap]]:
    """Run a measurement that builds on the suspects and the evidence of `report`."""
    sources, mask, workers = supervisor.sources, supervisor.mask, supervisor.registry.available
    scoping = Context("scope", Deadline(MAX_SCOPING_SECONDS), emit, mask)
    scoped = find_scope(request, sources, supervisor.aliases, scoping)
    if not (scoped.names.known or scoped.found_nothing):
        raise SourceError("No source listed its services.", "Run `opsagent doctor` to see why.")
    calls = declared_calls(supervisor.declared_calls, scoped.names, sources.places())
    scheduler = Scheduler(workers, supervisor.timeout, emit, mask, names=scoped.names)
    plan = rule_plan(workers[id_] for id_ in measurement.sweeps if id_ in workers)
    outcomes = scheduler.run(plan, scoped.scope)
    findings = [outcome.finding for outcome in outcomes if outcome.finding]
    calls = calls.union(sources.known_calls(), *(finding.calls for finding in findings))
    # A report has plain names, and the tools take those of the run.
    suspects = [suspect.model_copy(update={"service": suspect.who}) for suspect in report.suspects]
    earlier = [fact.model_copy(update={"service": fact.who}) for fact in report.evidence]
    swept = [fact for finding in findings for fact in finding.evidence]
    # This sweep had no question, so it did not measure the figure that the report was about.
    swept += (
        fact
        for fact in earlier
        if fact.agent not in measurement.sweeps or fact.subtype is Subtype.ASKED_FIGURE
    )
    context = Context("measurement", Deadline(supervisor.timeout), emit, mask)
    context.gaps += (gap for gap in scoped.gaps if gap.partial or gap.warning)
    context.gaps += (Gap(text=o.record.error or "") for o in outcomes if not o.finding)
    lead = Lead(scoped.scope, swept, scoped.names, context, frozenset(calls), suspects)
    tools = [t for w in workers.values() for t in w.tools(lead) if t.name in measurement.tools]
    if not tools:
        raise UsageError(f"This needs {measurement.needs}, and no such source is configured.")
    run = partial(_run_tool, arguments=arguments, context=context, is_alone=len(tools) == 1)
    results = run_with_deadline(context.deadline, lambda: side_by_side(run, tools, len(tools)))
    return [fact for facts in results for fact in facts], context.gaps


def _run_tool(
    tool: Tool, arguments: Mapping[str, object], context: Context, is_alone: bool
) -> Sequence[Evidence]:
    """Return a tool's facts. If other tools run too, the failure of its source is only a gap."""
    try:
        return tool.run(tool.arguments.model_validate(arguments)).evidence
    except SourceError as error:
        if is_alone:
            raise
        context.note_gap(str(error), partial=True)
        return ()
