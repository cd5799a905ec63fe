"""`eval`'s scores for a terminal. Every string goes in as plain `Text`."""

from collections.abc import Callable, Iterator
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from opsagent.domain.scorecard import CaseResult, Figures, Scorecard, Share, Spread
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration, listed

_NOTHING = "-"
_GAP, _MAX_HEADING_LENGTH, _MAX_NAME_LENGTH = 2, 24, 120
# In a pipe no line is folded, so that grep finds whole ones, but the figures still come in blocks.
_UNFOLDED, _FIGURES_IN_A_PIPE = 10_000, 120
_TOLD = {"exact": "told the time", "vague": "told a time 1-2 min off", "none": "told no time"}


def _share(share: Share) -> str:
    if not share.of:
        return _NOTHING
    percent = round(100 * share.hits / share.of)
    if 0 < share.hits < share.of:
        percent = min(99, max(1, percent))
    return f"{share.hits}/{share.of} {percent:3}%"


def _median(spread: Spread | None) -> str:
    return duration(spread.median) if spread else _NOTHING


def _tokens(figures: Figures) -> str:
    tokens = figures.prompt_tokens + figures.completion_tokens
    return f"{tokens:,}" if figures.model_calls else _NOTHING


_ROWS: dict[str, Callable[[Figures], str]] = {
    "Cases right": lambda f: _share(f.right),
    "True service first": lambda f: _share(f.first),
    "In the first three": lambda f: _share(f.first_three),
    "Incident on a fault": lambda f: _share(f.detected),
    "False alarms": lambda f: _share(f.false_alarms),
    "Healthy when no fault": lambda f: _share(f.called_healthy),
    "Right when high": lambda f: _share(f.right_when_high),
    "High on a fault": lambda f: _share(f.says_high),
    "Kind right": lambda f: _share(f.kind_right),
    "Onset error, median": lambda f: _median(f.onset_error),
    "No report": lambda f: _share(f.no_report) if f.no_report.hits else _NOTHING,
    "Degraded": lambda f: _share(f.degraded) if f.degraded.hits else _NOTHING,
    "Time a case, median": lambda f: _median(f.seconds),
    "Tokens": _tokens,
}


def scorecard_text(card: Scorecard, stream: TextIO) -> str:
    on_screen = stream.isatty()
    console = Console(file=stream, width=None if on_screen else _UNFOLDED)
    parts: list[RenderableType] = [_headline(card)]
    parts += _figures(card, console.width if on_screen else _FIGURES_IN_A_PIPE)
    misses = [case for case in card.cases if case.miss]
    parts.append(_misses(misses, console.width) if misses else Text("No misses.", "bold green"))
    with console.capture() as captured:
        for part in parts:
            console.print(part)
            console.line()
        for problem in problems(card):  # left to the terminal to fold, so a path can be copied
            console.print(Text(problem, "yellow"), soft_wrap=True)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().rstrip().split("\n"))


def problems(card: Scorecard) -> Iterator[str]:
    """A warning that many cases share, such as a model that is down, is given once."""
    warned: dict[str, list[str]] = {}
    for case in card.cases:
        if case.error:
            yield f"Error in {case.name}: {case.error}"
        for warning in dict.fromkeys(case.warnings):
            warned.setdefault(warning, []).append(case.name)
    for warning, names in warned.items():
        yield f"Warning for {listed(names, 2)}: {warning}"


def _headline(card: Scorecard) -> Text:
    model = f"model {one_line(card.model)}" if card.model else "no model"
    return Text.assemble(
        (counted(len(card.cases), "case"), "bold"),
        f" in {duration(card.seconds)}, {_TOLD[card.when]}, with {model}",
    )


def _figures(card: Scorecard, width: int) -> Iterator[Table]:
    """A column for all cases and one a folder, in as many blocks as the width needs."""
    overall, folders = card.overall, card.folders
    rows = {label: cell for label, cell in _ROWS.items() if cell(overall) != _NOTHING}
    groups = [("All", overall), *(folders.items() if len(folders) > 1 else ())]
    room = 0
    blocks: list[list[list[str]]] = []
    for name, figures in groups:
        column = [name, *(cell(figures) for cell in rows.values())]
        needed = _GAP + min(_MAX_HEADING_LENGTH, max(map(cell_len, column)))
        if needed > room:
            blocks.append([])
            room = width - max(map(len, rows))
        blocks[-1].append(column)
        room -= needed
    for block in blocks:
        table = _table()
        table.add_column(no_wrap=True)
        for name, *_ in block:
            table.add_column(
                Text(name), justify="right", overflow="fold", max_width=_MAX_HEADING_LENGTH
            )
        for index, label in enumerate(rows, 1):
            table.add_row(Text(label), *(Text(column[index]) for column in block))
        yield table


def _misses(misses: list[CaseResult], width: int) -> Table:
    count = counted(len(misses), "miss", "misses")
    headings = [Text(heading) for heading in (count, "Truth", "It said", "Verdict")]
    rows = [[Text(case.name), _truth(case), _said(case), _verdict(case)] for case in misses]
    table = _table()
    for heading, fitted in zip(headings, _widths([headings, *rows], width), strict=True):
        table.add_column(heading, overflow="fold", width=fitted)
    for row in rows:
        table.add_row(*row)
    return table


def _widths(rows: list[list[Text]], width: int) -> list[int]:
    """Names stay whole while any column can still fold between words."""
    columns = [[cell.plain for cell in column] for column in zip(*rows, strict=True)]
    widths = [max(map(cell_len, column)) for column in columns]
    words = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    room = max(len(widths), width - _GAP * (len(widths) - 1))
    while sum(widths) > room:
        spare = [wide - word for wide, word in zip(widths, words, strict=True)]
        order = spare if max(spare) > 0 else widths
        widths[order.index(max(order))] -= 1
    return widths


def _verdict(case: CaseResult) -> Text:
    return Text(case.verdict) if case.verdict else Text("no report", "yellow")


def _truth(case: CaseResult) -> Text:
    if not case.truth:
        return Text("unknown" if case.faulty else "nothing wrong", "dim")
    fault = f" ({one_line(case.fault, 30)})" if case.fault else ""
    return Text.assemble(one_line(case.truth, _MAX_NAME_LENGTH), (fault, "dim"))


def _said(case: CaseResult) -> Text:
    names = [
        Text.assemble(
            (one_line(said.service, _MAX_NAME_LENGTH), "green" if rank == case.rank else ""),
            (f" ({said.confidence})" if rank == 1 else "", "dim"),
        )
        for rank, said in enumerate(case.suspects[:3], 1)
    ]
    return Text(", ").join(names) or Text(_NOTHING, "dim")


def _table() -> Table:
    return Table(box=None, pad_edge=False, padding=(0, 0, 0, _GAP), header_style="bold")
