"""Metric and log sources for data in memory, as files, recordings and the demo have."""

import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opsagent.domain.answer import (
    CHART_CELLS,
    COUNTED_QUANTITIES,
    MEAN,
    Aggregation,
    Figure,
    FigureRequest,
    Quantity,
    statistic_in,
)
from opsagent.domain.events import Context
from opsagent.domain.evidence import Curve
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.signals import BACKGROUND, SYMPTOMS, Floats, Series, Signal, median
from opsagent.sources.metric_names import Meaning, meaning_of, subtype_of_unknown, unit_in
from opsagent.sources.parts import bad_parts
from opsagent.sources.protocols import FigureSource, Screened, Sources
from opsagent.util.units import Span, Unit, counted, listed

# More samples than this slow the analysis without improving it.
MAX_POINTS = 720
# Nothing waits on a half-empty pool, and a small pool's use can double by chance.
_HARMLESS_BELOW = {(Signal.CONNECTION_POOL, Unit.RATIO): 0.5}
_NAMING_ADVICE = "Name each, or its file, like latency_ms."

Tally = defaultdict[str, Counter[int]]  # lines by service and step


class Column(NamedTuple):
    """The samples of one metric of one service, already as a rate or a gauge."""

    service: str
    metric: str
    times: Floats
    values: Floats
    meaning: Meaning | None = None  # set if more is known than the metric's name says
    smear: int = 1
    unusable: bool = False  # the values are not what the name implies, as with a lone _sum
    labels: Mapping[str, str] = {}
    requests: Floats | None = None  # for a share of requests: all requests a second
    part: bool = False  # it covers only the replica or endpoint that its one label names
    is_rate: bool = False  # it was worked out from a counter


@dataclass(frozen=True)
class TableMetrics:
    name: str
    columns: Callable[[Span], Iterable[Column]]  # each cut to the span, and not empty
    known_services: Callable[[Span], set[str]]

    def services(self, span: Span, context: Context) -> set[str]:
        return self.known_services(span)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        return {column.metric for column in self._totals(span)}

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        totals: list[Series] = []
        parts: list[Series] = []
        for column in self.columns(span):
            if column.meaning and not column.unusable and column.meaning.signal not in BACKGROUND:
                (parts if column.part else totals).append(self._series(column, column.meaning))
        return bad_parts(parts, totals, window)

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        series, unread = [], set()
        with context.querying(self.name, "all metrics") as size:
            size["series"] = 0
            for column in self._totals(span):
                size["series"] += 1
                meaning = column.meaning or meaning_of(column.metric)
                if meaning and not column.unusable:
                    series.append(self._series(column, meaning))
                else:
                    unread.add(column.metric)
        if unread and like is None:
            context.note_gap(f"{unread_metrics_gap(unread)} {_NAMING_ADVICE}")
        return series

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        return Screened(self.overview(span, context))  # there is no server to spare

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return []

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return [
            self._series(column, _unknown_meaning(column.metric))
            for column in self.columns(span)
            if column.unusable or not (column.meaning or meaning_of(column.metric))
            if column.service in services or not services
        ]

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        found: dict[tuple[str, str], Series] = {}
        with context.querying(self.name, f"metrics {', '.join(names)}"):
            for column in self._totals(span):
                if column.metric in names and (column.service, column.metric) not in found:
                    found[column.service, column.metric] = self._as_it_is(column)
        return list(found.values())

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        with context.querying(self.name, f"{what} of {service} by each label"):
            columns = [c for c in self.columns(span) if c.part and c.service == service]
            wanted = [c for c in columns if what in (c.metric, c.meaning and c.meaning.signal)]
        traffic = [c for c in columns if c.meaning and c.meaning.signal is Signal.TRAFFIC]
        rates = {tuple(column.labels.items()): column for column in traffic}
        parts = []
        for column in wanted:
            if (column.metric, column.meaning) == (wanted[0].metric, wanted[0].meaning):
                rate = rates.get(tuple(column.labels.items())) if what in SYMPTOMS else None
                series = self._as_it_is(column)
                if rate and series.requests is None and series.unit is not Unit.PER_SECOND:
                    weights = np.interp(series.times, rate.times, rate.values)
                    series = replace(series, requests=weights)
                parts.append(series)
        return parts

    def _as_it_is(self, column: Column) -> Series:
        """Return a column's series, under its metric's name if its meaning is not known."""
        title = f"rate of {column.metric}" if column.is_rate else column.metric
        unit = Unit.PER_SECOND if column.is_rate else unit_in(column.metric)
        return self._series(column, column.meaning or Meaning(Signal.OTHER, title, unit))

    def samples(self, span: Span, context: Context) -> list[Series]:
        """Return the series at full resolution, unlike `overview`, so that peaks are exact."""
        with context.querying(self.name, "all metrics"):
            return [
                self._series(column, meaning, downsample=False)
                for column in self._totals(span)
                if (meaning := column.meaning or meaning_of(column.metric)) and not column.unusable
            ]

    def _totals(self, span: Span) -> Iterable[Column]:
        return (column for column in self.columns(span) if not column.part)

    def _series(self, column: Column, meaning: Meaning, downsample: bool = True) -> Series:
        times, values, requests = column.times, column.values, column.requests
        if downsample and requests is not None and len(times) > MAX_POINTS:
            failures = _downsample(times, values * requests)[1]
            times, requests = _downsample(times, requests)
            values = failures / requests
        elif downsample:
            times, values = _downsample(times, values)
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
            above=_HARMLESS_BELOW.get((meaning.signal, meaning.unit), 0.0),
            subtype=meaning.subtype,
            quantile=meaning.quantile,
            labels=column.labels,
            requests=requests,
        )


def _unknown_meaning(metric: str) -> Meaning:
    return Meaning(Signal.OTHER, metric, unit_in(metric), subtype=subtype_of_unknown(metric))


def unread_metrics_gap(names: set[str]) -> str:
    return (
        f"{counted(len(names), 'metric')} of unknown meaning can only be checked for sudden "
        f"changes: {listed(sorted(names))}."
    )


def _downsample(times: Floats, values: Floats) -> tuple[Floats, Floats]:
    size = -(-len(times) // MAX_POINTS)
    if size == 1:
        return times, values
    starts = np.arange(0, len(times), size)
    return times[starts], np.add.reduceat(values, starts) / np.diff(starts, append=len(times))


class LocalLogs(ABC):
    """The base of log sources that need no server."""

    name: str

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        return []  # there is no server to protect

    def is_large(self, span: Span, context: Context) -> bool:
        return False

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        query = "; ".join(self.count_query(line_filter, step) for line_filter in filters)
        with context.querying(self.name, query) as size:
            tallies = self._tallies(span, step, filters, context)
            size["series"] = sum(map(len, tallies))
        return [LineCounts(dict(tally)) for tally in tallies]

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        if not requests:
            return []
        whole = Span(min(r.span.start for r in requests), max(r.span.end for r in requests))
        query = "; ".join(dict.fromkeys(f"read {_describe_filter(r.filter)}" for r in requests))
        with context.querying(self.name, query) as size:
            batches = self._earliest(whole, requests, context)
            size["lines"] = sum(map(len, batches))
        return batches

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        return []

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        return f"{self.name}: count {_describe_filter(line_filter)} per {step}s"

    @abstractmethod
    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]: ...

    @abstractmethod
    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]: ...


def _describe_filter(line_filter: LineFilter) -> str:
    kind = "" if line_filter.kind is LineKind.ALL else f"{line_filter.kind} "
    terms = [("service", name) for name in line_filter.services]
    terms += [("contains", text) for text in line_filter.contains]
    terms += [("excludes", text) for text in line_filter.excludes]
    where = "".join(f" {key}={json.dumps(text, ensure_ascii=False)}" for key, text in terms)
    return f"{kind}lines{where}"


def figure_source(sources: Sources) -> FigureSource:
    """Return the sources' own figure source, or one that works from their samples."""
    metrics = sources.metrics
    assert metrics
    samples = metrics.samples if isinstance(metrics, TableMetrics) else metrics.overview
    return sources.figures or _SampledFigures(samples)


@dataclass(frozen=True)
class _SampledFigures:
    samples: Callable[[Span, Context], list[Series]]

    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        by_service = defaultdict(list)
        for series in self.samples(window, context):
            if len(series.times) and (series.service in services or not services):
                by_service[series.service].append(series)
        return [
            figure
            for related in by_service.values()
            for figure in _service_figures(wanted, related, window)
        ]


def _service_figures(request: FigureRequest, related: list[Series], window: Span) -> list[Figure]:
    ranked = defaultdict(list)
    for series in related:
        if request.quantity is Quantity.ERROR_RATE:
            series = _as_ratio(series, related)
        rank = request.fit(series.signal, series.measure, series.unit)
        if rank is not None and (figure := _figure(request, series, related, window)):
            ranked[rank].append(figure)
    return ranked[min(ranked)] if ranked else []


def _traffic(series: Series, related: list[Series]) -> tuple[Floats, str] | None:
    """Return the requests per second at each of the series' times, and the query for both."""
    rates = [
        other
        for other in related
        if other.signal is Signal.TRAFFIC and other.unit is Unit.PER_SECOND
    ]
    name = series.measure.replace("error rate", "traffic").replace("latency", "traffic")
    if not (rate := next((other for other in rates if name.endswith(other.measure)), None)):
        if len(rates) != 1:
            return None
        rate = rates[0]
    return np.interp(series.times, rate.times, rate.values), f"{series.query}; {rate.query}"


def _as_ratio(series: Series, related: list[Series]) -> Series:
    """Convert errors per second to a share of the traffic, unless the service has one."""
    is_rate = series.signal is Signal.ERRORS and series.unit is Unit.PER_SECOND
    has_ratio = any(other.signal is Signal.ERRORS and other.unit is Unit.RATIO for other in related)
    if has_ratio or not (is_rate and (traffic := _traffic(series, related)) and traffic[0].any()):
        return series
    busy = traffic[0] > 0
    times, values = series.times[busy], series.values[busy] / traffic[0][busy]
    measure = f"error rate from {series.measure}"
    return replace(series, measure=measure, unit=Unit.RATIO, times=times, values=values)


def _figure(
    request: FigureRequest, series: Series, related: list[Series], window: Span
) -> Figure | None:
    values, unit, query = series.values, series.unit, series.query
    measure, samples = request.titled(series.measure), counted(len(values), "sample")
    traffic = _traffic(series, related)
    is_mean = request.quantity is Quantity.LATENCY and statistic_in(series.measure) == MEAN
    if request.quantity in COUNTED_QUANTITIES and unit in (Unit.PER_SECOND, Unit.RATIO):
        how = "the rate"
        if unit is Unit.RATIO:
            if not traffic:
                return None
            values, query, how = values * traffic[0], traffic[1], "the error rate times the traffic"
        if not series.step:
            return None
        value = round(float(values.mean()) * min(window.seconds, len(values) * series.step), 0)
        measure, unit = str(request.quantity), Unit.COUNT
        definition = f"an estimate: {how} in {samples}, added up over the time that they cover"
        values = values * window.seconds / CHART_CELLS
    elif request.quantity in COUNTED_QUANTITIES:
        value, measure = float(values.max()), f"peak {series.measure}"
        definition = f"the highest of {samples}, and not a total: the source has only this level"
    elif request.over is Aggregation.LATEST:
        value, definition = float(values[-1]), "the window's last sample"
    elif request.over is not Aggregation.WHOLE:
        value = float(values.max() if request.over is Aggregation.PEAK else values.min())
        definition = (
            f"the {'highest' if request.over is Aggregation.PEAK else 'lowest'} of {samples}"
        )
    elif (is_mean or request.quantity is Quantity.ERROR_RATE) and traffic and traffic[0].sum() > 0:
        value, query = float(np.average(values, weights=traffic[0])), traffic[1]
        whole = "total time" if is_mean else "failed"
        definition = f"{whole} over all requests, from {samples} weighted by the traffic"
    elif request.quantity is Quantity.LATENCY and not is_mean:
        value = median(values)
        definition = (
            f"the median of {samples} of {series.measure}; "
            "the source has no histogram of the whole window"
        )
    else:
        value, definition = float(values.mean()), f"the plain average of {samples}"
    return Figure(
        service=series.service,
        measure=" ".join([measure, *(f"({k} {v})" for k, v in series.labels.items())]),
        value=value,
        unit=unit,
        definition=definition,
        query=query,
        curve=curve_of(series.times, values, window, series.step),
    )


def curve_of(times: Floats, values: Floats, window: Span, step: float) -> Curve:
    """Average the values into chart cells. A cell shorter than the step would look like a hole."""
    count = max(1, min(CHART_CELLS, int(window.seconds // (step or window.seconds or 1))))
    cells = np.ceil((times - window.start) / (window.seconds or 1) * count - 1e-9) - 1
    cells = np.clip(cells, 0, count - 1)
    means = (float(cell.mean()) if len(cell := values[cells == n]) else None for n in range(count))
    return Curve(start=window.start, end=window.end, values=tuple(means))
