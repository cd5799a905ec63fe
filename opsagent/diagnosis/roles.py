"""Rules that follow from a service's role, and so need no call graph.

A datastore's fault explains its clients, a proxy passes on its upstreams' trouble, and a probe is
only ever a symptom.
"""

import re
from collections.abc import Iterator, Sequence

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import NOTABLE_SHARE, RUNNER_UP_FACTOR
from opsagent.diagnosis.calls import FailedCall, failure_of_call
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.ranking import Candidate, Ranking
from opsagent.diagnosis.severity import Anomaly, is_strain
from opsagent.diagnosis.triggers import ROLLOUTS, Triggers
from opsagent.domain.diagnosis import Confidence, Kind, Rule
from opsagent.domain.products import Role, product_called_in
from opsagent.domain.signals import Signal, Subtype
from opsagent.util.units import Unit

_OBSERVERS = (Role.PROBE, Role.EXPORTER)
_UNREACHED = (Kind.CRASH, Kind.NETWORK)
# These show that a datastore is in trouble, and not why.
_VAGUE = (Subtype.SERVER_DOWN, Subtype.EXPORTER_DOWN, Subtype.METRICS_STOPPED, Subtype.BLOCKED_WORK)
_BUSY_CORES = 0.5  # a process that uses less is not short of CPU, unless its limit is lower
_BUG = re.compile(
    r"(?:Key|Index|Name|Type|Attribute|Import|ZeroDivision|Reference|NoMethod)Error$"
    r"|(?:NullPointer|NullReference|ClassCast|IndexOutOfBounds|Arithmetic)Exception$"
)


def apply_roles(
    ranking: Ranking, calls: Sequence[FailedCall], known: CallGraph, triggers: Triggers
) -> None:
    """Re-rank the candidates by their roles. `known` lacks the calls inferred from logs."""
    applies = ranking.inputs.applies
    for store in _with_role(ranking, Role.DATASTORE):
        if applies(Rule.DATASTORE_FAULT) and _blame_datastore(ranking, store, known, triggers):
            _take_its_own_answer(store, calls)
            continue
        if applies(Rule.CLIENT_MISTAKE):
            _blame_mistaken_client(ranking, store)
    for service in _with_role(ranking, Role.APPLICATION) if applies(Rule.BESIDE_A_CRASH) else ():
        _put_before_those_that_time_out(ranking, service)
    for host in _with_role(ranking, Role.HOST) if applies(Rule.FULL_VOLUME) else ():
        _blame_full_volume(ranking, host)
    for proxy in _with_role(ranking, Role.PROXY) if applies(Rule.PROXY) else ():
        _look_behind_proxy(ranking, proxy, calls, triggers)
    for observer in _with_role(ranking, *_OBSERVERS) if applies(Rule.PROBE) else ():
        observer.cap_confidence(Confidence.MEDIUM)
        if origin := next(_troubled_with(ranking, observer), None):
            facts = [observer.anomalies[0].fact]
            ranking.blame(origin.service, [observer], Rule.PROBE, facts)
            del ranking.candidates[observer.service]  # it is not even a runner-up
            ranking.note(Rule.PROBE, origin.service, [observer.service], facts)
            if all(anomaly.doubt for anomaly in origin.anomalies):
                origin.cap_confidence(Confidence.MEDIUM)


def _with_role(ranking: Ranking, *roles: Role) -> list[Candidate]:
    role = ranking.inputs.components.role
    return [candidate for candidate in ranking.ranked() if role(candidate.service) in roles]


def _troubled_with(ranking: Ranking, victim: Candidate) -> Iterator[Candidate]:
    """Yield the candidates, best first, that were in real trouble at the same time."""
    for other in ranking.ranked():
        observes = ranking.inputs.components.role(other.service) in _OBSERVERS
        together = any(a.overlaps(b.span) for a in other.anomalies for b in victim.anomalies)
        notable = other.harm >= thresholds.DOUBT and other.shows_trouble
        if other is not victim and together and notable and not observes:
            yield other


def _just_changed(candidate: Candidate, triggers: Triggers) -> bool:
    trigger = triggers.of(candidate.service, candidate.onset, Kind.ERRORS)
    own = trigger and trigger.fact.service == candidate.service and trigger.change.kind in ROLLOUTS
    return bool(trigger and own and candidate.onset - trigger.time <= thresholds.RAN_WELL_SECONDS)


# Datastores


def _blame_datastore(
    ranking: Ranking, store: Candidate, known: CallGraph, triggers: Triggers
) -> bool:
    """Blame a datastore for the services that broke with it, and return whether there were any."""
    faults = [anomaly for anomaly in store.anomalies if _is_fault(anomaly)]
    if store.is_seen_only_by_callers:  # their lines say what kind of fault it has
        faults = store.anomalies if store.kind and not store.kind.cause.symptom else []
    if not (signs := faults or [anomaly for anomaly in store.anomalies if _may_hurt(anomaly)]):
        return False
    components = ranking.inputs.components
    # Other strain makes clients wait, and fails them only in that way.
    fails = faults or any(
        sign.fact.subtype in (Subtype.EXPORTER_DOWN, Subtype.EVICTIONS) for sign in signs
    )

    def may_be_client(other: Candidate) -> bool:
        if store.service not in ranking.graph.below(other.service) and (
            known.callers(store.service)
            or not components.may_call(other.service, store.service)
            or (faults and _has_only_bugs(other))
        ):
            return False
        waits = other.hangs or other.causes or Signal.LATENCY in (a.signal for a in other.symptoms)
        retries = _cores_for_retries(ranking, other) if faults else 0
        own = other.fault or not _may_be_passed_on(other, retries)
        return bool(
            (waits or (fails and other.symptoms))
            and not (own or other.is_seen_only_by_callers)
            and (faults or not _just_changed(other, triggers))  # a release may cause the strain
            and components.role(other.service) in (Role.APPLICATION, Role.PROXY)
            and any(_precedes(sign, other) for sign in signs)
        )

    clients = [*filter(may_be_client, ranking.ranked()), *_replicas_cut_off(ranking, store, faults)]
    names = {store.service, *(client.service for client in clients)}
    explained = {name for o in ranking.ranked() if o.service not in names for name in o.affects}
    if not (clients := [client for client in clients if client.service not in explained]):
        return False
    facts = [signs[0].fact, *(client.anomalies[0].fact for client in clients)]
    is_called = bool(ranking.graph.callers(store.service))
    clear = faults and not all(_just_changed(client, triggers) for client in clients)
    share = thresholds.VICTIM_FACTOR if clear else RUNNER_UP_FACTOR
    ranking.blame(store.service, clients, Rule.DATASTORE_FAULT, facts, victim_share=share)
    # A busy host does not lock a table or fill a cache, but retries do make it busy.
    for host in _with_role(ranking, Role.HOST) if faults else ():
        if host.kinds == {Kind.CPU}:
            host.rescore(
                min(host.score, NOTABLE_SHARE**2 * store.score), Rule.DATASTORE_FAULT, facts
            )
    lost = [sign.fact for sign in signs if sign.fact.subtype is Subtype.EXPORTER_DOWN]
    if lost and any(a.fact.subtype is Subtype.REPLICATION_LAG for a in store.causes):
        store.kind, store.cited = Kind.CRASH, (lost[0],)  # the replicas lag as the primary is gone
    if not (clear and is_called):
        store.cap_confidence(Confidence.MEDIUM)
    ranking.note(Rule.DATASTORE_FAULT, store.service, (c.service for c in clients), facts)
    return True


def _replicas_cut_off(ranking: Ranking, store: Candidate, faults: list[Anomaly]) -> list[Candidate]:
    """Return the servers of the same product that only fell behind, as this one went down."""
    # Nothing checks that this server is their primary: only the product and the time link them.
    components = ranking.inputs.components
    stops = [fault for fault in faults if fault.fact.subtype is Subtype.SERVER_DOWN]
    return [
        other
        for other in _with_role(ranking, Role.DATASTORE)
        if other is not store and other.kinds == {Kind.QUEUE_LAG}
        if any(cause.fact.subtype is Subtype.REPLICATION_LAG for cause in other.causes)
        if components.product(other.service) is components.product(store.service)
        if components.may_call(other.service, store.service)
        if any(_precedes(stop, other) for stop in stops)
    ]


def _is_fault(anomaly: Anomaly) -> bool:
    """Return whether a datastore's anomaly fails or blocks its clients, as mere load does not."""
    fact, kind = anomaly.fact, kind_shown_by(anomaly.fact)
    if not kind or anomaly.doubt or is_strain(fact) or _is_refused_credential(anomaly):
        return False
    if fact.pattern or fact.signal in (Signal.CRASH, Signal.LOCKS, Signal.CONNECTION_POOL):
        return True
    full = fact.unit is Unit.RATIO and (fact.during or 0) >= thresholds.NEARLY_FULL
    return (full and kind.cause.internal) or fact.subtype is Subtype.REFUSED_WRITES


def _may_hurt(anomaly: Anomaly) -> bool:
    """Return whether an anomaly that is often harmless would explain clients that suffer with it.

    An exporter goes silent when its server hangs, and when their pod or host is lost.
    """
    fact = anomaly.fact
    if fact.subtype in (Subtype.EXPORTER_DOWN, Subtype.BLOCKED_WORK):
        return True
    return is_strain(fact) and fact.signal is not Signal.ERRORS  # clients cause the rollbacks


def _has_only_bugs(client: Candidate) -> bool:
    """Return whether all its exceptions are slips in its own code, and no line is about a call."""
    lines = [anomaly.fact.pattern for anomaly in client.anomalies if anomaly.fact.pattern]
    raised = [line.exception for line in lines if line.exception]
    about_calls = any(failure_of_call(line.cause) or product_called_in(line.text) for line in lines)
    about_calls = about_calls or any(line.address for line in lines)
    return bool(raised) and all(map(_BUG.search, raised)) and not about_calls


def _take_its_own_answer(store: Candidate, calls: Sequence[FailedCall]) -> None:
    """Where a datastore's metrics cannot say what is wrong, go by what it told its clients."""
    if store.kind or not all(anomaly.fact.subtype in _VAGUE for anomaly in store.causes):
        return
    own = [call for call in calls if call.callee == store.service]
    loudest = max(own, key=lambda call: call.fact.during or 0, default=None)
    if loudest and loudest.failure in (Kind.CONNECTION_POOL, Kind.LOCK):
        store.kind = loudest.failure
        piled_up = [a.fact for a in store.causes if a.fact.subtype is Subtype.BLOCKED_WORK]
        if piled_up and store.kind is Kind.CONNECTION_POOL:  # that work took the connections
            store.kind, store.cited = Kind.QUEUE_LAG, (piled_up[0],)


def _is_refused_credential(anomaly: Anomaly) -> bool:
    line = anomaly.fact.pattern
    return bool(
        line and kind_shown_by(anomaly.fact) is Kind.CONFIG and not failure_of_call(line.text)
    )


def _cores_for_retries(ranking: Ranking, client: Candidate) -> float:
    """Return the CPU that reconnecting and logging may cost a client, without starving it."""
    facts = ranking.inputs.facts(client.service, Signal.OTHER)
    limits = [fact.during for fact in facts if fact.subtype is Subtype.CPU_LIMIT and fact.during]
    return min([_BUSY_CORES, *(thresholds.NEARLY_FULL * limit for limit in limits)])


def _may_be_passed_on(client: Candidate, retry_cores: float) -> bool:
    """Return whether a datastore could bring about every cause that a client shows."""

    def is_passed_on(cause: Anomaly) -> bool:
        fact, kind = cause.fact, kind_shown_by(cause.fact)
        assert kind
        if (kind, fact.unit, fact.subtype) == (Kind.CPU, Unit.CORES, None):
            return (fact.during or 0) < retry_cores
        waits = kind.cause.backpressure or kind in (Kind.LOCK, Kind.CONFIG)
        return waits and not (kind.cause.internal or _is_refused_credential(cause))

    return all(map(is_passed_on, client.causes))


def _precedes(sign: Anomaly, victim: Candidate) -> bool:
    if not (victim.is_dated and sign.fact.onset):
        return False
    lead = victim.onset - sign.span.start
    # A disk or a cache can be filling for hours before it is full.
    early = lead <= thresholds.RELATED_SECONDS or sign.fact.growth
    blur = thresholds.BLUR_SECONDS
    return bool(early and lead >= -blur and sign.span.end + blur >= victim.onset)


def _blame_mistaken_client(ranking: Ranking, store: Candidate) -> None:
    """Blame a client whose bad statements or credentials fill a working datastore's log."""
    is_working = all(map(_is_refused_credential, store.causes))
    if not is_working or store.affects or store.is_seen_only_by_callers:
        return
    product = ranking.inputs.components.product(store.service)
    for client in _troubled_with(ranking, store):
        for fact in (anomaly.fact for anomaly in client.strongest(NOTABLE_SHARE)):
            text = fact.pattern.text if fact.pattern else ""
            if product_called_in(text) is product and not failure_of_call(text):
                ranking.blame(client.service, [store], Rule.CLIENT_MISTAKE, [fact])
                ranking.note(Rule.CLIENT_MISTAKE, client.service, [store.service], [fact])
                return


# Applications


def _put_before_those_that_time_out(ranking: Ranking, frozen: Candidate) -> None:
    """With no known calls, rank a service that hangs above those whose requests wait and fail."""
    if not frozen.hangs or frozen.service in ranking.graph or ranking.origin_of(frozen.service):
        return
    for other in list(_troubled_with(ranking, frozen)):
        times_out = {Signal.LATENCY, Signal.ERRORS} <= {a.signal for a in other.symptoms}
        is_application = ranking.inputs.components.role(other.service) is Role.APPLICATION
        is_unexplained = not (other.causes or other.hangs or other.affects)
        if times_out and is_application and is_unexplained and frozen.came_before(other):
            score = min(other.score, RUNNER_UP_FACTOR * frozen.score)
            other.rescore(score, Rule.BESIDE_A_CRASH, [frozen.anomalies[0].fact])
            frozen.cap_confidence(Confidence.MEDIUM)  # it may hang because it waits for the other


# Hosts


def _blame_full_volume(ranking: Ranking, host: Candidate) -> None:
    """Blame a host whose volume filled up for the services on it that could not write."""
    components = ranking.inputs.components
    full = [a for a in host.causes if kind_shown_by(a.fact) is Kind.DISK and _is_fault(a)]
    writers = [
        other
        for other in ranking.ranked()
        if Kind.DISK in other.kinds and components.role(other.service) is not Role.HOST
        if components.may_run_on(other.service, host.service)
        if any(_precedes(sign, other) for sign in full)
    ]
    if writers:
        lines = [a.fact for other in writers for a in other.causes if a.fact.pattern]
        facts = [full[0].fact, *(other.causes[0].fact for other in writers)]
        ranking.blame(host.service, writers, Rule.FULL_VOLUME, facts)
        ranking.note(Rule.FULL_VOLUME, host.service, (other.service for other in writers), facts)
        host.cited = (full[0].fact, *lines[:1])


# Proxies


def _look_behind_proxy(
    ranking: Ranking, proxy: Candidate, calls: Sequence[FailedCall], triggers: Triggers
) -> None:
    """Pass a proxy's trouble on to an upstream, unless it just changed or the upstream is well."""
    if proxy.causes or proxy.is_seen_only_by_callers or ranking.origin_of(proxy.service):
        return
    named = {call.callee for call in calls if call.fact.service == proxy.service}
    upstreams = (
        other
        for other in _troubled_with(ranking, proxy)
        if other.harm >= NOTABLE_SHARE * proxy.harm
        and other.onset <= proxy.onset + thresholds.BLUR_SECONDS
        if other.service not in proxy.affects
        and proxy.service not in ranking.graph.below(other.service)
        if not named or named & {other.service, *other.affects}
        if ranking.inputs.components.role(other.service) is not Role.PROXY
    )
    if not _just_changed(proxy, triggers) and (upstream := next(upstreams, None)):
        facts = [proxy.anomalies[0].fact, upstream.anomalies[0].fact]
        ranking.blame(upstream.service, [proxy], Rule.PROXY, facts)
        ranking.note(Rule.PROXY, upstream.service, [proxy.service], facts)
        return
    for fact in (anomaly.fact for anomaly in proxy.strongest(NOTABLE_SHARE)):
        line = fact.pattern
        if line and line.address and failure_of_call(line.example) in _UNREACHED:
            proxy.kind, proxy.cited = Kind.ROUTING, (fact,)
            if not _just_changed(proxy, triggers):  # a backend that nothing monitors may be down
                proxy.cap_confidence(Confidence.MEDIUM)
            return
