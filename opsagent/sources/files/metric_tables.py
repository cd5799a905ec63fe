"""Reads metrics from CSV, whether a row holds one sample, one service or one moment."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import lru_cache
from operator import itemgetter

from opsagent.domain.evidence import Gap
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import AmbiguousError, Input, Rejects, Table
from opsagent.sources.files.legends import SeriesNamer, without_unit
from opsagent.sources.files.metrics import SampleStore, SeriesKey
from opsagent.sources.files.numbers import Numbers, Scale, scale_of
from opsagent.sources.files.services import normalize_name
from opsagent.sources.files.table_layout import Layout, layout_of
from opsagent.sources.identity import file_stem
from opsagent.util.units import Unit, listed

_GRAFANA_SUFFIX = re.compile(r"-data(?:-as-[a-z]+)?(?:-\d.*)?$", re.IGNORECASE)
_ENDS_WITH_CLOCK = re.compile(r"(?i)[ T]\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?$")
_LONG_CSV_FIX = "Each row needs a date and time, a service, a metric and a number such as 0.25."
_WIDE_CSV_FIX = "Each row needs a date and time, and numbers such as 0.25 or 12 ms."
_MAX_CACHED_KEYS = 200_000
_MAX_HARMLESS_INFINITIES = 2


def is_metric_table(table: Table) -> bool:
    return layout_of(table) is not None


def read_table(table: Table, dates: Dates, store: SampleStore) -> list[Gap]:
    """Add the table's samples to the store, and return gaps for what was not read."""
    layout = layout_of(table)
    assert layout
    return _TableReader(table, layout, dates, store).read()


def panel_title(source: Input) -> str:
    return normalize_name(_GRAFANA_SUFFIX.sub("", file_stem(source.stem))) or source.short_name


class _TableReader:
    def __init__(self, table: Table, layout: Layout, dates: Dates, store: SampleStore) -> None:
        self._table, self._layout, self._dates, self._store = table, layout, dates, store
        self._namer = SeriesNamer(panel_title(table.source), layout.names, layout.varying)
        self._naming = [at for at in (layout.metric, layout.unit, *layout.labels) if at is not None]
        self._min_cells = len(table.header)
        if layout.metric is not None:  # labels at the end of a row may be left off
            essential = [at for at, name in layout.labels.items() if name == "service"]
            self._min_cells = max(*layout.times, *layout.values, layout.metric, *essential) + 1
        self._headers = Counter(table.header[at] for at in layout.values)
        self._keys: set[SeriesKey] = set()
        self._unknown_units: set[str] = set()
        self._infinite: Counter[SeriesKey] = Counter()

    def read(self) -> list[Gap]:
        table, layout, add = self._table, self._layout, self._store.add
        read_number = Numbers(table.delimiter, self._value_cells).read
        instant, series = lru_cache(4096)(self._instant), lru_cache(_MAX_CACHED_KEYS)(self._series)
        naming = itemgetter(*self._naming, self._naming[0]) if self._naming else lambda _: ()
        columns = [(at, self._time_column(at)) for at in layout.values]
        date, metric, width = layout.date, layout.metric, len(table.header)
        rejects, read = Rejects(table.source), 0
        for line_number, row in table.rows(rejects, self._min_cells):
            if len(row) < width:
                row += [""] * (width - len(row))
            cells, problem = naming(row), None
            for at, time in columns:
                try:
                    if not (text := row[at].strip()) and len(columns) > 1:
                        continue
                    moment = instant(row[time] if date is None else f"{row[date]} {row[time]}")
                    value, unit = read_number(text, at if metric is None else row[metric])
                    key, factor = series(cells, at, unit)
                    add(key, moment, value * factor)
                    if value == math.inf:
                        self._infinite[key] += 1
                except ValueError as error:
                    problem = error if isinstance(error, AmbiguousError) else problem or error
            if not problem:
                read += 1
            elif not (table.is_filler(row) or [*map(str.strip, row)] == layout.unit_row):
                rejects.add(line_number, problem)
        fix = _WIDE_CSV_FIX if metric is None else _LONG_CSV_FIX
        return [*rejects.notes(read, fix), *self._gaps()]

    def _time_column(self, position: int) -> int:
        times = self._layout.times
        return max((at for at in times if at < position), default=times[0])

    def _instant(self, text: str) -> float:
        text, zone = text.strip(), self._layout.zone
        return self._dates.read(
            f"{text} {zone}" if zone and _ENDS_WITH_CLOCK.search(text) else text
        )

    def _value_cells(self) -> Iterator[tuple[Hashable, str]]:
        metric = self._layout.metric
        for _, row in self._table.rows(Rejects(self._table.source), self._min_cells):
            for at in self._layout.values:
                yield at if metric is None else row[metric], row[at].strip()

    def _series(
        self, naming: tuple[str, ...], position: int, unit: Unit | None
    ) -> tuple[SeriesKey, float]:
        """Return the key for a value written with `unit`, and the factor to apply to the value."""
        layout, header = self._layout, self._table.header[position]
        cells = dict(zip(self._naming, map(str.strip, naming), strict=False))
        labels = {name: cells[at] for at, name in layout.labels.items()}
        name, scale = without_unit(header)
        if layout.unit_row:
            scale = self._with_unit(scale, layout.unit_row[position].strip("()[]"))
        if layout.metric is not None:
            if not cells[layout.metric]:
                raise ValueError("the service or the metric is missing")
            if len(self._headers) > 1:  # as in the columns min, avg and max
                labels["stat"] = name
            name, own_scale = without_unit(cells[layout.metric])
            scale = own_scale if own_scale.unit else scale
        if self._headers[header] > 1:
            labels["column"] = str(position + 1)
        if layout.unit is not None and not (layout.metric is None and scale.unit):
            scale = self._with_unit(scale, written := cells[layout.unit])
            if written in self._unknown_units:
                labels["unit"] = written
        scale = Scale(unit) if unit else scale  # a value with its own unit is converted already
        key = self._namer.key(name, labels)._replace(unit=scale.unit)
        self._keys.add(key)
        return key, scale.factor

    def _with_unit(self, scale: Scale, written: str) -> Scale:
        if (given := scale_of(written)) is None:
            self._unknown_units.add(written)
        return given if given and given.unit else scale

    def _gaps(self) -> Iterator[Gap]:
        layout, file = self._layout, self._table.source.short_name
        if unread := [self._table.header[at] for at in sorted(layout.unread)]:
            text = f"Did not read these columns of {file}: {listed(unread)}."
            yield Gap(text=text, blind=bool(layout.unread_measures))
        if units := sorted(self._unknown_units):
            text = f"Did not convert values in these unknown units in {file}: {listed(units)}."
            # Beside values in a known unit, these cannot be compared with the rest.
            known = {(key.owner, key.metric) for key in self._keys if key.unit}
            apart = {(key.owner, key.metric) for key in self._keys if "unit" in dict(key.labels)}
            yield Gap(text=text, blind=bool(known & apart))
        if self._infinite:  # a quantile above the last bucket, for example
            names = listed(sorted({key.metric for key in self._infinite}))
            is_lasting = max(self._infinite.values()) > _MAX_HARMLESS_INFINITIES
            yield Gap(text=f"Left out infinite values of {names} in {file}.", blind=is_lasting)
        if mixed := sorted({key.metric for key in self._keys if self._store.has_conflicts(key)}):
            text = (
                f"Averaged different values of {listed(mixed)} that have the same time and labels "
                f"in {file}. Add a column that tells them apart, such as pod."
            )
            yield Gap(text=text, blind=True)
