"""Checks that need no change point: fixed limits, too few requests, and traffic that stops."""

import math
from dataclasses import replace

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.counts import EventCounts, supported_strength
from opsagent.analysis.thresholds import DOUBTFUL, FULL_BASELINE_SAMPLES
from opsagent.domain.signals import Series, Signal, median
from opsagent.util.units import Span, Unit

_INCIDENT_STRENGTH = 3 * DOUBTFUL
_MIN_MISSING_REQUESTS, _MIN_STOPPED_SECONDS, _MAX_STOPPED_STRENGTH = 20, 60, 20.0


def find_limit_breach(
    series: Series, window: Span, *, new: bool = False, asked: bool = False
) -> Shift | None:
    """Return a shift if the level in the window is bad whatever the baseline.

    The limits are stricter for a `new` service, which has no baseline, and for one `asked` about.
    """
    inside = series.times >= window.start
    if not inside.any():
        return None
    times, level = series.times[inside], median(series.values[inside])
    span = Span(float(times[0]), float(times[-1]))
    if series.unit is Unit.RATIO and series.signal in (Signal.ERRORS, Signal.REJECTIONS):
        return _error_rate_breach(series, inside, span, new, asked)
    if (series.signal, series.unit) == (Signal.ERRORS, Unit.UNKNOWN):
        # The value may be a ratio, a percentage or a count, so it is at most a doubt.
        whole = 1 if series.values.max() <= 1 else 100
        strength = DOUBTFUL * (level / whole >= _doubtful_error_rate(series, new, asked))
        return Shift(level, level, strength, span, tentative=True) if strength else None
    if series.signal is Signal.CRASH and series.above:
        strength = _INCIDENT_STRENGTH * (level >= series.above)
    elif series.signal is Signal.LOCKS and series.above and not series.subtype:
        strength = DOUBTFUL * (level >= series.above)  # sessions have waited all along
    elif series.unit is Unit.RATIO and series.signal in (Signal.CONNECTION_POOL, Signal.DISK):
        strength = DOUBTFUL * (level >= thresholds.NEARLY_FULL)
    else:
        is_latency = (series.signal, series.unit) == (Signal.LATENCY, Unit.SECONDS)
        limit = thresholds.SLOW_SECONDS if new else thresholds.VERY_SLOW_SECONDS
        strength = DOUBTFUL * ((new or asked) and is_latency and level >= limit)
    return Shift(level, level, strength, span) if strength else None


def weigh_by_requests(
    shift: Shift, series: Series, traffic: Series | None, *, alone: bool = True
) -> Shift:
    """Weaken a shift that is based on few requests.

    `alone` means that no other percentile shows how many of the requests were slow.
    """
    if not (shift.span and traffic) or shift.counts:
        return shift
    inside = (traffic.times >= shift.span.start) & (traffic.times <= shift.span.end)
    # A stuck service completes no requests, so use its usual traffic if that is higher.
    rate = max(0.0, traffic.values[inside].mean() if inside.any() else 0, traffic.values.mean())
    seconds = shift.span.seconds + traffic.step
    requests, harmed = rate * seconds, math.inf
    if series.signal in (Signal.ERRORS, Signal.REJECTIONS) and series.unit is Unit.RATIO:
        harmed = requests * shift.during
    elif series.quantile:
        # Where a step has few requests, its p99 is the slowest one.
        slowest = min(requests, seconds / (series.step * series.smear))
        harmed = max(slowest, requests * (1 - series.quantile))
        if alone:  # the true number is between those and all requests
            harmed = math.sqrt(harmed * requests)
    share = math.sqrt(min(1, requests / thresholds.MIN_REQUESTS))
    share *= min(1, harmed / thresholds.MIN_SLOW_REQUESTS)
    return replace(shift, strength=shift.strength * share)


def find_traffic_stop(traffic: Series, window: Span) -> Shift | None:
    """Find where requests stopped. On a quiet service, the fall is too small for a change point."""
    times, values = traffic.times, traffic.values
    if (
        len(values) <= FULL_BASELINE_SAMPLES
        or (usual := median(values[:FULL_BASELINE_SAMPLES])) <= 0
    ):
        return None
    idle = values <= thresholds.TRAFFIC_STOPPED * usual
    start = stop = int(idle.argmax())
    # Traffic that also paused before the window is only bursty.
    if not idle.any() or start < FULL_BASELINE_SAMPLES or times[start] < window.start:
        return None
    while stop < len(idle) and idle[stop]:
        stop += 1
    seconds = (stop - start) * traffic.step
    missing = median(values[:start]) * seconds
    if stop - start < 2 or seconds < _MIN_STOPPED_SECONDS or missing < _MIN_MISSING_REQUESTS:
        return None
    return Shift(
        before=median(values[:start]),
        during=median(values[start:stop]),
        strength=min(_MAX_STOPPED_STRENGTH, 2 * math.sqrt(missing)),
        span=Span(float(times[start]), float(times[stop - 1])),
        ended=float(times[stop]) if len(times) - stop >= 2 else None,
        significance=missing,
    )


def _error_rate_breach(
    series: Series, inside: np.ndarray, span: Span, new: bool, asked: bool
) -> Shift | None:
    events = EventCounts.of(series)
    level = events.rate(inside) if events else float(series.values[inside].mean())
    if series.signal is Signal.REJECTIONS:  # some services answer most requests with a 404
        doubt_rate, incident_rate = (
            thresholds.INCIDENT_ERROR_RATE,
            thresholds.INCIDENT_ERROR_RATE if new else math.inf,
        )
    else:
        doubt_rate = _doubtful_error_rate(series, new, asked)
        incident_rate = series.tolerance or (
            thresholds.HIGH_ERROR_RATE if new else thresholds.INCIDENT_ERROR_RATE
        )
    strength = _INCIDENT_STRENGTH if level >= incident_rate else DOUBTFUL * (level >= doubt_rate)
    counts = events.counted(inside) if events else None
    strength = min(strength, supported_strength(counts.count)) if counts else strength
    return Shift(level, level, strength, span, counts=counts) if strength else None


def _doubtful_error_rate(errors: Series, new: bool, asked: bool) -> float:
    """Return the steady error rate that rules out `healthy`."""
    if errors.tolerance:
        return errors.tolerance
    if new:
        return thresholds.ERROR_RATE
    return thresholds.DOUBT_ERROR_RATE if asked else thresholds.HIGH_ERROR_RATE
