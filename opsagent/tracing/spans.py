"""Turns a run's events into spans."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opsagent.domain.events import (
    Begun,
    CallEnded,
    Event,
    Failure,
    ModelAsked,
    ModelCalled,
    Planned,
    Queried,
    QueryBegun,
    QuestionAsked,
    RoleEnded,
    RoleStarted,
    RunEnded,
    RunFailed,
    RunStarted,
    TaskEnded,
    TaskStarted,
    ToolBegun,
    ToolCalled,
    Waited,
)
from opsagent.domain.plan import REPORT_AGENT, TaskRecord, TaskStatus
from opsagent.llm.client import server_url
from opsagent.settings.schema import Settings
from opsagent.util.text import one_line

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?")

# Stretches that no event begins: each lasts from one thing's end to the next one's start.
ROUTER, PLAN, REVIEW = "router", "plan", "review"
_CUT_SHORT = Failure("cancelled", "The work that it was part of ended first.")

# Of one attribute. Texts are cut, not the JSON, so that it still parses.
_MAX_BYTES = 16_000
_MAX_MESSAGES, _MAX_PARTS, _MIN_CUT_LENGTH = 16, 5, 8

_MAX_NAME_LENGTH, _MAX_TEXT_LENGTH = 120, 2000
# What a query looks for in log lines is taken from log lines: in LogQL, and in logs read locally.
_QUOTED = r'"(?:[^"\\]|\\.)*+"?'
_SOUGHT = re.compile(rf"(\|= |contains=){_QUOTED}(?: or {_QUOTED})*")


class SpanLink(NamedTuple):
    trace_id: int
    span_id: int
    flags: int
    is_remote: bool


def surrounding_span() -> SpanLink | None:
    """A host program's current span, or else that of TRACEPARENT."""
    # Another thread may be halfway through importing it.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current and (span := current().get_span_context()).is_valid:
        return SpanLink(span.trace_id, span.span_id, span.trace_flags, span.is_remote)
    if match := _TRACEPARENT.fullmatch(os.environ.get("TRACEPARENT", "").strip()):
        trace_id, span_id, flags = (int(digits, 16) for digits in match.groups())
        if trace_id and span_id:
            return SpanLink(trace_id, span_id, flags, is_remote=True)
    return None


@dataclass(slots=True)
class Node:
    opening: Event | str
    start: int  # Unix nanoseconds
    end: int | None = None
    closing: Event | None = None
    failure: Failure | None = None
    children: "list[Node]" = field(default_factory=list)

    def close(self, now: int, closing: Event | None = None, failure: Failure | None = None) -> None:
        if self.end is None:
            self.end, self.closing, self.failure = now, closing, failure
            for child in self.children:
                child.close(now, failure=failure or _CUT_SHORT)


@dataclass(frozen=True, slots=True)
class RunTrace:
    id: str
    root: Node
    link: SpanLink | None
    settings: Settings
    mask: Callable[[str], str]


class SpanTree:
    """A listener for one run, or for one question and the run inside it."""

    def __init__(self) -> None:
        self.id = ""
        # One reading of the wall clock, so that a step in it cannot put a child outside its parent.
        self._epoch = time.time_ns() - time.perf_counter_ns()
        self._lock = threading.Lock()
        self._root: Node | None = None
        self._run: Node | None = None
        self._plan: Node | None = None
        self._report: Node | None = None
        self._tasks_ended = 0
        self._roles: dict[str, Node] = {}
        self._tasks: dict[str, Node] = {}
        self._steps: dict[int, Node] = {}

    def __call__(self, event: Event) -> None:
        with self._lock:
            if not (self._root and self._root.end):
                now = self._now()
                self._follow_question(event, now)
                self._follow_run(event, now)
                self._follow_step(event, now)

    def close(self, failure: Failure | None) -> Node | None:
        """The root, unless nothing was begun. No later event changes it."""
        with self._lock:
            if self._root:
                self._root.close(self._now(), failure=failure)
            return self._root

    def _now(self) -> int:
        return self._epoch + time.perf_counter_ns()

    def _follow_question(self, event: Event, now: int) -> None:
        match event:
            case QuestionAsked(trace_id):
                self.id, self._root = trace_id, Node(event, now)
                self._roles[ROUTER] = _inside(self._root, ROUTER, now)
            case RoleStarted(role):
                self._roles[ROUTER].close(now)
                self._roles[role] = _inside(self._root, event, now)
            case RoleEnded(role) if role in self._roles:
                self._roles[role].close(now, event, event.failure)

    def _follow_run(self, event: Event, now: int) -> None:
        match event:
            case RunStarted(trace_id):
                self._run = _inside(self._roles.get("investigator") or self._root, event, now)
                self.id, self._root = trace_id, self._root or self._run
                self._plan = _inside(self._run, PLAN, now)
            case Planned() if self._plan:
                self._plan.close(now)
            case Waited(seconds, goes_on) if self._run:
                _inside(self._run, REVIEW, now - round(seconds * 1e9)).close(now)
                if not goes_on:  # a person's choice is no failure
                    self._run.close(now)
            case TaskStarted(task):
                self._tasks[task.id] = _inside(self._run, event, now)
            case TaskEnded(record):
                self._end_task(record, now)
            case RunEnded() if self._run:
                if report := self._summing_up():
                    report.close(now)
                self._run.close(now, event)
            case RunFailed(failure) if self._run:
                self._run.close(now, failure=failure)

    def _end_task(self, record: TaskRecord, now: int) -> None:
        started = self._tasks.pop(record.id, None)  # one that is skipped never did
        failure = (
            None if record.status is TaskStatus.OK else Failure(record.status, record.error or "")
        )
        (started or _inside(self._run, TaskStarted(record), now)).close(now, failure=failure)
        self._tasks_ended = now

    def _follow_step(self, event: Event, now: int) -> None:
        if isinstance(event, Begun):
            self._steps[event.step] = _inside(self._parent_of(event), event, now)
        elif isinstance(event, CallEnded) and (node := self._steps.get(event.step)):
            node.close(now, event, event.failure)

    def _parent_of(self, event: Begun) -> Node | None:
        if not event.in_run:
            owner = self._roles.get(event.task_id)
        elif isinstance(event, ModelAsked) and event.role == "summary":
            owner = self._summing_up()
        else:
            owner = self._tasks.get(event.task_id) or self._plan
        if not (owner and isinstance(event, QueryBegun)):
            return owner
        if event.tool_call is not None:
            return self._steps.get(event.tool_call, owner)
        # A thread that a plugin starts for itself inherits nothing. A lone call must be its own.
        calls = [n for n in owner.children if isinstance(n.opening, ToolBegun) and n.end is None]
        return calls[0] if len(calls) == 1 else owner

    def _summing_up(self) -> Node | None:
        """The report's task is not scheduled. It begins as the last of the others ends."""
        if self._tasks_ended and not self._report:
            self._report = _inside(self._run, REPORT_AGENT, self._tasks_ended)
        return self._report


def _inside(parent: Node | None, opening: Event | str, start: int) -> Node:
    """What begins after its parent's end is part of no trace."""
    node = Node(opening, max(start, parent.start) if parent else start)
    if parent and parent.end is None:
        parent.children.append(node)
    return node


Json = dict[str, Any]


def content_of(node: Node) -> dict[str, str]:
    if isinstance(node.opening, QuestionAsked | RunStarted):
        return {
            "gen_ai.input.messages": _json([{"role": "user", "content": node.opening.question}])
        }
    match node.closing:
        case ModelCalled(input=list() as turns, output=said):
            content = {"gen_ai.input.messages": _json(turns)}
            if isinstance(said, dict):
                why = "tool_call" if said.get("tool_calls") else "stop"
                content["gen_ai.output.messages"] = _json([said], finish_reason=why)
            return content
        case ToolCalled(input=str() as arguments, output=str() as result):
            return {
                "gen_ai.tool.call.arguments": _cut(arguments, _MAX_BYTES),
                "gen_ai.tool.call.result": _cut(result, _MAX_BYTES),
            }
    return {}


def _json(turns: list[Json], **more: str) -> str:
    """Of a long exchange, it keeps the prompt, the question and the latest turns."""
    turns, limit = [*turns[:2], *turns[2:][2 - _MAX_MESSAGES :]], _MAX_BYTES
    while True:
        messages = [{"role": one["role"], "parts": _parts(one, limit), **more} for one in turns]
        text = json.dumps(messages, ensure_ascii=False)
        if len(text.encode()) <= _MAX_BYTES or limit <= _MIN_CUT_LENGTH:
            return text
        limit = limit * 2 // 3


def _parts(turn: Json, limit: int) -> list[Json]:
    text = _cut(turn["content"] or "", limit)
    if turn["role"] == "tool":
        answered = _cut(turn["tool_call_id"], limit)
        return [{"type": "tool_call_response", "id": answered, "response": text}]
    parts: list[Json] = [{"type": "text", "content": text}] if text else []
    for call in turn.get("tool_calls", ()):
        fields = {"id": call["id"], **call["function"]}
        parts.append({"type": "tool_call", **{key: _cut(v, limit) for key, v in fields.items()}})
    return parts[:_MAX_PARTS]


def _cut(text: str, limit: int) -> str:
    data = text.encode(errors="replace")
    return data.decode() if len(data) <= limit else data[: limit - 3].decode(errors="ignore") + "…"


Attributes = dict[str, str | int | bool]
# The conventions name the protocol's flavour here, and leave the real host to `server.address`.
_PROVIDER: Attributes = {"gen_ai.provider.name": "openai"}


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
