"""Groups log events by the statement that logged them.

As in Drain, obvious variables are replaced first, and messages of one shape are then compared word
by word. Unlike in Drain, groups are split from the top down instead of grown line by line, so the
result does not depend on the order of the lines.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from itertools import takewhile
from math import inf

from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.logs.levels import Level, speaks_of_failure
from opsagent.analysis.logs.variables import (
    WILDCARD,
    Cue,
    Look,
    Token,
    key_words,
    split_tokens,
    without_variables,
)
from opsagent.util.text import MASK, one_line

__all__ = [
    "FAILURE_STATUS",
    "WILDCARD",
    "Template",
    "constant_fragments",
    "mine_templates",
    "without_variables",
]

# How many different values must occur at a position before it counts as a variable.
_NEEDED_AFTER = {Cue.NAME: 2, Cue.KEY: 2, Cue.CLEAR: 2, Cue.WEAK: 3, Cue.HOST: 3, Cue.NONE: 4}
_NEEDED_IN_ROUTINE_LINE = {Look.ID: 2, Look.PATH: 2, Look.HOST: 3}
# A service has a few dependencies, and diagnosis needs to know which of them failed.
_MANY_HOSTS = 8
_FAILED_CALL = re.compile(
    r"refus|timed? ?out|deadline|unreach|to reach|availab|connect|\bcall|\bdial|\bdown\b|resol[uv]"
    r"|lookup|\bhost\b|no route|reset|handshake|certificate|upstream|gateway|\b5\d\d\b|enotfound"
    r"|\b(?:request|response|reply|answer)s? (?:to|from)|超时|拒绝|调用"
)

_MAX_TEMPLATE_LENGTH = 200
# Beyond these limits, a message is mostly payload.
_MAX_CHARACTERS_READ = 600
_MAX_TOKENS_READ = 60
_MAX_LITERALS = 3
_MIN_LITERAL_LENGTH = 4
_NOT_CONSTANT = re.compile(f"{re.escape(WILDCARD)}|{re.escape(MASK)}|…")
FAILURE_STATUS = re.compile(r"\b[45]\d\d\b")  # every other number has become a wildcard
_SEGMENT = re.compile(r"[^/_]*+[/_]")
_PIECE = re.compile(r"\w+|\W")

_Message = tuple[Token, ...]
_Column = Counter[Token]  # the different values at one position, and how many lines have each


class _Tone(Enum):
    """What a statement reports. The worse it is, the more its details matter."""

    ROUTINE = auto()
    TROUBLE = auto()
    FAILED_CALL = auto()


@dataclass(frozen=True)
class Template:
    """A message with wildcards for its variables, and the events that match it."""

    text: str
    level: Level
    events: tuple[LogEvent, ...]  # of one service, by time
    uncut: str  # `text` is only its start, if it is long


def mine_templates(events: Iterable[LogEvent]) -> list[Template]:
    """Return the templates of the events, most frequent first. Each event is in exactly one.

    Events with different exceptions stay apart, so two templates can have the same text.
    """
    generalise, read_cause = cache(without_variables), cache(key_words)
    alike: defaultdict[tuple[Hashable, str], list[LogEvent]] = defaultdict(list)
    for event in events:
        origin = (event.service, event.level, event.exception, read_cause(event.cause))
        alike[origin, generalise(event.message[:_MAX_CHARACTERS_READ])].append(event)

    shapes: defaultdict[Hashable, dict[_Message, list[LogEvent]]] = defaultdict(dict)
    split = cache(split_tokens)
    for (group, text), members in alike.items():
        message = split(text, _MAX_TOKENS_READ)
        shape = tuple(token.shape for token in message)
        shapes[group, shape].setdefault(message, []).extend(members)

    templates = [
        _build_template(cluster, [event for message in cluster for event in by_message[message]])
        for by_message in shapes.values()
        for cluster in _clusters(sorted(by_message), by_message)
    ]
    return sorted(templates, key=lambda t: (-len(t.events), t.text, _event_order(t.events[0])))


def constant_fragments(template: Template) -> tuple[str, ...]:
    """Return the longest constant fragments that every event's line contains, a status first."""
    lines = {event.line for event in template.events}
    fragments = {
        fragment.strip()
        for constant in _NOT_CONSTANT.split(template.text)
        for fragment in _verbatim(constant, lines)
    }
    chosen: list[str] = []
    for fragment in sorted(fragments, key=lambda text: (-len(text), text)):
        is_useful = len(fragment) >= _MIN_LITERAL_LENGTH and any(map(str.isalnum, fragment))
        if is_useful and not any(fragment in longer for longer in chosen):
            chosen.append(fragment)
    chosen.sort(key=lambda text: not FAILURE_STATUS.search(text))
    return tuple(chosen[:_MAX_LITERALS])


def _clusters(
    messages: list[_Message], events: Mapping[_Message, list[LogEvent]]
) -> Iterator[list[_Message]]:
    """Split messages of one shape until those that remain together differ only in values."""
    pending = [messages]
    while pending:
        cluster = pending.pop()
        if len(cluster) > 1 and (parts := _split(cluster, events)):
            pending += parts
        else:
            yield cluster


def _split(
    messages: list[_Message], events: Mapping[_Message, list[LogEvent]]
) -> list[list[_Message]]:
    """Split the messages at one position. Return nothing if they are one statement."""
    varying: dict[int, _Column] = {}
    for at, tokens in enumerate(zip(*messages, strict=True)):
        if len({token.value for token in tokens}) > 1:
            varying[at] = _column(tokens, [len(events[message]) for message in messages])
    if not varying:
        return []
    constant = [token for at, token in enumerate(messages[0]) if at not in varying]
    tone = _tone(constant, events[messages[0]][0])
    variety = {at: len(column) / _values_needed(column, tone) for at, column in varying.items()}
    doubtful = [at for at in varying if variety[at] < 1] or _unsupported(varying, constant)
    if doubtful:
        # The position with the least variety is the likeliest to tell statements apart.
        position = min(doubtful, key=variety.__getitem__)
        parts: defaultdict[str, list[_Message]] = defaultdict(list)
        for message in messages:
            parts[message[position].value].append(message)
        return list(parts.values())
    for at, column in varying.items():
        # Many rare hosts must not hide the one that most failures name.
        if (token := _majority(column)) and _may_be_dependency(token, tone):
            named = [message for message in messages if message[at].value == token.value]
            return [named, [message for message in messages if message[at].value != token.value]]
    return []


def _column(tokens: Iterable[Token], lines: Iterable[int]) -> _Column:
    column: _Column = Counter()
    first: dict[str, Token] = {}
    for token, count in zip(tokens, lines, strict=True):
        column[first.setdefault(token.value, token)] += count
    return column


def _majority(column: _Column) -> Token | None:
    ((token, lines),) = column.most_common(1)
    return token if 2 * lines > column.total() else None


def _tone(constant: list[Token], event: LogEvent) -> _Tone:
    text = "".join(token.space + token.text for token in constant)
    if not (
        event.level >= Level.WARNING
        or event.exception
        or FAILURE_STATUS.search(text)
        or speaks_of_failure(text)
    ):
        return _Tone.ROUTINE
    return _Tone.FAILED_CALL if _FAILED_CALL.search(text.lower()) else _Tone.TROUBLE


def _values_needed(column: _Column, tone: _Tone) -> float:
    """Return how many different values make this position a variable."""
    named = [token for token in column if token.look is not Look.NUMBER]
    looks = {token.look for token in named}
    if tone is not _Tone.FAILED_CALL and len(named) < len(column):
        # `node7` was left readable where `node12` was replaced, or a few addresses have names.
        is_mostly_numbers = (most := _majority(column)) and most.look is Look.NUMBER
        if looks <= ({Look.ID, Look.HOST} if is_mostly_numbers else {Look.ID}):
            return 2
    needed = _NEEDED_AFTER[named[0].cue]
    if tone is _Tone.ROUTINE:
        return max(_NEEDED_IN_ROUTINE_LINE.get(look, needed) for look in looks)
    if Look.PHRASE in looks and named[0].cue is not Cue.NAME:
        return inf  # it may be the reason, as in `rejected with "card stolen"`
    if dependencies := sum(_may_be_dependency(token, tone) for token in named):
        # Among plain names, a lone `postgres` may well be a user.
        return _MANY_HOSTS if 2 * dependencies >= len(named) else _NEEDED_AFTER[Cue.NONE]
    return needed


def _may_be_dependency(token: Token, tone: _Tone) -> bool:
    if tone is _Tone.ROUTINE or token.look in (Look.NUMBER, Look.PATH) or token.cue is Cue.NAME:
        return False
    if token.look is Look.HOST or token.cue is Cue.HOST:
        return True
    return tone is _Tone.FAILED_CALL and token.cue is not Cue.KEY


def _unsupported(varying: Mapping[int, _Column], constant: list[Token]) -> list[int]:
    """Return the positions where plain words vary, if too little of the message is constant."""
    worded = {
        at: token.cue
        for at, tokens in varying.items()
        for token in tokens
        if token.look in (Look.WORD, Look.CODE, Look.PHRASE)
    }
    allowed = sum(token.text[:1].isalnum() for token in constant)
    if not all(_NEEDED_AFTER[cue] <= _NEEDED_AFTER[Cue.CLEAR] for cue in worded.values()):
        allowed //= 2
    return list(worded) if len(worded) > allowed else []


def _build_template(messages: list[_Message], events: list[LogEvent]) -> Template:
    text = "".join(map(_column_text, zip(*messages, strict=True)))
    text = text.replace(2 * WILDCARD, WILDCARD)  # a URL's host and path
    if len(messages[0]) == _MAX_TOKENS_READ:
        text += "…"
    # The cut must not leave half a wildcard.
    start = re.sub(r"<\*?…$", "…", one_line(text, _MAX_TEMPLATE_LENGTH))
    return Template(start, events[0].level, tuple(sorted(events, key=_event_order)), one_line(text))


def _column_text(column: tuple[Token, ...]) -> str:
    """Return the text of one position. Paths and ids keep the start that they share."""
    texts = {token.text for token in column}
    space = max(token.space for token in column)
    if len(texts) == 1:
        return space + texts.pop()
    segments = zip(*map(_SEGMENT.findall, texts), strict=False)
    shared = takewhile(lambda choices: len(set(choices)) == 1, segments)
    return space + "".join(choices[0] for choices in shared) + WILDCARD


def _event_order(event: LogEvent) -> tuple[float, str, str, str, str, int, str]:
    what = (event.line, event.message, event.cause, event.level, event.exception or "")
    return (event.time, event.service, *what)


def _verbatim(constant: str, lines: Collection[str]) -> Iterator[str]:
    """Yield the parts of `constant` that every line contains. Escapes or fields may split it."""
    if all(constant in line for line in lines):
        yield constant
        return
    run = ""
    for piece in _PIECE.findall(constant):
        if all(run + piece in line for line in lines):
            run += piece
        else:
            yield run
            run = piece if piece.isalnum() and all(piece in line for line in lines) else ""
    yield run
