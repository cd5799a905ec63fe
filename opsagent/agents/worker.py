"""What a worker is, and what it is handed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from opsagent.domain.context import Context
from opsagent.domain.evidence import Finding
from opsagent.domain.plan import Task
from opsagent.domain.scope import Scope


@dataclass(frozen=True, slots=True)
class Assignment:
    task: Task
    scope: Scope
    upstream: Mapping[str, Finding]  # by task id; a dependency that failed is absent
    context: Context


class Worker(Protocol):
    id: str
    description: str

    def unavailable(self) -> str | None:
        """Why it cannot run, and how to change that; None where it can."""

    def sweep(self, assignment: Assignment) -> Finding:
        """A fixed overview, in a few aggregate queries."""
