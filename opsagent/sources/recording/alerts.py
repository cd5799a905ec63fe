"""Records the alerts that fired, and gives them again."""

from dataclasses import dataclass
from functools import partial

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.sources.protocols import AlertSource
from opsagent.sources.recording.archive import Archive
from opsagent.sources.recording.format import StoredRequest
from opsagent.sources.recording.listener import CallRecorder, Fields
from opsagent.sources.recording.run import covered
from opsagent.sources.recording.translation import alert_of, ends, stored_alert
from opsagent.util.units import Span


def _alerts_request(span: Span, window: Span) -> StoredRequest:
    return StoredRequest(source="metrics", what="alerts", span=ends(span), window=ends(window))


def _stored_alerts(found: list[Alert]) -> Fields:
    return {"alerts": list(map(stored_alert, found))}


@dataclass(frozen=True)
class RecordingAlerts:
    source: AlertSource
    listener: CallRecorder

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        work = partial(self.source.fired, span, window, context)
        return self.listener.one(_alerts_request(span, window), work, _stored_alerts, context)


@dataclass(frozen=True)
class RecordedAlerts:
    archive: Archive

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        if exact := self.archive.exact(_alerts_request(span, window), context):
            return list(map(alert_of, exact.alerts))
        found = []
        for answer in self.archive.answered("alerts")[:1]:
            if answer.alerts and not covered(window, Span(*answer.ask.window)):
                how = "has only the alerts that fired in its own window"
                self.archive.fall_short(how, context, partial=False)
            found += list(map(alert_of, answer.alerts))
        return [
            one if (one.ended or 0) <= window.end else one.model_copy(update={"ended": None})
            for one in found
            if window.overlaps(Span(one.started, one.ended or window.end))
        ]
