"""Says what has become of each agent, and runs the plugins' own checks."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from opsagent.agents.base import Agent, Lead, is_built_in
from opsagent.agents.plugin_guard import PluginError, with_context
from opsagent.agents.registry import PluginEntry, PluginSet, Registry
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.checks import AgentState, Check, ListedAgent, Status, Subject
from opsagent.domain.events import Context
from opsagent.domain.scope import Scope
from opsagent.errors import OpsagentError
from opsagent.util.concurrency import side_by_side
from opsagent.util.text import one_line

Mask = Callable[[str], str]


def listed_agents(
    roster: PluginSet, registry: Registry, scope: Scope, mask: Mask
) -> Iterator[ListedAgent]:
    def shown(text: str) -> str:
        return one_line(mask(text), 500)

    for member in roster.members:
        state, why = _state(member, registry)
        tools: list[str] = []
        if not member.fault and (agent := registry.agents.get(member.id)):
            with suppress(OpsagentError):  # its sweep may work all the same
                names = partial(_tool_names, agent, scope)
                tools = with_context("list its tools", names, roster.patience, mask)
        yield ListedAgent(
            id=shown(member.id),
            origin=shown(member.origin),
            description=shown(member.agent.description if member.agent else ""),
            state=state,
            reason=shown(why),
            tools=tuple(map(shown, tools)),
            settings=tuple(member.agent.settings) if member.agent else (),
        )


def _state(member: PluginEntry, registry: Registry) -> tuple[AgentState, str]:
    if member.switched_off:
        return AgentState.OFF, "It is named in disabled_agents."
    if member.fault:
        return AgentState.BROKEN, member.fault
    reason = registry.unavailable.get(member.id, "")
    return AgentState.OFF if reason else AgentState.ON, reason


def _tool_names(agent: Agent, scope: Scope, context: Context) -> list[str]:
    return [str(tool.name) for tool in agent.tools(Lead(scope, (), ServiceNames((), {}), context))]


def check_agents(
    roster: PluginSet, registry: Registry, scope: Scope, timeout: float, mask: Mask
) -> list[Check]:
    def of(member: PluginEntry) -> list[Check]:
        state, why = _state(member, registry)
        if state is AgentState.BROKEN:
            fix = "Upgrade or remove it, or name it in disabled_agents."
            text = f"{member.id} ({member.origin}) is broken. {why}"
            return [Check(Subject.AGENTS, Status.FAULT, text, fix)]
        if state is AgentState.OFF:
            return [Check(Subject.AGENTS, Status.NOTE, f"{member.id} is off. {why}")]
        own = partial(_own_checks, registry.agents[member.id], scope)
        try:
            return with_context("finish its checks", own, timeout, mask)
        except OpsagentError as error:
            return [Check(Subject.AGENTS, Status.FAULT, f"{member.id}: {error.problem}", error.fix)]

    # Metrics and logs have checks of their own.
    plugins = [one for one in roster.members if not (one.agent and is_built_in(one.agent))]
    return [check for checks in side_by_side(of, plugins, len(plugins)) for check in checks]


def _own_checks(agent: Agent, scope: Scope, context: Context) -> list[Check]:
    checks = list(agent.check(scope, context) or ())
    for one in checks:
        if not (isinstance(one, Check) and isinstance(one.status, Status)):
            raise PluginError("It gave something other than a Check.")
        if not all(isinstance(t, str) for t in (one.text, one.fix, *one.details, *one.services)):
            raise PluginError("It gave a Check that holds something other than text.")
    on = Check(Subject.AGENTS, Status.OK, f"{agent.id} is on.")
    return [replace(one, subject=Subject.AGENTS) for one in checks] or [on]
