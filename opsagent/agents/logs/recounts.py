"""Counts what rose once more: a day earlier, and in finer steps around its onset."""

from dataclasses import replace

from opsagent.agents.extras import attempt
from opsagent.agents.facts import COARSE_STEP, around_onset
from opsagent.agents.logs.patterns import Candidate
from opsagent.agents.logs.timeline import Timeline
from opsagent.analysis.change import Shift
from opsagent.analysis.discounts import repeats
from opsagent.domain.context import Context
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.time import Span, round_step
from opsagent.sources.protocols import LogSource

_FINER = 10


def routine_series(
    source: LogSource,
    timeline: Timeline,
    rates: list[tuple[Series, Shift]],
    patterns: list[Candidate],
    scope: Scope,
    context: Context,
) -> set[Series]:
    """The series that rose just as they did a day earlier.

    A named failure that comes back is never routine; one that never went away can be.
    """
    failing = {p.series.service for p in patterns if p.telling and not p.shift.tentative}
    rates = [rate for rate in rates if rate[1].span and rate[0].service not in failing]
    errors = LineFilter(LineKind.ERROR, tuple(series.service for series, _ in rates))
    risen = [(series, shift, errors) for series, shift in rates]
    risen += [
        (p.series, replace(p.shift, before=0) if p.shift.tentative else p.shift, p.filter)
        for p in patterns
        if p.filter and p.series.service not in failing
    ]
    offset = scope.day_earlier // timeline.step * timeline.step
    earlier = replace(timeline, span=timeline.span.shifted(offset))
    filters = list(dict.fromkeys(one[2] for one in risen))
    if not filters:
        return set()
    found = attempt(
        "compare with the day before",
        lambda own: source.count(earlier.span, earlier.step, filters, own),
        context,
    )
    if not found:
        return set()
    counts, routine = dict(zip(filters, found, strict=True)), set()
    for series, shift, line_filter in risen:
        lines = earlier.binned(counts[line_filter].by_service.get(series.service, {}))
        twin = earlier.series(series.service, series.signal, series.measure, lines, series.query)
        if repeats(shift, twin, offset, earlier.floor):
            routine.add(series)
    return routine


def finer_onsets(
    source: LogSource, rates: list[tuple[Series, Shift]], scope: Scope, context: Context
) -> dict[str, list[float]]:
    """Of the errors that rose most, and those that rose with them, where steps are long."""
    starts = {s: shift.span.start for s, shift in rates if shift.span and s.step > COARSE_STEP}
    if not starts:
        return {}
    anchor, _ = max((rate for rate in rates if rate[0] in starts), key=lambda r: r[1].strength)
    near = [
        series for series, start in starts.items() if abs(start - starts[anchor]) <= anchor.step
    ]
    span, window = around_onset(starts[anchor], anchor.step, scope)
    step = round_step(anchor.step / _FINER)
    fine = Timeline(Span(span.start // step * step, span.end // step * step), step, window)
    errors = LineFilter(LineKind.ERROR, tuple(series.service for series in near))
    found = attempt("date the onset", lambda c: source.count(fine.span, step, [errors], c), context)
    onsets = {}
    for series in near if found else ():
        lines = fine.binned(found[0].by_service.get(series.service, {}) if found else {})
        shift = fine.shift(fine.series(series.service, series.signal, series.measure, lines, ""))
        onsets[series.service] = [shift.span.start] if shift and shift.span else []
    return onsets
