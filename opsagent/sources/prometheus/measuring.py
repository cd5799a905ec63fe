"""Runs one probe for some of a family's services, and turns the rows into series."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np

from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.time import Span
from opsagent.sources.identity.directory import Directory
from opsagent.sources.identity.spellings import POD_LABELS, POD_SUFFIX
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.census import Census, Member
from opsagent.sources.prometheus.grid import Grid, grid_for
from opsagent.sources.prometheus.probes import Probe
from opsagent.sources.prometheus.promql import WORKLOAD, Dialect, Shape
from opsagent.sources.quoting import alternatives, any_of, quoted

# Past this, a matcher makes the query long and spares the server little.
_MOST_LISTED = 40
_SHOWN_AS = {"db_client_connection_pool_name": "pool", "pool_name": "pool", "db_name": "pool"}


@dataclass(frozen=True, slots=True)
class Job:
    census: Census
    probe: Probe
    members: Sequence[Member]
    narrowed: tuple[str, ...] = ()  # further matchers
    labels: Mapping[str, str] = field(default_factory=dict)  # what they single out

    def grid(self, span: Span) -> Grid:
        return grid_for(span, max(member.scrape for member in self.members))

    def cohorts(self, span: Span) -> list["Job"]:
        """A few slowly scraped services must not coarsen the step of all."""
        usual = grid_for(span, median_low(member.scrape for member in self.members)).step
        quick = [member for member in self.members if member.scrape <= usual]
        slow = [member for member in self.members if member.scrape > usual]
        return [
            Job(self.census, self.probe, members, self.narrowed, self.labels)
            for members in (quick, slow)
            if members
        ]


@dataclass(frozen=True)
class Measurer:
    api: PrometheusApi
    dialect: Dialect
    directory: Directory
    _answers: dict[object, Future[list[Row]]] = field(default_factory=dict)

    def rows(
        self, job: Job, query: str, grid: Grid, also_by: Sequence[str]
    ) -> Iterator[tuple[Member, Row]]:
        census = job.census
        grouping = [_grouped(label) for label in census.labels]
        matchers = [*census.matchers, *_selecting(job.members, census), *job.narrowed]
        shape = Shape(list(dict.fromkeys([*grouping, *also_by])), matchers, grid.window, grid.step)
        members = {tuple(member.labels.values()): member for member in job.members}
        for row in self._once(self.dialect.render(query, shape), grid):
            if member := members.get(tuple(row.labels.get(label, "") for label in grouping)):
                yield member, row

    def series(self, job: Job, span: Span) -> list[tuple[Member, Series]]:
        grid = job.grid(span)
        if job.probe.quotient:
            rows = self._divided(job, grid, *job.probe.quotient)
        else:
            rows = self.rows(job, job.probe.query, grid, job.probe.keep)
        return [(member, self._series(job, grid, member, row)) for member, row in rows]

    def _once(self, promql: str, grid: Grid) -> list[Row]:
        """Several probes, on several threads, may need the same answer."""
        mine: Future[list[Row]] = Future()
        if (answer := self._answers.setdefault((promql, grid), mine)) is mine:
            try:
                mine.set_result(self.api.query_range(promql, grid.span, grid.step))
            except BaseException as error:  # noqa: BLE001 - raised by each who waits
                mine.set_exception(error)
        return answer.result()

    def _divided(self, job: Job, grid: Grid, top: str, bottom: str) -> Iterator[tuple[Member, Row]]:
        """Failures that have no series yet are none; a duration that has none is unknown."""
        tops = {id(member): row for member, row in self.rows(job, top, grid, ())}
        absent = 0.0 if job.probe.meaning.signal is Signal.ERRORS else np.nan
        for member, (labels, times, counts) in self.rows(job, bottom, grid, ()):
            amounts = np.full(len(times), absent)
            if row := tops.get(id(member)):
                _, here, there = np.intersect1d(times, row.times, True, return_indices=True)
                amounts[here] = row.values[there]
            known = (counts > 0) & ~np.isnan(amounts)
            if known.any():
                yield member, Row(labels, times[known], amounts[known] / counts[known])

    def _series(self, job: Job, grid: Grid, member: Member, row: Row) -> Series:
        probe, meaning = job.probe, job.probe.meaning
        kept = {label: row.labels[label] for label in probe.keep if label in row.labels}
        # The same query, narrowed to this one series, for a person to paste.
        own = {label: value for label, value in member.labels.items() if value}
        matchers = [_matcher(label, [value]) for label, value in own.items()]
        matchers += [any_of(label, [value]) for label, value in kept.items()]
        by = [label for label in (*own, *kept) if label not in POD_LABELS]
        matchers += [*job.census.matchers, *job.narrowed]
        query = self.dialect.render(
            probe.query, Shape(by or ["job"], matchers, grid.window, grid.step)
        )
        return Series(
            self.directory.key(member.sighting) or member.sighting.name,
            meaning.signal,
            meaning.measure,
            meaning.unit,
            row.times,
            meaning.convert(row.values),
            query,
            {_SHOWN_AS.get(label, label): value for label, value in kept.items()} | {**job.labels},
            grid.smear if "$range" in probe.query else max(1, math.ceil(probe.blur / grid.step)),
            probe.above,
        )


def _grouped(label: str) -> str:
    return WORKLOAD + label if label in POD_LABELS else label


def _selecting(members: Sequence[Member], census: Census) -> Iterator[str]:
    """Matchers for at least these members."""
    for label in census.labels:
        values = {member.labels[label] for member in members}
        everyone = {member.labels[label] for member in census.members}
        if values != everyone and len(values) <= _MOST_LISTED:
            yield _matcher(label, sorted(values))


def _matcher(label: str, values: Sequence[str]) -> str:
    if label in POD_LABELS:
        return f"{label}=~{quoted(f'(?:{alternatives(values)}){POD_SUFFIX}')}"
    return any_of(label, values)
