"""Decides which sections answer a question, if any does."""

import math
from dataclasses import dataclass

from opsagent.domain.report import RunbookSection
from opsagent.knowledge.index import Index, IndexedSection
from opsagent.knowledge.words import SearchTerm, TermKind, ideas_in, phrase

# Over two thirds: "restart the kafka broker" is not answered by "restart the kafka consumer".
_COVERAGE = 0.7
_LIGHT = 0.2  # what a common word weighs beside a telling one
_RARE = 3  # sections; a word in so few is a name, such as that of a command or an error
_NEAR_BEST = 0.75  # a section that scores less of the best one's score is not worth showing
_MAX_RANKED = 200


@dataclass(frozen=True, slots=True)
class _TermMatch:
    """Where one idea of the question occurs."""

    idea: SearchTerm
    weight: float
    heading: set[int]
    titled: set[int]  # in its heading, one above it, the file's name or its front matter
    anywhere: set[int]
    verbatim: set[int]

    def credit(self, id_: int) -> float:
        place = 1 if id_ in self.heading else 0.8 if id_ in self.titled else 0.4
        return self.weight * (place + 0.1 * (id_ in self.verbatim)) * (id_ in self.anywhere)


def best_sections(index: Index, question: str, most: int) -> list[RunbookSection]:
    ideas, size = ideas_in(question), index.size()
    # With enough else to go by, a runbook for all services will do for the one that is named.
    general = any(idea.sort is TermKind.THING for idea in ideas)
    seen = [_look_up(index, idea, size, general) for idea in ideas]
    telling = [one for one in seen if one.idea.telling]
    candidates = set[int]().union(*(one.anywhere for one in telling or seen))
    scores = {id_: sum(one.credit(id_) for one in seen) for id_ in candidates if _good(id_, seen)}
    ranked = sorted(scores, key=lambda id_: (-scores[id_], id_))[:_MAX_RANKED]
    entries = {id_: index.entry(id_) for id_ in ranked}
    names = {idea.name for idea in ideas}
    for id_, entry in entries.items():
        scores[id_] *= 1 + 0.2 * _share_asked(entry.heading, names)
    chosen: list[int] = []
    for id_ in sorted(ranked, key=lambda id_: (-scores[id_], entries[id_])):
        if len(chosen) == most or (chosen and scores[id_] < _NEAR_BEST * scores[chosen[0]]):
            break
        if not any(_overlap(entries[id_], entries[other]) for other in chosen):
            chosen.append(id_)
    return [index.section(id_) for id_ in chosen]


def _look_up(index: Index, idea: SearchTerm, size: int, general: bool) -> _TermMatch:
    heading = index.having(idea.wordings, "heading")
    titled = heading | index.having(idea.wordings, "above")
    # In running text, "order" is a word and only "order-service" is a service.
    anywhere = titled | index.having(
        idea.wordings[: 1 if idea.sort is TermKind.SERVICE else None], "body"
    )
    # From 1 for a word in every section to 2 for one in none, whatever their number.
    rarity = 2 - math.log(1 + len(anywhere)) / math.log(2 + size)
    light = not idea.telling or (general and idea.sort is TermKind.SERVICE)
    verbatim = index.having([phrase(idea.said)], "heading", "above", "body")
    return _TermMatch(idea, rarity * (_LIGHT if light else 1), heading, titled, anywhere, verbatim)


def _good(id_: int, seen: list[_TermMatch]) -> bool:
    """It has most of what was asked, and is about that: a passing mention is not enough."""
    found = [one for one in seen if id_ in one.anywhere]
    if sum(one.weight for one in found) < _COVERAGE * sum(one.weight for one in seen):
        return False
    telling = [one for one in found if one.idea.telling]
    if not telling:
        return len(seen) > 1 and all(id_ in one.heading for one in seen)
    if any(id_ in one.titled for one in telling):
        return True
    if any(one.idea.telling for one in seen if id_ not in one.anywhere):
        return False
    named = any(one.idea.sort is TermKind.OTHER and len(one.anywhere) <= _RARE for one in telling)
    return named or len(telling) > 2


def _share_asked(heading: str, names: set[str]) -> float:
    """Of two headings with the question's words, the one with fewer others is the closer."""
    own = {idea.name for idea in ideas_in(heading)}
    return len(own & names) / (len(own) or 1)


def _overlap(one: IndexedSection, other: IndexedSection) -> bool:
    return one.file == other.file and one.line <= other.last_line and other.line <= one.last_line
