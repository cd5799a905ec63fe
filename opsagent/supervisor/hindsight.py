"""Trouble older than the baseline has its trigger where no one has looked yet."""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.analysis.thresholds import TRIGGER_SECONDS
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import Plan
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.signals import Signal
from opsagent.supervisor.scheduler import Scheduler, TaskOutcome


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
