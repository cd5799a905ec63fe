"""Offers tools to a model, and answers its calls. A refusal is worded for it to act on."""

import json
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from opsagent.domain.events import Context, Failure, ToolBegun, ToolCalled
from opsagent.errors import OpsagentError, OutOfTimeError, ToolRefusedError
from opsagent.llm.chat import Json, ToolCall
from opsagent.llm.schemas import complaints, schema_of
from opsagent.util.concurrency import working_for
from opsagent.util.text import one_line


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
