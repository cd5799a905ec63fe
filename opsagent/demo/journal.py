"""Simulated logs as a source. A line's text is written only if somebody reads it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import islice
from string import Formatter
from time import gmtime, strftime

import numpy as np

from opsagent.analysis.logs.levels import is_kind
from opsagent.domain.events import Context
from opsagent.domain.logs import LineFilter, LineRequest, LogLine
from opsagent.domain.signals import Floats
from opsagent.sources.in_memory import LocalLogs, Tally
from opsagent.util.units import MINUTE, Span

_MAX_A_MINUTE = 100_000


@dataclass(frozen=True, slots=True)
class LogStatement:
    """One logging call, in Spring Boot's layout, or with no logger in PostgreSQL's.

    Its message may hold {id}, {wait} and {took}.
    """

    service: str
    level: str
    logger: str
    message: str
    per_minute: Callable[[Floats], Floats]

    def line(self, moment: float) -> LogLine:
        number = round(moment * 1000) * 2_654_435_761 >> 8 & 0xFFFFF
        stamp = strftime("%Y-%m-%dT%H:%M", gmtime(moment))
        header = f"{stamp}:{moment % MINUTE:06.3f}Z {self.level:>5} 1 --- [exec-{number % 40}]"
        text = self.message.format(id=number, wait=1500 + number % 9, took=3 + number % 90)
        if not self.logger:
            header = f"{stamp.replace('T', ' ')}:{moment % MINUTE:06.3f} UTC [{number % 900}]"
            return LogLine(moment, self.service, f"{header} {self.level}:  {text}")
        return LogLine(moment, self.service, f"{header} {self.logger} : {text}")

    def always_says(self, text: str) -> bool:
        return any(text in literal for literal, *_ in Formatter().parse(self.message))


@dataclass(frozen=True)
class SimulatedLogs(LocalLogs):
    name: str
    statements: Sequence[LogStatement]
    kept: Span
    uniform: Callable[[str, Floats], Floats]

    def services(self, span: Span, context: Context) -> set[str]:
        return {one.service for one in self.statements} if span.overlaps(self.kept) else set()

    def lines(self, span: Span) -> Iterator[LogLine]:
        return self._merged(list(self._passing(span, LineFilter())), span)

    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]:
        tallies: list[Tally] = [defaultdict(Counter) for _ in filters]
        for line_filter, tally in zip(filters, tallies, strict=True):
            for statement, times in self._passing(span, line_filter):
                context.deadline.check()
                tally[statement.service].update((times // step * step).astype(int).tolist())
        return tallies

    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]:
        passing = {one: list(self._passing(whole, one)) for one in {r.filter for r in requests}}
        return [list(islice(self._merged(passing[r.filter], r.span), r.limit)) for r in requests]

    def _merged(self, passing: list[tuple[LogStatement, Floats]], span: Span) -> Iterator[LogLine]:
        return merge(*(map(one.line, _inside(times, span).tolist()) for one, times in passing))

    def _passing(self, span: Span, wanted: LineFilter) -> Iterator[tuple[LogStatement, Floats]]:
        for statement in self.statements:
            if wanted.services and statement.service not in wanted.services:
                continue
            # Only digits differ between the lines of one statement, and they set no level.
            example = statement.line(self.kept.start).text
            could_hold = all(_wording(text) in _wording(example) for text in wanted.contains)
            if not (could_hold and is_kind(example, wanted.kind)):
                continue
            times = self._times(statement, span.within(self.kept))
            for text in (one for one in wanted.contains if not statement.always_says(one)):
                if any(map(str.isdigit, text)):
                    times = times[[text in statement.line(one).text for one in times.tolist()]]
            if len(times):
                yield statement, times

    def _times(self, statement: LogStatement, span: Span) -> Floats:
        name = f"{statement.service}/{statement.message}"
        minutes = np.arange(span.start // MINUTE, math.ceil(span.end / MINUTE), dtype=float)
        rates = statement.per_minute(minutes * MINUTE)
        if not rates.any():
            return np.empty(0)
        scatter = np.sqrt(3 * rates) * (self.uniform(f"{name}/count", minutes) - 0.5)
        counts = np.floor(rates + scatter + self.uniform(f"{name}/rounding", minutes))
        counts = np.maximum(counts, 0).astype(int)
        minute = np.repeat(minutes, counts)
        ordinal = np.arange(len(minute)) - np.repeat(np.cumsum(counts) - counts, counts)
        seconds = self.uniform(name, minute * _MAX_A_MINUTE + ordinal) * 59.9
        return _inside(np.sort(np.round(minute * MINUTE + seconds, 3)), span)


def _wording(text: str) -> str:
    return re.sub("[0-9]+", "0", text)


def _inside(times: Floats, span: Span) -> Floats:
    first, stop = np.searchsorted(times, [span.start, span.end])
    return times[first:stop]
