"""Decides which sightings are one service, and gives each service its name for the run."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from opsagent.domain.evidence import Call
from opsagent.domain.scope import Place
from opsagent.sources.identity.sightings import REALMS, Address, Sighting
from opsagent.sources.identity.spellings import loosely
from opsagent.sources.identity.workloads import Workloads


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
