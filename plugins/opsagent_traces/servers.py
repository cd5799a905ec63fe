"""Reads traces from Jaeger and from Tempo."""

import json
import math
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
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
    MAX_SPANS_A_READ,
    SpanBatch,
    assemble,
    bounded,
    canonical,
    is_hex,
    lot,
    read_spans,
    read_trace,
)
from opsagent_traces.model import MISSING, ROOT, Trace

if TYPE_CHECKING:
    from opsagent.plugin import JsonApi

_WIDTH = 8  # the server's max_in_flight may allow fewer
_SHARE_FOR_ONE = 0.4  # of the time left, so that a request that hangs leaves time for the others
_SHARE_HELD_BACK = 0.4  # of the time at the start, for the next read and the analysis
_FAILURES_TO_GIVE_UP = 8  # with no answer between them
_MAX_RECEIVED = 2 * MAX_SPANS_A_READ

MAX_SEARCHES, MAX_SLICES = 36, 12  # in one round
_FULL_ENOUGH = 0.8  # of the limit; a second round would add little

MAX_TRACES = 500
# Spans are sent in batches once they end, so of the newest traces only the quick ones are whole.
_SETTLING_SECONDS = 15
_MAX_RARE_SERVICES, _TRACES_A_RARE_SERVICE = 8, 4
_SHARE_FOR_RARE_SERVICES = 0.2

_ITS_OWN = {"jaeger", "jaeger-all-in-one", "jaeger-query", "jaeger-collector", "jaeger-ingester"}
_MAX_TARGETS = MAX_SEARCHES // 3  # which leaves each three slices
_ROUNDS, _PROBES_A_ROUND, _TRACES_A_PROBE = 4, 4, 3
_SHARE_FOR_DEPENDENCIES = 0.15  # of the time left

_FAILED = "status = error || span.http.status_code >= 500 || span.http.response.status_code >= 500"
# Ids are cheap. Some are of traces that began before the slice, and the rest are drawn by lot.
_IDS_A_TRACE = 3
# A range spares Tempo its other blocks, but must hold all of the trace's spans.
_MARGIN_SECONDS = 3600
_SHARE_FOR_NAMES = 0.25  # of the time left

_SAMPLE = 20

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class FetchSession:
    """A count that is lost between threads changes only a message, so there is no lock."""

    def __init__(self, source: str, context: Context) -> None:
        self.context, self._source = context, source
        self._held_back = _SHARE_HELD_BACK * context.deadline.remaining
        self._failures: list[SourceError] = []
        self._problems: list[str] = []
        self._answered = self._failed_in_a_row = self._received = 0
        self._stopped = ""

    def each(
        self, ask: Callable[[Item, Context], Answer], items: Sequence[Item]
    ) -> list[tuple[Item, Answer]]:
        """Those that were answered."""
        answers = side_by_side(lambda item: self._one(ask, item), items, _WIDTH)
        return [(item, got) for item, got in zip(items, answers, strict=True) if got is not None]

    def receive(self, batch: SpanBatch) -> None:
        self._received += len(batch.spans) + len(batch.problems)
        self._problems += batch.problems

    def finish(self) -> None:
        """Says what was lost. Raises where nothing was answered."""
        note = self.context.note_gap
        if self._failures and not self._answered:
            raise self._failures[0]
        if self._failures:
            failed = len(self._failures)
            of_all = f"{failed:,} of {counted(failed + self._answered, 'request')}"
            note(f"{of_all} for traces failed: {self._failures[0]}", partial=True)
        if self._stopped:
            why = f"Fewer traces were sampled from {self._source}, as {self._stopped}."
            note(why, partial=self._received <= _MAX_RECEIVED)
        if self._problems:
            spans = counted(len(self._problems), "unreadable span")
            note(f"Skipped {spans} from {self._source} ({self._problems[0]}).")

    def _one(self, ask: Callable[[Item, Context], Answer], item: Item) -> Answer | None:
        def work(context: Context) -> Answer | SourceError:
            try:
                return ask(item, context)
            except SourceError as error:
                return error

        if why := self._why_stop():
            self._stopped = why
            return None
        # With gaps of its own, since `finish` gives one for all failures.
        with replace(self.context, gaps=[]).sooner(_SHARE_FOR_ONE) as own:
            answer = attempt("read traces", work, own)
        if answer is None or isinstance(answer, SourceError):
            late = SourceError(f"{self._source} took too long.", "Raise --timeout.")
            self._failures.append(answer or late)
            self._failed_in_a_row += 1
            return None
        self._answered, self._failed_in_a_row = self._answered + 1, 0
        return answer

    def _why_stop(self) -> str:
        self.context.deadline.check()
        if self._failed_in_a_row >= _FAILURES_TO_GIVE_UP:
            return "it kept failing"
        if self.context.deadline.remaining < self._held_back:
            return "time ran short; raise --timeout"
        return "they are large" if self._received > _MAX_RECEIVED else ""


class TraceSearch(NamedTuple):
    services: tuple[str, ...]  # any of them; empty means all
    span: Span
    limit: int
    options: Mapping[str, str]


class Hit(NamedTuple):
    id: str
    time: float
    query: str
    trace: Trace | None = None  # None where it must still be fetched


class SearchResult(NamedTuple):
    hits: list[Hit]
    full: bool  # the server may have more


Ask = Callable[[Sequence[TraceSearch]], list[tuple[TraceSearch, SearchResult]]]


def sample(
    whole: TraceSearch, targets: Sequence[tuple[str, ...]], ask: Ask, most_slices: int = MAX_SLICES
) -> list[Hit]:
    """As many from each target in each slice of time. Any first few are an even sample too."""
    if not targets:
        return []
    slices = max(1, min(most_slices, MAX_SEARCHES // len(targets), whole.limit))
    each = math.ceil(whole.limit / (slices * len(targets)))
    searches = [
        TraceSearch(target, part, each, whole.options)
        for part in _sliced(whole.span, slices)
        for target in targets
    ]
    # In no order of time, so that a read that is cut short still covers the span.
    searches.sort(key=lambda search: lot(f"{search.services}{search.span.start}"))
    answers = ask(searches)
    groups = {search[:2]: _own(search, found) for search, found in answers}
    count = len(_in_turns(groups.values()))
    full = [search for search, found in answers if found.full]
    if full and count < _FULL_ENOUGH * whole.limit:  # traces come in bursts, or by one target
        more = each + math.ceil((whole.limit - count) / len(full))
        again = ask([search._replace(limit=more) for search in full])
        groups |= {search[:2]: _own(search, found) for search, found in again}
    return _in_turns(groups.values())[: whole.limit]


def _sliced(span: Span, count: int) -> list[Span]:
    edges = [span.start + span.seconds * n / count for n in range(count)] + [span.end]
    return [Span(edges[n], edges[n + 1]) for n in range(count)]


def _own(search: TraceSearch, found: SearchResult) -> list[Hit]:
    """Servers add traces that only reach into the slice, which are the slow ones."""
    return [hit for hit in found.hits if search.span.start <= hit.time <= search.span.end]


def _in_turns(groups: Iterable[list[Hit]]) -> list[Hit]:
    turns = [
        (turn, lot(hit.id), hit)
        for group in groups
        for turn, hit in enumerate(sorted(group, key=lambda hit: lot(hit.id)))
    ]
    turns.sort(key=lambda entry: entry[:2])
    return list({hit.id: hit for _, _, hit in turns}.values())


class ServerFeed(Feed[Trace]):
    def __init__(self, api: "JsonApi", tenant: str = "") -> None:
        self._api = api
        self.name = f"{api.name} (tenant {tenant})" if tenant else api.name

    def read(self, wanted: Wanted, context: Context) -> list[Trace]:
        limit = min(MAX_TRACES, MAX_TRACES if wanted.limit is None else wanted.limit)
        if limit <= 0 or wanted.span.seconds < 0:
            return []
        options = {key: value for key, value in wanted.options.items() if key != "id"}
        errand = FetchSession(self.name, context)
        if "id" not in wanted.options:
            whole = TraceSearch(wanted.services, _settled(wanted.span), limit, options)
            traces = self._sample(whole, errand)
        elif is_hex(trace_id := canonical(wanted.options["id"])):
            traces = self._look_up(trace_id, errand)
        else:
            traces = []
        errand.finish()
        suitable = [
            trace
            for trace in traces
            if wanted.span.start <= trace.time <= wanted.span.end and trace.fits(options)
            if not wanted.services or any(map(trace.involves, wanted.services))
        ]
        return bounded(suitable, self.name, context)

    @abstractmethod
    def _targets(
        self, whole: TraceSearch, errand: FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        """What to search in each slice, and the services that the sample ought to show."""

    @abstractmethod
    def _search(
        self, search: TraceSearch, errand: FetchSession, context: Context
    ) -> SearchResult: ...

    @abstractmethod
    def _look_up(self, trace_id: str, errand: FetchSession) -> list[Trace]: ...

    def _fetch(self, hits: Sequence[Hit], errand: FetchSession) -> list[Trace]:
        return [hit.trace for hit in hits if hit.trace]

    def _search_all(
        self, searches: Sequence[TraceSearch], errand: FetchSession
    ) -> list[tuple[TraceSearch, SearchResult]]:
        return errand.each(lambda search, own: self._search(search, errand, own), searches)

    def _sample(self, whole: TraceSearch, errand: FetchSession) -> list[Trace]:
        targets, expected = self._targets(whole, errand)
        hits = sample(whole, targets, lambda searches: self._search_all(searches, errand))
        traces = self._fetch(hits, errand)
        most = int(_SHARE_FOR_RARE_SERVICES * whole.limit / _TRACES_A_RARE_SERVICE)
        if whole.options or not most:
            return traces
        unseen = sorted(set(expected) - services_in(traces), key=lot)
        rare = unseen[: min(most, _MAX_RARE_SERVICES)]
        few = whole._replace(limit=_TRACES_A_RARE_SERVICE * len(rare))
        hits = sample(few, [(one,) for one in rare], lambda s: self._search_all(s, errand), 2)
        held = {trace.id for trace in traces}
        added = self._fetch([hit for hit in hits if hit.id not in held], errand)
        traces = traces[: whole.limit - len(added)] + added
        self._note_unsampled(set(unseen) - set(rare) - services_in(traces), errand)
        return traces

    def _note_unsampled(
        self, services: Iterable[str], errand: FetchSession, what: str = ""
    ) -> None:
        if names := sorted(services):
            errand.context.note_gap(
                f"{self.name} was not searched for {what or 'traces'} of "
                f"{counted(len(names), 'service')}: {listed(names)}. Name one to have it searched."
            )


def services_in(traces: Iterable[Trace]) -> set[str]:
    return {span.service for trace in traces for span in trace.spans}


def _settled(span: Span) -> Span:
    end = time.time() - _SETTLING_SECONDS
    return Span(span.start, end) if span.start < end < span.end else span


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


def check_feed(feed: Feed[Trace], scope: Scope, context: Context) -> Iterator[Check]:
    try:
        services = feed.services(scope.window, context)
        traces = feed.read(Wanted(scope.window, limit=_SAMPLE), context)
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
            f"{feed.name} knows {known}, but has no traces in the window.",
            "Try another time, and check how long it keeps traces and what share is sampled.",
        )
    else:
        text = f"{feed.name} knows {known}, and has traces in the window."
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
