"""The tools that metric-agent offers to its model."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
from pydantic import BaseModel, Field

from opsagent.agents.base import Host, Lead, OfService, Tool, ToolResult
from opsagent.agents.digging import BreakdownArguments, Trouble, looked_up
from opsagent.agents.evidence import shift_fact
from opsagent.agents.metrics.asked import NamedMetrics
from opsagent.agents.metrics.breakdown import breakdown_facts, parts_by_label
from opsagent.analysis.asked_figure import metrics_for_words
from opsagent.analysis.changepoint import find_shift, steady_levels
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import VITAL_SIGNS, Series, Signal, median
from opsagent.errors import ToolRefusedError
from opsagent.sources.protocols import MetricSource
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, counted, duration, listed, quantity

_MAX_SHOWN_SERIES, _MAX_LISTED_NAMES, _MAX_MEASURED_NAMES = 5, 40, 3
_NO_SERVICE = "all"
_MAX_JUDGED_SERIES = 200
_MODEL_QUERY_LABEL = "Model-written query, not ranked"


class _ListingArguments(BaseModel):
    contains: str = Field(default="", max_length=100, description="part of the name")


class _PromqlArguments(BaseModel):
    promql: str


class MetricArguments(BaseModel):
    metric: str = Field(max_length=200, description="its exact name, or words such as 'orders'")
    service: str = ""


class CompareArguments(OfService):
    label: str = Field(default="", max_length=100, description="such as version")
    hours_earlier: float = Field(default=24, gt=0, le=14 * 24, description="used with no label")


class MetricTools:
    def __init__(self, host: Host, lead: Lead, unread: Collection[str]) -> None:
        self._optional_source, self._promql, self._lead = host.metrics, host.promql, lead
        self._unread = unread

    def all(self) -> list[Tool]:
        overview = "A service's signals, if you lack its whole overview."
        listing = "The names of metrics. It also measures the first three that match."
        measure = "Whether any metric changed, such as orders."
        split = "Which value of a label (tenant, route, version) holds a service's harm."
        compare = "A service's signals against an earlier time, or for each value of a label."
        tools = [
            Tool("get_service_overview", overview, OfService, self._overview),
            Tool("list_metrics", listing, _ListingArguments, self._list_metrics),
            Tool("measure_metric", measure, MetricArguments, self._measure),
            Tool("break_down_metrics", split, BreakdownArguments, self._break_down),
            Tool("compare", compare, CompareArguments, self._compare),
            Tool("get_neighbours", "How its callers and callees are.", OfService, self._neighbours),
        ]
        if self._promql or not self._optional_source:  # with no source, they are only being listed
            description = "Run aggregated PromQL over the window and its baseline."
            tools.append(Tool("query_metric", description, _PromqlArguments, self._query))
        return tools

    @property
    def _source(self) -> MetricSource:
        assert self._optional_source, "with no source, the tools are only listed"
        return self._optional_source

    def _found(self, service: str, statement: str, what: str) -> Evidence:
        return looked_up(service, "metrics", statement, f"{self._source.name}: {what}")

    def _measured(self, service: str) -> str:
        """Refuse a service that the sweep left unread, which would seem to have no metrics."""
        if service in self._unread:
            raise ToolRefusedError(
                "The fleet is large, so the metrics of that service were not read.",
                "Use measure_metric or query_metric.",
            )
        return service

    def _overview(self, arguments: OfService) -> ToolResult:
        service = self._measured(self._lead.service(arguments.service))
        facts = [fact for fact in self._lead.swept if fact.service == service]
        return ToolResult(facts or [self._found(service, "it has no metrics", "all metrics")])

    def _list_metrics(self, arguments: _ListingArguments) -> ToolResult:
        names = self._source.metric_names(self._lead.scope.with_baseline, self._lead.context)
        matching = sorted(name for name in names if arguments.contains.lower() in name.lower())
        part = self._lead.context.mask(one_line(arguments.contains))
        text = counted(len(matching), "metric") + (f' with "{part}"' if part else "")
        text += f": {listed(matching, _MAX_LISTED_NAMES)}" if matching else ""
        # A task has one round, so there is no later call in which to use a name.
        reader = NamedMetrics(self._source, self._lead.scope, self._lead.context)
        few = matching[:_MAX_MEASURED_NAMES] if part else []
        measured = [fact for name in few for fact in reader.facts(name, [])]
        return ToolResult([self._found(_NO_SERVICE, text, "metric names"), *measured])

    def _measure(self, arguments: MetricArguments) -> ToolResult:
        lead, wanted = self._lead, arguments.metric.strip()
        services = [lead.service(arguments.service)] if arguments.service else []
        stored = self._source.metric_names(lead.scope.with_baseline, lead.context)
        names = [wanted] if wanted in stored else metrics_for_words(wanted, stored)
        reader = NamedMetrics(self._source, lead.scope, lead.context)
        facts = [fact for name in names for fact in reader.facts(name, services)]
        nearest = listed(get_close_matches(wanted, stored, 3, 0.5))
        text = f'no metric of "{lead.context.mask(one_line(wanted))}" has data in the window'
        text += f"; the nearest names are {nearest}" if nearest and not names else ""
        return ToolResult(facts or [self._found(_NO_SERVICE, text, "metric names")])

    def _break_down(self, arguments: BreakdownArguments) -> ToolResult:
        trouble = Trouble.of(self._lead, self._lead.service(arguments.service), arguments.of)
        parts = self._parts(trouble)
        labels = listed(sorted({label for series in parts for label in series.labels}), 10)
        since = self._lead.scope.clock(trouble.during.start)
        text = f"no value of {labels} holds a change in its {trouble.signal} from {since}"
        text = text if labels else f"its metrics of {trouble.signal} have no label to split by"
        nothing = self._found(trouble.service, text, f"{trouble.signal} by each label")
        return ToolResult(breakdown_facts(parts, trouble) or [nothing])

    def _parts(self, trouble: Trouble) -> list[Series]:
        service = self._measured(trouble.service)
        return self._source.parts(service, trouble.signal, trouble.span, self._lead.context)

    def _compare(self, arguments: CompareArguments) -> ToolResult:
        service = self._lead.service(arguments.service)
        if arguments.label:
            facts = list(self._by_value(service, arguments.label))
            text = (
                f'its metrics have no label "{self._lead.context.mask(one_line(arguments.label))}"'
            )
        else:
            facts = list(self._against_earlier(service, arguments.hours_earlier * HOUR))
            text = f"it has no metrics {duration(arguments.hours_earlier * HOUR)} earlier"
        return ToolResult(facts or [self._found(service, text, "all metrics")])

    def _by_value(self, service: str, label: str) -> Iterator[Evidence]:
        """Yield each signal during the trouble for the busiest values of a label, side by side."""
        for signal in (Signal.ERRORS, Signal.LATENCY, Signal.TRAFFIC):
            trouble = Trouble.of(self._lead, service, signal)
            if parts := parts_by_label(self._parts(trouble), trouble).get(label):
                live = [(value, part) for value, part in parts.items() if part.during.weight]
                live.sort(key=lambda pair: -pair[1].during.amount)
                series, shown = next(iter(parts.values())).series, live[:_MAX_SHOWN_SERIES]
                levels = [f"{quantity(p.during.value, series.unit)} for {v}" for v, p in shown]
                since = self._lead.scope.clock(trouble.during.start)
                text = f"from {since}, {series.measure} by {label} was {listed(levels, 9)}"
                query = " or ".join(dict.fromkeys(part.series.query for _, part in shown))
                yield looked_up(service, series.measure, text, query or series.query)

    def _against_earlier(self, service: str, seconds: float) -> Iterator[Evidence]:
        scope, context = self._lead.scope, self._lead.context
        now = [
            s for s in self._source.overview(scope.with_baseline, context) if s.service == service
        ]
        span = Trouble.of(self._lead, service).during
        earlier = self._source.overview(span.shifted(-seconds), context, now) if now else []
        then = {series.identity: series for series in earlier}
        for series in now:
            values = series.values[(series.times >= span.start) & (series.times <= span.end)]
            if len(values) and (other := then.get(series.identity)):
                levels = median(other.values), median(values)
                was, level = (quantity(each, series.unit) for each in levels)
                text = f"{series.measure} was {level} from {scope.clock(span.start)}, "
                text += f"against {was} ({duration(seconds)} earlier)"
                fact = looked_up(service, series.measure, text, series.query)
                figures = {"before": levels[0], "during": levels[1], "unit": series.unit}
                yield fact.model_copy(update=figures)

    def _neighbours(self, arguments: OfService) -> ToolResult:
        service, graph = self._lead.service(arguments.service), CallGraph(self._lead.calls)
        callers, callees = sorted(graph.callers(service)), sorted(graph.callees(service))
        text = f"it is called by {listed(callers, 10) or 'no known service'}"
        text += f", and calls {listed(callees, 10) or 'no known service'}"
        if not (callers or callees):
            text = (
                "its callers and callees are unknown: no metric, trace or `calls` setting has them"
            )
        near = [fact for fact in self._lead.swept if fact.service in (*callers, *callees)]
        facts = [fact for fact in near if fact.moved or fact.signal in VITAL_SIGNS]
        facts.sort(key=lambda fact: (not fact.abnormal, -fact.strength * fact.abnormal))
        return ToolResult([looked_up(service, "calls", text, "the call graph"), *facts])

    def _query(self, arguments: _PromqlArguments) -> ToolResult:
        assert self._promql
        scope = self._lead.scope
        results = self._promql.evaluate(arguments.promql, scope.with_baseline, self._lead.context)
        facts = []
        for series in results[:_MAX_JUDGED_SERIES]:
            # The unit is unknown, so the smallest change that matters is relative to the values.
            floor = float(np.abs(series.values).max()) / 100 or 1.0
            if not (shift := find_shift(series, scope.window, floor)):
                continue
            labels = one_line(", ".join(f"{k}={v}" for k, v in series.labels.items()), 120)
            named = replace(series, measure=f"{_MODEL_QUERY_LABEL}: {{{labels}}}")
            fact = shift_fact(
                named,
                shift if shift.abnormal else steady_levels(series, scope.window, floor),
                scope,
            )
            facts.append(fact.model_copy(update={"model_written": True, "measure": "value"}))
        facts.sort(key=lambda fact: -fact.strength)
        if len(results) == len(facts[:_MAX_SHOWN_SERIES]) and facts:
            return ToolResult(facts)
        text, query = (
            f"the query gave {len(results)} series",
            self._lead.context.mask(arguments.promql),
        )
        count = looked_up(_NO_SERVICE, "series", text, query)
        return ToolResult(
            [*facts[:_MAX_SHOWN_SERIES], count.model_copy(update={"model_written": True})]
        )
