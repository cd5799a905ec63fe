"""Formats an answer of `ask` or `chat` for a terminal."""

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
from opsagent.render.terminal import MAX_WIDTH, console_for, render_to_text, report_view
from opsagent.util.text import one_line, printable
from opsagent.util.units import DAY, counted, rfc3339

_FENCE = re.compile(r"\s*(```|~~~)")
_LINE_PREFIX = re.compile(r"\s*(?:(?:[-*•]|\d{1,2}[.)])\s+)?")
_CODE_INDENT = 4
# Never split across lines: a word, `a command`, or a Chinese character with its punctuation.
_UNBREAKABLE = re.compile(r"(?:`[^`]+`|[^\s\u2e80-\uffef])+\s*|\S[，。、；：？！）]*\s*|\s+")

_MAX_BAR_LENGTH = 24
_MAX_QUERY_LENGTH = 600  # the filter for a log level alone can fill a screen

_MAX_SCREEN_WIDTH, _MIN_COLUMN_WIDTH, _COLUMN_GAP = 200, 56, 4
_MAX_COLUMN_LINES = 24  # a longer column would have to be scrolled
_MAX_MOVED_LINES = 3  # with more commands moved below the columns, a runbook is hard to follow


def answer_text(answer: Answer, verbose: bool, stream: TextIO) -> str:
    console = console_for(stream, _MAX_SCREEN_WIDTH)
    return render_to_text(_AnswerLayout(answer, console, verbose).view(), console)


@dataclass(frozen=True)
class _AnswerLayout:
    answer: Answer
    console: Console
    verbose: bool

    @property
    def _visible_parts(self) -> list[Part]:
        return [part for part in self.answer.parts if part.text or part.report or part.measurements]

    @property
    def _width(self) -> int:
        return min(self.console.width, MAX_WIDTH)

    def view(self) -> RenderableType:
        blocks: list[RenderableType] = []
        for _, stage in groupby(self._visible_parts, key=lambda part: part.stage):
            parts = list(stage)
            columns = self._side_by_side(parts)
            blocks += [columns] if columns else [self._part(part, self._width) for part in parts]
        spaced = [item for block in blocks for item in (Text(), block)][1:]
        gaps = [[plain_text(g.text, "yellow" if g.degrades else "")] for g in self.answer.gaps]
        return Group(
            *(spaced or [plain_text(self.answer.answer)]),
            *section("Not seen", gaps),
            *([Text(), plain_text(self._route(), "dim")] if self.verbose else []),
        )

    def _side_by_side(self, parts: Sequence[Part]) -> RenderableType | None:
        """Lay the parts out in columns, or return None if they would not read well that way."""
        width = (self.console.width + _COLUMN_GAP) // len(parts) - _COLUMN_GAP
        if len(parts) == 1 or width < _MIN_COLUMN_WIDTH or any(part.report for part in parts):
            return None
        columns, moved = [self._lines(part, width) for part in parts], list[Text]()
        if max(map(len, columns)) > _MAX_COLUMN_LINES:
            return None
        # A line that is too wide is meant to be pasted, so move it whole below the columns.
        for lines in columns:
            for index, line in enumerate(lines):
                if line.plain.endswith("\\"):  # a multi-line command must be selectable as one
                    return None
                if line.cell_len > width:
                    mark, bare = f"({len(moved) + 1})", line.plain.lstrip()
                    lines[index] = Text(f"{line.plain.removesuffix(bare)}{mark} below", "dim")
                    moved.append(_no_wrap(Text.assemble((f"{mark} ", "dim"), bare)))
        if len(moved) > _MAX_MOVED_LINES:
            return None
        grid = Table.grid()
        for last in (False,) * (len(parts) - 1) + (True,):
            grid.add_column(width=width + _COLUMN_GAP * (not last), no_wrap=True)
        grid.add_row(*(Text("\n").join(lines) for lines in columns))
        below = [*moved, *(line for part in parts for line in self._queries(part))]
        return Group(grid, *([Text(), *below] if below else []))

    def _queries(self, part: Part) -> Iterator[Text]:
        for measurement in part.measurements:
            yield from query_lines(measurement, ZoneInfo(self.answer.timezone), self.verbose)

    def _lines(self, part: Part, width: int) -> list[Text]:
        lines = [Text()]
        options = self.console.options.update_width(width)
        for segment in self.console.render(Group(*self._contents(part, width)), options):
            first, *rest = segment.text.split("\n")
            lines[-1].append(first, segment.style)
            lines += [Text(text, segment.style or "") for text in rest]
        for line in lines:
            line.rstrip()
        return lines[:-1]

    def _part(self, part: Part, width: int) -> RenderableType:
        return Group(*map(_no_wrap, self._lines(part, width)), *self._queries(part))

    def _contents(self, part: Part, width: int) -> Iterator[RenderableType]:
        if len(self._visible_parts) > 1:
            yield plain_text(part.question, "bold underline")
        if part.report:
            yield report_view(part.report, width, self.verbose)
            return
        zone = ZoneInfo(self.answer.timezone)
        yield _Prose(part.text, "yellow" if part.outcome is Outcome.FAILED else "")
        for measurement in part.measurements:
            yield measurement_view(measurement, width, zone)
        if part.by_model:
            yield Text("Worded by the model.", "dim italic")
        unquoted = [citation for citation in part.citations if citation.text not in part.text]
        documents = [citation for citation in unquoted if citation.kind in ("runbook", "incident")]
        yield from section("Sources", [[plain_text(doc.text, "dim")] for doc in documents])
        # Only evidence needs its query here: a measurement already shows its own.
        for citation in unquoted if self.verbose else ():
            if citation.kind == "evidence" and citation.query:
                yield _no_wrap(Text(f"{citation.id:<4} {printable(citation.query)}", "dim"))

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


def measurement_view(measurement: Measurement, width: int, zone: tzinfo) -> RenderableType:
    """Draw a measurement as a ranked bar chart, or as sparklines."""
    if measurement.ranked:
        return Group(*_ranking(measurement, width))
    return Group(*_charts(measurement, width, zone))


def query_lines(measurement: Measurement, zone: tzinfo, verbose: bool) -> Iterator[Text]:
    title = "Model-written query" if measurement.model_written else "Query"
    for query, at in dict.fromkeys(
        (figure.query, figure.at) for figure in measurement.figures if figure.query
    ):
        heading = f"{title}, at {rfc3339(at, zone)}" if at else title
        if len(query) > _MAX_QUERY_LENGTH and not verbose:
            heading += " (-v shows all of it)"
            query = query[: _MAX_QUERY_LENGTH // 4] + "…"
        yield _no_wrap(Text(f"  {heading}: {printable(query)}", "dim"))


@dataclass(frozen=True)
class _Prose:
    """Text in which sentences are wrapped to the width, but code and commands never are."""

    text: str
    style: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        fenced = False
        for line in printable(self.text).expandtabs(_CODE_INDENT).strip("\n").split("\n"):
            fenced ^= bool(_FENCE.match(line))
            prefix = match[0] if (match := _LINE_PREFIX.match(line)) else ""
            if (
                fenced
                or (prefix.isspace() and len(prefix) >= _CODE_INDENT)
                or line.startswith("$ ")
            ):
                yield _no_wrap(Text(line, self.style))
                continue
            max_width = max(options.max_width - len(prefix), options.max_width // 2)
            for index, piece in enumerate(_wrap(line[len(prefix) :], max_width)):
                margin = " " * len(prefix) if index else prefix
                yield _no_wrap(Text(margin + piece, self.style))


def _no_wrap(line: Text) -> Text:
    line.no_wrap, line.overflow = True, "ignore"
    return line


def _wrap(words: str, max_width: int) -> list[str]:
    lines, used = [""], 0
    for piece in _UNBREAKABLE.findall(words):
        if used and used + cell_len(piece.rstrip()) > max_width:
            lines.append("")
            used = 0
        lines[-1] += piece
        used += cell_len(piece)
    return [line.rstrip() for line in lines]


def _padded_names(figures: tuple[Figure, ...], max_width: int) -> list[str]:
    same_measure = len({figure.measure for figure in figures}) == 1
    labels = (f.service if same_measure else f"{f.service} {f.measure}" for f in figures)
    names = [one_line(label, max_width) for label in labels]
    return [set_cell_size(name, min(max_width, max(map(cell_len, names)))) for name in names]


def _ranking(measurement: Measurement, width: int) -> Iterator[Text]:
    figures = measurement.figures
    digits = max(len(figure.amount) for figure in figures)
    top = max(figure.value for figure in figures)
    for rank, (name, figure) in enumerate(
        zip(_padded_names(figures, width // 2), figures, strict=True)
    ):
        row = f"{rank + 1:>3}  {name}  {figure.amount:>{digits}}  "
        max_width = min(_MAX_BAR_LENGTH, width - cell_len(row))
        bar = "▇" * round(max_width * figure.value / top if top > 0 else 0)
        yield Text.assemble(row, (bar, "cyan"))


def _charts(measurement: Measurement, width: int, zone: tzinfo) -> Iterator[Text]:
    if not (figures := tuple(figure for figure in measurement.figures if figure.curve)):
        return
    names = _padded_names(figures, width // 2)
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
