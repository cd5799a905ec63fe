"""The results of the `doctor`, `services` and `agents` commands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from opsagent.domain.scope import Scope
from opsagent.errors import OpsagentError

# Stands for all log signals in a service's listing, since each of them only needs log lines.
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
    NOTE = "note"  # something optional is not configured
    WARNING = "warning"  # investigations work, but see less than they could
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class Check:
    """The result of one check by `doctor`, with a fix if something is wrong."""

    subject: Subject
    status: Status
    text: str
    fix: str = ""
    details: tuple[str, ...] = ()
    services: tuple[str, ...] = ()  # every service affected; the text names only a few

    @classmethod
    def of_error(cls, subject: Subject, error: OpsagentError) -> "Check":
        return cls(subject, Status.FAULT, error.problem, error.fix)


@dataclass(frozen=True, slots=True)
class Checkup:
    """The results of all the checks of one `doctor` run."""

    checks: tuple[Check, ...]
    scope: Scope | None = None  # None if no source was queried
    has_data: bool = False
    unread_metrics: tuple[str, ...] = ()  # every metric that no signal is read from

    def having(self, status: Status) -> list[Check]:
        return [check for check in self.checks if check.status is status]


@dataclass(frozen=True, slots=True)
class ListedService:
    name: str  # spelled as --service accepts it
    signals: tuple[str, ...]
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ServiceListing:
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
    reason: str  # why it is off or broken
    tools: tuple[str, ...]
    settings: tuple[str, ...]  # the names of its tables in the settings file
