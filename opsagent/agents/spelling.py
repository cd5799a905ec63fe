"""Between the run's names for services and a plugin's, such as shop/checkout and checkout-svc."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.events import Context
from opsagent.domain.scope import Place
from opsagent.sources.protocols import Feed, Record, Sources, Wanted
from opsagent.util.units import Span


class RenamedFeed(Feed[Record]):
    """Lets a plugin ask its feed for a service by the run's name."""

    def __init__(self, feed: Feed[Record], sources: Sources) -> None:
        self.name, self.extent, self._feed, self._sources = feed.name, feed.extent, feed, sources
        self._own: ServiceNames | None = None

    def services(self, span: Span, context: Context) -> set[str]:
        return self._feed.services(span, context)

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        if wanted.services:
            own = self._own = self._own or ServiceNames(self.services(wanted.span, context), {})
            places = self._sources.places()
            names = (
                found
                for name in wanted.services
                for found in own.resolve(places.get(name, Place(name)).name) or [name]
            )
            wanted = replace(wanted, services=tuple(dict.fromkeys(names)))
        return self._feed.read(wanted, context)


@dataclass(frozen=True)
class NameMapper:
    names: ServiceNames
    places: Mapping[str, Place]
    asked: Collection[str]
    used: Collection[str]  # every name that the plugin gave

    def run_name(self, name: str, labels: Mapping[str, str]) -> str:
        """The name itself where it is a service of its own, or could be either of two."""
        found = [one for one in self.names.resolve(name) if one == name or one not in self.used]
        if name in found:
            return name
        if len(found) > 1 and (namespace := labels.get("namespace")):
            found = [one for one in found if self._namespace(one) == namespace]
        if len(found) > 1:
            found = [one for one in found if one in self.asked]
        return found[0] if len(found) == 1 else name

    def _namespace(self, service: str) -> str | None:
        return self.places[service].labels.get("namespace") if service in self.places else None
