"""Wiring: the only place that builds sources and workers. Each is imported only when used."""

from collections.abc import Callable, Sequence
from functools import partial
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
    return Masker(settings.mask, settings.secrets)


def build_supervisor(settings: Settings, sources: Sources, mask: Masker) -> Supervisor:
    sources = masked(sources, mask)
    engage = None
    if settings.model:
        from opsagent.llm.client import Client
        from opsagent.supervisor.counsel import Counsel

        skills = settings.skills and settings.skills.expanduser()
        engage = partial(Counsel, Client(settings, mask), skills, settings.timeout, mask)
    workers = installed_workers(sources)
    return Supervisor(sources, workers, settings.aliases, settings.timeout, mask, engage)


def demo_sources(now: float, zone: ZoneInfo) -> Sources:
    from opsagent.demo.shop import open_shop

    return open_shop(now, zone)


def file_sources(
    paths: Sequence[Path],
    zone: ZoneInfo,
    services: Sequence[str],
    progress: Callable[[int, int | None], None],
) -> Sources:
    from opsagent.sources.files.folder import open_files

    return open_files(paths, zone, services, progress)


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

    metrics = logs = None
    if prometheus.url:
        metrics = Prometheus(Server("Prometheus", prometheus, mask), prometheus.service_label)
    if loki.url:
        logs = Loki(Server("Loki", loki, mask), loki.service_label)
    return Sources(metrics=metrics, promql=metrics, logs=logs)
