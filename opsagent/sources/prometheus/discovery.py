"""Finds which services have a family of metrics, and the labels that name them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import median_low

from opsagent.domain.products import is_exporter, without_exporter
from opsagent.errors import OutOfTimeError
from opsagent.sources.identity import (
    POD_LABELS,
    Labelling,
    ServiceDirectory,
    Sighting,
    with_workloads,
)
from opsagent.sources.prometheus.api import (
    DEFAULT_SCRAPE_SECONDS,
    PrometheusApi,
    Row,
    as_scrape_interval,
)
from opsagent.sources.prometheus.catalogue import (
    FamilyQueries,
)
from opsagent.sources.prometheus.components import ComponentNamer
from opsagent.sources.prometheus.promql import Dialect, QueryShape
from opsagent.sources.prometheus.splitting import SplitQuery
from opsagent.util.units import MINUTE, Span, listed

_RELAY_LABELS = {"exported_job", "exported_service", "exported_pod"}
_COLLECTOR = re.compile(r"otel|opentelemetry|alloy|grafana-agent|pushgateway")
_NAMESPACE_LABELS = ("namespace", "kubernetes_namespace")
_RELAY_POD_LABELS = ("service", "pod", "kubernetes_pod_name", "container", "app", "component")

_MIN_STEP_SECONDS = 10 * MINUTE
_MAX_STEPS = 24
_TARGET_LABELS = ("job", "instance")
_KUBERNETES_SERVICE_LABELS = ("job", "service", "endpoint")
# A service's own spelling of its name is preferred, then a log's or a pod's, then a proxy's.
_OUTSIDE_RANK = 2

_Labels = Mapping[str, str]


@dataclass(slots=True)
class FamilyMember:
    labels: dict[str, str]
    sighting: Sighting
    service: str = ""  # its name in the run, once all sources are discovered
    scrape: int = 0
    targets: set[tuple[str, str]] = field(default_factory=set)  # job and instance
    replicas: set[str] = field(default_factory=set)


@dataclass(slots=True)
class FamilySeries:
    """What discovery found for one family: its members and the labels that identify them."""

    queries: FamilyQueries
    labelling: Labelling
    labels: tuple[str, ...]  # the labels that name or locate this family's services
    matchers: tuple[str, ...]
    members: list[FamilyMember]
    copies: tuple[str, ...]  # labels in which two scrapes of one target differ
    data_span: Span  # from before the first sample to the end of the span asked about
    surveyed: Span  # the span asked about; nothing is known of the time before it
    identified: bool = False  # its members have their final names, and the directory has them
    unread: str = ""  # a gap's text, if some of its series were refused and so are no members

    def covered(self, span: Span) -> Span:
        """Trim the span to where there is data, so that new data does not get a coarse step."""
        known = span.end == self.surveyed.end and span.start >= self.surveyed.start
        return span.within(self.data_span) if known else span


@dataclass(frozen=True)
class SeriesDiscovery:
    """Finds a family's services, labels, scrape intervals and callers, with one query."""

    dialect: Dialect
    directory: ServiceDirectory
    matchers: Sequence[str]
    tenant: str

    def discover(
        self, queries: FamilyQueries, api: PrometheusApi, span: Span, *, unfiltered: bool
    ) -> FamilySeries:
        """Discover one family's members. `identify` then adds them to the directory.

        `unfiltered` is for a family that lacks the `--label` filter's labels. It keeps only the
        services that other families have found.
        """
        family = queries.family
        rank = _OUTSIDE_RANK * bool(family.seen or "instance" in family.service)
        labelling = Labelling("Prometheus", family.service, family.namespace, self.tenant, rank)
        calling = Labelling("Prometheus", family.caller, family.caller_namespace, self.tenant, rank)
        wanted = [*labelling.service, *labelling.address_labels, *family.replica_labels]
        wanted += [*calling.service, *calling.address_labels] if family.caller else []
        wanted += [] if family.seen else [*_TARGET_LABELS, "exported_job"]
        by = [label for label in dict.fromkeys(wanted) if label in self.dialect.labels]
        matchers = (*(() if unfiltered else self.matchers), *filter(None, [family.where]))
        step = max(1, math.ceil(span.seconds / _MAX_STEPS / _MIN_STEP_SECONDS)) * _MIN_STEP_SECONDS
        rows, unread = list[Row](), ""
        if self.dialect.labels.intersection(family.service):
            end = math.floor(span.end)
            query_span = Span(end - math.ceil(span.seconds / step - 1) * step, end)
            template = f"max by ($by) (count_over_time({queries.presence}[$range]))"

            def ask(*narrowed: str) -> list[Row]:
                shape = QueryShape(by, [*matchers, *narrowed], step, step)
                return api.query_range(self.dialect.render(template, shape), query_span, step)

            dividing = (*family.service, *family.namespace)
            query = SplitQuery(api, self.dialect, span, queries.presence, dividing, ask)
            rows, unread = _rows_and_gap(query, queries.name)
        raw = [row.labels for row in rows]
        cleaned = _without_relay_labels(raw, family.relayed, self.directory.namespaces)
        naming = {labelling.naming(labels) for labels, _ in cleaned}
        placing = {key for labels, _ in cleaned for key in labels} & set(labelling.address_labels)
        labels = tuple(label for label in by if label in naming | placing)
        direct = [row for row, relayed in cleaned if not relayed]
        twice = not family.seen and _is_scraped_twice(direct)
        copies = tuple(key for key in _KUBERNETES_SERVICE_LABELS if twice and key not in labels)
        begins = min((float(row.times[0]) for row in rows), default=0) - step
        discovery = FamilySeries(
            queries, labelling, labels, matchers, [], copies, Span(begins, span.end), span
        )
        discovery.unread = unread
        members: dict[tuple[str, ...], FamilyMember] = {}
        # A service has a row for each replica.
        sighting_of = cache(lambda *pairs: labelling.sighting(dict(pairs)))
        for row, (exposed, relayed) in zip(rows, cleaned, strict=True):
            plain = with_workloads(exposed)
            sighting = sighting_of(*((label, plain.get(label, "")) for label in labels))
            if not sighting or (unfiltered and not self.directory.knows(sighting)):
                continue
            grouped = with_workloads({label: row.labels.get(label, "") for label in labels})
            member = members.setdefault(tuple(grouped.values()), FamilyMember(grouped, sighting))
            _add_row(member, row, step, family.replica_labels)
            if family.caller and (caller := calling.sighting(plain)):
                if is_exporter(caller.name):  # a proxy's, which stands for the proxy
                    caller = caller._replace(name=without_exporter(caller.name))
                self.directory.learn_call(caller, sighting)
            if not (family.seen or relayed):
                self._note_target(member, plain, serves=bool(queries.requests))
        discovery.members.extend(members.values())
        self._fill_in_scrapes(discovery, api, span)
        return discovery

    def identify(self, discoveries: Sequence[FamilySeries], api: PrometheusApi, span: Span) -> None:
        """Name the members of the families that are new, and add them to the directory."""
        new = [found for found in discoveries if not found.identified]
        ComponentNamer(api, self.dialect, self.directory, span).identify(new, discoveries)
        for discovery in new:
            discovery.identified = True

    def _note_target(self, member: FamilyMember, labels: Mapping[str, str], serves: bool) -> None:
        member.targets.add((labels.get("job", ""), labels.get("instance", "")))
        workload = next((labels[label] for label in POD_LABELS if label in labels), None)
        if workload and serves and not member.sighting.is_workload:
            self.directory.learn_workload(workload, member.sighting)

    def _fill_in_scrapes(self, discovery: FamilySeries, api: PrometheusApi, span: Span) -> None:
        if unknown := [member for member in discovery.members if not member.scrape]:
            known = [member.scrape for member in discovery.members if member.scrape]
            usual = median_low(known) if known else self._scrape_of_new_data(discovery, api, span)
            for member in unknown:
                member.scrape = usual

    def _scrape_of_new_data(self, discovery: FamilySeries, api: PrometheusApi, span: Span) -> int:
        """Estimate the scrape interval as the time between two samples over the samples between."""
        step = max(1, int(span.seconds // _MAX_STEPS))
        query_span = Span(span.end // 1 - _MAX_STEPS * step, span.end // 1)
        shape = QueryShape([], discovery.matchers, _MIN_STEP_SECONDS, step)
        selector = self.dialect.selector(discovery.queries.presence, shape)
        with api.optional() as limited:
            for window in ("10m", "1m", "10s"):
                elapsed = f"timestamp({selector}) - timestamp({selector} offset {window})"
                promql = f"min(({elapsed}) / count_over_time({selector}[{window}]) > 0)"
                if rows := limited.query_range(promql, query_span, step):
                    return as_scrape_interval(float(rows[0].values.min()))
        return DEFAULT_SCRAPE_SECONDS


def _rows_and_gap(query: SplitQuery, family: str) -> tuple[list[Row], str]:
    """Return the rows, and a gap's text if some are missing."""
    label, answers = query.answers()
    if not (error := answers.error):
        return answers.results, ""
    if isinstance(error, OutOfTimeError) or not answers.results:
        raise error
    unread = listed([value or '""' for value in answers.unread])
    return answers.results, f"Could not read the metrics of {family} for {label} {unread}: {error}"


def replica_in(labels: Mapping[str, str], candidates: Sequence[str]) -> tuple[str, str]:
    return next(((label, labels[label]) for label in candidates if labels.get(label)), ("", ""))


def _without_relay_labels(
    rows: Sequence[_Labels], all_relayed: bool, wanted_namespaces: Collection[str]
) -> list[tuple[dict[str, str], bool]]:
    """Return each row without the labels of a collector that relayed it, and whether one did."""
    honoured = _has_honor_labels(rows)
    relayed = [
        all_relayed or is_honoured or not _RELAY_LABELS.isdisjoint(row)
        for row, is_honoured in zip(rows, honoured, strict=True)
    ]
    # If all relayed rows have the same namespace, it is probably the collector's.
    relayed_rows = [row for row, is_relayed in zip(rows, relayed, strict=True) if is_relayed]
    namespaces = {row[label] for row in relayed_rows for label in _NAMESPACE_LABELS if label in row}
    trusted = len(namespaces) > 1 or not namespaces.isdisjoint(wanted_namespaces)
    result = []
    for row, is_honoured, is_relayed in zip(rows, honoured, relayed, strict=True):
        dropped = _RELAY_POD_LABELS * is_honoured + _NAMESPACE_LABELS * (is_relayed and not trusted)
        result.append(({k: value for k, value in row.items() if k not in dropped}, is_relayed))
    return result


def _has_honor_labels(rows: Sequence[_Labels]) -> list[bool]:
    """Find the rows scraped with honor_labels: `job` names the service, not the target."""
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


def _is_scraped_twice(rows: Sequence[_Labels]) -> bool:
    """Return whether a pod is scraped by two jobs, as when it is behind two Kubernetes Services."""
    jobs = defaultdict(set)
    for row in rows:
        if row.get("pod") and row.get("instance"):
            jobs[row["pod"], row["instance"]].add(row.get("job"))
    return any(len(names) > 1 for names in jobs.values())


def _add_row(member: FamilyMember, row: Row, step: int, replica_labels: Sequence[str]) -> None:
    member.replicas.add(replica_in(row.labels, replica_labels)[1])
    if len(row.values) > 2:  # only then is some step sure to be fully covered by samples
        scrape = as_scrape_interval(step / max(1.0, row.values.max()))
        member.scrape = min(member.scrape or scrape, scrape)
