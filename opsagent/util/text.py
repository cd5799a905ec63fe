"""Makes text from logs, servers and users safe to show."""

import re

MASK = "[masked]"

_LINE_BREAK = re.compile("\r\n?|[\u2028\u2029]")
_UNPRINTABLE = re.compile(
    r"""
      (?:\x1b\[|\x9b) [0-?]*+ [ -/]*+ [@-~]    # CSI: colours, cursor moves
      # OSC, DCS and their kin. One that never ends loses only its opening, and hides nothing.
    | (?:\x1b[]PX^_]|[\x90\x98\x9d-\x9f]) [^\x07\x1b\x80-\x9f\n]*+ (?:\x07|\x1b\\|\x9c)
    | \x1b [ -/]*+ [0-~]                       # the short escapes
    | [\x00-\x08\x0b-\x1f\x7f-\x9f]
    | [\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]    # these reorder what is displayed
    | [\u200b\u2060\ufeff]                     # invisible, so they could split a keyword
    | [\ud800-\udfff]                          # cannot be encoded
    """,
    re.VERBOSE,
)


def printable(text: str) -> str:
    """The text without anything that could drive a terminal. Tabs and newlines stay."""
    if text.isprintable() or text.replace("\t", "").replace("\n", "").isprintable():
        return text
    return _UNPRINTABLE.sub("", _LINE_BREAK.sub("\n", text))


def one_line(text: str, limit: int | None = None) -> str:
    """Printable text with its whitespace folded, of at most `limit` characters."""
    folded = " ".join(printable(text).split())
    if limit is None or len(folded) <= limit:
        return folded
    return folded[: limit - 1].rstrip() + "…" if limit > 0 else ""
