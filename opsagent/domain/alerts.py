"""Alerts, from a webhook, from Alertmanager or from Prometheus's `ALERTS`."""

from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from pydantic import Field

from opsagent.domain.model import Model
from opsagent.util.units import Instant

# These fire by design: to show that alerting works, or to hold other alerts back.
HEARTBEATS = ("DeadMansSwitch", "InfoInhibitor", "Watchdog")
NO_SEVERITY = "none"


class Alert(Model):
    name: str
    labels: dict[str, str] = Field(default_factory=dict)
    summary: str = ""
    started: Instant
    ended: Instant | None = None  # None while it fires
    query: str | None = None  # that found it; None where it was handed in

    @property
    def is_heartbeat(self) -> bool:
        return self.name in HEARTBEATS or self.labels.get("severity") == NO_SEVERITY


class AlertGroup(Model):
    """What one notification holds."""

    key: str  # the same in every notification about this group
    alerts: tuple[Alert, ...]
    dated: bool = Field(default=True, exclude=True)  # false where a start had to be assumed

    @property
    def firing(self) -> tuple[Alert, ...]:
        return tuple(alert for alert in self.alerts if alert.ended is None)


class PlacedAlert(NamedTuple):
    alert: Alert
    services: tuple[str, ...]  # under the run's names; none where its labels name no known one
    leads: bool = False  # it is one of those that the investigation is about


class ListedAlert(NamedTuple):
    id: str
    state: str  # firing, silenced or inhibited
    subject: str  # the service that its labels seem to name
    alert: Alert

    @property
    def is_muted(self) -> bool:
        return self.state != "firing"


class Firing(NamedTuple):
    alerts: list[ListedAlert]  # newest first, and the muted ones last
    at: float
    zone: ZoneInfo
    simulated: bool
    narrowed: bool  # by service, namespace or label

    @property
    def if_empty(self) -> str:
        return "No alert that fires matches." if self.narrowed else "No alert fires."

    @property
    def remark(self) -> str:
        """Says so where the list is not of the present."""
        moment = datetime.fromtimestamp(self.at, self.zone)
        told = f"Simulated: the demo shop's alerts as they stood yesterday at {moment:%H:%M}."
        return told if self.simulated else ""
