"""Turns a series and its shift into a fact, in the same words for every agent."""

import math

from opsagent.agents.base import Assignment
from opsagent.agents.curves import curve_of, rounded
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, find_shift, steady_levels
from opsagent.analysis.counts import EventCounts
from opsagent.analysis.trend import Recurrence
from opsagent.domain.diagnosis import Rule, Tolerance
from opsagent.domain.evidence import Counts, Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.util.units import MINUTE, Span, Unit, counted, quantity

# No rule can excuse a lasting symptom with this strength and significance.
_CERTAIN_STRENGTH, _CERTAIN_SIGNIFICANCE = 12, 30
COARSE_STEP = 2 * MINUTE  # an onset found with longer steps is read again in finer ones
_LATE_STEPS, _LATE_SECONDS = 4, 3 * MINUTE  # a sample is overdue after both
_WITH_PEAK = "with a peak of"
_REQUEST_OUTCOMES = {Signal.ERRORS: " failed", Signal.REJECTIONS: " were rejected"}


def judge(series: Series, scope: Scope) -> Evidence | None:
    """Compare the window with its baseline. Return None if there are too few samples."""
    if not (shift := find_shift(series, scope.window)):
        return None
    moved = shift.abnormal and shift.during >= series.above
    return shift_fact(series, shift if moved else steady_levels(series, scope.window), scope)


def shift_fact(series: Series, shift: Shift, scope: Scope) -> Evidence:
    """Build the fact for a shift. A shift with no span means that the series stayed normal."""
    return Evidence(
        service=series.service,
        labels=dict(series.labels),
        signal=series.signal,
        subtype=series.subtype,
        measure=series.measure,
        statement=f"{series.measure} {describe_shift(series, shift, scope)}"
        + _describe_counts(series, shift, scope),
        before=rounded(shift.before),
        during=rounded(shift.during),
        unit=series.unit,
        abnormal=bool(shift.span),
        tentative=shift.tentative,
        typical=shift.typical,
        strength=round(shift.strength, 1),
        significance=_significance(series, shift),
        counts=shift.counts,
        onset=shift.span.start if shift.span else None,
        # A rate averages over the past, so its onset can be late but never early.
        blur=series.step if shift.span and series.smear == 1 else 0.0,
        ended=shift.ended,
        query=series.query,
        curve=curve_of(
            series, scope, shift.span and Span(shift.span.start, shift.ended or scope.end)
        ),
    )


def mark_recurring(fact: Evidence, recurrence: Recurrence | None) -> Evidence:
    """Note on `fact` that it has happened before. The diagnosis checks that the excuse fits."""
    if not (recurrence and fact.abnormal):
        return fact
    text = f"{fact.statement}, as it did {recurrence.when}"
    update: dict[str, object] = {"statement": text, "recurrences": recurrence.times}
    slowdown = (fact.during or 0) / (fact.before or 1) if fact.unit is Unit.SECONDS else 1
    if recurrence.is_routine and not recurrence.daily and slowdown >= thresholds.SEVERE_RISE_FACTOR:
        # Repeated outages can fall on the hour by chance, so this is not excused in full.
        update |= {"tentative": True, "excuse": Rule.RECURRING.value}
    elif recurrence.is_routine:
        update |= {"abnormal": False, "routine": True, "excuse": Rule.RECURRING.value}
    elif recurrence.unchecked and slowdown <= thresholds.MAX_WARM_UP_SLOWDOWN:
        # It may be a daily job, but there is no older data to confirm that.
        update |= {"tentative": True, "excuse": Rule.RECURRING.value}
    return fact.model_copy(update=update)


def undated_fact(series: Series, shift: Shift, scope: Scope, reason: str = "") -> Evidence:
    """Build the fact for a bad level with no onset. With no `reason`, cite the day before."""
    before, during = quantity(shift.before, series.unit), quantity(shift.during, series.unit)
    text = f"{series.measure} was near {during} in the window, "
    text += (reason or f"against {before} a day earlier") + _describe_counts(series, shift, scope)
    changes = {"statement": text, "onset": None, "significance": None}
    return shift_fact(series, shift, scope).model_copy(
        update=changes | ({"before": None} if reason else {})
    )


def stopped_fact(series: Series, what: str, last: float, scope: Scope, *, sure: bool) -> Evidence:
    """Build the fact for metrics or logs that stopped. Unless `sure`, it is tentative."""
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
        strength=thresholds.VANISHED_STRENGTH if sure else thresholds.DOUBTFUL,
        onset=last + series.step,
        query=series.query,
    )


def describe_shift(series: Series, shift: Shift, scope: Scope) -> str:
    """Describe a shift in words, such as 'rose from 1% to 9% at 12:00'."""
    # Round as the fact does, so that every line of a report gives the same figure.
    before, during = (quantity(rounded(x), series.unit) for x in (shift.before, shift.during))
    if not shift.span:
        return _describe_steady(series, shift, scope, before, during)
    text = f"{'rose' if shift.during > shift.before else 'fell'} from {before}"
    text += "" if is_under_a_minute(series, shift) else f" to {during}"
    text += f" in {shift.bursts} bursts from" if shift.bursts else " at"
    text += f" {scope.clock(shift.span.start)}"
    return f"{text}, until {scope.clock(shift.ended)}" if shift.ended else text


def is_far_from(before: float | None, during: float | None) -> bool:
    """Return whether a level more than doubled or halved, which is not staying near."""
    return bool(before and during and not 1 / 2 <= during / before <= 2)


def has_peak(fact: Evidence) -> bool:
    """Return whether a fact that passed no test tells of a spike."""
    return _WITH_PEAK in fact.statement


def is_under_a_minute(series: Series, shift: Shift) -> bool:
    """Return whether a shift had fewer events in all than its per-minute rate suggests."""
    counts = shift.counts if series.unit is Unit.PER_MINUTE else None
    return bool(counts and counts.count < round(shift.during))


def is_overdue(series: Series, moment: float, min_seconds: float = _LATE_SECONDS) -> bool:
    """Return whether a new sample was due by `moment`, allowing for a few late scrapes."""
    return bool(moment - series.times[-1] >= max(_LATE_STEPS * series.step, min_seconds))


def around_onset(onset: float, step: float, scope: Scope) -> tuple[Span, Span]:
    """Return a span around a coarsely dated onset to read in finer steps, and its window."""
    window = Span(onset - 2 * step, min(scope.end, onset + 2 * step))
    return Span(window.start - 3 * step, window.end), window


def _significance(series: Series, shift: Shift) -> float | None:
    """Score how certain a shift is. More independent samples on both sides raise the score."""
    if not shift.span:
        return None
    if shift.significance is not None:
        return round(shift.significance, 1)
    inside = shift.span.seconds / (series.step or 1) + 1
    samples = 1 / (1 / inside + 1 / shift.baseline_samples) / series.smear
    return round(shift.strength * math.sqrt(max(1.0, samples)), 1)


def _describe_counts(series: Series, shift: Shift, scope: Scope) -> str:
    if not (counts := shift.counts):
        return ""
    if series.unit is not Unit.RATIO:
        return f": {counts.count:,} in all" if counts.count else ""
    if series.subtype is Subtype.ROLLBACKS:
        return f": {counts.count:,} of {counted(counts.total or 0, 'transaction')}"
    text = f": {_describe_requests(counts)}{_REQUEST_OUTCOMES.get(series.signal, '')}"
    if shift.ended and (events := EventCounts.of(series)):
        whole = events.counted(series.times >= scope.start)
        brief = (whole.total or 0) >= 2 * (counts.total or 0)
        text += f" ({whole.count:,} of {whole.total:,} in the whole window)" if brief else ""
    return text


def _describe_requests(counts: Counts) -> str:
    return f"{counts.count:,} of {counted(counts.total or 0, 'request')}"


def _describe_steady(series: Series, shift: Shift, scope: Scope, before: str, during: str) -> str:
    """Describe a normal series, with any spike, fall or early end that its median would hide."""
    if shift.trough is not None:
        return f"did not rise: it went from {before} to {quantity(shift.trough, series.unit)}"
    if shift.peak is not None:
        return f"was mostly near {during}, {_WITH_PEAK} {quantity(shift.peak, series.unit)}"
    text = f"stayed at {during}" if before == during else f"stayed near {during} (was {before})"
    if is_far_from(shift.before, shift.during) or (
        shift.counts and shift.during > 2 * shift.before
    ):
        text = f"was {during} (against {before} before)"
    last = float(series.times[-1])
    return f"{text} until {scope.clock(last)}" if is_overdue(series, scope.end) else text


def rules_out_healthy(fact: Evidence, assignment: Assignment) -> bool:
    """Return whether this fact alone rules out `healthy`."""
    scope = assignment.scope
    decides = fact.service in scope.services or not scope.confined
    hurts_users = fact.signal in (Signal.LATENCY, Signal.ERRORS, Signal.CRASH)
    lasts = not fact.ended or (
        not fact.recurrences
        and is_too_long_to_excuse(Span(fact.onset or fact.ended, fact.ended), scope)
    )
    sure = fact.significance is None or fact.significance >= _CERTAIN_SIGNIFICANCE
    firm = fact.abnormal and not fact.tentative and fact.strength >= _CERTAIN_STRENGTH and sure
    has_defaults = assignment.tolerances.of(fact.service) == Tolerance()
    return decides and hurts_users and lasts and firm and has_defaults


def is_too_long_to_excuse(ended: Span, scope: Scope) -> bool:
    """Return whether trouble that has ended was too long to excuse, and at the time asked about."""
    is_asked_about = not scope.moment or ended.start <= scope.moment <= ended.end
    return is_asked_about and ended.within(scope.window).seconds > thresholds.BURST_SECONDS
