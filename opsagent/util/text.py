"""Makes untrusted text safe to show."""

import re

MASK = "[masked]"

_LINE_BREAK = re.compile("\r\n?|[\u2028\u2029]")
_UNPRINTABLE = re.compile(
    r"""
      (?:\x1b\[|\x9b) [0-?]*+ [ -/]*+ [@-~]    # CSI: colours, cursor moves
      # OSC, DCS and similar. An unterminated one loses only its prefix, so it hides no text.
    | (?:\x1b[]PX^_]|[\x90\x98\x9d-\x9f]) [^\x07\x1b\x80-\x9f\n]*+ (?:\x07|\x1b\\|\x9c)
    | \x1b [ -/]*+ [0-~]                       # two-character escapes and charset switches
    | [\x00-\x08\x0b-\x1f\x7f-\x9f]
    | [\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]    # these reorder what is displayed
    | [\u200b\u2060\ufeff]                     # invisible, so they could split a keyword
    | [\ud800-\udfff]                          # cannot be encoded
    """,
    re.VERBOSE,
)


def printable(text: str) -> str:
    """Remove everything that could control a terminal, except tabs and newlines."""
    if text.isprintable() or text.replace("\t", "").replace("\n", "").isprintable():
        return text
    return _UNPRINTABLE.sub("", _LINE_BREAK.sub("\n", text))


def one_line(text: str, limit: int | None = None) -> str:
    """Return printable text with its whitespace collapsed, cut to at most `limit` characters."""
    folded = " ".join(printable(text).split())
    if limit is None or len(folded) <= limit:
        return folded
    return folded[: limit - 1].rstrip() + "…" if limit > 0 else ""


def excerpt(text: str, limit: int) -> str:
    """Like `one_line`, but cut the middle: an error's point is as often at its end as its start."""
    folded = one_line(text)
    if len(folded) <= limit:
        return folded
    head, tail = folded[: limit // 2 - 2], folded[-(limit // 2 - 1) :]
    return f"{head.rpartition(' ')[0] or head} … {tail.partition(' ')[2] or tail}"


def flags_as_fields(text: str) -> str:
    """Replace the flags in a message by the fields of a request that have the same meaning."""
    flags = r"--(at|since|start|end|service|conversation)\b"
    return re.sub(flags, lambda flag: f"`{flag[1]}{'s' * (flag[1] == 'service')}`", text)
