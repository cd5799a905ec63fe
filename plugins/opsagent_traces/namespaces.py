"""Keeps apart the services of one name in several namespaces, such as staging and production."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from opsagent.plugin import Gap, Host, Scope, counted, listed
from opsagent_traces.model import Trace
from opsagent_traces.sampling import is_partial

_MIN_NAMESPACE_TRACES = 50  # in the window


def namespaces_in(traces: Iterable[Trace]) -> dict[str, set[str]]:
    seen = defaultdict(set)
    for trace in traces:
        for service, namespace in trace.namespaces.items():
            seen[service].add(namespace)
    return seen


def in_scope(traces: Sequence[Trace], host: Host) -> list[Trace]:
    """Leave out the traces of namespaces that the run is not about. A server may hold them all."""
    # Where the metrics or logs know only one of the namesakes, the others are not this run's.
    known = {
        service: namespace
        for service, seen in namespaces_in(traces).items()
        if (namespace := host.namespace_of(service)) in seen
    }
    wanted = set(host.namespaces)
    return [
        trace
        for trace in traces
        if not (wanted and trace.namespaces) or not wanted.isdisjoint(trace.namespaces.values())
        if all(known.get(service, place) == place for service, place in trace.namespaces.items())
    ]


def by_namespace(traces: Sequence[Trace]) -> dict[str, list[Trace]]:
    """Divide the traces by the namespace of their services that have a namesake in another."""
    shared, parts = _namesakes(traces), defaultdict(list)
    for trace in traces:
        places = (place for service, place in trace.namespaces.items() if service in shared)
        parts[min(places, default="")].append(trace)
    return parts


def crowded_out(sampled: Sequence[Trace], kept: Sequence[Trace], scope: Scope) -> Iterator[Gap]:
    """Yield a gap for each namespace that a busier one crowded out of a search by name."""
    if not is_partial(sampled, scope):
        return
    shared, wanted = _namesakes(sampled), {trace.id for trace in kept}
    for namespace, part in sorted(by_namespace(sampled).items()):
        count = sum(trace.time >= scope.start for trace in part)
        if namespace and count < _MIN_NAMESPACE_TRACES and any(t.id in wanted for t in part):
            services = sorted(shared & namespaces_in(part).keys())
            text = f"The sample has only {counted(count, 'trace')} of {listed(services)} in "
            text += f"{namespace}, as another namespace has busier services of the same name."
            yield Gap(text=text, blind=True, services=tuple(services))


def _namesakes(traces: Sequence[Trace]) -> set[str]:
    return {service for service, seen in namespaces_in(traces).items() if len(seen) > 1}
