"""Formats the scores of `opsagent eval` as text and as JSON, and shows its progress."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from opsagent.domain.scorecard import CaseResult, Figures, Scorecard, Share, Spread
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration, listed

_NO_VALUE = "-"
_COLUMN_GAP, _MAX_HEADING_LENGTH, _MAX_NAME_LENGTH = 2, 24, 120
# In a pipe, lines are not wrapped, so that grep finds them whole. Wide tables are still split.
_PIPE_WIDTH, _PIPE_TABLE_WIDTH = 10_000, 120
_TIME_HINTS = {"exact": "told the time", "vague": "told a time 1-2 min off", "none": "told no time"}

_SCHEMA_VERSION = 1


def scorecard_text(card: Scorecard, stream: TextIO) -> str:
    on_screen = stream.isatty()
    console = Console(file=stream, width=None if on_screen else _PIPE_WIDTH)
    parts: list[RenderableType] = [_headline(card)]
    parts += _figure_tables(card, console.width if on_screen else _PIPE_TABLE_WIDTH)
    misses = [case for case in card.cases if case.miss]
    parts.append(_miss_table(misses, console.width) if misses else Text("No misses.", "bold green"))
    with console.capture() as captured:
        for part in parts:
            console.print(part)
            console.line()
        for problem in problems(card):  # not wrapped, so that a path can be copied
            console.print(Text(problem, "yellow"), soft_wrap=True)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().rstrip().split("\n"))


def scorecard_json(card: Scorecard) -> str:
    """Return the scores as JSON. Scripts rely on the keys, so each is spelt out here."""
    document = {
        "schema_version": _SCHEMA_VERSION,
        "model": card.model,
        "when": card.when,
        "seconds": _rounded(card.seconds),
        "overall": _figures_json(card.overall),
        "folders": [
            {"folder": name, **_figures_json(figures)} for name, figures in card.folders.items()
        ],
        "cases": [_case_json(case) for case in card.cases],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def problems(card: Scorecard) -> Iterator[str]:
    """Yield the cases' errors and warnings. A warning that many cases share is given once."""
    warned: dict[str, list[str]] = {}
    for case in card.cases:
        if case.error:
            yield f"Error in {case.name}: {case.error}"
        for warning in dict.fromkeys(case.warnings):
            warned.setdefault(warning, []).append(case.name)
    for warning, names in warned.items():
        yield f"Warning for {listed(names, 2)}: {warning}"


@contextmanager
def showing_scoring(stream: TextIO, total: int) -> Iterator[Callable[[CaseResult], None]]:
    """Yield a callback that shows a bar on a terminal, or else one line for each case."""
    if stream.isatty():
        with _scoring_bar(stream, total) as advance:
            yield advance
        return
    done = count(1)

    def log(case: CaseResult) -> None:
        took = "" if case.seconds is None else f" in {case.seconds:.1f} s"
        line = f"[{next(done)}/{total}] {case.name}: {case.miss or 'right'}{took}"
        print(line, file=stream, flush=True)

    yield log


def _share(share: Share) -> str:
    if not share.of:
        return _NO_VALUE
    percent = round(100 * share.hits / share.of)
    if 0 < share.hits < share.of:
        percent = min(99, max(1, percent))
    return f"{share.hits}/{share.of} {percent:3}%"


def _median(spread: Spread | None) -> str:
    return duration(spread.median) if spread else _NO_VALUE


def _tokens(figures: Figures) -> str:
    tokens = figures.prompt_tokens + figures.completion_tokens
    return f"{tokens:,}" if figures.model_calls else _NO_VALUE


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
    "No report": lambda f: _share(f.no_report) if f.no_report.hits else _NO_VALUE,
    "Degraded": lambda f: _share(f.degraded) if f.degraded.hits else _NO_VALUE,
    "Time a case, median": lambda f: _median(f.seconds),
    "Tokens": _tokens,
}


def _headline(card: Scorecard) -> Text:
    model = f"model {one_line(card.model)}" if card.model else "no model"
    return Text.assemble(
        (counted(len(card.cases), "case"), "bold"),
        f" in {duration(card.seconds)}, {_TIME_HINTS[card.when]}, with {model}",
    )


def _figure_tables(card: Scorecard, width: int) -> Iterator[Table]:
    """Yield a column for all cases and one for each folder, in as many tables as needed."""
    overall, folders = card.overall, card.folders
    rows = {label: cell for label, cell in _ROWS.items() if cell(overall) != _NO_VALUE}
    groups = [("All", overall), *(folders.items() if len(folders) > 1 else ())]
    room = 0
    blocks: list[list[list[str]]] = []
    for name, figures in groups:
        column = [name, *(cell(figures) for cell in rows.values())]
        needed = _COLUMN_GAP + min(_MAX_HEADING_LENGTH, max(map(cell_len, column)))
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


def _miss_table(misses: list[CaseResult], width: int) -> Table:
    count = counted(len(misses), "miss", "misses")
    headings = [Text(heading) for heading in (count, "Truth", "It said", "Verdict")]
    rows = [[Text(case.name), _truth(case), _suspects(case), _verdict(case)] for case in misses]
    table = _table()
    for heading, fitted in zip(headings, _column_widths([headings, *rows], width), strict=True):
        table.add_column(heading, overflow="fold", width=fitted)
    for row in rows:
        table.add_row(*row)
    return table


def _column_widths(rows: list[list[Text]], width: int) -> list[int]:
    """Fit the columns to `width`, keeping names whole while any column can wrap at a space."""
    columns = [[cell.plain for cell in column] for column in zip(*rows, strict=True)]
    widths = [max(map(cell_len, column)) for column in columns]
    words = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    room = max(len(widths), width - _COLUMN_GAP * (len(widths) - 1))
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


def _suspects(case: CaseResult) -> Text:
    names = [
        Text.assemble(
            (one_line(suspect.service, _MAX_NAME_LENGTH), "green" if rank == case.rank else ""),
            (f" ({suspect.confidence})" if rank == 1 else "", "dim"),
        )
        for rank, suspect in enumerate(case.suspects[:3], 1)
    ]
    return Text(", ").join(names) or Text(_NO_VALUE, "dim")


def _table() -> Table:
    return Table(box=None, pad_edge=False, padding=(0, 0, 0, _COLUMN_GAP), header_style="bold")


def _figures_json(figures: Figures) -> dict[str, object]:
    return {
        "right": _share_json(figures.right),
        "first": _share_json(figures.first),
        "first_three": _share_json(figures.first_three),
        "detected": _share_json(figures.detected),
        "false_alarms": _share_json(figures.false_alarms),
        "called_healthy": _share_json(figures.called_healthy),
        "right_when_high": _share_json(figures.right_when_high),
        "says_high": _share_json(figures.says_high),
        "kind_right": _share_json(figures.kind_right),
        "no_report": _share_json(figures.no_report),
        "degraded": _share_json(figures.degraded),
        "onset_error_seconds": _spread_json(figures.onset_error),
        "seconds": _spread_json(figures.seconds),
        "model_calls": figures.model_calls,
        "prompt_tokens": figures.prompt_tokens,
        "completion_tokens": figures.completion_tokens,
    }


def _case_json(case: CaseResult) -> dict[str, object]:
    return {
        "case": case.name,
        "folder": case.folder,
        "path": case.path,
        "root_cause_service": case.truth,
        "fault": case.fault,
        "question": case.question,
        "verdict": case.verdict,
        "suspects": [
            {"service": suspect.service, "kind": suspect.kind, "confidence": suspect.confidence}
            for suspect in case.suspects
        ],
        "rank": case.rank,
        "miss": case.miss,
        "kind_right": case.kind_right,
        "onset_error_seconds": _rounded(case.onset_error),
        "degraded": case.degraded,
        "warnings": case.warnings,
        "error": case.error,
        "seconds": _rounded(case.seconds),
        "model_calls": case.usage.model_calls,
        "prompt_tokens": case.usage.prompt_tokens,
        "completion_tokens": case.usage.completion_tokens,
    }


def _share_json(share: Share) -> dict[str, int]:
    return {"count": share.hits, "of": share.of}


def _spread_json(spread: Spread | None) -> dict[str, object] | None:
    if not spread:
        return None
    return {"median": _rounded(spread.median), "max": _rounded(spread.most), "of": spread.of}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 2)


@contextmanager
def _scoring_bar(stream: TextIO, total: int) -> Iterator[Callable[[CaseResult], None]]:
    from rich import progress as bars

    progress = bars.Progress(
        "scoring",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", style="dim", markup=False),
        console=Console(file=stream),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, misses = progress.add_task("", total=total), 0

    def advance(case: CaseResult) -> None:
        nonlocal misses
        misses += case.miss is not None
        progress.update(task, advance=1, description=counted(misses, "miss", "misses"))

    with progress:
        yield advance
