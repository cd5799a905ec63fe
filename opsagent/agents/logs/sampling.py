"""Samples lines across the window, and bins their counts in time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from opsagent.analysis.changepoint import Shift
from opsagent.analysis.counts import EventCounts, find_excesses
from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.thresholds import FULL_BASELINE_SAMPLES
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.signals import Floats, Series, Signal
from opsagent.util.units import HOUR, MINUTE, Span, Unit, round_step

_MAX_COUNTED_STEPS = 480  # steps in one count
_MIN_WINDOW_STEPS = 5
_LONG_SECONDS = 12 * HOUR
# One or two lines in a step are chance, whatever the baseline.
_MIN_LINES_PER_STEP = 3
_MIN_LAST_STEP = 0.25  # of a step; a few lines in a shorter one would make a steep rate
_INSTANT = 0.001  # a window includes its end, and a source's span does not

# Well under Loki's default limit of 5,000 lines a request, which servers may lower.
_MAX_SAMPLE_LINES = 1000
# Slices of (baseline, window). Each slice opens every stream, so a costly sample gets few.
_SLICES, _FEW_SLICES = (3, 9), (1, 2)


def counting_grid(span: Span, *, is_large: bool = False) -> tuple[Span, int]:
    """Return the span and the step on which to count the lines of `span`."""
    # Large logs and a long span get fewer points. A coarse onset is counted again in finer steps.
    points = _MAX_COUNTED_STEPS / (2 if is_large or span.seconds > _LONG_SECONDS else 1)
    step = round_step(max(5, span.seconds / points))
    return on_steps(span, step), step


def on_steps(span: Span, step: int) -> Span:
    """Start `span` with a whole step. Its end stays, as what came later was not asked about."""
    return Span(span.start // step * step, span.end + _INSTANT)


@dataclass(frozen=True)
class Timeline:
    """The span that the logs really cover, in steps on which counts can be compared."""

    span: Span
    step: int
    window: Span

    @classmethod
    def covering(
        cls, everything: LineCounts, trouble: LineCounts, grid: Span, step: int, window: Span
    ) -> "Timeline":
        """Return the timeline from the first line to the last, so that their start is no surge.

        If the first lines are nearly all errors, the silence before them means that there were no
        errors, so the whole grid is used.
        """
        lines = everything.by_step
        first_lines = sorted(lines)[:FULL_BASELINE_SAMPLES]
        troubled = trouble.by_step
        mostly_trouble = sum(troubled.get(t, 0) for t in first_lines) > 0.9 * sum(
            lines[t] for t in first_lines
        )
        start, end = (grid.start, grid.end) if mostly_trouble else (min(lines), max(lines) + step)
        # A step reaches past the start of the window, so a short window needs short steps.
        wanted = min(
            MINUTE, (end - start) / FULL_BASELINE_SAMPLES, window.seconds / _MIN_WINDOW_STEPS
        )
        step *= max(1, int(wanted // step))
        whole = Span(start, end).widened_to(step)
        return cls(Span(whole.start, min(whole.end, grid.end)), step, window)

    @cached_property
    def times(self) -> Floats:
        """The start of each step."""
        return np.arange(self.span.start, self.span.end, self.step, dtype=float)

    @property
    def floor(self) -> float:
        """The smallest rate that matters, in lines a minute."""
        return _MIN_LINES_PER_STEP * MINUTE / self.step

    @property
    def compared(self) -> Span:
        """The window, extended back to the start of its first step."""
        return Span(self.window.start // self.step * self.step, self.window.end)

    def binned(self, lines_at: Mapping[int, int] | Mapping[float, int]) -> Floats:
        lines = np.zeros(math.ceil(self.span.seconds / self.step))
        for time, count in lines_at.items():
            if self.span.start <= time < self.span.end:
                lines[int((time - self.span.start) // self.step)] += count
        return lines

    def series(
        self, service: str, signal: Signal, measure: str, lines: Floats, query: str
    ) -> Series:
        rates = lines * MINUTE / self.step
        return Series(service, signal, measure, Unit.PER_MINUTE, self.times, rates, query)

    def like(self, series: Series, counts: LineCounts) -> Series:
        """Rebuild `series` on this timeline from another count of its lines."""
        lines = self.binned(counts.by_service.get(series.service, {}))
        return self.series(series.service, series.signal, series.measure, lines, series.query)

    def shifts(self, series: Series, weight: float = 1.0) -> list[Shift]:
        """Return the episodes, one shift with no span if normal, or none if too short to tell."""
        if not (events := EventCounts.of(series)) or not len(series.times):
            return []
        # The window may end early in the last step, which then had little time to fill.
        share = (self.window.end - series.times[-1]) / self.step
        events.exposure[-1] *= min(1, max(share, _MIN_LAST_STEP))
        return find_excesses(events, self.compared, self.floor, weight)

    def dated(self, shift: Shift, first_lines: Iterable[float]) -> Shift:
        """Move the onset to the earliest of `first_lines` within its step, if there is one."""
        if not (span := shift.span):
            return shift
        onset = min((t for t in first_lines if 0 <= t - span.start < self.step), default=span.start)
        return replace(shift, span=Span(onset, max(onset, span.end)))

    def lines_in_window(self, series: Series) -> int:
        rates = series.values[series.times >= self.compared.start]
        return round(float(rates.sum()) * self.step / MINUTE)


@dataclass(eq=False)
class Sample:
    """A sample of lines. A source returns the earliest lines, so a busy span is read in slices."""

    filter: LineFilter
    counts: LineCounts
    timeline: Timeline
    batches: list[list[LogLine]] = field(default_factory=list)
    complete: bool = False  # it has every line that its filter matches
    costly: bool = False
    rises: Sequence[Span] = ()  # each gets a slice of its own, since a few slices could miss it

    @cached_property
    def requests(self) -> list[LineRequest]:
        services = self.filter.services or self.counts.by_service
        counts = LineCounts({name: self.counts.by_service.get(name, {}) for name in services})
        lines, times = self.timeline.binned(counts.by_step), self.timeline.times
        if lines.sum() < _MAX_SAMPLE_LINES:
            return (
                [LineRequest(self.timeline.span, self.filter, _MAX_SAMPLE_LINES)]
                if lines.any()
                else []
            )
        busy = times[lines > 0]
        opens = self.timeline.compared.start
        pieces = _FEW_SLICES if self.costly else _SLICES
        cuts = [
            float(piece[0])
            for part, slices in zip((busy[busy < opens], busy[busy >= opens]), pieces, strict=True)
            for piece in np.array_split(part, slices)
            if len(piece)
        ]
        aims = (rise.start // self.timeline.step * self.timeline.step for rise in self.rises[:3])
        cuts = sorted({*cuts, *(aim for aim in aims if aim > cuts[0])})
        edges = [self.timeline.span.start, *cuts[1:], self.timeline.span.end]
        return [
            LineRequest(Span(*ends), self.filter, _MAX_SAMPLE_LINES // len(cuts))
            for ends in pairwise(edges)
        ]

    @property
    def sliced(self) -> bool:
        return len(self.requests) > 1

    @property
    def lines(self) -> list[LogLine]:
        return [line for batch in self.batches for line in batch]

    def estimate(self, events: Sequence[LogEvent]) -> tuple[Floats, bool]:
        """Return one service's events in each step, and whether they were scaled up."""
        service, times = events[0].service, self.timeline.times
        lines = self.timeline.binned(Counter(event.time for event in events))
        counted = self.timeline.binned(self.counts.by_service.get(service, {}))
        estimated = False
        for request, seen in zip(self.requests, self._lines_per_service, strict=True):
            if seen.total() >= request.limit:
                inside = (times >= request.span.start) & (times < request.span.end)
                lines[inside] = counted[inside] * lines[inside].sum() / max(1, seen[service])
                estimated = estimated or bool(counted[inside].any())
        return lines, estimated

    @cached_property
    def _lines_per_service(self) -> list[Counter[str]]:
        return [Counter(line.service for line in batch) for batch in self.batches]
