"""Walks through a JSON document of any size, holding one small value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from opsagent.errors import UsageError
from opsagent.sources.files.inputs import Input
from opsagent.sources.files.limits import (
    MAX_LINE_CHARACTERS,
    MAX_NESTING,
    LimitError,
    check_nesting,
)
from opsagent.sources.files.logcli import preamble_length

_MAX_LARGE_CHARACTERS = 32_000_000
_TOKEN = re.compile(r"[^ \t\n]")
_decode = json.JSONDecoder(strict=False).raw_decode


class JsonCursor:
    def __init__(self, source: Input, *, large: bool = False) -> None:
        """`large` allows longer values, and leaves their depth to the decoder, which is quicker."""
        self._large = large
        self._name, self._blocks = source.name, source.blocks()
        self._text = next(self._blocks, "")
        self._at = preamble_length(self._text)
        self._line, self._counted_to = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    def peek(self) -> str:
        """The next character that counts; empty at the end."""
        while not (token := _TOKEN.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._refill():
                return ""
        self._at = token.start()
        return token[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                self._check(self._text[self._at :], whole=isinstance(error, RecursionError))
                if not self._refill(self._ahead()):
                    raise self._broken() from None
                continue
            # A number at the end of a block may go on in the next.
            if end + 2 < len(self._text) or not isinstance(value, int | float):
                break
            size = end - self._at
            if not self._refill():
                end = self._at + size
                break
        if end - self._at > 2 * MAX_NESTING and not self._large:
            self._check(self._text[self._at : end], whole=True)
        self._at = end
        return value

    def items(self, brackets: str = "[]") -> Iterator[None]:
        """Stops before each item, which the caller must then read."""
        self._take(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self._take("," + brackets[1]) == ",":
            yield

    def keys(self) -> Iterator[str]:
        """Stops before each value, which the caller must then read."""
        for _ in self.items("{}"):
            key = str(self.value())
            self._take(":")
            yield key

    def _take(self, choices: str) -> str:
        if not (token := self.peek()) or token not in choices:
            raise self._broken()
        self._at += 1
        return token

    def _ahead(self) -> int:
        """Doubling keeps a long value from being decoded anew for every block."""
        held = len(self._text) - self._at
        return min(held, _MAX_LARGE_CHARACTERS - held) if self._large else 0

    def _refill(self, least: int = 0) -> bool:
        blocks = []
        for block in self._blocks:
            blocks.append(block)
            if (least := least - len(block)) <= 0:
                break
        if not blocks:
            return False
        block = "".join(blocks)
        self._line = self.line
        self._text, self._at, self._counted_to = self._text[self._at :] + block, 0, 0
        return True

    def _check(self, text: str, *, whole: bool) -> None:
        if whole:
            check_nesting(text, self._name, self.line)
        most = _MAX_LARGE_CHARACTERS if self._large else MAX_LINE_CHARACTERS
        if len(text) > most:
            raise LimitError(
                f"{self._name}, line {self.line}: a JSON value is broken, or has over "
                f"{most:,} characters.",
                "Remove it, or save the answer again.",
            )

    def _broken(self) -> UsageError:
        problem = f"{self._name}, line {self.line}: the JSON is cut off or not valid."
        return UsageError(problem, "Save it again.")
