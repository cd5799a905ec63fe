"""Groups events by the statement that logged them.

As in Drain, plain variables are replaced first and messages of one shape are then compared word
by word. But a group is split from the top down, not grown line by line, so the result does not
depend on the order of the lines.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.logs.levels import Level
from opsagent.analysis.logs.variables import WILDCARD, without_variables
from opsagent.analysis.logs.words import AFTER_CLEAR_CUE, TemplateWord, split_words, telling_words
from opsagent.util.text import MASK, one_line

__all__ = ["FAILURE_STATUS", "WILDCARD", "Template", "literals", "mine"]

_MAX_TEXT = 200
# Further into a message than this, there is mostly payload.
_MAX_CHARACTERS_READ = 600
_MAX_WORDS_READ = 60
_MAX_LITERALS = 3
_MIN_LITERAL = 4

_NOT_CONSTANT = re.compile(f"{re.escape(WILDCARD)}|{re.escape(MASK)}|…")
FAILURE_STATUS = re.compile(r"\b[45]\d\d\b")  # every other number has become a wildcard
_PIECE = re.compile(r"\w+|\W")

_Message = tuple[TemplateWord, ...]


@dataclass(frozen=True)
class Template:
    text: str
    level: Level
    events: tuple[LogEvent, ...]  # of one service, by time


def mine(events: Iterable[LogEvent]) -> list[Template]:
    """The templates of the events, the most frequent first. Each event is in exactly one.

    Events with different exceptions stay apart, so two templates can have the same text.
    """
    generalise, read_cause = cache(without_variables), cache(telling_words)
    alike: defaultdict[tuple[Hashable, str], list[LogEvent]] = defaultdict(list)
    for event in events:
        origin = (event.service, event.level, event.exception, read_cause(event.cause))
        alike[origin, generalise(event.message[:_MAX_CHARACTERS_READ])].append(event)

    shapes: defaultdict[Hashable, dict[_Message, list[LogEvent]]] = defaultdict(dict)
    split = cache(split_words)
    for (group, text), found in alike.items():
        message = split(text, _MAX_WORDS_READ)
        shape = tuple(word.variety_needed or word.text for word in message)
        shapes[group, shape].setdefault(message, []).extend(found)

    templates = [
        _template(cluster, [event for message in cluster for event in by_message[message]])
        for by_message in shapes.values()
        for cluster in _clusters(sorted(by_message))
    ]
    return sorted(templates, key=lambda t: (-len(t.events), t.text, _order(t.events[0])))


def _clusters(messages: list[_Message]) -> Iterator[list[_Message]]:
    """Splits messages of one shape until those that remain together differ only in names."""
    columns = ({word.text for word in column} for column in zip(*messages, strict=True))
    varying = {at: values for at, values in enumerate(columns) if len(values) > 1}
    sample = messages[0]
    doubtful = [at for at, values in varying.items() if not _is_variable(sample[at], values)]
    constant = sum(word.text[0].isalnum() for at, word in enumerate(sample) if at not in varying)
    if not varying or (not doubtful and len(varying) <= _room(sample, varying, constant)):
        yield messages
        return
    # The position with the fewest values is the likeliest to tell statements apart.
    position = min(doubtful or varying, key=lambda at: len(varying[at]))
    parts: defaultdict[str, list[_Message]] = defaultdict(list)
    for message in messages:
        parts[message[position].text].append(message)
    for part in parts.values():
        yield from _clusters(part)


def _is_variable(word: TemplateWord, values: set[str]) -> bool:
    # `node7` was left readable where `node12` was replaced.
    is_numbered = WILDCARD in values and not any(value.isalpha() for value in values)
    return is_numbered or len(values) >= word.variety_needed


def _room(sample: _Message, varying: Collection[int], constant_words: int) -> int:
    """How many positions may vary: fewer where nothing but variety marks them as names."""
    all_cued = all(sample[at].variety_needed == AFTER_CLEAR_CUE for at in varying)
    return constant_words if all_cued else constant_words // 2


def _template(messages: list[_Message], events: list[LogEvent]) -> Template:
    text = "".join(
        column[0].space + (column[0].text if len({w.text for w in column}) == 1 else WILDCARD)
        for column in zip(*messages, strict=True)
    )
    if len(messages[0]) == _MAX_WORDS_READ:
        text += "…"
    # The cut must not leave half a wildcard.
    text = re.sub(r"<\*?…$", "…", one_line(text, _MAX_TEXT))
    return Template(text, events[0].level, tuple(sorted(events, key=_order)))


def _order(event: LogEvent) -> tuple[float, str, str, str, str, int, str]:
    what = (event.line, event.message, event.cause, event.level, event.exception or "")
    return (event.time, event.service, *what)


def literals(template: Template) -> tuple[str, ...]:
    """The longest constant fragments that stand verbatim in every event's line, a status first."""
    lines = {event.line for event in template.events}
    fragments = {
        fragment.strip()
        for constant in _NOT_CONSTANT.split(template.text)
        for fragment in _verbatim(constant, lines)
    }
    chosen: list[str] = []
    for fragment in sorted(fragments, key=lambda text: (-len(text), text)):
        is_useful = len(fragment) >= _MIN_LITERAL and any(map(str.isalnum, fragment))
        if is_useful and not any(fragment in longer for longer in chosen):
            chosen.append(fragment)
    chosen.sort(key=lambda text: not FAILURE_STATUS.search(text))
    return tuple(chosen[:_MAX_LITERALS])


def _verbatim(constant: str, lines: Collection[str]) -> Iterator[str]:
    """The runs of the text that every line holds. Escapes and joined fields break it up."""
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
