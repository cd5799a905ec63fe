"""The checks of `opsagent doctor`."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from opsagent.agents.base import Agent, Lead, is_built_in
from opsagent.agents.plugin_guard import PluginError, call_with_context
from opsagent.agents.registry import PluginEntry, PluginSet, Registry
from opsagent.analysis.service_names import ServiceNames
from opsagent.doctor.probe import (
    SourceSurvey,
    local_probes,
    mask_check,
    server_probes,
    survey_sources,
)
from opsagent.doctor.sources import check_contents, check_coverage, check_namespaces, check_problems
from opsagent.domain.checks import AgentState, Check, Checkup, ListedAgent, Status, Subject
from opsagent.domain.events import Context
from opsagent.domain.scope import Scope
from opsagent.errors import ModelError, OpsagentError, OutOfTimeError, UsageError
from opsagent.llm.chat import ChatRequest, Prompt, user_message
from opsagent.llm.client import Client
from opsagent.llm.session import NO_TOOLS_FIX, Session
from opsagent.settings.connections import DESTINATIONS, ServerSettings
from opsagent.settings.files import ENV_FILE, context_names
from opsagent.settings.schema import ServeSettings, Settings
from opsagent.sources.alerts import AlertFilter, Alertmanager
from opsagent.sources.live import LiveServers
from opsagent.sources.protocols import Sources
from opsagent.util.concurrency import Deadline, run_with_deadline, side_by_side, start_thread
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration, listed

_MODEL_TEST = ChatRequest(
    Prompt("doctor", "Reply with the one word: ok", "1"), [user_message("Ready?")]
)
_TEST_TOOL = {
    "type": "function",
    "function": {
        "name": "echo",
        "description": "Repeats a word.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
    },
}

Mask = Callable[[str], str]


def run_checkup(
    settings: Settings,
    mask: Mask,
    sources: Sources | LiveServers,
    agents: tuple[PluginSet, Registry],
    scope: Scope,
    namespaces: Sequence[str],
    narrowed: bool,
) -> Checkup:
    """Run all the checks side by side, and return them masked and sorted by subject."""
    model = start_thread(partial(_check_model, settings, mask), "model")
    plugin_checks = start_thread(
        partial(_check_plugins, *agents, scope, settings.timeout, mask), "agents"
    )
    table = settings.table("alertmanager", ServerSettings)
    ask_alertmanager = partial(_check_alertmanager, table, settings.timeout, mask)
    alerts = [start_thread(ask_alertmanager, "alerts")] if table.url else []
    checks, survey = [_files_in_use(settings), *_check_server_settings(settings)], None
    if isinstance(sources, Sources):  # files, a recording or the demo
        probes = local_probes(sources, mask)
    else:
        probes = server_probes(sources, mask)
        checks += _check_addresses(settings, bool(sources.feeds))
    if probes:
        survey = survey_sources(probes, scope, settings.timeout)
        checks += _check_sources(survey, narrowed)
        checks += [*check_coverage(survey, settings), *check_namespaces(survey, namespaces)]
    checks += plugin_checks.result()
    checks += [future.result() for future in (*alerts, model)]
    checks.sort(key=lambda check: list(Subject).index(check.subject))
    shown = tuple(mask_check(check, mask) for check in dict.fromkeys(checks))
    has_data = bool(survey and survey.services) or any(
        check.services for check in plugin_checks.result()
    )
    results = [probe.result for probe in survey.probes] if survey else []
    unread = sorted({one_line(mask(name)) for result in results for name in result.unread})
    return Checkup(shown, scope if survey or sources.feeds else None, has_data, tuple(unread))


def unusable_settings(error: UsageError, mask: Mask) -> Checkup:
    """Return a checkup that holds only this error in the settings."""
    return Checkup((mask_check(Check.of_error(Subject.SETTINGS, error), mask),))


def listed_agents(
    plugins: PluginSet, registry: Registry, scope: Scope, mask: Mask
) -> Iterator[ListedAgent]:
    """Yield the rows of `opsagent agents`: each agent with its state, tools and settings."""

    def shown(text: str) -> str:
        return one_line(mask(text), 500)

    for entry in plugins.entries:
        state, reason = _agent_state(entry, registry)
        tools: list[str] = []
        if not entry.fault and (agent := registry.agents.get(entry.id)):
            with suppress(OpsagentError):  # its sweep may still work
                names = partial(_tool_names, agent, scope)
                tools = call_with_context("list its tools", names, plugins.timeout, mask)
        yield ListedAgent(
            id=shown(entry.id),
            origin=shown(entry.origin),
            description=shown(entry.agent.description if entry.agent else ""),
            state=state,
            reason=shown(reason),
            tools=tuple(map(shown, tools)),
            settings=tuple(entry.agent.settings) if entry.agent else (),
        )


def _check_addresses(settings: Settings, has_feeds: bool) -> Iterator[Check]:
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
        yield _not_configured(Subject.METRICS, "Prometheus", settings.context)
    if not settings.loki.url:
        yield _not_configured(Subject.LOGS, "Loki", settings.context)


def _files_in_use(settings: Settings) -> Check:
    exists = os.path.isfile(settings.file)  # noqa: PTH113 - never raises, unlike Path's
    details = [f"Context: {settings.context or 'none'}"]
    if os.path.isfile(ENV_FILE):  # noqa: PTH113
        details.append(f"Also read: {ENV_FILE.absolute()}")
    text = f"Read {settings.file}" if exists else f"No file at {settings.file}"
    return Check(Subject.SETTINGS, Status.OK, text, details=tuple(details))


def _check_server_settings(settings: Settings) -> Iterator[Check]:
    """Check the server's settings. These are only warnings: it may run as another user."""
    table, prefix = settings.table("server", ServeSettings), "`opsagent serve` would not start."
    try:
        table.read_token()
    except UsageError as error:
        yield Check(Subject.SETTINGS, Status.WARNING, f"{prefix} {error.problem}", error.fix)
    for name in dict.fromkeys(table.publish):
        if lacking := settings.table(name, DESTINATIONS[name]).missing_keys:
            text = f"{prefix} server.publish names {name}, which is not fully set up."
            fix = f"Put {listed(lacking)} under [{name}]."
            yield Check(Subject.SETTINGS, Status.WARNING, text, fix)


def _not_configured(subject: Subject, product: str, context: str | None) -> Check:
    key = product.lower()
    if context:
        fix = f"Put url under [contexts.{context}.{key}] in config.toml."
    else:
        fix = f"Give --{key} URL, or set OPSAGENT_{product.upper()}_URL."
    return Check(subject, Status.NOTE, f"{product} is not configured.", fix)


def _check_sources(survey: SourceSurvey, narrowed: bool) -> Iterator[Check]:
    for probe in survey.probes:
        yield from check_contents(probe)
        yield from check_problems(probe, survey.scope, narrowed)


def _check_alertmanager(settings: ServerSettings, timeout: float, mask: Mask) -> Check:
    context = Context("doctor", Deadline(timeout), mask=mask)
    try:
        server = Alertmanager(settings, mask)
        alerts = run_with_deadline(
            context.deadline, lambda: server.alerts(time.time(), context, AlertFilter())
        )
    except OutOfTimeError:
        text = f"{server.name} did not answer within {duration(timeout)}."
        return Check(Subject.ALERTS, Status.FAULT, text, "Check the server, or raise --timeout.")
    except OpsagentError as error:
        return Check.of_error(Subject.ALERTS, error)
    muted = sum(alert.is_muted for alert in alerts)
    counts = f"{counted(len(alerts) - muted, 'alert')} firing, {muted:,} silenced or inhibited"
    text = f"{server.name} answered in {duration(context.deadline.elapsed)}."
    return Check(Subject.ALERTS, Status.OK, text, details=(counts,))


def _check_model(settings: Settings, mask: Mask) -> Check:
    """Ask the model for one word and offer it a tool, as an investigation would."""
    if not settings.model:
        return Check(
            Subject.MODEL,
            Status.NOTE,
            "No model is used, so rules write the plan and the summary.",
            "To go deeper, set OPSAGENT_MODEL, with OPENAI_API_KEY or OPENAI_BASE_URL.",
        )
    context = Context("doctor", Deadline(settings.timeout), mask=mask)
    client = Client(settings, mask)
    tools = (_TEST_TOOL,) if settings.llm.tool_calls and settings.llm.rounds else ()
    try:
        reply = Session(client, mask).ask(replace(_MODEL_TEST, tools=tools), context, last=True)
    except ModelError as error:
        return Check.of_error(Subject.MODEL, error)
    if client.refuses_tools(_MODEL_TEST.prompt.role):
        text = f"The server refuses tools for {settings.model}, so it cannot look anything up."
        return Check(Subject.MODEL, Status.FAULT, text, NO_TOOLS_FIX)
    if not (reply.text or reply.tool_calls):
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


def _check_plugins(
    plugins: PluginSet, registry: Registry, scope: Scope, timeout: float, mask: Mask
) -> list[Check]:
    """Report the state of each plugin, and run the checks that it provides."""

    def check_plugin(entry: PluginEntry) -> list[Check]:
        state, reason = _agent_state(entry, registry)
        if state is AgentState.BROKEN:
            fix = "Upgrade or remove it, or name it in disabled_agents."
            text = f"{entry.id} ({entry.origin}) is broken. {reason}"
            return [Check(Subject.AGENTS, Status.FAULT, text, fix)]
        if state is AgentState.OFF:
            return [Check(Subject.AGENTS, Status.NOTE, f"{entry.id} is off. {reason}")]
        run_checks = partial(_run_plugin_checks, registry.agents[entry.id], scope)
        try:
            return call_with_context("finish its checks", run_checks, timeout, mask)
        except OpsagentError as error:
            return [Check(Subject.AGENTS, Status.FAULT, f"{entry.id}: {error.problem}", error.fix)]

    # The built-in agents are covered by the checks of Prometheus and Loki.
    external = [
        entry for entry in plugins.entries if not (entry.agent and is_built_in(entry.agent))
    ]
    return [
        check for checks in side_by_side(check_plugin, external, len(external)) for check in checks
    ]


def _run_plugin_checks(agent: Agent, scope: Scope, context: Context) -> list[Check]:
    checks = list(agent.check(scope, context) or ())
    for check in checks:
        if not (isinstance(check, Check) and isinstance(check.status, Status)):
            raise PluginError("It returned something other than a Check.")
        if not all(
            isinstance(text, str)
            for text in (check.text, check.fix, *check.details, *check.services)
        ):
            raise PluginError("It returned a Check that holds something other than text.")
    is_on = Check(Subject.AGENTS, Status.OK, f"{agent.id} is on.")
    return [replace(check, subject=Subject.AGENTS) for check in checks] or [is_on]


def _agent_state(entry: PluginEntry, registry: Registry) -> tuple[AgentState, str]:
    if entry.switched_off:
        return AgentState.OFF, "It is named in disabled_agents."
    if entry.fault:
        return AgentState.BROKEN, entry.fault
    reason = registry.unavailable.get(entry.id, "")
    return AgentState.OFF if reason else AgentState.ON, reason


def _tool_names(agent: Agent, scope: Scope, context: Context) -> list[str]:
    return [str(tool.name) for tool in agent.tools(Lead(scope, (), ServiceNames((), {}), context))]
