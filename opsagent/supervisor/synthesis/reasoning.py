"""What follows from the evidence, kept apart from the evidence itself."""

from collections.abc import Iterator

from opsagent.domain.diagnosis import Kind, Rule, Suspect, Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.signals import CAUSES, LOG_SIGNALS, SIGNAL_NAMES, SYMPTOMS, Signal, Subtype
from opsagent.supervisor.synthesis.changes import not_blamed
from opsagent.supervisor.synthesis.deductions import deduced, found, victims_left_to_tell, witnesses
from opsagent.supervisor.synthesis.particulars import sign_of_not_answering
from opsagent.util.units import MINUTE, duration, listed, quantity

_AGREEING_SECONDS = 3 * MINUTE


def inferences(case: DiagnosedFindings) -> Iterator[Statement]:
    if not (culprit := case.culprit):
        return
    yield from deduced(case)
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
    victims = victims_left_to_tell(case, culprit)
    if felt := [f for name in victims for f in case.facts(name, *SYMPTOMS) if f.abnormal]:
        one = len(victims) == 1
        verb = (
            "calls {} and suffered with it, so it is a victim"
            if one
            else ("call {} and suffered with it, so they are victims")
        )
        text = f"{listed(victims)} {verb.format(culprit.service)}."
        yield Statement.citing(text, felt)
    if culprit.kind is not Kind.TRAFFIC and not found(case, Rule.RETRY_STORM):
        for surge in (fact for fact in case.facts(culprit.service, Signal.TRAFFIC) if fact.rose):
            yield Statement.citing("Its traffic rose too, so load may have played a part.", [surge])


def _logs_against_metrics(case: DiagnosedFindings, culprit: Suspect) -> Statement | None:
    logs = case.facts(culprit.service, *LOG_SIGNALS)
    metrics = case.facts(culprit.service, *SYMPTOMS, *CAUSES)
    if not (logs and metrics) or witnesses(case, culprit):
        return None
    in_logs = _nearest(logs, culprit.onset)
    # One fault can slow a service before it fails it, and only the failures are logged.
    in_metrics = _nearest(metrics, in_logs.onset if in_logs else None)
    if in_logs and in_logs.onset and in_metrics and in_metrics.onset:
        apart = abs(in_logs.onset - in_metrics.onset)
        at_logs, at_metrics = (case.scope.clock(t) for t in (in_logs.onset, in_metrics.onset))
        if apart > _AGREEING_SECONDS:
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
        return Statement.citing(text, [in_logs, *metrics])
    if _is_down(case, culprit):
        return None  # what is not running logs nothing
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
    """Of the abnormal facts, the one that began nearest to the moment."""
    abnormal = [fact for fact in facts if fact.abnormal and fact.onset and not fact.growth]
    return min(abnormal, key=lambda f: abs((f.onset or 0) - (moment or 0)), default=None)


def ruled_out(case: DiagnosedFindings) -> Iterator[Statement]:
    if case.culprit and case.diagnosis.verdict is Verdict.INCIDENT:
        yield from not_blamed(case, case.culprit)
        yield from _other_causes(case, case.culprit)
    for fact in case.evidence:
        # In a suspect, old errors may well be the old trouble.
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
        load = [] if culprit.kind is Kind.CRASH else load  # what has stopped did not stay normal
        why = _were_normal(load) if load else "its traffic did not rise"
        yield Statement.citing(f"Load: {why}.", load or traffic)
    resources = (
        (Signal.MEMORY, Kind.MEMORY, "Memory pressure"),
        (Signal.CONNECTION_POOL, Kind.CONNECTION_POOL, "The connection pool"),
    )
    for signal, kind, name in resources:
        facts = _all_normal(case.facts(culprit.service, signal))
        # File handles run out as connections do, but say nothing of a pool.
        facts = [fact for fact in facts if fact.subtype is not Subtype.OPEN_FILES]
        if culprit.kind is not kind and facts:
            yield Statement.citing(f"{name}: {facts[0].statement}.", facts)
    # One whose traffic stopped may be out of reach, however well it served the few calls that came.
    cleared = [name for name in case.callees if all(s.who != name for s in case.diagnosis.suspects)]
    calm = {name: _all_normal(case.facts(name, *SYMPTOMS)) for name in cleared}
    if names := [name for name, facts in calm.items() if facts]:
        text = f"What it calls: {listed(names)} stayed normal."
        yield Statement.citing(text, [fact for facts in calm.values() for fact in facts])


def _all_normal(facts: list[Evidence]) -> list[Evidence]:
    return [] if any(fact.moved for fact in facts) else facts


def _were_normal(facts: list[Evidence]) -> str:
    names = list(dict.fromkeys(SIGNAL_NAMES[fact.signal] for fact in facts))
    return f"{listed(names)} stayed normal"
