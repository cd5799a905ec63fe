"""A rule is a pattern over folded text, and what a match means."""

import re
from collections.abc import Callable
from typing import NamedTuple

from opsagent.supervisor.when.tokens import Trust, Value

Match = re.Match[str]
Reader = Callable[[Match], list[Value]]


class TokenRule(NamedTuple):
    pattern: str
    read: Reader
    trust: Trust
    # Compiling is most of the cost of a run, so a rule is skipped unless the text has one of these.
    needs: list[str]
    cased: bool = False


class TokenRules(list[TokenRule]):
    """The leftmost match wins, then the longest, then the rule that was added first."""

    def reads(
        self, pattern: str, trust: Trust = Trust.SURE, *, needs: str = "", cased: bool = False
    ) -> Callable[[Reader], Reader]:
        def add(read: Reader) -> Reader:
            self.append(TokenRule(pattern, read, trust, needs.split(), cased))
            return read

        return add

    def means(
        self, pattern: str, *values: Value, trust: Trust = Trust.SURE, needs: str = ""
    ) -> None:
        self.reads(pattern, trust, needs=needs)(lambda _: list(values))

    def words(self, words: str, *values: Value, trust: Trust = Trust.SURE) -> None:
        """Fixed wordings, separated by "|"."""
        wordings = sorted(words.split("|"), key=len, reverse=True)
        pattern = "|".join(wordings)
        bounded = rf"\b(?:{pattern})\b" if words.isascii() else pattern
        self.append(TokenRule(bounded, lambda _: list(values), trust, wordings))
