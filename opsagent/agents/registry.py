"""Finds and loads the agents (built-in, installed or from --plugin), and starts them for a run."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from inspect import isabstract
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from opsagent.agents.base import Agent, Host, Worker, declared_tables, is_built_in
from opsagent.agents.plugin_guard import GuardedAgent, PluginError, RenamedFeed, call_with_timeout
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT
from opsagent.errors import UsageError
from opsagent.settings.schema import Schema
from opsagent.sources.protocols import Feed, Feeds, Record, Sources
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.sources.files.data_file import DataFile

_ENTRY_POINT_GROUP = "opsagent.workers"
_MAX_IMPORT_SECONDS = 10.0
_AGENT_ID = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_TABLE_NAME = re.compile(r"[a-z][a-z0-9_]*")
# An agent with one of these ids would get the skills and settings of the role of that name.
_RESERVED_IDS = (
    *(REPORT_AGENT, "planner", "summary", "translator", "scope", "router"),
    *("reception", "knowledge", "query", "investigator", "human"),
)

Result = TypeVar("Result")


@dataclass(eq=False)
class PluginEntry:
    """One agent that was found. `fault` says why it is unusable, if it is."""

    id: str
    origin: str  # its package and version, or its file
    agent: type[Agent] | None = None
    explicit: bool = False  # named by --plugin, or it accepted a --from file
    fault: str = ""
    switched_off: bool = False


class PluginSet:
    """All agents that were found, including the broken and the disabled ones."""

    def __init__(self, timeout: float) -> None:
        """`timeout` is the seconds allowed for a plugin call that should return at once."""
        self.entries: list[PluginEntry] = []
        self.timeout = timeout
        self._tables: dict[str, type[BaseModel]] = {}

    def add(self, entry: PluginEntry) -> None:
        """Add an agent, or reject it if its id or one of its settings tables is taken."""
        assert entry.agent
        holder = next((other.origin for other, _ in self.working() if other.id == entry.id), "")
        if holder or entry.id in _RESERVED_IDS:
            return self.reject(entry, f"Its id is taken by {holder or 'opsagent itself'}.")
        for table, model in entry.agent.settings.items():
            if self._tables.get(table, model) is not model or Schema.reserves(table, model):
                return self.reject(entry, f"The settings table {table} is taken.")
        self._tables |= entry.agent.settings
        return self.entries.append(entry)

    def reject(self, entry: PluginEntry, fault: str) -> None:
        entry.fault = fault
        self.entries.append(entry)

    def switch_off(self, ids: Collection[str]) -> None:
        known = [entry.id for entry in self.entries]
        for id_ in ids:
            # An unknown id is an error only if it looks like a typo: it may be installed elsewhere.
            if id_ not in known and (near := get_close_matches(id_, known, 1, 0.85)):
                raise UsageError(
                    f"disabled_agents names no agent {one_line(id_, 60)!r}.",
                    f"Did you mean {near[0]}?",
                )
        for entry in self.entries:
            entry.switched_off = entry.id in ids

    def working(self) -> Iterator[tuple[PluginEntry, type[Agent]]]:
        """Yield the agents that are neither broken nor disabled."""
        for entry in self.entries:
            if entry.agent and not (entry.fault or entry.switched_off):
                yield entry, entry.agent

    def schema(self) -> Schema:
        """Return the settings schema. It is lenient if a broken plugin's tables are unknown."""
        return Schema(self._tables, lenient=any(entry.fault for entry in self.entries))

    def record_types(self) -> dict[str, type[Record]]:
        return {entry.id: agent.record for entry, agent in self.working()}

    def kinds(self) -> set[str]:
        """Return the kinds of cause that the agents bring, beyond those of causes.toml."""
        return {kind for _, agent in self.working() for kind in agent.kinds}

    def skill_folders(self) -> list[Path]:
        return [Path(agent.skills) for _, agent in self.working() if agent.skills]

    def call(
        self,
        entry: PluginEntry,
        action: str,
        work: Callable[[], Result],
        seconds: float | None = None,
    ) -> Result | None:
        """Run a plugin's code. If that fails, mark the plugin as broken and return None."""
        try:
            return call_with_timeout(action, work, seconds or self.timeout)
        except PluginError as error:
            entry.fault = str(error)
            return None

    def feeds(
        self, open_: Callable[[type[Agent]], Sequence[Feed[Any]]], seconds: float | None = None
    ) -> Feeds:
        """Open each working agent's feeds with `open_`, and return them by agent id."""

        def open_checked(agent: type[Agent]) -> list[Feed[Any]]:
            feeds = list(open_(agent))
            if not all(isinstance(feed, Feed) and isinstance(feed.name, str) for feed in feeds):
                raise PluginError("It returned a source that is not a Feed with a name.")
            return feeds

        return {
            entry.id: feeds
            for entry, agent in self.working()
            if (
                feeds := self.call(entry, "open its sources", partial(open_checked, agent), seconds)
            )
        }

    def readers(self, seconds: float) -> "FileReaders":
        return FileReaders(self, seconds)

    def gaps(self, mask: Callable[[str], str]) -> Iterator[Gap]:
        """Yield a gap for each broken plugin. Only one that was asked for degrades the run."""
        for entry in (entry for entry in self.entries if entry.fault and not entry.switched_off):
            text = f"The plugin {entry.id} ({entry.origin}) was left out. {entry.fault}"
            yield Gap(text=one_line(mask(text), 500), partial=entry.explicit, broken_plugin=True)


class FileReaders:
    """Offers each --from file to the agents, then has each read the files that it accepted."""

    def __init__(self, plugins: PluginSet, seconds: float) -> None:
        self._plugins, self._seconds = plugins, seconds
        self._taken: defaultdict[type[Agent], list[DataFile]] = defaultdict(list)

    def take(self, file: "DataFile") -> bool:
        for entry, agent in self._plugins.working():
            if self._plugins.call(entry, "recognise a file", partial(agent.reads, file)) is True:
                self._taken[agent].append(file)
                entry.explicit = True
                return True
        return False

    def read(self) -> Feeds:
        def feeds(agent: type[Agent]) -> Sequence[Feed[Any]]:
            return agent.file_feeds(self._taken[agent]) if agent in self._taken else ()

        return self._plugins.feeds(feeds, self._seconds)


@dataclass
class Registry:
    """The started agents of one run, and gaps for those that cannot run."""

    available: dict[str, Worker] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)  # the reason, by agent id
    agents: dict[str, Agent] = field(default_factory=dict)  # available or not
    gaps: list[Gap] = field(default_factory=list)


def load_plugins(files: Sequence[Path] = (), timeout: float | None = None) -> PluginSet:
    """Import the installed agents and those in `files`. A broken one is recorded, not raised."""
    points = sorted(filter(_is_installed, entry_points(group=_ENTRY_POINT_GROUP)), key=_precedence)
    if not points:
        raise UsageError("No workers are registered.", "Install opsagent with pip, pipx or uv.")
    plugins = PluginSet(min(_MAX_IMPORT_SECONDS, timeout if timeout and timeout > 0 else 60))
    for point in points:
        origin = f"{point.dist.name} {point.dist.version}" if point.dist else point.module
        _import_plugin(plugins, PluginEntry(point.name, origin), partial(_load_entry_point, point))
    for path in dict.fromkeys(files):
        _import_plugin(
            plugins, PluginEntry(path.name, str(path), explicit=True), _file_loader(path)
        )
    return plugins


def start_agents(
    plugins: PluginSet,
    sources: Sources,
    tables: Mapping[str, BaseModel],
    mask: Callable[[str], str],
) -> Registry:
    """Start each working agent on the run's sources."""
    registry = Registry()
    for entry, agent_type in plugins.working():
        feeds = [RenamedFeed(feed, sources) for feed in sources.feeds.get(entry.id, ())]
        agent_tables = declared_tables(agent_type, tables)
        metrics, logs, promql = sources.metrics, sources.logs, sources.promql
        host = Host(
            agent_tables,
            metrics,
            logs,
            promql,
            feeds,
            sources.places,
            sources.alerts,
            sources.namespaces,
        )
        if not (started := plugins.call(entry, "start", partial(_start_agent, agent_type, host))):
            continue
        registry.agents[entry.id], reason = started
        if reason:
            registry.unavailable[entry.id] = reason = one_line(mask(reason), 300)
            registry.gaps += [] if agent_type.optional else [Gap(text=reason)]
        elif is_built_in(agent_type):  # needs no guard: it reads only masked sources
            registry.available[entry.id] = started[0]
        else:
            registry.available[entry.id] = GuardedAgent(started[0], sources, mask)
    disabled = [entry.id for entry in plugins.entries if entry.switched_off]
    registry.gaps += [Gap(text=f"{id_} is switched off (disabled_agents).") for id_ in disabled]
    registry.gaps += plugins.gaps(mask)
    return registry


def _is_installed(point: EntryPoint) -> bool:
    """Return False for a package in the current folder, which `python -c` also searches."""
    home = Path(str(point.dist.locate_file(""))).resolve() if point.dist else None
    try:
        return home != Path.cwd().resolve() or home == Path(__file__).resolve().parents[2]
    except OSError:  # the current folder was removed
        return True


def _precedence(point: EntryPoint) -> tuple[bool, bool, str]:
    """Sort opsagent's own agents first, because the first to claim an id keeps it."""
    ours = bool(point.dist and point.dist.name == "opsagent")
    return not ours, not point.module.startswith("opsagent."), point.name


def _import_plugin(
    plugins: PluginSet, entry: PluginEntry, load: Callable[[], list[object]]
) -> None:
    try:
        classes = call_with_timeout(
            "import", lambda: list(map(_validate_agent, load())), plugins.timeout
        )
    except (PluginError, UsageError) as error:
        plugins.reject(entry, str(error))
    else:
        for agent in classes:
            plugins.add(PluginEntry(agent.id, entry.origin, agent, entry.explicit))


def _load_entry_point(point: EntryPoint) -> list[object]:
    return [point.load()]


def _file_loader(path: Path) -> Callable[[], list[object]]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", "--plugin takes a Python file."
        ) from error

    def load() -> list[object]:
        # Use a unique module name, or a file called json.py would replace that module.
        module = ModuleType(f"opsagent_plugin_file_{abs(hash(path.resolve()))}")
        module.__file__, sys.modules[module.__name__] = str(path), module
        exec(compile(source, path, "exec"), vars(module))
        classes = [
            value
            for value in vars(module).values()
            if isinstance(value, type) and issubclass(value, Agent)
            if value.__module__ == module.__name__
        ]
        if not classes:
            raise PluginError("It defines no subclass of opsagent.plugin.Agent.")
        return list(dict.fromkeys([agent for agent in classes if not isabstract(agent)] or classes))

    return load


def _validate_agent(agent: object) -> type[Agent]:
    """Return `agent` if it is a well-formed `Agent` subclass, or else raise `PluginError`."""
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise PluginError("Its entry point is not a subclass of opsagent.plugin.Agent.")
    name = agent.__name__
    if isabstract(agent):
        raise PluginError(f"{name} has no sweep method.")
    id_, description = getattr(agent, "id", None), getattr(agent, "description", None)
    if not (isinstance(id_, str) and _AGENT_ID.fullmatch(id_) and len(id_) <= 40):
        raise PluginError(f"{name} needs a short id in lower case, such as 'cache-agent'.")
    if not (isinstance(description, str) and description.strip()):
        raise PluginError(f"{name} needs a description.")
    if not issubclass(agent.record, Record):
        raise PluginError(f"The record of {name} is not a subclass of opsagent.plugin.Record.")
    if agent.skills is not None and not Path(agent.skills).is_dir():
        raise PluginError(f"The skills of {name} are not in a folder: {agent.skills}.")
    for table, model in agent.settings.items():
        if not (_TABLE_NAME.fullmatch(table) and issubclass(model, BaseModel)):
            raise PluginError(f"The settings of {name} must map lower-case names to models.")
        if any(field.is_required() for field in model.model_fields.values()):
            raise PluginError(f"Each setting in the table {table} needs a default.")
        model()  # fail here, where the plugin is blamed, and not later in the run
    return agent


def _start_agent(agent_type: type[Agent], host: Host) -> tuple[Agent, str | None]:
    agent = agent_type(host)
    if not isinstance(reason := agent.unavailable(), str | None):
        raise PluginError("Its unavailable() gave neither a reason nor None.")
    return agent, reason
