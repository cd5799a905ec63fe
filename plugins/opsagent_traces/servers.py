"""Reads an even sample of traces from Jaeger and from Tempo.

A search returns the newest traces, or the first that the server finds. So the span is cut into
slices of time, and each slice is searched on its own.
"""

import json
import math
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from opsagent.plugin import (
    Check,
    Context,
    Feed,
    Scope,
    SourceError,
    Span,
    Status,
    Subject,
    Wanted,
    attempt,
    counted,
    listed,
    side_by_side,
)
from opsagent_traces.formats import (
    MAX_SPANS_PER_READ,
    SpanBatch,
    assemble,
    canonical_id,
    is_hex,
    limit_traces,
    read_jaeger,
    read_otlp,
    stable_random,
)
from opsagent_traces.model import MISSING, ROOT, Trace

if TYPE_CHECKING:
    from opsagent.plugin import JsonApi

_MAX_PARALLEL = 8  # the server's max_in_flight may allow fewer
_SHARE_PER_REQUEST = 0.4  # of the time left, so that a hung request leaves time for the others
_SHARE_RESERVED = 0.4  # of the time at the start, for the next read and the analysis
_MAX_FAILURES_IN_A_ROW = 8
_MAX_RECEIVED_SPANS = 2 * MAX_SPANS_PER_READ

_MAX_SEARCHES, _MAX_SLICES = 36, 12  # in one round
_MIN_SAMPLE_FILL = 0.8  # of the limit; above this, a second round would add little

_MAX_TRACES = 500
# Spans are sent in batches once they end, so only the quickest of the newest traces are whole.
_SETTLING_SECONDS = 15
_MAX_RARE_SERVICES, _TRACES_PER_RARE_SERVICE = 8, 4
_SHARE_FOR_RARE_SERVICES = 0.2

# Jaeger.
_JAEGER_PARTS = ("all-in-one", "query", "collector", "ingester")
_JAEGER_OWN_SERVICES = {"jaeger", *(f"jaeger-{part}" for part in _JAEGER_PARTS)}
_MAX_TARGETS = _MAX_SEARCHES // 3  # so that each target gets three slices
_PROBE_ROUNDS, _PROBES_PER_ROUND, _TRACES_PER_PROBE = 4, 4, 3
_SHARE_FOR_DEPENDENCIES = 0.15  # of the time left

# Tempo.
_TRACEQL_FAILED = (
    "status = error || span.http.status_code >= 500 || span.http.response.status_code >= 500"
)
# Ask for extra ids: some are of traces that began before the slice, and the rest are sampled.
_IDS_PER_TRACE = 3
# A time range lets Tempo skip its other blocks, but must hold all of the trace's spans.
_MARGIN_SECONDS = 3600
_SHARE_FOR_NAMES = 0.25  # of the time left

_DOCTOR_TRACES = 20

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _TraceSearch(NamedTuple):
    services: tuple[str, ...]  # any of them; empty means all
    span: Span
    limit: int
    options: Mapping[str, str]


class _TraceHit(NamedTuple):
    id: str
    time: float
    query: str
    trace: Trace | None = None  # None if it must still be fetched


class _TraceHits(NamedTuple):
    hits: list[_TraceHit]
    full: bool  # the server may have more


_RunSearches = Callable[[Sequence[_TraceSearch]], list[tuple[_TraceSearch, _TraceHits]]]


class _FetchSession:
    """Runs the requests of one read concurrently, within limits of time and volume.

    Each request fails alone. There is no lock, as a lost count changes only a message.
    """

    def __init__(self, source: str, context: Context) -> None:
        self.context, self._source = context, source
        self._reserved_seconds = _SHARE_RESERVED * context.deadline.remaining
        self._failures: list[SourceError] = []
        self._problems: list[str] = []
        self._answered = self._failed_in_a_row = self._received = 0
        self._stop_reason = ""

    def run_all(
        self, send: Callable[[_Item, Context], _Result], items: Sequence[_Item]
    ) -> list[tuple[_Item, _Result]]:
        """Send a request for each item, and return the items that got an answer, with it."""
        answers = side_by_side(partial(self._run_one, send), items, _MAX_PARALLEL)
        pairs = zip(items, answers, strict=True)
        return [(item, answer) for item, answer in pairs if answer is not None]

    def receive(self, batch: SpanBatch) -> None:
        self._received += len(batch.spans) + len(batch.problems)
        self._problems += batch.problems

    def finish(self) -> None:
        """Note a gap for whatever was lost. Raise if every request failed."""
        note = self.context.note_gap
        if self._failures and not self._answered:
            raise self._failures[0]
        if self._failures:
            failed = len(self._failures)
            of_all = f"{failed:,} of {counted(failed + self._answered, 'request')}"
            note(f"{of_all} for traces failed: {self._failures[0]}", partial=True)
        if self._stop_reason:
            reason = f"Fewer traces were sampled from {self._source}, as {self._stop_reason}."
            note(reason, partial=self._received <= _MAX_RECEIVED_SPANS)
        if self._problems:
            spans = counted(len(self._problems), "unreadable span")
            note(f"Skipped {spans} from {self._source} ({self._problems[0]}).")

    def _run_one(self, send: Callable[[_Item, Context], _Result], item: _Item) -> _Result | None:
        def work(context: Context) -> _Result | SourceError:
            try:
                return send(item, context)
            except SourceError as error:
                return error

        if reason := self._reason_to_stop():
            self._stop_reason = reason
            return None
        # Discard this request's gaps, since `finish` notes one for all failures.
        with replace(self.context, gaps=[]).sooner(_SHARE_PER_REQUEST) as bounded:
            answer = attempt("read traces", work, bounded)
        if answer is None or isinstance(answer, SourceError):
            timeout = SourceError(f"{self._source} took too long.", "Raise --timeout.")
            self._failures.append(answer or timeout)
            self._failed_in_a_row += 1
            return None
        self._answered, self._failed_in_a_row = self._answered + 1, 0
        return answer

    def _reason_to_stop(self) -> str:
        self.context.deadline.check()
        if self._failed_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            return "it kept failing"
        if self.context.deadline.remaining < self._reserved_seconds:
            return "time ran short; raise --timeout"
        return "they are large" if self._received > _MAX_RECEIVED_SPANS else ""


class _ServerFeed(Feed[Trace]):
    """The sampling that Jaeger and Tempo share. Subclasses make the requests."""

    def __init__(self, api: "JsonApi", tenant: str = "") -> None:
        self._api = api
        self.name = f"{api.name} (tenant {tenant})" if tenant else api.name

    def read(self, wanted: Wanted, context: Context) -> list[Trace]:
        limit = min(_MAX_TRACES, _MAX_TRACES if wanted.limit is None else wanted.limit)
        if limit <= 0 or wanted.span.seconds < 0:
            return []
        options = {key: value for key, value in wanted.options.items() if key != "id"}
        session = _FetchSession(self.name, context)
        if "id" not in wanted.options:
            overall = _TraceSearch(wanted.services, _without_newest(wanted.span), limit, options)
            traces = self._sample(overall, session)
        elif is_hex(trace_id := canonical_id(wanted.options["id"])):
            traces = self._look_up(trace_id, session)
        else:
            traces = []
        session.finish()
        suitable = [
            trace
            for trace in traces
            if wanted.span.start <= trace.time <= wanted.span.end and trace.fits(options)
            if not wanted.services or any(map(trace.involves, wanted.services))
        ]
        return limit_traces(suitable, self.name, context)

    @abstractmethod
    def _targets(
        self, overall: _TraceSearch, session: _FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        """Return the services to search in each slice, and those that the sample should show."""

    @abstractmethod
    def _search(
        self, search: _TraceSearch, session: _FetchSession, context: Context
    ) -> _TraceHits: ...

    @abstractmethod
    def _look_up(self, trace_id: str, session: _FetchSession) -> list[Trace]: ...

    def _fetch(self, hits: Sequence[_TraceHit], session: _FetchSession) -> list[Trace]:
        return [hit.trace for hit in hits if hit.trace]

    def _search_all(
        self, searches: Sequence[_TraceSearch], session: _FetchSession
    ) -> list[tuple[_TraceSearch, _TraceHits]]:
        return session.run_all(lambda search, ctx: self._search(search, session, ctx), searches)

    def _sample(self, overall: _TraceSearch, session: _FetchSession) -> list[Trace]:
        """Take an even sample, then add a few traces of the services that it missed."""
        targets, expected = self._targets(overall, session)
        run_searches = partial(self._search_all, session=session)
        hits = _sample_evenly(overall, targets, run_searches)
        traces = self._fetch(hits, session)
        max_rare = int(_SHARE_FOR_RARE_SERVICES * overall.limit / _TRACES_PER_RARE_SERVICE)
        if overall.options or not max_rare:
            return traces
        unseen = sorted(set(expected) - _services_in(traces), key=stable_random)
        rare = unseen[: min(max_rare, _MAX_RARE_SERVICES)]
        rare_search = overall._replace(limit=_TRACES_PER_RARE_SERVICE * len(rare))
        hits = _sample_evenly(rare_search, [(name,) for name in rare], run_searches, 2)
        held = {trace.id for trace in traces}
        added = self._fetch([hit for hit in hits if hit.id not in held], session)
        traces = traces[: overall.limit - len(added)] + added
        self._note_unsampled(set(unseen) - set(rare) - _services_in(traces), session)
        return traces

    def _note_unsampled(
        self, services: Iterable[str], session: _FetchSession, what: str = ""
    ) -> None:
        if names := sorted(services):
            session.context.note_gap(
                f"{self.name} was not searched for {what or 'traces'} of "
                f"{counted(len(names), 'service')}: {listed(names)}. Name one to have it searched."
            )


def _sample_evenly(
    overall: _TraceSearch,
    targets: Sequence[tuple[str, ...]],
    run_searches: _RunSearches,
    max_slices: int = _MAX_SLICES,
) -> list[_TraceHit]:
    """Take equally many hits from each target and slice. Any prefix is an even sample too."""
    if not targets:
        return []
    slices = max(1, min(max_slices, _MAX_SEARCHES // len(targets), overall.limit))
    per_search = math.ceil(overall.limit / (slices * len(targets)))
    searches = [
        _TraceSearch(target, part, per_search, overall.options)
        for part in _time_slices(overall.span, slices)
        for target in targets
    ]
    # Shuffle the searches, so that a read that is cut short still covers the span.
    searches.sort(key=lambda search: stable_random(f"{search.services}{search.span.start}"))
    answers = run_searches(searches)
    groups = {search[:2]: _hits_in_slice(search, result) for search, result in answers}
    count = len(_interleave(groups.values()))
    full = [search for search, result in answers if result.full]
    if full and count < _MIN_SAMPLE_FILL * overall.limit:  # traces come in bursts, or by one target
        more = per_search + math.ceil((overall.limit - count) / len(full))
        again = run_searches([search._replace(limit=more) for search in full])
        groups |= {search[:2]: _hits_in_slice(search, result) for search, result in again}
    return _interleave(groups.values())[: overall.limit]


def _time_slices(span: Span, count: int) -> list[Span]:
    edges = [span.start + span.seconds * n / count for n in range(count)] + [span.end]
    return [Span(edges[n], edges[n + 1]) for n in range(count)]


def _hits_in_slice(search: _TraceSearch, result: _TraceHits) -> list[_TraceHit]:
    """Drop the traces that began outside the slice, which would bias it towards slow ones."""
    return [hit for hit in result.hits if search.span.start <= hit.time <= search.span.end]


def _interleave(groups: Iterable[list[_TraceHit]]) -> list[_TraceHit]:
    """Take a random hit from each group in turn, without duplicates."""
    turns = [
        (turn, stable_random(hit.id), hit)
        for group in groups
        for turn, hit in enumerate(sorted(group, key=lambda hit: stable_random(hit.id)))
    ]
    turns.sort(key=lambda entry: entry[:2])
    return list({hit.id: hit for _, _, hit in turns}.values())


def _services_in(traces: Iterable[Trace]) -> set[str]:
    return {span.service for trace in traces for span in trace.spans}


def _without_newest(span: Span) -> Span:
    end = time.time() - _SETTLING_SECONDS
    return Span(span.start, end) if span.start < end < span.end else span


class JaegerFeed(_ServerFeed):
    """Reads Jaeger through the HTTP API that its UI uses, where a search must name a service."""

    def services(self, span: Span, context: Context) -> set[str]:
        """Return every service that Jaeger has stored. It cannot filter them by time."""
        answer = self._api.get("/api/services", {}, context)
        with self._api.reading():
            return {name for name in _jaeger_data(answer) if name.strip()} - _JAEGER_OWN_SERVICES

    def _targets(
        self, overall: _TraceSearch, session: _FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        names = sorted(self.services(overall.span, session.context), key=stable_random)
        if overall.services:
            names = [name for name in dict.fromkeys(overall.services) if name in names]
        elif len(names) > _PROBES_PER_ROUND:
            names = self._rank_entry_points(names, overall.span, session.context)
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
                    for link in _jaeger_data(answer)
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
        self, names: list[str], overall: _TraceSearch, session: _FetchSession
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
                covered |= _services_in(traces)
                roots.update(root if root in names else name for root in map(_root_service, traces))
                if not traces:
                    idle.add(name)
        busiest = [name for name, _ in roots.most_common(_MAX_TARGETS)]
        return busiest, [name for name in names if name not in idle]

    def _services_with_matches(
        self, names: list[str], overall: _TraceSearch, session: _FetchSession
    ) -> list[str]:
        """Probe each service, as Jaeger filters only on the spans of the service searched."""
        probed = self._probe(names[:_MAX_SEARCHES], overall, session)
        what = "failures" if "failed" in overall.options else "slow spans"
        self._note_unsampled(names[_MAX_SEARCHES:], session, what)
        return [name for name, result in probed.items() if result.hits or result.full]

    def _probe(
        self, names: list[str], overall: _TraceSearch, session: _FetchSession
    ) -> dict[str, _TraceHits]:
        probes = [overall._replace(services=(name,), limit=_TRACES_PER_PROBE) for name in names]
        return {probe.services[0]: result for probe, result in self._search_all(probes, session)}

    def _search(self, search: _TraceSearch, session: _FetchSession, context: Context) -> _TraceHits:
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
        traces = self._get_traces(params, session, context)
        fitting = (trace for trace in traces if trace.fits(search.options))
        hits = [_TraceHit(trace.id, trace.time, trace.query, trace) for trace in fitting]
        return _TraceHits(hits, len(traces) >= search.limit)

    def _look_up(self, trace_id: str, session: _FetchSession) -> list[Trace]:
        # Unlike /api/traces/ID, this answers an unknown id with an empty list.
        return self._get_traces({"traceID": trace_id}, session, session.context)

    def _get_traces(
        self, params: dict[str, object], session: _FetchSession, context: Context
    ) -> list[Trace]:
        answer = self._api.get("/api/traces", params, context)
        with self._api.reading():
            batches = [read_jaeger(trace) for trace in _jaeger_data(answer)]
        for batch in batches:
            session.receive(batch)
        query = self._api.url("/api/traces", params)
        return [assemble(batch.spans, query) for batch in batches if batch.spans]


def _jaeger_data(answer: Any) -> list[Any]:
    if not isinstance(data := answer["data"] or [], list):
        raise TypeError
    return data


def _root_service(trace: Trace) -> str:
    return next((span for span in trace.spans if span.parent == ROOT), trace.spans[0]).service


class TempoFeed(_ServerFeed):
    """Reads Grafana Tempo: a TraceQL search returns ids, and each trace is then fetched."""

    def services(self, span: Span, context: Context) -> set[str]:
        answer = self._api.get("/api/search/tag/service.name/values", _tempo_range(span), context)
        with self._api.reading():
            return {name for name in _tempo_list(answer, "tagValues") if name.strip()}

    def _targets(
        self, overall: _TraceSearch, session: _FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        if overall.services or overall.options:
            return [overall.services], overall.services
        # The searches can do without the names, and will say if the server is down.
        with session.context.sooner(_SHARE_FOR_NAMES) as bounded:
            names = attempt("list services", partial(self.services, overall.span), bounded)
        return [()], list(names or ())

    def _search(self, search: _TraceSearch, session: _FetchSession, context: Context) -> _TraceHits:
        limit = _IDS_PER_TRACE * search.limit
        params = {"q": _traceql(search), **_tempo_range(search.span), "limit": limit, "spss": 1}
        answer = self._api.get("/api/search", params, context)
        query = self._api.url("/api/search", params)
        with self._api.reading():
            hits = []
            for item in _tempo_list(answer, "traces"):
                start = int(item.get("startTimeUnixNano", 0)) / 10**9
                hits.append(_TraceHit(canonical_id(item["traceID"]), start, query))
        return _TraceHits([hit for hit in hits if is_hex(hit.id)], len(hits) >= limit)

    def _fetch(self, hits: Sequence[_TraceHit], session: _FetchSession) -> list[Trace]:
        def fetch(hit: _TraceHit, context: Context) -> list[Trace]:
            around = _tempo_range(Span(hit.time - _MARGIN_SECONDS, hit.time + _MARGIN_SECONDS))
            return self._get_trace(hit.id, around, hit.query, session, context)

        return [trace for _, traces in session.run_all(fetch, hits) for trace in traces]

    def _look_up(self, trace_id: str, session: _FetchSession) -> list[Trace]:
        query = self._api.url(f"/api/traces/{trace_id}", {})
        try:
            return self._get_trace(trace_id, {}, query, session, session.context)
        except SourceError as error:
            if " answered 404" not in error.problem:
                raise
        # A wrong URL also gives a 404. In that case this request raises.
        self._api.get("/api/search/tag/service.name/values", {}, session.context)
        return []

    def _get_trace(
        self,
        trace_id: str,
        params: dict[str, int],
        query: str,
        session: _FetchSession,
        context: Context,
    ) -> list[Trace]:
        answer = self._api.get(f"/api/traces/{trace_id}", params, context)
        with self._api.reading():
            batch = read_otlp(answer)
        session.receive(batch)
        return [assemble(batch.spans, query)] if batch.spans else []


def _traceql(search: _TraceSearch) -> str:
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


def check_feed(feed: Feed[Trace], scope: Scope, context: Context) -> Iterator[Check]:
    """Yield what `opsagent doctor` reports about one feed."""
    try:
        services = feed.services(scope.window, context)
        traces = feed.read(Wanted(scope.window, limit=_DOCTOR_TRACES), context)
    except SourceError as error:
        yield Check.of_error(Subject.AGENTS, error)
        return
    known = counted(len(services), "service")
    if not traces and not services:
        yield _warning(
            f"{feed.name} has no traces.",
            "Check that services send spans there, and the tenant if it has several.",
        )
    elif not traces:
        yield _warning(
            f"Found {known} in {feed.name}, but no traces in the window.",
            "Try another time, and check how long it keeps traces and what share is sampled.",
        )
    else:
        text = f"Found {known} in {feed.name}, with traces in the window."
        yield Check(Subject.AGENTS, Status.OK, text, services=tuple(sorted(services)))
    broken = sum(any(span.parent == MISSING for span in trace.spans) for trace in traces)
    if 2 * broken > len(traces):
        yield _warning(
            f"In {broken} of {counted(len(traces), 'trace')} from {feed.name}, a span's parent is "
            "missing, which hides calls.",
            "Have every service and proxy send its spans there, and follow its caller's sampling.",
        )


def _warning(text: str, fix: str) -> Check:
    return Check(Subject.AGENTS, Status.WARNING, text, fix)
