"""Picks the section that a report of an incident cites."""

import re
from collections.abc import Collection, Iterator, Sequence

from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Report, RunbookSection
from opsagent.knowledge.index import Index
from opsagent.knowledge.owners import is_anothers, is_narrower
from opsagent.knowledge.words import SERVICE_NAME, Phrase, ideas_in, phrase, topics_of

_QUOTED_WORDS = 4  # so many of a log line's words in a row are a quotation, not chance
_MAX_PATTERNS, _MAX_WORDS = 3, 24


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
