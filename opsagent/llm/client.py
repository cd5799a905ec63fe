"""Gets one reply out of a server: adapts to its refusals, retries briefly, and explains failure."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from opsagent.errors import ModelDownError, ModelError
from opsagent.llm.chat import ChatReply, ChatRequest, Json
from opsagent.llm.dialect import ModelOptions
from opsagent.llm.replies import read_reply
from opsagent.settings.schema import Settings
from opsagent.util.concurrency import Deadline, asked_wait, backoff
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.llm.transport import RawResponse

_OPENAI = "https://api.openai.com/v1"
_RETRIES, _RETRY_SECONDS, _MAX_WAIT_SECONDS = 2, 0.5, 10.0
_TOO_LONG = re.compile(r"context.{0,20}(size|length|window)|too (long|many tokens)", re.IGNORECASE)
_NO_SUCH_MODEL = re.compile(r"model.{0,80}(not (be )?found|not exist|unknown)|invalid model", re.I)


def server_url(settings: Settings) -> str:
    return settings.openai_base_url or _OPENAI


class Client:
    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        self._settings, self._mask = settings, mask
        self.limits = settings.llm
        self._url = server_url(settings)
        self._name = f"The model server at {mask(self._url.partition('?')[0])}"
        self._dialects: dict[str, ModelOptions] = {}

    def model_for(self, role: str) -> str:
        return self._settings.llm.models.get(role) or self._settings.model or ""

    def complete(self, question: ChatRequest, deadline: Deadline) -> ChatReply:
        model, retries = self.model_for(question.prompt.role), 0
        messages = [{"role": "system", "content": question.prompt.text}, *question.messages]
        while True:
            dialect = self._dialects.get(model, ModelOptions())
            body = dialect.body(question, self._settings.llm)
            answer = self._post(body | {"model": model, "messages": messages}, deadline)
            deadline.check()
            said = answer.body.decode(errors="replace")
            if answer.status == 200:
                return self._read(answer.body, "tools" in body)
            refused = answer.status in (400, 422, 500, 501) and not _TOO_LONG.search(said)
            if refused and (adapted := dialect.adapted(body, said)):
                self._dialects[model] = adapted
            elif (wait := _patience(answer, retries)) < min(_MAX_WAIT_SECONDS, deadline.remaining):
                retries += 1
                deadline.sleep(wait)
            else:
                raise self._failure(answer.status, said, model)

    def _post(self, request: Json, deadline: Deadline) -> "RawResponse":
        key = self._settings.openai_api_key
        if not (key or self._settings.openai_base_url):
            raise ModelDownError(
                "A model is named, but there is no key and no server.",
                "Set OPENAI_API_KEY, or OPENAI_BASE_URL for a local server.",
            )
        from opsagent.llm.transport import post

        headers = {name: v.get_secret_value() for name, v in self._settings.llm.headers.items()}
        return post(self._url, key.get_secret_value() if key else "", headers, request, deadline)

    def _read(self, body: bytes, tools_offered: bool) -> ChatReply:
        try:
            return read_reply(body, tools_offered)
        except ValueError:
            said = self._quote(body.decode(errors="replace"))
            raise ModelDownError(
                f"{self._name} sent no chat completion ({said}).",
                "Check OPENAI_BASE_URL; it usually ends in /v1.",
            ) from None

    def _failure(self, status: int, said: str, model: str) -> ModelError:
        if not status:
            problem = f"{self._name} gave no answer: {self._quote(said)}."
            return ModelDownError(problem, "Check OPENAI_BASE_URL, and that the server is running.")
        problem = f"{self._name} answered {status} ({self._quote(said)})."
        if status in (401, 403):
            return ModelDownError(problem, "Check OPENAI_API_KEY.")
        if status == 404 or _NO_SUCH_MODEL.search(said):
            own = model == self._settings.model
            setting = "OPSAGENT_MODEL or --model" if own else "OPSAGENT_LLM_MODELS"
            fix = f"Check the name {model!r} in {setting}, and OPENAI_BASE_URL."
            return (ModelDownError if own else ModelError)(problem, fix)
        if _TOO_LONG.search(said):
            return ModelError(problem, "Set OPSAGENT_LLM_CONTEXT_TOKENS below its context size.")
        if status == 429 or status >= 500:
            return ModelDownError(problem, "It is rate-limited or unwell; try again later.")
        return ModelError(problem, "Check OPENAI_BASE_URL and OPSAGENT_LLM_BODY.")

    def _quote(self, text: str) -> str:
        return "an HTML page" if text.lstrip().startswith("<") else one_line(self._mask(text), 200)


def _patience(answer: "RawResponse", retries: int) -> float:
    """How long to wait before trying again."""
    if retries >= _RETRIES or not (answer.status == 429 or answer.status >= 500):
        return float("inf")
    return backoff(retries, _RETRY_SECONDS, asked_wait(answer.retry_after))
