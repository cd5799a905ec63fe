"""Gets one reply from a model server, and learns from what the server refuses."""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from opsagent.errors import ModelDownError, ModelError, PromptTooLongError
from opsagent.llm.chat import ChatReply, ChatRequest, Json, ToolCall, estimated_tokens
from opsagent.llm.workarounds import Workaround, apply_workarounds, next_workaround, without_tools
from opsagent.settings.schema import MIN_CONTEXT_TOKENS, Settings
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.llm.transport import RawResponse

# The part of the context that is kept for the answer, and for asking again after an invalid one.
ANSWER_TOKENS, REPAIR_TOKENS = 700, 300

_OPENAI_URL = "https://api.openai.com/v1"
_MAX_REPLY_LENGTH = 20_000
_MAX_OPENING_BRACES = 50  # tried as the start of a JSON object
_OLLAMA_CONTEXT_TOKENS = 4096

_REFUSALS = (400, 413, 422, 500, 501)
_TOO_LONG = re.compile(
    r"context.{0,20}(size|length|window)|too (long|many tokens)|request.{0,20}too.large"
    r"|(input|prompt) (length|token count)|token limit",
    re.IGNORECASE,
)
_STATED_LIMIT = re.compile(
    r"(\d{4,8}) maximum|(?:maximum|limit|context (?:size|length|window)|\[1,)[^\d.]{0,30}(\d{4,8})",
    re.IGNORECASE,
)
_NO_SUCH_MODEL = re.compile(r"model.{0,80}(not (be )?found|not exist|unknown)|invalid model", re.I)

# By server and models. It outlives a client, since each run of `serve` or `chat` makes its own.
LEARNT_CONTEXT_TOKENS: dict[tuple[str, ...], int] = {}
_LEARNING = threading.Lock()


class Client:
    """Sends chat requests to the configured server, and turns failures into clear errors."""

    def __init__(self, settings: Settings, mask: Callable[[str], str]) -> None:
        self._settings, self._mask = settings, mask
        self.limits = settings.llm
        self._url = server_url(settings)
        self._name = f"The model server at {mask(self._url.partition('?')[0])}"
        self._key = (self._url, self.model_for(""), *sorted(self.limits.models.values()))
        self._workarounds: defaultdict[str, set[Workaround]] = defaultdict(set)  # by model

    @property
    def context_tokens(self) -> int:
        """The setting, or less once the server has shown that its context is smaller."""
        most = self.limits.context_tokens
        return min(most, LEARNT_CONTEXT_TOKENS.get(self._key, most))

    def model_for(self, role: str) -> str:
        return self.limits.models.get(role) or self._settings.model or ""

    def refuses_tools(self, role: str) -> bool:
        return without_tools in self._workarounds[self.model_for(role)]

    def complete(self, request: ChatRequest, deadline: Deadline) -> ChatReply:
        model = self.model_for(request.prompt.role)
        body, chosen = self._body(request, model), self._workarounds[model].copy()
        while True:
            sent = apply_workarounds(body, chosen)
            response = self._post(sent, deadline)
            deadline.check()
            if response.status == 200:
                break
            text, refused = response.body.decode(errors="replace"), response.status in _REFUSALS
            if refused and _TOO_LONG.search(text):
                stated = _STATED_LIMIT.search(text)
                problem = f"{self._name} answered {response.status} ({self._quote(text)})."
                raise self._shrink(request, int(stated[1] or stated[2]) if stated else 0, problem)
            if not (refused and (workaround := next_workaround(body, chosen, text))):
                raise self._error_for(response.status, text, model)
            chosen.add(workaround)
        self._workarounds[model].update(chosen)  # only now is it known that they help
        reply = self._parse(response.body, "tools" in sent)
        if _was_cut(sent, reply):
            problem = f"{self._name} read only {reply.prompt_tokens:,} tokens of the prompt."
            raise self._shrink(request, max(reply.prompt_tokens, _OLLAMA_CONTEXT_TOKENS), problem)
        return reply

    def _body(self, request: ChatRequest, model: str) -> Json:
        schema = {"name": "answer", "strict": True, "schema": request.schema}
        optional = {
            "tools": list(request.tools) or None,
            "response_format": request.schema and {"type": "json_schema", "json_schema": schema},
            "temperature": self.limits.temperature,
            "max_tokens": self.limits.max_tokens,
        }
        messages = [{"role": "system", "content": request.prompt.text}, *request.messages]
        return _without_nulls(optional) | self.limits.body | {"model": model, "messages": messages}

    def _shrink(self, request: ChatRequest, stated: int, problem: str) -> ModelError:
        """Lower the context until the refused request no longer fits, and return the error."""
        needed = request.tokens + ANSWER_TOKENS + REPAIR_TOKENS
        # A stated limit that the request seems to fit shows that its tokens were underestimated.
        tokens = max(stated if 0 < stated < needed else needed // 2, MIN_CONTEXT_TOKENS)
        if tokens >= needed:
            return ModelError(problem, "Use a model or a server with a larger context.")
        with _LEARNING:
            LEARNT_CONTEXT_TOKENS[self._key] = min(tokens, self.context_tokens)
        return PromptTooLongError(
            problem, "Set OPSAGENT_LLM_CONTEXT_TOKENS below its context size."
        )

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
        if status == 429 or status >= 500:
            return ModelDownError(problem, "It is rate-limited or failing; try again later.")
        return ModelError(problem, "Check OPENAI_BASE_URL and OPSAGENT_LLM_BODY.")

    def _quote(self, text: str) -> str:
        return "an HTML page" if text.lstrip().startswith("<") else one_line(self._mask(text), 200)


def server_url(settings: Settings) -> str:
    return settings.openai_base_url or _OPENAI_URL


def _was_cut(sent: Json, reply: ChatReply) -> bool:
    """Tell whether the server dropped much of the prompt without a word, as Ollama does."""
    # No tokeniser halves the estimate, and a count below any context's size says nothing.
    texts = (turn["content"] for turn in sent["messages"] if turn["role"] != "assistant")
    return MIN_CONTEXT_TOKENS <= reply.prompt_tokens < estimated_tokens(*texts) // 2


def read_reply(body: bytes, tools_offered: bool) -> ChatReply:
    """Parse a chat completion as servers really send it. Raise ValueError if it is not one."""
    try:
        # An escaped half of a surrogate pair could be neither sent back nor written to a log.
        whole = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
        payload = json.loads(whole.encode(errors="replace"))
        message, usage = payload["choices"][0]["message"], payload.get("usage") or {}
        original = _without_nulls(message) | {"content": message.get("content")}
        text = _without_thinking(_text_of(original["content"]))
        calls = original.pop("tool_calls", None) or []
        if tools_offered and not calls:
            named = (value for value in json_objects(text) if "name" in value)
            calls = [call for call in named if call.keys() & {"arguments", "parameters"}]
            if calls:
                text = original["content"] = ""
        return ChatReply(
            text,
            tuple(_tool_call(number, call) for number, call in enumerate(calls)),
            original,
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
    return answer.strip()[:_MAX_REPLY_LENGTH]


def _tool_call(number: int, call: Json) -> ToolCall:
    function = call.get("function", call)
    arguments = function.get("arguments", function.get("parameters")) or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    # Mistral takes only ids of nine letters and digits.
    texts = (call.get("id") or f"call{number:05}", str(function.get("name"))[:64], arguments)
    id_, name, arguments = (_encodable(str(text)[:_MAX_REPLY_LENGTH]) for text in texts)
    return ToolCall(id_, name, arguments, _without_nulls(call) if "function" in call else {})


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _token_count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0
