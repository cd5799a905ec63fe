"""Looks things up in the team's runbooks. The index is imported only when there are some."""

from collections.abc import Callable
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent.app.runtime import Runtime
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.report import DiagnosedFindings, RunbookSection
from opsagent.errors import OutOfTimeError
from opsagent.settings.files import cache_folder, expand_home
from opsagent.util.concurrency import Deadline

if TYPE_CHECKING:
    from opsagent.runbooks.index import Index, RunbookLibrary

_DEMO_FOLDER = Path(__file__).parents[1] / "demo" / "runbooks"
_MAX_CITING_SECONDS = 10  # how long a finished report may wait for the first indexing
_MAX_ALERTS = 10  # whose names are looked up


def describe_runbooks(runtime: Runtime) -> list[str]:
    """Name each folder of runbooks, for a list of what is connected."""
    return [
        "the demo's runbooks" if folder == _DEMO_FOLDER else f"the runbooks in {folder}"
        for folder in _folders(runtime)
    ]


def runbook_files(runtime: Runtime, context: Context) -> list[str]:
    if not _folders(runtime):
        return []
    context.last_source = "The runbooks' index"
    return _library(runtime).consult(lambda index: index.file_names(), context)


def search_runbooks(
    runtime: Runtime, words: str, limit: int, context: Context
) -> list[RunbookSection]:
    if not _folders(runtime):
        return []
    from opsagent.runbooks.search import best_sections

    context.last_source = "The runbooks' index"
    return _library(runtime).consult(lambda index: best_sections(index, words, limit), context)


def runbook_for(
    findings: DiagnosedFindings,
    runtime: Runtime,
    known_services: Callable[[Context], list[str]],
    gaps: list[Gap],
) -> list[RunbookSection]:
    """Return the section named after the alert, then the one that fits an incident's cause.

    A failure is added to `gaps`.
    """
    has_cause = findings.verdict is Verdict.INCIDENT and findings.suspects
    alerts = {placed.alert.name: placed.services for placed in findings.alerts_in_question[::-1]}
    names = list(dict.fromkeys(placed.alert.name for placed in findings.alerts_in_question))
    if not ((has_cause or alerts) and _folders(runtime)):
        return []
    from opsagent.runbooks.alerts import section_named
    from opsagent.runbooks.search import section_for

    def search(index: "Index") -> list[RunbookSection]:
        named = (section_named(index, name, alerts[name], known) for name in names[:_MAX_ALERTS])
        for_cause = section_for(index, findings, known) if has_cause else None
        return list(dict.fromkeys(filter(None, [next(filter(None, named), None), for_cause])))

    deadline = Deadline(min(runtime.settings.timeout, _MAX_CITING_SECONDS))
    context = Context("runbooks", deadline, mask=runtime.mask, gaps=gaps)
    try:
        known, library = known_services(context), _library(runtime)
        return library.consult(search, context)
    except OutOfTimeError:
        context.note_gap("No runbook is cited: indexing is not finished. The next run resumes it.")
    except Exception as error:  # noqa: BLE001 - no fault here may lose the report
        context.note_gap(f"No runbook is cited. {error}")
    return []


def _folders(runtime: Runtime) -> tuple[Path, ...]:
    default = (_DEMO_FOLDER,) if runtime.simulated else runtime.settings.runbooks
    return tuple(dict.fromkeys(map(expand_home, runtime.options.runbooks or default)))


def _library(runtime: Runtime) -> "RunbookLibrary":
    from opsagent.runbooks.index import RunbookLibrary

    settings, folders = runtime.settings, _folders(runtime)
    return RunbookLibrary(
        tuple(dict.fromkeys(Path(realpath(folder)) for folder in folders)),
        None if folders == (_DEMO_FOLDER,) else cache_folder(),
        runtime.context_name,
        (*settings.mask, "", *sorted(settings.secrets)),
    )
