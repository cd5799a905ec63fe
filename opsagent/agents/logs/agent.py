"""The sweep of log-agent: error counts, and patterns mined from a sample of lines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opsagent.agents.base import Agent, Assignment, Host, Lead, Tool, attempt
from opsagent.agents.evidence import recurring, shift_fact
from opsagent.agents.logs.counts import (
    Recounts,
    Rise,
    narrow_to_budget,
    services_that_crash,
    services_with_more_failures,
    silences,
)
from opsagent.agents.logs.patterns import (
    PatternCandidate,
    candidates,
    exception_facts,
    filter_for,
    judged,
    pattern_fact,
    slower_lines,
    steady_pattern_fact,
    strongest,
)
from opsagent.agents.logs.sampling import Sample, Timeline, counting_grid, summed
from opsagent.agents.skills import prompt_text
from opsagent.analysis.changepoint import Shift
from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.levels import is_kind
from opsagent.analysis.logs.templates import Template, mine
from opsagent.analysis.trend import Recurrence
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Finding, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal
from opsagent.sources.protocols import LogSource
from opsagent.util.units import Span, listed

_ALL, _FAILURES, _ERRORS = map(LineFilter, (LineKind.ALL, LineKind.FAILURE, LineKind.ERROR))
_MEASURES = {_ERRORS: "error lines", _FAILURES: "lines with warnings or failure words"}
# These bound the number of queries, however many services there are.
_CLOSER_LOOKS = 3
_MAX_SAMPLED = 6
_GRAVE_STRENGTH = 20

_Sampled = list[tuple[Sample, list[LogEvent]]]


@dataclass(frozen=True)
class LogSweep:
    source: LogSource
    scope: Scope
    context: Context
    timeline: Timeline
    counts: Mapping[LineFilter, LineCounts]
    # Where there are very many lines: the only services whose errors were counted on their own.
    shortlist: tuple[str, ...] | None = None

    @classmethod
    def open(cls, source: LogSource, scope: Scope, context: Context) -> "LogSweep | None":
        """None where the window has no lines."""
        grid, step = counting_grid(scope.with_baseline)
        filters = [_ALL, _FAILURES]
        counts = dict(zip(filters, source.count(grid, step, filters, context), strict=True))
        if max(summed(counts[_ALL]), default=0) + step <= scope.start:
            return None
        timeline = Timeline.covering(counts[_ALL], LineCounts({}), grid, step, scope.window)
        risen = services_with_more_failures(counts[_ALL], counts[_FAILURES], timeline)
        shortlist = None if risen is None else tuple(dict.fromkeys([*scope.services, *risen]))
        counts[_ERRORS] = LineCounts({})
        if shortlist != ():
            errors = [replace(_ERRORS, services=shortlist or ())]
            found = attempt("count errors", lambda c: source.count(grid, step, errors, c), context)
            [counts[_ERRORS]] = found or [LineCounts({})]
            shortlist = shortlist if found else ()
        timeline = Timeline.covering(counts[_ALL], counts[_ERRORS], grid, step, scope.window)
        return cls(source, scope, context, timeline, counts, shortlist)

    def evidence(self, only: tuple[str, ...] = ()) -> Iterator[Evidence]:
        """Of all services, or of `only` these, which then have the samples to themselves."""
        logging = sorted(
            name
            for name, steps in self.counts[_ALL].by_service.items()
            if max(steps) >= self.timeline.compared.start and (name in only or not only)
        )
        counted = [name for name in logging if self.shortlist is None or name in self.shortlist]
        errors, failures = self._rates(_ERRORS, counted), self._rates(_FAILURES, logging)
        if not failures:
            text = "The logs are too short to tell what is usual in them."
            self.context.note_gap(text, blind=self._has_lines_in_window(_FAILURES))
            return
        self._note_coverage()
        risen = [one for one in errors if one.shift.span]
        # A rise that the error lines share says no more than they do.
        risen += [one for one in failures if one.shift.span and not _is_mostly(one, risen)]
        repeated = self._recounts.recurrences(risen)
        news = [one for one in risen if not _is_routine(repeated.get(one.series))]
        news.sort(key=lambda one: -one.shift.strength)
        mined = attempt(
            "look for log patterns", lambda c: self._with(c)._mine(only, news), self.context
        )
        sampled, patterns = mined or ([], [])
        pattern_facts = list(self._pattern_facts(patterns))
        yield from pattern_facts
        totals = self._totals(errors, failures, news, sampled)
        dates = self._recounts.finer_onsets([one for one in totals if one.shift.span])
        for one in (one for one in pattern_facts if one.pattern):
            dates.setdefault(one.service, []).append(one.pattern.first_seen if one.pattern else 0)
        by_service = defaultdict(list)
        for series, shift, _ in totals:
            dated = self.timeline.dated(shift, dates.get(series.service, []))
            found = recurring(shift_fact(series, dated, self.scope), repeated.get(series))
            by_service[series.service].append(found)
            yield found
        for sample, events in sampled[1:]:  # exceptions are failures, which the first leaves out
            query = self._query(sample.filter)
            yield from exception_facts(sample, events, query, self.scope, by_service)
        for sample, _ in sampled[:1]:
            yield from slower_lines(sample.lines, self._query(sample.filter), self.scope)

    def silences(self) -> Iterator[Evidence]:
        return silences(self.source, self.counts[_ALL], self.timeline, self.scope)

    def measure(self, templates: list[Template], lines: list[LogLine]) -> Iterator[Evidence]:
        """Counts templates from any lines over the whole baseline and window.

        How the lines were chosen has no part in the count, so a search cannot shape a curve.
        """
        sample = Sample(_ALL, self.counts[_ALL], self.timeline, [lines], complete=False)
        filters = {one: found for found in templates if (one := filter_for(found, lines, _ALL))}
        risen = []
        for line_filter, counts in self._count(self.timeline.span, list(filters)).items():
            template, series = filters[line_filter], self._series(line_filter, counts)
            if found := judged(template, sample, series, line_filter):
                risen += found
            elif self.timeline.shifts(series):
                yield steady_pattern_fact(template, series, self.timeline, self.scope)
        yield from self._pattern_facts(risen)

    @property
    def _recounts(self) -> Recounts:
        return Recounts(self.source, self.timeline, self.scope, self.context)

    def _with(self, context: Context) -> "LogSweep":
        return replace(self, context=context)

    def _query(self, line_filter: LineFilter) -> str:
        return self.source.count_query(line_filter, self.timeline.step)

    def _has_lines_in_window(self, kind: LineFilter) -> bool:
        return max(summed(self.counts[kind]), default=0) >= self.timeline.compared.start

    def _note_coverage(self) -> None:
        covered, looked = self.timeline.span, self.scope.with_baseline
        if covered.seconds < looked.seconds / 2:
            first, last = self.scope.clock(covered.start), self.scope.clock(covered.end)
            self.context.note_gap(f"The logs cover only {first} to {last}.")

    def _rates(self, kind: LineFilter, services: Sequence[str]) -> list[Rise]:
        """Of each service: its episodes, or else one shift that says it stayed normal."""
        found: list[Rise] = []
        for service in services:
            own = replace(kind, services=(service,))
            lines = self.timeline.binned(self.counts[kind].by_service.get(service, {}))
            measure, query = _MEASURES[kind], self._query(own)
            series = self.timeline.series(service, Signal.LOG_ERRORS, measure, lines, query)
            found += (Rise(replace(series), shift, own) for shift in self.timeline.shifts(series))
        return found

    def _totals(
        self, errors: list[Rise], failures: list[Rise], news: list[Rise], sampled: _Sampled
    ) -> list[Rise]:
        """Each service's error lines; or its failures, where errors could not be told apart."""
        events = [event for _, own in sampled for event in own]
        levelled = {event.service for event in events if event.level}
        # A count of zero means nothing where no line has a level that is understood.
        unlevelled = {event.service for event in events} - levelled
        totals = [r for r in errors if r.series.service not in unlevelled or r.series.values.any()]
        told = {one.series.service for one in totals}
        lines = [line for sample, _ in sampled[1:] for line in sample.lines]
        for one in failures:
            name, shift = one.series.service, one.shift
            # Where its lines were read, their patterns say what they are.
            unread = one in news and not any(
                line.service == name and _holds(one, line.time) for line in lines
            )
            if unread:
                totals.append(one._replace(shift=replace(shift, tentative=True)))
            elif name not in told:
                told.add(name)
                own = (event for event in events if event.service == name and event.is_trouble)
                real = any(_holds(one, event.time) for event in own)
                plain = Shift(shift.before, shift.during, counts=shift.counts)
                totals.append(one._replace(shift=replace(shift, tentative=True) if real else plain))
        return totals

    def _mine(
        self, only: tuple[str, ...], news: list[Rise]
    ) -> tuple[_Sampled, list[PatternCandidate]]:
        sampled = self._sample(only, news)
        found = [
            candidate
            for sample, events in sampled
            for candidate in candidates(sample, events, self._query(sample.filter))
        ]
        rising = {one.series.service for one in news}
        return sampled, self._recount(strongest(found, rising, self.scope, self.context))

    def _sample(self, only: tuple[str, ...], news: list[Rise]) -> _Sampled:
        """Each sample, with the events that no better sample covers."""

        def sample_of(kind: LineFilter, services: tuple[str, ...]) -> Sample:
            costly = self.shortlist is not None and (len(services) != 1 or kind is _ALL)
            line_filter = replace(kind, services=services)
            return Sample(line_filter, self.counts[kind], self.timeline, costly=costly)

        rising = list(dict.fromkeys(one.series.service for one in news))
        shortlist = (*self.scope.services, *rising, *self.shortlist) if self.shortlist else ()
        few = only or tuple(dict.fromkeys(shortlist))[:_MAX_SAMPLED]
        ordinary, failing = sample_of(_ALL, few), sample_of(_FAILURES, only)
        # One loud service could crowd the others out of a shared sample.
        asked = [name for name in self.scope.services if name in self.counts[_FAILURES].by_service]
        closer = (
            [*asked[:_CLOSER_LOOKS], *rising[:_CLOSER_LOOKS]] if failing.sliced and not only else []
        )
        if failing.sliced and not only and not any(_is_grave(one) for one in news):
            closer += services_that_crash(self.source, self.timeline, self.context)[:_CLOSER_LOOKS]
        own = [sample_of(_FAILURES, (name,)) for name in dict.fromkeys(closer)]
        # And its warnings could crowd out its few errors.
        loud = [one.filter.services for one in [failing] * bool(only) + own if one.sliced]
        rare = [one for one in (sample_of(_ERRORS, name) for name in loud) if not one.sliced]
        if failing.sliced and few:
            failing = sample_of(_FAILURES, tuple(n for n in few if n not in closer) or few)
        samples = [ordinary, failing, *own, *rare]
        batches = iter(self.source.read([r for s in samples for r in s.requests], self.context))
        for sample in samples:
            sample.batches = [next(batches) for _ in sample.requests]
            sample.complete = not sample.sliced
        self._note_sampling(samples[1:])
        calm = [event for event in read_events(ordinary.lines) if not _is_failure(event)]
        others = _failures_in(line for line in failing.lines if line.service not in closer)
        found = [(ordinary, calm), (failing, others), *((s, _failures_in(s.lines)) for s in own)]
        for sample in rare:
            known = {
                e.line for _, events in found for e in events if e.service in sample.filter.services
            }
            found.append((sample, _without_templates_of(known, read_events(sample.lines))))
        return found

    def _note_sampling(self, samples: list[Sample]) -> None:
        """Among many failing lines, a rare one is seen only if it moves their count."""
        logging = self.counts[_FAILURES].by_service
        whole = {n for s in samples if s.complete for n in s.filter.services or logging}
        wanted = self.scope.services if self.scope.confined else sorted(logging)
        if sampled := [name for name in wanted if name in logging and name not in whole]:
            self.context.note_gap(
                f"A rare new error line can be missed in {listed(sampled, 1)}: logs were sampled.",
                signal=Signal.LOG_PATTERN,
            )

    def _recount(self, found: list[PatternCandidate]) -> list[PatternCandidate]:
        """A sample only suggests. Where a filter can single a pattern out, the source counts it."""
        filters = [filter_for(one.template, one.sample.lines, one.sample.filter) for one in found]
        counts = self._count(self.timeline.span, list(dict.fromkeys(filter(None, filters))))
        checked, seen = [], set()
        for candidate, one in zip(found, filters, strict=True):
            if not one:
                checked.append(candidate)
            elif one not in seen:
                seen.add(one)
                series = self._series(one, counts[one])
                checked += judged(candidate.template, candidate.sample, series, one)
        # Ordinary lines are sampled too thinly for an unconfirmed one to mean anything.
        return [one for one in checked if one.troubling or not one.estimated]

    def _pattern_facts(self, patterns: list[PatternCandidate]) -> Iterator[Evidence]:
        # A named failure that comes back is never routine; one that never went away can be.
        rises = [
            Rise(one.series, one.shift, one.filter or self._all_failures_like(one))
            for one in patterns
            if one.shift.tentative or not one.telling
            if one.filter or one.troubling
        ]
        repeated = self._recounts.recurrences(rises)
        for one, first_seen in zip(patterns, self._first_seen(patterns), strict=True):
            everything = self.counts[_ALL].by_service.get(one.series.service, {})
            found = pattern_fact(one, first_seen, everything, self.scope)
            yield recurring(found, repeated.get(one.series))

    def _all_failures_like(self, pattern: PatternCandidate) -> LineFilter:
        """Stands in for a pattern that no filter singles out."""
        kind = _ERRORS if is_kind(pattern.example.line, LineKind.ERROR) else _FAILURES
        return replace(kind, services=(pattern.series.service,))

    def _series(self, line_filter: LineFilter, counts: LineCounts) -> Series:
        [service], query = line_filter.services, self._query(line_filter)
        lines = self.timeline.binned(counts.by_service.get(service, {}))
        return self.timeline.series(service, Signal.LOG_PATTERN, "log pattern", lines, query)

    def _count(self, span: Span, filters: list[LineFilter]) -> dict[LineFilter, LineCounts]:
        counts = (
            self.source.count(span, self.timeline.step, filters, self.context) if filters else []
        )
        return dict(zip(filters, counts, strict=True))

    def _first_seen(self, patterns: list[PatternCandidate]) -> list[float]:
        unsure = [one for one in patterns if one.filter and not one.sample.complete]
        requests = [LineRequest(self.timeline.span, one.filter, 1) for one in unsure if one.filter]
        found = attempt("date log patterns", lambda c: self.source.read(requests, c), self.context)
        answers = zip(unsure, found or (), strict=False)
        exact = {pattern.series: lines[0].time for pattern, lines in answers if lines}
        return [exact.get(pattern.series, pattern.template.events[0].time) for pattern in patterns]


def _is_failure(event: LogEvent) -> bool:
    """The source's sieve also lets lines through that only hold such a word, as in errors=0."""
    return is_kind(event.line, LineKind.FAILURE) and (event.is_trouble or bool(event.exception))


def _failures_in(lines: Iterable[LogLine]) -> list[LogEvent]:
    return [event for event in read_events(lines) if event.is_trouble or event.exception]


def _without_templates_of(known: set[str], events: list[LogEvent]) -> list[LogEvent]:
    """The events of the templates that have none of these lines."""
    unknown = (one for one in mine(events) if known.isdisjoint(e.line for e in one.events))
    return [event for template in unknown for event in template.events]


def _is_grave(rise: Rise) -> bool:
    """Whether it rules `healthy` out by itself."""
    return rise.shift.strength >= _GRAVE_STRENGTH and not rise.shift.ended


def _is_routine(recurrence: Recurrence | None) -> bool:
    return bool(recurrence and recurrence.is_routine)


def _holds(rise: Rise, time: float) -> bool:
    span = rise.shift.span
    return bool(span and span.start <= time <= span.end + rise.series.step)


def _is_mostly(whole: Rise, parts: list[Rise]) -> bool:
    def excess(one: Rise) -> float:
        count = one.shift.counts.count if one.shift.counts else 0
        return count * (1 - one.shift.before / one.shift.during)

    own = [
        one
        for one in parts
        if one.series.service == whole.series.service
        if one.shift.span and whole.shift.span and one.shift.span.overlaps(whole.shift.span)
    ]
    return sum(map(excess, own)) >= 0.7 * excess(whole)


class LogAgent(Agent):
    id = "log-agent"
    description = "Count each service's error lines, and find log patterns that are new or surging."

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._source = host.logs

    def unavailable(self) -> str | None:
        return None if self._source else "No logs were given (--loki or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        assert self._source
        skipped = tuple(filter(None, [narrow_to_budget(self._source, assignment)]))
        if survey := LogSweep.open(self._source, assignment.scope, assignment.context):
            return Finding(evidence=(*survey.evidence(), *survey.silences()), gaps=skipped)
        gap = Gap(text=f"{self._source.name} has no log lines in the window.")
        return Finding(has_data=False, gaps=skipped or (gap,))

    def instructions(self) -> str:
        return prompt_text(self.id)

    def tools(self, lead: Lead) -> list[Tool]:
        from opsagent.agents.logs.tools import LogTools

        return LogTools(self._source, lead).all()
