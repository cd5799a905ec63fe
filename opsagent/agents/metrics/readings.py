"""Boils a service's many series down to one reading for each signal and episode."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, find_shifts, shift_over, steady
from opsagent.analysis.counts import Events, find_excesses
from opsagent.analysis.limits import stoppage, weighed_by_requests
from opsagent.domain.diagnosis import Tolerance
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal
from opsagent.util.units import MINUTE, Span, Unit

_COUNTED = (Signal.ERRORS, Signal.REJECTIONS)
_PER_REQUEST = (*_COUNTED, Signal.LATENCY, Signal.CLIENT_LATENCY, Signal.TRAFFIC)
_YOUNG = 5 * MINUTE  # older data is held to the same length of change as any window


class Reading(NamedTuple):
    series: Series  # each reading has an object of its own, by which it can be looked up
    shift: Shift


def prepared(own: list[Series], tolerance: Tolerance) -> list[Series]:
    """One service's series, each with what the others and the settings say about it."""
    traffic, found = traffic_of(own), []
    for series in own:
        if series.signal is Signal.LATENCY and series.unit is Unit.SECONDS:
            # Some exporters write a latency of zero for a step with no requests.
            series = replace(series.at(series.values > 0), tolerance=tolerance.slowdown)
        elif series.signal in _COUNTED and series.unit is Unit.RATIO:
            error_rate = tolerance.error_rate if series.signal is Signal.ERRORS else None
            series = replace(_with_requests(series, traffic), tolerance=error_rate)
        elif (series.signal, series.unit) == (Signal.ERRORS, Unit.UNKNOWN):
            series = replace(series, tolerance=tolerance.error_rate)  # it may be a share
        elif series.signal is Signal.ERRORS:
            series = _with_leading_zeros(series, max(own, key=lambda one: len(one.times)))
        found += [series] if len(series.times) else []
    return found


def _with_requests(series: Series, traffic: Series | None) -> Series:
    if series.requests is not None or not traffic:
        return series
    requests = np.maximum(np.interp(series.times, traffic.times, traffic.values), 0)
    # Requests that fail may be missing from the traffic, as where none completes.
    requests[(requests == 0) & (series.values > 0)] = max(0.0, traffic.values.mean())
    return replace(series, requests=requests)


def _with_leading_zeros(failures: Series, longest: Series) -> Series:
    """A counter of failures does not exist until the first one."""
    if failures.unit not in (Unit.PER_SECOND, Unit.PER_MINUTE) or not len(failures.times):
        return failures
    step = failures.step or longest.step
    earlier = np.arange(failures.times[0] - step, longest.times[0], -step)[::-1] if step else ()
    if not thresholds.MIN_BASELINE < len(earlier) <= 2 * len(longest.times):
        return failures
    times = np.concatenate([earlier, failures.times])
    return replace(failures, times=times, values=np.pad(failures.values, (len(earlier), 0)))


def shifts_of(series: Series, window: Span) -> list[Shift]:
    """By its counts where it has any, and else by its shape."""
    if series.signal in _COUNTED and (events := Events.of(series)):
        shifts = find_excesses(events, window)
    else:
        shifts = find_shifts(series, window)
    harmful = [shift for shift in shifts if shift.during >= series.above]
    return harmful or [steady(series, window) for _ in shifts[:1]]


def read(own: list[Series], scope: Scope) -> list[Reading]:
    """One reading for each signal of a service, or for each unit and episode that moved."""
    traffic = traffic_of(own)
    groups: defaultdict[Signal, defaultdict[Unit, list[Reading]]]
    groups = defaultdict(lambda: defaultdict(list))
    for series in own:
        for number, shift in enumerate(shifts_of(series, scope.window)):
            if shift.counts and shift.counts.total == 0 and not shift.during:
                continue  # with no request, a rate of zero is no measurement
            reading = Reading(replace(series) if number else series, shift)
            groups[series.signal][series.unit].append(reading)
    readings = []
    for signal, by_unit in groups.items():
        requests = traffic if signal in _PER_REQUEST else None
        moved = [one for group in by_unit.values() for one in _pooled(group, requests, scope)]
        if signal is Signal.TRAFFIC and traffic and (stopped := stoppage(traffic, scope.window)):
            clearer = [one for one in moved if one.shift.strength > stopped.strength]
            moved = clearer or [Reading(traffic, stopped)]
        readings += moved or [_normal(max(next(iter(by_unit.values())), key=_is_headline), scope)]
    return readings


def _normal(reading: Reading, scope: Scope) -> Reading:
    series, shift = reading
    if shift.counts and not shift.span:
        return reading
    usual = steady(series, scope.window)
    # With no counts, even one sample in which many requests failed cannot be passed over.
    failed = series.signal is Signal.ERRORS and series.unit is Unit.RATIO and not shift.counts
    if failed and usual.peak and usual.peak >= thresholds.MANY_FAIL:
        inside = series.times >= scope.start
        if series.values[~inside].max(initial=0) < thresholds.SAME_BURST * usual.peak:
            time = float(series.times[inside][series.values[inside].argmax()])
            ended = time + series.step if time < series.times[-1] else None
            spike = Shift(usual.before, usual.peak, thresholds.DOUBTFUL, Span(time, time), ended)
            return Reading(series, replace(spike, tentative=True))
    return Reading(series, usual)


def read_since(oldest: float, own: list[Series], scope: Scope) -> list[Reading]:
    """A change must last longer in a longer window, which in data a minute old it cannot yet.

    So one that goes on is judged over the time that the data covers. One that is over is not.
    """
    usual = read(own, scope)
    if oldest <= max(scope.start, scope.end - _YOUNG):
        return usual
    young = read(own, scope.model_copy(update={"start": oldest}))
    over = {series.signal for series, shift in young if shift.ended}
    going_on = {series.signal for series, shift in young if shift.abnormal} - over
    return [
        *(one for one in usual if one.series.signal not in going_on),
        *(one for one in young if one.series.signal in going_on),
    ]


def _is_headline(reading: Reading) -> tuple[bool, int]:
    counts = reading.shift.counts
    return reading.series.quantile == 0.99, counts.count if counts else 0


def _pooled(group: list[Reading], traffic: Series | None, scope: Scope) -> list[Reading]:
    """The strongest view of each episode, the latest first."""
    views = list({series.identity: series for series, _ in group}.values())
    weighed = partial(weighed_by_requests, traffic=traffic, alone=len(views) == 1)
    left = [Reading(series, weighed(shift, series)) for series, shift in group if shift.span]
    found: list[Reading] = []
    while left:
        series, shift = strongest = max(left, key=lambda reading: reading.shift.strength)
        assert shift.span
        near = Span(shift.span.start - series.step, shift.span.end + series.step)
        left = [one for one in left if one.shift.span and not one.shift.span.overlaps(near)]
        if series.unit is Unit.SECONDS and not (shift.bursts or shift.tentative):
            # Percentiles of one latency vote together, so that a jumpy tail alone counts for less.
            votes = [
                Reading(view, weighed(vote, view))
                for view in views
                if (vote := shift_over(view, scope.window, shift))
            ]
            strongest = _by_votes(strongest, votes)
        if strongest.shift.abnormal:
            found.append(strongest)
    found.sort(key=lambda one: -one.shift.span.end if one.shift.span else 0)
    return [Reading(replace(s) if n else s, shift) for n, (s, shift) in enumerate(found)]


def _by_votes(strongest: Reading, votes: list[Reading]) -> Reading:
    mean = sum(vote.shift.strength for vote in votes) / len(votes)
    shown = next((v for v in votes if v.series.quantile == 0.99 and v.shift.abnormal), strongest)
    medians = [vote.shift.abnormal for vote in votes if vote.series.quantile == 0.5]
    strength = (strongest.shift.strength + mean) / 2
    typical = any(medians) if medians else None
    return Reading(shown.series, replace(shown.shift, strength=strength, typical=typical))


def is_request_rate(series: Series) -> bool:
    return (series.signal, series.unit) == (Signal.TRAFFIC, Unit.PER_SECOND)


def traffic_of(own: list[Series]) -> Series | None:
    return max(filter(is_request_rate, own), key=lambda one: one.values.mean(), default=None)
