"""The checks of `opsagent doctor`."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from opsagent.agents.base import Agent, Lead, is_built_in
from opsagent.agents.plugin_guard import PluginError, with_context
from opsagent.agents.registry import PluginEntry, PluginSet, Registry
from opsagent.analysis.service_names import ServiceNames
from opsagent.doctor.probe import SourceSurvey, server_probes, shown_check, take_survey
from opsagent.doctor.sources import coverage, found, problems, unseen_namespaces
from opsagent.domain.checks import AgentState, Check, Checkup, ListedAgent, Status, Subject
from opsagent.domain.events import Context
from opsagent.domain.scope import Scope
from opsagent.errors import ModelError, OpsagentError, OutOfTimeError, UsageError
from opsagent.llm.chat import ChatRequest, Prompt, user
from opsagent.llm.client import Client
from opsagent.llm.session import Session
from opsagent.settings.connections import DESTINATIONS, ServerSettings
from opsagent.settings.files import ENV_FILE, context_names
from opsagent.settings.schema import ServeSettings, Settings
from opsagent.sources.alerts import AlertFilter, Alertmanager
from opsagent.util.concurrency import Deadline, side_by_side, start, within
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration, listed

if TYPE_CHECKING:
    from opsagent.sources.live import Live

_QUESTION = ChatRequest(Prompt("doctor", "Reply with the one word: ok", "1"), [user("Ready?")])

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


def check_alertmanager(
    settings: ServerSettings, timeout: float, mask: Callable[[str], str]
) -> Check:
    context = Context("doctor", Deadline(timeout), mask=mask)
    try:
        server = Alertmanager(settings, mask)
        alerts = within(
            context.deadline, lambda: server.alerts(time.time(), context, AlertFilter())
        )
    except OutOfTimeError:
        text = f"{server.name} did not answer within {duration(timeout)}."
        return Check(Subject.ALERTS, Status.FAULT, text, "Check the server, or raise --timeout.")
    except OpsagentError as error:
        return Check.of_error(Subject.ALERTS, error)
    muted = sum(one.is_muted for one in alerts)
    counts = f"{counted(len(alerts) - muted, 'alert')} firing, {muted:,} silenced or inhibited"
    text = f"{server.name} answered in {duration(context.deadline.elapsed)}."
    return Check(Subject.ALERTS, Status.OK, text, details=(counts,))


def check_model(settings: Settings, mask: Callable[[str], str]) -> Check:
    if not settings.model:
        return Check(
            Subject.MODEL,
            Status.NOTE,
            "No model is used, so rules plan and sum up.",
            "To go deeper, set OPSAGENT_MODEL, with OPENAI_API_KEY or OPENAI_BASE_URL.",
        )
    context = Context("doctor", Deadline(settings.timeout), mask=mask)
    try:
        reply = Session(Client(settings, mask), mask).ask(_QUESTION, context, last=True)
    except ModelError as error:
        return Check.of_error(Subject.MODEL, error)
    if not reply.text.strip():
        return Check(
            Subject.MODEL,
            Status.FAULT,
            f"{settings.model} answered with no text.",
            "If it spent its tokens on thinking, raise OPSAGENT_LLM_MAX_TOKENS.",
        )
    text = f"{settings.model} answered in {duration(context.deadline.elapsed)}."
    others = sorted(set(settings.llm.models.values()) - {settings.model})
    details = (f"Not asked: {', '.join(others)} (llm.models)",) if others else ()
    return Check(Subject.MODEL, Status.OK, text, details=details)


def check_settings(settings: Settings, has_feeds: bool) -> Iterator[Check]:
    yield _in_use(settings)
    yield from _for_serving(settings)
    if not (settings.prometheus.url or settings.loki.url or has_feeds):
        fix = (
            "Give --prometheus URL or --loki URL, set OPSAGENT_PROMETHEUS_URL or "
            f"OPSAGENT_LOKI_URL, or put url under [prometheus] or [loki] in {settings.file}."
        )
        if settings.context:
            fix = f"Put url under [contexts.{settings.context}.prometheus], or the same for loki."
        elif contexts := context_names():
            fix = f"Choose a context with --context: {', '.join(contexts)}."
        yield Check(Subject.SETTINGS, Status.FAULT, "No source is configured.", fix)
        return
    if not settings.prometheus.url:
        yield _left_out(Subject.METRICS, "Prometheus", settings.context)
    if not settings.loki.url:
        yield _left_out(Subject.LOGS, "Loki", settings.context)


def _in_use(settings: Settings) -> Check:
    there = os.path.isfile(settings.file)  # noqa: PTH113 - never raises, unlike Path's
    details = [f"Context: {settings.context or 'none'}"]
    if os.path.isfile(ENV_FILE):  # noqa: PTH113
        details.append(f"Also read: {ENV_FILE.absolute()}")
    text = f"Read {settings.file}" if there else f"No file at {settings.file}"
    return Check(Subject.SETTINGS, Status.OK, text, details=tuple(details))


def _for_serving(settings: Settings) -> Iterator[Check]:
    """Only warnings, as the server may well run under another account."""
    table, stops = settings.table("server", ServeSettings), "`opsagent serve` would not start."
    try:
        table.read_token()
    except UsageError as error:
        yield Check(Subject.SETTINGS, Status.WARNING, f"{stops} {error.problem}", error.fix)
    for name in dict.fromkeys(table.publish):
        if lacking := settings.table(name, DESTINATIONS[name]).lacking:
            text = f"{stops} server.publish names {name}, which is not fully set up."
            fix = f"Put {listed(lacking)} under [{name}]."
            yield Check(Subject.SETTINGS, Status.WARNING, text, fix)


def _left_out(subject: Subject, product: str, context: str | None) -> Check:
    key = product.lower()
    if context:
        fix = f"Put url under [contexts.{context}.{key}] in config.toml."
    else:
        fix = f"Give --{key} URL, or set OPSAGENT_{product.upper()}_URL."
    return Check(subject, Status.NOTE, f"{product} is not configured.", fix)


def examine(
    settings: Settings,
    mask: Callable[[str], str],
    live: "Live",
    agents: tuple[PluginSet, Registry],
    scope: Scope,
    namespaces: Sequence[str],
    narrowed: bool,
) -> Checkup:
    model = start(partial(check_model, settings, mask), "model")
    plugins = start(partial(check_agents, *agents, scope, settings.timeout, mask), "agents")
    table = settings.table("alertmanager", ServerSettings)
    asking = partial(check_alertmanager, table, settings.timeout, mask)
    alerts = [start(asking, "alerts")] if table.url else []
    checks, survey = list(check_settings(settings, bool(live.feeds))), None
    if probes := server_probes(live, mask):
        survey = take_survey(probes, scope, settings.timeout)
        checks += _of_sources(survey, narrowed)
        checks += [*coverage(survey, settings), *unseen_namespaces(survey, namespaces)]
    checks += plugins.result()
    checks += [one.result() for one in (*alerts, model)]
    checks.sort(key=lambda check: list(Subject).index(check.subject))
    shown = tuple(shown_check(check, mask) for check in dict.fromkeys(checks))
    has_data = bool(survey and survey.services) or any(check.services for check in plugins.result())
    return Checkup(shown, scope if survey or live.feeds else None, has_data)


def unusable_settings(error: UsageError, mask: Callable[[str], str]) -> Checkup:
    return Checkup((shown_check(Check.of_error(Subject.SETTINGS, error), mask),))


def _of_sources(survey: SourceSurvey, narrowed: bool) -> Iterator[Check]:
    for probe in survey.probes:
        yield from found(probe)
        yield from problems(probe, survey.scope, narrowed)
