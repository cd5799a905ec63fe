"""The alerts' rows in the timeline: few, however many alerts there are."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from opsagent.domain.evidence import Alert, PlacedAlert
from opsagent.domain.report import DiagnosedFindings, Moment
from opsagent.domain.scope import Scope
from opsagent.util.text import one_line
from opsagent.util.units import DAY, MINUTE, counted, listed

_MAX_ROWS, _MAX_IN_A_REPORT = 5, 500
_TOGETHER = 5 * MINUTE
_MAX_SUMMARY_LENGTH = 100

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
