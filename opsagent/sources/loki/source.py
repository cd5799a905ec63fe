"""Loki as a log source. Loki does the counting, and only samples of lines are fetched."""

import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from opsagent.analysis.logs.levels import Level, find_marker
from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.errors import QueryRefusedError, SourceError
from opsagent.http.client import PARALLEL_QUERIES, HttpClient
from opsagent.sources.identity import (
    POD_LABELS,
    Labelling,
    ServiceDirectory,
    Sighting,
    with_workloads,
    workload_of,
)
from opsagent.sources.loki import api
from opsagent.sources.loki.api import (
    MAX_LISTED_SERVICES,
    Budget,
    Limits,
    LokiApi,
    LokiEntry,
    SeriesCounts,
    selector,
    shards,
)
from opsagent.sources.matchers import Matcher, alternatives, any_of, quoted, unusable_notes, usable
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, listed

# Loki 3 fills service_name from most of the others, in about this order.
_SERVICE_LABELS = (
    *("service_name", "service", "app", "application", "app_name", "app_kubernetes_io_name"),
    *("container", "container_name", "k8s_container_name", "component", "workload", "name", "job"),
)
_SERVICE_LIKE_LABEL = re.compile(r"(?i)\w*(service|svc|app|deployment|program|unit)\w*", re.A)
_FALLBACK_LABELS = ("pod", "k8s_pod_name")
_UNNAMED = "unknown_service"
_NAME_RANK = 1
_LEVEL_LABELS = ("severity_text", "level", "severity", "log_level")
_SAMPLED_LINES = 50

_TOO_MANY_SERIES = re.compile(r"maximum (?:number )?of series \((\d+)\)")
_MAX_SHARDS = 64

_SLICES, _SLICE_SHARE = 6, 1 / 200
_LATE_SECONDS = 60  # the newest lines may not have been ingested yet

# Counting every line costs Loki five times what a filtered count does.
_MAX_BYTES_COUNTED_IN_FULL = 50e6
_Group = tuple[str, ...]  # the values of the labels in `Streams.by`

_Query = Callable[[Sequence[str]], str]  # builds LogQL from stream matchers
# Counts lines or bytes by service, given a span and a step.
_CountFunction = Callable[[Span, int], LineCounts]


@dataclass(frozen=True)
class Streams:
    """How a Loki's streams are labelled, and the groups of them that make up services."""

    labels: frozenset[str]  # every label that the server has
    labelling: Labelling
    by: tuple[str, ...]  # the service's label, then those that tell namesakes apart
    matchers: tuple[str, ...]
    groups: frozenset[_Group]
    level_label: str  # set if the level is in a label and not in the lines
    workloads: Mapping[_Group, set[str]]  # the workloads whose pods write each group

    def values_in(self, labels: Mapping[str, str]) -> _Group:
        return tuple(labels.get(label, "") for label in self.by)

    def sighting(self, values: _Group) -> Sighting:
        labels = with_workloads(dict(zip(self.by, values, strict=True)))
        return self.labelling.sighting(labels) or Sighting(values[0], (), "Loki", _NAME_RANK)

    def register(self, directory: ServiceDirectory) -> None:
        directory.learn(map(self.sighting, self.groups))
        for group, workloads in self.workloads.items():
            for workload in workloads:
                directory.learn_workload(workload, self.sighting(group))

    def matchers_for(self, groups: frozenset[_Group]) -> list[str]:
        """Return matchers that select at least these groups."""
        narrowing = list(self._group_matchers(groups))
        named = narrowing and narrowing[0].startswith(f"{self.by[0]}=")
        return [*([] if named else [f'{self.by[0]}=~".+"']), *narrowing, *self.matchers]

    def _group_matchers(self, groups: frozenset[_Group]) -> Iterator[str]:
        for index, label in enumerate(self.by):
            values = {group[index] for group in groups}
            others = set() if len(groups) == 1 else {group[index] for group in self.groups} - values
            if (others or len(groups) == 1) and 0 < len(values) <= MAX_LISTED_SERVICES:
                yield any_of(label, values)
            elif 0 < len(others) <= MAX_LISTED_SERVICES:
                yield f"{label}!~{quoted(alternatives(sorted(others)))}"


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
        self._skipped: frozenset[str] = frozenset()
        self._is_high_volume = False
        self._by_service: dict[str, list[_Group]] | None = None
        self._keys: dict[_Group, str | None] = {}

    def services(self, span: Span, context: Context) -> set[str]:
        streams = self._discover(span, context)
        return {streams.sighting(group).name for group in streams.groups} if streams else set()

    def labels_used(self, span: Span, context: Context) -> dict[str, list[str]]:
        streams = self._discover(span, context)
        return {"streams": list(streams.by)} if streams else {}

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        if not (streams := self._discover(span, context)):
            return []
        for note in unusable_notes(self.name, self._matchers, streams.labels):
            context.note_gap(note)
        tally = partial(self._tally, partial(api.sizes, streams.by), (), context=context)
        everything = api.selector(streams.matchers_for(streams.groups))
        indexed = self._api(context).indexed_bytes(everything, streams.by[0], span)
        sizes = dict.fromkeys(filter(None, map(self._key, sorted(streams.groups))), 0.0)
        sizes |= _estimate_bytes(tally, span, indexed, self._budget.has_room_for)
        self._is_high_volume = sum(sizes.values()) > _MAX_BYTES_COUNTED_IN_FULL
        self._skipped = frozenset(sizes) - {*self._budget.reserve(sizes, wanted)}
        return sorted(self._skipped, key=lambda name: (-sizes[name], name))

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        if not (streams := self._discover(span, context)):
            return [LineCounts({}) for _ in filters]

        def count_one(line_filter: LineFilter) -> LineCounts:
            query = partial(
                api.counts, streams.by, line_filter=line_filter, level_label=streams.level_label
            )
            if self._is_high_volume and line_filter == LineFilter():
                return self._estimate(query, span, step, context)
            return self._tally(query, line_filter.services, span, step, context)

        return side_by_side(count_one, filters, PARALLEL_QUERIES)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        if not requests or not (streams := self._discover(requests[0].span, context)):
            return [[] for _ in requests]

        def read_one(request: LineRequest) -> list[LogLine]:
            if not (groups := self._groups(request.filter.services)):
                return []
            query = api.lines(streams.matchers_for(groups), request.filter, streams.level_label)
            entries = self._api(context).earliest(query, request.span, request.limit)
            return [
                LogLine(nanoseconds / 1e9, service, text, _stream_id(labels))
                for nanoseconds, text, labels in entries
                if (service := self._service(streams.values_in(labels), request.filter.services))
            ]

        return side_by_side(read_one, requests, PARALLEL_QUERIES)

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        if not (streams := self._streams) or not (groups := self._groups(line_filter.services)):
            return ""
        return api.counts(
            streams.by, streams.matchers_for(groups), line_filter, step, streams.level_label
        )

    def _api(self, context: Context) -> LokiApi:
        return LokiApi(self._server, context, self._limits, self._budget)

    def _discover(self, span: Span, context: Context) -> Streams | None:
        with self._lock:
            if not self._streams:
                loki = self._api(context)
                streams = _find_streams(loki, span, self._label, self._matchers, self._tenant)
                if streams:
                    streams.register(self._directory)
                self._streams = streams
            return self._streams

    def _key(self, group: _Group) -> str | None:
        if group not in self._keys and self._streams:
            self._keys[group] = self._directory.key(self._streams.sighting(group))
        return self._keys.get(group)

    def _service(self, group: _Group, services: Sequence[str]) -> str | None:
        key = self._key(group)
        return key if key not in self._skipped and (key in services or not services) else None

    def _groups(self, services: Sequence[str]) -> frozenset[_Group]:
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
        estimated = _estimate_lines(partial(self._tally, query, (), context=context), span, step)
        others = sorted(set(filter(None, map(self._key, self._groups(())))) - {*estimated})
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
        args = (self._api(context), self._streams, groups, partial(query, step=step), span, step)
        for labels, steps in _count_in_shards(*args) if groups else ():
            if steps and (service := self._service(self._streams.values_in(labels), services)):
                tallies[service].update(steps)
        return LineCounts(dict(tallies))


def _find_streams(
    api: LokiApi, span: Span, label: str | None, filters: Sequence[Matcher], tenant: str
) -> Streams | None:
    """Find the label that names services, and where each runs. Return None if there are no logs."""
    if not (present := api.labels(span)):
        return None
    label, names = _service_label(api, span, present, label)
    labelling = Labelling("Loki", (label,), tenant=tenant, rank=_NAME_RANK)
    matchers = usable(filters, present)
    everything = selector([f'{label}=~".+"', *matchers])
    level = _level_label(api.latest(everything, span, _SAMPLED_LINES))
    by = (label, *(key for key in labelling.address_labels if key in present and key != label))
    pod = next((key for key in POD_LABELS if key in present and key != label), "")
    groups: dict[_Group, set[str]] = {(name,): set() for name in names}
    # Only the series endpoint shows which labels go together, or in Loki 2 accepts a selector.
    if matchers or pod or len(by) > 1:
        groups = {}
        for stream in api.streams(everything, span):
            workloads = groups.setdefault(tuple(stream.get(key, "") for key in by), set())
            workloads.update([workload_of(stream[pod])] if pod in stream else ())
    return Streams(
        frozenset(present), labelling, by, tuple(matchers), frozenset(groups), level, groups
    )


def _level_label(sample: list[LokiEntry]) -> str:
    """Return the label that holds the level if the lines do not, as with OTLP or journald.

    It may be structured metadata, which only a sample of lines reveals.
    """
    for label in _LEVEL_LABELS:
        stated = [find_marker(entry.text).level for entry in sample if entry.labels.get(label)]
        if stated.count(Level.UNKNOWN) > len(stated) / 2:
            return label
    return ""


def _service_label(
    api: LokiApi, span: Span, present: set[str], configured: str | None
) -> tuple[str, set[str]]:
    """Return the first likely label that tells services apart, and its values."""
    likely = [label for label in _SERVICE_LABELS if label in present]
    likely += sorted(n for n in present - {*likely} if _SERVICE_LIKE_LABEL.fullmatch(n))
    single = None
    for label in present & {configured} if configured else likely:
        values = api.values(label, span)
        if len(values - {_UNNAMED}) > 1:
            return label, values
        single = single or ((label, values) if values - {_UNNAMED} else None)
    if single:
        return single
    if not configured and (pods := next((key for key in _FALLBACK_LABELS if key in present), None)):
        return pods, api.values(pods, span)
    lacking = f"no label {configured}" if configured else "no label that seems to name a service"
    raise SourceError(
        f"{api.server.name} has {lacking}; it has {listed(sorted(present))}.",
        "Set OPSAGENT_LOKI_SERVICE_LABEL to the right one.",
    )


def _count_in_shards(
    api: LokiApi, streams: Streams, groups: frozenset[_Group], query: _Query, span: Span, step: int
) -> list[SeriesCounts]:
    """Run a count in as many parts as Loki's series limit requires."""
    matchers, limit = streams.matchers_for(groups), api.limits.series
    selectors = [matchers]
    if len(groups) > limit:
        patterns = shards(Counter(group[0] for group in groups), limit)
        selectors = [[*matchers, f"{streams.by[0]}=~{quoted(pattern)}"] for pattern in patterns]
    try:
        answers = side_by_side(
            lambda shard: api.counts(query(shard), span, step), selectors, PARALLEL_QUERIES
        )
    except QueryRefusedError as error:
        if not (match := _TOO_MANY_SERIES.search(error.server_message)):
            raise
        if len(groups) <= min(limit, int(match[1])) and groups != streams.groups:
            # There were too many groups to list, so the selector matched others as well.
            return _count_in_shards(api, streams, streams.groups, query, span, step)
        lower = int(match[1]) if int(match[1]) < limit else min(limit, len(groups)) // 2
        if not lower or len(groups) / lower > _MAX_SHARDS:
            raise
        api.limits.series = min(api.limits.series, lower)
        return _count_in_shards(api, streams, groups, query, span, step)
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
    return str(sorted(item for item in labels.items() if not item[0].endswith("level")))
