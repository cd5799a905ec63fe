"""What the summary says about changes: the trigger, how to undo it, and those not blamed."""

from collections.abc import Iterator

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
from opsagent.domain.diagnosis import Suspect
from opsagent.domain.evidence import ChangeKind, Statement
from opsagent.domain.report import Action, DiagnosedFindings, Urgency
from opsagent.domain.signals import Signal
from opsagent.supervisor.synthesis.recovery import unless_recovered
from opsagent.util.units import MINUTE, listed

_MAX_NAMED = 2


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
