"""Lets a worker's model call tools for a few rounds, and checks what it says."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from opsagent.agents.base import Assignment, Lead, Tool, ToolResult, Worker, stamped
from opsagent.agents.skills import Skills, prompt_for, prompt_text
from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.factcheck import fault_in
from opsagent.domain.events import Context, SentenceDropped, SkillsGiven
from opsagent.domain.evidence import Evidence, Finding, Note, Statement
from opsagent.domain.plan import Task
from opsagent.domain.scope import Scope
from opsagent.domain.signals import BACKGROUND, Signal
from opsagent.errors import SourceError, ToolRefusedError
from opsagent.llm.chat import ChatReply, ChatRequest, Json, Prompt, ToolCall, estimated_tokens, user
from opsagent.llm.client import json_objects
from opsagent.llm.session import Session, answer_to, arguments_for, spec_of, tool_named
from opsagent.util.text import one_line
from opsagent.util.units import counted, listed

_ID = r"(?<![A-Za-z0-9_-])E\d{1,3}(?![A-Za-z0-9_-])"
_CITATION = re.compile(rf"\s*[\[(（]\s*{_ID}(?:\s*[,，、;–]\s*{_ID})*\s*[\])）]")
_QUESTION_CHARACTERS = 400

_MAX_FACTS_A_CALL = 12

MAX_WORDS = 300
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")
_MAX_CALLS_A_ROUND = 4
_LAST_CALL = "Call no more tools. Reply with only the JSON object."
_KINDS: tuple[Literal["saw", "normal", "infers"], ...] = ("saw", "normal", "infers")


class Sentence(BaseModel):
    """As a model writes it: unchecked."""

    text: str
    evidence: list[str] = []


def opening(question: str, scope: Scope) -> str:
    return f"Question: {one_line(question, _QUESTION_CHARACTERS)}\nWindow: {scope.describe()}"


def fitted(lines: Iterable[str], tokens: int) -> list[str]:
    """The first lines, as many as fit."""
    kept = []
    for line in lines:
        if (tokens := tokens - estimated_tokens([line])) < 0:
            break
        kept.append(line)
    return kept


@dataclass
class Briefing:
    """One role's view. Its ids are its own, so it can cite only what it was shown."""

    role: str
    scope: Scope
    names: ServiceNames
    context: Context
    shown: dict[str, Evidence] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)  # raw lines that it must not pass on

    def prompt(self, text: str, skills: Skills, about: str, tokens: int) -> Prompt:
        chosen = skills.choose(self.role, about, tokens)
        if chosen:
            self.context.emit(SkillsGiven(self.role, tuple(skill.name for skill in chosen)))
        return prompt_for(self.role, text, [skill.text for skill in chosen])

    def digest(self, facts: Iterable[Evidence], tokens: int) -> list[str]:
        """A line a fact, with templates and counts but no example line and no sample."""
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
        """Another role's sentences, where all that they cite has been shown here."""
        aliases = {fact.id: alias for alias, fact in self.shown.items()}
        return [
            f"{one.by or 'code'}: {one.text} [{', '.join(aliases[id_] for id_ in one.evidence)}]"
            for one in statements
            if aliases.keys() >= set(one.evidence)
        ]

    def checked(self, sentence: Sentence, *, advice: bool = False) -> Statement | None:
        """None, and counted, where the evidence that it cites does not bear it out."""
        raw = one_line(self.context.mask(sentence.text))
        aliases = re.findall(_ID, " ".join([*sentence.evidence, raw]))
        # Ids that are part of the sentence would mean nothing under the report's numbering.
        text = re.sub(_ID, "the evidence", _CITATION.sub("", raw)).replace("`", "")
        cited = [self.shown[alias] for alias in dict.fromkeys(aliases) if alias in self.shown]
        if unknown := [alias for alias in aliases if alias not in self.shown]:
            fault: str | None = f"there is no evidence {unknown[0]}"
        elif any(line in text and not _in_evidence(line, cited) for line in self.private):
            fault = "it repeats a raw log line"
        else:
            fault = fault_in(text, cited, self.scope, self.names, advice=advice)
        if fault:
            self.drop(raw, fault)
            return None
        return Statement(text=text, evidence=tuple(fact.id for fact in cited), by=self.role)

    def drop(self, text: str, reason: str) -> None:
        self.context.emit(SentenceDropped(self.role, one_line(text, 600), reason))


def _in_evidence(line: str, cited: Sequence[Evidence]) -> bool:
    return any(line in fact.statement for fact in cited)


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


class WorkerNotes(BaseModel):
    model_config = ConfigDict(extra="ignore")

    saw: list[Sentence] = Field(json_schema_extra={"maxItems": 4})
    normal: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 3})
    infers: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 3})


@dataclass(frozen=True)
class ToolLoop:
    session: Session
    skills: Skills
    question: str
    names: ServiceNames

    def __call__(self, worker: Worker, assignment: Assignment, swept: Finding) -> Iterator[Finding]:
        task, scope, room = assignment.task, assignment.scope, self.session.room
        upstream = [fact for found in assignment.upstream.values() for fact in found.evidence]
        own = [*swept.evidence, *(fact for fact in upstream if fact.agent == task.agent)]
        if not (own and worker.instructions()):
            return
        # Its own list of gaps: what a model's query meets must not degrade the sweep.
        context = replace(assignment.context, gaps=[])
        names = self.names.including([fact.service for fact in [*own, *upstream]])
        briefing = Briefing(task.agent, scope, names, context)
        tools = list(worker.tools(Lead(scope, own, names, context)))
        toolbox = Toolbox(tools, task, briefing, [*own], self.session.limits.tool_calls, room // 6)
        question = self._opening(worker, assignment, own, briefing, toolbox)
        found, reply = swept, None
        for _ in range(self.session.limits.rounds if toolbox.calls_left else 0):
            reply = self.session.ask(_within(question, room), context)
            if not reply.tool_calls:
                break
            question.messages.extend(_round(reply, toolbox))
            dug = toolbox.known[len(own) :]
            yield (found := swept.model_copy(update={"evidence": (*swept.evidence, *dug)}))
            reply = None
            if toolbox.calls_left <= 0:
                break
        if not reply:
            question.messages.append(user(_LAST_CALL))
        answer = self.session.answer(_within(question, room), WorkerNotes, context, given=reply)
        yield found.model_copy(update={"notes": tuple(_notes(answer, briefing))})

    def _opening(
        self,
        worker: Worker,
        assignment: Assignment,
        own: list[Evidence],
        briefing: Briefing,
        toolbox: Toolbox,
    ) -> ChatRequest:
        task, room = assignment.task, self.session.room
        about = " ".join([self.question, *(fact.statement for fact in own if fact.abnormal)])
        text = f"{worker.instructions()}\n\n{prompt_text('worker')}"
        prompt = briefing.prompt(text, self.skills, about, room // 8)
        services = listed(fitted(briefing.names.known, room // 12), most=len(briefing.names.known))
        lines = [opening(self.question, assignment.scope), f"Your task: {task.instruction}"]
        lines += [f"Services include: {services}", "Evidence:"]
        # The rest is for the results of tools.
        tokens = (room - estimated_tokens(prompt.text, toolbox.specs(), lines)) // 2
        others = [
            f for found in assignment.upstream.values() for f in found.evidence if f not in own
        ]
        borrowed = [fact for fact in others if fact.abnormal and not fact.model_written]
        lines += (digest := briefing.digest(_by_interest(own, assignment.scope), tokens * 2 // 3))
        if hidden := len(own) - len(digest):
            lines.append(f"({counted(hidden, 'more fact')} not shown)")
        lines += briefing.digest(_by_interest(borrowed, assignment.scope), tokens // 6)
        notes = [note for found in assignment.upstream.values() for note in found.notes]
        lines += fitted(briefing.quoted(notes), tokens // 6)
        return ChatRequest(prompt, [user("\n".join(lines))], toolbox.specs())


def _by_interest(facts: list[Evidence], scope: Scope) -> list[Evidence]:
    """What changed, then what did not in the same services, or in those asked about."""
    changed = sorted(
        (fact for fact in facts if fact.moved),
        key=lambda fact: (fact.signal in BACKGROUND, -fact.strength),
    )
    central = list(dict.fromkeys([*scope.services, *(fact.service for fact in changed[:3])]))
    calm = [fact for fact in facts if not fact.moved]
    near = [fact for service in central for fact in calm if fact.service == service]
    noisy = [fact for fact in calm if fact.signal is Signal.LOG_ERRORS and fact.during]
    return list({f.id: f for f in [*changed[:10], *(near or calm), *noisy, *changed[10:]]}.values())


def _round(reply: ChatReply, toolbox: Toolbox) -> Iterator[Json]:
    reply = replace(reply, text="", tool_calls=reply.tool_calls[:_MAX_CALLS_A_ROUND])
    yield reply.as_message()
    for call in reply.tool_calls:
        yield {"role": "tool", "tool_call_id": call.id, "content": toolbox.call(call)}


def _within(question: ChatRequest, tokens: int) -> ChatRequest:
    """Forgets the oldest turns until it fits; some servers would cut the prompt silently."""
    first, *turns = question.messages
    while turns and replace(question, messages=[first, *turns]).tokens > tokens:
        spoken = [
            i
            for i, turn in enumerate(turns)
            if turn["role"] == "tool" and len(turn["content"]) > 40
        ]
        if len(spoken) > 1:
            turns[spoken[0]] = turns[spoken[0]] | {"content": "(left out for space)"}
        else:
            following = (i for i, turn in enumerate(turns) if i and turn["role"] != "tool")
            turns = turns[next(following, len(turns)) :]
    return replace(question, messages=[first, *turns])


def _notes(answer: WorkerNotes, briefing: Briefing) -> Iterator[Note]:
    words = 0
    for kind in _KINDS:
        for sentence in getattr(answer, kind):
            if not (checked := briefing.checked(sentence)):
                continue
            if (words := words + len(_WORD.findall(checked.text))) > MAX_WORDS:
                briefing.drop(checked.text, f"the finding is over {MAX_WORDS} words")
            else:
                yield Note(**checked.model_dump(), kind=kind)
