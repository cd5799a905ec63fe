"""Answers the log protocol from a spool."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from opsagent.domain.events import Context
from opsagent.domain.logs import LineFilter, LineRequest, LogLine
from opsagent.sources.files.logs.kinds import GRADES
from opsagent.sources.files.logs.spool import Chunk, Spool
from opsagent.sources.files.owners import Owner
from opsagent.sources.scan import LocalLogs, Tally
from opsagent.util.units import Span


class SpooledLogs(LocalLogs):
    def __init__(self, name: str, spool: Spool, names: Mapping[Owner, str]) -> None:
        self.name, self._spool = name, spool
        self._spans = [(names[owner], span) for owner, span in spool.spans()]
        self._services = [names.get(origin.owner, "") for origin in spool.origins]
        self._streams = [origin.stream for origin in spool.origins]

    def services(self, span: Span, context: Context) -> set[str]:
        return {service for service, own in self._spans if own.overlaps(span)}

    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]:
        tallies: list[Tally] = [defaultdict(Counter) for _ in filters]
        wanted = [self._origins(line_filter) for line_filter in filters]
        width = len(self._services)
        for chunk in self._spool.chunks(span):
            context.deadline.check()
            cells = (chunk.rows["time"] // step).astype(np.int64) * width + chunk.rows["origin"]
            for line_filter, origins, tally in zip(filters, wanted, tallies, strict=True):
                passed = cells[_passing(chunk, span, line_filter, origins)]
                found, first, counts = np.unique(passed, return_index=True, return_counts=True)
                order = np.argsort(first)  # services keep the order in which they appear
                for cell, count in zip(found[order].tolist(), counts[order].tolist(), strict=True):
                    tally[self._services[cell % width]][cell // width * step] += count
        return tallies

    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]:
        batches: list[list[LogLine]] = [[] for _ in requests]
        wanted = [self._origins(request.filter) for request in requests]
        for chunk in self._spool.chunks(whole):
            context.deadline.check()
            for request, origins, lines in zip(requests, wanted, batches, strict=True):
                # Nothing later than the last line kept can be among the earliest.
                end = lines[-1].time if lines and len(lines) == request.limit else request.span.end
                if not chunk.span.overlaps(span := Span(request.span.start, end)):
                    continue
                passed = _passing(chunk, span, request.filter, origins)
                if len(passed):
                    order = np.argsort(chunk.rows["time"][passed], kind="stable")
                    lines += self._lines(chunk, passed[order[: request.limit]])
                    lines.sort(key=attrgetter("time"))
                    del lines[request.limit :]
        return batches

    def _origins(self, line_filter: LineFilter) -> NDArray[np.bool_]:
        asked = line_filter.services
        return np.array([not asked or service in asked for service in self._services], bool)

    def _lines(self, chunk: Chunk, indices: NDArray[np.intp]) -> list[LogLine]:
        rows = chunk.rows[indices].tolist()
        return [
            LogLine(time, self._services[origin], text, self._streams[origin])
            for (time, origin, *_), text in zip(rows, chunk.texts(indices), strict=True)
        ]


def _passing(
    chunk: Chunk, span: Span, line_filter: LineFilter, origins: NDArray[np.bool_]
) -> NDArray[np.intp]:
    rows = chunk.rows
    inside = np.flatnonzero((rows["time"] >= span.start) & (rows["time"] < span.end))
    graded = inside[rows["grade"][inside] >= GRADES[line_filter.kind]]
    indices: NDArray[np.intp] = graded[origins[rows["origin"][graded]]]
    for text in line_filter.contains:
        indices = chunk.holding(text, indices)
    return indices
