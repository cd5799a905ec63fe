"""The investigator: runs an investigation, and answers questions about its report."""

from dataclasses import replace

from opsagent.conversation.roles.investigator.case import InvestigatorMemory
from opsagent.conversation.roles.investigator.reading import Topic, topic_of
from opsagent.conversation.turn import RoleReply, Turn
from opsagent.domain.answer import Outcome, Part, Role

_NO_REPORT = (
    "There is no report in this conversation yet. "
    'Ask me to investigate first, as in "why is checkout slow?".'
)


def play(turn: Turn) -> RoleReply:
    notes = turn.memory.noted(InvestigatorMemory) or InvestigatorMemory()
    if not (topic := topic_of(turn, case := notes.case)):
        from opsagent.conversation.roles.investigator.running import investigate

        return investigate(turn, notes)
    part = Part(role=Role.INVESTIGATOR, question=turn.question)
    if not case:
        return RoleReply(
            part.model_copy(update={"outcome": Outcome.ASKED_BACK, "text": _NO_REPORT})
        )
    from opsagent.conversation.roles.investigator.recalling import recalled

    reply = RoleReply(recalled(topic, part, case.report, case.names(turn)))
    if topic is Topic.OTHER and turn.voice:
        from opsagent.conversation.roles.investigator.with_model import explained

        reply = explained(turn, turn.voice, case, reply)
    return replace(reply, subject=case.subject, note=InvestigatorMemory(case=case))
