"""Finds which metric families a server has, and which services have them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median_low

from opsagent.domain.evidence import Gap
from opsagent.domain.signals import Signal
from opsagent.errors import QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import (
    POD_LABELS,
    SERVICE_LABELS,
    Labelling,
    ServiceDirectory,
    Sighting,
    with_workloads,
)
from opsagent.sources.in_memory import unread_metrics_gap
from opsagent.sources.metric_names import is_counter
from opsagent.sources.prometheus.api import (
    USUAL_SCRAPE,
    Dialect,
    PrometheusApi,
    QueryShape,
    Row,
    as_scrape_interval,
    metrics_in,
    underscored,
)
from opsagent.sources.prometheus.catalogue import STATUS_LABELS, Family, FamilyQueries, kits_of
from opsagent.sources.prometheus.uncatalogued import generic_kits, unclaimed, worth_a_look
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import MINUTE, Span

_RELAY_LABELS = {"exported_job", "exported_service", "exported_pod"}
_COLLECTOR = re.compile(r"otel|opentelemetry|alloy|grafana-agent|pushgateway")
_NAMESPACES = ("namespace", "kubernetes_namespace")
_OF_THE_TARGET = ("service", "pod", "kubernetes_pod_name", "container", "app", "component")

_REACH = 10 * MINUTE
_MAX_LOOKS = 24
_TARGET_LABELS = ("job", "instance")
_OF_A_KUBERNETES_SERVICE = ("job", "service", "endpoint")
# Whose spelling of a name is shown: a service's own, then a log's or a pod's, then a proxy's.
_OUTSIDE_RANK = 2

_MAX_GENERIC = 40
_Labels = Mapping[str, str]


def own_labels(
    rows: Sequence[_Labels], all_relayed: bool, wanted_namespaces: Collection[str]
) -> list[tuple[dict[str, str], bool]]:
    """Each row without what describes its relay, and whether it came through one."""
    honoured = _honoured(rows)
    relayed = [
        all_relayed or is_honoured or not _RELAY_LABELS.isdisjoint(row)
        for row, is_honoured in zip(rows, honoured, strict=True)
    ]
    # One namespace on all that is passed on is probably the relay's.
    passed_on = [row for row, is_relayed in zip(rows, relayed, strict=True) if is_relayed]
    namespaces = {row[label] for row in passed_on for label in _NAMESPACES if label in row}
    trusted = len(namespaces) > 1 or not namespaces.isdisjoint(wanted_namespaces)
    own = []
    for row, is_honoured, is_relayed in zip(rows, honoured, relayed, strict=True):
        dropped = _OF_THE_TARGET * is_honoured + _NAMESPACES * (is_relayed and not trusted)
        own.append(({k: value for k, value in row.items() if k not in dropped}, is_relayed))
    return own


def _honoured(rows: Sequence[_Labels]) -> list[bool]:
    """With honor_labels, `job` names the service, and one target shows many jobs."""
    targets = [(row.get("service", ""), row.get("pod", "")) for row in rows]
    jobs = defaultdict(set)
    for target, row in zip(targets, rows, strict=True):
        jobs[target].add(row.get("job", ""))
    return [
        (all(target) and len(jobs[target]) > 1)
        or bool(
            _COLLECTOR.search(" ".join(target)) and not _COLLECTOR.search(row.get("job", "otel"))
        )
        for target, row in zip(targets, rows, strict=True)
    ]


def is_scraped_twice(rows: Sequence[_Labels]) -> bool:
    """As a pod is that stands behind two Kubernetes Services."""
    jobs = defaultdict(set)
    for row in rows:
        if row.get("pod") and row.get("instance"):
            jobs[row["pod"], row["instance"]].add(row.get("job"))
    return any(len(some) > 1 for some in jobs.values())


@dataclass(slots=True)
class FamilyMember:
    """The series of a family that share their naming labels."""

    labels: dict[str, str]
    sighting: Sighting
    service: str = ""  # its name in the run, once all sources have been heard
    scrape: int = 0
    targets: set[tuple[str, str]] = field(default_factory=set)  # job and instance
    replicas: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class FamilySeries:
    kit: FamilyQueries
    labelling: Labelling
    labels: tuple[str, ...]  # those that name or place a service of this family
    matchers: tuple[str, ...]
    members: list[FamilyMember]
    copies: tuple[str, ...]  # labels in which two scrapes of one target differ
    held: Span  # from before the first sample to the end of the span asked about
    surveyed: Span  # the span asked about; nothing is known of the time before it

    def covered(self, span: Span) -> Span:
        """Data that is minutes old must not get the steps that suit hours."""
        known = span.end == self.surveyed.end and span.start >= self.surveyed.start
        return span.within(self.held) if known else span


@dataclass(frozen=True)
class SeriesDiscovery:
    dialect: Dialect
    directory: ServiceDirectory
    matchers: Sequence[str]
    tenant: str

    def take(
        self, kit: FamilyQueries, api: PrometheusApi, span: Span, *, unfiltered: bool
    ) -> FamilySeries:
        """Where a family lacks the filter's labels, the others choose its services."""
        family = kit.family
        rank = _OUTSIDE_RANK * bool(family.seen or "instance" in family.service)
        named = Labelling("Prometheus", family.service, family.namespace, self.tenant, rank)
        calling = Labelling("Prometheus", family.caller, family.caller_namespace, self.tenant, rank)
        wanted = [*named.service, *named.address_labels, *family.replica_labels]
        wanted += [*calling.service, *calling.address_labels] if family.caller else []
        wanted += [] if family.seen else [*_TARGET_LABELS, "exported_job"]
        by = [label for label in dict.fromkeys(wanted) if label in self.dialect.labels]
        matchers = (*(() if unfiltered else self.matchers), *filter(None, [family.where]))
        reach = max(_REACH, math.ceil(span.seconds / _MAX_LOOKS / _REACH) * _REACH)
        rows = []
        if self.dialect.labels.intersection(family.service):
            end = math.floor(span.end)
            looks = Span(end - math.ceil(span.seconds / reach - 1) * reach, end)
            template = f"max by ($by) (count_over_time({kit.witness}[$range]))"
            promql = self.dialect.render(template, QueryShape(by, matchers, reach, reach))
            rows = api.query_range(promql, looks, reach)
        raw = [row.labels for row in rows]
        own = own_labels(raw, family.relayed, self.directory.namespaces)
        naming = {named.naming(labels) for labels, _ in own}
        placing = {one for one in named.address_labels if any(one in labels for labels, _ in own)}
        labels = tuple(label for label in by if label in naming | placing)
        twice = not family.seen and is_scraped_twice([one for one, relayed in own if not relayed])
        copies = tuple(one for one in _OF_A_KUBERNETES_SERVICE if twice and one not in labels)
        begins = min((float(row.times[0]) for row in rows), default=0) - reach
        census = FamilySeries(
            kit, named, labels, matchers, [], copies, Span(begins, span.end), span
        )
        members: dict[tuple[str, ...], FamilyMember] = {}
        for row, (exposed, relayed) in zip(rows, own, strict=True):
            plain = with_workloads(exposed)
            sighting = named.sighting({label: plain.get(label, "") for label in labels})
            if not sighting or (unfiltered and not self.directory.knows(sighting)):
                continue
            grouped = with_workloads({label: row.labels.get(label, "") for label in labels})
            member = members.setdefault(tuple(grouped.values()), FamilyMember(grouped, sighting))
            _count_in(member, row, reach, family.replica_labels)
            if caller := calling.sighting(plain):
                self.directory.learn_call(caller, sighting)
            if not (family.seen or relayed):
                self._note_target(member, plain, serves=bool(kit.requests))
        census.members.extend(members.values())
        self._fill_in_scrapes(census, api, span)
        self.directory.learn(member.sighting for member in census.members)
        return census

    def _note_target(self, member: FamilyMember, labels: Mapping[str, str], serves: bool) -> None:
        member.targets.add((labels.get("job", ""), labels.get("instance", "")))
        workload = next((labels[label] for label in POD_LABELS if label in labels), None)
        if workload and serves and not member.sighting.is_workload:
            self.directory.learn_workload(workload, member.sighting)

    def _fill_in_scrapes(self, census: FamilySeries, api: PrometheusApi, span: Span) -> None:
        if unknown := [member for member in census.members if not member.scrape]:
            known = [member.scrape for member in census.members if member.scrape]
            usual = median_low(known) if known else self._scrape_of_young_data(census, api, span)
            for member in unknown:
                member.scrape = usual

    def _scrape_of_young_data(self, census: FamilySeries, api: PrometheusApi, span: Span) -> int:
        """The time between two samples over the number of samples between them."""
        step = max(1, int(span.seconds // _MAX_LOOKS))
        looks = Span(span.end // 1 - _MAX_LOOKS * step, span.end // 1)
        shape = QueryShape([], census.matchers, _REACH, step)
        selector = self.dialect.selector(census.kit.witness, shape)
        for reach in ("10m", "1m", "10s"):
            elapsed = f"timestamp({selector}) - timestamp({selector} offset {reach})"
            promql = f"min(({elapsed}) / count_over_time({selector}[{reach}]) > 0)"
            if rows := api.query_range(promql, looks, step):
                return as_scrape_interval(float(rows[0].values.min()))
        return USUAL_SCRAPE


def _count_in(member: FamilyMember, row: Row, reach: int, replica_labels: Sequence[str]) -> None:
    member.replicas.add(replica_in(row.labels, replica_labels)[1])
    if len(row.values) > 2:  # only then is one of the looks sure to be full
        scrape = as_scrape_interval(reach / max(1.0, row.values.max()))
        member.scrape = min(member.scrape or scrape, scrape)


def replica_in(labels: Mapping[str, str], candidates: Sequence[str]) -> tuple[str, str]:
    return next(((label, labels[label]) for label in candidates if labels.get(label)), ("", ""))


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
