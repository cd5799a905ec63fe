"""Which services and which window to look at."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from pydantic import Field

from opsagent.domain.model import Model
from opsagent.util.units import DAY, MINUTE, Instant, Span


class Scope(Model):
    """The services, window and baseline of one investigation."""

    services: tuple[str, ...] = ()
    start: Instant
    end: Instant
    timezone: str
    baseline_start: Instant  # the baseline ends where the window starts
    focus: Instant | None = None  # the moment that was asked about, if one was
    confined: bool = False  # true with --service: only these services decide the verdict
    live: bool = Field(default=False, exclude=True)  # the window ends at the present

    @property
    def moment(self) -> float | None:
        """The time that matters most: the one that was asked about, or the end of a live window."""
        return self.focus or (self.end if self.live else None)

    @property
    def window(self) -> Span:
        return Span(self.start, self.end)

    @property
    def with_baseline(self) -> Span:
        return Span(self.baseline_start, self.end)

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def day_earlier(self) -> float:
        return self.days_earlier(1)

    def days_earlier(self, days: int) -> float:
        """Return the offset in seconds to the same local time `days` ago, across clock changes."""
        return (self._local(self.start) - timedelta(days=days)).timestamp() - self.start

    def also_about(self, services: Sequence[str]) -> "Scope":
        return self.model_copy(update={"services": (*self.services, *services)})

    def clock(self, instant: float) -> str:
        """Format the time of day, adding the day or the zone if it would be ambiguous without."""
        moment, first, last = (self._local(t) for t in (instant, self.start, self.end))
        if moment.date() == first.date() == last.date():
            text = f"{moment:%H:%M}"
        elif max(self.with_baseline.seconds, self.end - instant) < 6 * DAY:
            text = f"{moment:%a %H:%M}"
        else:
            text = f"{moment.day} {moment:%b %H:%M}"
        return text if first.utcoffset() == last.utcoffset() else f"{text} {moment:%Z}"

    def describe(self, span: Span | None = None) -> str:
        """Format a span or the window, as in 'Thu 24 Dec 2026, 21:45–22:30 CET (Europe/Berlin)'."""
        span = span or self.window
        first, last = self._local(span.start), self._local(span.end)
        clock = "%H:%M:%S" if span.seconds < 600 else "%H:%M"
        opening = f"{first:%a} {first.day} {first:%b %Y}, {first:{clock}}"
        if first.utcoffset() != last.utcoffset():
            opening += f" {first:%Z}"
        closing = "–" if first.date() == last.date() else f" – {last:%a} {last.day} {last:%b %Y}, "
        text = f"{opening}{closing}{last:{clock} %Z}"
        return text if self.timezone.endswith(f"{last:%Z}") else f"{text} ({self.timezone})"

    def _local(self, instant: float) -> datetime:
        return datetime.fromtimestamp(instant, self.zone)


@dataclass(frozen=True, slots=True)
class Place:
    """A service's plain name and location. If the name is shared, a run uses `shop/checkout`."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)  # tenant, cluster, namespace
    product: str = ""  # if its metrics show what it is, such as postgres
    addresses: Sequence[str] = ()  # where it or its exporter listens, as host:port

    @property
    def other_names(self) -> set[str]:
        """What else people call a datastore or a proxy: its product, and its host."""
        hosts = (host_and_port(address)[0] for address in self.addresses)
        is_server = self.product not in ("", "node")
        return {self.product, *(h for h in hosts if h[:1].isalpha())} if is_server else set()


@lru_cache(maxsize=16_384)
def host_and_port(address: str) -> tuple[str, str]:
    """Split `host:port`, or take the two from a URL. The port is "" if there is none."""
    authority = re.sub(r"^\w+://(?:[^/]*@)?([^/?#]*).*", r"\1", address, flags=re.DOTALL)
    host, _, port = authority.rpartition(":")
    return (host, port) if host and port.isdigit() else (authority, "")


def is_live(end: float, now: float, last_in_files: float | None) -> bool:
    """Return whether a window ends at the present. For files, the present is their last sample."""
    return end >= min(now, last_in_files or now) - MINUTE
