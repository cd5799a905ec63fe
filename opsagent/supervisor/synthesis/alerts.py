"""Says where the diagnosis does not explain the alerts that the run is about."""

from dataclasses import replace

from opsagent.domain.diagnosis import Suspect
from opsagent.domain.evidence import PlacedAlert
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.util.units import MINUTE, Span, listed

# A rate window can date an onset late, and keep an alert's condition true after the trouble.
_ONSET_SLACK, _LINGERING = 5 * MINUTE, 15 * MINUTE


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
