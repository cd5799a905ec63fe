"""One run's use of the model: its budget, its typed answers and its tool calls."""

import json
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from opsagent.domain.events import Context, Failure, ModelAsked, ModelCalled, ToolBegun, ToolCalled
from opsagent.domain.evidence import Gap
from opsagent.errors import (
    ModelDownError,
    ModelError,
    OpsagentError,
    OutOfTimeError,
    PromptTooLongError,
    ToolRefusedError,
)
from opsagent.llm.chat import (
    ChatReply,
    ChatRequest,
    Json,
    ToolCall,
    describe_invalid,
    estimated_tokens,
    user_message,
)
from opsagent.llm.client import ANSWER_TOKENS, REPAIR_TOKENS, Client, json_objects
from opsagent.masking import map_strings
from opsagent.util.concurrency import Deadline, run_with_deadline, use_trace_context
from opsagent.util.text import one_line
from opsagent.util.units import duration

NO_TOOLS_FIX = "Use a model that has them, or set OPSAGENT_LLM_TOOL_CALLS=0 to do without."

_SCHEMA_KEYS = ("type", "properties", "items", "required", "anyOf", "enum", "maxItems")
_QUERY_FIELDS = ("promql",)
# A retry adds the start of the invalid reply, and what is wrong with it, to the prompt.
_MAX_QUOTED_BYTES = 450

_Model = TypeVar("_Model", bound=BaseModel)
_Result = TypeVar("_Result")


class Session:
    """Calls the model within the run's budget of calls, tokens and time, and logs each call."""

    def __init__(self, client: Client, mask: Callable[[str], str]) -> None:
        self.limits, self.mask = client.limits, mask
        self.name = client.model_for("")
        self._client = client
        self._calls = self._tokens = 0
        self._down: ModelDownError | None = None
        self._lock = threading.Lock()

    @property
    def max_prompt_tokens(self) -> int:
        """The most tokens that a prompt may use. It shrinks when the server refuses a long one."""
        return self._client.context_tokens - ANSWER_TOKENS - REPAIR_TOKENS

    def fitting(self, attempt: Callable[[], _Result]) -> _Result:
        """Run `attempt`, which builds requests and sends them, again whenever the limit shrinks."""
        while True:
            room = self.max_prompt_tokens
            try:
                return attempt()
            except PromptTooLongError:
                if self.max_prompt_tokens >= room:
                    raise

    def tool_gaps(self, role: str) -> tuple[Gap, ...]:
        """Return a gap if the role's model had to be asked without its tools."""
        if not self._client.refuses_tools(role):
            return ()
        text = f"The server refuses tools for {self._client.model_for(role)}, so the model cannot"
        return (Gap(text=f"{text} look anything up. {NO_TOOLS_FIX}", model_failed=True),)

    def ask(self, request: ChatRequest, context: Context, *, last: bool = False) -> ChatReply:
        """Send one request. Unless it is the run's `last`, keep enough budget for that one."""
        self._reserve_budget(request, last)
        role = request.prompt.role
        context.emit(asked := ModelAsked(context.task_id, role, self._client.model_for(role)))
        deadline = Deadline(min(context.deadline.remaining, self.limits.timeout or math.inf))
        reply, error, failure = ChatReply(""), None, None
        try:
            with context.deadline.aborting(deadline.cancel):
                reply = run_with_deadline(
                    deadline, partial(self._client.complete, request, deadline)
                )
        except (OutOfTimeError, ModelError) as cause:
            error = cause if isinstance(cause, ModelError) else self._timed_out(deadline, context)
            failure = Failure.of(cause, context.error_text(error))
        if isinstance(error, ModelDownError):
            self._down = error  # later calls fail at once instead of waiting
        with self._lock:
            if isinstance(error, PromptTooLongError):  # the shorter request takes its place
                self._calls -= 1
                self._tokens -= request.tokens
            else:
                self._tokens += reply.completion_tokens or estimated_tokens(reply.as_message())
                self._tokens += max(0, reply.prompt_tokens - request.tokens)
        context.emit(self._call_event(request, reply, failure, deadline.elapsed, asked))
        if error:
            raise error
        return reply

    def answer(
        self,
        request: ChatRequest,
        shape: type[_Model],
        context: Context,
        *,
        given: ChatReply | None = None,
        last: bool = False,
    ) -> _Model:
        """Return the reply as a validated `shape`, masked. An invalid reply gets one retry."""
        request = replace(request, tools=(), schema=_json_schema(shape, strict=True))
        reply = given or self.ask(request, context, last=last)
        try:
            return _parse_answer(reply.text, shape, self.mask)
        except ValueError as error:
            quoted = reply.text.encode()[:_MAX_QUOTED_BYTES].decode(errors="ignore") or "(nothing)"
            retry = user_message(f"That is unusable ({error}). Reply with only the JSON object.")
            messages = [*request.messages, {"role": "assistant", "content": quoted}, retry]
        reply = self.ask(replace(request, messages=messages), context, last=last)
        try:
            return _parse_answer(reply.text, shape, self.mask)
        except ValueError as error:
            raise ModelError(f"Its answer was unusable, twice ({error}).") from None

    def _reserve_budget(self, request: ChatRequest, last: bool) -> None:
        limits, spare = self.limits, int(not last)
        if self._down:
            raise self._down
        if request.tokens > self.max_prompt_tokens + REPAIR_TOKENS:
            raise PromptTooLongError(
                f"The prompt does not fit in {self._client.context_tokens:,} tokens.",
                "Raise OPSAGENT_LLM_CONTEXT_TOKENS, and the server's own context size.",
            )
        with self._lock:
            if self._calls + 1 + spare > limits.calls:
                raise ModelError("The run's model calls are used up.", "Raise OPSAGENT_LLM_CALLS.")
            reserved = spare * min(self._client.context_tokens, limits.tokens // 4)
            if self._tokens + request.tokens + reserved > limits.tokens:
                raise ModelError("The run's tokens are used up.", "Raise OPSAGENT_LLM_TOKENS.")
            self._calls += 1
            self._tokens += request.tokens

    def _timed_out(self, deadline: Deadline, context: Context) -> ModelError:
        problem = f"No answer came within {duration(deadline.seconds)}."
        if context.deadline.remaining:
            return ModelDownError(problem, "Raise OPSAGENT_LLM_TIMEOUT and --timeout.")
        # If the task spent most of its time elsewhere, the server may well be fine.
        had_its_time = deadline.seconds > context.deadline.seconds / 2
        return (ModelDownError if had_its_time else ModelError)(problem, "Raise --timeout.")

    def _call_event(
        self,
        request: ChatRequest,
        reply: ChatReply,
        failure: Failure | None,
        seconds: float,
        asked: ModelAsked,
    ) -> ModelCalled:
        prompt = request.prompt
        turns = [{"role": "system", "content": prompt.text}, *request.messages]
        said = replace(reply, original={}).as_message()
        return ModelCalled(
            task_id=asked.task_id,
            step=asked.step,
            role=prompt.role,
            model=asked.model,
            prompt_version=prompt.version,
            input=map_strings(turns, self.mask, with_keys=False),
            output=None if failure else map_strings(said, self.mask, with_keys=False),
            error=failure.text if failure else None,
            failure=failure,
            seconds=round(seconds, 3),
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
        )


class ToolSpec(Protocol):
    """The parts of a tool that a model is told about."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def arguments(self) -> type[BaseModel]: ...


_Tool = TypeVar("_Tool", bound=ToolSpec)


def tool_definition(tool: ToolSpec) -> Json:
    """Describe a tool in the format of OpenAI's API."""
    parameters = _json_schema(tool.arguments, strict=False)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def find_tool(name: str, tools: Sequence[_Tool]) -> _Tool:
    if not (tool := next((tool for tool in tools if tool.name == name), None)):
        names = ", ".join(tool.name for tool in tools)
        raise ToolRefusedError("There is no such tool.", f"Yours are: {names}.")
    return tool


def validate_arguments(tool: ToolSpec, given: Json) -> BaseModel:
    """Validate a call's arguments, treating null and empty ones as not given."""
    try:
        filled = {name: value for name, value in given.items() if value not in (None, "")}
        return tool.arguments.model_validate_json(json.dumps(filled))
    except ValidationError as error:
        raise ToolRefusedError(f"Wrong arguments ({describe_invalid(error)}).") from None


def run_tool_call(
    call: ToolCall, run: Callable[[], str], context: Context, *refusals: type[OpsagentError]
) -> str:
    """Run a tool call and return the text for the model.

    An error of a type in `refusals` is returned as text. Any other, or a timeout, is raised.
    """
    task = context.task_id
    name, arguments, call_id = map(context.mask, (call.name, call.arguments, call.id))
    context.emit(begun := ToolBegun(task, name, call_id))
    started, answer, failure = context.deadline.elapsed, "", None
    try:
        with use_trace_context(tool_call=begun.step):
            answer = run() or "Nothing was found."
    except BaseException as error:
        message = one_line(context.error_text(error), 300)
        if isinstance(error, refusals) and not isinstance(error, OutOfTimeError):
            answer = f"Refused: {message}"
        failure = Failure.of(error, answer or message)
        if not answer:
            raise
    finally:
        seconds = round(context.deadline.elapsed - started, 3)
        reason = failure.text if failure else None
        context.emit(
            ToolCalled(
                task, arguments, answer, reason, seconds, name, step=begun.step, failure=failure
            )
        )
    return answer


def _json_schema(model: type[BaseModel], *, strict: bool) -> Json:
    """Return a JSON schema in the small subset that servers commonly accept.

    With `strict`, as OpenAI defines it, every field is required and no other is allowed.
    """
    whole = model.model_json_schema()

    def slim(node: Json) -> Json:
        if "$ref" in node:
            return slim(whole["$defs"][node["$ref"].rpartition("/")[2]])
        kept: dict[str, Any] = {key: node[key] for key in _SCHEMA_KEYS if key in node}
        if "properties" in node:
            kept["properties"] = {name: slim(field) for name, field in node["properties"].items()}
            if strict:
                kept |= {"required": list(node["properties"]), "additionalProperties": False}
        elif "description" in node:
            kept["description"] = node["description"]
        if "items" in node:
            kept["items"] = slim(node["items"])
        if "anyOf" in node:
            kept["anyOf"] = [slim(choice) for choice in node["anyOf"]]
        return kept

    return slim(whole)


def _parse_answer(text: str, shape: type[_Model], mask: Callable[[str], str]) -> _Model:
    problems = []
    for value in json_objects(text):
        try:
            masked = map_strings(value, mask, with_keys=False)
            # A query is run as it was written, and is masked only where it is shown.
            queries = {name: value[name] for name in _QUERY_FIELDS if name in value}
            return shape.model_validate(masked | queries)
        except ValidationError as error:
            problems.append(describe_invalid(error))
        except RecursionError:
            problems.append("it is nested too deeply")
    raise ValueError(problems[0] if problems else "no JSON object")
