"""A trace, as every reader gives it and as recordings keep it."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from opsagent.plugin import Record

ROOT, MISSING = -1, -2  # in place of a parent's position


class SpanKind(StrEnum):
    UNKNOWN = ""
    SERVER = "server"
    CLIENT = "client"
    PRODUCER = "producer"
    CONSUMER = "consumer"
    INTERNAL = "internal"


class TraceSpan(NamedTuple):
    service: str
    operation: str
    parent: int  # its position in the trace; ROOT, or MISSING where the parent was not kept
    offset: float  # seconds after the trace's time, by the service's own clock
    seconds: float
    failed: bool | None = None  # None where the format does not say
    kind: SpanKind = SpanKind.UNKNOWN
    peer: str = ""  # of a client span: the database or service that it names


class Trace(Record):
    """Its time is that of its earliest span. Following parents never leads in a circle."""

    id: str
    spans: tuple[TraceSpan, ...]
    namespaces: dict[str, str] = {}  # by service, where its spans say

    def involves(self, service: str) -> bool:
        return any(span.service == service for span in self.spans)

    def fits(self, options: Mapping[str, str]) -> bool:
        """The options are `id`, `failed` (any value) and `slower_than` (seconds)."""
        return (
            options.get("id", self.id) == self.id
            and ("failed" not in options or any(span.failed for span in self.spans))
            and max(span.seconds for span in self.spans) >= float(options.get("slower_than", 0))
        )
