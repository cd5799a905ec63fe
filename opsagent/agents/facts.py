"""Turns a series and its shift into evidence, in the same words for every worker."""

import numpy as np

from opsagent.analysis.change import Shift
from opsagent.domain.evidence import Curve, Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.units import quantity

_CURVE_POINTS = 48


def fact(series: Series, shift: Shift, scope: Scope, *, routine: bool = False) -> Evidence:
    """A shift with no span is a series that stayed normal."""
    return Evidence(
        service=series.service,
        labels=dict(series.labels),
        signal=series.signal,
        measure=series.measure,
        statement=f"{series.measure} {movement(series, shift, scope, routine)}",
        before=_rounded(shift.before),
        during=_rounded(shift.during),
        unit=series.unit,
        abnormal=bool(shift.span) and not routine,
        routine=routine,
        strength=round(shift.strength, 1),
        onset=shift.span.start if shift.span else None,
        ended=shift.ended,
        query=series.query,
        curve=_curve(series, scope),
    )


def long_standing_fact(series: Series, shift: Shift, scope: Scope) -> Evidence:
    """For a level that was already high when the baseline began, so its onset is unknown."""
    before, during = quantity(shift.before, series.unit), quantity(shift.during, series.unit)
    statement = f"{series.measure} was near {during} all along, against {before} a day earlier"
    return fact(series, shift, scope).model_copy(update={"statement": statement, "onset": None})


def movement(series: Series, shift: Shift, scope: Scope, routine: bool) -> str:
    before, during = quantity(shift.before, series.unit), quantity(shift.during, series.unit)
    if not shift.span:
        return f"stayed at {during}" if before == during else f"stayed near {during} (was {before})"
    text = f"{'rose' if shift.during > shift.before else 'fell'} from {before} to {during}"
    text += f" at {scope.clock(shift.span.start)}"
    if shift.ended:
        text += f", until {scope.clock(shift.ended)}"
    return f"{text}, as it did a day earlier" if routine else text


def _curve(series: Series, scope: Scope) -> Curve:
    start, end = scope.baseline_start, scope.end
    seconds = max(end - start, 1.0)
    points = int(np.clip(seconds // max(series.step, 1.0), 1, _CURVE_POINTS))
    bins = np.clip(((series.times - start) / seconds * points).astype(int), 0, points - 1)
    sums, counts = np.bincount(bins, series.values, points), np.bincount(bins, minlength=points)
    values = [_rounded(s / n) if n else None for s, n in zip(sums, counts, strict=True)]
    return Curve(start=start, end=end, values=tuple(values))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
