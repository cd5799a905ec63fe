"""Finds new and surging log templates, exceptions and durations."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opsagent.agents.evidence import is_under_a_minute, movement, shift_fact
from opsagent.agents.logs.sampling import Sample, Timeline
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, steady
from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.logs.levels import Level, find_marker, is_kind, passes
from opsagent.analysis.logs.templates import FAILURE_STATUS, Template, literals, mine
from opsagent.analysis.thresholds import DOUBTFUL, EXCEPTION_WEIGHT, FULL_BASELINE, MIN_BASELINE
from opsagent.diagnosis.causes import kind_in_log
from opsagent.diagnosis.graph import stranger_at, targets_in
from opsagent.domain.events import Context
from opsagent.domain.evidence import Counts, Evidence, LogPattern
from opsagent.domain.logs import LineFilter, LineKind, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Floats, Series, Signal, Subtype, median
from opsagent.util.text import one_line
from opsagent.util.units import Span, Unit, counted, quantity

FROM_A_SAMPLE = " (estimated from a sample)"
_QUOTED_CHARACTERS = 120

# These bound the number of queries, however many services there are.
_MAX_PATTERNS = 8
_PATTERNS_A_SERVICE = 3
_MAX_WITNESSES = 6
_READ = 500  # characters of a line: the evidence keeps no more

_CLASSES_A_SERVICE = 3

# A number under a name for a duration, with a unit, or with three decimals as proxies write.
_DURATION = re.compile(
    r"""
    (?<![\w.-])(?P<name>(?i:u?rt|[\w.]{0,30}?(?:duration|latency|elapsed|took|_?time|_ms)\w{0,12}))
        "?[=:\ ]\ ?"?(?P<value>\d{1,7}(?:\.\d{1,9})?)(?P<unit>\ ?(?:ms|µs|us|s)\b)?(?![\w:.-])
    | (?<![^\ (=\[])(?P<bare>\d{1,7}(?:\.\d{1,9})?)(?P<bare_unit>\ ?(?:ms|µs|us|s)\b)
    | (?<=\ )(?P<seconds>\d{1,3}\.\d{3})(?![^\ ])
    """,
    re.VERBOSE,
)
_SECONDS_IN = {"s": 1, "ms": 1e-3, "µs": 1e-6, "us": 1e-6}
_MAX_CHARACTERS = 600
_MIN_LINES = 10
_SLOWDOWN = (
    2 * thresholds.SLOWDOWN
)  # a sample mixes endpoints, so the bar is higher than a metric's


@dataclass(frozen=True, slots=True)
class PatternCandidate:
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


def filter_for(template: Template, sampled: list[LogLine], among: LineFilter) -> LineFilter | None:
    """One that, going by the sample, matches this template's lines and hardly any others."""
    events, service = template.events, template.events[0].service
    if not (fragments := literals(template)):
        return None
    # The level as it is spelt here makes a query far shorter than the general rule does.
    marker = find_marker(events[0].line)
    level = events[0].line[max(0, marker.start - 3 * marker.is_field) : marker.end]
    # But it must not take in calm lines that a sample of failures does not show.
    apart = among.kind is LineKind.ALL or marker.level >= Level.WARNING
    apart = apart or any(is_kind(one, LineKind.FAILURE) for one in fragments)
    choices = [LineFilter(LineKind.ALL, (service,), (*fragments, level))] if level and apart else []
    kinds = (LineKind.ERROR, LineKind.FAILURE, LineKind.ALL)
    choices += [LineFilter(kind, (service,), fragments) for kind in kinds]
    for choice in choices:
        own = all(passes(LogLine(event.time, service, event.line), choice) for event in events)
        if own and sum(passes(line, choice) for line in sampled) <= 1.05 * len(events):
            return choice
    return None


def judged(
    template: Template, sample: Sample, series: Series, line_filter: LineFilter
) -> list[PatternCandidate]:
    """Each episode in the source's own count."""
    shifts = _judge(template, series, sample.timeline)
    return [
        PatternCandidate(template, sample, replace(series), False, one, line_filter)
        for one in shifts
    ]


def candidates(sample: Sample, events: list[LogEvent], query: str) -> Iterator[PatternCandidate]:
    timeline = sample.timeline
    for template in _without_cut_off(list(mine(events)), sample):
        if not any(timeline.window.start <= e.time <= timeline.window.end for e in template.events):
            continue
        lines, estimated = sample.estimate(template.events)
        service = template.events[0].service
        series = timeline.series(service, Signal.LOG_PATTERN, "log pattern", lines, query)
        for shift in _judge(template, series, timeline)[:1]:
            candidate = PatternCandidate(template, sample, series, estimated, shift)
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


def _may_be_an_accident_of_sampling(candidate: PatternCandidate) -> bool:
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


def _judge(template: Template, series: Series, timeline: Timeline) -> list[Shift]:
    if not series.values.any():
        return []
    grave = _is_telling(template) or bool(template.events[0].exception and _is_trouble(template))
    shifts = timeline.shifts(series, thresholds.EXCEPTION_WEIGHT if grave else 1)
    if shifts and shifts[0].span:
        # Ordinary lines swell with traffic, so only their first appearance is news.
        return [one for one in shifts if _is_trouble(template) or _is_new(series, one, timeline)]
    found = shifts and (
        _all_along(template, shifts[0], timeline) or _first_sign(template, series, timeline)
    )
    return [found] if found else []


def _first_sign(template: Template, series: Series, timeline: Timeline) -> Shift | None:
    """One OutOfMemoryError is no incident, but beside other trouble it names the cause."""
    times = series.times[series.values > 0]
    if not _is_telling(template) or not _is_failure(template):
        return None
    span, counts = Span(float(times[0]), float(times[-1])), timeline.lines_in_window(series)
    rate = float(series.values[series.values > 0].mean())
    shift = Shift(0, rate, thresholds.ABNORMAL, span, span.end + series.step)
    new = _is_new(series, shift, timeline) and span.start >= timeline.compared.start
    return replace(shift, counts=Counts(count=counts)) if new else None


def _all_along(template: Template, usual: Shift, timeline: Timeline) -> Shift | None:
    """A known failure, or a flood of any, is no less one for having begun before the baseline."""
    least = 1 if _is_telling(template) else thresholds.FLOOD_LINES
    if not _is_failure(template) or min(usual.before, usual.during) < least:
        return None
    return Shift(usual.during, usual.during, DOUBTFUL, timeline.compared, tentative=True)


def _is_failure(template: Template) -> bool:
    return template.level >= Level.ERROR or _speaks_of_failure(template)


def _speaks_of_failure(template: Template) -> bool:
    """A number that varies from line to line can look like a status once."""
    some = template.events[:: max(1, len(template.events) // 3)]
    return all(event.speaks_of_failure for event in some)


def _is_trouble(template: Template) -> bool:
    graded = template.level >= Level.WARNING or bool(FAILURE_STATUS.search(template.text))
    return graded or _speaks_of_failure(template)


def _is_telling(template: Template) -> bool:
    return bool(kind_in_log(template.text, template.events[0].cause))


def _is_new(series: Series, shift: Shift, timeline: Timeline) -> bool:
    """Absent from the baseline, which ends at the onset where the logs begin late."""
    assert shift.span
    earliest = max(timeline.compared.start, timeline.span.start + MIN_BASELINE * timeline.step)
    return not series.values[series.times < min(earliest, shift.span.start - timeline.step)].any()


def pattern_fact(
    candidate: PatternCandidate, first_seen: float, all_lines: Mapping[int, int], scope: Scope
) -> Evidence:
    """`all_lines` are those of its service, by step."""
    template, series = candidate.template, candidate.series
    timeline, example = candidate.sample.timeline, candidate.example
    new, peak = _is_new(series, candidate.shift, timeline), float(series.values.max())
    shift = timeline.dated(candidate.shift, [first_seen])
    assert shift.span
    count = shift.counts.count if shift.counts else timeline.lines_in_window(series)
    first, last = (
        max(shift.span.start // timeline.step * timeline.step, timeline.compared.start),
        shift.span.end,
    )
    total = sum(n for time, n in all_lines.items() if first <= time < last + timeline.step)
    undated = shift.before == shift.during
    rate, times = quantity(shift.during, Unit.PER_MINUTE), counted(count, "time")
    if undated:
        what = f"was logged {rate} all along"
    elif new:
        steady_rate = shift.during >= 1 and count >= 10 and not is_under_a_minute(series, shift)
        what = f"is new: {times} from {scope.clock(shift.span.start)}"
        what += f" until {scope.clock(shift.ended)}" if shift.ended else ""
        what += f", at {rate}" if steady_rate else ""
    else:
        what = f"{movement(series, shift, scope)}: {times}"
    what += FROM_A_SAMPLE if candidate.estimated else ""
    pattern = LogPattern(
        template=template.text,
        level=template.level.name.lower(),
        exception=example.exception,
        cause=one_line(example.cause, 300),
        example=one_line(example.line, 500),
        new=new,
        speaks_of_failure=_speaks_of_failure(template),
        first_seen=first_seen,
        peak_per_minute=round(peak, 1),
    )
    return shift_fact(series, shift, scope).model_copy(
        update={
            "statement": f'"{one_line(template.text, _QUOTED_CHARACTERS)}" {what}',
            "onset": None if undated else shift.span.start,
            "estimated": candidate.estimated,
            "pattern": pattern,
            "counts": Counts(count=count, total=max(count, total)),
        }
    )


def steady_pattern_fact(
    template: Template, series: Series, timeline: Timeline, scope: Scope
) -> Evidence:
    shift = steady(series, timeline.compared, timeline.floor)
    total = counted(timeline.lines_in_window(series), "time")
    quoted = one_line(template.text, _QUOTED_CHARACTERS)
    statement = f'"{quoted}" was logged {total} in the window, which does not stand out'
    return shift_fact(series, shift, scope).model_copy(update={"statement": statement})


def strongest(
    found: list[PatternCandidate], rising: set[str], scope: Scope, context: Context
) -> list[PatternCandidate]:
    """`rising` are the services whose failing lines rose, and not just as they often do."""

    def interest(one: PatternCandidate) -> tuple[bool, bool, float]:
        return one.troubling, one.telling or one.series.service in rising, one.shift.strength

    ranked = sorted(found, key=interest, reverse=True)
    chosen, taken = [], Counter[str]()
    for candidate in ranked:
        taken[candidate.series.service] += 1
        if taken[candidate.series.service] <= _PATTERNS_A_SERVICE:
            chosen.append(candidate)
    chosen.sort(key=lambda one: (one.series.service not in scope.services, not one.troubling))
    del chosen[_MAX_PATTERNS:]
    kept = set(map(id, chosen))
    chosen += [one for one in _naming_one_host(ranked) if id(one) not in kept][:_MAX_WITNESSES]
    if left_out := sum(one.troubling for one in found) - sum(one.troubling for one in chosen):
        context.note_gap(f"Did not count {counted(left_out, 'weaker warning or error pattern')}.")
    return chosen


def _naming_one_host(ranked: list[PatternCandidate]) -> list[PatternCandidate]:
    """A line from each service that blames the most blamed host, such as a shared database.

    Those are often quieter than the lines that only say that a request failed.
    """
    by_host: defaultdict[str, dict[str, PatternCandidate]] = defaultdict(dict)
    for candidate in (one for one in ranked if one.troubling):
        event = candidate.example
        targets = targets_in(candidate.template.text, event.cause[:_READ], event.line[:_READ])
        hosts = (stranger_at(one.host, one.addressed) for one in targets)
        if host := next(filter(None, hosts), None):
            by_host[host].setdefault(candidate.series.service, candidate)
    return list(max(by_host.values(), key=len, default={}).values())


def exception_facts(
    sample: Sample,
    events: list[LogEvent],
    query: str,
    scope: Scope,
    errors_of: Mapping[str, Sequence[Evidence]],
) -> Iterator[Evidence]:
    """A class takes its exact onset, and its excuse, from its service's error lines."""
    timeline = sample.timeline
    by_service: defaultdict[str, defaultdict[str, list[LogEvent]]]
    by_service = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.exception:
            by_service[event.service][event.exception].append(event)
    for service, by_class in by_service.items():
        for name in sorted(by_class, key=lambda n: -len(by_class[n]))[:_CLASSES_A_SERVICE]:
            lines, estimated = sample.estimate(by_class[name])
            if estimated and len(by_class) > 1 and len(by_class[name]) <= len(sample.batches):
                continue  # each slice may end between an exception and its cause
            series = timeline.series(service, Signal.EXCEPTIONS, name, lines, query)
            shifts = timeline.shifts(series, EXCEPTION_WEIGHT)
            if not (shifts and (total := timeline.lines_in_window(series))):
                continue
            errors = errors_of.get(service, ())
            onsets = [one.onset for one in errors if one.onset]
            shift = timeline.dated(shifts[0], onsets)
            if (
                estimated
                and shift.span
                and (earlier := [t for t in onsets if t < shift.span.start])
            ):
                shift = replace(shift, span=Span(max(earlier), shift.span.end))  # it missed them
            text = f"{name} was logged {counted(total, 'time')} in the window"
            text += FROM_A_SAMPLE if estimated else ""
            text += f", from {scope.clock(shift.span.start)}" if shift.span else ""
            update: dict[str, object] = {"statement": text, "estimated": estimated}
            if shift.span and errors and all(one.routine for one in errors):
                update |= {"abnormal": False, "routine": True, "excuse": errors[0].excuse}
            yield shift_fact(series, shift, scope).model_copy(update=update)


def slower_lines(lines: Iterable[LogLine], query: str, scope: Scope) -> Iterator[Evidence]:
    """At most one doubt for each service. A sample of lines is no measured latency."""
    samples: defaultdict[tuple[str, str, Unit], list[tuple[float, float]]] = defaultdict(list)
    for line in lines:
        for position, found in enumerate(_DURATION.finditer(line.text[:_MAX_CHARACTERS])):
            value = float(found["value"] or found["bare"] or found["seconds"])
            unit = (found["unit"] or found["bare_unit"] or "").strip()
            name = found["name"] or ("a duration" if not position else f"duration {position + 1}")
            key = line.service, name, Unit.SECONDS if unit else Unit.UNKNOWN
            samples[key].append((line.time, value * _SECONDS_IN.get(unit, 1)))
    best: dict[str, Evidence] = {}
    for (service, name, unit_of_values), pairs in samples.items():
        times, values = np.array(sorted(pairs)).T
        if shift := _rise(times, values, scope):
            measure = f"{name} in its log lines"
            series = Series(service, Signal.OTHER, measure, unit_of_values, times, values, query)
            one = shift_fact(replace(series, subtype=Subtype.LOGGED_DURATION), shift, scope)
            best.setdefault(service, one.model_copy(update={"estimated": True}))
    yield from best.values()


def _rise(times: Floats, values: Floats, scope: Scope) -> Shift | None:
    """The latest lines are nearly all far slower than nearly all of the earliest."""
    if len(values) < 3 * _MIN_LINES:
        return None
    opening = values[: max(_MIN_LINES, len(values) // 4)]
    bar = max(float(np.quantile(opening, 0.9)), _SLOWDOWN * median(opening))
    # Slow lines must outnumber the others three to one.
    totals = np.cumsum(np.where(values > bar, 1, -3)[::-1])
    start = len(values) - 1 - int(totals.argmax())
    if bar <= 0 or totals.max() < _MIN_LINES or start < _MIN_LINES or times[-1] < scope.start:
        return None
    span = Span(float(times[start]), float(times[-1]))
    before, during = median(values[:start]), median(values[start:])
    return Shift(before, during, thresholds.DOUBTFUL, span, tentative=True)
