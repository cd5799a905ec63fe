"""The impact and the timeline of a report: who was hurt, and what happened when."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from opsagent.analysis.thresholds import BLUR_SECONDS
from opsagent.diagnosis.triggers import rollback_of, trigger_of
from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Alert, ChangeKind, Evidence, PlacedAlert, Statement
from opsagent.domain.products import Role
from opsagent.domain.report import DiagnosedFindings, Moment
from opsagent.domain.scope import Scope
from opsagent.domain.signals import SIGNAL_NAMES, SYMPTOMS, Signal, Subtype
from opsagent.report.details import detail_moments
from opsagent.util.text import one_line
from opsagent.util.units import DAY, MINUTE, counted, duration, listed, quantity

_MAX_ALERT_ROWS, _MAX_REPORTED_ALERTS = 5, 500
_SAME_ROW_SECONDS = 5 * MINUTE  # alerts of one name that start this close together share a row
_MAX_SUMMARY_LENGTH = 100

_Row = list[PlacedAlert]  # alerts of one name, earliest first


def timeline_of(findings: DiagnosedFindings) -> tuple[Moment, ...]:
    """Return the changes, onsets, recovery and alerts of an incident, in order."""
    moments = [*_incident_moments(findings), *_alert_moments(findings), *detail_moments(findings)]
    return tuple(sorted(moments, key=lambda moment: moment.time))


def _involved(findings: DiagnosedFindings, culprit: Suspect) -> dict[str, list[Evidence]]:
    """Return by service the first suspect's facts, and others' symptoms at the same time."""
    involved: dict[str, list[Evidence]] = {}
    for fact in findings.cited(culprit):  # these are its callers' facts if it has none of its own
        involved.setdefault(fact.service, []).append(fact)
    start, end = (culprit.onset or findings.scope.start), (culprit.ended or findings.scope.end)
    others = [
        *findings.scope.services,
        *culprit.affects,
        *(s.service for s in findings.diagnosis.suspects),
    ]
    for service in others:
        facts = [
            fact
            for fact in findings.facts(service, *SYMPTOMS)
            if fact.abnormal and (fact.onset or start) <= end and (fact.ended or end) >= start
        ]
        if facts and service != culprit.service:
            cited = involved.get(service, [])
            involved[service] = cited + [fact for fact in facts if fact not in cited]
    return involved


def impact_of(findings: DiagnosedFindings) -> Iterator[Statement]:
    """Yield one line for each service that was hurt, first those whose failures were counted."""
    involved = _involved(findings, findings.culprit) if findings.culprit else {}

    def order(service: str) -> tuple[bool, bool]:
        facts = involved[service]
        failures = any(fact.signal is Signal.ERRORS and fact.counts for fact in facts)
        serves = findings.suspects[0].role is Role.APPLICATION  # then it comes first itself
        return all(fact.subtype is Subtype.PROBE for fact in facts), not (failures or serves)

    for service in sorted(involved, key=order):
        facts = involved[service]
        symptoms = [
            fact
            for signal in (Signal.LATENCY, Signal.ERRORS, Signal.REJECTIONS)
            for fact in facts
            if fact.signal is signal
        ]
        symptoms = symptoms or [fact for fact in facts if fact.signal is Signal.LOG_ERRORS]
        if symptoms:
            yield Statement.citing(f"{service}: {', '.join(map(_in_figures, symptoms))}", symptoms)


def _in_figures(fact: Evidence) -> str:
    counts = fact.counts
    if counts and fact.signal is Signal.LOG_ERRORS:
        return f"{counts.count:,} {fact.measure}"
    of_requests = fact.signal is Signal.ERRORS and fact.subtype is not Subtype.ROLLBACKS
    if counts and counts.total and of_requests:
        share = quantity(fact.during or 0, fact.unit)
        part = next((fact.labels[key] for key in ("endpoint", "pod") if key in fact.labels), "")
        requests = f"requests to {part}" if part else f"requests{fact.part}"
        return f"{counts.count:,} of {counts.total:,} {requests} failed ({share})"
    levels = (
        quantity(level, fact.unit) for level in (fact.before, fact.during) if level is not None
    )
    share = f" ({counts.count:,} of {counts.total:,})" if counts and counts.total else ""
    measure = fact.measure.removesuffix(f" of {fact.service}")
    return f"{measure} {' → '.join(levels)}{share}"


def _incident_moments(findings: DiagnosedFindings) -> Iterator[Moment]:
    if not (culprit := findings.culprit):
        return
    yield from _change_moments(findings, culprit)
    for service, facts in _involved(findings, culprit).items():
        dated = [fact for fact in facts if fact.onset and fact.signal is not Signal.EXCEPTIONS]
        dated = [fact for fact in dated if fact.signal is not Signal.ALERT] or dated
        while dated:
            time = min(fact.onset or 0 for fact in dated)
            together = [fact for fact in dated if (fact.onset or 0) - time <= BLUR_SECONDS]
            dated = [fact for fact in dated if fact not in together]
            ids = tuple(fact.id for fact in together)
            yield Moment(time=time, text=f"{service}: {_what_began(together)}", evidence=ids)
    if culprit.ended:
        ids = tuple(fact.id for fact in findings.cited(culprit) if fact.ended == culprit.ended)
        after = f" after {duration(culprit.ended - culprit.onset)}" if culprit.onset else ""
        text = f"{culprit.service}: back to normal{after}"
        yield Moment(time=culprit.ended, text=text, evidence=ids)
    elif findings.diagnosis.verdict is Verdict.INCIDENT:
        text = "the window ends with no recovery seen"
        yield Moment(time=findings.scope.end, text=text, evidence=culprit.evidence[:1])


def _change_moments(findings: DiagnosedFindings, culprit: Suspect) -> Iterator[Moment]:
    if not (trigger := trigger_of(culprit, findings.evidence)):
        return
    service = trigger.fact.service
    text = f"{service}: {trigger.change.described}"
    yield Moment(time=trigger.time, text=text, evidence=(trigger.fact.id,))
    if undone := rollback_of(trigger, findings.evidence):
        verb = "scaled" if undone.change.kind is ChangeKind.SCALING else "rolled"
        text = f"{service}: {verb} back to {trigger.change.previous}"
        yield Moment(time=undone.time, text=text, evidence=(undone.fact.id,))


def _what_began(facts: list[Evidence]) -> str:
    risen = dict.fromkeys(
        SIGNAL_NAMES[f.signal] for f in facts if _rose_suddenly(f) and not f.pattern
    )
    parts = [f"{listed(list(risen))} rose"] if risen else []
    if patterns := [fact.pattern for fact in facts if fact.pattern]:
        parts.append("new log lines" if any(p.new for p in patterns) else "log lines surged")
    parts += [fact.statement for fact in facts if not _rose_suddenly(fact)]
    return "; ".join(parts)


def _rose_suddenly(fact: Evidence) -> bool:
    return fact.rose and not fact.growth and fact.signal not in (Signal.OTHER, Signal.ALERT)


def reported_alerts(findings: DiagnosedFindings) -> tuple[Alert, ...]:
    ranked = sorted(findings.alerts, key=_alert_order(findings))
    return tuple(placed.alert for placed in ranked[:_MAX_REPORTED_ALERTS])


def _alert_order(findings: DiagnosedFindings) -> Callable[[PlacedAlert], tuple[bool, bool, float]]:
    """Return a sort key: alerts asked about, then on services involved, then near the onset."""
    scope, suspects = findings.scope, findings.diagnosis.suspects
    near = {*scope.services, *(name for s in suspects for name in (s.service, *s.affects))}
    moment = findings.diagnosis.onset or scope.focus or scope.start
    return lambda placed: (
        not placed.leads,
        near.isdisjoint(placed.services),
        abs(placed.alert.started - moment),
    )


def _alert_moments(findings: DiagnosedFindings) -> Iterator[Moment]:
    """Yield a few rows, however many alerts there are."""
    scope, rank = findings.scope, _alert_order(findings)
    rows = sorted(_alert_rows(findings), key=lambda row: min(map(rank, row)))
    shown = len(rows) if len(rows) <= _MAX_ALERT_ROWS + 1 else _MAX_ALERT_ROWS
    yield from (_alert_moment(row, scope) for row in rows[:shown])
    if rest := [placed.alert for row in rows[shown:] for placed in row]:
        names = listed(list(dict.fromkeys(placed.name for placed in rest)), 2)
        first = max(scope.start, min(placed.started for placed in rest))
        text = f"{counted(len(rest), 'more alert')} from here on: {names}"
        yield Moment(time=first, text=text, alert=rest[0].name)


def _alert_rows(findings: DiagnosedFindings) -> list[_Row]:
    """Group the alerts into rows. One that fires again for the same services stays in its row."""
    by_name: defaultdict[str, list[_Row]] = defaultdict(list)
    row_of: dict[tuple[str, tuple[str, ...]], _Row] = {}
    for placed in sorted(
        findings.alerts, key=lambda placed: (placed.alert.started, placed.services)
    ):
        if placed.alert.is_heartbeat and not placed.leads:
            continue
        rows, key = by_name[placed.alert.name], (placed.alert.name, placed.services)
        if placed.leads and key in row_of and not any(other.leads for other in row_of[key][-1:]):
            del row_of[key]  # the one that was asked about keeps its own time
        if key not in row_of:
            if not rows or placed.alert.started - rows[-1][0].alert.started > _SAME_ROW_SECONDS:
                rows.append([])
            row_of[key] = rows[-1]
        row_of[key].append(placed)
    return [row for rows in by_name.values() for row in rows]


def _alert_moment(row: _Row, scope: Scope) -> Moment:
    first = row[0].alert
    services = list(dict.fromkeys(name for placed in row for name in placed.services))
    whom = f" for {listed(services, 3)}" if services else ""
    whom += f" ({counted(len(row), 'alert')})" if len(row) > max(1, len(services)) else ""
    ends = [placed.alert.ended or 0 for placed in row]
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
    summaries = {placed.alert.summary for placed in row if placed.leads}
    if len(summaries) == 1 and (summary := summaries.pop()):
        text += f": {one_line(summary, _MAX_SUMMARY_LENGTH)}"
    return Moment(time=first.started, text=text, alert=first.name)
