"""Sections and line fitting for all terminal views. No string is read as Rich markup."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from opsagent.domain.evidence import Statement
from opsagent.render import shared
from opsagent.render.language import say
from opsagent.util.text import one_line

_TITLE_WIDTH = 9
Row = Sequence[RenderableType]


def section(title: str, rows: Sequence[Row], spaced: bool = True) -> Iterator[RenderableType]:
    """Yield rows under a title in the left margin, or nothing if there are no rows."""
    if not rows:
        return
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=_TITLE_WIDTH, no_wrap=True, style="bold")
    for _ in rows[0][:-1]:
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for index, row in enumerate(rows):
        grid.add_row(Text("" if index else say(title)), *row)
    if spaced:
        yield Text()
    yield grid


def plain_text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def cited(statement: Statement, style: str = "") -> Text:
    """Return a statement followed by the ids of its evidence."""
    citation = f" [{shared.statement_citation(statement)}]" if statement.evidence else ""
    return Text.assemble(plain_text(statement.text, style), (citation, "dim"))


def cut_to(line: str, cells: int) -> str:
    """Truncate a line to `cells` terminal cells, of which a Chinese character takes two."""
    return line if cell_len(line) <= cells else f"{set_cell_size(line, cells - 1)}…"
