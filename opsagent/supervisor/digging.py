"""Has each agent measure what exactly broke in the first suspects, with no model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opsagent.agents.base import Lead
from opsagent.domain.diagnosis import Confidence, Suspect, Verdict
from opsagent.domain.events import Context
from opsagent.domain.evidence import Call, Evidence, Gap
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.signals import DETAILS
from opsagent.supervisor.scheduler import Scheduler, TaskOutcome
from opsagent.util.concurrency import Deadline, start_thread, wait_until_done

_TIMEOUT_SHARE = 0.5  # the verdict is known by now, so nobody should wait long for more


def with_details(
    findings: DiagnosedFindings, outcomes: Sequence[TaskOutcome], scheduler: Scheduler
) -> list[TaskOutcome] | None:
    """Add each agent's details to the outcome of its sweep. Return None if there are none."""
    if not (suspects := _worth_digging(findings)):
        return None
    swept = [o for o in outcomes if o.record.sweeps and o.finding and o.finding.has_data]
    found = (Call(*call) for o in outcomes if o.finding for call in o.finding.calls)
    calls, deadline = scheduler.calls.union(found), Deadline(scheduler.timeout * _TIMEOUT_SHARE)
    running = {}
    for outcome in swept:
        context = Context(
            outcome.record.id, deadline, scheduler.emit, scheduler.mask, optional=True
        )
        lead = Lead(findings.scope, findings.evidence, scheduler.names, context, calls, suspects)
        work = partial(scheduler.workers[outcome.record.agent].details, lead)
        running[outcome.record.id] = start_thread(work, outcome.record.id), context
    fuller = {}
    try:
        for outcome in swept:
            future, context = running[outcome.record.id]
            error = future.exception() if wait_until_done(future, deadline) else "Time ran out."
            if error:
                context.note_gap(f"{outcome.record.agent} could not look closer: {error}")
            facts = () if error else future.result()
            if facts or context.gaps:
                fuller[outcome.record.id] = _extended(outcome, facts, context.gaps)
    finally:
        deadline.cancel()
    return [fuller.get(outcome.record.id, outcome) for outcome in outcomes] if fuller else None


def _worth_digging(findings: DiagnosedFindings) -> list[Suspect]:
    """Return the first suspect, and the second if that is open, unless a state says it all."""
    if findings.verdict is Verdict.HEALTHY or not findings.culprit:
        return []
    suspects = findings.suspects[: 2 if findings.culprit.confidence is Confidence.LOW else 1]
    return [s for s in suspects if s.onset and not findings.cited(s)[0].fault]


def _extended(outcome: TaskOutcome, facts: Sequence[Evidence], gaps: list[Gap]) -> TaskOutcome:
    assert outcome.finding
    task, finding = outcome.record, outcome.finding
    details = (
        fact.model_copy(update={"id": f"{task.id}.detail-{number}", "agent": task.agent})
        for number, fact in enumerate(facts, 1)
        if fact.subtype in DETAILS
    )
    changes = {"evidence": (*finding.evidence, *details), "gaps": (*finding.gaps, *gaps)}
    return replace(outcome, finding=finding.model_copy(update=changes))
