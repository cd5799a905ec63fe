"""Gives each service one name, whatever labels the sources know it by."""

import re
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from opsagent.domain.evidence import Call
from opsagent.domain.products import is_exporter, with_usual_product_name
from opsagent.domain.scope import Place, host_and_port

POD_LABELS = ("exported_pod", "pod", "k8s_pod_name", "pod_name", "kubernetes_pod_name")
_HOST_LABELS = ("instance", "server_address", "net_peer_name", "client_name", "envoy_cluster_name")
_PROTOBUF_LABELS = ("grpc_service", "rpc_service")
# Kubernetes draws generated suffixes from these letters alone, so they never spell a word.
_SUFFIX_CHARACTER = "[bcdfghjklmnpqrstvwxz2456789]"
# The pod suffixes of Deployments, CronJobs, DaemonSets, Jobs and StatefulSets. Also used in PromQL.
POD_SUFFIX = (
    f"(?:(?:-{_SUFFIX_CHARACTER}{{6,10}}|-[0-9]{{8,10}})?-{_SUFFIX_CHARACTER}{{5}}|-[0-9]+)?"
)
_POD = re.compile(f"(.+?){POD_SUFFIX}", re.DOTALL)
_IN_CLUSTER = re.compile(r"(?:[^.]+\.)?([^.]+)\.([^.]+)\.svc(?:\..*)?")
_BARE_ADDRESS = re.compile(r"[\d.]+|\[?[\da-f]*:[\da-f:]*\]?|localhost")
_TRAEFIK = re.compile(r"(.+?)(?:-(?:\d+|https?|grpc|web|[\da-f]{20}))?@[a-z]+")
# A StatefulSet's claim is TEMPLATE-SET-NUMBER. Any other is often the service's name and a suffix.
_STORAGE = "(?:data|datadir|db|storage|persistence|volume|vol|pv|pvc|claim)"
_CLAIM = re.compile(rf"(?:.*?-)??{_STORAGE}-(.+)-\d+|(.+?)(?:-{_STORAGE})*(?:-\d+)?")
_NO_SERVICE = re.compile(r"unknown(_service(:.*)?)?|(Inbound)?Passthrough\w+|BlackHoleCluster")
_NAME_AFFIX = re.compile(
    r"^(?:service|svc)[-_.]|(?<=.)(?:[-_.](?:exporter|metrics|headless|cluster|consumers?|group)"
    r"|[-_.]?(?:service|svc))+$"
)

# A series belongs to the service named by the first of these labels that it has.
SERVICE_LABELS = (
    *("exported_service", "service_name", "application", "exported_job", "app"),
    *("app_kubernetes_io_name", "app_name", "service", "svc", "microservice", "workload"),
    *("deployment", "pod", "k8s_pod_name", "kubernetes_pod_name", "component", "container", "job"),
)
NAMESPACE_LABELS = (
    *("exported_namespace", "k8s_namespace_name", "namespace", "kubernetes_namespace"),
    *("namespace_name", "kubernetes_namespace_name", "service_namespace"),
)
CLUSTER_AND_ENV_LABELS = {
    "cluster": ("cluster", "k8s_cluster_name"),
    "environment": ("deployment_environment_name", "deployment_environment", "environment", "env"),
}
# Widest first, which is their order in a full name.
_REALMS = ("tenant", "environment", "cluster", "namespace")
_KUBERNETES = "Kubernetes"

# A job of this name gathers the logs of many services.
COLLECTOR_JOB = re.compile(
    r"(?i)(?:.*/)?(?:(?:var|sys|host|app|all|docker|system)?[-_]?logs?|system(?:d-journal)?|docker"
    r"|journald?|promtail|alloy|vector|fluent(?:d|-?bit)|containers|files?|apps|services|default"
    r"|loki\.source\..*|unknown_service)"
)
_FILE_SUFFIX = re.compile(
    r"(?<=.)(?:\.(?:gz|logs?|txt|out|err|jsonl?|ndjson|logfmt|csv|tsv|old|\d+)"
    r"|[-_.]20\d\d-?\d\d-?\d\d(?:[-_T ]\d[\d_:-]*)?|[-_.](?:stdout|stderr|previous))$",
    re.IGNORECASE,
)
# These say what kind of log a file or folder holds, and not whose.
_KIND_OF_LOG = re.compile(
    r"(?i)(?:^|[-_.])(?:access|errors?|app|application|main|server|out|output|stdout|stderr|info"
    r"|debug|slow|current|production|logs?|var|opt|srv|tmp|\d+)$"
)
_UNIT = re.compile(r"(?!user@)([^@]+)(?:@.*)?\.service")


@lru_cache(maxsize=16_384)
def workload_of(pod: str) -> str:
    return match[1] if (match := _POD.fullmatch(pod)) else pod


def file_stem(file_name: str) -> str:
    """Remove a file's extensions, and the suffixes that log rotation adds."""
    while (shorter := _FILE_SUFFIX.sub("", file_name)) != file_name:
        file_name = shorter
    return file_name


def service_in_path(path: str) -> str:
    """Return the service that writes a log file, such as nginx for /var/log/nginx/error.log."""
    *folders, name = re.split(r"[/\\]", path)
    if (
        len(folders) > 2 and folders[-3] == "pods"
    ):  # the kubelet's NAMESPACE_POD_UID/CONTAINER/0.log
        return workload_of([*folders[-2].split("_"), ""][1])
    parts = (_KIND_OF_LOG.sub("", part) for part in (file_stem(name), *reversed(folders)))
    return next(filter(None, parts), "")


def service_of_unit(unit: str) -> str:
    """Return the name of a systemd service, or "" for another kind of unit."""
    return match[1] if (match := _UNIT.fullmatch(unit)) else ""


def with_workloads(labels: Mapping[str, str]) -> dict[str, str]:
    """Return the labels with each pod's name replaced by its workload's."""
    return {k: workload_of(value) if k in POD_LABELS else value for k, value in labels.items()}


@lru_cache(maxsize=16_384)
def name_in(label: str, value: str) -> tuple[str, str]:
    """Return the service name and namespace in a label's value. Either may be empty."""
    if _NO_SERVICE.fullmatch(value):
        return "", ""
    if label in _HOST_LABELS:
        return _host(value.rpartition("|")[2])  # Istio's clusters: outbound|80||host
    if label == "grpc_target":
        return _host(value.rpartition("/")[2])  # dns:///cart:50051
    if label in _PROTOBUF_LABELS:
        return value.rpartition(".")[2], ""
    if label == "persistentvolumeclaim" and (claim := _CLAIM.fullmatch(value)):
        return claim[1] or claim[2], ""
    if route := _TRAEFIK.fullmatch(value):
        return route[1], ""
    namespace, _, name = value.rpartition("/")
    if label.endswith("job") and namespace and name:
        return name, namespace
    return value, ""


class Address(NamedTuple):
    """One part of where a service runs: its tenant, environment, cluster or namespace."""

    realm: str
    value: str
    # Where the value comes from. Two sources may call one cluster by different names.
    vocabulary: str


class Sighting(NamedTuple):
    """What the labels of one series or log stream say about the service behind it."""

    name: str
    addresses: tuple[Address, ...]
    origin: str  # the source and label; two names from one origin are two services
    rank: int  # the sighting with the lowest rank names the service
    is_workload: bool = False
    product: str = ""  # if the metrics show what it is, such as postgres

    @property
    def source(self) -> str:
        return self.origin.partition(" ")[0]

    @property
    def namespace(self) -> str:
        return next(
            (address.value for address in self.addresses if address.realm == "namespace"), ""
        )


@dataclass(frozen=True, slots=True)
class Labelling:
    """The labels that name a service and its namespace in one source, best first."""

    source: str
    service: Sequence[str]
    namespace: Sequence[str] = NAMESPACE_LABELS
    tenant: str = ""
    rank: int = 0

    @property
    def address_labels(self) -> list[str]:
        return [
            *self.namespace,
            *(label for labels in CLUSTER_AND_ENV_LABELS.values() for label in labels),
        ]

    def naming(self, labels: Mapping[str, str]) -> str | None:
        """Return the label that names the service. A bare IP address is the last resort."""
        present = list(filter(labels.get, self.service))
        named = next((label for label in present if name_in(label, labels[label])[0]), None)
        return named or ("instance" if "instance" in present else None)

    def sighting(self, labels: Mapping[str, str]) -> Sighting | None:
        """Identify the service behind these labels. Pass them through `with_workloads` first."""
        if not (label := self.naming(labels)):
            return None
        name, inner_namespace = name_in(label, labels[label])
        addresses = [Address("tenant", self.tenant, self.source)] if self.tenant else []
        for realm, candidates in CLUSTER_AND_ENV_LABELS.items():
            if wider_label := next(filter(labels.get, candidates), None):
                addresses.append(
                    Address(realm, labels[wider_label], f"{self.source} {wider_label}")
                )
        namespace_label = next(
            (key for key in self.namespace if labels.get(key, "unknown") not in ("", "unknown")),
            None,
        )
        if namespace_label or inner_namespace:
            # OpenTelemetry's service.namespace, also as a job's prefix, need not be the cluster's.
            is_logical = namespace_label == "service_namespace" or (
                not namespace_label and label.endswith("job")
            )
            value = labels[namespace_label] if namespace_label else inner_namespace
            addresses.append(Address("namespace", value, "service" if is_logical else _KUBERNETES))
        is_workload = label in POD_LABELS
        origin = f"{self.source} {label}"
        return Sighting(
            name or labels[label], tuple(addresses), origin, self.rank + is_workload, is_workload
        )


class _WorkloadNames:
    """Finds the names that are one service because their data comes from the same pods."""

    def __init__(self) -> None:
        # By workload, then namespace, then source.
        self._names: defaultdict[str, defaultdict[str, defaultdict[str, set[str]]]]
        self._names = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
        self._workloads: defaultdict[Sighting, set[str]] = defaultdict(set)
        self._known: defaultdict[str, set[str]] = defaultdict(set)

    def learn(self, workload: str, sighting: Sighting) -> None:
        self._names[workload][sighting.namespace][sighting.source].add(sighting.name)
        self._workloads[sighting].add(workload)
        self._known[sighting.source].add(sighting.name)

    def name_of(self, sighting: Sighting) -> str:
        workloads = {sighting.name} if sighting.is_workload else self._workloads[sighting]
        names = {self._agreed_name(workload, sighting) for workload in workloads}
        return (names.pop() if len(names) == 1 else None) or sighting.name

    def _agreed_name(self, workload: str, sighting: Sighting) -> str | None:
        namespace, for_pods = sighting.namespace, sighting.is_workload
        by_source: defaultdict[str, set[str]] = defaultdict(set)
        for seen_in, sources in self._names[workload].items():
            for source, names in (
                sources.items() if seen_in in (namespace, "") or not namespace else ()
            ):
                by_source[source] |= names
        # A pod with several names in one source has a sidecar, so its names are not merged.
        single = {source: min(names) for source, names in by_source.items() if len(names) == 1}
        metric_name, log_name = single.get("Prometheus"), single.get("Loki")
        if len(single) < len(by_source):
            return metric_name if for_pods else None
        if not (metric_name and log_name):
            return (metric_name or log_name) if for_pods else None
        if metric_name in self._known["Loki"] or log_name in self._known["Prometheus"]:
            return metric_name if metric_name == log_name else None
        return log_name if log_name in metric_name else metric_name  # without Helm's release prefix


@dataclass(eq=False)
class _KnownService:
    sightings: list[Sighting] = field(default_factory=list)
    key: str = ""

    @property
    def place(self) -> Place:
        name = min(self.sightings, key=lambda s: (is_exporter(s.name), s.rank, s.name)).name
        # A host's name may also be that of the one server on it, which then says more.
        products = {sighting.product for sighting in self.sightings} - {"", "blackbox"}
        product = min(products, key=lambda name: (name == "node", name), default="")
        addresses = [
            address
            for sighting in self.sightings
            for address in sighting.addresses
            if address.value
        ]
        # If a namespace has two spellings, the one from Kubernetes wins.
        addresses.sort(
            key=lambda address: (_REALMS.index(address.realm), address.vocabulary == _KUBERNETES)
        )
        return Place(name, {address.realm: address.value for address in addresses}, product)


class ServiceDirectory:
    """Decides which sightings are one service, and gives each service its name for the run.

    Names are assigned when first asked for, so let every source `learn` before that. A name never
    changes afterwards: a later sighting joins a service or gets a longer name.
    """

    def __init__(self, namespaces: Collection[str] = ()) -> None:
        self.namespaces = frozenset(namespaces)  # if given, other namespaces are excluded
        self._lock = threading.RLock()
        self._pending: set[Sighting] = set()
        self._service_of: dict[Sighting, _KnownService] = {}
        self._namesakes: defaultdict[str, list[_KnownService]] = defaultdict(list)
        self._address_values: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._workloads = _WorkloadNames()
        self._missing_addresses: defaultdict[Sighting, set[Address]] = defaultdict(set)
        self._seen: defaultdict[str, set[str]] = defaultdict(set)  # namespaces, by name
        self._with_namespace: dict[str, tuple[str, Address]] = {}
        self._calls: set[tuple[Sighting, Sighting]] = set()
        self._keys: set[str] = set()
        self._listeners: defaultdict[str, set[Sighting]] = defaultdict(set)  # by host:port
        self._server_on: dict[str, str] = {}
        self._servers: defaultdict[str, set[str]] = defaultdict(set)  # their names, by product

    def learn(self, sightings: Iterable[Sighting]) -> None:
        """Add one family's sightings. In a family, no `env` is different from env=staging."""
        by_name = defaultdict(list)
        for sighting in sightings:
            by_name[sighting.name].append(sighting)
        with self._lock:
            for namesakes in by_name.values():
                addresses = {address for sighting in namesakes for address in sighting.addresses}
                for sighting in (new for new in namesakes if new not in self._service_of):
                    realms = {address.realm for address in sighting.addresses}
                    self._missing_addresses[sighting] |= {
                        a._replace(value="") for a in addresses if a.realm not in realms
                    }
                    self._pending.add(sighting)
                    self._seen[_normalised(sighting.name)].add(sighting.namespace)

    def knows(self, sighting: Sighting) -> bool:
        """Return whether the sighting seems to be of a known service, without assigning a name."""
        with self._lock:
            namespaces = self._seen.get(_normalised(self._workloads.name_of(sighting)), set())
        return bool(
            namespaces and (not sighting.namespace or namespaces & {sighting.namespace, ""})
        )

    def learn_workload(self, workload: str, reports_as: Sighting) -> None:
        """Record that a workload's pods, such as `shop-api-v2`, report as another name."""
        with self._lock:
            self._workloads.learn(workload, reports_as)

    def learn_address(self, address: str, sighting: Sighting) -> None:
        """Record a `host:port` at which a service, or its exporter, listens."""
        with self._lock:
            self._listeners[address].add(sighting)

    def learn_other_name(self, host: str, server: str) -> None:
        """Record that logs and clients may know a server by the name of its host."""
        with self._lock:
            self._server_on[host] = server

    def key_at(self, address: str) -> str | None:
        """Return the name of the only service at an address."""
        with self._lock:
            keys = set(map(self.key, self._listeners.get(address, ())))
        return keys.pop() if len(keys) == 1 else None

    def learn_call(self, caller: Sighting, callee: Sighting) -> None:
        with self._lock:
            self.learn([caller])
            self.learn([callee])
            self._calls.add((caller, callee))

    def key(self, sighting: Sighting | None) -> str | None:
        """Return the service's name in this run, or None if the run excludes it."""
        if not sighting:
            return None
        with self._lock:
            if sighting not in self._service_of:
                self.learn([sighting])
                self._assign_pending()
            return self._service_of[sighting].key or None

    def places(self) -> dict[str, Place]:
        with self._lock:
            self._assign_pending()
            services = (service for namesakes in self._namesakes.values() for service in namesakes)
            places = {service.key: service.place for service in services if service.key}
            addresses = defaultdict(list)
            for address in sorted(self._listeners):
                addresses[self.key_at(address)].append(address)
        return {key: replace(at, addresses=tuple(addresses[key])) for key, at in places.items()}

    def calls(self) -> frozenset[Call]:
        with self._lock:
            pairs = [(self.key(caller), self.key(callee)) for caller, callee in self._calls]
        return frozenset(Call(caller, callee) for caller, callee in pairs if caller and callee)

    def namespaces_seen(self) -> set[str]:
        with self._lock:
            self._assign_pending()
            return set().union(
                *(v for (realm, _), v in self._address_values.items() if realm == "namespace")
            )

    def _assign_pending(self) -> None:
        if not self._pending:
            return
        pending = sorted(self._pending, key=lambda s: (s.rank, s))
        self._pending = set()
        for sighting in pending:
            self._index(sighting)
        resolved = {sighting: self._resolve(sighting) for sighting in pending}
        # Fuller addresses go first, so that a vague sighting does not decide the grouping.
        for sighting in sorted(pending, key=lambda s: -len(resolved[s].addresses)):
            self._service_of[sighting] = self._assign(resolved[sighting])
        for name in sorted({_normalised(sighting.name) for sighting in resolved.values()}):
            self._name_services(list(filter(self._is_wanted, self._namesakes[name])))

    def _index(self, sighting: Sighting) -> None:
        if sighting.product not in ("", "node", "blackbox"):
            self._servers[sighting.product].add(sighting.name)
        for address in sighting.addresses:
            self._address_values[address.realm, address.vocabulary].add(address.value)
            if address.realm == "namespace":
                name, namespace = sighting.name, address.value
                for spelling in (f"{namespace}-{name}", f"{name}.{namespace}"):
                    self._with_namespace.setdefault(spelling, (name, address))

    def _resolve(self, sighting: Sighting) -> Sighting:
        """Apply what other sightings have shown about this one's name and addresses."""
        addresses = (*sighting.addresses, *sorted(self._missing_addresses[sighting]))
        sighting = sighting._replace(name=self._workloads.name_of(sighting), addresses=addresses)
        sighting = sighting._replace(name=self._server_on.get(sighting.name, sighting.name))
        # Logs under `postgresql` are those of the only Postgres, whatever its metrics call it.
        servers = self._servers.get(usual := _normalised(sighting.name), set())
        if len(servers) == 1 and sighting.source == "Loki" and _normalised(min(servers)) != usual:
            sighting = sighting._replace(name=min(servers))
        # Traefik writes shop-checkout, and a client calls checkout.shop.
        lacks_namespace = all(address.realm != "namespace" for address in sighting.addresses)
        if lacks_namespace and (split := self._with_namespace.get(sighting.name)):
            return sighting._replace(name=split[0], addresses=(*sighting.addresses, split[1]))
        return sighting

    def _assign(self, sighting: Sighting) -> _KnownService:
        namesakes = self._namesakes[_normalised(sighting.name)]
        fitting = [
            service
            for service in namesakes
            if not any(self._differ(sighting, other) for other in service.sightings)
        ]
        for is_closer in (_same_name, _same_namespace, _same_addresses):
            if len(fitting) > 1:
                close = [
                    s for s in fitting if any(is_closer(sighting, other) for other in s.sightings)
                ]
                fitting = close or fitting
        if len(fitting) != 1:  # an ambiguous sighting becomes a service of its own
            namesakes.append(_KnownService())
            fitting = namesakes[-1:]
        fitting[0].sightings.append(sighting)
        return fitting[0]

    def _differ(self, first: Sighting, second: Sighting) -> bool:
        if first.origin == second.origin and first.name != second.name:
            return True
        return any(
            mine.realm == theirs.realm
            and mine.value != theirs.value
            and not self._address_values[mine.realm, mine.vocabulary].isdisjoint(
                self._address_values[theirs.realm, theirs.vocabulary]
            )
            for mine in first.addresses
            for theirs in second.addresses
        )

    def _is_wanted(self, service: _KnownService) -> bool:
        return not self.namespaces or any(
            address.realm == "namespace" and address.value in self.namespaces
            for sighting in service.sightings
            for address in sighting.addresses
        )

    def _name_services(self, services: list[_KnownService]) -> None:
        """Name each new service, prefixed with the addresses that set it apart from namesakes."""
        for service in (service for service in services if not service.key):
            place = service.place
            others = [o.place for o in services if o is not service and o.place.name == place.name]
            distinguishing = [
                value
                for realm, value in place.labels.items()
                if any(other.labels.get(realm) != value for other in others)
            ]
            key = base = "/".join([*distinguishing, place.name])
            number = 1
            while key in self._keys:
                number += 1
                key = f"{base} ({number})"
            self._keys.add(key)
            service.key = key


def _host(address: str) -> tuple[str, str]:
    host, _ = host_and_port(address)
    if match := _IN_CLUSTER.fullmatch(host):
        return match[1], match[2]
    return "" if _BARE_ADDRESS.fullmatch(host) else host, ""


def _normalised(name: str) -> str:
    """Normalise a name, so that checkout, checkout-svc and CheckoutService are equal."""
    bare = _NAME_AFFIX.sub("", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[-_. ]", "", with_usual_product_name(bare)) or name


def _same_name(first: Sighting, second: Sighting) -> bool:
    return first.name == second.name


def _same_namespace(first: Sighting, second: Sighting) -> bool:
    return first.namespace == second.namespace


def _same_addresses(first: Sighting, second: Sighting) -> bool:
    mine, theirs = ({a[:2] for a in sighting.addresses if a.value} for sighting in (first, second))
    return mine == theirs
