"""Spans in OTLP's JSON, and in protobuf's own JSON for it, which Tempo writes."""

from typing import Any

from opsagent_traces.readers import raw
from opsagent_traces.readers.ids import canonical
from opsagent_traces.readers.raw import RawSpan, SpanBatch, Tags

LISTS = ("resourceSpans", "resource_spans", "batches")
_WRAPPERS = ("trace", "result")
_SCOPES = (
    "scopeSpans", "scope_spans", "instrumentationLibrarySpans", "instrumentation_library_spans"
)  # fmt: skip
_OTHER_SIGNALS = ("resourceLogs", "resourceMetrics")  # a collector may write all to one file
_CAMEL_CASE = {
    "trace_id": "traceId",
    "span_id": "spanId",
    "parent_span_id": "parentSpanId",
    "start_time_unix_nano": "startTimeUnixNano",
    "end_time_unix_nano": "endTimeUnixNano",
}


def read_spans(value: Any) -> SpanBatch:
    """Of a document or of one resource. Raises one of `MISSHAPEN` where it is neither."""
    batch = SpanBatch([], [])
    for resource in _resources(value):
        tags = _attributes(resource.get("resource") or {})
        service = raw.name_of(tags.get("service.name")) or raw.UNNAMED
        for scope in next(filter(None, map(resource.get, _SCOPES)), ()):
            for span in scope.get("spans") or ():
                try:
                    batch.spans.append(_otlp_span(span, service, tags))
                except raw.MISSHAPEN as error:
                    batch.problems.append(raw.problem_of(error))
    return batch


def _resources(value: Any) -> Any:
    value = next((value[key] for key in _WRAPPERS if key in value), value)
    keys = value.keys()
    if "resource" in keys or not keys.isdisjoint(_SCOPES):
        return [value]
    if keys and keys.isdisjoint(LISTS + _OTHER_SIGNALS):
        raise TypeError
    return next(filter(None, map(value.get, LISTS)), ())


def _otlp_span(span: Any, service: str, resource: Tags) -> RawSpan:
    if "span_id" in span:
        span = {_CAMEL_CASE.get(key, key): value for key, value in span.items()}
    tags, kind = _attributes(span), raw.kind_of(span.get("kind"))
    start = _nanoseconds(span["startTimeUnixNano"])
    return RawSpan(
        raw.required(canonical(span["traceId"]), "traceId"),
        raw.required(canonical(span["spanId"]), "spanId"),
        canonical(span.get("parentSpanId")),
        service,
        raw.name_of(span.get("name")),
        raw.instant(start / 10**9),
        (_nanoseconds(span.get("endTimeUnixNano") or 0) - start) / 10**9,
        raw.has_failed(tags, kind, (span.get("status") or {}).get("code")),
        kind,
        raw.peer_of(tags, kind),
        raw.namespace_of(resource, tags),
    )


def _nanoseconds(value: Any) -> int:
    try:
        return int(value)
    except ValueError:
        return int(float(value))


def _attributes(owner: Any) -> Tags:
    """A value is an object with one field, which is named for its type."""
    return {
        attribute.get("key"): value
        for attribute in owner.get("attributes") or ()
        for value in (attribute.get("value") or {}).values()
    }
