"""Finds new and surging log templates, exceptions and rising durations in a sample of lines."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mode

import numpy as np

from opsagent.agents.evidence import describe_shift, is_under_a_minute, shift_fact
from opsagent.agents.logs.sampling import Sample, Timeline
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import Shift, steady_levels
from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.logs.levels import Level, find_marker, is_kind, matches_filter
from opsagent.analysis.logs.locations import failed_address
from opsagent.analysis.logs.templates import (
    FAILURE_STATUS,
    Template,
    constant_fragments,
    mine_templates,
)
from opsagent.analysis.thresholds import (
    DOUBTFUL,
    EXCEPTION_WEIGHT,
    FULL_BASELINE_SAMPLES,
    MIN_BASELINE_SAMPLES,
)
from opsagent.diagnosis.calls import failure_of_call, name_for_unknown_host, targets_in
from opsagent.diagnosis.causes import kind_in_log, kind_in_notice
from opsagent.domain.diagnosis import Kind
from opsagent.domain.events import Context
from opsagent.domain.evidence import Counts, Evidence, LogPattern
from opsagent.domain.logs import LineFilter, LineKind, LogLine
from opsagent.domain.products import product_that_logged
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Floats, Series, Signal, Subtype, median
from opsagent.util.text import excerpt, one_line
from opsagent.util.units import Span, Unit, counted, quantity

_FROM_A_SAMPLE = " (estimated from a sample)"
_MAX_QUOTE_LENGTH, _MAX_MESSAGE_LENGTH = 120, 300

# These limits bound the number of queries, however many services there are.
_MAX_PATTERNS = 8
_MAX_PATTERNS_PER_SERVICE = 3
_MAX_HOST_PATTERNS = 6
_MAX_EXAMPLE_LENGTH = 500  # the evidence keeps no more of a line
_MAX_EXCEPTIONS_PER_SERVICE = 3
_MAX_COMPARED_EXAMPLES = 40

# A duration is a number with a name such as "took", or a unit, or three decimals as in proxy logs.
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
_MAX_SCANNED_LENGTH = 600
_MIN_DURATION_LINES = 10
# A sample mixes endpoints, so the threshold is higher than for a metric.
_MIN_SLOWDOWN = 2 * thresholds.SLOWDOWN


@dataclass(frozen=True)
class PatternCandidate:
    """A log template that looks new or surging, with its count over time."""

    template: Template
    sample: Sample
    series: Series
    estimated: bool
    shift: Shift
    filter: LineFilter | None = None  # set once the source has counted it
    whole_example: LogEvent | None = None  # the example, read again with all its lines

    @cached_property
    def example(self) -> LogEvent:
        """The episode's first event among those that name its most frequent address."""
        if self.whole_example:
            return self.whole_example
        opens, events = self.sample.timeline.window.start, self.template.events
        opens = max(opens, self.shift.span.start) if self.shift.span else opens
        later = [event for event in events if event.time >= opens] or [events[0]]
        later = later[:: 1 + len(later) // _MAX_COMPARED_EXAMPLES]
        addresses = list(map(_address_in, later))
        return later[addresses.index(mode(addresses))]

    @property
    def is_trouble(self) -> bool:
        return self.names_cause or _is_trouble(self.template)

    @property
    def is_ordinary(self) -> bool:
        return not (self.is_trouble or self.example.exception or kind_in_notice(self.template.text))

    @property
    def names_cause(self) -> bool:
        return _names_cause(self.template)


def sampled_candidates(
    sample: Sample, events: list[LogEvent], query: str
) -> Iterator[PatternCandidate]:
    """Yield the templates that look new or surging, going by the sample alone."""
    timeline = sample.timeline
    for template in _without_cut_off(list(mine_templates(events)), sample):
        if not any(
            timeline.window.start <= event.time <= timeline.window.end for event in template.events
        ):
            continue
        lines, estimated = sample.estimate(template.events)
        service = template.events[0].service
        series = timeline.series(service, Signal.LOG_PATTERN, "log pattern", lines, query)
        for shift in _abnormal_shifts(template, series, timeline)[:1]:
            candidate = PatternCandidate(template, sample, series, estimated, shift)
            if not _may_be_sampling_error(candidate):
                yield candidate


def exact_candidates(
    template: Template, sample: Sample, series: Series, line_filter: LineFilter
) -> list[PatternCandidate]:
    """Return a candidate for each episode in the source's exact count of a template."""
    shifts = _abnormal_shifts(template, series, sample.timeline)
    return [
        PatternCandidate(template, sample, replace(series), False, shift, line_filter)
        for shift in shifts
    ]


def select_candidates(
    candidates: list[PatternCandidate], rising: set[str], scope: Scope, context: Context
) -> list[PatternCandidate]:
    """Choose the candidates that are worth having the source count.

    `rising` names the services whose failure lines rose more than is routine for them.
    """

    def priority(pattern: PatternCandidate) -> tuple[bool, bool, bool, float]:
        stands_out = pattern.names_cause or pattern.series.service in rising
        # The line that explains comes before the one that is most frequent.
        event = pattern.example
        explains = pattern.names_cause or bool(event.exception or _address_in(event))
        return pattern.is_trouble, stands_out, explains, pattern.shift.strength

    ranked = sorted(candidates, key=priority, reverse=True)
    chosen, taken = [], Counter[str]()
    for candidate in ranked:
        taken[candidate.series.service] += 1
        if taken[candidate.series.service] <= _MAX_PATTERNS_PER_SERVICE:
            chosen.append(candidate)
    chosen.sort(key=lambda p: (p.series.service not in scope.services, not p.is_trouble))
    del chosen[_MAX_PATTERNS:]
    kept = set(map(id, chosen))
    chosen += [p for p in _naming_one_host(ranked) if id(p) not in kept][:_MAX_HOST_PATTERNS]
    if left_out := sum(pattern.is_trouble for pattern in candidates) - sum(
        pattern.is_trouble for pattern in chosen
    ):
        context.note_gap(f"Did not count {counted(left_out, 'weaker warning or error pattern')}.")
    return chosen


def filter_for(template: Template, sampled: list[LogLine], among: LineFilter) -> LineFilter | None:
    """Return a filter that matches this template's sampled lines and hardly any others."""
    events, service = template.events, template.events[0].service
    if not (fragments := constant_fragments(template)):
        return None
    # Matching the level as this service spells it gives a far shorter query than the general rule.
    marker = find_marker(events[0].line)
    level = events[0].line[max(0, marker.start - 3 * marker.is_field) : marker.end]
    # That is safe only if it cannot match normal lines, which a sample of failures lacks.
    safe = among.kind is LineKind.ALL or marker.level >= Level.WARNING
    safe = safe or any(is_kind(fragment, LineKind.FAILURE) for fragment in fragments)
    choices = [LineFilter(LineKind.ALL, (service,), (*fragments, level))] if level and safe else []
    kinds = (LineKind.ERROR, LineKind.FAILURE, LineKind.ALL)
    choices += [LineFilter(kind, (service,), fragments) for kind in kinds]
    for choice in choices:
        matches_all = all(matches_filter(LogLine(e.time, service, e.line), choice) for e in events)
        if matches_all and sum(matches_filter(line, choice) for line in sampled) <= 1.05 * len(
            events
        ):
            return choice
    return None


def pattern_fact(
    candidate: PatternCandidate, first_seen: float, all_lines: Mapping[int, int], scope: Scope
) -> Evidence:
    """Build the fact for a pattern. `all_lines` counts all of its service's lines by step."""
    template, series = candidate.template, candidate.series
    timeline, example = candidate.sample.timeline, candidate.example
    new, peak = _is_new(series, candidate.shift, timeline), float(series.values.max())
    shift = timeline.dated(candidate.shift, [first_seen])
    assert shift.span
    count = shift.counts.count if shift.counts else timeline.lines_in_window(series)
    first = max(shift.span.start // timeline.step * timeline.step, timeline.compared.start)
    last = shift.span.end
    total = sum(lines for time, lines in all_lines.items() if first <= time < last + timeline.step)
    undated = shift.before == shift.during
    rate, times = quantity(shift.during, Unit.PER_MINUTE), counted(count, "time")
    if undated:
        description = f"was logged {rate} all along"
    elif new:
        steady_rate = shift.during >= 1 and count >= 10 and not is_under_a_minute(series, shift)
        description = f"is new: {times} from {scope.clock(shift.span.start)}"
        description += f" until {scope.clock(shift.ended)}" if shift.ended else ""
        description += f", at {rate}" if steady_rate else ""
    else:
        description = f"{describe_shift(series, shift, scope)}: {times}"
    description += _FROM_A_SAMPLE if candidate.estimated else ""
    pattern = LogPattern(
        template=template.text,
        level=template.level.name.lower(),
        exception=example.exception,
        cause=excerpt(example.cause, _MAX_MESSAGE_LENGTH),
        example=excerpt(example.line, _MAX_EXAMPLE_LENGTH),
        message=excerpt(example.message, _MAX_MESSAGE_LENGTH),
        frame=one_line(example.frame, _MAX_QUOTE_LENGTH),
        address=_address_in(example),
        detail=excerpt(example.detail, _MAX_EXAMPLE_LENGTH),
        new=new,
        speaks_of_failure=_speaks_of_failure(template),
        first_seen=first_seen,
        peak_per_minute=round(peak, 1),
    )
    return shift_fact(series, shift, scope).model_copy(
        update={
            "statement": _with_specifics(
                f'"{excerpt(template.uncut, _MAX_QUOTE_LENGTH)}" {description}', pattern
            ),
            "subtype": Subtype.SLOW_STATEMENTS if _is_slow_statement(template) else None,
            "onset": None if undated else shift.span.start,
            "estimated": candidate.estimated,
            "pattern": pattern,
            "counts": Counts(count=count, total=max(count, total)),
        }
    )


def _with_specifics(statement: str, pattern: LogPattern) -> str:
    """Add what a template hides: the exception, where it was raised, and the address."""
    if pattern.cause and not pattern.cause_repeats_message:
        statement += f"; {excerpt(pattern.short_cause, _MAX_QUOTE_LENGTH)}"
        statement += f" at {pattern.frame}" if pattern.frame else ""
    if pattern.address not in statement:
        statement += f"; the address was {pattern.address}"
    return statement


def _address_in(event: LogEvent) -> str:
    """Return the address of a call that failed, from the root exception if that has one."""
    texts = (text[:_MAX_EXAMPLE_LENGTH] for text in (event.cause, event.message, event.line))
    found = ((failed_address(text), text) for text in texts)
    return next((address for address, text in found if address and failure_of_call(text)), "")


def _is_slow_statement(template: Template) -> bool:
    product = product_that_logged(line := template.events[0].line)
    return bool(product and product.slow and re.search(product.slow, line))


def steady_pattern_fact(
    template: Template, series: Series, timeline: Timeline, scope: Scope
) -> Evidence:
    shift = steady_levels(series, timeline.compared, timeline.floor)
    total = counted(timeline.lines_in_window(series), "time")
    quoted = excerpt(template.uncut, _MAX_MESSAGE_LENGTH)
    statement = f'"{quoted}", with any values, was logged {total} in the window, which is no surge'
    fact = shift_fact(series, shift, scope).model_copy(update={"statement": statement})
    # A failure is not normal just because it is steady.
    return as_looked_up(fact) if _is_trouble(template) else fact


def as_looked_up(fact: Evidence) -> Evidence:
    """Return a fact that can be cited, but on which no verdict or rank rests."""
    unjudged = {"abnormal": False, "tentative": False, "strength": 0.0, "significance": None}
    return fact.model_copy(update=unjudged | {"subtype": Subtype.LOOKED_UP})


def exception_facts(
    sample: Sample,
    events: list[LogEvent],
    query: str,
    scope: Scope,
    errors_of: Mapping[str, Sequence[Evidence]],
) -> Iterator[Evidence]:
    """Yield a fact for each exception class. Its onset and excuse follow the error lines."""
    timeline = sample.timeline
    by_service: defaultdict[str, defaultdict[str, list[LogEvent]]]
    by_service = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.exception:
            by_service[event.service][event.exception].append(event)
    for service, by_class in by_service.items():
        for name in sorted(by_class, key=lambda name: -len(by_class[name]))[
            :_MAX_EXCEPTIONS_PER_SERVICE
        ]:
            lines, estimated = sample.estimate(by_class[name])
            if estimated and len(by_class) > 1 and len(by_class[name]) <= len(sample.batches):
                continue  # each slice may end between an exception and its cause
            series = timeline.series(service, Signal.EXCEPTIONS, name, lines, query)
            shifts = timeline.shifts(series, EXCEPTION_WEIGHT)
            if not (shifts and (total := timeline.lines_in_window(series))):
                continue
            errors = errors_of.get(service, ())
            onsets = [fact.onset for fact in errors if fact.onset]
            shift = timeline.dated(shifts[0], onsets)
            earlier = [onset for onset in onsets if shift.span and onset < shift.span.start]
            if estimated and shift.span and earlier:
                # The sample missed the first ones, so take the onset of the error lines.
                shift = replace(shift, span=Span(max(earlier), shift.span.end))
            text = f"{name} was logged {counted(total, 'time')} in the window"
            text += _FROM_A_SAMPLE if estimated else ""
            text += f", from {scope.clock(shift.span.start)}" if shift.span else ""
            update: dict[str, object] = {"statement": text, "estimated": estimated}
            if shift.span and errors and all(fact.routine for fact in errors):
                update |= {"abnormal": False, "routine": True, "excuse": errors[0].excuse}
            yield shift_fact(series, shift, scope).model_copy(update=update)


def duration_facts(lines: Iterable[LogLine], query: str, scope: Scope) -> Iterator[Evidence]:
    """Yield at most one tentative fact for each service whose logged durations rose."""
    samples: defaultdict[tuple[str, str, Unit], list[tuple[float, float]]] = defaultdict(list)
    for line in lines:
        for position, match in enumerate(_DURATION.finditer(line.text[:_MAX_SCANNED_LENGTH])):
            value = float(match["value"] or match["bare"] or match["seconds"])
            unit = (match["unit"] or match["bare_unit"] or "").strip()
            name = match["name"] or ("a duration" if not position else f"duration {position + 1}")
            key = line.service, name, Unit.SECONDS if unit else Unit.UNKNOWN
            samples[key].append((line.time, value * _SECONDS_IN.get(unit, 1)))
    best: dict[str, Evidence] = {}
    for (service, name, unit_of_values), pairs in samples.items():
        times, values = np.array(sorted(pairs)).T
        if shift := _duration_rise(times, values, scope):
            measure = f"{name} in its log lines"
            series = Series(service, Signal.OTHER, measure, unit_of_values, times, values, query)
            fact = shift_fact(replace(series, subtype=Subtype.LOGGED_DURATION), shift, scope)
            best.setdefault(service, fact.model_copy(update={"estimated": True}))
    yield from best.values()


def _without_cut_off(templates: list[Template], sample: Sample) -> list[Template]:
    """Drop templates made only of lines whose stack trace was cut off by the end of a slice."""
    most: dict[tuple[str, str], int] = {}
    for template in (template for template in templates if template.events[0].exception):
        key = template.events[0].service, template.text
        most[key] = max(most.get(key, 0), len(template.events))
    slices = len(sample.batches) * sample.sliced

    def is_cut_off(template: Template) -> bool:
        traced = most.get((template.events[0].service, template.text), 0)
        # A chain of exceptions that was cut short ends in a different one.
        chained = traced > slices and not _names_cause(template)
        return len(template.events) <= slices and (
            chained if template.events[0].exception else traced > 0
        )

    return [template for template in templates if not is_cut_off(template)]


def _may_be_sampling_error(candidate: PatternCandidate) -> bool:
    """Return whether a template looks new although its service's total did not grow to match."""
    # A steady line looks new if the baseline's slices happened to miss it.
    sample, series = candidate.sample, candidate.series
    if not candidate.estimated or candidate.names_cause or sample.filter.kind is LineKind.ALL:
        return False
    lines = sample.timeline.binned(sample.counts.by_service.get(series.service, {}))
    before = lines[series.times < sample.timeline.compared.start]
    if len(before) < FULL_BASELINE_SAMPLES:
        return False
    # An earlier fault in the baseline must not hide this one.
    usual = before[before <= 4 * median(before) + 8].mean()
    grown = lines[len(before) :].sum() - usual * (len(lines) - len(before))
    chance = 3 * math.sqrt(lines.sum() * len(lines) / len(before))
    return bool(grown < min(chance, sample.timeline.lines_in_window(series) / 2))


def _abnormal_shifts(template: Template, series: Series, timeline: Timeline) -> list[Shift]:
    if not series.values.any():
        return []
    severe = _names_cause(template) or bool(template.events[0].exception and _is_trouble(template))
    shifts = timeline.shifts(series, thresholds.EXCEPTION_WEIGHT if severe else 1)
    if shifts and shifts[0].span:
        # Ordinary lines grow with traffic, so they count only when they first appear.
        return [s for s in shifts if _is_trouble(template) or _is_new(series, s, timeline)]
    fallback = shifts and (
        _chronic_failure(template, shifts[0], timeline)
        or _first_occurrence(template, series, timeline)
    )
    return [fallback] if fallback else []


def _first_occurrence(template: Template, series: Series, timeline: Timeline) -> Shift | None:
    """Return a weak shift for a new line that names a cause, such as one OutOfMemoryError."""
    times = series.times[series.values > 0]
    if not (kind_in_notice(template.text) or (_names_cause(template) and _is_failure(template))):
        return None
    span, counts = Span(float(times[0]), float(times[-1])), timeline.lines_in_window(series)
    rate = float(series.values[series.values > 0].mean())
    shift = Shift(0, rate, thresholds.ABNORMAL, span, span.end + series.step)
    notice = kind_in_notice(template.text)
    if notice is Kind.QUEUE_LAG or (notice and template.level >= Level.ERROR):
        # It is logged once as a failure begins, such as of replication, so its end is not known.
        shift = Shift(0, rate, DOUBTFUL, span)
    new = _is_new(series, shift, timeline) and span.start >= timeline.compared.start
    return replace(shift, counts=Counts(count=counts)) if new else None


def _chronic_failure(template: Template, usual: Shift, timeline: Timeline) -> Shift | None:
    """Return a tentative shift for a known failure, or a flood, that predates the baseline."""
    min_rate = 1 if _names_cause(template) else thresholds.FLOOD_LINES
    if not _is_failure(template) or min(usual.before, usual.during) < min_rate:
        return None
    return Shift(usual.during, usual.during, DOUBTFUL, timeline.compared, tentative=True)


def _is_failure(template: Template) -> bool:
    return template.level >= Level.ERROR or _speaks_of_failure(template)


def _speaks_of_failure(template: Template) -> bool:
    """Check several events, since a varying number can look like a failure status once."""
    spread = template.events[:: max(1, len(template.events) // 3)]
    return all(event.speaks_of_failure for event in spread)


def _is_trouble(template: Template) -> bool:
    graded = template.level >= Level.WARNING or bool(FAILURE_STATUS.search(template.text))
    return graded or _speaks_of_failure(template) or _is_slow_statement(template)


def _names_cause(template: Template) -> bool:
    """Return whether the template's text names a kind of cause, such as a full disk."""
    return bool(kind_in_log(template.text, template.events[0].cause))


def _is_new(series: Series, shift: Shift, timeline: Timeline) -> bool:
    """Return whether the baseline has no such line. In short logs, it ends at the onset."""
    assert shift.span
    earliest = max(
        timeline.compared.start, timeline.span.start + MIN_BASELINE_SAMPLES * timeline.step
    )
    return not series.values[series.times < min(earliest, shift.span.start - timeline.step)].any()


def _naming_one_host(ranked: list[PatternCandidate]) -> list[PatternCandidate]:
    """Return one candidate for each service that blames the most blamed host.

    Lines that name a host, such as a shared database, are often rarer than general failures.
    """
    by_host: defaultdict[str, dict[str, PatternCandidate]] = defaultdict(dict)
    for candidate in (pattern for pattern in ranked if pattern.is_trouble):
        event = candidate.example
        cause, line = event.cause[:_MAX_EXAMPLE_LENGTH], event.line[:_MAX_EXAMPLE_LENGTH]
        targets = targets_in(candidate.template.text, cause, line)
        hosts = (name_for_unknown_host(target.host, target.addressed) for target in targets)
        if host := next(filter(None, hosts), None):
            by_host[host].setdefault(candidate.series.service, candidate)
    return list(max(by_host.values(), key=len, default={}).values())


def _duration_rise(times: Floats, values: Floats, scope: Scope) -> Shift | None:
    """Return a shift if nearly all of the latest durations are far above the earliest."""
    if len(values) < 3 * _MIN_DURATION_LINES:
        return None
    earliest = values[: max(_MIN_DURATION_LINES, len(values) // 4)]
    threshold = max(float(np.quantile(earliest, 0.9)), _MIN_SLOWDOWN * median(earliest))
    # Slow lines must outnumber the others three to one.
    totals = np.cumsum(np.where(values > threshold, 1, -3)[::-1])
    start = len(values) - 1 - int(totals.argmax())
    if (
        threshold <= 0
        or totals.max() < _MIN_DURATION_LINES
        or start < _MIN_DURATION_LINES
        or times[-1] < scope.start
    ):
        return None
    span = Span(float(times[start]), float(times[-1]))
    before, during = median(values[:start]), median(values[start:])
    return Shift(before, during, thresholds.DOUBTFUL, span, tentative=True)
