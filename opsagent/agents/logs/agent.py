"""The sweep: count on the source, sample, mine, then have the source count what stood out."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opsagent.agents.facts import fact
from opsagent.agents.logs.exceptions import exception_facts
from opsagent.agents.logs.patterns import Candidate, candidates, pattern_fact
from opsagent.agents.logs.sampling import Sample
from opsagent.agents.logs.timeline import Timeline, counting_grid, summed
from opsagent.agents.worker import Assignment
from opsagent.analysis.change import Shift
from opsagent.analysis.discounts import repeats
from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.levels import is_kind
from opsagent.domain.context import Context
from opsagent.domain.errors import SourceError
from opsagent.domain.evidence import Evidence, Finding, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.time import Span
from opsagent.domain.units import counted
from opsagent.sources.protocols import LogSource, Sources

_ALL, _TROUBLE, _ERRORS = map(LineFilter, (LineKind.ALL, LineKind.TROUBLE, LineKind.ERROR))
# These bound the number of queries, however many services there are.
_CLOSER_LOOKS = 3
_MOST_PATTERNS = 8
_PATTERNS_A_SERVICE = 3


class LogAgent:
    id = "log-agent"
    description = "Count each service's error lines, and find log patterns that are new or surging."

    def __init__(self, sources: Sources) -> None:
        self._source = sources.logs

    def unavailable(self) -> str | None:
        return None if self._source else "No logs were given (--loki or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        assert self._source
        scope, context = assignment.scope, assignment.context
        grid, step = counting_grid(scope.with_baseline)
        lines, trouble, errors = self._source.count(grid, step, [_ALL, _TROUBLE, _ERRORS], context)
        if max(summed(lines), default=0) + step <= scope.start:
            gap = Gap(text=f"{self._source.name} has no log lines in the window.")
            return Finding(has_data=False, gaps=(gap,))
        timeline = Timeline.covering(lines, trouble, grid, step, scope.window)
        sweep = _Sweep(self._source, scope, context, timeline)
        return Finding(evidence=tuple(sweep.evidence(lines, trouble, errors)))


@dataclass(frozen=True)
class _Sweep:
    source: LogSource
    scope: Scope
    context: Context
    timeline: Timeline

    def evidence(
        self, lines: LineCounts, trouble: LineCounts, errors: LineCounts
    ) -> Iterator[Evidence]:
        logging = [
            name for name, at in lines.by_service.items() if max(at) >= self.timeline.compared.start
        ]
        if not (rates := self._rates(_ERRORS, errors, logging)):
            self.context.note_gap("The logs are too short to tell what is usual in them.")
            return
        self._note_coverage()
        sampled = self._sample(lines, trouble)
        found = [
            candidate
            for sample, events in sampled
            for candidate in candidates(sample, events, self._query(sample.filter))
        ]
        patterns = self._recount(self._strongest(found))
        routine = self._routine(rates, patterns)
        first_lines = defaultdict(list)
        for pattern, first_seen in zip(patterns, self._first_seen(patterns), strict=True):
            first_lines[pattern.series.service].append(first_seen)
            yield pattern_fact(pattern, first_seen, self.scope, pattern.series in routine)
        errors_of = {}
        for series, shift in rates:
            dated = self.timeline.dated(shift, first_lines[series.service])
            errors_of[series.service] = fact(series, dated, self.scope, routine=series in routine)
        yield from errors_of.values()
        for sample, events in sampled[1:]:  # exceptions are trouble, which the first leaves out
            query = self._query(sample.filter)
            yield from exception_facts(sample, events, query, self.scope, errors_of)

    def _query(self, line_filter: LineFilter) -> str:
        return self.source.count_query(line_filter, self.timeline.step)

    def _note_coverage(self) -> None:
        covered, looked = self.timeline.span, self.scope.with_baseline
        if covered.seconds < looked.seconds / 2:
            first, last = self.scope.clock(covered.start), self.scope.clock(covered.end)
            self.context.note_gap(f"The logs cover only {first} to {last}.")

    def _rates(
        self, line_filter: LineFilter, counts: LineCounts, services: list[str]
    ) -> list[tuple[Series, Shift]]:
        rates = []
        for service in sorted(services):
            lines = self.timeline.binned(counts.by_service.get(service, {}))
            query = self._query(replace(line_filter, services=(service,)))
            series = self.timeline.series(service, Signal.LOG_ERRORS, "error lines", lines, query)
            if shift := self.timeline.shift(series):
                rates.append((series, shift))
        return rates

    def _sample(
        self, lines: LineCounts, trouble: LineCounts
    ) -> list[tuple[Sample, list[LogEvent]]]:
        """Each sample, with the events that no better sample covers."""
        ordinary, troubled = (
            Sample(_ALL, lines, self.timeline),
            Sample(_TROUBLE, trouble, self.timeline),
        )
        # One loud service could crowd the others out of a shared sample.
        closer = self._worth_a_closer_look(trouble) if troubled.sliced else []
        own = [
            Sample(replace(_TROUBLE, services=(name,)), trouble, self.timeline) for name in closer
        ]
        samples = [ordinary, troubled, *own]
        batches = iter(self.source.read([r for s in samples for r in s.requests], self.context))
        for sample in samples:
            sample.batches = [next(batches) for _ in sample.requests]
        calm = [e for e in read_events(ordinary.lines) if not is_kind(e.line, LineKind.TROUBLE)]
        others = read_events(line for line in troubled.lines if line.service not in closer)
        return [(ordinary, calm), (troubled, others), *((s, read_events(s.lines)) for s in own)]

    def _worth_a_closer_look(self, trouble: LineCounts) -> list[str]:
        rates = self._rates(_TROUBLE, trouble, list(trouble.by_service))
        rates.sort(key=lambda rate: -rate[1].strength)
        asked = [name for name in self.scope.services if name in trouble.by_service]
        risen = [series.service for series, shift in rates if shift.span]
        return list(dict.fromkeys([*asked[:_CLOSER_LOOKS], *risen[:_CLOSER_LOOKS]]))

    def _strongest(self, found: list[Candidate]) -> list[Candidate]:
        chosen, taken = [], Counter[str]()
        for candidate in sorted(
            found, key=lambda one: (one.troubling, one.shift.strength), reverse=True
        ):
            taken[candidate.series.service] += 1
            if taken[candidate.series.service] <= _PATTERNS_A_SERVICE:
                chosen.append(candidate)
        chosen.sort(key=lambda c: (not c.troubling, c.series.service not in self.scope.services))
        del chosen[_MOST_PATTERNS:]
        if left_out := sum(one.troubling for one in found) - sum(one.troubling for one in chosen):
            self.context.note_gap(
                f"Left out {counted(left_out, 'weaker warning or error pattern')}."
            )
        return chosen

    def _recount(self, found: list[Candidate]) -> list[Candidate]:
        """A sample only suggests. Where a filter can single a pattern out, the source counts it."""
        filters = [candidate.find_filter() for candidate in found]
        counts = self._count(self.timeline.span, [one for one in filters if one])
        checked = [
            candidate.recounted(one, counts[one], self._query(one)) if one else candidate
            for candidate, one in zip(found, filters, strict=True)
        ]
        # Ordinary lines are sampled too thinly for an unconfirmed one to mean anything.
        return [one for one in checked if one and (one.troubling or not one.estimated)]

    def _count(self, span: Span, filters: list[LineFilter]) -> dict[LineFilter, LineCounts]:
        counts = (
            self.source.count(span, self.timeline.step, filters, self.context) if filters else []
        )
        return dict(zip(filters, counts, strict=True))

    def _first_seen(self, patterns: list[Candidate]) -> list[float]:
        unsure = [pattern for pattern in patterns if pattern.filter and pattern.sample.sliced]
        requests = [LineRequest(self.timeline.span, p.filter, 1) for p in unsure if p.filter]
        answers = zip(unsure, self.source.read(requests, self.context), strict=True)
        exact = {pattern.series: lines[0].time for pattern, lines in answers if lines}
        return [exact.get(pattern.series, pattern.template.events[0].time) for pattern in patterns]

    def _routine(self, rates: list[tuple[Series, Shift]], patterns: list[Candidate]) -> set[Series]:
        """The series that rose just as they did a day earlier. A named failure is never routine."""
        failing = {pattern.series.service for pattern in patterns if pattern.telling}
        risen = [(series, shift, _ERRORS) for series, shift in rates if shift.span]
        risen += [(p.series, p.shift, p.filter) for p in patterns if p.filter]
        risen = [one for one in risen if one[0].service not in failing]
        offset = self.scope.day_earlier // self.timeline.step * self.timeline.step
        earlier = replace(self.timeline, span=self.timeline.span.shifted(offset))
        try:
            counts = self._count(earlier.span, list(dict.fromkeys(one[2] for one in risen)))
        except SourceError as error:
            self.context.note_gap(f"Could not compare with the day before: {error}", partial=True)
            return set()
        routine = set()
        for series, shift, line_filter in risen:
            lines = earlier.binned(counts[line_filter].by_service.get(series.service, {}))
            twin = earlier.series(
                series.service, series.signal, series.measure, lines, series.query
            )
            if repeats(shift, twin, offset, earlier.floor):
                routine.add(series)
        return routine
