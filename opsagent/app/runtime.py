"""Turns options and settings into sources, agents and a supervisor.

Each kind of source is imported only when it is opened, as most bring a heavy library.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from opsagent.agents.base import Agent, Setup, declared_tables
from opsagent.agents.registry import PluginSet, Registry, load_plugins, start_agents
from opsagent.app.options import RunOptions
from opsagent.errors import NoSourceError, OpsagentError, UsageError
from opsagent.masking import Masker
from opsagent.settings.connections import ServerSettings
from opsagent.settings.files import context_names, expand_home
from opsagent.settings.loading import load_settings
from opsagent.settings.schema import Settings
from opsagent.sources.masked import mask_sources
from opsagent.sources.protocols import Feed, Sources
from opsagent.sources.recording.location import RecordedRun, find_recording
from opsagent.supervisor.scope import Request
from opsagent.supervisor.supervisor import Supervisor
from opsagent.timeparse.parse import TimeFlags, read_now
from opsagent.timeparse.zones import read_zone

if TYPE_CHECKING:
    from opsagent.sources.alerts import Alertmanager
    from opsagent.sources.live import LiveServers
    from opsagent.sources.recording.record import Recorder

# Is told the bytes that have been read, and their total where that is known.
Progress = Callable[[int, int | None], None]
ShowReading = Callable[[], AbstractContextManager[Progress]]


def no_progress() -> AbstractContextManager[Progress]:
    return nullcontext(lambda done, total: None)


@dataclass(frozen=True, slots=True)
class OpenSources:
    """The sources of one run, with the current time and the time zone to use for them."""

    sources: Sources
    now: float
    zone: ZoneInfo
    replayed: RecordedRun | None = None
    live: "LiveServers | None" = None


class Runtime:
    """Settings, plugins and masking for one command."""

    def __init__(self, options: RunOptions, show_reading: ShowReading = no_progress) -> None:
        _check_options(options)
        self.options, self._show_reading = options, show_reading
        self.plugins = load_plugins(options.plugins, options.timeout)
        self._load_settings()
        self.simulated = options.demo  # opening a recording of the demo sets it too

    def _load_settings(self) -> None:
        options = self.options
        self.settings = load_settings(options.as_settings(), options.context, self.plugins.schema())
        self.plugins.switch_off(self.settings.disabled_agents)
        self.mask = Masker(self.settings.mask, self.settings.secrets)

    @property
    def context_name(self) -> str:
        """The name of the settings' context, or "" if none is used."""
        return self.settings.context or ""

    @property
    def time_flags(self) -> TimeFlags:
        return TimeFlags(self.options.at, self.options.since, self.options.start, self.options.end)

    @property
    def service_labels(self) -> tuple[str, ...]:
        """The labels that name a service, according to the settings. Alerts are read by them."""
        settings = self.settings
        servers = settings.table("alertmanager", ServerSettings), settings.prometheus, settings.loki
        return tuple(dict.fromkeys(filter(None, (server.service_label for server in servers))))

    def clock(self, replayed: RecordedRun | None = None) -> tuple[float, ZoneInfo]:
        """Return the current time and the time zone. A replay uses the recorded ones by default."""
        now, tz = self.options.now, self.options.tz
        recorded_zone = replayed.scope.zone if replayed and not tz else None
        zone = recorded_zone or read_zone(self.settings.timezone or None)
        return replayed.now if replayed and now is None else read_now(now, zone), zone

    def request(self, question: str, opened: OpenSources) -> Request:
        return Request(
            question,
            opened.now,
            opened.zone,
            tuple(self.options.services),
            self.time_flags,
            tuple(self.options.namespaces),
            tuple(self.options.labels),
            opened.replayed,
            service_labels=self.service_labels,
        )

    def supervisor(self, opened: OpenSources, recorder: "Recorder | None" = None) -> Supervisor:
        sources = replace(opened.sources, namespaces=self.options.namespaces)
        return build_supervisor(
            self.settings, sources, self.mask, self.plugins, recorder, opened.replayed
        )

    def registry(self, opened: OpenSources) -> Registry:
        """Build the agents, to list or check them. A supervisor builds its own."""
        sources = mask_sources(opened.sources, self.mask)
        return start_agents(self.plugins, sources, self.settings.tables, self.mask)

    def alertmanager(self) -> "Alertmanager | None":
        from opsagent.sources.alerts import Alertmanager

        table = self.settings.table("alertmanager", ServerSettings)
        return Alertmanager(table, self.mask) if table.url else None

    def require_sources(self) -> OpenSources:
        """Open the sources, and raise `NoSourceError` if none is configured."""
        opened = self.open_sources()
        if opened.live and not opened.sources.all:
            raise _no_source_error(self.settings)
        return opened

    def open_sources(self) -> OpenSources:
        """Open a recording, the demo, files or the servers, as the options say."""
        options = self.options
        if folder := find_recording(options.paths):
            return self._open_recording(folder)
        if options.demo or options.paths:
            self._check_narrowing()
        now, zone = self.clock()
        if options.demo:
            return OpenSources(demo_sources(now, zone, self.plugins, options.scenario), now, zone)
        if options.paths:
            return OpenSources(self._open_files(now, zone), now, zone)
        live = self._open_servers()
        return OpenSources(live.sources, now, zone, live=live)

    def _open_recording(self, folder: Path) -> OpenSources:
        from opsagent.sources.recording.replay import open_recording

        sources, replayed = open_recording(folder, self.mask, self.plugins.record_types())
        self._check_narrowing(replayed)
        self.simulated = sources.simulated
        return OpenSources(sources, *self.clock(replayed), replayed)

    def _open_files(self, now: float, zone: ZoneInfo) -> Sources:
        from opsagent.sources.files.detect import open_files

        options, readers = self.options, self.plugins.readers(self.settings.timeout)
        stated_now = now if options.now else None
        with self._show_reading() as progress:
            return open_files(options.paths, zone, options.services, progress, stated_now, readers)

    def _open_servers(self) -> "LiveServers":
        from opsagent.sources.live import open_servers

        namespaces = self.options.namespaces
        live = open_servers(self.settings, self.mask, namespaces, self.options.labels)
        prometheus = [server.direct for server in live.metrics.values()]

        def feeds_of(agent: type[Agent]) -> Sequence[Feed[Any]]:
            tables = declared_tables(agent, self.settings.tables)
            return agent.live_feeds(Setup(tables, prometheus, namespaces, self.mask))

        return replace(live, feeds=self.plugins.feeds(feeds_of))

    def _check_narrowing(self, replayed: RecordedRun | None = None) -> None:
        """Refuse --namespace and --label with no server, unless a recording was made with them."""
        recorded = (replayed.namespaces, replayed.labels) if replayed else ((), ())
        given = self.options.namespaces, self.options.labels
        for values, recorded_values in zip(given, recorded, strict=True):
            if values and set(map(self.mask, values)) != set(recorded_values):
                raise UsageError(
                    "--namespace and --label narrow the queries to a server, and there is none.",
                    "Leave them out with --from or --demo.",
                )


class SettingsChangedError(OpsagentError):
    """The settings were valid when the server started, and are not now. No caller is at fault."""


class ServerRuntime(Runtime):
    """A runtime for many runs. Plugins and --from files load once, since a pipe is read once."""

    def __init__(self, options: RunOptions, show_reading: ShowReading = no_progress) -> None:
        self._secrets: list[str] = []
        self._files: OpenSources | None = None
        super().__init__(options, show_reading)

    def add_secret(self, secret: str) -> None:
        """Mask this text too from now on."""
        self._secrets.append(secret)
        self.mask = Masker(self.settings.mask, [*self.settings.secrets, *self._secrets])

    def open_sources(self) -> OpenSources:
        if self._files:
            return replace(self._files, now=self.clock()[0])
        opened = super().open_sources()
        if self.options.paths and not opened.replayed:  # a recording is opened anew for each run
            self._files = opened
        return opened

    def for_request(self, **options: Any) -> Runtime:
        """Return a runtime with fresh settings and tokens, and no plugin faults of other runs."""
        runtime = copy(self)
        runtime.options = replace(self.options, **options)
        runtime.plugins = copy(self.plugins)
        runtime.plugins.entries = list(map(copy, self.plugins.entries))
        try:
            runtime._load_settings()
            settings = runtime.settings
            runtime.mask = Masker(settings.mask, [*settings.secrets, *self._secrets])
        except UsageError as error:
            raise SettingsChangedError(error.problem, error.fix) from None
        if settings.context != self.settings.context:
            raise SettingsChangedError(
                "The settings now choose another context.", "Restart the server."
            )
        return runtime


def build_supervisor(
    settings: Settings,
    sources: Sources,
    mask: Masker,
    plugins: PluginSet,
    recorder: "Recorder | None" = None,
    replayed: RecordedRun | None = None,
) -> Supervisor:
    sources = mask_sources(sources, mask)
    if recorder:
        sources = recorder.wrap(sources)
    aliases, calls, tolerances = settings.aliases, settings.calls, settings.thresholds
    if replayed:  # this machine's settings must not change a recorded verdict
        aliases, calls, tolerances = {**aliases, **replayed.aliases}, {}, replayed.tolerances
    llm_steps, registry = None, start_agents(plugins, sources, settings.tables, mask)
    if settings.model:
        from opsagent.llm.client import Client
        from opsagent.supervisor.llm_steps import LlmSteps

        client, skills = Client(settings, mask), skill_folders(settings, plugins)
        llm_steps = partial(LlmSteps, client, skills, settings.timeout, mask, registry.available)
    return Supervisor(
        sources=sources,
        registry=registry,
        aliases=aliases,
        timeout=settings.timeout,
        mask=mask,
        llm_steps=llm_steps,
        declared_calls=calls,
        tolerances=tolerances,
        record=recorder.set_run if recorder else None,
    )


def skill_folders(settings: Settings, plugins: PluginSet) -> list[Path]:
    return plugins.skill_folders() + ([settings.skills.expanduser()] if settings.skills else [])


def demo_sources(
    now: float, zone: ZoneInfo, plugins: PluginSet, scenario: str | None = None
) -> Sources:
    from opsagent.demo.scenarios import scenario_named
    from opsagent.demo.shop import open_world, world_of_last_night

    world = world_of_last_night(now, zone)
    if scenario is not None:
        world = replace(world, scenario=scenario_named(scenario))
    return open_world(world, now, lambda shop: plugins.feeds(lambda agent: agent.demo_feeds(shop)))


def _check_options(options: RunOptions) -> None:
    # `Path` drops one slash of a URL, which hides its password from masking. So do not quote it.
    if any(str(path).lower().startswith(("http:/", "https:/")) for path in options.paths):
        raise UsageError(
            "--from takes files, not an address.", "For a server, give --prometheus or --loki."
        )
    live = options.prometheus or options.loki or options.kubernetes or options.kube_context
    if options.demo + bool(options.paths) + bool(live) > 1:
        raise UsageError(
            "--demo, --from, and --prometheus, --loki or --kubernetes are different places to "
            "read from.",
            "Give one of the three.",
        )
    for folder in options.runbooks:
        if not os.path.exists(expand_home(folder)):  # noqa: PTH110 - never raises, unlike Path's
            raise UsageError(
                f"There is no folder {folder}.", "Give --runbooks a folder of Markdown or text."
            )


def _no_source_error(settings: Settings) -> NoSourceError:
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
        "OPSAGENT_LOKI_URL), --kubernetes, --from PATH for exported files, or --demo to try it "
        "out.",
    )
