"""Log lines, and the requests that ask a source for them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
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
    # Everything in `TROUBLE`, and lines of any level whose text describes a failure.
    FAILURE = "failure"


@dataclass(frozen=True, slots=True)
class LineFilter:
    kind: LineKind = LineKind.ALL
    services: tuple[str, ...] = ()  # empty means all
    contains: tuple[str, ...] = ()  # literal strings; a line must contain all of them


@dataclass(frozen=True, slots=True)
class LineRequest:
    """A request for the earliest `limit` lines in `span`. The span's end is exclusive."""

    span: Span
    filter: LineFilter
    limit: int


@dataclass(frozen=True, slots=True)
class LineCounts:
    """Line counts by service, and then by the start time of each step. Empty steps are left out."""

    by_service: Mapping[str, Mapping[int, int]]

    @classmethod
    def total(cls, several: Iterable["LineCounts"]) -> "LineCounts":
        total: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for counts in several:
            for service, steps in counts.by_service.items():
                total[service].update(steps)
        return cls(dict(total))
