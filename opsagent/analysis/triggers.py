"""Which change, if any, set a suspect's trouble off. Reads changes, never the agent behind them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opsagent.analysis.clues import BLUR_SECONDS
from opsagent.analysis.graph import CallGraph
from opsagent.domain.change import Change, ChangeKind
from opsagent.domain.diagnosis import Kind, Suspect
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.domain.time import MINUTE

ROLLOUTS = (ChangeKind.RELEASE, ChangeKind.CONFIGURATION)
# New code takes a while to roll out and to fill a pool or a heap. Lost capacity is felt at once.
LEAD_SECONDS, _SUDDEN_SECONDS = 30 * MINUTE, 10 * MINUTE
_SUDDEN = (ChangeKind.SCALING, ChangeKind.RESTART)
# A long window is measured in about this many steps, and its onset is no sharper than one.
_STEPS = 240
_NOT_FOR_WANT_OF_REPLICAS = (Kind.DNS, Kind.CERTIFICATE, Kind.DISK, Kind.NETWORK)


class Dated(NamedTuple):
    fact: Evidence
    change: Change
    time: float


def dated(evidence: Iterable[Evidence]) -> list[Dated]:
    return [
        Dated(fact, fact.change, fact.onset)
        for fact in evidence
        if fact.signal is Signal.CHANGE and fact.change and fact.onset and not fact.model_written
    ]


def trigger_of(suspect: Suspect | None, evidence: Iterable[Evidence]) -> Dated | None:
    return next(
        (one for one in dated(evidence) if suspect and one.fact.id == suspect.trigger), None
    )


def undoing(trigger: Dated, evidence: Iterable[Evidence]) -> Dated | None:
    """The first later change that took the trigger back."""
    later = (
        one
        for one in dated(evidence)
        if one.fact.service == trigger.fact.service and one.time > trigger.time
    )
    undone = (one for one in later if one.change.undoes(trigger.change))
    return min(undone, key=lambda one: one.time, default=None)


def releases_show(service: str, evidence: Iterable[Evidence]) -> bool:
    """A change fact with no change and no time says that releases were looked for in vain."""
    return any(
        fact.change.kind is ChangeKind.RELEASE if fact.change else not fact.onset
        for fact in evidence
        if fact.service == service and fact.signal is Signal.CHANGE
    )


def mistimed(one: Dated, onset: float, scope: Scope) -> bool:
    blur = max(BLUR_SECONDS, scope.with_baseline.seconds / _STEPS)
    lead = _SUDDEN_SECONDS if one.change.kind in _SUDDEN else LEAD_SECONDS
    return not -blur <= onset - one.time <= lead + blur


class Triggers:
    def __init__(self, evidence: Sequence[Evidence], graph: CallGraph, scope: Scope) -> None:
        self._graph, self._scope = graph, scope
        self._changes: defaultdict[str, list[Dated]] = defaultdict(list)
        for one in dated(evidence):
            self._changes[one.fact.service].append(one)
        troubles = [f for f in evidence if f.abnormal and f.signal is not Signal.CHANGE]
        self._troubled = {fact.service for fact in troubles}
        self._crashed = {fact.service for fact in troubles if fact.signal is Signal.CRASH}

    def of(self, service: str, onset: float, kind: Kind) -> Dated | None:
        # A change further down must have left some trace there.
        near = self._graph.callees(service) | (self._graph.below(service) & self._troubled)
        candidates = [
            one
            for name in (service, *sorted(near))
            for one in self._changes.get(name, ())
            if not mistimed(one, onset, self._scope) and self._could_harm(one, onset, kind)
        ]

        def preference(one: Dated) -> tuple[float, ...]:
            return (
                one.change.kind is ChangeKind.RESTART,
                one.fact.service != service,
                list(ChangeKind).index(one.change.kind),
                one.time > onset,
                abs(onset - one.time),
            )

        return min(candidates, key=preference, default=None)

    def just_released(self, service: str, onset: float) -> bool:
        return any(
            one.change.kind is ChangeKind.RELEASE and not mistimed(one, onset, self._scope)
            for one in self._changes.get(service, ())
        )

    def _could_harm(self, one: Dated, onset: float, kind: Kind) -> bool:
        match one.change.kind:
            case ChangeKind.SCALING:  # more replicas are an answer to trouble
                return one.change.shrinks and kind not in _NOT_FOR_WANT_OF_REPLICAS
            case ChangeKind.RESTART:  # it may be the crash itself, or someone's cure
                crashed = kind in (Kind.CRASH, Kind.MEMORY) or one.fact.service in self._crashed
                return one.time <= onset and not crashed
            case ChangeKind.COMMIT:  # it must have had time to be deployed
                return one.time <= onset
        return True
