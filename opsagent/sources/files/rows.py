"""Finds the header of a CSV file, and reads the rows below it."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from opsagent.errors import UsageError
from opsagent.sources.files.inputs import Input
from opsagent.sources.files.rejects import Rejects

_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Table:
    source: Input
    header_line: int
    delimiter: str
    header: list[str]

    @property
    def names(self) -> list[str]:
        return [name.lower() for name in self.header]

    def rows(self, rejects: Rejects, least: int = 0) -> Iterator[tuple[int, list[str]]]:
        """With their line numbers. A row has at least `least` cells, or as many as the header."""
        lines = islice(self.source.lines(), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        width = len(self.header)
        least = least or width
        try:
            for row in reader:
                if len(row) == width or (len(row) >= least and not any(row[width:])):
                    yield self.header_line + reader.line_num, row
                elif any(cell.strip() for cell in row):
                    rejects.add(
                        self.header_line + reader.line_num, f"{len(row)} fields, not {width}"
                    )
        except csv.Error as error:
            raise UsageError(
                f"{self.source.name}, line {self.header_line + reader.line_num}: {error}.",
                "Look for an unclosed quote.",
            ) from error

    def cells(self, positions: Sequence[int]) -> Iterator[str]:
        for _, row in self.rows(Rejects(self.source), max(positions) + 1):
            yield from (row[position].strip() for position in positions)

    def is_filler(self, row: list[str]) -> bool:
        """An empty row, or the header again where exports were joined."""
        cells = [cell.strip().lstrip("\ufeff") for cell in row]
        return not any(cells) or cells[: len(self.header)] == self.header


def find_table(
    source: Input, head: Iterable[tuple[int, str]], fits: Callable[[Table], bool]
) -> Table | None:
    """Whatever stands above the header, such as a title or `sep=;`, is passed over."""
    for line_number, line in head:
        for delimiter in (one for one in _DELIMITERS if one in line):
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            header = [cell.strip() for cell in cells]
            while header and not header[-1]:
                header.pop()
            if fits(table := Table(source, line_number, delimiter, header)):
                return table
    return None
