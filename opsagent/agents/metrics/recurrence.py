"""Checks a change against earlier hours and days. One match is a coincidence, and two a routine."""

from collections.abc import Mapping, Sequence

from opsagent.agents.metrics.history import History
from opsagent.agents.metrics.readings import Reading
from opsagent.analysis.recurrence import Recurrence, repeats
from opsagent.analysis.thresholds import JOB_JITTER_SECONDS, MIN_RECURRENCES
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.time import HOUR, Span

_FURTHER_DAYS = (2, 7)  # the second is for what skips weekends
_LONGEST_HOURLY_JOB = HOUR / 3


def recurrences(
    readings: Sequence[Reading], yesterday: Mapping[object, Series], history: History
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

    def open_questions(matches: dict[Series, int]) -> list[Reading]:
        unsure = (one for one in moved if hours[one.series] + days[one.series] < MIN_RECURRENCES)
        return [one for one in unsure if matches[one.series]]

    if unsure := open_questions(hours):
        span = Span(scope.baseline_start - HOUR - JOB_JITTER_SECONDS, scope.end)
        longer = history.over(span, [one.series for one in unsure])
        for one in (one for one in unsure if one.series.identity in longer):
            hours[one.series] = max(1, _hourly(one, longer[one.series.identity]))
    for back in _FURTHER_DAYS:
        if unsure := open_questions(days):
            offset = scope.days_earlier(back)
            twins = history.over(scope.with_baseline.shifted(offset), [r.series for r in unsure])
            for series, shift in (one for one in unsure if one.series.identity in twins):
                checked.add(series)
                days[series] += repeats(shift, twins[series.identity], offset)
    return {
        series: Recurrence.of(hours[series], days[series], unchecked=series not in checked)
        for series, _ in moved
        if hours[series] or days[series]
    }


def _hourly(reading: Reading, past: Series) -> int:
    """In how many of the two hours before it the same happened."""
    shift = reading.shift
    if not shift.span or shift.span.seconds > _LONGEST_HOURLY_JOB or shift.bursts:
        return 0
    return sum(repeats(shift, past, -back * HOUR) for back in (1, 2))
