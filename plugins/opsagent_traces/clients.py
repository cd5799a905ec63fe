"""What a whole sample tells about client spans, for the traces that lack the callee's span."""

from collections import defaultdict
from collections.abc import Sequence

from opsagent_traces.trace import SpanKind, Trace, TraceSpan


class Clients:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self._operations: set[tuple[str, str]] = set()
        self._callees: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for trace in traces:
            for span in trace.spans:
                if span.parent < 0 or (above := trace.spans[span.parent]).service == span.service:
                    continue
                if not above.kind:
                    self._operations.add((above.service, above.operation))
                queued = above.kind is SpanKind.PRODUCER or span.kind is SpanKind.CONSUMER
                if above.peer and not queued:
                    self._callees[above.service, above.peer].add(span.service)

    def calls_out(self, span: TraceSpan) -> bool:
        """For a span with no kind: whether one of its name calls a service in another trace."""
        return (span.service, span.operation) in self._operations

    def callee_of(self, span: TraceSpan) -> str | None:
        """The service that answers at its peer's address. None for a gateway to several."""
        callees = self._callees.get((span.service, span.peer), ())
        return min(callees) if len(callees) == 1 else None
