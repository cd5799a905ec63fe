"""Finds and loads the agents, and builds the workers of one run."""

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

from opsagent.agents.base import Agent, Host, Worker, is_built_in, own_tables
from opsagent.agents.plugin_guard import GuardedAgent, PluginError, RenamedFeed, call_with_timeout
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT
from opsagent.errors import UsageError
from opsagent.settings.schema import Schema
from opsagent.sources.protocols import Feed, Feeds, Record, Sources
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.sources.files.data_file import DataFile

# Roles of the run, whose skills and settings an agent of that name would get.
_RESERVED: tuple[str, ...] = (REPORT_AGENT, "planner", "summary", "scope", "router")

GROUP = "opsagent.workers"
_MAX_IMPORT_SECONDS = 10.0
_ID = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_TABLE = re.compile(r"[a-z][a-z0-9_]*")

Result = TypeVar("Result")
_RESERVED += ("reception", "knowledge", "query", "investigator", "human")


@dataclass(eq=False)
class PluginEntry:
    id: str
    origin: str  # its package and version, or its file
    agent: type[Agent] | None = None
    asked: bool = False  # named by --plugin
    fault: str = ""
    switched_off: bool = False


class PluginSet:
    def __init__(self, patience: float) -> None:
        """`patience` is how many seconds a plugin gets for what should take none."""
        self.members: list[PluginEntry] = []
        self.patience = patience
        self._tables: dict[str, type[BaseModel]] = {}

    def admit(self, member: PluginEntry) -> None:
        assert member.agent
        holder = next((one.origin for one, _ in self.working() if one.id == member.id), "")
        if holder or member.id in _RESERVED:
            return self.turn_away(member, f"Its id is taken by {holder or 'opsagent itself'}.")
        for table, model in member.agent.settings.items():
            if self._tables.get(table, model) is not model or Schema.reserves(table, model):
                return self.turn_away(member, f"The settings table {table} is taken.")
        self._tables |= member.agent.settings
        return self.members.append(member)

    def turn_away(self, member: PluginEntry, fault: str) -> None:
        member.fault = fault
        self.members.append(member)

    def switch_off(self, ids: Collection[str]) -> None:
        known = [member.id for member in self.members]
        for id_ in ids:
            # The agent that it names may be installed on another machine.
            if id_ not in known and (near := get_close_matches(id_, known, 1, 0.85)):
                raise UsageError(
                    f"disabled_agents names no agent {one_line(id_, 60)!r}.",
                    f"Did you mean {near[0]}?",
                )
        for member in self.members:
            member.switched_off = member.id in ids

    def working(self) -> Iterator[tuple[PluginEntry, type[Agent]]]:
        for member in self.members:
            if member.agent and not (member.fault or member.switched_off):
                yield member, member.agent

    def schema(self) -> Schema:
        """A broken plugin's settings are unknown, and must not stop the run."""
        return Schema(self._tables, lenient=any(member.fault for member in self.members))

    def record_types(self) -> dict[str, type[Record]]:
        return {member.id: agent.record for member, agent in self.working()}

    def skill_folders(self) -> list[Path]:
        return [Path(agent.skills) for _, agent in self.working() if agent.skills]

    def call(
        self,
        member: PluginEntry,
        what: str,
        work: Callable[[], Result],
        seconds: float | None = None,
    ) -> Result | None:
        """None where it fails, after which the agent stays out of the run."""
        try:
            return call_with_timeout(what, work, seconds or self.patience)
        except PluginError as error:
            member.fault = str(error)
            return None

    def feeds(
        self, open_: Callable[[type[Agent]], Sequence[Feed[Any]]], seconds: float | None = None
    ) -> Feeds:
        def opened(agent: type[Agent]) -> list[Feed[Any]]:
            feeds = list(open_(agent))
            if not all(isinstance(feed, Feed) and isinstance(feed.name, str) for feed in feeds):
                raise PluginError("It gave a source that is no Feed with a name.")
            return feeds

        return {
            member.id: feeds
            for member, agent in self.working()
            if (feeds := self.call(member, "open its sources", partial(opened, agent), seconds))
        }

    def readers(self, seconds: float) -> "FileReaders":
        return FileReaders(self, seconds)

    def gaps(self, mask: Callable[[str], str]) -> Iterator[Gap]:
        """One that is merely installed may have had nothing to add, so it does not degrade."""
        for member in (one for one in self.members if one.fault and not one.switched_off):
            text = f"The plugin {member.id} ({member.origin}) was left out. {member.fault}"
            yield Gap(text=one_line(mask(text), 500), partial=member.asked, broken_plugin=True)


class FileReaders:
    """Offers each file to the agents, and has each read those that it took."""

    def __init__(self, roster: PluginSet, seconds: float) -> None:
        self._roster, self._seconds = roster, seconds
        self._taken: defaultdict[type[Agent], list[DataFile]] = defaultdict(list)

    def take(self, file: "DataFile") -> bool:
        for member, agent in self._roster.working():
            if self._roster.call(member, "recognise a file", partial(agent.reads, file)) is True:
                self._taken[agent].append(file)
                member.asked = True
                return True
        return False

    def read(self) -> Feeds:
        def feeds(agent: type[Agent]) -> Sequence[Feed[Any]]:
            return agent.file_feeds(self._taken[agent]) if agent in self._taken else ()

        return self._roster.feeds(feeds, self._seconds)


def load_plugins(files: Sequence[Path] = (), timeout: float | None = None) -> PluginSet:
    points = sorted(filter(_is_installed, entry_points(group=GROUP)), key=_precedence)
    if not points:
        raise UsageError("No workers are registered.", "Install opsagent with pip, pipx or uv.")
    roster = PluginSet(min(_MAX_IMPORT_SECONDS, timeout if timeout and timeout > 0 else 60))
    for point in points:
        origin = f"{point.dist.name} {point.dist.version}" if point.dist else point.module
        _enrol(roster, PluginEntry(point.name, origin), partial(_of_package, point))
    for path in dict.fromkeys(files):
        _enrol(roster, PluginEntry(path.name, str(path), asked=True), _of_file(path))
    return roster


def _is_installed(point: EntryPoint) -> bool:
    """`python -c` and the prompt search the current folder too, which nobody asked for."""
    home = Path(str(point.dist.locate_file(""))).resolve() if point.dist else None
    try:
        return home != Path.cwd().resolve() or home == Path(__file__).resolve().parents[2]
    except OSError:  # the current folder was removed
        return True


def _precedence(point: EntryPoint) -> tuple[bool, bool, str]:
    """Who comes first keeps a contested id."""
    ours = bool(point.dist and point.dist.name == "opsagent")
    return not ours, not point.module.startswith("opsagent."), point.name


def _enrol(roster: PluginSet, member: PluginEntry, load: Callable[[], list[object]]) -> None:
    try:
        classes = call_with_timeout("import", lambda: list(map(_checked, load())), roster.patience)
    except (PluginError, UsageError) as error:
        roster.turn_away(member, str(error))
    else:
        for agent in classes:
            roster.admit(PluginEntry(agent.id, member.origin, agent, member.asked))


def _of_package(point: EntryPoint) -> list[object]:
    return [point.load()]


def _of_file(path: Path) -> Callable[[], list[object]]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", "--plugin takes a Python file."
        ) from error

    def load() -> list[object]:
        # A name of its own, or a file called json.py would replace that module.
        module = ModuleType(f"opsagent_plugin_file_{abs(hash(path.resolve()))}")
        module.__file__, sys.modules[module.__name__] = str(path), module
        exec(compile(source, path, "exec"), vars(module))
        own = [
            one
            for one in vars(module).values()
            if isinstance(one, type) and issubclass(one, Agent)
            if one.__module__ == module.__name__
        ]
        if not own:
            raise PluginError("It defines no subclass of opsagent.plugin.Agent.")
        return list(dict.fromkeys([one for one in own if not isabstract(one)] or own))

    return load


def _checked(agent: object) -> type[Agent]:
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise PluginError("Its entry point is no subclass of opsagent.plugin.Agent.")
    name = agent.__name__
    if isabstract(agent):
        raise PluginError(f"{name} has no sweep method.")
    id_, description = getattr(agent, "id", None), getattr(agent, "description", None)
    if not (isinstance(id_, str) and _ID.fullmatch(id_) and len(id_) <= 40):
        raise PluginError(f"{name} needs a short id in lower case, such as 'cache-agent'.")
    if not (isinstance(description, str) and description.strip()):
        raise PluginError(f"{name} needs a description.")
    if not issubclass(agent.record, Record):
        raise PluginError(f"The record of {name} is no subclass of opsagent.plugin.Record.")
    if agent.skills is not None and not Path(agent.skills).is_dir():
        raise PluginError(f"The skills of {name} are not in a folder: {agent.skills}.")
    for table, model in agent.settings.items():
        if not (_TABLE.fullmatch(table) and issubclass(model, BaseModel)):
            raise PluginError(f"The settings of {name} must map lower-case names to models.")
        if any(field.is_required() for field in model.model_fields.values()):
            raise PluginError(f"Each setting in the table {table} needs a default.")
        model()  # a fault in the model must be this plugin's, and not end the run later
    return agent


@dataclass
class Registry:
    available: dict[str, Worker] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)  # why
    agents: dict[str, Agent] = field(default_factory=dict)  # of both sorts
    gaps: list[Gap] = field(default_factory=list)


def register(
    roster: PluginSet, sources: Sources, tables: Mapping[str, BaseModel], mask: Callable[[str], str]
) -> Registry:
    registry = Registry()
    for member, agent_type in roster.working():
        feeds = [RenamedFeed(feed, sources) for feed in sources.feeds.get(member.id, ())]
        own = own_tables(agent_type, tables)
        host = Host(
            own,
            sources.metrics,
            sources.logs,
            sources.promql,
            feeds,
            sources.places,
            sources.alerts,
        )
        if not (started := roster.call(member, "start", partial(_start, agent_type, host))):
            continue
        registry.agents[member.id], reason = started
        if reason:
            registry.unavailable[member.id] = reason = one_line(mask(reason), 300)
            registry.gaps.append(Gap(text=reason))
        elif is_built_in(agent_type):  # reads only what is masked already
            registry.available[member.id] = started[0]
        else:
            registry.available[member.id] = GuardedAgent(started[0], sources, mask)
    off = [member.id for member in roster.members if member.switched_off]
    registry.gaps += [Gap(text=f"{id_} is switched off (disabled_agents).") for id_ in off]
    registry.gaps += roster.gaps(mask)
    return registry


def _start(agent_type: type[Agent], host: Host) -> tuple[Agent, str | None]:
    agent = agent_type(host)
    if not isinstance(reason := agent.unavailable(), str | None):
        raise PluginError("Its unavailable() gave neither a reason nor None.")
    return agent, reason
