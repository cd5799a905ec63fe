"""Breaks a trace into visits, one for each request that a service served, and times them.

Clocks differ between services, so only durations are compared across services.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opsagent_traces.model import ENTRY_KINDS, MISSING, OUTBOUND_KINDS, SpanKind, Trace, TraceSpan
from opsagent_traces.operations import without_ids

# How OpenTelemetry names database and HTTP client spans, for formats that give no kind.
_CLIENT_NAME = re.compile(r"(SELECT|INSERT|UPDATE|DELETE|(HTTP )?(GET|POST|PUT|PATCH|DELETE))\b")
# Some tracers round durations to this.
_ROUNDING_SECONDS = 0.001

_Interval = tuple[float, float]


class Hop(NamedTuple):
    """A call to a service that has spans."""

    callee: str
    operation: str
    network_seconds: float | None  # the caller's span less the callee's; None if they do not pair
    failed: bool
    answered: bool = True  # false where the callee has no span for it
    given_up: bool = False  # it failed for the caller alone, as on a timeout


class PeerCall(NamedTuple):
    """A call to something that has no spans, such as a database."""

    peer: str  # empty where the span does not name it
    operation: str
    seconds: float
    failed: bool


@dataclass(slots=True)
class Visit:
    """One request that one service served, with the calls that it made."""

    trace: Trace
    service: str
    operation: str
    seconds: float
    failed: bool | None
    own_seconds: float | None = None  # the time not spent waiting for calls; None if unknown
    complete: bool = True  # false where some of its spans may be lost
    hops: list[Hop] = field(default_factory=list)
    peer_calls: list[PeerCall] = field(default_factory=list)

    @property
    def began_failing(self) -> bool:
        return bool(self.failed) and not any(hop.failed for hop in self.hops)


def visits_in(traces: Sequence[Trace]) -> list[Visit]:
    traces = without_ids(traces)
    clients = _ClientIndex(traces)
    return [visit for trace in traces for visit in _VisitTree(trace, clients).visits()]


class _ClientIndex:
    """What the whole sample shows about client spans, for traces that lack the callee's span."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._operations: set[tuple[str, str]] = set()
        self._callees: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for trace in traces:
            for span in trace.spans:
                if span.parent < 0 or (parent := trace.spans[span.parent]).service == span.service:
                    continue
                if not parent.kind:
                    self._operations.add((parent.service, parent.operation))
                queued = parent.kind is SpanKind.PRODUCER or span.kind is SpanKind.CONSUMER
                if parent.peer and not queued:
                    self._callees[parent.service, parent.peer].add(span.service)

    def calls_out(self, span: TraceSpan) -> bool:
        """Return whether a span of this name, with no kind, calls a service in any trace."""
        return (span.service, span.operation) in self._operations

    def callee_of(self, span: TraceSpan) -> str | None:
        """Return the service behind the span's peer, or None if it is unknown or a gateway."""
        callees = self._callees.get((span.service, span.peer), ())
        return min(callees) if len(callees) == 1 else None


class _VisitTree:
    """Indexes one trace's spans by parent, and builds its visits."""

    def __init__(self, trace: Trace, clients: _ClientIndex) -> None:
        self._trace, self._spans, self._clients = trace, trace.spans, clients
        self._local_children: list[list[int]] = [[] for _ in trace.spans]
        self._remote_children: list[list[TraceSpan]] = [[] for _ in trace.spans]
        self._entries: list[int] = []
        self._orphans = [n for n, span in enumerate(trace.spans) if span.parent == MISSING]
        for n, span in enumerate(trace.spans):
            if span.parent < 0:
                self._entries.append(n)
            elif span.kind in ENTRY_KINDS or trace.spans[span.parent].service != span.service:
                self._entries.append(n)
                self._remote_children[span.parent].append(span)
            else:
                self._local_children[span.parent].append(n)

    def visits(self) -> Iterable[Visit]:
        return map(self._visit, self._entries)

    def _visit(self, entry: int) -> Visit:
        top = self._spans[entry]
        visit = Visit(self._trace, top.service, top.operation, top.seconds, top.failed)
        waits: list[_Interval | None] = []
        pending = [entry]
        while pending:
            n = pending.pop()
            pending += self._local_children[n]
            waits += self._add_calls(n, n == entry, visit)
        visit.complete = not (self._orphans and self._may_have_lost_spans(entry))
        if visit.complete and top.kind not in OUTBOUND_KINDS and None not in waits:
            covered = _covered_seconds(filter(None, waits), top.offset, top.offset + top.seconds)
            visit.own_seconds = max(0.0, top.seconds - covered)
        return visit

    def _add_calls(self, n: int, is_entry: bool, visit: Visit) -> list[_Interval | None]:
        """Add span `n`'s calls to `visit`, and return when it waited for them (None: unknown)."""
        span, callees = self._spans[n], self._remote_children[n]
        whole_span = (span.offset, span.offset + span.seconds)
        if not callees:
            if self._local_children[n] or not self._is_outbound(span, is_entry):
                return []
            operation, failed = span.operation, bool(span.failed)
            if callee := self._clients.callee_of(span):
                visit.hops.append(Hop(callee, operation, None, failed, answered=False))
            else:
                visit.peer_calls.append(PeerCall(span.peer, operation, span.seconds, failed))
            return [whole_span]
        alone = len(callees) == 1 and not self._local_children[n]
        is_client = span.kind in OUTBOUND_KINDS or (alone and not span.kind and not is_entry)
        awaited = [child for child in callees if child.kind is not SpanKind.CONSUMER]
        if span.kind is SpanKind.PRODUCER:
            awaited = []
        network = _network_seconds(span, awaited[0]) if is_client and alone and awaited else None
        for child in callees:
            failed = bool(child.failed and awaited)
            given_up = bool(is_client and span.failed and not failed)
            hop = Hop(child.service, child.operation, network, failed, given_up=given_up)
            visit.hops.append(hop)
        return [whole_span] if is_client else _align_to_parent(awaited, span)

    def _is_outbound(self, span: TraceSpan, is_entry: bool) -> bool:
        if span.kind or is_entry:
            return span.kind in OUTBOUND_KINDS
        known = self._clients.calls_out(span)
        return bool(known or span.peer or _CLIENT_NAME.match(span.operation))

    def _may_have_lost_spans(self, entry: int) -> bool:
        """Return whether the visit is a fragment, or is long enough to have waited for one."""
        top = self._spans[entry]
        if top.parent == MISSING and top.kind is SpanKind.INTERNAL:
            return True
        while self._spans[entry].parent >= 0:
            entry = self._spans[entry].parent
        return any(n != entry and self._spans[n].seconds <= top.seconds for n in self._orphans)


def _network_seconds(client: TraceSpan, server: TraceSpan) -> float | None:
    """Return the time outside the callee, or None if it outlasted the call and was not awaited."""
    seconds = client.seconds - server.seconds
    return max(0.0, seconds) if seconds >= -_ROUNDING_SECONDS else None


def _align_to_parent(callees: list[TraceSpan], parent: TraceSpan) -> list[_Interval | None]:
    """Correct clock skew without client spans: shift each callee's spans into the parent."""
    waits: list[_Interval | None] = []
    for service in {span.service for span in callees}:
        spans = [span for span in callees if span.service == service]
        first = min(span.offset for span in spans)
        room = parent.seconds - (max(span.offset + span.seconds for span in spans) - first)
        if room < -_ROUNDING_SECONDS:
            return [None]  # the parent either timed out or never waited
        skew = first - min(max(first, parent.offset), parent.offset + room)
        waits += [(span.offset - skew, span.offset - skew + span.seconds) for span in spans]
    return waits


def _covered_seconds(waits: Iterable[_Interval], start: float, end: float) -> float:
    total, reached = 0.0, start
    for first, last in sorted(waits):
        if (stop := min(last, end)) > (begin := max(first, reached)):
            total, reached = total + stop - begin, stop
    return total
