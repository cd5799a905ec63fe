"""Answers the log protocol from recorded counts and lines."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.sources.recording import translation
from opsagent.sources.recording.archive import Archive
from opsagent.sources.recording.counting import Counting, LineTally
from opsagent.sources.recording.format import StoredRequest
from opsagent.sources.recording.pool import RecordedLines, includes
from opsagent.sources.recording.run import covered
from opsagent.util.units import Span, duration, listed

# With more of its slices empty than this, a sample can vouch for nothing.
_MAX_EMPTY_SHARE = 2 / 3


class RecordedLogs:
    def __init__(self, archive: Archive) -> None:
        self.name, self._archive = archive.name, archive
        self._counts = archive.answered("count")

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        """What was skipped then is missing now, whichever services are wanted."""
        ask = StoredRequest(source="logs", what="skipped", span=translation.ends(span))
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
            answer = self._archive.exact(translation.count_ask(span, step, one), context)
            found.append(
                translation.counts_of(answer) if answer else self._derived(span, step, one, context)
            )
        return found

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        batches = []
        blanks: defaultdict[LineFilter, list[bool]] = defaultdict(list)
        short: set[LineFilter] = set()
        for request in requests:
            if answer := self._archive.exact(translation.lines_ask(request, context.mask), context):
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
        if answer := self._archive.find(translation.query_ask(line_filter, step)):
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
            if answer.whole and covered(steps, translation.span_of(answer)):
                wide = translation.filter_of(answer)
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
