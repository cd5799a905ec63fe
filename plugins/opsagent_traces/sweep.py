"""The sweep and the tools of trace-agent."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel, Field

from opsagent.plugin import (
    Call,
    Context,
    Evidence,
    Feed,
    Finding,
    Gap,
    Lead,
    OfService,
    Scope,
    Signal,
    SourceError,
    Span,
    Tool,
    ToolRefusedError,
    ToolResult,
    Unit,
    Wanted,
    attempt,
    counted,
    listed,
    one_line,
    quantity,
)
from opsagent_traces.evidence import (
    Facts,
    Measured,
    changed_calls,
    error_rate,
    first_failures,
    judged,
    latency,
    network,
    own_time,
    peer_time,
    unanswered_calls,
)
from opsagent_traces.model import Trace
from opsagent_traces.shifts import Readings, TraceReading
from opsagent_traces.visits import Visit, visits_in

_IN_BASELINE, _IN_WINDOW, _AROUND_FOCUS = 100, 250, 150
_FOCUS_SECONDS = 300

# A service fell silent where, at its earlier share of the traces, this many would have shown it.
_MISSED_TRACES, _SILENT_SECONDS = 10, 300

_SEARCHED, _MAX_TRACES, _MAX_VISITS, _MAX_OPERATIONS = 40, 5, 12, 6


@dataclass(frozen=True, slots=True)
class Sampler:
    feeds: Sequence[Feed[Trace]]
    scope: Scope
    context: Context

    @property
    def source(self) -> str:
        return " and ".join(feed.name for feed in self.feeds)

    def sample(self, services: tuple[str, ...] = ()) -> list[Trace]:
        """Empty where the window has none."""
        scope = self.scope
        if not (traces := self.read(Wanted(scope.window, services, _IN_WINDOW))):
            return []
        more = {}
        if scope.baseline_start < scope.start:
            baseline = Span(scope.baseline_start, scope.start)
            more["before the window"] = Wanted(baseline, services, _IN_BASELINE)
        # A sample that is far from full already holds all that there is.
        if scope.focus and len(traces) > _IN_WINDOW / 2:
            near = Span(scope.focus - _FOCUS_SECONDS, scope.focus + _FOCUS_SECONDS)
            if 0 < (near := near.within(scope.window)).seconds < scope.window.seconds:
                more["near the time asked about"] = Wanted(near, services, _AROUND_FOCUS)
        for when, wanted in more.items():
            read = partial(self.read, wanted)
            traces += attempt(f"read the traces {when}", read, self.context) or []
        return _distinct(traces)

    def read(self, wanted: Wanted, context: Context | None = None) -> list[Trace]:
        """Fails only where every feed does."""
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
        return _distinct(traces)


def _distinct(traces: list[Trace]) -> list[Trace]:
    """Of two copies, the one with more spans."""
    fullest = {trace.id: trace for trace in sorted(traces, key=lambda one: len(one.spans))}
    return sorted((one for one in fullest.values() if one.spans), key=lambda one: one.time)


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


class TraceSearchArguments(OfService):
    failed: bool = Field(default=False, description="only requests that failed in this service")
    slower_than: float = Field(default=0, ge=0, le=86_400, description="in seconds")


class OfTrace(BaseModel):
    trace_id: str = Field(pattern=r"^[\w-]{1,64}$")


class TraceTools:
    def __init__(self, sampler: Sampler, lead: Lead) -> None:
        self._sampler, self._lead = sampler, lead
        self._found: dict[str, Trace] = {}

    def all(self) -> list[Tool]:
        compare = "Measure one service, operation by operation, on a sample of its own traces."
        return [
            Tool("compare_operations", compare, OfService, self._compare),
            Tool(
                "find_traces",
                "A service's slowest or failed requests.",
                TraceSearchArguments,
                self._find,
            ),
            Tool("break_down_trace", "Where one trace's time went.", OfTrace, self._break_down),
        ]

    def _compare(self, asked: OfService) -> ToolResult:
        service = self._lead.service(asked.service)
        traces = self._sampler.sample((service,))
        if not (visits := self._visits_to(service, traces)):
            return ToolResult(remarks=["No trace in the window passes through it."])
        facts, service = facts_about(traces, self._sampler), visits[0].service
        evidence = [fact for fact in of_service(service, visits, facts, False) if fact.abnormal]
        own = Readings.of(
            TraceReading(v.trace, v.own, v.operation) for v in visits if v.own is not None
        )
        for operation in own.parts[:_MAX_OPERATIONS]:
            subject = Measured(service, Signal.OWN_TIME, f"own time in {operation}")
            evidence += judged(subject, own.only({operation}), facts, name_parts=False)
        evidence.sort(key=lambda fact: -fact.strength)
        return ToolResult(evidence, [f"From {counted(len(visits), 'request')}."])

    def _find(self, asked: TraceSearchArguments) -> ToolResult:
        """Remarks alone: traces that were picked for being bad show no rate."""
        service, scope = self._lead.service(asked.service), self._lead.scope
        options = {"failed": "true"} if asked.failed else {}
        if asked.slower_than:
            options["slower_than"] = str(asked.slower_than)
        traces = self._sampler.read(Wanted(scope.window, (service,), _SEARCHED, options))
        self._found |= {trace.id: trace for trace in traces}
        visits = [one for one in self._visits_to(service, traces) if one.failed or not asked.failed]
        visits = [one for one in visits if one.seconds >= asked.slower_than]
        visits.sort(key=lambda visit: -visit.seconds)
        return ToolResult(
            remarks=[
                f"{visit.trace.id} at {scope.clock(visit.trace.time)}: {_described(visit)}"
                for visit in visits[:_MAX_TRACES]
            ]
        )

    def _break_down(self, asked: OfTrace) -> ToolResult:
        wanted = Wanted(self._lead.scope.with_baseline, limit=1, options={"id": asked.trace_id})
        known = self._found.get(asked.trace_id)
        if not (traces := [known] if known else self._sampler.read(wanted)):
            raise ToolRefusedError("There is no such trace.", "Take an id from find_traces.")
        visits = sorted(visits_in(traces[:1]), key=lambda visit: -visit.seconds)
        heading = f"{counted(len(visits), 'request')}, the longest first:"
        return ToolResult(remarks=[heading, *map(_described, visits[:_MAX_VISITS])])

    def _visits_to(self, service: str, traces: list[Trace]) -> list[Visit]:
        """Spans may spell its name another way than the run does."""
        names = sorted({span.service for trace in traces for span in trace.spans})
        if service not in names:
            service = next((one for one in names if service in self._lead.names.resolve(one)), "")
        return [visit for visit in visits_in(traces) if visit.service == service]


def _described(visit: Visit) -> str:
    parts = [f"{visit.service} {one_line(visit.operation, 80)} took {_time(visit.seconds)}"]
    if visit.own is not None:
        parts.append(f"own time {_time(visit.own)}")
    if gaps := [(hop.gap, hop.callee) for hop in visit.hops if hop.gap]:
        parts.append(f"network to {max(gaps)[1]} {_time(max(gaps)[0])}")
    for peer, count in Counter(c.peer or c.operation for c in visit.peer_calls).most_common(2):
        seconds = sum(c.seconds for c in visit.peer_calls if (c.peer or c.operation) == peer)
        parts.append(f"{counted(count, 'call')} to {one_line(peer, 60)} {_time(seconds)}")
    if visit.failed:
        parts.append("the failure began here" if visit.began_failing else "failed with its callee")
    return ", ".join(parts)


def _time(seconds: float) -> str:
    return quantity(seconds, Unit.SECONDS)
