"""Counts what rose once more: in earlier hours and days, and in finer steps around its onset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opsagent.agents.extras import attempt
from opsagent.agents.facts import COARSE_STEP, around_onset
from opsagent.agents.logs.timeline import Timeline
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.counts import Events
from opsagent.analysis.trend import Recurrence, other_bursts, repeats
from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineKind
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series
from opsagent.sources.protocols import LogSource
from opsagent.util.units import HOUR, MINUTE, Span, round_step

_FINER = 10
_FURTHER_DAYS = (2, 7)
# Most bursts that recur do so within the first, which spares the source the rest.
_LOOKS_BACK = (4 * HOUR, thresholds.BURST_HISTORY_SECONDS)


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
