"""Digs into one service's traces: the breakdown by attribute, and the tools for a model."""

import json
from collections import Counter
from collections.abc import Callable

from pydantic import BaseModel, Field

from opsagent.plugin import (
    Evidence,
    Lead,
    OfService,
    Signal,
    Tool,
    ToolRefusedError,
    ToolResult,
    Trouble,
    Unit,
    Wanted,
    counted,
    looked_up,
    one_line,
    quantity,
    sampled_breakdown,
)
from opsagent_traces.evidence import (
    TraceMeasure,
    judge_durations,
    visit_readings,
)
from opsagent_traces.model import Trace
from opsagent_traces.sampling import Sampler
from opsagent_traces.sweep import fact_builder, service_facts
from opsagent_traces.visits import Visit, visits_in

_MAX_SEARCHED_TRACES, _MAX_LISTED_TRACES = 40, 5
_MAX_LISTED_VISITS, _MAX_OPERATIONS = 10, 6
_MIN_BASELINE_VISITS = 10
_SLOW_FACTOR = 1.5  # times what nearly all requests took before


class _FindTracesArguments(OfService):
    failed: bool = Field(default=False, description="only requests that failed in this service")
    slower_than: float = Field(default=0, ge=0, le=86_400, description="in seconds")


class _BreakDownArguments(BaseModel):
    trace_id: str = Field(pattern=r"^[\w-]{1,64}$")


class TraceTools:
    def __init__(self, sampler: Sampler, lead: Lead) -> None:
        self._sampler, self._lead = sampler, lead
        self._traces_by_id: dict[str, Trace] = {}

    def all(self) -> list[Tool]:
        compare = "Measure one service, operation by operation, on a sample of its own traces."
        return [
            Tool("compare_operations", compare, OfService, self._compare),
            Tool(
                "find_traces",
                "A service's slowest or failed requests, and where the first one's time went.",
                _FindTracesArguments,
                self._find,
            ),
            Tool(
                "break_down_trace",
                "Where one trace's time went.",
                _BreakDownArguments,
                self._break_down,
            ),
            Tool(
                "break_down_spans",
                "Which value of a span attribute holds a service's harm.",
                OfService,
                self._break_down_spans,
            ),
        ]

    def breakdown(self, service: str, traces: list[Trace]) -> list[Evidence]:
        """Find the attribute's values that hold the failed requests, or else the slow ones."""
        trouble = Trouble.of(self._lead, service)
        visits = self._visits_to(service, traces)
        before = [visit for visit in visits if visit.trace.time < trouble.before.end]
        during = [v for v in visits if trouble.during.start <= v.trace.time <= trouble.during.end]
        if len(before) < _MIN_BASELINE_VISITS:
            return []
        slow = _SLOW_FACTOR * sorted(visit.seconds for visit in before)[len(before) * 19 // 20]
        tests: dict[str, Callable[[Visit], bool]] = {
            "failed requests": lambda visit: bool(visit.failed),
            "slow requests": lambda visit: visit.seconds > slow,
        }
        for harm, is_harmed in tests.items():
            earlier, later = ([(_fields(v), is_harmed(v)) for v in vs] for vs in (before, during))
            if facts := sampled_breakdown(trouble, earlier, later, harm, self._query(service)):
                return facts
        return []

    def _break_down_spans(self, arguments: OfService) -> ToolResult:
        service = self._lead.service(arguments.service)
        facts = self.breakdown(service, self._sampler.sample((service,)))
        text = "no value of a span attribute holds its failed or slow requests in a sample"
        return ToolResult(facts or [self._found(service, text)])

    def _query(self, service: str) -> str:
        return f"{self._sampler.source}: service={json.dumps(service, ensure_ascii=False)}"

    def _found(self, service: str, statement: str, trace: Trace | None = None) -> Evidence:
        fact = looked_up(
            service, "traces", statement, (trace and trace.query) or self._query(service)
        )
        return fact.model_copy(update={"trace_ids": (trace.id,)}) if trace else fact

    def _compare(self, arguments: OfService) -> ToolResult:
        service = self._lead.service(arguments.service)
        traces = self._sampler.sample((service,))
        if not (visits := self._visits_to(service, traces)):
            return ToolResult([self._found(service, "no trace in the window passes through it")])
        facts, service = fact_builder(traces, self._sampler), visits[0].service
        evidence = [fact for fact in service_facts(service, visits, facts, False) if fact.abnormal]
        times = visit_readings(visits, lambda visit: visit.own_seconds)
        for operation in times.parts[:_MAX_OPERATIONS]:
            subject = TraceMeasure(service, Signal.OWN_TIME, f"own time in {operation}")
            evidence += judge_durations(subject, times.only({operation}), facts, name_parts=False)
        evidence.sort(key=lambda fact: -fact.strength)
        size = self._found(service, f"the sample has {counted(len(visits), 'request')} to it")
        return ToolResult([size, *evidence])

    def _find(self, arguments: _FindTracesArguments) -> ToolResult:
        """List traces. They were picked for being bad, so they show no rate and are not ranked."""
        service, scope = self._lead.service(arguments.service), self._lead.scope
        options = {"failed": "true"} if arguments.failed else {}
        if arguments.slower_than:
            options["slower_than"] = str(arguments.slower_than)
        traces = self._sampler.read(Wanted(scope.window, (service,), _MAX_SEARCHED_TRACES, options))
        self._traces_by_id |= {trace.id: trace for trace in traces}
        visits = self._visits_to(service, traces)
        visits = [visit for visit in visits if visit.failed or not arguments.failed]
        visits = [visit for visit in visits if visit.seconds >= arguments.slower_than]
        visits.sort(key=lambda visit: -visit.seconds)
        facts = [
            self._found(
                service,
                f"in trace {visit.trace.id} at {scope.clock(visit.trace.time)}, "
                + _describe_visit(visit),
                visit.trace,
            )
            for visit in visits[:_MAX_LISTED_TRACES]
        ]
        if not visits:
            return ToolResult([self._found(service, "no such trace was found in the window")])
        # A task usually has one round of calls, so it could not open a trace by its id afterwards.
        opened = self._requests_in(visits[0].trace)
        return ToolResult([*facts, *(fact for fact in opened if fact.service != service)])

    def _break_down(self, arguments: _BreakDownArguments) -> ToolResult:
        wanted = Wanted(self._lead.scope.with_baseline, limit=1, options={"id": arguments.trace_id})
        known = self._traces_by_id.get(arguments.trace_id)
        if not (traces := [known] if known else self._sampler.read(wanted)):
            raise ToolRefusedError("There is no such trace.", "Take an id from find_traces.")
        return ToolResult(self._requests_in(traces[0]))

    def _requests_in(self, trace: Trace) -> list[Evidence]:
        visits = sorted(visits_in([trace]), key=lambda visit: -visit.seconds)
        opening = f"in trace {trace.id}, of {counted(len(visits), 'request')},"
        return [
            self._found(visit.service, f"{opening} {_describe_visit(visit)}", trace)
            for visit in visits[:_MAX_LISTED_VISITS]
        ]

    def _visits_to(self, service: str, traces: list[Trace]) -> list[Visit]:
        """Return the service's visits. The spans may spell its name differently from the run."""
        names = sorted({span.service for trace in traces for span in trace.spans})
        if service not in names:
            resolve = self._lead.names.resolve
            service = next((name for name in names if service in resolve(name)), "")
        return [visit for visit in visits_in(traces) if visit.service == service]


def _fields(visit: Visit) -> dict[str, str]:
    return {**visit.trace.attributes.get(visit.service, {}), "operation": visit.operation}


def _describe_visit(visit: Visit) -> str:
    parts = [f"{visit.service} {one_line(visit.operation, 80)} took {_duration(visit.seconds)}"]
    if visit.own_seconds is not None:
        parts.append(f"own time {_duration(visit.own_seconds)}")
    if hops := [(hop.network_seconds, hop.callee) for hop in visit.hops if hop.network_seconds]:
        parts.append(f"network to {max(hops)[1]} {_duration(max(hops)[0])}")
    calls = [(call.peer or call.operation, call.seconds) for call in visit.peer_calls]
    for peer, count in Counter(name for name, _ in calls).most_common(2):
        seconds = sum(took for name, took in calls if name == peer)
        parts.append(f"{counted(count, 'call')} to {one_line(peer, 60)} {_duration(seconds)}")
    if visit.failed:
        parts.append("the failure began here" if visit.began_failing else "failed with its callee")
    return ", ".join(parts)


def _duration(seconds: float) -> str:
    return quantity(seconds, Unit.SECONDS)
