"""Writes the summary without a model: the conclusion, the inferences and what was ruled out."""

from collections.abc import Iterator

from opsagent.diagnosis.causes import is_oom_kill, kind_shown_by
from opsagent.diagnosis.severity import is_strain
from opsagent.diagnosis.verdict import blind_gaps, firing_alerts
from opsagent.domain.diagnosis import Confidence, Kind, Rule, Suspect, Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import DiagnosedFindings, Summary
from opsagent.domain.signals import (
    CAUSES,
    LOG_SIGNALS,
    SIGNAL_NAMES,
    SYMPTOMS,
    VITAL_SIGNS,
    Signal,
    Subtype,
)
from opsagent.report.advice import actions, advice_for, sign_of_not_answering, telling_line
from opsagent.report.alerts import with_alert_figures
from opsagent.report.details import rare_line_of, with_detail_actions, with_detail_sentences
from opsagent.report.inferences import (
    accusing_callers,
    after_trigger,
    as_seen_by_callers,
    callers_clause,
    changes_ruled_out,
    deductions_by,
    describe_deductions,
    harmless_releases_clause,
    storm_clause,
    unnamed_victims,
    with_alert_caveats,
    with_deduced_advice,
)
from opsagent.util.text import excerpt
from opsagent.util.units import MINUTE, counted, duration, listed, quantity

_OUTCOMES = {Signal.ERRORS: "failed", Signal.REJECTIONS: "were rejected"}

_MAX_AGREEING_SECONDS = 3 * MINUTE
_MAX_QUOTE_LENGTH = 160


def summarise(case: DiagnosedFindings) -> Summary:
    """Return the summary and the actions, written by rules."""
    advice = with_detail_actions(with_deduced_advice(case, actions(case)), case)
    conclusion = with_detail_sentences(_conclusion(case), case)
    summary = Summary(conclusion, tuple(_inferences(case)), tuple(_ruled_out(case)), advice)
    return with_alert_figures(case, with_alert_caveats(case, summary)) if case.alerts else summary


def _conclusion(case: DiagnosedFindings) -> str:
    """Return the sentence that opens the report."""
    if case.diagnosis.verdict is Verdict.HEALTHY:
        return _healthy(case)
    if case.culprit and case.diagnosis.verdict is Verdict.INCIDENT:
        return _incident(case, case.culprit)
    return _inconclusive(case)


def _happened(case: DiagnosedFindings, suspect: Suspect) -> str:
    text = as_seen_by_callers(case, suspect) or advice_for(case, suspect)["happened"]
    if not suspect.onset and case.cited(suspect)[0].fault:
        return text
    when = f"at {case.scope.clock(suspect.onset)}" if suspect.onset else "at an unknown time"
    after = after_trigger(case, suspect)
    return f"{text} {when}, {after}" if after else f"{text} {when}"


def _describe_fact(fact: Evidence) -> str:
    if fact.before is None or fact.during is None:
        return f"its {fact.statement}"
    before, during = quantity(fact.before, fact.unit), quantity(fact.during, fact.unit)
    if fact.subtype is Subtype.PROBE:  # the sentence has named the URL already
        return f"its {fact.measure.partition(' of ')[0]} went from {before} to {during}"
    if fact.growth:
        rate = quantity(fact.growth.per_hour, fact.unit)
        return f"its {fact.measure} grew by {rate} an hour, from {before} to {during}"
    if fact.pattern:
        line = excerpt(fact.pattern.cause or fact.pattern.template, _MAX_QUOTE_LENGTH)
        often = counted(fact.counts.count, "time") if fact.counts else f"at {during}"
        return f'it logged "{line}" {often}'
    if (counts := fact.counts) and fact.signal in _OUTCOMES and counts.total:
        share = f"{counts.count:,} of {counted(counts.total, 'request')}{fact.part}"
        return f"{share} {_OUTCOMES[fact.signal]} ({during}, against {before} before)"
    if counts and fact.signal is Signal.LOG_ERRORS:
        return f"it logged {counts.count:,} {fact.measure} (against {before} before)"
    return f"its {fact.measure} went from {before} to {during}"


def _incident(case: DiagnosedFindings, culprit: Suspect) -> str:
    facts = case.cited(culprit)
    if facts[0].fault:
        return _stated_fault(case, culprit, facts[0])
    if facts[0].subtype is Subtype.ASKED_FIGURE:  # that it changed is sure, though not why
        return f"In {culprit.service}, {facts[0].statement}."
    by_interest = [Signal.LATENCY, Signal.ERRORS, Signal.LOG_ERRORS]
    if culprit.kind is Kind.CRASH:  # latency means little for a service that is down
        by_interest.remove(Signal.LATENCY)
    # A datastore's slow statements say less than the lock or the limit behind them.
    vital = [fact for fact in facts if culprit.kind is Kind.LATENCY or not is_strain(fact)]
    informative = [fact for signal in by_interest for fact in vital if fact.signal is signal]
    informative += [fact for fact in vital if kind_shown_by(fact) and not fact.pattern]
    informative += [fact for fact in facts if fact.pattern and fact.pattern.exception]
    informative.sort(key=lambda fact: fact.signal is Signal.LOG_ERRORS)
    shown = (
        facts[0] if facts[0].signal in SYMPTOMS or facts[0].growth else [*informative, *facts][0]
    )
    line = telling_line(case, culprit)
    figures = "" if line and shown.signal in LOG_SIGNALS else f", and {_describe_fact(shown)}"
    text = _happened(case, culprit) + (callers_clause(case, culprit) or figures)
    text += _outcome(case, facts) if shown.growth else ""
    if culprit.ended:
        text += f" until {case.scope.clock(culprit.ended)}"
        text += f" ({duration(culprit.ended - culprit.onset)} in all)" if culprit.onset else ""
    asked = [name for name in case.scope.services if name != culprit.service]
    accusers = accusing_callers(case, culprit)  # these have been named already
    if victims := [name for name in asked if name in culprit.affects and name not in accusers]:
        text += f", which hurt {listed(victims)}"
    elif calm := [name for name in asked if _is_calm(case, name)]:
        text += f"; {listed(calm)} looked normal"
    text += storm_clause(case)
    if others := case.diagnosis.elsewhere:
        text += f"; separately, {_happened(case, others[0])}"
    opening = text if text.startswith(f"{culprit.service} ") else text[0].upper() + text[1:]
    text = f"{opening}." if culprit.confidence is Confidence.HIGH else f"Most likely, {text}."
    return f"{text} {_quote(line, culprit)}" if line else text


def _stated_fault(case: DiagnosedFindings, culprit: Suspect, fact: Evidence) -> str:
    text = f"{_happened(case, culprit)}: {fact.statement}"
    text += f", until {case.scope.clock(culprit.ended)}" if culprit.ended else ""
    if culprit.confidence is not Confidence.HIGH:
        text = f"Most likely, {text}"
    elif not text.startswith(f"{culprit.service} "):
        text = text[0].upper() + text[1:]
    victims = sorted(culprit.affects, key=lambda name: name not in case.scope.services)
    text += f". It hurt {listed(victims)}" if victims else ""
    if others := case.diagnosis.elsewhere:
        text += f". Separately, {_happened(case, others[0])}"
    return f"{text}."


def _quote(fact: Evidence, culprit: Suspect) -> str:
    """Return a sentence with a line's message, and the code and the address that it concerns."""
    line = fact.pattern
    assert line
    text = ("" if line.cause_repeats_message else line.short_cause) or line.message or line.template
    quoted = excerpt(text, _MAX_QUOTE_LENGTH)
    who = "It" if fact.service == culprit.service else fact.service
    text = f'{who} logged "{quoted}"'
    text += f" at {line.frame}" if line.frame else ""
    parts = line.address.split(":")
    return f"{text}." if all(part in quoted for part in parts) else f"{text} for {line.address}."


def _outcome(case: DiagnosedFindings, facts: list[Evidence]) -> str:
    """Return a clause on what a slow climb led to, or will lead to."""
    killed = [f.onset for f in facts if f.onset and (is_oom_kill(f) or f.signal is Signal.CRASH)]
    if killed and facts[0].signal is Signal.MEMORY:
        return f"; it ran out at {case.scope.clock(min(killed))}"
    if symptoms := [fact for fact in facts[1:] if fact.signal in SYMPTOMS and fact.onset]:
        return f"; at {case.scope.clock(symptoms[0].onset or 0)} {_describe_fact(symptoms[0])}"
    full_at = facts[0].growth and facts[0].growth.full_at
    return f"; it will be full at about {case.scope.clock(full_at)}" if full_at else ""


def _is_calm(case: DiagnosedFindings, service: str) -> bool:
    signals = (*SYMPTOMS, *LOG_SIGNALS, Signal.CRASH)
    troubled = any(fact.abnormal for fact in case.facts(service, *signals))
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
    if asked_for := [fact for fact in case.evidence if fact.subtype is Subtype.ASKED_FIGURE]:
        return f"{text}; in {asked_for[0].service}, {asked_for[0].statement}."
    routine = [f for f in case.evidence if f.routine and f.onset and f.signal in VITAL_SIGNS]
    asked = case.scope.services
    if routine := [fact for fact in routine if fact.service in asked or not case.scope.confined]:
        loaded = {fact.service for fact in case.evidence if fact.routine and fact.signal in CAUSES}
        shown = max(routine, key=lambda f: (f.service in asked, f.service in loaded, f.strength))
        return f"{text}; in {shown.service}, {shown.statement}."
    seen = {f.service for f in case.evidence if f.signal in (Signal.ERRORS, Signal.LOG_ERRORS)}
    if not seen or not seen.issuperset(case.scope.services):
        return f"{text}, though failed requests could not be seen."
    if not only_logs and not any(fact.signal is Signal.LATENCY for fact in case.evidence):
        text += ", though slow requests could not be seen"
    return f"{text}{harmless_releases_clause(case)}."


def _inconclusive(case: DiagnosedFindings) -> str:
    failed = listed([task.agent for task in case.failed_tasks])
    if not case.has_data:
        if case.all_failed:
            return "Could not look: no source gave a result."
        if failed:
            return f"Nothing to judge from: {failed} could not look, and no other found any data."
        why = (
            "a source answered only in part" if case.degraded else "there is no data in the window"
        )
        return f"Nothing to judge from: {why}."
    if case.culprit:
        lead = case.cited(case.culprit)[0]
        hint = f"in {lead.service}, {lead.statement}"
        why = f"{failed} could not look" if failed else "Not enough evidence for an incident"
        return f"{why}; the best lead is that {hint}."
    if case.degraded:
        why = f"{failed} could not look" if failed else "a source answered only in part"
        return f"Nothing abnormal in what could be seen, but {why}."
    if blind := blind_gaps(case.gaps, case.scope):
        return f"Cannot tell: {blind[0].text}"
    if firing := firing_alerts(case.alerts, case.scope):
        if all(placed.leads for placed in firing):  # the sentence before this one names them
            return (
                f"Nothing abnormal shows in {listed(list(case.scope.services)) or 'any service'}."
            )
        names = listed(list(dict.fromkeys(placed.alert.name for placed in firing)), 2)
        return f"Nothing measured is abnormal, but {names} still fired at the end of the window."
    whom = listed(list(case.scope.services)) or "any service"
    if any(fact.signal is Signal.STATE for fact in case.evidence):
        of_whom = f" of {whom}" if case.scope.services else ""
        return f"The cluster shows no fault, but no requests{of_whom} were measured."
    return f"Cannot tell: there is too little data on the latency, errors or logs of {whom}."


def _inferences(case: DiagnosedFindings) -> Iterator[Statement]:
    """Yield what follows from the evidence about the first suspect."""
    if not (culprit := case.culprit):
        return
    yield from describe_deductions(case)
    if comparison := _logs_against_metrics(case, culprit):
        yield comparison
    symptoms = case.facts(culprit.service, *SYMPTOMS)
    causes = [fact for fact in case.cited(culprit) if fact.signal in CAUSES]
    noticed = culprit.affects or any(fact.abnormal for fact in symptoms)
    if causes and symptoms and not (noticed or _is_down(case, culprit)):
        text = (
            f"In {culprit.service}, {_were_normal(symptoms)}, so its callers may not have noticed."
        )
        yield Statement.citing(text, symptoms)
    victims = unnamed_victims(case, culprit)
    if effects := [f for name in victims for f in case.facts(name, *SYMPTOMS) if f.abnormal]:
        call, end = ("call", "they are victims") if victims[1:] else ("calls", "it is a victim")
        text = f"{listed(victims)} {call} {culprit.service} and suffered with it, so {end}."
        yield Statement.citing(text, effects)
    if culprit.kind is not Kind.TRAFFIC and not deductions_by(case, Rule.RETRY_STORM):
        for surge in (fact for fact in case.facts(culprit.service, Signal.TRAFFIC) if fact.rose):
            yield Statement.citing("Its traffic rose too, so load may have played a part.", [surge])


def _logs_against_metrics(case: DiagnosedFindings, culprit: Suspect) -> Statement | None:
    logs = case.facts(culprit.service, *LOG_SIGNALS)
    measured = case.facts(culprit.service, *SYMPTOMS, *CAUSES)
    metrics = [fact for fact in measured if fact.subtype is not Subtype.ACCESS_LOG]
    if not (logs and metrics) or accusing_callers(case, culprit):
        return None
    in_logs = _nearest(logs, culprit.onset)
    # One fault can slow a service before it fails it, and only the failures are logged.
    in_metrics = _nearest(metrics, in_logs.onset if in_logs else None)
    if in_logs and in_logs.onset and in_metrics and in_metrics.onset:
        apart = abs(in_logs.onset - in_metrics.onset)
        at_logs, at_metrics = (case.scope.clock(t) for t in (in_logs.onset, in_metrics.onset))
        if apart > _MAX_AGREEING_SECONDS:
            text = (
                f"Logs and metrics conflict on the time: logs changed at {at_logs} and metrics at "
                f"{at_metrics}, {duration(apart)} apart, so these may be two problems."
            )
        elif at_logs == at_metrics:
            text = f"Logs and metrics agree in time: both changed at {at_logs}."
        else:
            text = f"Logs and metrics agree in time: they changed at {at_logs} and {at_metrics}."
        return Statement.citing(text, [in_metrics, in_logs])
    if any(fact.abnormal and (fact.onset or 0) < case.scope.baseline_start for fact in metrics):
        return None  # it began before the baseline, where the logs cannot show a change
    if in_logs:
        text = "Logs and metrics conflict: its logs show trouble, but its metrics do not."
        could_show = any(fact.signal in SYMPTOMS for fact in metrics)
        return Statement.citing(text, [in_logs, *metrics]) if could_show else None
    if _is_down(case, culprit):
        return None  # a service that is down logs nothing
    if failing := [fact for fact in metrics if fact.abnormal and fact.signal is Signal.ERRORS]:
        text = "Logs and metrics conflict: more requests failed, but it logged no more errors."
        return Statement.citing(text, [*failing, *logs])
    if not any(fact.abnormal for fact in metrics):
        return None
    return Statement.citing("Only metrics show it: its logs have no rise in errors.", logs)


def _is_down(case: DiagnosedFindings, culprit: Suspect) -> bool:
    crashed = any(fact.signal is Signal.CRASH for fact in case.cited(culprit))
    return crashed or bool(sign_of_not_answering(case, culprit))


def _nearest(facts: list[Evidence], moment: float | None) -> Evidence | None:
    """Return the abnormal fact that began nearest to the moment."""
    abnormal = [fact for fact in facts if fact.abnormal and fact.onset and not fact.growth]
    return min(abnormal, key=lambda f: abs((f.onset or 0) - (moment or 0)), default=None)


def _ruled_out(case: DiagnosedFindings) -> Iterator[Statement]:
    """Yield the changes, causes and old errors that the evidence clears."""
    if case.culprit and case.diagnosis.verdict is Verdict.INCIDENT:
        yield from changes_ruled_out(case, case.culprit)
        yield from _other_causes(case, case.culprit)
    for fact in case.evidence:
        # A suspect's old errors may be the same trouble, so they are not ruled out.
        cleared = not (
            fact.moved or any(s.service == fact.service for s in case.diagnosis.suspects)
        )
        if (
            fact.signal is Signal.LOG_ERRORS
            and min(fact.before or 0, fact.during or 0) >= 0.5
            and cleared
        ):
            rate = quantity(fact.during or 0, fact.unit)
            text = f"The {fact.measure} of {fact.service} ({rate}): they were there before."
            yield Statement.citing(text, [fact])


def _other_causes(case: DiagnosedFindings, culprit: Suspect) -> Iterator[Statement]:
    traffic = case.facts(culprit.service, Signal.TRAFFIC)
    if traffic and not any(fact.rose or fact.routine for fact in traffic):
        load = _all_normal([*case.facts(culprit.service, Signal.CPU), *traffic])
        load = [] if culprit.kind is Kind.CRASH else load  # a crashed service is not normal
        why = _were_normal(load) if load else "its traffic did not rise"
        yield Statement.citing(f"Load: {why}.", load or traffic)
    resources = {kind.cause.ruled_out: kind for kind in Kind if kind.cause.ruled_out}
    for name, kind in sorted(resources.items()):
        facts = _all_normal(case.facts(culprit.service, *map(Signal, kind.cause.signals)))
        # Open files share the pool's signal, but say nothing about a pool.
        facts = [fact for fact in facts if fact.subtype is not Subtype.OPEN_FILES]
        if culprit.kind is not kind and facts:
            yield Statement.citing(f"{name}: {facts[0].statement}.", facts)
    # A suspected callee is not cleared: it may be unreachable, yet serve its few calls well.
    cleared = [name for name in case.callees if all(s.who != name for s in case.diagnosis.suspects)]
    if line := rare_line_of(case):  # nor is one that may have logged the trigger
        cleared = [name for name in cleared if name != line.service]
    calm = {name: _all_normal(case.facts(name, *SYMPTOMS)) for name in cleared}
    if names := [name for name, facts in calm.items() if facts]:
        text = f"What it calls: {listed(names)} stayed normal."
        yield Statement.citing(text, [fact for facts in calm.values() for fact in facts])


def _all_normal(facts: list[Evidence]) -> list[Evidence]:
    return [] if any(fact.moved for fact in facts) else facts


def _were_normal(facts: list[Evidence]) -> str:
    names = list(dict.fromkeys(SIGNAL_NAMES[fact.signal] for fact in facts))
    return f"{listed(names)} stayed normal"
