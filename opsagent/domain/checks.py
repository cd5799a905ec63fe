"""What `doctor`, `services` and `agents` found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from opsagent.domain.scope import Scope
from opsagent.errors import OpsagentError

# Listed among a service's signals: every signal of the logs needs only that there are lines.
LOGS = "logs"


class Subject(StrEnum):
    SETTINGS = "settings"
    METRICS = "metrics"
    LOGS = "logs"
    ALERTS = "alerts"
    AGENTS = "agents"
    MODEL = "model"
    SERVICES = "services"


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"  # left out by choice
    WARNING = "warning"  # investigations work, but see less than they could
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class Check:
    subject: Subject
    status: Status
    text: str
    fix: str = ""
    details: tuple[str, ...] = ()
    services: tuple[str, ...] = ()  # all that it is about; the text names only a few

    @classmethod
    def of_error(cls, subject: Subject, error: OpsagentError) -> "Check":
        return cls(subject, Status.FAULT, error.problem, error.fix)


@dataclass(frozen=True, slots=True)
class Checkup:
    checks: tuple[Check, ...]
    scope: Scope | None = None  # None where no source was asked
    has_data: bool = False

    def having(self, status: Status) -> list[Check]:
        return [check for check in self.checks if check.status is status]


@dataclass(frozen=True, slots=True)
class ListedService:
    name: str  # as --service takes it
    signals: tuple[str, ...]
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Listing:
    scope: Scope
    services: tuple[ListedService, ...]
    problems: tuple[Check, ...]
    degraded: bool  # a source failed or answered in part, so services may be missing


class AgentState(StrEnum):
    ON = "on"
    OFF = "off"
    BROKEN = "broken"


@dataclass(frozen=True, slots=True)
class ListedAgent:
    id: str
    origin: str
    description: str
    state: AgentState
    reason: str  # why it is not on
    tools: tuple[str, ...]
    settings: tuple[str, ...]  # its tables
