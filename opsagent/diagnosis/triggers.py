"""Finds the change, such as a release, that triggered a suspect's trouble."""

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
_WEAK_CHANGES = (ChangeKind.COMMIT, ChangeKind.RESTART)
# However coarse the data, a change this long after the onset may be a response to the trouble.
_REACTION_SECONDS = MINUTE
# A rate over scrapes a minute apart can show trouble up to two minutes late.
_SHOWS_WITHIN_SECONDS = 2 * MINUTE
_PLAIN_VERSION = re.compile(r"v?(\d{1,5}(?:\.\d{1,9})*)")
_FAILURE_SIGNALS = (Signal.ERRORS, Signal.LATENCY, Signal.CRASH)
_MENTIONS_CHANGE = re.compile(r"(?i)\bflag|\btoggle|\breload|\bconfig|\bmigrat|\bfail ?over")


class DatedChange(NamedTuple):
    fact: Evidence
    change: Change
    time: float

    @property
    def is_sudden(self) -> bool:
        return self.change.kind in (ChangeKind.SCALING, ChangeKind.RESTART)


def dated_changes(evidence: Iterable[Evidence]) -> list[DatedChange]:
    """Return the changes that have a time, except those from a query that a model wrote."""
    return [
        DatedChange(fact, fact.change, fact.onset)
        for fact in evidence
        if fact.signal is Signal.CHANGE and fact.change and fact.onset and not fact.model_written
    ]


def trigger_of(suspect: Suspect | None, evidence: Iterable[Evidence]) -> DatedChange | None:
    id_ = suspect.trigger if suspect else None
    return next((event for event in dated_changes(evidence) if event.fact.id == id_), None)


def rollback_of(trigger: DatedChange, evidence: Iterable[Evidence]) -> DatedChange | None:
    """Return the first later change that undid the trigger."""
    later = (
        event
        for event in dated_changes(evidence)
        if event.fact.service == trigger.fact.service and event.time > trigger.time
    )
    undone = (event for event in later if event.change.undoes(trigger.change))
    return min(undone, key=lambda event: event.time, default=None)


def releases_were_checked(service: str, evidence: Iterable[Evidence]) -> bool:
    """Return whether the service's releases are known. An undated fact means there were none."""
    return any(
        fact.change.kind is ChangeKind.RELEASE if fact.change else not fact.onset
        for fact in evidence
        if fact.service == service and fact.signal is Signal.CHANGE
    )


def too_early(event: DatedChange, onset: float) -> bool:
    lead = thresholds.SUDDEN_TRIGGER_SECONDS if event.is_sudden else TRIGGER_SECONDS
    return onset - event.time > lead + BLUR_SECONDS


def ran_well_after(event: DatedChange, onset: float) -> bool:
    return not event.is_sudden and onset - event.time > thresholds.RAN_WELL_SECONDS


def _events_at_onset(
    service: str, onset: float, evidence: Iterable[Evidence], callees: Iterable[str]
) -> list[Evidence]:
    """Return other events at the onset: more traffic, a failing callee, or a logged change."""
    return [
        fact
        for fact in evidence
        if fact.abnormal and fact.onset and _is_at_onset(fact.onset, onset)
        if (fact.service in callees and fact.signal in _FAILURE_SIGNALS)
        or (fact.service == service and _is_outside_event(fact, onset))
    ]


def _is_outside_event(fact: Evidence, onset: float) -> bool:
    if line := fact.pattern:
        notice = line.new and not line.speaks_of_failure and _MENTIONS_CHANGE.search(line.template)
        return bool(notice) or kind_shown_by(fact) is Kind.CERTIFICATE  # it expires by the clock
    return fact.signal is Signal.TRAFFIC and fact.rose and (fact.onset or 0) <= onset


def _is_at_onset(time: float, onset: float) -> bool:
    return -BLUR_SECONDS / 2 <= onset - time <= thresholds.ASKED_WITHIN_SECONDS


def timing_uncertainty(event: DatedChange, onset: float, troubles: Iterable[Evidence]) -> float:
    """Return how long after the onset a change may be dated and still have come first."""
    return event.fact.blur + min((fact.blur for fact in troubles if fact.onset == onset), default=0)


def is_response(event: DatedChange, onset: float, changes: Iterable[DatedChange]) -> bool:
    """Return whether a change is a rollback or hotfix that may have followed the true onset."""
    if onset - event.time > _SHOWS_WITHIN_SECONDS or event.is_sudden:
        return False
    undoes = any(event.fact is second.fact for _, second in _round_trips(changes))
    return event.change.remedy or undoes or _is_downgrade(event.change)


def was_cancelled_out(event: DatedChange, onset: float, changes: Iterable[DatedChange]) -> bool:
    """Return whether a change is one of a pair that cancelled out well before the onset."""
    return any(
        second.time - first.time <= TRIGGER_SECONDS and onset - second.time > _SHOWS_WITHIN_SECONDS
        for first, second in _round_trips(changes)
        if event.fact is first.fact or event.fact is second.fact
    )


def _round_trips(changes: Iterable[DatedChange]) -> Iterator[tuple[DatedChange, DatedChange]]:
    """Pair one service's changes with those that undid them. A re-release undoes nothing."""
    in_effect: list[DatedChange] = []
    for event in sorted(changes, key=lambda event: event.time):
        restored = (old for old in reversed(in_effect) if _restores(event.change, old.change))
        if undone := next(restored, None):
            in_effect.remove(undone)
            yield undone, event
        else:
            in_effect.append(event)


def _restores(later: Change, earlier: Change) -> bool:
    if later.kind is ChangeKind.SCALING:  # scaling down again may take what the load needs
        now, before = _version_numbers(later.version), _version_numbers(earlier.previous)
        return earlier.shrinks and now >= before > ()
    return later.undoes(earlier)


def _is_downgrade(change: Change) -> bool:
    return () < _version_numbers(change.version) < _version_numbers(change.previous)


def _version_numbers(version: str | None) -> tuple[int, ...]:
    """Return the parts of a version such as v1.10.2, or () for a hash, which has no order."""
    match = _PLAIN_VERSION.fullmatch(version or "")
    return tuple(map(int, match[1].split("."))) if match else ()


class Triggers:
    """Looks up the change that is most likely to have triggered a service's trouble."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._graph, evidence = inputs, inputs.graph, inputs.evidence
        self._changes: defaultdict[str, list[DatedChange]] = defaultdict(list)
        for event in dated_changes(evidence):
            self._changes[event.fact.service].append(event)
        self._troubles = [f for f in evidence if f.abnormal and f.signal is not Signal.CHANGE]
        self._troubled = {fact.service for fact in self._troubles}
        self._crashed = {fact.service for fact in self._troubles if fact.signal is Signal.CRASH}

    def of(self, service: str, onset: float, kind: Kind) -> DatedChange | None:
        """Return the likeliest trigger among the changes to a service and its callees."""
        # A change in an indirect callee counts only if that callee shows trouble.
        near = self._graph.callees(service) | (self._graph.below(service) & self._troubled)
        candidates = [
            event
            for name in (service, *sorted(near))
            for event in self._changes.get(name, ())
            if self._in_time(event, service, onset) and self._could_harm(event, onset, kind)
        ]
        if self._inputs.applies(Rule.RAN_WELL_AFTER_RELEASE):
            # A commit may not be running yet, and a restart is how a release takes effect.
            rivals = (event for event in candidates if event.change.kind not in _WEAK_CHANGES)
            changed = [event for event in rivals if _is_at_onset(event.time, onset)]
            if changed or _events_at_onset(service, onset, self._troubles, near):
                candidates = [event for event in candidates if not ran_well_after(event, onset)]

        def preference(event: DatedChange) -> tuple[float, ...]:
            return (
                event.change.kind is ChangeKind.RESTART,
                event.fact.service != service,
                list(ChangeKind).index(event.change.kind),
                event.time > onset,
                abs(onset - event.time),
            )

        return min(candidates, key=preference, default=None)

    def just_released(self, service: str, onset: float) -> DatedChange | None:
        trigger = self.of(service, onset, Kind.ERRORS)
        is_own = trigger and trigger.fact.service == service
        return trigger if trigger and is_own and trigger.change.kind is ChangeKind.RELEASE else None

    def _in_time(self, event: DatedChange, suspect: str, onset: float) -> bool:
        if too_early(event, onset):
            return False
        troubles = (fact for fact in self._troubles if fact.service == suspect)
        allowed = min(timing_uncertainty(event, onset, troubles), _REACTION_SECONDS)
        if event.time > onset and event.time - onset >= allowed:
            return False
        others = self._changes[event.fact.service]
        return not (is_response(event, onset, others) or was_cancelled_out(event, onset, others))

    def _could_harm(self, event: DatedChange, onset: float, kind: Kind) -> bool:
        match event.change.kind:
            case ChangeKind.SCALING:  # adding replicas is a response to trouble
                return event.change.shrinks and not kind.cause.ignores_scaling
            case ChangeKind.RESTART:  # it may be the crash itself, or an attempt to fix it
                crashed = kind.cause.causes_restarts or event.fact.service in self._crashed
                return event.time <= onset and not crashed
            case ChangeKind.COMMIT:  # it must have had time to be deployed
                return event.time <= onset
        return True
