"""Finds the runbook section that answers a question or fits a report."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from opsagent.domain.evidence import Evidence
from opsagent.domain.report import DiagnosedFindings, RunbookSection
from opsagent.runbooks.index import Index, IndexedSection
from opsagent.runbooks.terms import (
    SERVICE_NAME,
    Phrase,
    SearchTerm,
    TermKind,
    phrase,
    split_camel_case,
    terms_in,
    topics_of,
)

# Over two thirds: "restart the kafka broker" is not answered by "restart the kafka consumer".
_MIN_COVERAGE = 0.7
_COMMON_WORD_WEIGHT = 0.2  # relative to a distinctive word
_MAX_RARE_SECTIONS = 3  # a word in so few is a name, such as a command's or an error's
_MIN_SHARE_OF_BEST = 0.75  # weaker sections are not worth showing
_MAX_RANKED_SECTIONS = 200

_SYMPTOMS = {"latency", "error rate"}

_MIN_QUOTED_WORDS = 4  # this many words of a log line in a row are no coincidence
_MAX_PATTERNS, _MAX_PATTERN_WORDS = 3, 24


@dataclass(frozen=True, slots=True)
class _TermMatch:
    """The sections in which one term of the question occurs."""

    term: SearchTerm
    weight: float
    heading: set[int]
    titled: set[int]  # in its heading, one above it, the file's name or its front matter
    anywhere: set[int]
    verbatim: set[int]

    def score(self, id_: int) -> float:
        place = 1 if id_ in self.heading else 0.8 if id_ in self.titled else 0.4
        return self.weight * (place + 0.1 * (id_ in self.verbatim)) * (id_ in self.anywhere)


def best_sections(index: Index, question: str, limit: int) -> list[RunbookSection]:
    """Return up to `limit` sections that answer the question, the best first."""
    terms, size = terms_in(question), index.size()
    # If the question names a topic, a runbook for all services will do for the named one.
    general = any(term.kind is TermKind.THING for term in terms)
    matches = [_look_up(index, term, size, general) for term in terms]
    distinctive = [match for match in matches if match.term.is_distinctive]
    candidates = set[int]().union(*(match.anywhere for match in distinctive or matches))
    relevant = (id_ for id_ in candidates if _is_relevant(id_, matches))
    scores = {id_: sum(match.score(id_) for match in matches) for id_ in relevant}
    ranked = sorted(scores, key=lambda id_: (-scores[id_], id_))[:_MAX_RANKED_SECTIONS]
    entries = {id_: index.entry(id_) for id_ in ranked}
    names = {term.name for term in terms}
    for id_, entry in entries.items():
        scores[id_] *= 1 + 0.2 * _share_asked(entry.heading, names)
    chosen: list[int] = []
    for id_ in sorted(ranked, key=lambda id_: (-scores[id_], entries[id_])):
        if len(chosen) == limit or (
            chosen and scores[id_] < _MIN_SHARE_OF_BEST * scores[chosen[0]]
        ):
            break
        if not any(_overlap(entries[id_], entries[other]) for other in chosen):
            chosen.append(id_)
    return [index.section(id_) for id_ in chosen]


def section_for(
    index: Index, findings: DiagnosedFindings, known: Collection[str]
) -> RunbookSection | None:
    """Return the section that names the first suspect's cause, or else one that quotes its logs."""
    suspect = findings.suspects[0]
    facts = [fact for fact in findings.evidence if fact.id in suspect.evidence]
    topic = _cause_phrases(findings, facts)
    heading, above = index.matching(topic, "heading"), index.matching(topic, "above")
    quoting = index.matching(_quotations(facts), "heading", "body")
    for_suspect = index.matching(_service_phrases(suspect.service), "heading", "above")
    services = {fact.service for fact in findings.evidence} - {suspect.service}
    others = index.matching(map(phrase, services), "heading", "above") - for_suspect
    topics = {term.name for term in topics_of(suspect.kind)}
    entries = {
        id_: entry
        for id_ in (heading | above | quoting) - others
        for entry in [index.entry(id_)]
        if id_ in for_suspect or not is_for_other_service(entry.file, entry.heading, (), known)
        if id_ in for_suspect
        or id_ in quoting
        or not is_narrower_than_symptom(entry.heading, topics)
    }
    quoting_files = {entries[id_].file for id_ in quoting & entries.keys()}
    mentioning = index.matching([phrase(suspect.service)], "body")

    def fit(id_: int) -> tuple[bool, ...]:
        on_topic, quotes = id_ in heading or id_ in above, entries[id_].file in quoting_files
        in_heading = id_ in heading
        return on_topic, id_ in for_suspect, quotes, in_heading, in_heading and id_ in mentioning

    best = max(sorted(entries, key=entries.__getitem__), key=fit, default=None)
    return None if best is None else index.section(best)


def is_for_other_service(
    file: str, heading: str, services: Collection[str], known: Collection[str]
) -> bool:
    """Return whether the section is about a service other than `services`.

    A plain name may also be a word, so it must be a whole heading, file name or folder name.
    """
    place = f"{file} {heading}"
    if any(f" {' '.join(phrase(name))} " in f" {' '.join(phrase(place))} " for name in services):
        return False
    path = PurePosixPath(file)
    titles = set(map(phrase, [*path.parent.parts, path.stem, *heading.split(" > ")]))
    return bool(SERVICE_NAME.search(place)) or not titles.isdisjoint(map(phrase, known))


def is_narrower_than_symptom(heading: str, topics: set[str]) -> bool:
    """Return whether the heading is more specific than a symptom, as "Slow queries" is."""
    terms = terms_in(split_camel_case(heading))
    named = {term.name for term in terms if term.kind is TermKind.THING}
    return bool(topics) and topics <= _SYMPTOMS and not named <= _SYMPTOMS


def _look_up(index: Index, term: SearchTerm, size: int, general: bool) -> _TermMatch:
    heading = index.matching(term.wordings, "heading")
    titled = heading | index.matching(term.wordings, "above")
    # In running text, "order" is a word and only "order-service" is a service.
    in_body = term.wordings[:1] if term.kind is TermKind.SERVICE else term.wordings
    anywhere = titled | index.matching(in_body, "body")
    # From 1 for a word in every section to 2 for one in none, whatever their number.
    rarity = 2 - math.log(1 + len(anywhere)) / math.log(2 + size)
    is_common = not term.is_distinctive or (general and term.kind is TermKind.SERVICE)
    verbatim = index.matching([phrase(term.text)], "heading", "above", "body")
    weight = rarity * (_COMMON_WORD_WEIGHT if is_common else 1)
    return _TermMatch(term, weight, heading, titled, anywhere, verbatim)


def _is_relevant(id_: int, matches: list[_TermMatch]) -> bool:
    """Return whether the section has most of the terms, and not just in a passing mention."""
    present = [match for match in matches if id_ in match.anywhere]
    total = sum(match.weight for match in matches)
    if sum(match.weight for match in present) < _MIN_COVERAGE * total:
        return False
    distinctive = [match for match in present if match.term.is_distinctive]
    if not distinctive:
        return len(matches) > 1 and all(id_ in match.heading for match in matches)
    if any(id_ in match.titled for match in distinctive):
        return True
    if any(match.term.is_distinctive for match in matches if id_ not in match.anywhere):
        return False
    named = any(
        match.term.kind is TermKind.OTHER and len(match.anywhere) <= _MAX_RARE_SECTIONS
        for match in distinctive
    )
    return named or len(distinctive) > 2


def _share_asked(heading: str, names: set[str]) -> float:
    """Return the share of the heading's terms that are in the question."""
    in_heading = {term.name for term in terms_in(heading)}
    return len(in_heading & names) / (len(in_heading) or 1)


def _overlap(first: IndexedSection, second: IndexedSection) -> bool:
    same_file = first.file == second.file
    return same_file and first.line <= second.last_line and second.line <= first.last_line


def _cause_phrases(findings: DiagnosedFindings, facts: Sequence[Evidence]) -> tuple[Phrase, ...]:
    topics = topics_of(findings.suspects[0].kind)
    named = {term.name for fact in facts[:1] for term in terms_in(fact.statement)}
    fitting = (topic for topic in topics if topic.name in named or topic is topics[-1])
    return next((topic.wordings for topic in fitting), ())


def _service_phrases(service: str) -> list[Phrase]:
    short = terms_in(service)[0].wordings if SERVICE_NAME.fullmatch(service) else ()
    return [phrase(service), *short]


def _quotations(facts: Sequence[Evidence]) -> Iterator[Phrase]:
    patterns = [fact.pattern for fact in facts if fact.pattern and fact.abnormal]
    for pattern in patterns[:_MAX_PATTERNS]:
        words = re.sub(r"<[^<>]*>", " ", pattern.template).split()[:_MAX_PATTERN_WORDS]
        for at in range(len(words)):
            run = " ".join(words[at : at + _MIN_QUOTED_WORDS])
            if (
                len(phrase(run)) >= _MIN_QUOTED_WORDS
                and sum(i.is_distinctive for i in terms_in(run)) > 1
            ):
                yield phrase(run)
