"""Answers the metric protocol with one aggregate query a probe, however many services there are."""

from collections.abc import Iterator, Sequence
from functools import partial

from opsagent.domain.context import Context
from opsagent.domain.errors import QueryRefusedError, SourceError
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.threads import side_by_side
from opsagent.domain.time import Span
from opsagent.domain.units import Unit, counted, listed
from opsagent.sources.http.server import PARALLEL_QUERIES, Server
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.grid import USUAL_SCRAPE, Grid, grid_for, scrape_interval
from opsagent.sources.prometheus.probes import Probe, conventions, generic_probes, known_probes
from opsagent.sources.quoting import any_of
from opsagent.sources.table import unread_metrics_gap

_MOST_GENERIC_PROBES = 40
# Latency and errors may have no sample while a service is idle, which would pass for slow scrapes.
_NEVER_SPARSE = (Signal.TRAFFIC, Signal.CPU, Signal.MEMORY)
# Prometheus adds these to every target, so they do not show that a service is there.
_NOT_SCRAPE_METADATA = '__name__!~"up|scrape_.*"'


class Prometheus:
    def __init__(self, server: Server, service_label: str | None = None) -> None:
        self.name = server.name
        self._server = server
        self._candidates = (service_label,) if service_label else conventions().service_labels

    def services(self, span: Span, context: Context) -> set[str]:
        api = PrometheusApi(self._server, context)
        labels = self._service_labels(api, span)
        services = set()
        for index, label in enumerate(labels):
            matchers = [f'{label}!=""', *(f'{better}=""' for better in labels[:index])]
            selector = "{" + ",".join([*matchers, _NOT_SCRAPE_METADATA]) + "}"
            services |= {_identity(label, v)[0] for v in api.label_values(label, span, [selector])}
        return services

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        api = PrometheusApi(self._server, context)
        if not (labels := self._service_labels(api, span)):
            return []
        names = _metric_names(api, labels, span)
        if not (probes := _choose_probes(names, context, like)):
            return []
        witness = min(probes, key=lambda probe: probe.meaning.signal not in _NEVER_SPARSE).needs[0]
        grid = grid_for(span, scrape_interval(api, witness, labels, span))
        answers = side_by_side(partial(self._ask, labels, grid, context), probes, PARALLEL_QUERIES)
        series: list[Series] = []
        filled: set[tuple[str, str]] = set()
        for probe, rows in zip(probes, answers, strict=True):
            found = _series(probe, rows, labels, grid)
            fresh = [one for one in found if (one.service, probe.slot) not in filled]
            if probe.supplement:
                known = {service for service, _ in filled}
                fresh = [one for one in fresh if one.service in known]
            filled |= {(one.service, probe.slot) for one in fresh}
            series += fresh
        return series

    def metric_names(self, span: Span, context: Context) -> set[str]:
        api = PrometheusApi(self._server, context)
        return _metric_names(api, self._service_labels(api, span), span)

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        from opsagent.sources.prometheus.guard import vet

        vet(promql, span)
        grid = grid_for(span, USUAL_SCRAPE)
        rows = PrometheusApi(self._server, context).query_range(promql, grid.span, grid.step)
        found = []
        for labels, times, values in rows:
            named = (_identity(n, labels[n])[0] for n in self._candidates if labels.get(n))
            service, signal, unit = next(named, "all"), Signal.OTHER, Unit.UNKNOWN
            found.append(Series(service, signal, "value", unit, times, values, promql, labels))
        return found

    def _service_labels(self, api: PrometheusApi, span: Span) -> list[str]:
        present = api.label_names(span)
        labels = [label for label in self._candidates if label in present]
        if present and not labels:
            raise SourceError(
                f"{self.name} has no service label such as {' or '.join(self._candidates[:3])}.",
                "Set OPSAGENT_PROMETHEUS_SERVICE_LABEL to the right one.",
            )
        return labels

    def _ask(self, labels: list[str], grid: Grid, context: Context, probe: Probe) -> list[Row]:
        promql = probe.promql(labels, [], grid.window, grid.step)
        try:
            return PrometheusApi(self._server, context).query_range(promql, grid.span, grid.step)
        except QueryRefusedError as error:
            context.note_gap(f"Could not measure {probe.meaning.measure}: {error}", partial=True)
            return []


def _metric_names(api: PrometheusApi, labels: list[str], span: Span) -> set[str]:
    return api.label_values("__name__", span, [f'{{{label}!=""}}' for label in labels])


def _choose_probes(names: set[str], context: Context, like: Sequence[Series] | None) -> list[Probe]:
    generic, unread = generic_probes(names)
    probes = known_probes(names) + generic[:_MOST_GENERIC_PROBES]
    probes.sort(key=lambda probe: probe.supplement)
    if like is not None:
        wanted = {(one.signal, one.measure) for one in like}
        return [
            probe for probe in probes if (probe.meaning.signal, probe.meaning.measure) in wanted
        ]
    if unread:
        context.note_gap(unread_metrics_gap(unread))
    if skipped := [probe.needs[0] for probe in generic[_MOST_GENERIC_PROBES:]]:
        context.note_gap(
            f"Left out {counted(len(skipped), 'metric')}, past the limit of "
            f"{_MOST_GENERIC_PROBES} that follow no known convention: {listed(skipped)}."
        )
    return probes


def _series(probe: Probe, rows: list[Row], labels: list[str], grid: Grid) -> Iterator[Series]:
    meaning = probe.meaning
    for row in rows:
        if not (present := [label for label in labels if row.labels.get(label)]):
            continue
        service, narrowing = _identity(present[0], row.labels[present[0]])
        kept = {label: row.labels[label] for label in probe.keep if label in row.labels}
        # The same query, narrowed to this one series, for a person to paste.
        own = {label: row.labels[label] for label in present} | kept
        matchers = [any_of(label, [value]) for label, value in own.items()]
        yield Series(
            service,
            meaning.signal,
            meaning.measure,
            meaning.unit,
            row.times,
            meaning.convert(row.values),
            probe.promql(present, matchers, grid.window, grid.step),
            narrowing | kept,
            grid.smear if "$range" in probe.query else 1,
        )


def _identity(label: str, value: str) -> tuple[str, dict[str, str]]:
    """OTLP and some scrape configurations write a job as namespace/name."""
    namespace, _, name = value.rpartition("/")
    if label.endswith("job") and namespace and name:
        return name, {"namespace": namespace}
    return value, {}
