"""What a question wants looked up, with what "it" and "and for …?" leave out filled in."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from opsagent.analysis.service_names import fold
from opsagent.conversation.focus import CurrentSubject
from opsagent.conversation.turn import Turn
from opsagent.domain.diagnosis import Kind
from opsagent.domain.model import Model
from opsagent.errors import UsageError
from opsagent.runbooks.terms import SearchTerm, TermKind, ideas_in, topics_of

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
