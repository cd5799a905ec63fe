"""The stretch of time that the logs really cover, in steps on which counts can be compared."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from opsagent.analysis.changepoint import Shift
from opsagent.analysis.counts import Events, find_excesses
from opsagent.analysis.thresholds import FULL_BASELINE
from opsagent.domain.logs import LineCounts
from opsagent.domain.signals import Floats, Series, Signal
from opsagent.util.units import HOUR, MINUTE, Span, Unit, round_step

_COUNTED_POINTS = 480
_LONG_SECONDS = 12 * HOUR
# A line or two in a step is chance, whatever the baseline.
_FLOOR_LINES = 3
_COUNTED_PAST_THE_END = 0.25  # of a step, since the source counts in finer ones


def counting_grid(span: Span) -> tuple[Span, int]:
    # A long span gets a finer look around the onset instead.
    points = _COUNTED_POINTS if span.seconds <= _LONG_SECONDS else _COUNTED_POINTS / 2
    step = round_step(max(5, span.seconds / points))
    return Span(span.start // step * step, (span.end // step + 1) * step), step


def summed(counts: LineCounts) -> dict[int, int]:
    total: dict[int, int] = {}
    for steps in counts.by_service.values():
        for start, lines in steps.items():
            total[start] = total.get(start, 0) + lines
    return total


@dataclass(frozen=True, slots=True)
class Timeline:
    span: Span
    step: int
    window: Span

    @classmethod
    def covering(
        cls, everything: LineCounts, trouble: LineCounts, grid: Span, step: int, window: Span
    ) -> "Timeline":
        """Where an export or a retention begins, lines appear; that is no surge.

        But where little else than errors is logged, silence does mean that there was none.
        """
        lines = summed(everything)
        first_lines = sorted(lines)[:FULL_BASELINE]
        troubled = summed(trouble)
        mostly_trouble = sum(troubled.get(t, 0) for t in first_lines) > 0.9 * sum(
            lines[t] for t in first_lines
        )
        start, end = (grid.start, grid.end) if mostly_trouble else (min(lines), max(lines) + step)
        wanted = min(MINUTE, (end - start) / FULL_BASELINE)
        step *= max(1, int(wanted // step))
        return cls(Span(start // step * step, math.ceil(end / step) * step), step, window)

    @property
    def times(self) -> Floats:
        """The start of each step."""
        return np.arange(self.span.start, self.span.end, self.step, dtype=float)

    @property
    def floor(self) -> float:
        return _FLOOR_LINES * MINUTE / self.step

    @property
    def compared(self) -> Span:
        """The window, from the start of the step in which it opens."""
        return Span(self.window.start // self.step * self.step, self.window.end)

    def binned(self, lines_at: Mapping[int, int] | Mapping[float, int]) -> Floats:
        lines = np.zeros(round(self.span.seconds / self.step))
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
        """The same series on this timeline, from another count of its lines."""
        lines = self.binned(counts.by_service.get(series.service, {}))
        return self.series(series.service, series.signal, series.measure, lines, series.query)

    def shifts(self, series: Series, weight: float = 1.0) -> list[Shift]:
        """Its episodes; one with no span if it stayed normal; none if the logs are too short."""
        if not (events := Events.of(series)) or not len(series.times):
            return []
        # The window may end early in the last step, which then had little time to fill.
        share = (self.window.end - series.times[-1]) / self.step + _COUNTED_PAST_THE_END
        events.exposure[-1] *= min(1, max(share, _COUNTED_PAST_THE_END))
        return find_excesses(events, self.compared, self.floor, weight)

    def dated(self, shift: Shift, first_lines: Iterable[float]) -> Shift:
        """The first line of a new pattern dates an onset more finely than its step does."""
        if not (span := shift.span):
            return shift
        onset = min((t for t in first_lines if 0 <= t - span.start < self.step), default=span.start)
        return replace(shift, span=Span(onset, max(onset, span.end)))

    def lines_in_window(self, series: Series) -> int:
        rates = series.values[series.times >= self.compared.start]
        return round(float(rates.sum()) * self.step / MINUTE)
