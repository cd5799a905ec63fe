"""Every agent that was found, and what has become of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from opsagent.agents.base import Agent
from opsagent.agents.patience import PluginError, call_with_timeout
from opsagent.domain.evidence import Gap
from opsagent.domain.plan import REPORT_AGENT
from opsagent.errors import UsageError
from opsagent.settings.schema import Schema
from opsagent.sources.protocols import Feed, Feeds, Record
from opsagent.util.text import one_line

if TYPE_CHECKING:
    from opsagent.sources.files.data_file import DataFile

Result = TypeVar("Result")
# Roles of the run, whose skills and settings an agent of that name would get.
_RESERVED: tuple[str, ...] = (REPORT_AGENT, "planner", "summary", "scope", "router")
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
