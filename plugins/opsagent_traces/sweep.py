"""Samples traces, and runs trace-agent's sweep on them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import attrgetter

from opsagent.plugin import (
    Call,
    Context,
    Evidence,
    Feed,
    Finding,
    Gap,
    Scope,
    SourceError,
    Span,
    Wanted,
    attempt,
    counted,
    duration,
    listed,
)
from opsagent_traces.evidence import (
    FactBuilder,
    changed_calls,
    error_rate,
    latency,
    network_time,
    originating_errors,
    own_time,
    peer_time,
    unanswered_calls,
)
from opsagent_traces.model import Trace
from opsagent_traces.visits import Visit, visits_in

_MAX_BASELINE_TRACES, _MAX_WINDOW_TRACES, _MAX_FOCUS_TRACES = 100, 250, 150
_FOCUS_SECONDS = 300
_MAX_HOLE_SECONDS = 300  # between sampled traces; trouble must span several to be found

# A service fell silent if, going by its earlier share, it is missing from this many later traces.
_MIN_MISSED_TRACES, _MIN_SILENT_SECONDS = 10, 300


@dataclass(frozen=True, slots=True)
class Sampler:
    """Reads a bounded number of traces, chosen by time alone so that rates stay unbiased."""

    feeds: Sequence[Feed[Trace]]
    scope: Scope
    context: Context

    @property
    def source(self) -> str:
        return " and ".join(feed.name for feed in self.feeds)

    def sample(self, services: tuple[str, ...] = ()) -> list[Trace]:
        """Sample the window, the baseline and the focus. Return nothing if the window is empty."""
        scope = self.scope
        if not (traces := self.read(Wanted(scope.window, services, _MAX_WINDOW_TRACES))):
            return []
        extra_reads = {}
        if scope.baseline_start < scope.start:
            baseline = Span(scope.baseline_start, scope.start)
            extra_reads["before the window"] = Wanted(baseline, services, _MAX_BASELINE_TRACES)
        # Trouble that goes on must not fall into a hole of the sample.
        focus = scope.focus or (scope.end if _longest_hole(traces, scope) else None)
        if focus and _is_partial(traces):
            near = Span(focus - _FOCUS_SECONDS, focus + _FOCUS_SECONDS)
            if 0 < (near := near.within(scope.window)).seconds < scope.window.seconds:
                extra_reads["near the time asked about"] = Wanted(near, services, _MAX_FOCUS_TRACES)
        for when, wanted in extra_reads.items():
            read = partial(self.read, wanted)
            traces += attempt(f"read the traces {when}", read, self.context) or []
        return _deduplicate(traces)

    def read(self, wanted: Wanted, context: Context | None = None) -> list[Trace]:
        """Read from every feed. Raise only if all of them fail."""
        context, errors = context or self.context, []
        traces: list[Trace] = []
        for feed in self.feeds:
            try:
                traces += feed.read(wanted, context)
            except SourceError as error:
                errors.append(error)
        if errors and len(errors) == len(self.feeds):
            raise errors[0]
        for failure in errors:
            context.note_gap(f"Could not read some of the traces: {failure}", partial=True)
        return _deduplicate(traces)


def _is_partial(sample: Sized) -> bool:
    """Return whether there may be more. A sample that is far from full holds all that there is."""
    return len(sample) > _MAX_WINDOW_TRACES / 2


def _longest_hole(traces: Sequence[Trace], scope: Scope) -> float:
    """Return the longest time with no sampled trace, or 0 if most of the window is well sampled."""
    times = [trace.time for trace in traces if trace.time >= scope.start]
    edges = pairwise([scope.start, *times, scope.end])
    holes = [end - start for start, end in edges if end - start > _MAX_HOLE_SECONDS]
    is_thin = _is_partial(times) and sum(holes) > scope.window.seconds / 2
    return max(holes) if is_thin else 0


def _deduplicate(traces: list[Trace]) -> list[Trace]:
    """Keep the copy of each trace that has the most spans, and sort by time."""
    fullest = {trace.id: trace for trace in sorted(traces, key=lambda trace: len(trace.spans))}
    return sorted((trace for trace in fullest.values() if trace.spans), key=attrgetter("time"))


def sweep(sampler: Sampler, traces: list[Trace], vital_signs: bool) -> Finding:
    """Judge every service in a sample. `vital_signs` adds latency and error rates.

    Metrics measure those two better, so they are wanted only when there are no metrics.
    """
    if not traces:
        gap = Gap(text=f"There are no traces in the window in {sampler.source}.")
        return Finding(gaps=(gap,), has_data=False)
    facts, visits = fact_builder(traces, sampler), visits_in(traces)
    by_service = defaultdict(list)
    for visit in visits:
        by_service[visit.service].append(visit)
    evidence = [*network_time(visits, facts), *unanswered_calls(visits, facts)]
    for service, served in sorted(by_service.items()):
        sampler.context.deadline.check()
        evidence += service_facts(service, served, facts, vital_signs)
    evidence.sort(key=lambda fact: (-fact.strength, fact.service))
    gaps = list(_sample_gaps(traces, sampler.scope, bool(evidence)))
    if vital_signs and (hole := _longest_hole(traces, sampler.scope)):
        text = f"The sampled traces are up to {duration(hole)} apart, so they can miss brief "
        text += "trouble. Ask about a shorter window, or add metrics."
        gaps.append(Gap(text=text, blind=True))
    if silent := [name for name in sorted(by_service) if _fell_silent(by_service[name], traces)]:
        evidence = [fact for fact in evidence if fact.abnormal or fact.service not in silent]
        clock = sampler.scope.clock
        since = [f"{name} after {clock(by_service[name][-1].trace.time)}" for name in silent]
        gaps.append(Gap(text=f"The sampled traces have no spans of {listed(since)}."))
    return Finding(evidence=tuple(evidence), calls=_calls(visits), gaps=tuple(gaps))


def fact_builder(traces: Sequence[Trace], sampler: Sampler) -> FactBuilder:
    """Make a builder that labels each service with its namespace, if it has only one."""
    seen = defaultdict(set)
    for trace in traces:
        for service, namespace in trace.namespaces.items():
            seen[service].add(namespace)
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
        yield from latency(service, visits, facts)
    if vital_signs and not failing:
        yield from error_rate(service, visits, facts)


def _fell_silent(visits: Sequence[Visit], traces: Sequence[Trace]) -> bool:
    """Return whether a service's spans stopped. Its earlier ones then do not prove it healthy."""
    last = visits[-1].trace.time
    later = sum(trace.time > last for trace in traces)
    share = len({visit.trace.id for visit in visits}) / (len(traces) - later)
    return later * share >= _MIN_MISSED_TRACES and traces[-1].time - last >= _MIN_SILENT_SECONDS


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
