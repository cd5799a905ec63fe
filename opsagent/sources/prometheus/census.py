"""One query a family tells who has it, under which labels, how often scraped, and who calls."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

from opsagent.domain.time import MINUTE, Span
from opsagent.sources.identity.directory import Directory
from opsagent.sources.identity.sightings import Labelling, Sighting, with_workloads
from opsagent.sources.identity.spellings import POD_LABELS
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.grid import USUAL_SCRAPE, as_scrape_interval
from opsagent.sources.prometheus.probes import Kit
from opsagent.sources.prometheus.promql import Dialect, Shape

_REACH = 10 * MINUTE
_MOST_LOOKS = 24
_TARGET_LABELS = ("job", "instance")
# A series with one of these came through a collector, whose namespace and pod it also bears.
_RELAY_LABELS = ("exported_job", "exported_service", "exported_pod")
_OF_THE_TARGET = ("namespace", "kubernetes_namespace")
# Whose spelling of a name is shown: a service's own, then a log's or a pod's, then a proxy's.
_OUTSIDE_RANK = 2


@dataclass(slots=True)
class Member:
    """The series of a family that share their naming labels."""

    labels: dict[str, str]
    sighting: Sighting
    scrape: int = 0
    targets: set[tuple[str, str]] = field(default_factory=set)  # job and instance
    replicas: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class Census:
    kit: Kit
    labelling: Labelling
    labels: tuple[str, ...]  # those that name or place a service of this family
    matchers: tuple[str, ...]
    members: list[Member]


@dataclass(frozen=True)
class CensusTaker:
    dialect: Dialect
    directory: Directory
    matchers: Sequence[str]
    tenant: str

    def take(self, kit: Kit, api: PrometheusApi, span: Span) -> Census:
        family = kit.family
        rank = _OUTSIDE_RANK * bool(family.seen or "instance" in family.service)
        named = Labelling("Prometheus", family.service, family.namespace, self.tenant, rank)
        calling = Labelling("Prometheus", family.caller, family.caller_namespace, self.tenant, rank)
        wanted = [*named.service, *named.address_labels, *family.replica_labels]
        wanted += [*calling.service, *calling.address_labels] if family.caller else []
        wanted += [] if family.seen else [*_TARGET_LABELS, *_RELAY_LABELS]
        by = [label for label in dict.fromkeys(wanted) if label in self.dialect.labels]
        matchers = (*self.matchers, *filter(None, [family.where]))
        rows = []
        if self.dialect.labels.intersection(family.service):
            step = max(_REACH, math.ceil(span.seconds / _MOST_LOOKS / _REACH) * _REACH)
            end = math.floor(span.end)
            looks = Span(end - math.ceil(span.seconds / step - 1) * step, end)
            template = f"max by ($by) (count_over_time({kit.witness}[$range]))"
            promql = self.dialect.render(template, Shape(by, matchers, _REACH, step))
            rows = api.query_range(promql, looks, step)
        named = self._without_the_relays_namespace(named, rows, family.relayed)
        plain = [with_workloads(row.labels) for row in rows]
        naming = {named.naming(labels) for labels in plain}
        placing = {label for label in named.address_labels if any(label in one for one in plain)}
        labels = tuple(label for label in by if label in naming | placing)
        census = Census(kit, named, labels, matchers, [])
        census.members.extend(self._members(census, rows, plain, calling))
        self._fill_in_scrapes(census, api, span)
        self.directory.learn(member.sighting for member in census.members)
        return census

    def _without_the_relays_namespace(
        self, labelling: Labelling, rows: list[Row], relayed: bool
    ) -> Labelling:
        """One namespace on all that a collector passes on is probably the collector's."""
        relayed = relayed or all(row.labels.keys() & _RELAY_LABELS for row in rows)
        values = {row.labels.get(label) for row in rows for label in _OF_THE_TARGET} - {None}
        if not relayed or len(values) > 1 or values & self.directory.namespaces:
            return labelling
        others = [label for label in labelling.namespace if label not in _OF_THE_TARGET]
        return replace(labelling, namespace=others)

    def _members(
        self, census: Census, rows: list[Row], plain: list[dict[str, str]], calling: Labelling
    ) -> Iterable[Member]:
        members: dict[tuple[str, ...], Member] = {}
        family = census.kit.family
        for row, labels in zip(rows, plain, strict=True):
            own = {label: labels.get(label, "") for label in census.labels}
            if not (sighting := census.labelling.sighting(own)):
                continue
            member = members.setdefault(tuple(own.values()), Member(own, sighting))
            if len(row.values) > 2:  # only then is one of the looks sure to be full
                scrape = as_scrape_interval(_REACH / max(1.0, row.values.max()))
                member.scrape = min(member.scrape or scrape, scrape)
            member.replicas.add(replica_in(row.labels, family.replica_labels)[1])
            if caller := calling.sighting(labels):
                self.directory.learn_call(caller, sighting)
            if not (family.seen or labels.keys() & _RELAY_LABELS):
                member.targets.add((labels.get("job", ""), labels.get("instance", "")))
                pod = next((labels[label] for label in POD_LABELS if label in labels), None)
                if pod and census.kit.requests and not sighting.is_workload:
                    self.directory.learn_workload(pod, sighting)
        return members.values()

    def _fill_in_scrapes(self, census: Census, api: PrometheusApi, span: Span) -> None:
        if unknown := [member for member in census.members if not member.scrape]:
            known = [member.scrape for member in census.members if member.scrape]
            usual = median_low(known) if known else self._scrape_of_young_data(census, api, span)
            for member in unknown:
                member.scrape = usual

    def _scrape_of_young_data(self, census: Census, api: PrometheusApi, span: Span) -> int:
        """The time between two samples over the number of samples between them."""
        step = max(1, int(span.seconds // _MOST_LOOKS))
        looks = Span(span.end // 1 - _MOST_LOOKS * step, span.end // 1)
        shape = Shape([], census.matchers, _REACH, step)
        selector = self.dialect.selector(census.kit.witness, shape)
        for reach in ("10m", "1m", "10s"):
            elapsed = f"timestamp({selector}) - timestamp({selector} offset {reach})"
            promql = f"min(({elapsed}) / count_over_time({selector}[{reach}]) > 0)"
            if rows := api.query_range(promql, looks, step):
                return as_scrape_interval(float(rows[0].values.min()))
        return USUAL_SCRAPE


def replica_in(labels: Mapping[str, str], candidates: Sequence[str]) -> tuple[str, str]:
    return next(((label, labels[label]) for label in candidates if labels.get(label)), ("", ""))
