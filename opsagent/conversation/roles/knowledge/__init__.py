"""Answers from runbooks and past incidents, and says so where they hold no answer."""

from dataclasses import replace

from opsagent.conversation.focus import CurrentSubject
from opsagent.conversation.roles.knowledge import listing, quoting
from opsagent.conversation.roles.knowledge.looking import SearchResults, look_up, subject_of
from opsagent.conversation.roles.knowledge.wish import KnowledgeMemory, read_search_request
from opsagent.conversation.turn import RoleReply, Turn
from opsagent.domain.answer import Outcome, Part, Role


def play(turn: Turn) -> RoleReply:
    if listing.is_asked_for(turn.question):
        return listing.of_runbooks(turn)
    if (focus := turn.focus).trouble.kind:
        turn = replace(turn, focus=focus.model_copy(update={"subject": focus.trouble}))
    wish = read_search_request(turn)
    found = look_up(wish, turn)
    part = Part(
        role=Role.KNOWLEDGE,
        question=turn.question,
        outcome=Outcome.ANSWERED if found.sections or found.incidents else Outcome.NOT_COVERED,
        text=turn.context.mask(quoting.text(wish, found, turn)),
        citations=quoting.citations_of(found.sections[:1], found.incidents),
    )
    handoff = None
    if turn.voice and not (wish.ids and not found.incidents):
        from opsagent.conversation.roles.knowledge.consulting import consulted

        part, handoff = consulted(turn, turn.voice, found, part)
    subject = _subject(found, turn.focus.subject) if wish.ids else None
    note = KnowledgeMemory(
        words="" if wish.ids or wish.about_subject else found.words,  # else the subject says it
        history=(wish.history or bool(wish.ids)) and not wish.runbooks,
        incidents=tuple(one.id for one in part.citations if one.id),
        subject=subject or turn.focus.subject,
    )
    return RoleReply(part, handoff, note, subject)


def _subject(found: SearchResults, current: CurrentSubject) -> CurrentSubject | None:
    """An incident that is asked for by its id is what "it" means next."""
    if len(found.incidents) != 1 or (incident := found.incidents[0]).id == current.incident:
        return None
    return subject_of(incident)
