"""The `Agent` class, and what an agent is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from pydantic import BaseModel

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.checks import Check
from opsagent.domain.diagnosis import Suspect, Tolerances
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Call, Evidence, Finding, PlacedAlert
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

_ATTEMPT_TIME_SHARE = 0.7  # of the time left, so that a slow optional step cannot lose the sweep

Table = TypeVar("Table", bound=BaseModel)
Result = TypeVar("Result")
PlaceAlerts = Callable[[Sequence[Alert]], list[PlacedAlert]]


@dataclass(frozen=True, slots=True)
class Assignment:
    """The input of one sweep: its task, its scope, and what earlier tasks found."""

    task: Task
    scope: Scope
    upstream: Mapping[str, Finding]  # by task id; a dependency that failed is absent
    context: Context
    calls: frozenset[Call] = frozenset()  # the calls between services known at the start
    names: ServiceNames = field(default_factory=lambda: ServiceNames((), {}))
    tolerances: Tolerances = field(default_factory=Tolerances)  # keyed by the run's service names
    # Joins alerts that were found with those that the run was given, and finds their services.
    place_alerts: PlaceAlerts = field(default=lambda found: [], repr=False)
    question: str = ""  # masked, and untrusted
    suspects: Sequence[Suspect] = ()  # of the diagnosis so far; empty for a sweep
    # Waits for another agent's sweep. It gives None if there is none, or it fails or is slow.
    wait_for: Callable[[str], Finding | None] = field(default=lambda agent: None, repr=False)
    # A sweep may offer its first facts early. Waiting for them gives its finding if it does not.
    offer_preview: Callable[[Finding], None] = field(default=lambda finding: None, repr=False)
    preview_of: Callable[[str], Finding | None] = field(default=lambda agent: None, repr=False)


class Worker(Protocol):
    """An agent that can run, as the planner and the scheduler see it."""

    @property
    def id(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def lists_changes(self) -> bool: ...

    def sweep(self, assignment: Assignment) -> Finding: ...

    def details(self, lead: "Lead") -> Sequence[Evidence]: ...

    def instructions(self) -> str: ...

    def tools(self, lead: "Lead") -> Sequence["Tool"]: ...


class OfService(BaseModel):
    """The arguments of a tool that takes only a service name."""

    service: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    evidence: Sequence[Evidence] = ()  # measured by code
    remarks: Sequence[str] = ()  # shown only to this agent's model


@dataclass(frozen=True, slots=True)
class Tool:
    """A read-only function that an agent offers to its model."""

    name: str
    description: str
    arguments: type[BaseModel]
    run: Callable[[Any], ToolResult]  # may raise ToolRefusedError


@dataclass(frozen=True, slots=True)
class Lead:
    """The input of an agent's tools: the scope, and the evidence from its sweep."""

    scope: Scope
    swept: Sequence[Evidence]
    names: ServiceNames
    context: Context
    calls: frozenset[Call] = frozenset()
    suspects: Sequence[Suspect] = ()  # of the diagnosis so far, whose onsets date the trouble

    def service(self, asked: str) -> str:
        """Return the service that `asked` names, or refuse the call with the nearest names."""
        if len(matches := self.names.resolve(asked)) != 1:
            nearest = ", ".join(self.names.nearest(asked, 5))
            raise ToolRefusedError("There is no such service.", f"The nearest are: {nearest}.")
        return matches[0]


def with_task_id(fact: Evidence, task: Task, number: int) -> Evidence:
    """Return `fact` with its agent and an id that no parallel task can also give."""
    return fact.model_copy(update={"id": f"{task.id}.{number}", "agent": task.agent})


@dataclass(frozen=True)
class _Configured:
    tables: Mapping[str, BaseModel] = field(default_factory=dict, repr=False)

    def settings(self, table: str, model: type[Table]) -> Table:
        """Return a settings table that the agent declared, or its defaults."""
        values = self.tables.get(table)
        return values if isinstance(values, model) else model()


@dataclass(frozen=True)
class Host(_Configured):
    """The run's masked sources, whether they are servers, files, a recording or the demo."""

    metrics: MetricSource | None = None
    logs: LogSource | None = None
    promql: PromqlSource | None = None
    feeds: Sequence[Feed[Any]] = ()  # only this agent's feeds
    places: Callable[[], Mapping[str, Place]] = field(default=dict, repr=False)
    alerts: AlertSource | None = None
    namespaces: Sequence[str] = ()  # from --namespace, which a feed's server may not filter by

    def namespace_of(self, service: str) -> str | None:
        """Return the namespace of a service, given the run's name for it, or None if unknown."""
        place = self.places().get(service)
        return place.labels.get("namespace") if place else None


@dataclass(frozen=True)
class Setup(_Configured):
    """The settings and connections that an agent needs to open its live feeds."""

    prometheus: Sequence["DirectPromql"] = ()  # one for each tenant; empty if not configured
    namespaces: Sequence[str] = ()  # from --namespace
    mask: Callable[[str], str] = str

    def json_api(self, product: str, server: ServerSettings) -> "JsonApi":
        """Return a JSON client. Its errors name the settings table `product`, in lower case."""
        from opsagent.http.client import JsonApi

        return JsonApi(product, server, self.mask)


class Agent(ABC):
    """Base class of all agents.

    A subclass needs only `id`, `description` and `sweep`. One instance serves one run.
    """

    id: ClassVar[str]
    description: ClassVar[str]  # one sentence, which the planner reads
    settings: ClassVar[Mapping[str, type[BaseModel]]] = {}  # by table; each field has a default
    record: ClassVar[type[Record]] = Record  # the type of record that its feeds return
    lists_changes: ClassVar[bool] = False  # if true, its sweep also resolves `--since deploy`
    optional: ClassVar[bool] = False  # if true, a report does not say that it was unavailable
    kinds: ClassVar[Sequence[str]] = ()  # its own kinds of cause, which `eval` then accepts
    skills: ClassVar[Path | None] = None  # a folder of NAME/SKILL.md

    def __init__(self, host: Host) -> None:
        self.host = host

    def unavailable(self) -> str | None:
        """Return why the agent cannot run and how to fix that, or None if it can run."""
        return None

    @abstractmethod
    def sweep(self, assignment: Assignment) -> Finding:
        """Measure a fixed overview of the scope, in a few queries."""

    def details(self, lead: Lead) -> Sequence[Evidence]:
        """Measure what exactly broke in `lead.suspects`. The facts change no verdict or rank."""
        return ()

    def instructions(self) -> str:
        """Return the prompt for its model. If it is empty, no model follows up on the sweep."""
        return ""

    def tools(self, lead: Lead) -> Sequence[Tool]:
        """Return the tools for its model.

        Do not query a source here: `opsagent agents` calls this even if the agent is unavailable.
        """
        return ()

    def check(self, scope: Scope, context: Context) -> Iterable[Check]:
        """Return checks for `opsagent doctor`, which calls this only if the agent is available.

        A check that names `services` tells the doctor that there is data to investigate.
        """
        return ()

    @classmethod
    def live_feeds(cls, setup: Setup) -> Sequence[Feed[Any]]:
        """Return the feeds that the settings configure, without contacting a server."""
        return ()

    @classmethod
    def reads(cls, file: "DataFile") -> bool:
        """Return whether `file_feeds` can read this --from file, judging by its first lines."""
        return False

    @classmethod
    def file_feeds(cls, files: Sequence["DataFile"]) -> Sequence[Feed[Any]]:
        """Return feeds for the files that `reads` accepted."""
        return ()

    @classmethod
    def demo_feeds(cls, shop: "Simulation") -> Sequence[Feed[Any]]:
        """Return feeds of simulated data for the demo shop."""
        return ()


def is_built_in(agent: type[Agent]) -> bool:
    return agent.__module__.startswith("opsagent.")


def declared_tables(agent: type[Agent], tables: Mapping[str, BaseModel]) -> dict[str, BaseModel]:
    """Return only the settings tables that `agent` declares."""
    return {name: table for name, table in tables.items() if name in agent.settings}


def attempt(what: str, work: Callable[[Context], Result], context: Context) -> Result | None:
    """Run an optional step. If it fails or takes too long, note a gap and return None."""
    try:
        with context.sooner(_ATTEMPT_TIME_SHARE) as limited:
            return work(limited)
    except SourceError as error:
        reason = str(error)
    except OutOfTimeError:
        context.deadline.check()
        reason = f"{context.last_source} took too long. Raise --timeout."
    context.note_gap(f"Could not {what}: {reason}", partial=True)
    return None
