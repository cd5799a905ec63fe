"""Questions, prompts, answers and tools' results, in the conventions' JSON. Sent only by opt-in."""

import json
from typing import Any

from opsagent.domain.events import ModelCalled, QuestionAsked, RunStarted, ToolCalled
from opsagent.tracing.tree import Node

Json = dict[str, Any]

# Of one attribute. Texts are cut, not the JSON, so that it still parses.
_MAX_BYTES = 16_000
_MAX_MESSAGES, _MAX_PARTS, _MIN_CUT_LENGTH = 16, 5, 8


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
