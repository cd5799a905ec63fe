"""Splits a question into search terms, each with its synonyms."""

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
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ENDING = re.compile(r"(?<=...)(?:ing|(?<!e)ed|(?<=[st])ion)$")
SERVICE_NAME = re.compile(r"(?:[a-z0-9]+-)+(?:service|svc|api|server|worker)(?![a-z0-9])", re.I)
_MAX_ENTRY_UNITS = 5  # a unit is an English word or a Chinese character
_MAX_TERMS = 32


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
    text: str
    kind: TermKind
    wordings: tuple[Phrase, ...]

    @property
    def is_distinctive(self) -> bool:
        return self.kind is not TermKind.COMMON


def phrase(text: str) -> Phrase:
    return tuple(map(_stem, search_terms(text)))


def index_text(text: str) -> str:
    """Return the text as it is indexed, with each Chinese character also as a word by itself."""
    return " ".join([*phrase(text), *dict.fromkeys(_HAN.findall(text))])


def split_camel_case(title: str) -> str:
    """Append the title's separate words, as runbooks are named like KubePodCrashLooping."""
    return " ".join(dict.fromkeys([title, camel_case_words(title)]))


def camel_case_words(title: str) -> str:
    return _CAMEL_CASE_BOUNDARY.sub(" ", title)


def terms_in(text: str) -> list[SearchTerm]:
    terms: list[SearchTerm] = []
    for name in SERVICE_NAME.findall(text := fold(text)):
        wordings = (phrase(name), phrase(name.rpartition("-")[0]))
        terms.append(SearchTerm(name, name, TermKind.SERVICE, wordings))
    for clause in re.split(r"[,;，。；、?!]", SERVICE_NAME.sub(",", text)):
        terms += _terms_of(_UNITS.findall(clause))
    return list({term.name: term for term in terms}.values())[:_MAX_TERMS]


def topics_of(kind: Kind) -> list[SearchTerm]:
    return [terms_in(name)[0] for name in kind.cause.runbook_topics]


def kind_in(text: str) -> Kind | None:
    """Return the kind of cause that the text names, preferring a cause to a symptom."""
    names = {term.name for term in terms_in(text)}
    return next((kind for kind in Kind if names & {*kind.cause.runbook_topics}), None)


@lru_cache(maxsize=1 << 16)
def _stem(word: str) -> str:
    """Strip endings, so that exhausted matches exhaustion and retry matches retries."""
    if len(word) <= 3 or not (word.isascii() and word.isalpha()):
        return word
    word = re.sub(r"(?<=..)ie[sd]$", "y", word)
    word = _ENDING.sub("", re.sub(r"(?<![su])s$", "", word))
    return re.sub(r"(?<=..)([^lsfz])\1$", r"\1", re.sub(r"(?<=...)e$", "", word))


def _terms_of(units: list[str]) -> Iterator[SearchTerm]:
    """Yield the terms, taking the longest vocabulary entry at each position."""
    entries, stems = _vocabulary(), [_stem(unit) for unit in units]
    at, unknown = 0, ""
    while at < len(units):
        ends = range(min(len(units), at + _MAX_ENTRY_UNITS), at, -1)
        end = next((end for end in ends if tuple(stems[at:end]) in entries), None)
        if end is None and _HAN.match(units[at]):
            unknown += units[at]
        else:
            yield from _chinese_words(unknown)
            unknown = ""
            if end is None:
                yield SearchTerm(stems[at], units[at], TermKind.OTHER, (phrase(units[at]),))
            elif (term := entries[tuple(stems[at:end])]).kind is not TermKind.IGNORED:
                yield replace(term, text=("" if _HAN.match(units[at]) else " ").join(units[at:end]))
        at = end or at + 1
    yield from _chinese_words(unknown)


def _chinese_words(run: str) -> Iterator[SearchTerm]:
    """Split unknown Chinese into words of two characters. A leftover one is usually grammar."""
    for at in range(0, len(run) - 1, 2):
        pairs = search_terms(run[at : at + 2 + len(run) % 2])
        yield SearchTerm(
            pairs[0], run[at : at + 2 + len(run) % 2], TermKind.OTHER, tuple(zip(pairs))
        )


@cache
def _vocabulary() -> dict[Phrase, SearchTerm]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    groups = {
        TermKind.COMMON: [*table["everyday"].split(","), *table["common"]],
        TermKind.IGNORED: [table["ignored"]],
        TermKind.ACTION: table["actions"],
        TermKind.THING: table["things"],
    }
    entries: dict[Phrase, SearchTerm] = {}
    for kind, lines in groups.items():
        for line in lines:
            words = [word.strip() for word in line.split(",")]
            wordings = () if kind is TermKind.IGNORED else tuple(map(phrase, words))
            term = SearchTerm(words[0], words[0], kind, wordings)
            entries |= {tuple(map(_stem, _UNITS.findall(word))): term for word in words}
    return entries
