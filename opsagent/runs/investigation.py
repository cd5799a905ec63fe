"""One question, ready to be run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opsagent import app
from opsagent.domain.errors import UsageError
from opsagent.runs.desk import Desk, ShowReading, unseen
from opsagent.supervisor.scope import Request
from opsagent.supervisor.supervisor import Supervisor
from opsagent.supervisor.when import TimeFlags

if TYPE_CHECKING:
    from opsagent.sources.recording.recorder import Recorder


@dataclass(frozen=True, slots=True)
class Investigation:
    supervisor: Supervisor
    request: Request
    recorder: "Recorder | None"


def prepare(
    desk: Desk,
    question: str,
    times: TimeFlags,
    record: Path | None = None,
    showing: ShowReading = unseen,
) -> Investigation:
    if not question.strip():
        raise UsageError("The question is empty.", 'Ask one, such as "why is checkout slow?".')
    recorder = app.build_recorder(record) if record else None
    opened, chosen = desk.open_some(showing), desk.choices
    request = Request(
        question,
        opened.now,
        opened.zone,
        tuple(chosen.services),
        times,
        tuple(chosen.namespaces),
        tuple(chosen.labels),
        opened.replayed,
    )
    supervisor = app.build_supervisor(
        desk.settings, opened.sources, desk.mask, desk.roster, recorder, opened.replayed
    )
    return Investigation(supervisor, request, recorder)
