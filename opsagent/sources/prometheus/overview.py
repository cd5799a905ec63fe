"""Fetches one series for each service and signal."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller
from statistics import median_low
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.products import is_exporter, without_exporter
from opsagent.domain.signals import Series, Signal, Subtype, median
from opsagent.errors import OutOfTimeError, QueryRefusedError, SourceError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import (
    POD_LABELS,
    POD_SUFFIX,
    Labelling,
    ServiceDirectory,
    with_workloads,
)
from opsagent.sources.matchers import Matcher, alternatives, any_of, is_redirect, quoted
from opsagent.sources.prometheus.api import (
    Grid,
    PrometheusApi,
    Row,
    combine_rows,
    divide_rows,
    grid_for,
)
from opsagent.sources.prometheus.catalogue import Probe, unclear_probe
from opsagent.sources.prometheus.discovery import FamilyMember, FamilySeries
from opsagent.sources.prometheus.limits import MAX_GROUP_SIZE, Answers, in_groups, narrower_may_fit
from opsagent.sources.prometheus.promql import WORKLOAD, Dialect, QueryShape
from opsagent.sources.prometheus.splitting import SplitQuery
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit, counted, listed

_ADDITIVE_QUERY = re.compile(r"(\d+ \* )?sum by (?:(?! / [^\d]).)*")
_LABEL_ALIASES = {"db_client_connection_pool_name": "pool", "pool_name": "pool", "db_name": "pool"}

_MAX_FAILING_SERVICES = 12
_DOWNTIME_THRESHOLD = 0.5
_FALLBACK_SCRAPE_SECONDS = 60
_MIN_TIMEOUT_SECONDS = 0.9  # hardly any scrape timeout is set below one second
FAILED_SCRAPES = {
    Subtype.SCRAPES_FAIL: "downtime",
    Subtype.SCRAPES_TIME_OUT: "share of scrapes that timed out",
    Subtype.EXPORTER_DOWN: "share of its exporter's scrapes that failed",
}
_Labels = tuple[tuple[str, str], ...]
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class ProbeJob:
    """One probe, to be run for some of a family's members."""

    discovery: FamilySeries
    probe: Probe
    members: Sequence[FamilyMember]
    narrowed: tuple[str, ...] = ()  # further matchers
    labels: Mapping[str, str] = field(default_factory=dict)  # the replica or endpoint selected

    def grid(self, span: Span) -> Grid:
        return grid_for(self.discovery.covered(span), max(member.scrape for member in self.members))

    def of_services(self, services: Sequence[str]) -> "ProbeJob":
        return replace(self, members=[m for m in self.members if m.service in services])

    def batches(self, span: Span) -> list["ProbeJob"]:
        """Split off slowly scraped services, so that they do not coarsen the step of the rest."""
        usual = grid_for(span, median_low(member.scrape for member in self.members)).step
        lagging = {member.service for member in self.members if member.scrape > usual}
        quick = [member for member in self.members if member.service not in lagging]
        slow = [member for member in self.members if member.service in lagging]
        return [replace(self, members=members) for members in (quick, slow) if members]


Measured = tuple[ProbeJob, Series]  # the job is narrowed to the series' own service


@dataclass(frozen=True)
class Measurer:
    """Runs probe jobs and turns their rows into series."""

    api: PrometheusApi
    dialect: Dialect
    directory: ServiceDirectory
    _answers: dict[object, Future[list[Row]]] = field(default_factory=dict)

    def rows(
        self, job: ProbeJob, query: str, grid: Grid, also_by: Sequence[str]
    ) -> Iterator[tuple[FamilyMember, Row]]:
        discovery = job.discovery
        grouping = [grouped(label) for label in discovery.labels]
        matchers = [*discovery.matchers, *_member_matchers(job.members, discovery), *job.narrowed]
        by = list(dict.fromkeys([*grouping, *also_by]))
        shape = QueryShape(by, matchers, grid.window, grid.step, discovery.copies)
        members = {tuple(member.labels.values()): member for member in job.members}
        for row in self._cached_query(self.dialect.render(query, shape), grid):
            if member := members.get(tuple(row.labels.get(label, "") for label in grouping)):
                yield member, row

    def series(self, job: ProbeJob, span: Span) -> list[tuple[ProbeJob, Series]]:
        """Run a job, and return each series with a copy of the job for its service alone."""
        grid, probe = job.grid(span), job.probe
        totals: Mapping[tuple[str, _Labels], Row] = {}
        if probe.quotient:
            top, bottom = (self._by_service(job, query, grid) for query in probe.quotient)
            # A missing failure series means zero, but a missing duration is unknown.
            absent = 0.0 if probe.meaning.unit is Unit.RATIO else math.nan
            totals = bottom if probe.meaning.unit is Unit.RATIO else {}
            rows = {key: divide_rows(top.get(key), row, absent) for key, row in bottom.items()}
        else:
            rows = self._by_service(job, probe.query, grid)
        members = defaultdict(list)
        for member in job.members:
            members[member.service].append(member)
        measured = []
        for (service, kept), row in rows.items():
            if len(row.times):
                service_job = replace(job, members=members[service])
                series = self._series(service_job, grid, kept, row)
                if whole := totals.get((service, kept)):
                    requests = np.interp(row.times, whole.times, whole.values)
                    series = replace(series, requests=requests)
                measured.append((service_job, series))
        return measured

    def _by_service(self, job: ProbeJob, query: str, grid: Grid) -> dict[tuple[str, _Labels], Row]:
        """Merge each service's rows. It may have several sets of labels, as after a rollout."""
        parts = defaultdict(list)
        for member, row in self.rows(job, query, grid, job.probe.keep):
            kept = tuple((key, row.labels[key]) for key in job.probe.keep if key in row.labels)
            parts[member.service, kept].append(row)
        additive = bool(_ADDITIVE_QUERY.fullmatch(query))
        return {key: combine_rows(rows, additive) for key, rows in parts.items()}

    def _cached_query(self, promql: str, grid: Grid) -> list[Row]:
        """Run a query only once, even if several threads need its answer."""
        future: Future[list[Row]] = Future()
        if (answer := self._answers.setdefault((promql, grid), future)) is future:
            try:
                future.set_result(self.api.query_range(promql, grid.span, grid.step))
            except BaseException as error:  # noqa: BLE001 - re-raised in each waiting thread
                future.set_exception(error)
        return answer.result()

    def _series(self, job: ProbeJob, grid: Grid, kept: _Labels, row: Row) -> Series:
        probe, meaning, discovery = job.probe, job.probe.meaning, job.discovery
        # The same query, narrowed to this one series, for a person to paste.
        values = {key: sorted({m.labels[key] for m in job.members}) for key in discovery.labels}
        matchers = [matcher_for(label, choices) for label, choices in values.items()]
        matchers += [any_of(label, [value]) for label, value in kept]
        matchers += [*discovery.matchers, *job.narrowed]
        by = [
            label
            for label, choices in values.items()
            if len(choices) == 1 and choices[0] and label not in POD_LABELS
        ]
        query = self.dialect.render(
            probe.query, QueryShape(by, matchers, grid.window, grid.step, discovery.copies)
        )
        labels = {_LABEL_ALIASES.get(label, label): value for label, value in kept}
        measure = meaning.measure
        if meaning.subtype is Subtype.PROBE:
            labels = {"url": labels.get("instance", "")}
        if meaning.subtype in (Subtype.PROBE, Subtype.CONNECTION_HOLDER):
            measure += f" of {', '.join(labels.values())}"
        is_rate = "$range" in probe.query or "$native" in probe.query
        return Series(
            job.members[0].service,
            meaning.signal,
            measure,
            meaning.unit,
            row.times,
            meaning.convert(row.values),
            query,
            labels | {**job.labels},
            grid.smear if is_rate else max(1, math.ceil(probe.blur / grid.step)),
            probe.above,
            meaning.subtype,
            meaning.quantile,
        )


def measure_all(
    measurer: Measurer,
    discoveries: Sequence[FamilySeries],
    span: Span,
    is_wanted: Callable[[Probe, str], bool],
) -> list[Measured]:
    """Measure each signal of each service once, from the first family that has it.

    Probes run in rounds. A probe waits while an earlier one may still fill its slot.
    """
    for member in (member for discovery in discoveries for member in discovery.members):
        member.service = measurer.directory.key(member.sighting) or ""
    waiting = [
        ProbeJob(discovery, probe, [m for m in named if is_wanted(probe, m.service)])
        for discovery in discoveries
        for named in [[member for member in discovery.members if member.service]]
        for probe in discovery.queries.probes
    ]
    filled: set[tuple[str, str]] = set()
    measured: list[Measured] = []
    while waiting:
        claimed: set[tuple[str, str]] = set()
        ready, later = [], []
        for job in waiting:
            slot, also = job.probe.slot, job.probe.also_fills
            lacking = [m for m in job.members if (m.service, slot) not in filled]
            postponed = [m for m in lacking if (m.service, slot) in claimed]
            free = [m for m in lacking if (m.service, slot) not in claimed]
            claimed |= {(m.service, name) for m in lacking for name in (slot, also)}
            ready += [replace(job, members=free)] if free else []
            later += [replace(job, members=postponed)] if postponed else []
        for job, series in run_jobs(measurer, ready, span):
            filled |= {(series.service, job.probe.slot), (series.service, job.probe.also_fills)}
            measured.append((job, series))
        waiting = later
    return measured


def with_unclear_statuses(
    measurer: Measurer, measured: list[Measured], span: Span
) -> list[Measured]:
    """Add the requests whose status is not understood, and drop zero error rates beside them."""
    jobs = [
        replace(job, probe=probe)
        for job, _ in measured
        if (requests := job.discovery.queries.requests) and job.probe.query == requests.error_ratio
        if (probe := unclear_probe(job.discovery.queries.family, requests))
    ]
    unclear = [pair for pair in run_jobs(measurer, merge_jobs(jobs), span) if pair[1].values.any()]
    doubtful = {
        (id(job.discovery), series.service)
        for job, series in unclear
        if not is_redirect(series.labels)
    }
    return unclear + [
        (job, series)
        for job, series in measured
        if series.requests is None
        or series.values.any()
        or (id(job.discovery), series.service) not in doubtful
    ]


def run_jobs(measurer: Measurer, jobs: Sequence[ProbeJob], span: Span) -> list[Measured]:
    """Run jobs in parallel. A failure becomes a gap, unless the server answers none of them."""

    def run(job: ProbeJob) -> list[Measured]:
        context, measure = measurer.api.context, job.probe.meaning.measure
        try:
            return measurer.series(job, span)
        except SourceError as error:
            if narrower_may_fit(error):
                refused.append(
                    Refused(job, f"measure {measure}", partial(measurer.series, span=span), error)
                )
            else:
                failures.append(error)
                context.note_gap(f"Could not measure {measure}: {error}", partial=True)
        except OutOfTimeError:
            late.append(measure)
        return []

    late: list[str] = []
    refused: list[Refused[Measured]] = []
    failures: list[SourceError] = []
    batches = [batch for job in jobs for batch in job.batches(span)]
    answers = side_by_side(run, batches, PARALLEL_QUERIES)
    # If every query failed, the server is down: that is an error, not a gap.
    if len(failures) == len(batches) > 1 and not isinstance(failures[0], QueryRefusedError):
        raise failures[0]
    if late:
        text = f"Ran out of time to measure {listed(list(dict.fromkeys(late)))}. Raise --timeout."
        measurer.api.context.note_gap(text, partial=True)
    order = {id(batch): index for index, batch in enumerate(batches)}
    refused.sort(key=lambda refusal: order[id(refusal.job)])
    answers.append(by_service_groups(refused, measurer.api.context))
    return [measured for answer in answers for measured in answer]


@dataclass(frozen=True)
class Refused(Generic[_Result]):
    """A job that was over a server's limit for all its services at once."""

    job: ProbeJob
    action: str  # completes "Could not ..."
    run: Callable[[ProbeJob], Iterable[_Result]]
    error: SourceError

    def for_services(self, wanted: Callable[[str], bool]) -> Answers[str, _Result]:
        services = sorted({member.service for member in self.job.members})
        chosen = list(filter(wanted, services))
        # A job's own services may be fewer than its query selected, so even one is tried again.
        size = min(len(chosen), (len(services) + 1) // 2)
        return in_groups(chosen, lambda group: self.run(self.job.of_services(group)), size)


def by_service_groups(refused: Sequence[Refused[_Result]], context: Context) -> list[_Result]:
    """Run jobs again for the services asked about, then their neighbours, and then the others."""
    rank = dict.fromkeys(context.neighbours, 1) | dict.fromkeys(context.asked_about, 0)
    # All jobs finish one stage before any starts the next, in case the time runs out.
    stages = [
        side_by_side(
            methodcaller("for_services", lambda name, stage=stage: rank.get(name, 2) == stage),
            refused,
            PARALLEL_QUERIES,
        )
        for stage in range(3)
    ]
    for refusal, *answers in zip(refused, *stages, strict=True):
        if unread := [service for answer in answers for service in answer.unread]:
            error = next(answer.error for answer in answers if answer.error)
            reason = f"{refusal.error} {error}" if isinstance(error, OutOfTimeError) else error
            text = context.mask(f"Could not {refusal.action} of {listed(unread)}: {reason}")
            # A question about other services can still be answered in full.
            needed = not context.asked_about or not rank.keys().isdisjoint(unread)
            services, counts = tuple(map(context.mask, unread)), not context.optional
            context.gaps.append(
                Gap(text=text, partial=needed and counts, blind=counts, services=services)
            )
    return [result for stage in stages for answer in stage for result in answer.results]


def merge_jobs(jobs: Sequence[ProbeJob]) -> list[ProbeJob]:
    """Merge jobs that differ only in their members."""
    members: dict[object, tuple[ProbeJob, dict[int, FamilyMember]]] = {}
    for job in jobs:
        _, by_id = members.setdefault((id(job.discovery), job.probe, job.narrowed), (job, {}))
        by_id |= {id(member): member for member in job.members}
    return [replace(job, members=list(by_id.values())) for job, by_id in members.values()]


class Targets(NamedTuple):
    matchers: tuple[str, ...]
    scrape: int
    discovery: FamilySeries | None = None
    is_exporter: bool = False


def failing_targets(
    measurer: Measurer,
    discoveries: Sequence[FamilySeries],
    labelling: Labelling,
    filters: Sequence[Matcher],
    span: Span,
) -> dict[str, Targets]:
    """Return the services that had a failed scrape, worst affected first."""
    if not measurer.dialect.has("up"):
        return {}
    seconds, end = math.ceil(span.seconds), span.end // 1
    api, dialect = measurer.api, measurer.dialect
    # A filter's label may be on a service's own metrics only, and not on its `up`.
    wanted = tuple(str(matcher.or_absent()) for matcher in filters)

    def ask(*narrowed: str) -> list[Row]:
        shape = QueryShape([], [*wanted, *narrowed], seconds, seconds)
        promql = dialect.selector("min_over_time(up{$where}[$range]) == 0", shape)
        return api.query_range(promql, Span(end, end), seconds)

    rows = SplitQuery(api, dialect, span, "up{$where}", ["instance"], ask).rows()
    failed = {(row.labels.get("job", ""), row.labels.get("instance", "")): row for row in rows}
    targets, scrapes = _service_targets(discoveries)
    shares = {name: len(owned & failed.keys()) / len(owned) for name, owned in targets.items()}
    exporters = {
        target
        for discovery in discoveries
        for member in (discovery.members if discovery.queries.family.exporter else ())
        for target in member.targets
    }
    failing = {}
    for service in sorted(filter(shares.__getitem__, shares), key=lambda key: (-shares[key], key)):
        # A probe, or a host of the same name, is up even when the service's own scrapes fail.
        own = targets[service] - exporters
        jobs, instances = map(set, zip(*(own or targets[service]), strict=True))
        matchers = any_of("job", jobs), any_of("instance", instances)
        scrape, discovery = scrapes[service]
        failing[service] = Targets(matchers, scrape, discovery, not own)
    # A target that was down for the whole span has no series, so discovery missed it.
    members = (member for discovery in discoveries for member in discovery.members)
    known = {target for member in members for target in member.targets}
    for labels in (with_workloads(row.labels) for key, row in failed.items() if key not in known):
        sighting = labelling.sighting(labels)
        if not sighting or (filters and not measurer.directory.knows(sighting)):
            continue
        identifying = [labelling.naming(labels) or "job", *labelling.address_labels]
        if exports := is_exporter(sighting.name):
            sighting = sighting._replace(name=without_exporter(sighting.name))
        if (name := measurer.directory.key(sighting)) and name not in targets:
            where = tuple(matcher_for(key, [labels[key]]) for key in identifying if key in labels)
            failing[name] = Targets(where, _FALLBACK_SCRAPE_SECONDS, None, exports)
    if len(failing) > _MAX_FAILING_SERVICES:
        others = counted(len(failing) - _MAX_FAILING_SERVICES, "more service")
        measurer.api.context.note_gap(f"Some scrapes also failed for {others}.", blind=True)
    return dict(list(failing.items())[:_MAX_FAILING_SERVICES])


def downtimes(measurer: Measurer, failing: Mapping[str, Targets], span: Span) -> list[Series]:
    """Return for each service a series that is 1 while all its replicas fail their scrapes."""

    def measure(service: str) -> list[Series]:
        matchers, scrape, discovery, exports = failing[service]
        grid = grid_for(discovery.covered(span) if discovery else span, scrape)
        shape = QueryShape([], matchers, 0, 0)
        # No replica of a datastore stands in for its primary, so one lost exporter counts.
        template = "1 - min(up{$where})" if exports else "1 - max(up{$where})"
        query = measurer.dialect.selector(template, shape)
        if not (rows := measurer.api.query_range(query, grid.span, grid.step)):
            return []
        [(_, times, values)] = rows
        subtype = Subtype.EXPORTER_DOWN if exports else Subtype.SCRAPES_FAIL
        if values.any() and not exports and _timed_out(measurer, shape, grid):
            subtype = Subtype.SCRAPES_TIME_OUT
        series = Series(
            service, Signal.CRASH, FAILED_SCRAPES[subtype], Unit.RATIO, times, values, query
        )
        return [replace(series, above=_DOWNTIME_THRESHOLD, subtype=subtype)]

    answers = side_by_side(measure, list(failing), PARALLEL_QUERIES)
    return [series for answer in answers for series in answer]


def _timed_out(measurer: Measurer, shape: QueryShape, grid: Grid) -> bool:
    """Return whether most failed scrapes waited in vain. A stopped process refuses them at once."""
    if not measurer.dialect.has("scrape_duration_seconds"):
        return False
    template = "min(scrape_duration_seconds{$where} and up{$where} == 0)"
    rows = measurer.api.query_range(
        measurer.dialect.selector(template, shape), grid.span, grid.step
    )
    return any(median(row.values) >= _MIN_TIMEOUT_SECONDS for row in rows)


def grouped(label: str) -> str:
    """Return the label to group by. Pods are grouped by their workload."""
    return WORKLOAD + label if label in POD_LABELS else label


def matcher_for(label: str, values: Sequence[str]) -> str:
    """Return a matcher for these values. For a pod label, the values are workloads."""
    if label in POD_LABELS:
        return f"{label}=~{quoted(f'(?:{alternatives(values)}){POD_SUFFIX}')}"
    return any_of(label, values)


def _member_matchers(members: Sequence[FamilyMember], discovery: FamilySeries) -> Iterator[str]:
    """Yield matchers that select at least these members."""
    for label in discovery.labels:
        values = {member.labels[label] for member in members}
        all_values = {member.labels[label] for member in discovery.members}
        if (values != all_values or discovery.unread) and len(values) <= MAX_GROUP_SIZE:
            yield matcher_for(label, sorted(values))


def _service_targets(
    discoveries: Sequence[FamilySeries],
) -> tuple[dict[str, set[tuple[str, str]]], dict[str, tuple[int, FamilySeries]]]:
    """Return each service's targets and scrape interval, leaving out exporters.

    A target that reports on several services of a family is an exporter, such as a kubelet.
    """
    targets: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    scrapes = {}
    for discovery in discoveries:
        family = discovery.queries.family
        if not (family.is_scraped_from_the_service or family.exporter):
            continue
        owners = defaultdict(set)
        for member in discovery.members:
            for target in member.targets:
                owners[target].add(member.service)
        for member in discovery.members:
            exclusive = {target for target in member.targets if len(owners[target]) == 1}
            if exclusive and member.service:
                targets[member.service] |= exclusive
                scrapes[member.service] = member.scrape, discovery
    return targets, scrapes
