"""Reads traces from Jaeger, through /api/v3 or else the older routes of its UI.

Version 3 of the API has changed too. Early servers stream one JSON document for each trace, and
nothing for no match. Later ones send one document, and a 404 for no match.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from opsagent.plugin import (
    Context,
    SourceError,
    Span,
    attempt,
    counted,
)
from opsagent_traces.formats import (
    SpanBatch,
    assemble,
    read_jaeger,
    read_otlp,
    stable_random,
)
from opsagent_traces.model import ROOT, Trace
from opsagent_traces.servers import (
    MAX_SEARCHES,
    FetchSession,
    ServerFeed,
    TraceHit,
    TraceHits,
    TraceSearch,
    services_in,
)

if TYPE_CHECKING:
    from opsagent.plugin import JsonApi

_JAEGER_PARTS = ("all-in-one", "query", "collector", "ingester")
_JAEGER_OWN_SERVICES = {"jaeger", *(f"jaeger-{part}" for part in _JAEGER_PARTS)}
_MAX_TARGETS = MAX_SEARCHES // 3  # so that each target gets three slices
_PROBE_ROUNDS, _PROBES_PER_ROUND, _TRACES_PER_PROBE = 4, 4, 3
_SHARE_FOR_DEPENDENCIES = 0.15  # of the time left

_TRACES_TO_FIND_FAILURES = 200

_V3, _OLD = "/api/v3", "/api"
_FAILED = json.dumps({"error": "true"})
_NO_MATCH = re.compile("no traces found|trace not found", re.IGNORECASE)
_NO_DURATION_WITH_TAGS = "cannot query for duration and tags"  # Cassandra

_Params = dict[str, object]


class JaegerFeed(ServerFeed):
    """Reads Jaeger, where a search must name a service."""

    def __init__(self, api: "JsonApi", tenant: str = "") -> None:
        super().__init__(api, tenant)
        # Learnt from the server. There is no lock: a lost update costs one request.
        self._routes = self._routes_for_tags = ""
        self._takes_duration_with_tags = True

    def services(self, span: Span, context: Context) -> set[str]:
        """Return every service that Jaeger has stored. It cannot filter them by time."""
        if self._routes:
            return self._services(self._routes, context)
        try:
            names, self._routes = self._services(_V3, context), _V3
        except SourceError as error:
            # A server without version 3 answers 404 or with its UI, and a gateway as it likes.
            if not error.status:
                raise
            try:
                names, self._routes = self._services(_OLD, context), _OLD
            except SourceError as old_error:
                raise (old_error if error.status == 404 else error) from None
        return names

    def _services(self, routes: str, context: Context) -> set[str]:
        answer = self._api.get(f"{routes}/services", {}, context)
        with self._api.reading():
            # Version 3 may leave out an empty list.
            names = _list_in(answer or {"services": []}, "services" if routes == _V3 else "data")
            return {name for name in names if name.strip()} - _JAEGER_OWN_SERVICES

    def _choose_routes_for_tags(self, context: Context) -> None:
        """Until Jaeger 2.19, version 3 ignores or refuses tags, but the old routes are there."""
        if not self._routes_for_tags and self._routes == _V3:
            try:
                self._services(_OLD, context)
                self._routes_for_tags = _OLD
            except SourceError as error:
                if not error.status or error.status >= 500:
                    raise
        self._routes_for_tags = self._routes_for_tags or self._routes

    def _sample(self, overall: TraceSearch, session: FetchSession) -> list[Trace]:
        """If no trace has the error tag, sift a plain sample: ClickHouse has only the status."""
        traces = super()._sample(overall, session)
        if traces or "failed" not in overall.options:
            return traces
        options = {key: value for key, value in overall.options.items() if key != "failed"}
        plain = overall._replace(options=options, limit=_TRACES_TO_FIND_FAILURES)
        sample = super()._sample(plain, session)
        if failed := [trace for trace in sample if trace.fits(overall.options)]:
            session.context.note_gap(
                f"{self.name} finds no failures by the tag error=true, so only those among "
                f"{counted(len(sample), 'sampled trace')} were read."
            )
        return failed[: overall.limit]

    def _targets(
        self, overall: TraceSearch, session: FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        names = sorted(self.services(overall.span, session.context), key=stable_random)
        if "failed" in overall.options:
            self._choose_routes_for_tags(session.context)
        if overall.services:
            names = [name for name in dict.fromkeys(overall.services) if name in names]
        elif len(names) > _PROBES_PER_ROUND:
            names = self._rank_entry_points(names, overall.span, session.context)
        names.sort(key=lambda name: name not in session.context.asked_about)
        if overall.options:
            chosen = self._services_with_matches(names, overall, session)
        elif overall.services:
            chosen = names[:_MAX_TARGETS]
        else:
            chosen, names = self._entry_points(names, overall, session)
        return [(name,) for name in chosen], names

    def _rank_entry_points(self, names: list[str], span: Span, context: Context) -> list[str]:
        """Sort uncalled services first, then busy ones. Many servers store no dependencies."""

        def read_links(bounded: Context) -> list[tuple[str, str, int]]:
            params = {"endTs": round(span.end * 1e3), "lookback": round(span.seconds * 1e3)}
            answer = self._api.get("/api/dependencies", params, bounded)
            with self._api.reading():
                return [
                    (str(link["parent"]), str(link["child"]), int(link["callCount"]))
                    for link in _list_in(answer, "data")
                ]

        with context.sooner(_SHARE_FOR_DEPENDENCIES) as bounded:
            bounded.gaps = []  # nothing is lost without them
            links = attempt("read dependencies", read_links, bounded) or []
        calls: Counter[str] = Counter()
        for parent, child, count in links:
            calls.update({parent: count, child: count})
        called = {child for parent, child, _ in links if parent != child}
        return sorted(names, key=lambda name: (name in called or not calls[name], -calls[name]))

    def _entry_points(
        self, names: list[str], overall: TraceSearch, session: FetchSession
    ) -> tuple[list[str], list[str]]:
        """Probe unseen services. Return where their traces begin, and the services not idle."""
        roots: Counter[str] = Counter()
        covered: set[str] = set()
        idle: set[str] = set()
        for _ in range(_PROBE_ROUNDS):
            waiting = [name for name in names if name not in covered][:_PROBES_PER_ROUND]
            covered.update(waiting)
            for name, result in self._probe(waiting, overall, session).items():
                traces = self._fetch(result.hits, session)
                covered |= services_in(traces)
                roots.update(root if root in names else name for root in map(_root_service, traces))
                if not traces:
                    idle.add(name)
        busiest = [name for name, _ in roots.most_common(_MAX_TARGETS)]
        return busiest, [name for name in names if name not in idle]

    def _services_with_matches(
        self, names: list[str], overall: TraceSearch, session: FetchSession
    ) -> list[str]:
        """Probe each service, as Jaeger filters only on the spans of the service searched."""
        probed = self._probe(names[:MAX_SEARCHES], overall, session)
        what = "failures" if "failed" in overall.options else "slow spans"
        self._note_unsampled(names[MAX_SEARCHES:], session, what)
        return [name for name, result in probed.items() if result.hits or result.full]

    def _probe(
        self, names: list[str], overall: TraceSearch, session: FetchSession
    ) -> dict[str, TraceHits]:
        probes = [overall._replace(services=(name,), limit=_TRACES_PER_PROBE) for name in names]
        return {probe.services[0]: result for probe, result in self._search_all(probes, session)}

    def _search(self, search: TraceSearch, session: FetchSession, context: Context) -> TraceHits:
        failed = "failed" in search.options
        routes = self._routes_for_tags if failed else self._routes
        seconds = max(0.0, float(search.options.get("slower_than", 0)))
        if failed and not self._takes_duration_with_tags:
            seconds = 0  # the traces are sifted below
        params = (_v3_params if routes == _V3 else _old_params)(search, seconds)
        try:
            traces = self._get_traces(f"{routes}/traces", params, session, context)
        except SourceError as error:
            if not (failed and seconds and _NO_DURATION_WITH_TAGS in error.problem):
                raise
            self._takes_duration_with_tags = False
            return self._search(search, session, context)
        fitting = (trace for trace in traces if trace.fits(search.options))
        hits = [TraceHit(trace.id, trace.time, trace.query, trace) for trace in fitting]
        return TraceHits(hits, len(traces) >= search.limit)

    def _look_up(self, trace_id: str, session: FetchSession) -> list[Trace]:
        if not self._routes:
            self.services(Span(0, 0), session.context)
        if self._routes == _V3:
            return self._get_traces(f"{_V3}/traces/{trace_id}", {}, session, session.context)
        # Unlike /api/traces/ID, this answers an unknown id with an empty list.
        return self._get_traces(f"{_OLD}/traces", {"traceID": trace_id}, session, session.context)

    def _get_traces(
        self, path: str, params: _Params, session: FetchSession, context: Context
    ) -> list[Trace]:
        if path.startswith(_V3):
            batches = self._v3_batches(path, params, context)
        else:
            answer = self._api.get(path, params, context)
            with self._api.reading():
                batches = [read_jaeger(trace) for trace in _list_in(answer, "data")]
        # In version 3, the spans of all traces are mixed, and one trace may be in several parts.
        spans = defaultdict(list)
        for batch in batches:
            session.receive(batch)
            for span in batch.spans:
                spans[span.trace].append(span)
        return [assemble(group, self._api.url(path, params)) for group in spans.values()]

    def _v3_batches(self, path: str, params: _Params, context: Context) -> list[SpanBatch]:
        try:
            documents = self._api.get_stream(path, params, context)
        except SourceError as error:
            # The status does not tell: a wrong address is a 404 too, and an unknown id once a 500.
            if _NO_MATCH.search(error.problem):
                return []
            raise
        with self._api.reading():
            return [read_otlp(document["result"]) for document in documents]


def _v3_params(search: TraceSearch, min_seconds: float) -> _Params:
    """Use the spellings that every release takes. The newest also have them in camel case."""
    start, end = search.span.start, max(search.span.end, search.span.start + 1e-3)
    params: _Params = {
        "query.service_name": search.services[0],
        "query.start_time_min": _rfc3339(start),
        "query.start_time_max": _rfc3339(end),
        "query.num_traces": search.limit,
    }
    if "failed" in search.options:
        params["query.attributes"] = _FAILED
    if min_seconds >= 1e-6:
        params["query.duration_min"] = f"{min_seconds:.6f}s"
    return params


def _old_params(search: TraceSearch, min_seconds: float) -> _Params:
    params: _Params = {
        "service": search.services[0],
        "start": round(search.span.start * 1e6),
        "end": round(search.span.end * 1e6),
        "limit": search.limit,
    }
    if "failed" in search.options:
        params["tags"] = _FAILED
    if microseconds := int(min_seconds * 1e6):
        params["minDuration"] = f"{microseconds}us"
    return params


def _rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _list_in(answer: Any, key: str) -> list[Any]:
    if not isinstance(items := answer[key] or [], list):
        raise TypeError
    return items


def _root_service(trace: Trace) -> str:
    return next((span for span in trace.spans if span.parent == ROOT), trace.spans[0]).service
