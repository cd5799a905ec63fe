"""How far trouble in one service accounts for trouble in another."""

import math

from opsagent.analysis.causes import kind_shown_by
from opsagent.analysis.clues import Clue, blur_of, level_of
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal

_DELAYS = LOCALISED | {Signal.LATENCY}
# The share of a caller's rise that explains all of it, and a quarter of which explains none. Less
# will do where the callee's rise is the steeper one, as a request may call it many times.
_SHARE, _SHARE_IF_STEEPER = 0.2, 0.05
# A few slow calls cannot slow most requests, unless each makes so many that it meets one.
_SHARE_IF_RARE = 0.8
_TIMEOUT_SECONDS = 1.0  # a callee this slow may well be timing its callers out
_ALIKE = 2.5  # rises within this factor of each other may be one and the same


def explained(caller: Clue, callee: Clue) -> float:
    """From 0 to 1."""
    mine, theirs = callee.fact, caller.fact
    latest = caller.span.start + max(blur_of(mine), blur_of(theirs), caller.span.seconds / 4)
    if not callee.coincides(caller) or callee.span.start > latest or mine.signal is Signal.TRAFFIC:
        return 0.0
    if mine.signal is Signal.CALLS:
        return not mine.rose and theirs.signal is Signal.ERRORS
    if theirs.signal in LOG_SIGNALS or (theirs.signal is Signal.CALLS and not theirs.rose):
        lasts = callee.span.end >= caller.span.start + caller.span.seconds / 2
        weighty = callee.weight >= caller.weight / 2
        return lasts and weighty and _fails(mine) and not kind_shown_by(theirs)
    if theirs.signal is Signal.PEER_TIME:  # a peer that has no spans may still have metrics
        return _by_size(mine, theirs) if mine.signal is Signal.LATENCY else 0.0
    if theirs.signal not in SYMPTOMS:
        return 0.0
    felt_as = Signal.LATENCY if mine.signal in _DELAYS else mine.signal
    if (felt_as, mine.unit) == (theirs.signal, theirs.unit):
        return _by_size(mine, theirs)
    return mine.signal is Signal.CRASH or (_stalls(mine) and theirs.signal is Signal.ERRORS)


def mirrors(quiet: Clue, busy: Clue, traffic_ratio: float) -> bool:
    """Whether one symptom may be part of another, as a proxy's is of the service behind it."""
    mine, theirs = quiet.fact, busy.fact
    same_sort = (mine.signal, mine.unit) == (theirs.signal, theirs.unit)
    together = abs(quiet.span.start - busy.span.start) <= max(blur_of(mine), blur_of(theirs))
    if not (same_sort and mine.signal in SYMPTOMS and together and quiet.coincides(busy)):
        return False
    if mine.signal is Signal.ERRORS:
        return _rise(mine) * traffic_ratio <= _ALIKE * _rise(theirs)
    return _rise(theirs) / _ALIKE <= _rise(mine) <= _ALIKE * _rise(theirs)


def _rise(fact: Evidence) -> float:
    return (fact.during or 0.0) - (fact.before or 0.0)


def _by_size(callee: Evidence, caller: Evidence) -> float:
    if _rise(callee) <= 0 or _rise(caller) <= 0:
        return float(_rise(caller) <= 0)
    steeper = (callee.during or 0) * (caller.before or 0) >= (caller.during or 0) * (
        callee.before or 0
    )
    enough = _SHARE_IF_STEEPER if steeper else _SHARE
    if caller.typical and callee.typical is False:
        enough = _SHARE_IF_RARE
    share = _rise(callee) / _rise(caller) / enough
    return min(1.0, max(0.0, 1 + math.log(share, 4)))


def _stalls(fact: Evidence) -> bool:
    return fact.signal in _DELAYS and (fact.during or 0) > _TIMEOUT_SECONDS


def _fails(fact: Evidence) -> bool:
    """Whether its callers' requests could fail of it, as they could not of a warning."""
    if fact.pattern:
        return level_of(fact.pattern) == "error" or bool(kind_shown_by(fact))
    return _stalls(fact) or fact.signal not in _DELAYS | {Signal.CPU, Signal.MEMORY}
