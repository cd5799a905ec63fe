"""Reads spans in Jaeger's and OTLP's JSON, and assembles them into traces."""

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from heapq import nlargest
from operator import attrgetter
from sys import intern
from typing import Any, NamedTuple
from zlib import crc32

from opsagent.plugin import Context, counted, one_line
from opsagent_traces.model import MISSING, ROOT, SpanKind, Trace, TraceSpan

_HEX = re.compile(r"[0-9a-fA-F]{1,32}")
_BASE64 = re.compile(r"[\w+/-]{11}=?|[\w+/-]{22}(?:==)?", re.ASCII)

# What taking apart JSON of another shape raises.
MISSHAPEN = (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)
UNNAMED = "unknown_service"  # OpenTelemetry's name for a service that gave none
_EARLIEST, _LATEST = 1e8, 1e10  # Unix seconds; anything else is a clock that was never set
_MAX_NAME_LENGTH = 200  # some operations are whole SQL statements
_KINDS = {kind.value: kind for kind in SpanKind} | {
    "1": SpanKind.INTERNAL,
    "2": SpanKind.SERVER,
    "3": SpanKind.CLIENT,
    "4": SpanKind.PRODUCER,
    "5": SpanKind.CONSUMER,
}
_HOSTS = ("server.address", "net.peer.name", "peer.hostname")
_SYSTEMS = ("db.system.name", "db.system", "db.type", "messaging.system")
_DATABASES = ("db.namespace", "db.name", "db.instance")
_HTTP_STATUS = ("http.response.status_code", "http.status_code")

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

MAX_SPANS = 2_000  # of one trace
MAX_SPANS_A_READ = 100_000
# No request takes a day. Such a duration is an end before the start, read as unsigned.
_MAX_LENGTH = 86_400
_CALLING = (SpanKind.CLIENT, SpanKind.PRODUCER)


def canonical(written: object) -> str:
    """16 or 32 hex digits, as Jaeger prints them. Empty for none, which is also spelled 0."""
    text = str(written) if isinstance(written, (str, int)) else ""
    if not _HEX.fullmatch(text):
        if not _BASE64.fullmatch(text):
            return text
        text = b64decode(text + "==", altchars=b"-_").hex()
    digits = text.lstrip("0").lower()
    return digits and digits.zfill(16 if len(digits) <= 16 else 32)


def is_hex(text: str) -> bool:
    return bool(_HEX.fullmatch(text))


def lot(text: str) -> float:
    """From 0 to 1, as if drawn at random, but the same in every run."""
    # The multiplication scatters ids that count up, which a checksum alone leaves in a pattern.
    return crc32(text.encode(errors="replace")) * 0x9E3779B1 % 2**32 / 2**32


Tags = Mapping[str, Any]


class RawSpan(NamedTuple):
    trace: str
    id: str
    parent: str  # empty for none
    service: str
    operation: str
    start: float
    seconds: float
    failed: bool | None = None
    kind: SpanKind = SpanKind.UNKNOWN
    peer: str = ""
    namespace: str = ""


class SpanBatch(NamedTuple):
    spans: list[RawSpan]
    problems: list[str]  # one for each span that could not be read


def problem_of(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"a span has no {one_line(str(error.args[0]), 40)}"
    return one_line(str(error), 100) if isinstance(error, ValueError) else "this is not a span"


def name_of(value: object) -> str:
    """Shared between spans, as there are few names and many spans."""
    if isinstance(value, str):
        return intern(value[:_MAX_NAME_LENGTH])
    return str(value).removesuffix(".0") if isinstance(value, (int, float)) else ""


def required(found: str, what: str) -> str:
    if not found:
        raise ValueError(f"a span has no {what}")
    return found


def instant(seconds: float) -> float:
    if not _EARLIEST <= seconds < _LATEST:
        raise ValueError("a span's start is not a date and time")
    return seconds


def kind_of(value: object) -> SpanKind:
    """From a name in any case, or OTLP's name or number."""
    name = name_of(value).strip().lower().removeprefix("span_kind_")
    return _KINDS.get(name, SpanKind.UNKNOWN)


def is_error(status: object) -> bool:
    """Of an OpenTelemetry status code, by name or number."""
    return name_of(status).upper() in ("2", "ERROR", "STATUS_CODE_ERROR")


def has_failed(tags: Tags, kind: SpanKind, status: object = None) -> bool:
    code = _first(tags, _HTTP_STATUS)
    if code.startswith("4") and kind is SpanKind.SERVER:  # the caller's mistake
        return False
    # Zipkin's error tag holds a message, which may be empty.
    flagged = "error" in tags and name_of(tags["error"]).lower() not in ("false", "0")
    return flagged or code.startswith("5") or is_error(status or tags.get("otel.status_code"))


def peer_of(tags: Tags, kind: SpanKind) -> str:
    """A name where there is one, as addresses change from pod to pod."""
    if kind in (SpanKind.SERVER, SpanKind.CONSUMER) or not tags:
        return ""
    if named := _first(tags, ("peer.service", "service.peer.name")):
        return named
    system, database = _first(tags, _SYSTEMS), _first(tags, _DATABASES)
    if system or database:
        return name_of("/".join(filter(None, (system, database))))
    return _first(tags, _HOSTS) if kind in (SpanKind.CLIENT, SpanKind.PRODUCER) else ""


def namespace_of(*tag_sets: Tags) -> str:
    for tags in tag_sets:
        if "k8s.namespace.name" in tags:
            return name_of(tags["k8s.namespace.name"])
    return ""


def _first(tags: Tags, keys: tuple[str, ...]) -> str:
    for key in keys:
        if value := tags.get(key):
            return name_of(value)
    return ""


def read_trace(trace: Any) -> SpanBatch:
    """Raises one of `MISSHAPEN` where it is no trace at all."""
    processes = {key: _process(one) for key, one in (trace.get("processes") or {}).items()}
    batch = SpanBatch([], [])
    for span in trace["spans"] or ():
        try:
            batch.spans.append(_jaeger_span(span, canonical(trace.get("traceID")), processes))
        except MISSHAPEN as error:
            batch.problems.append(problem_of(error))
    return batch


def _jaeger_span(span: Any, trace_id: str, processes: dict[str, tuple[str, Tags]]) -> RawSpan:
    trace_id = trace_id or required(canonical(span["traceID"]), "traceID")
    own = span.get("process")
    service, resource = _process(own) if own else processes[span["processID"]]
    tags = _tags(span)
    kind = kind_of(tags.get("span.kind"))
    failed, peer = has_failed(tags, kind), peer_of(tags, kind)
    parent, awaited = _parent(span, trace_id)
    if not awaited and kind not in (SpanKind.CLIENT, SpanKind.PRODUCER):
        kind = SpanKind.CONSUMER  # as OpenTelemetry marks work that its parent does not wait for
    return RawSpan(
        trace_id,
        required(canonical(span["spanID"]), "spanID"),
        parent,
        service,
        name_of(span.get("operationName")),
        instant(float(span["startTime"]) / 1e6),
        float(span["duration"]) / 1e6,
        failed,
        kind,
        peer,
        namespace_of(resource, tags),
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
    return name_of(process.get("serviceName")) or UNNAMED, _tags(process)


def _tags(owner: Any) -> Tags:
    return {tag["key"]: tag.get("value") for tag in owner.get("tags") or ()}


def read_spans(value: Any) -> SpanBatch:
    """Of a document or of one resource. Raises one of `MISSHAPEN` where it is neither."""
    batch = SpanBatch([], [])
    for resource in _resources(value):
        tags = _attributes(resource.get("resource") or {})
        service = name_of(tags.get("service.name")) or UNNAMED
        for scope in next(filter(None, map(resource.get, _SCOPES)), ()):
            for span in scope.get("spans") or ():
                try:
                    batch.spans.append(_otlp_span(span, service, tags))
                except MISSHAPEN as error:
                    batch.problems.append(problem_of(error))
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
    tags, kind = _attributes(span), kind_of(span.get("kind"))
    start = _nanoseconds(span["startTimeUnixNano"])
    return RawSpan(
        required(canonical(span["traceId"]), "traceId"),
        required(canonical(span["spanId"]), "spanId"),
        canonical(span.get("parentSpanId")),
        service,
        name_of(span.get("name")),
        instant(start / 10**9),
        (_nanoseconds(span.get("endTimeUnixNano") or 0) - start) / 10**9,
        has_failed(tags, kind, (span.get("status") or {}).get("code")),
        kind,
        peer_of(tags, kind),
        namespace_of(resource, tags),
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


def assemble(spans: Sequence[RawSpan], query: str) -> Trace:
    kept = sorted(trimmed(spans), key=attrgetter("start"))
    parents = _parents(kept)
    _break_circles(parents)
    time = kept[0].start
    built = tuple(
        TraceSpan(
            span.service, span.operation, parent, round(span.start - time, 6), round(seconds, 6),
            span.failed, span.kind, span.peer,
        )
        for span, parent, seconds in zip(kept, parents, _durations(kept, parents), strict=True)
    )  # fmt: skip
    namespaces = {span.service: span.namespace for span in kept if span.namespace}
    return Trace.model_construct(
        time=time, query=query, id=kept[0].trace, spans=built, namespaces=namespaces
    )


def trimmed(spans: Sequence[RawSpan]) -> list[RawSpan]:
    """Without repeats. Of too many, the failed and the longest, among which are the parents."""
    distinct = {(span.id, span.service, span.kind): span for span in spans}.values()
    if len(distinct) <= MAX_SPANS:
        return list(distinct)
    failed = nlargest(MAX_SPANS // 2, (span for span in distinct if span.failed), key=length)
    chosen = set(failed)
    others = (span for span in distinct if span not in chosen)
    return failed + nlargest(MAX_SPANS - len(failed), others, key=length)


def length(span: RawSpan) -> float:
    return span.seconds if 0 <= span.seconds < _MAX_LENGTH else 0.0


def bounded(traces: Sequence[Trace], source: str, context: Context) -> list[Trace]:
    """Oldest first, and no more than can be analysed and recorded."""
    kept, room = [], MAX_SPANS_A_READ
    for trace in sorted(traces, key=lambda trace: lot(trace.id[::-1])):  # a fresh draw
        if (room := room - len(trace.spans)) < 0:
            context.note_gap(f"The traces of {source} are large, so fewer were sampled.")
            break
        kept.append(trace)
    if cut := sum(len(trace.spans) == MAX_SPANS for trace in kept):
        context.note_gap(
            f"In {counted(cut, 'trace')} of {source}, only the {MAX_SPANS:,} longest or failed "
            "spans were read."
        )
    return sorted(kept, key=attrgetter("time", "id"))


def _parents(spans: Sequence[RawSpan]) -> list[int]:
    """In Zipkin's model, both sides of a call have the same id and the same parent."""
    holders: dict[str, list[int]] = {}
    for position, span in enumerate(spans):
        holders.setdefault(span.id, []).append(position)
    for sharing in holders.values():
        if len(sharing) > 1:  # the caller first
            sharing.sort(key=lambda n: (spans[n].kind not in _CALLING, -length(spans[n])))
    parents = []
    for position, span in enumerate(spans):
        if (caller := holders[span.id][0]) != position:
            parents.append(caller)
        elif not span.parent or span.parent == span.id:
            parents.append(ROOT)
        elif len(sharing := holders.get(span.parent, [MISSING])) == 1:
            parents.append(sharing[0])
        else:
            local = [n for n in sharing if spans[n].service == span.service]
            parents.append((local or sharing)[-1])
    return parents


def _break_circles(parents: list[int]) -> None:
    reached_from = [-1] * len(parents)
    for first in range(len(parents)):
        path, at = [], first
        while at >= 0 and reached_from[at] < 0:
            reached_from[at] = first
            path.append(at)
            at = parents[at]
        if at in path:
            parents[min(path[path.index(at) :])] = MISSING  # the earliest


def _durations(spans: Sequence[RawSpan], parents: Sequence[int]) -> list[float]:
    """A span with an impossible duration lasts until its last child ends."""
    seconds = list(map(length, spans))
    for position in reversed(range(len(spans))):
        parent = parents[position]
        if parent >= 0 and not 0 <= spans[parent].seconds < _MAX_LENGTH:
            until = spans[position].start + seconds[position] - spans[parent].start
            seconds[parent] = max(seconds[parent], min(until, _MAX_LENGTH))
    return seconds
