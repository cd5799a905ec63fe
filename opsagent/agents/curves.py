"""Reduces a series to the few values that a report keeps for its chart."""

import math

import numpy as np

from opsagent.domain.evidence import Curve, Points
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal
from opsagent.util.units import Span, Unit

_MAX_POINTS, _MAX_DETAIL_POINTS = 48, 60
_MIN_GAIN = 1.2  # a detail must have steps this much finer than its curve's


def curve_of(series: Series, scope: Scope, episode: Span | None = None) -> Curve:
    """Return even steps over the baseline and the window, and finer ones around a short episode."""
    series = _without_short_count(series, scope.end)
    seconds = max(scope.with_baseline.seconds, 1.0)
    points = int(np.clip(seconds // max(series.step, 1.0), 1, _MAX_POINTS))
    values = _means(series, scope.baseline_start, seconds, points)
    curve = Curve(start=scope.baseline_start, end=scope.end, values=values)
    around = episode and episode.close_up(scope.with_baseline)
    return with_detail(curve, series, around) if around else curve


def with_detail(curve: Curve, series: Series, span: Span) -> Curve:
    """Add the samples in `span` as the curve's detail, if they are finer than what it has."""
    step, best = series.step, curve.detail or curve
    series = series.at((series.times >= span.start - step) & (series.times <= span.end + step))
    if len(series.times) < 2 or not step:
        return curve
    # A count is dated by the start of its step. Any other sample stands in the middle of one.
    start = float(series.times[0]) - (0 if series.unit is Unit.PER_MINUTE else step / 2)
    steps = round((series.times[-1] - series.times[0]) / step) + 1
    merged = math.ceil(steps / _MAX_DETAIL_POINTS)
    if merged * step * _MIN_GAIN > (best.end - best.start) / len(best.values):
        return curve
    points = math.ceil(steps / merged)
    seconds = points * merged * step
    values = _means(series, float(series.times[0]) - step / 2, seconds, points)
    start = math.floor(start)  # JSON has whole seconds
    detail = Points(start=start, end=start + math.ceil(seconds), values=values)
    return curve.model_copy(update={"detail": detail})


def stretched_to(curve: Curve, scope: Scope) -> Curve:
    """Place a curve of a part of the scope in the whole, with no values outside that part."""
    step = (curve.end - curve.start) / len(curve.values)
    known = [(n, value) for n, value in enumerate(curve.values) if value is not None]
    places, values = np.array(known, dtype=float).reshape(-1, 2).T
    part = Series(
        "", Signal.OTHER, "", Unit.UNKNOWN, curve.start + (places + 0.5) * step, values, ""
    )
    return Curve(
        start=scope.baseline_start,
        end=scope.end,
        values=_means(part, scope.baseline_start, scope.with_baseline.seconds, _MAX_POINTS),
        detail=curve.detail or Points(start=curve.start, end=curve.end, values=curve.values),
    )


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _means(series: Series, start: float, seconds: float, points: int) -> tuple[float | None, ...]:
    bins = np.clip(((series.times - start) / seconds * points).astype(int), 0, points - 1)
    sums, counts = np.bincount(bins, series.values, points), np.bincount(bins, minlength=points)
    # Every fact has a curve, and rounding all its values in one call is twice as quick.
    means = (("%.4g " * points) % tuple((sums / np.maximum(counts, 1)).tolist())).split()
    return tuple(
        [float(mean) if n else None for mean, n in zip(means, counts.tolist(), strict=True)]
    )


def _without_short_count(series: Series, end: float) -> Series:
    """Drop a last count that the window cuts short, which would be drawn as a fall."""
    if series.unit is not Unit.PER_MINUTE or len(series.times) < 2:
        return series
    cut = series.times[-1] + series.step > end and series.values[-1] < series.values[-2]
    return series.at(slice(-1)) if cut else series
