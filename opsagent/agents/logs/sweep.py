"""The sweep of log-agent.

It counts lines on the source, samples them, mines the sample for templates, and then has the source
count the templates that stood out.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from typing import Any

from opsagent.agents.base import Assignment, attempt
from opsagent.agents.evidence import is_too_long_to_excuse, mark_recurring, shift_fact
from opsagent.agents.logs.counts import (
    Recounts,
    Rise,
    are_many,
    services_that_crash,
    services_with_more_failures,
    silences,
)
from opsagent.agents.logs.details import (
    products_of,
    reload_facts,
    with_lock_waits,
    with_whole_examples,
)
from opsagent.agents.logs.patterns import (
    PatternCandidate,
    as_looked_up,
    duration_facts,
    exact_candidates,
    exception_facts,
    filter_for,
    pattern_fact,
    sampled_candidates,
    select_candidates,
    steady_pattern_fact,
)
from opsagent.agents.logs.requests import request_facts, with_route
from opsagent.agents.logs.sampling import Sample, Timeline, counting_grid
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.levels import is_kind
from opsagent.analysis.logs.templates import Template, mine_templates
from opsagent.analysis.trend import Recurrence
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.products import Role
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal
from opsagent.sources.protocols import LogSource
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, listed

_ALL, _FAILURES, _ERRORS = map(LineFilter, (LineKind.ALL, LineKind.FAILURE, LineKind.ERROR))
_MEASURES = {_ERRORS: "error lines", _FAILURES: "lines with warnings or failure words"}
# These limits bound the number of queries, however many services there are.
_MAX_OWN_SAMPLES = 3
_MAX_SAMPLED_SERVICES = 6
_SEVERE_STRENGTH = 20

_Sampled = list[tuple[Sample, list[LogEvent]]]


@dataclass(frozen=True)
class LogSweep:
    """The line counts of one scope, and the steps that turn them into facts."""

    source: LogSource
    scope: Scope
    context: Context
    timeline: Timeline
    counts: Mapping[LineFilter, LineCounts]
    # With very many lines, errors are counted only for these services. None means all.
    shortlist: tuple[str, ...] | None = None
    # A model chose where to look, so a line that tells of no trouble must not count as harm.
    on_request: bool = False
    sampled_lines: list[LogLine] = field(default_factory=list)  # filled by `evidence`

    @classmethod
    def open(
        cls, source: LogSource, scope: Scope, context: Context, all_lines: LineCounts | None = None
    ) -> "LogSweep | None":
        """Count all lines, failures and errors. Return None if the window has no lines."""
        is_large = source.is_large(scope.with_baseline, context)
        grid, step = counting_grid(scope.with_baseline, is_large=is_large)

        def count(*filters: LineFilter) -> dict[LineFilter, LineCounts]:
            return dict(zip(filters, source.count(grid, step, filters, context), strict=True))

        def count_errors(services: tuple[str, ...]) -> list[LineCounts] | None:
            errors = [replace(_ERRORS, services=services)]
            return attempt("count errors", partial(source.count, grid, step, errors), context)

        # Few lines need no shortlist, so their errors need not wait for one.
        are_few, counted = all_lines is not None and not are_many(all_lines), None
        if all_lines is None:
            counts = count(_ALL, _FAILURES)
        elif are_few:
            steps: list[Callable[[], Any]] = [partial(count, _FAILURES), partial(count_errors, ())]
            counts, counted = side_by_side(call, steps, len(steps))
        else:
            counts = count(_FAILURES)
        counts[_ALL] = all_lines or counts[_ALL]
        if not reaches_window(counts[_ALL], step, scope):
            return None
        timeline = Timeline.covering(counts[_ALL], LineCounts({}), grid, step, scope.window)
        risen = services_with_more_failures(counts[_ALL], counts[_FAILURES], timeline, is_large)
        shortlist = None if risen is None else tuple(dict.fromkeys([*scope.services, *risen]))
        if not are_few and shortlist != ():
            counted = count_errors(shortlist or ())
        [counts[_ERRORS]] = counted or [LineCounts({})]
        shortlist = shortlist if counted else ()
        timeline = Timeline.covering(counts[_ALL], counts[_ERRORS], grid, step, scope.window)
        return cls(source, scope, context, timeline, counts, shortlist)

    def evidence(self, only: tuple[str, ...] = ()) -> Iterator[Evidence]:
        """Yield the facts of all services, or of `only` these, which then get the whole sample."""
        active = sorted(
            name
            for name, steps in self.counts[_ALL].by_service.items()
            if max(steps) >= self.timeline.compared.start and (name in only or not only)
        )
        counted = [name for name in active if self.shortlist is None or name in self.shortlist]
        errors, failures = self._rises(_ERRORS, counted), self._rises(_FAILURES, active)
        if not failures:
            text = "The logs are too short to tell what is usual in them."
            self.context.note_gap(text, blind=self._has_lines_in_window(_FAILURES))
            return
        self._note_coverage()
        risen = [rise for rise in errors if rise.shift.span]
        # Skip a rise in failure lines that the error lines already explain.
        risen += [rise for rise in failures if rise.shift.span and not _is_mostly_in(rise, risen)]
        repeated = self._recounts.recurrences(risen)
        unusual = [rise for rise in risen if not _is_routine(repeated.get(rise.series))]
        unusual.sort(key=lambda rise: -rise.shift.strength)
        mined = attempt(
            "look for log patterns", lambda ctx: self._using(ctx)._mine(only, unusual), self.context
        )
        sampled, patterns = mined or ([], [])
        self.sampled_lines.extend(line for sample, _ in sampled for line in sample.lines)
        whole = partial(with_whole_examples, self.source, patterns)
        patterns = attempt("read whole stack traces", whole, self.context) or patterns
        waits = partial(with_lock_waits, self.source, patterns, [sample for sample, _ in sampled])
        patterns = attempt("read InnoDB's lock waits", waits, self.context) or patterns
        pattern_facts = list(self._pattern_facts(patterns))
        yield from pattern_facts
        products = products_of(active, self.sampled_lines)
        reloads = partial(reload_facts, self.source, pattern_facts, products, self.scope)
        yield from attempt("look for reloads", lambda ctx: list(reloads(ctx)), self.context) or ()
        totals = self._totals(errors, failures, unusual, sampled)
        dates = self._recounts.finer_onsets([rise for rise in totals if rise.shift.span])
        for fact in pattern_facts:
            if fact.pattern:
                dates.setdefault(fact.service, []).append(fact.pattern.first_seen)
        by_service = defaultdict(list)
        for series, shift, _ in totals:
            dated = self.timeline.dated(shift, dates.get(series.service, []))
            total = mark_recurring(shift_fact(series, dated, self.scope), repeated.get(series))
            by_service[series.service].append(total)
            yield total
        for sample, events in sampled[1:]:  # the first sample's events have no exceptions
            query = self._query(sample.filter)
            yield from exception_facts(sample, events, query, self.scope, by_service)
        for sample, _ in sampled[:1]:
            yield from duration_facts(sample.lines, self._query(sample.filter), self.scope)

    def silences(self) -> Iterator[Evidence]:
        return silences(self.source, self.counts[_ALL], self.timeline, self.scope)

    def request_facts(
        self, assignment: Assignment, services: tuple[str, ...] | None
    ) -> list[Evidence]:
        """Return facts on the requests in the access logs of these services. None means all."""
        if services == ():
            return []

        def judge(context: Context) -> list[Evidence]:
            limited, lines = replace(assignment, context=context), self.counts[_ALL]
            return request_facts(self.source, limited, services or (), self.timeline, lines)

        facts = attempt("count the requests in access logs", judge, self.context)
        return [with_route(fact, self.sampled_lines) for fact in facts or ()]

    def measure(self, templates: list[Template], lines: list[LogLine]) -> Iterator[Evidence]:
        """Count the templates over the whole baseline and window, and yield a fact for each.

        The count does not depend on how `lines` were chosen, so a search cannot shape a curve.
        """
        sample = Sample(_ALL, self.counts[_ALL], self.timeline, [lines], complete=False)
        filters = {exact: t for t in templates if (exact := filter_for(t, lines, _ALL))}
        risen = []
        for line_filter, counts in self._count(self.timeline.span, list(filters)).items():
            template, series = filters[line_filter], self._series(line_filter, counts)
            if episodes := exact_candidates(template, sample, series, line_filter):
                risen += episodes
            elif self.timeline.shifts(series):
                yield steady_pattern_fact(template, series, self.timeline, self.scope)
        yield from self._pattern_facts(risen)

    @property
    def _recounts(self) -> Recounts:
        return Recounts(self.source, self.timeline, self.scope, self.context)

    def _using(self, context: Context) -> "LogSweep":
        return replace(self, context=context)

    def _query(self, line_filter: LineFilter) -> str:
        return self.source.count_query(line_filter, self.timeline.step)

    def _has_lines_in_window(self, kind: LineFilter) -> bool:
        return max(self.counts[kind].by_step, default=0) >= self.timeline.compared.start

    def _note_coverage(self) -> None:
        covered, looked = self.timeline.span, self.scope.with_baseline
        if covered.seconds < looked.seconds / 2:
            first, last = self.scope.clock(covered.start), self.scope.clock(covered.end)
            self.context.note_gap(f"The logs cover only {first} to {last}.")

    def _rises(self, kind: LineFilter, services: Sequence[str]) -> list[Rise]:
        """Return each service's episodes, or one shift with no span if it stayed normal."""
        rises: list[Rise] = []
        for service in services:
            line_filter = replace(kind, services=(service,))
            lines = self.timeline.binned(self.counts[kind].by_service.get(service, {}))
            measure, query = _MEASURES[kind], self._query(line_filter)
            series = self.timeline.series(service, Signal.LOG_ERRORS, measure, lines, query)
            shifts = self.timeline.shifts(series)
            rises += (Rise(replace(series), shift, line_filter) for shift in shifts)
        return rises

    def _totals(
        self, errors: list[Rise], failures: list[Rise], unusual: list[Rise], sampled: _Sampled
    ) -> list[Rise]:
        """Return each service's error lines, or its failure lines if errors are not marked."""
        events = [event for _, batch in sampled for event in batch]
        levelled = {event.service for event in events if event.level}
        # A count of zero means nothing where no line has a level that is understood.
        unlevelled = {event.service for event in events} - levelled
        totals = [r for r in errors if r.series.service not in unlevelled or r.series.values.any()]
        covered = {rise.series.service for rise in totals}
        of_failures = (sample for sample, _ in sampled if sample.filter.kind is not LineKind.ALL)
        lines = [line for sample in of_failures for line in sample.lines]
        for rise in failures:
            name, shift = rise.series.service, rise.shift
            # If its lines were sampled, their patterns describe the rise better.
            unread = rise in unusual and not any(
                line.service == name and _covers(rise, line.time) for line in lines
            )
            if unread:
                totals.append(rise._replace(shift=replace(shift, tentative=True)))
            elif name not in covered:
                covered.add(name)
                troubles = (event for event in events if event.service == name and event.is_trouble)
                real = any(_covers(rise, event.time) for event in troubles)
                normal = Shift(shift.before, shift.during, counts=shift.counts)
                shift = replace(shift, tentative=True) if real else normal
                totals.append(rise._replace(shift=shift))
        return totals

    def _mine(
        self, only: tuple[str, ...], unusual: list[Rise]
    ) -> tuple[_Sampled, list[PatternCandidate]]:
        sampled = self._sample(only, unusual)
        mined = [
            candidate
            for sample, events in sampled
            for candidate in sampled_candidates(sample, events, self._query(sample.filter))
        ]
        rising = {rise.series.service for rise in unusual}
        return sampled, self._recount(select_candidates(mined, rising, self.scope, self.context))

    def _sample(self, only: tuple[str, ...], unusual: list[Rise]) -> _Sampled:
        """Read samples of lines, and return each with the events that no better sample covers."""

        is_large = self.source.is_large(self.scope.with_baseline, self.context)

        def sample_of(kind: LineFilter, services: tuple[str, ...]) -> Sample:
            is_own = len(services) == 1 and kind is not _ALL
            costly = is_large or (self.shortlist is not None and not is_own)
            aimed = (r for r in unusual if is_large and is_own and r.series.service in services)
            rises = [rise.shift.span for rise in aimed if rise.shift.span]
            line_filter = replace(kind, services=services)
            return Sample(line_filter, self.counts[kind], self.timeline, costly=costly, rises=rises)

        rising = list(dict.fromkeys(rise.series.service for rise in unusual))
        shortlist = (*self.scope.services, *rising, *self.shortlist) if self.shortlist else ()
        few = only or tuple(dict.fromkeys(shortlist))[:_MAX_SAMPLED_SERVICES]
        ordinary, failing = sample_of(_ALL, few), sample_of(_FAILURES, only)
        # One loud service could crowd the others out of a shared sample.
        asked = [name for name in self.scope.services if name in self.counts[_FAILURES].by_service]
        crowded = failing.sliced and not only
        singled_out = [*asked[:_MAX_OWN_SAMPLES], *rising[:_MAX_OWN_SAMPLES]] if crowded else []
        if crowded and not any(_is_severe(rise, self.scope) for rise in unusual):
            crashing = services_that_crash(self.source, self.timeline, self.context)
            singled_out += crashing[:_MAX_OWN_SAMPLES]
        dedicated = [sample_of(_FAILURES, (name,)) for name in dict.fromkeys(singled_out)]
        # A service's many warnings could likewise crowd out its few errors.
        loud = [s.filter.services for s in [failing] * bool(only) + dedicated if s.sliced]
        rare = [s for s in (sample_of(_ERRORS, name) for name in loud) if not s.sliced]
        if failing.sliced and few:
            others = tuple(name for name in few if name not in singled_out)
            failing = sample_of(_FAILURES, others) if others else dedicated[0]
        samples = list(dict.fromkeys([ordinary, failing, *dedicated, *rare]))
        self._read(samples)
        self._note_sampling(samples[1:])
        # A datastore logs few lines, and tells of locks and slow statements below warning level.
        seen = [line for sample in samples for line in sample.lines]
        products = products_of(only or sorted(self.counts[_ALL].by_service), seen)
        stores = [name for name, product in products.items() if product.role is Role.DATASTORE]
        stores.sort(key=lambda name: (name not in self.scope.services, name not in rising))
        stores = stores[:_MAX_OWN_SAMPLES] if ordinary.sliced or few else []
        of_stores = [sample_of(_ALL, (name,)) for name in stores]
        self._read(of_stores)
        normal = _normal_in(line for line in ordinary.lines if line.service not in stores)
        shared = _failures_in(line for line in failing.lines if line.service not in singled_out)
        sampled = [(ordinary, normal), *([] if failing in dedicated else [(failing, shared)])]
        sampled += [(sample, _failures_in(sample.lines)) for sample in dedicated]
        for sample in rare:
            services = sample.filter.services
            known = {e.line for _, events in sampled for e in events if e.service in services}
            sampled.append((sample, _without_templates_of(known, read_events(sample.lines))))
        return sampled + [(sample, _normal_in(sample.lines)) for sample in of_stores]

    def _read(self, samples: list[Sample]) -> None:
        requests = [request for sample in samples for request in sample.requests]
        batches = iter(self.source.read(requests, self.context) if requests else ())
        for sample in samples:
            sample.batches = [next(batches) for _ in sample.requests]
            sample.complete = not sample.sliced

    def _note_sampling(self, samples: list[Sample]) -> None:
        """Note a gap for sampled services, where a rare line shows only if it moves the count."""
        active = self.counts[_FAILURES].by_service
        whole = {name for s in samples if s.complete for name in s.filter.services or active}
        wanted = self.scope.services if self.scope.confined else sorted(active)
        if sampled := [name for name in wanted if name in active and name not in whole]:
            self.context.note_gap(
                f"A rare new error line can be missed in {listed(sampled, 1)}: logs were sampled.",
                signal=Signal.LOG_PATTERN,
            )

    def _recount(self, patterns: list[PatternCandidate]) -> list[PatternCandidate]:
        """Have the source count each pattern that a filter can select, to replace the estimate."""
        filters = [filter_for(p.template, p.sample.lines, p.sample.filter) for p in patterns]
        counts = self._count(self.timeline.span, list(dict.fromkeys(filter(None, filters))))
        checked, seen = [], set()
        for pattern, line_filter in zip(patterns, filters, strict=True):
            if not line_filter:
                checked.append(pattern)
            elif line_filter not in seen:
                seen.add(line_filter)
                series = self._series(line_filter, counts[line_filter])
                checked += exact_candidates(pattern.template, pattern.sample, series, line_filter)
        # Ordinary lines are sampled too thinly for an unconfirmed one to mean anything.
        return [pattern for pattern in checked if pattern.is_trouble or not pattern.estimated]

    def _pattern_facts(self, patterns: list[PatternCandidate]) -> Iterator[Evidence]:
        # A line that names a cause is routine only if it also occurs throughout the baseline.
        rises = [
            Rise(pattern.series, pattern.shift, pattern.filter or self._all_failures_like(pattern))
            for pattern in patterns
            if pattern.shift.tentative or not pattern.names_cause
            if pattern.filter or pattern.is_trouble
        ]
        repeated = self._recounts.recurrences(rises)
        for pattern, first_seen in zip(patterns, self._first_seen(patterns), strict=True):
            everything = self.counts[_ALL].by_service.get(pattern.series.service, {})
            fact = pattern_fact(pattern, first_seen, everything, self.scope)
            if self.on_request and pattern.is_ordinary:
                yield as_looked_up(fact)
            else:
                yield mark_recurring(fact, repeated.get(pattern.series))

    def _all_failures_like(self, pattern: PatternCandidate) -> LineFilter:
        """Return a broad filter to use for a pattern that no exact filter selects."""
        kind = _ERRORS if is_kind(pattern.example.line, LineKind.ERROR) else _FAILURES
        return replace(kind, services=(pattern.series.service,))

    def _series(self, line_filter: LineFilter, counts: LineCounts) -> Series:
        [service], query = line_filter.services, self._query(line_filter)
        lines = self.timeline.binned(counts.by_service.get(service, {}))
        return self.timeline.series(service, Signal.LOG_PATTERN, "log pattern", lines, query)

    def _count(self, span: Span, filters: list[LineFilter]) -> dict[LineFilter, LineCounts]:
        step = self.timeline.step
        counts = self.source.count(span, step, filters, self.context) if filters else []
        return dict(zip(filters, counts, strict=True))

    def _first_seen(self, patterns: list[PatternCandidate]) -> list[float]:
        unsure = [pattern for pattern in patterns if pattern.filter and not pattern.sample.complete]
        requests = [LineRequest(self.timeline.span, p.filter, 1) for p in unsure if p.filter]
        batches = attempt("date log patterns", partial(self.source.read, requests), self.context)
        answers = zip(unsure, batches or (), strict=False)
        exact = {pattern.series: lines[0].time for pattern, lines in answers if lines}
        return [exact.get(pattern.series, pattern.template.events[0].time) for pattern in patterns]


def _is_failure(event: LogEvent) -> bool:
    """Return whether an event is a real failure, and not just a line such as errors=0."""
    return is_kind(event.line, LineKind.FAILURE) and (event.is_trouble or bool(event.exception))


def _normal_in(lines: Iterable[LogLine]) -> list[LogEvent]:
    return [event for event in read_events(lines) if not _is_failure(event)]


def _failures_in(lines: Iterable[LogLine]) -> list[LogEvent]:
    return [event for event in read_events(lines) if event.is_trouble or event.exception]


def _without_templates_of(known: set[str], events: list[LogEvent]) -> list[LogEvent]:
    """Return the events whose template matches none of the `known` lines."""
    unknown = (
        t for t in mine_templates(events) if known.isdisjoint(event.line for event in t.events)
    )
    return [event for template in unknown for event in template.events]


def _is_severe(rise: Rise, scope: Scope) -> bool:
    """Return whether this rise alone rules out `healthy`."""
    shift = rise.shift
    lasts = not shift.ended or bool(shift.span and is_too_long_to_excuse(shift.span, scope))
    return shift.strength >= _SEVERE_STRENGTH and lasts


def _is_routine(recurrence: Recurrence | None) -> bool:
    return bool(recurrence and recurrence.is_routine)


def _covers(rise: Rise, time: float) -> bool:
    span = rise.shift.span
    return bool(span and span.start <= time <= span.end + rise.series.step)


def _is_mostly_in(whole: Rise, parts: list[Rise]) -> bool:
    """Return whether overlapping rises of the same service make up most of `whole`."""

    def excess(rise: Rise) -> float:
        count = rise.shift.counts.count if rise.shift.counts else 0
        return count * (1 - rise.shift.before / rise.shift.during)

    span = whole.shift.span
    same_service = [rise for rise in parts if rise.series.service == whole.series.service]
    overlapping = [r for r in same_service if r.shift.span and span and r.shift.span.overlaps(span)]
    return sum(map(excess, overlapping)) >= 0.7 * excess(whole)


def reaches_window(lines: LineCounts, step: int, scope: Scope) -> bool:
    return max(lines.by_step, default=0) + step > scope.start
