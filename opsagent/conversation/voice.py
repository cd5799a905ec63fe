"""One role's use of the model: its own prompt, skills, history and tools, and no other's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from opsagent.agents.skills import Skills, prompt_for
from opsagent.agents.tool_loop import fitted
from opsagent.conversation.memory import Memory
from opsagent.conversation.prompts import prompt_text
from opsagent.domain.events import Context, SkillsGiven
from opsagent.domain.evidence import Gap
from opsagent.errors import ModelError, OpsagentError
from opsagent.llm.chat import ChatReply, ChatRequest, Json, ToolCall, estimated_tokens, user
from opsagent.llm.client import json_objects
from opsagent.llm.session import Session, answer_to, arguments_for, spec_of, tool_named
from opsagent.util.text import one_line

Shape = TypeVar("Shape", bound=BaseModel)
_CALLS_A_ROUND = 2


@dataclass(frozen=True, slots=True)
class RoleTool:
    name: str
    description: str
    arguments: type[BaseModel]
    run: Callable[[Any], Sequence[str]]  # lines for the model; an `OpsagentError` is a refusal


@dataclass(frozen=True)
class RoleModel:
    role: str
    memory: Memory
    session: Session
    skills: Skills
    context: Context

    @property
    def room(self) -> int:
        """The tokens that the text of `consult` may take."""
        return self.session.room // 3

    def consult(
        self, question: str, text: str, shape: type[Shape], tools: Sequence[RoleTool] = ()
    ) -> Shape | None:
        """`text` is what code has found for it. None, and a gap, where the model fails."""
        try:
            return self._consult(self._opening(question, text, tools), shape, tools)
        except ModelError as error:
            self.context.gaps.append(Gap.of_model(self.role, error))
            return None

    def _opening(self, question: str, text: str, tools: Sequence[RoleTool]) -> ChatRequest:
        room = self.session.room
        if chosen := self.skills.choose(self.role, question, room // 10):
            self.context.emit(SkillsGiven(self.role, tuple(skill.name for skill in chosen)))
        prompt = prompt_for(self.role, prompt_text(self.role), [skill.text for skill in chosen])
        latest = (f"Q: {one.question}\nA: {one.answer}" for one in self.memory.exchanges[::-1])
        earlier = fitted((one_line(one, 500) for one in latest), room // 6)[::-1]
        lines = [*["Earlier:"] * bool(earlier), *earlier, f"Question: {one_line(question, 600)}"]
        return ChatRequest(prompt, [user("\n".join([*lines, text]))], tuple(map(spec_of, tools)))

    def _consult(
        self, question: ChatRequest, shape: type[Shape], tools: Sequence[RoleTool]
    ) -> Shape:
        limits, reply = self.session.limits, None
        calls_left = limits.tool_calls if tools else 0
        for _ in range(limits.rounds):
            spare = self.session.room - question.tokens
            if calls_left <= 0 or spare < self.session.room // 10:
                break
            if not (reply := self.session.ask(question, self.context)).tool_calls:
                break
            calls = reply.tool_calls[: min(calls_left, _CALLS_A_ROUND)]
            said, reply = replace(reply, text="", tool_calls=calls), None
            question.messages.extend(self._round(said, tools, spare))
            calls_left -= len(calls)
        return self.session.answer(question, shape, self.context, given=reply, last=True)

    def _round(self, said: ChatReply, tools: Sequence[RoleTool], tokens: int) -> list[Json]:
        messages = [said.as_message()]
        each = (tokens - estimated_tokens(messages)) // (len(said.tool_calls) + 1)
        for call in said.tool_calls:
            result = answer_to(call, partial(_run, call, tools, each), self.context, OpsagentError)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return messages


def _run(call: ToolCall, tools: Sequence[RoleTool], tokens: int) -> str:
    tool = tool_named(call.name, tools)
    lines = tool.run(arguments_for(tool, next(json_objects(call.arguments), {})))
    return "\n".join(fitted(lines, tokens))
