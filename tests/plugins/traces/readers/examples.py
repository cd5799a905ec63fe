"""Spans, and how each format writes them."""

from base64 import b64encode
from datetime import UTC
from hashlib import md5

from opsagent.plugin import Context, DataFile, ServerSettings, Setup, Span
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import Input
from opsagent.util.concurrency import Deadline
from opsagent_traces import feeds
from opsagent_traces.feeds import COLUMNS
from opsagent_traces.formats import RawSpan
from opsagent_traces.model import SpanKind

START = 1_700_000_000
HOUR = Span(START, START + 3600)
_KIND_NUMBERS = {"": 0, "internal": 1, "server": 2, "client": 3, "producer": 4, "consumer": 5}


def context(seconds=60):
    return Context("test", Deadline(seconds))


def gaps(read_context):
    return "\n".join(gap.text for gap in read_context.gaps)


def data_file(path, text):
    path.write_text(text)
    return DataFile(Input(path), Dates(UTC, START))


def live(table, url, **settings):
    return feeds.live_feeds(Setup(tables={table: ServerSettings(url=url, **settings)}))


def request(time, caller="web", callee="api", seconds=0.5, failed=False):
    """Return the spans of one request. The callee's failure does not reach the caller."""
    trace = md5(f"{time}{caller}{callee}".encode()).hexdigest()
    a, b, c = (f"{n}{trace[:15]}" for n in "abc")
    return [
        RawSpan(trace, a, "", caller, "GET /", time, seconds, False, SpanKind.SERVER),
        RawSpan(trace, b, a, caller, "call", time + 0.125, 0.25, False, SpanKind.CLIENT, "api"),
        RawSpan(trace, c, b, callee, "work", time + 0.25, 0.0625, failed, SpanKind.SERVER),
    ]


def traffic():
    """An hour: a request every 4 s, a minute of failures, a few slow ones, and a rare job."""
    spans = []
    for n in range(900):
        slow, failed = n % 100 == 50, 300 <= n < 315
        spans += request(START + 4 * n + 1, seconds=3 if slow else 0.5, failed=failed)
    return spans + request(START + 1000, "web", "rare") + request(START + 2000, "cron", "api")


def by_trace(spans):
    traces = {}
    for span in spans:
        traces.setdefault(span.trace, []).append(span)
    return traces


def as_csv(spans):
    rows = [(*COLUMNS, "error", "kind", "peer"), *(span[:10] for span in spans)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def _tags(span):
    tags = {"span.kind": span.kind, "peer.service": span.peer, "error": span.failed}
    return {key: value for key, value in tags.items() if value}


def as_jaeger(spans):
    return {"data": [_jaeger_trace(*item) for item in by_trace(spans).items()], "errors": None}


def _jaeger_trace(trace, spans):
    def written(span):
        parent = {"refType": "CHILD_OF", "traceID": trace, "spanID": span.parent}
        return {
            "traceID": trace,
            "spanID": span.id,
            "operationName": span.operation,
            "references": [parent] if span.parent else [],
            "startTime": round(span.start * 1e6),
            "duration": round(span.seconds * 1e6),
            "tags": [{"key": key, "value": value} for key, value in _tags(span).items()],
            "processID": f"p-{span.service}",
        }

    processes = {f"p-{span.service}": {"serviceName": span.service} for span in spans}
    return {"traceID": trace, "spans": list(map(written, spans)), "processes": processes}


def attributes(values):
    return [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]


def as_otlp(spans, *, tempo=False, scopes="scopeSpans"):
    """Tempo writes protobuf's own JSON, with ids in base64 and enums by name."""

    def spelled(digits):
        return b64encode(bytes.fromhex(digits)).decode() if tempo else digits

    def written(span):
        start = round(span.start * 1e6) * 1000
        return {
            "traceId": spelled(span.trace),
            "spanId": spelled(span.id),
            "parentSpanId": spelled(span.parent),
            "name": span.operation,
            "kind": f"SPAN_KIND_{span.kind.upper()}" if tempo else _KIND_NUMBERS[span.kind],
            "startTimeUnixNano": str(start),
            "endTimeUnixNano": str(start + round(span.seconds * 1e9)),
            "attributes": attributes({"peer.service": span.peer} if span.peer else {}),
            "status": {"code": "STATUS_CODE_ERROR" if tempo else 2} if span.failed else {},
        }

    def placed(namespace):
        return {"k8s.namespace.name": namespace} if namespace else {}

    resources = [
        {
            "resource": {"attributes": attributes({"service.name": service} | placed(namespace))},
            scopes: [{"spans": [written(span) for span in spans if span.service == service]}],
        }
        for service, namespace in {span.service: span.namespace for span in spans}.items()
    ]
    return {"batches" if tempo else "resourceSpans": resources}


def as_zipkin(spans):
    return [
        {
            "traceId": span.trace,
            "id": span.id,
            "name": span.operation,
            "kind": span.kind.upper(),
            "timestamp": round(span.start * 1e6),
            "duration": round(span.seconds * 1e6),
            "localEndpoint": {"serviceName": span.service},
            "tags": {k: str(v).lower() for k, v in _tags(span).items() if k != "span.kind"},
        }
        | ({"parentId": span.parent} if span.parent else {})
        for span in spans
    ]
