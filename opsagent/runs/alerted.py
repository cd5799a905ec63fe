"""An investigation that alerts ask for."""

import sys
from dataclasses import replace
from pathlib import Path

from opsagent import app
from opsagent.domain.evidence import AlertGroup
from opsagent.errors import UsageError
from opsagent.runs.desk import Runtime, ShowReading, unseen
from opsagent.runs.investigation import Investigation, investigation_of
from opsagent.sources.alerts import MAX_BYTES, read_webhook
from opsagent.supervisor.alerts import leading
from opsagent.timeparse.parse import TimeFlags
from opsagent.util.units import listed

_STDIN = Path("-")


def prepare_for_alerts(
    desk: Runtime,
    group: AlertGroup,
    question: str | None = None,
    times: TimeFlags | None = None,
    record: Path | None = None,
    showing: ShowReading = unseen,
) -> Investigation:
    """A question, times and --service beat what the alerts say."""
    if not group.alerts:
        raise UsageError("There is no alert to investigate.", "Give one, or ask a question.")
    recorder = app.build_recorder(record) if record else None
    opened = desk.open_some(showing)
    asked = (question or "").strip()
    request = desk.request(asked or _question_about(group), times or TimeFlags(), opened)
    request = replace(request, alerts=group.alerts, own_words=bool(asked))
    return investigation_of(desk, opened, request, recorder)


def read_alerts(desk: Runtime, given: Path | bytes) -> AlertGroup:
    """A file, standard input for `-`, or the body itself."""
    if isinstance(given, bytes):
        body, origin = given, "the body"
    else:
        origin = "standard input" if given == _STDIN else str(given)
        try:
            body = _piped(desk) if given == _STDIN else _stored(given)
        except OSError as error:
            fix = "Give --alert a file that holds a webhook's body, or - for standard input."
            if str(given).isalnum():
                fix += f" For an alert that fires: opsagent alerts {given}"
            raise UsageError(f"Cannot read {origin}: {error.strerror}.", fix) from None
    return read_webhook(body, origin, desk.mask, desk.clock(None)[0])


def _stored(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _piped(desk: Runtime) -> bytes:
    if _STDIN in desk.choices.paths:
        raise UsageError(
            "--alert - and --from - cannot both read standard input.", "Give one of them a file."
        )
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("Nothing is piped to --alert -.", "Pipe a body in, or name a file.")
    return sys.stdin.buffer.read(MAX_BYTES + 1)


def _question_about(group: AlertGroup) -> str:
    names = list(dict.fromkeys(alert.name for alert in leading(group.alerts)))
    return f"Why did the alert{'s' * (len(names) > 1)} {listed(names, 2)} fire?"
