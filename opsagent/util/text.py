"""Finds the encoding of a file, and makes untrusted text safe to show."""

import json
import re

MASK = "[masked]"

_UTF8 = "utf-8-sig"  # reads UTF-8 with or without a byte-order mark
# Damaged UTF-8 and Western accents that happen to be valid GB18030 score below this.
_MIN_CONFIDENCE = 0.03
# UTF-16 shows best in the ASCII of a first timestamp or header.
_UNICODE_SAMPLE_BYTES = 256
# English text would dilute the score of the Chinese in a file. Whole 16s keep UTF-16 aligned.
_ASCII_RUN = re.compile(rb"(?<=[\t-~])(?:[\t-~]{16})+")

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


def detect_encoding(data: bytes, *, allow_gb18030: bool = False) -> str:
    """Return the codec for a file's bytes, or for its first block. The default is UTF-8.

    `json` proposes a Unicode form from the first four bytes, and chardet picks among the
    candidates. Given every form, chardet would take short UTF-8 with a stray NUL for UTF-16.
    Allow GB18030 only for a whole file: a first block cannot show that the rest is not UTF-8.
    """
    candidates = {"utf-8", json.detect_encoding(data), *["gb18030"] * allow_gb18030}
    if candidates <= {"utf-8", _UTF8}:  # the usual case, so it is spared a slow import
        return _UTF8
    import chardet

    guess = chardet.detect(
        _ASCII_RUN.sub(b"", data) if allow_gb18030 else data[:_UNICODE_SAMPLE_BYTES],
        include_encodings=candidates,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    encoding = guess["encoding"] if guess["confidence"] >= _MIN_CONFIDENCE else None
    return encoding if encoding and encoding != "utf-8" else _UTF8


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
