"""Runs a model's tool calls: only its own tools, checked, capped, and each one once."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from opsagent.agents.briefing import Briefing, fitted
from opsagent.agents.worker import Tool, ToolResult, stamped
from opsagent.domain.evidence import Evidence
from opsagent.domain.plan import Task
from opsagent.errors import SourceError, ToolRefusedError
from opsagent.llm.chat import Json, ToolCall, estimated_tokens
from opsagent.llm.client import json_objects
from opsagent.llm.session import answer_to, arguments_for, spec_of, tool_named

_MAX_FACTS_A_CALL = 12


@dataclass
class Toolbox:
    tools: list[Tool]
    task: Task
    briefing: Briefing
    known: list[Evidence]  # grows with what the tools measure
    calls_left: int
    result_tokens: int
    _done: set[tuple[str, str]] = field(default_factory=set)

    def specs(self) -> tuple[Json, ...]:
        return tuple(map(spec_of, self.tools))

    def call(self, call: ToolCall) -> str:
        def run() -> str:
            return self._digest(call.name, self._run(call))

        return answer_to(call, run, self.briefing.context, ToolRefusedError, SourceError)

    def _run(self, call: ToolCall) -> ToolResult:
        self.calls_left -= 1
        if self.calls_left < 0:
            raise ToolRefusedError("No tool calls are left.", "Give your answer.")
        tool = tool_named(call.name, self.tools)
        arguments = _arguments(call, tool)
        if (key := (tool.name, arguments.model_dump_json())) in self._done:
            raise ToolRefusedError("You already made this call.", "Use its result.")
        self._done.add(key)
        return tool.run(arguments)

    def _digest(self, tool: str, result: ToolResult) -> str:
        facts = [self._filed(fact, tool) for fact in result.evidence[:_MAX_FACTS_A_CALL]]
        lines = self.briefing.digest(facts, self.result_tokens * 2 // 3)
        remarks = fitted(result.remarks, self.result_tokens - estimated_tokens(lines))
        self.briefing.private += [remark.removeprefix("e.g. ") for remark in remarks]
        return "\n".join([*lines, *remarks])

    def _filed(self, fact: Evidence, tool: str) -> Evidence:
        """What was measured before keeps its id and its figures."""
        for earlier in self.known:
            if _subject(earlier) == _subject(fact):
                return earlier
        filed = stamped(fact.model_copy(update={"tool": tool}), self.task, len(self.known) + 1)
        self.known.append(filed)
        return filed


def _arguments(call: ToolCall, tool: Tool) -> BaseModel:
    if (found := next(json_objects(call.arguments), None)) is None:
        raise ToolRefusedError("The arguments are not a JSON object.", "Send them again.")
    return arguments_for(tool, found)


def _subject(fact: Evidence) -> tuple[object, ...]:
    what = fact.pattern.template if fact.pattern else fact.query
    return (
        fact.service,
        fact.signal,
        fact.measure,
        what,
        fact.labels,
        fact.model_written and fact.statement,
    )
