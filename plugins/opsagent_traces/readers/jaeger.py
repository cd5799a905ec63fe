"""Jaeger's query service, through the HTTP API that its UI uses. A search must name a service."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from opsagent.plugin import Context, Span, attempt
from opsagent_traces.readers.assembly import assemble
from opsagent_traces.readers.errand import FetchSession
from opsagent_traces.readers.ids import lot
from opsagent_traces.readers.jaeger_json import read_trace
from opsagent_traces.readers.sampling import MAX_SEARCHES, Hit, SearchResult, TraceSearch
from opsagent_traces.readers.server import ServerFeed, services_in
from opsagent_traces.trace import ROOT, Trace

_ITS_OWN = {"jaeger", "jaeger-all-in-one", "jaeger-query", "jaeger-collector", "jaeger-ingester"}
_MAX_TARGETS = MAX_SEARCHES // 3  # which leaves each three slices
_ROUNDS, _PROBES_A_ROUND, _TRACES_A_PROBE = 4, 4, 3
_SHARE_FOR_DEPENDENCIES = 0.15  # of the time left


class JaegerFeed(ServerFeed):
    def services(self, span: Span, context: Context) -> set[str]:
        """Jaeger lists all that it has stored, whatever the span."""
        answer = self._api.get("/api/services", {}, context)
        with self._api.reading():
            return {name for name in _data(answer) if name.strip()} - _ITS_OWN

    def _targets(
        self, whole: TraceSearch, errand: FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        names = sorted(self.services(whole.span, errand.context), key=lot)
        if whole.services:
            names = [name for name in dict.fromkeys(whole.services) if name in names]
        elif len(names) > _PROBES_A_ROUND:
            names = self._likeliest_first(names, whole.span, errand.context)
        if whole.options:
            chosen = self._having_matches(names, whole, errand)
        elif whole.services:
            chosen = names[:_MAX_TARGETS]
        else:
            chosen, names = self._entry_points(names, whole, errand)
        return [(name,) for name in chosen], names

    def _likeliest_first(self, names: list[str], span: Span, context: Context) -> list[str]:
        """Those that nothing calls, then the busy. Many installations store no dependencies."""

        def links(own: Context) -> list[tuple[str, str, int]]:
            params = {"endTs": round(span.end * 1e3), "lookback": round(span.seconds * 1e3)}
            answer = self._api.get("/api/dependencies", params, own)
            with self._api.reading():
                return [
                    (str(link["parent"]), str(link["child"]), int(link["callCount"]))
                    for link in _data(answer)
                ]

        with context.sooner(_SHARE_FOR_DEPENDENCIES) as hurried:
            hurried.gaps = []  # nothing is lost without them
            found = attempt("read dependencies", links, hurried) or []
        calls: Counter[str] = Counter()
        for parent, child, count in found:
            calls.update({parent: count, child: count})
        called = {child for parent, child, _ in found if parent != child}
        return sorted(names, key=lambda name: (name in called or not calls[name], -calls[name]))

    def _entry_points(
        self, names: list[str], whole: TraceSearch, errand: FetchSession
    ) -> tuple[list[str], list[str]]:
        """Where a few traces of services not yet seen begin; and the services that are not idle."""
        roots: Counter[str] = Counter()
        covered: set[str] = set()
        idle: set[str] = set()
        for _ in range(_ROUNDS):
            waiting = [name for name in names if name not in covered][:_PROBES_A_ROUND]
            covered.update(waiting)
            for name, found in self._probe(waiting, whole, errand).items():
                traces = self._fetch(found.hits, errand)
                covered |= services_in(traces)
                roots.update(root if (root := _root(t)) in names else name for t in traces)
                if not traces:
                    idle.add(name)
        busiest = [name for name, _ in roots.most_common(_MAX_TARGETS)]
        return busiest, [name for name in names if name not in idle]

    def _having_matches(
        self, names: list[str], whole: TraceSearch, errand: FetchSession
    ) -> list[str]:
        """A condition holds for the spans of the service searched, so entry points will not do."""
        probed = self._probe(names[:MAX_SEARCHES], whole, errand)
        what = "failures" if "failed" in whole.options else "slow spans"
        self._note_unsampled(names[MAX_SEARCHES:], errand, what)
        return [name for name, found in probed.items() if found.hits or found.full]

    def _probe(
        self, names: list[str], whole: TraceSearch, errand: FetchSession
    ) -> dict[str, SearchResult]:
        probes = [whole._replace(services=(name,), limit=_TRACES_A_PROBE) for name in names]
        return {probe.services[0]: found for probe, found in self._search_all(probes, errand)}

    def _search(self, search: TraceSearch, errand: FetchSession, context: Context) -> SearchResult:
        params: dict[str, object] = {
            "service": search.services[0],
            "start": round(search.span.start * 1e6),
            "end": round(search.span.end * 1e6),
            "limit": search.limit,
        }
        if "failed" in search.options:
            params["tags"] = json.dumps({"error": "true"})
        if microseconds := int(max(0.0, float(search.options.get("slower_than", 0))) * 1e6):
            params["minDuration"] = f"{microseconds}us"
        traces = self._traces(params, errand, context)
        hits = [Hit(t.id, t.time, t.query, t) for t in traces if t.fits(search.options)]
        return SearchResult(hits, len(traces) >= search.limit)

    def _look_up(self, trace_id: str, errand: FetchSession) -> list[Trace]:
        # Unlike /api/traces/ID, this answers an unknown id with an empty list.
        return self._traces({"traceID": trace_id}, errand, errand.context)

    def _traces(
        self, params: dict[str, object], errand: FetchSession, context: Context
    ) -> list[Trace]:
        answer = self._api.get("/api/traces", params, context)
        with self._api.reading():
            batches = [read_trace(trace) for trace in _data(answer)]
        for batch in batches:
            errand.receive(batch)
        query = self._api.url("/api/traces", params)
        return [assemble(batch.spans, query) for batch in batches if batch.spans]


def _data(answer: Any) -> list[Any]:
    if not isinstance(data := answer["data"] or [], list):
        raise TypeError
    return data


def _root(trace: Trace) -> str:
    return next((span for span in trace.spans if span.parent == ROOT), trace.spans[0]).service
