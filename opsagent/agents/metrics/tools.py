"""metric-agent's tools."""

from dataclasses import replace

import numpy as np
from pydantic import BaseModel, Field

from opsagent.agents.base import Host, Lead, OfService, Tool, ToolResult
from opsagent.agents.evidence import shift_fact
from opsagent.analysis.changepoint import find_shift, steady
from opsagent.util.text import one_line
from opsagent.util.units import counted

MAX_SERIES = 5
_MAX_JUDGED = 200
MARK = "Model-written query, not ranked"


class MetricListing(BaseModel):
    contains: str = Field(default="", max_length=100, description="part of the name")


class Query(BaseModel):
    promql: str


class MetricTools:
    def __init__(self, host: Host, lead: Lead) -> None:
        self._source, self._promql, self._lead = host.metrics, host.promql, lead

    def all(self) -> list[Tool]:
        tools = [
            Tool("get_service_overview", "All signals of one service.", OfService, self._overview),
            Tool("list_metrics", "The names of metrics.", MetricListing, self._names),
        ]
        if self._promql or not self._source:  # with no source, they are only being listed
            about = "Run aggregated PromQL over the window and its baseline."
            tools.append(Tool("query_metric", about, Query, self._query))
        return tools

    def _overview(self, asked: OfService) -> ToolResult:
        service = self._lead.service(asked.service)  # the sweep measured every service
        return ToolResult([one for one in self._lead.swept if one.service == service])

    def _names(self, asked: MetricListing) -> ToolResult:
        assert self._source
        names = self._source.metric_names(self._lead.scope.with_baseline, self._lead.context)
        matching = sorted(name for name in names if asked.contains.lower() in name.lower())
        return ToolResult(remarks=[f"{counted(len(matching), 'name')} match:", *matching])

    def _query(self, asked: Query) -> ToolResult:
        assert self._promql
        scope = self._lead.scope
        found = self._promql.evaluate(asked.promql, scope.with_baseline, self._lead.context)
        facts = []
        for series in found[:_MAX_JUDGED]:
            # Its unit is unknown, so only its own size can say what is too small to matter.
            floor = float(np.abs(series.values).max()) / 100 or 1.0
            if not (shift := find_shift(series, scope.window, floor)):
                continue
            labels = one_line(", ".join(f"{k}={v}" for k, v in series.labels.items()), 120)
            named = replace(series, measure=f"{MARK}: {{{labels}}}")
            shown = shift_fact(
                named, shift if shift.abnormal else steady(series, scope.window, floor), scope
            )
            facts.append(shown.model_copy(update={"model_written": True, "measure": "value"}))
        facts.sort(key=lambda one: -one.strength)
        remark = f"Showing {len(facts[:MAX_SERIES])} of {len(found)} series."
        return ToolResult(facts[:MAX_SERIES], [remark])
