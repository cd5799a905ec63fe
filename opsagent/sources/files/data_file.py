"""A file given to --from, as a plugin sees it."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

from opsagent.domain.evidence import Gap
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import (
    MAX_HEADER_LINES,
    Input,
    JsonCursor,
    Rejects,
    Table,
    find_table,
)
from opsagent.sources.files.numbers import Numbers


class DataFile:
    """A file or pipe, unpacked and decoded. It can be read more than once."""

    def __init__(self, source: Input, dates: Dates, now: float | None = None) -> None:
        self.name = source.short_name
        self.now = now  # the time that --now gives, if any
        self.modified = source.modified  # when the file was last changed
        self._source, self._dates = source, dates
        self._rejects = Rejects(source, "record")
        self._line = self._records_read = 0
        self._numbers: dict[str, Numbers] = {}

    @cached_property
    def opening(self) -> str:
        """About the first 64 KB of the text."""
        return next(self._source.blocks(), "")

    def has_columns(self, *names: str) -> bool:
        """Return whether this is a CSV file with these columns, in any letter case."""
        return self._table(names) is not None

    def rows(self, *names: str) -> Iterator[dict[str, str]]:
        """Yield the rows below the header that has these columns, keyed as in `trace_id`."""
        if not (table := self._table(names)):
            return
        columns = _column_names(table)
        self._numbers = {
            name: Numbers(table.delimiter, partial(_cells, table, position))
            for position, name in enumerate(columns)
        }
        min_cells = max(map(columns.index, names), default=0) + 1
        for number, row in table.rows(self._rejects, min_cells):
            first = row[0].strip()
            may_be_filler = not first or first[0] == "\ufeff" or first == table.header[0]
            if not (may_be_filler and table.is_filler(row)):
                self._line, self._records_read = number, self._records_read + 1
                yield dict(zip(columns, map(str.strip, row), strict=False))

    def json_items(self, *lists: str, large: bool = False) -> Iterator[Any]:
        """Yield each JSON value, or the items of an array or of an object's lists named `lists`.

        With `large`, an item may have 32 million characters instead of one million, and any depth.
        """
        cursor = JsonCursor(self._source, large=large)
        while opening := cursor.peek():
            if opening == "[":
                yield from self._items(cursor)
            elif opening == "{" and lists:
                yield from self._wrapped_items(cursor, lists)
            else:
                self._start_record(cursor.line)
                yield cursor.value()

    def lines(self) -> Iterator[str]:
        """Yield the lines that are not blank."""
        for number, line in enumerate(self._source.lines(), 1):
            if line.strip():
                self._start_record(number)
                yield line

    @property
    def line(self) -> int:
        """The line number at which the last row, item or line began."""
        return self._line

    def time(self, value: object) -> float:
        """Parse a time in the run's zone into Unix seconds, or raise ValueError."""
        return self._dates.read(value)

    def number(self, cell: str, column: str) -> float:
        """Parse a cell with either decimal mark, or raise ValueError. An empty cell is NaN."""
        return self._numbers[column].read(cell)[0]

    def holds(self, records: int) -> None:
        """Count the last item as this many records, each of which can be skipped."""
        self._records_read += records - 1

    def skip(self, reason: object) -> None:
        """Count the last record as unreadable. The report says how many there were."""
        self._records_read -= 1
        self._rejects.add(self._line, reason)

    def notes(self) -> list[Gap]:
        return self._rejects.notes(self._records_read, "Check its format, and export it again.")

    def _start_record(self, line: int) -> None:
        self._line, self._records_read = line, self._records_read + 1

    def _table(self, names: tuple[str, ...]) -> Table | None:
        head = enumerate(islice(self.opening.split("\n"), MAX_HEADER_LINES), 1)
        return find_table(self._source, head, lambda table: {*names} <= {*_column_names(table)})

    def _items(self, cursor: JsonCursor) -> Iterator[Any]:
        for _ in cursor.items():
            cursor.peek()
            self._start_record(cursor.line)
            yield cursor.value()

    def _wrapped_items(self, cursor: JsonCursor, lists: tuple[str, ...]) -> Iterator[Any]:
        line, fields, wraps = cursor.line, {}, False
        for key in cursor.keys():  # noqa: SIM118 - not a dict
            if key in lists and cursor.peek() == "[":
                wraps = True
                yield from self._items(cursor)
            else:
                fields[key] = cursor.value()
        if not wraps:
            self._start_record(line)
            yield fields


def _cells(table: Table, position: int) -> Iterator[tuple[None, str]]:
    return ((None, cell) for cell in table.cells([position]))


def _column_names(table: Table) -> list[str]:
    """Normalise the header, so that a spreadsheet's `Trace Id` becomes `trace_id`."""
    return ["_".join(name.split()) for name in table.names]
