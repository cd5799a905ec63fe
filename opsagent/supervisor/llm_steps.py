"""The model's steps in an investigation: it plans the follow-ups, runs them and sums up."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, Field

from opsagent.agents.base import Lead, Worker
from opsagent.agents.briefing import (
    Briefing,
    call_lines,
    is_notable,
    lines_that_fit,
    question_header,
    suspect_lines,
)
from opsagent.agents.plugin_guard import call_with_timeout
from opsagent.agents.skills import Skills, build_prompt, load_prompt
from opsagent.agents.tool_loop import ToolLoop
from opsagent.domain.events import Context, Listener, Planned, SentenceDropped
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import Plan, Task
from opsagent.domain.report import DiagnosedFindings, Summary
from opsagent.errors import ModelError, OpsagentError
from opsagent.llm.chat import ChatRequest, estimated_tokens, user_message
from opsagent.llm.client import Client
from opsagent.llm.session import Session
from opsagent.report.llm_summary import ModelSummary, Rerank
from opsagent.report.translation import Translator
from opsagent.supervisor.planner import MAX_FOLLOW_UPS, ProposedPlan
from opsagent.supervisor.scope import Scoped
from opsagent.util.concurrency import Deadline
from opsagent.util.text import excerpt, one_line

_PLANNER = "planner"
_MAX_TASKS_READ = 20
_MAX_SERVICES = 3
_MAX_INSTRUCTION_LENGTH = 800


class _ProposedTask(BaseModel):
    agent: str
    instruction: str = ""


class _Proposal(BaseModel):
    operational: bool = False
    services: list[str] = Field(default=[], json_schema_extra={"maxItems": _MAX_SERVICES})
    tasks: list[_ProposedTask] = Field(json_schema_extra={"maxItems": MAX_FOLLOW_UPS})


@dataclass(frozen=True)
class LlmSteps:
    """What a model does in one run. It proposes, and code checks each proposal."""

    client: Client
    skill_folders: Sequence[Path]
    timeout: float
    mask: Callable[[str], str]
    workers: Mapping[str, Worker]
    scoped: Scoped
    emit: Listener

    @cached_property
    def session(self) -> Session:
        return Session(self.client, self.mask)

    @cached_property
    def skills(self) -> Skills:
        return Skills(self.skill_folders, self.mask)

    def plan(self, sweeps: ProposedPlan, findings: DiagnosedFindings | None) -> ProposedPlan:
        """Add the model's follow-ups to the sweeps.

        Without `findings` the sweeps have not run, as rules did not take the question up. The plan
        is then empty, unless the model does.
        """
        scoped, context = self.scoped, self._context(_PLANNER)
        agents = [self._agent_line(task, context) for task in sweeps.plan.sweeps]

        def ask() -> _Proposal:
            room = self.session.max_prompt_tokens
            request = _planning_request(scoped, agents, findings, room, context)
            return self.session.answer(request, _Proposal, context)

        proposal, gaps = _Proposal(tasks=[]), sweeps.gaps
        try:
            proposal = self.session.fitting(ask)
        except ModelError as error:
            gaps += (Gap.of_model(_PLANNER, error),)
        raw = Plan(tasks=tuple(map(_as_task, proposal.tasks[:_MAX_TASKS_READ], _task_ids())))
        for task in proposal.tasks[:_MAX_TASKS_READ]:
            if len(one_line(task.instruction)) > _MAX_INSTRUCTION_LENGTH:
                why = f"its middle was cut, as a task has {_MAX_INSTRUCTION_LENGTH} characters"
                context.emit(SentenceDropped(_PLANNER, excerpt(task.instruction, 600), why))
        taken_up = findings or proposal.operational or raw.tasks
        proposed = sweeps.with_follow_ups(raw.tasks) if taken_up else ProposedPlan(Plan())
        context.emit(Planned(raw, proposed.plan))
        named = [] if scoped.scope.services else proposal.services
        services = dict.fromkeys(name for given in named for name in scoped.names.resolve(given))
        return replace(proposed, services=tuple(services)[:_MAX_SERVICES], gaps=gaps)

    def tool_loop(self) -> ToolLoop:
        return ToolLoop(self.session, self.skills, self.scoped.question, self.scoped.names)

    def sum_up(
        self, findings: DiagnosedFindings, by_rules: Summary, rerank: Rerank
    ) -> tuple[DiagnosedFindings, Summary]:
        """Return the findings with the model's hypotheses weighed, and the summary of those."""
        session, names = self.session, self.scoped.names
        translator = Translator(session, findings, names, lambda: self._context("translator"))
        writer = ModelSummary(session, self.skills, names, self._context("summary"), translator)
        return writer.sum_up(findings, by_rules, rerank)

    def _agent_line(self, sweep: Task, context: Context) -> str:
        """Describe an agent with its tools, which decide what a task can ask of it."""
        lead = Lead(self.scoped.scope, (), self.scoped.names, context)

        def names() -> str:
            return ", ".join(tool.name for tool in self.workers[sweep.agent].tools(lead))

        try:
            tools = call_with_timeout("list its tools", names, self.timeout)
        except OpsagentError:  # a plugin's fault, which a task for it would report
            tools = ""
        return f"- {sweep.agent}: {sweep.instruction} Tools: {one_line(tools, 300) or 'none'}"

    def _context(self, role: str) -> Context:
        return Context(role, Deadline(self.timeout), self.emit, self.mask)


def _planning_request(
    scoped: Scoped,
    agents: Sequence[str],
    findings: DiagnosedFindings | None,
    room: int,
    context: Context,
) -> ChatRequest:
    prompt = build_prompt(_PLANNER, load_prompt(_PLANNER))
    known = lines_that_fit(dict.fromkeys([*scoped.scope.services, *scoped.names.known]), room // 4)
    lines = [
        question_header(scoped.question, scoped.scope),
        f"Known services: {', '.join(known)}",
        "Agents:",
        *agents,
    ]
    if findings:
        lines += [f"Verdict: {findings.verdict}", *suspect_lines(findings.suspects, scoped.scope)]
        lines += call_lines(findings, room // 16)
        lines += [f"Failed branch: {task.agent} ({task.status})" for task in findings.failed_tasks]
        facts = [fact for fact in findings.evidence if is_notable(fact)] or findings.evidence
        tokens = (room - estimated_tokens(prompt.text, lines)) * 2 // 3
        briefing = Briefing(_PLANNER, scoped.scope, scoped.names, context)
        lines += ["Evidence:", *briefing.digest(facts, tokens)]
    return ChatRequest(prompt, [user_message("\n".join(lines))])


def _task_ids() -> list[str]:
    return [f"follow-up-{number}" for number in range(1, _MAX_TASKS_READ + 1)]


def _as_task(task: _ProposedTask, id_: str) -> Task:
    agent = re.sub(r"[^\w-]+", "-", task.agent.strip())[:40]
    instruction = excerpt(task.instruction, _MAX_INSTRUCTION_LENGTH)
    return Task(id=id_, agent=agent, instruction=instruction, sweeps=False)
