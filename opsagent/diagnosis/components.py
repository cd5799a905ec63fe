"""What each service is, such as a datastore or a proxy, and which one is at an address."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from opsagent.domain.evidence import Evidence
from opsagent.domain.products import (
    PRODUCTS,
    Product,
    Role,
    is_exporter,
    product_named,
    product_that_logged,
)
from opsagent.domain.scope import Place, host_and_port
from opsagent.domain.signals import Subtype

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]", "::1")


class Components:
    """Knows a product by its metrics, else by its name, else by the look of its log."""

    def __init__(self, places: Mapping[str, Place], evidence: Sequence[Evidence]) -> None:
        self._places = places
        self._products = {
            name: PRODUCTS[place.product]
            for name, place in places.items()
            if place.product in PRODUCTS
        }
        probed = {fact.service for fact in evidence if fact.subtype is Subtype.PROBE}
        self._probes = probed - {f.service for f in evidence if f.subtype is not Subtype.PROBE}
        for fact in (fact for fact in evidence if fact.service not in self._products):
            logged = product_that_logged(fact.pattern.example) if fact.pattern else None
            if product := product_named(fact.service) or logged:
                self._products[fact.service] = product
        self._by_host: defaultdict[str, defaultdict[str, set[str]]]
        self._by_host = defaultdict(lambda: defaultdict(set))
        for name, place in places.items():
            for host, port in map(_split, place.addresses):
                if self.role(name) not in (Role.HOST, Role.PROBE):
                    self._by_host[host][port].add(name)

    def product(self, service: str) -> Product | None:
        return self._products.get(service) or product_named(service)

    def role(self, service: str) -> Role:
        if service in self._probes:
            return Role.PROBE
        if product := self.product(service):
            return product.role
        return Role.EXPORTER if is_exporter(service) else Role.APPLICATION

    def running(self, product: Product) -> list[str]:
        """Return the services that are this product."""
        return sorted(name for name, found in self._products.items() if found is product)

    def may_run_on(self, service: str, host: str) -> bool:
        """Return whether a service shares the host's address. With none known, it may."""
        mine, its = (
            {_split(address)[0] for address in self._places.get(name, Place(name)).addresses}
            for name in (service, host)
        )
        return not (mine and its) or bool(mine & its)

    def may_call(self, client: str, server: str) -> bool:
        """Return False for a datastore that is too far away to be taken for the client's own."""
        if not (product := self.product(server)) or product.role is not Role.DATASTORE:
            return True
        mine, its = self._labels(client), self._labels(server)
        apart = [realm for realm, value in mine.items() if its.get(realm, value) != value]
        # A datastore may have a namespace to itself, and its `cluster` label may be its own name.
        # So those tell only if the client has such a datastore nearer by.
        alike = [self._labels(name) for name in self.running(product)]
        return not any(
            realm in ("tenant", "environment") or any(o.get(realm) == mine[realm] for o in alike)
            for realm in apart
        )

    def _labels(self, service: str) -> Mapping[str, str]:
        return self._places.get(service, Place(service)).labels

    def service_at(self, address: str) -> str | None:
        """Return the service at `host:port`. Its metrics may be on another port of that host."""
        host, port = _split(address)
        ports: Mapping[str, set[str]] = self._by_host.get(host) or {}
        on_host = set().union(*ports.values())
        usual = {n for n in on_host if port in map(str, getattr(self.product(n), "ports", ()))}
        alone = on_host if host != _LOOPBACK[0] else set()
        found = ports.get(port) or usual or alone
        return min(found) if len(found) == 1 else None


def _split(address: str) -> tuple[str, str]:
    host, port = host_and_port(address)
    return _LOOPBACK[0] if host in _LOOPBACK else host, port
