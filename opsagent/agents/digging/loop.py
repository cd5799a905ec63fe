"""Shows a worker's model its sweep, lets it call tools for a few rounds, and checks its finding."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from opsagent.agents.briefing import Briefing, Sentence, fitted, opening
from opsagent.agents.digging.toolbox import Toolbox
from opsagent.agents.prompts import prompt_text
from opsagent.agents.skills import Skills
from opsagent.agents.worker import Assignment, Lead, Worker
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.evidence import Evidence, Finding, Note
from opsagent.domain.scope import Scope
from opsagent.domain.signals import BACKGROUND, Signal
from opsagent.llm.chat import ChatReply, ChatRequest, Json, estimated_tokens, user
from opsagent.llm.session import Session
from opsagent.util.units import counted, listed

MAX_WORDS = 300
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")
_MAX_CALLS_A_ROUND = 4
_LAST_CALL = "Call no more tools. Reply with only the JSON object."
_KINDS: tuple[Literal["saw", "normal", "infers"], ...] = ("saw", "normal", "infers")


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
