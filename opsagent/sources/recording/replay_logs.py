"""Answers log queries from recorded counts and lines."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opsagent.analysis.logs.levels import matches_filter
from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.signals import Floats, Series
from opsagent.sources.recording import format
from opsagent.sources.recording.format import StoredAnswer, StoredRequest, filter_of, span_of
from opsagent.sources.recording.location import is_within
from opsagent.sources.recording.storage import Archive
from opsagent.util.units import Span, duration, listed

_NARROW_TO_WIDE = (LineKind.ERROR, LineKind.TROUBLE, LineKind.FAILURE, LineKind.ALL)

# With more of its slices empty than this, a sample is too thin to rely on.
_MAX_EMPTY_SHARE = 2 / 3


@dataclass(frozen=True)
class _LineBatch:
    filter: LineFilter
    span: Span
    lines: list[LogLine]
    complete_until: float  # up to this time, the batch has every line that matches its filter

    @classmethod
    def of(cls, answer: StoredAnswer) -> "_LineBatch":
        span, lines = span_of(answer), [LogLine(*line) for line in answer.lines]
        until = lines[-1].time if len(lines) >= answer.ask.limit else span.end
        return cls(filter_of(answer), span, lines, until if answer.is_complete else span.start)


class _RecordedLines:
    """Every recorded line, and the periods in which none is missing."""

    def __init__(self, answers: Iterable[StoredAnswer]) -> None:
        self._batches = sorted(map(_LineBatch.of, answers), key=lambda batch: batch.span.start)
        # Batches overlap, but a line that one batch has twice was logged twice.
        copies = Counter[LogLine]()
        for batch in self._batches:
            copies |= Counter(batch.lines)
        self._by_service: defaultdict[str, list[LogLine]] = defaultdict(list)
        for line in copies.elements():
            self._by_service[line.service].append(line)

    @property
    def services(self) -> set[str]:
        return set(self._by_service)

    def lines(self, line_filter: LineFilter, span: Span) -> list[LogLine]:
        matching = (
            line
            for service in line_filter.services or self._by_service
            for line in self._by_service.get(service, ())
            if span.start <= line.time < span.end and matches_filter(line, line_filter)
        )
        return sorted(matching, key=lambda line: line.time)

    def samples_of(self, line_filter: LineFilter) -> list[_LineBatch]:
        """Return the batches that are unbiased samples of this filter's lines."""
        return [batch for batch in self._batches if _includes(batch.filter, line_filter)]

    def complete_until(self, line_filter: LineFilter, start: float) -> float:
        for batch in self.samples_of(line_filter):
            if batch.span.start <= start:
                start = max(start, batch.complete_until)
        return start


@dataclass(frozen=True)
class _LineTally:
    lines: Floats  # in each step
    used: tuple[StoredAnswer, ...] = ()
    spread_from: int = 0  # a recorded step that had to be split evenly
    estimated: bool = False
    unfounded: bool = False  # estimated although no such line was sampled


@dataclass(frozen=True)
class _CountEstimator:
    """Derives one service's count from recorded counts and lines. `edges` bound the steps."""

    counts: Sequence[StoredAnswer]
    recorded: _RecordedLines
    edges: Floats

    def tally(self, wanted: LineFilter) -> _LineTally | None:
        counted = self.rebinned(wanted)
        if counted and not counted.spread_from:
            return counted
        return self._from_lines(wanted) or counted or self._estimated(wanted)

    def rebinned(self, wanted: LineFilter) -> _LineTally | None:
        """Join recorded counts end to end. The first and last step may reach past them."""
        same = [answer for answer in self.counts if _counts_the_same(filter_of(answer), wanted)]
        edges, step = self.edges, self.edges[1] - self.edges[0]
        lines, used, spread_from = np.zeros(len(edges) - 1), list[StoredAnswer](), 0
        reached = edges[0]
        while reached < edges[-1]:
            ahead = [answer for answer in same if span_of(answer).end > reached]
            fitting = [answer for answer in ahead if span_of(answer).start <= reached]
            if not (fitting or used):
                fitting = [answer for answer in ahead if span_of(answer).start < reached + step]
            if not fitting:
                break
            best = min(
                fitting, key=lambda a: (not a.is_complete, step % a.ask.step > 0, -a.ask.span[1])
            )
            cuts = np.clip(edges, max(reached, span_of(best).start), span_of(best).end)
            part = np.diff(_running_total(best, wanted.services[0], cuts))
            if part.any() and (cuts % best.ask.step).any():
                spread_from = max(spread_from, best.ask.step)
            lines += part
            used.append(best)
            reached = span_of(best).end
        return _LineTally(lines, tuple(used), spread_from) if reached > edges[-2] else None

    @property
    def _span(self) -> Span:
        return Span(self.edges[0], self.edges[-1])

    def _from_lines(self, wanted: LineFilter) -> _LineTally | None:
        if self.recorded.complete_until(wanted, self._span.start) < self._span.end:
            return None
        return _LineTally(self._binned(self.recorded.lines(wanted, self._span)))

    def _binned(self, lines: list[LogLine]) -> Floats:
        return np.histogram([line.time for line in lines], self.edges)[0].astype(float)

    def _estimated(self, wanted: LineFilter) -> _LineTally | None:
        """Scale the narrowest count that includes the wanted lines by their share of samples."""
        sampled = self.recorded.lines(wanted, Span(-np.inf, np.inf))
        wider = []
        for counted in dict.fromkeys(map(filter_of, self.counts)):
            narrowed = replace(counted, services=wanted.services)
            certain = _includes(narrowed, wanted)
            # Two wordings of one pattern pass the same lines, on the day before too.
            likely = (
                wanted.contains
                and sampled
                and all(matches_filter(line, narrowed) for line in sampled)
            )
            if (certain or likely) and (tally := self.rebinned(narrowed)):
                if certain and not tally.lines.any():
                    return tally
                wider.append((narrowed, tally))
        if not wider:
            return None
        base, tally = min(wider, key=lambda pair: pair[1].lines.sum())
        lines = np.maximum(tally.lines * self._shares(wanted, base), self._binned(sampled))
        return replace(tally, lines=lines, estimated=True, unfounded=not sampled)

    def _shares(self, wanted: LineFilter, base: LineFilter) -> Floats:
        starts = self.edges[:-1]
        sampled, matched = np.zeros(len(starts)), np.zeros(len(starts))
        everywhere: list[bool] = []
        for batch in self.recorded.samples_of(base):
            hits = [
                matches_filter(line, wanted) for line in batch.lines if matches_filter(line, base)
            ]
            everywhere += hits
            inside = (self.edges[1:] > batch.span.start) & (starts < batch.span.end)
            sampled[inside] += len(hits)
            matched[inside] += sum(hits)
        overall = sum(everywhere) / max(1, len(everywhere))
        return np.where(sampled > 0, matched / np.maximum(1, sampled), overall)


class RecordedLogs:
    def __init__(self, archive: Archive) -> None:
        self.name, self._archive = archive.name, archive
        self._counts = archive.successful("count")

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        """Return the services that the recorded run skipped, whichever are wanted now."""
        request = StoredRequest(source="logs", what="skipped", span=format.ends(span))
        if answer := self._archive.replay(request, context):
            return list(answer.names)
        answers = self._archive.successful("skipped")
        self._archive.replay_gaps(answers, context)
        return list(dict.fromkeys(name for answer in answers for name in answer.names))

    def is_large(self, span: Span, context: Context) -> bool:
        return bool(self._archive.successful("large"))

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        counts, span = [], span.widened_to(step)  # a recorded step cannot be cut
        for wanted in filters:
            answer = self._archive.replay(format.count_request(span, step, wanted), context)
            counts.append(
                format.counts_of(answer) if answer else self._derive(span, step, wanted, context)
            )
        return counts

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        batches = []
        blanks: defaultdict[LineFilter, list[bool]] = defaultdict(list)
        incomplete: set[LineFilter] = set()
        for request in requests:
            if answer := self._archive.replay(format.lines_request(request, context.mask), context):
                lines, complete = [LogLine(*line) for line in answer.lines], True
            else:
                lines = self._recorded.lines(request.filter, request.span)[: request.limit]
                complete = self._is_complete(request, lines)
            batches.append(lines)
            blanks[request.filter].append(not (lines or complete))
            if not complete:
                incomplete.add(request.filter)
        if incomplete and not any(batches):
            raise self._archive.missing_error("such lines, but it holds only a sample of the logs")
        if incomplete:
            blind = any(np.mean(blanks[wanted]) > _MAX_EMPTY_SHARE for wanted in incomplete)
            amount = "too few" if blind else "only a sample"
            problem = f"holds {amount} of the lines that were asked for"
            self._archive.note_shortfall(problem, context, partial=blind)
        return batches

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        """Without a recorded answer, use the one that covers most of the span, if there is any."""
        answer = self._archive.replay(format.access_log_request(span, step, services), context)
        similar = self._archive.successful("requests", span)
        answer = answer or max(similar, key=lambda a: span.within(span_of(a)).seconds, default=None)
        clipped = format.series_within(answer.series, span) if answer else []
        return [series for series in clipped if series.service in services or not services]

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        if answer := self._archive.find(format.count_query_request(line_filter, step)):
            return answer.query
        kind = "" if line_filter.kind is LineKind.ALL else f"{line_filter.kind} "
        terms = {"services": line_filter.services, "contains": line_filter.contains}
        where = "".join(f" {k}={json.dumps(v, ensure_ascii=False)}" for k, v in terms.items() if v)
        return f"recording of {self.name}: count {kind}lines{where} per {step}s"

    @cached_property
    def _recorded(self) -> _RecordedLines:
        return _RecordedLines(self._archive.successful("lines"))

    @cached_property
    def _all_services(self) -> list[str]:
        """Each service with a line, and "" for all others, which only a full count rules out."""
        counted = (service for answer in self._counts for service in answer.counts)
        return sorted({"", *self._recorded.services, *counted})

    def _each_service(self, line_filter: LineFilter) -> list[LineFilter]:
        services = line_filter.services or self._all_services
        return [replace(line_filter, services=(service,)) for service in services]

    def _derive(self, span: Span, step: int, wanted: LineFilter, context: Context) -> LineCounts:
        if span.seconds < step:
            return LineCounts({})
        edges = np.arange(span.start, span.end + step / 2, step, dtype=float)
        estimator = _CountEstimator(self._counts, self._recorded, edges)
        tallies, uncounted = {}, []
        for service_filter in self._each_service(wanted):
            context.deadline.check()
            if tally := estimator.tally(service_filter):
                tallies[service_filter.services[0]] = tally
            else:
                uncounted.append(service_filter.services[0] or "other services")
        if not tallies:
            raise self._archive.missing_error("count of such lines for that time")
        if uncounted:
            problem = f"lacks a count of the lines of {listed(uncounted)}"
            self._archive.note_shortfall(problem, context, partial=True)
        self._note_shortfalls(tallies, context)
        steps = {service: _rounded_counts(tally, span, step) for service, tally in tallies.items()}
        return LineCounts({service: counts for service, counts in steps.items() if counts})

    def _note_shortfalls(self, tallies: dict[str, _LineTally], context: Context) -> None:
        self._archive.replay_gaps((answer for t in tallies.values() for answer in t.used), context)
        if step := max(tally.spread_from for tally in tallies.values()):
            problem = f"counts lines in steps of {duration(step)}, and cannot date them more finely"
            self._archive.note_shortfall(problem, context, partial=False)
        if guessed := [service for service, tally in tallies.items() if tally.estimated]:
            problem = f"lacks a count for {listed(guessed)}, which is estimated from sampled lines"
            unfounded = any(tally.unfounded for tally in tallies.values())
            self._archive.note_shortfall(problem, context, partial=unfounded)

    def _is_complete(self, request: LineRequest, lines: list[LogLine]) -> bool:
        """Return whether these are exactly the lines that the source would have returned."""
        start = request.span.start
        end = lines[-1].time if len(lines) == request.limit else request.span.end
        return end <= start or all(
            self._recorded.complete_until(wanted, start) >= end
            or self._matches_counts(wanted, Span(start, end))
            for wanted in self._each_service(request.filter)
        )

    def _matches_counts(self, wanted: LineFilter, span: Span) -> bool:
        """Return whether as many lines were recorded as were counted, over whole steps."""
        for answer in self._counts:
            step = answer.ask.step
            steps = span.widened_to(step)
            if answer.is_complete and is_within(steps, span_of(answer)):
                wide = filter_of(answer)
                if _includes(wide, wanted):
                    tally = answer.counts.get(wanted.services[0], ())
                    counted = sum(n for time, n in tally if steps.start <= time < steps.end)
                    lines = self._recorded.lines(replace(wide, services=wanted.services), steps)
                    if counted == len(lines):
                        return True
        return False


def _includes(wide: LineFilter, narrow: LineFilter) -> bool:
    """Return whether `wide` matches every line that `narrow` does."""
    return (
        _NARROW_TO_WIDE.index(wide.kind) >= _NARROW_TO_WIDE.index(narrow.kind)
        and (not wide.services or set() < set(narrow.services) <= set(wide.services))
        and all(any(text in longer for longer in narrow.contains) for text in wide.contains)
        and {*wide.excludes} <= {*narrow.excludes}
        and {*wide.labels} <= {*narrow.labels}
    )


def _counts_the_same(recorded: LineFilter, wanted: LineFilter) -> bool:
    narrowed = replace(recorded, services=wanted.services)
    return _includes(recorded, wanted) and _includes(wanted, narrowed)


def _running_total(answer: StoredAnswer, service: str, times: Floats) -> Floats:
    if not (steps := sorted(answer.counts.get(service, ()))):
        return np.zeros(len(times))
    starts, lines = np.array(steps, dtype=float).T
    after = np.cumsum(lines)
    knots = np.column_stack([starts, starts + answer.ask.step]).ravel()
    totals: Floats = np.interp(times, knots, np.column_stack([after - lines, after]).ravel())
    return totals


def _rounded_counts(tally: _LineTally, span: Span, step: int) -> dict[int, int]:
    """Round the running total, so that no line is lost or invented."""
    lines = np.diff(np.round(np.cumsum(tally.lines)), prepend=0)
    return {int(span.start + index * step): int(lines[index]) for index in np.flatnonzero(lines)}
