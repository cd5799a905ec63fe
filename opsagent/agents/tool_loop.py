"""Lets an agent's model call tools for a few rounds, and checks its sentences against the facts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from opsagent.agents.base import Assignment, Lead, Tool, ToolResult, Worker, with_task_id
from opsagent.agents.skills import Skills, build_prompt, load_prompt
from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.factcheck import find_problem
from opsagent.domain.events import Context, SentenceDropped, SkillsGiven
from opsagent.domain.evidence import Evidence, Finding, Note, Statement
from opsagent.domain.plan import Task
from opsagent.domain.scope import Scope
from opsagent.domain.signals import BACKGROUND, Signal
from opsagent.errors import SourceError, ToolRefusedError
from opsagent.llm.chat import (
    ChatReply,
    ChatRequest,
    Json,
    Prompt,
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
from opsagent.util.text import one_line
from opsagent.util.units import counted, listed

_MAX_QUESTION_LENGTH = 400
_MAX_CALLS_PER_ROUND = 4
_MAX_FACTS_PER_CALL = 12
_MAX_NOTE_WORDS = 300
_FINAL_INSTRUCTION = "Call no more tools. Reply with only the JSON object."
_NOTE_KINDS: tuple[Literal["saw", "normal", "infers"], ...] = ("saw", "normal", "infers")

_FACT_ID = r"(?<![A-Za-z0-9_-])E\d{1,3}(?![A-Za-z0-9_-])"
_CITATION = re.compile(rf"\s*[\[(（]\s*{_FACT_ID}(?:\s*[,，、;–]\s*{_FACT_ID})*\s*[\])）]")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # two CJK characters are a word


class Sentence(BaseModel):
    """A sentence as the model wrote it, not yet checked."""

    text: str
    evidence: list[str] = []


def question_header(question: str, scope: Scope) -> str:
    """Return the first lines of a request to the model: the question and the window."""
    return f"Question: {one_line(question, _MAX_QUESTION_LENGTH)}\nWindow: {scope.describe()}"


def lines_that_fit(lines: Iterable[str], tokens: int) -> list[str]:
    """Return the first lines that together fit in `tokens`."""
    kept = []
    for line in lines:
        if (tokens := tokens - estimated_tokens([line])) < 0:
            break
        kept.append(line)
    return kept


@dataclass
class Briefing:
    """The facts shown to one role, under ids of its own so that it can cite no others."""

    role: str
    scope: Scope
    names: ServiceNames
    context: Context
    shown: dict[str, Evidence] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)  # log lines that it must not repeat
    question: str = ""

    def prompt(self, text: str, skills: Skills, topic: str, tokens: int) -> Prompt:
        """Return the role's prompt, with the skills that match `topic` and fit in `tokens`."""
        chosen = skills.choose(self.role, topic, tokens)
        if chosen:
            self.context.emit(SkillsGiven(self.role, tuple(skill.name for skill in chosen)))
        return build_prompt(self.role, text, [skill.text for skill in chosen])

    def digest(self, facts: Iterable[Evidence], tokens: int) -> list[str]:
        """Return a line for each fact that fits, and mark it as shown. No raw line is included."""
        lines = []
        for fact in facts:
            alias = self.alias(fact) or f"E{len(self.shown) + 1}"
            state = "ABNORMAL" if fact.abnormal else "normal"
            line = f"{alias} {fact.service} {state}: {fact.statement}"
            if (tokens := tokens - estimated_tokens([line])) < 0:
                break
            self.shown[alias] = fact
            lines.append(line)
        return lines

    def alias(self, fact: Evidence) -> str | None:
        return next((alias for alias, known in self.shown.items() if known.id == fact.id), None)

    def quoted(self, statements: Iterable[Statement]) -> list[str]:
        """Format other roles' statements, but only those whose evidence has all been shown."""
        aliases = {fact.id: alias for alias, fact in self.shown.items()}
        return [
            f"{s.by or 'code'}: {s.text} [{', '.join(aliases[id_] for id_ in s.evidence)}]"
            for s in statements
            if aliases.keys() >= set(s.evidence)
        ]

    def checked(self, sentence: Sentence, *, advice: bool = False) -> Statement | None:
        """Return the sentence as a statement if its evidence supports it, or else drop it."""
        raw = one_line(sentence.text)
        aliases = re.findall(_FACT_ID, " ".join([*sentence.evidence, raw]))
        # Remove ids from the text, because the report numbers its evidence differently.
        text = re.sub(_FACT_ID, "the evidence", _CITATION.sub("", raw)).replace("`", "")
        cited = [self.shown[alias] for alias in dict.fromkeys(aliases) if alias in self.shown]
        if unknown := [alias for alias in aliases if alias not in self.shown]:
            fault: str | None = f"there is no evidence {unknown[0]}"
        elif any(line in text and not _in_evidence(line, cited) for line in self.private):
            fault = "it repeats a raw log line"
        else:
            fault = find_problem(
                text, cited, self.scope, self.names, advice=advice, question=self.question
            )
        if fault:
            self.drop(raw, fault)
            return None
        return Statement(text=text, evidence=tuple(fact.id for fact in cited), by=self.role)

    def drop(self, text: str, reason: str) -> None:
        self.context.emit(SentenceDropped(self.role, one_line(text, 600), reason))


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
        if self.calls_left < 0:
            raise ToolRefusedError("No tool calls are left.", "Give your answer.")
        tool = find_tool(call.name, self.tools)
        arguments = _parse_arguments(call, tool)
        if (key := (tool.name, arguments.model_dump_json())) in self._done:
            raise ToolRefusedError("You already made this call.", "Use its result.")
        self._done.add(key)
        return tool.run(arguments)

    def _format_result(self, tool: str, result: ToolResult) -> str:
        facts = [self._register(fact, tool) for fact in result.evidence[:_MAX_FACTS_PER_CALL]]
        lines = self.briefing.digest(facts, self.result_tokens * 2 // 3)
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
        task, scope, room = assignment.task, assignment.scope, self.session.max_prompt_tokens
        upstream = [fact for earlier in assignment.upstream.values() for fact in earlier.evidence]
        facts = [*swept.evidence, *(fact for fact in upstream if fact.agent == task.agent)]
        if not (facts and worker.instructions()):
            return
        # Keep gaps separate, so that a model's failed query cannot degrade the sweep.
        context = replace(assignment.context, gaps=[])
        names = self.names.including([fact.service for fact in [*facts, *upstream]])
        briefing = Briefing(task.agent, scope, names, context, question=self.question)
        tools = list(worker.tools(Lead(scope, facts, names, context)))
        max_calls = self.session.limits.tool_calls
        runner = _ToolRunner(tools, task, briefing, [*facts], max_calls, room // 6)
        request = self._first_request(worker, assignment, facts, briefing, runner)
        finding, reply = swept, None
        for _ in range(self.session.limits.rounds if runner.calls_left else 0):
            reply = self.session.ask(_trim_to_fit(request, room), context)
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
        task, room = assignment.task, self.session.max_prompt_tokens
        topic = " ".join([self.question, *(fact.statement for fact in facts if fact.abnormal)])
        text = f"{worker.instructions()}\n\n{load_prompt('worker')}"
        prompt = briefing.prompt(text, self.skills, topic, room // 8)
        services = listed(
            lines_that_fit(briefing.names.known, room // 12), most=len(briefing.names.known)
        )
        lines = [question_header(self.question, assignment.scope), f"Your task: {task.instruction}"]
        lines += [f"Services include: {services}", "Evidence:"]
        # Use half of the free space, and leave the rest for tool results.
        tokens = (room - estimated_tokens(prompt.text, runner.specs(), lines)) // 2
        upstream = assignment.upstream.values()
        others = [fact for finding in upstream for fact in finding.evidence if fact not in facts]
        borrowed = [fact for fact in others if fact.abnormal and not fact.model_written]
        digest = briefing.digest(_by_relevance(facts, assignment.scope), tokens * 2 // 3)
        lines += digest
        if hidden := len(facts) - len(digest):
            lines.append(f"({counted(hidden, 'more fact')} not shown)")
        lines += briefing.digest(_by_relevance(borrowed, assignment.scope), tokens // 6)
        notes = [note for finding in assignment.upstream.values() for note in finding.notes]
        lines += lines_that_fit(briefing.quoted(notes), tokens // 6)
        return ChatRequest(prompt, [user_message("\n".join(lines))], runner.specs())


def _parse_arguments(call: ToolCall, tool: Tool) -> BaseModel:
    if (arguments := next(json_objects(call.arguments), None)) is None:
        raise ToolRefusedError("The arguments are not a JSON object.", "Send them again.")
    return validate_arguments(tool, arguments)


def _fact_key(fact: Evidence) -> tuple[object, ...]:
    origin = fact.pattern.template if fact.pattern else fact.query
    statement = fact.model_written and fact.statement
    return fact.service, fact.signal, fact.measure, origin, fact.labels, statement


def _by_relevance(facts: list[Evidence], scope: Scope) -> list[Evidence]:
    """Order facts: what changed, then what stayed normal in those or the requested services."""
    changed = sorted(
        (fact for fact in facts if fact.moved),
        key=lambda fact: (fact.signal in BACKGROUND, -fact.strength),
    )
    central = list(dict.fromkeys([*scope.services, *(fact.service for fact in changed[:3])]))
    normal = [fact for fact in facts if not fact.moved]
    near = [fact for service in central for fact in normal if fact.service == service]
    noisy = [fact for fact in normal if fact.signal is Signal.LOG_ERRORS and fact.during]
    ordered = [*changed[:10], *(near or normal), *noisy, *changed[10:]]
    return list({fact.id: fact for fact in ordered}.values())


def _run_round(reply: ChatReply, runner: _ToolRunner) -> Iterator[Json]:
    reply = replace(reply, tool_calls=reply.tool_calls[:_MAX_CALLS_PER_ROUND])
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


def _in_evidence(line: str, cited: Sequence[Evidence]) -> bool:
    return any(line in fact.statement for fact in cited)
