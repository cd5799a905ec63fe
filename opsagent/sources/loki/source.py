"""Answers the log protocol. Loki does the counting; only samples of lines are fetched."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.http.client import PARALLEL_QUERIES, HttpClient
from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.label_filter import Matcher, unusable_notes
from opsagent.sources.loki import logql
from opsagent.sources.loki.api import Limits, LokiApi
from opsagent.sources.loki.budget import Budget
from opsagent.sources.loki.counting import count_in_shards
from opsagent.sources.loki.streams import Streams, Values, find_streams
from opsagent.sources.loki.volume import bytes_by_service, steady_lines
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

# Counting every line costs Loki five times what a filtered count does.
_MAX_BYTES_COUNTED_IN_FULL = 50e6


class Loki:
    """Serves one run: it keeps the streams of the span that it was first asked about."""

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
        self._skipped: frozenset[str] = frozenset()
        self._is_loud = False
        self._by_service: dict[str, list[Values]] | None = None
        self._keys: dict[Values, str | None] = {}

    def services(self, span: Span, context: Context) -> set[str]:
        streams = self._find(span, context)
        return {streams.sighting(group).name for group in streams.groups} if streams else set()

    def labels_used(self, span: Span, context: Context) -> dict[str, list[str]]:
        streams = self._find(span, context)
        return {"streams": list(streams.by)} if streams else {}

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        if not (streams := self._find(span, context)):
            return []
        for note in unusable_notes(self.name, self._matchers, streams.labels):
            context.note_gap(note)
        tally = partial(self._tally, partial(logql.sizes, streams.by), (), context=context)
        everything = logql.selector(streams.selecting(streams.groups))
        indexed = self._api(context).indexed_bytes(everything, streams.by[0], span)
        sizes = dict.fromkeys(filter(None, map(self._key, sorted(streams.groups))), 0.0)
        sizes |= bytes_by_service(tally, span, indexed, self._budget.has_room_for)
        self._is_loud = sum(sizes.values()) > _MAX_BYTES_COUNTED_IN_FULL
        self._skipped = frozenset(sizes) - {*self._budget.reserve(sizes, wanted)}
        return sorted(self._skipped, key=lambda name: (-sizes[name], name))

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        if not (streams := self._find(span, context)):
            return [LineCounts({}) for _ in filters]

        def count_one(line_filter: LineFilter) -> LineCounts:
            query = partial(
                logql.counts, streams.by, line_filter=line_filter, level_label=streams.level_label
            )
            if self._is_loud and line_filter == LineFilter():
                return self._estimate(query, span, step, context)
            return self._tally(query, line_filter.services, span, step, context)

        return side_by_side(count_one, filters, PARALLEL_QUERIES)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        if not requests or not (streams := self._find(requests[0].span, context)):
            return [[] for _ in requests]

        def read_one(request: LineRequest) -> list[LogLine]:
            if not (groups := self._groups(request.filter.services)):
                return []
            query = logql.lines(streams.selecting(groups), request.filter, streams.level_label)
            entries = self._api(context).earliest(query, request.span, request.limit)
            return [
                LogLine(nanoseconds / 1e9, service, text, _stream(labels))
                for nanoseconds, text, labels in entries
                if (service := self._wanted(streams.values_in(labels), request.filter.services))
            ]

        return side_by_side(read_one, requests, PARALLEL_QUERIES)

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        if not (streams := self._streams) or not (groups := self._groups(line_filter.services)):
            return ""
        return logql.counts(
            streams.by, streams.selecting(groups), line_filter, step, streams.level_label
        )

    def _api(self, context: Context) -> LokiApi:
        return LokiApi(self._server, context, self._limits, self._budget)

    def _find(self, span: Span, context: Context) -> Streams | None:
        with self._lock:
            if not self._streams:
                found = find_streams(
                    self._api(context), span, self._label, self._matchers, self._tenant
                )
                if found:
                    found.tell(self._directory)
                self._streams = found
            return self._streams

    def _key(self, group: Values) -> str | None:
        if group not in self._keys and self._streams:
            self._keys[group] = self._directory.key(self._streams.sighting(group))
        return self._keys.get(group)

    def _wanted(self, group: Values, services: Sequence[str]) -> str | None:
        key = self._key(group)
        return key if key not in self._skipped and (key in services or not services) else None

    def _groups(self, services: Sequence[str]) -> frozenset[Values]:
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
        estimated = steady_lines(partial(self._tally, query, (), context=context), span, step)
        others = sorted({key for g in self._groups(()) if (key := self._key(g))} - {*estimated})
        exact = self._tally(query, others, span, step, context).by_service if others else {}
        return LineCounts({**estimated, **exact})

    def _tally(
        self,
        query: Callable[..., str],
        services: Sequence[str],
        span: Span,
        step: int,
        context: Context,
    ) -> LineCounts:
        assert self._streams
        tallies: defaultdict[str, Counter[int]] = defaultdict(Counter)
        groups = self._groups(services)
        asked = (self._api(context), self._streams, groups, partial(query, step=step), span, step)
        for labels, steps in count_in_shards(*asked) if groups else ():
            if steps and (service := self._wanted(self._streams.values_in(labels), services)):
                tallies[service].update(steps)
        return LineCounts(dict(tallies))


def _stream(labels: dict[str, str]) -> str:
    # Loki files a trace's lines under different guessed levels; they are still one stream.
    return str(sorted(item for item in labels.items() if not item[0].endswith("level")))
