"""Excuses abnormal facts that have a harmless explanation, such as a warm-up or a nightly job.

An excused fact is `routine` and no longer `abnormal`. One that is only limited to a doubt is
`tentative`. Either way its `excuse` names the rule, and its statement gives the reason.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, RELATED_SECONDS, ROLLOUT_SECONDS
from opsagent.diagnosis.causes import is_oom_kill, kind_shown_by
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.load import followed_traffic
from opsagent.diagnosis.severity import fell_to, is_failure
from opsagent.diagnosis.triggers import ROLLOUTS, dated_changes, rollback_of
from opsagent.domain.diagnosis import Rule
from opsagent.domain.evidence import ChangeKind, Evidence
from opsagent.domain.signals import LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal, Subtype
from opsagent.util.units import MINUTE, Unit, number, quantity

_LINE_SIGNALS = (*LOG_SIGNALS, Signal.EXCEPTIONS)
_LOAD_SIGNALS = (Signal.LATENCY, Signal.CPU, Signal.TRAFFIC)
_DROP_SIGNALS = (Signal.ERRORS, *_LINE_SIGNALS)  # a stopping replica drops its requests
_WAIT_SIGNALS = (Signal.LATENCY, Signal.PEER_TIME, Signal.CLIENT_LATENCY)
_WARM_UP_SIGNALS = (*_WAIT_SIGNALS, Signal.OWN_TIME, Signal.CPU)
_STARTS_OR_STOPS = re.compile(
    r"(?i)\bstarted \S+ in\b|\b(server|application|service) (is )?(start(ed|ing)|ready)\b"
    r"|\blistening (on|at)\b|\bstart(ing|ed) (up|on port|server)\b|\bSIGTERM\b|graceful(ly)? shut"
    r"|\bshutting down\b"
)
_HANGS_UP = re.compile(
    r"(?i)context cancell?ed|broken ?pipe|\bEPIPE\b|ClientAbort|ClientDisconnect"
    r"|request (was )?(aborted|cancell?ed)(?! \(Client\.Timeout| while waiting)|\b499\b"
    r"|client (has )?(prematurely )?(closed|disconnected|aborted|hung up|gone|went away|cancell?ed)"
    r"|(closed|aborted|reset|cancell?ed) by (the )?client|\bwrit(e|ing)\b.{0,80}reset by peer"
)
_OUTGOING = re.compile(
    r"(?i)\b(?:rpc|call(?:ing)?|upstream|dial|query|database|db|sql|postgres|mysql|redis|mongo\w*"
    r"|kafka|broker|publish)\b|\b(?:Get|Post|Put) \"http"
)
_MIN_SHARE_OF_RISE = 0.7
_MIN_SUCCESS_SHARE = 0.9

_Updates = Iterator[Evidence]


def suppress(inputs: Inputs) -> Inputs:
    """Return the inputs with every excuse that fits applied to the evidence."""
    inputs = replace(
        inputs, evidence=[f for f in inputs.evidence if not _repeats_metric(f, inputs)]
    )
    inputs = _updated(inputs, _withdraw_recurring(inputs))
    excuses: list[tuple[Rule, Callable[[Inputs], _Updates]]] = [
        (Rule.TOLERANCE, _by_tolerance),
        (Rule.RECURRING, _sums_of_recurring_lines),
        (Rule.RECURRING, _parts_of_recurring_load),
        (Rule.FIXED_BY_RELEASE, _fixed_by_release),
        (Rule.WARM_UP, _warm_ups),
        (Rule.CLIENT_HANG_UP, _hang_ups),
        (Rule.HARMLESS_BURST, _harmless_bursts),
        (Rule.LOAD, _harmless_load),
        (Rule.EXTRA_REQUESTS, _extra_requests),
        (Rule.CHRONIC, _chronic),
        (Rule.MEASURED_BETTER, _measured_better),
        (Rule.TRAFFIC_DIP, _traffic_dips),
    ]
    for rule, find in excuses:
        if inputs.applies(rule):
            inputs = _updated(inputs, find(inputs))
    return inputs


def _repeats_metric(fact: Evidence, inputs: Inputs) -> bool:
    """Return whether a fact adds nothing to a metric that measures the same thing better."""
    if fact.subtype is Subtype.METRICS_STOPPED:  # the scrapes say why, and it was no crash
        scrapes = (f for f in inputs.facts(fact.service, Signal.CRASH) if f.abnormal)
        return any(f.subtype in (Subtype.SCRAPES_TIME_OUT, Subtype.EXPORTER_DOWN) for f in scrapes)
    if fact.subtype is not Subtype.ACCESS_LOG:
        return False
    metrics = [f for f in inputs.facts(fact.service, fact.signal) if f.subtype is not fact.subtype]
    # Logs are often sampled or dropped, so their traffic never overrules a metric's.
    says_more = fact.abnormal and fact.signal is not Signal.TRAFFIC
    return any(metric.moved for metric in metrics) if says_more else bool(metrics)


def _updated(inputs: Inputs, updates: _Updates) -> Inputs:
    if not (by_id := {fact.id: fact for fact in updates}):
        return inputs
    return replace(inputs, evidence=[by_id.get(fact.id, fact) for fact in inputs.evidence])


def _abnormal(inputs: Inputs, *signals: Signal) -> list[Evidence]:
    troubles = (f for f in inputs.evidence if f.abnormal and f.signal is not Signal.CHANGE)
    return [fact for fact in troubles if fact.signal in signals or not signals]


def _excused(fact: Evidence, rule: Rule, reason: str, *, doubt: bool = False) -> Evidence:
    state = {"tentative": True} if doubt else {"abnormal": False, "routine": True}
    text = f"{fact.statement}, {reason}"
    return fact.model_copy(update={**state, "excuse": rule.value, "statement": text})


def _rollouts(service: str, inputs: Inputs) -> list[float]:
    changes = (event for event in dated_changes(inputs.evidence) if event.change.kind in ROLLOUTS)
    return [event.time for event in changes if event.fact.service == service]


def _withdraw_recurring(inputs: Inputs) -> _Updates:
    """Withdraw the excuse `recurring` from facts that follow a release or come with a failure."""
    for fact in (fact for fact in inputs.evidence if fact.excuse == Rule.RECURRING):
        span, lead = inputs.span(fact), thresholds.SUDDEN_TRIGGER_SECONDS
        released = fact.onset and any(
            -BLUR_SECONDS <= fact.onset - time <= lead for time in _rollouts(fact.service, inputs)
        )
        # A brief burst of errors does not withdraw the excuse from an hour of recurring load.
        failing = any(
            inputs.span(other).within(span).seconds >= span.seconds / 4
            for other in inputs.facts(fact.service)
            if _is_outright_failure(other)
        )
        if released or failing or not inputs.applies(Rule.RECURRING):
            state = {"abnormal": True, "routine": False, "tentative": False, "excuse": None}
            yield fact.model_copy(update=state)


def _is_outright_failure(fact: Evidence) -> bool:
    """Return whether a fact is a failure even if it recurs. A pool that is only busier is not."""
    if not (fact.moved and fact.onset):
        return False
    if fact.signal is Signal.CONNECTION_POOL:
        return fact.unit is not Unit.RATIO or (fact.during or 0) >= thresholds.SATURATED
    return fact.signal in (Signal.ERRORS, Signal.CRASH) or bool(
        fact.pattern and kind_shown_by(fact)
    )


def _by_tolerance(inputs: Inputs) -> _Updates:
    """Excuse what is under a team's threshold, and make what reaches it an incident."""
    enough = 10 * math.expm1(thresholds.INCIDENT) + 0.1
    for fact in _abnormal(inputs, Signal.ERRORS, Signal.LATENCY, *LOCALISED):
        tolerance = inputs.tolerances.of(fact.service)
        rate, slowdown = tolerance.error_rate, tolerance.slowdown
        before, during = fact.before, fact.during or 0
        if (fact.signal, fact.unit) == (Signal.ERRORS, Unit.RATIO) and rate:
            matters, bar = during >= rate, quantity(rate, Unit.RATIO)
        elif fact.unit is Unit.SECONDS and slowdown and before:
            matters, bar = during >= slowdown * before, f"{number(slowdown)} times as slow"
        else:
            continue
        if not matters:
            yield _excused(fact, Rule.TOLERANCE, f"which is under the threshold of {bar}")
        elif not fact.counts or fact.counts.count >= 2 * thresholds.COUNT_SCALE:
            yield fact.model_copy(update={"strength": round(max(fact.strength, enough), 1)})


def _parts_of_recurring_load(inputs: Inputs) -> _Updates:
    """Give trace facts the metrics' excuse, since traces are not compared with earlier days."""
    daily = [f for f in inputs.evidence if f.routine and f.signal in _LOAD_SIGNALS]
    for fact in _abnormal(inputs, *LOCALISED) if daily else ():
        wholes = inputs.facts(fact.service, Signal.LATENCY)
        near = {fact.service, *inputs.graph.below(fact.service)}
        during = (load for load in daily if load.service in near and _is_during(fact, load))
        if wholes and not any(fact.abnormal for fact in wholes) and any(during):
            yield _excused(fact, Rule.RECURRING, "under a load that comes regularly")


def _sums_of_recurring_lines(inputs: Inputs) -> _Updates:
    """Excuse a rise in error lines that consists mostly of recurring lines."""
    for whole in (fact for fact in _abnormal(inputs, Signal.LOG_ERRORS) if fact.counts):
        lines = sum(
            part.counts.count
            for part in inputs.facts(whole.service, Signal.LOG_PATTERN)
            if part.routine and part.counts and inputs.span(part).overlaps(inputs.span(whole))
        )
        if whole.counts and lines >= _MIN_SHARE_OF_RISE * whole.counts.count:
            yield _excused(whole, Rule.RECURRING, "mostly in lines that keep coming")


def _is_during(fact: Evidence, load: Evidence) -> bool:
    # Sampled times on a ramp cross the bar a good deal later than the load does.
    began = fact.onset and load.onset and abs(fact.onset - load.onset) <= 3 * RELATED_SECONDS
    outlasts = load.ended and not (fact.ended and fact.ended <= load.ended + 2 * BLUR_SECONDS)
    return bool(began and not outlasts)


def _fixed_by_release(inputs: Inputs) -> _Updates:
    """Excuse the last minutes of a fault that a release fixed at the start of the window."""
    start = inputs.scope.start
    limit = min(thresholds.HOTFIX_SECONDS, inputs.scope.window.seconds / 2)
    for fact in _abnormal(inputs):
        older = (fact.onset or 0) < start - BLUR_SECONDS
        soon = fact.ended and fact.ended - start <= limit
        if older and soon and not _got_worse(fact, start):
            times = _rollouts(fact.service, inputs)
            if any(abs(time - start) <= MINUTE for time in times):
                yield _excused(fact, Rule.FIXED_BY_RELEASE, "when the release ended it")


def _got_worse(fact: Evidence, time: float) -> bool:
    if not (curve := fact.curve):
        return True
    split = int((time - curve.start) / (curve.end - curve.start) * len(curve.values))
    before, after = (
        max(filter(None, part), default=0) for part in (curve.values[:split], curve.values[split:])
    )
    return after > thresholds.SAME_LEVEL * before


def _warm_ups(inputs: Inputs) -> _Updates:
    """Excuse the brief slowness of new replicas, and of the callers that wait for them."""
    restarts = _restarts(inputs)
    for fact in _abnormal(inputs):
        serious = fact.signal in SYMPTOMS | {Signal.CRASH} or is_oom_kill(fact)
        serious = serious or bool(fact.pattern and kind_shown_by(fact))
        if serious and not _is_warm_up(fact, restarts.get(fact.service, []), inputs):
            restarts.pop(fact.service, None)
    for fact in _abnormal(inputs) if restarts else ():
        inherited = fact.signal in (*_WAIT_SIGNALS, *_DROP_SIGNALS)
        callees = inputs.graph.below(fact.service) if inherited else ()
        for service in (fact.service, *sorted(callees)):
            if _is_warm_up(fact, restarts.get(service, []), inputs):
                yield _excused(fact, Rule.WARM_UP, f"while {service} was being restarted")
                break


def _restarts(inputs: Inputs) -> dict[str, list[float]]:
    times = defaultdict(list)
    for fact in inputs.evidence:
        if fact.pattern and fact.onset and _STARTS_OR_STOPS.search(fact.pattern.template):
            times[fact.service].append(fact.onset)
    changes = dated_changes(inputs.evidence)
    for event in changes:
        if event.change.kind in (ChangeKind.RESTART, *ROLLOUTS):
            times[event.fact.service].append(event.time)
    # Trouble that ended because someone rolled back was no warm-up.
    undone = {event.fact.service for event in changes if rollback_of(event, inputs.evidence)}
    return {service: restarts for service, restarts in times.items() if service not in undone}


def _is_warm_up(fact: Evidence, restarts: list[float], inputs: Inputs) -> bool:
    if not (fact.onset and fact.ended) or (fact.pattern and kind_shown_by(fact)):
        return False
    tolerance = inputs.tolerances.of(fact.service)
    drops, waits = fact.signal in _DROP_SIGNALS, fact.signal in _WAIT_SIGNALS
    if (drops and tolerance.error_rate) or (waits and tolerance.slowdown):
        return False  # the team's own threshold decides instead
    if drops:
        calm_line = fact.pattern and not is_failure(fact.pattern)
        mild = bool(calm_line) or (not _names_an_exception(fact) and _hardly_fails(fact, inputs))
    else:
        slight = (fact.during or 0) <= thresholds.MAX_WARM_UP_SLOWDOWN * (fact.before or 0)
        mild = fact.signal in _WARM_UP_SIGNALS and slight
    earliest = max(fact.ended - ROLLOUT_SECONDS, fact.onset - thresholds.RAN_WELL_SECONDS)
    return mild and any(earliest <= time <= fact.onset + BLUR_SECONDS for time in restarts)


def _names_an_exception(fact: Evidence) -> bool:
    return bool(fact.pattern and fact.pattern.exception and not _is_hang_up(fact))


def _hardly_fails(fact: Evidence, inputs: Inputs) -> bool:
    rates = inputs.facts(fact.service, Signal.ERRORS)
    return any(rate.unit is Unit.RATIO for rate in rates) and all(
        rate.unit is Unit.RATIO and (rate.during or 0) <= thresholds.ERROR_RATE
        for rate in rates
        if rate.abnormal
    )


def _is_hang_up(fact: Evidence) -> bool:
    return bool(fact.pattern and _HANGS_UP.search(f"{fact.pattern.template} {fact.pattern.cause}"))


def _hang_ups(inputs: Inputs) -> _Updates:
    """Excuse lines about clients that disconnected.

    If there are many, or there are no metrics, the clients may have given up waiting: a doubt.
    """
    for service in {fact.service for fact in _abnormal(inputs) if _is_hang_up(fact)}:
        served = inputs.facts(service, *SYMPTOMS)
        if any(fact.abnormal for fact in served):
            continue
        lines = [fact for fact in inputs.facts(service, *_LINE_SIGNALS) if fact.abnormal]
        hang_ups = list(filter(_is_hang_up, lines))
        rate = sum(map(_rise, hang_ups))
        traffic = max((f.during or 0 for f in inputs.facts(service, Signal.TRAFFIC)), default=0)
        # Failures of its own outgoing calls are logged in the same words.
        outgoing = any(f.pattern and _OUTGOING.search(f.pattern.template) for f in hang_ups)
        few = (
            bool(served) and not outgoing and rate <= thresholds.REJECTION_FLOOR * traffic * MINUTE
        )
        totals = [f for f in lines if not f.pattern and rate >= _MIN_SHARE_OF_RISE * _rise(f)]
        for fact in (*hang_ups, *totals):
            yield _excused(fact, Rule.CLIENT_HANG_UP, "as clients hung up", doubt=not few)


def _rise(fact: Evidence) -> float:
    return (fact.during or 0) - (fact.before or 0)


def _harmless_bursts(inputs: Inputs) -> _Updates:
    """Excuse a short burst of error lines in a service that was not asked about."""
    for fact in _abnormal(inputs, *_LINE_SIGNALS):
        span, facts = inputs.span(fact), inputs.facts(fact.service)
        longest = (
            thresholds.BURST_SECONDS if fact.recurrences else thresholds.HARMLESS_BURST_SECONDS
        )
        if not fact.ended or span.seconds > longest:
            continue
        counted = any(f.signal is Signal.ERRORS and f.counts and f.counts.total for f in facts)
        during = (f for f in facts if f.abnormal and inputs.span(f).overlaps(span))
        serious = any(
            f.signal in SYMPTOMS or kind_shown_by(f) or _names_an_exception(f) for f in during
        )
        if counted and not serious and fact.service not in inputs.scope.services:
            reason = "and no more requests failed"
            many = not fact.counts or fact.counts.count >= thresholds.MIN_BURST_LINES
            yield _excused(fact, Rule.HARMLESS_BURST, reason, doubt=many and not fact.recurrences)


def _harmless_load(inputs: Inputs) -> _Updates:
    """Excuse CPU and pool use that only followed traffic which was served normally."""
    for traffic in (fact for fact in _abnormal(inputs, Signal.TRAFFIC) if fact.rose):
        symptoms = inputs.facts(traffic.service, *SYMPTOMS)
        if not symptoms or any(fact.abnormal for fact in symptoms):
            continue
        for fact in inputs.facts(traffic.service, Signal.CPU, Signal.CONNECTION_POOL):
            together = abs((fact.onset or 0) - (traffic.onset or 0)) <= RELATED_SECONDS
            followed = together and traffic.before and followed_traffic(fact, traffic)
            if followed and _has_headroom(fact):
                yield _excused(fact, Rule.LOAD, "in step with traffic that was served as usual")


def _has_headroom(fact: Evidence) -> bool:
    """Return whether a resource has headroom. Cores do; throttling or pool waiters mean none."""
    if fact.unit is Unit.CORES:
        return True
    share = fact.unit is Unit.RATIO and fact.subtype is not Subtype.THROTTLING
    return share and (fact.during or 0) < thresholds.SATURATED


def _extra_requests(inputs: Inputs) -> _Updates:
    """Limit rejections to a doubt if as many requests succeed as before, as under a scanner."""
    for fact in _abnormal(inputs, Signal.REJECTIONS):
        for traffic in inputs.facts(fact.service, Signal.TRAFFIC):
            before = (traffic.before or 0) * (1 - (fact.before or 0))
            during = (traffic.during or 0) * (1 - (fact.during or 0))
            if traffic.rose and before and during >= _MIN_SUCCESS_SHARE * before:
                reason = "but as many requests succeeded as before"
                yield _excused(fact, Rule.EXTRA_REQUESTS, reason, doubt=True)


def _chronic(inputs: Inputs) -> _Updates:
    """Excuse a long-standing fault elsewhere, so that it is not the answer to every question."""
    asked = inputs.scope.services
    for fact in _abnormal(inputs) if asked else ():
        standing = fact.tentative and not fact.onset and fact.subtype is not Subtype.UNKNOWN_STATUS
        calm = not any(f.abnormal for name in asked for f in inputs.facts(name, *SYMPTOMS))
        if standing and calm and fact.service not in asked:
            yield _excused(fact, Rule.CHRONIC, "and no service asked about felt it")


def _measured_better(inputs: Inputs) -> _Updates:
    """Excuse durations and volumes read from logs where a metric measures the same thing."""
    better = {Subtype.LOGGED_DURATION: Signal.LATENCY, Subtype.LOGS_FELL: Signal.TRAFFIC}
    for fact in _abnormal(inputs, Signal.OTHER):
        signal = better.get(fact.subtype) if fact.subtype else None
        if signal and inputs.facts(fact.service, signal):
            yield _excused(fact, Rule.MEASURED_BETTER, f"but its {signal} metric says more")


def _traffic_dips(inputs: Inputs) -> _Updates:
    """Excuse a small drop in traffic in a service that was not asked about."""
    for fact in _abnormal(inputs, Signal.TRAFFIC):
        dipped = not fact.rose and not fell_to(fact, thresholds.TRAFFIC_DIP)
        if dipped and fact.service not in inputs.scope.services:
            yield _excused(fact, Rule.TRAFFIC_DIP, "which is a small dip")
