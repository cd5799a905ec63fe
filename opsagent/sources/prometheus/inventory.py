"""Finds out which families a server has, and takes their census."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from opsagent.domain.evidence import Gap
from opsagent.domain.signals import Signal
from opsagent.errors import QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity.sightings import SERVICE_LABELS
from opsagent.sources.metric_names import is_counter
from opsagent.sources.prometheus.api import PrometheusApi
from opsagent.sources.prometheus.catalogue import STATUS_LABELS, Family
from opsagent.sources.prometheus.census import FamilySeries, SeriesDiscovery
from opsagent.sources.prometheus.generic import generic_kits, unclaimed, worth_a_look
from opsagent.sources.prometheus.probes import FamilyQueries, kits_of
from opsagent.sources.prometheus.promql import Dialect, QueryShape, metrics_in, underscored
from opsagent.sources.table import unread_metrics_gap
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

_MAX_GENERIC = 40


@dataclass
class Inventory:
    span: Span
    dialect: Dialect
    kits: list[FamilyQueries]
    gaps: list[Gap]
    unknown: list[str]  # the metrics that can only be checked for sudden changes
    # Kept one by one, so that what one deadline cuts short, the next need not repeat.
    _taken: dict[int, FamilySeries | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls, api: PrometheusApi, span: Span, families: Mapping[str, Family], label: str | None
    ) -> "Inventory":
        asks = (partial(api.metric_names, span), partial(api.label_names, span))
        dialect = Dialect(*side_by_side(lambda ask: ask(), asks, PARALLEL_QUERIES))
        kits = [kit for name, one in families.items() for kit in kits_of(name, one, dialect)]
        claimed = [m for kit in kits for probe in kit.probes for m in metrics_in(probe.query)]
        names = unclaimed(dialect, [dialect.stored_as(metric) for metric in claimed])
        generic, unread = generic_kits(names, _with_status(api, span, dialect, names), dialect)
        kits += generic[:_MAX_GENERIC]
        read = [m for kit in kits for probe in kit.probes for m in metrics_in(probe.query)]
        unknown = worth_a_look(dialect, [dialect.stored_as(metric) for metric in read])
        # Where nothing is known to mark a failure, some other label may.
        unknown[:0] = (
            metric
            for kit in kits
            if not (kit.requests and kit.requests.failures is not None)
            if any(probe.meaning.signal is Signal.TRAFFIC for probe in kit.probes)
            if is_counter(metric := dialect.stored_as(metrics_in(kit.witness)[0]))
        )
        named = [_named_by(label, kit) for kit in kits] if label else kits
        left_out = unread | {kit.name for kit in generic[_MAX_GENERIC:]}
        gaps = [Gap(text=unread_metrics_gap(left_out), signal=Signal.OTHER)] if left_out else []
        return cls(span, dialect, named, gaps, unknown)

    def censuses(
        self, api: PrometheusApi, taker: SeriesDiscovery, filtered_by: Sequence[str]
    ) -> list[FamilySeries]:
        def take(index: int, unfiltered: bool = False) -> None:
            try:
                kit = self.kits[index]
                self._taken[index] = taker.take(kit, api, self.span, unfiltered=unfiltered)
            except QueryRefusedError as error:
                self._taken[index] = None
                text = f"Could not read the metrics of {self.kits[index].name}: {error}"
                self.gaps.append(Gap(text=text, partial=True))

        missing = [index for index in range(len(self.kits)) if index not in self._taken]
        unlabelled = self._lacking(api, filtered_by, missing) if filtered_by and missing else []
        side_by_side(take, [one for one in missing if one not in unlabelled], PARALLEL_QUERIES)
        side_by_side(partial(take, unfiltered=True), unlabelled, PARALLEL_QUERIES)
        return [one for _, one in sorted(self._taken.items()) if one and one.members]

    def _lacking(self, api: PrometheusApi, labels: Sequence[str], kits: list[int]) -> list[int]:
        """cAdvisor, say, knows nothing of the team that an application's metrics name."""
        selectors = [
            self.dialect.render(f'{{{one}!=""}}', QueryShape([], [], 0, 0)) for one in labels
        ]
        having = set(map(underscored, api.metric_names(self.span, selectors)))
        witnesses = {index: metrics_in(self.kits[index].witness)[0] for index in kits}
        return [
            i for i, metric in witnesses.items() if self.dialect.stored_as(metric) not in having
        ]


def _named_by(label: str, kit: FamilyQueries) -> FamilyQueries:
    """The user's label replaces the guesses, but not a family's own, such as Istio's."""
    family = kit.family
    changes: dict[str, Sequence[str]] = {
        key: (label,) for key in ("service", "caller") if getattr(family, key) == SERVICE_LABELS
    }
    return replace(kit, family=family.model_copy(update=changes))


def _with_status(api: PrometheusApi, span: Span, dialect: Dialect, names: set[str]) -> set[str]:
    labels = [label for label in STATUS_LABELS if label in dialect.labels]
    if not (names and labels):
        return set()
    selectors = [
        dialect.render(f'{{{one}=~"[1-5](..)"}}', QueryShape([], [], 0, 0)) for one in labels
    ]
    return set(map(underscored, api.metric_names(span, selectors)))
