"""Opens the configured servers, and each of their tenants, as sources."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from opsagent.domain.answer import Figure, FigureRequest
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.signals import Series
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.http.client import PARALLEL_QUERIES, HttpClient
from opsagent.settings.connections import ServerSettings
from opsagent.settings.schema import Settings
from opsagent.sources.identity import ServiceDirectory
from opsagent.sources.loki.api import Budget
from opsagent.sources.loki.source import Loki
from opsagent.sources.matchers import read_matcher
from opsagent.sources.prometheus.catalogue import load_catalogue
from opsagent.sources.prometheus.rules import best_reading
from opsagent.sources.prometheus.source import Prometheus
from opsagent.sources.protocols import (
    AlertSource,
    Feeds,
    FigureSource,
    LogSource,
    MetricSource,
    PromqlSource,
    RuleReading,
    Screened,
    Source,
    Sources,
)
from opsagent.sources.raw import LiveQueries
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

_SHARE_OF_TIME_LEFT = 0.6

_SourceT = TypeVar("_SourceT", bound=Source)
_ResultT = TypeVar("_ResultT")


@dataclass(frozen=True)
class LiveServers:
    """The opened servers, by tenant. The key is "" if no tenant is set."""

    directory: ServiceDirectory
    metrics: dict[str, Prometheus]
    logs: dict[str, Loki]
    queries: LiveQueries
    feeds: Feeds = field(default_factory=dict)

    @property
    def sources(self) -> Sources:
        metrics = self.metrics.get("") or (_TenantMetrics(self.metrics) if self.metrics else None)
        logs = self.logs.get("") or (_TenantLogs(self.logs) if self.logs else None)
        return Sources(
            metrics=metrics,
            promql=metrics,
            figures=metrics,
            alerts=metrics,
            logs=logs,
            feeds=self.feeds,
            service_map=self.directory,
            servers=self.queries,
        )


def open_servers(
    settings: Settings, mask: Callable[[str], str], namespaces: Sequence[str], labels: Sequence[str]
) -> LiveServers:
    """Open Prometheus and Loki with one directory, so that they agree on service names."""
    directory, matchers = ServiceDirectory(namespaces), [read_matcher(text) for text in labels]
    prometheus, loki = settings.prometheus, settings.loki
    families = load_catalogue(settings.catalogue, str(settings.file)) if prometheus.url else {}
    budget = Budget(loki.scan_budget)
    metric_servers = _by_tenant("Prometheus", prometheus, mask)
    log_servers = _by_tenant("Loki", loki, mask)
    metrics = {
        tenant: Prometheus(server, directory, families, prometheus.service_label, matchers, shown)
        for tenant, shown, server in metric_servers
    }
    logs = {
        tenant: Loki(server, directory, budget, loki.service_label, matchers, shown)
        for tenant, shown, server in log_servers
    }
    queries = LiveQueries(
        {shown: server for _, shown, server in metric_servers},
        {shown: server for _, shown, server in log_servers},
        [source.direct for source in metrics.values()],
        budget,
        mask,
        narrowed=bool(namespaces or labels),
    )
    return LiveServers(directory, metrics, logs, queries)


def _by_tenant(
    product: str, settings: ServerSettings, mask: Callable[[str], str]
) -> list[tuple[str, str, HttpClient]]:
    """Return each tenant, its name in a service's address (empty if alone), and its client."""
    if not settings.url:
        return []
    server, tenants = HttpClient(product, settings, mask), settings.tenants
    several = len(tenants) > 1
    clients = [(tenant, tenant if several else "", server.for_tenant(tenant)) for tenant in tenants]
    return clients or [("", "", server)]


class _LiveMetrics(MetricSource, PromqlSource, FigureSource, AlertSource, Protocol):
    pass


class _Tenants(Generic[_SourceT]):
    """Queries each tenant separately, which needs no federation and keeps their data apart."""

    def __init__(self, by_tenant: Mapping[str, _SourceT]) -> None:
        self.name = next(iter(by_tenant.values())).name
        self._by_tenant = by_tenant
        self._timed_out: dict[tuple[str, str], SourceError] = {}  # so a task waits only once

    def services(self, span: Span, context: Context) -> set[str]:
        return set().union(*self._services_by_tenant(span, context).values())

    def _services_by_tenant(self, span: Span, context: Context) -> dict[str, set[str]]:
        return self._for_each(lambda source, ctx: source.services(span, ctx), context)

    def _note_empty_tenants(self, span: Span, context: Context) -> None:
        """Note a gap for each tenant without data. A wrong tenant gets no error, only nothing."""
        for tenant, names in self._services_by_tenant(span, context).items():
            if not (names or any(gap.partial for gap in context.gaps)):  # or else it was refused
                context.note_gap(f"{self.name} has no data for tenant {tenant}.")

    def _for_each(
        self, query: Callable[[_SourceT, Context], _ResultT], context: Context
    ) -> dict[str, _ResultT]:
        """Query every tenant in parallel. A failure becomes a gap, unless they all fail."""

        def attempt(tenant: str) -> _ResultT | SourceError:
            if len(tenants) == 1:
                return query(self._by_tenant[tenant], context)
            if timeout := self._timed_out.get((context.task_id, tenant)):
                return timeout
            try:
                with context.sooner(_SHARE_OF_TIME_LEFT) as shortened:
                    return query(self._by_tenant[tenant], shortened)
            except SourceError as error:
                return error
            except OutOfTimeError:
                context.deadline.check()
                timeout = SourceError(f"{self.name} took too long.", "Raise --timeout.")
                return self._timed_out.setdefault((context.task_id, tenant), timeout)

        tenants = list(self._by_tenant)
        outcomes = dict(zip(tenants, side_by_side(attempt, tenants, PARALLEL_QUERIES), strict=True))
        failures = {t: error for t, error in outcomes.items() if isinstance(error, SourceError)}
        if len(failures) == len(tenants):
            raise failures[tenants[0]]
        for tenant, error in failures.items():
            context.note_gap(f"Could not read tenant {tenant}: {error}", partial=True)
        return {t: answer for t, answer in outcomes.items() if not isinstance(answer, SourceError)}


class _TenantMetrics(_Tenants[_LiveMetrics]):
    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        if like is None:
            self._note_empty_tenants(span, context)
        return self._series(lambda source, ctx: source.overview(span, ctx, like), context)

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        return self._series(lambda source, ctx: source.outliers(span, window, moved, ctx), context)

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        self._note_empty_tenants(span, context)
        answers = self._for_each(lambda each, ctx: each.screen(span, ctx, near), context).values()
        deferred = frozenset(name for answer in answers for name in answer.deferred)
        return Screened([series for answer in answers for series in answer.series], deferred)

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return self._series(lambda source, ctx: source.resources(span, services, ctx), context)

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return self._series(lambda source, ctx: source.remainder(span, services, ctx), context)

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        return self._series(lambda source, ctx: source.evaluate(promql, span, ctx), context)

    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        answers = self._for_each(
            lambda source, ctx: source.figures(wanted, services, window, ctx), context
        )
        return [figure for figures in answers.values() for figure in figures]

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        answers = self._for_each(lambda source, ctx: source.fired(span, window, ctx), context)
        return [alert for alerts in answers.values() for alert in alerts]

    def rules(
        self, alerts: Sequence[Alert], span: Span, window: Span, context: Context
    ) -> list[RuleReading]:
        answers = self._for_each(lambda src, ctx: src.rules(alerts, span, window, ctx), context)
        return [best_reading(each, window) for each in zip(*answers.values(), strict=True)]

    def metric_names(self, span: Span, context: Context) -> set[str]:
        answers = self._for_each(lambda source, ctx: source.metric_names(span, ctx), context)
        return set().union(*answers.values())

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        return self._series(lambda source, ctx: source.named(names, span, ctx), context)

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        return self._series(lambda source, ctx: source.parts(service, what, span, ctx), context)

    def _series(
        self, query: Callable[[_LiveMetrics, Context], list[Series]], context: Context
    ) -> list[Series]:
        return [series for answer in self._for_each(query, context).values() for series in answer]


class _TenantLogs(_Tenants[LogSource]):
    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        self._note_empty_tenants(span, context)
        answers = self._for_each(lambda source, ctx: source.fit_budget(span, wanted, ctx), context)
        return [service for skipped in answers.values() for service in skipped]

    def is_large(self, span: Span, context: Context) -> bool:
        return any(self._for_each(lambda source, ctx: source.is_large(span, ctx), context).values())

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        answers = self._for_each(
            lambda source, ctx: source.count(span, step, filters, ctx), context
        )
        return [LineCounts.total(counts) for counts in zip(*answers.values(), strict=True)]

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        answers = self._for_each(lambda source, ctx: source.read(requests, ctx), context)
        return [
            sorted(chain(*batches), key=attrgetter("time"))[: request.limit]
            for request, *batches in zip(requests, *answers.values(), strict=True)
        ]

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        answers = self._for_each(
            lambda source, ctx: source.requests(span, step, services, ctx), context
        )
        return [series for answer in answers.values() for series in answer]

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        queries = (source.count_query(line_filter, step) for source in self._by_tenant.values())
        return next(filter(None, queries), "")
