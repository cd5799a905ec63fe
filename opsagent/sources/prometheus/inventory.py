"""Finds which metric families and other metrics a server has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from opsagent.domain.evidence import Gap
from opsagent.domain.signals import Signal
from opsagent.errors import QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import (
    SERVICE_LABELS,
)
from opsagent.sources.in_memory import unread_metrics_gap
from opsagent.sources.metric_names import is_counter
from opsagent.sources.prometheus.api import (
    PrometheusApi,
)
from opsagent.sources.prometheus.catalogue import (
    Family,
    FamilyQueries,
    built_in_families,
)
from opsagent.sources.prometheus.discovery import FamilySeries, SeriesDiscovery
from opsagent.sources.prometheus.promql import Dialect, QueryShape, metrics_in, underscored
from opsagent.sources.prometheus.request_metrics import request_families
from opsagent.sources.prometheus.shapes import Shapes
from opsagent.sources.prometheus.templates import family_queries
from opsagent.sources.prometheus.uncatalogued import (
    may_count_requests,
    named_queries,
    unclaimed,
    unknown_metrics,
)
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

_MAX_NAMED_METRICS = 40


@dataclass
class Inventory:
    """The families and other metrics that a server has in a span."""

    span: Span
    dialect: Dialect
    query_sets: list[FamilyQueries]
    gaps: list[Gap]
    unknown: list[str]  # the metrics that can only be checked for sudden changes
    # Cached per family, so that a retry after a timeout does not repeat finished work.
    _discovered: dict[int, FamilySeries | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls, api: PrometheusApi, span: Span, families: Mapping[str, Family], label: str | None
    ) -> "Inventory":
        calls = (partial(api.metric_names, span), partial(api.label_names, span))
        metrics, labels = side_by_side(lambda call: call(), calls, PARALLEL_QUERIES)
        dialect = Dialect(metrics, labels)
        shapes = Shapes(api, span, dialect)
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
        return cls(span, dialect, query_sets, gaps, unknown)

    @property
    def unread(self) -> list[str]:
        """All the metrics that no signal is read from."""
        limits = (rule.query for queries in self.query_sets for rule in queries.family.limits)
        read = [self.dialect.stored_as(name) for query in limits for name in metrics_in(query)]
        read += ["ALERTS", *_metrics_read(self.query_sets, self.dialect)]
        return sorted(unclaimed(self.dialect, read))

    def discover_all(
        self, api: PrometheusApi, discoverer: SeriesDiscovery, filtered_by: Sequence[str]
    ) -> list[FamilySeries]:
        def discover(index: int, unfiltered: bool = False) -> None:
            queries, result = self.query_sets[index], None
            try:
                result = discoverer.discover(queries, api, self.span, unfiltered=unfiltered)
            except QueryRefusedError as error:
                text = f"Could not read the metrics of {queries.name}: {error}"
                self.gaps.append(Gap(text=text, partial=True))
            self._discovered[index] = result

        missing = [index for index in range(len(self.query_sets)) if index not in self._discovered]
        unlabelled = self._unlabelled(api, filtered_by, missing) if filtered_by and missing else []
        side_by_side(discover, [i for i in missing if i not in unlabelled], PARALLEL_QUERIES)
        discoverer.identify(list(filter(None, self._discovered.values())), api, self.span)
        side_by_side(partial(discover, unfiltered=True), unlabelled, PARALLEL_QUERIES)
        discoverer.identify(list(filter(None, self._discovered.values())), api, self.span)
        return [found for _, found in sorted(self._discovered.items()) if found and found.members]

    def _unlabelled(self, api: PrometheusApi, labels: Sequence[str], ids: list[int]) -> list[int]:
        """Return the families that have none of these labels, as cAdvisor has no `team`."""
        selectors = [
            self.dialect.render(f'{{{label}!=""}}', QueryShape([], [], 0, 0)) for label in labels
        ]
        having = set(map(underscored, api.metric_names(self.span, selectors)))
        metrics = {i: metrics_in(self.query_sets[i].presence)[0] for i in ids}
        return [i for i in ids if self.dialect.stored_as(metrics[i]) not in having]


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
