"""Requests to a model and its replies, independent of any client library."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

Json = dict[str, Any]

# A cautious estimate for English mixed with numbers, which saves downloading a tokeniser.
_BYTES_PER_TOKEN = 3


@dataclass(frozen=True, slots=True)
class Prompt:
    role: str
    text: str
    version: str


@dataclass(frozen=True, slots=True)
class ChatRequest:
    prompt: Prompt
    messages: list[Json]  # after the system prompt
    tools: tuple[Json, ...] = ()
    schema: Json | None = None

    @property
    def tokens(self) -> int:
        return estimated_tokens(self.prompt.text, self.messages, self.tools)


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    original: Json = field(default_factory=dict)  # as the server sent it


@dataclass(frozen=True, slots=True)
class ChatReply:
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    original: Json = field(default_factory=dict)  # the message as it came, less its tool calls
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def as_message(self) -> Json:
        """Return the message to send back, with every field that came.

        Servers refuse the next turn without their own, such as Gemini's thought signatures and
        DeepSeek's reasoning.
        """
        message: Json = {"content": self.text} | self.original | {"role": "assistant"}
        if self.tool_calls:
            message["tool_calls"] = [
                call.original
                | {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": _valid_arguments(call)},
                }
                for call in self.tool_calls
            ]
        return message


def estimated_tokens(*parts: object) -> int:
    texts = (p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts if p)
    return sum(len(text.encode(errors="replace")) for text in texts) // _BYTES_PER_TOKEN + 1


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def describe_invalid(error: ValidationError) -> str:
    """Summarise the first validation errors in one line that a model or a user can act on."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or 'the object'}: {problem['msg']}"
        for problem in error.errors()[:3]
    )


def _valid_arguments(call: ToolCall) -> str:
    """Return the call's arguments, or '{}' if malformed: servers refuse those in a history."""
    try:
        return call.arguments if isinstance(json.loads(call.arguments), dict) else "{}"
    except (ValueError, RecursionError):
        return "{}"
