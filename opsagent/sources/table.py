"""Metrics that are already rates or gauges, as exports and the demo hold them."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opsagent.domain.context import Context
from opsagent.domain.series import Floats, Series
from opsagent.domain.time import Span
from opsagent.domain.units import counted, listed
from opsagent.sources.metric_names import meaning_of

# More samples than this add time and no insight.
MOST_POINTS = 720


class Column(NamedTuple):
    service: str
    metric: str
    times: Floats
    values: Floats


@dataclass(frozen=True)
class TableMetrics:
    name: str
    columns: Callable[[Span], Iterable[Column]]  # each cut to the span, and not empty
    known_services: Callable[[Span], set[str]]

    def services(self, span: Span, context: Context) -> set[str]:
        return self.known_services(span)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        return {column.metric for column in self.columns(span)}

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        return []  # a table holds each service as a whole

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        with context.querying(self.name, "all metrics") as size:
            columns = list(self.columns(span))
            size["series"] = len(columns)
        series, unread = [], set()
        for service, metric, times, values in columns:
            if not (meaning := meaning_of(metric)):
                unread.add(metric)
                continue
            times, values = _thinned(times, values)
            quoted = (json.dumps(text, ensure_ascii=False) for text in (service, metric))
            query = "{}: service={} metric={}".format(self.name, *quoted)
            values = meaning.convert(values)
            series.append(
                Series(service, meaning.signal, meaning.measure, meaning.unit, times, values, query)
            )
        if unread and like is None:
            context.note_gap(unread_metrics_gap(unread))
        return series


def unread_metrics_gap(names: set[str]) -> str:
    return (
        f"Left out {counted(len(names), 'metric')} with no known signal in the name: "
        f"{listed(sorted(names))}."
    )


def _thinned(times: Floats, values: Floats) -> tuple[Floats, Floats]:
    size = -(-len(times) // MOST_POINTS)
    if size == 1:
        return times, values
    starts = np.arange(0, len(times), size)
    return times[starts], np.add.reduceat(values, starts) / np.diff(starts, append=len(times))
