"""Uses line counts to shortlist services, to find silence, and to compare with earlier days."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from opsagent.agents.base import Assignment, attempt
from opsagent.agents.evidence import COARSE_STEP, around_onset, is_overdue, shift_fact, stopped_fact
from opsagent.agents.logs.sampling import Timeline
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.counts import EventCounts, peak_significance
from opsagent.analysis.thresholds import (
    DOUBTFUL,
    FULL_BASELINE_SAMPLES,
    RELATED_SECONDS,
    TRAFFIC_COLLAPSE,
)
from opsagent.analysis.trend import Recurrence, count_other_bursts, happened_before
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype, median
from opsagent.sources.protocols import LogSource
from opsagent.util.units import HOUR, MINUTE, Span, Unit, counted, listed, round_step

_FINER_STEP_FACTOR = 10
_FURTHER_DAYS = (2, 7)
# Most recurring bursts show within the first span, which saves the longer query.
_LOOKBACK_SECONDS = (4 * HOUR, thresholds.BURST_HISTORY_SECONDS)

_MANY_LINES = 200_000  # above this, errors are counted only for a shortlist of services
_CRASH_TEXTS = ("panic: ", "fatal error: ", "OutOfMemory", "Traceback (most")
_MAX_CRASH_LINES = 200
_CRASH_SEARCH_TIME_SHARE = 0.3  # of the time left; the samples come later, and matter more

_MIN_UNBROKEN_SHARE = 0.95  # of steps that have lines, for a service to count as logging steadily
_MIN_MISSING_LINES = 50  # with fewer lines missing, a silence may be chance


class Rise(NamedTuple):
    """A count of one service's lines, and its shift. A shift with no span means no rise."""

    series: Series  # a separate object for each rise, so that it can be a key
    shift: Shift
    filter: LineFilter  # selects only this service's lines


@dataclass(frozen=True)
class Recounts:
    """Counts the lines of a rise again: in earlier hours and days, or in finer steps."""

    source: LogSource
    timeline: Timeline
    scope: Scope
    context: Context

    def recurrences(self, rises: Sequence[Rise]) -> dict[Series, Recurrence]:
        """Find earlier occurrences: of a burst at any time, of a level at this time of day."""
        bursts = [rise for rise in rises if _is_burst(rise.shift, self.timeline.step)]
        levels = [rise for rise in rises if rise not in bursts]
        return self._burst_recurrences(bursts) | self._level_recurrences(levels)

    def _burst_recurrences(self, rises: list[Rise]) -> dict[Series, Recurrence]:
        floor, step = self.timeline.floor, max(MINUTE, self.timeline.step)
        times = {rise.series: _other_bursts(rise.shift, rise.series, floor) for rise in rises}
        for seconds in _LOOKBACK_SECONDS:
            unsure = [rise for rise in rises if times[rise.series] < thresholds.MIN_RECURRENCES]
            start = (self.timeline.span.start - seconds) // step * step
            past = Timeline(
                Span(start, self.timeline.span.end // step * step), step, self.scope.window
            )
            for rise, series in self._count_on(unsure, past):
                count = _other_bursts(rise.shift, series, past.floor)
                times[rise.series] = max(times[rise.series], count)
        return {
            series: Recurrence(count, "one other time" if count == 1 else f"{count} other times")
            for series, count in times.items()
            if count
        }

    def _level_recurrences(self, rises: list[Rise]) -> dict[Series, Recurrence]:
        days, checked = dict.fromkeys((rise.series for rise in rises), 0), set()
        for back in (1, *_FURTHER_DAYS):
            unsure = [rise for rise in rises if back == 1 or days[rise.series] == 1]
            offset = self.scope.days_earlier(back) // self.timeline.step * self.timeline.step
            span = self.timeline.span.widened_to(self.timeline.step).shifted(offset)
            earlier = replace(self.timeline, span=span)
            for (series, shift, _), that_day in self._count_on(unsure, earlier):
                # A level that was there all along was no change on that day either.
                usual = replace(shift, before=0) if shift.tentative else shift
                weight = 1 + shift.tentative
                days[series] += happened_before(usual, that_day, offset, earlier.floor) * weight
                checked |= {series} if back > 1 and that_day.values.any() else set()
        return {
            rise.series: Recurrence(days[rise.series], "a day earlier")
            if rise.shift.tentative
            else Recurrence.of(0, days[rise.series], unchecked=rise.series not in checked)
            for rise in rises
            if days[rise.series]
        }

    def _count_on(self, rises: list[Rise], timeline: Timeline) -> list[tuple[Rise, Series]]:
        """Count the same lines on another timeline. Counts of whole services share one query.

        A failure does not degrade the report, since a rise that cannot be checked still counts.
        """
        whole: dict[LineKind, set[str]] = {}
        for line_filter in (rise.filter for rise in rises if not rise.filter.contains):
            whole.setdefault(line_filter.kind, set()).update(line_filter.services)

        def merged(line_filter: LineFilter) -> LineFilter:
            kind = line_filter.kind
            return (
                line_filter
                if line_filter.contains
                else LineFilter(kind, tuple(sorted(whole[kind])))
            )

        if not (filters := list(dict.fromkeys(merged(rise.filter) for rise in rises))):
            return []
        results: list[LineCounts] | None = attempt(
            "compare with earlier logs",
            lambda ctx: self.source.count(timeline.span, timeline.step, filters, ctx),
            replace(self.context, optional=True),
        )
        counts = dict(zip(filters, results or (), strict=False))
        return [
            (rise, timeline.like(rise.series, counts[merged(rise.filter)]))
            for rise in (rises if results else ())
        ]

    def finer_onsets(self, rises: Sequence[Rise]) -> dict[str, list[float]]:
        """Date the strongest rise, and those that began with it, in finer steps if needed."""
        coarse = [rise for rise in rises if rise.series.step > COARSE_STEP]
        if not (anchor := max(coarse, key=lambda rise: rise.shift.strength, default=None)):
            return {}
        start, step = _onset(anchor), anchor.series.step
        near = [rise for rise in coarse if abs(_onset(rise) - start) <= step]
        span, window = around_onset(start, step, self.scope)
        step = round_step(step / _FINER_STEP_FACTOR)
        fine = Timeline(Span(span.start // step * step, span.end // step * step), step, window)
        return {
            rise.series.service: [shift.span.start for shift in fine.shifts(series) if shift.span]
            for rise, series in self._count_on(near, fine)
        }


def are_many(lines: LineCounts) -> bool:
    return sum(lines.by_step.values()) > _MANY_LINES


def services_with_more_failures(
    everything: LineCounts, failures: LineCounts, timeline: Timeline, is_large: bool
) -> list[str] | None:
    """Rank the services whose failure lines rose. Return None if all can be counted anyway."""
    has_baseline = (timeline.times < timeline.compared.start).sum() >= FULL_BASELINE_SAMPLES
    if not (are_many(everything) and (has_baseline or is_large)):
        return None
    rises = {}
    for service, steps in failures.by_service.items():
        series = timeline.series(service, Signal.LOG_ERRORS, "", timeline.binned(steps), "")
        if has_baseline and (events := EventCounts.of(series)):
            rise = peak_significance(events, timeline.compared)
        else:
            rise = max((s.strength for s in timeline.shifts(series) if s.span), default=0)
        if rise:
            rises[service] = rise
        elif 2 * sum(steps.values()) > sum(everything.by_service.get(service, {}).values()):
            rises[service] = 0.0  # a word such as errors=0 in most lines would hide a rise
    return sorted(rises, key=lambda service: (-rises[service], service))


def services_that_crash(source: LogSource, timeline: Timeline, context: Context) -> list[str]:
    """Search for services that logged a crash, which counts and samples could both miss."""
    requests = [
        LineRequest(timeline.compared, LineFilter(contains=(text,)), _MAX_CRASH_LINES)
        for text in _CRASH_TEXTS
    ]
    with replace(context, optional=True).sooner(_CRASH_SEARCH_TIME_SHARE) as limited:
        batches = attempt("look for panics", partial(source.read, requests), limited)
    if batches is None:
        text = "A rare crash could be hidden among the many error lines."
        context.note_gap(text, blind=True, signal=Signal.LOG_PATTERN)
    counts = (Counter(line.service for line in lines).most_common() for lines in batches or ())
    return list(dict.fromkeys(service for ranked in counts for service, _ in ranked))


def silences(
    source: LogSource, counts: LineCounts, timeline: Timeline, scope: Scope
) -> Iterator[Evidence]:
    """Yield facts for services that logged steadily, and then stopped or logged far less."""
    newest = max(max(steps) for steps in counts.by_service.values())
    for service, steps in counts.by_service.items():
        lines = timeline.binned(steps)
        logged = np.flatnonzero(lines)
        if len(logged) < max(
            FULL_BASELINE_SAMPLES, _MIN_UNBROKEN_SHARE * (logged.max(initial=0) + 1)
        ):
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


def narrow_to_budget(source: LogSource, assignment: Assignment) -> Gap | None:
    """Limit the source to its scan budget, and return a gap for any services left out."""
    scope, graph = assignment.scope, CallGraph(assignment.calls)
    # Callees come first, because a cause is more often in a callee than in a caller.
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
    degrades = bool(unread) or not scope.confined
    return Gap(text=text, partial=degrades, services=tuple(skipped), signal=Signal.LOG_ERRORS)


def _collapse(rates: Series) -> Shift | None:
    """Find a fall to a small share of the earliest rate that lasts until the logs end."""
    values, usual = rates.values, median(rates.values[:FULL_BASELINE_SAMPLES])
    busy = np.flatnonzero(values > TRAFFIC_COLLAPSE * usual)
    start = int(busy[-1]) + 1 if len(busy) else len(values)
    seconds = (len(values) - start) * rates.step
    if seconds < RELATED_SECONDS or usual * seconds / MINUTE < _MIN_MISSING_LINES:
        return None
    span = Span(float(rates.times[start]), float(rates.times[-1]))
    return Shift(usual, median(values[start:]), DOUBTFUL, span, tentative=True)


def _onset(rise: Rise) -> float:
    return rise.shift.span.start if rise.shift.span else 0.0


def _is_burst(shift: Shift, step: int) -> bool:
    """Return whether a shift is one brief burst, or a few."""
    longest = max(thresholds.BURST_SECONDS, step) * max(1, shift.bursts)
    is_brief = _shift_seconds(shift) <= longest
    return bool(shift.span and shift.counts) and not shift.tentative and is_brief


def _shift_seconds(shift: Shift) -> float:
    return shift.span.seconds if shift.span else 0.0


def _other_bursts(shift: Shift, series: Series, floor: float) -> int:
    events = EventCounts.of(series)
    return count_other_bursts(shift, events, floor) if events else 0
