"""Instants are Unix seconds, so that no arithmetic can trip over daylight saving."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, SerializationInfo

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR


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


_ROUND_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 180, 300, 600, 900, 1800, 3600)


def round_step(at_least: float) -> int:
    """The next number of seconds that falls on round clock times."""
    return next((s for s in _ROUND_STEPS if s >= at_least), HOUR * math.ceil(at_least / HOUR))
