"""A plugin's own source. It answers in records, so it is masked and recorded as any other is."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from opsagent.domain.events import Context
from opsagent.util.units import Span

_TIME = attrgetter("time")


class Record(BaseModel):
    """Recordings keep these for ever, so give each new field a default, and rename none."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    time: float  # Unix seconds
    query: str = ""  # how a person can find it again

    def involves(self, service: str) -> bool:
        """Whether a request for that service's records includes this one."""
        return getattr(self, "service", service) == service

    def fits(self, options: Mapping[str, str]) -> bool:
        """Whether a request with those options includes this one."""
        return True


@dataclass(frozen=True, slots=True)
class Wanted:
    span: Span
    services: tuple[str, ...] = ()  # empty means all
    limit: int | None = None  # where there are more, a sample from all over the span
    options: Mapping[str, str] = field(default_factory=dict)  # the plugin's own


R = TypeVar("R", bound=Record)
R_co = TypeVar("R_co", bound=Record, covariant=True)


class Feed(ABC, Generic[R_co]):
    name: str  # how a message refers to it: "Jaeger at http://jaeger:16686"
    # Of files that show how services fare: their first and last record. With no other
    # files, that is the window.
    extent: Span | None = None

    @abstractmethod
    def read(self, wanted: Wanted, context: Context) -> Sequence[R_co]:
        """Raises `SourceError` where it cannot be read."""

    def services(self, span: Span, context: Context) -> set[str]:
        """The services that it shows to be running, for a question to name."""
        return set()


Feeds = Mapping[str, Sequence[Feed[Record]]]  # by the id of their agent


class ListFeed(Feed[R]):
    """Records that are all in memory."""

    def __init__(self, name: str, records: Iterable[R]) -> None:
        self.name, self.records = name, sorted(records, key=_TIME)

    def read(self, wanted: Wanted, context: Context) -> Sequence[R]:
        first = bisect_left(self.records, wanted.span.start, key=_TIME)
        last = bisect_right(self.records, wanted.span.end, key=_TIME)
        found = [
            record
            for record in self.records[first:last]
            if any(map(record.involves, wanted.services)) or not wanted.services
            if record.fits(wanted.options)
        ]
        if wanted.limit is None or len(found) <= wanted.limit:
            return found
        return [found[n * len(found) // wanted.limit] for n in range(wanted.limit)]
