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

# A rollout that takes longer than this, or hurts more, is trouble whatever set it off.
_LONGEST_ROLLOUT = 15 * MINUTE
_MOST_SLOWING = 5
_WARMING = (Signal.LATENCY, Signal.OWN_TIME, Signal.CPU)
_WAITING = (Signal.LATENCY, Signal.PEER_TIME, Signal.CLIENT_LATENCY)
_STARTS_OR_STOPS = re.compile(
    r"(?i)\bstarted \S+ in\b|\b(server|application|service) (is )?(start(ed|ing)|ready)\b"
    r"|\blistening (on|at)\b|\bstart(ing|ed) (up|on port|server)\b|\bSIGTERM\b|graceful(ly)? shut"
    r"|\bshutting down\b"
)


def without_warm_ups(evidence: Sequence[Evidence], graph: CallGraph) -> list[Evidence]:
    restarts = _restarts(evidence)
    harmless = {
        service: times
        for service, times in restarts.items()
        if not any(_is_harm(fact, times) for fact in evidence if fact.service == service)
    }

    def excused(fact: Evidence) -> Evidence:
        waited_for = graph.below(fact.service) if fact.signal in _WAITING else ()
        for service in (fact.service, *sorted(waited_for)):
            if fact.abnormal and _is_warm_up(fact, harmless.get(service, [])):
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


def _is_warm_up(fact: Evidence, restarts: list[float]) -> bool:
    if not (fact.onset and fact.ended):
        return False
    if fact.pattern:
        mild = fact.pattern.level != "error" and not kind_shown_by(fact)
    else:
        slight = (fact.during or 0) <= _MOST_SLOWING * (fact.before or 0)
        mild = fact.signal in (*_WARMING, *_WAITING) and slight
    began, ended = fact.onset + BLUR_SECONDS, fact.ended - _LONGEST_ROLLOUT
    return mild and any(ended <= time <= began for time in restarts)


def _is_harm(fact: Evidence, restarts: list[float]) -> bool:
    grave = fact.signal in (Signal.ERRORS, Signal.CRASH, Signal.LATENCY) or is_oom_kill(fact)
    named = bool(fact.pattern and kind_shown_by(fact))
    return fact.abnormal and (grave or named) and not _is_warm_up(fact, restarts)
