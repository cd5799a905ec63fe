"""Turns a question into a search of the runbooks and the history, and runs it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from opsagent.analysis.service_names import ServiceNames, fold
from opsagent.conversation.state import CurrentSubject, Defaults, Turn
from opsagent.domain.diagnosis import Kind
from opsagent.domain.model import Model
from opsagent.domain.report import PastIncident, RunbookSection
from opsagent.errors import OpsagentError, UsageError
from opsagent.runbooks.search import is_anothers, is_narrower
from opsagent.runbooks.terms import (
    SearchTerm,
    TermKind,
    ideas_in,
    indexed,
    kind_in,
    phrase,
    topics_of,
)

_ID = re.compile(r"(?<![a-z])inc-\d+(?:-\d+)?")
_HISTORY = re.compile(
    r"\b(?:happen\w*|occur\w*|seen?|had|has|have|did)\b.{0,80}?\b(?:before|earlier)\s*(?:[?.,]|and|$)"
    r"|\b(?:last time|in the past|previously|history|post-?mortems?|ever (?:had|seen|happen\w*))\b"
    r"|\b(?:past|previous|similar|earlier|recent|last|latest|prior|list) (?:[\w-]+ ){0,2}"
    r"(?:incident|outage)s?\b|\b(?:what|who|we) (?:fixed|resolved)\b|\bdid we (?:fix|resolve)\b"
    r"|\b(?:what|which|any) incidents\b|\bthe first time\b"
    r"|以前|上一?次|历史|曾经|类似|(?:发生|出现|遇到|见|有|出)过(?![期高载多])|(?:之前|最近).{0,6}(?:故障|事故)"
)
_HISTORY_WORDS = re.compile(
    r"\b(?:last time|first time|past|previous\w*|history|post-?mortems?|similar|earlier|recent\w*"
    r"|prior|list|occur\w*|like|same|outages?|caused?|root)\b"
    r"|以前|之前|上一?次|历史|曾经|类似|最近|同样|记录|原因|修好|(?:发生|出现|遇到|见|有|出)过(?![期高载多])"
)
_RUNBOOK = re.compile(r"\b(?:run ?books?|playbooks?|procedures?|sop)\b|手册|预案|文档")
_FIX = re.compile(
    r"\b(?:what|who|it|that) (?:was )?(?:fixed|resolved)\b|\bthe fix\b|怎么(?:解决|修\w*)的"
)
_FOLLOWS = re.compile(r"\s*(?:and|what about|how about)\b|\s*那|.{0,12}呢\W*$")
_LIKE = re.compile(r"\b(?:like|similar|before|this|that)\b|类似|以前|这")
_SEVERAL = re.compile(r"\b(?:incidents?|outages?|history)\b|哪些|历史")
_POINTS = re.compile(r"\b(?:this|that|it)\b|这|它")

_MAX_LISTING_SECONDS = 2  # runbooks are wanted most when the servers are down
_MAX_SECTIONS, _MAX_LEFT_OUT = 20, 4

MAX, _MAX_OFFERED = 3, 30
_SYMPTOMS = (Kind.ERRORS, Kind.LATENCY, Kind.UNKNOWN)


class KnowledgeMemory(Model):
    words: str = ""
    history: bool = False
    incidents: tuple[str, ...] = ()  # that it cited
    subject: CurrentSubject = (
        CurrentSubject()
    )  # at the time: if that has changed, this note is old news


@dataclass(frozen=True, slots=True)
class SearchRequest:
    wordings: tuple[str, ...] = ("",)  # the first that finds something counts
    runbooks: bool = False
    history: bool = False
    ids: tuple[str, ...] = ()  # with these, the two above ask for what is like that incident
    about_subject: bool = False  # the question does not itself say what it is about


def read_search_request(turn: Turn) -> SearchRequest:
    question, subject = fold(turn.question), turn.focus.subject
    note = turn.memory.noted(KnowledgeMemory) or KnowledgeMemory()
    fresh = note if note.subject == subject else KnowledgeMemory()
    wants_runbook = bool(_RUNBOOK.search(question))
    if ids := tuple(dict.fromkeys(one.upper() for one in _ID.findall(question))):
        return SearchRequest(runbooks=wants_runbook, history=bool(_LIKE.search(question)), ids=ids)
    follows = turn.leg.follows_up or bool(_FOLLOWS.match(question))
    history = bool(_HISTORY.search(question) or _FIX.search(question))
    history |= follows and note.history and not wants_runbook and "how" not in question[:8]
    ideas = ideas_in(_HISTORY_WORDS.sub(",", question) if history else question)
    telling = [idea for idea in ideas if idea.telling]
    if not telling and fresh.incidents and _FIX.search(question):
        return SearchRequest(ids=fresh.incidents)
    recalled = note.words if follows else fresh.words
    earlier_wordings = (recalled,) if recalled else wordings_of(subject)
    earlier = ideas_in("".join(earlier_wordings[:1]))
    carried = _carried(telling, earlier) if follows or _POINTS.search(question) else []
    if history and telling:
        return SearchRequest((_said([*carried, *telling]),), wants_runbook, history=True)
    if history and _SEVERAL.search(question) and not _LIKE.search(question):
        return SearchRequest(history=True)
    if history or (not telling and (len(ideas) < 2 or _POINTS.search(question))):
        if not earlier:
            raise UsageError("Which trouble is it about?", 'Name it, as in "pool exhaustion".')
        runbooks, about_subject = wants_runbook or not history, history and not recalled
        return SearchRequest(earlier_wordings, runbooks, history, about_subject=about_subject)
    return SearchRequest(
        (*[_said([*carried, *ideas])] * bool(carried), _said(ideas)), runbooks=True
    )


def _carried(new: list[SearchTerm], earlier: list[SearchTerm]) -> list[SearchTerm]:
    """A new service keeps the trouble, a new action the thing, and a new thing the action."""
    sorts = {idea.sort for idea in new}
    if sorts in ({TermKind.SERVICE}, {TermKind.ACTION}):
        return [idea for idea in earlier if idea.telling and idea.sort not in sorts]
    return [
        idea for idea in earlier if idea.sort is TermKind.ACTION and TermKind.ACTION not in sorts
    ]


def wordings_of(subject: CurrentSubject) -> tuple[str, ...]:
    """The service's own runbook for that trouble, or else the general one."""
    topic = [idea.said for idea in topics_of(subject.kind or Kind.UNKNOWN)[-1:]]
    service = [name.rpartition("/")[2] for name in subject.services[:1]]
    return tuple(dict.fromkeys(filter(None, [", ".join([*topic, *service]), *topic])))


def _said(ideas: Iterable[SearchTerm]) -> str:
    return ", ".join(idea.said for idea in ideas)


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
