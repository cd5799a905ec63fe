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
from opsagent.runbooks.search import is_for_other_service, is_narrower_than_symptom
from opsagent.runbooks.terms import (
    SearchTerm,
    TermKind,
    index_text,
    kind_in,
    phrase,
    terms_in,
    topics_of,
)

_INCIDENT_ID = re.compile(r"(?<![a-z])inc-\d+(?:-\d+)?")
_ASKS_HISTORY = re.compile(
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
_ASKS_RUNBOOK = re.compile(r"\b(?:run ?books?|playbooks?|procedures?|sop)\b|手册|预案|文档")
_ASKS_FIX = re.compile(
    r"\b(?:what|who|it|that) (?:was )?(?:fixed|resolved)\b|\bthe fix\b|怎么(?:解决|修\w*)的"
)
_FOLLOW_UP = re.compile(r"\s*(?:and|what about|how about)\b|\s*那|.{0,12}呢\W*$")
_ASKS_SIMILAR = re.compile(r"\b(?:like|similar|before|this|that)\b|类似|以前|这")
_ASKS_SEVERAL = re.compile(r"\b(?:incidents?|outages?|history)\b|哪些|历史")
_PRONOUN = re.compile(r"\b(?:this|that|it)\b|这|它")

_MAX_LISTING_SECONDS = 2  # runbooks are needed most when the servers are down
_MAX_SECTIONS, _MAX_SHORTER_SEARCHES = 20, 4

MAX_RESULTS, _MAX_CANDIDATES = 3, 30
_SYMPTOMS = tuple(kind for kind in Kind if kind.cause.symptom)


class KnowledgeMemory(Model):
    words: str = ""
    history: bool = False
    incidents: tuple[str, ...] = ()  # the ids that the last answer cited
    subject: CurrentSubject = CurrentSubject()  # the note is stale once the subject differs


@dataclass(frozen=True, slots=True)
class SearchRequest:
    wordings: tuple[str, ...] = ("",)  # tried in order until one finds something
    runbooks: bool = False
    history: bool = False
    ids: tuple[str, ...] = ()  # if set, the two flags above ask for matches to that incident
    about_subject: bool = False  # the question refers to the current subject


@dataclass(slots=True)
class SearchResults:
    words: str = ""  # the search words that were used
    sections: list[RunbookSection] = field(default_factory=list)
    incidents: list[PastIncident] = field(default_factory=list)
    history_failed: bool = False  # the history was needed, but could not be read
    nearest: tuple[str, str] | None = None  # if no section matched: a shorter search and its match


def read_search_request(turn: Turn) -> SearchRequest:
    """Work out what to search for, filling in from earlier turns what the question omits."""
    question, subject = fold(turn.question), turn.focus.subject
    note = turn.memory.read_note(KnowledgeMemory) or KnowledgeMemory()
    fresh = note if note.subject == subject else KnowledgeMemory()
    wants_runbook = bool(_ASKS_RUNBOOK.search(question))
    if ids := tuple(dict.fromkeys(id_.upper() for id_ in _INCIDENT_ID.findall(question))):
        return SearchRequest(
            runbooks=wants_runbook, history=bool(_ASKS_SIMILAR.search(question)), ids=ids
        )
    follows = turn.step.follows_up or bool(_FOLLOW_UP.match(question))
    history = bool(_ASKS_HISTORY.search(question) or _ASKS_FIX.search(question))
    history |= follows and note.history and not wants_runbook and "how" not in question[:8]
    terms = terms_in(_HISTORY_WORDS.sub(",", question) if history else question)
    specific = [term for term in terms if term.is_distinctive]
    if not specific and fresh.incidents and _ASKS_FIX.search(question):
        return SearchRequest(ids=fresh.incidents)
    recalled = note.words if follows else fresh.words
    earlier_wordings = (recalled,) if recalled else _wordings_for(subject)
    earlier = terms_in("".join(earlier_wordings[:1]))
    carried = _carried_terms(specific, earlier) if follows or _PRONOUN.search(question) else []
    if history and specific:
        return SearchRequest((_join_terms([*carried, *specific]),), wants_runbook, history=True)
    if history and _ASKS_SEVERAL.search(question) and not _ASKS_SIMILAR.search(question):
        return SearchRequest(history=True)
    if history or (not specific and (len(terms) < 2 or _PRONOUN.search(question))):
        if not earlier:
            raise UsageError("Which trouble is it about?", 'Name it, as in "pool exhaustion".')
        runbooks, about_subject = wants_runbook or not history, history and not recalled
        return SearchRequest(earlier_wordings, runbooks, history, about_subject=about_subject)
    return SearchRequest(
        (*[_join_terms([*carried, *terms])] * bool(carried), _join_terms(terms)), runbooks=True
    )


def look_up(request: SearchRequest, turn: Turn) -> SearchResults:
    results = _search_by_id(request, turn) if request.ids else _search_by_words(request, turn)
    results.history_failed = bool(request.ids or request.history) and any(
        gap.warning for gap in turn.context.gaps
    )
    return results


def incidents_about(words: str, turn: Turn) -> list[PastIncident]:
    """Return the past incidents that match all of `words`. The history's search is looser."""
    terms, kind = [term for term in terms_in(words) if term.is_distinctive], kind_in(words)
    services = tuple(term.text for term in terms if term.kind is TermKind.SERVICE)
    rest = " ".join(term.text for term in terms if term.kind is not TermKind.SERVICE)
    candidates = turn.backend.past_incidents(rest, services, kind, _MAX_CANDIDATES, turn.context)
    # A single name may have matched the past question, which `_mentions_all` does not see.
    trusted = len(terms) == 1 and terms[0].kind is TermKind.OTHER
    others = (past for past in candidates if not _just_investigated(past, turn))
    return [past for past in others if trusted or _mentions_all(past, terms, kind)][:MAX_RESULTS]


def subject_of(incident: PastIncident) -> CurrentSubject:
    services = (incident.service,) if incident.service else ()
    return CurrentSubject(services=services, kind=incident.kind, incident=incident.id)


def _carried_terms(new: list[SearchTerm], earlier: list[SearchTerm]) -> list[SearchTerm]:
    """Return the earlier terms to keep: the trouble for a new service, the thing for an action."""
    sorts = {term.kind for term in new}
    if sorts in ({TermKind.SERVICE}, {TermKind.ACTION}):
        return [term for term in earlier if term.is_distinctive and term.kind not in sorts]
    return [
        term for term in earlier if term.kind is TermKind.ACTION and TermKind.ACTION not in sorts
    ]


def _wordings_for(subject: CurrentSubject) -> tuple[str, ...]:
    """Return searches for the subject's trouble: with its service first, and then without."""
    topic = [term.text for term in topics_of(subject.kind or Kind.UNKNOWN)[-1:]]
    service = [name.rpartition("/")[2] for name in subject.services[:1]]
    return tuple(dict.fromkeys(filter(None, [", ".join([*topic, *service]), *topic])))


def _join_terms(terms: Iterable[SearchTerm]) -> str:
    return ", ".join(term.text for term in terms)


def _search_by_words(request: SearchRequest, turn: Turn) -> SearchResults:
    results, subject = _search_runbooks(request.wordings, request, turn), turn.focus.subject
    if request.runbooks and request.wordings == _wordings_for(subject):
        results.sections = _sections_for_logs(subject, turn) or results.sections
    if request.about_subject:
        results.incidents = _precedents(turn, subject.services, subject.kind, subject.incident)
    elif request.history:
        results.incidents = incidents_about(results.words, turn)
    elif not results.sections and any(term.is_distinctive for term in terms_in(results.words)):
        # With no runbook, what fixed it last time is the next best thing.
        results.incidents = [past for past in incidents_about(results.words, turn) if past.fix]
    return results


def _search_by_id(request: SearchRequest, turn: Turn) -> SearchResults:
    asked = (
        turn.backend.past_incident(id_, turn.context) for id_ in request.ids[: 2 * MAX_RESULTS]
    )
    if not (incidents := [incident for incident in asked if incident]):
        return SearchResults()
    first = subject_of(incidents[0])
    results = _search_runbooks(_wordings_for(first), request, turn)
    results.incidents = incidents
    if request.history and (first.services or first.kind):
        results.incidents += _precedents(turn, first.services, first.kind, first.incident)
    return results


def _search_runbooks(
    wordings: tuple[str, ...], request: SearchRequest, turn: Turn
) -> SearchResults:
    for words in wordings if request.runbooks else ():
        if sections := _sections_about(words, MAX_RESULTS, turn):
            return SearchResults(words, sections)
    words = "".join(wordings[-1:])
    return SearchResults(words, nearest=_nearest_search(words, turn) if request.runbooks else None)


def _sections_for_logs(subject: CurrentSubject, turn: Turn) -> list[RunbookSection]:
    """Search by the incident's log line, which says more than its kind if that is a symptom."""
    if not subject.incident or subject.kind not in _SYMPTOMS:
        return []
    incident = turn.backend.past_incident(subject.incident, turn.context)
    logs = incident.logs[:1] if incident else ()
    searches = (
        _sections_about(", ".join([log, *subject.services[:1]]), MAX_RESULTS, turn) for log in logs
    )
    return next(searches, [])


def _sections_about(words: str, limit: int, turn: Turn) -> list[RunbookSection]:
    """Return the named service's sections, or else general ones, but never another service's."""
    sections = turn.backend.runbook_sections(words, _MAX_SECTIONS, turn.context)
    terms = terms_in(words)
    titles = {*phrase(sections[0].place)} if sections else set()
    loose = [
        term for term in terms if term.is_distinctive and not titles.issuperset(phrase(term.text))
    ]
    may_name_one = any(
        not sections or term.kind in (TermKind.OTHER, TermKind.SERVICE) for term in loose
    )
    if not (may_name_one and _has_topic(terms) and turn.backend.has_runbooks()):
        return sections[:limit]
    names = _service_names(turn)
    named = [name.rpartition("/")[2] for name in names.named_in(words, plurals=False)]
    named += [term.text for term in terms if term.kind is TermKind.SERVICE]
    if not named:
        return sections[:limit]
    known = [name.rpartition("/")[2] for name in names.known]
    named += [phrase(name)[0] for name in named if name.endswith(("-service", "-svc"))]

    def fitting(candidates: list[RunbookSection]) -> list[RunbookSection]:
        return [
            section
            for section in candidates
            if not is_for_other_service(section.file, section.heading, named, known)
        ][:limit]

    naming = {word for name in named for word in phrase(name)}
    rest = [term for term in terms if not naming.issuperset(phrase(term.text))]
    topics = {term.name for term in rest if term.kind is TermKind.THING}
    return fitting(sections) or fitting(
        [
            section
            for section in _sections_for_terms(rest, turn)
            if not is_narrower_than_symptom(section.heading, topics)
        ]
    )


def _nearest_search(words: str, turn: Turn) -> tuple[str, str] | None:
    """Return a search with one word fewer that has a match, and where that match is."""
    terms = [term for term in terms_in(words) if term.is_distinctive]
    for left_out in sorted(terms, key=lambda term: term.kind is not TermKind.OTHER)[
        :_MAX_SHORTER_SEARCHES
    ]:
        rest = [term for term in terms if term is not left_out]
        if sections := _sections_for_terms(rest, turn):
            return " ".join(term.text for term in rest), sections[0].place
    return None


def _has_topic(terms: list[SearchTerm]) -> bool:
    return any(term.kind is TermKind.THING for term in terms)


def _sections_for_terms(terms: list[SearchTerm], turn: Turn) -> list[RunbookSection]:
    if not _has_topic(terms):  # "restart" alone fits every service's runbook
        return []
    return turn.backend.runbook_sections(_join_terms(terms), _MAX_SECTIONS, turn.context)


def _service_names(turn: Turn) -> ServiceNames:
    """Return the known services, or none if no source is set or none answers in time."""
    context = replace(turn.context, gaps=[])
    share = _MAX_LISTING_SECONDS / max(context.deadline.remaining, 2 * _MAX_LISTING_SECONDS)
    with suppress(OpsagentError), context.sooner(share) as hurried:
        return turn.backend.locate("", Defaults(), hurried).names
    return ServiceNames((), {})


def _just_investigated(incident: PastIncident, turn: Turn) -> bool:
    """Tell whether this is the current incident, under its own id or that of an earlier run."""
    subject = turn.focus.subject
    if subject.start is None or subject.end is None:  # looked up by id, not investigated
        return False
    same_time = (
        subject.start <= incident.time <= subject.end and incident.service in subject.services
    )
    return incident.id == subject.incident or (same_time and incident.kind is subject.kind)


def _mentions_all(incident: PastIncident, terms: list[SearchTerm], kind: Kind | None) -> bool:
    texts = (incident.service, incident.summary, incident.cause, incident.fix, *incident.logs)
    text = f" {index_text(' '.join(filter(None, texts)))} "
    # A matching kind implies words such as "pool exhaustion", whatever the summary says.
    implied = (TermKind.THING, TermKind.ACTION) if kind and kind is incident.kind else ()
    return all(
        term.kind in implied or any(f" {' '.join(wording)} " in text for wording in term.wordings)
        for term in terms
    )


def _precedents(
    turn: Turn, services: tuple[str, ...], kind: Kind | None, own_id: str | None
) -> list[PastIncident]:
    """Return incidents with the same cause anywhere, or the same symptom in the same service."""
    candidates = turn.backend.past_incidents("", services, kind, _MAX_CANDIDATES, turn.context)
    others = (
        past for past in candidates if past.id != own_id and not _just_investigated(past, turn)
    )
    alike = (past for past in others if kind in (None, past.kind))
    anywhere = not services or kind not in _SYMPTOMS
    return [past for past in alike if anywhere or past.service in services][:MAX_RESULTS]
