"""The interfaces of a source: services, signals and time, with no query language."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from opsagent.domain.answer import Figure, FigureRequest
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Call, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.scope import Place
from opsagent.domain.signals import Floats, Series
from opsagent.errors import UsageError
from opsagent.util.units import Span, Unit

_TIME = attrgetter("time")


class Record(BaseModel):
    """One item from a plugin's feed.

    Recordings store these permanently, so give each new field a default, and rename none.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    time: float  # Unix seconds
    query: str = ""  # a query with which a person can find it again

    def involves(self, service: str) -> bool:
        """Whether a request for that service's records includes this one."""
        return getattr(self, "service", service) == service

    def fits(self, options: Mapping[str, str]) -> bool:
        """Whether a request with those options includes this one."""
        return True


@dataclass(frozen=True, slots=True)
class Wanted:
    """A request for a feed's records."""

    span: Span
    services: tuple[str, ...] = ()  # empty means all
    limit: int | None = None  # if there are more, return a sample from across the span
    options: Mapping[str, str] = field(default_factory=dict)  # defined by the plugin


R = TypeVar("R", bound=Record)
R_co = TypeVar("R_co", bound=Record, covariant=True)


class Feed(ABC, Generic[R_co]):
    """A plugin's own source. It returns records, so it is masked and recorded like any other."""

    name: str  # used in messages: "Jaeger at http://jaeger:16686"
    # For files that show the health of services: the times of the first and last record.
    # If there are no other files, this becomes the window.
    extent: Span | None = None
    is_snapshot: bool = False  # it shows a state at the end of `extent`, which the window includes

    @abstractmethod
    def read(self, wanted: Wanted, context: Context) -> Sequence[R_co]:
        """Return the requested records. Raise `SourceError` if the feed cannot be read."""

    def services(self, span: Span, context: Context) -> set[str]:
        """Return the services that the feed shows to be running, so a question can name them."""
        return set()


Feeds = Mapping[str, Sequence[Feed[Record]]]  # by the id of their agent


class ListFeed(Feed[R]):
    """A feed whose records are all in memory."""

    def __init__(self, name: str, records: Iterable[R]) -> None:
        self.name, self.records = name, sorted(records, key=_TIME)

    def read(self, wanted: Wanted, context: Context) -> Sequence[R]:
        first = bisect_left(self.records, wanted.span.start, key=_TIME)
        last = bisect_right(self.records, wanted.span.end, key=_TIME)
        records = [
            record
            for record in self.records[first:last]
            if any(map(record.involves, wanted.services)) or not wanted.services
            if record.fits(wanted.options)
        ]
        if wanted.limit is None or len(records) <= wanted.limit:
            return records
        return [records[n * len(records) // wanted.limit] for n in range(wanted.limit)]


class Source(Protocol):
    @property
    def name(self) -> str:
        """The name used in messages, such as 'Loki at http://loki:3100'."""

    def services(self, span: Span, context: Context) -> set[str]:
        """Return the services that have data in the span."""


class Screened(NamedTuple):
    series: list[Series]
    deferred: frozenset[str] = frozenset()  # the services whose resources are still to be read


class MetricSource(Source, Protocol):
    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        """Return every signal of every service, or with `like`, at least those series."""

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        """Return an overview, which may defer the CPU, memory and pools of those serving requests.

        With `near`, the requests of the other deferred services are left out too. `outliers` passes
        over a deferred service until `resources` has been called for it.
        """

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        """Return what `screen` deferred for these services."""

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        """Return the few replicas and endpoints that may have gone bad on their own.

        Call it after `overview`. `moved` holds the overview's most important series, in order. In
        the result, labels name the replica or endpoint. A series without labels is the p99 of a
        service for which the overview had only the mean. A series of the signal `other` is the
        limit of the first resource in `moved`, such as a pool's size.
        """

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        """Return what was too costly or unclear to read so far, for these services or all.

        That is each p99 not yet read, failures that a rate misses, and metrics of unknown meaning
        (signal `other`). Call it after `outliers`, before calling a service healthy.
        """

    def metric_names(self, span: Span, context: Context) -> set[str]: ...

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        """Return these metrics, with one series for each service. A counter gives its rate."""

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        """Split a service's figure by each label that has few values, one label at a time.

        `what` is a metric's name, or the signal for traffic, errors, rejections or latency. Each
        series has one label, and `requests` where they are known.
        """


class PromqlSource(Protocol):
    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        """Run an untrusted query. Raise `ToolRefusedError` if it is unsafe."""


class Language(StrEnum):
    PROMQL = "PromQL"
    LOGQL = "LogQL"

    def no_server(self) -> UsageError:
        product = "Prometheus" if self is Language.PROMQL else "Loki"
        return UsageError(
            f"{self} needs a {product} server, and there is none here.",
            f"Give --{product.lower()}, or ask in words.",
        )


class RawResult(NamedTuple):
    """The masked result of a query that the user typed. Each `service` holds labels."""

    series: Sequence[Series] = ()
    lines: Sequence[LogLine] | None = None  # oldest first; None if it gives numbers
    remarks: Sequence[str] = ()


class RunningVersion(NamedTuple):
    service: str
    version: str
    query: str


class ServerQueries(Protocol):
    """What only live servers can answer. It masks its own results."""

    def run(self, language: Language, query: str, window: Span, context: Context) -> RawResult:
        """Run a query that the user typed. Raise `UsageError` if it is wrong or too costly."""

    def versions(self, at: float, context: Context) -> list[RunningVersion]:
        """Return the versions that the services' metrics state at that time."""


class FigureSource(Protocol):
    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        """Return one number over the window for each of these services (or all) that has data.

        The window must be in whole seconds, and within the span whose services were listed.
        """


class Samples(NamedTuple):
    times: Floats
    values: Floats


@dataclass(frozen=True, slots=True, eq=False)
class RuleReading:
    """An alert's rule, evaluated for that alert. It is empty if no rule was found."""

    query: str = ""  # the rule without its final comparison
    values: Samples | None = None
    unit: Unit = Unit.UNKNOWN
    comparison: str | None = None  # None if the rule has none: `values` is then 1 while it holds
    limits: Samples | None = None  # the other side of the comparison; one sample if it is fixed
    held: Floats = field(default_factory=lambda: np.empty(0))  # when the whole rule was true
    step: float = 0.0
    labels: Mapping[str, str] = field(default_factory=dict)  # those that the rule selects by
    runbook_url: str | None = None
    problem: str = ""  # why there are no values; it completes "Its rule …"

    def held_in(self, window: Span) -> bool:
        return bool((self.held >= window.start).any())


class AlertSource(Protocol):
    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        """Return the alerts that fired in the window, but not throughout the span.

        Call it after an overview of the span. An alert that was already firing when the span began
        has a `started` no later than that.
        """

    def rules(
        self, alerts: Sequence[Alert], span: Span, window: Span, context: Context
    ) -> list[RuleReading]:
        """Evaluate each alert's rule over the span. The alerts are masked already."""


class LogSource(Source, Protocol):
    """A source of logs. Requests come in batches, to run in parallel or read a file once."""

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        """Choose the services to skip from now on to stay within the budget, and return them."""

    def is_large(self, span: Span, context: Context) -> bool:
        """Return whether a search of all lines would strain a server. Call `fit_budget` first."""

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        """Count each filter's lines per step.

        The span must start at a multiple of the step. Its end may cut the last step short.
        """

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        """Return the lines for each request, oldest first."""

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        """Return the traffic, error rate and latency in the access logs of these services, or all.

        The span is as for `count`. A sample's time is the start of its step.
        """

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        """Return the query with which a person can repeat a count."""


class ServiceMap(Protocol):
    """What the sources have learnt about the services so far. It sends no queries."""

    def places(self) -> Mapping[str, Place]:
        """Return where each service runs, by the name that it has in this run."""

    def calls(self) -> frozenset[Call]: ...

    def namespaces_seen(self) -> set[str]: ...


@dataclass(frozen=True, slots=True)
class Sources:
    metrics: MetricSource | None = None
    logs: LogSource | None = None
    promql: PromqlSource | None = None
    feeds: Feeds = field(default_factory=dict)
    calls: frozenset[Call] = frozenset()  # known without a query
    service_map: ServiceMap | None = None
    extent: Span | None = None  # for files: the earliest and latest time in them
    notes: tuple[Gap, ...] = ()  # what was skipped while opening the sources
    simulated: bool = False
    figures: FigureSource | None = None  # always set after masking, if there are metrics
    alerts: AlertSource | None = None
    servers: ServerQueries | None = None
    namespaces: Sequence[str] = ()  # from --namespace

    def places(self) -> Mapping[str, Place]:
        return self.service_map.places() if self.service_map else {}

    def known_calls(self) -> frozenset[Call]:
        return self.calls | self.service_map.calls() if self.service_map else self.calls

    @property
    def plugin_feeds(self) -> list[Source]:
        return [feed for feeds in self.feeds.values() for feed in feeds]

    @property
    def all(self) -> list[Source]:
        return [source for source in (self.metrics, self.logs, *self.plugin_feeds) if source]


@dataclass(frozen=True)
class KnownPlaces:
    """The service map of sources that need no discovery: files and recordings."""

    known: Mapping[str, Place]

    def places(self) -> Mapping[str, Place]:
        return self.known

    def calls(self) -> frozenset[Call]:
        return frozenset()  # these sources give all their calls in `Sources.calls`

    def namespaces_seen(self) -> set[str]:
        return {name for place in self.known.values() if (name := place.labels.get("namespace"))}
