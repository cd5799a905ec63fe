"""Reads a completion as servers really send it."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from opsagent.llm.chat import ChatReply, Json, ToolCall

_MAX_CHARACTERS = 20_000
_MAX_OPENINGS = 50


def read_reply(body: bytes, tools_offered: bool) -> ChatReply:
    """Raises ValueError where it is no chat completion."""
    try:
        payload = json.loads(body.decode(errors="replace"))
        message, usage = payload["choices"][0]["message"], payload.get("usage") or {}
        text = _without_thinking(_text_of(message.get("content")))
        calls = [
            call.get("function", call) | {"id": call.get("id")}
            for call in message.get("tool_calls") or ()
        ]
        if tools_offered and not calls:
            calls = [
                o
                for o in json_objects(text)
                if "name" in o and o.keys() & {"arguments", "parameters"}
            ]
            text = "" if calls else text
        return ChatReply(
            text,
            tuple(_tool_call(number, call) for number, call in enumerate(calls)),
            str(message.get("reasoning_content") or ""),
            _count(usage.get("prompt_tokens")),
            _count(usage.get("completion_tokens")),
        )
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError("not a chat completion") from error


def json_objects(text: str) -> Iterator[Json]:
    """Each outermost object in the text, whatever fences or prose surround it."""
    decoder, after = json.JSONDecoder(strict=False), 0
    for opening in islice(re.finditer(r"\{", text), _MAX_OPENINGS):
        if opening.start() >= after:
            try:
                found, after = decoder.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                continue
            yield found


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content)
    return content if isinstance(content, str) else json.dumps(content) if content else ""


def _without_thinking(text: str) -> str:
    # The opening tag is often part of the prompt's template, and so absent here.
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    return _encodable(answer.strip()[:_MAX_CHARACTERS])


def _tool_call(number: int, call: Json) -> ToolCall:
    arguments = call.get("arguments", call.get("parameters")) or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    texts = (call.get("id") or f"call_{number}", str(call.get("name"))[:64], arguments)
    return ToolCall(*(_encodable(str(text)[:_MAX_CHARACTERS]) for text in texts))


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0
