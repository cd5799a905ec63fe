"""Reads metrics from CSV: one sample in each row, or one series in each column."""

import math
import re
from functools import cache, lru_cache
from itertools import islice

from opsagent.domain.evidence import Gap
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import AmbiguousError, Input, Rejects, Table
from opsagent.sources.files.metrics import SampleStore, SeriesKey, series_key
from opsagent.sources.files.numbers import Numbers
from opsagent.sources.files.services import (
    Owner,
    normalize_name,
    read_labels,
    without_pod_suffix,
)
from opsagent.sources.identity import file_stem
from opsagent.sources.metric_names import meaning_of
from opsagent.util.units import Unit, listed

_GRAFANA_SUFFIX = re.compile(r"-data(?:-as-[a-z]+)?(?:-\d.*)?$", re.IGNORECASE)
_SELECTOR = re.compile(r"([A-Za-z_:][\w:]*)?(\{.*\})")
_STATISTIC = re.compile(r"(?i)(?:^|[ :(-]* \(?)(p\d{2,3}|avg|mean)\)?(?:$| [ :-]*)")
_STATUS = re.compile(r"[1-5](?:\d\d|xx)")
_NO_LEGEND = re.compile(r"(?i)value(?: #?\w+)?|[a-z]-series|.*\w\(.*\).*")

_LONG_COLUMNS = ("time", "service", "metric", "value")
_LONG_CSV_FIX = "Each row needs a date and time, a service, a metric and a number such as 0.25."

_TIME_COLUMNS = ("time", "timestamp", "datetime", "date")
_EVENT_COLUMNS = frozenset(("service", "metric", "message", "line", "level", "trace_id", "span_id"))
_WIDE_CSV_FIX = "Each row needs a date and time, and numbers such as 0.25 or 12 ms."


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
    title = panel_title(table.source)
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


def panel_title(source: Input) -> str:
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
