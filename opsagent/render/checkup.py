"""`doctor`'s findings for a terminal. Every string goes in as plain `Text`."""

import textwrap
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import TextIO

from rich.console import Console
from rich.text import Text

from opsagent.domain.checks import Check, Checkup, Status
from opsagent.util.units import counted

_MARKS = {
    Status.OK: ("ok", "green"),
    Status.NOTE: ("note", "dim"),
    Status.WARNING: ("warn", "yellow"),
    Status.FAULT: ("FAULT", "bold red"),
}
_TITLE, _MARK = 10, 7
_NARROWEST, _MAX_WIDTH = 50, 120


def checkup_text(checkup: Checkup, stream: TextIO) -> str:
    """Folded to the screen. In a pipe nothing is folded, so that grep finds whole sentences."""
    console = Console(file=stream)
    width = max(_NARROWEST, min(console.width, _MAX_WIDTH)) if stream.isatty() else None
    lines: list[Text] = []
    for subject, checks in groupby(checkup.checks, attrgetter("subject")):
        for index, check in enumerate(checks):
            lines += _check_lines("" if index else subject.capitalize(), check, width)
        lines.append(Text())
    lines.append(_outcome(checkup))
    with console.capture() as captured:
        console.print(*lines, sep="\n", soft_wrap=True)
    return (
        captured.get() if console.encoding.startswith("utf") else captured.get().replace("–", "-")
    )


def _check_lines(title: str, check: Check, width: int | None) -> Iterator[Text]:
    mark, style = _MARKS[check.status]
    margin = Text.assemble((title.ljust(_TITLE), "bold"), (mark.ljust(_MARK), style))
    paragraphs = [(check.text, ""), *((detail, "dim") for detail in check.details)]
    if check.fix:
        paragraphs.append(
            (check.fix, "dim") if check.status is Status.NOTE else (f"Fix: {check.fix}", "cyan")
        )
    for paragraph, style in paragraphs:
        for line in _folded(paragraph, width):
            yield Text.assemble(margin, (line, style))
            margin = Text(" " * (_TITLE + _MARK))


def _folded(paragraph: str, width: int | None) -> list[str]:
    if width is None:
        return [paragraph]
    # Addresses and names stay whole, so that they can be copied.
    room = width - _TITLE - _MARK
    return textwrap.wrap(paragraph, room, break_long_words=False, break_on_hyphens=False)


def _outcome(checkup: Checkup) -> Text:
    faults, warnings = (len(checkup.having(one)) for one in (Status.FAULT, Status.WARNING))
    counts = counted(faults, "fault") if faults else "No faults"
    counts += f", {counted(warnings, 'warning')}." if warnings else "."
    window = f" Looked at {checkup.scope.describe()}." if checkup.scope else ""
    return Text.assemble((counts, "bold red" if faults else "bold green"), (window, "dim"))
