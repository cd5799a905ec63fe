"""Generates the simulated shop's traces on demand."""

import math
from collections.abc import Sequence

import numpy as np

from opsagent.plugin import Context, Feed, Simulation, Span, Wanted
from opsagent_traces.model import ROOT, SpanKind, Trace, TraceSpan
from opsagent_traces.shifts import Floats

_SECONDS_PER_TRACE = 15
_JITTER = 0.12
_PLACEHOLDER_SPAN = TraceSpan("", "", ROOT, 0.0, 0.0)
# A filtered read generates this many traces for each one that it may return.
_SEARCH_FACTOR = 25


class DemoFeed(Feed[Trace]):
    """The demo's traces. The first service calls one callee a request; the others call all."""

    name = "the demo's traces"

    def __init__(self, shop: Simulation) -> None:
        self._shop = shop

    def services(self, span: Span, context: Context) -> set[str]:
        return set(self._shop.routes) if span.overlaps(self._shop.kept) else set()

    def read(self, wanted: Wanted, context: Context) -> Sequence[Trace]:
        ticks = self._ticks(wanted)
        builder = _TraceBuilder(self._shop, ticks)
        traces = [
            trace
            for trace in map(builder.trace, range(len(ticks)))
            if not wanted.services or any(map(trace.involves, wanted.services))
            if not wanted.options or trace.fits(wanted.options)
        ]
        limit = min(len(traces), len(traces) if wanted.limit is None else wanted.limit)
        return [traces[n * len(traces) // limit] for n in range(limit)]

    def _ticks(self, wanted: Wanted) -> Floats:
        """Choose the traces to generate. A tick is a time divided by `_SECONDS_PER_TRACE`."""
        span = wanted.span.within(self._shop.kept)
        first = math.ceil(span.start / _SECONDS_PER_TRACE)
        last = int(span.end // _SECONDS_PER_TRACE)
        if "id" in wanted.options:
            tick = _tick_of(wanted.options["id"])
            return np.array([tick] if first <= tick <= last else [], dtype=float)
        count = last - first + 1
        limit = count if wanted.limit is None else wanted.limit
        limit *= _SEARCH_FACTOR if wanted.services or wanted.options else 1
        if limit >= count:
            return np.arange(first, last + 1, dtype=float)
        # Pick at random within each stride. A fixed offset could hit the same callee every time.
        bounds = first + np.arange(limit + 1) * count // max(limit, 1)
        draws = self._shop.uniform("trace/sample", bounds[:-1].astype(float))
        return np.asarray(np.floor(bounds[:-1] + draws * np.diff(bounds)))


def _tick_of(trace_id: str) -> int:
    try:
        return int(trace_id[-8:], 16)
    except ValueError:
        return -1


class _TraceBuilder:
    def __init__(self, shop: Simulation, ticks: Floats) -> None:
        self._routes, self._callees, self._peers = shop.routes, shop.callees, shop.peers
        self._ticks = ticks.astype(int).tolist()
        self._ids = shop.uniform("trace/id", ticks).tolist()
        # By service, for each tick: its own seconds, its network seconds and whether it fails.
        self._behaviour: dict[str, list[tuple[float, float, bool]]] = {}
        self._down: dict[str, list[float]] = {}
        for service in set(self._routes).union(*self._peers.values()):
            self._down[service] = shop.down(service, ticks * _SECONDS_PER_TRACE).tolist()
            usual = shop.conduct(service, ticks * _SECONDS_PER_TRACE)
            own, network, failure = (
                shop.uniform(f"trace/{service}/{what}", ticks)
                for what in ("own", "network", "failure")
            )
            self._behaviour[service] = list(
                zip(
                    (usual.own_seconds * (own / (1 - own)) ** _JITTER).tolist(),
                    (usual.network_seconds * (network / (1 - network)) ** _JITTER).tolist(),
                    (failure < usual.failure_chance).tolist(),
                    strict=True,
                )
            )

    def trace(self, n: int) -> Trace:
        tick, front = self._ticks[n], next(iter(self._routes))
        turn = tick % max(1, len(self._callees[front]))
        callees = self._callees[front][turn : turn + 1]
        route = self._routes[front] + "".join(self._routes[callee] for callee in callees)
        spans: list[TraceSpan] = []
        self._serve(spans, n, front, route, callees, ROOT, 0.0)
        trace_id = f"{int(self._ids[n] * 2**53) * 0x9E3779B97F4A7C15 % 2**96:024x}{tick:08x}"
        time = float(tick * _SECONDS_PER_TRACE)
        return Trace.model_construct(time=time, id=trace_id, spans=tuple(spans), namespaces={})

    def _serve(
        self,
        spans: list[TraceSpan],
        n: int,
        service: str,
        route: str,
        callees: tuple[str, ...],
        parent: int,
        start: float,
    ) -> TraceSpan:
        """Append the spans of one request to `service` in trace `n`, and return its server span."""
        own_seconds, _, failed = self._behaviour[service][n]
        position, now = len(spans), start + own_seconds
        spans.append(_PLACEHOLDER_SPAN)
        for callee in self._peers[service] + callees:
            if failed:
                break
            client, (seconds, network, failed) = len(spans), self._behaviour[callee][n]
            spans.append(_PLACEHOLDER_SPAN)
            if self._down[callee][n]:
                seconds = 0
            elif path := self._routes.get(callee):
                served = self._serve(
                    spans, n, callee, path, self._callees[callee], client, now + network / 2
                )
                seconds, failed = served.seconds, bool(served.failed)
            seconds += network
            spans[client] = TraceSpan(
                service, "GET", position, now, seconds, failed, SpanKind.CLIENT, callee
            )
            now += seconds
        spans[position] = TraceSpan(
            service, f"GET {route}", parent, start, now - start, failed, SpanKind.SERVER
        )
        return spans[position]
