"""Which of the run's services an alert is about."""

from collections.abc import Mapping, Sequence
from functools import cache

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.evidence import Alert
from opsagent.domain.scope import Place
from opsagent.sources.alerts import subjects_of
from opsagent.sources.identity import NAMESPACE_LABELS, WIDER_LABELS

_PLACE_LABELS = {
    "tenant": ("tenant",),
    **WIDER_LABELS,
    "namespace": (
        *("destination_workload_namespace", "destination_service_namespace", "dst_namespace"),
        *NAMESPACE_LABELS,
    ),
}


class AlertMatcher:
    def __init__(
        self, names: ServiceNames, places: Mapping[str, Place], own_labels: Sequence[str]
    ) -> None:
        self._resolve, self._places, self._own_labels = cache(names.resolve), places, own_labels
        self._known = {pair for place in places.values() for pair in place.labels.items()}

    def services(self, alert: Alert) -> tuple[str, ...]:
        for name in subjects_of(alert.labels, self._own_labels):
            if found := self._resolve(name):
                for realm in _PLACE_LABELS:
                    found = self._within(realm, found, alert.labels)
                return tuple(found)
        return ()

    def _within(self, realm: str, namesakes: list[str], labels: Mapping[str, str]) -> list[str]:
        said = [labels[label] for label in _PLACE_LABELS[realm] if label in labels]
        if realm == "namespace" and "/" in labels.get("job", ""):
            said.append(labels["job"].rpartition("/")[0])
        homes = {key: self._places.get(key, Place(key)).labels.get(realm) for key in namesakes}
        for value in said:
            if there := [key for key, home in homes.items() if home == value]:
                return there
        # Two teams may spell one cluster differently, but a namespace has one name.
        elsewhere = any(realm == "namespace" or (realm, one) in self._known for one in said)
        return [key for key, home in homes.items() if not (home and elsewhere)]
