"""Writes the report's sentences about changes, alerts, recovery and the rules' deductions."""

from collections.abc import Iterator
from dataclasses import replace

from opsagent.diagnosis.triggers import (
    ROLLOUTS,
    DatedChange,
    dated_changes,
    is_response,
    ran_well_after,
    releases_were_checked,
    rollback_of,
    timing_uncertainty,
    too_early,
    trigger_of,
    was_cancelled_out,
)
from opsagent.domain.causes import component_advice
from opsagent.domain.diagnosis import Deduction, Rule, Standing, Suspect
from opsagent.domain.evidence import ChangeKind, PlacedAlert, Statement
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.domain.signals import Signal, Subtype
from opsagent.util.units import MINUTE, Span, listed

_MAX_CHANGES_NAMED = 2

# A rate window can date an onset late, and keep an alert's condition true after the trouble.
_ONSET_SLACK, _ALERT_LAG = 5 * MINUTE, 15 * MINUTE

_NO_GRAPH = "With no call graph, {service} comes before {others}"
# The sentences of these rules already name their victims.
_RULES_NAMING_VICTIMS = (
    Rule.POOLS_FILL_TOGETHER,
    Rule.SHARED_CALLEE,
    Rule.NAMED_BY_CALLERS,
    Rule.NAMED_AND_TROUBLED,
    Rule.FAULT,
    Rule.DATASTORE_FAULT,
    Rule.CLIENT_MISTAKE,
    Rule.FULL_VOLUME,
    Rule.PROXY,
    Rule.PROBE,
)
_PLACED_SENTENCE = "{others} all had pods on {service}, which was saturated just as they broke."
_RULE_SENTENCES = {
    Rule.INFERRED_CALL: "{others} seems to call {service}, as its telemetry names it.",
    Rule.NAMED_BY_CALLERS: "The errors of {others} name {service} as the target of failed calls.",
    Rule.NAMED_AND_TROUBLED: "The errors of {others} name {service}, which was in trouble too.",
    Rule.FAULT: "The fault of {service} came no later than the trouble of {others}, which showed "
    "no other cause.",
    Rule.DATASTORE_FAULT: "{service} is a datastore, and its trouble came no later than that of "
    "{others}, which showed no other cause.",
    Rule.CLIENT_MISTAKE: "{others} works, and its errors are its answers to {service}.",
    Rule.FULL_VOLUME: "{others} could not write just as a volume of {service} filled up.",
    Rule.PROXY: "{others} is a proxy, so its errors and delays are most likely those of {service}.",
    Rule.PROBE: "{others} only watches, so its failures are a symptom.",
    Rule.UNSEEN_CALLEE: "{service} is a guess: it is called by {others}, and nothing would show "
    "such trouble in it.",
    Rule.SHARED_CALLEE: "{others} broke together and all call {service}, so that is likely their "
    "common cause.",
    Rule.SHARED_NODE: "{service} serves no requests, and was saturated just as {others} broke: "
    "it is likely a node or a store that they share.",
    Rule.POOLS_FILL_TOGETHER: "The pools of {others} filled just as that of a caller of "
    "{service} did, so they likely use it too.",
    Rule.CAUSE_OVER_SYMPTOM: f"{_NO_GRAPH}: it alone shows a cause, and not just symptoms.",
    Rule.EARLIEST: f"{_NO_GRAPH}: its trouble began first.",
    Rule.SURGE: "The extra traffic came in at {others} and reached {service} no later than the "
    "trouble: a surge, not retries.",
    Rule.RETRY_STORM: "A retry storm: {others} multiplied the traffic of {service} once it was in "
    "trouble, so the load is an effect and not the cause.",
}


# Recovery and changes


def unless_recovered(case: DiagnosedFindings, suspect: Suspect, remedy: str) -> str:
    """Return the remedy, prefixed with the time of recovery if the trouble is over."""
    if not suspect.ended:
        return remedy
    return f"It recovered at {case.scope.clock(suspect.ended)}. If it returns: {remedy}"


def after_trigger(case: DiagnosedFindings, suspect: Suspect) -> str:
    """Return a phrase such as '3 min after release 2.14.0', or "" if there is no trigger."""
    if not (trigger := trigger_of(suspect, case.evidence)) or not suspect.onset:
        return ""
    what = trigger.change.name
    if trigger.fact.service != suspect.service:
        what += f" of {trigger.fact.service}"
    if trigger.change.kind is ChangeKind.COMMIT:
        what += ", if that was deployed"
    # Subtract whole minutes, so that the result matches the times in the report.
    minutes = int(suspect.onset // MINUTE - trigger.time // MINUTE)
    return f"{minutes} min after {what}" if minutes > 0 else f"about the time of {what}"


def undo_action(case: DiagnosedFindings, culprit: Suspect, trigger: DatedChange) -> Action:
    """Return the action that undoes the trigger, or that follows up if it was undone already."""
    service, change, clock = trigger.fact.service, trigger.change, case.scope.clock
    if not (undone := rollback_of(trigger, case.evidence)):
        text = unless_recovered(case, culprit, _how_to_undo(trigger, clock(trigger.time)))
        return Action(text=text, urgency=Urgency.NOW, evidence=(trigger.fact.id,))
    text = f"{service} was rolled back to {change.previous} at {clock(undone.time)}"
    if change.kind is ChangeKind.SCALING:
        text = f"{service} was scaled back to {change.previous} at {clock(undone.time)}"
    if culprit.ended:
        text += f". Keep it there until you know why {change.name} did harm."
    else:
        text += ", with no recovery seen yet. Check that this reached every replica."
    return Action(text=text, urgency=Urgency.NOW, evidence=(trigger.fact.id, undone.fact.id))


def _how_to_undo(trigger: DatedChange, when: str) -> str:
    service, change = trigger.fact.service, trigger.change
    match change.kind:
        case ChangeKind.RELEASE:
            back = change.previous or f"what it ran before {when}"
            return f"Roll back {service} to {back}, undoing {change.name}."
        case ChangeKind.CONFIGURATION:
            back = f", to {change.previous}" if change.previous else ""
            return f"Roll back the configuration change made to {service} at {when}{back}."
        case ChangeKind.COMMIT:
            back = change.previous or "the build before it"
            return f"If {change.name} was deployed, roll back {service} to {back}."
        case ChangeKind.SCALING:
            back = f" to {change.previous} replicas" if change.previous else ""
            return f"Scale {service} back up{back}, and keep its autoscaler from undoing that."
    return f"Find what {service} picked up when it restarted at {when}, and roll that back."


def changes_ruled_out(case: DiagnosedFindings, culprit: Suspect) -> Iterator[Statement]:
    """Yield the changes that were ruled out, grouped by reason."""
    trigger = trigger_of(culprit, case.evidence)
    if not trigger:
        no_release = [fact for fact in case.facts(culprit.service, Signal.CHANGE) if not fact.onset]
        for fact in no_release[:1]:
            yield Statement.citing(f"A release of {culprit.service}: {fact.statement}.", [fact])
    reported = [trigger, trigger and rollback_of(trigger, case.evidence)]
    by_reason: dict[str, list[DatedChange]] = {}
    for event in dated_changes(case.evidence):
        if event not in reported and (reason := _why_ruled_out(case, culprit, event, trigger)):
            by_reason.setdefault(reason, []).append(event)
    for reason, changes in by_reason.items():
        # Two sources may report the same change.
        described = dict.fromkeys(_describe_change(case, event) for event in changes)
        names = listed(list(described), _MAX_CHANGES_NAMED)
        text = f"{names[0].upper()}{names[1:]}: {reason}."
        yield Statement.citing(text, [event.fact for event in changes])


def _why_ruled_out(
    case: DiagnosedFindings, culprit: Suspect, event: DatedChange, trigger: DatedChange | None
) -> str | None:
    """Return why a change is not the trigger, or None if it cannot be ruled out."""
    if event.fact.service not in (culprit.service, *case.callees):
        blamed = any(event.fact.id == other.trigger for other in case.diagnosis.suspects)
        return None if blamed else f"{culprit.service} is not seen to call it"
    if not culprit.onset:
        return None
    onset = culprit.onset
    others = [
        other for other in dated_changes(case.evidence) if other.fact.service == event.fact.service
    ]
    if too_early(event, onset):
        return "too long before it began"
    uncertainty = timing_uncertainty(event, onset, case.cited(culprit))
    if event.time > onset and event.time - onset >= uncertainty:
        return "after the trouble began"
    if is_response(event, onset, others):
        return "more likely an answer to the trouble than its cause"
    if was_cancelled_out(event, onset, others):
        return "things were as before by the time it began"
    if ran_well_after(event, onset) and not (trigger and ran_well_after(trigger, onset)):
        return "it ran well for minutes afterwards, and something else changed at the onset"
    if event.change.kind is ChangeKind.SCALING and not event.change.shrinks:
        return "it took no capacity away"
    if event.change.kind is ChangeKind.RESTART and not trigger:
        return "more likely part of the trouble than its cause"
    return None


def _describe_change(case: DiagnosedFindings, event: DatedChange) -> str:
    return f"{event.change.name} of {event.fact.service} at {case.scope.clock(event.time)}"


def harmless_releases_clause(case: DiagnosedFindings) -> str:
    """Return a clause for a healthy report that names the releases which did no harm."""
    judged = {fact.service for fact in case.evidence if fact.signal is not Signal.CHANGE}
    names = [
        _describe_change(case, event)
        for event in dated_changes(case.evidence)
        if event.change.kind in ROLLOUTS and event.time >= case.scope.start
        if event.fact.service in judged.intersection(case.scope.services or judged)
    ]
    return f"; no harm shows from {listed(names, _MAX_CHANGES_NAMED)}" if names else ""


def changes_are_known(case: DiagnosedFindings, suspect: Suspect) -> bool:
    """Return whether releases were already checked, so the user need not look for one."""
    trigger = trigger_of(suspect, case.evidence)
    if trigger and trigger.change.kind in ROLLOUTS:
        return True
    return bool(suspect.onset and releases_were_checked(suspect.service, case.evidence))


# Alerts


def with_alert_caveats(case: DiagnosedFindings, summary: Summary) -> Summary:
    """Add the caveats about alerts to the conclusion, and an action if they are unexplained."""
    opening, closing = alert_caveats(case)
    actions = summary.actions
    if opening and _in_window(case):
        text = (
            f"Run the query of {_alert_names(case.leading_alerts)}: it may watch something "
            "that was not measured here, or its threshold may be too tight."
        )
        actions = (Action(text=text, urgency=Urgency.NOW), *actions)
    return replace(summary, conclusion=f"{opening}{summary.conclusion}{closing}", actions=actions)


def alert_caveats(case: DiagnosedFindings) -> tuple[str, str]:
    """Return the text before and after the conclusion, where it does not explain the alerts."""
    leads, culprit = case.leading_alerts, case.culprit
    if not (case.has_data and leads):
        return "", ""
    if not _in_window(case):
        return f"{_subject(leads)} fired outside this window. ", ""
    suspects = case.diagnosis.suspects
    explained = {name for suspect in suspects for name in (suspect.service, *suspect.affects)}
    named = dict.fromkeys(name for placed in leads for name in placed.services)
    if (
        named
        and case.scope.confined
        and named.keys().isdisjoint({*explained, *case.scope.services})
    ):
        return "", f" That is not about {_alert_names(leads)}, which is on {listed(list(named))}."
    if not culprit:
        return f"{_unexplained(leads)}. ", ""
    if named and not case.scope.confined and named.keys().isdisjoint(explained | _troubled(case)):
        return f"{_unexplained(leads)}: what follows is other trouble. ", ""
    if when := _mistimed(culprit, leads):
        return f"{_unexplained(leads)}: what follows {when}. ", ""
    if not named:
        alerts = _alert_names(leads)
        return "", f" This may be unrelated to {alerts}, whose labels name no known service."
    if calm := [name for name in named if name not in explained | _troubled(case)]:
        return "", f" Nothing measured explains the alerts on {listed(calm)}."
    return "", ""


def _troubled(case: DiagnosedFindings) -> set[str]:
    return {fact.service for fact in case.evidence if fact.abnormal and not fact.model_written}


def _in_window(case: DiagnosedFindings) -> bool:
    """Return whether a leading alert fired in the window, allowing for a clock that is ahead."""
    scope = case.scope
    reach = Span(scope.start, scope.end + _ALERT_LAG)
    alerts = (placed.alert for placed in case.leading_alerts)
    return any(reach.overlaps(Span(alert.started, alert.ended or reach.end)) for alert in alerts)


def _mistimed(culprit: Suspect, leads: list[PlacedAlert]) -> str:
    starts = [placed.alert.started for placed in leads]
    if culprit.onset and culprit.onset > max(starts) + _ONSET_SLACK:
        return "began later"
    if culprit.ended and culprit.ended < min(starts) - _ALERT_LAG:
        return "was over by then"
    return ""


def _alert_names(leads: list[PlacedAlert]) -> str:
    return listed(list(dict.fromkeys(placed.alert.name for placed in leads)), 2)


def _is_single_alert(leads: list[PlacedAlert]) -> bool:
    return len({placed.alert.name for placed in leads}) == 1


def _subject(leads: list[PlacedAlert]) -> str:
    return f"The alert{'' if _is_single_alert(leads) else 's'} {_alert_names(leads)}"


def _unexplained(leads: list[PlacedAlert]) -> str:
    fires, it = ("fires", "it") if _is_single_alert(leads) else ("fire", "them")
    verb = "fired" if all(placed.alert.ended for placed in leads) else fires
    return f"{_subject(leads)} {verb}, but nothing measured explains {it}"


# Deductions


def describe_deductions(case: DiagnosedFindings) -> Iterator[Statement]:
    """Yield a sentence for each step of the diagnosis's reasoning."""
    for deduction in case.diagnosis.deductions:
        text = (
            _PLACED_SENTENCE if _is_placed(case, deduction) else _RULE_SENTENCES[deduction.rule]
        ).format(service=deduction.service, others=_others(deduction))
        if any(s.service == deduction.service and not s.measured for s in case.diagnosis.suspects):
            text += f" Nothing of {deduction.service} itself was measured."
        yield Statement(text=text, evidence=deduction.evidence)


def _is_placed(case: DiagnosedFindings, deduction: Deduction) -> bool:
    """Return whether every victim was seen to run on the node."""
    cited = (fact for fact in case.evidence if fact.id in deduction.evidence)
    placed = {fact.service for fact in cited if fact.subtype is Subtype.PLACEMENT}
    return deduction.rule is Rule.SHARED_NODE and placed >= {*deduction.others}


def _others(deduction: Deduction) -> str:
    return listed(list(deduction.others)) or "its clients"


def deductions_by(case: DiagnosedFindings, *rules: Rule) -> list[Deduction]:
    return [deduction for deduction in case.diagnosis.deductions if deduction.rule in rules]


def unnamed_victims(case: DiagnosedFindings, culprit: Suspect) -> list[str]:
    """Return the victims that no deduction has named yet."""
    if deductions_by(case, Rule.SHARED_NODE):
        return []
    mentioned = {
        name for step in deductions_by(case, *_RULES_NAMING_VICTIMS) for name in step.others
    }
    return [name for name in culprit.affects if name not in mentioned]


def accusing_callers(case: DiagnosedFindings, suspect: Suspect) -> list[str]:
    """Return the callers whose evidence alone accuses the suspect, or [] if it shows trouble."""
    services = [fact.service for fact in case.cited(suspect)]
    return [] if services[0] == suspect.service else sorted({*services} - {suspect.service})


def as_seen_by_callers(case: DiagnosedFindings, suspect: Suspect) -> str:
    """Return what happened as the callers saw it, or "" if the usual wording applies."""
    text = suspect.kind.cause.callee.happened if accusing_callers(case, suspect) else ""
    return text.format(service=suspect.service)


def callers_clause(case: DiagnosedFindings, suspect: Suspect) -> str:
    callers = listed(accusing_callers(case, suspect))
    unmeasured = "" if suspect.measured else " (nothing of it was measured)"
    return f"{unmeasured}, as seen from {callers}" if callers else ""


def storm_clause(case: DiagnosedFindings) -> str:
    storms = deductions_by(case, Rule.RETRY_STORM)
    return f"; a retry storm from {_others(storms[0])} added to it" if storms else ""


def with_deduced_advice(case: DiagnosedFindings, usual: tuple[Action, ...]) -> tuple[Action, ...]:
    """Adapt the actions to a suspect seen only by callers, a shared node or a retry storm."""
    if not (culprit := case.culprit):
        return usual
    name, advice = culprit.service, list(usual)
    causes = {culprit.kind, *(v.subtype for v in culprit.kind.cause.variants if v.logged)}
    has_advice = not causes.isdisjoint(component_advice().get(culprit.product or "", {}))
    if (callers := listed(accusing_callers(case, culprit))) and not (culprit.trigger or has_advice):
        check = culprit.kind.cause.callee.now.format(service=name, callers=callers)
        texts = [
            unless_recovered(case, culprit, check),
            f"Read the logs and recent changes of {name}, or ask whoever runs it.",
            f"Monitor {name}, and give the calls from {callers} a timeout and a fallback.",
        ]
        advice = [Action(text=t, urgency=when) for t, when in zip(texts, Urgency, strict=True)]
    for deduction in deductions_by(case, Rule.SHARED_NODE):
        text = f"Stop what is loading {name}, or cordon it and move {_others(deduction)} off it."
        if not _is_placed(case, deduction):
            text = f"Check that {name} is the node of the services that broke. If so: {text}"
        advice = [Action(text=text, urgency=Urgency.NOW, evidence=deduction.evidence), *advice[1:]]
    for deduction in deductions_by(case, Rule.RETRY_STORM):
        text = (
            f"Cut the retries from {_others(deduction)} to {deduction.service}: "
            "use exponential back-off with jitter, and a retry budget."
        )
        advice.append(Action(text=text, urgency=Urgency.NOW, evidence=deduction.evidence))
    return tuple(sorted(advice, key=lambda action: list(Urgency).index(action.urgency)))


def with_models_find(case: DiagnosedFindings, summary: Summary) -> Summary:
    """Say whose find the first suspect is, and what rules alone made of it."""
    leading = (h for h in case.diagnosis.hypotheses if h.standing is Standing.LEADS)
    if not ((find := next(leading, None)) and (culprit := case.culprit)):
        return summary
    text = (
        f"The model proposed {culprit.service} ({culprit.kind}), and code checked its evidence, "
        f"its timing and the calls; {find.reason}."
    )
    credit = Statement(text=text, evidence=find.evidence)
    return replace(summary, inferences=(credit, *summary.inferences))
