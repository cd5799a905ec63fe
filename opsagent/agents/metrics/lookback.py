"""Looks further back: for older onsets, slow growth and changes that recur."""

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
    climb_between_restarts,
    climb_in,
    repeats,
    start_of_level,
    teeth,
)
from opsagent.diagnosis.causes import is_oom_kill
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Growth
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, SYMPTOMS, Series, Signal, Subtype, median
from opsagent.sources.protocols import MetricSource
from opsagent.util.units import DAY, HOUR, MINUTE, Span, Unit, duration, quantity

# Before the baseline. The last stays under a week, so that a weekday still names one day.
_LOOKS = (6 * HOUR, 30 * HOUR, 5 * DAY)
MAX_SERIES = 8
# With no day before: a latency that people notice, and about three times what it was hours ago.
_SLOW_SECONDS, _MORE_THAN_DAYTIME = 0.5, 11

_FILLING = (Signal.MEMORY, Signal.DISK, Signal.CONNECTION_POOL)
_CLIMBING = (*_FILLING, Signal.QUEUE_LAG, Signal.LATENCY)
# Over less time than this, a process may just be warming up.
_MIN_CLIMB_SECONDS = 45 * MINUTE
# Most heaps and disks grow a little. A share of a limit is judged by the time left instead.
_BRISK = 0.15
# As is usual for alerts: what is mostly used and full in four hours pages, and in a day warns.
_MOSTLY_USED, _PAGES, _WARNS = 0.6, 4 * HOUR, DAY
_PAGING_STRENGTH, _WARNING_STRENGTH = 6 * DOUBTFUL, 2 * DOUBTFUL
_SAME_HEIGHT, _SAME_RISE = 0.9, 0.5

_FURTHER_DAYS = (2, 7)  # the second is for what skips weekends
_HOURS = 4
_MAX_HOURLY_JOB_SECONDS = HOUR / 3


@dataclass(frozen=True)
class Lookback:
    source: MetricSource
    scope: Scope
    context: Context

    def over(self, span: Span, like: Sequence[Series]) -> dict[object, Series]:
        """What is known of the window stands without it, so a failure degrades nothing."""
        context = replace(self.context, optional=True)
        found = attempt("look further back", lambda c: self.source.overview(span, c, like), context)
        return {series.identity: series for series in found or ()}

    def ever_longer(self, wanted: list[Series]) -> Iterator[tuple[Series, Series]]:
        """Each series with more and more of its past, until the caller takes it off the list."""
        for seconds in _LOOKS if self.scope.baseline_start < self.scope.start else ():
            if not wanted:
                return
            span = Span(self.scope.baseline_start - seconds, self.scope.end)
            found = self.over(span, wanted)
            for series in wanted[:]:
                longer = found.get(series.identity)
                if longer and longer.times[0] <= series.times[0] < longer.times[-1]:
                    yield series, longer
                exhausted = not longer or longer.times[0] > span.start + seconds / 10
                if exhausted and series in wanted:
                    wanted.remove(series)


def with_old_onsets(
    facts: dict[Series, Evidence], history: Lookback, has_yesterday: bool
) -> dict[Series, Evidence]:
    """Dates what was bad all along, or says how far back it was bad already."""
    scope = history.scope
    undated = [
        series for series, one in facts.items() if one.abnormal and not (one.onset or one.growth)
    ]
    undated.sort(key=lambda one: (one.service not in scope.services, -facts[one].strength))
    unproven = [] if has_yesterday else _slowest_if_all_is_calm(facts, scope)
    wanted, starts, seen_from = (undated or unproven)[:MAX_SERIES], {}, {}
    for series, longer in history.ever_longer(wanted):
        seen_from[series] = float(longer.times[0])
        shift = start_of_level(longer, facts[series].during or 0)
        if shift and (series in undated or shift.strength >= _MORE_THAN_DAYTIME):
            starts[series] = shift, longer.step
            wanted.remove(series)
    shifts = {series: shift for series, (shift, _) in starts.items()}
    if starts:
        shifts |= _around_the_onset(facts, *next(iter(starts.values())), shifts, history)
    better = {series: shift_fact(series, shift, scope) for series, shift in shifts.items()}
    for series in (series for series in undated if series not in better):
        since = min(seen_from.get(series, scope.end), float(series.times[0]))
        text = f"{facts[series].statement}, with no start found back to {scope.clock(since)}"
        better[series] = facts[series].model_copy(update={"statement": text})
    return facts | better


def _slowest_if_all_is_calm(facts: dict[Series, Evidence], scope: Scope) -> list[Series]:
    """No latency is too high in itself, so with no day before, only earlier hours can tell."""
    if any(one.abnormal for one in facts.values()):
        return []
    slow = [
        s
        for s, one in facts.items()
        if s.signal is Signal.LATENCY and (one.during or 0) >= _SLOW_SECONDS
    ]
    return sorted(slow, key=lambda s: (s.service not in scope.services, -(facts[s].during or 0)))


def _around_the_onset(
    facts: dict[Series, Evidence],
    first: Shift,
    step: float,
    dated: dict[Series, Shift],
    history: Lookback,
) -> dict[Series, Shift]:
    """In finer steps, and with the same services' resources, which may hold the cause."""
    assert first.span
    services, onset, scope = {series.service for series in dated}, first.span.start, history.scope
    unmoved = [
        series
        for series, one in facts.items()
        if series.service in services and series.signal in CAUSES | SYMPTOMS and not one.moved
    ]
    reach = 10 * max(step, COARSE_STEP)
    span = Span(onset - reach, min(scope.end, onset + reach))
    found, shifts = history.over(span, [*dated, *unmoved]), {}
    for series in (*dated, *unmoved):
        level = dated[series].during if series in dated else median(series.values)
        fine = found.get(series.identity)
        if fine and level >= series.above and (shift := start_of_level(fine, level)):
            shifts[series] = replace(dated.get(series, shift), span=shift.span)
    return shifts


def running_out(series: Series) -> bool:
    climb = climb_in(series) if _is_room(series) else None
    return bool(climb and _time_left(series, climb) <= _WARNS)


def with_growth(
    facts: dict[Series, Evidence], measured: list[Series], history: Lookback
) -> dict[Series, Evidence]:
    scope = history.scope
    deaths = [f for f in facts.values() if f.signal is Signal.CRASH or is_oom_kill(f)]
    killed = {one.service for one in deaths if one.abnormal}
    # Where no metric counts restarts, one shows as errors and memory that is suddenly given back.
    failing = {f.service for f in facts.values() if f.abnormal and f.signal is Signal.ERRORS}
    memories = (one for one in measured if one.service in failing and one.signal is Signal.MEMORY)
    hurt = killed | {one.service for one in memories if teeth(one)[-1].times[0] > scope.start}
    climbs = _candidates(measured, hurt, scope)
    _drop_daily_ones(climbs, facts, hurt, history)
    wanted = [series for series, climb in climbs.items() if not climb.dated]
    for series, longer in history.ever_longer(wanted):
        if _is_sawtooth(longer, climbs[series]) and series.service not in hurt:
            del climbs[series]
        elif whole := _climb(longer, hurt, scope) or _since_the_last_drop(longer):
            climbs[series] = whole
            if not whole.dated:
                continue
        wanted.remove(series)
    grown = {
        series: one
        for series, climb in climbs.items()
        if (one := _growth_fact(series, climb, facts.get(series), series.service in killed, scope))
    }
    said = {(series.service, series.signal) for series in grown}
    kept = {s: f for s, f in facts.items() if f.abnormal or (s.service, s.signal) not in said}
    return kept | grown


def _candidates(measured: Iterable[Series], hurt: set[str], scope: Scope) -> dict[Series, Trend]:
    """One for each signal of a service, the most pressing first."""
    found = []
    for series in measured:
        amount = series.signal in _CLIMBING and series.subtype is not Subtype.OOM_KILLS
        if amount and (climb := _climb(series, hurt, scope)):
            leaking = series.signal is Signal.MEMORY and series.service in hurt
            # What began later has a baseline that shows it.
            early = climb.span.start < (scope.baseline_start + scope.start) / 2
            slow = climb.span.seconds >= _MIN_CLIMB_SECONDS and (early or _is_room(series))
            brisk = climb.share_of(series) >= _BRISK and climb.high >= series.above
            pressing = _time_left(series, climb) <= _WARNS if _is_room(series) else brisk
            if leaking or (slow and pressing):
                urgency = (leaking, -_time_left(series, climb), climb.share_of(series))
                found.append((urgency, series, climb))
    best: dict[object, tuple[Series, Trend]] = {}
    for _, series, climb in sorted(found, key=lambda one: one[0], reverse=True):
        best.setdefault((series.service, series.signal), (series, climb))
    return dict(list(best.values())[:MAX_SERIES])


def _climb(series: Series, hurt: set[str], scope: Scope) -> Trend | None:
    if series.signal is Signal.MEMORY and series.service in hurt:
        amount = series.unit is Unit.BYTES or _is_room(series)
        if amount and (climb := climb_between_restarts(series, scope.window)):
            return climb
    return climb_in(series)


def _since_the_last_drop(series: Series) -> Trend | None:
    *earlier, last = teeth(series)
    climb = climb_in(last) if earlier else None
    return climb and replace(climb, dated=True)


def _drop_daily_ones(
    climbs: dict[Series, Trend], facts: dict[Series, Evidence], hurt: set[str], history: Lookback
) -> None:
    """Every morning's ramp, or a disk that is cleaned each night."""
    scope = history.scope
    for series in [series for series in climbs if series in facts and facts[series].routine]:
        del climbs[series]
    if not (unhurt := [series for series in climbs if series.service not in hurt]):
        return
    earlier = history.over(scope.with_baseline.shifted(scope.day_earlier), unhurt)
    for series in unhurt:
        if twin := earlier.get(series.identity):
            (low, high), (low_then, high_then) = _ends(series), _ends(twin)
            if min(high_then - low_then, high_then - low) >= _SAME_RISE * (high - low):
                del climbs[series]


def _ends(series: Series) -> tuple[float, float]:
    quarter = max(1, len(series.values) // 4)
    return median(series.values[:quarter]), median(series.values[-quarter:])


def _is_sawtooth(longer: Series, climb: Trend) -> bool:
    """It has been this high before, and came down by itself."""
    earlier = teeth(longer)[:-1] if longer.signal in _FILLING and not climb_in(longer) else []
    return any(tooth.values.max() >= _SAME_HEIGHT * climb.high for tooth in earlier)


def _is_room(series: Series) -> bool:
    """A share of time, such as a disk's busy time, does not run out."""
    share = series.unit is Unit.RATIO and series.subtype not in (Subtype.DISK_BUSY, Subtype.GC_TIME)
    return share and series.signal in _FILLING


def _time_left(series: Series, climb: Trend) -> float:
    if not _is_room(series) or not _MOSTLY_USED <= climb.high <= 1:
        return math.inf
    return (1 - climb.high) / climb.per_second


def _growth_fact(
    series: Series, climb: Trend, known: Evidence | None, killed: bool, scope: Scope
) -> Evidence | None:
    left = _time_left(series, climb)
    # On the scale of a step from a steady baseline, where half as much again is abnormal.
    strength = ABNORMAL * math.log1p(climb.share_of(series)) / math.log(1.5)
    if strength < ABNORMAL and left > _WARNS and not (killed and climb.share_of(series) >= _BRISK):
        return None
    urgency = _PAGING_STRENGTH if left <= _PAGES else _WARNING_STRENGTH * (left <= _WARNS)
    strength = max(strength, urgency, ABNORMAL, known.strength if known else 0)
    low, high, rate = (
        quantity(value, series.unit) for value in (climb.low, climb.high, climb.per_second * HOUR)
    )
    since = f"{'from' if climb.dated else 'since before'} {scope.clock(climb.span.start)}"
    text = f"{series.measure} grew by {rate} an hour {since}, from {low} to {high}"
    ahead = MINUTE < left <= _WARNS and climb.span.end >= series.times[-1] - series.step
    growth = Growth(
        per_hour=float(f"{climb.per_second * HOUR:.3g}"),
        full_at=climb.span.end + left if ahead else None,
    )
    return shift_fact(series, Shift(climb.low, climb.high, strength, climb.span), scope).model_copy(
        update={
            "statement": f"{text}, and is full in about {duration(left)}" if ahead else text,
            "onset": climb.span.start if climb.dated else None,
            "growth": growth,
        }
    )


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
