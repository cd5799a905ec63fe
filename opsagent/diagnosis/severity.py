"""Gives each abnormal fact a severity, and adds them up to the harm done to a service."""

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
from opsagent.domain.evidence import Evidence, Fault, Impact, LogPattern
from opsagent.domain.signals import CAUSES, LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal, Subtype
from opsagent.util.units import HOUR, Span, Unit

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
_OFTEN_HARMLESS = (Subtype.EXPORTER_DOWN, Subtype.LOST_REPLICA)
# These signals measure the same thing, so they must not add up.
_COUNTED_AS = dict.fromkeys(LOG_SIGNALS, Signal.LOG_ERRORS) | {
    Signal.OWN_TIME: Signal.LATENCY,
    Signal.PEER_TIME: Signal.LATENCY,
}
_HARMLESS_ALONE = (CAUSES - {Signal.CRASH, Signal.LOCKS}) | LOCALISED | {Signal.CALLS}
# A datastore has these on ordinary days too, under a report, a backup or a full cache.
_SLOW_MEAN = 0.25  # seconds for a statement
_STRAIN = (Subtype.LONG_TRANSACTION, Subtype.SLOW_STATEMENTS, Subtype.EVICTIONS, Subtype.ROLLBACKS)
_REJECTED = re.compile(r"\b4\d\d\b")  # a status code is the only number that templates keep
_MIN_BLUR_SECONDS = 30


@dataclass(frozen=True, slots=True, eq=False)
class Anomaly:
    """An abnormal fact that counts towards the verdict, with its weights."""

    fact: Evidence
    span: Span
    size: float  # from the fact's strength, which reflects how much data supports it
    factors: dict[Rule, float]
    harm: float  # to its service
    severity: float  # as a sign that the fault lies there: the size times all factors
    doubt: bool  # it can make the verdict `inconclusive` at most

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
    """Weigh each abnormal fact, leaving out those that are only context."""
    anomalies = []
    for fact in inputs.evidence:
        if fact.abnormal and fact.fault:
            anomalies.append(_anomaly_of_fault(fact, fact.fault, inputs))
            continue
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
        anomalies.append(
            Anomaly(fact, span, size, factors, harm, size * math.prod(factors.values()), doubt)
        )
    return anomalies


def _anomaly_of_fault(fact: Evidence, fault: Fault, inputs: Inputs) -> Anomaly:
    """Weigh a fault by its impact. An old one counts for less, unless the question leads to it."""
    scope, size = inputs.scope, thresholds.FAULT_SEVERITIES[fault.impact]
    asked = {name for service in scope.services for name in (service, *inputs.graph.below(service))}
    is_old = bool(fact.onset) and (fact.onset or 0) < scope.start - HOUR
    standing = is_old and asked.isdisjoint({fact.service, *fault.explains})
    standing = standing and inputs.applies(Rule.STANDING)
    doubt = fault.impact is Impact.DOUBT or fact.tentative or (standing and bool(asked))
    factors = {Rule.STANDING: thresholds.STANDING_FACTOR if standing else 1.0}
    harm = size * factors[Rule.STANDING]
    if doubt and harm > thresholds.MAX_DOUBT:
        factors[Rule.DOUBT_ONLY], harm = thresholds.MAX_DOUBT / harm, thresholds.MAX_DOUBT
    return Anomaly(fact, inputs.span(fact), size, factors, harm, harm, doubt)


def _size(strength: float) -> float:
    """Put a strength on a log scale, so that two signals that agree outweigh one extreme one."""
    return math.log1p(strength / 10)


def _strength_of_share(fact: Evidence) -> float:
    """Return a strength from an error rate's relative rise.

    Seven failed requests do little harm, but they show where the fault is if none failed before.
    """
    if (fact.signal, fact.unit) != (Signal.ERRORS, Unit.RATIO) or not fact.counts:
        return 0.0
    before, during = (thresholds.ERROR_RATE / 2 + (x or 0) for x in (fact.before, fact.during))
    rise = math.log(during / before) / thresholds.MIN_SPREAD
    return min(rise, fact.significance or 0, thresholds.MAX_SHARE_CREDIT * fact.strength)


def _traffic_factor(fact: Evidence, inputs: Inputs) -> float:
    asked = max(map(inputs.traffic, inputs.scope.services), default=0)
    traffic = inputs.traffic(fact.service)
    if not (traffic and asked) or fact.service in inputs.scope.services:
        return 1.0
    share = traffic / asked / thresholds.LITTLE_TRAFFIC
    return min(1.0, max(0.5, math.sqrt(share))) if fact.signal in (*SYMPTOMS, Signal.CALLS) else 1.0


def _weight(fact: Evidence, inputs: Inputs) -> float:
    """Return a fact's weight from 0 to 1. Context, such as throughput or client latency, gets 0."""
    if fact.pattern:
        # With no metrics, a new line that makes up much of a service's logs counts as a warning.
        unexplained = fact.pattern.new and _is_much_of_its_logs(fact)
        unexplained = unexplained and not inputs.facts(fact.service, *SYMPTOMS)
        return max(
            _weight_of_line(fact, fact.pattern, inputs), thresholds.WARNING_WEIGHT * unexplained
        )
    full = fact.unit is Unit.RATIO and (fact.during or 0) >= thresholds.NEARLY_FULL
    refuses = fact.subtype is Subtype.REFUSED_WRITES
    if is_oom_kill(fact) or refuses or (fact.signal is Signal.MEMORY and full):
        return 1.0
    if fact.signal is Signal.TRAFFIC:
        return float((fact.during or 0) < (fact.before or 0))
    counts = fact.subtype in (*_NOT_UNDERSTOOD, Subtype.ASKED_FIGURE)
    return 1.0 if counts else _WEIGHTS.get(fact.signal, 0.0)


def _weight_of_line(fact: Evidence, pattern: LogPattern, inputs: Inputs) -> float:
    if kind_shown_by(fact) or is_strain(fact) or _mostly_rejected(fact):
        return 1.0
    if is_failure(pattern):
        # Where failed requests are counted, those show how much a known line matters.
        rates = inputs.facts(fact.service, Signal.ERRORS)
        is_usual = not (pattern.new or (_is_much_of_its_logs(fact) and not rates))
        weight = thresholds.KNOWN_ERROR_WEIGHT if is_usual else 1.0
        mild = pattern.level not in ("error", "unknown")
        return weight * (thresholds.MILD_FAILURE_WEIGHT if mild else 1)
    if pattern.level == "unknown":  # it may be an error level in an unknown spelling
        repeated = fact.counts and fact.counts.count >= thresholds.MIN_UNLEVELLED_LINES
        return float(bool(pattern.new and repeated))
    if pattern.level == "warning" or _REJECTED.search(pattern.template):
        return thresholds.WARNING_WEIGHT if pattern.new else thresholds.KNOWN_WARNING_WEIGHT
    return 0.0


def _is_doubt(fact: Evidence, inputs: Inputs) -> bool:
    """Return whether a fact can make the verdict `inconclusive` at most."""
    if fact.tentative or fact.subtype in (*_NOT_UNDERSTOOD, *_OFTEN_HARMLESS):
        return True
    if is_strain(fact):
        return not _was_felt(fact, inputs)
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
    not_asked = inputs.scope.services and fact.service not in inputs.scope.services
    if fact.signal is Signal.TRAFFIC:
        return bool(not_asked) or not fell_to(fact, thresholds.TRAFFIC_COLLAPSE)
    return bool(not_asked) and fact.before is None and fact.signal in SYMPTOMS


def is_strain(fact: Evidence) -> bool:
    return fact.subtype in _STRAIN


def _was_felt(strain: Evidence, inputs: Inputs) -> bool:
    """Return whether a datastore's strain may have hurt another service."""
    others = [f for f in inputs.evidence if f.signal in SYMPTOMS and f.service != strain.service]
    if not others:  # then slow statements must speak for the clients, which one long one cannot
        slow_on_average = strain.measure.startswith("mean") and (strain.during or 0) >= _SLOW_MEAN
        many = strain.unit is Unit.PER_MINUTE or slow_on_average
        return strain.subtype is Subtype.SLOW_STATEMENTS and many
    return any(f.abnormal and inputs.span(f).overlaps(inputs.span(strain)) for f in others)


def is_failure(pattern: LogPattern) -> bool:
    return pattern.level == "error" or pattern.speaks_of_failure


def _mostly_rejected(fact: Evidence) -> bool:
    """Return whether a line with a 4xx status is a large part of all that its service logs."""
    rejects = fact.pattern and _REJECTED.search(fact.pattern.template)
    return bool(rejects) and _is_much_of_its_logs(fact)


def _is_much_of_its_logs(fact: Evidence) -> bool:
    counts = fact.counts
    return bool(counts and counts.count >= thresholds.NOTABLE_SHARE * (counts.total or math.inf))


def fell_to(fact: Evidence, share: float) -> bool:
    """Return whether an abnormal fact fell to this share of its baseline, or lower."""
    return fact.abnormal and (fact.during or 0) <= share * (fact.before or 0)


def blur_of(fact: Evidence) -> float:
    """Return the uncertainty of a fact's onset: simultaneous changes may show a step apart."""
    if not (curve := fact.curve):
        return BLUR_SECONDS
    return max(_MIN_BLUR_SECONDS, 1.5 * (curve.end - curve.start) / len(curve.values))


def by_service(anomalies: Iterable[Anomaly]) -> dict[str, list[Anomaly]]:
    grouped = defaultdict(list)
    for anomaly in anomalies:
        grouped[anomaly.service].append(anomaly)
    return dict(grouped)


def episodes_of(anomalies: Sequence[Anomaly]) -> list[list[Anomaly]]:
    """For each of one service's anomalies, return those that coincide with it."""
    return [[anomaly for anomaly in anomalies if anomaly.coincides(anchor)] for anchor in anomalies]


def episode_total(episode: Iterable[Anomaly], worth: Callable[[Anomaly], float]) -> float:
    """Add up an episode. Each signal counts once, as do all logs, and latency with its parts."""
    best: defaultdict[Signal, float] = defaultdict(float)
    for anomaly in episode:
        signal = _COUNTED_AS.get(anomaly.signal, anomaly.signal)
        if anomaly.fact.subtype is Subtype.ACCESS_LOG and signal is not Signal.LATENCY:
            signal = Signal.LOG_ERRORS  # the failed requests are those same lines
        best[signal] = max(best[signal], worth(anomaly))
    return sum(best.values())


def impact_factor(episode: Sequence[Anomaly], inputs: Inputs) -> float:
    """Return a factor below 1 for a lone cause, such as CPU, if latency and errors are normal."""
    signals = {_COUNTED_AS.get(anomaly.signal, anomaly.signal) for anomaly in episode}
    lone = len(signals) == 1 and all(anomaly.signal in _HARMLESS_ALONE for anomaly in episode)
    # A few slow traces would not show in the latency, so a normal latency does not clear them.
    lone = lone and not any(
        anomaly.fact.tentative and anomaly.signal in LOCALISED for anomaly in episode
    )
    if not (
        lone and inputs.applies(Rule.NO_IMPACT) and inputs.facts(episode[0].service, *SYMPTOMS)
    ):
        return 1.0
    # Throttling, or a share of a limit, says more than cores do.
    if any(_is_at_its_limit(anomaly.fact) for anomaly in episode):
        return 1.0
    burst = all(anomaly.fact.ended and anomaly.fact.unit is Unit.CORES for anomaly in episode)
    return thresholds.CPU_BURST_FACTOR if burst else thresholds.NO_IMPACT_FACTOR


def _is_at_its_limit(fact: Evidence) -> bool:
    full = fact.unit is Unit.RATIO and round(fact.during or 0, 2) >= thresholds.SATURATED
    return full or fact.subtype is Subtype.REFUSED_WRITES


def chance_factor(fact: Evidence, inputs: Inputs) -> float:
    """Return a factor below 1 for what could be chance. The bar rises with the service count."""
    if fact.significance is None or not inputs.applies(Rule.CHANCE):
        return 1.0
    # An ended anomaly could have occurred anywhere in the window, so its bar is higher.
    growth = thresholds.CHANCE_BAR_GROWTH if fact.ended else thresholds.ONGOING_BAR_GROWTH
    bar = thresholds.CHANCE_BAR + growth * math.log(len(inputs.services))
    return min(1.0, fact.significance / bar)


def harm_of(episode: Sequence[Anomaly], inputs: Inputs) -> float:
    """Return how badly one service was hurt, regardless of the cause and the time asked about."""
    asked = episode[0].service in inputs.scope.services

    def supported(anomaly: Anomaly) -> float:
        return anomaly.harm * (1 if asked else chance_factor(anomaly.fact, inputs))

    # Doubts must not add up to an incident.
    firm = episode_total((anomaly for anomaly in episode if not anomaly.doubt), supported)
    return max(firm, *map(supported, episode)) * impact_factor(episode, inputs)
