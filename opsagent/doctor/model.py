"""Asks the model for one word, through the client that an investigation uses."""

from collections.abc import Callable

from opsagent.domain.checks import Check, Status, Subject
from opsagent.domain.events import Context
from opsagent.errors import ModelError
from opsagent.llm.chat import ChatRequest, Prompt, user
from opsagent.llm.client import Client
from opsagent.llm.session import Session
from opsagent.settings.schema import Settings
from opsagent.util.concurrency import Deadline
from opsagent.util.units import duration

_QUESTION = ChatRequest(Prompt("doctor", "Reply with the one word: ok", "1"), [user("Ready?")])


def check_model(settings: Settings, mask: Callable[[str], str]) -> Check:
    if not settings.model:
        return Check(
            Subject.MODEL,
            Status.NOTE,
            "No model is used, so rules plan and sum up.",
            "To go deeper, set OPSAGENT_MODEL, with OPENAI_API_KEY or OPENAI_BASE_URL.",
        )
    context = Context("doctor", Deadline(settings.timeout), mask=mask)
    try:
        reply = Session(Client(settings, mask), mask).ask(_QUESTION, context, last=True)
    except ModelError as error:
        return Check.of_error(Subject.MODEL, error)
    if not reply.text.strip():
        return Check(
            Subject.MODEL,
            Status.FAULT,
            f"{settings.model} answered with no text.",
            "If it spent its tokens on thinking, raise OPSAGENT_LLM_MAX_TOKENS.",
        )
    text = f"{settings.model} answered in {duration(context.deadline.elapsed)}."
    others = sorted(set(settings.llm.models.values()) - {settings.model})
    details = (f"Not asked: {', '.join(others)} (llm.models)",) if others else ()
    return Check(Subject.MODEL, Status.OK, text, details=details)
