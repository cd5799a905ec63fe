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
    from opsagent.runbooks.index import RunbookLibrary

_DEMO_FOLDER = Path(__file__).parents[1] / "demo" / "runbooks"
_MAX_CITING_SECONDS = 10  # how long a finished report may wait for the first indexing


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
    """Return the section that fits an incident, if there is one. A failure is added to `gaps`."""
    if findings.verdict is not Verdict.INCIDENT or not (findings.suspects and _folders(runtime)):
        return []
    from opsagent.runbooks.search import section_for

    deadline = Deadline(min(runtime.settings.timeout, _MAX_CITING_SECONDS))
    context, section = Context("runbooks", deadline, mask=runtime.mask, gaps=gaps), None
    try:
        known, library = known_services(context), _library(runtime)
        section = library.consult(lambda index: section_for(index, findings, known), context)
    except OutOfTimeError:
        context.note_gap("No runbook is cited: indexing is not finished. The next run resumes it.")
    except Exception as error:  # noqa: BLE001 - no fault here may lose the report
        context.note_gap(f"No runbook is cited. {error}")
    return [section] if section else []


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
