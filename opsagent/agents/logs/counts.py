"""Counts lines to screen services, to find silence, and to compare with earlier days."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opsagent.agents.base import Assignment, attempt
from opsagent.agents.evidence import COARSE_STEP, around_onset, is_overdue, shift_fact, stopped_fact
from opsagent.agents.logs.sampling import Timeline, summed
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.counts import Events, stands_out
from opsagent.analysis.thresholds import DOUBTFUL, FULL_BASELINE, RELATED_SECONDS, TRAFFIC_COLLAPSE
from opsagent.analysis.trend import Recurrence, other_bursts, repeats
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype, median
from opsagent.sources.protocols import LogSource
from opsagent.util.units import HOUR, MINUTE, Span, Unit, counted, listed, round_step

_FINER = 10
_FURTHER_DAYS = (2, 7)
# Most bursts that recur do so within the first, which spares the source the rest.
_LOOKS_BACK = (4 * HOUR, thresholds.BURST_HISTORY_SECONDS)

_MANY_LINES = 200_000
_CRASH_TEXTS = ("panic: ", "fatal error: ", "OutOfMemory", "Traceback (most")
_MAX_CRASH_LINES = 200
_SHARE_OF_TIME_LEFT = 0.3  # the samples come after it, and matter more

_UNBROKEN_SHARE = 0.95
# With fewer lines missing, the silence may be chance.
_MIN_MISSING_LINES = 50


class Rise(NamedTuple):
    series: Series  # each rise has an object of its own, by which it can be looked up
    shift: Shift
    filter: LineFilter  # of its service alone


@dataclass(frozen=True)
class Recounts:
    source: LogSource
    timeline: Timeline
    scope: Scope
    context: Context

    def recurrences(self, rises: Sequence[Rise]) -> dict[Series, Recurrence]:
        """A burst may have come at any time before. A level must have come at this time of day."""
        bursts = [one for one in rises if _is_burst(one.shift, self.timeline.step)]
        return self._of_bursts(bursts) | self._of_levels([r for r in rises if r not in bursts])

    def _of_bursts(self, rises: list[Rise]) -> dict[Series, Recurrence]:
        floor, step = self.timeline.floor, max(MINUTE, self.timeline.step)
        times = {one.series: _other_bursts(one.shift, one.series, floor) for one in rises}
        for seconds in _LOOKS_BACK:
            unsure = [one for one in rises if times[one.series] < thresholds.MIN_RECURRENCES]
            start = (self.timeline.span.start - seconds) // step * step
            past = Timeline(
                Span(start, self.timeline.span.end // step * step), step, self.scope.window
            )
            for one, series in self._again(unsure, past):
                found = _other_bursts(one.shift, series, past.floor)
                times[one.series] = max(times[one.series], found)
        return {
            series: Recurrence(n, "one other time" if n == 1 else f"{n} other times")
            for series, n in times.items()
            if n
        }

    def _of_levels(self, rises: list[Rise]) -> dict[Series, Recurrence]:
        days, checked = dict.fromkeys((one.series for one in rises), 0), set()
        for back in (1, *_FURTHER_DAYS):
            unsure = [one for one in rises if back == 1 or days[one.series] == 1]
            offset = self.scope.days_earlier(back) // self.timeline.step * self.timeline.step
            earlier = replace(self.timeline, span=self.timeline.span.shifted(offset))
            for (series, shift, _), twin in self._again(unsure, earlier):
                # What never went away was not a change on that day either.
                usual = replace(shift, before=0) if shift.tentative else shift
                days[series] += repeats(usual, twin, offset, earlier.floor) * (1 + shift.tentative)
                checked |= {series} if back > 1 and twin.values.any() else set()
        return {
            one.series: Recurrence(days[one.series], "a day earlier")
            if one.shift.tentative
            else Recurrence.of(0, days[one.series], unchecked=one.series not in checked)
            for one in rises
            if days[one.series]
        }

    def _again(self, rises: list[Rise], timeline: Timeline) -> list[tuple[Rise, Series]]:
        """The same lines on another timeline. Whole services' counts share one query.

        A failure degrades nothing, since a rise that cannot be checked just counts.
        """
        whole: dict[LineKind, set[str]] = {}
        for one in (one.filter for one in rises if not one.filter.contains):
            whole.setdefault(one.kind, set()).update(one.services)

        def asked_as(one: LineFilter) -> LineFilter:
            return one if one.contains else LineFilter(one.kind, tuple(sorted(whole[one.kind])))

        if not (filters := list(dict.fromkeys(asked_as(one.filter) for one in rises))):
            return []
        found: list[LineCounts] | None = attempt(
            "compare with earlier logs",
            lambda own: self.source.count(timeline.span, timeline.step, filters, own),
            replace(self.context, optional=True),
        )
        counts = dict(zip(filters, found or (), strict=False))
        return [
            (one, timeline.like(one.series, counts[asked_as(one.filter)]))
            for one in (rises if found else ())
        ]

    def finer_onsets(self, rises: Sequence[Rise]) -> dict[str, list[float]]:
        """Of the errors that rose most, and those that rose with them, where steps are long."""
        coarse = [one for one in rises if one.series.step > COARSE_STEP]
        if not (anchor := max(coarse, key=lambda one: one.shift.strength, default=None)):
            return {}
        start, step = _start(anchor), anchor.series.step
        near = [one for one in coarse if abs(_start(one) - start) <= step]
        span, window = around_onset(start, step, self.scope)
        step = round_step(step / _FINER)
        fine = Timeline(Span(span.start // step * step, span.end // step * step), step, window)
        return {
            one.series.service: [shift.span.start for shift in fine.shifts(series) if shift.span]
            for one, series in self._again(near, fine)
        }


def _start(rise: Rise) -> float:
    return rise.shift.span.start if rise.shift.span else 0.0


def _is_burst(shift: Shift, step: int) -> bool:
    """One burst, or a few that each were brief."""
    longest = max(thresholds.BURST_SECONDS, step) * max(1, shift.bursts)
    return bool(shift.span and shift.counts) and not shift.tentative and _seconds(shift) <= longest


def _seconds(shift: Shift) -> float:
    return shift.span.seconds if shift.span else 0.0


def _other_bursts(shift: Shift, series: Series, floor: float) -> int:
    events = Events.of(series)
    return other_bursts(shift, events, floor) if events else 0


def services_with_more_failures(
    everything: LineCounts, failures: LineCounts, timeline: Timeline
) -> list[str] | None:
    """Those whose failing lines rose at all, most first. None where all can be afforded."""
    before = timeline.times < timeline.compared.start
    if sum(summed(everything).values()) <= _MANY_LINES or before.sum() < FULL_BASELINE:
        return None
    rises = {}
    for service, steps in failures.by_service.items():
        series = timeline.series(service, Signal.LOG_ERRORS, "", timeline.binned(steps), "")
        if (events := Events.of(series)) and (rise := stands_out(events, timeline.compared)):
            rises[service] = rise
        elif 2 * sum(steps.values()) > sum(everything.by_service.get(service, {}).values()):
            rises[service] = 0.0  # a word such as errors=0 in most lines would hide a rise
    return sorted(rises, key=lambda service: (-rises[service], service))


def services_that_crash(source: LogSource, timeline: Timeline, context: Context) -> list[str]:
    """Four panics move no count of a noisy service, and a sample of a fleet would miss them."""
    requests = [
        LineRequest(timeline.compared, LineFilter(contains=(text,)), _MAX_CRASH_LINES)
        for text in _CRASH_TEXTS
    ]
    with replace(context, optional=True).sooner(_SHARE_OF_TIME_LEFT) as hurried:
        found = attempt("look for panics", lambda own: source.read(requests, own), hurried) or []
    counts = (Counter(line.service for line in lines).most_common() for lines in found)
    return list(dict.fromkeys(service for own in counts for service, _ in own))


def silences(
    source: LogSource, counts: LineCounts, timeline: Timeline, scope: Scope
) -> Iterator[Evidence]:
    """Those that logged all along without a break, and then not at all while others went on."""
    newest = max(max(steps) for steps in counts.by_service.values())
    for service, steps in counts.by_service.items():
        lines = timeline.binned(steps)
        logged = np.flatnonzero(lines)
        if len(logged) < max(FULL_BASELINE, _UNBROKEN_SHARE * (logged.max(initial=0) + 1)):
            continue
        times = timeline.times[logged]
        series = Series(service, Signal.CRASH, "logs", Unit.COUNT, times, lines[logged], "")
        missing = median(series.values) * (newest - times[-1]) / timeline.step
        query = source.count_query(LineFilter(services=(service,)), timeline.step)
        if is_overdue(series, newest) and missing >= _MIN_MISSING_LINES:
            stopped = replace(series, query=query, subtype=Subtype.LOGS_STOPPED)
            yield stopped_fact(stopped, "logs", max(steps), scope, sure=True)
        elif service in scope.services:
            rates = timeline.series(service, Signal.OTHER, "log lines", lines, query)
            if fall := _collapse(rates):
                yield shift_fact(replace(rates, subtype=Subtype.LOGS_FELL), fall, scope)


def _collapse(rates: Series) -> Shift | None:
    """A fall to a small part of the earliest rate, which lasts until the end of the logs."""
    values, usual = rates.values, median(rates.values[:FULL_BASELINE])
    busy = np.flatnonzero(values > TRAFFIC_COLLAPSE * usual)
    start = int(busy[-1]) + 1 if len(busy) else len(values)
    seconds = (len(values) - start) * rates.step
    if seconds < RELATED_SECONDS or usual * seconds / MINUTE < _MIN_MISSING_LINES:
        return None
    span = Span(float(rates.times[start]), float(rates.times[-1]))
    return Shift(usual, median(values[start:]), DOUBTFUL, span, tentative=True)


def narrow_to_budget(source: LogSource, assignment: Assignment) -> Gap | None:
    scope, graph = assignment.scope, CallGraph(assignment.calls)
    # A cause lies below a service more often than above it.
    near = [
        name
        for side in (graph.callees, graph.callers)
        for service in scope.services
        for name in sorted(side(service))
    ]
    wanted = list(dict.fromkeys([*scope.services, *near]))
    if not (skipped := source.fit_budget(scope.with_baseline, wanted, assignment.context)):
        return None
    unread = [name for name in wanted if name in skipped]
    names = listed([*unread, *(name for name in skipped if name not in unread)])
    text = (
        f"Skipped the logs of {counted(len(skipped), 'service')} to stay within the scan budget: "
        f"{names}. Name a service, shorten the window, or raise OPSAGENT_LOKI_SCAN_BUDGET."
    )
    return Gap(text=text, partial=bool(unread) or not scope.confined)
