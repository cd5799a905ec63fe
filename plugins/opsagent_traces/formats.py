"""Reads spans in Jaeger's and OTLP's JSON, and assembles them into traces."""

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from functools import lru_cache
from heapq import nlargest
from itertools import islice
from operator import attrgetter
from sys import intern
from typing import Any, NamedTuple
from unicodedata import normalize
from zlib import crc32

from opsagent.plugin import Context, counted, one_line
from opsagent_traces.model import (
    ENTRY_KINDS,
    MISSING,
    OUTBOUND_KINDS,
    ROOT,
    SpanKind,
    Trace,
    TraceSpan,
)

_HEX = re.compile(r"[0-9a-fA-F]{1,32}")
_BASE64 = re.compile(r"[\w+/-]{11}=?|[\w+/-]{22}(?:==)?", re.ASCII)

# The errors that reading JSON of an unexpected shape can raise.
MALFORMED_ERRORS = (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)
_UNNAMED_SERVICE = "unknown_service"  # OpenTelemetry's name for a service that gave none
_MIN_TIMESTAMP, _MAX_TIMESTAMP = 1e8, 1e10  # outside these, the clock was never set
_MAX_NAME_LENGTH = 200  # some operations are whole SQL statements
_KINDS = {kind.value: kind for kind in SpanKind} | {
    "1": SpanKind.INTERNAL,
    "2": SpanKind.SERVER,
    "3": SpanKind.CLIENT,
    "4": SpanKind.PRODUCER,
    "5": SpanKind.CONSUMER,
}
_HOST_TAGS = ("server.address", "net.peer.name", "peer.hostname")
_SYSTEM_TAGS = ("db.system.name", "db.system", "db.type", "messaging.system")
_DATABASE_TAGS = ("db.namespace", "db.name", "db.instance")
_HTTP_STATUS_TAGS = ("http.response.status_code", "http.status_code")

_MAX_ATTRIBUTES, _MAX_ATTRIBUTE_LENGTH = 16, 64
# These hold content or a person's data, or only describe the tracer and the span's outcome.
_UNKEPT_ATTRIBUTE = re.compile(
    r"(?i)url|target|query|statement|header|body|user|mail|session|token|cookie|address|[._]ip\b|^ip"
    r"|port$|status|error|kind|^(?:otel|telemetry|process|os|sampler|internal|thread|code|net)[._]"
    r"|^(?:service\.name|jaeger|component|exception|message|k8s\.namespace)|uu?id$|length|size"
)

OTLP_LIST_KEYS = ("resourceSpans", "resource_spans", "batches")
_OTLP_WRAPPER_KEYS = ("trace", "result")
_OTLP_SCOPE_KEYS = (
    "scopeSpans", "scope_spans", "instrumentationLibrarySpans", "instrumentation_library_spans"
)  # fmt: skip
_OTLP_OTHER_KEYS = ("resourceLogs", "resourceMetrics")  # a collector may write all to one file
_CAMEL_CASE = {
    "trace_id": "traceId",
    "span_id": "spanId",
    "parent_span_id": "parentSpanId",
    "start_time_unix_nano": "startTimeUnixNano",
    "end_time_unix_nano": "endTimeUnixNano",
}

MAX_SPANS_PER_TRACE = 2_000
MAX_SPANS_PER_READ = 100_000
# No request takes a day. Such a duration is an end before the start, read as unsigned.
_MAX_SPAN_SECONDS = 86_400

_Tags = Mapping[str, Any]


class RawSpan(NamedTuple):
    """A span as it was read from any format, before it is linked to its parent."""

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
    attributes: tuple[tuple[str, str], ...] = ()


class SpanBatch(NamedTuple):
    spans: list[RawSpan]
    problems: list[str]  # one for each span that could not be read


def read_jaeger(trace: Any) -> SpanBatch:
    """Read one trace in Jaeger's JSON. Raise one of `MALFORMED_ERRORS` if it is not a trace."""
    processes = {key: _jaeger_process(raw) for key, raw in (trace.get("processes") or {}).items()}
    batch = SpanBatch([], [])
    for span in trace["spans"] or ():
        try:
            batch.spans.append(_jaeger_span(span, canonical_id(trace.get("traceID")), processes))
        except MALFORMED_ERRORS as error:
            batch.problems.append(_describe_problem(error))
    return batch


def _jaeger_span(span: Any, trace_id: str, processes: dict[str, tuple[str, _Tags]]) -> RawSpan:
    trace_id = trace_id or required(canonical_id(span["traceID"]), "traceID")
    process = span.get("process")
    service, resource = _jaeger_process(process) if process else processes[span["processID"]]
    tags = _jaeger_tags(span)
    kind = kind_of(tags.get("span.kind"))
    failed, peer = has_failed(tags, kind), peer_of(tags, kind)
    parent, awaited = _jaeger_parent(span, trace_id)
    if not awaited and kind not in OUTBOUND_KINDS:
        kind = SpanKind.CONSUMER  # as OpenTelemetry marks work that its parent does not wait for
    return RawSpan(
        trace_id,
        required(canonical_id(span["spanID"]), "spanID"),
        parent,
        service,
        name_of(span.get("operationName")),
        _checked_start(float(span["startTime"]) / 1e6),
        float(span["duration"]) / 1e6,
        failed,
        kind,
        peer,
        _namespace_of(resource, tags),
        attributes_of(kind, tags, resource),
    )


def _jaeger_parent(span: Any, trace_id: str) -> tuple[str, bool]:
    """Return the parent's id, and whether it waits for the span. Ignore links to other traces."""
    followed = ""
    for reference in span.get("references") or ():
        named = reference.get("traceID", trace_id)
        if named == trace_id or canonical_id(named) == trace_id:
            if reference.get("refType") != "FOLLOWS_FROM":
                return canonical_id(reference["spanID"]), True
            followed = followed or canonical_id(reference["spanID"])
    parent = canonical_id(span.get("parentSpanID"))
    return parent or followed, bool(parent or not followed)


def _jaeger_process(process: Any) -> tuple[str, _Tags]:
    return name_of(process.get("serviceName")) or _UNNAMED_SERVICE, _jaeger_tags(process)


def _jaeger_tags(owner: Any) -> _Tags:
    return {tag["key"]: tag.get("value") for tag in owner.get("tags") or ()}


def read_otlp(value: Any) -> SpanBatch:
    """Read an OTLP document or resource. Raise one of `MALFORMED_ERRORS` if it is neither."""
    batch = SpanBatch([], [])
    for resource in _otlp_resources(value):
        tags = _otlp_attributes(resource.get("resource") or {})
        service = name_of(tags.get("service.name")) or _UNNAMED_SERVICE
        for scope in next(filter(None, map(resource.get, _OTLP_SCOPE_KEYS)), ()):
            for span in scope.get("spans") or ():
                try:
                    batch.spans.append(_otlp_span(span, service, tags))
                except MALFORMED_ERRORS as error:
                    batch.problems.append(_describe_problem(error))
    return batch


def _otlp_resources(value: Any) -> Any:
    value = next((value[key] for key in _OTLP_WRAPPER_KEYS if key in value), value)
    keys = value.keys()
    if "resource" in keys or not keys.isdisjoint(_OTLP_SCOPE_KEYS):
        return [value]
    if keys and keys.isdisjoint(OTLP_LIST_KEYS + _OTLP_OTHER_KEYS):
        raise TypeError
    return next(filter(None, map(value.get, OTLP_LIST_KEYS)), ())


def _otlp_span(span: Any, service: str, resource: _Tags) -> RawSpan:
    if "span_id" in span:
        span = {_CAMEL_CASE.get(key, key): value for key, value in span.items()}
    tags, kind = _otlp_attributes(span), kind_of(span.get("kind"))
    start = _nanoseconds(span["startTimeUnixNano"])
    trace_id = required(canonical_id(span["traceId"]), "traceId")
    failed = has_failed(tags, kind, (span.get("status") or {}).get("code"))
    peer, (parent, awaited) = peer_of(tags, kind), _otlp_parent(span, trace_id)
    if not awaited and kind not in OUTBOUND_KINDS:
        kind = SpanKind.CONSUMER
    return RawSpan(
        trace_id,
        required(canonical_id(span["spanId"]), "spanId"),
        parent,
        service,
        name_of(span.get("name")),
        _checked_start(start / 10**9),
        (_nanoseconds(span.get("endTimeUnixNano") or 0) - start) / 10**9,
        failed,
        kind,
        peer,
        _namespace_of(resource, tags),
        attributes_of(kind, tags, resource),
    )


def _otlp_parent(span: Any, trace_id: str) -> tuple[str, bool]:
    """Return the parent's id, and whether it waits. Jaeger writes FOLLOWS_FROM as a link."""
    parent = canonical_id(span.get("parentSpanId"))
    for link in span.get("links") or ():
        if canonical_id(link.get("traceId")) == trace_id:
            linked = canonical_id(link.get("spanId"))
            reference = _otlp_attributes(link).get("opentracing.ref_type")
            if not parent or (linked == parent and reference == "follows_from"):
                return linked, reference == "child_of"
    return parent, True


def _nanoseconds(value: Any) -> int:
    try:
        return int(value)
    except ValueError:
        return int(float(value))


def _otlp_attributes(owner: Any) -> _Tags:
    """Flatten the attributes. Each value is an object with one field, named for its type."""
    return {
        attribute.get("key"): value
        for attribute in owner.get("attributes") or ()
        for value in (attribute.get("value") or {}).values()
    }


def assemble(spans: Sequence[RawSpan], query: str) -> Trace:
    """Link one trace's spans into a `Trace`, repairing duplicates, cycles and bad durations."""
    kept = sorted(trim_spans(spans), key=attrgetter("start"))
    parents = _parent_positions(kept)
    _break_cycles(parents)
    time = kept[0].start
    built = tuple(
        TraceSpan(
            span.service, span.operation, parent, round(span.start - time, 6), round(seconds, 6),
            span.failed, span.kind, span.peer,
        )
        for span, parent, seconds in zip(kept, parents, _durations(kept, parents), strict=True)
    )  # fmt: skip
    namespaces = {span.service: span.namespace for span in kept if span.namespace}
    attributes: dict[str, dict[str, str]] = {}
    for span in (span for span in reversed(kept) if span.attributes):
        attributes.setdefault(span.service, {}).update(span.attributes)
    return Trace.model_construct(
        time=time, query=query, id=kept[0].trace, spans=built, namespaces=namespaces,
        attributes=attributes,
    )  # fmt: skip


def trim_spans(spans: Sequence[RawSpan]) -> list[RawSpan]:
    """Drop duplicates. Of too many spans, keep the failed and the longest, and so the parents."""
    distinct = {(span.id, span.service, span.kind): span for span in spans}.values()
    if len(distinct) <= MAX_SPANS_PER_TRACE:
        return list(distinct)
    failed = nlargest(
        MAX_SPANS_PER_TRACE // 2, (span for span in distinct if span.failed), key=valid_seconds
    )
    chosen = set(failed)
    others = (span for span in distinct if span not in chosen)
    return failed + nlargest(MAX_SPANS_PER_TRACE - len(failed), others, key=valid_seconds)


def valid_seconds(span: RawSpan) -> float:
    """Return the span's duration, or 0 if that is impossible."""
    return span.seconds if 0 <= span.seconds < _MAX_SPAN_SECONDS else 0.0


def limit_traces(traces: Sequence[Trace], source: str, context: Context) -> list[Trace]:
    """Keep no more spans than can be analysed and recorded, and return the traces oldest first."""
    kept, room = [], MAX_SPANS_PER_READ
    # Reversing the id makes this order independent of the one that chose the sample.
    for trace in sorted(traces, key=lambda trace: stable_random(trace.id[::-1])):
        if (room := room - len(trace.spans)) < 0:
            context.note_gap(f"The traces of {source} are large, so fewer were sampled.")
            break
        kept.append(trace)
    if cut := sum(len(trace.spans) == MAX_SPANS_PER_TRACE for trace in kept):
        context.note_gap(
            f"In {counted(cut, 'trace')} of {source}, only the {MAX_SPANS_PER_TRACE:,} longest "
            "or failed spans were read."
        )
    return sorted(kept, key=attrgetter("time", "id"))


def _parent_positions(spans: Sequence[RawSpan]) -> list[int]:
    """Find each span's parent. In Zipkin's model, both sides of a call share an id and a parent."""
    holders: dict[str, list[int]] = {}
    for position, span in enumerate(spans):
        holders.setdefault(span.id, []).append(position)
    for sharing in holders.values():
        if len(sharing) > 1:  # the caller first
            sharing.sort(
                key=lambda n: (spans[n].kind not in OUTBOUND_KINDS, -valid_seconds(spans[n]))
            )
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


def _break_cycles(parents: list[int]) -> None:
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
    """Return the spans' durations. An impossible one lasts until the span's last child ends."""
    seconds = list(map(valid_seconds, spans))
    for position in reversed(range(len(spans))):
        parent = parents[position]
        if parent >= 0 and not 0 <= spans[parent].seconds < _MAX_SPAN_SECONDS:
            until = spans[position].start + seconds[position] - spans[parent].start
            seconds[parent] = max(seconds[parent], min(until, _MAX_SPAN_SECONDS))
    return seconds


def canonical_id(value: object) -> str:
    """Spell an id as Jaeger does, in 16 or 32 hex digits. Return "" for a missing or zero id."""
    text = str(value) if isinstance(value, (str, int)) else ""
    if not _HEX.fullmatch(text):
        if not _BASE64.fullmatch(text):
            return text
        text = b64decode(text + "==", altchars=b"-_").hex()
    digits = text.lstrip("0").lower()
    return digits and digits.zfill(16 if len(digits) <= 16 else 32)


def is_hex(text: str) -> bool:
    return bool(_HEX.fullmatch(text))


def stable_random(text: str) -> float:
    """Hash `text` to a number from 0 to 1 that looks random but is the same in every run."""
    # The multiplication scatters ids that count up, which a checksum alone leaves in a pattern.
    return crc32(text.encode(errors="replace")) * 0x9E3779B1 % 2**32 / 2**32


def _describe_problem(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"a span has no {one_line(str(error.args[0]), 40)}"
    return one_line(str(error), 100) if isinstance(error, ValueError) else "this is not a span"


def name_of(value: object) -> str:
    """Return `value` as a short string, interned because many spans share few names."""
    if isinstance(value, str):
        return intern(normalize("NFC", value[:_MAX_NAME_LENGTH]))
    return str(value).removesuffix(".0") if isinstance(value, (int, float)) else ""


def required(value: str, field: str) -> str:
    if not value:
        raise ValueError(f"a span has no {field}")
    return value


def _checked_start(seconds: float) -> float:
    if not _MIN_TIMESTAMP <= seconds < _MAX_TIMESTAMP:
        raise ValueError("a span's start is not a date and time")
    return seconds


def kind_of(value: object) -> SpanKind:
    """Parse a span kind from its name in any case, or from OTLP's name or number."""
    name = name_of(value).strip().lower().removeprefix("span_kind_")
    return _KINDS.get(name, SpanKind.UNKNOWN)


def _is_error_status(status: object) -> bool:
    """Return whether an OpenTelemetry status code, by name or number, means an error."""
    return name_of(status).upper() in ("2", "ERROR", "STATUS_CODE_ERROR")


def has_failed(tags: _Tags, kind: SpanKind, status: object = None) -> bool:
    code = _first_tag(tags, _HTTP_STATUS_TAGS)
    if code.startswith("4") and kind is SpanKind.SERVER:  # the caller's mistake
        return False
    # Zipkin's error tag holds a message, which may be empty.
    flagged = "error" in tags and name_of(tags["error"]).lower() not in ("false", "0")
    status = status or tags.get("otel.status_code")
    return flagged or code.startswith("5") or _is_error_status(status)


def peer_of(tags: _Tags, kind: SpanKind) -> str:
    """Return what the span calls. A name is preferred, as addresses change from pod to pod."""
    if kind in ENTRY_KINDS or not tags:
        return ""
    if named := _first_tag(tags, ("peer.service", "service.peer.name")):
        return named
    system, database = _first_tag(tags, _SYSTEM_TAGS), _first_tag(tags, _DATABASE_TAGS)
    if system or database:
        return name_of("/".join(filter(None, (system, database))))
    return _first_tag(tags, _HOST_TAGS) if kind in OUTBOUND_KINDS else ""


def attributes_of(kind: SpanKind, *tag_sets: _Tags) -> tuple[tuple[str, str], ...]:
    """Return the short attributes that a breakdown can use. A call's describe its callee."""
    if kind in OUTBOUND_KINDS:
        return ()
    pairs = (
        (key, text)
        for tags in tag_sets
        for key, value in tags.items()
        if isinstance(key, str) and _is_kept(key)
        if 0 < len(text := name_of(value)) <= _MAX_ATTRIBUTE_LENGTH
    )
    return tuple(islice(pairs, _MAX_ATTRIBUTES))


@lru_cache(maxsize=1024)
def _is_kept(key: str) -> bool:
    return len(key) <= _MAX_ATTRIBUTE_LENGTH and not _UNKEPT_ATTRIBUTE.search(key)


def _namespace_of(*tag_sets: _Tags) -> str:
    for tags in tag_sets:
        if "k8s.namespace.name" in tags:
            return name_of(tags["k8s.namespace.name"])
    return ""


def _first_tag(tags: _Tags, keys: tuple[str, ...]) -> str:
    for key in keys:
        if value := tags.get(key):
            return name_of(value)
    return ""
