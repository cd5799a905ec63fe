"""A question as the ideas in it, each with its other wordings."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path

from opsagent.analysis.service_names import fold, search_terms
from opsagent.domain.diagnosis import Kind

Phrase = tuple[str, ...]

_UNITS = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")
_HAN = re.compile(r"[\u3400-\u9fff]")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ENDING = re.compile(r"(?<=...)(?:ing|(?<!e)ed|(?<=[st])ion)$")
SERVICE_NAME = re.compile(r"(?:[a-z0-9]+-)+(?:service|svc|api|server|worker)(?![a-z0-9])", re.I)
_MAX_ENTRY_LENGTH = 5  # in words or characters
_MAX_IDEAS = 32


class TermKind(Enum):
    IGNORED = auto()
    COMMON = auto()
    ACTION = auto()
    THING = auto()
    SERVICE = auto()
    OTHER = auto()  # not in the vocabulary


@dataclass(frozen=True, slots=True)
class SearchTerm:
    name: str
    said: str
    sort: TermKind
    wordings: tuple[Phrase, ...]

    @property
    def telling(self) -> bool:
        return self.sort is not TermKind.COMMON


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    """Enough to join exhausted and exhaustion, or retry and retries. It need not be a word."""
    if len(word) <= 3 or not (word.isascii() and word.isalpha()):
        return word
    word = re.sub(r"(?<=..)ie[sd]$", "y", word)
    word = _ENDING.sub("", re.sub(r"(?<![su])s$", "", word))
    return re.sub(r"(?<=..)([^lsfz])\1$", r"\1", re.sub(r"(?<=...)e$", "", word))


def phrase(text: str) -> Phrase:
    return tuple(map(stem, search_terms(text)))


def indexed(text: str) -> str:
    """Chinese characters also stand alone at the end, as some words are a single one."""
    return " ".join([*phrase(text), *dict.fromkeys(_HAN.findall(text))])


def with_names_apart(title: str) -> str:
    """Runbooks are often named after alerts, such as KubePodCrashLooping."""
    return " ".join(dict.fromkeys([title, _HUMP.sub(" ", title)]))


def ideas_in(text: str) -> list[SearchTerm]:
    found: list[SearchTerm] = []
    for name in SERVICE_NAME.findall(text := fold(text)):
        wordings = (phrase(name), phrase(name.rpartition("-")[0]))
        found.append(SearchTerm(name, name, TermKind.SERVICE, wordings))
    for clause in re.split(r"[,;，。；、?!]", SERVICE_NAME.sub(",", text)):
        found += _ideas(_UNITS.findall(clause))
    return list({idea.name: idea for idea in found}.values())[:_MAX_IDEAS]


def _ideas(units: list[str]) -> Iterator[SearchTerm]:
    """The longest entry of the vocabulary wins at each place."""
    entries, stems = _vocabulary()[0], [stem(unit) for unit in units]
    at, unknown = 0, ""
    while at < len(units):
        ends = range(min(len(units), at + _MAX_ENTRY_LENGTH), at, -1)
        end = next((end for end in ends if tuple(stems[at:end]) in entries), None)
        if end is None and _HAN.match(units[at]):
            unknown += units[at]
        else:
            yield from _chinese_words(unknown)
            unknown = ""
            if end is None:
                yield SearchTerm(stems[at], units[at], TermKind.OTHER, (phrase(units[at]),))
            elif (idea := entries[tuple(stems[at:end])]).sort is not TermKind.IGNORED:
                yield replace(idea, said=("" if _HAN.match(units[at]) else " ").join(units[at:end]))
        at = end or at + 1
    yield from _chinese_words(unknown)


def _chinese_words(run: str) -> Iterator[SearchTerm]:
    """Most words have two characters. One that is left over is usually grammar."""
    for at in range(0, len(run) - 1, 2):
        pairs = search_terms(run[at : at + 2 + len(run) % 2])
        yield SearchTerm(
            pairs[0], run[at : at + 2 + len(run) % 2], TermKind.OTHER, tuple(zip(pairs))
        )


def topics_of(kind: Kind) -> list[SearchTerm]:
    return [ideas_in(name)[0] for name in _vocabulary()[1].get(kind, ())]


def kind_in(text: str) -> Kind | None:
    """A cause goes before a symptom, as in `Kind` itself."""
    names = {idea.name for idea in ideas_in(text)}
    return next((kind for kind in Kind if names & {*_vocabulary()[1].get(kind, ())}), None)


@cache
def _vocabulary() -> tuple[dict[Phrase, SearchTerm], dict[str, list[str]]]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    groups = {
        TermKind.COMMON: [*table["everyday"].split(","), *table["common"]],
        TermKind.IGNORED: [table["ignored"]],
        TermKind.ACTION: table["actions"],
        TermKind.THING: table["things"],
    }
    entries: dict[Phrase, SearchTerm] = {}
    for sort, lines in groups.items():
        for line in lines:
            words = [word.strip() for word in line.split(",")]
            wordings = () if sort is TermKind.IGNORED else tuple(map(phrase, words))
            idea = SearchTerm(words[0], words[0], sort, wordings)
            entries |= {tuple(map(stem, _UNITS.findall(word))): idea for word in words}
    return entries, table["kinds"]
