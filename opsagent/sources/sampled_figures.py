"""Figures from ready-made samples, as files, recordings and the demo hold them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opsagent.domain.answer import (
    CHART_CELLS,
    MEAN,
    TALLIES,
    Figure,
    FigureRequest,
    Over,
    Quantity,
    statistic_in,
)
from opsagent.domain.events import Context
from opsagent.domain.evidence import Curve
from opsagent.domain.signals import Floats, Series, Signal, median
from opsagent.sources.protocols import FigureSource, Sources
from opsagent.sources.table import TableMetrics
from opsagent.util.units import Span, Unit, counted


def figure_source(sources: Sources) -> FigureSource:
    metrics = sources.metrics
    assert metrics
    samples = metrics.samples if isinstance(metrics, TableMetrics) else metrics.overview
    return sources.figures or SampledFigures(samples)


@dataclass(frozen=True)
class SampledFigures:
    samples: Callable[[Span, Context], list[Series]]

    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        by_service = defaultdict(list)
        for series in self.samples(window, context):
            if len(series.times) and (series.service in services or not services):
                by_service[series.service].append(series)
        return [one for own in by_service.values() for one in _of_service(wanted, own, window)]


def _of_service(wanted: FigureRequest, own: list[Series], window: Span) -> list[Figure]:
    ranked = defaultdict(list)
    for series in own:
        if wanted.quantity is Quantity.ERROR_RATE:
            series = _as_ratio(series, own)
        rank = wanted.fit(series.signal, series.measure, series.unit)
        if rank is not None and (figure := _figure(wanted, series, own, window)):
            ranked[rank].append(figure)
    return ranked[min(ranked)] if ranked else []


def _traffic(series: Series, own: list[Series]) -> tuple[Floats, str] | None:
    """The requests a second at each of the series' times, and the query for both."""
    rates = [one for one in own if one.signal is Signal.TRAFFIC and one.unit is Unit.PER_SECOND]
    twin = series.measure.replace("error rate", "traffic").replace("latency", "traffic")
    if not (rate := next((one for one in rates if twin.endswith(one.measure)), None)):
        if len(rates) != 1:
            return None
        rate = rates[0]
    return np.interp(series.times, rate.times, rate.values), f"{series.query}; {rate.query}"


def _as_ratio(series: Series, own: list[Series]) -> Series:
    is_rate = series.signal is Signal.ERRORS and series.unit is Unit.PER_SECOND
    has_ratio = any(one.signal is Signal.ERRORS and one.unit is Unit.RATIO for one in own)
    if has_ratio or not (is_rate and (traffic := _traffic(series, own)) and traffic[0].any()):
        return series
    busy = traffic[0] > 0
    times, values = series.times[busy], series.values[busy] / traffic[0][busy]
    measure = f"error rate from {series.measure}"
    return replace(series, measure=measure, unit=Unit.RATIO, times=times, values=values)


def _figure(
    wanted: FigureRequest, series: Series, own: list[Series], window: Span
) -> Figure | None:
    values, unit, query = series.values, series.unit, series.query
    measure, samples = wanted.titled(series.measure), counted(len(values), "sample")
    traffic = _traffic(series, own)
    is_mean = wanted.quantity is Quantity.LATENCY and statistic_in(series.measure) == MEAN
    if wanted.quantity in TALLIES and unit in (Unit.PER_SECOND, Unit.RATIO):
        how = "the rate"
        if unit is Unit.RATIO:
            if not traffic:
                return None
            values, query, how = values * traffic[0], traffic[1], "the error rate times the traffic"
        if not series.step:
            return None
        value = round(float(values.mean()) * min(window.seconds, len(values) * series.step), 0)
        measure, unit = str(wanted.quantity), Unit.COUNT
        definition = f"an estimate: {how} in {samples}, added up over the time that they cover"
        values = values * window.seconds / CHART_CELLS
    elif wanted.quantity in TALLIES:
        value, measure = float(values.max()), f"peak {series.measure}"
        definition = f"the highest of {samples}, and not a total: the source has only this level"
    elif wanted.over is not Over.WHOLE:
        value = float(values.max() if wanted.over is Over.PEAK else values.min())
        definition = f"the {'highest' if wanted.over is Over.PEAK else 'lowest'} of {samples}"
    elif (is_mean or wanted.quantity is Quantity.ERROR_RATE) and traffic and traffic[0].sum() > 0:
        value, query = float(np.average(values, weights=traffic[0])), traffic[1]
        whole = "total time" if is_mean else "failed"
        definition = f"{whole} over all requests, from {samples} weighted by the traffic"
    elif wanted.quantity is Quantity.LATENCY and not is_mean:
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
    """The mean in each cell. No cell is shorter than the step, or it would look like a gap."""
    count = max(1, min(CHART_CELLS, int(window.seconds // (step or window.seconds or 1))))
    cells = np.ceil((times - window.start) / (window.seconds or 1) * count - 1e-9) - 1
    cells = np.clip(cells, 0, count - 1)
    means = (float(own.mean()) if len(own := values[cells == n]) else None for n in range(count))
    return Curve(start=window.start, end=window.end, values=tuple(means))
