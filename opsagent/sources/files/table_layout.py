"""Decides what each column of a metrics table is: a time, a name, a value, a unit or a label."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from opsagent.sources.files.families import STATUS_LABELS
from opsagent.sources.files.input import AmbiguousError, Rejects, Table
from opsagent.sources.files.legends import without_unit
from opsagent.sources.files.numbers import BOOLEANS, NO_VALUE, Numbers, scale_of
from opsagent.sources.identity import NAMESPACE_LABELS, POD_LABELS, SERVICE_LABELS
from opsagent.sources.metric_names import is_liveness, meaning_of

# In each list, the first name that the table has applies.
_TIME_NAMES = (
    *("time", "timestamp", "datetime", "date_time", "time_stamp", "ts", "date", "epoch"),
    *("unix_time", "unixtime", "time_bucket", "bucket", "start_time", "window_start", "minute"),
    *("period", "t"),
)
_METRIC_NAMES = ("metric", "metric_name", "metricname", "measure", "measure_name", "kpi")
# These name the metric only beside a value column. Otherwise they may name a service.
_LOOSE_METRIC_NAMES = (
    *("field", "name", "series", "variable", "measurement", "indicator", "signal", "key", "type"),
)
_VALUE_NAMES = ("value", "val", "metric_value", "measure_value", "values", "reading")
_UNIT_NAMES = ("unit", "units", "uom", "metric_unit")
# These are labels even if they hold numbers.
_NUMBERED_LABELS = frozenset(
    {*STATUS_LABELS, *POD_LABELS, *NAMESPACE_LABELS, "service", "service_name", "status_class"}
    | {"le", "quantile", "percentile", "shard", "partition", "replica", "version", "port"}
)
_ROW_NUMBERS = ("", "id", "index", "row", "unnamed_0")
_EVENT_NAMES = frozenset(("message", "msg", "line", "level", "severity", "trace_id", "span_id"))

_TIME_HEADER = re.compile(
    r"(?i)(.+?)(?:[ _]+[(\[]?(?:(utc|gmt)([-+][\d:]+)?|[mun]?s|unix|epoch|iso)[)\]]?)?"
)
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_CLOCK_ONLY = re.compile(r"(?i)\d\d?:\d\d[\d:.,]*\s*(?:[ap]m|z|[-+][\d:]+)?")
_AMOUNT = re.compile(r"(?i)[-+<>~$€£]?\s?\d[\d.,]*\s?(?!xx)[^\d.,:_-]*")
_MAX_SAMPLE_CELLS, _MIN_SAMPLE_ROWS = 30_000, 50
_MIN_TIMES_TO_JUDGE = 3


@dataclass
class Layout:
    """The positions of a table's columns, by what they hold."""

    times: list[int]  # several if exports stand side by side, each with its own times
    date: int | None = None  # set if the time column has only the time of day
    zone: str = ""  # from a header such as `Time (UTC)`
    metric: int | None = None
    unit: int | None = None
    unit_row: list[str] = field(default_factory=list)  # a row of units below the header
    values: list[int] = field(default_factory=list)
    labels: dict[int, str] = field(default_factory=dict)
    varying: set[str] = field(default_factory=set)  # labels that are always set, and not alike
    unread: list[int] = field(default_factory=list)
    unread_measures: list[int] = field(default_factory=list)  # those that could hide an incident
    names: list[str] = field(default_factory=list)  # of the series, as far as the sample shows

    @property
    def is_long(self) -> bool:
        return self.metric is not None or not {*self.labels.values()}.isdisjoint(SERVICE_LABELS)


def column_name(header: str) -> str:
    """Normalise a header, so that `Status Code`, `statusCode` and `status.code` are one name."""
    return "_".join(filter(None, _WORD_BREAK.split(header))).lower()


def layout_of(table: Table) -> Layout | None:
    """Return the table's layout, or None if it holds no metrics."""
    stems = [_TIME_HEADER.fullmatch(header) for header in table.header]
    time_names = [column_name(stem[1]) if stem else "" for stem in stems]
    if (time := _first(time_names, _TIME_NAMES)) is None:
        return None
    names = [column_name(without_unit(header)[0]) for header in table.header]
    values = [at for at, name in enumerate(names) if name in _VALUE_NAMES]
    metric = _first(names, (*_METRIC_NAMES, *(_LOOSE_METRIC_NAMES if values else ())))
    if not (values and metric is not None) and _EVENT_NAMES.intersection(names):
        return None
    sample = _Sample(table, time)
    if metric is not None and names[metric] not in _METRIC_NAMES and sample.is_numeric(metric):
        metric = None
    times = [at for at, name in enumerate(time_names) if name == time_names[time]]
    layout = Layout(times if metric is None else [time], metric=metric)
    layout.unit_row = sample.unit_row
    layout.unit = _first(names, _UNIT_NAMES)
    if layout.unit is not None and sample.cells(layout.unit) and sample.is_numeric(layout.unit):
        layout.unit = None  # units sold, for example
    if (stem := stems[time]) and stem[2]:
        layout.zone = f"UTC{stem[3] or ''}"
    if any(map(_CLOCK_ONLY.fullmatch, sample.cells(time)[:1])):
        layout.date = _first(time_names, ("date", "day"))
    layout.values = values if metric is not None else []
    taken = {*times, layout.date, metric, layout.unit, *layout.values}
    others = [at for at in range(len(names)) if at not in taken]
    # Another spelling of the time, or a row's number, says nothing more.
    others = [at for at in others if time_names[at] not in _TIME_NAMES[:10]]
    _assign(layout, [at for at in others if table.header[at]], names, sample)
    layout.varying = {name for at, name in layout.labels.items() if sample.varies(at)}
    if metric is None:
        layout.names = [table.header[at] for at in layout.values]
    else:
        layout.names = list(dict.fromkeys(sample.cells(metric)))
    return layout if layout.values else None


def _first(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


class _Sample:
    """A table's first rows."""

    def __init__(self, table: Table, time: int) -> None:
        size, width = _MAX_SAMPLE_CELLS // len(table.header), len(table.header)
        rows = (row for _, row in table.rows(Rejects(table.source), time + 1))
        rows = (row for row in rows if not table.is_filler(row))
        self._rows = [
            [*map(str.strip, row), *[""] * (width - len(row))]
            for row in islice(rows, max(size, _MIN_SAMPLE_ROWS))
        ]
        self._time, self._numbers = time, Numbers(table.delimiter)
        first = self._rows[0] if self._rows else []
        scales = (scale_of(cell.strip("()[]")) for cell in first)
        has_units = not any(map(str.isdigit, "".join(first))) and any(s and s.unit for s in scales)
        self.unit_row = self._rows.pop(0) if has_units else []

    def cells(self, position: int) -> list[str]:
        return [row[position] for row in self._rows if row[position].lower() not in NO_VALUE]

    def is_numeric(self, position: int, *, flags: bool = False) -> bool:
        """Return whether the column is empty or mostly numbers. `flags` allows true and false."""
        balance = 0
        for cell in self.cells(position):
            try:
                is_number = not math.isnan(self._numbers.read(cell)[0])
                balance += 1 if is_number and (flags or cell.lower() not in BOOLEANS) else -1
            except ValueError as error:
                balance += 1 if isinstance(error, AmbiguousError) else -1
        return balance >= 0

    def varies(self, position: int) -> bool:
        cells = self.cells(position)
        return len(cells) == len(self._rows) and len(set(cells)) > 1

    def has_amounts(self, position: int) -> bool:
        """Return whether the column has numbers in a unit or a form that is not understood."""
        cells = self.cells(position)
        return sum(bool(_AMOUNT.fullmatch(cell)) for cell in cells) > 0.9 * len(cells)

    def recurs(self, position: int) -> bool:
        """Return whether most values occur at several times, as labels do and remarks do not."""
        times = defaultdict(set)
        for row in self._rows:
            times[row[position]].add(row[self._time])
        if len(set().union(*times.values())) < _MIN_TIMES_TO_JUDGE:
            return True
        times.pop("", None)
        return 2 * sum(len(seen) > 1 for seen in times.values()) >= len(times)

    def separates(self, position: int, known: Sequence[int]) -> bool:
        """Return whether the column has ids that tell apart rows which are otherwise the same."""
        if not all(map(str.isdigit, self.cells(position))) or not self.recurs(position):
            return False
        keys = [tuple(row[at] for at in (self._time, *known)) for row in self._rows]
        finer = {(key, row[position]) for key, row in zip(keys, self._rows, strict=True)}
        values = {row[position] for row in self._rows}
        # Ids are few, and come back at each time.
        few = len(values) <= 2 * len(finer) / len({key[0] for key in keys} or {""})
        return few and len(finer) >= 1.5 * len(set(keys))


def _assign(layout: Layout, positions: list[int], names: list[str], sample: _Sample) -> None:
    """Make each of the remaining columns a label or a value, or else list it as unread."""
    numeric = []
    for at in positions:
        name, is_empty = names[at], not sample.cells(at)
        if name in _NUMBERED_LABELS or (is_empty and layout.values):
            layout.labels[at] = name
        elif sample.is_numeric(at, flags=is_liveness(name)):
            numeric.append(at)
        elif sample.has_amounts(at) and name not in SERVICE_LABELS:
            layout.unread.append(at)
            layout.unread_measures += [] if layout.values else [at]
        elif name in SERVICE_LABELS or sample.recurs(at):
            layout.labels[at] = name
        else:
            layout.unread.append(at)
    has_values = bool(layout.values)
    for at in numeric:
        name = names[at]
        known = [*layout.labels, *([] if layout.metric is None else [layout.metric])]
        is_measure = meaning_of(name) or is_liveness(name) or name in (*_VALUE_NAMES, "count")
        may_be_id = has_values or (not is_measure and (layout.values or at != numeric[-1]))
        if (may_be_id and sample.separates(at, known)) or (
            name.endswith("_id") and sample.recurs(at)
        ):
            layout.labels[at] = name
        elif has_values or name in _ROW_NUMBERS or name.endswith("_id"):
            layout.unread.append(at)
            layout.unread_measures += [at] if meaning_of(name) else []
        else:
            layout.values.append(at)
