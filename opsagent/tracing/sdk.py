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

from opsagent.tracing.config import Collector, ExportConfig
from opsagent.tracing.spans import RunTrace, SpanNode, describe_span
from opsagent.version import __version__

# Keeps the largest spans under the 4 MiB that a gRPC receiver takes by default.
_MAX_SPANS_PER_REQUEST = 100


class _IdGenerator(IdGenerator):
    trace_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1


class _EndedSpans(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class Pipeline:
    """Converts traces to SDK spans and exports them. Only `abort` is thread-safe."""

    def __init__(self, export: ExportConfig) -> None:
        self._export, self._ids, self._ended = export, _IdGenerator(), _EndedSpans()
        provider = TracerProvider(
            resource=_resource(), id_generator=self._ids, shutdown_on_exit=False
        )
        provider.add_span_processor(self._ended)
        self._tracer = provider.get_tracer("opsagent", __version__)
        self._otlp: SpanExporter | None = None
        if collector := export.collector:
            self._otlp = _grpc_exporter(collector) if collector.grpc else _http_exporter(collector)

    def spans_of(self, trace: RunTrace) -> list[ReadableSpan]:
        """Return the trace's spans, or none if the sampler drops it."""
        self._ids.trace_id, self._ended.spans = int(trace.id, 16), []
        links = []
        if link := trace.link:
            flags = TraceFlags(link.flags)
            links.append(Link(SpanContext(link.trace_id, link.span_id, link.is_remote, flags)))
        self._replay(trace.root, trace, Context(), links)
        return self._ended.spans

    def export(self, spans: Sequence[ReadableSpan]) -> bool:
        """Send the spans, and return whether all were accepted. Stops at the first failure."""
        if self._export.console:
            ConsoleSpanExporter(out=sys.stderr).export(spans)
        return not self._otlp or all(
            self._otlp.export(spans[first : first + _MAX_SPANS_PER_REQUEST])
            is SpanExportResult.SUCCESS
            for first in range(0, len(spans), _MAX_SPANS_PER_REQUEST)
        )

    def abort(self) -> None:
        if self._otlp:
            self._otlp.shutdown()

    def _replay(
        self, node: SpanNode, trace: RunTrace, parent: Context, links: Sequence[Link]
    ) -> None:
        name, is_client, attributes, error = describe_span(node, trace, self._export.with_content)
        kind = SpanKind.CLIENT if is_client else SpanKind.INTERNAL
        span = self._tracer.start_span(name, parent, kind, attributes, links, node.start)
        if error is not None:
            span.set_status(StatusCode.ERROR, error)
        for child in node.children if span.is_recording() else ():
            self._replay(child, trace, set_span_in_context(span, parent), ())
        span.end(node.end)


def _resource() -> Resource:
    """Describe the service. The variables are merged in, or our defaults would override them."""
    defaults = Resource({"service.name": "opsagent", "service.version": __version__})
    return Resource.create(defaults.merge(OTELResourceDetector().detect()).attributes)


def _grpc_exporter(collector: Collector) -> SpanExporter:
    """Build credentials here: the SDK ignores a client certificate unless a CA is also set."""
    from grpc import ssl_channel_credentials  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    pems = [Path(file).read_bytes() if file else None for file in collector.tls]
    credentials = ssl_channel_credentials(*pems) if any(pems) else None
    return OTLPSpanExporter(collector.endpoint, credentials=credentials, timeout=collector.seconds)


def _http_exporter(collector: Collector) -> SpanExporter:
    import requests
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    session = None
    if authority := collector.tls.authority:
        # The SDK sets it on the session, where REQUESTS_CA_BUNDLE would override it.
        session = requests.Session()
        session.request = partial(session.request, verify=authority)  # type: ignore[method-assign]
    return OTLPSpanExporter(collector.endpoint, timeout=collector.seconds, session=session)
