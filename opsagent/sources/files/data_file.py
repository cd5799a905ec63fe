"""A file given to --from, as a plugin sees it."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

from opsagent.domain.evidence import Gap
from opsagent.sources.files.input import Input, JsonCursor, Rejects, Table, find_table
from opsagent.sources.files.values import Dates, Numbers

_LINES_FOR_A_HEADER = 10


class DataFile:
    """Unpacked and decoded, whether it is a file or a pipe. It can be read more than once."""

    def __init__(self, source: Input, dates: Dates) -> None:
        self.name = source.short_name
        self._source, self._dates = source, dates
        self._rejects = Rejects(source, "record")
        self._line = self._given = 0
        self._numbers: dict[str, Numbers] = {}

    @cached_property
    def opening(self) -> str:
        """About the first 64 KB."""
        return next(self._source.blocks(), "")

    def has_columns(self, *names: str) -> bool:
        """Whether it is a CSV file with at least these columns, in any case."""
        return self._table(names) is not None

    def rows(self, *names: str) -> Iterator[dict[str, str]]:
        """The rows below the header that has these columns, by name, as in `trace_id`."""
        if not (table := self._table(names)):
            return
        columns = _columns(table)
        self._numbers = {
            name: Numbers(table.delimiter, partial(table.cells, [position]))
            for position, name in enumerate(columns)
        }
        least = max(map(columns.index, names), default=0) + 1
        for number, row in table.rows(self._rejects, least):
            first = row[0].strip()
            may_be_filler = not first or first[0] == "\ufeff" or first == table.header[0]
            if not (may_be_filler and table.is_filler(row)):
                self._line, self._given = number, self._given + 1
                yield dict(zip(columns, map(str.strip, row), strict=False))

    def json_items(self, *lists: str, large: bool = False) -> Iterator[Any]:
        """Each of its JSON values; of an array, or an object with one of these lists, the items.

        With `large`, an item may have 32 million characters instead of one, and any depth.
        """
        cursor = JsonCursor(self._source, large=large)
        while opening := cursor.peek():
            if opening == "[":
                yield from self._items(cursor)
            elif opening == "{" and lists:
                yield from self._unwrapped(cursor, lists)
            else:
                self._give(cursor.line)
                yield cursor.value()

    def lines(self) -> Iterator[str]:
        """Those that are not blank."""
        for number, line in enumerate(self._source.lines(), 1):
            if line.strip():
                self._give(number)
                yield line

    @property
    def line(self) -> int:
        """Where the row, item or line that was last given begins."""
        return self._line

    def time(self, value: object) -> float:
        """Unix seconds from any usual spelling, in the run's zone. Raises ValueError."""
        return self._dates.read(value)

    def number(self, cell: str, column: str) -> float:
        """Of a row just given, with either decimal mark. NaN where empty. Raises ValueError."""
        return self._numbers[column].read(cell)[0]

    def holds(self, records: int) -> None:
        """Says that what was last given is that many records, each of which can be skipped."""
        self._given += records - 1

    def skip(self, reason: object) -> None:
        """Says that what was last given is unreadable. The report counts such records."""
        self._given -= 1
        self._rejects.add(self._line, reason)

    def notes(self) -> list[Gap]:
        return self._rejects.notes(self._given, "Check its format, and export it again.")

    def _give(self, line: int) -> None:
        self._line, self._given = line, self._given + 1

    def _table(self, names: tuple[str, ...]) -> Table | None:
        head = enumerate(islice(self.opening.split("\n"), _LINES_FOR_A_HEADER), 1)
        return find_table(self._source, head, lambda table: {*names} <= {*_columns(table)})

    def _items(self, cursor: JsonCursor) -> Iterator[Any]:
        for _ in cursor.items():
            cursor.peek()
            self._give(cursor.line)
            yield cursor.value()

    def _unwrapped(self, cursor: JsonCursor, lists: tuple[str, ...]) -> Iterator[Any]:
        line, fields, wraps = cursor.line, {}, False
        for key in cursor.keys():  # noqa: SIM118 - no dict
            if key in lists and cursor.peek() == "[":
                wraps = True
                yield from self._items(cursor)
            else:
                fields[key] = cursor.value()
        if not wraps:
            self._give(line)
            yield fields


def _columns(table: Table) -> list[str]:
    """A spreadsheet's `Trace Id` is `trace_id`."""
    return ["_".join(name.split()) for name in table.names]
