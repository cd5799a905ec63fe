"""Loki as a log source. Loki does the counting, and only samples of lines are fetched."""

import json
import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from opsagent.analysis.logs.access import STATUS, AccessLayout
from opsagent.analysis.logs.levels import RULES
from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.signals import Series, Signal
from opsagent.errors import QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES, HttpClient
from opsagent.sources.identity import ServiceDirectory
from opsagent.sources.loki import logql
from opsagent.sources.loki.api import Budget, Limits, LokiApi, LokiEntry, SeriesCounts
from opsagent.sources.loki.logql import Levels, shards
from opsagent.sources.loki.prefilter import prefilter
from opsagent.sources.loki.streams import Group, Streams, find_streams, with_layouts
from opsagent.sources.matchers import Matcher, quoted, unusable_notes
from opsagent.sources.request_series import QUANTILES, RequestTally
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit, listed

_TOO_MANY_SERIES = re.compile(r"maximum (?:number )?of series \((\d+)\)")
_MAX_SHARDS = 64
_FEW_GROUPS = 20  # one or two samples cover this many

_SLICES, _SLICE_SHARE = 6, 1 / 200
_LATE_SECONDS = 60  # the newest lines may not have been ingested yet

# Counting every line costs Loki five times what a filtered count does.
_MAX_BYTES_COUNTED_IN_FULL = 50e6

_STATUS_CLASSES = 5

_Measured = tuple[str, dict[str, str], dict[int, float]]  # the service, the labels, the steps
# Counts lines or bytes by service, given a span and a step.
_CountFunction = Callable[[Span, int], LineCounts]


class Loki:
    """Loki as the log source of one run. It caches the streams of the first span that it sees."""

    def __init__(
        self,
        server: HttpClient,
        directory: ServiceDirectory,
        budget: Budget,
        service_label: str | None = None,
        matchers: Sequence[Matcher] = (),
        tenant: str = "",
    ) -> None:
        self.name = server.name
        self._server, self._directory, self._budget = server, directory, budget
        self._label, self._matchers, self._tenant = service_label, matchers, tenant
        self._limits, self._lock = Limits(), threading.Lock()
        self._streams: Streams | None = None
        self._listed_for = Span(0, 0)
        self._skipped: frozenset[str] = frozenset()
        self._is_high_volume = False
        self._by_service: dict[str, list[Group]] | None = None
        self._keys: dict[Group, str | None] = {}

    def services(self, span: Span, context: Context) -> set[str]:
        streams = self._discover(span, context)
        return {streams.sighting(group).name for group in streams.groups} if streams else set()

    def labels_used(self, span: Span, context: Context) -> dict[str, list[str]]:
        streams = self._discover(span, context)
        return {"streams": list(streams.by)} if streams else {}

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        if not (streams := self._learn(span, context, [LineFilter(services=(n,)) for n in wanted])):
            return []
        for note in unusable_notes(self.name, self._matchers, streams.labels):
            context.note_gap(note)
        query = partial(logql.sizes, streams.by)
        tally = partial(self._tally, query, self._groups(()), context=context)
        everything = logql.selector(streams.matchers_for(streams.groups))
        indexed = self._api(context).indexed_bytes(everything, streams.by[0], span)
        sizes = dict.fromkeys(filter(None, map(self._key, sorted(streams.groups))), 0.0)
        sizes |= _estimate_bytes(tally, span, indexed, self._budget.has_room_for)
        self._is_high_volume = sum(sizes.values()) > _MAX_BYTES_COUNTED_IN_FULL
        self._skipped = frozenset(sizes) - {*self._budget.reserve(sizes, wanted)}
        return sorted(self._skipped, key=lambda name: (-sizes[name], name))

    def is_large(self, span: Span, context: Context) -> bool:
        return self._is_high_volume

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        searches = list(filter(_is_search, filters))
        if not (streams := self._learn(span, context, searches)):
            return [LineCounts({}) for _ in filters]

        def count_one(line_filter: LineFilter) -> LineCounts:
            texts = self._prefilter(streams, line_filter)
            query = partial(logql.counts, streams.by, line_filter=line_filter, any_of=texts)
            if self._is_high_volume and line_filter == LineFilter():
                return self._estimate(query, span, step, context)
            return LineCounts.total(
                self._tally(partial(query, levels=levels), groups, span, step, context)
                for levels, groups in self._parts(streams, line_filter, counting=True).items()
            )

        return side_by_side(count_one, filters, PARALLEL_QUERIES)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        filters = [request.filter for request in requests]
        if not requests or not (streams := self._learn(requests[0].span, context, filters)):
            return [[] for _ in requests]

        def read_one(request: LineRequest, any_of: tuple[str, ...] = ()) -> list[LogLine]:
            lines, any_of = [], any_of or self._prefilter(streams, request.filter)
            for levels, groups in self._parts(streams, request.filter).items():
                query = logql.lines(streams.matchers_for(groups), request.filter, levels, any_of)
                entries = self._api(context).earliest(query, request.span, request.limit)
                lines += self._as_lines(entries, groups)
            return sorted(lines, key=attrgetter("time"))[: request.limit]

        # One pass answers several searches for rare texts.
        if self._is_high_volume and (shared := _shared_search(requests)):
            texts = tuple(request.filter.contains[0] for request in requests)
            if len(found := read_one(shared, texts)) < shared.limit:
                return [[line for line in found if text in line.text] for text in texts]
        return side_by_side(read_one, requests, PARALLEL_QUERIES)

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        if not (streams := self._learn(span, context, [LineFilter(services=tuple(services))])):
            return []
        by_layout = defaultdict(set)
        for group in sorted(self._groups(services) & streams.access_layouts.keys()):
            by_layout[streams.access_layouts[group]].add(group)
        tallies: defaultdict[str, RequestTally] = defaultdict(RequestTally)
        for layout, groups in by_layout.items():
            self._tally_requests(tallies, layout, frozenset(groups), span, step, context)
        return [series for name in sorted(tallies) for series in tallies[name].series(name, step)]

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        if not (streams := self._streams):
            return ""
        return " or ".join(
            logql.counts(streams.by, streams.matchers_for(groups), line_filter, step, levels)
            for levels, groups in self._parts(streams, line_filter, counting=True).items()
        )

    def _api(self, context: Context) -> LokiApi:
        return LokiApi(self._server, context, self._limits, self._budget)

    def _discover(self, span: Span, context: Context) -> Streams | None:
        with self._lock:
            if not self._streams:
                loki = self._api(context)
                streams = find_streams(loki, span, self._label, self._matchers, self._tenant)
                if streams:
                    streams.register(self._directory)
                self._streams, self._listed_for = streams, span
            return self._streams

    def _learn(self, span: Span, context: Context, filters: Sequence[LineFilter]) -> Streams | None:
        """Return the streams, with the layouts that these filters need.

        A sample opens every stream, so of many services only those that are read are sampled.
        """
        self._discover(span, context)
        with self._lock:
            if not (streams := self._streams):
                return None
            named = [name for each in filters for name in each.services]
            wanted = self._groups(named) if named else frozenset()
            is_all = len(streams.groups) <= _FEW_GROUPS or not all(f.services for f in filters)
            # The first sample also shows whether Loki wants certain labels in every selector.
            first = frozenset(() if streams.sampled or wanted else sorted(streams.groups)[:1])
            if groups := (streams.groups if is_all else wanted | first) - streams.sampled:
                api, listed_for = self._api(context), self._listed_for
                self._streams = with_layouts(api, streams, listed_for, groups, wanted)
            return self._streams

    def _prefilter(self, streams: Streams, line_filter: LineFilter) -> tuple[str, ...]:
        """Return texts that speed up a search for failure words, if nothing else narrows it."""
        narrowed = line_filter.contains or line_filter.excludes
        if narrowed or line_filter.kind is not LineKind.FAILURE or not self._is_high_volume:
            return ()
        return prefilter(RULES[line_filter.kind].hints, streams.examples)

    def _parts(
        self, streams: Streams, line_filter: LineFilter, *, counting: bool = False
    ) -> dict[Levels, frozenset[Group]]:
        """Split the filter's groups by how their levels are found, if the levels matter."""
        groups = self._groups(line_filter.services)
        if groups and counting and not _is_search(line_filter):
            return {Levels(): groups}
        return streams.by_levels(groups)

    def _key(self, group: Group) -> str | None:
        if group not in self._keys and self._streams:
            self._keys[group] = self._directory.key(self._streams.sighting(group))
        return self._keys.get(group)

    def _service(self, labels: Mapping[str, str], groups: frozenset[Group]) -> str | None:
        """Return a stream's service, unless the selector matched it along with those wanted."""
        assert self._streams
        group = self._streams.values_in(labels)
        key = self._key(group)
        # A stream that was not discovered, as on another day, goes with its service's others.
        is_new = group not in self._streams.groups and key and self._groups([key]) & groups
        return key if group in groups or is_new else None

    def _as_lines(self, entries: Sequence[LokiEntry], groups: frozenset[Group]) -> list[LogLine]:
        # The entries of a stream share one object for their labels.
        streams = {id(entry.labels): entry.labels for entry in entries}
        origins = {key: (self._service(s, groups), _stream_id(s)) for key, s in streams.items()}
        return [
            LogLine(nanoseconds / 1e9, service, text, stream)
            for nanoseconds, text, labels in entries
            for service, stream in [origins[id(labels)]]
            if service
        ]

    def _groups(self, services: Sequence[str]) -> frozenset[Group]:
        if self._by_service is None:
            by_service = defaultdict(list)
            for group in self._streams.groups if self._streams else ():
                by_service[self._key(group)].append(group)
            self._by_service = {name: groups for name, groups in by_service.items() if name}
        names = {*(services or self._by_service)} - self._skipped
        return frozenset(group for name in names for group in self._by_service.get(name, ()))

    def _estimate(
        self, query: Callable[..., str], span: Span, step: int, context: Context
    ) -> LineCounts:
        tally = partial(self._tally, query, self._groups(()), context=context)
        if not (estimated := _estimate_lines(tally, span, step)):
            # The logs may begin inside the span, as they do at the end of their retention.
            [first] = self.read([LineRequest(span, LineFilter(), 1)], context)
            logged = Span(first[0].time // step * step, span.end) if first else span
            estimated = _estimate_lines(tally, logged, step) if logged != span else {}
        others = frozenset(g for g in self._groups(()) if self._key(g) not in estimated)
        return LineCounts(
            {**estimated, **self._tally(query, others, span, step, context).by_service}
        )

    def _tally(
        self,
        query: Callable[..., str],
        groups: frozenset[Group],
        span: Span,
        step: int,
        context: Context,
    ) -> LineCounts:
        tallies: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for service, _, steps in self._measure(query, groups, span, step, context):
            tallies[service].update({start: round(count) for start, count in steps.items()})
        return LineCounts(dict(tallies))

    def _tally_requests(
        self,
        tallies: defaultdict[str, RequestTally],
        layout: AccessLayout,
        groups: frozenset[Group],
        span: Span,
        step: int,
        context: Context,
    ) -> None:
        """Count the requests by status, and fetch their quantiles, for streams of one layout."""
        streams = self._streams
        assert streams
        statuses = partial(logql.statuses, streams.by, layout=layout)
        quantiles = QUANTILES if layout.duration else ()
        queries = [
            partial(logql.durations, streams.by, layout=layout, quantile=q) for q in quantiles
        ]

        def measure(query: Callable[..., str]) -> list[_Measured]:
            series_per_group = _STATUS_CLASSES if query is statuses else 1
            return self._measure(query, groups, span, step, context, series_per_group)

        def shown(query: Callable[..., str], service: str) -> str:
            return query(streams.matchers_for(groups & self._groups([service])), step=step)

        counted, *timed = side_by_side(measure, [statuses, *queries], PARALLEL_QUERIES)
        for service, labels, steps in counted:
            tally = tallies[service]
            tally.query = shown(statuses, service)
            tally.counts[int(labels[STATUS])].update({t: round(n) for t, n in steps.items()})
        seconds = layout.duration.seconds if layout.duration else None
        for quantile, query, rows in zip(quantiles, queries, timed, strict=True):
            for service, _, steps in rows:
                tally = tallies[service]
                tally.unit = Unit.SECONDS if seconds else Unit.UNKNOWN
                _, worst = tally.durations.setdefault(quantile, (shown(query, service), {}))
                worst |= {t: max(v * (seconds or 1), worst.get(t, 0)) for t, v in steps.items()}

    def _measure(
        self,
        query: Callable[..., str],
        groups: frozenset[Group],
        span: Span,
        step: int,
        context: Context,
        series_per_group: int = 1,
    ) -> list[_Measured]:
        if not (groups and self._streams):
            return []
        count = partial(
            _count_in_shards, self._api(context), self._streams, groups, query, series_per_group
        )
        rows = _count_until_the_end(count, span, step)
        self._note_unlisted(rows, step, context)
        return [
            (service, labels, steps)
            for labels, steps in rows
            if steps and (service := self._service(labels, groups))
        ]

    def _note_unlisted(self, rows: Sequence[SeriesCounts], step: int, context: Context) -> None:
        """Note services whose lines are counted, though Loki's list of streams left them out."""
        assert self._streams
        assert self._by_service is not None
        start, end = self._listed_for.start, self._listed_for.end
        logging = (labels for labels, steps in rows if any(start <= t <= end - step for t in steps))
        names = filter(None, (self._key(self._streams.values_in(labels)) for labels in logging))
        if unlisted := tuple(sorted({*names} - self._by_service.keys())):
            whose = listed([*unlisted])
            text = f"{self.name} has logs of {whose} but did not list them, so they were not read."
            context.note_gap(text, blind=True, signal=Signal.LOG_ERRORS, services=unlisted)


def _is_search(line_filter: LineFilter) -> bool:
    """Return whether a filter selects only some of its services' lines."""
    return line_filter != LineFilter(services=line_filter.services)


def _shared_search(requests: Sequence[LineRequest]) -> LineRequest | None:
    """Return what several requests have in common, if they differ only in one text each."""
    rest = {replace(each, filter=replace(each.filter, contains=())) for each in requests}
    are_searches = all(len(each.filter.contains) == 1 for each in requests)
    return rest.pop() if are_searches and len(rest) == 1 < len(requests) else None


def _count_until_the_end(
    count: Callable[[Span, int, int], list[SeriesCounts]], span: Span, step: int
) -> list[SeriesCounts]:
    """Count in steps, leaving out the lines of the last step that came after the span.

    Loki moves a query onto whole steps, so a step that is cut short takes a query of its own. That
    one reads less than a step, and is not sent if the whole step is empty.
    """
    end = int(span.end)
    whole, last = Span(span.start, end).widened_to(step), end // step * step
    rows = count(whole, step, step) if whole.seconds else []
    if not [steps.pop(last) for _, steps in rows if last in steps]:
        return rows
    rest = count(Span(end - 1, end), 1, end - last)
    return rows + [
        SeriesCounts(labels, {last: n}) for labels, steps in rest for n in steps.values()
    ]


def _count_in_shards(
    api: LokiApi,
    streams: Streams,
    groups: frozenset[Group],
    query: Callable[..., str],
    series_per_group: int,
    span: Span,
    step: int,
    seconds: int,
) -> list[SeriesCounts]:
    """Count the `seconds` before each step's end, in as many parts as the series limit requires."""
    again = partial(_count_in_shards, api, streams)
    matchers, limit = streams.matchers_for(groups), max(1, api.limits.series // series_per_group)
    selectors = [matchers]
    if len(groups) > limit:
        patterns = shards(Counter(group[0] for group in groups), limit)
        selectors = [[*matchers, f"{streams.by[0]}=~{quoted(pattern)}"] for pattern in patterns]
    try:
        queries = [query(shard, step=seconds) for shard in selectors]
        answers = side_by_side(lambda text: api.counts(text, span, step), queries, PARALLEL_QUERIES)
    except QueryRefusedError as error:
        if not (match := _TOO_MANY_SERIES.search(error.server_message)):
            raise
        allowed = int(match[1]) // series_per_group
        if len(groups) <= min(limit, allowed) and groups != streams.groups:
            # There were too many groups to list, so the selector matched others as well.
            return again(streams.groups, query, series_per_group, span, step, seconds)
        lower = allowed if allowed < limit else min(limit, len(groups)) // 2
        if not lower or len(groups) / lower > _MAX_SHARDS:
            raise
        api.limits.series = min(api.limits.series, lower * series_per_group)
        return again(groups, query, series_per_group, span, step, seconds)
    return [row for answer in answers for row in answer]


def _estimate_bytes(
    tally: _CountFunction, span: Span, indexed: int, fits: Callable[[float], bool]
) -> dict[str, float]:
    """Estimate the bytes that each service logged, from short slices of the span.

    The index knows about past bursts but not the newest lines, so the last slice is always read.
    The other slices are read only if the total may not fit the budget.
    """
    moments = [span.end - _LATE_SECONDS - n * span.seconds / _SLICES for n in range(_SLICES)]
    slices = [_rates(tally, span, moments[0])]
    if not (indexed and slices[0] and fits(indexed + sum(slices[0].values()) * span.seconds)):
        slices += side_by_side(lambda end: _rates(tally, span, end), moments[1:], PARALLEL_QUERIES)
    sizes: defaultdict[str, float] = defaultdict(float)
    for rates in slices:
        for service, rate in rates.items():
            sizes[service] += rate * span.seconds / len(slices)
    return dict(sizes)


def _estimate_lines(tally: _CountFunction, span: Span, step: int) -> dict[str, dict[int, int]]:
    """Estimate line counts for services that log at both ends of the span, as a steady rate."""
    moments = (span.start + 2 * _slice_seconds(span), span.end - step - _LATE_SECONDS)
    first, last = side_by_side(lambda moment: _rates(tally, span, moment), moments, 2)
    starts = range(int(span.start), int(span.end), step)
    return {
        name: dict.fromkeys(starts, math.ceil((first[name] + last[name]) / 2 * step))
        for name in sorted(first.keys() & last.keys())
    }


def _rates(tally: _CountFunction, span: Span, until: float) -> dict[str, float]:
    """Return each service's rate per second, in a short slice that ends at `until`."""
    step = _slice_seconds(span)
    end = until // step * step
    counts = tally(Span(end - step, end), step)
    return {name: sum(steps.values()) / step for name, steps in counts.by_service.items()}


def _slice_seconds(span: Span) -> int:
    return max(1, round(span.seconds * _SLICE_SHARE))


def _stream_id(labels: dict[str, str]) -> str:
    # Loki guesses different levels for the lines of one stack trace, but they are one stream.
    return json.dumps({key: labels[key] for key in sorted(labels) if not key.endswith("level")})
