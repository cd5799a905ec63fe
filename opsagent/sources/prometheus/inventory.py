"""Finds which metric families and other metrics a server has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from opsagent.domain.evidence import Gap
from opsagent.domain.signals import Signal
from opsagent.errors import QueryRefusedError, SourceError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import (
    SERVICE_LABELS,
)
from opsagent.sources.in_memory import unread_metrics_gap
from opsagent.sources.metric_names import is_counter, words_for, words_in
from opsagent.sources.prometheus.api import (
    PrometheusApi,
)
from opsagent.sources.prometheus.catalogue import (
    Family,
    FamilyQueries,
    built_in_families,
)
from opsagent.sources.prometheus.discovery import FamilySeries, SeriesDiscovery
from opsagent.sources.prometheus.names import list_metrics
from opsagent.sources.prometheus.promql import Dialect, metrics_in, without_unit
from opsagent.sources.prometheus.request_metrics import request_families
from opsagent.sources.prometheus.shapes import Shapes
from opsagent.sources.prometheus.templates import family_queries
from opsagent.sources.prometheus.uncatalogued import (
    may_count_requests,
    named_queries,
    unclaimed,
    unknown_metrics,
)
from opsagent.util.concurrency import side_by_side, start_thread
from opsagent.util.units import Span, listed

_MAX_NAMED_METRICS = 40
_MAX_SURVEYED_METRICS = 200


@dataclass
class Inventory:
    """The families and other metrics that a server has in a span."""

    span: Span
    dialect: Dialect
    query_sets: list[FamilyQueries]
    listing_gaps: list[Gap]
    unknown: list[str]  # the metrics that can only be checked for sudden changes
    has_all_names: bool = True  # false if the server has too many, or refuses to list them
    use_index: bool = True  # the server answers look-ups by a selector with no metric name
    # Cached per family, so that a retry after a timeout does not repeat finished work.
    _discovered: dict[int, FamilySeries | None] = field(default_factory=dict)
    _failures: dict[int, SourceError] = field(default_factory=dict)

    @classmethod
    def of(
        cls, api: PrometheusApi, span: Span, families: Mapping[str, Family], label: str | None
    ) -> "Inventory":
        labels = start_thread(partial(api.label_names, span), "query")
        metrics, cut_short = list_metrics(api, span, families)
        dialect = Dialect(metrics, labels.result())
        candidates = cache(partial(_request_candidates, dialect, families))
        # With too many names, each answer from the index could be as long as the list of all.
        shapes = Shapes(api, span, dialect, candidates, use_index=not cut_short)
        query_sets = _queries_of(families, shapes)
        turned_off = [
            dialect.stored_as(metric)
            for name, family in built_in_families().items()
            if name not in families
            for metric in family.request_metrics
        ]

        def left() -> set[str]:
            return unclaimed(dialect, [*turned_off, *_metrics_read(query_sets, dialect)])

        shaped = request_families(set(filter(may_count_requests, left())), shapes)
        query_sets += _queries_of(shaped, shapes)
        named, unread = named_queries(left(), shapes)
        query_sets += named[:_MAX_NAMED_METRICS]
        unknown = unknown_metrics(dialect, _metrics_read(query_sets, dialect))
        # A counter that is read without its statuses may still show failures in a label.
        unknown[:0] = (
            metric
            for queries in query_sets
            if not (queries.requests and queries.requests.failures is not None)
            if is_counter(metric := dialect.stored_as(metrics_in(queries.presence)[0]))
            if metric in shapes.status_labels
            or any(probe.meaning.signal is Signal.TRAFFIC for probe in queries.probes)
        )
        if label:
            query_sets = [_with_service_label(label, queries) for queries in query_sets]
        left_out = unread | {queries.name for queries in named[_MAX_NAMED_METRICS:]}
        gaps = [Gap(text=unread_metrics_gap(left_out), signal=Signal.OTHER)] if left_out else []
        gaps += [cut_short] if cut_short else []
        return cls(span, dialect, query_sets, gaps, unknown, not cut_short, shapes.use_index)

    @property
    def gaps(self) -> list[Gap]:
        """What could not be listed or discovered."""
        texts = [
            f"Could not read the metrics of {self.query_sets[index].name}: {error}"
            for index, error in sorted(self._failures.items())
        ]
        texts += [found.unread for _, found in sorted(self._discovered.items()) if found]
        return [*self.listing_gaps, *(Gap(text=text, partial=True) for text in texts if text)]

    @property
    def unread(self) -> list[str]:
        """All the metrics that no signal is read from."""
        further = (query for queries in self.query_sets for query in queries.family.further_queries)
        read = [self.dialect.stored_as(name) for query in further for name in metrics_in(query)]
        read += ["ALERTS", *_metrics_read(self.query_sets, self.dialect)]
        return sorted(unclaimed(self.dialect, read))

    def discover_all(
        self, api: PrometheusApi, discoverer: SeriesDiscovery, filtered_by: Sequence[str]
    ) -> list[FamilySeries]:
        def discover(index: int, unfiltered: bool = False) -> None:
            queries = self.query_sets[index]
            try:
                found = discoverer.discover(queries, api, self.span, unfiltered=unfiltered)
            except SourceError as error:
                self._failures[index] = error
                if isinstance(error, QueryRefusedError):  # any other failure may pass
                    self._discovered[index] = None
            else:
                self._discovered[index] = found
                self._failures.pop(index, None)

        missing = [index for index in range(len(self.query_sets)) if index not in self._discovered]
        unlabelled = self._unlabelled(api, filtered_by, missing) if filtered_by and missing else []
        side_by_side(discover, [i for i in missing if i not in unlabelled], PARALLEL_QUERIES)
        discoverer.identify(list(filter(None, self._discovered.values())), api, self.span)
        side_by_side(partial(discover, unfiltered=True), unlabelled, PARALLEL_QUERIES)
        discoverer.identify(list(filter(None, self._discovered.values())), api, self.span)
        # If every query failed, the server is down: that is an error, not a gap.
        if self._failures and not self._discovered:
            raise self._failures[min(self._failures)]
        return [found for _, found in sorted(self._discovered.items()) if found and found.members]

    def _unlabelled(self, api: PrometheusApi, labels: Sequence[str], ids: list[int]) -> list[int]:
        """Return the families that have none of these labels, as cAdvisor has no `team`."""
        stored = self.dialect.stored_as
        metrics = {i: stored(metrics_in(self.query_sets[i].presence)[0]) for i in ids}
        shapes = Shapes(api, self.span, self.dialect, list, self.use_index)
        if (bare := shapes.without_labels(labels, sorted({*metrics.values()}))) is None:
            text = (
                f"Could not tell which metrics lack {listed(list(labels))}, so those were not read."
            )
            if (gap := Gap(text=text, partial=True)) not in self.listing_gaps:
                self.listing_gaps.append(gap)
        return [i for i in ids if metrics[i] in (bare or ())]


def _request_candidates(dialect: Dialect, families: Mapping[str, Family]) -> list[str]:
    """Return the metrics whose labels are worth a query of their own, likeliest first."""
    known = {
        dialect.stored_as(spelling)
        for family in families.values()
        for base in (*family.requests, *family.failures, *family.duration)
        for name in (base, f"{base}_count")
        for spelling in (name, without_unit(name))
        if dialect.has(spelling)
    }
    counting = {"total", *words_for("counter")}
    others = (
        name
        for name in dialect.metrics - known
        if ":" in name or (may_count_requests(name) and counting.intersection(words_in(name)))
        if not name.endswith(("_bucket", "_sum", "_max", "_created"))
    )
    ranked = sorted(others, key=lambda n: (words_for("requests").isdisjoint(words_in(n)), n))
    return [*sorted(known), *ranked[:_MAX_SURVEYED_METRICS]]


def _queries_of(families: Mapping[str, Family], shapes: Shapes) -> list[FamilyQueries]:
    return [
        queries
        for name, family in families.items()
        for queries in family_queries(name, family, shapes.dialect, shapes.status_labels)
    ]


def _metrics_read(query_sets: Sequence[FamilyQueries], dialect: Dialect) -> list[str]:
    templates = (probe.query for queries in query_sets for probe in queries.probes)
    return [dialect.stored_as(metric) for text in templates for metric in metrics_in(text)]


def _with_service_label(label: str, queries: FamilyQueries) -> FamilyQueries:
    """Apply the user's service label in place of the default ones, but not of a family's own."""
    family = queries.family
    changes: dict[str, Sequence[str]] = {
        key: (label,) for key in ("service", "caller") if getattr(family, key) == SERVICE_LABELS
    }
    return replace(queries, family=family.model_copy(update=changes))
