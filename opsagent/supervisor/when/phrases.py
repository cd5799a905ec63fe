"""Finds the stretches of a text that speak of time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from opsagent.supervisor.when.context import believed
from opsagent.supervisor.when.scanner import scan
from opsagent.supervisor.when.text import Folded
from opsagent.supervisor.when.tokens import Connective, Token, Value

_GAP = re.compile(r"[ ,():]{0,3}|'s ")
_TRAILING = {Connective.ONWARDS, Connective.BEFOREHAND, Connective.IN_BETWEEN, Connective.OR_SO}
_NEVER_LEADING = _TRAILING | {Connective.AND}


class Phrase(NamedTuple):
    start: int
    end: int
    values: tuple[Value, ...]


def find_phrases(folded: Folded) -> list[Phrase]:
    phrases = []
    for run in _runs(scan(folded), folded):
        kept = [token for token, keep in zip(run, believed(run, folded), strict=True) if keep]
        for tokens in map(_trimmed, _runs(kept, folded)):
            if tokens:
                values = tuple(value for token in tokens for value in token.values)
                phrases.append(Phrase(tokens[0].start, tokens[-1].end, values))
    return phrases


def _runs(tokens: list[Token], folded: Folded) -> Iterator[list[Token]]:
    run: list[Token] = []
    for token in tokens:
        if run and (
            token.link is Connective.THAN
            or not _GAP.fullmatch(folded.text, run[-1].end, token.start)
        ):
            yield run
            run = []
        run.append(token)
    if run:
        yield run


def _trimmed(run: list[Token]) -> list[Token]:
    """Without the links at either end that belong to the words outside."""
    times = [at for at, token in enumerate(run) if not token.link]
    if not times:
        return []
    first, last = times[0], times[-1]
    while first > 0 and run[first - 1].link not in _NEVER_LEADING:
        first -= 1
    while last + 1 < len(run) and run[last + 1].link in _TRAILING:
        last += 1
    return run[first : last + 1]
