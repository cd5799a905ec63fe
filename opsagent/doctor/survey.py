"""Asks every source what it holds, side by side and within one time limit.

Names are matched between the sources as they are; `shown` masks what comes of that.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opsagent.doctor.probes import SourceProbe
from opsagent.domain.checks import LOGS, ListedService, Subject
from opsagent.domain.evidence import Call
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.sources.protocols import Sources
from opsagent.util.concurrency import Deadline, side_by_side

if TYPE_CHECKING:
    from opsagent.sources.live import Live

SIGNAL_ORDER = (*map(str, Signal), LOGS)


@dataclass(frozen=True)
class SourceSurvey:
    scope: Scope
    probes: Sequence[SourceProbe]
    services: tuple[ListedService, ...]
    calls: frozenset[Call]
    namespaces: set[str]  # all that were seen, even those that the run leaves out

    def services_in(self, subject: Subject) -> set[str]:
        own = (probe for probe in self.probes if probe.subject is subject)
        return {service for probe in own for service in probe.answers.signals}


def server_probes(live: "Live", mask: Callable[[str], str]) -> list[SourceProbe]:
    """One a tenant, so that each gets a verdict of its own."""
    metrics = [
        SourceProbe(Sources(metrics=server, atlas=live.directory), mask, tenant, server.labels_used)
        for tenant, server in live.metrics.items()
    ]
    logs = [
        SourceProbe(Sources(logs=server, atlas=live.directory), mask, tenant, server.labels_used)
        for tenant, server in live.logs.items()
    ]
    return metrics + logs


def local_probes(sources: Sources, mask: Callable[[str], str]) -> list[SourceProbe]:
    atlas = sources.atlas
    parts = [Sources(metrics=sources.metrics, atlas=atlas), Sources(logs=sources.logs, atlas=atlas)]
    probes = [SourceProbe(part, mask) for part in parts if part.all]
    for probe in probes[:1]:
        probe.gaps += sources.notes
    return probes


def take_survey(probes: Sequence[SourceProbe], scope: Scope, timeout: float) -> SourceSurvey:
    deadline, span = Deadline(timeout), scope.window
    # All list their services before any is named. One that hangs leaves the others half the time.
    side_by_side(lambda probe: probe.list_services(span, timeout / 2), probes, len(probes))
    left = deadline.remaining
    side_by_side(lambda probe: probe.measure(span, left), probes, len(probes))
    if not probes or not (atlas := probes[0].sources.atlas):
        return SourceSurvey(scope, probes, _services(probes), frozenset(), set())
    return SourceSurvey(scope, probes, _services(probes), atlas.calls(), atlas.namespaces_seen())


def _services(probes: Sequence[SourceProbe]) -> tuple[ListedService, ...]:
    signals: defaultdict[str, set[str]] = defaultdict(set)
    places = probes[0].sources.places() if probes else {}
    for probe in probes:
        # A server's index is vague about time, but what a file lists is really there.
        listed = set() if probe.is_server else probe.answers.listed
        # A recorded list may date from before its namesakes were told apart.
        for service in {*probe.answers.signals, *(listed & places.keys() if places else listed)}:
            signals[service] |= probe.answers.signals.get(service, set())
    return tuple(
        ListedService(
            name,
            tuple(signal for signal in SIGNAL_ORDER if signal in signals[name]),
            places[name].labels if name in places else {},
        )
        for name in sorted(signals)
    )
