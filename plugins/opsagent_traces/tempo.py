"""Reads traces from Grafana Tempo."""

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from opsagent.plugin import (
    Context,
    SourceError,
    Span,
    attempt,
)
from opsagent_traces.formats import (
    assemble,
    canonical_id,
    is_hex,
    read_otlp,
)
from opsagent_traces.model import Trace
from opsagent_traces.servers import (
    FetchSession,
    ServerFeed,
    TraceHit,
    TraceHits,
    TraceSearch,
)

_TRACEQL_FAILED = (
    "status = error || span.http.status_code >= 500 || span.http.response.status_code >= 500"
)
# Ask for extra ids: some are of traces that began before the slice, and the rest are sampled.
_IDS_PER_TRACE = 3
# A time range lets Tempo skip its other blocks, but must hold all of the trace's spans.
_MARGIN_SECONDS = 3600
_SHARE_FOR_NAMES = 0.25  # of the time left


class TempoFeed(ServerFeed):
    """Reads Grafana Tempo: a TraceQL search returns ids, and each trace is then fetched."""

    def services(self, span: Span, context: Context) -> set[str]:
        answer = self._api.get("/api/search/tag/service.name/values", _tempo_range(span), context)
        with self._api.reading():
            return {name for name in _tempo_list(answer, "tagValues") if name.strip()}

    def _targets(
        self, overall: TraceSearch, session: FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        if overall.services or overall.options:
            return [overall.services], overall.services
        # The searches can do without the names, and will say if the server is down.
        with session.context.sooner(_SHARE_FOR_NAMES) as bounded:
            names = attempt("list services", partial(self.services, overall.span), bounded)
        return [()], list(names or ())

    def _search(self, search: TraceSearch, session: FetchSession, context: Context) -> TraceHits:
        limit = _IDS_PER_TRACE * search.limit
        params = {"q": _traceql(search), **_tempo_range(search.span), "limit": limit, "spss": 1}
        answer = self._api.get("/api/search", params, context)
        query = self._api.url("/api/search", params)
        with self._api.reading():
            hits = []
            for item in _tempo_list(answer, "traces"):
                start = int(item.get("startTimeUnixNano", 0)) / 10**9
                hits.append(TraceHit(canonical_id(item["traceID"]), start, query))
        return TraceHits([hit for hit in hits if is_hex(hit.id)], len(hits) >= limit)

    def _fetch(self, hits: Sequence[TraceHit], session: FetchSession) -> list[Trace]:
        def fetch(hit: TraceHit, context: Context) -> list[Trace]:
            around = _tempo_range(Span(hit.time - _MARGIN_SECONDS, hit.time + _MARGIN_SECONDS))
            return self._get_trace(hit.id, around, hit.query, session, context)

        return [trace for _, traces in session.run_all(fetch, hits) for trace in traces]

    def _look_up(self, trace_id: str, session: FetchSession) -> list[Trace]:
        query = self._api.url(f"/api/traces/{trace_id}", {})
        try:
            return self._get_trace(trace_id, {}, query, session, session.context)
        except SourceError as error:
            if error.status != 404:
                raise
        # A wrong URL also gives a 404. In that case this request raises.
        self._api.get("/api/search/tag/service.name/values", {}, session.context)
        return []

    def _get_trace(
        self,
        trace_id: str,
        params: dict[str, int],
        query: str,
        session: FetchSession,
        context: Context,
    ) -> list[Trace]:
        answer = self._api.get(f"/api/traces/{trace_id}", params, context)
        with self._api.reading():
            batch = read_otlp(answer)
        session.receive(batch)
        return [assemble(batch.spans, query)] if batch.spans else []


def _traceql(search: TraceSearch) -> str:
    """Build the query. Each condition is its own span set, so different spans may meet them."""
    names = (f"resource.service.name = {_traceql_string(name)}" for name in search.services)
    conditions = [" || ".join(names)] if search.services else []
    if "failed" in search.options:
        conditions.append(_TRACEQL_FAILED)
    if microseconds := int(max(0.0, float(search.options.get("slower_than", 0))) * 1e6):
        conditions.append(f"duration >= {microseconds}us")
    return " && ".join(f"{{ {condition} }}" for condition in conditions) or "{}"


def _traceql_string(text: str) -> str:
    """Quote `text`. TraceQL's strings are Go's, which have JSON's escapes except surrogates."""
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)


def _tempo_range(span: Span) -> dict[str, int]:
    """Round the span to whole seconds, and to at least one, as Tempo refuses an empty range."""
    start = max(1, math.floor(span.start))
    return {"start": start, "end": max(start + 1, math.ceil(span.end))}


def _tempo_list(answer: Any, key: str) -> list[Any]:
    """Return the list under `key`, which Tempo leaves out when it is empty."""
    items = answer.get(key) or []
    if not isinstance(items, list) or (answer and answer.keys().isdisjoint((key, "metrics"))):
        raise TypeError
    return items
