"""Leaks, filling disks and other slow climbs: since when, how fast, and when there is no room."""

import math
from collections.abc import Iterable
from dataclasses import replace

from opsagent.agents.facts import shift_fact
from opsagent.agents.metrics.history import MAX_SERIES, Lookback
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.thresholds import ABNORMAL, DOUBTFUL
from opsagent.analysis.trend import Trend, climb_between_restarts, climb_in, teeth
from opsagent.diagnosis.causes import is_oom_kill
from opsagent.domain.evidence import Evidence, Growth
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype, median
from opsagent.util.units import DAY, HOUR, MINUTE, Unit, duration, quantity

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
