"""Asks a configured Alertmanager for its alerts, as `opsagent alerts` does."""

import time
from collections.abc import Callable

from opsagent.domain.checks import Check, Status, Subject
from opsagent.domain.events import Context
from opsagent.errors import OpsagentError, OutOfTimeError
from opsagent.settings.connections import ServerSettings
from opsagent.sources.alerts import AlertFilter, Alertmanager
from opsagent.util.concurrency import Deadline, within
from opsagent.util.units import counted, duration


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
