"""Every recorded line, and the stretches in which none is missing."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from opsagent.analysis.logs.levels import passes
from opsagent.domain.logs import LineFilter, LineKind, LogLine
from opsagent.sources.recording.format import StoredAnswer
from opsagent.sources.recording.translation import filter_of, span_of
from opsagent.util.units import Span

_NARROW_TO_WIDE = (LineKind.ERROR, LineKind.TROUBLE, LineKind.FAILURE, LineKind.ALL)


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
