"""Receives OTLP over HTTP and gRPC on loopback, decoded with the protocol's own classes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from opsagent.app.tracing import flush_traces
from tests.support.stand_ins import serving


def _plain(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


@dataclass
class Span:
    raw: object
    resource: dict
    children: list = field(default_factory=list)

    @property
    def name(self):
        return self.raw.name

    @property
    def trace_id(self):
        return self.raw.trace_id.hex()

    @property
    def attributes(self):
        return _plain(self.raw.attributes)

    @property
    def error(self):
        failed = self.raw.status.code == Status.STATUS_CODE_ERROR
        assert failed == ("error.type" in self.attributes)
        return self.attributes.get("error.type")

    @property
    def names(self):
        return [child.name for child in self.children]

    def walk(self):
        return [self, *(span for child in self.children for span in child.walk())]

    def all(self, start):
        return [span for span in self.walk() if span.name.startswith(start)]

    def one(self, start):
        (found,) = self.all(start)
        return found


class Receiver:
    def __init__(self):
        self.requests, self.headers, self.paths = [], [], []

    def over_http(self, http):
        body = http.rfile.read(int(http.headers["Content-Length"]))
        self.requests.append(messages.ExportTraceServiceRequest.FromString(body))
        self.headers.append({name.lower(): value for name, value in http.headers.items()})
        self.paths.append(http.path)
        http.answer(200, "", **{"Content-Type": "application/x-protobuf"})

    def over_grpc(self, request, context):
        self.requests.append(request)
        self.headers.append(dict(context.invocation_metadata()))
        return messages.ExportTraceServiceResponse()

    @property
    def sent(self):
        flush_traces()
        return b"".join(request.SerializeToString() for request in self.requests)

    def traces(self):
        """Return the root spans, after checking that every other span lies within its parent."""
        flush_traces()
        spans = [
            Span(raw, _plain(batch.resource.attributes))
            for request in self.requests
            for batch in request.resource_spans
            for scope in batch.scope_spans
            for raw in scope.spans
        ]
        by_id = {(span.trace_id, span.raw.span_id): span for span in spans}
        assert len(by_id) == len(spans)
        spans.sort(key=lambda span: span.raw.start_time_unix_nano)
        for span in (one for one in spans if one.raw.parent_span_id):
            parent = by_id[span.trace_id, span.raw.parent_span_id]
            parent.children.append(span)
            inner, outer = span.raw, parent.raw
            assert outer.start_time_unix_nano <= inner.start_time_unix_nano
            assert (
                inner.start_time_unix_nano <= inner.end_time_unix_nano <= outer.end_time_unix_nano
            )
        return [span for span in spans if not span.raw.parent_span_id]

    def trace(self):
        (root,) = self.traces()
        return root


@contextmanager
def serving_grpc(export):
    servicer = type("Servicer", (), {"Export": staticmethod(export)})()
    server = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@contextmanager
def receiving(monkeypatch, protocol="http/protobuf"):
    """Points this process, and those that it starts, at a new receiver."""
    receiver = Receiver()
    grpc_wanted = protocol == "grpc"
    with serving_grpc(receiver.over_grpc) if grpc_wanted else serving(receiver.over_http) as url:
        receiver.url = url
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        if grpc_wanted:
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        try:
            yield receiver
        finally:
            flush_traces()
