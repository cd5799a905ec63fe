"""Gives each service one name, whatever labels the sources know it by."""

import re
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opsagent.domain.evidence import Call
from opsagent.domain.scope import Place

POD_LABELS = ("exported_pod", "pod", "k8s_pod_name", "pod_name", "kubernetes_pod_name")
_HOST_LABELS = ("instance", "server_address", "net_peer_name", "client_name", "envoy_cluster_name")
_PROTOBUF_LABELS = ("grpc_service", "rpc_service")
# Kubernetes draws generated suffixes from these letters alone, so they never spell a word.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
# Of a Deployment, a CronJob, a DaemonSet or Job, and a StatefulSet. Sent to servers too.
POD_SUFFIX = f"(?:(?:-{_RANDOM}{{6,10}}|-[0-9]{{8,10}})?-{_RANDOM}{{5}}|-[0-9]+)?"
_POD = re.compile(f"(.+?){POD_SUFFIX}", re.DOTALL)
_IN_CLUSTER = re.compile(r"(?:[^.]+\.)?([^.]+)\.([^.]+)\.svc(?:\..*)?")
_ADDRESS = re.compile(r"[\d.]+|\[?[\da-f]*:[\da-f:]*\]?|localhost")
_TRAEFIK = re.compile(r"(.+?)(?:-(?:\d+|https?|grpc|web|[\da-f]{20}))?@[a-z]+")
_NOBODY = re.compile(r"unknown(_service(:.*)?)?|(Inbound)?Passthrough\w+|BlackHoleCluster")
_DECORATION = re.compile(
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
WIDER_LABELS = {
    "cluster": ("cluster", "k8s_cluster_name"),
    "environment": ("deployment_environment_name", "deployment_environment", "environment", "env"),
}
# Widest first, as they stand in a full name.
REALMS = ("tenant", "environment", "cluster", "namespace")
_KUBERNETES = "Kubernetes"


def workload_of(pod: str) -> str:
    return match[1] if (match := _POD.fullmatch(pod)) else pod


def name_in(label: str, value: str) -> tuple[str, str]:
    """The name, and the namespace if the value holds one. No name where it names nobody."""
    if _NOBODY.fullmatch(value):
        return "", ""
    if label in _HOST_LABELS:
        return _host(value.rpartition("|")[2])  # Istio's clusters: outbound|80||host
    if label in _PROTOBUF_LABELS:
        return value.rpartition(".")[2], ""
    if routed := _TRAEFIK.fullmatch(value):
        return routed[1], ""
    namespace, _, name = value.rpartition("/")
    if label.endswith("job") and namespace and name:
        return name, namespace
    return value, ""


def _host(address: str) -> tuple[str, str]:
    host = re.sub(r":\d+$", "", address)
    if inside := _IN_CLUSTER.fullmatch(host):
        return inside[1], inside[2]
    return "" if _ADDRESS.fullmatch(host) else host, ""


def loosely(name: str) -> str:
    """The same for checkout, checkout-svc and CheckoutService."""
    bare = _DECORATION.sub("", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[-_. ]", "", bare) or name


class Address(NamedTuple):
    realm: str
    value: str
    # Who chose the word. Two teams may spell one cluster differently.
    vocabulary: str


class Sighting(NamedTuple):
    name: str
    addresses: tuple[Address, ...]
    origin: str  # the source and label; two names from one origin are two services
    rank: int  # the lowest gives the service its name
    is_workload: bool = False

    @property
    def source(self) -> str:
        return self.origin.partition(" ")[0]

    @property
    def namespace(self) -> str:
        return next((one.value for one in self.addresses if one.realm == "namespace"), "")


@dataclass(frozen=True, slots=True)
class Labelling:
    """Which labels to go by, best first."""

    source: str
    service: Sequence[str]
    namespace: Sequence[str] = NAMESPACE_LABELS
    tenant: str = ""
    rank: int = 0

    @property
    def address_labels(self) -> list[str]:
        return [*self.namespace, *(label for some in WIDER_LABELS.values() for label in some)]

    def naming(self, labels: Mapping[str, str]) -> str | None:
        """The label that names the service. A bare IP address does where nothing else will."""
        held = [label for label in self.service if labels.get(label)]
        named = next((label for label in held if name_in(label, labels[label])[0]), None)
        return named or ("instance" if "instance" in held else None)

    def sighting(self, labels: Mapping[str, str]) -> Sighting | None:
        """A pod's label must hold its workload's name by now."""
        if not (label := self.naming(labels)):
            return None
        name, inner_namespace = name_in(label, labels[label])
        addresses = [Address("tenant", self.tenant, self.source)] if self.tenant else []
        for realm, candidates in WIDER_LABELS.items():
            if found := next((one for one in candidates if labels.get(one)), None):
                addresses.append(Address(realm, labels[found], f"{self.source} {found}"))
        holder = next(
            (one for one in self.namespace if labels.get(one, "unknown") not in ("", "unknown")),
            None,
        )
        if holder or inner_namespace:
            # OpenTelemetry's service.namespace, also as a job's prefix, need not be the cluster's.
            free = holder == "service_namespace" or (not holder and label.endswith("job"))
            value = labels[holder] if holder else inner_namespace
            addresses.append(Address("namespace", value, "service" if free else _KUBERNETES))
        is_workload = label in POD_LABELS
        origin = f"{self.source} {label}"
        return Sighting(
            name or labels[label], tuple(addresses), origin, self.rank + is_workload, is_workload
        )


def with_workloads(labels: Mapping[str, str]) -> dict[str, str]:
    return {k: workload_of(value) if k in POD_LABELS else value for k, value in labels.items()}


class Workloads:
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
        names = {self._agreed(one, sighting) for one in workloads}
        return (names.pop() if len(names) == 1 else None) or sighting.name

    def _agreed(self, workload: str, sighting: Sighting) -> str | None:
        namespace, for_pods = sighting.namespace, sighting.is_workload
        by_source: defaultdict[str, set[str]] = defaultdict(set)
        for there, sources in self._names[workload].items():
            for source, names in (
                sources.items() if there in (namespace, "") or not namespace else ()
            ):
                by_source[source] |= names
        # A pod that goes by several names in one source has a sidecar, and proves nothing.
        single = {source: min(names) for source, names in by_source.items() if len(names) == 1}
        measured, logged = single.get("Prometheus"), single.get("Loki")
        if len(single) < len(by_source):
            return measured if for_pods else None
        if not (measured and logged):
            return (measured or logged) if for_pods else None
        if measured in self._known["Loki"] or logged in self._known["Prometheus"]:
            return measured if measured == logged else None
        return logged if logged in measured else measured  # without Helm's release prefix


@dataclass(eq=False)
class _KnownService:
    sightings: list[Sighting] = field(default_factory=list)
    key: str = ""

    @property
    def place(self) -> Place:
        name = min(self.sightings, key=lambda one: (one.rank, one.name)).name
        addresses = [
            address for one in self.sightings for address in one.addresses if address.value
        ]
        # Of two spellings of a namespace, the cluster's own wins.
        addresses.sort(key=lambda one: (REALMS.index(one.realm), one.vocabulary == "Kubernetes"))
        return Place(name, {address.realm: address.value for address in addresses})


class ServiceDirectory:
    """Names are given when first asked for, so let every source `learn` before that.

    A name never changes afterwards; a latecomer joins a service or gets a fuller name.
    """

    def __init__(self, namespaces: Collection[str] = ()) -> None:
        self.namespaces = frozenset(namespaces)  # where given, all other services are left out
        self._lock = threading.RLock()
        self._waiting: set[Sighting] = set()
        self._service_of: dict[Sighting, _KnownService] = {}
        self._namesakes: defaultdict[str, list[_KnownService]] = defaultdict(list)
        self._words: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._workloads = Workloads()
        self._lacking: defaultdict[Sighting, set[Address]] = defaultdict(set)
        self._seen: defaultdict[str, set[str]] = defaultdict(set)  # namespaces, by loose name
        self._with_namespace: dict[str, tuple[str, Address]] = {}
        self._calls: set[tuple[Sighting, Sighting]] = set()
        self._keys: set[str] = set()

    def learn(self, sightings: Iterable[Sighting]) -> None:
        """Of one family, in which a checkout with no `env` is not the one with env=staging."""
        by_name = defaultdict(list)
        for sighting in sightings:
            by_name[sighting.name].append(sighting)
        with self._lock:
            for namesakes in by_name.values():
                addresses = {address for one in namesakes for address in one.addresses}
                for one in (one for one in namesakes if one not in self._service_of):
                    realms = {address.realm for address in one.addresses}
                    self._lacking[one] |= {
                        a._replace(value="") for a in addresses if a.realm not in realms
                    }
                    self._waiting.add(one)
                    self._seen[loosely(one.name)].add(one.namespace)

    def knows(self, sighting: Sighting) -> bool:
        """Whether it seems to be of a service that has been seen. Settles no name."""
        with self._lock:
            namespaces = self._seen.get(loosely(self._workloads.name_of(sighting)), set())
        return bool(
            namespaces and (not sighting.namespace or namespaces & {sighting.namespace, ""})
        )

    def learn_workload(self, workload: str, reports_as: Sighting) -> None:
        """The pods of `shop-api-v2` expose metrics as `checkout`, so they are that service."""
        with self._lock:
            self._workloads.learn(workload, reports_as)

    def learn_call(self, caller: Sighting, callee: Sighting) -> None:
        with self._lock:
            self.learn([caller])
            self.learn([callee])
            self._calls.add((caller, callee))

    def key(self, sighting: Sighting | None) -> str | None:
        """None for what the run leaves out."""
        if not sighting:
            return None
        with self._lock:
            if sighting not in self._service_of:
                self.learn([sighting])
                self._settle()
            return self._service_of[sighting].key or None

    def places(self) -> dict[str, Place]:
        with self._lock:
            self._settle()
            services = (one for namesakes in self._namesakes.values() for one in namesakes)
            return {service.key: service.place for service in services if service.key}

    def calls(self) -> frozenset[Call]:
        with self._lock:
            pairs = [(self.key(caller), self.key(callee)) for caller, callee in self._calls]
        return frozenset(Call(caller, callee) for caller, callee in pairs if caller and callee)

    def namespaces_seen(self) -> set[str]:
        with self._lock:
            self._settle()
            return set().union(
                *(v for (realm, _), v in self._words.items() if realm == "namespace")
            )

    def _settle(self) -> None:
        if not self._waiting:
            return
        # Fuller addresses first: a vague sighting must not decide who is whose namesake.
        waiting = sorted(self._waiting, key=lambda one: (one.rank, one))
        self._waiting = set()
        for sighting in waiting:
            self._index(sighting)
        meant = {sighting: self._as_meant(sighting) for sighting in waiting}
        for sighting in sorted(waiting, key=lambda one: -len(meant[one].addresses)):
            self._service_of[sighting] = self._home_of(meant[sighting])
        for loose in sorted({loosely(one.name) for one in meant.values()}):
            self._give_keys([one for one in self._namesakes[loose] if self._is_wanted(one)])

    def _index(self, sighting: Sighting) -> None:
        for address in sighting.addresses:
            self._words[address.realm, address.vocabulary].add(address.value)
            if address.realm == "namespace":
                name, namespace = sighting.name, address.value
                for spelling in (f"{namespace}-{name}", f"{name}.{namespace}"):
                    self._with_namespace.setdefault(spelling, (name, address))

    def _as_meant(self, sighting: Sighting) -> Sighting:
        addresses = (*sighting.addresses, *sorted(self._lacking[sighting]))
        sighting = sighting._replace(name=self._workloads.name_of(sighting), addresses=addresses)
        # Traefik writes shop-checkout, and a client calls checkout.shop.
        homeless = all(address.realm != "namespace" for address in sighting.addresses)
        if homeless and (found := self._with_namespace.get(sighting.name)):
            return sighting._replace(name=found[0], addresses=(*sighting.addresses, found[1]))
        return sighting

    def _home_of(self, sighting: Sighting) -> _KnownService:
        namesakes = self._namesakes[loosely(sighting.name)]
        fitting = [
            service
            for service in namesakes
            if not any(self._differ(sighting, other) for other in service.sightings)
        ]
        for closer in (_same_name, _same_namespace, _same_addresses):
            if len(fitting) > 1:
                close = [s for s in fitting if any(closer(sighting, one) for one in s.sightings)]
                fitting = close or fitting
        if len(fitting) != 1:  # where it could be either, it is neither
            namesakes.append(_KnownService())
            fitting = namesakes[-1:]
        fitting[0].sightings.append(sighting)
        return fitting[0]

    def _differ(self, one: Sighting, other: Sighting) -> bool:
        if one.origin == other.origin and one.name != other.name:
            return True
        return any(
            mine.realm == theirs.realm
            and mine.value != theirs.value
            and not self._words[mine.realm, mine.vocabulary].isdisjoint(
                self._words[theirs.realm, theirs.vocabulary]
            )
            for mine in one.addresses
            for theirs in other.addresses
        )

    def _is_wanted(self, service: _KnownService) -> bool:
        return not self.namespaces or any(
            address.realm == "namespace" and address.value in self.namespaces
            for sighting in service.sightings
            for address in sighting.addresses
        )

    def _give_keys(self, services: list[_KnownService]) -> None:
        for service in (one for one in services if not one.key):
            place = service.place
            others = [o.place for o in services if o is not service and o.place.name == place.name]
            telling = [
                value
                for realm, value in place.labels.items()
                if any(other.labels.get(realm) != value for other in others)
            ]
            key = base = "/".join([*telling, place.name])
            number = 1
            while key in self._keys:
                number += 1
                key = f"{base} ({number})"
            self._keys.add(key)
            service.key = key


def _same_name(one: Sighting, other: Sighting) -> bool:
    return one.name == other.name


def _same_namespace(one: Sighting, other: Sighting) -> bool:
    return one.namespace == other.namespace


def _same_addresses(one: Sighting, other: Sighting) -> bool:
    mine, theirs = ({a[:2] for a in sighting.addresses if a.value} for sighting in (one, other))
    return mine == theirs
