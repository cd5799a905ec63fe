"""Gets one reply from a model server, handling retries, refused options and malformed replies."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from opsagent.errors import ModelDownError, ModelError
from opsagent.llm.chat import ChatReply, ChatRequest, Json, ToolCall
from opsagent.settings.schema import LlmSettings, Settings
from opsagent.util.concurrency import Deadline, backoff, parse_retry_after
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.llm.transport import RawResponse

_OPENAI_URL = "https://api.openai.com/v1"
_MAX_RETRIES, _RETRY_SECONDS, _MAX_WAIT_SECONDS = 2, 0.5, 10.0
_MAX_REPLY_LENGTH = 20_000
_MAX_OPENING_BRACES = 50  # tried as the start of a JSON object

_RESPONSE_FORMATS = ("json_schema", "json_object", "text")  # in order of preference
_FORMAT_ERROR_WORDS = ("response_format", "json", "schema", "grammar", "structured")
_TOO_LONG = re.compile(r"context.{0,20}(size|length|window)|too (long|many tokens)", re.IGNORECASE)
_NO_SUCH_MODEL = re.compile(r"model.{0,80}(not (be )?found|not exist|unknown)|invalid model", re.I)


@dataclass(frozen=True, slots=True)
class _ModelOptions:
    """The request options that one model accepts, learnt from its refusals."""

    format: str = _RESPONSE_FORMATS[0]
    token_cap: str = "max_tokens"
    temperature: bool = True
    tools: bool = True
    thinking_off: bool = False

    def body(self, request: ChatRequest, settings: LlmSettings) -> Json:
        """Return the request's fields other than the model and messages; only those needed."""
        body: Json = {}
        if request.tools and self.tools:
            body["tools"] = list(request.tools)
        if request.schema and self.format == "json_schema":
            schema = {"name": "answer", "strict": True, "schema": request.schema}
            body["response_format"] = {"type": self.format, "json_schema": schema}
        elif request.schema and self.format == "json_object":
            body["response_format"] = {"type": self.format}
        if settings.temperature is not None and self.temperature:
            body["temperature"] = settings.temperature
        if settings.max_tokens:
            body[self.token_cap] = settings.max_tokens
        if self.thinking_off:
            body["enable_thinking"] = False
        return body | settings.body

    def adapted(self, sent: Json, refusal: str) -> "_ModelOptions | None":
        """Return options that may avoid this refusal, or None if nothing is left to change."""
        refusal = refusal.lower()
        if "enable_thinking" in refusal and not self.thinking_off:
            return replace(self, thinking_off=True)
        if "temperature" in refusal and "temperature" in sent and self.temperature:
            return replace(self, temperature=False)
        if "max_tokens" in refusal and self.token_cap == "max_tokens" and self.token_cap in sent:
            return replace(self, token_cap="max_completion_tokens")
        if "tool" in refusal and "tools" in sent and self.tools:
            return replace(self, tools=False)
        about_format = any(word in refusal for word in _FORMAT_ERROR_WORDS)
        if about_format and "response_format" in sent and self.format != _RESPONSE_FORMATS[-1]:
            return replace(self, format=_RESPONSE_FORMATS[_RESPONSE_FORMATS.index(self.format) + 1])
        return None


class Client:
    """Sends chat requests to the configured server, and turns failures into clear errors."""

    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        self._settings, self._mask = settings, mask
        self.limits = settings.llm
        self._url = server_url(settings)
        self._name = f"The model server at {mask(self._url.partition('?')[0])}"
        self._options: dict[str, _ModelOptions] = {}

    def model_for(self, role: str) -> str:
        return self._settings.llm.models.get(role) or self._settings.model or ""

    def complete(self, request: ChatRequest, deadline: Deadline) -> ChatReply:
        model, retries = self.model_for(request.prompt.role), 0
        messages = [{"role": "system", "content": request.prompt.text}, *request.messages]
        while True:
            options = self._options.get(model, _ModelOptions())
            body = options.body(request, self._settings.llm)
            response = self._post(body | {"model": model, "messages": messages}, deadline)
            deadline.check()
            text = response.body.decode(errors="replace")
            if response.status == 200:
                return self._parse(response.body, "tools" in body)
            refused = response.status in (400, 422, 500, 501) and not _TOO_LONG.search(text)
            if refused and (adapted := options.adapted(body, text)):
                self._options[model] = adapted
            elif (wait := _retry_delay(response, retries)) < min(
                _MAX_WAIT_SECONDS, deadline.remaining
            ):
                retries += 1
                deadline.sleep(wait)
            else:
                raise self._error_for(response.status, text, model)

    def _post(self, body: Json, deadline: Deadline) -> "RawResponse":
        key = self._settings.openai_api_key
        if not (key or self._settings.openai_base_url):
            raise ModelDownError(
                "A model is named, but there is no key and no server.",
                "Set OPENAI_API_KEY, or OPENAI_BASE_URL for a local server.",
            )
        from opsagent.llm.transport import post

        headers = {name: value.get_secret_value() for name, value in self.limits.headers.items()}
        return post(self._url, key.get_secret_value() if key else "", headers, body, deadline)

    def _parse(self, body: bytes, tools_offered: bool) -> ChatReply:
        try:
            return read_reply(body, tools_offered)
        except ValueError:
            text = self._quote(body.decode(errors="replace"))
            raise ModelDownError(
                f"{self._name} sent no chat completion ({text}).",
                "Check OPENAI_BASE_URL; it usually ends in /v1.",
            ) from None

    def _error_for(self, status: int, text: str, model: str) -> ModelError:
        if not status:
            problem = f"{self._name} gave no answer: {self._quote(text)}."
            return ModelDownError(problem, "Check OPENAI_BASE_URL, and that the server is running.")
        problem = f"{self._name} answered {status} ({self._quote(text)})."
        if status in (401, 403):
            return ModelDownError(problem, "Check OPENAI_API_KEY.")
        if status == 404 or _NO_SUCH_MODEL.search(text):
            is_default = model == self._settings.model
            setting = "OPSAGENT_MODEL or --model" if is_default else "OPSAGENT_LLM_MODELS"
            fix = f"Check the name {model!r} in {setting}, and OPENAI_BASE_URL."
            return (ModelDownError if is_default else ModelError)(problem, fix)
        if _TOO_LONG.search(text):
            return ModelError(problem, "Set OPSAGENT_LLM_CONTEXT_TOKENS below its context size.")
        if status == 429 or status >= 500:
            return ModelDownError(problem, "It is rate-limited or failing; try again later.")
        return ModelError(problem, "Check OPENAI_BASE_URL and OPSAGENT_LLM_BODY.")

    def _quote(self, text: str) -> str:
        return "an HTML page" if text.lstrip().startswith("<") else one_line(self._mask(text), 200)


def server_url(settings: Settings) -> str:
    return settings.openai_base_url or _OPENAI_URL


def read_reply(body: bytes, tools_offered: bool) -> ChatReply:
    """Parse a chat completion as servers really send it. Raise ValueError if it is not one."""
    try:
        payload = json.loads(body.decode(errors="replace"))
        message, usage = payload["choices"][0]["message"], payload.get("usage") or {}
        text = _without_thinking(_text_of(message.get("content")))
        calls = [
            call.get("function", call) | {"id": call.get("id")}
            for call in message.get("tool_calls") or ()
        ]
        if tools_offered and not calls:
            named = (value for value in json_objects(text) if "name" in value)
            calls = [call for call in named if call.keys() & {"arguments", "parameters"}]
            text = "" if calls else text
        return ChatReply(
            text,
            tuple(_tool_call(number, call) for number, call in enumerate(calls)),
            str(message.get("reasoning_content") or ""),
            _token_count(usage.get("prompt_tokens")),
            _token_count(usage.get("completion_tokens")),
        )
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError("not a chat completion") from error


def json_objects(text: str) -> Iterator[Json]:
    """Yield each outermost JSON object in `text`, ignoring any fences or prose around it."""
    decoder, after = json.JSONDecoder(strict=False), 0
    for opening in islice(re.finditer(r"\{", text), _MAX_OPENING_BRACES):
        if opening.start() >= after:
            try:
                value, after = decoder.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                continue
            yield value


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content)
    return content if isinstance(content, str) else json.dumps(content) if content else ""


def _without_thinking(text: str) -> str:
    # The opening tag is often in the server's prompt template, and so missing from the reply.
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    return _encodable(answer.strip()[:_MAX_REPLY_LENGTH])


def _tool_call(number: int, call: Json) -> ToolCall:
    arguments = call.get("arguments", call.get("parameters")) or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    texts = (call.get("id") or f"call_{number}", str(call.get("name"))[:64], arguments)
    return ToolCall(*(_encodable(str(text)[:_MAX_REPLY_LENGTH]) for text in texts))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _token_count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0


def _retry_delay(response: "RawResponse", retries: int) -> float:
    """Return the seconds to wait before a retry, or infinity if there should be none."""
    if retries >= _MAX_RETRIES or not (response.status == 429 or response.status >= 500):
        return float("inf")
    return backoff(retries, _RETRY_SECONDS, parse_retry_after(response.retry_after))
