"""Lets an agent's model call tools for a few rounds, and checks its sentences against the facts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from opsagent.agents.base import Assignment, Lead, Tool, ToolResult, Worker, with_task_id
from opsagent.agents.briefing import (
    Briefing,
    Sentence,
    is_notable,
    lines_that_fit,
    question_header,
    suspect_lines,
)
from opsagent.agents.skills import Skills, load_prompt
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.evidence import Evidence, Finding, Note
from opsagent.domain.plan import Task
from opsagent.domain.signals import BACKGROUND, DETAILS, Signal
from opsagent.errors import PromptTooLongError, SourceError, ToolRefusedError
from opsagent.llm.chat import (
    ChatReply,
    ChatRequest,
    Json,
    ToolCall,
    estimated_tokens,
    user_message,
)
from opsagent.llm.client import json_objects
from opsagent.llm.session import (
    Session,
    find_tool,
    run_tool_call,
    tool_definition,
    validate_arguments,
)
from opsagent.util.units import counted, listed

_MAX_NEW_FACTS_PER_CALL = 24
_MAX_BORROWED_FACTS = _MAX_NAMED_SERVICES = 6
_MAX_NOTE_WORDS = 300
_FINAL_INSTRUCTION = "Call no more tools. Reply with only the JSON object."
_NOTE_KINDS: tuple[Literal["saw", "normal", "infers"], ...] = ("saw", "normal", "infers")

_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # two CJK characters are a word


@dataclass
class _ToolRunner:
    """Runs one model's tool calls: only its own tools, up to a limit, and no call twice."""

    tools: list[Tool]
    task: Task
    briefing: Briefing
    known: list[Evidence]  # grows with what the tools measure
    calls_left: int
    result_tokens: int
    _done: set[tuple[str, str]] = field(default_factory=set)

    def specs(self) -> tuple[Json, ...]:
        return tuple(map(tool_definition, self.tools))

    def call(self, call: ToolCall) -> str:
        def run() -> str:
            return self._format_result(call.name, self._run(call))

        return run_tool_call(call, run, self.briefing.context, ToolRefusedError, SourceError)

    def _run(self, call: ToolCall) -> ToolResult:
        self.calls_left -= 1
        tool = find_tool(call.name, self.tools)
        arguments = _parse_arguments(call, tool)
        if (key := (tool.name, arguments.model_dump_json())) in self._done:
            raise ToolRefusedError("You already made this call.", "Use its result.")
        self._done.add(key)
        return tool.run(arguments)

    def _format_result(self, tool: str, result: ToolResult) -> str:
        found = sorted(result.evidence, key=lambda fact: not is_notable(fact))
        aliases = {_fact_key(fact): alias for alias, fact in self.briefing.shown.items()}
        shown = dict.fromkeys(filter(None, (aliases.get(_fact_key(fact)) for fact in found)))
        unseen = [fact for fact in found if _fact_key(fact) not in aliases]
        new = [self._register(fact, tool) for fact in unseen[:_MAX_NEW_FACTS_PER_CALL]]
        lines = [f"As shown before: {', '.join(shown)}"] if shown else []
        lines += self.briefing.digest(new, self.result_tokens * 2 // 3)
        if rest := unseen[_MAX_NEW_FACTS_PER_CALL:]:
            whose = listed(list(dict.fromkeys(fact.service for fact in rest)))
            abnormal = sum(fact.abnormal for fact in rest)
            lines.append(f"({counted(len(rest), 'more fact')} of {whose}, {abnormal} abnormal)")
        remarks = lines_that_fit(result.remarks, self.result_tokens - estimated_tokens(lines))
        self.briefing.private += [remark.removeprefix("e.g. ") for remark in remarks]
        return "\n".join([*lines, *remarks])

    def _register(self, fact: Evidence, tool: str) -> Evidence:
        """Give a new fact an id. A fact that was measured before keeps its id and figures."""
        for earlier in self.known:
            if _fact_key(earlier) == _fact_key(fact):
                return earlier
        added = with_task_id(fact.model_copy(update={"tool": tool}), self.task, len(self.known) + 1)
        self.known.append(added)
        return added


class WorkerNotes(BaseModel):
    """The model's final answer: what it saw, what stayed normal, and what it infers."""

    model_config = ConfigDict(extra="ignore")

    saw: list[Sentence] = Field(json_schema_extra={"maxItems": 4})
    normal: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 3})
    infers: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 3})


@dataclass(frozen=True)
class ToolLoop:
    """Follows up on an agent's sweep with a model. All agents share this loop."""

    session: Session
    skills: Skills
    question: str
    names: ServiceNames

    def __call__(self, worker: Worker, assignment: Assignment, swept: Finding) -> Iterator[Finding]:
        """Yield the finding after each round, so that a timeout keeps what was measured."""
        while True:
            room = self.session.max_prompt_tokens
            try:
                for fuller in self._converse(worker, assignment, swept):
                    yield (swept := fuller)
            except PromptTooLongError:  # start again with less, and with what has been measured
                if self.session.max_prompt_tokens >= room:
                    raise
            else:
                return

    def _converse(
        self, worker: Worker, assignment: Assignment, swept: Finding
    ) -> Iterator[Finding]:
        task, scope, room = assignment.task, assignment.scope, self.session.max_prompt_tokens
        upstream = [fact for earlier in assignment.upstream.values() for fact in earlier.evidence]
        facts = [*swept.evidence, *(fact for fact in upstream if fact.agent == task.agent)]
        if not (facts and worker.instructions()):
            return
        # Keep gaps separate, so that a model's failed query cannot degrade the sweep.
        context = replace(assignment.context, gaps=[])
        names = self.names.including([fact.service for fact in [*facts, *upstream]])
        briefing = Briefing(task.agent, scope, names, context, question=self.question)
        lead = Lead(scope, facts, names, context, assignment.calls, assignment.suspects)
        tools, max_calls = list(worker.tools(lead)), self.session.limits.tool_calls
        runner = _ToolRunner(tools, task, briefing, [*facts], max_calls, room // 6)
        request = self._first_request(worker, assignment, facts, briefing, runner)
        finding, reply = swept, None
        for _ in range(self.session.limits.task_rounds if runner.calls_left else 0):
            reply = self.session.ask(_trim_to_fit(request, room), context)
            room = self.session.max_prompt_tokens
            if not reply.tool_calls:
                break
            request.messages.extend(_run_round(reply, runner))
            measured = runner.known[len(facts) :]
            yield (finding := swept.model_copy(update={"evidence": (*swept.evidence, *measured)}))
            reply = None
            if runner.calls_left <= 0:
                break
        if not reply:
            request.messages.append(user_message(_FINAL_INSTRUCTION))
        answer = self.session.answer(_trim_to_fit(request, room), WorkerNotes, context, given=reply)
        gaps = (*finding.gaps, *self.session.tool_gaps(task.agent))
        finding = finding.model_copy(update={"gaps": gaps})
        yield finding.model_copy(update={"notes": tuple(_checked_notes(answer, briefing))})

    def _first_request(
        self,
        worker: Worker,
        assignment: Assignment,
        facts: list[Evidence],
        briefing: Briefing,
        runner: _ToolRunner,
    ) -> ChatRequest:
        task, scope, room = assignment.task, assignment.scope, self.session.max_prompt_tokens
        topic = " ".join([self.question, *(fact.statement for fact in facts if fact.abnormal)])
        text = f"{worker.instructions()}\n\n{load_prompt('worker')}"
        prompt = briefing.prompt(text, self.skills, topic, room // 8)
        services = listed(
            lines_that_fit(briefing.names.known, room // 12), most=len(briefing.names.known)
        )
        lines = [question_header(self.question, scope), f"Your task: {task.instruction}"]
        if runner.calls_left and (rounds := self.session.limits.task_rounds):
            calls = counted(runner.calls_left, "tool call")
            lines.append(f"You have {calls}, in {counted(rounds, 'round')}.")
        lines += [f"Services include: {services}", *suspect_lines(assignment.suspects, scope)]
        # Use half of the free space, and leave the rest for tool results.
        tokens = (room - estimated_tokens(prompt.text, runner.specs(), lines)) // 2
        first = [suspect.service for suspect in assignment.suspects[:1]]
        central = [*first, *briefing.names.named_in(task.instruction), *scope.services]
        lines += ["Evidence:", *briefing.digest(_by_relevance(facts, central), tokens * 2 // 3)]
        partly = {fact.service for fact in facts if not briefing.alias(fact)}
        if whole := sorted({fact.service for fact in facts} - partly):
            lines.append(f"That is your whole overview of {listed(whole, _MAX_NAMED_SERVICES)}.")
        found = (fact for finding in assignment.upstream.values() for fact in finding.evidence)
        others = [fact for fact in found if fact.agent != task.agent and is_notable(fact)]
        if borrowed := _by_relevance(others, central):
            few = borrowed[:_MAX_BORROWED_FACTS]
            lines += ["The other agents found, among more:", *briefing.digest(few, tokens // 3)]
        return ChatRequest(prompt, [user_message("\n".join(lines))], runner.specs())


def _parse_arguments(call: ToolCall, tool: Tool) -> BaseModel:
    if (arguments := next(json_objects(call.arguments), None)) is None:
        raise ToolRefusedError("The arguments are not a JSON object.", "Send them again.")
    return validate_arguments(tool, arguments)


def _fact_key(fact: Evidence) -> tuple[object, ...]:
    origin = fact.pattern.template if fact.pattern else fact.query
    # One query can serve several look-ups, which only their statements tell apart.
    statement = (fact.model_written or fact.subtype in DETAILS) and fact.statement
    labels = frozenset(fact.labels.items())
    return fact.service, fact.signal, fact.measure, origin, labels, statement


def _by_relevance(facts: list[Evidence], central: list[str]) -> list[Evidence]:
    """Return what changed, and what stayed normal in the central services. Those come first."""

    def interest(fact: Evidence) -> tuple[bool, bool, bool, float]:
        explains = bool(fact.change or fact.subtype in DETAILS)
        repeats = fact.signal in (*BACKGROUND, Signal.ALERT, Signal.EXCEPTIONS)
        return fact.service not in central, not explains, repeats, -fact.strength

    notable = sorted(filter(is_notable, facts), key=interest)
    normal = [fact for fact in facts if not is_notable(fact)]
    near = [fact for service in central for fact in normal if fact.service == service]
    noisy = [fact for fact in normal if fact.signal is Signal.LOG_ERRORS and fact.during]
    ordered = [*notable[:10], *(near if near or notable else normal), *noisy, *notable[10:]]
    return list({fact.id: fact for fact in ordered}.values())


def _run_round(reply: ChatReply, runner: _ToolRunner) -> Iterator[Json]:
    reply = replace(reply, tool_calls=reply.tool_calls[: runner.calls_left])
    yield reply.as_message()
    for call in reply.tool_calls:
        yield {"role": "tool", "tool_call_id": call.id, "content": runner.call(call)}


def _trim_to_fit(request: ChatRequest, tokens: int) -> ChatRequest:
    """Drop the oldest turns until the request fits, as some servers would cut it silently."""
    first, *turns = request.messages
    while turns and replace(request, messages=[first, *turns]).tokens > tokens:
        results = [i for i, turn in enumerate(turns) if turn["role"] == "tool"]
        results = [i for i in results if len(turns[i]["content"]) > 40]
        if len(results) > 1:
            turns[results[0]] = turns[results[0]] | {"content": "(left out for space)"}
        else:
            following = (i for i, turn in enumerate(turns) if i and turn["role"] != "tool")
            turns = turns[next(following, len(turns)) :]
    return replace(request, messages=[first, *turns])


def _checked_notes(answer: WorkerNotes, briefing: Briefing) -> Iterator[Note]:
    words = 0
    for kind in _NOTE_KINDS:
        for sentence in getattr(answer, kind):
            if not (checked := briefing.checked(sentence)):
                continue
            if (words := words + len(_WORD.findall(checked.text))) > _MAX_NOTE_WORDS:
                briefing.drop(checked.text, f"the finding is over {_MAX_NOTE_WORDS} words")
            else:
                yield Note(**checked.model_dump(), kind=kind)
