"""report-agent: lays the diagnosis out as a document. It measures nothing and decides nothing."""

from collections.abc import Iterator

from opsagent.analysis.thresholds import BLUR_SECONDS
from opsagent.diagnosis.triggers import trigger_of, undoing
from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Alert, ChangeKind, Evidence, Statement
from opsagent.domain.report import DiagnosedFindings, Moment, Report, Summary
from opsagent.domain.signals import SIGNAL_NAMES, SYMPTOMS, Signal
from opsagent.util.units import duration, listed, quantity


def write_report(case: DiagnosedFindings, summary: Summary) -> Report:
    gaps = sorted(dict.fromkeys([*case.gaps, *summary.gaps]), key=lambda gap: not gap.degrades)
    moments, alerts = list(_timeline(case)), tuple[Alert, ...]()
    if case.alerts:
        from opsagent.agents.alert_timeline import alert_moments, reported_alerts

        moments, alerts = [*moments, *alert_moments(case)], reported_alerts(case)
    return Report(
        question=case.question,
        verdict=case.diagnosis.verdict,
        degraded=any(gap.degrades for gap in gaps),
        has_data=case.has_data,
        summary=summary.models_conclusion.text if summary.models_conclusion else summary.conclusion,
        scope=case.scope,
        onset=case.diagnosis.onset,
        suspects=case.diagnosis.suspects,
        elsewhere=case.diagnosis.elsewhere,
        episodes=case.diagnosis.episodes,
        coverage=case.diagnosis.coverage,
        impact=tuple(_impact(case)) if case.diagnosis.verdict is Verdict.INCIDENT else (),
        timeline=tuple(sorted(moments, key=lambda moment: moment.time)),
        alerts=alerts,
        evidence=case.evidence,
        inferences=summary.inferences,
        notes=case.notes,
        ruled_out=summary.ruled_out,
        actions=summary.actions,
        gaps=tuple(gaps),
        tasks=case.tasks,
    )


def _involved(case: DiagnosedFindings, culprit: Suspect) -> dict[str, list[Evidence]]:
    """The culprit's facts, then the symptoms of those who were hurt at the same time."""
    involved: dict[str, list[Evidence]] = {}
    for fact in case.cited(culprit):  # its callers', where it shows nothing itself
        involved.setdefault(fact.service, []).append(fact)
    start, end = (culprit.onset or case.scope.start), (culprit.ended or case.scope.end)
    others = [*case.scope.services, *culprit.affects, *(s.service for s in case.diagnosis.suspects)]
    for service in others:
        facts = [
            fact
            for fact in case.facts(service, *SYMPTOMS)
            if fact.abnormal and (fact.onset or start) <= end and (fact.ended or end) >= start
        ]
        if facts and service != culprit.service:
            cited = involved.get(service, [])
            involved[service] = cited + [fact for fact in facts if fact not in cited]
    return involved


def _impact(case: DiagnosedFindings) -> Iterator[Statement]:
    for service, facts in (_involved(case, case.culprit) if case.culprit else {}).items():
        felt = [
            fact
            for signal in (Signal.LATENCY, Signal.ERRORS, Signal.REJECTIONS)
            for fact in facts
            if fact.signal is signal
        ]
        felt = felt or [fact for fact in facts if fact.signal is Signal.LOG_ERRORS]
        if felt:
            yield Statement.citing(f"{service}: {', '.join(map(_in_figures, felt))}", felt)


def _in_figures(fact: Evidence) -> str:
    counts = fact.counts
    if counts and fact.signal is Signal.LOG_ERRORS:
        return f"{counts.count:,} {fact.measure}"
    if counts and counts.total and fact.signal is Signal.ERRORS:
        share = quantity(fact.during or 0, fact.unit)
        return f"{counts.count:,} of {counts.total:,} requests failed ({share})"
    levels = (
        quantity(level, fact.unit) for level in (fact.before, fact.during) if level is not None
    )
    share = f" ({counts.count:,} of {counts.total:,})" if counts and counts.total else ""
    return f"{fact.measure} {' → '.join(levels)}{share}"


def _timeline(case: DiagnosedFindings) -> Iterator[Moment]:
    if not (culprit := case.culprit):
        return
    yield from _changes(case, culprit)
    for service, facts in _involved(case, culprit).items():
        dated = [fact for fact in facts if fact.onset and fact.signal is not Signal.EXCEPTIONS]
        while dated:
            time = min(fact.onset or 0 for fact in dated)
            together = [fact for fact in dated if (fact.onset or 0) - time <= BLUR_SECONDS]
            dated = [fact for fact in dated if fact not in together]
            ids = tuple(fact.id for fact in together)
            yield Moment(time=time, text=f"{service}: {_what_began(together)}", evidence=ids)
    if culprit.ended:
        ids = tuple(fact.id for fact in case.cited(culprit) if fact.ended == culprit.ended)
        after = f" after {duration(culprit.ended - culprit.onset)}" if culprit.onset else ""
        text = f"{culprit.service}: back to normal{after}"
        yield Moment(time=culprit.ended, text=text, evidence=ids)
    elif case.diagnosis.verdict is Verdict.INCIDENT:
        text = "the window ends with no recovery seen"
        yield Moment(time=case.scope.end, text=text, evidence=culprit.evidence[:1])


def _changes(case: DiagnosedFindings, culprit: Suspect) -> Iterator[Moment]:
    if not (trigger := trigger_of(culprit, case.evidence)):
        return
    service = trigger.fact.service
    text = f"{service}: {trigger.change.described}"
    yield Moment(time=trigger.time, text=text, evidence=(trigger.fact.id,))
    if undone := undoing(trigger, case.evidence):
        verb = "scaled" if undone.change.kind is ChangeKind.SCALING else "rolled"
        text = f"{service}: {verb} back to {trigger.change.previous}"
        yield Moment(time=undone.time, text=text, evidence=(undone.fact.id,))


def _what_began(facts: list[Evidence]) -> str:
    risen = dict.fromkeys(SIGNAL_NAMES[f.signal] for f in facts if _jumped(f) and not f.pattern)
    parts = [f"{listed(list(risen))} rose"] if risen else []
    if patterns := [fact.pattern for fact in facts if fact.pattern]:
        parts.append("new log lines" if any(p.new for p in patterns) else "log lines surged")
    parts += [fact.statement for fact in facts if not _jumped(fact)]
    return "; ".join(parts)


def _jumped(fact: Evidence) -> bool:
    return fact.rose and not fact.growth and fact.signal is not Signal.OTHER
