"""Runs one probe for some of a family's services, and turns the rows into series."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np

from opsagent.domain.signals import Series
from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.identity.spellings import POD_LABELS, POD_SUFFIX
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.census import FamilyMember, FamilySeries
from opsagent.sources.prometheus.grid import Grid, grid_for
from opsagent.sources.prometheus.probes import Probe
from opsagent.sources.prometheus.promql import WORKLOAD, Dialect, QueryShape
from opsagent.sources.prometheus.rows import combined, divided
from opsagent.sources.quoting import alternatives, any_of, quoted
from opsagent.util.units import Span, Unit

# Past this, a matcher makes the query long and spares the server little.
_MAX_LISTED = 40
_A_TOTAL = re.compile(r"(\d+ \* )?sum by (?:(?! / [^\d]).)*")
_Kept = tuple[tuple[str, str], ...]
_SHOWN_AS = {"db_client_connection_pool_name": "pool", "pool_name": "pool", "db_name": "pool"}


@dataclass(frozen=True, slots=True)
class ProbeJob:
    census: FamilySeries
    probe: Probe
    members: Sequence[FamilyMember]
    narrowed: tuple[str, ...] = ()  # further matchers
    labels: Mapping[str, str] = field(default_factory=dict)  # what they single out

    def grid(self, span: Span) -> Grid:
        return grid_for(self.census.covered(span), max(member.scrape for member in self.members))

    def cohorts(self, span: Span) -> list["ProbeJob"]:
        """A few slowly scraped services must not coarsen the step of all."""
        usual = grid_for(span, median_low(member.scrape for member in self.members)).step
        lagging = {member.service for member in self.members if member.scrape > usual}
        quick = [member for member in self.members if member.service not in lagging]
        slow = [member for member in self.members if member.service in lagging]
        return [replace(self, members=members) for members in (quick, slow) if members]


@dataclass(frozen=True)
class Measurer:
    api: PrometheusApi
    dialect: Dialect
    directory: ServiceDirectory
    _answers: dict[object, Future[list[Row]]] = field(default_factory=dict)

    def rows(
        self, job: ProbeJob, query: str, grid: Grid, also_by: Sequence[str]
    ) -> Iterator[tuple[FamilyMember, Row]]:
        census = job.census
        grouping = [grouped(label) for label in census.labels]
        matchers = [*census.matchers, *_selecting(job.members, census), *job.narrowed]
        shape = QueryShape(
            list(dict.fromkeys([*grouping, *also_by])),
            matchers,
            grid.window,
            grid.step,
            census.copies,
        )
        members = {tuple(member.labels.values()): member for member in job.members}
        for row in self._once(self.dialect.render(query, shape), grid):
            if member := members.get(tuple(row.labels.get(label, "") for label in grouping)):
                yield member, row

    def series(self, job: ProbeJob, span: Span) -> list[tuple[ProbeJob, Series]]:
        """Each with the job narrowed to its own service."""
        grid, probe = job.grid(span), job.probe
        totals: Mapping[tuple[str, _Kept], Row] = {}
        if probe.quotient:
            top, bottom = (self._by_service(job, query, grid) for query in probe.quotient)
            # Failures that have no series yet are none; a duration that has none is unknown.
            absent = 0.0 if probe.meaning.unit is Unit.RATIO else math.nan
            totals = bottom if probe.meaning.unit is Unit.RATIO else {}
            rows = {key: divided(top.get(key), row, absent) for key, row in bottom.items()}
        else:
            rows = self._by_service(job, probe.query, grid)
        members = defaultdict(list)
        for member in job.members:
            members[member.service].append(member)
        found = []
        for (service, kept), row in rows.items():
            if len(row.times):
                own = replace(job, members=members[service])
                series = self._series(own, grid, kept, row)
                if whole := totals.get((service, kept)):
                    series = replace(
                        series, requests=np.interp(row.times, whole.times, whole.values)
                    )
                found.append((own, series))
        return found

    def _by_service(self, job: ProbeJob, query: str, grid: Grid) -> dict[tuple[str, _Kept], Row]:
        """A service may have several sets of labels in one family, as after a rollout."""
        parts = defaultdict(list)
        for member, row in self.rows(job, query, grid, job.probe.keep):
            kept = tuple((one, row.labels[one]) for one in job.probe.keep if one in row.labels)
            parts[member.service, kept].append(row)
        additive = bool(_A_TOTAL.fullmatch(query))
        return {key: combined(rows, additive) for key, rows in parts.items()}

    def _once(self, promql: str, grid: Grid) -> list[Row]:
        """Several probes, on several threads, may need the same answer."""
        mine: Future[list[Row]] = Future()
        if (answer := self._answers.setdefault((promql, grid), mine)) is mine:
            try:
                mine.set_result(self.api.query_range(promql, grid.span, grid.step))
            except BaseException as error:  # noqa: BLE001 - raised by each who waits
                mine.set_exception(error)
        return answer.result()

    def _series(self, job: ProbeJob, grid: Grid, kept: _Kept, row: Row) -> Series:
        probe, meaning, census = job.probe, job.probe.meaning, job.census
        # The same query, narrowed to this one series, for a person to paste.
        values = {one: sorted({m.labels[one] for m in job.members}) for one in census.labels}
        matchers = [matcher_for(label, some) for label, some in values.items()]
        matchers += [any_of(label, [value]) for label, value in kept]
        matchers += [*census.matchers, *job.narrowed]
        by = [
            one
            for one, some in values.items()
            if len(some) == 1 and some[0] and one not in POD_LABELS
        ]
        query = self.dialect.render(
            probe.query, QueryShape(by, matchers, grid.window, grid.step, census.copies)
        )
        is_rate = "$range" in probe.query or "$native" in probe.query
        return Series(
            job.members[0].service,
            meaning.signal,
            meaning.measure,
            meaning.unit,
            row.times,
            meaning.convert(row.values),
            query,
            {_SHOWN_AS.get(label, label): value for label, value in kept} | {**job.labels},
            grid.smear if is_rate else max(1, math.ceil(probe.blur / grid.step)),
            probe.above,
            meaning.subtype,
            meaning.quantile,
        )


def grouped(label: str) -> str:
    return WORKLOAD + label if label in POD_LABELS else label


def _selecting(members: Sequence[FamilyMember], census: FamilySeries) -> Iterator[str]:
    """Matchers for at least these members."""
    for label in census.labels:
        values = {member.labels[label] for member in members}
        everyone = {member.labels[label] for member in census.members}
        if values != everyone and len(values) <= _MAX_LISTED:
            yield matcher_for(label, sorted(values))


def matcher_for(label: str, values: Sequence[str]) -> str:
    if label in POD_LABELS:
        return f"{label}=~{quoted(f'(?:{alternatives(values)}){POD_SUFFIX}')}"
    return any_of(label, values)
