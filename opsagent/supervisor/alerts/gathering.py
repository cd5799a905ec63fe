"""Joins the alerts that were handed in with those that the metrics show, each once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from opsagent.domain.evidence import Alert, PlacedAlert
from opsagent.domain.scope import Scope
from opsagent.supervisor.alerts.placing import AlertMatcher
from opsagent.supervisor.alerts.timing import leading
from opsagent.util.units import MINUTE, Span

# A query's steps date an alert only roughly.
_SLACK, _SLACK_SHARE = MINUTE, 1 / 200


def gathered(
    handed: Sequence[Alert], found: Sequence[Alert], placer: AlertMatcher, scope: Scope
) -> Iterator[PlacedAlert]:
    slack = max(_SLACK, scope.with_baseline.seconds * _SLACK_SHARE)
    leads, by_name, copied = set(map(id, leading(handed))), defaultdict(list), set[int]()
    for one in found:
        by_name[one.name].append(one)
    seen = set()
    for alert in handed:
        if (identity := (alert.name, alert.started, *sorted(alert.labels.items()))) in seen:
            continue
        seen.add(identity)
        copies = [one for one in by_name[alert.name] if _same(alert, one, slack)]
        copied.update(map(id, copies))
        yield PlacedAlert(_updated(alert, copies), placer.services(alert), id(alert) in leads)
    yield from (PlacedAlert(one, placer.services(one)) for one in found if id(one) not in copied)


def _same(handed: Alert, found: Alert, slack: float) -> bool:
    """On its way out an alert gains Prometheus's external labels, and may lose others."""
    shared = handed.labels.keys() & found.labels.keys()
    if any(handed.labels[name] != found.labels[name] for name in shared):
        return False
    # The same name with no other label in common is the same rule, but maybe not the same alert.
    nested = len(shared) == min(len(handed.labels), len(found.labels))
    if not nested and shared <= {"alertname", "severity"}:
        return False
    spell = Span(found.started - slack, (found.ended or float("inf")) + slack)
    return spell.start <= handed.started <= spell.end or (
        handed.started < spell.start and spell.start < (handed.ended or float("inf"))
    )


def _updated(handed: Alert, copies: Sequence[Alert]) -> Alert:
    """A body that was saved while the alert fired does not know that it has ended since."""
    if handed.ended or not copies or not all(one.ended for one in copies):
        return handed
    ended = max(handed.started, *(one.ended or 0 for one in copies))
    return handed.model_copy(update={"ended": ended})
