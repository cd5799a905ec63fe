"""Log files as a log source."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, groupby, islice, pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from opsagent.analysis.logs.events import StackLineKind, stack_line_kind
from opsagent.analysis.logs.levels import is_kind
from opsagent.domain.events import Context
from opsagent.domain.logs import LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.signals import Series
from opsagent.sources.files.input import (
    MAX_NESTING,
    AmbiguousError,
    Rejects,
    check_nesting,
    may_nest_deeply,
)
from opsagent.sources.files.log_lines import LogBatchParser, LogLineParser
from opsagent.sources.files.log_spool import GRADES, Chunk, Entry, Spool
from opsagent.sources.files.request_counter import RequestCounter
from opsagent.sources.files.services import Owner
from opsagent.sources.in_memory import LocalLogs, Tally
from opsagent.util.units import Span

LOG_FORMAT_FIX = (
    "Each entry needs a date and time: use kubectl logs --timestamps, or logcli without -o raw."
)
# Past this, the lines that follow make a new entry at the same time.
_MAX_ENTRY_CHARACTERS = 100_000
_TRACE_STARTS = (StackLineKind.CRASH, StackLineKind.TRACEBACK, StackLineKind.HEADER)
_ORDER_SAMPLE_ENTRIES = 200


class LogEntryReader:
    """Groups a file's lines into entries: a line with a time, and the untimed lines after it."""

    def __init__(self, parser: LogLineParser, batches: LogBatchParser, rejects: Rejects) -> None:
        self.lines_read = 0
        self._parser, self._batches, self._rejects = parser, batches, rejects
        self._last: Entry | None = None  # further lines may still be added to it
        self._among_json = self._in_trace = False
        self._blank = 0

    def read(self, batches: Iterable[list[str]]) -> Iterator[Entry]:
        entries = self._joined(batches)
        start = list(islice(entries, _ORDER_SAMPLE_ENTRIES))
        steps = [later[0] - earlier[0] for earlier, later in pairwise(start)]
        if steps and max(steps) <= 0 and min(steps) < 0:
            return _ties_reversed(chain(start, entries))
        return chain(start, entries)

    def _joined(self, batches: Iterable[list[str]]) -> Iterator[Entry]:
        number = 0
        for lines in batches:
            self._check_nesting(lines, number)
            entries = self._batches.read(lines)
            if lines and all(entries) and not self._parser.unfinished:
                yield from filter(None, [self._last, *entries[:-1]])
                self._start_entry(entries[-1], lines[-1])
            else:
                yield from filter(None, map(self._add_line, count(number + 1), lines, entries))
            number += len(lines)
        if self._last:
            yield self._last
        self.lines_read = number - self._blank - self._rejects.count

    def _check_nesting(self, lines: list[str], lines_read: int) -> None:
        # Shorter lines cannot nest so deep.
        if max(map(len, lines), default=0) > 2 * MAX_NESTING and may_nest_deeply(lines):
            for number, line in enumerate(lines, lines_read + 1):
                if line[:1] == "{":
                    check_nesting(line, self._rejects.source.name, number)

    def _add_line(self, number: int, line: str, entry: Entry | None) -> Entry | None:
        """Add a line, and return the entry that it completes, if any."""
        parser, last = self._parser, self._last
        if not entry and (not line.strip() or parser.consume_remark(line)):
            self._blank += 1
            return None
        was_cut, parser.unfinished = parser.unfinished, False
        try:
            entry = entry or parser.read(line)
        except ValueError as error:
            # In a plain log, a line that starts with a brace may continue a message.
            if self._among_json or not last or line[0] != "{" or isinstance(error, AmbiguousError):
                self._rejects.add(number, error)
                return None
        if entry is None:
            done, self._last = self._add_untimed_line(number, line, last, self._among_json)
            return done
        if was_cut and last and len(last[2]) < _MAX_ENTRY_CHARACTERS:
            self._last = last[0], last[1], last[2] + entry[2]
            return None
        self._start_entry(entry, line)
        return last

    def _start_entry(self, entry: Entry | None, line: str) -> None:
        self._last, self._among_json, self._in_trace = entry, line[0] == "{", False

    def _add_untimed_line(
        self, number: int, line: str, last: Entry | None, among_json: bool
    ) -> tuple[Entry | None, Entry | None]:
        """Return the entry that this line completes, if any, and the entry that is now open."""
        prefixed, self._parser.prefixed = self._parser.prefixed, None
        line = prefixed[1] if prefixed else line
        part = stack_line_kind(line)
        if among_json and line.lstrip()[:1] == "{" and not self._in_trace:
            try:
                return last, self._parser.read(line.lstrip())
            except ValueError as error:
                self._rejects.add(number, error)
                return None, last
        if last is None or "\0" in line or (among_json and not (part or self._in_trace)):
            self._rejects.add(number, "not valid JSON" if among_json else "no date and time")
            return None, last
        time, origin, text = last
        opens = not self._in_trace and (among_json or self._stands_alone(line, part, text))
        self._in_trace |= part is not None and part is not StackLineKind.INDENTED
        if opens or len(text) > _MAX_ENTRY_CHARACTERS or (prefixed and prefixed[0] != origin):
            return last, (time, prefixed[0] if prefixed else origin, line)
        return None, (time, origin, f"{text}\n{line}")

    def _stands_alone(self, line: str, part: StackLineKind | None, before: str) -> bool:
        """Return whether an untimed error starts an entry, so that no INFO line hides a crash."""
        if self._parser.is_logcli or not (part in _TRACE_STARTS or is_kind(line, LineKind.ERROR)):
            return False
        return part is StackLineKind.CRASH or not is_kind(before[:1000], LineKind.TROUBLE)


class SpooledLogs(LocalLogs):
    """Answers log queries from a spool."""

    def __init__(self, name: str, spool: Spool, names: Mapping[Owner, str]) -> None:
        self.name, self._spool = name, spool
        self._spans = [(names[owner], span) for owner, span in spool.spans()]
        self._services = [names.get(origin.owner, "") for origin in spool.origins]
        self._streams = [origin.stream for origin in spool.origins]

    def services(self, span: Span, context: Context) -> set[str]:
        return {service for service, extent in self._spans if extent.overlaps(span)}

    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]:
        tallies: list[Tally] = [defaultdict(Counter) for _ in filters]
        wanted = [self._origin_mask(line_filter) for line_filter in filters]
        width = len(self._services)
        for chunk in self._spool.chunks(span):
            context.deadline.check()
            cells = (chunk.rows["time"] // step).astype(np.int64) * width + chunk.rows["origin"]
            for line_filter, origins, tally in zip(filters, wanted, tallies, strict=True):
                matching = cells[_matching_rows(chunk, span, line_filter, origins)]
                unique, first, counts = np.unique(matching, return_index=True, return_counts=True)
                order = np.argsort(first)  # services keep the order in which they appear
                for cell, lines in zip(unique[order].tolist(), counts[order].tolist(), strict=True):
                    tally[self._services[cell % width]][cell // width * step] += lines
        return tallies

    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]:
        batches: list[list[LogLine]] = [[] for _ in requests]
        wanted = [self._origin_mask(request.filter) for request in requests]
        for chunk in self._spool.chunks(whole):
            context.deadline.check()
            for request, origins, lines in zip(requests, wanted, batches, strict=True):
                # Nothing later than the last line kept can be among the earliest.
                end = lines[-1].time if lines and len(lines) == request.limit else request.span.end
                if not chunk.span.overlaps(span := Span(request.span.start, end)):
                    continue
                matching = _matching_rows(chunk, span, request.filter, origins)
                if len(matching):
                    order = np.argsort(chunk.rows["time"][matching], kind="stable")
                    lines += self._lines(chunk, matching[order[: request.limit]])
                    lines.sort(key=attrgetter("time"))
                    del lines[request.limit :]
        return batches

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        layouts = list(map(self._spool.access_layout, range(len(self._services))))
        wanted = self._origin_mask(LineFilter(services=tuple(services)))
        if not (wanted := wanted & np.array(list(map(bool, layouts)), bool)).any():
            return []
        requests = RequestCounter(self._services, layouts, span, step)
        with context.querying(self.name, "requests in access logs"):
            for chunk in self._spool.chunks(span):
                context.deadline.check()
                rows = chunk.rows[_matching_rows(chunk, span, LineFilter(), wanted)]
                requests.add(rows[rows["status"] > 0])
        return list(requests.series(self.name))

    def _origin_mask(self, line_filter: LineFilter) -> NDArray[np.bool_]:
        asked = line_filter.services
        return np.array([not asked or service in asked for service in self._services], bool)

    def _lines(self, chunk: Chunk, indices: NDArray[np.intp]) -> list[LogLine]:
        rows = chunk.rows[indices].tolist()
        return [
            LogLine(time, self._services[origin], text, self._streams[origin])
            for (time, origin, *_), text in zip(rows, chunk.texts(indices), strict=True)
        ]


def _ties_reversed(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Reverse entries that share a time. logcli prints newest first, which inverts traces."""
    for _, tied in groupby(entries, key=lambda entry: entry[0]):
        while batch := list(islice(tied, 2000)):
            yield from reversed(batch)


def _matching_rows(
    chunk: Chunk, span: Span, line_filter: LineFilter, origins: NDArray[np.bool_]
) -> NDArray[np.intp]:
    rows = chunk.rows
    inside = np.flatnonzero((rows["time"] >= span.start) & (rows["time"] < span.end))
    graded = inside[rows["grade"][inside] >= GRADES[line_filter.kind]]
    indices: NDArray[np.intp] = graded[origins[rows["origin"][graded]]]
    for text in line_filter.contains:
        indices = chunk.containing(text, indices)
    for text in line_filter.excludes:
        indices = np.setdiff1d(indices, chunk.containing(text, indices), assume_unique=True)
    return indices[:0] if line_filter.labels else indices  # a file's lines have no labels
