"""Which alerts `opsagent alerts` lists, and under which ids."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opsagent.domain.evidence import Alert, ListedAlert
from opsagent.sources.alerts.entries import digest
from opsagent.sources.alerts.subjects import subject_of
from opsagent.sources.identity.sightings import NAMESPACE_LABELS
from opsagent.sources.label_filter import Matcher

_ID_LENGTH = 8


class AlertFilter(NamedTuple):
    namespaces: Sequence[str] = ()
    matchers: Sequence[Matcher] = ()

    def admits(self, labels: Mapping[str, str]) -> bool:
        namespace = next((labels[one] for one in NAMESPACE_LABELS if one in labels), "")
        if self.namespaces and namespace not in self.namespaces:
            return False
        return all(_matches(one, labels.get(one.label, "")) for one in self.matchers)


def listed_alert(
    alert: Alert, unmasked: Mapping[str, str], own_labels: Sequence[str], state: str = "firing"
) -> ListedAlert:
    """The id depends on the labels alone, so it stays for as long as the alert does."""
    return ListedAlert(
        digest(unmasked)[:_ID_LENGTH], state, subject_of(alert.labels, own_labels), alert
    )


def _matches(matcher: Matcher, value: str) -> bool:
    same = re.fullmatch(matcher.value, value) if "~" in matcher.operator else value == matcher.value
    return bool(same) != matcher.operator.startswith("!")
