"""The tools that metric-agent offers to its model."""

from dataclasses import replace

import numpy as np
from pydantic import BaseModel, Field

from opsagent.agents.base import Host, Lead, OfService, Tool, ToolResult
from opsagent.agents.evidence import shift_fact
from opsagent.analysis.changepoint import find_shift, steady_levels
from opsagent.util.text import one_line
from opsagent.util.units import counted

_MAX_SHOWN_SERIES = 5
_MAX_JUDGED_SERIES = 200
_MODEL_QUERY_LABEL = "Model-written query, not ranked"


class _ListingArguments(BaseModel):
    contains: str = Field(default="", max_length=100, description="part of the name")


class _PromqlArguments(BaseModel):
    promql: str


class MetricTools:
    def __init__(self, host: Host, lead: Lead) -> None:
        self._source, self._promql, self._lead = host.metrics, host.promql, lead

    def all(self) -> list[Tool]:
        tools = [
            Tool("get_service_overview", "All signals of one service.", OfService, self._overview),
            Tool("list_metrics", "The names of metrics.", _ListingArguments, self._list_metrics),
        ]
        if self._promql or not self._source:  # with no source, they are only being listed
            description = "Run aggregated PromQL over the window and its baseline."
            tools.append(Tool("query_metric", description, _PromqlArguments, self._query))
        return tools

    def _overview(self, arguments: OfService) -> ToolResult:
        service = self._lead.service(arguments.service)  # the sweep measured every service
        return ToolResult([fact for fact in self._lead.swept if fact.service == service])

    def _list_metrics(self, arguments: _ListingArguments) -> ToolResult:
        assert self._source
        names = self._source.metric_names(self._lead.scope.with_baseline, self._lead.context)
        matching = sorted(name for name in names if arguments.contains.lower() in name.lower())
        return ToolResult(remarks=[f"{counted(len(matching), 'name')} match:", *matching])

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
        remark = f"Showing {len(facts[:_MAX_SHOWN_SERIES])} of {len(results)} series."
        return ToolResult(facts[:_MAX_SHOWN_SERIES], [remark])
