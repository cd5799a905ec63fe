"""Speaks MCP: lists the tools, and runs each call on a thread that a cancel stops."""

import asyncio
import gc
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from opsagent.app.follow_ups import RecentInvestigations
from opsagent.app.runtime import ServerRuntime
from opsagent.domain.briefs import Result
from opsagent.domain.events import Context, Event, TaskEnded
from opsagent.errors import OpsagentError, UsageError
from opsagent.masking import map_strings
from opsagent.mcp.tools import INSTRUCTIONS, TOOLS, Call, McpTool
from opsagent.util.concurrency import Deadline, start_thread
from opsagent.util.text import flags_as_fields, one_line
from opsagent.util.units import DAY
from opsagent.version import __version__

# Each call sends several queries at once, to servers that are under strain in an incident.
_WORKERS, _MAX_CALLS = 4, 64
_READ_ONLY = types.ToolAnnotations(
    read_only_hint=True, destructive_hint=False, idempotent_hint=True, open_world_hint=False
)
_BY_NAME = {tool.name: tool for tool in TOOLS}


def build_server(runtime: ServerRuntime) -> Server[Any]:
    calls = _Calls(runtime)
    listed = types.ListToolsResult(tools=list(map(_described, TOOLS)))

    async def list_tools(request: object, params: object) -> types.ListToolsResult:
        return listed

    return Server(
        "opsagent",
        version=__version__,
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=calls.answer,
    )


def serve_stdio(runtime: ServerRuntime) -> None:
    """Answer on standard input and output until the client closes its end."""
    server = build_server(runtime)

    async def serve() -> None:
        async with stdio_server() as (reader, writer):
            with redirect_stdout(sys.stderr):  # a plugin may print
                await server.run(reader, writer, server.create_initialization_options())

    # The command line rarely collects garbage. Here that would keep old calls' sockets open.
    gc.freeze()
    gc.set_threshold(2000)
    try:
        asyncio.run(serve())
    except* BrokenPipeError:
        pass  # the client went away before it had its answer


class _Calls:
    """Runs calls on a few threads, while the others wait in line."""

    def __init__(self, runtime: ServerRuntime) -> None:
        self._runtime, self._recent = runtime, RecentInvestigations()
        self._slots, self._count = asyncio.Semaphore(_WORKERS), 0

    async def answer(
        self, request: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        self._count += 1
        try:
            if self._count > _MAX_CALLS:
                raise UsageError(f"{_MAX_CALLS} calls are running or waiting.", "Try again soon.")
            work = partial(self._run, *_parse(params))
            async with self._slots:
                fields = await _with_progress(work, request)
        except Exception as error:  # noqa: BLE001 - any failure is that call's result
            text = one_line(self._runtime.mask(_explained(error)), 1000)
            return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)
        finally:
            self._count -= 1
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
        return types.CallToolResult(
            content=[types.TextContent(text=text)], structured_content=fields
        )

    def _run(
        self, tool: McpTool, arguments: object, cancel: Deadline, emit: Callable[[Event], None]
    ) -> dict[str, Any]:
        mask = self._runtime.mask
        with Deadline.all_within(cancel):
            context = Context(tool.name, Deadline(self._runtime.settings.timeout), emit, mask)
            result: Result = tool.run(Call(self._runtime, self._recent, context), arguments)
        fields = result.model_dump(mode="json", exclude_defaults=True) | {"notice": result.notice}
        masked: dict[str, Any] = map_strings(fields, mask, with_keys=False)
        return masked


async def _with_progress(
    work: Callable[[Deadline, Callable[[Event], None]], dict[str, Any]],
    request: ServerRequestContext[Any],
) -> dict[str, Any]:
    """Run `work` on a thread, and report each task that ends. A cancelled call cancels it."""
    loop, cancel = asyncio.get_running_loop(), Deadline(DAY)  # each task has its own limit
    steps: asyncio.Queue[str | None] = asyncio.Queue()

    def put(step: str | None) -> None:
        if cancel.remaining:
            loop.call_soon_threadsafe(steps.put_nowait, step)

    def listen(event: Event) -> None:
        if isinstance(event, TaskEnded):
            put(f"{event.record.agent}: {event.record.status}")

    try:
        thread = start_thread(partial(work, cancel, listen), "call")
        thread.add_done_callback(lambda _: put(None))
        done, step = 0, "started"
        while step:
            await request.session.report_progress(done, message=step)
            done, step = done + 1, await steps.get() or ""
        return thread.result()
    finally:
        cancel.cancel()


def _parse(params: types.CallToolRequestParams) -> tuple[McpTool, object]:
    """Validate a call. An error never repeats a value, which might be a secret."""
    if not (tool := _BY_NAME.get(params.name)):
        raise UsageError("There is no such tool.", f"The tools are {', '.join(_BY_NAME)}.")
    given = {name: value for name, value in (params.arguments or {}).items() if value is not None}
    try:
        return tool, tool.arguments.model_validate(given)
    except ValidationError as error:
        # A misspelt name is also a missing one, and the misspelling is what to mend.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    name, takes = one_line(str(fault["loc"][0]), 60), tool.arguments.model_fields
    problems = {
        "missing": f"`{name}` is missing.",
        "extra_forbidden": f"There is no argument `{name}`.",
        "tuple_type": f"`{name}` must be a list.",
    }
    names = ", ".join(f"`{each}`" for each in takes) or "no arguments"
    problem = problems.get(
        fault["type"], f"`{name}` is wrong: {fault['msg'].replace('Tuple', 'List')}."
    )
    raise UsageError(problem, f"{tool.name} takes {names}.")


def _explained(error: Exception) -> str:
    if isinstance(error, OpsagentError):
        return flags_as_fields(str(error))
    return f"A fault in opsagent itself ({type(error).__name__}: {error}). Please report it."


def _described(tool: McpTool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=_schema(tool.arguments),
        output_schema=_schema(tool.result),
        annotations=_READ_ONLY,
    )


def _schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_ShortSchema)


class _ShortSchema(GenerateJsonSchema):
    """Leaves out fields' titles and nulls, which only lengthen a prompt. No result holds a null."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default"):
            return super().default_schema(schema)
        return self.generate_inner(schema["schema"])
