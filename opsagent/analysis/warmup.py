"""Excuses what any rolling restart brings: new replicas are slow and busy until they are warm."""

import re
from collections import defaultdict
from collections.abc import Sequence

from opsagent.analysis.causes import is_oom_kill, kind_shown_by
from opsagent.analysis.clues import BLUR_SECONDS
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.triggers import dated, undoing
from opsagent.domain.change import ChangeKind
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import Signal
from opsagent.domain.time import MINUTE
from opsagent.domain.units import Unit

# A rollout that takes longer than this, or hurts more, is trouble whatever set it off.
_LONGEST_ROLLOUT = 15 * MINUTE
_MOST_SLOWING = 5
# A replica that stops drops the few requests that it holds.
_FEW = 0.01
_DROPPED = (Signal.ERRORS, Signal.LOG_ERRORS, Signal.LOG_PATTERN, Signal.EXCEPTIONS)
_WARMING = (Signal.LATENCY, Signal.OWN_TIME, Signal.CPU)
_WAITING = (Signal.LATENCY, Signal.PEER_TIME, Signal.CLIENT_LATENCY)
_STARTS_OR_STOPS = re.compile(
    r"(?i)\bstarted \S+ in\b|\b(server|application|service) (is )?(start(ed|ing)|ready)\b"
    r"|\blistening (on|at)\b|\bstart(ing|ed) (up|on port|server)\b|\bSIGTERM\b|graceful(ly)? shut"
    r"|\bshutting down\b"
)


def without_warm_ups(evidence: Sequence[Evidence], graph: CallGraph) -> list[Evidence]:
    restarts, hardly_failing = _restarts(evidence), _hardly_failing(evidence)
    harmed = {
        fact.service
        for fact in filter(_is_grave, evidence)
        if not _is_warm_up(fact, restarts.get(fact.service, []), hardly_failing)
    }
    harmless = {service: times for service, times in restarts.items() if service not in harmed}

    def excused(fact: Evidence) -> Evidence:
        waited_for = graph.below(fact.service) if fact.signal in (*_WAITING, *_DROPPED) else ()
        for service in (fact.service, *sorted(waited_for)):
            if fact.abnormal and _is_warm_up(fact, harmless.get(service, []), hardly_failing):
                text = f"{fact.statement}, while {service} was being restarted"
                update = {"abnormal": False, "routine": True, "statement": text}
                return fact.model_copy(update=update)
        return fact

    return list(map(excused, evidence)) if harmless else list(evidence)


def _restarts(evidence: Sequence[Evidence]) -> dict[str, list[float]]:
    times = defaultdict(list)
    for fact in evidence:
        if fact.pattern and fact.onset and _STARTS_OR_STOPS.search(fact.pattern.template):
            times[fact.service].append(fact.onset)
    changes = dated(evidence)
    for one in changes:
        if one.change.kind in (ChangeKind.RESTART, ChangeKind.RELEASE, ChangeKind.CONFIGURATION):
            times[one.fact.service].append(one.time)
    # Trouble that ended because someone rolled back was no warm-up.
    undone = {one.fact.service for one in changes if undoing(one, evidence)}
    return {service: own for service, own in times.items() if service not in undone}


def _is_warm_up(fact: Evidence, restarts: list[float], hardly_failing: set[str]) -> bool:
    if not (fact.onset and fact.ended) or (fact.pattern and kind_shown_by(fact)):
        return False
    if fact.signal in _DROPPED:
        calm_line = fact.pattern and fact.pattern.level != "error"
        mild = bool(calm_line) or fact.service in hardly_failing
    else:
        slight = (fact.during or 0) <= _MOST_SLOWING * (fact.before or 0)
        mild = fact.signal in (*_WARMING, *_WAITING) and slight
    began, ended = fact.onset + BLUR_SECONDS, fact.ended - _LONGEST_ROLLOUT
    return mild and any(ended <= time <= began for time in restarts)


def _hardly_failing(evidence: Sequence[Evidence]) -> set[str]:
    rates = [f for f in evidence if f.signal is Signal.ERRORS]
    few = {f.service for f in rates if f.unit is Unit.RATIO}
    many = (f for f in rates if f.abnormal)
    return few - {f.service for f in many if f.unit is not Unit.RATIO or (f.during or 0) > _FEW}


def _is_grave(fact: Evidence) -> bool:
    grave = fact.signal in (Signal.ERRORS, Signal.CRASH, Signal.LATENCY) or is_oom_kill(fact)
    return fact.abnormal and (grave or bool(fact.pattern and kind_shown_by(fact)))
