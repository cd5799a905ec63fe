"""The time axis of a chart, which gives a short incident most of the width."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from opsagent.util.units import DAY, HOUR, MINUTE, Span

_MAX_TIME_STEPS, _MAX_CLOSE_UP_STEPS = 5, 4  # what fits a phone
_TIME_STEPS = (
    *(1, 5, 15, 30),
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
)
# The percent of the width that the time before and after a close-up is squeezed into.
_WIDTH_BEFORE, _WIDTH_AFTER = 22, 14
_TICK_CLEARANCE = 9  # in percent; a nearer label would touch that of a squeezed part


@dataclass(frozen=True, slots=True)
class TimeAxis:
    """Maps instants to percent of the width. The scale is even between two stops."""

    instants: tuple[float, ...]
    stops: tuple[float, ...]
    close_up: Span | None = None

    @classmethod
    def of(cls, span: Span, close_up: Span | None) -> "TimeAxis":
        if not close_up:
            return cls((span.start, span.end), (0, 100))
        # A short remainder is not worth a break.
        before, after = (
            rest > close_up.seconds / 2
            for rest in (close_up.start - span.start, span.end - close_up.end)
        )
        wide = Span(close_up.start if before else span.start, close_up.end if after else span.end)
        stops = {
            wide.start: _WIDTH_BEFORE * before,
            wide.end: 100 - _WIDTH_AFTER * after,
            span.start: 0,
            span.end: 100,
        }
        instants = tuple(sorted(stops))
        return cls(instants, tuple(map(stops.__getitem__, instants)), wide)

    def x(self, instant: float) -> float:
        return round(float(np.interp(instant, self.instants, self.stops)), 2)

    @property
    def breaks(self) -> tuple[float, ...]:
        """Where the scale changes."""
        return self.stops[1:-1]

    def squeezed(self) -> list[tuple[float, str]]:
        """Return the middle and the length of each part that is squeezed."""
        if not (wide := self.close_up):
            return []
        parts = Span(self.instants[0], wide.start), Span(wide.end, self.instants[-1])
        middles = ((self.x(p.start + p.seconds / 2), p.seconds) for p in parts if p.seconds)
        return [(x, _rough_duration(seconds)) for x, seconds in middles]

    def ticks(self, zone: ZoneInfo) -> list[tuple[float, str]]:
        if not self.close_up:
            ticks = time_ticks(Span(self.instants[0], self.instants[-1]), zone)
            return [(self.x(instant), label) for instant, label in ticks]
        ticks = time_ticks(self.close_up, zone, _MAX_CLOSE_UP_STEPS, MINUTE)
        placed = ((self.x(instant), label) for instant, label in ticks)
        return [t for t in placed if all(abs(t[0] - x) >= _TICK_CLEARANCE for x in self.breaks)]


def _rough_duration(seconds: float) -> str:
    if seconds >= 2 * DAY:
        return f"{seconds / DAY:.0f} d"
    return f"{seconds / HOUR:.0f} h" if seconds >= 100 * MINUTE else f"{seconds / MINUTE:.0f} min"


def time_ticks(
    span: Span, zone: ZoneInfo, most: int = _MAX_TIME_STEPS, finest: float = 0
) -> list[tuple[float, str]]:
    """Return ticks at round local times. Midnight is labelled with its date."""
    min_step = max(finest, span.seconds / most)
    step = next((size for size in _TIME_STEPS if size >= min_step), DAY * math.ceil(min_step / DAY))
    first = datetime.fromtimestamp(span.start, zone)
    midnight = first.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    if step <= HOUR:  # count elapsed time, which stays even through a clock change
        start = span.start + (midnight - first).total_seconds() % step
        instants = [round(start) + n * step for n in range(most + 1)]
    else:
        count = int((span.seconds + DAY) // step) + 2
        instants = [
            round((midnight + timedelta(seconds=n * step)).timestamp()) for n in range(count)
        ]
    return [
        (instant, _time_label(datetime.fromtimestamp(instant, zone), step))
        for instant in instants
        if span.start <= instant <= span.end
    ]


def _time_label(moment: datetime, step: int) -> str:
    if step < MINUTE:
        return f"{moment:%H:%M:%S}"
    if step >= DAY or not (moment.hour or moment.minute):
        return f"{moment.day} {moment:%b}"
    return f"{moment:%H:%M}"
