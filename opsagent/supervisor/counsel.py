"""A model's part in one run: it plans, digs and words the summary. It decides nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from opsagent.agents.registry import Registry
from opsagent.agents.skills import Skills
from opsagent.agents.tool_loop import ToolLoop
from opsagent.domain.events import Context, Listener
from opsagent.domain.report import DiagnosedFindings, Summary
from opsagent.llm.client import Client
from opsagent.llm.session import Session
from opsagent.report.llm_summary import sum_up_with_model
from opsagent.supervisor.model_planner import plan_with_model
from opsagent.supervisor.planner import ProposedPlan
from opsagent.supervisor.scope import Scoped
from opsagent.util.concurrency import Deadline


@dataclass(frozen=True)
class LlmSteps:
    client: Client
    skill_folders: Sequence[Path]
    timeout: float
    mask: Callable[[str], str]
    question: str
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
        return plan_with_model(self.question, self.scoped, registry, self.session, context)

    def tool_loop(self) -> ToolLoop:
        return ToolLoop(self.session, self.skills, self.question, self.scoped.names)

    def sum_up(self, case: DiagnosedFindings, by_rules: Summary) -> Summary:
        names, context = self.scoped.names, self._context("summary")
        return sum_up_with_model(case, by_rules, self.session, self.skills, names, context)

    def _context(self, role: str) -> Context:
        return Context(role, Deadline(self.timeout), self.emit, self.mask)
