"""Prometheus as a metric source, with its alerts and with PromQL for plugins."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import ClassVar, NamedTuple

from opsagent.domain.answer import Figure, FigureRequest
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.domain.signals import CAUSES, Floats, Series, Signal, Subtype
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.http.client import HttpClient
from opsagent.sources.identity import (
    POD_LABELS,
    POD_SUFFIX,
    SERVICE_LABELS,
    Labelling,
    ServiceDirectory,
    with_workloads,
)
from opsagent.sources.matchers import Matcher, any_of, quoted, unusable_notes, usable
from opsagent.sources.metric_names import is_counter
from opsagent.sources.prometheus.alerts import AlertFinder
from opsagent.sources.prometheus.api import DEFAULT_SCRAPE_SECONDS, PrometheusApi, grid_for
from opsagent.sources.prometheus.breakdowns import (
    Measure,
    named_series,
    part_series,
    request_measure,
)
from opsagent.sources.prometheus.catalogue import Family, Probe, first_failures_probe
from opsagent.sources.prometheus.collectors import collector_jobs
from opsagent.sources.prometheus.discovery import FamilySeries, SeriesDiscovery
from opsagent.sources.prometheus.drilldown import (
    deferred_p99,
    limit_jobs,
    p99_jobs,
    request_outlier_jobs,
    resource_outlier_jobs,
    unknown_series,
    with_p99_deferred,
)
from opsagent.sources.prometheus.instant import figures_of
from opsagent.sources.prometheus.inventory import Inventory
from opsagent.sources.prometheus.names import list_metrics
from opsagent.sources.prometheus.overview import (
    FAILED_SCRAPES,
    Measured,
    Measurer,
    ProbeJob,
    Targets,
    downtimes,
    failing_targets,
    measure_all,
    merge_jobs,
    run_jobs,
)
from opsagent.sources.prometheus.promql import (
    METRIC,
    check_query,
    in_batches,
    metrics_in,
    of_each,
)
from opsagent.sources.prometheus.rules import RuleReader
from opsagent.sources.prometheus.unlabelled import with_statuses
from opsagent.sources.protocols import RuleReading, Screened
from opsagent.util.units import Span, Unit, counted, listed

_MAX_RESOURCES_SPLIT = 3
_RESOURCES = (Signal.CPU, Signal.MEMORY, Signal.CONNECTION_POOL)
_SHARE_OF_TIME_LEFT = 0.8
_MAX_UNKNOWN_METRICS = 400


class MetricRow(NamedTuple):
    service: str
    labels: Mapping[str, str]
    times: Floats
    values: Floats


@dataclass(frozen=True)
class DirectPromql:
    """Runs a plugin's PromQL unchanged on one tenant, and attributes each row to a service."""

    # The label that `by_workload` and `as_workload` write, so queries need not group by pod.
    WORKLOAD: ClassVar[str] = "opsagent_workload"
    METRIC: ClassVar[str] = METRIC  # the label that `of_metrics` writes

    name: str
    _server: HttpClient
    _directory: ServiceDirectory
    _labelling: Labelling
    _matchers: Sequence[Matcher]
    _inventory: Callable[[], Inventory | None]  # none before the run has discovered its services

    @property
    def service_labels(self) -> list[str]:
        """The labels that may name a service, for use in `by (…)` after `by_workload`."""
        present = self._present(self._labelling.service)
        return [*(key for key in present if key not in POD_LABELS), self.WORKLOAD]

    @property
    def place_labels(self) -> list[str]:
        """The labels that tell namesakes apart, such as the namespace, for use in `by (…)`."""
        return self._present(self._labelling.address_labels)

    def _present(self, labels: Sequence[str]) -> list[str]:
        """Leave out the labels that the server lacks, which keeps a query short enough to read."""
        known = inventory.dialect.labels if (inventory := self._inventory()) else ()
        return [label for label in labels if label in known or not known]

    @staticmethod
    def any_of(label: str, values: Iterable[str]) -> str:
        """Return a matcher for exactly these values."""
        return any_of(label, values)

    def by_workload(self, promql: str) -> str:
        """Label each series of a pod with the pod's deployment, stateful set or job."""
        for label in reversed(self._present(POD_LABELS)):
            promql = self.as_workload(promql, label, f"(.+?){POD_SUFFIX}")
        return promql

    def as_workload(self, promql: str, label: str, pattern: str = "(.+)") -> str:
        """Take the workload's name from the pattern's first group in this label."""
        return f'label_replace({promql}, "{self.WORKLOAD}", "$1", "{label}", "{pattern}")'

    def matchers(self, span: Span, context: Context) -> list[str]:
        """Return the matchers that `--label` adds to every selector."""
        if not self._matchers:
            return []
        return usable(self._matchers, PrometheusApi(self._server, context).label_names(span))

    def metric_names(self, span: Span, selectors: Sequence[str], context: Context) -> set[str]:
        return PrometheusApi(self._server, context).metric_names(span, selectors)

    def metrics_matching(self, pattern: str, span: Span, context: Context) -> set[str]:
        """Return the names that match in full, also from a server that refuses such a pattern."""
        api, inventory = PrometheusApi(self._server, context), self._inventory()
        if not inventory:
            names = api.metric_names(span)
        elif inventory.has_all_names:
            # Names change slowly, so the list for the later half of the span will do.
            later = Span(span.end - span.seconds / 2, span.end)
            is_listed = later.within(inventory.span) == later
            names = inventory.dialect.stored_metrics if is_listed else api.metric_names(span)
        else:  # only the server can search the names that the run left out
            names = inventory.dialect.stored_metrics
            with api.optional() as limited:
                names = limited.metric_names(span, [f"{{__name__=~{quoted(pattern)}}}"])
        return set(filter(re.compile(pattern).fullmatch, names))

    @staticmethod
    def of_metrics(metrics: Iterable[str], query: Callable[[str], str]) -> str:
        """Join the `query` of each metric, with its name in `METRIC`. Give it one of `batches`.

        Use this in place of a pattern on `__name__`, which Google refuses.
        """
        return f"({of_each({metric: query(metric) for metric in metrics})})"

    @staticmethod
    def batches(metrics: Iterable[str]) -> list[Sequence[str]]:
        """Divide metrics into as many as fit one query."""
        return in_batches(sorted(metrics))

    def rows(self, promql: str, span: Span, step: int, context: Context) -> list[MetricRow]:
        """Run a range query, and return the rows that belong to a service of this run."""
        rows = []
        labelling = replace(self._labelling, service=(*self._labelling.service, "pod"))
        for row in PrometheusApi(self._server, context).query_range(promql, span, step):
            labels = with_workloads(row.labels)
            if workload := labels.get(self.WORKLOAD):
                labels["pod"] = workload
            sighting = labelling.sighting(labels)
            known = sighting and self._directory.knows(sighting)
            if known and (service := self._directory.key(sighting)):
                rows.append(MetricRow(service, *row))
        return rows


class Prometheus:
    """Prometheus as the metric source of one run. It caches what it discovers about a span.

    Each probe is one aggregate query, however many services there are.
    """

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
        self._deferred: frozenset[str] = frozenset()
        self._jobs: defaultdict[object, list[ProbeJob]] = defaultdict(list)  # by a series' identity

    def services(self, span: Span, context: Context) -> set[str]:
        inventory, discoveries = self._discover(span, context)
        # The list is incomplete, so a name that it lacks is no mistake of the user's.
        for gap in (gap for gap in inventory.gaps if gap.partial):
            context.note_gap(gap.text, partial=True)
        return {member.sighting.name for discovery in discoveries for member in discovery.members}

    def labels_used(self, span: Span, context: Context) -> dict[str, list[str]]:
        _, discoveries = self._discover(span, context)
        return {discovery.queries.name: list(discovery.labels) for discovery in discoveries}

    def unread_metrics(self, span: Span, context: Context) -> list[str]:
        return self._discover(span, context)[0].unread

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        if like is not None:
            jobs = merge_jobs([job for series in like for job in self._jobs[series.identity]])
            down = {series.service for series in like if series.subtype in FAILED_SCRAPES}
            down &= self._failing.keys()
            if not (jobs or down):
                return []
            measurer = self._measurer(context)
            again = [series for _, series in run_jobs(measurer, jobs, span)]
            failing = {name: self._failing[name] for name in sorted(down)}
            return again + downtimes(measurer, failing, span)
        return self._measure(span, context, None)

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        self._jobs.clear()  # a wider screen replaces a narrow one
        return Screened(self._measure(span, context, near), self._deferred)

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        if not (wanted := self._deferred.intersection(services)):
            return []
        self._deferred -= wanted
        with context.sooner(_SHARE_OF_TIME_LEFT) as shortened:
            measured = measure_all(
                self._measurer(shortened),
                self._discover(span, context)[1],
                span,
                lambda probe, service: service in wanted and probe.meaning.signal in _RESOURCES,
            )
        self._overview += measured
        return self._remember(measured)

    def _measure(self, span: Span, context: Context, near: Sequence[str] | None) -> list[Series]:
        """Measure everything, or with `near`, only what `screen` does not defer."""
        inventory, discoveries = self._discover(span, context)
        for gap in inventory.gaps:
            context.note_gap(gap.text, partial=gap.partial, signal=gap.signal)
        for note in unusable_notes(self.name, self._matchers, inventory.dialect.labels):
            context.note_gap(note)
        discoveries = list(map(with_p99_deferred, discoveries))
        self._deferred = frozenset() if near is None else _serving(discoveries, self._directory)

        def is_wanted(probe: Probe, service: str) -> bool:
            is_screened = probe.meaning.signal not in _RESOURCES and (not near or service in near)
            return is_screened or service not in self._deferred

        # Stop early, so that one slow query does not lose the answers that have arrived.
        with context.sooner(_SHARE_OF_TIME_LEFT) as shortened:
            self._overview = measure_all(self._measurer(shortened), discoveries, span, is_wanted)
            if not self._overview:
                shortened.deadline.check()
        with context.sooner(_SHARE_OF_TIME_LEFT) as shortened:
            measurer = self._measurer(shortened)
            self._overview = with_statuses(measurer, discoveries, self._overview, span)
        results = self._remember(self._overview)
        try:
            with context.sooner(_SHARE_OF_TIME_LEFT) as shortened:
                measurer = self._measurer(shortened)
                filters = [m for m in self._matchers if m.label in inventory.dialect.labels]
                self._failing = failing_targets(
                    measurer, discoveries, self._labelling, filters, span
                )
                return results + downtimes(measurer, self._failing, span)
        except (SourceError, OutOfTimeError) as error:
            context.note_gap(f"Could not measure downtime: {error}", partial=True)
            return results

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        if not self._overview:
            return []
        measurer = self._measurer(context)
        read = [pair for pair in self._overview if pair[1].service not in self._deferred]
        traffic = [
            job
            for job, series in read
            if job.discovery.queries.requests and series.signal is Signal.TRAFFIC
        ]
        jobs = p99_jobs(read, moved, window)
        jobs += request_outlier_jobs(measurer, merge_jobs(traffic), span, window)
        causes = (series for series in moved if series.signal in CAUSES)
        resources = [job for series in causes for job in self._jobs[series.identity]]
        for job in resources[:_MAX_RESOURCES_SPLIT]:
            jobs += resource_outlier_jobs(measurer, job, span, window)
        jobs += limit_jobs(resources, measurer.dialect)
        return self._remember(run_jobs(measurer, merge_jobs(jobs), span))

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        if not (inventory := self._inventory):
            return []
        measurer, dialect = self._measurer(context), inventory.dialect
        measured = [pair for pair in self._overview if pair[1].service in services or not services]
        done = {(job.probe, job.members[0].service) for job in chain(*self._jobs.values())}
        jobs = [
            replace(job, probe=p99)
            for job, series, p99 in deferred_p99(measured)
            if (p99, series.service) not in done
        ]
        jobs += collector_jobs(measured, dialect)
        unlabelled = []
        for job, series in measured:
            queries = job.discovery.queries
            if series.subtype is Subtype.UNKNOWN_STATUS and not series.labels:
                unlabelled.append(dialect.stored_as(metrics_in(queries.presence)[0]))
            if queries.requests and job.probe.query == queries.requests.error_ratio:
                probe = first_failures_probe(queries.family, queries.requests)
                jobs += [replace(job, probe=probe)] if probe else []
        results = self._remember(run_jobs(measurer, merge_jobs(jobs), span))
        names = list(dict.fromkeys([*filter(is_counter, unlabelled), *inventory.unknown]))
        if skipped := names[_MAX_UNKNOWN_METRICS:]:
            context.note_gap(
                f"Did not check {counted(len(skipped), 'metric')} of unknown meaning, past the "
                f"limit of {_MAX_UNKNOWN_METRICS}: {listed(skipped)}."
            )
        matchers = usable(self._matchers, dialect.labels)
        try:
            wanted = names[:_MAX_UNKNOWN_METRICS]
            results += unknown_series(measurer, self._labelling, wanted, matchers, span)
        except SourceError as error:
            text = f"Could not check the metrics of unknown meaning: {error}"
            context.note_gap(text, blind=True)
        return [series for series in results if series.service in services or not services]

    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        span = self._inventory.span if self._inventory else window
        inventory, discoveries = self._discover(span, context)
        for gap in (gap for gap in inventory.gaps if gap.partial):
            context.note_gap(gap.text, partial=True)
        for note in unusable_notes(self.name, self._matchers, inventory.dialect.labels):
            context.note_gap(note)
        return figures_of(self._measurer(context), discoveries, wanted, services, window)

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        if not (self._inventory and (dialect := self._inventory.dialect).has("ALERTS")):
            return []

        api, matchers = PrometheusApi(self._server, context), usable(self._matchers, dialect.labels)
        service_labels = [self._label] if self._label else []
        finder = AlertFinder(api, dialect, self._directory, matchers, service_labels, self._tenant)
        return finder.fired(span, window)

    def rules(
        self, alerts: Sequence[Alert], span: Span, window: Span, context: Context
    ) -> list[RuleReading]:
        # An alert that names another tenant is not in this one's data.
        ours = [
            a for a in alerts if not self._tenant or a.labels.get("tenant") in (None, self._tenant)
        ]
        found = iter(RuleReader(self._server, span, window).read(ours, context) if ours else ())
        return [next(found) if alert in ours else RuleReading() for alert in alerts]

    def metric_names(self, span: Span, context: Context) -> set[str]:
        if self._inventory and self._inventory.span == span:
            return self._inventory.dialect.stored_metrics
        return list_metrics(PrometheusApi(self._server, context), span, self._families).names

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        return [series for _, series in self._named(names, span, context)]

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        measures: Iterable[Measure | None]
        if what in list(Signal):
            jobs = (job for job, s in self._overview if (s.service, s.signal) == (service, what))
            measures = (request_measure(job, Signal(what)) for job in jobs)
        else:
            measures = (m for m, _ in self._named([what], span, context) if m.service == service)
        measure = next(filter(None, measures), None)
        return part_series(self._measurer(context), measure, span) if measure else []

    def _named(
        self, names: Sequence[str], span: Span, context: Context
    ) -> list[tuple[Measure, Series]]:
        inventory = self._inventory or self._discover(span, context)[0]
        matchers = usable(self._matchers, inventory.dialect.labels)
        return named_series(self._measurer(context), self._labelling, names, matchers, span)

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        check_query(promql, span)
        grid = grid_for(span, DEFAULT_SCRAPE_SECONDS)
        rows = PrometheusApi(self._server, context).query_range(promql, grid.span, grid.step)
        series = []
        for labels, times, values in rows:
            sighting = self._labelling.sighting(with_workloads(labels))
            if service := self._directory.key(sighting) if sighting else "all":
                signal, unit = Signal.OTHER, Unit.UNKNOWN
                series.append(Series(service, signal, "value", unit, times, values, promql, labels))
        return series

    @property
    def direct(self) -> DirectPromql:
        return DirectPromql(
            self.name,
            self._server,
            self._directory,
            self._labelling,
            self._matchers,
            lambda: self._inventory,
        )

    @property
    def _service_labels(self) -> Sequence[str]:
        return (self._label,) if self._label else SERVICE_LABELS

    @property
    def _labelling(self) -> Labelling:
        return Labelling("Prometheus", self._service_labels, tenant=self._tenant)

    def _discover(self, span: Span, context: Context) -> tuple[Inventory, list[FamilySeries]]:
        api = PrometheusApi(self._server, context)
        with self._lock:
            if not self._inventory or self._inventory.span != span:
                self._inventory = Inventory.of(api, span, self._families, self._label)
            inventory, labels = self._inventory, self._inventory.dialect.labels
            matchers = usable(self._matchers, labels)
            discoverer = SeriesDiscovery(inventory.dialect, self._directory, matchers, self._tenant)
            filtered_by = [matcher.label for matcher in self._matchers if matcher.label in labels]
            discoveries = inventory.discover_all(api, discoverer, filtered_by)
        if labels and labels.isdisjoint(self._service_labels) and (self._label or not discoveries):
            raise SourceError(
                f"{self.name} has no service label such as "
                f"{' or '.join(self._service_labels[:3])}.",
                "Set OPSAGENT_PROMETHEUS_SERVICE_LABEL to the right one.",
            )
        return inventory, discoveries

    def _measurer(self, context: Context) -> Measurer:
        assert self._inventory, "an overview comes first"
        api = PrometheusApi(self._server, context)
        return Measurer(api, self._inventory.dialect, self._directory)

    def _remember(self, measured: Iterable[Measured]) -> list[Series]:
        """Return the series, and remember their jobs so that they can be measured again."""
        results = []
        for job, series in measured:
            self._jobs[series.identity].append(job)
            results.append(series)
        return results


def _serving(discoveries: Sequence[FamilySeries], directory: ServiceDirectory) -> frozenset[str]:
    """Return the applications whose own metrics would show it if they were slow or failing."""
    return frozenset(
        service
        for discovery in discoveries
        if (requests := discovery.queries.requests) and requests.mean and requests.error_ratio
        if not (discovery.queries.family.seen or discovery.queries.family.product)
        for member in discovery.members
        if (service := directory.key(member.sighting))
    )
