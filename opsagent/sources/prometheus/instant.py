"""Instant queries, which give the single numbers that `ask` answers with."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
from opsagent.domain.evidence import Curve
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.in_memory import curve_of
from opsagent.sources.prometheus.api import Grid, QueryShape, Row, for_either, grid_for
from opsagent.sources.prometheus.catalogue import FamilyQueries, Probe, measure_of
from opsagent.sources.prometheus.discovery import FamilyMember, FamilySeries
from opsagent.sources.prometheus.overview import Measurer, grouped, matcher_for
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit, duration

_P99 = "histogram_quantile(0.99,"
_OF_REQUESTS = {
    Quantity.ERROR_RATE: "failed requests over all requests of the window",
    Quantity.TRAFFIC: "all of the window over its length",
}
_ESTIMATE = "the counter's increase over the window, which Prometheus extrapolates to its ends"

_LOOKS = 1440  # for a peak or an average: one a minute over a day


@dataclass(frozen=True, slots=True)
class Formula:
    measure: str
    unit: Unit
    template: str
    rank: int
    # What the template gives with the window as its range; empty where it has to be sampled.
    whole: str = ""
    summary: str = "avg"  # of the samples, where nothing else is asked for

    def over(self, over: Over, grid: Grid) -> tuple[str, str]:
        """What goes round the rendered template, at {}, and the definition of the result."""
        function = {Over.PEAK: "max", Over.LOWEST: "min"}.get(over, self.summary)
        word = {"max": "highest", "min": "lowest", "avg": "average"}.get(function, "median")
        opening = "quantile_over_time(0.5, " if word == "median" else f"{function}_over_time("
        each = f", each over {duration(grid.window)}" if _is_rate(self.template) else ""
        worst = ", of the worst replica" if re.match(r"\(?(max|1 - min) by", self.template) else ""
        return (
            # The comparison drops the NaN of a moment with no requests.
            f"{opening}(({{}}) > -Inf)[{grid.span.seconds:.0f}s:{grid.step}s])",
            f"the {word} of its values every {duration(grid.step)}{each}{worst}",
        )


def _is_rate(template: str) -> bool:
    return "$range" in template or "$native" in template


def formula_of(wanted: FigureRequest, kit: FamilyQueries, probe: Probe) -> Formula | None:
    """None where the probe measures something else."""
    meaning, template, measure = probe.meaning, probe.query, probe.meaning.measure
    if wanted.quantile and _P99 in template:
        template = template.replace(_P99, f"histogram_quantile({wanted.quantile:g},")
        measure = measure.replace("p99", wanted.statistic, 1)
        wanted = wanted.model_copy(update={"statistic": ""})
    rank = wanted.fit(meaning.signal, meaning.measure, meaning.unit)
    # Whether a share of successes is a percentage shows only in its values.
    if rank is None or meaning.good:
        return None
    if meaning.factor != 1:
        template = f"({template}) * {meaning.factor!r}"
    formula = Formula(measure, meaning.unit, template, rank)
    if wanted.quantity in TALLIES:
        return _tally(wanted.quantity, formula, kit)
    whole = _OF_REQUESTS.get(wanted.quantity, "")
    if wanted.quantity is Quantity.LATENCY:
        is_mean = statistic_in(measure) == MEAN
        formula = formula if is_mean else replace(formula, summary="median")
        whole = "the quantile of the whole window's histogram, interpolated within a bucket"
        whole = "the total time of the window's requests over their number" if is_mean else whole
    return replace(formula, whole=whole) if _is_rate(template) else formula


def _tally(quantity: Quantity, formula: Formula, kit: FamilyQueries) -> Formula | None:
    template, measure = formula.template, formula.measure.replace("rate of ", "increase of ")
    if "$long" in template:
        template, whole = template.replace("$long", "$range"), "the counters' rise in the window"
        return Formula(str(quantity), Unit.COUNT, template, formula.rank, whole)
    if formula.unit is Unit.RATIO:
        if not (requests := kit.requests) or requests.error_ratio != template:
            return None
        template = " or ".join(filter(None, [requests.failures, f"0 * {requests.count}"]))
        measure = f"failed {measure_of(kit.family, 'requests')}"
    elif formula.unit is not Unit.PER_SECOND:
        return replace(formula, measure=f"peak {measure}", summary="max")
    elif not _is_rate(template):
        return None
    elif quantity is Quantity.REQUESTS:
        measure = measure.replace("traffic", "requests")
    template = re.sub(r"\brate\((?=[\w:]+\{)", "increase(", template)
    return Formula(measure, Unit.COUNT, f"round({template})", formula.rank, _ESTIMATE)


def figures_of(
    measurer: Measurer,
    censuses: Sequence[FamilySeries],
    wanted: FigureRequest,
    services: Sequence[str],
    window: Span,
) -> list[Figure]:
    """Each service's figure comes from the first family that has one, once for each protocol."""
    choices = [
        (census, formula)
        for census in censuses
        for probe in census.kit.probes
        if (formula := formula_of(wanted, census.kit, probe))
    ]
    found: list[Figure] = []
    protocols: defaultdict[str, set[str | None]] = defaultdict(set)
    for census, formula in sorted(choices, key=lambda choice: choice[1].rank):
        family, members = census.kit.family, defaultdict(list)
        protocol = family.protocol if census.kit.requests and not family.seen else None
        for member in census.members:
            service = measurer.directory.key(member.sighting)
            if service and (service in services or not services):
                had = protocols[service]
                if not had or (protocol is not None and had.isdisjoint({protocol, None})):
                    members[service].append(member)
        asking = _FigureQuery(measurer, census, formula, wanted, window)
        for figure in asking.each(members, charted=True) if services else asking.all(members):
            protocols[figure.service].add(protocol)
            found.append(figure)
    return found


@dataclass(frozen=True)
class _FigureQuery:
    measurer: Measurer
    census: FamilySeries
    formula: Formula
    wanted: FigureRequest
    window: Span

    def each(self, members: Mapping[str, list[FamilyMember]], charted: bool) -> list[Figure]:
        asked = side_by_side(partial(self._one, charted), list(members.items()), PARALLEL_QUERIES)
        return [figure for figure in asked if figure]

    def all(self, members: Mapping[str, list[FamilyMember]]) -> list[Figure]:
        """One query, but for a service with several sets of labels, whose rows do not add up."""
        found = self.each({name: own for name, own in members.items() if len(own) > 1}, False)
        if not (single := {name: own[0] for name, own in members.items() if len(own) == 1}):
            return found
        by = list(map(grouped, self.census.labels))
        names = {tuple(member.labels.values()): name for name, member in single.items()}
        shape = QueryShape(by, self.census.matchers, 0, 0, self.census.copies)
        scrape = max(member.scrape for member in single.values())
        for row, figure in self._evaluate(self.formula.template, shape, scrape):
            if service := names.get(tuple(row.labels.get(label, "") for label in by)):
                found.append(figure.model_copy(update={"service": service}))
        return found

    def _one(self, charted: bool, named: tuple[str, list[FamilyMember]]) -> Figure | None:
        (service, members), census = named, self.census
        template, matchers = self.formula.template.replace(" by ($by)", ""), census.matchers
        if len(members) == 1:
            matchers = (*_selecting(members[0]), *matchers)
        else:
            template = for_either(template, list(map(_selecting, members)))
        shape = QueryShape([], matchers, 0, 0, census.copies)
        scrape = max(member.scrape for member in members)
        for _, figure in self._evaluate(template, shape, scrape):
            curve = self._chart(template, shape, scrape) if charted else None
            return figure.model_copy(update={"service": service, "curve": curve})
        return None

    def _evaluate(self, template: str, shape: QueryShape, scrape: int) -> list[tuple[Row, Figure]]:
        formula, window, render = self.formula, self.window, self.measurer.dialect.render
        grid = replace(grid_for(window, scrape, _LOOKS), span=window)
        if formula.whole and self.wanted.over is Over.WHOLE:
            promql = render(template, replace(shape, window=int(window.seconds), step=grid.step))
            definition = formula.whole
        else:
            around, definition = formula.over(self.wanted.over, grid)
            sampled = render(template, replace(shape, window=grid.window, step=grid.step))
            promql = around.format(sampled)
        figure = partial(
            Figure,
            service="",
            measure=self.wanted.titled(formula.measure),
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
        reach = math.ceil(max(step + scrape, 2.5 * scrape))
        span = Span(window.end - max(0, window.seconds // step - 1) * step, window.end)
        promql = self.measurer.dialect.render(template, replace(shape, window=reach, step=step))
        share = step / reach if self.formula.whole and self.formula.unit is Unit.COUNT else 1
        for row in self.measurer.api.query_range(promql, span, step):
            return curve_of(row.times, row.values * share, window, step)
        return None


def _selecting(member: FamilyMember) -> list[str]:
    return [
        matcher_for(label, [value]) if value else f'{label}=""'
        for label, value in member.labels.items()
    ]
