"""Builds the `Report`."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from opsagent.analysis.thresholds import BLUR_SECONDS
from opsagent.diagnosis.triggers import trigger_of, undoing
from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Alert, ChangeKind, Evidence, PlacedAlert, Statement
from opsagent.domain.report import DiagnosedFindings, Moment, Report, Summary
from opsagent.domain.scope import Scope
from opsagent.domain.signals import SIGNAL_NAMES, SYMPTOMS, Signal
from opsagent.util.text import one_line
from opsagent.util.units import DAY, MINUTE, counted, duration, listed, quantity

_MAX_ROWS, _MAX_IN_A_REPORT = 5, 500
_TOGETHER = 5 * MINUTE
_MAX_SUMMARY_LENGTH = 100


def write_report(case: DiagnosedFindings, summary: Summary) -> Report:
    gaps = sorted(dict.fromkeys([*case.gaps, *summary.gaps]), key=lambda gap: not gap.degrades)
    moments, alerts = list(_timeline(case)), tuple[Alert, ...]()
    if case.alerts:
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


_Row = list[PlacedAlert]  # of one name, earliest first


def reported_alerts(case: DiagnosedFindings) -> tuple[Alert, ...]:
    ranked = sorted(case.alerts, key=_rank_in(case))
    return tuple(one.alert for one in ranked[:_MAX_IN_A_REPORT])


def _rank_in(case: DiagnosedFindings) -> Callable[[PlacedAlert], tuple[bool, bool, float]]:
    """Those asked about, then those of the services involved, then the nearest to the onset."""
    scope, suspects = case.scope, case.diagnosis.suspects
    near = {*scope.services, *(name for one in suspects for name in (one.service, *one.affects))}
    moment = case.diagnosis.onset or scope.focus or scope.start
    return lambda one: (
        not one.leads,
        near.isdisjoint(one.services),
        abs(one.alert.started - moment),
    )


def alert_moments(case: DiagnosedFindings) -> Iterator[Moment]:
    scope, rank = case.scope, _rank_in(case)
    rows = sorted(_rows(case), key=lambda row: min(map(rank, row)))
    shown = len(rows) if len(rows) <= _MAX_ROWS + 1 else _MAX_ROWS
    yield from (_moment(row, scope) for row in rows[:shown])
    if rest := [one.alert for row in rows[shown:] for one in row]:
        names = listed(list(dict.fromkeys(one.name for one in rest)), 2)
        first = max(scope.start, min(one.started for one in rest))
        text = f"{counted(len(rest), 'more alert')} from here on: {names}"
        yield Moment(time=first, text=text, alert=rest[0].name)


def _rows(case: DiagnosedFindings) -> list[_Row]:
    """An alert that fires again for the same services stays in its row."""
    by_name: defaultdict[str, list[_Row]] = defaultdict(list)
    homes: dict[tuple[str, tuple[str, ...]], _Row] = {}
    for one in sorted(case.alerts, key=lambda one: (one.alert.started, one.services)):
        if one.alert.is_heartbeat and not one.leads:
            continue
        rows, key = by_name[one.alert.name], (one.alert.name, one.services)
        if one.leads and key in homes and not any(other.leads for other in homes[key][-1:]):
            del homes[key]  # the one that was asked about keeps its own time
        if key not in homes:
            if not rows or one.alert.started - rows[-1][0].alert.started > _TOGETHER:
                rows.append([])
            homes[key] = rows[-1]
        homes[key].append(one)
    return [row for rows in by_name.values() for row in rows]


def _moment(row: _Row, scope: Scope) -> Moment:
    first = row[0].alert
    services = list(dict.fromkeys(name for one in row for name in one.services))
    whom = f" for {listed(services, 3)}" if services else ""
    whom += f" ({counted(len(row), 'alert')})" if len(row) > max(1, len(services)) else ""
    ends = [one.alert.ended or 0 for one in row]
    if first.query and first.started <= scope.baseline_start and all(ends):
        since = scope.clock(scope.baseline_start)
        text = f"alert {first.name} ended{whom}, after firing since before {since}"
        return Moment(time=max(ends), text=text, alert=first.name)
    text = f"alert {first.name} fired{whom}"
    if first.query and first.started <= scope.baseline_start:
        text = f"alert {first.name} was firing already{whom}"
    if (days := int((scope.start - first.started) // DAY)) > 0:
        text += f", {counted(days, 'day')} before the window"
    if (days := int((first.started - scope.end) // DAY)) > 0:
        text += f", {counted(days, 'day')} after the window"
    if all(ends):
        text += f", until {scope.clock(max(ends))}"
    summaries = {one.alert.summary for one in row if one.leads}
    if len(summaries) == 1 and (summary := summaries.pop()):
        text += f": {one_line(summary, _MAX_SUMMARY_LENGTH)}"
    return Moment(time=first.started, text=text, alert=first.name)
