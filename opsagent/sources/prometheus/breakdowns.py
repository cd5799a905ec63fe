"""Reads any metric by its name, and splits a service's metric by each of its labels."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from opsagent.analysis.breakdown import MAX_VALUES, may_hold_harm
from opsagent.domain.signals import Series, Signal
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import POD_LABELS, Labelling
from opsagent.sources.matchers import any_of, is_outcome_label, quoted
from opsagent.sources.metric_names import is_additive, is_counter, unit_in
from opsagent.sources.prometheus.api import (
    DEFAULT_SCRAPE_SECONDS,
    Grid,
    Row,
    combine_rows,
    divide_rows,
    fall_like_gauges,
    grid_for,
    may_be_a_gauge,
)
from opsagent.sources.prometheus.catalogue import NO_FAILURES_YET
from opsagent.sources.prometheus.overview import Measurer, ProbeJob, grouped, matcher_for
from opsagent.sources.prometheus.promql import WORKLOAD, QueryShape, underscored
from opsagent.sources.prometheus.templates import rate, total
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit

_MAX_NAMES = 20
_MAX_LABELS_COUNTED, _MAX_LABELS_SPLIT = 30, 10
_PART_POINTS = 60
_SPLIT_BY = "opsagent_label"  # says which label a row of the joined queries was grouped by
_NO_PARTS = ("__name__", "le", "quantile", "job")
_Part = tuple[str, str]  # a label and its value


@dataclass(frozen=True, slots=True)
class Measure:
    """A query template of one service's figure, and how to select that service."""

    service: str
    signal: Signal
    name: str
    unit: Unit
    selector: str
    matchers: Sequence[str]
    top: str
    bottom: str | None = None  # the requests that `top` is a share or a total of
    scrape: float = DEFAULT_SCRAPE_SECONDS
    copies: Sequence[str] = ()

    @property
    def template(self) -> str:
        return f"{self.top} / {self.bottom}" if self.bottom else self.top


def named_series(
    measurer: Measurer,
    labelling: Labelling,
    names: Sequence[str],
    matchers: Sequence[str],
    span: Span,
) -> list[tuple[Measure, Series]]:
    """Fetch each of these metrics for each service that has it, with one query a metric."""
    dialect = measurer.dialect
    # The scrape interval is not known, so the rates must suit the longest usual one.
    grid = grid_for(span, 4 * DEFAULT_SCRAPE_SECONDS)
    candidates = (*labelling.service, *labelling.address_labels)
    naming = [label for label in dict.fromkeys(candidates) if label in dialect.labels]
    shape = QueryShape(list(map(grouped, naming)), matchers, grid.window, grid.step)

    @cache  # the rows that show a metric to be a gauge are also its measurement
    def rows_of(template: str) -> list[Row]:
        promql = dialect.render(template, shape)
        return measurer.api.query_range(promql, grid.span, grid.step)

    def fetch(name: str) -> list[tuple[Measure, Series]]:
        measure, by_service = _measure_of(name, counts=is_counter(name)), defaultdict(list)
        if may_be_a_gauge(name, dialect.metrics):
            level = _measure_of(name, counts=False)
            measure = level if fall_like_gauges(rows_of(level.template)) else measure
        for row in rows_of(measure.template):
            labels = {key.removeprefix(WORKLOAD): value for key, value in row.labels.items()}
            sighting = labelling.sighting(labels)
            if service := measurer.directory.key(sighting) if sighting else "all":
                by_service[service].append(row._replace(labels=labels))
        return [of_service(measure, *pair) for pair in sorted(by_service.items())]

    def of_service(measure: Measure, service: str, rows: list[Row]) -> tuple[Measure, Series]:
        kept = filter(None, [labelling.naming(rows[0].labels), *labelling.address_labels])
        values = {key: sorted({row.labels.get(key, "") for row in rows}) for key in kept}
        where = [matcher_for(key, each) for key, each in values.items() if any(each)]
        measure = replace(measure, service=service, matchers=[*where, *matchers])
        whole = combine_rows(rows, additive=measure.template.startswith("sum"))
        return measure, _series(measurer, measure, whole, grid)

    stored = [name for name in dict.fromkeys(map(underscored, names)) if name in dialect.metrics]
    answers = side_by_side(fetch, stored[:_MAX_NAMES], PARALLEL_QUERIES)
    return [pair for answer in answers for pair in answer]


def _measure_of(name: str, *, counts: bool) -> Measure:
    selector = f"{name}{{$where}}"
    if name.endswith("_bucket"):
        title, unit = f"p99 of {name.removesuffix('_bucket')}", unit_in(name)
        query = f"histogram_quantile(0.99, {total(rate(name), 'le, $by')})"
    elif counts:
        title, unit, query = f"rate of {name}", Unit.PER_SECOND, total(rate(name))
    else:
        title, unit = name, unit_in(name)
        query = f"{'sum' if is_additive(name) else 'max'} by ($by) ({selector})"
    return Measure("", Signal.OTHER, title, unit, selector, (), query, scrape=60)


def request_measure(job: ProbeJob, signal: Signal) -> Measure | None:
    """Return how the family of `job` measures this signal of its one service, if it does."""
    discovery, requests = job.discovery, job.discovery.queries.requests
    if not requests:
        return None
    forms = {
        Signal.TRAFFIC: ("traffic", Unit.PER_SECOND, requests.count, None),
        Signal.ERRORS: ("error rate", Unit.RATIO, requests.failures, requests.count),
        Signal.REJECTIONS: ("rejection rate", Unit.RATIO, requests.rejected, requests.count),
        Signal.LATENCY: ("mean latency", Unit.SECONDS, requests.seconds, requests.timed),
    }
    name, unit, top, bottom = forms.get(signal, ("", Unit.UNKNOWN, None, None))
    if not top or top == NO_FAILURES_YET:
        return None
    values = {key: sorted({m.labels[key] for m in job.members}) for key in discovery.labels}
    matchers = [*(matcher_for(*pair) for pair in values.items()), *discovery.matchers]
    what = (job.members[0].service, signal, name, unit, discovery.queries.presence, matchers)
    return Measure(*what, top, bottom, max(m.scrape for m in job.members), discovery.copies)


def part_series(measurer: Measurer, measure: Measure, span: Span) -> list[Series]:
    """Split a measure by each label that has a few values. It takes four queries at most."""
    grid = grid_for(span, measure.scrape, _PART_POINTS)
    if not (labels := _labels_with_few_values(measurer, measure, grid)):
        return []

    def fetch(template: str) -> dict[_Part, Row]:
        return {
            (label, row.labels.get(label, "")): row
            for row in _by_each(measurer, measure, template, labels, grid)
            for label in [row.labels[_SPLIT_BY]]
        }

    templates = list(filter(None, [measure.top, measure.bottom]))
    tops, *others = side_by_side(fetch, templates, PARALLEL_QUERIES)
    series = []
    for part, row in sorted((others[0] if others else tops).items()):
        absent = 0.0 if measure.unit is Unit.RATIO else np.nan
        values = divide_rows(tops.get(part), row, absent) if others else row
        if len(values.times):
            narrowed = replace(measure, matchers=[*measure.matchers, any_of(part[0], [part[1]])])
            requests = np.interp(values.times, row.times, row.values) if others else None
            found = _series(measurer, narrowed, values, grid)
            series.append(replace(found, labels={part[0]: part[1] or "(none)"}, requests=requests))
    return series


def _labels_with_few_values(measurer: Measurer, measure: Measure, grid: Grid) -> list[str]:
    selector = measurer.dialect.selector(measure.selector, QueryShape([], measure.matchers, 0, 0))
    names = set(map(underscored, measurer.api.label_names(grid.span, [selector])))
    # The outcome of a request is the harm itself, but that of a metric's own events is a part.
    own = measure.signal is Signal.OTHER
    names -= {*_NO_PARTS, *measurer.dialect.ha_labels, *measure.copies}
    names = {name for name in names if may_hold_harm(name) or (own and is_outcome_label(name))}
    # Labels that Kubernetes or a relay adds to every series are many, and come last.
    ranked = sorted(names, key=lambda name: (bool(re.match("k8s_|kube|_", name)), name))
    if not (labels := ranked[:_MAX_LABELS_COUNTED]):
        return []
    seconds = max(grid.step, round(grid.span.seconds))
    present = f"count(count by ($by) (last_over_time({measure.selector}[{seconds}s])))"
    moment = replace(grid, span=Span(grid.span.end, grid.span.end))
    rows = _by_each(measurer, measure, present, labels, moment)
    counts = {row.labels[_SPLIT_BY]: row.values.max() for row in rows}
    few = [label for label in labels if 2 <= counts.get(label, 0) <= MAX_VALUES]
    if any(label in POD_LABELS for label in few):  # it says the same, with a name
        few = [label for label in few if label != "instance"]
    return sorted(few, key=counts.__getitem__)[:_MAX_LABELS_SPLIT]


def _by_each(
    measurer: Measurer, measure: Measure, template: str, labels: Sequence[str], grid: Grid
) -> Iterator[Row]:
    """Group a template by each label in turn, all in one query."""

    def by(label: str) -> str:
        shape = QueryShape([label], measure.matchers, grid.window, grid.step, measure.copies)
        query = measurer.dialect.render(template, shape)
        return f'label_replace({query}, "{_SPLIT_BY}", {quoted(label)}, "", "")'

    yield from measurer.api.query_range(" or ".join(map(by, labels)), grid.span, grid.step)


def _series(measurer: Measurer, measure: Measure, row: Row, grid: Grid) -> Series:
    shape = QueryShape([], measure.matchers, grid.window, grid.step, measure.copies)
    query = measurer.dialect.render(measure.template, shape).replace(" by () ", "")
    smear = grid.smear if "$range" in measure.template else 1
    what = (measure.service, measure.signal, measure.name, measure.unit)
    return Series(*what, row.times, row.values, query, smear=smear)
