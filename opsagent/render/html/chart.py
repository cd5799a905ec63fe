"""The geometry of one signal's chart. Across is in percent, to fit any width; down in pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, permutations, product
from typing import NamedTuple

from opsagent.domain.evidence import Curve, Evidence
from opsagent.domain.scope import Scope
from opsagent.render.html.axes import time_ticks, value_ticks
from opsagent.util.units import Span

HEIGHT = 100
_NARROWEST, _LETTER = 220, 6.2  # pixels, of the plot and of a label's character
_MIN_GUTTER = 56


class Tick(NamedTuple):
    at: float
    label: str


class Mark(NamedTuple):
    kind: str
    x: float
    label: str
    leftwards: bool  # of its line
    lane: int  # counted upwards; labels that would touch are in different lanes


class Drawing(NamedTuple):
    line: str
    dots: str  # samples with no neighbour


@dataclass(frozen=True, slots=True)
class Chart:
    drawing: Drawing
    values: list[Tick]
    times: list[Tick]
    zone: str
    marks: list[Mark]
    baseline_ends: float  # 0 where none of it is in sight
    baseline_level: float | None
    trouble: tuple[float, float] | None  # from the onset to the recovery, or to the end
    height: int = HEIGHT

    @property
    def gutter(self) -> int:
        return max(_MIN_GUTTER, round(max(len(one.label) for one in self.values) * _LETTER) + 6)


def chart_of(fact: Evidence, scope: Scope, trigger: Evidence | None, goes_on: bool) -> Chart | None:
    """None where it has no sample. While the trouble `goes_on`, a lull is not called a recovery."""
    if not (curve := fact.curve) or not (known := _known(curve)):
        return None
    span = Span(curve.start, max(curve.end, curve.start + 1))
    ticks = value_ticks(known if fact.before is None else [*known, fact.before], fact.unit)
    low, high = ticks[0][0], ticks[-1][0]

    def across(instant: float) -> float:
        return round(min(max((instant - span.start) / span.seconds, 0), 1) * 100, 2)

    change = trigger.change if trigger else None
    moments = [
        ("onset", "onset", fact.onset),
        ("change", change.kind.value if change else "", trigger.onset if trigger else None),
        ("lull", "until", fact.ended) if goes_on else ("recovery", "recovered", fact.ended),
    ]
    marks = [
        (kind, across(instant), f"{'← ' * (instant < span.start)}{name} {scope.clock(instant)}")
        for kind, name, instant in moments
        if instant is not None and instant <= span.end
    ]
    turns = [across(instant) for instant in (fact.onset, fact.ended) if instant]
    return Chart(
        drawing=_drawn(curve, low, high, [one for one in turns if 0 < one < 100]),
        values=[Tick(_down(value, low, high), label) for value, label in ticks],
        times=[Tick(across(instant), label) for instant, label in time_ticks(span, scope.zone)],
        zone=f"{datetime.fromtimestamp(span.end, scope.zone):%Z}",
        marks=_laid_out(marks),
        baseline_ends=across(min(scope.start, fact.onset or scope.start)),
        baseline_level=None if fact.before is None else _down(fact.before, low, high),
        trouble=(across(fact.onset), across(fact.ended or span.end)) if fact.onset else None,
    )


def spark_of(fact: Evidence) -> Drawing | None:
    """From zero, with headroom, so that a steady series looks steady."""
    if not fact.curve or not (known := _known(fact.curve)):
        return None
    low, high = min(0.0, *known), max(0.0, *known, 2 * min(known))
    return _drawn(fact.curve, low, high if high > low else 1.0)


def _known(curve: Curve) -> list[float]:
    return [value for value in curve.values if value is not None]


def _down(value: float, low: float, high: float) -> float:
    return round((high - value) / (high - low) * HEIGHT, 1)


def _drawn(curve: Curve, low: float, high: float, turns: Sequence[float] = ()) -> Drawing:
    line = dots = ""
    for run in _unbroken(curve, turns):
        points = " ".join(f"{x:g},{_down(value, low, high):g}" for x, value in run)
        if len(run) == 1:
            dots += f"M{points}h0"
        else:
            line += f"M{points}"
    return Drawing(line, dots)


def _unbroken(curve: Curve, turns: Sequence[float]) -> Iterator[list[tuple[float, float]]]:
    """A value stands for a stretch of time, and is drawn at its middle.

    A stretch with the onset or the recovery in it mixes two levels. The earlier one is held up to
    that turn, or the line would leave it too soon, and even before the release that caused it.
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


def _laid_out(moments: list[tuple[str, float, str]]) -> list[Mark]:
    """Tries every way to set the few labels, for one that is inside the chart, clear and low."""
    choices = [
        [Mark(*moment, side, lane) for lane in range(len(moments)) for side in (False, True)]
        for moment in moments
    ]

    def faults(marks: tuple[Mark, ...]) -> tuple[float, ...]:
        clashes = sum(_covers(one, other) for one, other in permutations(marks, 2))
        outside = sum(max(0, -left, right - 100) for left, right in map(_reach, marks))
        return outside, clashes, sum(mark.lane for mark in marks)

    return list(min(product(*choices), key=faults))


def _reach(mark: Mark) -> tuple[float, float]:
    width = (len(mark.label) + 1) * _LETTER / _NARROWEST * 100
    return (mark.x - width, mark.x) if mark.leftwards else (mark.x, mark.x + width)


def _covers(one: Mark, other: Mark) -> bool:
    """Whether its label lies on the other's label, or on the line that rises to it."""
    left, right = _reach(one)
    start, end = _reach(other) if one.lane == other.lane else (other.x, other.x)
    return one.lane <= other.lane and left < end and start < right
