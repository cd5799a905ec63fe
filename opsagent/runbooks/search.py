"""Finds the runbook section that answers a question or fits a report."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Report, RunbookSection
from opsagent.runbooks.index import Index, IndexedSection
from opsagent.runbooks.terms import (
    SERVICE_NAME,
    Phrase,
    SearchTerm,
    TermKind,
    ideas_in,
    phrase,
    topics_of,
    with_names_apart,
)

# Over two thirds: "restart the kafka broker" is not answered by "restart the kafka consumer".
_COVERAGE = 0.7
_LIGHT = 0.2  # what a common word weighs beside a telling one
_RARE = 3  # sections; a word in so few is a name, such as that of a command or an error
_NEAR_BEST = 0.75  # a section that scores less of the best one's score is not worth showing
_MAX_RANKED = 200

_SYMPTOMS = {"latency", "error rate"}

_QUOTED_WORDS = 4  # so many of a log line's words in a row are a quotation, not chance
_MAX_PATTERNS, _MAX_WORDS = 3, 24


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


def is_anothers(file: str, heading: str, own: Collection[str], known: Collection[str]) -> bool:
    """A plain name may be a word too, so it must be all of a heading, file name or folder name."""
    place = f"{file} {heading}"
    if any(f" {' '.join(phrase(name))} " in f" {' '.join(phrase(place))} " for name in own):
        return False
    path = PurePosixPath(file)
    titles = set(map(phrase, [*path.parent.parts, path.stem, *heading.split(" > ")]))
    return bool(SERVICE_NAME.search(place)) or not titles.isdisjoint(map(phrase, known))


def is_narrower(heading: str, topics: set[str]) -> bool:
    """Anything can be slow, so "Slow queries" is no runbook for whatever else is."""
    named = {
        idea.name for idea in ideas_in(with_names_apart(heading)) if idea.sort is TermKind.THING
    }
    return bool(topics) and topics <= _SYMPTOMS and not named <= _SYMPTOMS


def section_for(index: Index, report: Report, known: Collection[str]) -> RunbookSection | None:
    """One whose headings name the first suspect's kind of cause, or else that quotes its logs."""
    suspect = report.suspects[0]
    facts = [fact for fact in report.evidence if fact.id in suspect.evidence]
    topic = _topic(report, facts)
    heading, above = index.having(topic, "heading"), index.having(topic, "above")
    quoting = index.having(_quotations(facts), "heading", "body")
    own = index.having(_names(suspect.service), "heading", "above")
    services = {fact.service for fact in report.evidence} - {suspect.service}
    others = index.having(map(phrase, services), "heading", "above") - own
    topics = {one.name for one in topics_of(suspect.kind)}
    entries = {
        id_: entry
        for id_ in (heading | above | quoting) - others
        for entry in [index.entry(id_)]
        if id_ in own or not is_anothers(entry.file, entry.heading, (), known)
        if id_ in own or id_ in quoting or not is_narrower(entry.heading, topics)
    }
    quoting_files = {entries[id_].file for id_ in quoting & entries.keys()}
    mentioning = index.having([phrase(suspect.service)], "body")

    def fit(id_: int) -> tuple[bool, ...]:
        on_topic, quotes = id_ in heading or id_ in above, entries[id_].file in quoting_files
        return on_topic, id_ in own, quotes, id_ in heading, id_ in heading and id_ in mentioning

    best = max(sorted(entries, key=entries.__getitem__), key=fit, default=None)
    return None if best is None else index.section(best)


def _topic(report: Report, facts: Sequence[Evidence]) -> tuple[Phrase, ...]:
    topics = topics_of(report.suspects[0].kind)
    named = {idea.name for fact in facts[:1] for idea in ideas_in(fact.statement)}
    return next((one.wordings for one in topics if one.name in named or one is topics[-1]), ())


def _names(service: str) -> list[Phrase]:
    short = ideas_in(service)[0].wordings if SERVICE_NAME.fullmatch(service) else ()
    return [phrase(service), *short]


def _quotations(facts: Sequence[Evidence]) -> Iterator[Phrase]:
    patterns = [fact.pattern for fact in facts if fact.pattern and fact.abnormal]
    for pattern in patterns[:_MAX_PATTERNS]:
        words = re.sub(r"<[^<>]*>", " ", pattern.template).split()[:_MAX_WORDS]
        for at in range(len(words)):
            run = " ".join(words[at : at + _QUOTED_WORDS])
            if len(phrase(run)) >= _QUOTED_WORDS and sum(i.telling for i in ideas_in(run)) > 1:
                yield phrase(run)
