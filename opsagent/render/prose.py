"""Text of several lines. Sentences are folded to the width; what may be pasted never is."""

import re
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from opsagent.util.text import printable

_FENCE = re.compile(r"\s*(```|~~~)")
_LEAD = re.compile(r"\s*(?:(?:[-*•]|\d{1,2}[.)])\s+)?")
_CODE_INDENT = 4
# What stays on one line: a word, `a command`, or a Chinese character and the marks after it.
_PIECE = re.compile(r"(?:`[^`]+`|[^\s\u2e80-\uffef])+\s*|\S[，。、；：？！）]*\s*|\s+")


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
