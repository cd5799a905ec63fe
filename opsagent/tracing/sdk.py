"""All use of OpenTelemetry's SDK. Its provider is private, so a host program keeps its own."""

import secrets
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import (
    Link,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from opsagent.tracing.config import Collector, Export
from opsagent.tracing.spans import Node, RunTrace, describe
from opsagent.version import __version__

# Keeps the largest spans under the 4 MiB that a gRPC receiver takes by default.
_SPANS_A_REQUEST = 100


class _IdGenerator(IdGenerator):
    trace_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1


class _Ended(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class Pipeline:
    """For one thread at a time, but for `abort`."""

    def __init__(self, export: Export) -> None:
        self._export, self._ids, self._ended = export, _IdGenerator(), _Ended()
        provider = TracerProvider(
            resource=_resource(), id_generator=self._ids, shutdown_on_exit=False
        )
        provider.add_span_processor(self._ended)
        self._tracer = provider.get_tracer("opsagent", __version__)
        self._otlp: SpanExporter | None = None
        if collector := export.collector:
            self._otlp = _over_grpc(collector) if collector.grpc else _over_http(collector)

    def spans_of(self, trace: RunTrace) -> list[ReadableSpan]:
        """Empty where the sampler leaves it out."""
        self._ids.trace_id, self._ended.spans = int(trace.id, 16), []
        links = []
        if link := trace.link:
            flags = TraceFlags(link.flags)
            links.append(Link(SpanContext(link.trace_id, link.span_id, link.is_remote, flags)))
        self._replay(trace.root, trace, Context(), links)
        return self._ended.spans

    def export(self, spans: Sequence[ReadableSpan]) -> bool:
        """Stops at the first request that fails."""
        if self._export.console:
            ConsoleSpanExporter(out=sys.stderr).export(spans)
        return not self._otlp or all(
            self._otlp.export(spans[first : first + _SPANS_A_REQUEST]) is SpanExportResult.SUCCESS
            for first in range(0, len(spans), _SPANS_A_REQUEST)
        )

    def abort(self) -> None:
        if self._otlp:
            self._otlp.shutdown()

    def _replay(self, node: Node, trace: RunTrace, parent: Context, links: Sequence[Link]) -> None:
        name, is_client, attributes, error = describe(node, trace, self._export.with_content)
        kind = SpanKind.CLIENT if is_client else SpanKind.INTERNAL
        span = self._tracer.start_span(name, parent, kind, attributes, links, node.start)
        if error is not None:
            span.set_status(StatusCode.ERROR, error)
        for child in node.children if span.is_recording() else ():
            self._replay(child, trace, set_span_in_context(span, parent), ())
        span.end(node.end)


def _resource() -> Resource:
    """What is given to `create` would beat the variables."""
    ours = Resource({"service.name": "opsagent", "service.version": __version__})
    return Resource.create(ours.merge(OTELResourceDetector().detect()).attributes)


def _over_grpc(collector: Collector) -> SpanExporter:
    """Left to itself, the SDK ignores a client's certificate unless an authority is named too."""
    from grpc import ssl_channel_credentials  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    pems = [Path(file).read_bytes() if file else None for file in collector.tls]
    credentials = ssl_channel_credentials(*pems) if any(pems) else None
    return OTLPSpanExporter(collector.endpoint, credentials=credentials, timeout=collector.seconds)


def _over_http(collector: Collector) -> SpanExporter:
    import requests
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    session = None
    if authority := collector.tls.authority:
        # The SDK sets it on the session, where REQUESTS_CA_BUNDLE would beat it.
        session = requests.Session()
        session.request = partial(session.request, verify=authority)  # type: ignore[method-assign]
    return OTLPSpanExporter(collector.endpoint, timeout=collector.seconds, session=session)
