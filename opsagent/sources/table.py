"""Metrics that are already rates or gauges, as exports and the demo hold them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opsagent.domain.events import Context
from opsagent.domain.signals import Floats, Series, Signal
from opsagent.sources.metric_names import Meaning, meaning_of, subtype_of_unknown, unit_in
from opsagent.util.units import Span, Unit, counted, listed

# More samples than this add time and no insight.
MAX_POINTS = 720
# A pool that is half empty keeps nobody waiting, and a small one doubles its use by chance.
_HARMLESS = {(Signal.CONNECTION_POOL, Unit.RATIO): 0.5}
_HOW_TO_NAME = "Name each, or its file, like latency_ms."


class Column(NamedTuple):
    service: str
    metric: str
    times: Floats
    values: Floats
    meaning: Meaning | None = None  # where more is known than the metric's name says
    smear: int = 1
    unusable: bool = False  # its name has a meaning that its values lack, as with a lone _sum
    labels: Mapping[str, str] = {}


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
        series, unread = [], set()
        with context.querying(self.name, "all metrics") as size:
            size["series"] = 0
            for column in self.columns(span):
                size["series"] += 1
                meaning = column.meaning or meaning_of(column.metric)
                if meaning and not column.unusable:
                    series.append(self._series(column, meaning))
                else:
                    unread.add(column.metric)
        if unread and like is None:
            context.note_gap(f"{unread_metrics_gap(unread)} {_HOW_TO_NAME}")
        return series

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return [
            self._series(column, _unknown(column.metric))
            for column in self.columns(span)
            if column.unusable or not (column.meaning or meaning_of(column.metric))
            if column.service in services or not services
        ]

    def samples(self, span: Span, context: Context) -> list[Series]:
        """Unlike an overview's, none are averaged, so a peak is the real one."""
        with context.querying(self.name, "all metrics"):
            return [
                self._series(column, meaning, thin=False)
                for column in self.columns(span)
                if (meaning := column.meaning or meaning_of(column.metric)) and not column.unusable
            ]

    def _series(self, column: Column, meaning: Meaning, thin: bool = True) -> Series:
        times, values = column.times, column.values
        if thin:
            times, values = _thinned(times, values)
        quoted = (json.dumps(text, ensure_ascii=False) for text in (column.service, column.metric))
        return Series(
            column.service,
            meaning.signal,
            meaning.measure,
            meaning.unit,
            times,
            meaning.convert(values),
            "{}: service={} metric={}".format(self.name, *quoted),
            smear=column.smear,
            above=_HARMLESS.get((meaning.signal, meaning.unit), 0.0),
            subtype=meaning.subtype,
            quantile=meaning.quantile,
            labels=column.labels,
        )


def _unknown(metric: str) -> Meaning:
    return Meaning(Signal.OTHER, metric, unit_in(metric), subtype=subtype_of_unknown(metric))


def unread_metrics_gap(names: set[str]) -> str:
    return (
        f"{counted(len(names), 'metric')} of unknown meaning can only be checked for sudden "
        f"changes: {listed(sorted(names))}."
    )


def _thinned(times: Floats, values: Floats) -> tuple[Floats, Floats]:
    size = -(-len(times) // MAX_POINTS)
    if size == 1:
        return times, values
    starts = np.arange(0, len(times), size)
    return times[starts], np.add.reduceat(values, starts) / np.diff(starts, append=len(times))
