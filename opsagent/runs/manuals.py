"""The runbooks of a run. The index is imported only once there is something to look up."""

from collections.abc import Callable
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent.domain.diagnosis import Verdict
from opsagent.domain.events import Context
from opsagent.domain.report import Report, RunbookSection
from opsagent.errors import OutOfTimeError
from opsagent.runs.desk import Runtime
from opsagent.settings.files import cache_folder, expanded
from opsagent.util.concurrency import Deadline

if TYPE_CHECKING:
    from opsagent.runbooks.index import RunbookLibrary

_DEMO = Path(__file__).parents[1] / "demo" / "runbooks"
_MAX_CITING_SECONDS = 10  # for which a finished report may wait on a first indexing


def _folders(desk: Runtime) -> tuple[Path, ...]:
    usual = (_DEMO,) if desk.simulated else desk.settings.runbooks
    return tuple(dict.fromkeys(map(expanded, desk.choices.runbooks or usual)))


def described(desk: Runtime) -> list[str]:
    folders = _folders(desk)
    return ["the demo's runbooks" if one == _DEMO else f"the runbooks in {one}" for one in folders]


def _library(desk: Runtime) -> "RunbookLibrary":
    from opsagent.runbooks.index import RunbookLibrary

    settings, folders = desk.settings, _folders(desk)
    return RunbookLibrary(
        tuple(dict.fromkeys(Path(realpath(folder)) for folder in folders)),
        None if folders == (_DEMO,) else cache_folder(),
        settings.context or "",
        (*settings.mask, "", *sorted(settings.secrets)),
    )


def file_names(desk: Runtime, context: Context) -> list[str]:
    if not _folders(desk):
        return []
    context.last_source = "The runbooks' index"
    return _library(desk).consult(lambda index: index.file_names(), context)


def search_runbooks(desk: Runtime, words: str, most: int, context: Context) -> list[RunbookSection]:
    if not _folders(desk):
        return []
    from opsagent.runbooks.search import best_sections

    context.last_source = "The runbooks' index"
    return _library(desk).consult(lambda index: best_sections(index, words, most), context)


def with_runbooks(
    report: Report, desk: Runtime, services: Callable[[Context], list[str]]
) -> Report:
    if report.verdict is not Verdict.INCIDENT or not report.suspects or not _folders(desk):
        return report
    deadline = Deadline(min(desk.settings.timeout, _MAX_CITING_SECONDS))
    context, section = Context("runbooks", deadline, mask=desk.mask), None
    try:
        from opsagent.runbooks.search import section_for

        known = services(context)
        section = _library(desk).consult(lambda index: section_for(index, report, known), context)
    except OutOfTimeError:
        context.note_gap("No runbook is cited: indexing is not finished. The next run goes on.")
    except Exception as error:  # noqa: BLE001 - nothing here may cost the report
        context.note_gap(f"No runbook is cited. {error}")
    runbooks = (section,) if section else ()
    return report.model_copy(update={"runbooks": runbooks, "gaps": (*report.gaps, *context.gaps)})
