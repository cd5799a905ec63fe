"""Opens the configured servers, and each of their tenants, as sources."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
from opsagent.sources.prometheus.source import Prometheus
from opsagent.sources.protocols import (
    AlertSource,
    Feeds,
    FigureSource,
    LogSource,
    MetricSource,
    PromqlSource,
    Source,
    Sources,
)
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

_SHARE_OF_TIME_LEFT = 0.6


class _LiveMetrics(MetricSource, PromqlSource, FigureSource, AlertSource, Protocol):
    pass


_One = TypeVar("_One", bound=Source)
_Answer = TypeVar("_Answer")


class _Tenants(Generic[_One]):
    def __init__(self, by_tenant: Mapping[str, _One]) -> None:
        self.name = next(iter(by_tenant.values())).name
        self._by_tenant = by_tenant
        self._late: dict[tuple[str, str], SourceError] = {}  # not waited for twice in one task

    def services(self, span: Span, context: Context) -> set[str]:
        return set().union(*self._each(lambda one, own: one.services(span, own), context).values())

    def _note_the_empty(self, span: Span, context: Context) -> None:
        """A wrong tenant gets an empty success, not an error."""
        for tenant, names in self._each(lambda one, own: one.services(span, own), context).items():
            if not names:
                context.note_gap(f"{self.name} has no data for tenant {tenant}.")

    def _each(
        self, ask: Callable[[_One, Context], _Answer], context: Context
    ) -> dict[str, _Answer]:
        """One tenant's failure costs only its own part."""

        def attempt(tenant: str) -> _Answer | SourceError:
            if len(tenants) == 1:
                return ask(self._by_tenant[tenant], context)
            if late := self._late.get((context.task_id, tenant)):
                return late
            try:
                with context.sooner(_SHARE_OF_TIME_LEFT) as hurried:
                    return ask(self._by_tenant[tenant], hurried)
            except SourceError as error:
                return error
            except OutOfTimeError:
                context.deadline.check()
                late = SourceError(f"{self.name} took too long.", "Raise --timeout.")
                return self._late.setdefault((context.task_id, tenant), late)

        tenants = list(self._by_tenant)
        outcomes = dict(zip(tenants, side_by_side(attempt, tenants, PARALLEL_QUERIES), strict=True))
        failures = {t: error for t, error in outcomes.items() if isinstance(error, SourceError)}
        if len(failures) == len(tenants):
            raise failures[tenants[0]]
        for tenant, error in failures.items():
            context.note_gap(f"Could not read tenant {tenant}: {error}", partial=True)
        return {t: answer for t, answer in outcomes.items() if not isinstance(answer, SourceError)}


class TenantMetrics(_Tenants[_LiveMetrics]):
    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        if like is None:
            self._note_the_empty(span, context)
        return self._series(lambda one, own: one.overview(span, own, like), context)

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        return self._series(lambda one, own: one.outliers(span, window, moved, own), context)

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return self._series(lambda one, own: one.remainder(span, services, own), context)

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        return self._series(lambda one, own: one.evaluate(promql, span, own), context)

    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        answers = self._each(lambda one, own: one.figures(wanted, services, window, own), context)
        return [figure for found in answers.values() for figure in found]

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        answers = self._each(lambda one, own: one.fired(span, window, own), context)
        return [alert for found in answers.values() for alert in found]

    def metric_names(self, span: Span, context: Context) -> set[str]:
        answers = self._each(lambda one, own: one.metric_names(span, own), context)
        return set().union(*answers.values())

    def _series(
        self, ask: Callable[[_LiveMetrics, Context], list[Series]], context: Context
    ) -> list[Series]:
        return [series for found in self._each(ask, context).values() for series in found]


class TenantLogs(_Tenants[LogSource]):
    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        self._note_the_empty(span, context)
        answers = self._each(lambda one, own: one.fit_budget(span, wanted, own), context)
        return [service for skipped in answers.values() for service in skipped]

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        answers = self._each(lambda one, own: one.count(span, step, filters, own), context)
        return [_added(counts) for counts in zip(*answers.values(), strict=True)]

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        answers = self._each(lambda one, own: one.read(requests, own), context)
        return [
            sorted((line for lines in batches for line in lines), key=attrgetter("time"))[
                : request.limit
            ]
            for request, *batches in zip(requests, *answers.values(), strict=True)
        ]

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        queries = (one.count_query(line_filter, step) for one in self._by_tenant.values())
        return next(filter(None, queries), "")


def _added(several: Sequence[LineCounts]) -> LineCounts:
    total: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for counts in several:
        for service, steps in counts.by_service.items():
            total[service].update(steps)
    return LineCounts(dict(total))


@dataclass(frozen=True)
class Live:
    """Each server once for each tenant; under "" where none is set."""

    directory: ServiceDirectory
    metrics: dict[str, Prometheus]
    logs: dict[str, Loki]
    feeds: Feeds = field(default_factory=dict)

    @property
    def sources(self) -> Sources:
        metrics = self.metrics.get("") or (TenantMetrics(self.metrics) if self.metrics else None)
        logs = self.logs.get("") or (TenantLogs(self.logs) if self.logs else None)
        return Sources(
            metrics=metrics,
            promql=metrics,
            figures=metrics,
            alerts=metrics,
            logs=logs,
            feeds=self.feeds,
            atlas=self.directory,
        )


def open_servers(
    settings: Settings, mask: Callable[[str], str], namespaces: Sequence[str], labels: Sequence[str]
) -> Live:
    directory, matchers = ServiceDirectory(namespaces), [read_matcher(text) for text in labels]
    prometheus, loki = settings.prometheus, settings.loki
    families = load_catalogue(settings.catalogue, str(settings.file)) if prometheus.url else {}
    budget = Budget(loki.scan_budget)
    metrics = {
        tenant: Prometheus(server, directory, families, prometheus.service_label, matchers, shown)
        for tenant, shown, server in _by_tenant("Prometheus", prometheus, mask)
    }
    logs = {
        tenant: Loki(server, directory, budget, loki.service_label, matchers, shown)
        for tenant, shown, server in _by_tenant("Loki", loki, mask)
    }
    return Live(directory, metrics, logs)


def _by_tenant(
    product: str, settings: ServerSettings, mask: Callable[[str], str]
) -> list[tuple[str, str, HttpClient]]:
    """A tenant is part of a service's address only where there are several."""
    if not settings.url:
        return []
    server, tenants = HttpClient(product, settings, mask), settings.tenants
    several = len(tenants) > 1
    return [(one, one * several, server.for_tenant(one)) for one in tenants] or [("", "", server)]
