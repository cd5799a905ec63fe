"""One query a family tells who has it, under which labels, how often scraped, and who calls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.identity.sightings import Labelling, Sighting, with_workloads
from opsagent.sources.identity.spellings import POD_LABELS
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.grid import USUAL_SCRAPE, as_scrape_interval
from opsagent.sources.prometheus.probes import FamilyQueries
from opsagent.sources.prometheus.promql import Dialect, QueryShape
from opsagent.sources.prometheus.relays import is_scraped_twice, own_labels
from opsagent.util.units import MINUTE, Span

_REACH = 10 * MINUTE
_MAX_LOOKS = 24
_TARGET_LABELS = ("job", "instance")
_OF_A_KUBERNETES_SERVICE = ("job", "service", "endpoint")
# Whose spelling of a name is shown: a service's own, then a log's or a pod's, then a proxy's.
_OUTSIDE_RANK = 2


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
