"""Answers "which runbooks do we have?"."""

from opsagent.conversation.roles.knowledge.quoting import NO_RUNBOOKS
from opsagent.conversation.router.cues import folded, named
from opsagent.conversation.turn import RoleReply, Turn
from opsagent.domain.answer import Outcome, Part, Role
from opsagent.util.text import one_line
from opsagent.util.units import counted, listed

_MAX_NAMED = 60


def is_asked_for(question: str) -> bool:
    return bool(named("all_runbooks").search(folded(question)))


def of_runbooks(turn: Turn) -> RoleReply:
    if names := [one_line(name) for name in turn.bench.runbook_files(turn.context)]:
        text = f"I have {counted(len(names), 'runbook')}: {listed(names, _MAX_NAMED)}."
    else:
        text = "I found no runbook." if turn.bench.has_runbooks() else NO_RUNBOOKS
    outcome = Outcome.ANSWERED if names else Outcome.NOT_COVERED
    return RoleReply(Part(role=Role.KNOWLEDGE, question=turn.question, outcome=outcome, text=text))
