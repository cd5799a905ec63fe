"""What a worker is, and what it is handed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic import BaseModel

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.diagnosis import Tolerances
from opsagent.domain.events import Context
from opsagent.domain.evidence import Call, Evidence, Finding
from opsagent.domain.plan import Task
from opsagent.domain.scope import Scope
from opsagent.errors import ToolRefusedError


@dataclass(frozen=True, slots=True)
class Assignment:
    task: Task
    scope: Scope
    upstream: Mapping[str, Finding]  # by task id; a dependency that failed is absent
    context: Context
    calls: frozenset[Call] = frozenset()  # as far as they were known when the run began
    names: ServiceNames = field(default_factory=lambda: ServiceNames((), {}))
    tolerances: Tolerances = field(default_factory=Tolerances)  # by the run's names


class Worker(Protocol):
    """An available agent, as the plan sees it."""

    @property
    def id(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def lists_changes(self) -> bool: ...

    def sweep(self, assignment: Assignment) -> Finding: ...

    def instructions(self) -> str: ...

    def tools(self, lead: "Lead") -> Sequence["Tool"]: ...


class OfService(BaseModel):
    service: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    evidence: Sequence[Evidence] = ()  # measured by code
    remarks: Sequence[str] = ()  # for this worker's model alone


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    arguments: type[BaseModel]
    run: Callable[[Any], ToolResult]  # may raise ToolRefusedError


@dataclass(frozen=True, slots=True)
class Lead:
    """What a worker's tools start from."""

    scope: Scope
    swept: Sequence[Evidence]
    names: ServiceNames
    context: Context

    def service(self, asked: str) -> str:
        if len(found := self.names.resolve(asked)) != 1:
            nearest = ", ".join(self.names.nearest(asked, 5))
            raise ToolRefusedError("There is no such service.", f"The nearest are: {nearest}.")
        return found[0]


def stamped(fact: Evidence, task: Task, number: int) -> Evidence:
    """With an id that no task running beside this one can give."""
    return fact.model_copy(update={"id": f"{task.id}.{number}", "agent": task.agent})
