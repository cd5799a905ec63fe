"""What a report says about the team's own alerts: their figures, and their runbooks."""

from dataclasses import replace

from opsagent.domain.diagnosis import Rule, Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.domain.signals import Signal
from opsagent.report.inferences import after_trigger

_MAX_RUNBOOK_LINKS = 2
_UNEVALUATED_ADVICE = "Run the query of "


def with_alert_figures(case: DiagnosedFindings, summary: Summary) -> Summary:
    """Put the figures of the alert that matters most into the conclusion."""
    culprit, facts = case.culprit, [fact for fact in case.evidence if fact.signal is Signal.ALERT]
    if not facts:
        return summary
    if culprit and (first := case.cited(culprit)[0]).signal is Signal.ALERT:
        # The rule was run, and it is what explains the alert.
        actions = tuple(a for a in summary.actions if not a.text.startswith(_UNEVALUATED_ADVICE))
        return replace(summary, conclusion=_alert_alone(case, culprit, first), actions=actions)
    given = {placed.alert.name for placed in case.leading_alerts}
    rules = culprit.adjustments if culprit else ()
    deciding = {id_ for rule in rules if rule.rule == Rule.ALERTED for id_ in rule.evidence}
    shown = [fact for fact in facts if fact.id in deciding]
    if case.verdict is not Verdict.INCIDENT:
        shown += (fact for fact in facts if fact.threshold and fact.threshold.alert in given)
    if not shown:
        return summary
    conclusion = f"{summary.conclusion} {_where(shown[0])} {shown[0].statement}."
    return replace(summary, conclusion=conclusion)


def with_runbook_links(case: DiagnosedFindings, actions: tuple[Action, ...]) -> tuple[Action, ...]:
    """Add an action for the `runbook_url` of the alerts that the report is about."""
    names: dict[str, str] = {}
    for alert in (placed.alert for placed in case.alerts_in_question):
        if alert.runbook_url:
            names.setdefault(alert.runbook_url, alert.name)
    links = [
        Action(text=f"Follow the runbook of {name}: {url}", urgency=Urgency.NOW, link=url)
        for url, name in list(names.items())[:_MAX_RUNBOOK_LINKS]
    ]
    urgent = sum(action.urgency is Urgency.NOW for action in actions)
    return (*actions[:urgent], *links, *actions[urgent:])


def _alert_alone(case: DiagnosedFindings, culprit: Suspect, fact: Evidence) -> str:
    after = after_trigger(case, culprit)
    text = f"{_where(fact)} {fact.statement}."
    if after:
        return f"{text} That began {after}."
    if case.degraded:
        return f"{text} Nothing that could be seen explains that alert."
    return f"{text} Nothing else that was measured explains that alert."


def _where(fact: Evidence) -> str:
    # An alert that names no service stands for itself.
    nameless = fact.threshold and fact.threshold.alert == fact.service
    return "The" if nameless else f"In {fact.service}, the"
