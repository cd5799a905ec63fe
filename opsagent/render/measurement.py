"""The chart or table of a measurement, and its query. The sentence above it is the part's text."""

from collections.abc import Iterator
from datetime import datetime, tzinfo

from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.text import Text

from opsagent.domain.answer import CHART_CELLS, Figure, Measurement
from opsagent.render.prose import unfolded
from opsagent.render.shared import sparkline
from opsagent.util.text import one_line, printable
from opsagent.util.units import DAY, rfc3339

_MAX_BAR_LENGTH = 24
_MAX_QUERY_LENGTH = 600  # the rule for a log line's level alone fills a screen


def measurement_view(measurement: Measurement, width: int, zone: tzinfo) -> RenderableType:
    drawn = _table(measurement, width) if measurement.ranked else _charts(measurement, width, zone)
    return Group(*drawn)


def _names(figures: tuple[Figure, ...], most: int) -> list[str]:
    alike = len({figure.measure for figure in figures}) == 1
    names = [one_line(f.service if alike else f"{f.service} {f.measure}", most) for f in figures]
    return [set_cell_size(name, min(most, max(map(cell_len, names)))) for name in names]


def _table(measurement: Measurement, width: int) -> Iterator[Text]:
    figures = measurement.figures
    digits = max(len(figure.amount) for figure in figures)
    top = max(figure.value for figure in figures)
    for rank, (name, figure) in enumerate(zip(_names(figures, width // 2), figures, strict=True)):
        row = f"{rank + 1:>3}  {name}  {figure.amount:>{digits}}  "
        room = min(_MAX_BAR_LENGTH, width - cell_len(row))
        yield Text.assemble(row, ("▇" * round(room * figure.value / top if top > 0 else 0), "cyan"))


def _charts(measurement: Measurement, width: int, zone: tzinfo) -> Iterator[Text]:
    if not (figures := tuple(figure for figure in measurement.figures if figure.curve)):
        return
    names = _names(figures, width // 2)
    indent = cell_len(names[0]) + 4
    cells = min(CHART_CELLS, width - indent)
    for name, figure in zip(names, figures, strict=True):
        yield Text.assemble(f"  {name}  ", (sparkline(figure.curve, cells), "cyan"))
    seconds = measurement.end - measurement.start
    layout = "%H:%M" if seconds < DAY else "%a %H:%M" if seconds < 7 * DAY else "%d %b"
    first, last = (
        f"{datetime.fromtimestamp(end, zone):{layout}}"
        for end in (measurement.start, measurement.end)
    )
    yield Text(" " * indent + first + last.rjust(cells - len(first)), "dim")


def query_lines(measurement: Measurement, zone: tzinfo, verbose: bool) -> Iterator[Text]:
    title = "Model-written query" if measurement.model_written else "Query"
    for query, at in dict.fromkeys((one.query, one.at) for one in measurement.figures if one.query):
        heading = f"{title}, at {rfc3339(at, zone)}" if at else title
        if len(query) > _MAX_QUERY_LENGTH and not verbose:
            heading, query = (
                f"{heading} (-v shows all of it)",
                query[: _MAX_QUERY_LENGTH // 4] + "…",
            )
        yield unfolded(Text(f"  {heading}: {printable(query)}", "dim"))
