"""Builds the `Report`, once, from the diagnosis, the summary and the details of the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.plan import TaskRecord
from opsagent.domain.report import (
    DiagnosedFindings,
    ModelUse,
    PastIncident,
    Report,
    RunbookSection,
    Summary,
    Usage,
)
from opsagent.domain.scope import Place, Scope
from opsagent.report.alerts import with_runbook_links
from opsagent.report.timeline import impact_of, reported_alerts, timeline_of

_OUT_OF_SCOPE = (
    "That does not look like a question about running services; "
    'name a service or a symptom, as in "why is checkout slow?".'
)

_OfService = TypeVar("_OfService", Suspect, Evidence)


@dataclass(frozen=True, slots=True)
class RunDetails:
    """What a report says about the run that made it."""

    trace_id: str
    usage: Usage
    simulated: bool
    degraded: bool
    tasks: tuple[TaskRecord, ...] = ()
    repairs: tuple[str, ...] = ()
    model: ModelUse | None = None


class References(Protocol):
    """Finds a report's links, runbooks and similar incidents. A failed look-up adds a gap."""

    def link(self, fact: Evidence, scope: Scope) -> str | None: ...

    def runbooks(self, findings: DiagnosedFindings, gaps: list[Gap]) -> list[RunbookSection]: ...

    def similar(self, findings: DiagnosedFindings, gaps: list[Gap]) -> list[PastIncident]: ...


def build_report(
    findings: DiagnosedFindings,
    summary: Summary,
    run: RunDetails,
    places: Mapping[str, Place],
    mask: Callable[[str], str],
    references: References | None = None,
) -> Report:
    """Lay out the report. Nothing is measured or decided here."""
    # Sentences use full names such as shop/checkout. Fields have the plain name and the labels.
    shown = _with_places(findings, places)
    evidence, scope, diagnosis = shown.evidence, shown.scope, shown.diagnosis
    gaps = sorted(dict.fromkeys([*findings.gaps, *summary.gaps]), key=lambda gap: not gap.degrades)
    runbooks: Sequence[RunbookSection] = ()
    similar: Sequence[PastIncident] = ()
    if references:
        evidence = tuple(_with_link(fact, references.link(fact, scope)) for fact in evidence)
        runbooks, similar = references.runbooks(shown, gaps), references.similar(shown, gaps)
    return Report(
        trace_id=run.trace_id,
        question=findings.question,
        verdict=diagnosis.verdict,
        degraded=run.degraded,
        has_data=findings.has_data,
        simulated=run.simulated,
        summary=summary.models_conclusion.text if summary.models_conclusion else summary.conclusion,
        scope=scope,
        onset=diagnosis.onset,
        suspects=diagnosis.suspects,
        elsewhere=diagnosis.elsewhere,
        episodes=diagnosis.episodes,
        coverage=diagnosis.coverage,
        impact=tuple(impact_of(findings)) if diagnosis.verdict is Verdict.INCIDENT else (),
        timeline=timeline_of(findings),
        alerts=reported_alerts(findings),
        evidence=evidence,
        inferences=summary.inferences,
        notes=findings.notes,
        ruled_out=summary.ruled_out,
        actions=with_runbook_links(findings, summary.actions),
        runbooks=tuple(runbooks),
        similar=tuple(similar),
        gaps=tuple(gap.model_copy(update={"text": mask(gap.text)}) for gap in gaps),
        tasks=run.tasks,
        repairs=run.repairs,
        model=run.model,
        usage=run.usage,
    )


def out_of_scope_report(
    question: str, scope: Scope, gaps: tuple[Gap, ...], run: RunDetails
) -> Report:
    return Report(
        trace_id=run.trace_id,
        question=question,
        verdict=Verdict.OUT_OF_SCOPE,
        degraded=run.degraded,
        simulated=run.simulated,
        summary=_OUT_OF_SCOPE,
        scope=scope,
        gaps=gaps,
        usage=run.usage,
    )


def with_plain_names(scope: Scope, places: Mapping[str, Place]) -> Scope:
    """Name the scope's services without their namespace or cluster."""
    names = (places[key].name if key in places else key for key in scope.services)
    return scope.model_copy(update={"services": tuple(dict.fromkeys(names))})


def _with_places(findings: DiagnosedFindings, places: Mapping[str, Place]) -> DiagnosedFindings:
    """Give each suspect and fact its plain name, and put its namespace or cluster in `labels`."""

    def located(item: _OfService) -> _OfService:
        if not (place := places.get(item.service)):
            return item
        full_name = item.service if item.service != place.name else None
        labels = {**place.labels, **item.labels}
        return item.model_copy(
            update={"service": place.name, "full_name": full_name, "labels": labels}
        )

    located_suspects = {
        "suspects": tuple(map(located, findings.suspects)),
        "elsewhere": tuple(map(located, findings.diagnosis.elsewhere)),
    }
    return replace(
        findings,
        scope=with_plain_names(findings.scope, places),
        diagnosis=findings.diagnosis.model_copy(update=located_suspects),
        evidence=tuple(map(located, findings.evidence)),
    )


def _with_link(fact: Evidence, link: str | None) -> Evidence:
    return fact if link == fact.link else fact.model_copy(update={"link": link})
