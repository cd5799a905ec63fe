"""Wiring: the only place that builds sources and workers. Each is imported only when used."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from opsagent.agents.base import Agent, Setup, own_tables
from opsagent.agents.registry import FileReaders, PluginSet, register
from opsagent.errors import NoSourceError
from opsagent.masking import Masker
from opsagent.settings.connections import ServerSettings
from opsagent.settings.files import context_names
from opsagent.settings.schema import Settings
from opsagent.sources.masked import masked
from opsagent.sources.protocols import Feed, Sources
from opsagent.sources.recording.location import RecordedRun, check_vacant, recording_among

if TYPE_CHECKING:
    from opsagent.sources.alerts import Alertmanager
    from opsagent.sources.live import Live
    from opsagent.sources.recording.record import Recorder
    from opsagent.supervisor.supervisor import Supervisor


def build_masker(settings: Settings) -> Masker:
    return Masker(settings.mask, settings.secrets)


def build_supervisor(
    settings: Settings,
    sources: Sources,
    mask: Masker,
    roster: PluginSet,
    recorder: "Recorder | None" = None,
    replayed: RecordedRun | None = None,
) -> "Supervisor":
    from opsagent.supervisor.supervisor import Supervisor

    sources = masked(sources, mask)
    if recorder:
        sources = recorder.listening_to(sources)
    aliases, calls, tolerances = settings.aliases, settings.calls, settings.thresholds
    if replayed:  # this machine's settings must not move a recorded verdict
        aliases, calls, tolerances = {**aliases, **replayed.aliases}, {}, replayed.tolerances
    engage = None
    if settings.model:
        from opsagent.llm.client import Client
        from opsagent.supervisor.llm_steps import LlmSteps

        skills = skill_folders(settings, roster)
        engage = partial(LlmSteps, Client(settings, mask), skills, settings.timeout, mask)
    workers = register(roster, sources, settings.tables, mask)
    record = recorder.keep if recorder else None
    return Supervisor(
        sources, workers, aliases, settings.timeout, mask, engage, calls, record, tolerances
    )


def skill_folders(settings: Settings, roster: PluginSet) -> list[Path]:
    return roster.skill_folders() + ([settings.skills.expanduser()] if settings.skills else [])


def build_recorder(folder: Path) -> "Recorder":
    from opsagent.sources.recording.record import Recorder

    check_vacant(folder)
    return Recorder(folder)


def recorded_sources(
    paths: Sequence[Path], mask: Masker, roster: PluginSet
) -> tuple[Sources, RecordedRun] | None:
    """None where the paths hold no recording, and are for `file_sources`."""
    if not (folder := recording_among(paths)):
        return None
    from opsagent.sources.recording.replay import open_recording

    return open_recording(folder, mask, roster.record_types())


def demo_sources(
    now: float, zone: ZoneInfo, roster: PluginSet, scenario: str | None = None
) -> Sources:
    from opsagent.demo.shop import open_world, world_of_last_night

    world = world_of_last_night(now, zone)
    if scenario is not None:
        from opsagent.demo.scenarios import offered

        world = replace(world, scenario=offered(scenario))
    return open_world(world, now, lambda shop: roster.feeds(lambda agent: agent.demo_feeds(shop)))


def file_sources(
    paths: Sequence[Path],
    zone: ZoneInfo,
    services: Sequence[str],
    progress: Callable[[int, int | None], None],
    stated_now: float | None,
    readers: FileReaders,
) -> Sources:
    from opsagent.sources.files.detect import open_files

    return open_files(paths, zone, services, progress, stated_now, readers)


def live_servers(
    settings: Settings,
    mask: Masker,
    roster: PluginSet,
    namespaces: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> "Live":
    from opsagent.sources.live import open_servers

    live = open_servers(settings, mask, namespaces, labels)
    prometheus = [server.direct for server in live.metrics.values()]

    def feeds_of(agent: type[Agent]) -> Sequence[Feed[Any]]:
        tables = own_tables(agent, settings.tables)
        return agent.live_feeds(Setup(tables, prometheus, namespaces, mask))

    return replace(live, feeds=roster.feeds(feeds_of))


def alertmanager(settings: Settings, mask: Masker) -> "Alertmanager | None":
    from opsagent.sources.alerts import Alertmanager

    table = settings.table("alertmanager", ServerSettings)
    return Alertmanager(table, mask) if table.url else None


def no_source(settings: Settings) -> NoSourceError:
    if settings.context:
        return NoSourceError(
            f"There is no source to read in the context {settings.context!r}.",
            f"Give it a prometheus or loki url in {settings.file}, or choose another context.",
        )
    if contexts := context_names():
        return NoSourceError(
            "There is no source to read.",
            f"Choose a context with --context: {', '.join(contexts)}.",
        )
    return NoSourceError(
        "There is no source to read.",
        "Give --prometheus URL or --loki URL (or set OPSAGENT_PROMETHEUS_URL or "
        "OPSAGENT_LOKI_URL), --from PATH for exported files, or --demo to try it out.",
    )
