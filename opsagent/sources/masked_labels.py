"""Masks labels, and the alerts that are made of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.sources.protocols import AlertSource
from opsagent.sources.quoting import quoted
from opsagent.util.text import MASK, one_line
from opsagent.util.units import Span

Mask = Callable[[str], str]

_MAX_LABELS, _MAX_NAME_LENGTH, _MAX_TEXT_LENGTH = 64, 100, 300


def masked_labels(original: Mapping[str, str], mask: Mask) -> dict[str, str]:
    labels = {}
    for key, value in original.items():
        # A label's name can be all that marks its value as a secret.
        secret = mask(f"{key}=value") != f"{key}=value"
        labels[one_line(mask(key))] = MASK if secret else one_line(mask(value))
    return labels


def masked_alert(alert: Alert, mask: Mask) -> Alert:
    """Masked before it is cut, or half a secret could slip through."""
    labels = masked_labels(dict(islice(alert.labels.items(), _MAX_LABELS)), mask)
    return Alert(
        name=one_line(mask(alert.name), _MAX_NAME_LENGTH) or "unnamed",
        labels={
            one_line(k, _MAX_NAME_LENGTH): one_line(v, _MAX_TEXT_LENGTH) for k, v in labels.items()
        },
        summary=one_line(mask(alert.summary), _MAX_TEXT_LENGTH),
        started=alert.started,
        ended=alert.ended,
        query=alert.query and _masked_query(alert.query, alert.labels, labels, mask),
    )


def _masked_query(
    query: str, original: Mapping[str, str], shown: Mapping[str, str], mask: Mask
) -> str:
    """A pattern such as ^acme- matches a value only on its own, not inside a query."""
    for name, value in original.items():
        query = query.replace(quoted(value), quoted(shown.get(name, MASK)))
    return mask(query)


@dataclass(frozen=True)
class MaskedAlerts:
    source: AlertSource
    mask: Mask

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        return [masked_alert(one, self.mask) for one in self.source.fired(span, window, context)]
