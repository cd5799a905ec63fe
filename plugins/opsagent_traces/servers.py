"""Takes an even sample of traces from a server. `jaeger` and `tempo` make the requests.

A search returns the newest traces, or the first that the server finds. So the span is cut into
slices of time, and each slice is searched on its own.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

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
    canonical_id,
    is_hex,
    limit_traces,
    stable_random,
)
from opsagent_traces.model import MISSING, Trace

if TYPE_CHECKING:
    from opsagent.plugin import JsonApi

_MAX_PARALLEL = 8  # the server's max_in_flight may allow fewer
_SHARE_PER_REQUEST = 0.4  # of the time left, so that a hung request leaves time for the others
_SHARE_RESERVED = 0.4  # of the time at the start, for the next read and the analysis
_MAX_FAILURES_IN_A_ROW = 8
_MAX_RECEIVED_SPANS = 2 * MAX_SPANS_PER_READ

MAX_SEARCHES = 36  # in one round
# A busy server's answer shows one moment, so many small searches see more than a few large ones.
_MIN_SLICES, _TRACES_PER_SLICE = 12, 7
_MIN_SAMPLE_FILL = 0.8  # of the limit; above this, a second round would add little

_MAX_TRACES = 500
# Spans are sent in batches once they end, so only the quickest of the newest traces are whole.
_SETTLING_SECONDS = 15
_MAX_RARE_SERVICES, _TRACES_PER_RARE_SERVICE = 8, 4
_SHARE_FOR_RARE_SERVICES = 0.2

_DOCTOR_TRACES = 20

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class TraceSearch(NamedTuple):
    services: tuple[str, ...]  # any of them; empty means all
    span: Span
    limit: int
    options: Mapping[str, str]


class TraceHit(NamedTuple):
    id: str
    time: float
    query: str
    trace: Trace | None = None  # None if it must still be fetched


class TraceHits(NamedTuple):
    hits: list[TraceHit]
    full: bool  # the server may have more


_RunSearches = Callable[[Sequence[TraceSearch]], list[tuple[TraceSearch, TraceHits]]]


class FetchSession:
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


class ServerFeed(Feed[Trace]):
    """The sampling that Jaeger and Tempo share. Subclasses make the requests."""

    def __init__(self, api: "JsonApi", tenant: str = "") -> None:
        self._api = api
        self.name = f"{api.name} (tenant {tenant})" if tenant else api.name

    def read(self, wanted: Wanted, context: Context) -> list[Trace]:
        limit = min(_MAX_TRACES, _MAX_TRACES if wanted.limit is None else wanted.limit)
        if limit <= 0 or wanted.span.seconds < 0:
            return []
        options = {key: value for key, value in wanted.options.items() if key != "id"}
        session = FetchSession(self.name, context)
        if "id" not in wanted.options:
            overall = TraceSearch(wanted.services, _without_newest(wanted.span), limit, options)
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
        self, overall: TraceSearch, session: FetchSession
    ) -> tuple[list[tuple[str, ...]], Sequence[str]]:
        """Return the services to search in each slice, and those that the sample should show."""

    @abstractmethod
    def _search(
        self, search: TraceSearch, session: FetchSession, context: Context
    ) -> TraceHits: ...

    @abstractmethod
    def _look_up(self, trace_id: str, session: FetchSession) -> list[Trace]: ...

    def _fetch(self, hits: Sequence[TraceHit], session: FetchSession) -> list[Trace]:
        return [hit.trace for hit in hits if hit.trace]

    def _search_all(
        self, searches: Sequence[TraceSearch], session: FetchSession
    ) -> list[tuple[TraceSearch, TraceHits]]:
        return session.run_all(lambda search, ctx: self._search(search, session, ctx), searches)

    def _sample(self, overall: TraceSearch, session: FetchSession) -> list[Trace]:
        """Take an even sample, then add a few traces of the services that it missed."""
        targets, expected = self._targets(overall, session)
        run_searches = partial(self._search_all, session=session)
        slices = max(_MIN_SLICES, overall.limit // _TRACES_PER_SLICE)
        hits = _sample_evenly(overall, targets, run_searches, slices)
        traces = self._fetch(hits, session)
        max_rare = int(_SHARE_FOR_RARE_SERVICES * overall.limit / _TRACES_PER_RARE_SERVICE)
        if overall.options or not max_rare:
            return traces
        unseen = sorted(set(expected) - services_in(traces), key=stable_random)
        unseen.sort(key=lambda name: name not in session.context.asked_about)
        rare = unseen[: min(max_rare, _MAX_RARE_SERVICES)]
        rare_search = overall._replace(limit=_TRACES_PER_RARE_SERVICE * len(rare))
        hits = _sample_evenly(rare_search, [(name,) for name in rare], run_searches, 2)
        held = {trace.id for trace in traces}
        added = self._fetch([hit for hit in hits if hit.id not in held], session)
        traces = traces[: overall.limit - len(added)] + added
        self._note_unsampled(set(unseen) - set(rare) - services_in(traces), session)
        return traces

    def _note_unsampled(
        self, services: Iterable[str], session: FetchSession, what: str = ""
    ) -> None:
        if names := sorted(services):
            session.context.note_gap(
                f"{self.name} was not searched for {what or 'traces'} of "
                f"{counted(len(names), 'service')}: {listed(names)}. Name one with --service.",
                blind=bool(what),  # such a search is the last check before `healthy`
            )


def _sample_evenly(
    overall: TraceSearch,
    targets: Sequence[tuple[str, ...]],
    run_searches: _RunSearches,
    max_slices: int,
) -> list[TraceHit]:
    """Take equally many hits from each target and slice. Any prefix is an even sample too."""
    if not targets:
        return []
    slices = max(1, min(max_slices, MAX_SEARCHES // len(targets), overall.limit))
    per_search = math.ceil(overall.limit / (slices * len(targets)))
    searches = [
        TraceSearch(target, part, per_search, overall.options)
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


def _hits_in_slice(search: TraceSearch, result: TraceHits) -> list[TraceHit]:
    """Drop the traces that began outside the slice, which would bias it towards slow ones."""
    return [hit for hit in result.hits if search.span.start <= hit.time <= search.span.end]


def _interleave(groups: Iterable[list[TraceHit]]) -> list[TraceHit]:
    """Take a random hit from each group in turn, without duplicates."""
    turns = [
        (turn, stable_random(hit.id), hit)
        for group in groups
        for turn, hit in enumerate(sorted(group, key=lambda hit: stable_random(hit.id)))
    ]
    turns.sort(key=lambda entry: entry[:2])
    return list({hit.id: hit for _, _, hit in turns}.values())


def services_in(traces: Iterable[Trace]) -> set[str]:
    return {span.service for trace in traces for span in trace.spans}


def _without_newest(span: Span) -> Span:
    end = time.time() - _SETTLING_SECONDS
    return Span(span.start, end) if span.start < end < span.end else span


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
            # Tempo lists only the services of that time, so there may be traces of another.
            f"{feed.name} has no traces in the window.",
            "Try another time. Check that services send spans there, and the tenant if it has any.",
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
