"""Checks a change against earlier hours and days. One match is a coincidence, and two a routine."""

from collections.abc import Iterator, Mapping, Sequence

from opsagent.agents.metrics.history import Lookback
from opsagent.agents.metrics.readings import Reading
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.thresholds import JOB_JITTER_SECONDS, MIN_RECURRENCES, SAME_LEVEL
from opsagent.analysis.trend import Recurrence, repeats
from opsagent.domain.signals import Series, Signal, median
from opsagent.util.units import HOUR, Span

_FURTHER_DAYS = (2, 7)  # the second is for what skips weekends
_HOURS = 4
_MAX_HOURLY_JOB_SECONDS = HOUR / 3


def recurrences(
    readings: Sequence[Reading], yesterday: Mapping[object, Series], history: Lookback
) -> dict[Series, Recurrence]:
    """Further back is asked only about what has matched once."""
    scope = history.scope
    # Failing every night is still failing.
    moved = [
        r for r in readings if r.shift.span and r.series.signal not in (Signal.ERRORS, Signal.CRASH)
    ]
    hours = {series: _hourly(Reading(series, shift), series) for series, shift in moved}
    days = {
        series: int(bool(twin and repeats(shift, twin, scope.days_earlier(1))))
        for series, shift in moved
        for twin in [yesterday.get(series.identity)]
    }
    checked: set[Series] = set()

    def open_questions() -> list[Reading]:
        return [one for one in moved if hours[one.series] + days[one.series] < MIN_RECURRENCES]

    # A job moves several signals, of which a noisy one may have missed its match.
    jobs = {series.service for series, _ in moved if hours[series] or days[series]}
    if unsure := [
        r for r in open_questions() if r.series.service in jobs and _may_be_a_job(r.shift)
    ]:
        span = Span(scope.start - _HOURS * HOUR - JOB_JITTER_SECONDS, scope.end)
        longer = history.over(span, [one.series for one in unsure])
        for one in (one for one in unsure if one.series.identity in longer):
            hours[one.series] = max(hours[one.series], _hourly(one, longer[one.series.identity]))
    for back in _FURTHER_DAYS:
        if unsure := [one for one in open_questions() if days[one.series]]:
            offset = scope.days_earlier(back)
            twins = history.over(scope.with_baseline.shifted(offset), [r.series for r in unsure])
            for series, shift in (one for one in unsure if one.series.identity in twins):
                checked.add(series)
                days[series] += repeats(shift, twins[series.identity], offset)
    return dict(_ends_of_surges(moved, yesterday, history)) | {
        series: Recurrence.of(hours[series], days[series], unchecked=series not in checked)
        for series, _ in moved
        if hours[series] or days[series]
    }


def _ends_of_surges(
    moved: Sequence[Reading], yesterday: Mapping[object, Series], history: Lookback
) -> Iterator[tuple[Series, Recurrence]]:
    """With no day before, traffic that fell to its level of some hours ago is only a doubt."""
    falls = [
        (series, shift)
        for series, shift in moved
        if series.signal is Signal.TRAFFIC and 0 < shift.during < shift.before
        if series.identity not in yesterday
    ]
    start = history.scope.baseline_start
    span = Span(start - _HOURS * HOUR, start)
    earlier = history.over(span, [series for series, _ in falls]) if falls else {}
    for series, shift in (one for one in falls if one[0].identity in earlier):
        if 0 < median(earlier[series.identity].values) <= SAME_LEVEL * shift.during:
            yield series, Recurrence(1, "some hours earlier", unchecked=True)


def _may_be_a_job(shift: Shift) -> bool:
    """A longer change would overlap itself an hour earlier."""
    return bool(shift.span and shift.span.seconds <= _MAX_HOURLY_JOB_SECONDS)


def _hourly(reading: Reading, past: Series) -> int:
    """In how many of the hours before it the same happened."""
    shift = reading.shift
    if not _may_be_a_job(shift):
        return 0
    return sum(repeats(shift, past, -back * HOUR) for back in range(1, _HOURS + 1))
