"""How much one piece of abnormal evidence weighs, and when one explains another."""

import math
from dataclasses import dataclass

from opsagent.analysis.causes import is_oom_kill, kind_shown_by, reports_failed_request
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal
from opsagent.domain.time import MINUTE, Span
from opsagent.domain.units import Unit

# Weight grows with the logarithm of strength from about here, so that two signals that agree
# outweigh one that is merely extreme. A steady latency that triples weighs 0.74.
_STRENGTH_KNEE = 10.0
# Heaps grow and healthy services log errors, for harmless reasons. So do releases and caches
# change which calls are made.
_WEAK_SIGNALS = {Signal.MEMORY: 0.5, Signal.LOG_ERRORS: 0.6, Signal.CALLS: 0.5}
_DELAYS = LOCALISED | {Signal.LATENCY}
_NEARLY_FULL = 0.95
_PATTERN_WEIGHTS = {"error": 0.6, "warning": 0.4, "unknown": 0.2}
# Traffic that all but stops raises a doubt; the fault may lie in front of the service.
_COLLAPSED, _COLLAPSE_WEIGHT = 0.05, 0.25
# What mends itself sooner than this is a blip, and counts for as little as half.
_BLIP_SECONDS = 5 * MINUTE
# People place an incident within a few minutes. What ended or began well before is less likely it.
_ENDED_BEFORE_ASKED, _BEGAN_BEFORE_ASKED = 0.5, 0.7
_ASKED_WITHIN_SECONDS = 3 * MINUTE
# Scrapes and rate windows blur an onset by about this much.
BLUR_SECONDS = 90
# The share of a caller's rise that a callee's must reach. Less will do where the callee's rise is
# the steeper one, as a request may call it many times.
_SHARE, _SHARE_IF_STEEPER = 0.2, 0.05
_TIMEOUT_SECONDS = 1.0  # a callee this slow may well be timing its callers out


@dataclass(frozen=True, slots=True, eq=False)
class Clue:
    fact: Evidence
    span: Span
    weight: float

    def coincides(self, other: "Clue") -> bool:
        # Doubts must not add up to an incident.
        if self.fact.tentative or other.fact.tentative:
            return self is other
        blurred = Span(self.span.start - BLUR_SECONDS, self.span.end + BLUR_SECONDS)
        return blurred.overlaps(other.span)

    def explains(self, caller: "Clue") -> bool:
        """Whether this, in a service that is called, accounts for the caller's trouble."""
        latest = caller.span.start + max(BLUR_SECONDS, caller.span.seconds / 4)
        if not self.coincides(caller) or self.span.start > latest:
            return False
        mine, theirs = self.fact, caller.fact
        if mine.signal in (Signal.TRAFFIC, Signal.CALLS):
            return False
        if theirs.signal in LOG_SIGNALS:
            return not kind_shown_by(theirs) and self.weight >= caller.weight / 2
        if theirs.signal is Signal.PEER_TIME:
            # A peer that has no spans may still have metrics.
            return mine.signal is Signal.LATENCY and _large_enough(mine, theirs)
        if theirs.signal not in SYMPTOMS:
            return False
        felt_as = Signal.LATENCY if mine.signal in _DELAYS else mine.signal
        if (felt_as, mine.unit) == (theirs.signal, theirs.unit):
            return _large_enough(mine, theirs)
        slow = mine.signal in _DELAYS and (mine.during or 0) > _TIMEOUT_SECONDS
        return mine.signal is Signal.CRASH or (slow and theirs.signal is Signal.ERRORS)


def _large_enough(callee: Evidence, caller: Evidence) -> bool:
    low, high = callee.before or 0.0, callee.during or 0.0
    their_low, their_high = caller.before or 0.0, caller.during or 0.0
    share = _SHARE_IF_STEEPER if high * their_low >= their_high * low else _SHARE
    return high - low >= share * (their_high - their_low)


def clue_from(fact: Evidence, scope: Scope) -> Clue | None:
    """None for what is normal, and for context: throughput, and latency seen as a client."""
    if not fact.abnormal or not (weight := _role(fact)):
        return None
    span = Span(fact.onset or scope.start, fact.ended or scope.end)
    weight *= math.log1p(fact.strength / _STRENGTH_KNEE)
    if fact.ended:
        weight *= (1 + min(1.0, span.seconds / _BLIP_SECONDS)) / 2
    if scope.focus and span.end < scope.focus - MINUTE:
        weight *= _ENDED_BEFORE_ASKED
    elif scope.focus and span.start < scope.focus - _ASKED_WITHIN_SECONDS:
        weight *= _BEGAN_BEFORE_ASKED
    return Clue(fact, span, weight)


def _role(fact: Evidence) -> float:
    if fact.pattern:
        level = "error" if reports_failed_request(fact.pattern.template) else fact.pattern.level
        return 1.0 if kind_shown_by(fact) else _PATTERN_WEIGHTS.get(level, 0.0)
    if is_oom_kill(fact) or _fills_memory(fact):
        return 1.0
    if fact.signal is Signal.TRAFFIC:
        return _COLLAPSE_WEIGHT * ((fact.during or 0) <= _COLLAPSED * (fact.before or 0))
    return _WEAK_SIGNALS.get(fact.signal, float(fact.signal in SYMPTOMS | CAUSES | LOCALISED))


def _fills_memory(fact: Evidence) -> bool:
    share = fact.signal is Signal.MEMORY and fact.unit is Unit.RATIO
    return share and (fact.during or 0) >= _NEARLY_FULL
