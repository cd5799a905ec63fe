"""Answers the log protocol by reading through lines, in memory that does not grow with them."""

import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from opsagent.analysis.logs.filtering import passes
from opsagent.domain.context import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.time import Span

Tally = defaultdict[str, Counter[int]]  # lines by service and step


class LocalLogs(ABC):
    """What all logs that no server holds have in common."""

    name: str

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        return []  # reading here burdens no server

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        query = "; ".join(self.count_query(line_filter, step) for line_filter in filters)
        with context.querying(self.name, query) as size:
            tallies = self._tallies(span, step, filters, context)
            size["series"] = sum(map(len, tallies))
        return [LineCounts(dict(tally)) for tally in tallies]

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        if not requests:
            return []
        whole = Span(min(r.span.start for r in requests), max(r.span.end for r in requests))
        query = "; ".join(dict.fromkeys(f"read {_described(r.filter)}" for r in requests))
        with context.querying(self.name, query) as size:
            batches = self._earliest(whole, requests, context)
            size["lines"] = sum(map(len, batches))
        return batches

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        return f"{self.name}: count {_described(line_filter)} per {step}s"

    @abstractmethod
    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]: ...

    @abstractmethod
    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]: ...


@dataclass(frozen=True)
class ScannedLogs(LocalLogs):
    name: str
    # In any order: at least the lines in the span.
    lines: Callable[[Span], Iterable[LogLine]]
    known_services: Callable[[Span], set[str]]

    def services(self, span: Span, context: Context) -> set[str]:
        return self.known_services(span)

    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]:
        tallies: list[Tally] = [defaultdict(Counter) for _ in filters]
        paired = list(zip(filters, tallies, strict=True))
        for line in self._scan(span, context):
            for line_filter, tally in paired:
                if passes(line, line_filter):
                    tally[line.service][int(line.time // step) * step] += 1
        return tallies

    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]:
        collectors = [_Earliest(request) for request in requests]
        for line in self._scan(whole, context):
            for collector in collectors:
                if collector.start <= line.time < collector.end:
                    collector.offer(line)
        return [collector.trimmed() for collector in collectors]

    def _scan(self, span: Span, context: Context) -> Iterator[LogLine]:
        for index, line in enumerate(self.lines(span)):
            if not index % 4096:
                context.deadline.check()
            if span.start <= line.time < span.end:
                yield line


def _described(line_filter: LineFilter) -> str:
    kind = "" if line_filter.kind is LineKind.ALL else f"{line_filter.kind} "
    terms = [("service", name) for name in line_filter.services]
    terms += [("contains", text) for text in line_filter.contains]
    where = "".join(f" {key}={json.dumps(text, ensure_ascii=False)}" for key, text in terms)
    return f"{kind}lines{where}"


class _Earliest:
    def __init__(self, request: LineRequest) -> None:
        self.start, self.end = request.span.start, request.span.end
        self._request = request
        self._lines: list[LogLine] = []

    def offer(self, line: LogLine) -> None:
        if passes(line, self._request.filter):
            self._lines.append(line)
            if len(self._lines) % self._request.limit == 0:
                # Nothing later than the last line kept can be among the earliest.
                self.end = self.trimmed()[-1].time

    def trimmed(self) -> list[LogLine]:
        self._lines.sort(key=attrgetter("time"))
        del self._lines[self._request.limit :]
        return self._lines
