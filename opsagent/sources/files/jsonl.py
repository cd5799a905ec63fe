"""Logs as JSON lines: {"time", "service", "line"}."""

import json
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from itertools import chain
from pathlib import Path
from sys import intern

from opsagent.domain.evidence import Gap
from opsagent.domain.logs import LogLine
from opsagent.domain.time import Span
from opsagent.sources.files.reading import Rejects, read_time, text_lines

# Up to this much is kept from the first reading. Larger files are read again for each batch.
_MOST_KEPT_BYTES = 64_000_000
_BYTES_BESIDE_TEXT = 160


def read_record(text: str, zone: tzinfo) -> LogLine:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("not valid JSON") from None
    match record:
        case {"time": time, "service": str(service), "line": str(line)} if service.strip():
            return LogLine(read_time(time, zone), intern(service.strip()), line)
    raise ValueError('needs "time", and text in "service" and "line"')


class LogFiles:
    def __init__(self, paths: list[Path], zone: tzinfo) -> None:
        self.notes: list[Gap] = []
        self._paths, self._zone = paths, zone
        self._bounds: dict[str, list[float]] = {}
        self._kept: list[LogLine] | None = []
        self._kept_bytes = 0
        for path in paths:
            rejects, read = Rejects(path), 0
            for line in self._stream(path, rejects):
                read += 1
                self._index(line)
            fix = 'Each line needs {"time": …, "service": "…", "line": "…"}.'
            self.notes += rejects.notes(read, fix)

    def _index(self, line: LogLine) -> None:
        bounds = self._bounds.setdefault(line.service, [line.time, line.time])
        bounds[:] = min(bounds[0], line.time), max(bounds[1], line.time)
        self._kept_bytes += len(line.text) + _BYTES_BESIDE_TEXT
        if self._kept_bytes > _MOST_KEPT_BYTES:
            self._kept = None
        elif self._kept is not None:
            self._kept.append(line)

    def _stream(self, path: Path, rejects: Rejects) -> Iterator[LogLine]:
        for line_number, text in enumerate(text_lines(path), 1):
            if not text.isspace():
                try:
                    yield read_record(text, self._zone)
                except ValueError as error:
                    rejects.add(line_number, error)

    def spans(self) -> Iterator[tuple[str, Span]]:
        return ((service, Span(*bounds)) for service, bounds in self._bounds.items())

    def lines(self, span: Span) -> Iterable[LogLine]:
        if not any(span.overlaps(own) for _, own in self.spans()):
            return ()
        if self._kept is not None:
            return self._kept
        return chain.from_iterable(self._stream(path, Rejects(path)) for path in self._paths)
