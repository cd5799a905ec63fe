"""Loads the agents and the settings, then opens the chosen sources."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from opsagent import app
from opsagent.agents.registry import Registry, load_plugins, register
from opsagent.runs.checks import check_narrowing, check_one_place, check_runbooks
from opsagent.runs.choices import RunOptions
from opsagent.runs.clock import read_clock
from opsagent.settings.connections import ServerSettings
from opsagent.settings.loading import load_settings
from opsagent.sources.masked import masked
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.location import RecordedRun
from opsagent.supervisor.scope import Request
from opsagent.timeparse.parse import TimeFlags

if TYPE_CHECKING:
    from opsagent.sources.live import Live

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
        self.mask = app.build_masker(self.settings)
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
            raise app.no_source(self.settings)
        return opened

    def open(self, showing: ShowReading = unseen) -> OpenSources:
        chosen, settings, mask, roster = self.choices, self.settings, self.mask, self.roster
        recorded, replayed = app.recorded_sources(chosen.paths, mask, roster) or (None, None)
        if chosen.demo or chosen.paths:
            check_narrowing([*map(mask, chosen.namespaces)], [*map(mask, chosen.labels)], replayed)
        now, zone = self.clock(replayed)
        if recorded:
            self.simulated = recorded.simulated
            return OpenSources(recorded, now, zone, replayed)
        if chosen.demo:
            return OpenSources(app.demo_sources(now, zone, roster, chosen.scenario), now, zone)
        if chosen.paths:
            with showing() as progress:
                stated, readers = now if chosen.now else None, roster.readers(settings.timeout)
                files = app.file_sources(
                    chosen.paths, zone, chosen.services, progress, stated, readers
                )
            return OpenSources(files, now, zone)
        live = app.live_servers(settings, mask, roster, chosen.namespaces, chosen.labels)
        return OpenSources(live.sources, now, zone, live=live)
