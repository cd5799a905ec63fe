"""The geometry of the HTML charts: x is in percent, to fit any width, and y is in pixels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby, permutations, product
from typing import NamedTuple
from zoneinfo import ZoneInfo

from opsagent.domain.evidence import Curve, Evidence
from opsagent.domain.scope import Scope
from opsagent.util.units import DAY, HOUR, MINUTE, Span, Unit

_MAX_VALUE_STEPS, _MAX_TIME_STEPS = 4, 5  # what fits a phone
_MIN_VALUE_RANGE = 1e-12  # anything less is drawn as zero
_TIME_STEPS = (
    *(1, 5, 15, 30),
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
)
_BYTES = [(1024.0**power, f" {p}B") for power, p in enumerate(("", "Ki", "Mi", "Gi", "Ti"))]
_THOUSANDS = [(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "G")]
_SCALES = {
    Unit.SECONDS: [(1e-6, " µs"), (1e-3, " ms"), (1.0, " s")],
    Unit.RATIO: [(0.01, "%")],
    Unit.CORES: [(1.0, " cores")],
    Unit.BYTES: _BYTES,
    Unit.BYTES_PER_SECOND: [(size, f"{name}/s") for size, name in _BYTES],
    Unit.PER_SECOND: [(size, f"{name}/s") for size, name in _THOUSANDS],
    Unit.PER_MINUTE: [(size, f"{name}/min") for size, name in _THOUSANDS],
}

_HEIGHT = 100
_MIN_PLOT_WIDTH, _CHARACTER_WIDTH = 220, 6.2  # pixels
_MIN_GUTTER = 56


class Tick(NamedTuple):
    at: float
    label: str


class Mark(NamedTuple):
    """A labelled vertical line, for an onset, a change or a recovery."""

    kind: str
    x: float
    label: str
    leftwards: bool  # the label is to the left of its line
    lane: int  # counted upwards; labels that would touch are in different lanes


class Drawing(NamedTuple):
    """A curve as SVG path data."""

    line: str
    dots: str  # samples with no neighbour


@dataclass(frozen=True, slots=True)
class Chart:
    drawing: Drawing
    values: list[Tick]
    times: list[Tick]
    zone: str
    marks: list[Mark]
    baseline_ends: float  # 0 if the baseline is outside the chart
    baseline_level: float | None
    trouble: tuple[float, float] | None  # from the onset to the recovery, or to the end
    height: int = _HEIGHT

    @property
    def gutter(self) -> int:
        longest = max(len(tick.label) for tick in self.values)
        return max(_MIN_GUTTER, round(longest * _CHARACTER_WIDTH) + 6)


def build_chart(
    fact: Evidence, scope: Scope, trigger: Evidence | None, ongoing: bool
) -> Chart | None:
    """Lay out a fact's chart, or return None if it has no samples.

    While the incident is `ongoing`, the end of a shift is not labelled as a recovery.
    """
    if not (curve := fact.curve) or not (samples := _samples(curve)):
        return None
    span = Span(curve.start, max(curve.end, curve.start + 1))
    ticks = value_ticks(samples if fact.before is None else [*samples, fact.before], fact.unit)
    low, high = ticks[0][0], ticks[-1][0]

    def to_x(instant: float) -> float:
        return round(min(max((instant - span.start) / span.seconds, 0), 1) * 100, 2)

    change = trigger.change if trigger else None
    moments = [
        ("onset", "onset", fact.onset),
        ("change", change.kind.value if change else "", trigger.onset if trigger else None),
        ("lull", "until", fact.ended) if ongoing else ("recovery", "recovered", fact.ended),
    ]
    marks = [
        (kind, to_x(instant), f"{'← ' * (instant < span.start)}{name} {scope.clock(instant)}")
        for kind, name, instant in moments
        if instant is not None and instant <= span.end
    ]
    turns = [to_x(instant) for instant in (fact.onset, fact.ended) if instant]
    return Chart(
        drawing=_draw(curve, low, high, [x for x in turns if 0 < x < 100]),
        values=[Tick(_to_y(value, low, high), label) for value, label in ticks],
        times=[Tick(to_x(instant), label) for instant, label in time_ticks(span, scope.zone)],
        zone=f"{datetime.fromtimestamp(span.end, scope.zone):%Z}",
        marks=_place_marks(marks),
        baseline_ends=to_x(min(scope.start, fact.onset or scope.start)),
        baseline_level=None if fact.before is None else _to_y(fact.before, low, high),
        trouble=(to_x(fact.onset), to_x(fact.ended or span.end)) if fact.onset else None,
    )


def build_sparkline(fact: Evidence) -> Drawing | None:
    """Draw a fact's curve from zero and with headroom, so that a steady series looks steady."""
    if not fact.curve or not (samples := _samples(fact.curve)):
        return None
    low, high = min(0.0, *samples), max(0.0, *samples, 2 * min(samples))
    return _draw(fact.curve, low, high if high > low else 1.0)


def value_ticks(values: list[float], unit: Unit) -> list[tuple[float, str]]:
    """Return two or more round ticks, ascending and in one unit, that span the values and zero."""
    low, high = min(0.0, *values), max(0.0, *values)
    if high - low < _MIN_VALUE_RANGE:
        low, high = 0.0, 0.01 if unit is Unit.RATIO else 1.0
    scales = _SCALES.get(unit, _THOUSANDS)
    size, name = max((scale for scale in scales if scale[0] <= max(high, -low)), default=scales[0])
    min_step = (high - low) / size / _MAX_VALUE_STEPS
    power = 10.0 ** math.floor(math.log10(min_step))
    factors = (1, 2, 2.5, 5, 10) if power >= 10 else (1, 2, 5, 10)
    step = next(factor * power for factor in factors if factor * power >= min_step * (1 - 1e-9))
    if unit is Unit.COUNT and size == 1 and high >= 1:
        step = max(step, 1)
    # Round first, or floating-point error could add a step.
    first, last = (round(end / size / step, 6) for end in (low, high))
    return [
        (n * step * size, f"{n * step:,g}{name}" if n else "0")
        for n in range(math.floor(first), math.ceil(last) + 1)
    ]


def time_ticks(span: Span, zone: ZoneInfo) -> list[tuple[float, str]]:
    """Return ticks at round local times. Midnight is labelled with its date."""
    min_step = span.seconds / _MAX_TIME_STEPS
    step = next((size for size in _TIME_STEPS if size >= min_step), DAY * math.ceil(min_step / DAY))
    first = datetime.fromtimestamp(span.start, zone)
    midnight = first.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    if step <= HOUR:  # count elapsed time, which stays even through a clock change
        start = span.start + (midnight - first).total_seconds() % step
        instants = [round(start) + n * step for n in range(_MAX_TIME_STEPS + 1)]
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


def _samples(curve: Curve) -> list[float]:
    return [value for value in curve.values if value is not None]


def _to_y(value: float, low: float, high: float) -> float:
    return round((high - value) / (high - low) * _HEIGHT, 1)


def _draw(curve: Curve, low: float, high: float, turns: Sequence[float] = ()) -> Drawing:
    line = dots = ""
    for run in _segments(curve, turns):
        points = " ".join(f"{x:g},{_to_y(value, low, high):g}" for x, value in run)
        if len(run) == 1:
            dots += f"M{points}h0"
        else:
            line += f"M{points}"
    return Drawing(line, dots)


def _segments(curve: Curve, turns: Sequence[float]) -> Iterator[list[tuple[float, float]]]:
    """Yield the points of each run without gaps. A value is drawn in the middle of its step.

    A step with the onset or the recovery in it mixes two levels. The earlier level is held until
    that moment, or the line would move too soon, even before the release that caused it.
    """
    width = 100 / len(curve.values)
    for is_gap, run in groupby(enumerate(curve.values), key=lambda sample: sample[1] is None):
        points: list[tuple[float, float]] = []
        for index, value in run:
            start, end = round(index * width, 2), round((index + 1) * width, 2)
            if inside := [turn for turn in turns if start <= turn < end]:
                start = inside[0]
                points += [(start, points[-1][1])] if points else []
            points.append((round((start + end) / 2, 1), value or 0.0))
        if not is_gap:
            yield points


def _place_marks(moments: list[tuple[str, float, str]]) -> list[Mark]:
    """Try every placement of the labels, and prefer those inside the chart, apart and low."""
    choices = [
        [Mark(*moment, side, lane) for lane in range(len(moments)) for side in (False, True)]
        for moment in moments
    ]

    def cost(marks: tuple[Mark, ...]) -> tuple[float, ...]:
        clashes = sum(_covers(mark, other) for mark, other in permutations(marks, 2))
        outside = sum(max(0, -left, right - 100) for left, right in map(_label_extent, marks))
        return outside, clashes, sum(mark.lane for mark in marks)

    return list(min(product(*choices), key=cost))


def _label_extent(mark: Mark) -> tuple[float, float]:
    width = (len(mark.label) + 1) * _CHARACTER_WIDTH / _MIN_PLOT_WIDTH * 100
    return (mark.x - width, mark.x) if mark.leftwards else (mark.x, mark.x + width)


def _covers(mark: Mark, other: Mark) -> bool:
    """Return whether the label of `mark` overlaps the label or the line of `other`."""
    left, right = _label_extent(mark)
    start, end = _label_extent(other) if mark.lane == other.lane else (other.x, other.x)
    return mark.lane <= other.lane and left < end and start < right
