"""trace-agent's sweep, which judges every service in a sample of traces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

from opsagent.plugin import Call, Evidence, Finding, Gap, Scope, Span, counted, listed
from opsagent_traces.evidence import (
    FactBuilder,
    changed_calls,
    error_rate,
    latency,
    network_time,
    originating_errors,
    own_time,
    peer_time,
    slow_requests,
    unanswered_calls,
    unproven_errors,
)
from opsagent_traces.model import Trace
from opsagent_traces.namespaces import by_namespace, namespaces_in
from opsagent_traces.sampling import Sampler
from opsagent_traces.visits import Visit, visits_in

# A service fell silent if, going by its earlier share, it is missing from this many later traces.
_MIN_MISSED_TRACES, _MIN_SILENT_SECONDS = 10, 300
_MIN_LULL_SECONDS = 60


def sweep(sampler: Sampler, traces: list[Trace], vital_signs: bool) -> Finding:
    """Judge every service in a sample. `vital_signs` adds latency and error rates.

    Metrics measure those two better, so they are wanted only when there are no metrics.
    """
    if not traces:
        gap = Gap(text=f"There are no traces in the window in {sampler.source}.")
        return Finding(gaps=(gap,), has_data=False)
    parts = [_judge(sampler, part, vital_signs) for part in by_namespace(traces).values()]
    evidence = [fact for part in parts for fact in part.evidence]
    evidence.sort(key=lambda fact: (-fact.strength, fact.service))
    gaps = [*_sample_gaps(traces, sampler.scope, bool(evidence))]
    gaps += (gap for part in parts for gap in part.gaps)
    calls = sorted({call for part in parts for call in part.calls})
    return Finding(evidence=tuple(evidence), calls=tuple(calls), gaps=tuple(gaps))


def _judge(sampler: Sampler, traces: list[Trace], vital_signs: bool) -> Finding:
    scope, facts, visits = sampler.scope, fact_builder(traces, sampler), visits_in(traces)
    by_service = defaultdict(list)
    for visit in visits:
        by_service[visit.service].append(visit)
    evidence = [*network_time(visits, facts), *unanswered_calls(visits, facts)]
    for service, served in sorted(by_service.items()):
        sampler.context.deadline.check()
        evidence += service_facts(service, served, facts, vital_signs)
    gaps = []
    if silent := [name for name in sorted(by_service) if _fell_silent(by_service[name], traces)]:
        evidence = [fact for fact in evidence if fact.abnormal or fact.service not in silent]
        since = [f"{name} after {scope.clock(by_service[name][-1].trace.time)}" for name in silent]
        gaps.append(Gap(text=f"The sampled traces have no spans of {listed(since)}."))
    for name in scope.services if vital_signs else ():
        if lull := _lull(by_service.get(name, ()), traces, scope):
            times = f"{scope.clock(lull.start)} to {scope.clock(lull.end)}"
            text = f"The traces have no spans of {name} from {times}, so it may have been down."
            gaps.append(Gap(text=text, blind=True, services=(name,)))
    return Finding(evidence=tuple(evidence), calls=_calls(visits), gaps=tuple(gaps))


def fact_builder(traces: Sequence[Trace], sampler: Sampler) -> FactBuilder:
    """Make a builder that labels each service with its namespace, if it has only one."""
    seen = namespaces_in(traces)
    namespaces = {service: min(names) for service, names in seen.items() if len(names) == 1}
    return FactBuilder(sampler.scope, sampler.source, namespaces)


def service_facts(
    service: str, visits: Sequence[Visit], facts: FactBuilder, vital_signs: bool
) -> Iterator[Evidence]:
    yield from own_time(service, visits, facts)
    yield from peer_time(service, visits, facts)
    yield from (failing := originating_errors(service, visits, facts))
    yield from changed_calls(service, visits, facts)
    if vital_signs:
        timed = latency(service, visits, facts)
        is_slower = any(fact.abnormal for fact in timed)
        yield from timed if is_slower else slow_requests(service, visits, facts) or timed
    if vital_signs and not failing:
        yield from unproven_errors(service, visits, facts) or error_rate(service, visits, facts)


def _fell_silent(visits: Sequence[Visit], traces: Sequence[Trace]) -> bool:
    """Return whether a service's spans stopped. Its earlier ones then do not prove it healthy."""
    last = visits[-1].trace.time
    later = sum(trace.time > last for trace in traces)
    share = len({visit.trace.id for visit in visits}) / (len(traces) - later)
    return later * share >= _MIN_MISSED_TRACES and traces[-1].time - last >= _MIN_SILENT_SECONDS


def _lull(visits: Sequence[Visit], traces: Sequence[Trace], scope: Scope) -> Span | None:
    """Return a time without spans that is far longer than any other in the window.

    A service that is down leaves no failed span, and its callers' traces may not be in the sample.
    """
    times = sorted(max(visit.trace.time, scope.start) for visit in visits)
    holes = sorted(map(Span, times, [*times[1:], traces[-1].time]), key=attrgetter("seconds"))
    if sum(hole.seconds > 0 for hole in holes) < _MIN_MISSED_TRACES:
        return None
    *_, usual, longest = holes
    return longest if longest.seconds > max(_MIN_LULL_SECONDS, 3 * usual.seconds) else None


def _calls(visits: Sequence[Visit]) -> tuple[Call, ...]:
    edges = {(visit.service, hop.callee) for visit in visits for hop in visit.hops}
    edges |= {(visit.service, call.peer) for visit in visits for call in visit.peer_calls}
    return tuple(Call(*edge) for edge in sorted(edges) if edge[1] not in ("", edge[0]))


def _sample_gaps(traces: Sequence[Trace], scope: Scope, has_evidence: bool) -> Iterator[Gap]:
    first, last = traces[0].time, traces[-1].time
    if not has_evidence:
        yield Gap(text=f"Too few traces to compare: {counted(len(traces), 'trace')}.")
    elif last - max(first, scope.start) < scope.window.seconds / 2:
        covered = f"{scope.clock(first)} to {scope.clock(last)}"
        yield Gap(text=f"The traces cover only {covered}, so they show no change outside that.")
