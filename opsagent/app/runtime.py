"""Turns options and settings into sources, workers and a supervisor."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from opsagent.agents.base import Agent, Setup, own_tables
from opsagent.agents.registry import FileReaders, PluginSet, Registry, load_plugins, register
from opsagent.errors import NoSourceError, OpsagentError, UsageError
from opsagent.masking import Masker
from opsagent.settings.connections import ServerSettings
from opsagent.settings.files import context_names, expanded
from opsagent.settings.loading import load_settings
from opsagent.settings.schema import Settings
from opsagent.sources.masked import masked
from opsagent.sources.protocols import Feed, Sources
from opsagent.sources.recording.location import RecordedRun, check_vacant, recording_among
from opsagent.supervisor.scope import Request
from opsagent.timeparse.parse import TimeFlags, read_now
from opsagent.timeparse.zones import read_zone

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


def check_one_place(demo: bool, paths: Sequence[Path], servers: bool) -> None:
    # A path has lost the address's second slash, without which a password is not masked.
    if any(str(path).lower().startswith(("http:/", "https:/")) for path in paths):
        raise UsageError(
            "--from takes files, not an address.", "For a server, give --prometheus or --loki."
        )
    if demo + bool(paths) + servers > 1:
        raise UsageError(
            "--demo, --from, and --prometheus or --loki are different places to read from.",
            "Give one of the three.",
        )


def check_narrowing(
    namespaces: Sequence[str], labels: Sequence[str], replayed: "RecordedRun | None" = None
) -> None:
    """Without a server, they may only repeat what a recording was made with."""
    made_with = (replayed.namespaces, replayed.labels) if replayed else ((), ())
    for given, recorded in zip((namespaces, labels), made_with, strict=True):
        if given and set(given) != set(recorded):
            raise UsageError(
                "--namespace and --label narrow the queries to a server, and there is none.",
                "Leave them out with --from or --demo.",
            )


def check_runbooks(folders: Sequence[Path]) -> None:
    for folder in folders:
        if not os.path.exists(expanded(folder)):  # noqa: PTH110 - never raises, unlike Path's
            raise UsageError(
                f"There is no folder {folder}.", "Give --runbooks a folder of Markdown or text."
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    prometheus: str | None = None
    loki: str | None = None
    alertmanager: str | None = None
    context: str | None = None
    paths: Sequence[Path] = ()
    demo: bool = False
    scenario: str | None = None  # of the demo
    services: Sequence[str] = ()
    namespaces: Sequence[str] = ()
    labels: Sequence[str] = ()
    tz: str | None = None
    now: str | None = None
    model: str | None = None  # empty for none, even if one is set
    timeout: float | None = None
    plugins: Sequence[Path] = ()
    runbooks: Sequence[Path] = ()
    save: bool = False  # to the history
    save_simulated: bool = False  # too, in a store of their own

    @property
    def narrowed(self) -> bool:
        return bool(self.namespaces or self.labels)

    def as_settings(self) -> dict[str, object]:
        """Those that were given, in the shape of the settings file."""
        urls = {"prometheus": self.prometheus, "loki": self.loki, "alertmanager": self.alertmanager}
        servers = {name: {"url": url} for name, url in urls.items() if url is not None}
        others = {"timeout": self.timeout, "timezone": self.tz, "model": self.model}
        return {**servers, **{name: value for name, value in others.items() if value is not None}}


def read_clock(
    now: str | None, tz: str | None, configured_zone: str | None, replayed: RecordedRun | None
) -> tuple[float, ZoneInfo]:
    """A recording brings its own zone and clock, which only flags override."""
    zone = replayed.scope.zone if replayed and not tz else read_zone(configured_zone or None)
    return replayed.now if replayed and now is None else read_now(now, zone), zone


Progress = Callable[[int, int | None], None]
ShowReading = Callable[[], AbstractContextManager[Progress]]


def unseen() -> AbstractContextManager[Progress]:
    return nullcontext(lambda done, total: None)


@dataclass(frozen=True, slots=True)
class OpenSources:
    sources: Sources
    now: float
    zone: ZoneInfo
    replayed: RecordedRun | None = None
    live: "Live | None" = None


class Runtime:
    """Serves one run, as its agents and sources do."""

    def __init__(self, choices: RunOptions) -> None:
        check_one_place(choices.demo, choices.paths, bool(choices.prometheus or choices.loki))
        check_runbooks(choices.runbooks)
        self.choices, self.roster = choices, load_plugins(choices.plugins, choices.timeout)
        self.settings = load_settings(choices.as_settings(), choices.context, self.roster.schema())
        self.roster.switch_off(self.settings.disabled_agents)
        self.mask = build_masker(self.settings)
        self.simulated = choices.demo  # once it is opened, a recording of the demo is too

    def clock(self, replayed: RecordedRun | None) -> tuple[float, ZoneInfo]:
        return read_clock(self.choices.now, self.choices.tz, self.settings.timezone, replayed)

    def request(self, question: str, times: TimeFlags, opened: OpenSources) -> Request:
        chosen = self.choices
        return Request(
            question,
            opened.now,
            opened.zone,
            tuple(chosen.services),
            times,
            tuple(chosen.namespaces),
            tuple(chosen.labels),
            opened.replayed,
            service_labels=self.service_labels,
        )

    @property
    def service_labels(self) -> tuple[str, ...]:
        """Those that the settings name, which an alert's labels are read by too."""
        servers = self.settings.table("alertmanager", ServerSettings), self.settings.prometheus
        labels = (one.service_label for one in (*servers, self.settings.loki))
        return tuple(dict.fromkeys(filter(None, labels)))

    def registry(self, opened: OpenSources) -> Registry:
        """To look at the agents. A run builds its own."""
        return register(
            self.roster, masked(opened.sources, self.mask), self.settings.tables, self.mask
        )

    def open_some(self, showing: ShowReading = unseen) -> OpenSources:
        """Refuses where nothing is configured."""
        if (opened := self.open(showing)).live and not opened.sources.all:
            raise no_source(self.settings)
        return opened

    def open(self, showing: ShowReading = unseen) -> OpenSources:
        chosen, settings, mask, roster = self.choices, self.settings, self.mask, self.roster
        recorded, replayed = recorded_sources(chosen.paths, mask, roster) or (None, None)
        if chosen.demo or chosen.paths:
            check_narrowing([*map(mask, chosen.namespaces)], [*map(mask, chosen.labels)], replayed)
        now, zone = self.clock(replayed)
        if recorded:
            self.simulated = recorded.simulated
            return OpenSources(recorded, now, zone, replayed)
        if chosen.demo:
            return OpenSources(demo_sources(now, zone, roster, chosen.scenario), now, zone)
        if chosen.paths:
            with showing() as progress:
                stated, readers = now if chosen.now else None, roster.readers(settings.timeout)
                files = file_sources(chosen.paths, zone, chosen.services, progress, stated, readers)
            return OpenSources(files, now, zone)
        live = live_servers(settings, mask, roster, chosen.namespaces, chosen.labels)
        return OpenSources(live.sources, now, zone, live=live)


class SettingsChangedError(OpsagentError):
    """The settings were right at the start, and are wrong now. No caller is to blame."""


class ServerRuntime(Runtime):
    """Runs each plugin's file and reads each --from file once, as a pipe allows no more."""

    def __init__(self, choices: RunOptions) -> None:
        super().__init__(choices)
        self._files: OpenSources | None = None
        self._secrets: list[str] = []

    def hide(self, secret: str) -> None:
        self._secrets.append(secret)
        self.mask = self._masker()

    def open(self, showing: ShowReading = unseen) -> OpenSources:
        if self._files:
            return replace(self._files, now=self.clock(None)[0])
        opened = super().open(showing)
        if self.choices.paths and not opened.replayed:  # a replay, like a server, serves one run
            self._files = opened
        return opened

    def for_a_run(self, services: Sequence[str] = ()) -> Runtime:
        """With the settings and token files as they are now, and no other run's faults."""
        desk = copy(self)
        desk.choices = chosen = replace(self.choices, services=services)
        desk.roster = roster = copy(self.roster)
        roster.members = list(map(copy, roster.members))
        try:
            desk.settings = load_settings(chosen.as_settings(), chosen.context, roster.schema())
            roster.switch_off(desk.settings.disabled_agents)
            desk.mask = desk._masker()
        except UsageError as error:
            raise SettingsChangedError(error.problem, error.fix) from None
        if desk.settings.context != self.settings.context:
            raise SettingsChangedError(
                "The settings now choose another context.", "Restart the server."
            )
        return desk

    def _masker(self) -> Masker:
        return Masker(self.settings.mask, [*self.settings.secrets, *self._secrets])
