"""Merges the findings, has them diagnosed, and selects and numbers the evidence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from opsagent.analysis.thresholds import TRIGGER_SECONDS
from opsagent.diagnosis.diagnose import diagnose
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.triggers import ROLLOUTS, dated, trigger_of, undoing
from opsagent.diagnosis.verdict import holes, unseen
from opsagent.domain.diagnosis import Adjustment, Deduction, Diagnosis, Episode, Suspect, Tolerances
from opsagent.domain.evidence import Alert, Call, ChangeKind, Evidence, Gap, Note, PlacedAlert
from opsagent.domain.report import DiagnosedFindings, Report
from opsagent.domain.scope import Place, Scope
from opsagent.domain.signals import BACKGROUND, SIGNAL_NAMES, SYMPTOMS, Signal
from opsagent.supervisor.scheduler import TaskOutcome
from opsagent.supervisor.scope import Scoped
from opsagent.util.units import listed

_MAX_OTHER_CHANGES = 20
_BUSIEST_SERVICES = 8
_MAX_CHANGES_NEARBY, _MAX_CHANGES_ELSEWHERE = 8, 4
_EXPECTED = (Signal.LATENCY, Signal.ERRORS, Signal.TRAFFIC, Signal.CPU, Signal.MEMORY)

_Citing = TypeVar("_Citing", Suspect, Note, Deduction, Episode, Adjustment)


def inputs_of(
    scoped: Scoped,
    outcomes: Sequence[TaskOutcome],
    known_calls: Iterable[Call],
    known_gaps: Iterable[Gap],
    places: Mapping[str, Place],
    tolerances: Tolerances,
) -> Inputs:
    """All that the tasks found, for the diagnosis."""
    findings = [outcome.finding for outcome in outcomes if outcome.finding]
    gaps = [
        Gap(
            text=f"{record.agent} gave no result. {record.error}",
            partial=record.sweeps,
            model_failed=not record.sweeps,
        )
        for record in (outcome.record for outcome in outcomes if not outcome.finding)
    ]
    return Inputs(
        evidence=[f for finding in findings for f in finding.evidence if not f.model_written],
        graph=CallGraph([*known_calls, *(call for finding in findings for call in finding.calls)]),
        scope=scoped.scope,
        gaps=[*gaps, *known_gaps, *(gap for finding in findings for gap in finding.gaps)],
        alerts=_placed_alerts([a for finding in findings for a in finding.alerts], scoped, places),
        tolerances=tolerances,
    )


def assemble(
    question: str, inputs: Inputs, outcomes: Sequence[TaskOutcome], also_about: Sequence[str] = ()
) -> DiagnosedFindings:
    """`also_about` are the services that a model read into the question. They move no verdict."""
    findings = [outcome.finding for outcome in outcomes if outcome.finding]
    gathered = [fact for finding in findings for fact in finding.evidence]
    notes = [note for finding in findings for note in finding.notes]
    graph, scope, gaps = inputs.graph, inputs.scope, list(inputs.gaps)
    degraded = any(gap.partial for gap in gaps)
    diagnosis, evidence = diagnose(inputs)
    changes = [fact for fact in evidence if fact.signal is Signal.CHANGE]
    evidence = [fact for fact in evidence if fact.signal is not Signal.CHANGE]
    scope = scope.also_about(also_about)
    culprit = [suspect.service for suspect in diagnosis.suspects[:1]]
    callees = sorted(callee for service in culprit for callee in graph.callees(service))
    central = list(dict.fromkeys([*culprit, *scope.services]))
    if evidence:
        gaps += _blind_spots(inputs, central)
    if len(diagnosis.suspects) > 1 and not any(s.service in graph for s in diagnosis.suspects):
        how = "inference" if diagnosis.deductions else "their own signals alone"
        gaps.append(Gap(text=f"No call graph, so suspects are ranked by {how}."))
    kept = {fact.id: fact for fact in _relevant(evidence, diagnosis, central, callees)}
    kept |= {f.id: f for f in _relevant_changes(changes, diagnosis, central, callees, scope)}
    cited = {id_ for note in notes for id_ in note.evidence}
    kept |= {fact.id: fact for fact in gathered if fact.tool or fact.id in cited}
    suspects = (*diagnosis.suspects, *diagnosis.elsewhere)
    cited = {id_ for one in suspects for rule in one.adjustments for id_ in rule.evidence}
    kept |= {f.id: f for f in (*evidence, *changes) if f.id in kept or f.id in cited}
    # Whatever its agent said, a change is abnormal just where it is blamed.
    blamed = {one.trigger for one in (*diagnosis.suspects, *diagnosis.elsewhere)}
    for fact in (fact for fact in changes if fact.id in kept):
        kept[fact.id] = fact.model_copy(update={"abnormal": fact.id in blamed})
    involved = {*scope.services, *(suspect.service for suspect in diagnosis.suspects)}
    short = {long: f"E{number}" for number, long in enumerate(kept, 1)}
    return DiagnosedFindings(
        question=question,
        scope=scope,
        diagnosis=Diagnosis(
            verdict=diagnosis.verdict,
            suspects=_with_short_ids(diagnosis.suspects, short),
            elsewhere=_with_short_ids(diagnosis.elsewhere, short),
            deductions=_renumbered(diagnosis.deductions, short),
            episodes=_renumbered(diagnosis.episodes, short),
            coverage=diagnosis.coverage,
        ),
        evidence=tuple(fact.model_copy(update={"id": short[id_]}) for id_, fact in kept.items()),
        notes=_renumbered(notes, short),
        services_judged=len({fact.service for fact in evidence}),
        callees=tuple(callees),
        gaps=tuple(sorted(dict.fromkeys(gaps), key=lambda gap: not (gap.degrades or gap.blind))),
        tasks=tuple(outcome.record for outcome in outcomes),
        degraded=degraded,
        has_data=any(finding.has_data for finding in findings),
        alerts=tuple(one for one in inputs.alerts if not _is_background(one, involved, scope)),
    )


def _placed_alerts(
    found: Sequence[Alert], scoped: Scoped, places: Mapping[str, Place]
) -> list[PlacedAlert]:
    if not (found or scoped.alerts):
        return []
    from opsagent.supervisor.alerts import AlertMatcher, gathered

    placer = AlertMatcher(scoped.names, places, scoped.service_labels)
    return list(gathered(scoped.alerts, found, placer, scoped.scope))


def _is_background(placed: PlacedAlert, involved: set[str], scope: Scope) -> bool:
    """Most systems have alerts that always fire. They matter only on the services involved."""
    alert = placed.alert
    standing = bool(alert.query) and alert.started <= scope.baseline_start and not alert.ended
    return standing and involved.isdisjoint(placed.services)


def _relevant(
    evidence: list[Evidence], diagnosis: Diagnosis, central: list[str], callees: list[str]
) -> Iterator[Evidence]:
    """Most relevant first. A fact may come more than once."""
    by_id = {fact.id: fact for fact in evidence}
    for suspect in (*diagnosis.suspects, *diagnosis.elsewhere):
        yield from (by_id[id_] for id_ in suspect.evidence)
    yield from (by_id[id_] for one in diagnosis.deductions for id_ in one.evidence)
    if not central:
        traffic = [fact for fact in evidence if fact.signal is Signal.TRAFFIC] or evidence
        busiest = sorted(traffic, key=lambda fact: -(fact.during or 0))
        central = list(dict.fromkeys(fact.service for fact in busiest))[:_BUSIEST_SERVICES]
    for service in central:
        own = [fact for fact in evidence if fact.service == service]
        yield from sorted(own, key=lambda fact: list(Signal).index(fact.signal))
    nearby = {*callees, *(n for one in diagnosis.suspects[:1] for n in (*one.affects, *one.path))}
    yield from (fact for fact in evidence if fact.service in nearby and fact.signal in SYMPTOMS)
    steady = [f for f in evidence if f.signal is Signal.LOG_ERRORS and f.before and not f.moved]
    yield from sorted(steady, key=lambda fact: -(fact.during or 0))[:3]
    moved = [fact for fact in evidence if fact.moved and fact.signal not in BACKGROUND]
    yield from sorted(moved, key=lambda fact: -fact.strength)[:_MAX_OTHER_CHANGES]
    yield from (by_id[id_] for one in diagnosis.episodes for id_ in one.evidence)


def _relevant_changes(
    changes: list[Evidence],
    diagnosis: Diagnosis,
    central: list[str],
    callees: list[str],
    scope: Scope,
) -> Iterator[Evidence]:
    for suspect in (*diagnosis.suspects, *diagnosis.elsewhere):
        if trigger := trigger_of(suspect, changes):
            yield from (one.fact for one in (trigger, undoing(trigger, changes)) if one)
    moment = diagnosis.onset or scope.focus or scope.end
    ranked = sorted(
        dated(changes),
        key=lambda one: (list(ChangeKind).index(one.change.kind), abs(one.time - moment)),
    )
    near = {*central, *callees}
    yield from [one.fact for one in ranked if one.fact.service in near][:_MAX_CHANGES_NEARBY]
    # Far away, only what someone might suspect: an autoscaler is always at work somewhere.
    since = diagnosis.onset - TRIGGER_SECONDS if diagnosis.onset else scope.start
    far = (one for one in ranked if one.fact.service not in near and one.time >= since)
    yield from [one.fact for one in far if one.change.kind in ROLLOUTS][:_MAX_CHANGES_ELSEWHERE]
    yield from (fact for fact in changes if fact.service in central and not fact.change)


def _blind_spots(inputs: Inputs, central: list[str]) -> Iterator[Gap]:
    yield from holes(inputs)
    if (blind := unseen(inputs)) is not None:
        whom = listed(blind) or "any service"
        yield Gap(text=f"No latency, error rate or logs of {whom} in the window.")
    for service in (name for name in central if name not in (blind or ())):
        have = {fact.signal for fact in inputs.facts(service)}
        anywhere = {fact.signal for fact in inputs.evidence}
        if not have:
            yield Gap(text=f"Nothing of {service} was measured: no telemetry has that name.")
            continue
        missing = [SIGNAL_NAMES[signal] for signal in _EXPECTED if signal not in have]
        if missing and anywhere.intersection(_EXPECTED):
            yield Gap(text=f"No metrics for the {listed(missing)} of {service}.")
        if Signal.LOG_ERRORS in anywhere - have:
            yield Gap(text=f"No logs under the name {service}.")


def _with_short_ids(suspects: Sequence[Suspect], short: dict[str, str]) -> tuple[Suspect, ...]:
    return tuple(
        one.model_copy(
            update={
                "trigger": one.trigger and short[one.trigger],
                "adjustments": _renumbered(one.adjustments, short),
            }
        )
        for one in _renumbered(suspects, short)
    )


def _renumbered(claims: Sequence[_Citing], short: dict[str, str]) -> tuple[_Citing, ...]:
    return tuple(
        claim.model_copy(update={"evidence": tuple(short[id_] for id_ in claim.evidence)})
        for claim in claims
    )


_About = TypeVar("_About", Suspect, Evidence)


def placed(report: Report, places: Mapping[str, Place]) -> Report:
    def located(one: _About) -> _About:
        if not (place := places.get(one.service)):
            return one
        full_name = one.service if one.service != place.name else None
        labels = {**place.labels, **one.labels}
        return one.model_copy(
            update={"service": place.name, "full_name": full_name, "labels": labels}
        )

    return report.model_copy(
        update={
            "scope": plainly(report.scope, places),
            "suspects": tuple(map(located, report.suspects)),
            "elsewhere": tuple(map(located, report.elsewhere)),
            "evidence": tuple(map(located, report.evidence)),
        }
    )


def plainly(scope: Scope, places: Mapping[str, Place]) -> Scope:
    names = (places[key].name if key in places else key for key in scope.services)
    return scope.model_copy(update={"services": tuple(dict.fromkeys(names))})


def nearest_namesakes(caller: str, callees: list[str], places: Mapping[str, Place]) -> list[str]:
    """The checkout in staging calls the cart in staging, where there is one."""

    def in_common(callee: str) -> int:
        if caller not in places or callee not in places:
            return 0
        return len(places[caller].labels.items() & places[callee].labels.items())

    most = max(map(in_common, callees))
    return [callee for callee in callees if in_common(callee) == most]
