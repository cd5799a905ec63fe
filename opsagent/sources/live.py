"""Opens the configured servers as sources that agree on each service's identity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from opsagent.http.client import HttpClient
from opsagent.settings.connections import ServerSettings
from opsagent.settings.schema import Settings
from opsagent.sources.feeds import Feeds
from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.label_filter import read_matcher
from opsagent.sources.loki.budget import Budget
from opsagent.sources.loki.source import Loki
from opsagent.sources.prometheus.catalogue import load_catalogue
from opsagent.sources.prometheus.source import Prometheus
from opsagent.sources.protocols import Sources
from opsagent.sources.tenants import TenantLogs, TenantMetrics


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
