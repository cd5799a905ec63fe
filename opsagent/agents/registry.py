"""The workers of one run: each agent, built on that run's sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from pydantic import BaseModel

from opsagent.agents.base import Agent, Host, is_built_in, own_tables
from opsagent.agents.patience import PluginError
from opsagent.agents.roster import PluginSet
from opsagent.agents.spelling import RenamedFeed
from opsagent.agents.vetted import GuardedAgent
from opsagent.agents.worker import Worker
from opsagent.domain.evidence import Gap
from opsagent.sources.protocols import Sources
from opsagent.util.text import one_line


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
