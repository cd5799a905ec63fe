"""Names the servers, hosts and probes behind exporters, and notes each target's address."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opsagent.domain.products import PRODUCTS, Role, is_exporter, product_named, without_exporter
from opsagent.domain.scope import host_and_port
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import ServiceDirectory, Sighting, name_in
from opsagent.sources.prometheus.api import PrometheusApi
from opsagent.sources.prometheus.catalogue import Family, InfoLabel
from opsagent.sources.prometheus.promql import Dialect, QueryShape
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

if TYPE_CHECKING:
    from opsagent.sources.prometheus.discovery import FamilyMember, FamilySeries

# An exporter's metrics about its own process or pod, and the details of a probe.
_OWN = re.compile(r"(?:process|go|python|jvm|container|kube|k8s|probe)_")

_Target = tuple[str, str]  # job and instance
_Values = Mapping[_Target, str]


@dataclass(frozen=True)
class ComponentNamer:
    """Lets each exporter stand for its server, and adds every family's members to the directory."""

    api: PrometheusApi
    dialect: Dialect
    directory: ServiceDirectory
    span: Span

    def identify(self, new: Sequence["FamilySeries"], known: Sequence["FamilySeries"]) -> None:
        """Name the members of the `new` families. `known` holds these and all earlier ones."""
        servers = [discovery for discovery in new if discovery.queries.family.product]
        values = self._info_values([discovery.queries.family for discovery in servers])
        jobs_on, applications = _jobs_by_host(known), _applications(known)
        for discovery in servers:
            family = discovery.queries.family
            for member in discovery.members:
                name = _server_name(member, discovery, values.get(family.name_in, {}), jobs_on)
                host = member.sighting.name
                if name in applications and _is_server(family) and not product_named(name):
                    name = f"{name}-{family.product}"  # a sidecar must not give its role to the pod
                elif len(jobs_on.get(host, ())) == 1 and not is_exporter(host):
                    self.directory.learn_other_name(host, name)
                member.sighting = member.sighting._replace(name=name, product=family.product)
                self._note_addresses(member, values.get(family.address_in, {}))
        exporters = {
            target: member.sighting
            for discovery in known
            for member in (discovery.members if discovery.queries.family.exporter else ())
            for target in member.targets
            if target[1]
        }
        for discovery in new:
            if not discovery.queries.family.product:
                discovery.members[:] = self._without_exporters(discovery, exporters)
            self.directory.learn(member.sighting for member in discovery.members)

    def _without_exporters(
        self, discovery: "FamilySeries", exporters: Mapping[_Target, Sighting]
    ) -> Iterator["FamilyMember"]:
        """Drop an exporter's own CPU and memory, and give its other metrics to its server."""
        queries = discovery.queries
        scraped, of_process = (
            queries.family.is_scraped_from_the_service,
            _OWN.match(queries.presence),
        )
        for member in discovery.members:
            servers = {exporters.get(target) for target in member.targets} if scraped else set()
            is_exported = bool(servers) and None not in servers
            if of_process and (is_exported or is_exporter(member.sighting.name)):
                continue
            if is_exported and len(servers) == 1 and member.sighting.origin.endswith(" job"):
                member.sighting = servers.pop() or member.sighting
            elif scraped and not is_exported:
                self._note_addresses(member, {})
            yield member

    def _note_addresses(self, member: "FamilyMember", served_at: _Values) -> None:
        for target in member.targets:
            instance, served = target[1], served_at.get(target, "")
            # Redis gives only its port, and runs where its exporter does more often than not.
            served = f"{host_and_port(instance)[0]}:{served}" if served.isdigit() else served
            for address in filter(None, (instance, served)):
                self.directory.learn_address(address, member.sighting)

    def _info_values(self, families: Sequence[Family]) -> dict[InfoLabel | None, _Values]:
        wanted = {
            info
            for family in families
            for info in (family.name_in, family.address_in)
            if info and self.dialect.has(info.metric) and info.label in self.dialect.labels
        }
        infos = sorted(wanted, key=lambda info: info.metric)
        return dict(zip(infos, side_by_side(self._read, infos, PARALLEL_QUERIES), strict=True))

    def _read(self, info: InfoLabel) -> _Values:
        seconds, end = int(self.span.seconds) + 1, self.span.end // 1
        template = f"count by ($by) (last_over_time({info.metric}{{$where}}[$range]))"
        shape = QueryShape(["job", "instance", info.label], [], seconds, seconds)
        rows = []  # without them, the target keeps the name in its own labels
        with self.api.optional() as api:
            rows = api.query_range(self.dialect.render(template, shape), Span(end, end), seconds)
        labels = [row.labels for row in rows if info.label in row.labels]
        return {(row.get("job", ""), row.get("instance", "")): row[info.label] for row in labels}


def _is_server(family: Family) -> bool:
    return family.exporter and family.product not in ("node", "blackbox")


def _applications(discoveries: Sequence["FamilySeries"]) -> set[str]:
    """Return the names of the services that count their own requests, and are no known product."""
    products = (found for found in discoveries if found.queries.family.product)
    taken = {target for found in products for member in found.members for target in member.targets}
    return {
        member.sighting.name
        for found in discoveries
        if found.queries.requests
        for member in found.members
        if member.targets - taken
    }


def _jobs_by_host(discoveries: Sequence["FamilySeries"]) -> dict[str, set[str]]:
    jobs = defaultdict(set)
    for discovery in (found for found in discoveries if found.queries.family.product != "blackbox"):
        for job, instance in (target for member in discovery.members for target in member.targets):
            jobs[host_and_port(instance)[0]].add(job)
    return jobs


def _server_name(
    member: "FamilyMember",
    discovery: "FamilySeries",
    names: _Values,
    jobs_on: Mapping[str, set[str]],
) -> str:
    """Return the plain name of the server, host or probe that a member stands for."""
    product, name = discovery.queries.family.product, member.sighting.name
    role = PRODUCTS[product].role if product in PRODUCTS else Role.DATASTORE
    by_instance = member.sighting.origin.endswith(" instance")
    if role is Role.PROBE or len(member.targets) != 1:
        return name if role is Role.PROBE else without_exporter(name) or product
    [(job, instance)] = member.targets
    host = name_in("instance", instance)[0]
    if role is Role.HOST:
        unnamed = by_instance and (not host or is_exporter(host))
        return names.get((job, instance), name) if unnamed else name
    if by_instance:
        peers = {t for peer in discovery.members for t in peer.targets if t[0] == job}
        # A host that runs several things cannot give its name to each.
        is_shared = len(jobs_on.get(host_and_port(instance)[0], ())) > 1
        job_name = name_in("job", job)[0]
        if len(peers) == 1 and (is_shared or product_named(without_exporter(job_name))):
            name = job_name
        elif is_shared:
            name = f"{name}-{product}"
    return without_exporter(name) or product
