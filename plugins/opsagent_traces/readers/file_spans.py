"""The spans of one file, as a stream."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from opsagent_traces.readers import jaeger_json, otlp_json, raw
from opsagent_traces.readers.formats import COLUMNS, SpanFormat, format_of
from opsagent_traces.readers.raw import RawSpan, SpanBatch
from opsagent_traces.trace import SpanKind

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

_NO_PARENT = frozenset(("", "-", "-1", "root", "null", "none", "nan", "na", "n/a", "\\n"))
_NO_ERROR = frozenset(("", "-", "0", "0.0", "false", "f", "no", "n", "ok", "null", "none", "nan"))


def spans_in(file: "DataFile") -> Iterator[RawSpan]:
    match format_of(file):
        case SpanFormat.JAEGER:
            return _from_json(file, file.json_items("data", large=True), _jaeger_item)
        case SpanFormat.OTLP:
            items = file.json_items(*otlp_json.LISTS, large=True)
            return _from_json(file, items, otlp_json.read_spans)
        case _:
            return _from_table(file)


def _jaeger_item(item: Any) -> SpanBatch:
    found_none = item.get("data", ()) is None
    return SpanBatch([], []) if found_none else jaeger_json.read_trace(item)


def _from_json(
    file: "DataFile", items: Iterable[Any], read: Callable[[Any], SpanBatch]
) -> Iterator[RawSpan]:
    for item in items:
        try:
            spans, problems = read(item)
        except raw.MISSHAPEN:
            spans, problems = [], ["this holds no spans"]
        file.holds(len(spans) + len(problems))
        for problem in problems:
            file.skip(problem)
        yield from spans


def _from_table(file: "DataFile") -> Iterator[RawSpan]:
    for row in file.rows(*COLUMNS):
        try:
            yield _row(row, file)
        except ValueError as error:
            file.skip(error)


def _row(row: dict[str, str], file: "DataFile") -> RawSpan:
    seconds = file.number(row["duration_seconds"], "duration_seconds")
    if math.isnan(seconds):
        raise ValueError("a span has no duration_seconds")
    parent = row["parent_id"].lower()
    return RawSpan(
        raw.required(row["trace_id"], "trace_id"),
        raw.required(row["span_id"], "span_id").lower(),
        "" if parent in _NO_PARENT or (len(parent) == 16 and not parent.strip("0")) else parent,
        raw.name_of(raw.required(row["service"], "service")),
        raw.name_of(row["operation"]),
        file.time(row["start"]),
        seconds,
        *_outcome(row.get("error"), row.get("status", row.get("status_code")), row.get("kind")),
        raw.name_of(row["peer"]) if "peer" in row else "",
        raw.name_of(row["namespace"]) if "namespace" in row else "",
    )


@lru_cache(maxsize=256)
def _outcome(
    error: str | None, status: str | None, written_kind: str | None
) -> tuple[bool | None, SpanKind]:
    """A status is HTTP's or OpenTelemetry's."""
    kind = raw.kind_of(written_kind)
    if error is None and status is None:
        return None, kind
    tags: dict[str, object] = {"error": (error or "").lower() not in _NO_ERROR}
    if status and len(code := status.removesuffix(".0")) == 3 and code.isdigit():
        tags["http.status_code"] = code
    return raw.has_failed(tags, kind, status), kind
