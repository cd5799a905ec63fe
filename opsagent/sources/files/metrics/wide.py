"""CSV with a column of times and a column for each series, as Grafana exports it."""

import math
from functools import cache
from itertools import islice

from opsagent.domain.evidence import Gap
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.metrics.numbers import Numbers
from opsagent.sources.files.metrics.store import SampleStore, SeriesKey
from opsagent.sources.files.metrics.titles import legend_key, title_of
from opsagent.sources.files.rejects import AmbiguousError, Rejects
from opsagent.sources.files.rows import Table
from opsagent.util.units import Unit, listed

_TIME_NAMES = ("time", "timestamp", "datetime", "date")
_EVENT_NAMES = frozenset(("service", "metric", "message", "line", "level", "trace_id", "span_id"))
_WIDE_CSV_FIX = "Each row needs a date and time, and numbers such as 0.25 or 12 ms."


def is_wide(table: Table) -> bool:
    """Tables of events, such as spans, have times and numbers too, but also a service column."""
    if _time_position(table) is None or not _EVENT_NAMES.isdisjoint(table.names):
        return False
    return bool(_series_positions(table))


def read_wide(table: Table, dates: Dates, store: SampleStore) -> list[Gap]:
    time, positions = _time_position(table) or 0, _series_positions(table)
    title = title_of(table.source)
    numbers = Numbers(table.delimiter, lambda: table.cells(positions))

    @cache
    def key(position: int, unit: Unit | None) -> SeriesKey:
        return legend_key(table.header[position], title)._replace(unit=unit)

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
    names = enumerate(table.header)
    if words := [
        n for at, n in names if n and at not in positions and n.lower() not in _TIME_NAMES
    ]:
        text = f"Left out columns without numbers in {table.source.short_name}: {listed(words)}."
        notes.append(Gap(text=text))
    return notes


def _time_position(table: Table) -> int | None:
    return next((table.names.index(name) for name in _TIME_NAMES if name in table.names), None)


def _series_positions(table: Table) -> list[int]:
    """Columns of words, such as remarks, are no series."""
    numbers = Numbers(table.delimiter)
    balance = {at: 0 for at, name in enumerate(table.names) if name and name not in _TIME_NAMES}
    for _, row in islice(table.rows(Rejects(table.source)), 50):
        for position in balance:
            try:
                balance[position] += not math.isnan(numbers.read(row[position].strip())[0])
            except ValueError as error:
                balance[position] += 1 if isinstance(error, AmbiguousError) else -1
    return [position for position, numeric in balance.items() if numeric >= 0]
