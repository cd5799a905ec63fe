"""Wiring: the only place that builds sources and workers. Each is imported only when used."""

from collections.abc import Sequence
from pathlib import Path
from zoneinfo import ZoneInfo

from opsagent.agents.registry import installed_workers
from opsagent.domain.errors import UsageError
from opsagent.settings import Settings
from opsagent.sources.masked import masked
from opsagent.sources.masking import Masker
from opsagent.sources.protocols import Sources
from opsagent.supervisor.supervisor import Supervisor


def build_masker(settings: Settings) -> Masker:
    return Masker(settings.mask, [*settings.prometheus.secrets, *settings.loki.secrets])


def build_supervisor(settings: Settings, sources: Sources, mask: Masker) -> Supervisor:
    sources = masked(sources, mask)
    return Supervisor(sources, installed_workers(sources), settings.aliases, settings.timeout, mask)


def demo_sources(now: float, zone: ZoneInfo) -> Sources:
    from opsagent.demo.shop import open_shop

    return open_shop(now, zone)


def file_sources(paths: Sequence[Path], zone: ZoneInfo) -> Sources:
    from opsagent.sources.files.folder import open_files

    return open_files(paths, zone)


def live_sources(settings: Settings, mask: Masker) -> Sources:
    prometheus, loki = settings.prometheus, settings.loki
    if not (prometheus.url or loki.url):
        raise UsageError(
            "There is no source to read.",
            "Give --prometheus URL or --loki URL (or set OPSAGENT_PROMETHEUS_URL or "
            "OPSAGENT_LOKI_URL), --from PATH for exported files, or --demo to try it out.",
        )
    from opsagent.sources.http.server import Server
    from opsagent.sources.loki.source import Loki
    from opsagent.sources.prometheus.source import Prometheus

    return Sources(
        metrics=Prometheus(Server("Prometheus", prometheus, mask), prometheus.service_label)
        if prometheus.url
        else None,
        logs=Loki(Server("Loki", loki, mask), loki.service_label) if loki.url else None,
    )
