"""Starts a conversation, or takes a named one up again."""

from collections.abc import Callable
from functools import partial

from opsagent import app
from opsagent.conversation.conversation import Conversation, Voices
from opsagent.runs import past
from opsagent.runs.desk import Runtime, ShowReading, unseen
from opsagent.runs.traced import traced
from opsagent.runs.workbench import RuntimeBackend
from opsagent.timeparse.parse import TimeFlags


def converse(
    desk: Runtime,
    name: str | None,
    times: TimeFlags,
    warn: Callable[[str], None],
    showing: ShowReading = unseen,
    *,
    chat: bool = False,
) -> Conversation:
    engage = _engagement(desk) if desk.settings.model else None
    bench = RuntimeBackend(desk, times, showing, chat=chat)
    return Conversation(
        bench, past.memory_store(desk, name, warn), engage, watch=partial(traced, desk)
    )


def _engagement(desk: Runtime) -> Callable[[], Voices]:
    from opsagent.agents.skills import Skills
    from opsagent.conversation.state import RoleModel
    from opsagent.llm.client import Client
    from opsagent.llm.session import Session

    client = Client(desk.settings, desk.mask)
    skills = Skills(app.skill_folders(desk.settings, desk.roster), desk.mask)

    def engage() -> Voices:
        session = Session(client, desk.mask)
        return lambda role, memory, context: RoleModel(str(role), memory, session, skills, context)

    return engage
