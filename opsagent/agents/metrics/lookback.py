"""Reads data from before the baseline, to find older onsets, slow growth and recurring changes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opsagent.agents.base import attempt
from opsagent.agents.evidence import COARSE_STEP, shift_fact
from opsagent.agents.metrics.readings import Reading
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.thresholds import (
    ABNORMAL,
    DOUBTFUL,
    JOB_JITTER_SECONDS,
    MIN_RECURRENCES,
    SAME_LEVEL,
)
from opsagent.analysis.trend import (
    Recurrence,
    Trend,
    find_level_onset,
    find_trend,
    find_trend_across_restarts,
    happened_before,
    split_at_drops,
)
from opsagent.diagnosis.causes import is_oom_kill
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Growth
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, SYMPTOMS, Series, Signal, Subtype, median
from opsagent.sources.protocols import MetricSource
from opsagent.util.units import DAY, HOUR, MINUTE, Span, Unit, duration, quantity

# Seconds to look back from the baseline. Under a week, so that a weekday still names one day.
_LOOKBACK_SECONDS = (6 * HOUR, 30 * HOUR, 5 * DAY)
_MAX_LOOKBACK_SERIES = 8
# With no day before, a latency must be noticeable and about three times its level of hours ago.
_SLOW_SECONDS, _MIN_SLOW_STRENGTH = 0.5, 11

_CAPACITY_SIGNALS = (Signal.MEMORY, Signal.DISK, Signal.CONNECTION_POOL)
_GROWTH_SIGNALS = (*_CAPACITY_SIGNALS, Signal.QUEUE_LAG, Signal.LATENCY)
_MIN_TREND_SECONDS = 45 * MINUTE  # over less time, a process may just be warming up
# Most heaps and disks grow a little. A share of a limit is judged by the time left instead.
_MIN_GROWTH_SHARE = 0.15
# As in common alert rules, a mostly used capacity pages if full in 4 hours, and warns if in a day.
_MOSTLY_USED, _PAGING_SECONDS, _WARNING_SECONDS = 0.6, 4 * HOUR, DAY
_PAGING_STRENGTH, _WARNING_STRENGTH = 6 * DOUBTFUL, 2 * DOUBTFUL
_SAME_HEIGHT, _SAME_RISE = 0.9, 0.5  # shares of today's trend that an earlier one must reach

_FURTHER_DAYS = (2, 7)  # a week back catches jobs that skip weekends
_HOURS_BACK = 4
_MAX_HOURLY_JOB_SECONDS = HOUR / 3


@dataclass(frozen=True)
class Lookback:
    """Fetches earlier data for series that the sweep already has."""

    source: MetricSource
    scope: Scope
    context: Context

    def fetch(self, span: Span, like: Sequence[Series]) -> dict[object, Series]:
        """Fetch these series over `span`, by identity. A failure does not degrade the report."""
        context = replace(self.context, optional=True)
        fetched = attempt(
            "look further back", lambda c: self.source.overview(span, c, like), context
        )
        return {series.identity: series for series in fetched or ()}

    def extend(self, wanted: list[Series]) -> Iterator[tuple[Series, Series]]:
        """Yield each series with ever more history, until the caller removes it from `wanted`."""
        for seconds in _LOOKBACK_SECONDS if self.scope.baseline_start < self.scope.start else ():
            if not wanted:
                return
            span = Span(self.scope.baseline_start - seconds, self.scope.end)
            fetched = self.fetch(span, wanted)
            for series in wanted[:]:
                longer = fetched.get(series.identity)
                if longer and longer.times[0] <= series.times[0] < longer.times[-1]:
                    yield series, longer
                exhausted = not longer or longer.times[0] > span.start + seconds / 10
                if exhausted and series in wanted:
                    wanted.remove(series)


def with_old_onsets(
    facts: dict[Series, Evidence], lookback: Lookback, has_yesterday: bool
) -> dict[Series, Evidence]:
    """Date the facts that were abnormal all along, or say how far back no start was found."""
    scope = lookback.scope
    undated = [s for s, fact in facts.items() if fact.abnormal and not (fact.onset or fact.growth)]
    undated.sort(key=lambda series: (series.service not in scope.services, -facts[series].strength))
    unproven = [] if has_yesterday else _slow_latencies(facts, scope)
    wanted, starts, seen_from = (undated or unproven)[:_MAX_LOOKBACK_SERIES], {}, {}
    for series, longer in lookback.extend(wanted):
        seen_from[series] = float(longer.times[0])
        shift = find_level_onset(longer, facts[series].during or 0)
        if shift and (series in undated or shift.strength >= _MIN_SLOW_STRENGTH):
            starts[series] = shift, longer.step
            wanted.remove(series)
    shifts = {series: shift for series, (shift, _) in starts.items()}
    if starts:
        shifts |= _refine_old_onset(facts, *next(iter(starts.values())), shifts, lookback)
    better = {series: shift_fact(series, shift, scope) for series, shift in shifts.items()}
    for series in (series for series in undated if series not in better):
        since = min(seen_from.get(series, scope.end), float(series.times[0]))
        text = f"{facts[series].statement}, with no start found back to {scope.clock(since)}"
        better[series] = facts[series].model_copy(update={"statement": text})
    return facts | better


def with_growth(
    facts: dict[Series, Evidence], measured: list[Series], lookback: Lookback
) -> dict[Series, Evidence]:
    """Add facts for leaks, filling disks and other slow growth."""
    scope = lookback.scope
    deaths = [fact for fact in facts.values() if fact.signal is Signal.CRASH or is_oom_kill(fact)]
    killed = {fact.service for fact in deaths if fact.abnormal}
    # Without a restart metric, a restart shows as errors and a sudden drop in memory.
    failing = {f.service for f in facts.values() if f.abnormal and f.signal is Signal.ERRORS}
    memories = (s for s in measured if s.service in failing and s.signal is Signal.MEMORY)
    restarted = killed | {
        s.service for s in memories if split_at_drops(s)[-1].times[0] > scope.start
    }
    trends = _growth_candidates(measured, restarted, scope)
    _drop_daily_trends(trends, facts, restarted, lookback)
    wanted = [series for series, trend in trends.items() if not trend.dated]
    for series, longer in lookback.extend(wanted):
        if _is_sawtooth(longer, trends[series]) and series.service not in restarted:
            del trends[series]
        elif whole := _find_trend(longer, restarted, scope) or _trend_since_last_drop(longer):
            trends[series] = whole
            if not whole.dated:
                continue
        wanted.remove(series)
    grown = {
        series: fact
        for series, trend in trends.items()
        if (fact := _growth_fact(series, trend, facts.get(series), series.service in killed, scope))
    }
    replaced = {(series.service, series.signal) for series in grown}
    kept = {s: f for s, f in facts.items() if f.abnormal or (s.service, s.signal) not in replaced}
    return kept | grown


def is_running_out(series: Series) -> bool:
    """Return whether a capacity, such as a disk, will be full within a day at its current rate."""
    trend = find_trend(series) if _is_capacity(series) else None
    return bool(trend and _time_left(series, trend) <= _WARNING_SECONDS)


def recurrences(
    readings: Sequence[Reading], yesterday: Mapping[object, Series], lookback: Lookback
) -> dict[Series, Recurrence]:
    """Find the changes that also occurred in earlier hours or days.

    One match may be chance, and two make a routine. Older data is read only after a first match.
    """
    scope = lookback.scope
    never_excused = (Signal.ERRORS, Signal.CRASH)  # a failure every night is still a failure
    moved = [r for r in readings if r.shift.span and r.series.signal not in never_excused]
    hours = {series: _hourly_repeats(Reading(series, shift), series) for series, shift in moved}
    days = {
        series: int(bool(day_before and happened_before(shift, day_before, scope.days_earlier(1))))
        for series, shift in moved
        for day_before in [yesterday.get(series.identity)]
    }
    checked: set[Series] = set()

    def undecided() -> list[Reading]:
        return [r for r in moved if hours[r.series] + days[r.series] < MIN_RECURRENCES]

    # A job moves several signals, and noise may have hidden the match of one of them.
    jobs = {series.service for series, _ in moved if hours[series] or days[series]}
    if unsure := [r for r in undecided() if r.series.service in jobs and _may_be_a_job(r.shift)]:
        span = Span(scope.start - _HOURS_BACK * HOUR - JOB_JITTER_SECONDS, scope.end)
        longer = lookback.fetch(span, [reading.series for reading in unsure])
        for reading in (reading for reading in unsure if reading.series.identity in longer):
            count = _hourly_repeats(reading, longer[reading.series.identity])
            hours[reading.series] = max(hours[reading.series], count)
    for back in _FURTHER_DAYS:
        if unsure := [reading for reading in undecided() if days[reading.series]]:
            offset = scope.days_earlier(back)
            span = scope.with_baseline.shifted(offset)
            earlier = lookback.fetch(span, [reading.series for reading in unsure])
            for series, shift in (r for r in unsure if r.series.identity in earlier):
                checked.add(series)
                days[series] += happened_before(shift, earlier[series.identity], offset)
    return dict(_ends_of_surges(moved, yesterday, lookback)) | {
        series: Recurrence.of(hours[series], days[series], unchecked=series not in checked)
        for series, _ in moved
        if hours[series] or days[series]
    }


def _slow_latencies(facts: dict[Series, Evidence], scope: Scope) -> list[Series]:
    """Return the slow latencies, slowest first, if nothing else is abnormal."""
    # No latency is too high in itself. With no day before, only earlier hours can tell.
    if any(fact.abnormal for fact in facts.values()):
        return []
    latencies = (series for series in facts if series.signal is Signal.LATENCY)
    slow = [series for series in latencies if (facts[series].during or 0) >= _SLOW_SECONDS]
    return sorted(slow, key=lambda s: (s.service not in scope.services, -(facts[s].during or 0)))


def _refine_old_onset(
    facts: dict[Series, Evidence],
    first: Shift,
    step: float,
    dated: dict[Series, Shift],
    lookback: Lookback,
) -> dict[Series, Shift]:
    """Read an old onset in finer steps, with the services' other signals that may explain it."""
    assert first.span
    services, onset, scope = {series.service for series in dated}, first.span.start, lookback.scope
    unmoved = [
        series
        for series, fact in facts.items()
        if series.service in services and series.signal in CAUSES | SYMPTOMS and not fact.moved
    ]
    reach = 10 * max(step, COARSE_STEP)
    span = Span(onset - reach, min(scope.end, onset + reach))
    fetched, shifts = lookback.fetch(span, [*dated, *unmoved]), {}
    for series in (*dated, *unmoved):
        level = dated[series].during if series in dated else median(series.values)
        fine = fetched.get(series.identity)
        if fine and level >= series.above and (shift := find_level_onset(fine, level)):
            shifts[series] = replace(dated.get(series, shift), span=shift.span)
    return shifts


def _growth_candidates(
    measured: Iterable[Series], restarted: set[str], scope: Scope
) -> dict[Series, Trend]:
    """Return the most urgent trends, at most one for each signal of a service."""
    ranked = []
    for series in measured:
        amount = series.signal in _GROWTH_SIGNALS and series.subtype is not Subtype.OOM_KILLS
        if amount and (trend := _find_trend(series, restarted, scope)):
            leaking = series.signal is Signal.MEMORY and series.service in restarted
            # Growth that began later shows up against the baseline anyway.
            early = trend.span.start < (scope.baseline_start + scope.start) / 2
            slow = trend.span.seconds >= _MIN_TREND_SECONDS and (early or _is_capacity(series))
            fast = trend.share_of(series) >= _MIN_GROWTH_SHARE and trend.high >= series.above
            full_soon = _time_left(series, trend) <= _WARNING_SECONDS
            pressing = full_soon if _is_capacity(series) else fast
            if leaking or (slow and pressing):
                urgency = (leaking, -_time_left(series, trend), trend.share_of(series))
                ranked.append((urgency, series, trend))
    best: dict[object, tuple[Series, Trend]] = {}
    for _, series, trend in sorted(ranked, key=lambda entry: entry[0], reverse=True):
        best.setdefault((series.service, series.signal), (series, trend))
    return dict(list(best.values())[:_MAX_LOOKBACK_SERIES])


def _find_trend(series: Series, restarted: set[str], scope: Scope) -> Trend | None:
    if series.signal is Signal.MEMORY and series.service in restarted:
        amount = series.unit is Unit.BYTES or _is_capacity(series)
        if amount and (trend := find_trend_across_restarts(series, scope.window)):
            return trend
    return find_trend(series)


def _trend_since_last_drop(series: Series) -> Trend | None:
    *earlier, last = split_at_drops(series)
    trend = find_trend(last) if earlier else None
    return trend and replace(trend, dated=True)


def _drop_daily_trends(
    trends: dict[Series, Trend],
    facts: dict[Series, Evidence],
    restarted: set[str],
    lookback: Lookback,
) -> None:
    """Remove trends that also occurred the day before, such as every morning's ramp."""
    scope = lookback.scope
    for series in [series for series in trends if series in facts and facts[series].routine]:
        del trends[series]
    if not (others := [series for series in trends if series.service not in restarted]):
        return
    earlier = lookback.fetch(scope.with_baseline.shifted(scope.day_earlier), others)
    for series in others:
        if day_before := earlier.get(series.identity):
            (low, high), (low_then, high_then) = _end_levels(series), _end_levels(day_before)
            if min(high_then - low_then, high_then - low) >= _SAME_RISE * (high - low):
                del trends[series]


def _end_levels(series: Series) -> tuple[float, float]:
    quarter = max(1, len(series.values) // 4)
    return median(series.values[:quarter]), median(series.values[-quarter:])


def _is_sawtooth(longer: Series, trend: Trend) -> bool:
    """Return whether the series has been this high before and came down by itself."""
    can_cycle = longer.signal in _CAPACITY_SIGNALS and not find_trend(longer)
    earlier = split_at_drops(longer)[:-1] if can_cycle else []
    return any(tooth.values.max() >= _SAME_HEIGHT * trend.high for tooth in earlier)


def _is_capacity(series: Series) -> bool:
    """Return whether this is a share of something that can fill up, unlike a share of time."""
    share = series.unit is Unit.RATIO and series.subtype not in (Subtype.DISK_BUSY, Subtype.GC_TIME)
    return share and series.signal in _CAPACITY_SIGNALS


def _time_left(series: Series, trend: Trend) -> float:
    if not _is_capacity(series) or not _MOSTLY_USED <= trend.high <= 1:
        return math.inf
    return (1 - trend.high) / trend.per_second


def _growth_fact(
    series: Series, trend: Trend, known: Evidence | None, killed: bool, scope: Scope
) -> Evidence | None:
    seconds_left = _time_left(series, trend)
    # Use the same scale as a step change, where a rise of 50% is abnormal.
    strength = ABNORMAL * math.log1p(trend.share_of(series)) / math.log(1.5)
    pages, warns = seconds_left <= _PAGING_SECONDS, seconds_left <= _WARNING_SECONDS
    leaking = killed and trend.share_of(series) >= _MIN_GROWTH_SHARE
    if strength < ABNORMAL and not warns and not leaking:
        return None
    urgency = _PAGING_STRENGTH if pages else _WARNING_STRENGTH * warns
    strength = max(strength, urgency, ABNORMAL, known.strength if known else 0)
    low, high, rate = (
        quantity(value, series.unit) for value in (trend.low, trend.high, trend.per_second * HOUR)
    )
    since = f"{'from' if trend.dated else 'since before'} {scope.clock(trend.span.start)}"
    text = f"{series.measure} grew by {rate} an hour {since}, from {low} to {high}"
    ahead = warns and seconds_left > MINUTE and trend.span.end >= series.times[-1] - series.step
    growth = Growth(
        per_hour=float(f"{trend.per_second * HOUR:.3g}"),
        full_at=trend.span.end + seconds_left if ahead else None,
    )
    text += f", and is full in about {duration(seconds_left)}" if ahead else ""
    onset = trend.span.start if trend.dated else None
    fact = shift_fact(series, Shift(trend.low, trend.high, strength, trend.span), scope)
    return fact.model_copy(update={"statement": text, "onset": onset, "growth": growth})


def _ends_of_surges(
    moved: Sequence[Reading], yesterday: Mapping[object, Series], lookback: Lookback
) -> Iterator[tuple[Series, Recurrence]]:
    """Yield traffic that fell back to its level of hours ago, if there is no day before."""
    falls = [
        (series, shift)
        for series, shift in moved
        if series.signal is Signal.TRAFFIC and 0 < shift.during < shift.before
        if series.identity not in yesterday
    ]
    start = lookback.scope.baseline_start
    span = Span(start - _HOURS_BACK * HOUR, start)
    earlier = lookback.fetch(span, [series for series, _ in falls]) if falls else {}
    for series, shift in (fall for fall in falls if fall[0].identity in earlier):
        if 0 < median(earlier[series.identity].values) <= SAME_LEVEL * shift.during:
            yield series, Recurrence(1, "some hours earlier", unchecked=True)


def _may_be_a_job(shift: Shift) -> bool:
    """Return whether a shift is short enough not to overlap itself an hour earlier."""
    return bool(shift.span and shift.span.seconds <= _MAX_HOURLY_JOB_SECONDS)


def _hourly_repeats(reading: Reading, past: Series) -> int:
    """Count the preceding hours in which the same shift occurred."""
    shift = reading.shift
    if not _may_be_a_job(shift):
        return 0
    return sum(happened_before(shift, past, -back * HOUR) for back in range(1, _HOURS_BACK + 1))
