"""Turns a series and its shift into evidence, in the same words for every worker."""

import math

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, find_shift, steady
from opsagent.analysis.counts import Events
from opsagent.analysis.trend import Recurrence
from opsagent.domain.diagnosis import Rule
from opsagent.domain.evidence import Counts, Curve, Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal
from opsagent.util.units import MINUTE, Span, Unit, counted, quantity

COARSE_STEP = 2 * MINUTE
_CURVE_POINTS = 48
_LATE_STEPS, _LATE_SECONDS = 4, 3 * MINUTE
_OUTCOMES = {Signal.ERRORS: " failed", Signal.REJECTIONS: " were rejected"}


def judge(series: Series, scope: Scope) -> Evidence | None:
    """Compares the window with its baseline. None where there are too few samples."""
    if not (shift := find_shift(series, scope.window)):
        return None
    moved = shift.abnormal and shift.during >= series.above
    return shift_fact(series, shift if moved else steady(series, scope.window), scope)


def shift_fact(series: Series, shift: Shift, scope: Scope) -> Evidence:
    """A shift with no span is a series that stayed normal."""
    return Evidence(
        service=series.service,
        labels=dict(series.labels),
        signal=series.signal,
        subtype=series.subtype,
        measure=series.measure,
        statement=f"{series.measure} {movement(series, shift, scope)}"
        + _in_counts(series, shift, scope),
        before=_rounded(shift.before),
        during=_rounded(shift.during),
        unit=series.unit,
        abnormal=bool(shift.span),
        tentative=shift.tentative,
        typical=shift.typical,
        strength=round(shift.strength, 1),
        significance=_significance(series, shift),
        counts=shift.counts,
        onset=shift.span.start if shift.span else None,
        # A rate looks back, so it shows trouble late and never early.
        blur=series.step if shift.span and series.smear == 1 else 0.0,
        ended=shift.ended,
        query=series.query,
        curve=_curve(series, scope),
    )


def _significance(series: Series, shift: Shift) -> float | None:
    """A level is the surer the more separate samples it and its baseline have."""
    if not shift.span:
        return None
    if shift.significance is not None:
        return round(shift.significance, 1)
    inside = shift.span.seconds / (series.step or 1) + 1
    samples = 1 / (1 / inside + 1 / shift.baseline_samples) / series.smear
    return round(shift.strength * math.sqrt(max(1.0, samples)), 1)


def recurring(found: Evidence, recurrence: Recurrence | None) -> Evidence:
    """Proposes the excuse that it has happened before. The diagnosis checks that this fits."""
    if not (recurrence and found.abnormal):
        return found
    text = f"{found.statement}, as it did {recurrence.when}"
    update: dict[str, object] = {"statement": text, "recurrences": recurrence.times}
    slowdown = (found.during or 0) / (found.before or 1) if found.unit is Unit.SECONDS else 1
    if recurrence.is_routine and not recurrence.daily and slowdown >= thresholds.GRAVE_FACTOR:
        # Outages that keep coming now and then fall on the hour.
        update |= {"tentative": True, "excuse": Rule.RECURRING.value}
    elif recurrence.is_routine:
        update |= {"abnormal": False, "routine": True, "excuse": Rule.RECURRING.value}
    elif recurrence.unchecked and slowdown <= thresholds.MAX_WARM_UP_SLOWDOWN:
        # It may well be a daily job, but nothing can show that.
        update |= {"tentative": True, "excuse": Rule.RECURRING.value}
    return found.model_copy(update=update)


def undated_fact(series: Series, shift: Shift, scope: Scope, why: str = "") -> Evidence:
    """For a level that shows no onset. With no `why`, it is high against the day before."""
    before, during = quantity(shift.before, series.unit), quantity(shift.during, series.unit)
    text = f"{series.measure} was near {during} in the window, "
    text += (why or f"against {before} a day earlier") + _in_counts(series, shift, scope)
    changes = {"statement": text, "onset": None, "significance": None}
    return shift_fact(series, shift, scope).model_copy(
        update=changes | ({"before": None} if why else {})
    )


def movement(series: Series, shift: Shift, scope: Scope) -> str:
    # Rounded as the evidence is, so that every line of a report gives the same figure.
    before, during = (quantity(_rounded(x), series.unit) for x in (shift.before, shift.during))
    if not shift.span:
        return _steadiness(series, shift, scope, before, during)
    text = f"{'rose' if shift.during > shift.before else 'fell'} from {before}"
    text += "" if is_under_a_minute(series, shift) else f" to {during}"
    text += f" in {shift.bursts} bursts from" if shift.bursts else " at"
    text += f" {scope.clock(shift.span.start)}"
    return f"{text}, until {scope.clock(shift.ended)}" if shift.ended else text


def is_under_a_minute(series: Series, shift: Shift) -> bool:
    """Then no minute had as many events as its rate a minute would say."""
    counts = shift.counts if series.unit is Unit.PER_MINUTE else None
    return bool(counts and counts.count < round(shift.during))


def _in_counts(series: Series, shift: Shift, scope: Scope) -> str:
    if not (counts := shift.counts):
        return ""
    if series.unit is not Unit.RATIO:
        return f": {counts.count:,} in all" if counts.count else ""
    text = f": {_of_requests(counts)}{_OUTCOMES.get(series.signal, '')}"
    if shift.ended and (events := Events.of(series)):
        whole = events.counted(series.times >= scope.start)
        brief = (whole.total or 0) >= 2 * (counts.total or 0)
        text += f" ({whole.count:,} of {whole.total:,} in the whole window)" if brief else ""
    return text


def _of_requests(counts: Counts) -> str:
    return f"{counts.count:,} of {counted(counts.total or 0, 'request')}"


def _steadiness(series: Series, shift: Shift, scope: Scope, before: str, during: str) -> str:
    """A median can hide a spike, a fall or an early end, so each is said."""
    if shift.trough is not None:
        return f"did not rise: it went from {before} to {quantity(shift.trough, series.unit)}"
    if shift.peak is not None:
        return f"was mostly near {during}, with a peak of {quantity(shift.peak, series.unit)}"
    text = f"stayed at {during}" if before == during else f"stayed near {during} (was {before})"
    if shift.counts and shift.during > 2 * shift.before:
        text = f"was {during} (against {before} before)"
    last = float(series.times[-1])
    return f"{text} until {scope.clock(last)}" if is_overdue(series, scope.end) else text


def is_overdue(series: Series, moment: float, least: float = _LATE_SECONDS) -> bool:
    """Whether a sample should have come by then, allowing for a few late scrapes."""
    return bool(moment - series.times[-1] >= max(_LATE_STEPS * series.step, least))


def stopped_fact(series: Series, what: str, last: float, scope: Scope, *, sure: bool) -> Evidence:
    """For a service whose metrics or logs stopped. Unless it is `sure`, that is only a doubt."""
    return Evidence(
        service=series.service,
        signal=Signal.CRASH,
        subtype=series.subtype,
        measure=what,
        statement=f"{what} stopped after {scope.clock(last)}, while other services' went on",
        before=None,
        during=None,
        unit=Unit.UNKNOWN,
        abnormal=True,
        tentative=not sure,
        strength=thresholds.VANISHED if sure else thresholds.DOUBTFUL,
        onset=last + series.step,
        query=series.query,
    )


def around_onset(onset: float, step: float, scope: Scope) -> tuple[Span, Span]:
    """The span for a finer look at what a coarse step dated, and the window inside it."""
    window = Span(onset - 2 * step, min(scope.end, onset + 2 * step))
    return Span(window.start - 3 * step, window.end), window


def _curve(series: Series, scope: Scope) -> Curve:
    start, end = scope.baseline_start, scope.end
    seconds = max(end - start, 1.0)
    points = int(np.clip(seconds // max(series.step, 1.0), 1, _CURVE_POINTS))
    drawn = slice(-1 if _ends_in_a_short_count(series, end) else None)
    bins = np.clip(((series.times[drawn] - start) / seconds * points).astype(int), 0, points - 1)
    sums = np.bincount(bins, series.values[drawn], points)
    counts = np.bincount(bins, minlength=points)
    values = [_rounded(s / n) if n else None for s, n in zip(sums, counts, strict=True)]
    return Curve(start=start, end=end, values=tuple(values))


def _ends_in_a_short_count(series: Series, end: float) -> bool:
    """A step that the window cuts has fewer lines, which would be drawn as a fall."""
    if series.unit is not Unit.PER_MINUTE or len(series.times) < 2:
        return False
    return bool(series.times[-1] + series.step > end and series.values[-1] < series.values[-2])


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
