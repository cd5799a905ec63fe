"""An answer of `ask` or `chat`, for a terminal."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import groupby
from typing import TextIO
from zoneinfo import ZoneInfo

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from opsagent.domain.answer import CHART_CELLS, Answer, Figure, Measurement, Outcome, Part
from opsagent.render.layout import plain_text, section
from opsagent.render.shared import sparkline
from opsagent.render.terminal import MAX_WIDTH, console_for, printed, report_view
from opsagent.util.text import one_line, printable
from opsagent.util.units import DAY, counted, rfc3339

_FENCE = re.compile(r"\s*(```|~~~)")
_LEAD = re.compile(r"\s*(?:(?:[-*•]|\d{1,2}[.)])\s+)?")
_CODE_INDENT = 4
# What stays on one line: a word, `a command`, or a Chinese character and the marks after it.
_PIECE = re.compile(r"(?:`[^`]+`|[^\s\u2e80-\uffef])+\s*|\S[，。、；：？！）]*\s*|\s+")

_MAX_BAR_LENGTH = 24
_MAX_QUERY_LENGTH = 600  # the rule for a log line's level alone fills a screen

_MAX_SCREEN_WIDTH, _NARROWEST_COLUMN, _GUTTER = 200, 56, 4
_MAX_LINES_BESIDE = 24  # a longer column would have to be scrolled
_MAX_MOVED = 3  # with more of its commands elsewhere, a runbook is hard to follow


def unfolded(line: Text) -> Text:
    line.no_wrap, line.overflow = True, "ignore"
    return line


@dataclass(frozen=True)
class Prose:
    text: str
    style: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        fenced = False
        for line in printable(self.text).expandtabs(_CODE_INDENT).strip("\n").split("\n"):
            fenced ^= bool(_FENCE.match(line))
            lead = found[0] if (found := _LEAD.match(line)) else ""
            if fenced or (lead.isspace() and len(lead) >= _CODE_INDENT) or line.startswith("$ "):
                yield unfolded(Text(line, self.style))
                continue
            room = max(options.max_width - len(lead), options.max_width // 2)
            for place, piece in enumerate(_folded(line[len(lead) :], room)):
                opening = " " * len(lead) if place else lead
                yield unfolded(Text(opening + piece, self.style))


def _folded(words: str, room: int) -> list[str]:
    lines, used = [""], 0
    for piece in _PIECE.findall(words):
        if used and used + cell_len(piece.rstrip()) > room:
            lines.append("")
            used = 0
        lines[-1] += piece
        used += cell_len(piece)
    return [line.rstrip() for line in lines]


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


def answer_text(answer: Answer, verbose: bool, stream: TextIO) -> str:
    console = console_for(stream, _MAX_SCREEN_WIDTH)
    return printed(_AnswerLayout(answer, console, verbose).view(), console)


@dataclass(frozen=True)
class _AnswerLayout:
    answer: Answer
    console: Console
    verbose: bool

    @property
    def _spoken(self) -> list[Part]:
        return [part for part in self.answer.parts if part.text or part.report or part.measurements]

    @property
    def _width(self) -> int:
        return min(self.console.width, MAX_WIDTH)

    def view(self) -> RenderableType:
        blocks: list[RenderableType] = []
        for _, stage in groupby(self._spoken, key=lambda part: part.stage):
            parts = list(stage)
            beside = self._beside(parts)
            blocks += [beside] if beside else [self._part(part, self._width) for part in parts]
        spaced = [one for block in blocks for one in (Text(), block)][1:]
        gaps = [[plain_text(g.text, "yellow" if g.degrades else "")] for g in self.answer.gaps]
        return Group(
            *(spaced or [plain_text(self.answer.answer)]),
            *section("Not seen", gaps),
            *([Text(), plain_text(self._route(), "dim")] if self.verbose else []),
        )

    def _beside(self, parts: Sequence[Part]) -> RenderableType | None:
        width = (self.console.width + _GUTTER) // len(parts) - _GUTTER
        if len(parts) == 1 or width < _NARROWEST_COLUMN or any(part.report for part in parts):
            return None
        columns, moved = [self._lines(part, width) for part in parts], list[Text]()
        if max(map(len, columns)) > _MAX_LINES_BESIDE:
            return None
        # A line that sticks out is one to be pasted, so it goes below the columns, whole.
        for lines in columns:
            for place, line in enumerate(lines):
                if line.plain.endswith("\\"):  # a command of several lines is selected as one
                    return None
                if line.cell_len > width:
                    mark, bare = f"({len(moved) + 1})", line.plain.lstrip()
                    lines[place] = Text(f"{line.plain.removesuffix(bare)}{mark} below", "dim")
                    moved.append(unfolded(Text.assemble((f"{mark} ", "dim"), bare)))
        if len(moved) > _MAX_MOVED:
            return None
        grid = Table.grid()
        for last in (False,) * (len(parts) - 1) + (True,):
            grid.add_column(width=width + _GUTTER * (not last), no_wrap=True)
        grid.add_row(*(Text("\n").join(lines) for lines in columns))
        below = [*moved, *(line for part in parts for line in self._queries(part))]
        return Group(grid, *([Text(), *below] if below else []))

    def _queries(self, part: Part) -> Iterator[Text]:
        for measurement in part.measurements:
            yield from query_lines(measurement, ZoneInfo(self.answer.timezone), self.verbose)

    def _lines(self, part: Part, width: int) -> list[Text]:
        lines = [Text()]
        options = self.console.options.update_width(width)
        for segment in self.console.render(Group(*self._pieces(part, width)), options):
            first, *rest = segment.text.split("\n")
            lines[-1].append(first, segment.style)
            lines += [Text(one, segment.style or "") for one in rest]
        for line in lines:
            line.rstrip()
        return lines[:-1]

    def _part(self, part: Part, width: int) -> RenderableType:
        return Group(*map(unfolded, self._lines(part, width)), *self._queries(part))

    def _pieces(self, part: Part, width: int) -> Iterator[RenderableType]:
        if len(self._spoken) > 1:
            yield plain_text(part.question, "bold underline")
        if part.report:
            yield report_view(part.report, width, self.verbose)
            return
        zone = ZoneInfo(self.answer.timezone)
        yield Prose(part.text, "yellow" if part.outcome is Outcome.FAILED else "")
        for measurement in part.measurements:
            yield measurement_view(measurement, width, zone)
        if part.by_model:
            yield Text("Worded by the model.", "dim italic")
        unsaid = [one for one in part.citations if one.text not in part.text]
        books = [one for one in unsaid if one.kind in ("runbook", "incident")]
        yield from section("Sources", [[plain_text(one.text, "dim")] for one in books])
        # The text has the ids of its evidence, and a measurement shows its own query.
        for one in unsaid if self.verbose else ():
            if one.kind == "evidence" and one.query:
                yield unfolded(Text(f"{one.id:<4} {printable(one.query)}", "dim"))

    def _route(self) -> str:
        answer, usage = self.answer, self.answer.usage
        stages = groupby(answer.parts, key=lambda part: part.stage)
        route = " → ".join(" + ".join(part.role for part in parts) for _, parts in stages)
        return " · ".join(
            [
                f"route: {route}",
                counted(answer.hops, "hop"),
                f"skills: {', '.join(answer.skills) or 'none'}",
                counted(usage.queries, "query", "queries"),
                counted(usage.model_calls, "model call"),
                f"{usage.seconds:.1f} s",
            ]
        )
