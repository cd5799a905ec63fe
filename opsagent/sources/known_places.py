"""The atlas of sources that need no discovery: files and recordings."""

from collections.abc import Mapping
from dataclasses import dataclass

from opsagent.domain.evidence import Call
from opsagent.domain.scope import Place


@dataclass(frozen=True)
class KnownPlaces:
    known: Mapping[str, Place]

    def places(self) -> Mapping[str, Place]:
        return self.known

    def calls(self) -> frozenset[Call]:
        return frozenset()  # all are known from the start

    def namespaces_seen(self) -> set[str]:
        return {name for place in self.known.values() if (name := place.labels.get("namespace"))}
