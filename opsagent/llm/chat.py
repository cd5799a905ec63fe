"""What is asked of a model and what comes back, with no library's types in it."""

import json
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# Few tokenisers do worse on English prose mixed with figures, and none has to be downloaded.
_BYTES_PER_TOKEN = 3


def estimated_tokens(*parts: object) -> int:
    text = (p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts if p)
    return sum(len(one.encode(errors="replace")) for one in text) // _BYTES_PER_TOKEN + 1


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


@dataclass(frozen=True, slots=True)
class ChatReply:
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def as_message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": _valid(c)},
                }
                for c in self.tool_calls
            ]
            if self.reasoning:  # DeepSeek refuses the next turn without it
                message["reasoning_content"] = self.reasoning
        return message


def _valid(call: ToolCall) -> str:
    """Servers refuse a history that holds malformed arguments, even their own model's."""
    try:
        return call.arguments if isinstance(json.loads(call.arguments), dict) else "{}"
    except (ValueError, RecursionError):
        return "{}"


def user(text: str) -> Json:
    return {"role": "user", "content": text}
