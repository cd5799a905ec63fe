"""The first stage: one number for each abnormal fact, and the harm that they add up to."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS
from opsagent.diagnosis.causes import is_oom_kill, kind_shown_by
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.diagnosis import Rule
from opsagent.domain.evidence import Evidence, LogPattern
from opsagent.domain.signals import CAUSES, LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal, Subtype
from opsagent.util.units import Span, Unit

_WEIGHTS = {
    **dict.fromkeys(SYMPTOMS | CAUSES | LOCALISED, 1.0),
    Signal.MEMORY: thresholds.MEMORY_WEIGHT,
    Signal.CALLS: thresholds.CALLS_WEIGHT,
    Signal.LOG_ERRORS: thresholds.KNOWN_ERROR_WEIGHT,
}
_NOT_UNDERSTOOD = (
    Subtype.UNKNOWN_METRIC,
    Subtype.LOGGED_DURATION,
    Subtype.LOGS_FELL,
    Subtype.UNKNOWN_STATUS,
    Subtype.UNREAD_REQUESTS,
)
# Views of one thing, which must not add up.
_COUNTED_AS = dict.fromkeys(LOG_SIGNALS, Signal.LOG_ERRORS) | {
    Signal.OWN_TIME: Signal.LATENCY,
    Signal.PEER_TIME: Signal.LATENCY,
}
_NOT_FELT_BY_ITSELF = (CAUSES - {Signal.CRASH}) | LOCALISED | {Signal.CALLS}
_REJECTED = re.compile(r"\b4\d\d\b")  # a template keeps no other number
_MIN_BLUR_SECONDS = 30


@dataclass(frozen=True, slots=True, eq=False)
class Anomaly:
    """An abnormal fact that counts."""

    fact: Evidence
    span: Span
    size: float  # from its strength, which holds how much data supports it
    factors: dict[Rule, float]
    harm: float  # to its service
    severity: float  # as a sign that the fault lies there: the size times all factors
    doubt: bool

    @property
    def service(self) -> str:
        return self.fact.service

    @property
    def signal(self) -> Signal:
        return self.fact.signal

    def coincides(self, other: "Anomaly") -> bool:
        if self.fact.tentative or other.fact.tentative:
            return self is other
        return self.overlaps(other.span)

    def overlaps(self, span: Span) -> bool:
        return Span(self.span.start - BLUR_SECONDS, self.span.end + BLUR_SECONDS).overlaps(span)


def anomalies_in(inputs: Inputs) -> list[Anomaly]:
    found = []
    for fact in inputs.evidence:
        if not fact.abnormal or not (weight := _weight(fact, inputs)):
            continue
        doubt = inputs.applies(Rule.DOUBT_ONLY) and _is_doubt(fact, inputs)
        span = inputs.span(fact)
        brief = min(1.0, span.seconds / thresholds.BRIEF_SECONDS)
        indirect = fact.signal in (Signal.TRAFFIC, Signal.OTHER)
        factors = {
            Rule.WEAK_SIGNAL: weight,
            Rule.BRIEF: (1 + brief) / 2 if fact.ended and not fact.counts else 1,
            Rule.LITTLE_TRAFFIC: _traffic_factor(fact, inputs),
            Rule.INDIRECT: thresholds.INDIRECT_FACTOR if indirect else 1,
        }
        factors = {rule: factor for rule, factor in factors.items() if inputs.applies(rule)}
        harm = _size(fact.strength)
        harm *= math.prod(f for rule, f in factors.items() if rule is not Rule.INDIRECT)
        size = _size(fact.strength if doubt else max(fact.strength, _strength_of_share(fact)))
        if doubt and harm > thresholds.MAX_DOUBT:
            factors[Rule.DOUBT_ONLY], harm = thresholds.MAX_DOUBT / harm, thresholds.MAX_DOUBT
        found.append(
            Anomaly(fact, span, size, factors, harm, size * math.prod(factors.values()), doubt)
        )
    return found


def _size(strength: float) -> float:
    """With the logarithm, two signals that agree outweigh one that is merely extreme."""
    return math.log1p(strength / 10)


def _strength_of_share(fact: Evidence) -> float:
    """Seven failed requests are little harm, but where none failed before they show the place."""
    if (fact.signal, fact.unit) != (Signal.ERRORS, Unit.RATIO) or not fact.counts:
        return 0.0
    before, during = (thresholds.ERROR_RATE / 2 + (x or 0) for x in (fact.before, fact.during))
    rise = math.log(during / before) / thresholds.MIN_SPREAD
    return min(rise, fact.significance or 0, thresholds.MAX_SHARE_CREDIT * fact.strength)


def _traffic_factor(fact: Evidence, inputs: Inputs) -> float:
    asked = max(map(inputs.traffic, inputs.scope.services), default=0)
    own = inputs.traffic(fact.service)
    if not (own and asked) or fact.service in inputs.scope.services:
        return 1.0
    share = own / asked / thresholds.LITTLE_TRAFFIC
    return min(1.0, max(0.5, math.sqrt(share))) if fact.signal in (*SYMPTOMS, Signal.CALLS) else 1.0


def _weight(fact: Evidence, inputs: Inputs) -> float:
    """Zero for context, such as throughput and latency seen as a client."""
    if fact.pattern:
        # Where only logs are seen, a change in much of what a service says is not nothing.
        unexplained = fact.pattern.new and _is_much_of_its_logs(fact)
        unexplained = unexplained and not inputs.facts(fact.service, *SYMPTOMS)
        return max(_weight_of_line(fact, fact.pattern), thresholds.WARNING_WEIGHT * unexplained)
    full = fact.unit is Unit.RATIO and (fact.during or 0) >= thresholds.NEARLY_FULL
    if is_oom_kill(fact) or (fact.signal is Signal.MEMORY and full):
        return 1.0
    if fact.signal is Signal.TRAFFIC:
        return float((fact.during or 0) < (fact.before or 0))
    return 1.0 if fact.subtype in _NOT_UNDERSTOOD else _WEIGHTS.get(fact.signal, 0.0)


def _weight_of_line(fact: Evidence, pattern: LogPattern) -> float:
    if kind_shown_by(fact) or _mostly_rejected(fact):
        return 1.0
    if is_failure(pattern):
        weight = 1.0 if pattern.new else thresholds.KNOWN_ERROR_WEIGHT
        mild = pattern.level not in ("error", "unknown")
        return weight * (thresholds.MILD_FAILURE_WEIGHT if mild else 1)
    if pattern.level == "unknown":  # its level may be an error's, in a spelling that is not known
        repeated = fact.counts and fact.counts.count >= thresholds.MIN_UNLEVELLED_LINES
        return float(bool(pattern.new and repeated))
    if pattern.level == "warning" or _REJECTED.search(pattern.template):
        return thresholds.WARNING_WEIGHT if pattern.new else thresholds.KNOWN_WARNING_WEIGHT
    return 0.0


def _is_doubt(fact: Evidence, inputs: Inputs) -> bool:
    if fact.tentative or fact.subtype in _NOT_UNDERSTOOD:
        return True
    if fact.pattern:
        # Where requests are counted, the counts say better how many were rejected.
        rejected = _mostly_rejected(fact) and not inputs.traffic(fact.service)
        return not (is_failure(fact.pattern) or kind_shown_by(fact) or rejected)
    if fact.subtype is Subtype.LOGS_STOPPED:  # its shipper may have stopped, or its export ended
        metrics = inputs.facts(fact.service, Signal.TRAFFIC, *SYMPTOMS)
        return fact.service not in inputs.scope.services or bool(metrics)
    if (fact.signal, fact.unit) == (Signal.ERRORS, Unit.RATIO):
        matters = inputs.tolerances.of(fact.service).error_rate or thresholds.ERROR_RATE
        if (fact.during or 0) < matters:
            return True
    # Background work starts and stops all day, so this tells little about another service.
    aside = inputs.scope.services and fact.service not in inputs.scope.services
    if fact.signal is Signal.TRAFFIC:
        return bool(aside) or not fell_to(fact, thresholds.TRAFFIC_COLLAPSE)
    return bool(aside) and fact.before is None and fact.signal in SYMPTOMS


def is_failure(pattern: LogPattern) -> bool:
    return pattern.level == "error" or pattern.speaks_of_failure


def _mostly_rejected(fact: Evidence) -> bool:
    """Whether a line with a 4xx status is a large part of all that its service logs."""
    rejects = fact.pattern and _REJECTED.search(fact.pattern.template)
    return bool(rejects) and _is_much_of_its_logs(fact)


def _is_much_of_its_logs(fact: Evidence) -> bool:
    counts = fact.counts
    return bool(counts and counts.count >= thresholds.NOTABLE * (counts.total or math.inf))


def fell_to(fact: Evidence, share: float) -> bool:
    return fact.abnormal and (fact.during or 0) <= share * (fact.before or 0)


def blur_of(fact: Evidence) -> float:
    """Two series that change together may show it a step apart, or a little more."""
    if not (curve := fact.curve):
        return BLUR_SECONDS
    return max(_MIN_BLUR_SECONDS, 1.5 * (curve.end - curve.start) / len(curve.values))


def by_service(anomalies: Iterable[Anomaly]) -> dict[str, list[Anomaly]]:
    found = defaultdict(list)
    for anomaly in anomalies:
        found[anomaly.service].append(anomaly)
    return dict(found)


def episodes_of(own: Sequence[Anomaly]) -> list[list[Anomaly]]:
    """For each of one service's anomalies, those that coincide with it."""
    return [[one for one in own if one.coincides(anchor)] for anchor in own]


def total(episode: Iterable[Anomaly], worth: Callable[[Anomaly], float]) -> float:
    """Each signal counts once, and so do the logs as a whole, and latency with its parts."""
    best: defaultdict[Signal, float] = defaultdict(float)
    for anomaly in episode:
        signal = _COUNTED_AS.get(anomaly.signal, anomaly.signal)
        best[signal] = max(best[signal], worth(anomaly))
    return sum(best.values())


def impact_factor(episode: Sequence[Anomaly], inputs: Inputs) -> float:
    """Less than 1 for a lone cause, such as CPU, beside normal latency and errors."""
    signals = {_COUNTED_AS.get(one.signal, one.signal) for one in episode}
    lone = len(signals) == 1 and all(one.signal in _NOT_FELT_BY_ITSELF for one in episode)
    # Three slow traces are too few to show in a latency, which then clears nothing.
    lone = lone and not any(one.fact.tentative and one.signal in LOCALISED for one in episode)
    if not (
        lone and inputs.applies(Rule.NO_IMPACT) and inputs.facts(episode[0].service, *SYMPTOMS)
    ):
        return 1.0
    # Throttling, or a share of a limit, says more than cores do.
    if any(_is_at_its_limit(one.fact) for one in episode):
        return 1.0
    burst = all(one.fact.ended and one.fact.unit is Unit.CORES for one in episode)
    return thresholds.CPU_BURST_FACTOR if burst else thresholds.NO_IMPACT_FACTOR


def _is_at_its_limit(fact: Evidence) -> bool:
    return fact.unit is Unit.RATIO and round(fact.during or 0, 2) >= thresholds.SATURATED


def chance_factor(fact: Evidence, inputs: Inputs) -> float:
    """Among many series some always stand out, so the bar rises with the number of services."""
    if fact.significance is None or not inputs.applies(Rule.CHANCE):
        return 1.0
    # What is over could have stood out anywhere in the window. What goes on had one chance.
    growth = thresholds.CHANCE_BAR_GROWTH if fact.ended else thresholds.ONGOING_BAR_GROWTH
    bar = thresholds.CHANCE_BAR + growth * math.log(len(inputs.services))
    return min(1.0, fact.significance / bar)


def harm_of(episode: Sequence[Anomaly], inputs: Inputs) -> float:
    """How badly one service was hurt, wherever the cause lies and whenever it was asked about."""
    asked = episode[0].service in inputs.scope.services

    def supported(one: Anomaly) -> float:
        return one.harm * (1 if asked else chance_factor(one.fact, inputs))

    # Doubts must not add up to an incident.
    firm = total((one for one in episode if not one.doubt), supported)
    return max(firm, *map(supported, episode)) * impact_factor(episode, inputs)
