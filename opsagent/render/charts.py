"""The geometry of the HTML charts: x is in percent, to fit any width, and y is in pixels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, permutations, product
from typing import NamedTuple

from opsagent.domain.evidence import Curve, Evidence, Points
from opsagent.domain.scope import Scope
from opsagent.render.language import say
from opsagent.render.time_axis import TimeAxis
from opsagent.util.units import Span, Unit

_MAX_VALUE_STEPS = 4  # what fits a phone
_MIN_VALUE_RANGE = 1e-12  # anything less is drawn as zero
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
_MIN_SHARE = 0.05  # of a close-up; a shorter episode gets its own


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


class _Step(NamedTuple):
    start: float
    end: float
    value: float | None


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
    breaks: Sequence[float] = ()  # where the scale of time changes
    squeezed: Sequence[Tick] = ()  # how long each squeezed part is
    threshold: Drawing | None = None  # of an alert's rule
    height: int = _HEIGHT

    @property
    def gutter(self) -> int:
        longest = max(len(tick.label) for tick in self.values)
        return max(_MIN_GUTTER, round(longest * _CHARACTER_WIDTH) + 6)


def build_chart(
    fact: Evidence,
    scope: Scope,
    trigger: Evidence | None,
    ongoing: bool,
    incident: Span | None = None,
) -> Chart | None:
    """Lay out a fact's chart, or return None if it has no samples.

    While the incident is `ongoing`, the end of a shift is not labelled as a recovery.
    """
    if not (curve := fact.curve) or not _samples(curve):
        return None
    span = Span(curve.start, max(curve.end, curve.start + 1))
    steps, limits = _finest_steps(curve), _threshold_steps(fact, span)
    levels = [fact.before, *(step.value for step in (*steps, *limits))]
    ticks = value_ticks([0.0, *filter(None, levels)], fact.unit)
    low, high = ticks[0][0], ticks[-1][0]
    axis = _axis_for(fact, span, incident)
    to_x = axis.x
    change = trigger.change if trigger else None
    moments = [
        ("onset", "onset", fact.onset),
        ("change", change.kind.value if change else "trigger", trigger.onset if trigger else None),
        ("lull", "until", fact.ended) if ongoing else ("recovery", "recovered", fact.ended),
    ]
    marks = [
        (kind, to_x(instant), f"{'← ' * (instant < span.start)}{say(name)} {scope.clock(instant)}")
        for kind, name, instant in moments
        if instant is not None and instant <= span.end
    ]
    turns = [t for t in (fact.onset, fact.ended) if t and span.start < t < span.end]
    if detail := curve.detail:  # it shows how the change really went
        turns = [turn for turn in turns if not detail.start <= turn <= detail.end]
    return Chart(
        drawing=_draw(steps, axis, low, high, turns),
        values=[Tick(_to_y(value, low, high), label) for value, label in ticks],
        times=list(map(Tick._make, axis.ticks(scope.zone))),
        zone=f"{datetime.fromtimestamp(span.end, scope.zone):%Z}",
        marks=_place_marks(marks),
        baseline_ends=to_x(min(scope.start, fact.onset or scope.start)),
        baseline_level=None if fact.before is None else _to_y(fact.before, low, high),
        trouble=(to_x(fact.onset), to_x(fact.ended or span.end)) if fact.onset else None,
        breaks=axis.breaks,
        squeezed=list(map(Tick._make, axis.squeezed())),
        threshold=_draw(limits, axis, low, high) if limits else None,
    )


def _threshold_steps(fact: Evidence, span: Span) -> list[_Step]:
    if not (threshold := fact.threshold) or threshold.value is None:
        return []
    if threshold.curve:
        return _steps(threshold.curve)
    return [_Step(end, end, threshold.value) for end in (span.start, span.end)]


def build_sparkline(fact: Evidence) -> Drawing | None:
    """Draw a fact's curve from zero and with headroom, so that a steady series looks steady."""
    if not fact.curve or not (samples := _samples(fact.curve)):
        return None
    low, high = min(0.0, *samples), max(0.0, *samples, 2 * min(samples))
    span = Span(fact.curve.start, max(fact.curve.end, fact.curve.start + 1))
    return _draw(_steps(fact.curve), TimeAxis.of(span, None), low, high if high > low else 1.0)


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


def _samples(curve: Curve) -> list[float]:
    return [value for value in curve.values if value is not None]


def _to_y(value: float, low: float, high: float) -> float:
    return round((high - value) / (high - low) * _HEIGHT, 1)


def _axis_for(fact: Evidence, span: Span, incident: Span | None) -> TimeAxis:
    """Widen the incident, so that its charts line up, or else the fact's own episode."""
    if not fact.onset:
        return TimeAxis.of(span, None)
    own, shared = Span(fact.onset, fact.ended or span.end), incident and incident.close_up(span)
    # An episode that is a small part of the incident needs a closer look than the others.
    fits = shared and shared.start < own.start < shared.end
    fits = fits and shared and own.within(shared).seconds >= _MIN_SHARE * shared.seconds
    return TimeAxis.of(span, shared if fits else own.close_up(span))


def _steps(curve: Points) -> list[_Step]:
    width = max(curve.end - curve.start, 1) / len(curve.values)
    starts = (curve.start + index * width for index in range(len(curve.values)))
    return [_Step(t, t + width, value) for t, value in zip(starts, curve.values, strict=True)]


def _finest_steps(curve: Curve) -> list[_Step]:
    """Return the curve's steps, with its detail in place of those that the detail covers."""
    steps = _steps(curve)
    if not ((detail := curve.detail) and detail.values):
        return steps
    # A step that the detail covers in part may mix in the episode, so it is left out too.
    fine = [step for step in _steps(detail) if step.start < curve.end]
    before = [step for step in steps if step.end <= detail.start]
    return [*before, *fine, *(step for step in steps if step.start >= detail.end)]


def _draw(
    steps: Sequence[_Step], axis: TimeAxis, low: float, high: float, turns: Sequence[float] = ()
) -> Drawing:
    line = dots = ""
    for run in _segments(steps, turns):
        points = " ".join(f"{round(axis.x(t), 1):g},{_to_y(v, low, high):g}" for t, v in run)
        if len(run) == 1:
            dots += f"M{points}h0"
        else:
            line += f"M{points}"
    return Drawing(line, dots)


def _segments(
    steps: Sequence[_Step], turns: Sequence[float]
) -> Iterator[list[tuple[float, float]]]:
    """Yield the points of each run without gaps. A value is drawn in the middle of its step.

    A step with the onset or the recovery in it mixes two levels. The earlier level is held until
    that moment, or the line would move too soon, even before the release that caused it.
    """
    for is_gap, run in groupby(steps, key=lambda step: step.value is None):
        points: list[tuple[float, float]] = []
        for start, end, value in run:
            if inside := [turn for turn in turns if start <= turn < end]:
                start = inside[0]
                points += [(start, points[-1][1])] if points else []
            points.append(((start + end) / 2, value or 0.0))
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
