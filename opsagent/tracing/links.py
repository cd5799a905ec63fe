"""The span in which a run was started. It is linked to, and is never the parent.

A child would take that trace's id, which two reports from one CI job would then share.
"""

import os
import re
import sys
from typing import NamedTuple

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?")


class SpanLink(NamedTuple):
    trace_id: int
    span_id: int
    flags: int
    is_remote: bool


def surrounding_span() -> SpanLink | None:
    """A host program's current span, or else that of TRACEPARENT."""
    # Another thread may be halfway through importing it.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current and (span := current().get_span_context()).is_valid:
        return SpanLink(span.trace_id, span.span_id, span.trace_flags, span.is_remote)
    if match := _TRACEPARENT.fullmatch(os.environ.get("TRACEPARENT", "").strip()):
        trace_id, span_id, flags = (int(digits, 16) for digits in match.groups())
        if trace_id and span_id:
            return SpanLink(trace_id, span_id, flags, is_remote=True)
    return None
