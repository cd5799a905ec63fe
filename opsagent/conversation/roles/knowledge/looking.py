"""Looks up what was wished for."""

from dataclasses import dataclass, field

from opsagent.conversation.roles.knowledge.wish import Wish
from opsagent.conversation.turn import Turn
from opsagent.domain.diagnosis import Kind
from opsagent.domain.knowledge import PastIncident, RunbookSection
from opsagent.knowledge.words import Idea, Sort, ideas_in, kind_in, topics_of

MOST = 3


@dataclass(slots=True)
class Found:
    words: str = ""  # what they were found by
    sections: list[RunbookSection] = field(default_factory=list)
    incidents: list[PastIncident] = field(default_factory=list)


def look_up(wish: Wish, turn: Turn) -> Found:
    if wish.ids:
        return _by_id(wish, turn)
    found, subject = Found(wish.wordings[-1]), turn.focus.subject
    for words in wish.wordings if wish.runbooks else ():
        if sections := turn.bench.runbook_sections(words, MOST, turn.context):
            found = Found(words, sections)
            break
    if wish.about_subject:
        found.incidents = _others(turn, "", subject.services, subject.kind, subject.incident)
    elif wish.history:
        found.incidents = incidents_about(found.words, turn)
    elif not found.sections and any(idea.telling for idea in ideas_in(found.words)):
        # With no runbook, what mended it last time is the next best thing.
        found.incidents = [one for one in incidents_about(found.words, turn) if _mends(one, found)]
    return found


def incidents_about(words: str, turn: Turn) -> list[PastIncident]:
    """A service and a kind of cause are asked for as such, and the rest as words."""
    ideas, kind = [idea for idea in ideas_in(words) if idea.telling], kind_in(words)
    services = tuple(idea.said for idea in ideas if idea.sort is Sort.SERVICE)
    rest = [idea for idea in ideas if idea.sort is not Sort.SERVICE]
    unlisted = [idea for idea in rest if idea.sort is Sort.OTHER]
    skipped = turn.focus.subject.incident
    by_kind = _others(turn, _spaced(unlisted), services, kind, skipped) if kind else []
    return by_kind or _others(turn, _spaced(rest), services, None, skipped)


def _spaced(ideas: list[Idea]) -> str:
    return " ".join(idea.said for idea in ideas)


def _others(
    turn: Turn, words: str, services: tuple[str, ...], kind: Kind | None, skipped: str | None
) -> list[PastIncident]:
    """An incident is no precedent for itself."""
    found = turn.bench.past_incidents(words, services, kind, MOST + 1, turn.context)
    return [one for one in found if one.id != skipped][:MOST]


def _mends(incident: PastIncident, found: Found) -> bool:
    told = f"{incident.service}, {incident.kind}, {incident.cause}, {incident.fix}"
    known = {idea.name for text in (told, incident.summary) for idea in ideas_in(text)}
    asked = {idea.name for idea in ideas_in(found.words) if idea.telling}
    return bool(incident.fix) and asked <= known


def _by_id(wish: Wish, turn: Turn) -> Found:
    asked = (turn.bench.past_incident(id_, turn.context) for id_ in wish.ids[: 2 * MOST])
    found = Found(incidents=[one for one in asked if one])
    if found.incidents:
        first = found.incidents[0]
        services = (first.service,) if first.service else ()
        topic = [idea.said for idea in topics_of(first.kind or Kind.UNKNOWN)[-1:]]
        found.words = ", ".join([*topic, *services])
        if wish.runbooks and topic:
            found.sections = turn.bench.runbook_sections(found.words, MOST, turn.context)
        if wish.history and (services or first.kind):
            found.incidents += _others(turn, "", services, first.kind, first.id)
    return found
