"""The two CSV formats: metrics and calls."""

import csv
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from datetime import tzinfo
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from opsagent.domain.errors import UsageError
from opsagent.domain.evidence import Call, Gap
from opsagent.domain.series import LARGEST_VALUE
from opsagent.domain.text import one_line
from opsagent.domain.time import Span
from opsagent.sources.files.reading import Rejects, read_time, text_lines
from opsagent.sources.table import Column

METRIC_COLUMNS = ("time", "service", "metric", "value")
CALL_COLUMNS = ("caller", "callee")
_NO_SAMPLE = {"", "null", "none", "na", "n/a"}


def header_of(line: str, columns: tuple[str, ...]) -> tuple[str, list[int]] | None:
    """The delimiter and the columns' positions, if this line is a header with all of them."""
    for delimiter in ",;\t":
        names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
        if set(columns) <= set(names):
            return delimiter, [names.index(column) for column in columns]
    return None


def _rows(
    path: Path, columns: tuple[str, ...], rejects: Rejects
) -> Iterator[tuple[int, list[str]]]:
    lines = text_lines(path)
    skipped = 0
    while not (header := header_of(first := next(lines), columns)):
        skipped += 1
    delimiter, positions = header
    reader = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=True)
    try:
        width = len(next(reader))
        for row in reader:
            if max(positions) < len(row) and not any(row[width:]):
                fields = [row[position].strip() for position in positions]
                if any(fields):
                    yield skipped + reader.line_num, fields
            elif any(cell.strip() for cell in row):
                rejects.add(skipped + reader.line_num, f"{len(row)} fields, not {width}")
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {skipped + reader.line_num}: {error}.", "Look for an unclosed quote."
        ) from error


def read_calls(path: Path) -> tuple[set[Call], list[Gap]]:
    rejects, calls = Rejects(path), []
    for line_number, (caller, callee) in _rows(path, CALL_COLUMNS, rejects):
        if caller and callee:
            calls.append(Call(caller, callee))
        else:
            rejects.add(line_number, "a caller or callee is missing")
    return set(calls), rejects.notes(len(calls), "Each row needs a caller and a callee.")


class MetricFiles:
    """Holds each sample in 16 bytes, whatever the text that it came from."""

    def __init__(self, paths: list[Path], zone: tzinfo) -> None:
        self.notes: list[Gap] = []
        samples: defaultdict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        for path in paths:
            self._read(path, zone, samples)
        self._columns = [_column(*key, pairs) for key, pairs in sorted(samples.items())]

    def _read(
        self, path: Path, zone: tzinfo, samples: "defaultdict[tuple[str, str], array[float]]"
    ) -> None:
        rejects, read = Rejects(path), 0
        instant = lru_cache(maxsize=4096)(partial(read_time, zone=zone))
        for line_number, (time, service, metric, text) in _rows(path, METRIC_COLUMNS, rejects):
            try:
                if not (service and metric):
                    raise ValueError("the service or the metric is missing")
                pair = instant(time), _value(text)
            except ValueError as error:
                rejects.add(line_number, error)
                continue
            read += 1
            if abs(pair[1]) < LARGEST_VALUE:  # also false for NaN
                samples[service, metric].extend(pair)
        fix = "Each row needs a Unix or ISO time, a service, a metric and a number such as 0.25."
        self.notes += rejects.notes(read, fix)

    def spans(self) -> Iterator[tuple[str, Span]]:
        for column in self._columns:
            yield column.service, Span(float(column.times[0]), float(column.times[-1]))

    def columns(self, span: Span) -> Iterator[Column]:
        for column in self._columns:
            inside = (column.times >= span.start) & (column.times <= span.end)
            if inside.any():
                yield column._replace(times=column.times[inside], values=column.values[inside])


def _value(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        if text.lower() in _NO_SAMPLE:
            return math.nan
        raise ValueError(f"{one_line(text, 40)!r} is not a number") from None


def _column(service: str, metric: str, pairs: "array[float]") -> Column:
    """Sorted by time. Samples that share a time, as those of replicas do, are averaged."""
    flat = np.frombuffer(pairs)
    times, index = np.unique(flat[0::2], return_inverse=True)
    return Column(service, metric, times, np.bincount(index, flat[1::2]) / np.bincount(index))
