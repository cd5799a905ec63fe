"""One run's use of the model: its budget, its typed answers and its tools."""

import json
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from opsagent.domain.events import Context, Failure, ModelAsked, ModelCalled, ToolBegun, ToolCalled
from opsagent.errors import (
    ModelDownError,
    ModelError,
    OpsagentError,
    OutOfTimeError,
    ToolRefusedError,
)
from opsagent.llm.chat import ChatReply, ChatRequest, Json, ToolCall, estimated_tokens, user
from opsagent.llm.client import Client, json_objects
from opsagent.util.concurrency import Deadline, within, working_for
from opsagent.util.text import one_line
from opsagent.util.units import duration

_KEPT = ("type", "properties", "items", "required", "anyOf", "enum", "maxItems")

_ANSWER_TOKENS = 700
# What a repair adds to a prompt: the start of the bad answer, and the complaint.
_QUOTED_BYTES, _REPAIR_TOKENS = 450, 300


def schema_of(model: type[BaseModel], *, strict: bool) -> Json:
    """`strict` is OpenAI's: every field is required, and no other is allowed."""
    whole = model.model_json_schema()

    def slim(node: Json) -> Json:
        if "$ref" in node:
            return slim(whole["$defs"][node["$ref"].rpartition("/")[2]])
        kept: dict[str, Any] = {key: node[key] for key in _KEPT if key in node}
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


def complaints(error: ValidationError) -> str:
    """In words that a model can act on."""
    return "; ".join(
        f"{'.'.join(map(str, one['loc'])) or 'the object'}: {one['msg']}"
        for one in error.errors()[:3]
    )


Answer = TypeVar("Answer", bound=BaseModel)


class Session:
    def __init__(self, client: Client, mask: Callable[[str], str]) -> None:
        self.limits, self.mask = client.limits, mask
        self.name = client.model_for("")
        self._client = client
        self._calls = self._tokens = 0
        self._down: ModelDownError | None = None
        self._lock = threading.Lock()

    @property
    def room(self) -> int:
        """How many tokens a prompt may take."""
        return self.limits.context_tokens - _ANSWER_TOKENS - _REPAIR_TOKENS

    def ask(self, question: ChatRequest, context: Context, *, last: bool = False) -> ChatReply:
        """Unless it is the `last` of the run, a call leaves enough of the budget for that one."""
        self._admit(question, last)
        role = question.prompt.role
        context.emit(asked := ModelAsked(context.task_id, role, self._client.model_for(role)))
        deadline = Deadline(min(context.deadline.remaining, self.limits.timeout or math.inf))
        reply, error, failure = ChatReply(""), None, None
        try:
            with context.deadline.aborting(deadline.cancel):
                reply = within(deadline, partial(self._client.complete, question, deadline))
        except (OutOfTimeError, ModelError) as cause:
            error = cause if isinstance(cause, ModelError) else self._out_of_time(deadline, context)
            failure = Failure.of(cause, self.mask(str(error)))
        if isinstance(error, ModelDownError):
            self._down = error  # nobody else need wait for it
        with self._lock:
            self._tokens += reply.completion_tokens or estimated_tokens(reply.as_message())
            self._tokens += max(0, reply.prompt_tokens - question.tokens)
        context.emit(self._event(question, reply, failure, deadline.elapsed, asked))
        if error:
            raise error
        return reply

    def answer(
        self,
        question: ChatRequest,
        shape: type[Answer],
        context: Context,
        *,
        given: ChatReply | None = None,
        last: bool = False,
    ) -> Answer:
        """Validated here whatever the server enforced, with one chance to repair it."""
        question = replace(question, tools=(), schema=schema_of(shape, strict=True))
        reply = given or self.ask(question, context, last=last)
        try:
            return _parsed(reply.text, shape)
        except ValueError as error:
            quoted = reply.text.encode()[:_QUOTED_BYTES].decode(errors="ignore") or "(nothing)"
            retry = user(f"That is unusable ({error}). Reply with only the JSON object.")
            messages = [*question.messages, {"role": "assistant", "content": quoted}, retry]
        reply = self.ask(replace(question, messages=messages), context, last=last)
        try:
            return _parsed(reply.text, shape)
        except ValueError as error:
            raise ModelError(f"Its answer was unusable, twice ({error}).") from None

    def _admit(self, question: ChatRequest, last: bool) -> None:
        limits, spare = self.limits, int(not last)
        if self._down:
            raise self._down
        if question.tokens > self.room + _REPAIR_TOKENS:
            raise ModelError("The prompt does not fit.", "Raise OPSAGENT_LLM_CONTEXT_TOKENS.")
        with self._lock:
            if self._calls + 1 + spare > limits.calls:
                raise ModelError("The run's model calls are used up.", "Raise OPSAGENT_LLM_CALLS.")
            kept = spare * min(limits.context_tokens, limits.tokens // 4)
            if self._tokens + question.tokens + kept > limits.tokens:
                raise ModelError("The run's tokens are used up.", "Raise OPSAGENT_LLM_TOKENS.")
            self._calls += 1
            self._tokens += question.tokens

    def _out_of_time(self, deadline: Deadline, context: Context) -> ModelError:
        problem = f"No answer came within {duration(deadline.seconds)}."
        if context.deadline.remaining:
            return ModelDownError(problem, "Raise OPSAGENT_LLM_TIMEOUT and --timeout.")
        # A task that spent its time elsewhere says nothing about the server.
        had_its_time = deadline.seconds > context.deadline.seconds / 2
        return (ModelDownError if had_its_time else ModelError)(problem, "Raise --timeout.")

    def _event(
        self,
        question: ChatRequest,
        reply: ChatReply,
        failure: Failure | None,
        seconds: float,
        asked: ModelAsked,
    ) -> ModelCalled:
        prompt = question.prompt
        turns = [{"role": "system", "content": prompt.text}, *question.messages]
        return ModelCalled(
            task_id=asked.task_id,
            step=asked.step,
            role=prompt.role,
            model=asked.model,
            prompt_version=prompt.version,
            input=self._masked(turns),
            output=None if failure else self._masked(reply.as_message()),
            error=failure.text if failure else None,
            failure=failure,
            seconds=round(seconds, 3),
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
        )

    def _masked(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: self._masked(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._masked(inner) for inner in value]
        return self.mask(value) if isinstance(value, str) else value


def _parsed(text: str, shape: type[Answer]) -> Answer:
    problems = []
    for found in json_objects(text):
        try:
            return shape.model_validate(found)
        except ValidationError as error:
            problems.append(complaints(error))
    raise ValueError(problems[0] if problems else "no JSON object")


class ToolSpec(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def arguments(self) -> type[BaseModel]: ...


AnyTool = TypeVar("AnyTool", bound=ToolSpec)


def spec_of(tool: ToolSpec) -> Json:
    parameters = schema_of(tool.arguments, strict=False)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def tool_named(name: str, tools: Sequence[AnyTool]) -> AnyTool:
    if not (tool := next((tool for tool in tools if tool.name == name), None)):
        names = ", ".join(tool.name for tool in tools)
        raise ToolRefusedError("There is no such tool.", f"Yours are: {names}.")
    return tool


def arguments_for(tool: ToolSpec, given: Json) -> BaseModel:
    try:
        filled = {name: value for name, value in given.items() if value not in (None, "")}
        return tool.arguments.model_validate_json(json.dumps(filled))
    except ValidationError as error:
        raise ToolRefusedError(f"Wrong arguments ({complaints(error)}).") from None


def answer_to(
    call: ToolCall, run: Callable[[], str], context: Context, *refusals: type[OpsagentError]
) -> str:
    """What the model is told. A refusal is an answer like any other; running out of time is not."""
    task, name, arguments = context.task_id, context.mask(call.name), context.mask(call.arguments)
    context.emit(begun := ToolBegun(task, name, context.mask(call.id)))
    started, answer, failure = context.deadline.elapsed, "", None
    try:
        with working_for(tool_call=begun.step):
            answer = run() or "Nothing was found."
    except BaseException as error:
        said = one_line(context.mask(str(error)), 300)
        if isinstance(error, refusals) and not isinstance(error, OutOfTimeError):
            answer = f"Refused: {said}"
        failure = Failure.of(error, answer or said)
        if not answer:
            raise
    finally:
        seconds = round(context.deadline.elapsed - started, 3)
        why = failure.text if failure else None
        context.emit(
            ToolCalled(
                task, arguments, answer, why, seconds, name, step=begun.step, failure=failure
            )
        )
    return answer
