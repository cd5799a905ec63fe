"""Reduces a service's many series to one reading for each signal and episode."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, find_shifts, shift_during, steady_levels
from opsagent.analysis.counts import EventCounts, find_excesses
from opsagent.analysis.limits import find_traffic_stop, weigh_by_requests
from opsagent.domain.diagnosis import Tolerance
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.util.units import MINUTE, Span, Unit

_COUNTED_SIGNALS = (Signal.ERRORS, Signal.REJECTIONS)
_PER_REQUEST_SIGNALS = (*_COUNTED_SIGNALS, Signal.LATENCY, Signal.CLIENT_LATENCY, Signal.TRAFFIC)
_MAX_YOUNG_DATA_SECONDS = 5 * MINUTE  # see `read_since`


class Reading(NamedTuple):
    series: Series  # a separate object for each reading, so that it can be a key
    shift: Shift


def prepare_series(all_series: list[Series], tolerance: Tolerance) -> list[Series]:
    """Add request counts and tolerances to one service's series, and drop the empty ones."""
    traffic, prepared = traffic_of(all_series), []
    for series in all_series:
        if series.subtype is Subtype.PROBE:
            pass  # its checks are not the service's requests
        elif series.signal is Signal.LATENCY and series.unit is Unit.SECONDS:
            # Some exporters write a latency of zero for a step with no requests.
            series = replace(series.at(series.values > 0), tolerance=tolerance.slowdown)
        elif series.signal in _COUNTED_SIGNALS and series.unit is Unit.RATIO:
            error_rate = tolerance.error_rate if series.signal is Signal.ERRORS else None
            series = replace(_with_requests(series, traffic), tolerance=error_rate)
        elif (series.signal, series.unit) == (Signal.ERRORS, Unit.UNKNOWN):
            series = replace(series, tolerance=tolerance.error_rate)  # it may be a share
        elif series.signal is Signal.ERRORS:
            series = _with_leading_zeros(series, max(all_series, key=lambda s: len(s.times)))
        prepared += [series] if len(series.times) else []
    return prepared


def read_service(all_series: list[Series], scope: Scope) -> list[Reading]:
    """Return one reading for each of a service's signals, or for each measure that moved."""
    traffic = traffic_of(all_series)
    groups: defaultdict[Signal, defaultdict[tuple[Unit, Subtype | None], list[Reading]]]
    groups = defaultdict(lambda: defaultdict(list))
    for series in all_series:
        for number, shift in enumerate(shifts_of(series, scope.window)):
            if shift.counts and shift.counts.total == 0 and not shift.during:
                continue  # with no request, a rate of zero is no measurement
            reading = Reading(replace(series) if number else series, shift)
            groups[series.signal][series.unit, series.subtype].append(reading)
    readings = []
    for signal, by_unit in groups.items():
        requests = traffic if signal in _PER_REQUEST_SIGNALS else None
        moved = [r for group in by_unit.values() for r in _per_episode(group, requests, scope)]
        if (
            signal is Signal.TRAFFIC
            and traffic
            and (stopped := find_traffic_stop(traffic, scope.window))
        ):
            clearer = [reading for reading in moved if reading.shift.strength > stopped.strength]
            moved = clearer or [Reading(traffic, stopped)]
        first_group = next(iter(by_unit.values()))
        readings += moved or [_normal_reading(max(first_group, key=_display_priority), scope)]
    return readings


def read_since(oldest: float, all_series: list[Series], scope: Scope) -> list[Reading]:
    """Like `read_service`, but allow for data that began only minutes ago, at `oldest`.

    A change must last longer to count in a longer window, which it cannot yet do in young data. So
    an ongoing change is judged over only the time that the data covers.
    """
    usual = read_service(all_series, scope)
    if oldest <= max(scope.start, scope.end - _MAX_YOUNG_DATA_SECONDS):
        return usual
    young = read_service(all_series, scope.model_copy(update={"start": oldest}))
    ended = {series.signal for series, shift in young if shift.ended}
    ongoing = {series.signal for series, shift in young if shift.abnormal} - ended
    return [
        *(reading for reading in usual if reading.series.signal not in ongoing),
        *(reading for reading in young if reading.series.signal in ongoing),
    ]


def shifts_of(series: Series, window: Span) -> list[Shift]:
    """Find a series' shifts, from its event counts if it has any, or else from its values."""
    if series.signal in _COUNTED_SIGNALS and (events := EventCounts.of(series)):
        shifts = find_excesses(events, window)
    else:
        shifts = find_shifts(series, window)
    harmful = [shift for shift in shifts if shift.during >= series.above]
    return harmful or [steady_levels(series, window) for _ in shifts[:1]]


def is_request_rate(series: Series) -> bool:
    return (series.signal, series.unit) == (Signal.TRAFFIC, Unit.PER_SECOND)


def traffic_of(all_series: list[Series]) -> Series | None:
    """Return the busiest request rate among one service's series."""
    return max(filter(is_request_rate, all_series), key=lambda s: s.values.mean(), default=None)


def _with_requests(series: Series, traffic: Series | None) -> Series:
    if series.requests is not None or not traffic:
        return series
    requests = np.maximum(np.interp(series.times, traffic.times, traffic.values), 0)
    # Failed requests may be missing from the traffic, for example if none completes.
    requests[(requests == 0) & (series.values > 0)] = max(0.0, traffic.values.mean())
    return replace(series, requests=requests)


def _with_leading_zeros(failures: Series, longest: Series) -> Series:
    """Pad a failure counter with zeros, since it does not exist until the first failure."""
    if failures.unit not in (Unit.PER_SECOND, Unit.PER_MINUTE) or not len(failures.times):
        return failures
    step = failures.step or longest.step
    earlier = np.arange(failures.times[0] - step, longest.times[0], -step)[::-1] if step else ()
    if not thresholds.MIN_BASELINE_SAMPLES < len(earlier) <= 2 * len(longest.times):
        return failures
    times = np.concatenate([earlier, failures.times])
    return replace(failures, times=times, values=np.pad(failures.values, (len(earlier), 0)))


def _normal_reading(reading: Reading, scope: Scope) -> Reading:
    series, shift = reading
    if shift.counts and not shift.span:
        return reading
    usual = steady_levels(series, scope.window)
    # Without counts, report even a single sample in which many requests failed.
    failed = series.signal is Signal.ERRORS and series.unit is Unit.RATIO and not shift.counts
    if failed and usual.peak and usual.peak >= thresholds.HIGH_ERROR_RATE:
        inside = series.times >= scope.start
        if series.values[~inside].max(initial=0) < thresholds.SAME_BURST * usual.peak:
            time = float(series.times[inside][series.values[inside].argmax()])
            ended = time + series.step if time < series.times[-1] else None
            spike = Shift(usual.before, usual.peak, thresholds.DOUBTFUL, Span(time, time), ended)
            return Reading(series, replace(spike, tentative=True))
    return Reading(series, usual)


def _display_priority(reading: Reading) -> tuple[bool, int]:
    counts = reading.shift.counts
    return reading.series.quantile == 0.99, counts.count if counts else 0


def _per_episode(group: list[Reading], traffic: Series | None, scope: Scope) -> list[Reading]:
    """Return the strongest reading of each episode, the latest first."""
    views = list({series.identity: series for series, _ in group}.values())
    weighed = partial(weigh_by_requests, traffic=traffic, alone=len(views) == 1)
    remaining = [Reading(series, weighed(shift, series)) for series, shift in group if shift.span]
    episodes: list[Reading] = []
    while remaining:
        series, shift = strongest = max(remaining, key=lambda reading: reading.shift.strength)
        assert shift.span
        near = Span(shift.span.start - series.step, shift.span.end + series.step)
        remaining = [r for r in remaining if r.shift.span and not r.shift.span.overlaps(near)]
        if series.unit is Unit.SECONDS and not (shift.bursts or shift.tentative):
            # Combine the percentiles, so that a noisy tail alone counts for less.
            votes = [
                Reading(view, weighed(vote, view))
                for view in views
                if (vote := shift_during(view, scope.window, shift))
            ]
            strongest = _combine_percentiles(strongest, votes)
        if strongest.shift.abnormal:
            episodes.append(strongest)
    episodes.sort(key=lambda reading: -reading.shift.span.end if reading.shift.span else 0)
    return [Reading(replace(s) if index else s, shift) for index, (s, shift) in enumerate(episodes)]


def _combine_percentiles(strongest: Reading, votes: list[Reading]) -> Reading:
    mean = sum(vote.shift.strength for vote in votes) / len(votes)
    shown = next((v for v in votes if v.series.quantile == 0.99 and v.shift.abnormal), strongest)
    medians = [vote.shift.abnormal for vote in votes if vote.series.quantile == 0.5]
    strength = (strongest.shift.strength + mean) / 2
    typical = any(medians) if medians else None
    return Reading(shown.series, replace(shown.shift, strength=strength, typical=typical))
