"""Runs all the checks of `opsagent doctor`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from opsagent.doctor.coverage import coverage
from opsagent.doctor.model import check_model
from opsagent.doctor.settings import check_settings
from opsagent.doctor.shown import shown_check
from opsagent.doctor.sources import found, problems, unseen_namespaces
from opsagent.doctor.survey import Survey, server_probes, take_survey
from opsagent.domain import threads
from opsagent.domain.checkup import Check, Checkup, Subject
from opsagent.domain.errors import UsageError
from opsagent.domain.scope import Scope
from opsagent.settings import Settings

if TYPE_CHECKING:
    from opsagent.sources.live import Live


def examine(
    settings: Settings,
    mask: Callable[[str], str],
    open_servers: Callable[[], "Live"],
    scope: Scope,
    namespaces: Sequence[str],
    narrowed: bool,
) -> Checkup:
    model = threads.start(partial(check_model, settings, mask), "model")
    checks, survey = list(check_settings(settings)), None
    if settings.prometheus.url or settings.loki.url:
        try:
            survey = take_survey(server_probes(open_servers(), mask), scope, settings.timeout)
        except UsageError as error:  # a catalogue or a certificate is read only now
            checks.append(Check.of_error(Subject.SETTINGS, error))
    if survey:
        checks += _of_sources(survey, narrowed)
        checks += [*coverage(survey, settings), *unseen_namespaces(survey, namespaces)]
    checks.append(model.result())
    checks.sort(key=lambda check: list(Subject).index(check.subject))
    shown = tuple(shown_check(check, mask) for check in dict.fromkeys(checks))
    return Checkup(shown, survey.scope, bool(survey.services)) if survey else Checkup(shown)


def unusable_settings(error: UsageError, mask: Callable[[str], str]) -> Checkup:
    return Checkup((shown_check(Check.of_error(Subject.SETTINGS, error), mask),))


def _of_sources(survey: Survey, narrowed: bool) -> Iterator[Check]:
    for probe in survey.probes:
        yield from found(probe)
        yield from problems(probe, survey.scope, narrowed)
