"""Names and attributes of spans, by OpenTelemetry's semantic conventions 1.41 for GenAI."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from opsagent.domain.events import (
    ModelAsked,
    ModelCalled,
    Queried,
    QueryBegun,
    QuestionAsked,
    RoleEnded,
    RoleStarted,
    RunEnded,
    RunStarted,
    TaskStarted,
    ToolBegun,
)
from opsagent.llm.client import server_url
from opsagent.settings.schema import Settings
from opsagent.tracing.content import content_of
from opsagent.tracing.tree import PLAN, REVIEW, Node, RunTrace
from opsagent.util.text import one_line

Attributes = dict[str, str | int | bool]

_MAX_NAME_LENGTH, _MAX_TEXT_LENGTH = 120, 2000
# The conventions name the protocol's flavour here, and leave the real host to `server.address`.
_PROVIDER: Attributes = {"gen_ai.provider.name": "openai"}
# What a query looks for in log lines is taken from log lines: in LogQL, and in logs read locally.
_QUOTED = r'"(?:[^"\\]|\\.)*+"?'
_SOUGHT = re.compile(rf"(\|= |contains=){_QUOTED}(?: or {_QUOTED})*")


class Described(NamedTuple):
    name: str
    is_client: bool
    attributes: Attributes
    error: str | None


def describe(node: Node, trace: RunTrace, with_content: bool) -> Described:
    """Masks once more, since a model chooses the names of tasks, and anything may be raised."""

    def safe(text: str, limit: int = _MAX_TEXT_LENGTH) -> str:
        return one_line(trace.mask(text if with_content else _SOUGHT.sub(r"\1?", text)), limit)

    name, attributes = _opening(node, trace.settings)
    attributes |= _closing(node) | ({"error.type": node.failure.kind} if node.failure else {})
    attributes = {key: safe(v) if isinstance(v, str) else v for key, v in attributes.items()}
    return Described(
        safe(name, _MAX_NAME_LENGTH),
        isinstance(node.opening, QueryBegun | ModelAsked),
        {**attributes, **(content_of(node) if with_content else {})},
        safe(node.failure.text) if node.failure else None,
    )


def _opening(node: Node, settings: Settings) -> tuple[str, Attributes]:
    def agent(name: str, own: Attributes | None = None) -> tuple[str, Attributes]:
        provider = _PROVIDER if settings.model else {}
        return _operation("invoke_agent", "gen_ai.agent.name", name, provider | (own or {}))

    match node.opening:
        case QuestionAsked():
            return _operation("invoke_workflow", "gen_ai.workflow.name", "ask", {})
        case RunStarted():
            return agent("supervisor")
        case RoleStarted(role):
            return agent(role)
        case TaskStarted(task):
            return agent(task.agent, {"opsagent.task.id": task.id})
        case ModelAsked(role=role, model=model):
            own = _PROVIDER | _server(server_url(settings)) | {"gen_ai.agent.name": role}
            return _operation("chat", "gen_ai.request.model", model, own)
        case ToolBegun(tool=tool, call_id=call_id):
            own = {"gen_ai.tool.call.id": call_id, "gen_ai.tool.type": "function"}
            return _operation("execute_tool", "gen_ai.tool.name", tool, own)
        case QueryBegun(source=source, query=query):
            product, _, address = source.partition(" at ")
            own = {"opsagent.source": source, "opsagent.query": query} | _server(address)
            # A path in the name would make each file a kind of span.
            return f"query {product}" if address else "query", own
    name = str(node.opening)
    return (name, {}) if name in (PLAN, REVIEW) else agent(name)


def _closing(node: Node) -> Attributes:
    match node.closing:
        case RunEnded(verdict, degraded):
            return {"opsagent.verdict": verdict, "opsagent.degraded": degraded}
        case RoleEnded(outcome=outcome):
            return {"opsagent.outcome": outcome}
        case Queried(output=dict() as size):
            return {f"opsagent.result.{unit}": count for unit, count in size.items()}
        case ModelCalled(prompt_tokens=read, completion_tokens=written):
            usage = {"gen_ai.usage.input_tokens": read, "gen_ai.usage.output_tokens": written}
            return {
                key: count for key, count in usage.items() if count
            }  # 0: the server did not say
    return {}


def _operation(operation: str, key: str, subject: str, own: Attributes) -> tuple[str, Attributes]:
    return f"{operation} {subject}", {"gen_ai.operation.name": operation, key: subject, **own}


def _server(url: str) -> Attributes:
    with suppress(ValueError):
        parts = urlsplit(url.partition(" ")[0])
        if parts.hostname:
            port = parts.port or (443 if parts.scheme == "https" else 80)
            return {"server.address": parts.hostname, "server.port": port}
    return {}
