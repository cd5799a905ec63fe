"""Lets a model put reception's reply into the user's language. It can change nothing."""

import re
from dataclasses import replace

from pydantic import BaseModel

from opsagent.conversation.roles.reception import lobby
from opsagent.conversation.turn import Handoff, ModelHandoff, RoleReply, Turn
from opsagent.conversation.voice import RoleModel, RoleTool
from opsagent.domain.answer import Outcome, Role
from opsagent.util.text import one_line, printable

_MAX_CHARACTERS = 900
_FIGURE_OR_NAME = re.compile(r"(?ai)\d+|[a-z][\w-]*[-_](?:service|svc)|https?://")
# Reception has measured nothing, changed nothing and called nobody.
_CLAIM = re.compile(
    r"\bI(?:['’]ve| have)? (?:set|changed|switched|paged|notified|checked)\b|\bis now\b"
    r"|\b(?:looks?|seems?) (?:healthy|fine|normal)\b"
    r"|已经?(?:为你|为您|帮你)?[将把改设切通]|一切正常",
    re.IGNORECASE,
)


class Wording(ModelHandoff):
    text: str = ""


class NoArguments(BaseModel):
    pass


def worded(turn: Turn, voice: RoleModel, draft: RoleReply, may_hand_off: bool) -> RoleReply:
    seen = [draft.part.text]

    def tool(name: str, description: str, listing: str) -> RoleTool:
        def run(_: NoArguments) -> list[str]:
            seen.append(turn.context.mask(lobby.LISTINGS[listing](turn)))
            return seen[-1:]

        return RoleTool(name, description, NoArguments, run)

    tools = [
        tool("list_connections", "The sources, runbooks and model in use.", "connected"),
        tool("list_service_names", "The names of the services that exist.", "services"),
    ]
    if not (reply := voice.consult(turn.question, f"Draft: {draft.part.text}", Wording, tools)):
        return draft
    working = (Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR)
    if may_hand_off and reply.handoff and reply.handoff.to in working:
        handoff = Handoff(to=reply.handoff.to, question=one_line(turn.question, 500))
        return replace(lobby.said(turn, "", Outcome.HANDED_OFF), handoff=handoff)
    text = turn.context.mask(printable(reply.text)).strip()
    if not _holds(text, "\n".join(seen), draft.part.outcome is Outcome.ASKED_BACK):
        return draft
    return replace(draft, part=draft.part.model_copy(update={"text": text, "by_model": True}))


def _holds(text: str, seen: str, must_ask: bool) -> bool:
    if not text or len(text) > _MAX_CHARACTERS or _CLAIM.search(text):
        return False
    if must_ask and len(re.findall("[?？]", text)) != 1:
        return False
    return set(_FIGURE_OR_NAME.findall(text)) <= set(_FIGURE_OR_NAME.findall(seen))
