"""The trace record that every feed returns and recordings store."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from opsagent.plugin import Record

ROOT, MISSING = -1, -2  # special values of `TraceSpan.parent`


class SpanKind(StrEnum):
    UNKNOWN = ""
    SERVER = "server"
    CLIENT = "client"
    PRODUCER = "producer"
    CONSUMER = "consumer"
    INTERNAL = "internal"


ENTRY_KINDS = (SpanKind.SERVER, SpanKind.CONSUMER)
OUTBOUND_KINDS = (SpanKind.CLIENT, SpanKind.PRODUCER)


class TraceSpan(NamedTuple):
    service: str
    operation: str
    parent: int  # the parent's index in `Trace.spans`, or ROOT, or MISSING if it was not kept
    offset: float  # seconds after the trace's time, by the service's own clock
    seconds: float
    failed: bool | None = None  # None where the format does not say
    kind: SpanKind = SpanKind.UNKNOWN
    peer: str = ""  # the database or service that a client span calls


class Trace(Record):
    """A trace, dated by its earliest span. The spans' parent links never form a cycle."""

    id: str
    spans: tuple[TraceSpan, ...]
    namespaces: dict[str, str] = {}  # by service, if its spans name one
    # By service, the attributes that may say whom a request was for, such as a tenant.
    attributes: dict[str, dict[str, str]] = {}

    def involves(self, service: str) -> bool:
        return any(span.service == service for span in self.spans)

    def fits(self, options: Mapping[str, str]) -> bool:
        """Return whether it meets the options `id`, `failed` (any value) and `slower_than` (s)."""
        return (
            options.get("id", self.id) == self.id
            and ("failed" not in options or any(span.failed for span in self.spans))
            and max(span.seconds for span in self.spans) >= float(options.get("slower_than", 0))
        )
