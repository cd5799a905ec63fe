"""Has Prometheus work out each figure, so that its query gives exactly that number."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opsagent.domain.answer import CHART_CELLS, Figure, FigureRequest, Over
from opsagent.domain.evidence import Curve
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.prometheus.api import Row
from opsagent.sources.prometheus.census import FamilyMember, FamilySeries
from opsagent.sources.prometheus.formulas import Formula, formula_of
from opsagent.sources.prometheus.grid import grid_for
from opsagent.sources.prometheus.measuring import Measurer, grouped, matcher_for
from opsagent.sources.prometheus.promql import QueryShape, for_either
from opsagent.sources.sampled_figures import curve_of
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit

_LOOKS = 1440  # for a peak or an average: one a minute over a day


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
