"""Which change, if any, set a suspect's trouble off. Reads changes, never the agent behind them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, TRIGGER_SECONDS
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.diagnosis import Kind, Rule, Suspect
from opsagent.domain.evidence import Change, ChangeKind, Evidence
from opsagent.domain.signals import Signal
from opsagent.util.units import MINUTE

ROLLOUTS = (ChangeKind.RELEASE, ChangeKind.CONFIGURATION)
_SUDDEN = (ChangeKind.SCALING, ChangeKind.RESTART)
_NO_RIVALS = (ChangeKind.COMMIT, ChangeKind.RESTART)
# However coarse the data, what seems to come this late may be someone's answer to the trouble.
_REACTION_SECONDS = MINUTE
# A rate over scrapes a minute apart shows trouble up to two of them late.
_SHOWS_WITHIN_SECONDS = 2 * MINUTE
_PLAIN_VERSION = re.compile(r"v?(\d{1,5}(?:\.\d{1,9})*)")
_FAILING = (Signal.ERRORS, Signal.LATENCY, Signal.CRASH)
_TELLS_OF_A_CHANGE = re.compile(r"(?i)\bflag|\btoggle|\breload|\bconfig|\bmigrat|\bfail ?over")


class DatedChange(NamedTuple):
    fact: Evidence
    change: Change
    time: float


def dated(evidence: Iterable[Evidence]) -> list[DatedChange]:
    return [
        DatedChange(fact, fact.change, fact.onset)
        for fact in evidence
        if fact.signal is Signal.CHANGE and fact.change and fact.onset and not fact.model_written
    ]


def trigger_of(suspect: Suspect | None, evidence: Iterable[Evidence]) -> DatedChange | None:
    return next(
        (one for one in dated(evidence) if suspect and one.fact.id == suspect.trigger), None
    )


def undoing(trigger: DatedChange, evidence: Iterable[Evidence]) -> DatedChange | None:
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


def too_early(one: DatedChange, onset: float) -> bool:
    lead = thresholds.SUDDEN_TRIGGER_SECONDS if one.change.kind in _SUDDEN else TRIGGER_SECONDS
    return onset - one.time > lead + BLUR_SECONDS


def ran_well_after(one: DatedChange, onset: float) -> bool:
    return one.change.kind not in _SUDDEN and onset - one.time > thresholds.RAN_WELL_SECONDS


def changed_at_onset(
    service: str, onset: float, evidence: Iterable[Evidence], callees: Iterable[str]
) -> list[Evidence]:
    """What else was new just then: more traffic, a callee's trouble, or a line that tells of it."""
    return [
        fact
        for fact in evidence
        if fact.abnormal and fact.onset and _at(fact.onset, onset)
        if (fact.service in callees and fact.signal in _FAILING)
        or (fact.service == service and _is_outside_event(fact, onset))
    ]


def _is_outside_event(fact: Evidence, onset: float) -> bool:
    if line := fact.pattern:
        told = line.new and not line.speaks_of_failure and _TELLS_OF_A_CHANGE.search(line.template)
        return bool(told) or kind_shown_by(fact) is Kind.CERTIFICATE  # it expires by the clock
    return fact.signal is Signal.TRAFFIC and fact.rose and (fact.onset or 0) <= onset


def _at(time: float, onset: float) -> bool:
    return -BLUR_SECONDS / 2 <= onset - time <= thresholds.ASKED_WITHIN_SECONDS


def doubt(one: DatedChange, onset: float, troubles: Iterable[Evidence]) -> float:
    """How long after the onset the change may seem to be, and yet have come first."""
    return one.fact.blur + min((fact.blur for fact in troubles if fact.onset == onset), default=0)


def answers(one: DatedChange, onset: float, own: Iterable[DatedChange]) -> bool:
    """Whether it is a rollback or a hotfix that may have come after the true onset."""
    if onset - one.time > _SHOWS_WITHIN_SECONDS or one.change.kind in _SUDDEN:
        return False
    undoes = any(one.fact is second.fact for _, second in _round_trips(own))
    return one.change.remedy or undoes or _is_downgrade(one.change)


def cancelled(one: DatedChange, onset: float, own: Iterable[DatedChange]) -> bool:
    """Whether it is half of a change and its undoing, both well before the onset."""
    return any(
        second.time - first.time <= TRIGGER_SECONDS and onset - second.time > _SHOWS_WITHIN_SECONDS
        for first, second in _round_trips(own)
        if one.fact is first.fact or one.fact is second.fact
    )


def _round_trips(own: Iterable[DatedChange]) -> Iterator[tuple[DatedChange, DatedChange]]:
    """Of one service's changes. Releasing again what was rolled back undoes nothing."""
    standing: list[DatedChange] = []
    for one in sorted(own, key=lambda one: one.time):
        if undone := next((o for o in reversed(standing) if _restores(one.change, o.change)), None):
            standing.remove(undone)
            yield undone, one
        else:
            standing.append(one)


def _restores(later: Change, earlier: Change) -> bool:
    if later.kind is ChangeKind.SCALING:  # scaling down again may take what the load needs
        return earlier.shrinks and _numbers(later.version) >= _numbers(earlier.previous) > ()
    return later.undoes(earlier)


def _is_downgrade(change: Change) -> bool:
    return () < _numbers(change.version) < _numbers(change.previous)


def _numbers(version: str | None) -> tuple[int, ...]:
    """Of a plain version such as v1.10.2. A hash, which may be all digits, has no order."""
    found = _PLAIN_VERSION.fullmatch(version or "")
    return tuple(map(int, found[1].split("."))) if found else ()


class Triggers:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._graph, evidence = inputs, inputs.graph, inputs.evidence
        self._changes: defaultdict[str, list[DatedChange]] = defaultdict(list)
        for one in dated(evidence):
            self._changes[one.fact.service].append(one)
        self._troubles = [f for f in evidence if f.abnormal and f.signal is not Signal.CHANGE]
        self._troubled = {fact.service for fact in self._troubles}
        self._crashed = {fact.service for fact in self._troubles if fact.signal is Signal.CRASH}

    def of(self, service: str, onset: float, kind: Kind) -> DatedChange | None:
        # A change further down must have left some trace there.
        near = self._graph.callees(service) | (self._graph.below(service) & self._troubled)
        candidates = [
            one
            for name in (service, *sorted(near))
            for one in self._changes.get(name, ())
            if self._in_time(one, service, onset) and self._could_harm(one, onset, kind)
        ]
        if self._inputs.applies(Rule.RAN_WELL_AFTER_RELEASE):
            # A commit may not be running yet, and a restart is how a release takes effect.
            telling = (one for one in candidates if one.change.kind not in _NO_RIVALS)
            changed = [one for one in telling if _at(one.time, onset)]
            if changed or changed_at_onset(service, onset, self._troubles, near):
                candidates = [one for one in candidates if not ran_well_after(one, onset)]

        def preference(one: DatedChange) -> tuple[float, ...]:
            return (
                one.change.kind is ChangeKind.RESTART,
                one.fact.service != service,
                list(ChangeKind).index(one.change.kind),
                one.time > onset,
                abs(onset - one.time),
            )

        return min(candidates, key=preference, default=None)

    def just_released(self, service: str, onset: float) -> DatedChange | None:
        trigger = self.of(service, onset, Kind.ERRORS)
        own = trigger and trigger.fact.service == service
        return trigger if trigger and own and trigger.change.kind is ChangeKind.RELEASE else None

    def _in_time(self, one: DatedChange, suspect: str, onset: float) -> bool:
        if too_early(one, onset):
            return False
        own = (fact for fact in self._troubles if fact.service == suspect)
        if one.time > onset and one.time - onset >= min(doubt(one, onset, own), _REACTION_SECONDS):
            return False
        others = self._changes[one.fact.service]
        return not (answers(one, onset, others) or cancelled(one, onset, others))

    def _could_harm(self, one: DatedChange, onset: float, kind: Kind) -> bool:
        match one.change.kind:
            case ChangeKind.SCALING:  # more replicas are an answer to trouble
                return one.change.shrinks and not kind.cause.ignores_scaling
            case ChangeKind.RESTART:  # it may be the crash itself, or someone's cure
                crashed = kind.cause.causes_restarts or one.fact.service in self._crashed
                return one.time <= onset and not crashed
            case ChangeKind.COMMIT:  # it must have had time to be deployed
                return one.time <= onset
        return True
