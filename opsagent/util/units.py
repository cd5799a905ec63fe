"""Units, time spans, and the formatting of numbers, durations and lists for people.

Instants are Unix seconds, so that daylight saving cannot affect arithmetic on them.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from enum import StrEnum
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, SerializationInfo

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
_ROUND_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 180, 300, 600, 900, 1800, 3600)


class Unit(StrEnum):
    SECONDS = "seconds"
    RATIO = "ratio"
    CORES = "cores"
    BYTES = "bytes"
    BYTES_PER_SECOND = "bytes_per_second"
    PER_SECOND = "per_second"
    PER_MINUTE = "per_minute"
    COUNT = "count"
    UNKNOWN = "unknown"


_UNIT_SUFFIXES = {Unit.CORES: " cores", Unit.PER_SECOND: "/s", Unit.PER_MINUTE: "/min"}


def number(value: float) -> str:
    """Format a number with two significant digits, or more if its whole part has more."""
    if abs(value) >= 9.95:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.2g}"
    return f"{value:.2g}" if abs(value) >= 0.0001 else "0"


def quantity(value: float, unit: Unit) -> str:
    """Format a value with its unit, as in '250 ms', '1.5%' or '32 MiB'."""
    match unit:
        case Unit.SECONDS:
            return f"{number(value * 1000)} ms" if abs(value) < 0.9995 else f"{number(value)} s"
        case Unit.RATIO:
            return f"{number(value * 100)}%"
        case Unit.BYTES:
            return _format_bytes(value)
        case Unit.BYTES_PER_SECOND:
            return f"{_format_bytes(value)}/s"
        case _:
            return number(value) + _UNIT_SUFFIXES.get(unit, "")


def _format_bytes(value: float) -> str:
    for prefix in ("", "Ki", "Mi", "Gi"):
        if abs(value) < 1024:
            return f"{number(value)} {prefix}B"
        value /= 1024
    return f"{number(value)} TiB"


def duration(seconds: float) -> str:
    """Format a number of seconds, as in '45 s' or '1 h 30 min'."""
    if seconds < 120:
        return f"{number(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if not hours:
        return f"{minutes} min"
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Format a count with its noun, as in '1 line' or '1,200 lines'."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(words: list[str], most: int = 4) -> str:
    """Join words as 'a, b and c', or as 'a, b, c, d and 3 more' if there are too many."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)


def rfc3339(instant: float, zone: tzinfo = UTC) -> str:
    return datetime.fromtimestamp(instant, zone).isoformat(timespec="seconds")


def _serialise_instant(instant: float, info: SerializationInfo) -> str:
    return rfc3339(instant, (info.context or {}).get("zone", UTC))


def _parse_instant(value: object) -> object:
    return datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value


# Unix seconds. JSON has it as RFC 3339, in the zone that the serialisation context gives.
Instant = Annotated[
    float,
    BeforeValidator(_parse_instant),
    PlainSerializer(_serialise_instant, return_type=str, when_used="json"),
]


@dataclass(frozen=True, slots=True)
class Span:
    """A time range, in Unix seconds."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def shifted(self, seconds: float) -> "Span":
        return Span(self.start + seconds, self.end + seconds)

    def within(self, bounds: "Span") -> "Span":
        """Return the part inside `bounds`. If there is none, the result ends before it starts."""
        return Span(max(self.start, bounds.start), min(self.end, bounds.end))

    def widened_to(self, step: int) -> "Span":
        """Return the span from the start of its first step to the end of its last."""
        return Span(self.start // step * step, -(-self.end // step) * step)

    def overlaps(self, other: "Span") -> bool:
        return self.start <= other.end and other.start <= self.end

    def close_up(self, whole: "Span") -> "Span | None":
        """Return this span with some time around it, or None if it is much of `whole` already."""
        margin = max(self.seconds, MINUTE)
        around = Span(self.start - 1.5 * margin, self.end + margin).within(whole)
        return around if 0 < around.seconds <= whole.seconds / 2 else None


def round_step(at_least: float) -> int:
    """Round a step in seconds up to one that falls on round clock times, such as 15 or 300."""
    return next((s for s in _ROUND_STEPS if s >= at_least), HOUR * math.ceil(at_least / HOUR))
