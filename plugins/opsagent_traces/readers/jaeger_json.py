"""One trace in the JSON of Jaeger's query service and its UI."""

from typing import Any

from opsagent_traces.readers import raw
from opsagent_traces.readers.ids import canonical
from opsagent_traces.readers.raw import RawSpan, SpanBatch, Tags
from opsagent_traces.trace import SpanKind


def read_trace(trace: Any) -> SpanBatch:
    """Raises one of `MISSHAPEN` where it is no trace at all."""
    processes = {key: _process(one) for key, one in (trace.get("processes") or {}).items()}
    batch = SpanBatch([], [])
    for span in trace["spans"] or ():
        try:
            batch.spans.append(_jaeger_span(span, canonical(trace.get("traceID")), processes))
        except raw.MISSHAPEN as error:
            batch.problems.append(raw.problem_of(error))
    return batch


def _jaeger_span(span: Any, trace_id: str, processes: dict[str, tuple[str, Tags]]) -> RawSpan:
    trace_id = trace_id or raw.required(canonical(span["traceID"]), "traceID")
    own = span.get("process")
    service, resource = _process(own) if own else processes[span["processID"]]
    tags = _tags(span)
    kind = raw.kind_of(tags.get("span.kind"))
    failed, peer = raw.has_failed(tags, kind), raw.peer_of(tags, kind)
    parent, awaited = _parent(span, trace_id)
    if not awaited and kind not in (SpanKind.CLIENT, SpanKind.PRODUCER):
        kind = SpanKind.CONSUMER  # as OpenTelemetry marks work that its parent does not wait for
    return RawSpan(
        trace_id,
        raw.required(canonical(span["spanID"]), "spanID"),
        parent,
        service,
        raw.name_of(span.get("operationName")),
        raw.instant(float(span["startTime"]) / 1e6),
        float(span["duration"]) / 1e6,
        failed,
        kind,
        peer,
        raw.namespace_of(resource, tags),
    )


def _parent(span: Any, trace_id: str) -> tuple[str, bool]:
    """And whether it waits for the span. A reference to another trace is only a link."""
    followed = ""
    for reference in span.get("references") or ():
        named = reference.get("traceID", trace_id)
        if named == trace_id or canonical(named) == trace_id:
            if reference.get("refType") != "FOLLOWS_FROM":
                return canonical(reference["spanID"]), True
            followed = followed or canonical(reference["spanID"])
    parent = canonical(span.get("parentSpanID"))
    return parent or followed, bool(parent or not followed)


def _process(process: Any) -> tuple[str, Tags]:
    return raw.name_of(process.get("serviceName")) or raw.UNNAMED, _tags(process)


def _tags(owner: Any) -> Tags:
    return {tag["key"]: tag.get("value") for tag in owner.get("tags") or ()}
