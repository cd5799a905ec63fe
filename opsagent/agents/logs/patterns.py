"""Picks the templates that look new or surging in a sample, and states them as evidence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opsagent.agents.facts import fact, movement
from opsagent.agents.logs.sampling import Sample
from opsagent.agents.logs.timeline import Timeline
from opsagent.analysis.causes import kind_in_log, reports_failed_request
from opsagent.analysis.change import DOUBTFUL, FULL_BASELINE, LEAST_BASELINE, Shift, steady
from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.logs.filtering import passes
from opsagent.analysis.logs.levels import Level, find_marker
from opsagent.analysis.logs.templates import Template, literals, mine
from opsagent.domain.evidence import Evidence, LogPattern
from opsagent.domain.logs import LineFilter, LineKind, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.text import one_line
from opsagent.domain.time import Span
from opsagent.domain.units import Unit, counted, quantity

FROM_A_SAMPLE = " (estimated from a sample)"
# Had a pattern been going all along, the baseline would have shown it at least this often.
_EXPECTED_IF_OLD = 3
_QUOTED_CHARACTERS = 120


@dataclass(frozen=True, slots=True)
class Candidate:
    template: Template
    sample: Sample
    series: Series
    estimated: bool
    shift: Shift
    filter: LineFilter | None = None  # set once the source has counted it

    @property
    def example(self) -> LogEvent:
        opens = self.sample.timeline.window.start
        return next((e for e in self.template.events if e.time >= opens), self.template.events[0])

    @property
    def troubling(self) -> bool:
        return self.telling or _is_trouble(self.template)

    @property
    def telling(self) -> bool:
        return _is_telling(self.template)


def filter_for(template: Template, sampled: list[LogLine]) -> LineFilter | None:
    """One that, going by the sample, matches this template's lines and hardly any others."""
    events, service = template.events, template.events[0].service
    if not (fragments := literals(template)):
        return None
    # The level as it is spelt here makes a query far shorter than the general rule does.
    marker = find_marker(events[0].line)
    level = events[0].line[max(0, marker.start - 3 * marker.is_field) : marker.end]
    choices = [LineFilter(LineKind.ALL, (service,), (*fragments, level))] if level else []
    kinds = (LineKind.ERROR, LineKind.TROUBLE, LineKind.ALL)
    choices += [LineFilter(kind, (service,), fragments) for kind in kinds]
    for choice in choices:
        own = all(passes(LogLine(event.time, service, event.line), choice) for event in events)
        if own and sum(passes(line, choice) for line in sampled) <= 1.05 * len(events):
            return choice
    return None


def judged(
    template: Template, sample: Sample, series: Series, line_filter: LineFilter
) -> Candidate | None:
    """From the source's own count. None where that shows nothing new."""
    shift = _judge(template, series, sample.timeline)
    return Candidate(template, sample, series, False, shift, line_filter) if shift else None


def candidates(sample: Sample, events: list[LogEvent], query: str) -> Iterator[Candidate]:
    timeline = sample.timeline
    for template in _without_cut_off(list(mine(events)), sample):
        if not any(timeline.window.start <= e.time <= timeline.window.end for e in template.events):
            continue
        lines, estimated = sample.estimate(template.events)
        service = template.events[0].service
        series = timeline.series(service, Signal.LOG_PATTERN, "log pattern", lines, query)
        if shift := _judge(template, series, timeline):
            candidate = Candidate(template, sample, series, estimated, shift)
            if not _may_be_an_accident_of_sampling(candidate):
                yield candidate


def _without_cut_off(templates: list[Template], sample: Sample) -> list[Template]:
    """Each slice may end between a line and its stack trace. That line is no pattern of its own."""
    traced = {(one.events[0].service, one.text) for one in templates if one.events[0].exception}
    return [
        one
        for one in templates
        if one.events[0].exception
        or (one.events[0].service, one.text) not in traced
        or len(one.events) > len(sample.batches) * sample.sliced
    ]


def _may_be_an_accident_of_sampling(candidate: Candidate) -> bool:
    """A steady line that the baseline's slices missed looks new, but adds nothing to the total."""
    sample, series = candidate.sample, candidate.series
    if not candidate.estimated or candidate.telling or sample.filter.kind is LineKind.ALL:
        return False
    lines = sample.timeline.binned(sample.counts.by_service.get(series.service, {}))
    before = lines[series.times < sample.timeline.compared.start]
    if len(before) < FULL_BASELINE:
        return False
    grown = lines.sum() - before.mean() * len(lines)
    chance = 3 * math.sqrt(lines.sum() * len(lines) / len(before))
    return bool(grown < min(chance, sample.timeline.lines_in_window(series) / 2))


def _judge(template: Template, series: Series, timeline: Timeline) -> Shift | None:
    if not series.values.any() or not (shift := timeline.shift(series)):
        return None
    if shift.span:
        # Ordinary lines swell with traffic, so only their first appearance is news.
        ordinary = template.level == Level.INFO and not _is_trouble(template)
        return shift if not ordinary or _is_new(series, shift, timeline) else None
    if not _is_trouble(template):
        return None
    return _brief(template, series, timeline) or _all_along(template, shift, timeline)


def _all_along(template: Template, steady: Shift, timeline: Timeline) -> Shift | None:
    """A known failure, such as a full disk, is no less one for having begun before the baseline."""
    if not (_is_telling(template) and template.level >= Level.ERROR and steady.during >= 1):
        return None
    return Shift(steady.during, steady.during, DOUBTFUL, timeline.compared, tentative=True)


def _brief(template: Template, series: Series, timeline: Timeline) -> Shift | None:
    """New trouble that was too short or too rare to be a level: one OutOfMemoryError, say."""
    seen = np.flatnonzero(series.values)
    quiet_steps, start = int(seen[0]), float(series.times[seen[0]])
    if start < timeline.compared.start or quiet_steps < LEAST_BASELINE:
        return None
    total = timeline.lines_in_window(series)
    expected = total * quiet_steps / (len(series.times) - quiet_steps)
    if not _is_telling(template) and min(expected, total) < _EXPECTED_IF_OLD:
        return None
    last = float(series.times[seen[-1]])
    rate = float(series.values[seen[0] : seen[-1] + 1].mean())
    over = len(series.times) - seen[-1] > LEAST_BASELINE
    strength = 1.5 * math.log1p(total)
    return Shift(0.0, rate, strength, Span(start, last), last + timeline.step if over else None)


def _is_trouble(template: Template) -> bool:
    return template.level >= Level.WARNING or reports_failed_request(template.text)


def _is_telling(template: Template) -> bool:
    return bool(kind_in_log(template.text, template.events[0].cause))


def _is_new(series: Series, shift: Shift, timeline: Timeline) -> bool:
    """Absent from the baseline, which ends at the onset where the logs begin late."""
    assert shift.span
    earliest = max(timeline.compared.start, timeline.span.start + LEAST_BASELINE * timeline.step)
    return not series.values[series.times < min(earliest, shift.span.start - timeline.step)].any()


def pattern_fact(candidate: Candidate, first_seen: float, scope: Scope, routine: bool) -> Evidence:
    template, series = candidate.template, candidate.series
    timeline, example = candidate.sample.timeline, candidate.example
    shift = timeline.dated(candidate.shift, [first_seen])
    assert shift.span
    new, peak = _is_new(series, candidate.shift, timeline), float(series.values.max())
    total = timeline.lines_in_window(series)
    undated = shift.before == shift.during
    if new:
        rate = quantity(shift.during, Unit.PER_MINUTE)
        often = rate if shift.during >= 1 and shift.span.seconds else counted(total, "time")
        what = f"appeared {often} from {scope.clock(first_seen)}"
        what += ", as it did a day earlier" if routine else ", new"
    elif undated:
        what = f"was logged {quantity(shift.during, Unit.PER_MINUTE)} all along"
        what += ", as it was a day earlier" * routine
    else:
        what = movement(series, shift, scope, routine)
    what += f"; peak {quantity(peak, Unit.PER_MINUTE)}" if total > 1 else ""
    what += FROM_A_SAMPLE if candidate.estimated else ""
    pattern = LogPattern(
        template=template.text,
        level=template.level.name.lower(),
        exception=example.exception,
        cause=one_line(example.cause, 300),
        example=one_line(example.line, 500),
        new=new,
        first_seen=first_seen,
        peak_per_minute=round(peak, 1),
    )
    return fact(series, shift, scope, routine=routine).model_copy(
        update={
            "statement": f'"{one_line(template.text, _QUOTED_CHARACTERS)}" {what}',
            "onset": None if undated else shift.span.start,
            "estimated": candidate.estimated,
            "pattern": pattern,
        }
    )


def steady_pattern_fact(
    template: Template, series: Series, timeline: Timeline, scope: Scope
) -> Evidence:
    shift = steady(series, timeline.compared, timeline.floor)
    total = counted(timeline.lines_in_window(series), "time")
    quoted = one_line(template.text, _QUOTED_CHARACTERS)
    statement = f'"{quoted}" was logged {total} in the window, which does not stand out'
    return fact(series, shift, scope).model_copy(update={"statement": statement})
