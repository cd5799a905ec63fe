"""Breaks a trace into the requests that each service served, and finds where time went."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from opsagent_traces.model import MISSING, SpanKind, Trace, TraceSpan

_ENTRIES = (SpanKind.SERVER, SpanKind.CONSUMER)
_OUTBOUND = (SpanKind.CLIENT, SpanKind.PRODUCER)
# How OpenTelemetry names database and HTTP client spans, for formats that give no kind.
_CLIENT_NAME = re.compile(r"(SELECT|INSERT|UPDATE|DELETE|(HTTP )?(GET|POST|PUT|PATCH|DELETE))\b")
_ID_IN_PATH = re.compile(r"(?<=/)(\d+|(?=[^/]*\d)[0-9a-fA-F-]{16,})(?=[/?]|$)")
# Some tracers round durations to this.
_ROUNDING_SECONDS = 0.001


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


Interval = tuple[float, float]


class Hop(NamedTuple):
    """A call to a service that has spans."""

    callee: str
    operation: str
    gap: float | None  # the caller's span less the callee's; None where they do not pair up
    failed: bool
    answered: bool = True  # false where the callee has no span for it
    given_up: bool = False  # it failed for the caller alone, as on a timeout


class PeerCall(NamedTuple):
    """A call to something that has none, such as a database."""

    peer: str  # empty where the span does not name it
    operation: str
    seconds: float
    failed: bool


@dataclass(slots=True)
class Visit:
    trace: Trace
    service: str
    operation: str
    seconds: float
    failed: bool | None
    own: float | None = None  # None where it cannot be told
    whole: bool = True  # false where some of its spans may be lost
    hops: list[Hop] = field(default_factory=list)
    peer_calls: list[PeerCall] = field(default_factory=list)

    @property
    def began_failing(self) -> bool:
        return bool(self.failed) and not any(hop.failed for hop in self.hops)


def visits_in(traces: Sequence[Trace]) -> list[Visit]:
    clients = Clients(traces)
    return [visit for trace in traces for visit in _VisitTree(trace, clients).visits()]


@lru_cache(maxsize=4096)
def _without_ids(operation: str) -> str:
    return _ID_IN_PATH.sub("{id}", operation)


class _VisitTree:
    def __init__(self, trace: Trace, clients: Clients) -> None:
        self._trace, self._spans, self._clients = trace, trace.spans, clients
        self._inner: list[list[int]] = [[] for _ in trace.spans]
        self._remote: list[list[TraceSpan]] = [[] for _ in trace.spans]
        self._entries: list[int] = []
        self._orphans = [n for n, span in enumerate(trace.spans) if span.parent == MISSING]
        for n, span in enumerate(trace.spans):
            if span.parent < 0:
                self._entries.append(n)
            elif span.kind in _ENTRIES or trace.spans[span.parent].service != span.service:
                self._entries.append(n)
                self._remote[span.parent].append(span)
            else:
                self._inner[span.parent].append(n)

    def visits(self) -> Iterable[Visit]:
        return map(self._visit, self._entries)

    def _visit(self, entry: int) -> Visit:
        top = self._spans[entry]
        visit = Visit(
            self._trace, top.service, _without_ids(top.operation), top.seconds, top.failed
        )
        waits: list[Interval | None] = []
        waiting = [entry]
        while waiting:
            n = waiting.pop()
            waiting += self._inner[n]
            waits += self._calls(n, n == entry, visit)
        visit.whole = not (self._orphans and self._may_have_lost_spans(entry))
        if visit.whole and top.kind not in _OUTBOUND and None not in waits:
            covered = _covered(filter(None, waits), top.offset, top.offset + top.seconds)
            visit.own = max(0.0, top.seconds - covered)
        return visit

    def _calls(self, n: int, is_entry: bool, visit: Visit) -> list[Interval | None]:
        """Notes the calls of one span, and gives the time that it waited for them."""
        span, callees = self._spans[n], self._remote[n]
        whole_span = (span.offset, span.offset + span.seconds)
        if not callees:
            if self._inner[n] or not self._is_outbound(span, is_entry):
                return []
            operation, failed = _without_ids(span.operation), bool(span.failed)
            if callee := self._clients.callee_of(span):
                visit.hops.append(Hop(callee, operation, None, failed, answered=False))
            else:
                visit.peer_calls.append(PeerCall(span.peer, operation, span.seconds, failed))
            return [whole_span]
        alone = len(callees) == 1 and not self._inner[n]
        is_client = span.kind in _OUTBOUND or (alone and not span.kind and not is_entry)
        awaited = [one for one in callees if one.kind is not SpanKind.CONSUMER]
        if span.kind is SpanKind.PRODUCER:
            awaited = []
        gap = _gap(span, awaited[0]) if is_client and alone and awaited else None
        for one in callees:
            failed = bool(one.failed and awaited)
            given_up = bool(is_client and span.failed and not failed)
            operation = _without_ids(one.operation)
            visit.hops.append(Hop(one.service, operation, gap, failed, given_up=given_up))
        return [whole_span] if is_client else _placed(awaited, span)

    def _is_outbound(self, span: TraceSpan, is_entry: bool) -> bool:
        if span.kind or is_entry:
            return span.kind in _OUTBOUND
        known = self._clients.calls_out(span)
        return bool(known or span.peer or _CLIENT_NAME.match(span.operation))

    def _may_have_lost_spans(self, entry: int) -> bool:
        """Whether it is a fragment, or is long enough to have been waiting for one."""
        top = self._spans[entry]
        if top.parent == MISSING and top.kind is SpanKind.INTERNAL:
            return True
        while self._spans[entry].parent >= 0:
            entry = self._spans[entry].parent
        return any(n != entry and self._spans[n].seconds <= top.seconds for n in self._orphans)


def _gap(client: TraceSpan, server: TraceSpan) -> float | None:
    """A callee that outlasts the call was not waited for."""
    gap = client.seconds - server.seconds
    return max(0.0, gap) if gap >= -_ROUNDING_SECONDS else None


def _placed(callees: list[TraceSpan], parent: TraceSpan) -> list[Interval | None]:
    """With no client spans, each callee's spans are moved as one until they lie in the parent."""
    waits: list[Interval | None] = []
    for service in {one.service for one in callees}:
        spans = [one for one in callees if one.service == service]
        first = min(one.offset for one in spans)
        room = parent.seconds - (max(one.offset + one.seconds for one in spans) - first)
        if room < -_ROUNDING_SECONDS:
            return [None]  # given up on, or never waited for: the spans do not say which
        skew = first - min(max(first, parent.offset), parent.offset + room)
        waits += [(one.offset - skew, one.offset - skew + one.seconds) for one in spans]
    return waits


def _covered(waits: Iterable[Interval], start: float, end: float) -> float:
    total, reached = 0.0, start
    for first, last in sorted(waits):
        if (stop := min(last, end)) > (begin := max(first, reached)):
            total, reached = total + stop - begin, stop
    return total
