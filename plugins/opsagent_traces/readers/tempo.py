"""Grafana Tempo: a TraceQL search gives ids, and each trace is then fetched."""

import json
import math
from collections.abc import Sequence
from typing import Any

from opsagent.plugin import Context, SourceError, Span, attempt
from opsagent_traces.readers.assembly import assemble
from opsagent_traces.readers.errand import FetchSession
from opsagent_traces.readers.ids import canonical, is_hex
from opsagent_traces.readers.otlp_json import read_spans
from opsagent_traces.readers.sampling import Hit, SearchResult, TraceSearch
from opsagent_traces.readers.server import ServerFeed
from opsagent_traces.trace import Trace

_FAILED = "status = error || span.http.status_code >= 500 || span.http.response.status_code >= 500"
# Ids are cheap. Some are of traces that began before the slice, and the rest are drawn by lot.
_IDS_A_TRACE = 3
# A range spares Tempo its other blocks, but must hold all of the trace's spans.
_MARGIN_SECONDS = 3600
_SHARE_FOR_NAMES = 0.25  # of the time left


class TempoFeed(ServerFeed):
    def services(self, span: Span, context: Context) -> set[str]:
        answer = self._api.get("/api/search/tag/service.name/values", _range(span), context)
        with self._api.reading():
            return {name for name in _listed(answer, "tagValues") if name.strip()}

    def _targets(
        self, whole: TraceSearch, errand: FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        if whole.services or whole.options:
            return [whole.services], whole.services
        # The searches can do without the names, and will say if the server is down.
        with errand.context.sooner(_SHARE_FOR_NAMES) as hurried:
            names = attempt("list services", lambda own: self.services(whole.span, own), hurried)
        return [()], list(names or ())

    def _search(self, search: TraceSearch, errand: FetchSession, context: Context) -> SearchResult:
        limit = _IDS_A_TRACE * search.limit
        params = {"q": traceql(search), **_range(search.span), "limit": limit, "spss": 1}
        answer = self._api.get("/api/search", params, context)
        query = self._api.url("/api/search", params)
        with self._api.reading():
            hits = [
                Hit(canonical(one["traceID"]), int(one.get("startTimeUnixNano", 0)) / 10**9, query)
                for one in _listed(answer, "traces")
            ]
        return SearchResult([hit for hit in hits if is_hex(hit.id)], len(hits) >= limit)

    def _fetch(self, hits: Sequence[Hit], errand: FetchSession) -> list[Trace]:
        def fetch(hit: Hit, context: Context) -> list[Trace]:
            around = _range(Span(hit.time - _MARGIN_SECONDS, hit.time + _MARGIN_SECONDS))
            return self._trace(hit.id, around, hit.query, errand, context)

        return [trace for _, traces in errand.each(fetch, hits) for trace in traces]

    def _look_up(self, trace_id: str, errand: FetchSession) -> list[Trace]:
        query = self._api.url(f"/api/traces/{trace_id}", {})
        try:
            return self._trace(trace_id, {}, query, errand, errand.context)
        except SourceError as error:
            if " answered 404" not in error.problem:
                raise
        # A wrong address gets a 404 as well, which this brings out.
        self._api.get("/api/search/tag/service.name/values", {}, errand.context)
        return []

    def _trace(
        self,
        trace_id: str,
        params: dict[str, int],
        query: str,
        errand: FetchSession,
        context: Context,
    ) -> list[Trace]:
        answer = self._api.get(f"/api/traces/{trace_id}", params, context)
        with self._api.reading():
            batch = read_spans(answer)
        errand.receive(batch)
        return [assemble(batch.spans, query)] if batch.spans else []


def traceql(search: TraceSearch) -> str:
    """Each condition is a span set of its own, so different spans may meet them."""
    names = (f"resource.service.name = {_quoted(name)}" for name in search.services)
    conditions = [" || ".join(names)] if search.services else []
    if "failed" in search.options:
        conditions.append(_FAILED)
    if microseconds := int(max(0.0, float(search.options.get("slower_than", 0))) * 1e6):
        conditions.append(f"duration >= {microseconds}us")
    return " && ".join(f"{{ {condition} }}" for condition in conditions) or "{}"


def _quoted(text: str) -> str:
    """TraceQL's strings are Go's, which know JSON's escapes except for surrogates."""
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)


def _range(span: Span) -> dict[str, int]:
    """In whole seconds. Tempo refuses a range of none."""
    start = max(1, math.floor(span.start))
    return {"start": start, "end": max(start + 1, math.ceil(span.end))}


def _listed(answer: Any, key: str) -> list[Any]:
    """Tempo leaves out a list that is empty."""
    items = answer.get(key) or []
    if not isinstance(items, list) or (answer and answer.keys().isdisjoint((key, "metrics"))):
        raise TypeError
    return items
