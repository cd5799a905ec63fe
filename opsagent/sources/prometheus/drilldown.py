"""Further queries: replicas, endpoints, percentiles, limits and unknown metrics."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from opsagent.analysis.changepoint import find_shift
from opsagent.analysis.trend import (
    ReplicaTotals,
    error_rate_rises,
    latency_bump,
    latency_rises,
    pick_outliers,
)
from opsagent.domain.products import PRODUCTS
from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.errors import OutOfTimeError, QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import POD_LABELS, Labelling
from opsagent.sources.matchers import any_of, is_outcome_label
from opsagent.sources.metric_names import (
    Meaning,
    is_counter,
    subtype_in,
    subtype_of_unknown,
    unit_in,
)
from opsagent.sources.prometheus.api import (
    DEFAULT_SCRAPE_SECONDS,
    Grid,
    Row,
    combine_rows,
    fall_like_gauges,
    grid_for,
    may_be_a_gauge,
)
from opsagent.sources.prometheus.catalogue import Probe, measure_of
from opsagent.sources.prometheus.discovery import FamilyMember, FamilySeries, replica_in
from opsagent.sources.prometheus.limits import in_groups, narrower_may_fit
from opsagent.sources.prometheus.overview import (
    Measured,
    Measurer,
    ProbeJob,
    Refused,
    by_service_groups,
    grouped,
    matcher_for,
)
from opsagent.sources.prometheus.promql import (
    METRIC,
    WORKLOAD,
    Dialect,
    QueryShape,
    in_batches,
    metrics_in,
)
from opsagent.sources.prometheus.shapes import ENDPOINT_LABELS
from opsagent.sources.prometheus.splitting import SplitQuery
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit, listed

_COARSE_POINTS = 20
_MAX_OUTLIERS = 4
# Limits the size of the answer if a label holds raw URLs.
_MAX_SCREENED_SERIES = 10_000

_MANY_SERVICES = 40
_MAX_P99_SERVICES, _MAX_DESCRIBED = 12, 3
_PLAIN_BUMP = 0.75  # a mean this share above its highest earlier level is abnormal by itself

_UNKNOWN_POINTS = 90
_MAX_REQUEST_COUNTERS, _MAX_OUTCOME_LABELS = 50, 12
_NON_OUTCOME_LABELS = ("job", "instance", "method", *ENDPOINT_LABELS)
# These metrics describe pods, and their `service` and `job` labels are the exporter's.
_POD_METRIC_PREFIXES = ("kube_", "container_")
# These come from exporters, whose `instance` says which host or server is meant.
_EXPORTED_PREFIXES = ("node_", "pg_", *(f"{name}_" for name, p in PRODUCTS.items() if p.ports))
_Part = tuple[str, str]  # a label and its value


@dataclass(frozen=True, slots=True)
class _OutlierCandidate:
    score: float
    job: ProbeJob
    part: _Part
    signal: Signal
    is_replica: bool


def request_outlier_jobs(
    measurer: Measurer, traffic_jobs: Sequence[ProbeJob], span: Span, window: Span
) -> list[ProbeJob]:
    """Find the replicas and endpoints that went bad, which a service's total can hide.

    A few coarse queries screen them all. The jobs returned measure the latency or errors, and the
    traffic, of those that stand out.
    """
    screenings = []
    for job in traffic_jobs:
        family, labels = job.discovery.queries.family, measurer.dialect.labels
        if endpoint := [label for label in family.endpoint if label in labels]:
            screenings.append((job, endpoint, False))
        if replicated := [member for member in job.members if len(member.replicas) > 1]:
            replica = [label for label in family.replica_labels if label in labels]
            screenings.append((replace(job, members=replicated), replica, True))
    refused: list[Refused[_OutlierCandidate]] = []

    def screen(job: ProbeJob, labels: list[str], is_replica: bool) -> list[_OutlierCandidate]:
        run = partial(_screen, measurer, span, window, labels=labels, is_replica=is_replica)
        try:
            return list(run(job))
        except QueryRefusedError as error:
            if not narrower_may_fit(error):
                raise
            action = f"compare the {'replicas' if is_replica else 'endpoints'}"
            refused.append(Refused(job, action, run, error))
            return []

    answers = side_by_side(lambda screening: screen(*screening), screenings, PARALLEL_QUERIES)
    answers.append(by_service_groups(refused, measurer.api.context))
    candidates = sorted(chain(*answers), key=lambda candidate: -candidate.score)
    return [job for candidate in candidates[:_MAX_OUTLIERS] for job in _candidate_jobs(candidate)]


def _screen(
    measurer: Measurer, span: Span, window: Span, job: ProbeJob, labels: list[str], is_replica: bool
) -> Iterator[_OutlierCandidate]:
    requests = job.discovery.queries.requests
    assert requests
    grid = grid_for(span, 2 * max(member.scrape for member in job.members), _COARSE_POINTS)
    times = np.arange(grid.span.start, grid.span.end + 1, grid.step)
    members: dict[int, FamilyMember] = {}
    fetched: dict[str, defaultdict[int, dict[_Part, np.ndarray]]] = {}

    def fetch(query: str) -> None:
        fetched[query] = defaultdict(dict)
        limited = f"topk({_MAX_SCREENED_SERIES}, {query} > 0)"
        for member, row in measurer.rows(job, limited, grid, labels):
            members[id(member)] = member
            events = np.zeros(len(times))
            events[np.searchsorted(times, row.times).clip(max=len(times) - 1)] = row.values
            fetched[query][id(member)][replica_in(row.labels, labels)] = events * grid.step

    pairs = {
        Signal.LATENCY: (requests.seconds, requests.timed, latency_rises),
        Signal.ERRORS: (requests.failures, requests.count, error_rate_rises),
    }
    wanted = {rate for top, bottom, _ in pairs.values() if top and bottom for rate in (top, bottom)}
    side_by_side(fetch, sorted(wanted), PARALLEL_QUERIES)
    inside, zeros = times > window.start, np.zeros(len(times))
    for signal, (top, bottom, scores_of) in pairs.items():
        for key, counts in fetched[bottom].items() if top and bottom else ():
            amounts = fetched[top or ""][key]
            tallies = {
                part: ReplicaTotals(amounts.get(part, zeros), n) for part, n in counts.items()
            }
            scores = scores_of(tallies, inside, alike=is_replica)
            for part in (part for part in pick_outliers(scores) if part[1]):
                narrowed = replace(job, members=[members[key]])
                yield _OutlierCandidate(scores[part], narrowed, part, signal, is_replica)


def _candidate_jobs(candidate: _OutlierCandidate) -> Iterator[ProbeJob]:
    queries, (label, value) = candidate.job.discovery.queries, candidate.part
    assert queries.requests
    if candidate.signal is Signal.LATENCY:
        name, unit = measure_of(queries.family, "latency", "mean"), Unit.SECONDS
        query = queries.requests.mean
    else:
        name, unit = measure_of(queries.family, "error rate"), Unit.RATIO
        query = queries.requests.error_ratio
    assert query
    matcher, labels = any_of(label, [value]), _part_labels(label, value, candidate.is_replica)
    meaning = Meaning(candidate.signal, f"{name} of {value}", unit)
    if candidate.is_replica:
        # A new pod has no baseline, so the service's values are used until it starts.
        replica_query = query.replace("{$where", f"{{$where,{matcher}")
        probe = Probe(meaning, f"({replica_query}) or ({query})", "")
        yield replace(candidate.job, probe=probe, labels=labels)
    else:
        top = queries.requests.failures if unit is Unit.RATIO else None
        probe = Probe(meaning, query, "", quotient=(top, queries.requests.count) if top else None)
        yield replace(candidate.job, probe=probe, narrowed=(matcher,), labels=labels)
    yield replace(candidate.job, narrowed=(matcher,), labels=labels)


def resource_outlier_jobs(
    measurer: Measurer, job: ProbeJob, span: Span, window: Span
) -> list[ProbeJob]:
    """Return jobs for the replicas that account for a change in a service's resource."""
    family, meaning = job.discovery.queries.family, job.probe.meaning
    labels = [label for label in family.replica_labels if label in measurer.dialect.labels]
    if sum(len(member.replicas) for member in job.members) < 2:
        return []
    scores: dict[_Part, float] = {}
    for _, row in measurer.rows(job, job.probe.query, job.grid(span), labels):
        values = meaning.convert(row.values)
        series = Series("", meaning.signal, "", meaning.unit, row.times, values, "")
        if shift := find_shift(series, window):
            scores[replica_in(row.labels, labels)] = shift.strength * shift.abnormal
    return [
        replace(
            job,
            probe=replace(
                job.probe, meaning=replace(meaning, measure=f"{meaning.measure} of {value}")
            ),
            narrowed=(any_of(label, [value]),),
            labels=_part_labels(label, value, is_replica=True),
        )
        for label, value in pick_outliers(scores)
        if value
    ]


def _part_labels(label: str, value: str, is_replica: bool) -> dict[str, str]:
    return {("pod" if label in POD_LABELS else "instance") if is_replica else "endpoint": value}


def with_p99_deferred(discovery: FamilySeries) -> FamilySeries:
    """Postpone the p99 in a family with many services: it reads ten times the series of a mean."""
    queries, requests = discovery.queries, discovery.queries.requests
    if not (requests and requests.mean and len(discovery.members) > _MANY_SERVICES):
        return discovery
    p99 = next((probe for probe in queries.probes if probe.query == requests.p99), None)
    probes = tuple(probe for probe in queries.probes if probe is not p99)
    return replace(discovery, queries=replace(queries, probes=probes, deferred_p99=p99))


def deferred_p99(measured: Sequence[Measured]) -> list[tuple[ProbeJob, Series, Probe]]:
    """Return each mean latency whose p99 was postponed, with its job and the p99 probe."""
    return [
        (job, series, p99)
        for job, series in measured
        if (p99 := job.discovery.queries.deferred_p99) and job.probe.slot == p99.slot
    ]


def p99_jobs(measured: Sequence[Measured], moved: Sequence[Series], window: Span) -> list[ProbeJob]:
    """Return p99 jobs for the services in `moved`, and for those whose mean changed at all.

    Where the mean already shows the trouble, the p99 only describes it, so few of those get one.
    """
    means = deferred_p99(measured)
    changes = {series.service: latency_bump(series, window) for _, series, _ in means}
    order = [name for name in dict.fromkeys(series.service for series in moved) if name in changes]
    unclear = {name for name, change in changes.items() if change < _PLAIN_BUMP}
    changed = sorted(filter(changes.__getitem__, unclear), key=lambda name: (-changes[name], name))
    wanted = [*order[:_MAX_DESCRIBED], *changed[:_MAX_P99_SERVICES]]
    wanted += [name for name in order if name in unclear][:_MAX_P99_SERVICES]
    return [replace(job, probe=p99) for job, series, p99 in means if series.service in wanted]


def limit_jobs(resources: Sequence[ProbeJob], dialect: Dialect) -> list[ProbeJob]:
    """Return jobs for the limits of the first resource that has any, for the advice to quote."""
    # A datastore goes first, as its limit also explains its clients' pools.
    for job in sorted(resources, key=lambda job: not job.discovery.queries.family.product):
        probes: dict[Subtype | None, Probe] = {}
        for rule in job.discovery.queries.family.limits:
            if rule.of is job.probe.meaning.signal and all(
                map(dialect.has, metrics_in(rule.query))
            ):
                subtype = rule.subtype or subtype_in(rule.measure, Signal.OTHER)
                meaning = Meaning(Signal.OTHER, rule.measure, rule.unit, subtype=subtype)
                probes.setdefault(subtype, Probe(meaning, rule.query, "", keep=rule.keep))
        if probes:
            return [replace(job, probe=probe) for probe in probes.values()]
    return []


def unknown_series(
    measurer: Measurer,
    labelling: Labelling,
    names: Collection[str],
    matchers: Sequence[str],
    span: Span,
) -> list[Series]:
    """Fetch metrics of unknown meaning coarsely, so that a sudden change in one is noticed.

    Each service and outcome gets one series: a counter's rate, or a gauge's highest value.
    """
    dialect, grid = measurer.dialect, grid_for(span, 2 * DEFAULT_SCRAPE_SECONDS, _UNKNOWN_POINTS)
    outcomes = sorted(filter(is_outcome_label, dialect.labels), key=len)[:_MAX_OUTCOME_LABELS]
    candidates = (*labelling.service, *labelling.address_labels)
    naming = [label for label in candidates if label in dialect.labels]
    shape = QueryShape([*map(grouped, naming), *outcomes], matchers, 0, 0)

    fetch = partial(_unknown_rows, measurer, shape, naming, grid)
    parts: defaultdict[tuple[str, str, tuple[tuple[str, str], ...]], list[Row]] = defaultdict(list)
    batches = list(_batches(names))
    answers = side_by_side(lambda b: in_groups(b, fetch, len(b)), batches, PARALLEL_QUERIES)
    if errors := [answer.error for answer in answers if answer.error]:
        if late := next((error for error in errors if isinstance(error, OutOfTimeError)), None):
            raise late
        unread = listed([name for answer in answers for name in answer.unread])
        text = f"Could not check the metrics of unknown meaning {unread}: {errors[0]}"
        measurer.api.context.note_gap(text, blind=True)
    for answer in answers:
        for row in answer.results:
            labels = {key.removeprefix(WORKLOAD): value for key, value in row.labels.items()}
            name = labels.pop(METRIC, "")
            if name.startswith(_POD_METRIC_PREFIXES) and (pods := labels.keys() & set(POD_LABELS)):
                kept = {*pods, *labelling.address_labels, *outcomes}
                labels = {key: value for key, value in labels.items() if key in kept}
            sighting = labelling.sighting(labels)
            server = measurer.directory.key_at(labels.get("instance", ""))
            if service := server or measurer.directory.key(sighting):
                outcome = tuple((key, labels[key]) for key in outcomes if key in labels)
                label = "instance" if server else labelling.naming(labels) or ""
                parts[service, name, outcome].append(row._replace(labels={label: labels[label]}))
    series, bare = [], _bare_request_counters(measurer, names, shape, grid)
    for (service, name, outcome), rows in parts.items():
        is_gauge = may_be_a_gauge(name, dialect.metrics) and fall_like_gauges(rows)
        counts = is_counter(name) and not is_gauge
        measured = list(map(_as_rate, rows)) if counts else rows
        _, times, values = combine_rows(measured, additive=is_counter(name))
        [(label, value)] = rows[0].labels.items()
        where = [matcher_for(label, [value]), *(any_of(k, [v]) for k, v in outcome), *matchers]
        template = (
            "sum(rate({}[$range]))" if counts else "sum({})" if is_counter(name) else "max({})"
        )
        selector = f"{name}{{$where}}"
        query = dialect.render(
            template.format(selector), QueryShape([], where, grid.window, grid.step)
        )
        shown = name + "".join(f" with {key}={value}" for key, value in outcome)
        unit = Unit.PER_SECOND if counts else unit_in(name)
        if len(times):
            subtype = Subtype.UNKNOWN_METRIC if name in bare else subtype_of_unknown(name)
            series.append(
                Series(service, Signal.OTHER, shown, unit, times, values, query, subtype=subtype)
            )
    return series


def _unknown_rows(
    measurer: Measurer, shape: QueryShape, naming: Sequence[str], grid: Grid, batch: Sequence[str]
) -> list[Row]:
    # Rates are worked out later, which spares the server a range for each step.
    by = [*shape.by, "instance"] if batch[0].startswith(_EXPORTED_PREFIXES) else shape.by
    aggregate = "sum" if is_counter(batch[0]) else "max"
    api, dialect = measurer.api, measurer.dialect

    def ask(*narrowed: str) -> list[Row]:
        part = replace(shape, by=by, matchers=[*shape.matchers, *narrowed])
        return api.query_range(dialect.of_metrics(aggregate, batch, part), grid.span, grid.step)

    # Fewer metrics are tried first, and then fewer services.
    dividing = naming if len(batch) == 1 else ()
    return SplitQuery(api, dialect, grid.span, f"{batch[0]}{{$where}}", dividing, ask).rows()


def _bare_request_counters(
    measurer: Measurer, names: Collection[str], shape: QueryShape, grid: Grid
) -> set[str]:
    """Return the request counters that have no label which could hold a status."""
    totals = [name for name in names if subtype_of_unknown(name) is Subtype.UNREAD_REQUESTS]
    known = [label for label in _NON_OUTCOME_LABELS if label in measurer.dialect.labels]
    targets, rows = QueryShape(known, shape.matchers, 0, 0), list[Row]()
    # Without an answer, each counter is taken to have a status that is not understood.
    with measurer.api.optional() as api:
        for batch in in_batches(totals[:_MAX_REQUEST_COUNTERS]):
            promql = measurer.dialect.of_metrics("count", batch, targets)
            rows += api.query_range(f"max by ({METRIC}) ({promql})", grid.span, grid.step)
    return {row.labels.get(METRIC, "") for row in rows if row.values.max() == 1}


def _batches(names: Iterable[str]) -> Iterator[Sequence[str]]:
    kinds = defaultdict(list)
    for name in sorted(name for name in names if not name.startswith("probe_")):
        kinds[is_counter(name), name.startswith(_EXPORTED_PREFIXES)].append(name)
    for alike in kinds.values():
        yield from in_batches(alike)


def _as_rate(row: Row) -> Row:
    """Convert a sum of counters to a rate, dropping the steps in which one was reset."""
    rates = np.diff(row.values) / np.diff(row.times)
    return Row(row.labels, row.times[1:][rates >= 0], rates[rates >= 0])
