"""Instant queries, which give the single numbers that `ask` answers with."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
from opsagent.domain.evidence import Curve
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.in_memory import curve_of
from opsagent.sources.prometheus.api import Grid, Row, grid_for
from opsagent.sources.prometheus.catalogue import FamilyQueries, Probe, measure_of
from opsagent.sources.prometheus.discovery import FamilyMember, FamilySeries
from opsagent.sources.prometheus.overview import Measurer, grouped, matcher_for
from opsagent.sources.prometheus.promql import QueryShape, match_any
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit, duration

_P99 = "histogram_quantile(0.99,"
_DEFINITIONS = {
    Quantity.ERROR_RATE: "failed requests over all requests of the window",
    Quantity.TRAFFIC: "all of the window over its length",
}
_INCREASE_DEFINITION = (
    "the counter's increase over the window, which Prometheus extrapolates to its ends"
)

_SUMMARIES = {Aggregation.PEAK: "max", Aggregation.LOWEST: "min", Aggregation.LATEST: "last"}
_SUMMARY_WORDS = {"max": "highest", "min": "lowest", "avg": "average"}

_SAMPLE_POINTS = 1440  # for a peak or an average; one per minute over a day


@dataclass(frozen=True, slots=True)
class _Formula:
    """A probe's template, rewritten so that one evaluation gives one number for a window."""

    measure: str
    unit: Unit
    template: str
    rank: int
    # The definition of the result with the window as its range. Empty if it must be sampled.
    whole: str = ""
    summary: str = "avg"  # how samples are summarised by default
    of_failures: bool = False  # it is computed from the statuses of requests

    def over(self, over: Aggregation, grid: Grid) -> tuple[str, str]:
        """Return a wrapper that summarises the query at `{}`, and a definition of its result."""
        function = _SUMMARIES.get(over, self.summary)
        word = _SUMMARY_WORDS.get(function, function)
        opening = "quantile_over_time(0.5, " if word == "median" else f"{function}_over_time("
        each = f", each over {duration(grid.window)}" if _is_rate(self.template) else ""
        worst = ", of the worst replica" if re.match(r"\(?(max|1 - min) by", self.template) else ""
        return (
            # The comparison drops the NaN of a moment with no requests.
            f"{opening}(({{}}) > -Inf)[{grid.span.seconds:.0f}s:{grid.step}s])",
            f"the {word} of its values every {duration(grid.step)}{each}{worst}",
        )


def figures_of(
    measurer: Measurer,
    discoveries: Sequence[FamilySeries],
    request: FigureRequest,
    services: Sequence[str],
    window: Span,
) -> list[Figure]:
    """Have Prometheus compute each figure, so that its query gives exactly that number.

    A service's figure comes from the first family that has one, once for each protocol.
    """
    choices = [
        (discovery, replace(formula, of_failures=_is_error_ratio(probe, discovery.queries)))
        for discovery in discoveries
        for probe in discovery.queries.probes
        if (formula := _formula_of(request, discovery.queries, probe))
    ]
    figures: list[Figure] = []
    protocols: defaultdict[str, set[str | None]] = defaultdict(set)
    for discovery, formula in sorted(choices, key=lambda choice: choice[1].rank):
        family, members = discovery.queries.family, defaultdict(list)
        protocol = family.protocol if discovery.queries.requests and not family.seen else None
        for member in discovery.members:
            service = measurer.directory.key(member.sighting)
            if service and (service in services or not services):
                covered = protocols[service]
                if not covered or (protocol is not None and covered.isdisjoint({protocol, None})):
                    members[service].append(member)
        query = _FigureQuery(measurer, discovery, formula, request, window)
        batch = query.per_service(members, charted=True) if services else query.together(members)
        for figure in query.without_false_zeros(batch, members):
            protocols[figure.service].add(protocol)
            figures.append(figure)
    return figures


def _is_error_ratio(probe: Probe, queries: FamilyQueries) -> bool:
    return bool(queries.requests and probe.query == queries.requests.error_ratio)


def _formula_of(request: FigureRequest, queries: FamilyQueries, probe: Probe) -> _Formula | None:
    """Return the formula for a request, or None if the probe measures something else."""
    meaning, template, measure = probe.meaning, probe.query, probe.meaning.measure
    if request.quantile and _P99 in template:
        template = template.replace(_P99, f"histogram_quantile({request.quantile:g},")
        measure = measure.replace("p99", request.statistic, 1)
        request = request.model_copy(update={"statistic": ""})
    rank = request.fit(meaning.signal, meaning.measure, meaning.unit)
    # Whether a share of successes is a percentage shows only in its values.
    if rank is None or meaning.good:
        return None
    if meaning.factor != 1:
        template = f"({template}) * {meaning.factor!r}"
    formula = _Formula(measure, meaning.unit, template, rank)
    if request.quantity in COUNTED_QUANTITIES:
        return _as_total(request.quantity, formula, queries)
    whole = _DEFINITIONS.get(request.quantity, "")
    if request.quantity is Quantity.LATENCY:
        is_mean = statistic_in(measure) == MEAN
        formula = formula if is_mean else replace(formula, summary="median")
        whole = "the quantile of the whole window's histogram, interpolated within a bucket"
        whole = "the total time of the window's requests over their number" if is_mean else whole
    return replace(formula, whole=whole) if _is_rate(template) else formula


def _as_total(quantity: Quantity, formula: _Formula, queries: FamilyQueries) -> _Formula | None:
    template, measure = formula.template, formula.measure.replace("rate of ", "increase of ")
    if "$long" in template:
        template, whole = template.replace("$long", "$range"), "the counters' rise in the window"
        return _Formula(str(quantity), Unit.COUNT, template, formula.rank, whole)
    if formula.unit is Unit.RATIO:
        if not (requests := queries.requests) or requests.error_ratio != template:
            return None
        template = " or ".join(filter(None, [requests.failures, f"0 * {requests.count}"]))
        measure = f"failed {measure_of(queries.family, 'requests')}"
    elif formula.unit is not Unit.PER_SECOND:
        return replace(formula, measure=f"peak {measure}", summary="max")
    elif not _is_rate(template):
        return None
    elif quantity is Quantity.REQUESTS:
        measure = measure.replace("traffic", "requests")
    template = re.sub(r"\brate\((?=[\w:]+\{)", "increase(", template)
    return _Formula(measure, Unit.COUNT, f"round({template})", formula.rank, _INCREASE_DEFINITION)


@dataclass(frozen=True)
class _FigureQuery:
    measurer: Measurer
    discovery: FamilySeries
    formula: _Formula
    request: FigureRequest
    window: Span

    def per_service(self, members: Mapping[str, list[FamilyMember]], charted: bool) -> list[Figure]:
        figures = side_by_side(
            partial(self._figure, charted), list(members.items()), PARALLEL_QUERIES
        )
        return [figure for figure in figures if figure]

    def together(self, members: Mapping[str, list[FamilyMember]]) -> list[Figure]:
        """Send one query for all. A service with several sets of labels needs its own."""
        several = {name: group for name, group in members.items() if len(group) > 1}
        figures = self.per_service(several, charted=False)
        if not (single := {name: group[0] for name, group in members.items() if len(group) == 1}):
            return figures
        by = list(map(grouped, self.discovery.labels))
        names = {tuple(member.labels.values()): name for name, member in single.items()}
        shape = QueryShape(by, self.discovery.matchers, 0, 0, self.discovery.copies)
        scrape = max(member.scrape for member in single.values())
        for row, figure in self._evaluate(self.formula.template, shape, scrape):
            if service := names.get(tuple(row.labels.get(label, "") for label in by)):
                figures.append(figure.model_copy(update={"service": service}))
        return figures

    def without_false_zeros(
        self, figures: list[Figure], members: Mapping[str, list[FamilyMember]]
    ) -> list[Figure]:
        """Drop a count or rate of no failures if the service's requests have no status."""
        discovery, requests = self.discovery, self.discovery.queries.requests
        if not (requests and requests.unlabelled and self.formula.of_failures):
            return figures
        if all(figure.value for figure in figures):
            return figures
        by, seconds = list(map(grouped, discovery.labels)), int(self.window.seconds)
        shape = QueryShape(by, discovery.matchers, seconds, seconds, discovery.copies)
        promql = self.measurer.dialect.render(f"{requests.unlabelled} > 0", shape)
        rows = self.measurer.api.query_range(promql, Span(self.window.end, self.window.end), 1)
        bare = {tuple(row.labels.get(label, "") for label in by) for row in rows}
        return [
            figure
            for figure in figures
            if figure.value
            or bare.isdisjoint(tuple(m.labels.values()) for m in members[figure.service])
        ]

    def _figure(self, charted: bool, named: tuple[str, list[FamilyMember]]) -> Figure | None:
        (service, members), discovery = named, self.discovery
        template, matchers = self.formula.template.replace(" by ($by)", ""), discovery.matchers
        if len(members) == 1:
            matchers = (*_member_matchers(members[0]), *matchers)
        else:
            template = match_any(template, list(map(_member_matchers, members)))
        shape = QueryShape([], matchers, 0, 0, discovery.copies)
        scrape = max(member.scrape for member in members)
        for _, figure in self._evaluate(template, shape, scrape):
            curve = self._chart(template, shape, scrape) if charted else None
            return figure.model_copy(update={"service": service, "curve": curve})
        return None

    def _evaluate(self, template: str, shape: QueryShape, scrape: int) -> list[tuple[Row, Figure]]:
        formula, window, render = self.formula, self.window, self.measurer.dialect.render
        grid = replace(grid_for(window, scrape, _SAMPLE_POINTS), span=window)
        if formula.whole and self.request.over is Aggregation.WHOLE:
            promql = render(template, replace(shape, window=int(window.seconds), step=grid.step))
            definition = formula.whole
        else:
            wrapper, definition = formula.over(self.request.over, grid)
            sampled = render(template, replace(shape, window=grid.window, step=grid.step))
            promql = wrapper.format(sampled)
        figure = partial(
            Figure,
            service="",
            measure=self.request.titled(formula.measure),
            unit=formula.unit,
            definition=definition,
            query=promql,
            at=window.end,
        )
        rows = self.measurer.api.query_range(promql, Span(window.end, window.end), 1)
        return [(row, figure(value=float(row.values[-1]))) for row in rows]

    def _chart(self, template: str, shape: QueryShape, scrape: int) -> Curve | None:
        window = self.window
        step = max(scrape, int(window.seconds // CHART_CELLS))
        lookback = math.ceil(max(step + scrape, 2.5 * scrape))
        span = Span(window.end - max(0, window.seconds // step - 1) * step, window.end)
        promql = self.measurer.dialect.render(template, replace(shape, window=lookback, step=step))
        share = step / lookback if self.formula.whole and self.formula.unit is Unit.COUNT else 1
        for row in self.measurer.api.query_range(promql, span, step):
            return curve_of(row.times, row.values * share, window, step)
        return None


def _member_matchers(member: FamilyMember) -> list[str]:
    return [
        matcher_for(label, [value]) if value else f'{label}=""'
        for label, value in member.labels.items()
    ]


def _is_rate(template: str) -> bool:
    return "$range" in template or "$native" in template
