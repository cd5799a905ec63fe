"""Reads metrics from CSV, and saved answers of Prometheus and Loki."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from opsagent.domain.evidence import Gap
from opsagent.errors import UsageError
from opsagent.sources.files.input import AmbiguousError, Input, JsonCursor, Rejects, Table
from opsagent.sources.files.log_formats import LogRecordParser
from opsagent.sources.files.log_spool import Spool
from opsagent.sources.files.metrics import SampleStore, SeriesKey, series_key
from opsagent.sources.files.services import (
    Owner,
    file_stem,
    normalize_name,
    read_labels,
    without_pod_suffix,
)
from opsagent.sources.files.values import Dates, Numbers
from opsagent.sources.metric_names import meaning_of
from opsagent.util.text import one_line
from opsagent.util.units import Unit, listed

_GRAFANA_SUFFIX = re.compile(r"-data(?:-as-[a-z]+)?(?:-\d.*)?$", re.IGNORECASE)
_SELECTOR = re.compile(r"([A-Za-z_:][\w:]*)?(\{.*\})")
_STATISTIC = re.compile(r"(?i)(?:^|[ :(-]* \(?)(p\d{2,3}|avg|mean)\)?(?:$| [ :-]*)")
_STATUS = re.compile(r"[1-5](?:\d\d|xx)")
_NO_LEGEND = re.compile(r"(?i)value(?: #?\w+)?|[a-z]-series|.*\w\(.*\).*")

_RANGE_QUERY_FIX = "Save the answer of query_range."

_LONG_COLUMNS = ("time", "service", "metric", "value")
_LONG_CSV_FIX = "Each row needs a date and time, a service, a metric and a number such as 0.25."

_TIME_COLUMNS = ("time", "timestamp", "datetime", "date")
_EVENT_COLUMNS = frozenset(("service", "metric", "message", "line", "level", "trace_id", "span_id"))
_WIDE_CSV_FIX = "Each row needs a date and time, and numbers such as 0.25 or 12 ms."


class AnswerReader:
    """Reads saved answers of Prometheus and Loki, and JSON arrays of series or log records."""

    def __init__(
        self,
        source: Input,
        dates: Dates,
        records: LogRecordParser,
        spool: Spool,
        store: SampleStore,
    ) -> None:
        self._source, self._dates, self._records = source, dates, records
        self._spool, self._store = spool, store
        self._cursor = JsonCursor(source)
        self._rejects, self._count = Rejects(source, "value"), 0
        self._notes: list[Gap] = []

    def read(self) -> list[Gap]:
        while self._cursor.peek():  # answers may have been appended to one another
            self._read_value(depth=0)
        if not (self._count or self._rejects.count):
            self._notes.append(Gap(text=f"The answer in {self._source.short_name} is empty."))
        return self._notes + self._rejects.notes(self._count, _RANGE_QUERY_FIX)

    def _read_value(self, depth: int) -> None:
        if self._cursor.peek() == "[" and depth < 4:
            for _ in self._cursor.items():
                self._read_value(depth + 1)
        elif self._cursor.peek() == "{":
            self._read_object(depth)
        elif (value := self._cursor.value()) is not None:
            self._rejects.add(self._cursor.line, f"{one_line(str(value), 40)!r} is not a series")

    def _read_object(self, depth: int) -> None:
        fields: dict[str, Any] = {}
        is_wrapper = False
        for written in self._cursor.keys():  # noqa: SIM118
            key, opening = written.lower(), self._cursor.peek()
            if depth < 3 and key + opening in ("data{", "result[", "streams["):
                is_wrapper = True
                self._read_value(depth + 1)
            elif key + opening == "values[" and fields.keys() & {"metric", "stream"}:
                is_wrapper = True
                self._read_series(fields, (self._cursor.value() for _ in self._cursor.items()))
            else:
                fields[key] = self._cursor.value()
        if is_wrapper or "resulttype" in fields or (fields.get("status") == "error" and not depth):
            self._check_status(fields)
        elif isinstance(fields.get("values"), list):
            self._read_series(fields, fields["values"])
        elif "metric" in fields:
            self._refuse_series(fields)
        else:
            self._read_record(fields)

    def _check_status(self, fields: dict[str, Any]) -> None:
        if fields.get("status") == "error":
            message = one_line(str(fields.get("error")), 200)
            raise UsageError(f"{self._source.name} holds an error: {message}.", "Query again.")
        if warnings := fields.get("warnings"):
            message = one_line(str(warnings[0] if isinstance(warnings, list) else warnings), 200)
            text = f"The answer in {self._source.short_name} may be partial: {message}"
            self._notes.append(Gap(text=text, partial=True))

    def _refuse_series(self, fields: dict[str, Any]) -> None:
        where = f"{self._source.name}, line {self._cursor.line}"
        if "histograms" in fields:
            raise UsageError(
                f"{where}: native histograms cannot be read.", "Save their histogram_quantile()."
            )
        raise UsageError(f"{where}: a single instant cannot show a change.", _RANGE_QUERY_FIX)

    def _read_record(self, fields: dict[str, Any]) -> None:
        try:
            self._spool.add(*self._records.read(fields))
            self._count += 1
        except ValueError as error:
            self._rejects.add(self._cursor.line, error)

    def _read_series(self, fields: dict[str, Any], values: Iterable[Any]) -> None:
        raw = fields.get("stream", fields.get("metric"))
        labels = {k.lower(): str(v) for k, v in raw.items() if v} if isinstance(raw, dict) else {}
        if "stream" in fields:
            origin = self._records.origin_of(labels)
            self._spool.extend(
                (time, origin, str(text)) for time, text in self._points(values, str)
            )
        else:
            key = series_key(labels, _panel_title(self._source))
            for time, value in self._points(values, float):
                self._store.add(key, time, value)

    def _points(self, values: Iterable[Any], kind: type) -> Iterator[tuple[float, Any]]:
        for point in values:
            try:
                if not (isinstance(point, list) and len(point) > 1):
                    raise ValueError("not a time and a value")
                pair = self._dates.read(point[0]), kind(point[1])
            except (ValueError, TypeError, OverflowError) as error:
                self._rejects.add(self._cursor.line, one_line(str(error), 80))
            else:
                self._count += 1
                yield pair


def is_long(table: Table) -> bool:
    """Return whether the table has one sample in each row."""
    return set(_LONG_COLUMNS) <= set(_long_column_names(table))


def read_long(table: Table, dates: Dates, store: SampleStore) -> list[Gap]:
    names = _long_column_names(table)
    time, service, metric, value = positions = [names.index(column) for column in _LONG_COLUMNS]
    namespace = names.index("namespace") if "namespace" in names else None
    numbers = Numbers(table.delimiter, lambda: table.cells([value]))
    instant, key = lru_cache(maxsize=4096)(dates.read), lru_cache(maxsize=65536)(_long_series_key)
    rejects, read = Rejects(table.source), 0
    extra = [at for at, name in enumerate(names) if name and at not in (*positions, namespace)]
    first_rows: dict[SeriesKey, list[str]] = {}
    varying: set[int] = set()
    for line_number, row in table.rows(rejects, max(*positions, namespace or 0) + 1):
        try:
            moment = instant(row[time].strip())
            number, unit = numbers.read(row[value].strip())
            in_namespace = "" if namespace is None else row[namespace]
            store.add(series := key(row[service], in_namespace, row[metric], unit), moment, number)
            read += 1
            if extra:
                first = first_rows.setdefault(series, row)
                varying.update(at for at in extra if row[at : at + 1] != first[at : at + 1])
        except ValueError as error:
            if not table.is_filler(row):
                rejects.add(line_number, error)
    notes = rejects.notes(read, _LONG_CSV_FIX)
    if varying:
        columns = listed([table.header[at] for at in sorted(varying)])
        text = (
            f"Did not read {columns} in {table.source.short_name}, so rows that differ only there "
            "were averaged. Put what tells them apart into the service or the metric."
        )
        notes.append(Gap(text=text, blind=True))
    return notes


def _long_column_names(table: Table) -> list[str]:
    names = table.names
    return names if "time" in names else [n.replace("timestamp", "time") for n in names]


def _long_series_key(service: str, namespace: str, metric: str, unit: Unit | None) -> SeriesKey:
    if not (service.strip() and metric.strip()):
        raise ValueError("the service or the metric is missing")
    owner = Owner(normalize_name(service), normalize_name(namespace))
    return SeriesKey(owner, normalize_name(metric), unit)


def is_wide(table: Table) -> bool:
    """Return whether the table has a time column and a column for each series, as Grafana's do.

    Tables of events, such as spans, have times and numbers too, but also a service column.
    """
    if _time_position(table) is None or not _EVENT_COLUMNS.isdisjoint(table.names):
        return False
    return bool(_series_positions(table))


def read_wide(table: Table, dates: Dates, store: SampleStore) -> list[Gap]:
    time, positions = _time_position(table) or 0, _series_positions(table)
    title = _panel_title(table.source)
    numbers = Numbers(table.delimiter, lambda: table.cells(positions))

    @cache
    def key(position: int, unit: Unit | None) -> SeriesKey:
        return _legend_key(table.header[position], title)._replace(unit=unit)

    rejects, read = Rejects(table.source), 0
    units: dict[int, Unit | None] = {}
    for line_number, row in table.rows(rejects):
        try:
            moment = dates.read(row[time].strip())
        except ValueError as error:
            if not table.is_filler(row):
                rejects.add(line_number, error)
            continue
        problem = None
        for position in positions:
            try:
                value, unit = numbers.read(row[position].strip())
            except ValueError as error:
                problem = error if isinstance(error, AmbiguousError) else problem or error
                continue
            units[position] = unit or units.get(position)  # a zero may be written bare
            store.add(key(position, units[position]), moment, value)
        if problem:
            rejects.add(line_number, problem)
        else:
            read += 1
    notes = rejects.notes(read, _WIDE_CSV_FIX)
    unread = (name for at, name in enumerate(table.header) if at not in positions)
    if ignored := [name for name in unread if name and name.lower() not in _TIME_COLUMNS]:
        text = f"Left out columns without numbers in {table.source.short_name}: {listed(ignored)}."
        notes.append(Gap(text=text))
    return notes


def _time_position(table: Table) -> int | None:
    return next((table.names.index(name) for name in _TIME_COLUMNS if name in table.names), None)


def _series_positions(table: Table) -> list[int]:
    """Return the columns that hold mostly numbers, leaving out text such as remarks."""
    numbers = Numbers(table.delimiter)
    balance = {at: 0 for at, name in enumerate(table.names) if name and name not in _TIME_COLUMNS}
    for _, row in islice(table.rows(Rejects(table.source)), 50):
        for position in balance:
            try:
                balance[position] += not math.isnan(numbers.read(row[position].strip())[0])
            except ValueError as error:
                balance[position] += 1 if isinstance(error, AmbiguousError) else -1
    return [position for position, numeric in balance.items() if numeric >= 0]


def _panel_title(source: Input) -> str:
    return normalize_name(_GRAFANA_SUFFIX.sub("", file_stem(source.stem))) or source.short_name


def _legend_key(legend: str, title: str) -> SeriesKey:
    if selector := _SELECTOR.fullmatch(legend):
        named = {"__name__": selector[1]} if selector[1] else {}
        return series_key(read_labels(selector[2]) | named, title)
    if _STATUS.fullmatch(legend):
        return series_key({"status": legend}, title)
    if not meaning_of(title) and meaning_of(legend):
        # A table of one service, with a metric in each column.
        return SeriesKey(Owner(without_pod_suffix(title), guessed=True), legend)
    if statistic := _STATISTIC.search(legend):
        title, legend = f"{statistic[1].lower()} {title}", _STATISTIC.sub(" ", legend).strip()
    name = "" if _NO_LEGEND.fullmatch(legend) else without_pod_suffix(legend)
    return SeriesKey(Owner(name), title, None, (("legend", normalize_name(legend)),), titled=True)
