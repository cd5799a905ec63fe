"""Keeps track of services that share a name, and that files put in different namespaces."""

from collections.abc import Iterable, Mapping

from opsagent.domain.evidence import Call
from opsagent.domain.scope import Place
from opsagent.sources.files.owners import Owner
from opsagent.sources.known_places import KnownPlaces


class Namesakes(KnownPlaces):
    """An atlas, so that a report has the plain name, and the namespace among the labels."""

    def among_them(self, calls: Iterable[Call]) -> frozenset[Call]:
        """A plain name means each namesake, but two sets of namesakes pair up by namespace."""
        return frozenset(
            Call(caller, callee)
            for call in calls
            for caller, own in self._called(call.caller)
            for callee, other in self._called(call.callee)
            if own == other or not (own and other)
        )

    def _called(self, name: str) -> list[tuple[str, Mapping[str, str]]]:
        found = [(key, place.labels) for key, place in self.known.items() if place.name == name]
        return found or [(name, {})]


def namesakes_in(names: Mapping[Owner, str]) -> Namesakes | None:
    places = {name: Place(name) for name in names.values()}
    prefixed = {
        name: Place(name.removeprefix(f"{owner.namespace}/"), {"namespace": owner.namespace})
        for owner, name in names.items()
        if owner.namespace and name != owner.name and name.startswith(f"{owner.namespace}/")
    }
    return Namesakes(places | prefixed) if prefixed else None
