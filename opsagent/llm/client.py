"""Gets one reply from a model server: retries, refused options and malformed replies."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from opsagent.errors import ModelDownError, ModelError
from opsagent.llm.chat import ChatReply, ChatRequest, Json, ToolCall
from opsagent.settings.schema import LlmSettings, Settings
from opsagent.util.concurrency import Deadline, asked_wait, backoff
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.llm.transport import RawResponse

_FORMATS = ("json_schema", "json_object", "text")
_ABOUT_THE_FORMAT = ("response_format", "json", "schema", "grammar", "structured")

_MAX_CHARACTERS = 20_000
_MAX_OPENINGS = 50

_OPENAI = "https://api.openai.com/v1"
_RETRIES, _RETRY_SECONDS, _MAX_WAIT_SECONDS = 2, 0.5, 10.0
_TOO_LONG = re.compile(r"context.{0,20}(size|length|window)|too (long|many tokens)", re.IGNORECASE)
_NO_SUCH_MODEL = re.compile(r"model.{0,80}(not (be )?found|not exist|unknown)|invalid model", re.I)


@dataclass(frozen=True, slots=True)
class ModelOptions:
    format: str = _FORMATS[0]
    token_cap: str = "max_tokens"
    temperature: bool = True
    tools: bool = True
    thinking_off: bool = False

    def body(self, question: ChatRequest, settings: LlmSettings) -> Json:
        """The fields beside the model and the messages. None is sent unless it is needed."""
        body: Json = {}
        if question.tools and self.tools:
            body["tools"] = list(question.tools)
        if question.schema and self.format == "json_schema":
            schema = {"name": "answer", "strict": True, "schema": question.schema}
            body["response_format"] = {"type": self.format, "json_schema": schema}
        elif question.schema and self.format == "json_object":
            body["response_format"] = {"type": self.format}
        if settings.temperature is not None and self.temperature:
            body["temperature"] = settings.temperature
        if settings.max_tokens:
            body[self.token_cap] = settings.max_tokens
        if self.thinking_off:
            body["enable_thinking"] = False
        return body | settings.body

    def adapted(self, sent: Json, complaint: str) -> "ModelOptions | None":
        """One that may get past this refusal; None where nothing is left to change."""
        complaint = complaint.lower()
        if "enable_thinking" in complaint and not self.thinking_off:
            return replace(self, thinking_off=True)
        if "temperature" in complaint and "temperature" in sent and self.temperature:
            return replace(self, temperature=False)
        if "max_tokens" in complaint and self.token_cap == "max_tokens" and self.token_cap in sent:
            return replace(self, token_cap="max_completion_tokens")
        if "tool" in complaint and "tools" in sent and self.tools:
            return replace(self, tools=False)
        about_the_format = any(word in complaint for word in _ABOUT_THE_FORMAT)
        if about_the_format and "response_format" in sent and self.format != _FORMATS[-1]:
            return replace(self, format=_FORMATS[_FORMATS.index(self.format) + 1])
        return None


def read_reply(body: bytes, tools_offered: bool) -> ChatReply:
    """Raises ValueError where it is no chat completion."""
    try:
        payload = json.loads(body.decode(errors="replace"))
        message, usage = payload["choices"][0]["message"], payload.get("usage") or {}
        text = _without_thinking(_text_of(message.get("content")))
        calls = [
            call.get("function", call) | {"id": call.get("id")}
            for call in message.get("tool_calls") or ()
        ]
        if tools_offered and not calls:
            calls = [
                o
                for o in json_objects(text)
                if "name" in o and o.keys() & {"arguments", "parameters"}
            ]
            text = "" if calls else text
        return ChatReply(
            text,
            tuple(_tool_call(number, call) for number, call in enumerate(calls)),
            str(message.get("reasoning_content") or ""),
            _count(usage.get("prompt_tokens")),
            _count(usage.get("completion_tokens")),
        )
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError("not a chat completion") from error


def json_objects(text: str) -> Iterator[Json]:
    """Each outermost object in the text, whatever fences or prose surround it."""
    decoder, after = json.JSONDecoder(strict=False), 0
    for opening in islice(re.finditer(r"\{", text), _MAX_OPENINGS):
        if opening.start() >= after:
            try:
                found, after = decoder.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                continue
            yield found


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content)
    return content if isinstance(content, str) else json.dumps(content) if content else ""


def _without_thinking(text: str) -> str:
    # The opening tag is often part of the prompt's template, and so absent here.
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    return _encodable(answer.strip()[:_MAX_CHARACTERS])


def _tool_call(number: int, call: Json) -> ToolCall:
    arguments = call.get("arguments", call.get("parameters")) or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    texts = (call.get("id") or f"call_{number}", str(call.get("name"))[:64], arguments)
    return ToolCall(*(_encodable(str(text)[:_MAX_CHARACTERS]) for text in texts))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0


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
