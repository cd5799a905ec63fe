"""Answers log queries from recorded counts and lines."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opsagent.analysis.logs.levels import passes
from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.signals import Floats
from opsagent.sources.recording import format
from opsagent.sources.recording.format import StoredAnswer, StoredRequest, filter_of, span_of
from opsagent.sources.recording.location import covered
from opsagent.sources.recording.storage import Archive
from opsagent.util.units import Span, duration, listed

_NARROW_TO_WIDE = (LineKind.ERROR, LineKind.TROUBLE, LineKind.FAILURE, LineKind.ALL)

# With more of its slices empty than this, a sample can vouch for nothing.
_MAX_EMPTY_SHARE = 2 / 3


def includes(wide: LineFilter, narrow: LineFilter) -> bool:
    """Whether `wide` passes every line that `narrow` does."""
    return (
        _NARROW_TO_WIDE.index(wide.kind) >= _NARROW_TO_WIDE.index(narrow.kind)
        and (not wide.services or set() < set(narrow.services) <= set(wide.services))
        and all(any(text in longer for longer in narrow.contains) for text in wide.contains)
    )


@dataclass(frozen=True)
class LineBatch:
    filter: LineFilter
    span: Span
    lines: list[LogLine]
    whole_until: float  # from its start to here, it has every line that its filter passes

    @classmethod
    def of(cls, answer: StoredAnswer) -> "LineBatch":
        span, lines = span_of(answer), [LogLine(*line) for line in answer.lines]
        until = lines[-1].time if len(lines) >= answer.ask.limit else span.end
        return cls(filter_of(answer), span, lines, until if answer.whole else span.start)


class RecordedLines:
    def __init__(self, answers: Iterable[StoredAnswer]) -> None:
        self._batches = sorted(map(LineBatch.of, answers), key=lambda batch: batch.span.start)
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
        found = (
            line
            for service in line_filter.services or self._by_service
            for line in self._by_service.get(service, ())
            if span.start <= line.time < span.end and passes(line, line_filter)
        )
        return sorted(found, key=lambda line: line.time)

    def samples_of(self, line_filter: LineFilter) -> list[LineBatch]:
        """The batches that favour none of this filter's lines over another."""
        return [batch for batch in self._batches if includes(batch.filter, line_filter)]

    def whole_until(self, line_filter: LineFilter, start: float) -> float:
        for batch in self.samples_of(line_filter):
            if batch.span.start <= start:
                start = max(start, batch.whole_until)
        return start


@dataclass(frozen=True)
class LineTally:
    lines: Floats  # in each step
    used: tuple[StoredAnswer, ...] = ()
    spread_from: int = 0  # a recorded step that had to be split evenly
    estimated: bool = False
    unfounded: bool = False  # an estimate with no such line to go by


@dataclass(frozen=True)
class Counting:
    """Each filter names one service. `edges` are the bounds of the steps."""

    counts: Sequence[StoredAnswer]
    pool: RecordedLines
    edges: Floats

    def tally(self, wanted: LineFilter) -> LineTally | None:
        counted = self.rebinned(wanted)
        if counted and not counted.spread_from:
            return counted
        return self._from_lines(wanted) or counted or self._estimated(wanted)

    def rebinned(self, wanted: LineFilter) -> LineTally | None:
        """Joins recorded counts end to end. The first and last step may reach past them."""
        same = [one for one in self.counts if _counts_the_same(filter_of(one), wanted)]
        edges, step = self.edges, self.edges[1] - self.edges[0]
        lines, used, spread_from = np.zeros(len(edges) - 1), list[StoredAnswer](), 0
        reached = edges[0]
        while reached < edges[-1]:
            ahead = [one for one in same if span_of(one).end > reached]
            fitting = [one for one in ahead if span_of(one).start <= reached]
            if not (fitting or used):
                fitting = [one for one in ahead if span_of(one).start < reached + step]
            if not fitting:
                break
            best = min(fitting, key=lambda a: (not a.whole, step % a.ask.step > 0, -a.ask.span[1]))
            cuts = np.clip(edges, max(reached, span_of(best).start), span_of(best).end)
            part = np.diff(_running_total(best, wanted.services[0], cuts))
            if part.any() and (cuts % best.ask.step).any():
                spread_from = max(spread_from, best.ask.step)
            lines += part
            used.append(best)
            reached = span_of(best).end
        return LineTally(lines, tuple(used), spread_from) if reached > edges[-2] else None

    @property
    def _span(self) -> Span:
        return Span(self.edges[0], self.edges[-1])

    def _from_lines(self, wanted: LineFilter) -> LineTally | None:
        if self.pool.whole_until(wanted, self._span.start) < self._span.end:
            return None
        return LineTally(self._binned(self.pool.lines(wanted, self._span)))

    def _binned(self, lines: list[LogLine]) -> Floats:
        return np.histogram([line.time for line in lines], self.edges)[0].astype(float)

    def _estimated(self, wanted: LineFilter) -> LineTally | None:
        """The narrowest count that takes in the wanted lines, times their share of its samples."""
        seen = self.pool.lines(wanted, Span(-np.inf, np.inf))
        wider = []
        for one in dict.fromkeys(map(filter_of, self.counts)):
            own = replace(one, services=wanted.services)
            certain = includes(own, wanted)
            # Two wordings of one pattern pass the same lines, on the day before too.
            likely = wanted.contains and seen and all(passes(line, own) for line in seen)
            if (certain or likely) and (tally := self.rebinned(own)):
                if certain and not tally.lines.any():
                    return tally
                wider.append((own, tally))
        if not wider:
            return None
        base, tally = min(wider, key=lambda pair: pair[1].lines.sum())
        lines = np.maximum(tally.lines * self._shares(wanted, base), self._binned(seen))
        return replace(tally, lines=lines, estimated=True, unfounded=not seen)

    def _shares(self, wanted: LineFilter, base: LineFilter) -> Floats:
        starts = self.edges[:-1]
        sampled, matched = np.zeros(len(starts)), np.zeros(len(starts))
        everywhere: list[bool] = []
        for batch in self.pool.samples_of(base):
            own = [passes(line, wanted) for line in batch.lines if passes(line, base)]
            everywhere += own
            inside = (self.edges[1:] > batch.span.start) & (starts < batch.span.end)
            sampled[inside] += len(own)
            matched[inside] += sum(own)
        overall = sum(everywhere) / max(1, len(everywhere))
        return np.where(sampled > 0, matched / np.maximum(1, sampled), overall)


def _counts_the_same(recorded: LineFilter, wanted: LineFilter) -> bool:
    return includes(recorded, wanted) and includes(
        wanted, replace(recorded, services=wanted.services)
    )


def _running_total(answer: StoredAnswer, service: str, times: Floats) -> Floats:
    if not (steps := sorted(answer.counts.get(service, ()))):
        return np.zeros(len(times))
    starts, lines = np.array(steps, dtype=float).T
    after = np.cumsum(lines)
    knots = np.column_stack([starts, starts + answer.ask.step]).ravel()
    totals: Floats = np.interp(times, knots, np.column_stack([after - lines, after]).ravel())
    return totals


class RecordedLogs:
    def __init__(self, archive: Archive) -> None:
        self.name, self._archive = archive.name, archive
        self._counts = archive.answered("count")

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        """What was skipped then is missing now, whichever services are wanted."""
        ask = StoredRequest(source="logs", what="skipped", span=format.ends(span))
        if answer := self._archive.exact(ask, context):
            return list(answer.names)
        answers = self._archive.answered("skipped")
        self._archive.repeat_gaps(answers, context)
        return list(dict.fromkeys(name for answer in answers for name in answer.names))

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        found = []
        for one in filters:
            answer = self._archive.exact(format.count_ask(span, step, one), context)
            found.append(
                format.counts_of(answer) if answer else self._derived(span, step, one, context)
            )
        return found

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        batches = []
        blanks: defaultdict[LineFilter, list[bool]] = defaultdict(list)
        short: set[LineFilter] = set()
        for request in requests:
            if answer := self._archive.exact(format.lines_ask(request, context.mask), context):
                lines, whole = [LogLine(*line) for line in answer.lines], True
            else:
                lines = self._pool.lines(request.filter, request.span)[: request.limit]
                whole = self._is_whole(request, lines)
            batches.append(lines)
            blanks[request.filter].append(not (lines or whole))
            if not whole:
                short.add(request.filter)
        if short and not any(batches):
            raise self._archive.lacking("such lines, but it holds only a sample of the logs")
        if short:
            blind = any(np.mean(blanks[one]) > _MAX_EMPTY_SHARE for one in short)
            how = (
                f"holds {'too few' if blind else 'only a sample'} of the lines that were asked for"
            )
            self._archive.fall_short(how, context, partial=blind)
        return batches

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        if answer := self._archive.find(format.query_ask(line_filter, step)):
            return answer.query
        kind = "" if line_filter.kind is LineKind.ALL else f"{line_filter.kind} "
        terms = {"services": line_filter.services, "contains": line_filter.contains}
        where = "".join(f" {k}={json.dumps(v, ensure_ascii=False)}" for k, v in terms.items() if v)
        return f"recording of {self.name}: count {kind}lines{where} per {step}s"

    @cached_property
    def _pool(self) -> RecordedLines:
        return RecordedLines(self._archive.answered("lines"))

    @cached_property
    def _everyone(self) -> list[str]:
        """Each service with a line, and "" for any other, which only a count of all rules out."""
        return sorted({"", *self._pool.services, *(s for one in self._counts for s in one.counts)})

    def _each_service(self, line_filter: LineFilter) -> list[LineFilter]:
        services = line_filter.services or self._everyone
        return [replace(line_filter, services=(service,)) for service in services]

    def _derived(self, span: Span, step: int, wanted: LineFilter, context: Context) -> LineCounts:
        if span.seconds < step:
            return LineCounts({})
        edges = np.arange(span.start, span.end + step / 2, step, dtype=float)
        counting = Counting(self._counts, self._pool, edges)
        tallies, uncounted = {}, []
        for own in self._each_service(wanted):
            context.deadline.check()
            if tally := counting.tally(own):
                tallies[own.services[0]] = tally
            else:
                uncounted.append(own.services[0] or "other services")
        if not tallies:
            raise self._archive.lacking("count of such lines for that time")
        if uncounted:
            how = f"lacks a count of the lines of {listed(uncounted)}"
            self._archive.fall_short(how, context, partial=True)
        self._own_up(tallies, context)
        steps = {service: _whole_lines(tally, span, step) for service, tally in tallies.items()}
        return LineCounts({service: own for service, own in steps.items() if own})

    def _own_up(self, tallies: dict[str, LineTally], context: Context) -> None:
        self._archive.repeat_gaps((one for t in tallies.values() for one in t.used), context)
        if step := max(tally.spread_from for tally in tallies.values()):
            how = f"counts lines in steps of {duration(step)}, and cannot date them more finely"
            self._archive.fall_short(how, context, partial=False)
        if guessed := [service for service, tally in tallies.items() if tally.estimated]:
            how = f"lacks a count for {listed(guessed)}, which is estimated from sampled lines"
            unfounded = any(tally.unfounded for tally in tallies.values())
            self._archive.fall_short(how, context, partial=unfounded)

    def _is_whole(self, request: LineRequest, lines: list[LogLine]) -> bool:
        """Whether these are the very lines that the source would have given."""
        start = request.span.start
        end = lines[-1].time if len(lines) == request.limit else request.span.end
        return end <= start or all(
            self._pool.whole_until(own, start) >= end or self._adds_up(own, Span(start, end))
            for own in self._each_service(request.filter)
        )

    def _adds_up(self, own: LineFilter, span: Span) -> bool:
        """Whether the pool has as many lines as were counted, over whole recorded steps."""
        for answer in self._counts:
            step = answer.ask.step
            steps = Span(span.start // step * step, math.ceil(span.end / step) * step)
            if answer.whole and covered(steps, format.span_of(answer)):
                wide = format.filter_of(answer)
                if includes(wide, own):
                    tally = answer.counts.get(own.services[0], ())
                    counted = sum(n for time, n in tally if steps.start <= time < steps.end)
                    if counted == len(
                        self._pool.lines(replace(wide, services=own.services), steps)
                    ):
                        return True
        return False


def _whole_lines(tally: LineTally, span: Span, step: int) -> dict[int, int]:
    """Rounds the running total, so that no line is lost or made up."""
    lines = np.diff(np.round(np.cumsum(tally.lines)), prepend=0)
    return {int(span.start + index * step): int(lines[index]) for index in np.flatnonzero(lines)}
