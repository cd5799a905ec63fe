"""Offers tools to a model, and reads its calls. A refusal is worded for the model to act on."""

import json
from collections.abc import Sequence
from typing import Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from opsagent.domain.errors import ToolRefusedError
from opsagent.llm.chat import Json
from opsagent.llm.schemas import complaints, schema_of


class Offered(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def arguments(self) -> type[BaseModel]: ...


AnyTool = TypeVar("AnyTool", bound=Offered)


def spec_of(tool: Offered) -> Json:
    parameters = schema_of(tool.arguments, strict=False)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def tool_named(name: str, tools: Sequence[AnyTool]) -> AnyTool:
    if not (tool := next((tool for tool in tools if tool.name == name), None)):
        names = ", ".join(tool.name for tool in tools)
        raise ToolRefusedError("There is no such tool.", f"Yours are: {names}.")
    return tool


def arguments_for(tool: Offered, given: Json) -> BaseModel:
    try:
        filled = {name: value for name, value in given.items() if value not in (None, "")}
        return tool.arguments.model_validate_json(json.dumps(filled))
    except ValidationError as error:
        raise ToolRefusedError(f"Wrong arguments ({complaints(error)}).") from None
