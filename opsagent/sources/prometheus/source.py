"""Prometheus as a metric source, with its alerts and with PromQL for plugins."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from opsagent.domain.answer import Figure, FigureRequest
from opsagent.domain.events import Context
from opsagent.domain.evidence import HEARTBEATS, NO_SEVERITY, Alert
from opsagent.domain.signals import CAUSES, Floats, Series, Signal, Subtype
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.http.client import HttpClient
from opsagent.sources.alerts import fired_in, subjects_of, unbroken
from opsagent.sources.identity import (
    NAMESPACE_LABELS,
    POD_LABELS,
    POD_SUFFIX,
    SERVICE_LABELS,
    Labelling,
    ServiceDirectory,
    with_workloads,
)
from opsagent.sources.matchers import Matcher, alternatives, any_of, quoted, unusable_notes, usable
from opsagent.sources.metric_names import is_counter
from opsagent.sources.prometheus.api import (
    USUAL_SCRAPE,
    Dialect,
    PrometheusApi,
    QueryShape,
    Row,
    grid_for,
    metrics_in,
)
from opsagent.sources.prometheus.catalogue import Family, first_failures_probe
from opsagent.sources.prometheus.discovery import FamilySeries, Inventory, SeriesDiscovery
from opsagent.sources.prometheus.drilldown import (
    bad_replicas,
    bad_request_parts,
    deferred,
    limit_jobs,
    tail_jobs,
    with_p99_deferred,
)
from opsagent.sources.prometheus.overview import (
    Measured,
    Measurer,
    ProbeJob,
    Targets,
    downtimes,
    failing_targets,
    measure_all,
    merged,
    run_jobs,
    with_unclear_statuses,
)
from opsagent.util.units import Span, Unit, counted, listed, round_step

_MAX_RESOURCES_SPLIT = 3
_SHARE_OF_TIME_LEFT = 0.8
_MAX_UNKNOWN_METRICS = 400

# The limit for one name keeps a storm from crowding out all other alerts.
_MAX, _MAX_OF_A_NAME = 200, 50
_POINTS = 480
_MAX_SPELLS = 3  # of an alert that flaps: its first ones and its last
_STANDING = -2
_FIRING = 'alertstate="firing"'


class MetricRow(NamedTuple):
    service: str
    labels: Mapping[str, str]
    times: Floats
    values: Floats


@dataclass(frozen=True)
class DirectPromql:
    """One tenant of the run's Prometheus."""

    # The label that `by_workload` and `as_workload` write, so that no answer need go by pod.
    WORKLOAD: ClassVar[str] = "opsagent_workload"

    name: str
    _server: HttpClient
    _directory: ServiceDirectory
    _labelling: Labelling
    _matchers: Sequence[Matcher]

    @property
    def service_labels(self) -> list[str]:
        """For `by (…)`: those that may name a service, after `by_workload`."""
        return [*(one for one in self._labelling.service if one not in POD_LABELS), self.WORKLOAD]

    @property
    def place_labels(self) -> list[str]:
        """For `by (…)`: those that tell namesakes apart, such as the namespace."""
        return self._labelling.address_labels

    def by_workload(self, promql: str) -> str:
        """Labels each series of a pod with the pod's deployment, stateful set or job."""
        for label in reversed(POD_LABELS):
            promql = self.as_workload(promql, label, f"(.+?){POD_SUFFIX}")
        return promql

    def as_workload(self, promql: str, label: str, pattern: str = "(.+)") -> str:
        """Takes the workload's name from the pattern's first group in this label."""
        return f'label_replace({promql}, "{self.WORKLOAD}", "$1", "{label}", "{pattern}")'

    def matchers(self, span: Span, context: Context) -> list[str]:
        """What --label adds to every selector."""
        if not self._matchers:
            return []
        return usable(self._matchers, PrometheusApi(self._server, context).label_names(span))

    def metric_names(self, span: Span, selectors: Sequence[str], context: Context) -> set[str]:
        return PrometheusApi(self._server, context).metric_names(span, selectors)

    def rows(self, promql: str, span: Span, step: int, context: Context) -> list[MetricRow]:
        """Leaves out rows that name no service, or one that the run does not cover."""
        found = []
        labelling = replace(self._labelling, service=(*self._labelling.service, "pod"))
        for row in PrometheusApi(self._server, context).query_range(promql, span, step):
            labels = with_workloads(row.labels)
            if workload := labels.get(self.WORKLOAD):
                labels["pod"] = workload
            sighting = labelling.sighting(labels)
            known = sighting and self._directory.knows(sighting)
            if known and (service := self._directory.key(sighting)):
                found.append(MetricRow(service, *row))
        return found


class Prometheus:
    """Serves one run: it keeps what it has learnt about the span that it was first asked about."""

    def __init__(
        self,
        server: HttpClient,
        directory: ServiceDirectory,
        families: Mapping[str, Family],
        service_label: str | None = None,
        matchers: Sequence[Matcher] = (),
        tenant: str = "",
    ) -> None:
        self.name = server.name
        self._server, self._directory, self._families = server, directory, families
        self._label, self._matchers, self._tenant = service_label, matchers, tenant
        self._inventory: Inventory | None = None
        self._lock = threading.Lock()
        self._failing: dict[str, Targets] = {}
        self._overview: list[Measured] = []
        self._jobs: defaultdict[object, list[ProbeJob]] = defaultdict(list)  # by a series' identity

    def services(self, span: Span, context: Context) -> set[str]:
        _, censuses = self._survey(span, context)
        return {member.sighting.name for census in censuses for member in census.members}

    def labels_used(self, span: Span, context: Context) -> dict[str, list[str]]:
        _, censuses = self._survey(span, context)
        return {census.kit.name: list(census.labels) for census in censuses}

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        if like is not None:
            jobs = merged([job for series in like for job in self._jobs[series.identity]])
            down = {one.service for one in like if one.subtype is Subtype.SCRAPES_FAIL}
            down &= self._failing.keys()
            if not (jobs or down):
                return []
            measurer = self._measurer(context)
            again = [series for _, series in run_jobs(measurer, jobs, span)]
            return again + downtimes(
                measurer, {one: self._failing[one] for one in sorted(down)}, span
            )
        inventory, censuses = self._survey(span, context)
        for gap in inventory.gaps:
            context.note_gap(gap.text, partial=gap.partial, signal=gap.signal)
        for note in unusable_notes(self.name, self._matchers, inventory.dialect.labels):
            context.note_gap(note)
        censuses = list(map(with_p99_deferred, censuses))
        # A slow query must not cost the answers that did come.
        with context.sooner(_SHARE_OF_TIME_LEFT) as hurried:
            self._overview = measure_all(self._measurer(hurried), censuses, span)
            if not self._overview:
                hurried.deadline.check()
        with context.sooner(_SHARE_OF_TIME_LEFT) as hurried:
            self._overview = with_unclear_statuses(self._measurer(hurried), self._overview, span)
        found = self._remembered(self._overview)
        try:
            with context.sooner(_SHARE_OF_TIME_LEFT) as hurried:
                measurer = self._measurer(hurried)
                filters = usable(self._matchers, inventory.dialect.labels)
                self._failing = failing_targets(measurer, censuses, self._labelling, filters, span)
                return found + downtimes(measurer, self._failing, span)
        except (SourceError, OutOfTimeError) as error:
            context.note_gap(f"Could not measure downtime: {error}", partial=True)
            return found

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        if not self._overview:
            return []
        measurer = self._measurer(context)
        traffic = [
            job
            for job, series in self._overview
            if job.census.kit.requests and series.signal is Signal.TRAFFIC
        ]
        jobs = tail_jobs(self._overview, moved, window)
        jobs += bad_request_parts(measurer, merged(traffic), span, window)
        resources = [j for one in moved if one.signal in CAUSES for j in self._jobs[one.identity]]
        for job in resources[:_MAX_RESOURCES_SPLIT]:
            jobs += bad_replicas(measurer, job, span, window)
        jobs += limit_jobs(resources, measurer.dialect)
        return self._remembered(run_jobs(measurer, merged(jobs), span))

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        from opsagent.sources.prometheus.drilldown import unknown_series

        if not (inventory := self._inventory):
            return []
        measurer, dialect = self._measurer(context), inventory.dialect
        own = [one for one in self._overview if one[1].service in services or not services]
        done = {(job.probe, job.members[0].service) for some in self._jobs.values() for job in some}
        jobs = [
            replace(job, probe=p99)
            for job, series, p99 in deferred(own)
            if (p99, series.service) not in done
        ]
        unlabelled = []
        for job, series in own:
            kit = job.census.kit
            if series.subtype is Subtype.UNKNOWN_STATUS and not series.labels:
                unlabelled.append(dialect.stored_as(metrics_in(kit.witness)[0]))
            if kit.requests and job.probe.query == kit.requests.error_ratio:
                probe = first_failures_probe(kit.family, kit.requests)
                jobs += [replace(job, probe=probe)] if probe else []
        found = self._remembered(run_jobs(measurer, merged(jobs), span))
        names = list(dict.fromkeys([*filter(is_counter, unlabelled), *inventory.unknown]))
        if skipped := names[_MAX_UNKNOWN_METRICS:]:
            context.note_gap(
                f"Did not check {counted(len(skipped), 'metric')} of unknown meaning, past the "
                f"limit of {_MAX_UNKNOWN_METRICS}: {listed(skipped)}."
            )
        matchers = usable(self._matchers, dialect.labels)
        try:
            wanted = names[:_MAX_UNKNOWN_METRICS]
            found += unknown_series(measurer, self._labelling, wanted, matchers, span)
        except SourceError as error:
            text = f"Could not check the metrics of unknown meaning: {error}"
            context.note_gap(text, blind=True)
        return [one for one in found if one.service in services or not services]

    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        from opsagent.sources.prometheus.instant import figures_of

        inventory, censuses = self._survey(
            self._inventory.span if self._inventory else window, context
        )
        for gap in (gap for gap in inventory.gaps if gap.partial):
            context.note_gap(gap.text, partial=True)
        for note in unusable_notes(self.name, self._matchers, inventory.dialect.labels):
            context.note_gap(note)
        return figures_of(self._measurer(context), censuses, wanted, services, window)

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        if not (self._inventory and (dialect := self._inventory.dialect).has("ALERTS")):
            return []

        api, matchers = PrometheusApi(self._server, context), usable(self._matchers, dialect.labels)
        own = [self._label] if self._label else []
        finder = AlertFinder(api, dialect, self._directory, matchers, own, self._tenant)
        return finder.fired(span, window)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        return PrometheusApi(self._server, context).metric_names(span)

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        from opsagent.sources.prometheus.api import vet

        vet(promql, span)
        grid = grid_for(span, USUAL_SCRAPE)
        rows = PrometheusApi(self._server, context).query_range(promql, grid.span, grid.step)
        found = []
        for labels, times, values in rows:
            sighting = self._labelling.sighting(with_workloads(labels))
            if service := self._directory.key(sighting) if sighting else "all":
                signal, unit = Signal.OTHER, Unit.UNKNOWN
                found.append(Series(service, signal, "value", unit, times, values, promql, labels))
        return found

    @property
    def direct(self) -> DirectPromql:
        return DirectPromql(
            self.name, self._server, self._directory, self._labelling, self._matchers
        )

    @property
    def _service_labels(self) -> Sequence[str]:
        return (self._label,) if self._label else SERVICE_LABELS

    @property
    def _labelling(self) -> Labelling:
        return Labelling("Prometheus", self._service_labels, tenant=self._tenant)

    def _survey(self, span: Span, context: Context) -> tuple[Inventory, list[FamilySeries]]:
        api = PrometheusApi(self._server, context)
        with self._lock:
            if not self._inventory or self._inventory.span != span:
                self._inventory = Inventory.of(api, span, self._families, self._label)
            inventory, labels = self._inventory, self._inventory.dialect.labels
            matchers = usable(self._matchers, labels)
            taker = SeriesDiscovery(inventory.dialect, self._directory, matchers, self._tenant)
            censuses = inventory.censuses(
                api, taker, [one.label for one in self._matchers if one.label in labels]
            )
        if labels and labels.isdisjoint(self._service_labels) and (self._label or not censuses):
            raise SourceError(
                f"{self.name} has no service label such as "
                f"{' or '.join(self._service_labels[:3])}.",
                "Set OPSAGENT_PROMETHEUS_SERVICE_LABEL to the right one.",
            )
        return inventory, censuses

    def _measurer(self, context: Context) -> Measurer:
        assert self._inventory, "an overview comes first"
        api = PrometheusApi(self._server, context)
        return Measurer(api, self._inventory.dialect, self._directory)

    def _remembered(self, measured: Iterable[Measured]) -> list[Series]:
        found = []
        for job, series in measured:
            self._jobs[series.identity].append(job)
            found.append(series)
        return found


@dataclass(frozen=True)
class AlertFinder:
    api: PrometheusApi
    dialect: Dialect
    directory: ServiceDirectory
    matchers: Sequence[str]
    own_labels: Sequence[str]
    tenant: str

    def fired(self, span: Span, window: Span) -> list[Alert]:
        step, end = round_step(span.seconds / _POINTS), math.floor(span.end)
        grid = Span(end - math.ceil((end - span.start) / step) * step, end)
        rows = self.api.query_range(self._query(grid, window, step), grid, step, halvings=0)
        names = Counter(row.labels.get("alertname") for row in rows if not _is_standing(row))
        if names.total() >= _MAX or max(names.values(), default=0) >= _MAX_OF_A_NAME:
            self.api.context.note_gap(
                f"More alerts may have fired: at most {_MAX} are read, {_MAX_OF_A_NAME} of one "
                "name. Narrow the run with --namespace or --label."
            )
        # Each of a pair of servers has its own copy.
        once = {frozenset(self._labels(row).items()): row for row in rows}.values()
        found = []
        for row in (row for row in once if self._is_wanted(row.labels)):
            spells = [one for one in self._spells(row, step, grid) if fired_in(one, window)]
            found += spells[: _MAX_SPELLS - 1] + spells[_MAX_SPELLS - 1 :][-1:]
        return found

    def _query(self, grid: Span, window: Span, step: int) -> str:
        """At each step: the time of the last sample, or -1 if it fired only between two steps.

        Those that fired all along have limits of their own, and one point each.
        """
        firing, seconds = self._selector(), max(1, math.ceil(window.seconds))
        counts = " or ".join(
            f"count_over_time({self._selector(*place)}[{seconds}s] @ {grid.end:.0f})"
            for place in self._places()
        )
        moments = (grid.start, window.start, grid.end)
        standing = " and ".join(f"{firing} @ {moment:.0f}" for moment in moments)
        # Fixed in time, or each step could choose other series.
        new, old = (
            f"topk({_MAX}, topk by (alertname) ({_MAX_OF_A_NAME}, ({counts}) {how} ({standing})))"
            for how in ("unless", "and")
        )
        seen = f"timestamp({firing}) or -max_over_time({firing}[{step}s])"
        last_step = f"vector(time()) > {grid.end - step:.0f}"
        return f"(({seen}) and {new}) or (({old} * 0 + {_STANDING}) and on () ({last_step}))"

    def _selector(self, *more: str) -> str:
        real = f'alertname!~{quoted(alternatives(HEARTBEATS))},severity!="{NO_SEVERITY}"'
        shape = QueryShape([], [_FIRING, real, *self.matchers, *more], 0, 0)
        return self.dialect.selector("ALERTS{$where}", shape)

    def _places(self) -> list[list[str]]:
        """In one of the run's namespaces, by the first such label that it has; or in none."""
        if not self.directory.namespaces:
            return [[]]
        labels = [one for one in NAMESPACE_LABELS if one in self.dialect.labels]
        absent = [f'{label}=""' for label in labels]
        wanted = (any_of(label, self.directory.namespaces) for label in labels)
        return [*([*absent[:n], matcher] for n, matcher in enumerate(wanted)), absent]

    def _is_wanted(self, labels: Mapping[str, str]) -> bool:
        if not self.directory.namespaces or any(one in labels for one in NAMESPACE_LABELS):
            return True
        covered = {place.name for place in self.directory.places().values()}
        return not covered.isdisjoint(subjects_of(labels, self.own_labels))

    def _labels(self, row: Row) -> dict[str, str]:
        passing = ("__name__", "alertstate", *self.dialect.twins)
        return {name: value for name, value in row.labels.items() if name not in passing}

    def _spells(self, row: Row, step: int, grid: Span) -> Iterator[Alert]:
        labels = self._labels(row)
        matchers = [_FIRING, *(f"{name}={quoted(value)}" for name, value in labels.items())]
        query = self.dialect.selector("ALERTS{$where}", QueryShape([], matchers, 0, 0))
        for started, ended in _starts_and_ends(row, step, grid):
            yield Alert(
                name=labels.get("alertname", ""),
                labels=labels | ({"tenant": self.tenant} if self.tenant else {}),
                started=started,
                ended=ended,
                query=query,
            )


def _is_standing(row: Row) -> bool:
    return _STANDING in row.values[-1:]


def _starts_and_ends(row: Row, step: int, grid: Span) -> Iterator[tuple[float, float | None]]:
    if _is_standing(row):
        yield grid.start, None
        return
    for run in unbroken(row.times, step):
        times, stamps = row.times[run], row.values[run]
        started = float(stamps[0] if stamps[0] > 0 else times[0])
        goes_on = times[-1] > grid.end - step and stamps[-1] > 0
        yield started, None if goes_on else max(started, float(stamps.max()))
