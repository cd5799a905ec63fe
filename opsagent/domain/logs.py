"""Log lines, and the requests that ask a source for them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from opsagent.util.units import Span


class LogLine(NamedTuple):
    time: float
    service: str
    text: str
    # Tells replicas apart, so that their stack traces are not spliced together.
    stream: str = ""


def labels_in(stream: str) -> dict[str, str]:
    """Return the labels of a line's stream. A source that has any writes them there as JSON."""
    try:
        labels = json.loads(stream) if stream.startswith("{") else {}
    except (ValueError, RecursionError):
        return {}
    return {key: str(value) for key, value in labels.items()}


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
    excludes: tuple[str, ...] = ()  # and none of these
    labels: tuple[tuple[str, str], ...] = ()  # that its stream must have


@dataclass(frozen=True, slots=True)
class LineRequest:
    """A request for the earliest `limit` lines in `span`. The span's end is exclusive."""

    span: Span
    filter: LineFilter
    limit: int
    with_labels: bool = False  # keep the labels of each line's stream


@dataclass(frozen=True)
class LineCounts:
    """Line counts by service, and then by the start time of each step. Empty steps are left out."""

    by_service: Mapping[str, Mapping[int, int]]

    @cached_property
    def by_step(self) -> Mapping[int, int]:
        """The lines of all services together."""
        total: defaultdict[int, int] = defaultdict(int)
        for steps in self.by_service.values():
            for start, lines in steps.items():
                total[start] += lines
        return dict(total)

    @classmethod
    def total(cls, several: Iterable["LineCounts"]) -> "LineCounts":
        total: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for counts in several:
            for service, steps in counts.by_service.items():
                total[service].update(steps)
        return cls(dict(total))
