"""The fixed overview: every service in a sample of traces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from opsagent.plugin import Call, Evidence, Finding, Gap, Scope, counted, listed
from opsagent_traces.calls import changed_calls
from opsagent_traces.facts import Facts
from opsagent_traces.failures import error_rate, first_failures, unanswered_calls
from opsagent_traces.network import network
from opsagent_traces.sampling import Sampler
from opsagent_traces.timing import latency, own_time, peer_time
from opsagent_traces.trace import Trace
from opsagent_traces.visits import Visit, visits_in

# A service fell silent where, at its earlier share of the traces, this many would have shown it.
_MISSED_TRACES, _SILENT_SECONDS = 10, 300


def overview(sampler: Sampler, vital_signs: bool) -> Finding:
    """With `vital_signs`, also what metrics would tell better: latency and error rates."""
    if not (traces := sampler.sample()):
        gap = Gap(text=f"There are no traces in the window in {sampler.source}.")
        return Finding(gaps=(gap,), has_data=False)
    facts, visits = facts_about(traces, sampler), visits_in(traces)
    by_service = defaultdict(list)
    for visit in visits:
        by_service[visit.service].append(visit)
    evidence = [*network(visits, facts), *unanswered_calls(visits, facts)]
    for service, own in sorted(by_service.items()):
        sampler.context.deadline.check()
        evidence += of_service(service, own, facts, vital_signs)
    evidence.sort(key=lambda fact: (-fact.strength, fact.service))
    gaps = list(_gaps(traces, sampler.scope, bool(evidence)))
    if silent := [name for name, own in sorted(by_service.items()) if _fell_silent(own, traces)]:
        evidence = [fact for fact in evidence if fact.abnormal or fact.service not in silent]
        clock = sampler.scope.clock
        since = [f"{name} after {clock(by_service[name][-1].trace.time)}" for name in silent]
        gaps.append(Gap(text=f"The sampled traces have no spans of {listed(since)}."))
    return Finding(evidence=tuple(evidence), calls=_calls(visits), gaps=tuple(gaps))


def facts_about(traces: Sequence[Trace], sampler: Sampler) -> Facts:
    """A service that runs in several namespaces is given none."""
    seen = defaultdict(set)
    for trace in traces:
        for service, namespace in trace.namespaces.items():
            seen[service].add(namespace)
    namespaces = {service: min(names) for service, names in seen.items() if len(names) == 1}
    return Facts(sampler.scope, sampler.source, namespaces)


def of_service(
    service: str, visits: Sequence[Visit], facts: Facts, vital_signs: bool
) -> Iterator[Evidence]:
    yield from own_time(service, visits, facts)
    yield from peer_time(service, visits, facts)
    yield from (failing := first_failures(service, visits, facts))
    yield from changed_calls(service, visits, facts)
    if vital_signs:
        yield from latency(service, visits, facts)
    if vital_signs and not failing:
        yield from error_rate(service, visits, facts)


def _fell_silent(visits: Sequence[Visit], traces: Sequence[Trace]) -> bool:
    """Its earlier requests then do not show that it is well."""
    last = visits[-1].trace.time
    later = sum(trace.time > last for trace in traces)
    share = len({visit.trace.id for visit in visits}) / (len(traces) - later)
    return later * share >= _MISSED_TRACES and traces[-1].time - last >= _SILENT_SECONDS


def _calls(visits: Sequence[Visit]) -> tuple[Call, ...]:
    edges = {(visit.service, hop.callee) for visit in visits for hop in visit.hops}
    edges |= {(visit.service, call.peer) for visit in visits for call in visit.peer_calls}
    return tuple(Call(*edge) for edge in sorted(edges) if edge[1] not in ("", edge[0]))


def _gaps(traces: Sequence[Trace], scope: Scope, judged: bool) -> Iterator[Gap]:
    first, last = traces[0].time, traces[-1].time
    if not judged:
        yield Gap(text=f"Too few traces to compare: {counted(len(traces), 'trace')}.")
    elif last - max(first, scope.start) < scope.window.seconds / 2:
        covered = f"{scope.clock(first)} to {scope.clock(last)}"
        yield Gap(text=f"The traces cover only {covered}, so they show no change outside that.")
