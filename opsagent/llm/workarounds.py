"""Changes to a request that get it past a server that refused it."""

import re
from collections.abc import Callable, Collection
from typing import Any

from opsagent.llm.chat import Json

Workaround = Callable[[Json], Json]


def without_tools(body: Json) -> Json:
    return _without(body, "tools")


def tool_turns_as_text(body: Json) -> Json:
    """Retell the tool calls and their results in the user's turn, which every server accepts."""
    messages: list[Json] = []
    calls: dict[str, Json] = {}
    for message in body["messages"]:
        role, content = message["role"], message["content"]
        if message.get("tool_calls"):
            calls = {call["id"]: call["function"] for call in message["tool_calls"]}
            continue
        if role == "tool":
            call = calls[message["tool_call_id"]]
            heading = f"You called {call['name']} with {call['arguments']}."
            role, content = "user", f"{heading}\n<tool_result>\n{content}\n</tool_result>"
        if messages and messages[-1]["role"] == role:  # some servers insist that turns alternate
            content = f"{messages.pop()['content']}\n\n{content}"
        messages.append({"role": role, "content": content})
    return body | {"messages": messages}


def _thinking_off(body: Json) -> Json:
    return body | {"enable_thinking": False}


def _without_temperature(body: Json) -> Json:
    return _without(body, "temperature")


def _newer_token_cap(body: Json) -> Json:
    return {"max_completion_tokens" if key == "max_tokens" else key: v for key, v in body.items()}


def _tools_without_reasoning(body: Json) -> Json:
    return body | {"reasoning_effort": "none"} if "tools" in body else body


def _unbounded_lists(body: Json) -> Json:
    def unbounded(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: unbounded(value) for key, value in node.items() if key != "maxItems"}
        return list(map(unbounded, node)) if isinstance(node, list) else node

    return body | {key: unbounded(body[key]) for key in ("response_format", "tools") if key in body}


def _any_json_object(body: Json) -> Json:
    asks = "response_format" in body
    return body | {"response_format": {"type": "json_object"}} if asks else body


def _without_format(body: Json) -> Json:
    return _without(body, "response_format")


def _without(body: Json, field: str) -> Json:
    return {key: value for key, value in body.items() if key != field}


_ABOUT_TOOLS = "tool|function|reasoning_|signature"
_ABOUT_FORMAT = "response_format|json|schema|grammar|structured"
# Each workaround and the refusals that call for it. Those that give up less come first.
_WORKAROUNDS: dict[Workaround, str] = {
    _thinking_off: "enable_thinking",  # Qwen3 on DashScope
    _without_temperature: "temperature",
    _newer_token_cap: "max_tokens",
    _unbounded_lists: "maxitems",  # Anthropic; elsewhere the bound stops a weak model's rambling
    _tools_without_reasoning: "reasoning_effort",  # GPT-5.6
    tool_turns_as_text: _ABOUT_TOOLS,
    without_tools: _ABOUT_TOOLS,
    _any_json_object: _ABOUT_FORMAT,
    _without_format: _ABOUT_FORMAT,
}


def apply_workarounds(body: Json, chosen: Collection[Workaround]) -> Json:
    # Backwards, so that once a field is gone, the milder workarounds for it do nothing.
    for workaround in reversed(_WORKAROUNDS):
        body = workaround(body) if workaround in chosen else body
    # Bedrock refuses tool turns in a request with no tools, and Mistral a user's turn after one.
    return body if "tools" in body else tool_turns_as_text(body)


def next_workaround(body: Json, chosen: Collection[Workaround], refusal: str) -> Workaround | None:
    """Return the first workaround that suits the refusal and would change the request."""
    refused = apply_workarounds(body, chosen)
    suitable = (w for w, about in _WORKAROUNDS.items() if re.search(about, refusal, re.IGNORECASE))
    return next((w for w in suitable if apply_workarounds(body, {*chosen, w}) != refused), None)
