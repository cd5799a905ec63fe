"""Turns a run's events into spans, named by OpenTelemetry's GenAI conventions 1.41."""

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

# Spans with no start event. Each lasts from the end of one step to the start of the next.
_ROUTER, _PLAN, REVIEW = "router", "plan", "review"
_CUT_SHORT = Failure("cancelled", "The work that it was part of ended first.")

# The texts inside an attribute are cut, and not its JSON, so that it still parses.
_MAX_ATTRIBUTE_BYTES = 16_000
_MAX_MESSAGES, _MAX_PARTS, _MIN_CUT_BYTES = 16, 5, 8

_MAX_NAME_LENGTH, _MAX_TEXT_LENGTH = 120, 2000
# A query's search text comes from log lines, so it is hidden unless content is captured.
_QUOTED = r'"(?>(?:[^"\\]|\\.)*)"?'
_SEARCH_TEXT = re.compile(rf"([|!]= |contains=|excludes=|\| \w+=){_QUOTED}(?: or {_QUOTED})*")

_Json = dict[str, Any]

_Attributes = dict[str, str | int | bool]
# By the conventions this names the API's flavour. The real host goes in `server.address`.
_PROVIDER: _Attributes = {"gen_ai.provider.name": "openai"}


class SpanLink(NamedTuple):
    trace_id: int
    span_id: int
    flags: int
    is_remote: bool


@dataclass(slots=True)
class SpanNode:
    """One span in the tree, with the events that opened and closed it."""

    opening: Event | str
    start: int  # Unix nanoseconds
    end: int | None = None
    closing: Event | None = None
    failure: Failure | None = None
    children: "list[SpanNode]" = field(default_factory=list)

    def close(self, now: int, closing: Event | None = None, failure: Failure | None = None) -> None:
        """End this span, and every span that is still open inside it."""
        if self.end is None:
            self.end, self.closing, self.failure = now, closing, failure
            for child in self.children:
                child.close(now, failure=failure or _CUT_SHORT)


@dataclass(frozen=True, slots=True)
class RunTrace:
    id: str
    root: SpanNode
    link: SpanLink | None
    settings: Settings
    mask: Callable[[str], str]


class SpanTree:
    """A listener that arranges the events of one run or question, from any thread, as spans."""

    def __init__(self) -> None:
        self.id = ""
        # Read the wall clock once, so that a clock jump cannot put a child outside its parent.
        self._epoch = time.time_ns() - time.perf_counter_ns()
        self._lock = threading.Lock()
        self._root: SpanNode | None = None
        self._run: SpanNode | None = None
        self._plan: SpanNode | None = None
        self._report: SpanNode | None = None
        self._tasks_ended = 0
        self._roles: dict[str, SpanNode] = {}
        self._tasks: dict[str, SpanNode] = {}
        self._steps: dict[int, SpanNode] = {}

    def __call__(self, event: Event) -> None:
        with self._lock:
            if not (self._root and self._root.end):
                now = self._now()
                self._follow_question(event, now)
                self._follow_run(event, now)
                self._follow_step(event, now)

    def close(self, failure: Failure | None) -> SpanNode | None:
        """End the trace and return its root, or None if nothing began. Later events are ignored."""
        with self._lock:
            if self._root:
                self._root.close(self._now(), failure=failure)
            return self._root

    def _now(self) -> int:
        return self._epoch + time.perf_counter_ns()

    def _follow_question(self, event: Event, now: int) -> None:
        match event:
            case QuestionAsked(trace_id):
                self.id, self._root = trace_id, SpanNode(event, now)
                self._roles[_ROUTER] = _add_child(self._root, _ROUTER, now)
            case RoleStarted(role):
                self._roles[_ROUTER].close(now)
                self._roles[role] = _add_child(self._root, event, now)
            case RoleEnded(role) if role in self._roles:
                self._roles[role].close(now, event, event.failure)

    def _follow_run(self, event: Event, now: int) -> None:
        match event:
            case RunStarted(trace_id):
                self._run = _add_child(self._roles.get("investigator") or self._root, event, now)
                self.id, self._root = trace_id, self._root or self._run
                self._plan = _add_child(self._run, _PLAN, now)
            case Planned() if self._plan:
                self._plan.close(now)
                self._tasks_ended = self._tasks_ended and now
            case Waited(seconds, approved) if self._run:
                _add_child(self._run, REVIEW, now - round(seconds * 1e9)).close(now)
                if not approved:  # rejecting the plan is not a failure
                    self._run.close(now)
            case TaskStarted(task):
                self._tasks[task.id] = _add_child(self._run, event, now)
            case TaskEnded(record):
                self._end_task(record, now)
            case RunEnded() if self._run:
                if report := self._report_span():
                    report.close(now)
                self._run.close(now, event)
            case RunFailed(failure) if self._run:
                self._run.close(now, failure=failure)

    def _end_task(self, record: TaskRecord, now: int) -> None:
        started = self._tasks.pop(record.id, None)  # a skipped task never started
        failure = (
            None if record.status is TaskStatus.OK else Failure(record.status, record.error or "")
        )
        (started or _add_child(self._run, TaskStarted(record), now)).close(now, failure=failure)
        self._tasks_ended = now

    def _follow_step(self, event: Event, now: int) -> None:
        if isinstance(event, ModelAsked) and event.role == "planner" and self._has_planned():
            self._plan = _add_child(self._run, _PLAN, now)  # the model plans after the sweeps
        if isinstance(event, Begun):
            self._steps[event.step] = _add_child(self._parent_of(event), event, now)
        elif isinstance(event, CallEnded) and (node := self._steps.get(event.step)):
            node.close(now, event, event.failure)
            self._tasks_ended = self._tasks_ended and now

    def _has_planned(self) -> bool:
        return bool(self._plan and self._plan.end)

    def _parent_of(self, event: Begun) -> SpanNode | None:
        if not event.in_run:
            owner = self._roles.get(event.task_id)
        elif isinstance(event, ModelAsked) and event.role in ("summary", "translator"):
            owner = self._report_span()
        else:
            # The breakdown and the rare lines are measured once their agent's task has ended.
            is_detail = self._has_planned() and isinstance(event, QueryBegun)
            between_tasks = self._run if is_detail else self._plan
            owner = self._tasks.get(event.task_id) or between_tasks
        if not (owner and isinstance(event, QueryBegun)):
            return owner
        if event.tool_call is not None:
            return self._steps.get(event.tool_call, owner)
        # A plugin's own thread has no trace context. If just one tool call is open, use that.
        calls = [n for n in owner.children if isinstance(n.opening, ToolBegun) and n.end is None]
        return calls[0] if len(calls) == 1 else owner

    def _report_span(self) -> SpanNode | None:
        """Return the report's span. It is not a scheduled task, so it starts as the last ends."""
        if self._tasks_ended and not self._report:
            self._report = _add_child(self._run, REPORT_AGENT, self._tasks_ended)
        return self._report


def _add_child(parent: SpanNode | None, opening: Event | str, start: int) -> SpanNode:
    """Start a span under `parent`. If the parent has ended, the span is left out of the trace."""
    node = SpanNode(opening, max(start, parent.start) if parent else start)
    if parent and parent.end is None:
        parent.children.append(node)
    return node


def surrounding_span() -> SpanLink | None:
    """Return a host program's current span, or else the one in TRACEPARENT.

    The run links to it. As its child, the run would take that trace's id, which two reports from
    one CI job would then share.
    """
    # Another thread may be halfway through importing it.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current and (span := current().get_span_context()).is_valid:
        return SpanLink(span.trace_id, span.span_id, span.trace_flags, span.is_remote)
    if match := _TRACEPARENT.fullmatch(os.environ.get("TRACEPARENT", "").strip()):
        trace_id, span_id, flags = (int(digits, 16) for digits in match.groups())
        if trace_id and span_id:
            return SpanLink(trace_id, span_id, flags, is_remote=True)
    return None


class SpanDescription(NamedTuple):
    name: str
    is_client: bool
    attributes: _Attributes
    error: str | None


def describe_span(node: SpanNode, trace: RunTrace, with_content: bool) -> SpanDescription:
    """Return a span's name and attributes, masked again since they may hold any text."""

    def safe(text: str, limit: int = _MAX_TEXT_LENGTH) -> str:
        return one_line(trace.mask(text if with_content else _SEARCH_TEXT.sub(r"\1?", text)), limit)

    name, attributes = _name_and_attributes(node, trace.settings)
    attributes |= _closing_attributes(node) | (
        {"error.type": node.failure.kind} if node.failure else {}
    )
    attributes = {key: safe(v) if isinstance(v, str) else v for key, v in attributes.items()}
    return SpanDescription(
        safe(name, _MAX_NAME_LENGTH),
        isinstance(node.opening, QueryBegun | ModelAsked),
        {**attributes, **(content_attributes(node) if with_content else {})},
        safe(node.failure.text) if node.failure else None,
    )


def _name_and_attributes(node: SpanNode, settings: Settings) -> tuple[str, _Attributes]:
    def agent(name: str, extra: _Attributes | None = None) -> tuple[str, _Attributes]:
        provider = _PROVIDER if settings.model else {}
        return _operation("invoke_agent", "gen_ai.agent.name", name, provider | (extra or {}))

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
            extra = (
                _PROVIDER | _server_attributes(server_url(settings)) | {"gen_ai.agent.name": role}
            )
            return _operation("chat", "gen_ai.request.model", model, extra)
        case ToolBegun(tool=tool, call_id=call_id):
            extra = {"gen_ai.tool.call.id": call_id, "gen_ai.tool.type": "function"}
            return _operation("execute_tool", "gen_ai.tool.name", tool, extra)
        case QueryBegun(source=source, query=query):
            product, _, address = source.partition(" at ")
            extra = {"opsagent.source": source, "opsagent.query": query} | _server_attributes(
                address
            )
            # A path in the name would make each file a kind of span.
            return f"query {product}" if address else "query", extra
    name = str(node.opening)
    return (name, {}) if name in (_PLAN, REVIEW) else agent(name)


def _closing_attributes(node: SpanNode) -> _Attributes:
    match node.closing:
        case RunEnded(verdict, degraded):
            return {"opsagent.verdict": verdict, "opsagent.degraded": degraded}
        case RoleEnded(outcome=outcome):
            return {"opsagent.outcome": outcome}
        case Queried(output=dict() as size):
            return {f"opsagent.result.{unit}": count for unit, count in size.items()}
        case ModelCalled(prompt_tokens=tokens_in, completion_tokens=tokens_out):
            usage = {
                "gen_ai.usage.input_tokens": tokens_in,
                "gen_ai.usage.output_tokens": tokens_out,
            }
            # A count of 0 means that the server did not report it.
            return {key: count for key, count in usage.items() if count}
    return {}


def _operation(
    operation: str, key: str, subject: str, extra: _Attributes
) -> tuple[str, _Attributes]:
    return f"{operation} {subject}", {"gen_ai.operation.name": operation, key: subject, **extra}


def _server_attributes(url: str) -> _Attributes:
    with suppress(ValueError):
        parts = urlsplit(url.partition(" ")[0])
        if parts.hostname:
            port = parts.port or (443 if parts.scheme == "https" else 80)
            return {"server.address": parts.hostname, "server.port": port}
    return {}


def content_attributes(node: SpanNode) -> dict[str, str]:
    """Return the span's question, prompts, replies or tool results. Exported only by opt-in."""
    if isinstance(node.opening, QuestionAsked | RunStarted):
        return {
            "gen_ai.input.messages": _messages_json(
                [{"role": "user", "content": node.opening.question}]
            )
        }
    match node.closing:
        case ModelCalled(input=list() as turns, output=reply):
            content = {"gen_ai.input.messages": _messages_json(turns)}
            if isinstance(reply, dict):
                reason = "tool_call" if reply.get("tool_calls") else "stop"
                content["gen_ai.output.messages"] = _messages_json([reply], finish_reason=reason)
            return content
        case ToolCalled(input=str() as arguments, output=str() as result):
            return {
                "gen_ai.tool.call.arguments": _cut_to_bytes(arguments, _MAX_ATTRIBUTE_BYTES),
                "gen_ai.tool.call.result": _cut_to_bytes(result, _MAX_ATTRIBUTE_BYTES),
            }
    return {}


def _messages_json(turns: list[_Json], **more: str) -> str:
    """Encode chat messages. Of a long exchange, keep the prompt, question and latest turns."""
    turns, limit = [*turns[:2], *turns[2:][2 - _MAX_MESSAGES :]], _MAX_ATTRIBUTE_BYTES
    while True:
        messages = [
            {"role": turn["role"], "parts": _message_parts(turn, limit), **more} for turn in turns
        ]
        text = json.dumps(messages, ensure_ascii=False)
        if len(text.encode()) <= _MAX_ATTRIBUTE_BYTES or limit <= _MIN_CUT_BYTES:
            return text
        limit = limit * 2 // 3


def _message_parts(turn: _Json, limit: int) -> list[_Json]:
    text = _cut_to_bytes(str(turn["content"] or ""), limit)
    if turn["role"] == "tool":
        answered = _cut_to_bytes(turn["tool_call_id"], limit)
        return [{"type": "tool_call_response", "id": answered, "response": text}]
    parts: list[_Json] = [{"type": "text", "content": text}] if text else []
    for call in turn.get("tool_calls", ()):
        fields = {"id": call["id"], **call["function"]}
        parts.append(
            {"type": "tool_call", **{key: _cut_to_bytes(v, limit) for key, v in fields.items()}}
        )
    return parts[:_MAX_PARTS]


def _cut_to_bytes(text: str, limit: int) -> str:
    data = text.encode(errors="replace")
    return data.decode() if len(data) <= limit else data[: limit - 3].decode(errors="ignore") + "…"
