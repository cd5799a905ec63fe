"""Tells files of spans from logs and metrics, by how they begin."""

import re
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

COLUMNS = ("trace_id", "span_id", "parent_id", "service", "operation", "start", "duration_seconds")

_FIRST_KEY = r'\s*(?:\[\s*)?\{\s*"'
# Tempo's second API wraps its answer in "trace", and Jaeger's third in "result".
_OTLP = _FIRST_KEY + r'(?:(?:trace|result)"\s*:\s*\{\s*")?resource_?[sS]pans"\s*:'
_TEMPO = _FIRST_KEY + r'batches"\s*:\s*\[\s*\{\s*"(?:resource|(?:scope|instrumentation\w+)Spans)"'
_JAEGER = _FIRST_KEY + r'(?:data|total|limit|offset|errors|traceID|spans|processes|warnings)"\s*:'
_JAEGER_KEYS = ("spans", "spanID", "operationName", "startTime", "duration")
_JAEGER_EMPTY = r'\s*\{\s*"data"\s*:\s*(?:\[\s*\]|null)\s*(?:,[^{}]*"errors"[^{}]*)?\}\s*$'


class SpanFormat(Enum):
    TABLE = auto()
    JAEGER = auto()
    OTLP = auto()


def format_of(file: "DataFile") -> SpanFormat | None:
    """Log lines carry trace and span ids too, so those alone prove nothing."""
    opening = file.opening
    if not opening.lstrip().startswith(("{", "[")):
        named = "duration" in opening.lower()
        return SpanFormat.TABLE if named and file.has_columns(*COLUMNS) else None
    if re.match(_OTLP, opening) or re.match(_TEMPO, opening):
        return SpanFormat.OTLP
    if re.match(_JAEGER, opening) and (
        all(re.search(rf'"{key}"\s*:', opening) for key in _JAEGER_KEYS)
        or re.match(_JAEGER_EMPTY, opening)
    ):
        return SpanFormat.JAEGER
    return None
