"""Cuts folded text into tokens, leaving out those that are only a piece of a name."""

import re
from collections.abc import Iterator

from opsagent.supervisor.when import digits, english, english_clocks, english_days
from opsagent.supervisor.when.rules import Match, TokenRule
from opsagent.supervisor.when.text import Folded
from opsagent.supervisor.when.tokens import Token, Trust, Unreadable

# Letters and digits with single marks between: "today-feed", "10.0.0.1:22", "/noon", "2-3pm".
_COMPOUND = re.compile(
    r"\w*::[\w:]+|\w+\.[a-z]{2,5}:\d[\d:]*"  # "fe80::10:20", "app.js:12:34"
    r"|/?\w+(?:(?:[-/]|\.(?![A-Z][a-z])|(?<=\d):)\w+)*",  # but not "at 3pm.Why?"
    re.ASCII,
)
_RUN_TOGETHER = Unreadable("it runs into the name before it, so put a space between them")


def scan(folded: Folded) -> list[Token]:
    tokens = list(_matches(folded))
    in_names = _positions_in_names(folded.cased, tokens)
    kept = []
    for token in tokens:
        if token.start not in in_names and token.end - 1 not in in_names:
            kept.append(token)
        elif token.trust is Trust.SURE and not folded.text[token.start : token.end].isascii():
            # Chinese has no spaces, so "api-22点" may be api-2 at two.
            kept.append(token._replace(values=(_RUN_TOGETHER,)))
    return kept


def _rules_for(text: str) -> list[TokenRule]:
    rules = [*digits.RULES, *english.RULES, *english_days.RULES, *english_clocks.RULES]
    if not text.isascii():
        from opsagent.supervisor.when import chinese

        rules = [*chinese.RULES, *rules]
    return [rule for rule in rules if any(needed in text for needed in rule.needs)]


def _matches(folded: Folded) -> Iterator[Token]:
    def search(rule: TokenRule, position: int) -> Match | None:
        text = folded.cased if rule.cased else folded.text
        return re.compile(rule.pattern, re.ASCII).search(text, position)

    ahead = [(rule, match) for rule in _rules_for(folded.text) if (match := search(rule, 0))]
    while ahead:
        rule, best = min(ahead, key=_precedence)
        yield Token(best.start(), best.end(), tuple(rule.read(best)), rule.trust)
        # A rule searches again only when its match is overtaken, so each reads the text once.
        ahead = [
            (rule, match)
            for rule, old in ahead
            if (match := old if old.start() >= best.end() else search(rule, best.end()))
        ]


def _precedence(found: tuple[TokenRule, Match]) -> tuple[int, int, bool]:
    rule, match = found
    return match.start(), -match.end(), rule.trust is not Trust.SURE


def _positions_in_names(text: str, tokens: list[Token]) -> set[int]:
    """A compound is a name unless tokens account for all of it."""
    covered = {position for token in tokens for position in range(token.start, token.end)}
    in_names: set[int] = set()
    for compound in _COMPOUND.finditer(text):
        positions = range(*compound.span())
        if any(at not in covered and text[at] != ":" for at in positions):
            in_names.update(positions)
    return in_names
