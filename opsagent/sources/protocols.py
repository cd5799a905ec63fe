"""The interfaces of a source: services, signals and time, with no query language."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict

from opsagent.domain.answer import Figure, FigureRequest
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Call, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.scope import Place
from opsagent.domain.signals import Series
from opsagent.util.units import Span

_TIME = attrgetter("time")


class Record(BaseModel):
    """Recordings keep these for ever, so give each new field a default, and rename none."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    time: float  # Unix seconds
    query: str = ""  # how a person can find it again

    def involves(self, service: str) -> bool:
        """Whether a request for that service's records includes this one."""
        return getattr(self, "service", service) == service

    def fits(self, options: Mapping[str, str]) -> bool:
        """Whether a request with those options includes this one."""
        return True


@dataclass(frozen=True, slots=True)
class Wanted:
    span: Span
    services: tuple[str, ...] = ()  # empty means all
    limit: int | None = None  # where there are more, a sample from all over the span
    options: Mapping[str, str] = field(default_factory=dict)  # the plugin's own


R = TypeVar("R", bound=Record)
R_co = TypeVar("R_co", bound=Record, covariant=True)


class Feed(ABC, Generic[R_co]):
    name: str  # how a message refers to it: "Jaeger at http://jaeger:16686"
    # Of files that show how services fare: their first and last record. With no other
    # files, that is the window.
    extent: Span | None = None

    @abstractmethod
    def read(self, wanted: Wanted, context: Context) -> Sequence[R_co]:
        """Raises `SourceError` where it cannot be read."""

    def services(self, span: Span, context: Context) -> set[str]:
        """The services that it shows to be running, for a question to name."""
        return set()


Feeds = Mapping[str, Sequence[Feed[Record]]]  # by the id of their agent


class ListFeed(Feed[R]):
    """Records that are all in memory."""

    def __init__(self, name: str, records: Iterable[R]) -> None:
        self.name, self.records = name, sorted(records, key=_TIME)

    def read(self, wanted: Wanted, context: Context) -> Sequence[R]:
        first = bisect_left(self.records, wanted.span.start, key=_TIME)
        last = bisect_right(self.records, wanted.span.end, key=_TIME)
        found = [
            record
            for record in self.records[first:last]
            if any(map(record.involves, wanted.services)) or not wanted.services
            if record.fits(wanted.options)
        ]
        if wanted.limit is None or len(found) <= wanted.limit:
            return found
        return [found[n * len(found) // wanted.limit] for n in range(wanted.limit)]


class Source(Protocol):
    @property
    def name(self) -> str:
        """How a message refers to it: 'Loki at http://loki:3100'."""

    def services(self, span: Span, context: Context) -> set[str]:
        """The services that have data in the span."""


class MetricSource(Source, Protocol):
    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        """Every signal of every service; with `like`, at least those series for another span."""

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        """After an overview: the few replicas and endpoints that may have gone bad on their own.

        Their labels name them; a series with none is a service's p99, where the overview had only
        its mean. `moved` are the overview's series that matter most, in that order. A series of
        the signal `other` is the limit of the first resource among them, such as a pool's size.
        """

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        """After `outliers`: what was too costly or too unclear to read, of these services or all.

        That is each p99 still left out, failures that a rate misses, and metrics of unknown
        meaning, which have the signal `other`. It is asked for before a service is called healthy.
        """

    def metric_names(self, span: Span, context: Context) -> set[str]: ...


class PromqlSource(Protocol):
    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        """For a query that nobody vouches for. Raises `ToolRefusedError` where it is unsafe."""


class FigureSource(Protocol):
    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        """One number for the window, of these services or else of all; none where there is no data.

        The window is in whole seconds, within the span whose services were listed.
        """


class AlertSource(Protocol):
    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        """After an overview of the span: those that fired in the window, but not all along.

        One that was firing when the span began has `started` no later than that.
        """


class LogSource(Source, Protocol):
    """Takes requests in batches, so that a server runs them together and a file is read once."""

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        """The services that it will leave out from now on, if reading all would cost too much."""

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        """Lines in each step. The span's ends are multiples of the step."""

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        """The lines for each request, oldest first."""

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        """The query with which a person can repeat a count."""


class ServiceMap(Protocol):
    """What the sources have learnt of the services so far. It asks no server."""

    def places(self) -> Mapping[str, Place]:
        """By the name that a service goes by in the run."""

    def calls(self) -> frozenset[Call]: ...

    def namespaces_seen(self) -> set[str]: ...


@dataclass(frozen=True, slots=True)
class Sources:
    metrics: MetricSource | None = None
    logs: LogSource | None = None
    promql: PromqlSource | None = None
    feeds: Feeds = field(default_factory=dict)
    calls: frozenset[Call] = frozenset()  # known without asking a server
    atlas: ServiceMap | None = None
    extent: Span | None = None  # for files: the first and the last thing in them
    notes: tuple[Gap, ...] = ()  # what was passed over while opening them
    simulated: bool = False
    figures: FigureSource | None = None  # once masked, all metrics have one
    alerts: AlertSource | None = None

    def places(self) -> Mapping[str, Place]:
        return self.atlas.places() if self.atlas else {}

    def known_calls(self) -> frozenset[Call]:
        return self.calls | self.atlas.calls() if self.atlas else self.calls

    @property
    def of_plugins(self) -> list[Source]:
        return [feed for own in self.feeds.values() for feed in own]

    @property
    def all(self) -> list[Source]:
        return [source for source in (self.metrics, self.logs, *self.of_plugins) if source]


@dataclass(frozen=True)
class KnownPlaces:
    known: Mapping[str, Place]

    def places(self) -> Mapping[str, Place]:
        return self.known

    def calls(self) -> frozenset[Call]:
        return frozenset()  # all are known from the start

    def namespaces_seen(self) -> set[str]:
        return {name for place in self.known.values() if (name := place.labels.get("namespace"))}
