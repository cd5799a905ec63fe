"""Tells a surge, where traffic brings the trouble, from a retry storm, where trouble brings it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsagent.analysis.clues import BLUR_SECONDS
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.standings import RELATED_SECONDS
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import SYMPTOMS, Signal
from opsagent.domain.units import Unit

# One retry of half the requests.
_MULTIPLIED = 1.5
# Above this share of its CPU or pool, a service has no room for the next burst.
_SATURATED = 0.9
_RETRYING = re.compile(r"(?i)\bretr(y|ies|ying|ied)|\battempt\b|重试")


class Storm(NamedTuple):
    traffic: Evidence  # of the service that is retried
    retriers: list[str]
    shown_by: list[Evidence]
    effects: list[Evidence]  # what the retries did, and so must not pass for the cause


class Load:
    def __init__(self, evidence: Sequence[Evidence], graph: CallGraph) -> None:
        self._graph = graph
        self._facts: defaultdict[str, list[Evidence]] = defaultdict(list)
        for fact in evidence:
            self._facts[fact.service].append(fact)
        traffic = [fact for fact in evidence if fact.signal is Signal.TRAFFIC]
        self._traffic = {fact.service: fact for fact in sorted(traffic, key=lambda f: f.rose)}

    def storms(self) -> Iterator[Storm]:
        for traffic in self._traffic.values():
            multiplied = traffic.rose and traffic.before and _growth(traffic) >= _MULTIPLIED
            if multiplied and traffic.onset and (storm := self._storm(traffic)):
                yield storm

    def taken_in_stride(self) -> Iterator[Evidence]:
        """CPU and pool use that merely followed the traffic, where it served as well as before."""
        for traffic in (one for one in self._traffic.values() if one.rose and one.before):
            own = self._facts[traffic.service]
            symptoms = [fact for fact in own if fact.signal in SYMPTOMS]
            if symptoms and not any(fact.abnormal for fact in symptoms):
                yield from (
                    fact
                    for fact in own
                    if _has_room(fact) and _followed(fact, traffic)
                    if abs(_onset(fact) - _onset(traffic)) <= RELATED_SECONDS
                )

    def entries(self, service: str) -> list[Evidence]:
        """The risen traffic of the entry points above a service."""
        return [
            fact
            for name, fact in self._traffic.items()
            if fact.rose and service in self._graph.below(name) and not self._graph.callers(name)
        ]

    def _storm(self, traffic: Evidence) -> Storm | None:
        service, began = traffic.service, traffic.onset or 0.0
        if not (first := min(self._troubles(service, began), key=_onset, default=None)):
            return None
        lag, callers = began - _onset(first), sorted(self._graph.callers(service))
        if not callers:  # its clients, unless some service says that it is retrying
            callers = [
                name for name in self._facts if name != service and self._retries(name, began)
            ]
        measured = [self._traffic[name] for name in callers if name in self._traffic]
        # It is passed on from above where a caller's own traffic grew about as much.
        amplified = bool(callers) and len(measured) == len(callers)
        amplified = amplified and all(
            _growth(traffic) >= _MULTIPLIED * _growth(one) for one in measured
        )
        lines = [line for name in callers for line in self._retries(name, began)]
        # A busy caller's traffic would not show a surge of one of its rarer requests.
        added = (traffic.during or 0) - (traffic.before or 0)
        visible = any(added >= (_MULTIPLIED - 1) * (one.before or 0) for one in measured)
        came_in = any(_onset(one) <= _onset(first) + BLUR_SECONDS for one in self.entries(service))
        if came_in or not (lag > BLUR_SECONDS or (amplified and (visible or lines))):
            return None
        hurt = [name for name in callers if self._troubles(name, began)]
        retriers = list(dict.fromkeys(line.service for line in lines)) or hurt or callers
        theirs = [one for one in measured if one.service in retriers]
        effects = [traffic, *self._busied(traffic, _onset(first))]
        return Storm(traffic, retriers, [traffic, first, *theirs, *lines[:1]], effects)

    def _troubles(self, service: str, moment: float) -> list[Evidence]:
        """What there was to retry by then."""
        return [
            fact
            for fact in self._facts[service]
            if fact.abnormal and fact.onset and fact.signal in SYMPTOMS | {Signal.CRASH}
            if -BLUR_SECONDS / 2 <= moment - fact.onset <= 2 * RELATED_SECONDS
            if (fact.ended or moment) >= moment
        ]

    def _retries(self, service: str, moment: float) -> list[Evidence]:
        return [
            fact
            for fact in self._facts[service]
            if fact.abnormal and fact.pattern and _RETRYING.search(fact.pattern.template)
            if abs(_onset(fact) - moment) <= RELATED_SECONDS
        ]

    def _busied(self, traffic: Evidence, trouble_began: float) -> list[Evidence]:
        """What filled up after the trouble began, and CPU that merely followed the traffic."""
        return [
            fact
            for fact in self._facts[traffic.service]
            if fact.signal in (Signal.CPU, Signal.CONNECTION_POOL) and fact.rose
            if _onset(fact) >= _onset(traffic) - BLUR_SECONDS / 2
            if _onset(fact) >= trouble_began + BLUR_SECONDS
            or (fact.signal is Signal.CPU and _followed(fact, traffic))
        ]


def _followed(fact: Evidence, traffic: Evidence) -> bool:
    return fact.rose and _growth(fact) <= _MULTIPLIED * _growth(traffic)


def _has_room(fact: Evidence) -> bool:
    """Cores have no known limit. Any throttling, or any waiter for a pool, is a want of room."""
    if fact.unit is Unit.CORES:
        return fact.signal is Signal.CPU
    share = fact.signal in (Signal.CPU, Signal.CONNECTION_POOL) and fact.unit is Unit.RATIO
    return share and "throttl" not in fact.measure and (fact.during or 0) < _SATURATED


def _onset(fact: Evidence) -> float:
    return fact.onset or 0.0


def _growth(fact: Evidence) -> float:
    if not fact.moved:
        return 1.0
    return max(1.0, (fact.during or 0.0) / fact.before) if fact.before else float("inf")
