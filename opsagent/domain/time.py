"""Instants are Unix seconds, so that no arithmetic can trip over daylight saving."""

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

    def overlaps(self, other: "Span") -> bool:
        return self.start <= other.end and other.start <= self.end
