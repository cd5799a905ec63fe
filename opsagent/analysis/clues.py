"""How much one piece of abnormal evidence weighs."""

import math
from dataclasses import dataclass

from opsagent.analysis.causes import is_oom_kill, kind_shown_by, reports_failed_request
from opsagent.analysis.stoppage import COLLAPSED
from opsagent.domain.evidence import Evidence, LogPattern
from opsagent.domain.scope import Scope
from opsagent.domain.signals import CAUSES, LOCALISED, SYMPTOMS, Signal
from opsagent.domain.time import MINUTE, Span
from opsagent.domain.units import Unit

# Weight grows with the logarithm of strength from about here, so that two signals that agree
# outweigh one that is merely extreme. A steady latency that triples weighs 0.74.
_STRENGTH_KNEE = 10.0
# Heaps grow and healthy services log errors, for harmless reasons. So do releases and caches
# change which calls are made.
_WEAK_SIGNALS = {Signal.MEMORY: 0.5, Signal.LOG_ERRORS: 0.6, Signal.CALLS: 0.5}
_NEARLY_FULL = 0.95
# A line that was there before swells with the mix of requests. A new one means a new code path.
_NEW_PATTERN_WEIGHTS = {"error": 1.0, "warning": 0.4, "unknown": 0.2}
_PATTERN_WEIGHTS = {"error": 0.6, "warning": 0.2, "unknown": 0.1}
# However loud, a warning alone is a doubt, and a line with no level not even that.
_MOST_BY_LEVEL = {"warning": 0.45, "unknown": 0.3}
# Traffic that all but stops raises a doubt; the fault may lie in front of the service.
_COLLAPSE_WEIGHT = 0.25
# What mends itself sooner than this is a blip, and counts for as little as half.
_BLIP_SECONDS = 5 * MINUTE
# People place an incident within a few minutes. What ended or began well before is less likely it,
# and so is a doubt about another service that was there all along.
_ENDED_BEFORE_ASKED, _BEGAN_BEFORE_ASKED, _BEGAN_WHEN_ASKED = 0.5, 0.7, 1.2
# However timely, metrics that merely stop stay short of an incident.
_MOST_WITH_NO_FIGURE = 0.59
_ASKED_WITHIN_SECONDS = 3 * MINUTE
# Scrapes and rate windows blur an onset by about this much.
BLUR_SECONDS, _LEAST_BLUR_SECONDS = 90, 30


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


def clue_from(fact: Evidence, scope: Scope) -> Clue | None:
    """None for what is normal, and for context: throughput, and latency seen as a client."""
    if not fact.abnormal or not (weight := _role(fact)):
        return None
    span = Span(fact.onset or scope.start, fact.ended or scope.end)
    weight *= math.log1p(fact.strength / _STRENGTH_KNEE)
    if fact.ended:
        weight *= (1 + min(1.0, span.seconds / _BLIP_SECONDS)) / 2
    aside = scope.services and fact.service not in scope.services and not fact.onset
    if scope.focus and (span.end < scope.focus - MINUTE or (aside and fact.tentative)):
        weight *= _ENDED_BEFORE_ASKED
    elif scope.focus and span.start < scope.focus - _ASKED_WITHIN_SECONDS:
        weight *= _BEGAN_BEFORE_ASKED
    elif scope.focus and fact.onset and not fact.tentative:
        near = span.start - scope.focus <= max(_ASKED_WITHIN_SECONDS, blur_of(fact))
        most = max(weight, _MOST_WITH_NO_FIGURE) if fact.during is None else math.inf
        weight = min(most, weight * _BEGAN_WHEN_ASKED) if near else weight
    if fact.pattern and not kind_shown_by(fact):
        weight = min(weight, _MOST_BY_LEVEL.get(level_of(fact.pattern), weight))
    return Clue(fact, span, weight)


def _role(fact: Evidence) -> float:
    if fact.pattern:
        weights = _NEW_PATTERN_WEIGHTS if fact.pattern.new else _PATTERN_WEIGHTS
        return 1.0 if kind_shown_by(fact) else weights.get(level_of(fact.pattern), 0.0)
    if is_oom_kill(fact) or _fills_memory(fact):
        return 1.0
    if fact.signal is Signal.TRAFFIC:
        return _COLLAPSE_WEIGHT * has_collapsed(fact)
    return _WEAK_SIGNALS.get(fact.signal, float(fact.signal in SYMPTOMS | CAUSES | LOCALISED))


def level_of(pattern: LogPattern) -> str:
    return "error" if reports_failed_request(pattern.template) else pattern.level


def blur_of(fact: Evidence) -> float:
    """Two series that change together may show it a step apart, or a little more."""
    if not (curve := fact.curve):
        return BLUR_SECONDS
    return max(_LEAST_BLUR_SECONDS, 1.5 * (curve.end - curve.start) / len(curve.values))


def has_collapsed(fact: Evidence) -> bool:
    return fact.abnormal and (fact.during or 0) <= COLLAPSED * (fact.before or 0)


def _fills_memory(fact: Evidence) -> bool:
    share = fact.signal is Signal.MEMORY and fact.unit is Unit.RATIO
    return share and (fact.during or 0) >= _NEARLY_FULL
