"""The stretch of time that is looked at."""

from zoneinfo import ZoneInfo

from opsagent.domain.scope import Scope
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.units import HOUR, Span


def scope_for(flags: TimeFlags, now: float, zone: ZoneInfo, extent: Span | None = None) -> Scope:
    """An investigation's window. Nothing is compared, so there is no baseline."""
    asked = asked_time("", flags, now, zone)
    window = asked.window if asked else extent or Span(now - HOUR, now)
    if extent and not extent.overlaps(window):
        return _scope(window, zone)
    return _scope(window.within(extent or window), zone)


def _scope(span: Span, zone: ZoneInfo) -> Scope:
    return Scope(start=span.start, end=span.end, timezone=zone.key, baseline_start=span.start)
