"""Looks further back, for the few series whose trouble is older than the baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opsagent.agents.extras import attempt
from opsagent.agents.facts import COARSE_STEP, shift_fact
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.trend import start_of_level
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, SYMPTOMS, Series, Signal, median
from opsagent.sources.protocols import MetricSource
from opsagent.util.units import DAY, HOUR, Span

# Before the baseline. The last stays under a week, so that a weekday still names one day.
_LOOKS = (6 * HOUR, 30 * HOUR, 5 * DAY)
MAX_SERIES = 8
# With no day before: a latency that people notice, and about three times what it was hours ago.
_SLOW_SECONDS, _MORE_THAN_DAYTIME = 0.5, 11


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
