"""Count on the source, sample, mine, then have the source count what stood out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from opsagent.agents.extras import attempt
from opsagent.agents.facts import fact
from opsagent.agents.logs.exceptions import exception_facts
from opsagent.agents.logs.patterns import (
    Candidate,
    candidates,
    filter_for,
    judged,
    pattern_fact,
    steady_pattern_fact,
)
from opsagent.agents.logs.recounts import finer_onsets, routine_series
from opsagent.agents.logs.sampling import Sample
from opsagent.agents.logs.screening import stirring
from opsagent.agents.logs.selection import strongest
from opsagent.agents.logs.silence import silences
from opsagent.agents.logs.timeline import Timeline, counting_grid, summed
from opsagent.analysis.change import Shift
from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.levels import is_kind
from opsagent.analysis.logs.templates import Template
from opsagent.domain.context import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.time import Span
from opsagent.sources.protocols import LogSource

_ALL, _TROUBLE, _ERRORS = map(LineFilter, (LineKind.ALL, LineKind.TROUBLE, LineKind.ERROR))
# These bound the number of queries, however many services there are.
_CLOSER_LOOKS = 3
_MOST_SAMPLED = 6
_Sampled = list[tuple[Sample, list[LogEvent]]]


@dataclass(frozen=True)
class Survey:
    source: LogSource
    scope: Scope
    context: Context
    timeline: Timeline
    counts: Mapping[LineFilter, LineCounts]
    # Where there are very many lines: the only services whose errors were counted on their own.
    shortlist: tuple[str, ...] | None = None

    @classmethod
    def open(cls, source: LogSource, scope: Scope, context: Context) -> "Survey | None":
        """None where the window has no lines."""
        grid, step = counting_grid(scope.with_baseline)
        filters = [_ALL, _TROUBLE]
        counts = dict(zip(filters, source.count(grid, step, filters, context), strict=True))
        if max(summed(counts[_ALL]), default=0) + step <= scope.start:
            return None
        timeline = Timeline.covering(counts[_ALL], counts[_TROUBLE], grid, step, scope.window)
        risen = stirring(counts[_ALL], counts[_TROUBLE], timeline)
        shortlist = None if risen is None else tuple(dict.fromkeys([*scope.services, *risen]))
        counts[_ERRORS] = LineCounts({})
        if shortlist != ():
            errors = [replace(_ERRORS, services=shortlist or ())]
            found = attempt("count errors", lambda c: source.count(grid, step, errors, c), context)
            [counts[_ERRORS]] = found or [LineCounts({})]
            shortlist = shortlist if found else ()
        return cls(source, scope, context, timeline, counts, shortlist)

    def evidence(self, only: tuple[str, ...] = ()) -> Iterator[Evidence]:
        """Of all services, or of `only` these, which then have the samples to themselves."""
        logging = [
            name
            for name, steps in self.counts[_ALL].by_service.items()
            if max(steps) >= self.timeline.compared.start and (name in only or not only)
        ]
        if not (rates := self._rates(_ERRORS, logging)):
            self.context.note_gap("The logs are too short to tell what is usual in them.")
            return
        self._note_coverage()
        mined = attempt("look for log patterns", lambda c: self._with(c)._mine(only), self.context)
        sampled, patterns, firsts = mined or ([], [], [])
        routine = routine_series(
            self.source, self.timeline, rates, patterns, self.scope, self.context
        )
        first_lines = defaultdict(list)
        for pattern, first_seen in zip(patterns, firsts, strict=True):
            first_lines[pattern.series.service].append(first_seen)
            yield pattern_fact(pattern, first_seen, self.scope, pattern.series in routine)
        onsets = finer_onsets(self.source, rates, self.scope, self.context)
        errors_of = {}
        for series, shift in rates:
            dates = first_lines[series.service] or onsets.get(series.service, [])
            dated = self.timeline.dated(shift, dates)
            errors_of[series.service] = fact(series, dated, self.scope, routine=series in routine)
        yield from errors_of.values()
        for sample, events in sampled[1:]:  # exceptions are trouble, which the first leaves out
            query = self._query(sample.filter)
            yield from exception_facts(sample, events, query, self.scope, errors_of)

    def silences(self) -> Iterator[Evidence]:
        return silences(self.source, self.counts[_ALL], self.timeline, self.scope)

    def _with(self, context: Context) -> "Survey":
        return replace(self, context=context)

    def _mine(self, only: tuple[str, ...]) -> tuple[_Sampled, list[Candidate], list[float]]:
        sampled = self._sample(only)
        found = [
            candidate
            for sample, events in sampled
            for candidate in candidates(sample, events, self._query(sample.filter))
        ]
        patterns = self._recount(strongest(found, self.scope, self.context))
        return sampled, patterns, self._first_seen(patterns)

    def measure(self, templates: list[Template], lines: list[LogLine]) -> Iterator[Evidence]:
        """Counts templates from any lines over the whole baseline and window.

        How the lines were chosen has no part in the count, so a search cannot shape a curve.
        """
        sample = Sample(_ALL, self.counts[_ALL], self.timeline, [lines], complete=False)
        filters = {one: found for found in templates if (one := filter_for(found, lines))}
        risen = []
        for line_filter, counts in self._count(self.timeline.span, list(filters)).items():
            template, series = filters[line_filter], self._series(line_filter, counts)
            if candidate := judged(template, sample, series, line_filter):
                risen.append(candidate)
            elif self.timeline.shift(series):
                yield steady_pattern_fact(template, series, self.timeline, self.scope)
        routine = routine_series(self.source, self.timeline, [], risen, self.scope, self.context)
        for pattern, first_seen in zip(risen, self._first_seen(risen), strict=True):
            yield pattern_fact(pattern, first_seen, self.scope, pattern.series in routine)

    def _query(self, line_filter: LineFilter) -> str:
        return self.source.count_query(line_filter, self.timeline.step)

    def _note_coverage(self) -> None:
        covered, looked = self.timeline.span, self.scope.with_baseline
        if covered.seconds < looked.seconds / 2:
            first, last = self.scope.clock(covered.start), self.scope.clock(covered.end)
            self.context.note_gap(f"The logs cover only {first} to {last}.")

    def _rates(self, line_filter: LineFilter, services: list[str]) -> list[tuple[Series, Shift]]:
        rates = []
        for service in sorted(services):
            listed = self.shortlist is None or service in self.shortlist
            kind, measure = (
                (line_filter, "error lines") if listed else (_TROUBLE, "warning and error lines")
            )
            lines = self.timeline.binned(self.counts[kind].by_service.get(service, {}))
            query = self._query(replace(kind, services=(service,)))
            series = self.timeline.series(service, Signal.LOG_ERRORS, measure, lines, query)
            if shift := self.timeline.shift(series):
                rates.append((series, shift))
        return rates

    def _sample(self, only: tuple[str, ...]) -> _Sampled:
        """Each sample, with the events that no better sample covers."""

        def sample_of(kind: LineFilter, services: tuple[str, ...]) -> Sample:
            costly = self.shortlist is not None and (len(services) != 1 or kind is _ALL)
            line_filter = replace(kind, services=services)
            return Sample(line_filter, self.counts[kind], self.timeline, costly=costly)

        few = only or (self.shortlist or ())[:_MOST_SAMPLED]
        ordinary, troubled = sample_of(_ALL, few), sample_of(_TROUBLE, only)
        # One loud service could crowd the others out of a shared sample.
        closer = self._worth_a_closer_look() if troubled.sliced and not only else []
        own = [sample_of(_TROUBLE, (name,)) for name in closer]
        if troubled.sliced and few:
            troubled = sample_of(_TROUBLE, tuple(n for n in few if n not in closer) or few)
        samples = [ordinary, troubled, *own]
        batches = iter(self.source.read([r for s in samples for r in s.requests], self.context))
        for sample in samples:
            sample.batches = [next(batches) for _ in sample.requests]
            sample.complete = not sample.sliced
        calm = [e for e in read_events(ordinary.lines) if not is_kind(e.line, LineKind.TROUBLE)]
        others = read_events(line for line in troubled.lines if line.service not in closer)
        return [(ordinary, calm), (troubled, others), *((s, read_events(s.lines)) for s in own)]

    def _worth_a_closer_look(self) -> list[str]:
        trouble = self.counts[_TROUBLE]
        rates = self._rates(
            _TROUBLE, list(trouble.by_service if self.shortlist is None else self.shortlist)
        )
        rates.sort(key=lambda rate: -rate[1].strength)
        asked = [name for name in self.scope.services if name in trouble.by_service]
        risen = [series.service for series, shift in rates if shift.span]
        return list(dict.fromkeys([*asked[:_CLOSER_LOOKS], *risen[:_CLOSER_LOOKS]]))

    def _recount(self, found: list[Candidate]) -> list[Candidate]:
        """A sample only suggests. Where a filter can single a pattern out, the source counts it."""
        filters = [filter_for(one.template, one.sample.lines) for one in found]
        counts = self._count(self.timeline.span, [one for one in filters if one])
        checked = [
            judged(candidate.template, candidate.sample, self._series(one, counts[one]), one)
            if one
            else candidate
            for candidate, one in zip(found, filters, strict=True)
        ]
        # Ordinary lines are sampled too thinly for an unconfirmed one to mean anything.
        return [one for one in checked if one and (one.troubling or not one.estimated)]

    def _series(self, line_filter: LineFilter, counts: LineCounts) -> Series:
        [service], query = line_filter.services, self._query(line_filter)
        lines = self.timeline.binned(counts.by_service.get(service, {}))
        return self.timeline.series(service, Signal.LOG_PATTERN, "log pattern", lines, query)

    def _count(self, span: Span, filters: list[LineFilter]) -> dict[LineFilter, LineCounts]:
        counts = (
            self.source.count(span, self.timeline.step, filters, self.context) if filters else []
        )
        return dict(zip(filters, counts, strict=True))

    def _first_seen(self, patterns: list[Candidate]) -> list[float]:
        unsure = [pattern for pattern in patterns if not pattern.sample.complete]
        requests = [LineRequest(self.timeline.span, p.filter, 1) for p in unsure if p.filter]
        answers = zip(
            [p for p in unsure if p.filter], self.source.read(requests, self.context), strict=True
        )
        exact = {pattern.series: lines[0].time for pattern, lines in answers if lines}
        return [exact.get(pattern.series, pattern.template.events[0].time) for pattern in patterns]
