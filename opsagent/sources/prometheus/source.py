"""Answers the metric protocol with one aggregate query a probe, however many services there are."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from opsagent.domain.answer import Figure, FigureRequest
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.domain.signals import CAUSES, Series, Signal, Subtype
from opsagent.errors import OutOfTimeError, SourceError
from opsagent.http.client import HttpClient
from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.identity.sightings import SERVICE_LABELS, Labelling, with_workloads
from opsagent.sources.label_filter import Matcher, unusable_notes, usable
from opsagent.sources.metric_names import is_counter
from opsagent.sources.prometheus.api import PrometheusApi
from opsagent.sources.prometheus.capacity import limit_jobs
from opsagent.sources.prometheus.catalogue import Family
from opsagent.sources.prometheus.census import FamilySeries, SeriesDiscovery
from opsagent.sources.prometheus.direct import DirectPromql
from opsagent.sources.prometheus.downtime import Targets, downtimes, failing_targets
from opsagent.sources.prometheus.grid import USUAL_SCRAPE, grid_for
from opsagent.sources.prometheus.inventory import Inventory
from opsagent.sources.prometheus.measuring import Measurer, ProbeJob
from opsagent.sources.prometheus.overview import (
    Measured,
    measure_all,
    merged,
    run_jobs,
    with_unclear_statuses,
)
from opsagent.sources.prometheus.parts import bad_replicas, bad_request_parts
from opsagent.sources.prometheus.probes import first_failures_probe
from opsagent.sources.prometheus.promql import metrics_in
from opsagent.sources.prometheus.tails import deferred, tail_jobs, with_p99_deferred
from opsagent.util.units import Span, Unit, counted, listed

_MAX_RESOURCES_SPLIT = 3
_SHARE_OF_TIME_LEFT = 0.8
_MAX_UNKNOWN_METRICS = 400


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
        from opsagent.sources.prometheus.unknown import unknown_series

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
        from opsagent.sources.prometheus.figures import figures_of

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
        from opsagent.sources.prometheus.alerts import AlertFinder

        api, matchers = PrometheusApi(self._server, context), usable(self._matchers, dialect.labels)
        own = [self._label] if self._label else []
        finder = AlertFinder(api, dialect, self._directory, matchers, own, self._tenant)
        return finder.fired(span, window)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        return PrometheusApi(self._server, context).metric_names(span)

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        from opsagent.sources.prometheus.guard import vet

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
