"""Fetches one series for each service and signal."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import NamedTuple

import numpy as np

from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.errors import OutOfTimeError, QueryRefusedError, SourceError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import (
    POD_LABELS,
    POD_SUFFIX,
    Labelling,
    ServiceDirectory,
    with_workloads,
)
from opsagent.sources.matchers import alternatives, any_of, is_redirect, quoted
from opsagent.sources.prometheus.api import (
    WORKLOAD,
    Dialect,
    Grid,
    PrometheusApi,
    QueryShape,
    Row,
    combined,
    divided,
    grid_for,
)
from opsagent.sources.prometheus.catalogue import Probe, unclear_probe
from opsagent.sources.prometheus.discovery import FamilyMember, FamilySeries
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit, counted, listed

# Past this, a matcher makes the query long and spares the server little.
_MAX_LISTED = 40
_A_TOTAL = re.compile(r"(\d+ \* )?sum by (?:(?! / [^\d]).)*")
_SHOWN_AS = {"db_client_connection_pool_name": "pool", "pool_name": "pool", "db_name": "pool"}

_MAX_SERVICES = 12
_MOSTLY = 0.5
_SLOW_SCRAPE = 60
_Kept = tuple[tuple[str, str], ...]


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


Measured = tuple[ProbeJob, Series]  # the job is narrowed to the series' own service


def measure_all(measurer: Measurer, censuses: Sequence[FamilySeries], span: Span) -> list[Measured]:
    """In rounds: a probe waits while an earlier one may yet make it needless."""
    for member in (member for census in censuses for member in census.members):
        member.service = measurer.directory.key(member.sighting) or ""
    waiting = [
        ProbeJob(census, probe, [member for member in census.members if member.service])
        for census in censuses
        for probe in census.kit.probes
    ]
    filled: set[tuple[str, str]] = set()
    found: list[Measured] = []
    while waiting:
        hoped: set[tuple[str, str]] = set()
        ready, later = [], []
        for job in waiting:
            slot, also = job.probe.slot, job.probe.also_fills
            lacking = [m for m in job.members if (m.service, slot) not in filled]
            held = [m for m in lacking if (m.service, slot) in hoped]
            free = [m for m in lacking if (m.service, slot) not in hoped]
            hoped |= {(m.service, one) for m in lacking for one in (slot, also)}
            ready += [replace(job, members=free)] if free else []
            later += [replace(job, members=held)] if held else []
        for job, series in run_jobs(measurer, ready, span):
            filled |= {(series.service, job.probe.slot), (series.service, job.probe.also_fills)}
            found.append((job, series))
        waiting = later
    return found


def with_unclear_statuses(
    measurer: Measurer, measured: list[Measured], span: Span
) -> list[Measured]:
    """Adds the requests whose status is not understood, beside which a zero is no measurement."""
    jobs = [
        replace(job, probe=probe)
        for job, _ in measured
        if (requests := job.census.kit.requests) and job.probe.query == requests.error_ratio
        if (probe := unclear_probe(job.census.kit.family, requests))
    ]
    unclear = [one for one in run_jobs(measurer, merged(jobs), span) if one[1].values.any()]
    doubtful = {
        (id(job.census), series.service)
        for job, series in unclear
        if not is_redirect(series.labels)
    }
    return unclear + [
        (job, series)
        for job, series in measured
        if series.requests is None
        or series.values.any()
        or (id(job.census), series.service) not in doubtful
    ]


def run_jobs(measurer: Measurer, jobs: Sequence[ProbeJob], span: Span) -> list[Measured]:
    def run(job: ProbeJob) -> list[Measured]:
        context, measure = measurer.api.context, job.probe.meaning.measure
        try:
            return measurer.series(job, span)
        except SourceError as error:
            failures.append(error)
            context.note_gap(f"Could not measure {measure}: {error}", partial=True)
        except OutOfTimeError:
            late.append(measure)
        return []

    late: list[str] = []
    failures: list[SourceError] = []
    cohorts = [cohort for job in jobs for cohort in job.cohorts(span)]
    answers = side_by_side(run, cohorts, PARALLEL_QUERIES)
    # A server that answers nothing is down, and that is no gap in an otherwise good result.
    if len(failures) == len(cohorts) > 1 and not isinstance(failures[0], QueryRefusedError):
        raise failures[0]
    if late:
        text = f"Ran out of time to measure {listed(list(dict.fromkeys(late)))}. Raise --timeout."
        measurer.api.context.note_gap(text, partial=True)
    return [measured for answer in answers for measured in answer]


def merged(jobs: Sequence[ProbeJob]) -> list[ProbeJob]:
    """One job for those that differ only in their members."""
    members: dict[object, tuple[ProbeJob, dict[int, FamilyMember]]] = {}
    for job in jobs:
        _, own = members.setdefault((id(job.census), job.probe, job.narrowed), (job, {}))
        own |= {id(member): member for member in job.members}
    return [replace(job, members=list(own.values())) for job, own in members.values()]


class Targets(NamedTuple):
    matchers: tuple[str, ...]
    scrape: int
    census: FamilySeries | None = None


def failing_targets(
    measurer: Measurer,
    censuses: Sequence[FamilySeries],
    labelling: Labelling,
    filters: Sequence[str],
    span: Span,
) -> dict[str, Targets]:
    """The services of which some scrape failed, the worst hit first."""
    if not measurer.dialect.has("up"):
        return {}
    reach, end = math.ceil(span.seconds), span.end // 1
    promql = measurer.dialect.selector(
        "min_over_time(up{$where}[$range]) == 0", QueryShape([], [], reach, reach)
    )
    rows = measurer.api.query_range(promql, Span(end, end), reach)
    failed = {(row.labels.get("job", ""), row.labels.get("instance", "")): row for row in rows}
    targets, scrapes = _own_targets(censuses)
    shares = {name: len(own & failed.keys()) / len(own) for name, own in targets.items()}
    found = {}
    for service in sorted(filter(shares.__getitem__, shares), key=lambda one: (-shares[one], one)):
        jobs, instances = map(set, zip(*targets[service], strict=True))
        matchers = any_of("job", jobs), any_of("instance", instances)
        found[service] = Targets(matchers, *scrapes[service])
    # What has been down all along is in no census.
    heard = {target for one in censuses for member in one.members for target in member.targets}
    for labels in (with_workloads(row.labels) for key, row in failed.items() if key not in heard):
        sighting = labelling.sighting(labels)
        if not sighting or (filters and not measurer.directory.knows(sighting)):
            continue
        own = [labelling.naming(labels) or "job", *labelling.address_labels]
        if (name := measurer.directory.key(sighting)) and name not in targets:
            unheard = tuple(matcher_for(one, [labels[one]]) for one in own if one in labels)
            found[name] = Targets(unheard, _SLOW_SCRAPE)
    if len(found) > _MAX_SERVICES:
        text = (
            f"Some scrapes also failed for {counted(len(found) - _MAX_SERVICES, 'more service')}."
        )
        measurer.api.context.note_gap(text, blind=True)
    return dict(list(found.items())[:_MAX_SERVICES])


def downtimes(measurer: Measurer, failing: Mapping[str, Targets], span: Span) -> list[Series]:
    def measure(service: str) -> list[Series]:
        matchers, scrape, census = failing[service]
        grid = grid_for(census.covered(span) if census else span, scrape)
        query = measurer.dialect.selector("1 - max(up{$where})", QueryShape([], matchers, 0, 0))
        return [
            Series(
                service,
                Signal.CRASH,
                "downtime",
                Unit.RATIO,
                times,
                values,
                query,
                above=_MOSTLY,
                subtype=Subtype.SCRAPES_FAIL,
            )
            for _, times, values in measurer.api.query_range(query, grid.span, grid.step)
        ]

    answers = side_by_side(measure, list(failing), PARALLEL_QUERIES)
    return [series for answer in answers for series in answer]


def _own_targets(
    censuses: Sequence[FamilySeries],
) -> tuple[dict[str, set[tuple[str, str]]], dict[str, tuple[int, FamilySeries]]]:
    """A target that reports on several services of a family is an exporter, such as a kubelet."""
    targets: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    scrapes = {}
    for census in censuses:
        owners = defaultdict(set)
        for member in census.members:
            for target in member.targets:
                owners[target].add(member.service)
        for member in census.members if census.kit.family.is_scraped_from_the_service else ():
            own = {target for target in member.targets if len(owners[target]) == 1}
            if own and member.service:
                targets[member.service] |= own
                scrapes[member.service] = member.scrape, census
    return targets, scrapes
