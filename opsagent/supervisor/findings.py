"""Merges the findings, has them diagnosed, and selects and numbers the evidence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from opsagent.analysis.asked_figure import asked_figure
from opsagent.analysis.service_names import ServiceNames
from opsagent.analysis.thresholds import TRIGGER_SECONDS
from opsagent.diagnosis.alerts import diagnose_with_alerts
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.triggers import ROLLOUTS, dated_changes, rollback_of, trigger_of
from opsagent.diagnosis.verdict import data_gaps, services_without_data, unread_signals
from opsagent.domain.diagnosis import (
    Adjustment,
    Deduction,
    Diagnosis,
    Episode,
    Hypothesis,
    Suspect,
    Tolerances,
)
from opsagent.domain.evidence import Alert, Call, ChangeKind, Evidence, Gap, Note, PlacedAlert
from opsagent.domain.products import Role, product_called_in
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.scope import Place, Scope
from opsagent.domain.signals import BACKGROUND, DETAILS, SIGNAL_NAMES, SYMPTOMS, Signal, Subtype
from opsagent.supervisor.scheduler import TaskOutcome
from opsagent.supervisor.scope import Scoped
from opsagent.util.units import listed

_MAX_OTHER_FACTS = 20
_MAX_BUSIEST_SERVICES = 8
_MAX_CHANGES_NEARBY, _MAX_CHANGES_ELSEWHERE = 8, 4
_EXPECTED_SIGNALS = (Signal.LATENCY, Signal.ERRORS, Signal.TRAFFIC, Signal.CPU, Signal.MEMORY)

_Citing = TypeVar("_Citing", Suspect, Note, Deduction, Episode, Adjustment, Hypothesis)


def diagnosis_inputs(
    scoped: Scoped,
    outcomes: Sequence[TaskOutcome],
    known_calls: Iterable[Call],
    known_gaps: Iterable[Gap],
    places: Mapping[str, Place],
    tolerances: Tolerances,
) -> Inputs:
    """Merge what the tasks found. A task that gave no result becomes a gap."""
    findings = [outcome.finding for outcome in outcomes if outcome.finding]
    gaps = gaps_of_failed(outcomes)
    facts = [f for finding in findings for f in finding.evidence if not f.model_written]
    gaps += _unmeasured_figure(scoped, facts)
    return Inputs(
        evidence=[fact for fact in facts if fact.subtype not in DETAILS],
        graph=CallGraph([*known_calls, *(call for finding in findings for call in finding.calls)]),
        scope=scoped.scope,
        gaps=[*gaps, *known_gaps, *(gap for finding in findings for gap in finding.gaps)],
        alerts=placed_alerts([a for finding in findings for a in finding.alerts], scoped, places),
        tolerances=tolerances,
        places=places,
    )


def gaps_of_failed(outcomes: Sequence[TaskOutcome]) -> list[Gap]:
    return [
        Gap(
            text=f"{record.agent} gave no result. {record.error}",
            partial=record.sweeps,
            model_failed=not record.sweeps,
        )
        for record in (outcome.record for outcome in outcomes if not outcome.finding)
    ]


def _unmeasured_figure(scoped: Scoped, facts: Sequence[Evidence]) -> list[Gap]:
    """Return a gap if the question is about a figure, such as orders, that was not measured."""
    figure = asked_figure(scoped.question, lambda word: bool(scoped.names.resolve(word)))
    if not (figure and figure.is_certain) or any(f.subtype is Subtype.ASKED_FIGURE for f in facts):
        return []
    text = f'No metric of "{figure.text}" was found. If there is one, ask with its exact name.'
    return [Gap(text=text, blind=True, signal=Signal.OTHER)]


def diagnose_findings(
    question: str,
    inputs: Inputs,
    outcomes: Sequence[TaskOutcome],
    also_about: Sequence[str] = (),
    hypotheses: Sequence[Hypothesis] = (),
    numbered: Sequence[str] = (),
) -> DiagnosedFindings:
    """Run the diagnosis, keep the facts that bear on the question, and number them E1, E2, ….

    `also_about` are the services that a model read into the question. They change no verdict.
    `numbered` are the facts that a model has been shown. They keep their numbers.
    """
    findings = [outcome.finding for outcome in outcomes if outcome.finding]
    notes = [note for finding in findings for note in finding.notes]
    diagnosis, judged = diagnose_with_alerts(inputs)
    facts = {f.id: f for finding in findings for f in finding.evidence} | {f.id: f for f in judged}
    if hypotheses:
        from opsagent.diagnosis.hypotheses import with_hypotheses

        cited_from = replace(inputs, evidence=[*facts.values()])
        diagnosis = with_hypotheses(diagnosis, hypotheses, cited_from)
    changes = [fact for fact in judged if fact.signal is Signal.CHANGE]
    evidence = [fact for fact in judged if fact.signal is not Signal.CHANGE]
    scope, gaps = inputs.scope.also_about(also_about), list(inputs.gaps)
    culprit = [suspect.service for suspect in diagnosis.suspects[:1]]
    callees = sorted(callee for service in culprit for callee in inputs.graph.callees(service))
    central = list(dict.fromkeys([*culprit, *scope.services]))
    if evidence:
        gaps += _blind_spots(inputs, central)
    suspects = diagnosis.suspects
    if len(suspects) > 1 and not any(suspect.service in inputs.graph for suspect in suspects):
        how = "inference" if diagnosis.deductions else "their own signals alone"
        gaps.append(Gap(text=f"No call graph, so suspects are ranked by {how}."))

    kept = {id_: facts[id_] for id_ in numbered}
    kept |= {f.id: f for f in _relevant(evidence, facts, diagnosis, central, callees)}
    kept |= {f.id: f for finding in findings for f in finding.evidence if f.subtype in DETAILS}
    kept |= {f.id: f for f in _relevant_changes(changes, diagnosis, central, callees, scope)}
    cited = {id_ for note in notes for id_ in note.evidence}
    gathered = (fact for finding in findings for fact in finding.evidence)
    kept |= {fact.id: fact for fact in gathered if fact.tool or fact.id in cited}
    all_suspects = (*suspects, *diagnosis.elsewhere)
    cited = {id_ for s in all_suspects for rule in s.adjustments for id_ in rule.evidence}
    kept |= {f.id: f for f in (*evidence, *changes) if f.id in kept or f.id in cited}
    # A change is abnormal only if it is blamed, whatever its agent said.
    blamed = {suspect.trigger for suspect in all_suspects}
    for fact in (fact for fact in changes if fact.id in kept):
        kept[fact.id] = fact.model_copy(update={"abnormal": fact.id in blamed})

    involved = {*scope.services, *(suspect.service for suspect in suspects)}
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
            hypotheses=tuple(
                claim.model_copy(update={"trigger": claim.trigger and short[claim.trigger]})
                for claim in _renumbered(diagnosis.hypotheses, short)
            ),
        ),
        evidence=tuple(fact.model_copy(update={"id": short[id_]}) for id_, fact in kept.items()),
        notes=_renumbered(notes, short),
        services_judged=len({fact.service for fact in evidence if fact.signal is not Signal.ALERT}),
        callees=tuple(callees),
        calls=inputs.graph.calls,
        gaps=tuple(sorted(dict.fromkeys(gaps), key=lambda gap: not (gap.degrades or gap.blind))),
        tasks=tuple(outcome.record for outcome in outcomes),
        degraded=any(gap.partial for gap in inputs.gaps),
        has_data=any(finding.has_data for finding in findings),
        alerts=tuple(a for a in inputs.alerts if not _is_background(a, involved, scope)),
        task_ids={number: id_ for id_, number in short.items()},
    )


def placed_alerts(
    found: Sequence[Alert], scoped: Scoped, places: Mapping[str, Place]
) -> list[PlacedAlert]:
    if not (found or scoped.request.alerts):
        return []
    from opsagent.supervisor.alerts import AlertMatcher, merge_alerts  # few runs have alerts

    matcher = AlertMatcher(scoped.names, places, scoped.request.service_labels)
    return list(merge_alerts(scoped.request.alerts, found, matcher, scoped.scope))


def _is_background(placed: PlacedAlert, involved: set[str], scope: Scope) -> bool:
    """Whether an alert fired all along on a service that is not involved, as some always do."""
    alert = placed.alert
    standing = bool(alert.query) and alert.started <= scope.baseline_start and not alert.ended
    return standing and involved.isdisjoint(placed.services)


def _relevant(
    evidence: list[Evidence],
    by_id: Mapping[str, Evidence],
    diagnosis: Diagnosis,
    central: list[str],
    callees: list[str],
) -> Iterator[Evidence]:
    """Yield the facts that a report should show, most relevant first, some more than once."""
    for suspect in (*diagnosis.suspects, *diagnosis.elsewhere):
        yield from (by_id[id_] for id_ in suspect.evidence)
    yield from (by_id[id_] for deduction in diagnosis.deductions for id_ in deduction.evidence)
    yield from (fact for fact in evidence if fact.signal is Signal.ALERT)
    yield from (fact for fact in evidence if fact.subtype is Subtype.ASKED_FIGURE)
    if not central:
        traffic = [fact for fact in evidence if fact.signal is Signal.TRAFFIC] or evidence
        busiest = sorted(traffic, key=lambda fact: -(fact.during or 0))
        central = list(dict.fromkeys(fact.service for fact in busiest))[:_MAX_BUSIEST_SERVICES]
    for service in central:
        facts = [fact for fact in evidence if fact.service == service]
        yield from sorted(facts, key=lambda fact: list(Signal).index(fact.signal))
    nearby = {*callees, *(n for s in diagnosis.suspects[:1] for n in (*s.affects, *s.path))}
    yield from (fact for fact in evidence if fact.service in nearby and fact.signal in SYMPTOMS)
    if any(suspect.role is Role.DATASTORE for suspect in diagnosis.suspects[:1]):
        yield from (
            f for f in evidence if f.service in nearby and f.abnormal and _is_driver_error(f)
        )
    steady = [f for f in evidence if f.signal is Signal.LOG_ERRORS and f.before and not f.moved]
    yield from sorted(steady, key=lambda fact: -(fact.during or 0))[:3]
    moved = [fact for fact in evidence if fact.moved and fact.signal not in BACKGROUND]
    yield from sorted(moved, key=lambda fact: -fact.strength)[:_MAX_OTHER_FACTS]
    yield from (by_id[id_] for episode in diagnosis.episodes for id_ in episode.evidence)


def _is_driver_error(fact: Evidence) -> bool:
    return bool(fact.pattern and product_called_in(fact.pattern.text))


def _relevant_changes(
    changes: list[Evidence],
    diagnosis: Diagnosis,
    central: list[str],
    callees: list[str],
    scope: Scope,
) -> Iterator[Evidence]:
    """Yield the triggers, then the changes nearest to the first suspect and to the onset."""
    for suspect in (*diagnosis.suspects, *diagnosis.elsewhere):
        if trigger := trigger_of(suspect, changes):
            yield from (seen.fact for seen in (trigger, rollback_of(trigger, changes)) if seen)
    moment = diagnosis.onset or scope.focus or scope.end
    ranked = sorted(
        dated_changes(changes),
        key=lambda seen: (list(ChangeKind).index(seen.change.kind), abs(seen.time - moment)),
    )
    near = {*central, *callees}
    yield from [seen.fact for seen in ranked if seen.fact.service in near][:_MAX_CHANGES_NEARBY]
    # In other services only rollouts are shown, as an autoscaler is always at work somewhere.
    since = diagnosis.onset - TRIGGER_SECONDS if diagnosis.onset else scope.start
    far = (seen for seen in ranked if seen.fact.service not in near and seen.time >= since)
    yield from [seen.fact for seen in far if seen.change.kind in ROLLOUTS][:_MAX_CHANGES_ELSEWHERE]
    yield from (fact for fact in changes if fact.service in central and not fact.change)


def _blind_spots(inputs: Inputs, central: list[str]) -> Iterator[Gap]:
    """Yield a gap for each signal that is missing in the services that matter most."""
    yield from data_gaps(inputs)
    if (blind := services_without_data(inputs)) is not None:
        whom = listed(blind) or "any service"
        yield Gap(text=f"No latency, error rate or logs of {whom} in the window.")
    for service in (name for name in central if name not in (blind or ())):
        have = {fact.signal for fact in inputs.facts(service)}
        anywhere = {fact.signal for fact in inputs.evidence}
        have |= unread_signals(service, inputs.gaps)
        if not have:
            yield Gap(text=f"Nothing of {service} was measured: no telemetry has that name.")
            continue
        if inputs.components.role(service) is Role.PROBE:
            continue
        missing = [SIGNAL_NAMES[signal] for signal in _EXPECTED_SIGNALS if signal not in have]
        if missing and anywhere.intersection(_EXPECTED_SIGNALS):
            yield Gap(text=f"No metrics for the {listed(missing)} of {service}.")
        if Signal.LOG_ERRORS in anywhere - have:
            yield Gap(text=f"No logs under the name {service}.")


def _with_short_ids(suspects: Sequence[Suspect], short: dict[str, str]) -> tuple[Suspect, ...]:
    return tuple(
        suspect.model_copy(
            update={
                "trigger": suspect.trigger and short[suspect.trigger],
                "adjustments": _renumbered(suspect.adjustments, short),
            }
        )
        for suspect in _renumbered(suspects, short)
    )


def _renumbered(claims: Sequence[_Citing], short: dict[str, str]) -> tuple[_Citing, ...]:
    return tuple(
        claim.model_copy(update={"evidence": tuple(short[id_] for id_ in claim.evidence)})
        for claim in claims
    )


def declared_calls(
    calls: Mapping[str, Sequence[str]], names: ServiceNames, places: Mapping[str, Place]
) -> set[Call]:
    """Turn the `calls` setting into calls between the services of this run."""
    return {
        Call(caller, callee)
        for caller_name, callee_names in calls.items()
        for caller in names.resolve(caller_name) or [caller_name]
        for name in callee_names
        for callee in _nearest_namesakes(caller, names.resolve(name) or [name], places)
    }


def _nearest_namesakes(caller: str, callees: list[str], places: Mapping[str, Place]) -> list[str]:
    """Pick among callees of one name: the checkout in staging calls the cart in staging."""

    def shared_labels(callee: str) -> int:
        if caller not in places or callee not in places:
            return 0
        return len(places[caller].labels.items() & places[callee].labels.items())

    most = max(map(shared_labels, callees))
    return [callee for callee in callees if shared_labels(callee) == most]
