"""Looks up what was wished for."""

from dataclasses import dataclass, field

from opsagent.conversation.focus import CurrentSubject
from opsagent.conversation.roles.knowledge.runbooks import nearest, sections_about
from opsagent.conversation.roles.knowledge.wish import SearchRequest, wordings_of
from opsagent.conversation.turn import Turn
from opsagent.domain.diagnosis import Kind
from opsagent.domain.report import PastIncident, RunbookSection
from opsagent.runbooks.terms import SearchTerm, TermKind, ideas_in, indexed, kind_in

MAX, _MAX_OFFERED = 3, 30
_SYMPTOMS = (Kind.ERRORS, Kind.LATENCY, Kind.UNKNOWN)


@dataclass(slots=True)
class SearchResults:
    words: str = ""  # what they were found by
    sections: list[RunbookSection] = field(default_factory=list)
    incidents: list[PastIncident] = field(default_factory=list)
    unread: bool = False  # the history was asked about, and could not be read
    nearest: tuple[str, str] | None = None  # with no section: fewer words, and where they lead


def look_up(wish: SearchRequest, turn: Turn) -> SearchResults:
    found = _by_id(wish, turn) if wish.ids else _by_words(wish, turn)
    found.unread = bool(wish.ids or wish.history) and any(gap.warning for gap in turn.context.gaps)
    return found


def _by_words(wish: SearchRequest, turn: Turn) -> SearchResults:
    found, subject = _in_runbooks(wish.wordings, wish, turn), turn.focus.subject
    if wish.runbooks and wish.wordings == wordings_of(subject):
        found.sections = _for_its_logs(subject, turn) or found.sections
    if wish.about_subject:
        found.incidents = _precedents(turn, subject.services, subject.kind, subject.incident)
    elif wish.history:
        found.incidents = incidents_about(found.words, turn)
    elif not found.sections and any(idea.telling for idea in ideas_in(found.words)):
        # With no runbook, what mended it last time is the next best thing.
        found.incidents = [one for one in incidents_about(found.words, turn) if one.fix]
    return found


def _in_runbooks(wordings: tuple[str, ...], wish: SearchRequest, turn: Turn) -> SearchResults:
    for words in wordings if wish.runbooks else ():
        if sections := sections_about(words, MAX, turn):
            return SearchResults(words, sections)
    words = "".join(wordings[-1:])
    return SearchResults(words, nearest=nearest(words, turn) if wish.runbooks else None)


def _for_its_logs(subject: CurrentSubject, turn: Turn) -> list[RunbookSection]:
    """Where only a symptom is known, the incident's logs tell more than its kind."""
    if not subject.incident or subject.kind not in _SYMPTOMS:
        return []
    incident = turn.bench.past_incident(subject.incident, turn.context)
    logs = incident.logs[:1] if incident else ()
    found = (sections_about(", ".join([log, *subject.services[:1]]), MAX, turn) for log in logs)
    return next(found, [])


def incidents_about(words: str, turn: Turn) -> list[PastIncident]:
    """The history offers whatever shares something. Only what has all that was asked is kept."""
    ideas, kind = [idea for idea in ideas_in(words) if idea.telling], kind_in(words)
    services = tuple(idea.said for idea in ideas if idea.sort is TermKind.SERVICE)
    rest = " ".join(idea.said for idea in ideas if idea.sort is not TermKind.SERVICE)
    offered = turn.bench.past_incidents(rest, services, kind, _MAX_OFFERED, turn.context)
    # A lone name may have been found in the question that was asked then.
    trusted = len(ideas) == 1 and ideas[0].sort is TermKind.OTHER
    others = (one for one in offered if not _just_investigated(one, turn))
    return [one for one in others if trusted or _has(one, ideas, kind)][:MAX]


def _just_investigated(incident: PastIncident, turn: Turn) -> bool:
    """Under its own id, or under that of an earlier look at the same service and time."""
    subject = turn.focus.subject
    if subject.start is None or subject.end is None:  # it was only looked up
        return False
    then = subject.start <= incident.time <= subject.end and incident.service in subject.services
    return incident.id == subject.incident or (then and incident.kind is subject.kind)


def _has(incident: PastIncident, ideas: list[SearchTerm], kind: Kind | None) -> bool:
    told = (incident.service, incident.summary, incident.cause, incident.fix, *incident.logs)
    text = f" {indexed(' '.join(filter(None, told)))} "
    # "Pool exhaustion" is said by the kind, whatever the summary's words.
    implied = (TermKind.THING, TermKind.ACTION) if kind and kind is incident.kind else ()
    return all(
        idea.sort in implied or any(f" {' '.join(one)} " in text for one in idea.wordings)
        for idea in ideas
    )


def _precedents(
    turn: Turn, services: tuple[str, ...], kind: Kind | None, itself: str | None
) -> list[PastIncident]:
    """Of the same cause anywhere, or with the same symptom in the same service."""
    offered = turn.bench.past_incidents("", services, kind, _MAX_OFFERED, turn.context)
    others = (one for one in offered if one.id != itself and not _just_investigated(one, turn))
    alike = (one for one in others if kind in (None, one.kind))
    anywhere = not services or kind not in _SYMPTOMS
    return [one for one in alike if anywhere or one.service in services][:MAX]


def _by_id(wish: SearchRequest, turn: Turn) -> SearchResults:
    asked = (turn.bench.past_incident(id_, turn.context) for id_ in wish.ids[: 2 * MAX])
    if not (incidents := [one for one in asked if one]):
        return SearchResults()
    first = subject_of(incidents[0])
    found = _in_runbooks(wordings_of(first), wish, turn)
    found.incidents = incidents
    if wish.history and (first.services or first.kind):
        found.incidents += _precedents(turn, first.services, first.kind, first.incident)
    return found


def subject_of(incident: PastIncident) -> CurrentSubject:
    services = (incident.service,) if incident.service else ()
    return CurrentSubject(services=services, kind=incident.kind, incident=incident.id)
