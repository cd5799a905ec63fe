"""Tells a surge, where traffic causes the trouble, from a retry storm, which is its effect."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from opsagent.analysis.thresholds import BLUR_SECONDS, LOAD_FACTOR, RELATED_SECONDS
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import SYMPTOMS, Signal

_RETRYING = re.compile(r"(?i)\bretr(y|ies|ying|ied)|\battempt\b|重试")


class RetryStorm(NamedTuple):
    traffic: Evidence  # of the service that is retried
    retriers: list[str]
    shown_by: list[Evidence]
    effects: list[Evidence]  # caused by the retries, so they must not be taken for the cause


def retry_storms(inputs: Inputs) -> Iterator[RetryStorm]:
    """Yield the services whose traffic multiplied because callers retried failed requests."""
    for traffic in filter(None, (_traffic_fact(service, inputs) for service in inputs.services)):
        multiplied = traffic.rose and traffic.before and _growth(traffic) >= LOAD_FACTOR
        if multiplied and traffic.onset and (storm := _retry_storm_at(traffic, inputs)):
            yield storm


def surging_entry_points(service: str, inputs: Inputs) -> list[Evidence]:
    """Return the traffic facts that rose at the entry points upstream of a service."""
    graph = inputs.graph
    above = (n for n in inputs.services if not graph.callers(n) and service in graph.below(n))
    return [fact for name in above if (fact := _traffic_fact(name, inputs)) and fact.rose]


def followed_traffic(fact: Evidence, traffic: Evidence) -> bool:
    """Return whether a fact rose by no more than the traffic's growth accounts for."""
    return fact.rose and _growth(fact) <= LOAD_FACTOR * _growth(traffic)


def _traffic_fact(service: str, inputs: Inputs) -> Evidence | None:
    return max(inputs.facts(service, Signal.TRAFFIC), key=lambda fact: fact.rose, default=None)


def _retry_storm_at(traffic: Evidence, inputs: Inputs) -> RetryStorm | None:
    service, began = traffic.service, _onset(traffic)
    if not (first := min(_failures(service, began, inputs), key=_onset, default=None)):
        return None
    # With no known callers, use the services that log retries. If none does, clients are retrying.
    callers = sorted(inputs.graph.callers(service)) or [
        name for name in inputs.services if name != service and _retries(name, began, inputs)
    ]
    measured = [fact for name in callers if (fact := _traffic_fact(name, inputs))]
    # If a caller's traffic grew about as much, the load was only passed on.
    amplified = bool(callers) and len(measured) == len(callers)
    amplified &= all(_growth(traffic) >= LOAD_FACTOR * _growth(other) for other in measured)
    lines = [line for name in callers for line in _retries(name, began, inputs)]
    # A busy caller's traffic would not show a surge of one of its rarer requests.
    added = (traffic.during or 0) - (traffic.before or 0)
    visible = any(added >= (LOAD_FACTOR - 1) * (other.before or 0) for other in measured)
    entries = surging_entry_points(service, inputs)
    came_in = any(_onset(other) <= _onset(first) + BLUR_SECONDS for other in entries)
    if came_in or not (began - _onset(first) > BLUR_SECONDS or (amplified and (visible or lines))):
        return None
    hurt = [name for name in callers if _failures(name, began, inputs)]
    retriers = list(dict.fromkeys(line.service for line in lines)) or hurt or callers
    retriers_traffic = [other for other in measured if other.service in retriers]
    effects = [traffic, *_filled_by(traffic, _onset(first), inputs)]
    return RetryStorm(traffic, retriers, [traffic, first, *retriers_traffic, *lines[:1]], effects)


def _failures(service: str, moment: float, inputs: Inputs) -> list[Evidence]:
    """Return the service's failures that callers could have been retrying at that moment."""
    return [
        fact
        for fact in inputs.facts(service, *SYMPTOMS, Signal.CRASH)
        if fact.abnormal and fact.onset and (fact.ended or moment) >= moment
        if -BLUR_SECONDS / 2 <= moment - fact.onset <= 2 * RELATED_SECONDS
    ]


def _retries(service: str, moment: float, inputs: Inputs) -> list[Evidence]:
    return [
        fact
        for fact in inputs.facts(service)
        if fact.abnormal and fact.pattern and _RETRYING.search(fact.pattern.template)
        if abs(_onset(fact) - moment) <= RELATED_SECONDS
    ]


def _filled_by(traffic: Evidence, trouble_began: float, inputs: Inputs) -> list[Evidence]:
    """Return what filled up after the trouble began, and CPU that only followed the traffic."""
    return [
        fact
        for fact in inputs.facts(traffic.service, Signal.CPU, Signal.CONNECTION_POOL)
        if fact.rose and _onset(fact) >= _onset(traffic) - BLUR_SECONDS / 2
        if _onset(fact) >= trouble_began + BLUR_SECONDS
        or (fact.signal is Signal.CPU and followed_traffic(fact, traffic))
    ]


def _onset(fact: Evidence) -> float:
    return fact.onset or 0.0


def _growth(fact: Evidence) -> float:
    if not fact.moved:
        return 1.0
    return max(1.0, (fact.during or 0.0) / fact.before) if fact.before else float("inf")
