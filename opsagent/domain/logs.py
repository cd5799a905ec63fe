"""Log lines, and the ways to ask a source for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from opsagent.util.units import Span


class LogLine(NamedTuple):
    time: float
    service: str
    text: str
    # Tells replicas apart, so that their stack traces are not spliced together.
    stream: str = ""


class LineKind(StrEnum):
    ALL = "all"
    ERROR = "error"
    # Errors, warnings, and the lines of a stack trace that name an exception.
    TROUBLE = "trouble"
    # All of those, and lines that speak of failure at any level or none.
    FAILURE = "failure"


@dataclass(frozen=True, slots=True)
class LineFilter:
    kind: LineKind = LineKind.ALL
    services: tuple[str, ...] = ()  # empty means all
    contains: tuple[str, ...] = ()  # literal text, each of which a line must hold


@dataclass(frozen=True, slots=True)
class LineRequest:
    """The earliest `limit` lines from the span's start up to, but without, its end."""

    span: Span
    filter: LineFilter
    limit: int


@dataclass(frozen=True, slots=True)
class LineCounts:
    """Lines by service and by the start of the step that holds them. Empty steps are left out."""

    by_service: Mapping[str, Mapping[int, int]]
