"""The present and the time zone of a run."""

from zoneinfo import ZoneInfo

from opsagent.sources.recording.location import RecordedRun
from opsagent.timeparse.parse import read_now
from opsagent.timeparse.zones import read_zone


def read_clock(
    now: str | None, tz: str | None, configured_zone: str | None, replayed: RecordedRun | None
) -> tuple[float, ZoneInfo]:
    """A recording brings its own zone and clock, which only flags override."""
    zone = replayed.scope.zone if replayed and not tz else read_zone(configured_zone or None)
    return replayed.now if replayed and now is None else read_now(now, zone), zone
