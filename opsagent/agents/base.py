"""The `Agent` class, and what an agent is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from pydantic import BaseModel

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.checks import Check
from opsagent.domain.diagnosis import Tolerances
from opsagent.domain.events import Context
from opsagent.domain.evidence import Call, Evidence, Finding
from opsagent.domain.plan import Task
from opsagent.domain.scope import Place, Scope
from opsagent.errors import OutOfTimeError, SourceError, ToolRefusedError
from opsagent.settings.connections import ServerSettings
from opsagent.sources.protocols import (
    AlertSource,
    Feed,
    LogSource,
    MetricSource,
    PromqlSource,
    Record,
)

if TYPE_CHECKING:
    from opsagent.demo.simulation import Simulation
    from opsagent.http.client import JsonApi
    from opsagent.sources.files.data_file import DataFile
    from opsagent.sources.prometheus.source import DirectPromql

_SHARE_OF_TIME_LEFT = 0.7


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


Table = TypeVar("Table", bound=BaseModel)


@dataclass(frozen=True)
class _Configured:
    tables: Mapping[str, BaseModel] = field(default_factory=dict, repr=False)

    def settings(self, table: str, model: type[Table]) -> Table:
        """One of the tables that the agent declared."""
        found = self.tables.get(table)
        return found if isinstance(found, model) else model()


@dataclass(frozen=True)
class Host(_Configured):
    """The run's sources, whether servers, files, a recording or the demo. All are masked."""

    metrics: MetricSource | None = None
    logs: LogSource | None = None
    promql: PromqlSource | None = None
    feeds: Sequence[Feed[Any]] = ()  # the agent's own
    places: Callable[[], Mapping[str, Place]] = field(default=dict, repr=False)
    alerts: AlertSource | None = None

    def namespace_of(self, service: str) -> str | None:
        """Of a service under the run's name for it; None where no source says."""
        place = self.places().get(service)
        return place.labels.get("namespace") if place else None


@dataclass(frozen=True)
class Setup(_Configured):
    """What an agent opens its live feeds with."""

    prometheus: Sequence["DirectPromql"] = ()  # one a tenant; none where it is not configured
    namespaces: Sequence[str] = ()  # from --namespace
    mask: Callable[[str], str] = str

    def json_api(self, product: str, server: ServerSettings) -> "JsonApi":
        """Messages take the product's name, in lower case, for that of its settings table."""
        from opsagent.http.client import JsonApi

        return JsonApi(product, server, self.mask)


class Agent(ABC):
    """Only `id`, `description` and `sweep` are needed. One instance serves one run."""

    id: ClassVar[str]
    description: ClassVar[str]  # one sentence, which the planner reads
    settings: ClassVar[Mapping[str, type[BaseModel]]] = {}  # by table; each field has a default
    record: ClassVar[type[Record]] = Record  # what its feeds give
    lists_changes: ClassVar[bool] = False  # its sweep is then asked for `--since deploy`
    skills: ClassVar[Path | None] = None  # a folder of NAME/SKILL.md

    def __init__(self, host: Host) -> None:
        self.host = host

    def unavailable(self) -> str | None:
        """Why it cannot run, and how to change that; None where it can."""
        return None

    @abstractmethod
    def sweep(self, assignment: Assignment) -> Finding:
        """A fixed overview, in a few queries."""

    def instructions(self) -> str:
        """Its prompt. With none, a model never follows up on its sweep."""
        return ""

    def tools(self, lead: Lead) -> Sequence[Tool]:
        """Asks no source yet: `opsagent agents` calls it even where the agent is unavailable."""
        return ()

    def check(self, scope: Scope, context: Context) -> Iterable[Check]:
        """For `opsagent doctor`, where the agent is available.

        A check that names `services` says that there is data to investigate.
        """
        return ()

    @classmethod
    def live_feeds(cls, setup: Setup) -> Sequence[Feed[Any]]:
        """Those that are configured. Asks no server yet."""
        return ()

    @classmethod
    def reads(cls, file: "DataFile") -> bool:
        """Whether a file given to --from is for `file_feeds`, to judge by how it begins."""
        return False

    @classmethod
    def file_feeds(cls, files: Sequence["DataFile"]) -> Sequence[Feed[Any]]:
        return ()

    @classmethod
    def demo_feeds(cls, shop: "Simulation") -> Sequence[Feed[Any]]:
        return ()


def is_built_in(agent: type[Agent]) -> bool:
    return agent.__module__.startswith("opsagent.")


def own_tables(agent: type[Agent], tables: Mapping[str, BaseModel]) -> dict[str, BaseModel]:
    return {name: table for name, table in tables.items() if name in agent.settings}


Result = TypeVar("Result")


def attempt(what: str, work: Callable[[Context], Result], context: Context) -> Result | None:
    """None, and a gap that says what could not be done, where it fails or takes too long."""
    try:
        with context.sooner(_SHARE_OF_TIME_LEFT) as hurried:
            return work(hurried)
    except SourceError as error:
        why = str(error)
    except OutOfTimeError:
        context.deadline.check()
        why = f"{context.last_source} took too long. Raise --timeout."
    context.note_gap(f"Could not {what}: {why}", partial=True)
    return None
