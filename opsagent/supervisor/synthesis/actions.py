"""What to do, by urgency. Where the verdict is open, what would settle it."""

from collections.abc import Iterator

from opsagent.diagnosis.triggers import trigger_of
from opsagent.diagnosis.verdict import firing_alerts, unread
from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.report import Action, DiagnosedFindings, Urgency
from opsagent.domain.signals import SYMPTOMS
from opsagent.supervisor.synthesis.advice import advice_for
from opsagent.supervisor.synthesis.changes import after_trigger, changes_are_known, undo
from opsagent.supervisor.synthesis.recovery import unless_recovered
from opsagent.util.units import listed


def actions(case: DiagnosedFindings) -> tuple[Action, ...]:
    found = (*_for_the_question(case), *_for_the_other_incident(case))
    return tuple(sorted(found, key=lambda action: list(Urgency).index(action.urgency)))


def _for_the_question(case: DiagnosedFindings) -> tuple[Action, ...]:
    if case.diagnosis.verdict is Verdict.INCONCLUSIVE:
        texts = list(_to_settle_it(case))
    elif case.culprit:
        texts = _remedies(case, case.culprit)
        if trigger := trigger_of(case.culprit, case.evidence):
            then = zip(texts, (Urgency.NEXT, Urgency.NEXT, Urgency.LATER), strict=False)
            first = undo(case, case.culprit, trigger)
            return (first, *(Action(text=text, urgency=when) for text, when in then))
    else:
        return tuple(_if_still_worried(case))
    return tuple(
        Action(text=text, urgency=when) for text, when in zip(texts, Urgency, strict=False)
    )


def _remedies(case: DiagnosedFindings, culprit: Suspect) -> list[str]:
    advice = advice_for(case, culprit)
    now, *rest = (advice[when] for when in Urgency)
    if not culprit.trigger:
        now = unless_recovered(case, culprit, now)
    if not culprit.onset:
        rest[0] = "Ask again with a longer window, such as --since 14d, to find when it began."
    return [now, *rest]


def _for_the_other_incident(case: DiagnosedFindings) -> Iterator[Action]:
    for other in case.diagnosis.elsewhere[:1] if case.culprit else ():
        text = (
            f"For the separate trouble in {other.service}: {advice_for(case, other)[Urgency.NOW]}"
        )
        yield Action(text=text, urgency=Urgency.NEXT, evidence=other.evidence[:1])


def _to_settle_it(case: DiagnosedFindings) -> Iterator[str]:
    if case.degraded:
        yield "Mend the faults listed under Not seen, then ask again."
    if lead := case.culprit:
        yield (
            f"Ask again with --service {lead.service} and a later or longer window: "
            "a real fault lasts or spreads."
        )
        if after := after_trigger(case, lead):
            yield f"It began {after}: be ready to undo that."
        elif not changes_are_known(case, lead):
            yield f"Check whether {lead.service} was released or reconfigured around that time."
    elif not case.has_data and not case.all_failed:
        yield "Check the window and its zone (--at, --tz), the tenant, and the sources' retention."
    elif unread(case.gaps, case.scope):
        yield "Check by hand what is listed under Not seen, or make it readable, and ask again."
    elif firing := firing_alerts(case.alerts, case.scope):
        # For an alert that was handed in, the advice opens with this already.
        others = [one.alert.name for one in firing if not one.leads][:1]
        yield from (f"Run the query of {name}: it watches something else." for name in others)
    elif not case.degraded:
        whom = listed(list(case.scope.services)) or "your services"
        yield f"Give a source with the latency, errors or logs of {whom}, or a longer window."
    if case.has_data and not any(fact.signal in SYMPTOMS for fact in case.evidence):
        yield "Add request metrics (--prometheus): they show whether callers were affected."


def _if_still_worried(case: DiagnosedFindings) -> Iterator[Action]:
    for suspect in case.diagnosis.elsewhere[:1]:
        text = f"Look into the trouble elsewhere: ask again with --service {suspect.service}."
        yield Action(text=text, urgency=Urgency.NOW)
    text = "If you did see a problem, check the window and its zone, or widen it."
    yield Action(text=text, urgency=Urgency.LATER)
