"""Units, time spans, and numbers written the way that an engineer would say them."""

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


_SUFFIXES = {Unit.CORES: " cores", Unit.PER_SECOND: "/s", Unit.PER_MINUTE: "/min"}


def number(value: float) -> str:
    """Two significant digits, but never fewer than the whole part."""
    if abs(value) >= 9.95:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.2g}"
    return f"{value:.2g}" if abs(value) >= 0.0001 else "0"


def quantity(value: float, unit: Unit) -> str:
    match unit:
        case Unit.SECONDS:
            return f"{number(value * 1000)} ms" if abs(value) < 0.9995 else f"{number(value)} s"
        case Unit.RATIO:
            return f"{number(value * 100)}%"
        case Unit.BYTES:
            return _bytes(value)
        case Unit.BYTES_PER_SECOND:
            return f"{_bytes(value)}/s"
        case _:
            return number(value) + _SUFFIXES.get(unit, "")


def _bytes(value: float) -> str:
    for prefix in ("", "Ki", "Mi", "Gi"):
        if abs(value) < 1024:
            return f"{number(value)} {prefix}B"
        value /= 1024
    return f"{number(value)} TiB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{number(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if not hours:
        return f"{minutes} min"
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(words: list[str], most: int = 4) -> str:
    """'a, b and c', or 'a, b, c, d and 3 more'."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)


def rfc3339(instant: float, zone: tzinfo = UTC) -> str:
    return datetime.fromtimestamp(instant, zone).isoformat(timespec="seconds")


def _write(instant: float, info: SerializationInfo) -> str:
    return rfc3339(instant, (info.context or {}).get("zone", UTC))


def _read(value: object) -> object:
    return datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value


# In JSON, RFC 3339 in the zone that the serialisation context names.
Instant = Annotated[
    float, BeforeValidator(_read), PlainSerializer(_write, return_type=str, when_used="json")
]


@dataclass(frozen=True, slots=True)
class Span:
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def shifted(self, seconds: float) -> "Span":
        return Span(self.start + seconds, self.end + seconds)

    def within(self, bounds: "Span") -> "Span":
        """Ends before it starts where the two do not overlap."""
        return Span(max(self.start, bounds.start), min(self.end, bounds.end))

    def overlaps(self, other: "Span") -> bool:
        return self.start <= other.end and other.start <= self.end


def round_step(at_least: float) -> int:
    """The next number of seconds that falls on round clock times."""
    return next((s for s in _ROUND_STEPS if s >= at_least), HOUR * math.ceil(at_least / HOUR))
