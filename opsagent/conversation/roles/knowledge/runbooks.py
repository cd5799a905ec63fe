"""Searches the runbooks, with a service's name taken for a name and not for a topic."""

from contextlib import suppress
from dataclasses import replace

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.focus import Defaults
from opsagent.conversation.turn import Turn
from opsagent.domain.report import RunbookSection
from opsagent.errors import OpsagentError
from opsagent.runbooks.search import is_anothers, is_narrower
from opsagent.runbooks.terms import SearchTerm, TermKind, ideas_in, phrase

_MAX_LISTING_SECONDS = 2  # runbooks are wanted most when the servers are down
_MAX_SECTIONS, _MAX_LEFT_OUT = 20, 4


def sections_about(words: str, most: int, turn: Turn) -> list[RunbookSection]:
    """The named service's own, or else those for any service. Never another's."""
    sections, ideas = (
        turn.bench.runbook_sections(words, _MAX_SECTIONS, turn.context),
        ideas_in(words),
    )
    titles = {*phrase(sections[0].place)} if sections else set()
    loose = [idea for idea in ideas if idea.telling and not titles.issuperset(phrase(idea.said))]
    may_name_one = any(
        not sections or idea.sort in (TermKind.OTHER, TermKind.SERVICE) for idea in loose
    )
    if not (may_name_one and _has_topic(ideas) and turn.bench.has_runbooks()):
        return sections[:most]
    names = _services(turn)
    own = [name.rpartition("/")[2] for name in names.named_in(words, plurals=False)]
    own += [idea.said for idea in ideas if idea.sort is TermKind.SERVICE]
    if not own:
        return sections[:most]
    known = [name.rpartition("/")[2] for name in names.known]
    own += [phrase(name)[0] for name in own if name.endswith(("-service", "-svc"))]

    def fitting(found: list[RunbookSection]) -> list[RunbookSection]:
        return [one for one in found if not is_anothers(one.file, one.heading, own, known)][:most]

    naming = {term for name in own for term in phrase(name)}
    rest = [idea for idea in ideas if not naming.issuperset(phrase(idea.said))]
    topics = {idea.name for idea in rest if idea.sort is TermKind.THING}
    return fitting(sections) or fitting(
        [one for one in _search(rest, turn) if not is_narrower(one.heading, topics)]
    )


def nearest(words: str, turn: Turn) -> tuple[str, str] | None:
    """The question less one word, and its section's place. Whether that word matters is unknown."""
    ideas = [idea for idea in ideas_in(words) if idea.telling]
    for left_out in sorted(ideas, key=lambda idea: idea.sort is not TermKind.OTHER)[:_MAX_LEFT_OUT]:
        rest = [idea for idea in ideas if idea is not left_out]
        if sections := _search(rest, turn):
            return " ".join(idea.said for idea in rest), sections[0].place
    return None


def _has_topic(ideas: list[SearchTerm]) -> bool:
    return any(idea.sort is TermKind.THING for idea in ideas)


def _search(ideas: list[SearchTerm], turn: Turn) -> list[RunbookSection]:
    if not _has_topic(ideas):  # "restart" alone fits every service's runbook
        return []
    words = ", ".join(idea.said for idea in ideas)
    return turn.bench.runbook_sections(words, _MAX_SECTIONS, turn.context)


def _services(turn: Turn) -> ServiceNames:
    """Empty where no source is set, or none answers in time."""
    aside = replace(turn.context, gaps=[])
    share = _MAX_LISTING_SECONDS / max(aside.deadline.remaining, 2 * _MAX_LISTING_SECONDS)
    with suppress(OpsagentError), aside.sooner(share) as hurried:
        return turn.bench.locate("", Defaults(), hurried).names
    return ServiceNames((), {})
