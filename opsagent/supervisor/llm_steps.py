"""The model's steps in an investigation: it plans, runs extra queries and sums up."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from opsagent.agents.registry import Registry
from opsagent.agents.skills import Skills, build_prompt, load_prompt
from opsagent.agents.tool_loop import ToolLoop, lines_that_fit, question_header
from opsagent.domain.events import Context, Listener, Planned
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT, Plan, Task
from opsagent.domain.report import DiagnosedFindings, Summary
from opsagent.errors import ModelError, PlanError
from opsagent.llm.chat import ChatRequest, user_message
from opsagent.llm.client import Client
from opsagent.llm.session import Session
from opsagent.report.llm_summary import summarise_with_model
from opsagent.supervisor.planner import REPORT_INSTRUCTION, ProposedPlan, rule_plan, validate
from opsagent.supervisor.scope import Scoped
from opsagent.util.concurrency import Deadline
from opsagent.util.text import one_line

_PLANNER = "planner"
_MAX_TASKS_READ = 20
_MAX_SERVICES = 3


class _ProposedTask(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    agent: str
    instruction: str = ""
    depends_on: list[str] = []


class _Proposal(BaseModel):
    services: list[str] = Field(default=[], json_schema_extra={"maxItems": _MAX_SERVICES})
    tasks: list[_ProposedTask] = Field(json_schema_extra={"maxItems": 6})


@dataclass(frozen=True)
class LlmSteps:
    """What a model does in one run. It proposes, and code checks each proposal."""

    client: Client
    skill_folders: Sequence[Path]
    timeout: float
    mask: Callable[[str], str]
    scoped: Scoped
    emit: Listener

    @cached_property
    def session(self) -> Session:
        return Session(self.client, self.mask)

    @cached_property
    def skills(self) -> Skills:
        return Skills(self.skill_folders, self.mask)

    def plan(self, registry: Registry) -> ProposedPlan:
        context = self._context("planner")
        return _plan_with_model(self.scoped, registry, self.session, context)

    def tool_loop(self) -> ToolLoop:
        return ToolLoop(self.session, self.skills, self.scoped.question, self.scoped.names)

    def sum_up(self, findings: DiagnosedFindings, by_rules: Summary) -> Summary:
        names, context = self.scoped.names, self._context("summary")
        return summarise_with_model(findings, by_rules, self.session, self.skills, names, context)

    def _context(self, role: str) -> Context:
        return Context(role, Deadline(self.timeout), self.emit, self.mask)


def _plan_with_model(
    scoped: Scoped, registry: Registry, session: Session, context: Context
) -> ProposedPlan:
    """Ask the model for a plan. It can add tasks, but every agent still sweeps."""
    workers = registry.available
    by_rules = rule_plan(workers.values()) if scoped.operational else Plan()
    raw, services, gaps = Plan(), [], []
    try:
        proposal = session.answer(_planning_request(scoped, registry, session), _Proposal, context)
        raw = _as_plan(proposal)
        if not scoped.scope.services:
            services = [name for given in proposal.services for name in scoped.names.resolve(given)]
        if raw.tasks or not scoped.operational:
            plan = _with_every_sweep(raw, registry)
        else:
            plan = _fallback(by_rules, "the model's plan was empty")
    except (ModelError, PlanError) as error:
        plan = _fallback(by_rules, "the model gave no usable plan")
        gaps.append(Gap.of_model(_PLANNER, error))
    context.emit(Planned(raw, plan))
    return ProposedPlan(plan, tuple(dict.fromkeys(services))[:_MAX_SERVICES], tuple(gaps))


def _planning_request(scoped: Scoped, registry: Registry, session: Session) -> ChatRequest:
    known = lines_that_fit(
        dict.fromkeys([*scoped.scope.services, *scoped.names.known]), session.max_prompt_tokens // 2
    )
    lines = [
        question_header(scoped.question, scoped.scope),
        f"Known services: {', '.join(known)}",
        "Agents:",
    ]
    lines += [f"- {worker.id}: {worker.description}" for worker in registry.available.values()]
    return ChatRequest(
        build_prompt(_PLANNER, load_prompt(_PLANNER)), [user_message("\n".join(lines))]
    )


def _as_plan(proposal: _Proposal) -> Plan:
    def name(text: str) -> str:
        return re.sub(r"[^\w-]+", "-", text.strip())[:40]

    tasks = [
        Task(
            id=name(task.id),
            agent=name(task.agent),
            instruction=one_line(task.instruction, 300),
            depends_on=tuple(map(name, task.depends_on[:_MAX_TASKS_READ])),
        )
        for task in proposal.tasks[:_MAX_TASKS_READ]
    ]
    return Plan(tasks=tuple(tasks))


def _fallback(by_rules: Plan, why: str) -> Plan:
    return by_rules.model_copy(update={"repairs": (f"Planned by rules: {why}.",)})


def _with_every_sweep(raw: Plan, registry: Registry) -> Plan:
    """Validate the plan, and give each available worker exactly one sweep."""
    workers = registry.available
    if not (plan := validate(_with_report_task(raw), workers)).tasks:
        return plan
    tasks, repairs = list(plan.investigating), list(plan.repairs)
    for missing in (id_ for id_ in workers if all(task.agent != id_ for task in plan.tasks)):
        # No id from a model has a colon.
        tasks.append(
            Task(id=f"sweep:{missing}", agent=missing, instruction=workers[missing].description)
        )
        repairs.append(f"Added a task for {missing}, which the plan left out.")
    plan = validate(Plan(tasks=(*tasks, plan.tasks[-1]), repairs=tuple(repairs)), workers)
    by_id, sweep_of = {task.id: task for task in plan.investigating}, dict[str, str]()
    for id_ in TopologicalSorter({t.id: t.depends_on for t in by_id.values()}).static_order():
        task = by_id[id_]
        if (sweep := sweep_of.setdefault(task.agent, id_)) != id_:
            needs = tuple(dict.fromkeys([*task.depends_on, sweep]))
            by_id[id_] = task.model_copy(update={"sweeps": False, "depends_on": needs})
    if sweep_of.keys() != workers.keys():
        raise PlanError("Its plan leaves no room for every agent.")
    return plan.model_copy(update={"tasks": (*by_id.values(), plan.tasks[-1])})


def _with_report_task(raw: Plan) -> Plan:
    """Add the report task. The model is told to leave it out, so this is not noted as a repair."""
    if not raw.tasks or any(task.agent == REPORT_AGENT for task in raw.tasks):
        return raw
    ids = tuple(dict.fromkeys(task.id for task in raw.tasks))
    report = Task(
        id="report" if "report" not in ids else "report:2",
        agent=REPORT_AGENT,
        instruction=REPORT_INSTRUCTION,
        depends_on=ids,
    )
    return Plan(tasks=(*raw.tasks, report))
