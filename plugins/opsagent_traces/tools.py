"""trace-agent's tools."""

from collections import Counter

from pydantic import BaseModel, Field

from opsagent.plugin import (
    Lead,
    OfService,
    Signal,
    Tool,
    ToolRefusedError,
    ToolResult,
    Unit,
    Wanted,
    counted,
    one_line,
    quantity,
)
from opsagent_traces.facts import Measured
from opsagent_traces.overview import facts_about, of_service
from opsagent_traces.readings import Readings, TraceReading
from opsagent_traces.sampling import Sampler
from opsagent_traces.timing import judged
from opsagent_traces.trace import Trace
from opsagent_traces.visits import Visit, visits_in

_SEARCHED, _MAX_TRACES, _MAX_VISITS, _MAX_OPERATIONS = 40, 5, 12, 6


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
