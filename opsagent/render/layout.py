"""Sections and line fitting that all terminal views use. No string is read as markup."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from opsagent.domain.evidence import Statement
from opsagent.render import shared
from opsagent.util.text import one_line

_GUTTER = 9
Row = Sequence[RenderableType]


def section(title: str, rows: Sequence[Row], spaced: bool = True) -> Iterator[RenderableType]:
    if not rows:
        return
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=_GUTTER, no_wrap=True, style="bold")
    for _ in rows[0][:-1]:
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for index, row in enumerate(rows):
        grid.add_row(Text("" if index else title), *row)
    if spaced:
        yield Text()
    yield grid


def plain_text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def cited(statement: Statement, style: str = "") -> Text:
    backing = f" [{shared.backing(statement)}]" if statement.evidence else ""
    return Text.assemble(plain_text(statement.text, style), (backing, "dim"))


def cut_to(line: str, cells: int) -> str:
    return line if cell_len(line) <= cells else f"{set_cell_size(line, cells - 1)}…"
