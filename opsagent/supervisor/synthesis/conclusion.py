"""The one sentence that comes first."""

from opsagent.diagnosis.causes import is_oom_kill
from opsagent.diagnosis.verdict import firing_alerts, unread
from opsagent.domain.diagnosis import Confidence, Kind, Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.signals import CAUSES, LOG_SIGNALS, SYMPTOMS, VITAL_SIGNS, Signal
from opsagent.supervisor.synthesis.advice import advice_for
from opsagent.supervisor.synthesis.changes import after_trigger, harmless
from opsagent.supervisor.synthesis.deductions import hearsay_clause, seen_from_outside, storm_clause
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration, listed, quantity

_OUTCOMES = {Signal.ERRORS: "failed", Signal.REJECTIONS: "were rejected"}


def conclusion(case: DiagnosedFindings) -> str:
    if case.diagnosis.verdict is Verdict.HEALTHY:
        return _healthy(case)
    if case.culprit and case.diagnosis.verdict is Verdict.INCIDENT:
        return _incident(case, case.culprit)
    return _inconclusive(case)


def _happened(case: DiagnosedFindings, suspect: Suspect) -> str:
    text = seen_from_outside(case, suspect) or advice_for(case, suspect)["happened"]
    when = f"at {case.scope.clock(suspect.onset)}" if suspect.onset else "at an unknown time"
    after = after_trigger(case, suspect)
    return f"{text} {when}, {after}" if after else f"{text} {when}"


def _change(fact: Evidence) -> str:
    if fact.before is None or fact.during is None:
        return f"its {fact.statement}"
    before, during = quantity(fact.before, fact.unit), quantity(fact.during, fact.unit)
    if fact.growth:
        rate = quantity(fact.growth.per_hour, fact.unit)
        return f"its {fact.measure} grew by {rate} an hour, from {before} to {during}"
    if fact.pattern:
        line = one_line(fact.pattern.cause or fact.pattern.template, 60)
        often = counted(fact.counts.count, "time") if fact.counts else f"at {during}"
        return f'it logged "{line}" {often}'
    if (counts := fact.counts) and fact.signal in _OUTCOMES and counts.total:
        share = f"{counts.count:,} of {counted(counts.total, 'request')}"
        return f"{share} {_OUTCOMES[fact.signal]} ({during}, against {before} before)"
    if counts and fact.signal is Signal.LOG_ERRORS:
        return f"it logged {counts.count:,} {fact.measure} (against {before} before)"
    return f"its {fact.measure} went from {before} to {during}"


def _incident(case: DiagnosedFindings, culprit: Suspect) -> str:
    facts = case.cited(culprit)
    by_interest = [Signal.LATENCY, Signal.ERRORS, Signal.LOG_ERRORS]
    if culprit.kind is Kind.CRASH:  # the latency of what is down says little
        by_interest.remove(Signal.LATENCY)
    telling = [fact for signal in by_interest for fact in facts if fact.signal is signal]
    telling += [fact for fact in facts if fact.pattern and fact.pattern.exception]
    telling.sort(key=lambda fact: fact.signal is Signal.LOG_ERRORS)
    shown = facts[0] if facts[0].signal in SYMPTOMS or facts[0].growth else [*telling, *facts][0]
    text = _happened(case, culprit) + (hearsay_clause(case, culprit) or f", and {_change(shown)}")
    text += _outcome(case, facts) if shown.growth else ""
    if culprit.ended:
        text += f" until {case.scope.clock(culprit.ended)}"
        text += f" ({duration(culprit.ended - culprit.onset)} in all)" if culprit.onset else ""
    asked = [name for name in case.scope.services if name != culprit.service]
    if victims := [name for name in asked if name in culprit.affects]:
        text += f", which hurt {listed(victims)}"
    elif calm := [name for name in asked if _is_calm(case, name)]:
        text += f"; {listed(calm)} looked normal"
    text += storm_clause(case)
    if others := case.diagnosis.elsewhere:
        text += f"; separately, {_happened(case, others[0])}"
    opening = text if text.startswith(f"{culprit.service} ") else text[0].upper() + text[1:]
    return f"{opening}." if culprit.confidence is Confidence.HIGH else f"Most likely, {text}."


def _outcome(case: DiagnosedFindings, facts: list[Evidence]) -> str:
    """Where a slow climb led, or will lead."""
    killed = [f.onset for f in facts if f.onset and (is_oom_kill(f) or f.signal is Signal.CRASH)]
    if killed and facts[0].signal is Signal.MEMORY:
        return f"; it ran out at {case.scope.clock(min(killed))}"
    if felt := [fact for fact in facts[1:] if fact.signal in SYMPTOMS and fact.onset]:
        return f"; at {case.scope.clock(felt[0].onset or 0)} {_change(felt[0])}"
    full_at = facts[0].growth and facts[0].growth.full_at
    return f"; it will be full at about {case.scope.clock(full_at)}" if full_at else ""


def _is_calm(case: DiagnosedFindings, service: str) -> bool:
    troubled = any(fact.abnormal for fact in case.facts(service, *SYMPTOMS, *LOG_SIGNALS))
    return bool(case.facts(service, *SYMPTOMS)) and not troubled


def _healthy(case: DiagnosedFindings) -> str:
    whom = listed(list(case.scope.services))
    if not case.scope.confined:
        others = case.services_judged - len(case.scope.services)
        rest = f" or {counted(others, 'other service')}" if others else ""
        whom = whom + rest if whom else counted(case.services_judged, "service")
    only_logs = not any(fact.signal in SYMPTOMS for fact in case.evidence)
    text = f"No sign of an incident in {'the logs of ' * only_logs}{whom}"
    if case.diagnosis.elsewhere:
        return f"{text}, but elsewhere {_happened(case, case.diagnosis.elsewhere[0])}."
    routine = [f for f in case.evidence if f.routine and f.onset and f.signal in VITAL_SIGNS]
    asked = case.scope.services
    if routine := [fact for fact in routine if fact.service in asked or not case.scope.confined]:
        loaded = {fact.service for fact in case.evidence if fact.routine and fact.signal in CAUSES}
        shown = max(routine, key=lambda f: (f.service in asked, f.service in loaded, f.strength))
        return f"{text}; in {shown.service}, {shown.statement}."
    seen = {f.service for f in case.evidence if f.signal in (Signal.ERRORS, Signal.LOG_ERRORS)}
    if not seen or not seen.issuperset(case.scope.services):
        return f"{text}, though failed requests could not be seen."
    return f"{text}{harmless(case)}."


def _inconclusive(case: DiagnosedFindings) -> str:
    failed = listed([task.agent for task in case.failed_tasks])
    if not case.has_data:
        if case.all_failed:
            return "Could not look: no source gave a result."
        also = f", and {failed} could not look" if failed else ""
        return f"Nothing to judge from: there is no data in the window{also}."
    if case.culprit:
        lead = case.cited(case.culprit)[0]
        hint = f"in {lead.service}, {lead.statement}"
        if lead.pattern and lead.pattern.cause and lead.pattern.cause not in hint:
            hint += f" ({one_line(lead.pattern.cause, 60)})"
        why = f"{failed} could not look" if failed else "Not enough evidence for an incident"
        return f"{why}; the best lead is that {hint}."
    if case.degraded:
        why = f"{failed} could not look" if failed else "a source answered only in part"
        return f"Nothing abnormal in what could be seen, but {why}."
    if blind := unread(case.gaps, case.scope):
        return f"Cannot tell: {blind[0].text}"
    if firing := firing_alerts(case.alerts, case.scope):
        if all(one.leads for one in firing):  # the sentence before this one names them
            return (
                f"Nothing abnormal shows in {listed(list(case.scope.services)) or 'any service'}."
            )
        names = listed(list(dict.fromkeys(one.alert.name for one in firing)), 2)
        return f"Nothing measured is abnormal, but {names} still fired at the end of the window."
    whom = listed(list(case.scope.services)) or "any service"
    return f"Cannot tell: there is too little data on the latency, errors or logs of {whom}."
