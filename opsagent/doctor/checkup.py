"""Runs all the checks of `opsagent doctor`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from opsagent.agents.registry import PluginSet, Registry
from opsagent.doctor.agents import check_agents
from opsagent.doctor.alertmanager import check_alertmanager
from opsagent.doctor.coverage import coverage
from opsagent.doctor.model import check_model
from opsagent.doctor.settings import check_settings
from opsagent.doctor.shown import shown_check
from opsagent.doctor.sources import found, problems, unseen_namespaces
from opsagent.doctor.survey import SourceSurvey, server_probes, take_survey
from opsagent.domain.checks import Check, Checkup, Subject
from opsagent.domain.scope import Scope
from opsagent.errors import UsageError
from opsagent.settings.connections import ServerSettings
from opsagent.settings.schema import Settings
from opsagent.util.concurrency import start

if TYPE_CHECKING:
    from opsagent.sources.live import Live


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
