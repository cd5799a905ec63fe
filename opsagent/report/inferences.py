"""Sentences about deploys, alerts, rules and recovery."""

from collections.abc import Iterator
from dataclasses import replace

from opsagent.diagnosis.triggers import (
    ROLLOUTS,
    DatedChange,
    answers,
    cancelled,
    dated,
    doubt,
    ran_well_after,
    releases_show,
    too_early,
    trigger_of,
    undoing,
)
from opsagent.domain.diagnosis import Deduction, Rule, Suspect
from opsagent.domain.evidence import ChangeKind, PlacedAlert, Statement
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.domain.signals import Signal, Subtype
from opsagent.util.units import MINUTE, Span, listed

_MAX_NAMED = 2

# A rate window can date an onset late, and keep an alert's condition true after the trouble.
_ONSET_SLACK, _LINGERING = 5 * MINUTE, 15 * MINUTE

_NO_GRAPH = "With no call graph, {service} comes before {others}"
# These say why their victims suffered, which is not always by a known call.
_OF_VICTIMS = (
    Rule.POOLS_FILL_TOGETHER,
    Rule.SHARED_CALLEE,
    Rule.NAMED_BY_CALLERS,
    Rule.NAMED_AND_TROUBLED,
)
_PLACED = "{others} all had pods on {service}, which was saturated just as they broke."


def unless_recovered(case: DiagnosedFindings, suspect: Suspect, remedy: str) -> str:
    if not suspect.ended:
        return remedy
    return f"It recovered at {case.scope.clock(suspect.ended)}. If it returns: {remedy}"


def after_trigger(case: DiagnosedFindings, suspect: Suspect) -> str:
    """'3 min after release 2.14.0', or nothing where it has no trigger."""
    if not (trigger := trigger_of(suspect, case.evidence)) or not suspect.onset:
        return ""
    what = trigger.change.name
    if trigger.fact.service != suspect.service:
        what += f" of {trigger.fact.service}"
    if trigger.change.kind is ChangeKind.COMMIT:
        what += ", if that was deployed"
    # As the clock shows them, so that the sum comes out for the reader.
    minutes = int(suspect.onset // MINUTE - trigger.time // MINUTE)
    return f"{minutes} min after {what}" if minutes > 0 else f"about the time of {what}"


def undo(case: DiagnosedFindings, culprit: Suspect, trigger: DatedChange) -> Action:
    service, change, clock = trigger.fact.service, trigger.change, case.scope.clock
    if not (undone := undoing(trigger, case.evidence)):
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


def not_blamed(case: DiagnosedFindings, culprit: Suspect) -> Iterator[Statement]:
    trigger = trigger_of(culprit, case.evidence)
    if not trigger:
        none = [fact for fact in case.facts(culprit.service, Signal.CHANGE) if not fact.onset]
        for fact in none[:1]:
            yield Statement.citing(f"A release of {culprit.service}: {fact.statement}.", [fact])
    told = [trigger, trigger and undoing(trigger, case.evidence)]
    by_reason: dict[str, list[DatedChange]] = {}
    for one in dated(case.evidence):
        if one not in told and (reason := _why_not(case, culprit, one, trigger)):
            by_reason.setdefault(reason, []).append(one)
    for reason, some in by_reason.items():
        names = listed([_named(case, one) for one in some], _MAX_NAMED)
        text = f"{names[0].upper()}{names[1:]}: {reason}."
        yield Statement.citing(text, [one.fact for one in some])


def _why_not(
    case: DiagnosedFindings, culprit: Suspect, one: DatedChange, trigger: DatedChange | None
) -> str | None:
    """None where it cannot be ruled out, as with a second release just before the trigger."""
    if one.fact.service not in (culprit.service, *case.callees):
        blamed = any(one.fact.id == other.trigger for other in case.diagnosis.suspects)
        return None if blamed else f"{culprit.service} is not seen to call it"
    if not culprit.onset:
        return None
    onset = culprit.onset
    others = [other for other in dated(case.evidence) if other.fact.service == one.fact.service]
    if too_early(one, onset):
        return "too long before it began"
    if one.time > onset and one.time - onset >= doubt(one, onset, case.cited(culprit)):
        return "after the trouble began"
    if answers(one, onset, others):
        return "more likely an answer to the trouble than its cause"
    if cancelled(one, onset, others):
        return "things were as before by the time it began"
    if ran_well_after(one, onset) and not (trigger and ran_well_after(trigger, onset)):
        return "it ran well for minutes afterwards, and something else changed at the onset"
    if one.change.kind is ChangeKind.SCALING and not one.change.shrinks:
        return "it took no capacity away"
    if one.change.kind is ChangeKind.RESTART and not trigger:
        return "more likely part of the trouble than its cause"
    return None


def _named(case: DiagnosedFindings, one: DatedChange) -> str:
    return f"{one.change.name} of {one.fact.service} at {case.scope.clock(one.time)}"


def harmless(case: DiagnosedFindings) -> str:
    """For a healthy report: the releases in the window, of services that were seen to be well."""
    judged = {fact.service for fact in case.evidence if fact.signal is not Signal.CHANGE}
    names = [
        _named(case, one)
        for one in dated(case.evidence)
        if one.change.kind in ROLLOUTS and one.time >= case.scope.start
        if one.fact.service in judged.intersection(case.scope.services or judged)
    ]
    return f"; no harm shows from {listed(names, _MAX_NAMED)}" if names else ""


def changes_are_known(case: DiagnosedFindings, suspect: Suspect) -> bool:
    """Whether there is no point in sending the user to look for a release."""
    trigger = trigger_of(suspect, case.evidence)
    found = bool(trigger and trigger.change.kind in ROLLOUTS)
    return found or bool(suspect.onset and releases_show(suspect.service, case.evidence))


def with_alerts_answered(case: DiagnosedFindings, summary: Summary) -> Summary:
    """The advice gains a step where the alerts are left open."""
    opening, closing = caveats(case)
    actions = summary.actions
    if opening and _in_window(case):
        text = (
            f"Run the query of {_names(case.leading_alerts)}: it may watch something that was "
            "not measured here, or its threshold may be too tight."
        )
        actions = (Action(text=text, urgency=Urgency.NOW), *actions)
    return replace(summary, conclusion=f"{opening}{summary.conclusion}{closing}", actions=actions)


def caveats(case: DiagnosedFindings) -> tuple[str, str]:
    """What goes before and after the conclusion, whoever worded that."""
    leads, culprit = case.leading_alerts, case.culprit
    if not (case.has_data and leads):
        return "", ""
    if not _in_window(case):
        return f"{_subject(leads)} fired outside this window. ", ""
    suspects = case.diagnosis.suspects
    explained = {name for one in suspects for name in (one.service, *one.affects)}
    named = dict.fromkeys(name for one in leads for name in one.services)
    if (
        named
        and case.scope.confined
        and named.keys().isdisjoint({*explained, *case.scope.services})
    ):
        return "", f" That is not about {_names(leads)}, which is on {listed(list(named))}."
    if not culprit:
        return f"{_unexplained(leads)}. ", ""
    if named and not case.scope.confined and named.keys().isdisjoint(explained | _troubled(case)):
        return f"{_unexplained(leads)}: what follows is other trouble. ", ""
    if when := _mistimed(culprit, leads):
        return f"{_unexplained(leads)}: what follows {when}. ", ""
    if not named:
        return "", f" This may be unrelated to {_names(leads)}, whose labels name no known service."
    if calm := [name for name in named if name not in explained | _troubled(case)]:
        return "", f" Nothing measured explains the alerts on {listed(calm)}."
    return "", ""


def _troubled(case: DiagnosedFindings) -> set[str]:
    return {fact.service for fact in case.evidence if fact.abnormal and not fact.model_written}


def _in_window(case: DiagnosedFindings) -> bool:
    """One whose sender's clock is ahead starts after the window that it chose."""
    scope = case.scope
    reach = Span(scope.start, scope.end + _LINGERING)
    alerts = (one.alert for one in case.leading_alerts)
    return any(reach.overlaps(Span(one.started, one.ended or reach.end)) for one in alerts)


def _mistimed(culprit: Suspect, leads: list[PlacedAlert]) -> str:
    starts = [one.alert.started for one in leads]
    if culprit.onset and culprit.onset > max(starts) + _ONSET_SLACK:
        return "began later"
    if culprit.ended and culprit.ended < min(starts) - _LINGERING:
        return "was over by then"
    return ""


def _names(leads: list[PlacedAlert]) -> str:
    return listed(list(dict.fromkeys(one.alert.name for one in leads)), 2)


def _is_one(leads: list[PlacedAlert]) -> bool:
    return len({one.alert.name for one in leads}) == 1


def _subject(leads: list[PlacedAlert]) -> str:
    return f"The alert{'' if _is_one(leads) else 's'} {_names(leads)}"


def _unexplained(leads: list[PlacedAlert]) -> str:
    fires, it = ("fires", "it") if _is_one(leads) else ("fire", "them")
    verb = "fired" if all(one.alert.ended for one in leads) else fires
    return f"{_subject(leads)} {verb}, but nothing measured explains {it}"


_WORDS = {
    Rule.INFERRED_CALL: "{others} seems to call {service}, as its telemetry names it.",
    Rule.NAMED_BY_CALLERS: "The errors of {others} name {service} as the target of failed calls.",
    Rule.NAMED_AND_TROUBLED: "The errors of {others} name {service}, which was in trouble too.",
    Rule.UNSEEN_CALLEE: "{service} is a guess: it is called by {others}, and nothing would show "
    "such trouble in it.",
    Rule.SHARED_CALLEE: "{others} broke together and all call {service}, so that is likely their "
    "common cause.",
    Rule.SHARED_NODE: "{service} serves no requests, and was saturated just as {others} broke: "
    "it is likely a node or a store that they share.",
    Rule.POOLS_FILL_TOGETHER: "The pools of {others} filled just as that of a caller of "
    "{service} did, so they "
    "likely use it too.",
    Rule.CAUSE_OVER_SYMPTOM: f"{_NO_GRAPH}: it alone shows a cause, and not just symptoms.",
    Rule.EARLIEST: f"{_NO_GRAPH}: its trouble began first.",
    Rule.SURGE: "The extra traffic came in at {others} and reached {service} no later than the "
    "trouble: a surge, not retries.",
    Rule.RETRY_STORM: "A retry storm: {others} multiplied the traffic of {service} once it was in "
    "trouble, so the load is an effect and not the cause.",
}


def deduced(case: DiagnosedFindings) -> Iterator[Statement]:
    for one in case.diagnosis.deductions:
        text = (_PLACED if _is_placed(case, one) else _WORDS[one.rule]).format(
            service=one.service, others=_others(one)
        )
        if any(s.service == one.service and not s.measured for s in case.diagnosis.suspects):
            text += f" Nothing of {one.service} itself was measured."
        yield Statement(text=text, evidence=one.evidence)


def _is_placed(case: DiagnosedFindings, deduction: Deduction) -> bool:
    """Whether each of its victims was seen to run on the node."""
    cited = (fact for fact in case.evidence if fact.id in deduction.evidence)
    placed = {fact.service for fact in cited if fact.subtype is Subtype.PLACEMENT}
    return deduction.rule is Rule.SHARED_NODE and placed >= {*deduction.others}


def _others(deduction: Deduction) -> str:
    return listed(list(deduction.others)) or "its clients"


def found(case: DiagnosedFindings, *rules: Rule) -> list[Deduction]:
    return [one for one in case.diagnosis.deductions if one.rule in rules]


def victims_left_to_tell(case: DiagnosedFindings, culprit: Suspect) -> list[str]:
    if found(case, Rule.SHARED_NODE):
        return []
    told = {name for one in found(case, *_OF_VICTIMS) for name in one.others}
    return [name for name in culprit.affects if name not in told]


def witnesses(case: DiagnosedFindings, suspect: Suspect) -> list[str]:
    """The callers on whose word alone it is a suspect. None where it shows trouble itself."""
    services = [fact.service for fact in case.cited(suspect)]
    return [] if services[0] == suspect.service else sorted({*services} - {suspect.service})


def seen_from_outside(case: DiagnosedFindings, suspect: Suspect) -> str:
    text = suspect.kind.cause.callee.happened if witnesses(case, suspect) else ""
    return text.format(service=suspect.service)


def hearsay_clause(case: DiagnosedFindings, suspect: Suspect) -> str:
    callers = listed(witnesses(case, suspect))
    unmeasured = "" if suspect.measured else " (nothing of it was measured)"
    return f"{unmeasured}, as seen from {callers}" if callers else ""


def storm_clause(case: DiagnosedFindings) -> str:
    storms = found(case, Rule.RETRY_STORM)
    return f"; a retry storm from {_others(storms[0])} added to it" if storms else ""


def with_deduced_advice(case: DiagnosedFindings, usual: tuple[Action, ...]) -> tuple[Action, ...]:
    if not (culprit := case.culprit):
        return usual
    name, advice = culprit.service, list(usual)
    if (callers := listed(witnesses(case, culprit))) and not culprit.trigger:
        check = culprit.kind.cause.callee.now.format(service=name, callers=callers)
        texts = [
            unless_recovered(case, culprit, check),
            f"Read the logs and recent changes of {name}, or ask whoever runs it.",
            f"Monitor {name}, and give the calls from {callers} a timeout and a fallback.",
        ]
        advice = [Action(text=t, urgency=when) for t, when in zip(texts, Urgency, strict=True)]
    for one in found(case, Rule.SHARED_NODE):
        text = f"Stop what is loading {name}, or cordon it and move {_others(one)} off it."
        if not _is_placed(case, one):
            text = f"Check that {name} is the node of the services that broke. If so: {text}"
        advice = [Action(text=text, urgency=Urgency.NOW, evidence=one.evidence), *advice[1:]]
    for one in found(case, Rule.RETRY_STORM):
        text = (
            f"Cut the retries from {_others(one)} to {one.service}: use exponential back-off with "
            "jitter, and a retry budget."
        )
        advice.append(Action(text=text, urgency=Urgency.NOW, evidence=one.evidence))
    return tuple(sorted(advice, key=lambda action: list(Urgency).index(action.urgency)))
