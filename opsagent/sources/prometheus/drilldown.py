"""Further queries: replicas, endpoints, percentiles, limits and unknown metrics."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opsagent.analysis.changepoint import find_shift
from opsagent.analysis.trend import ReplicaTotals, failing_more, slowing, standing_out, stir
from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity import POD_LABELS, Labelling
from opsagent.sources.matchers import any_of, may_hold_an_outcome
from opsagent.sources.metric_names import (
    Meaning,
    is_counter,
    subtype_in,
    subtype_of_unknown,
    unit_in,
)
from opsagent.sources.prometheus.api import (
    USUAL_SCRAPE,
    WORKLOAD,
    Dialect,
    Grid,
    QueryShape,
    Row,
    combined,
    grid_for,
    metrics_in,
    underscored,
)
from opsagent.sources.prometheus.catalogue import Probe, measure_of
from opsagent.sources.prometheus.discovery import FamilyMember, FamilySeries, replica_in
from opsagent.sources.prometheus.overview import Measured, Measurer, ProbeJob, grouped, matcher_for
from opsagent.sources.prometheus.uncatalogued import ENDPOINT_LABELS
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit

_COARSE_POINTS = 20
_MAX_PARTS = 4
# Bounds the answer where a label holds raw URLs.
_MAX_SCREENED = 10_000

_MANY_SERVICES = 40
_MAX_READ = 12

_POINTS, _NAMES_A_QUERY, _MAX_OUTCOME_LABELS = 90, 50, 12
_NOT_OUTCOMES = ("job", "instance", "method", *ENDPOINT_LABELS)
# These describe other things than themselves, and `service` and `job` are the exporter's.
_ABOUT_PODS = ("kube_", "container_")
_Part = tuple[str, str]  # a label and its value


@dataclass(frozen=True, slots=True)
class _OutlierCandidate:
    score: float
    job: ProbeJob
    part: _Part
    signal: Signal
    is_replica: bool


def bad_request_parts(
    measurer: Measurer, traffic_jobs: Sequence[ProbeJob], span: Span, window: Span
) -> list[ProbeJob]:
    """Jobs that measure each such part's latency or errors, and its traffic."""
    screenings = []
    for job in traffic_jobs:
        family, labels = job.census.kit.family, measurer.dialect.labels
        if endpoint := [label for label in family.endpoint if label in labels]:
            screenings.append((job, endpoint, False))
        if replicated := [member for member in job.members if len(member.replicas) > 1]:
            replica = [label for label in family.replica_labels if label in labels]
            screenings.append((replace(job, members=replicated), replica, True))
    screen = partial(_screen, measurer, span, window)
    answers = side_by_side(lambda one: list(screen(*one)), screenings, PARALLEL_QUERIES)
    suspects = sorted((one for answer in answers for one in answer), key=lambda one: -one.score)
    return [job for suspect in suspects[:_MAX_PARTS] for job in _closer_look(suspect)]


def _screen(
    measurer: Measurer, span: Span, window: Span, job: ProbeJob, labels: list[str], is_replica: bool
) -> Iterator[_OutlierCandidate]:
    requests = job.census.kit.requests
    assert requests
    grid = grid_for(span, 2 * max(member.scrape for member in job.members), _COARSE_POINTS)
    times = np.arange(grid.span.start, grid.span.end + 1, grid.step)
    members: dict[int, FamilyMember] = {}
    fetched: dict[str, defaultdict[int, dict[_Part, np.ndarray]]] = {}

    def fetch(query: str) -> None:
        fetched[query] = defaultdict(dict)
        for member, row in measurer.rows(job, f"topk({_MAX_SCREENED}, {query} > 0)", grid, labels):
            members[id(member)] = member
            events = np.zeros(len(times))
            events[np.searchsorted(times, row.times).clip(max=len(times) - 1)] = row.values
            fetched[query][id(member)][replica_in(row.labels, labels)] = events * grid.step

    pairs = {
        Signal.LATENCY: (requests.seconds, requests.timed, slowing),
        Signal.ERRORS: (requests.failures, requests.count, failing_more),
    }
    wanted = {one for top, bottom, _ in pairs.values() if top and bottom for one in (top, bottom)}
    side_by_side(fetch, sorted(wanted), PARALLEL_QUERIES)
    inside, nothing = times > window.start, np.zeros(len(times))
    for signal, (top, bottom, scores_of) in pairs.items():
        for key, counts in fetched[bottom].items() if top and bottom else ():
            amounts = fetched[top or ""][key]
            tallies = {
                part: ReplicaTotals(amounts.get(part, nothing), n) for part, n in counts.items()
            }
            scores = scores_of(tallies, inside, alike=is_replica)
            for part in (part for part in standing_out(scores) if part[1]):
                narrowed = replace(job, members=[members[key]])
                yield _OutlierCandidate(scores[part], narrowed, part, signal, is_replica)


def _closer_look(suspect: _OutlierCandidate) -> Iterator[ProbeJob]:
    kit, (label, value) = suspect.job.census.kit, suspect.part
    assert kit.requests
    if suspect.signal is Signal.LATENCY:
        name, unit = measure_of(kit.family, "latency", "mean"), Unit.SECONDS
        query = kit.requests.mean
    else:
        name, unit = measure_of(kit.family, "error rate"), Unit.RATIO
        query = kit.requests.error_ratio
    assert query
    matcher, labels = any_of(label, [value]), _shown(label, value, suspect.is_replica)
    meaning = Meaning(suspect.signal, f"{name} of {value}", unit)
    if suspect.is_replica:
        # A new pod has no past of its own, so until it starts, its peers stand in for it.
        own = query.replace("{$where", f"{{$where,{matcher}")
        yield replace(suspect.job, probe=Probe(meaning, f"({own}) or ({query})", ""), labels=labels)
    else:
        top = kit.requests.failures if unit is Unit.RATIO else None
        probe = Probe(meaning, query, "", quotient=(top, kit.requests.count) if top else None)
        yield replace(suspect.job, probe=probe, narrowed=(matcher,), labels=labels)
    yield replace(suspect.job, narrowed=(matcher,), labels=labels)


def bad_replicas(measurer: Measurer, job: ProbeJob, span: Span, window: Span) -> list[ProbeJob]:
    """Behind a resource of one service that moved."""
    family, meaning = job.census.kit.family, job.probe.meaning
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
            labels=_shown(label, value, is_replica=True),
        )
        for label, value in standing_out(scores)
        if value
    ]


def _shown(label: str, value: str, is_replica: bool) -> dict[str, str]:
    return {("pod" if label in POD_LABELS else "instance") if is_replica else "endpoint": value}


def with_p99_deferred(census: FamilySeries) -> FamilySeries:
    kit, requests = census.kit, census.kit.requests
    if not (requests and requests.mean and len(census.members) > _MANY_SERVICES):
        return census
    p99 = next((probe for probe in kit.probes if probe.query == requests.p99), None)
    probes = tuple(probe for probe in kit.probes if probe is not p99)
    return replace(census, kit=replace(kit, probes=probes, deferred=p99))


def deferred(measured: Sequence[Measured]) -> list[tuple[ProbeJob, Series, Probe]]:
    """Each mean latency whose p99 was left out, with the probe for that."""
    return [
        (job, series, p99)
        for job, series in measured
        if (p99 := job.census.kit.deferred) and job.probe.slot == p99.slot
    ]


def tail_jobs(
    measured: Sequence[Measured], moved: Sequence[Series], window: Span
) -> list[ProbeJob]:
    """For the services that moved or were asked about, then those whose mean stirred at all."""
    means = deferred(measured)
    order = list(dict.fromkeys(series.service for series in moved))
    stirs = {series.service: stir(series, window) for _, series, _ in means}
    stirring = sorted(filter(stirs.__getitem__, stirs), key=lambda name: -stirs[name])
    wanted = [*[name for name in order if name in stirs][:_MAX_READ], *stirring[:_MAX_READ]]
    return [replace(job, probe=p99) for job, series, p99 in means if series.service in wanted]


def limit_jobs(resources: Sequence[ProbeJob], dialect: Dialect) -> list[ProbeJob]:
    """At most one: for the first of the resources whose limit the server has."""
    for job in resources:
        for rule in job.census.kit.family.limits:
            if rule.of is job.probe.meaning.signal and all(
                map(dialect.has, metrics_in(rule.query))
            ):
                subtype = rule.subtype or subtype_in(rule.measure, Signal.OTHER)
                meaning = Meaning(Signal.OTHER, rule.measure, rule.unit, subtype=subtype)
                return [replace(job, probe=Probe(meaning, rule.query, "", keep=rule.keep))]
    return []


def unknown_series(
    measurer: Measurer,
    labelling: Labelling,
    names: Collection[str],
    matchers: Sequence[str],
    span: Span,
) -> list[Series]:
    """For each service and outcome: a counter's rate, or the highest value of a gauge."""
    dialect, grid = measurer.dialect, grid_for(span, 2 * USUAL_SCRAPE, _POINTS)
    outcomes = sorted(filter(may_hold_an_outcome, dialect.labels), key=len)[:_MAX_OUTCOME_LABELS]
    naming = [
        one for one in (*labelling.service, *labelling.address_labels) if one in dialect.labels
    ]
    shape = QueryShape(["__name__", *map(grouped, naming), *outcomes], matchers, 0, 0)

    def fetch(batch: list[str]) -> list[Row]:
        # A function would drop the name, so the rates are worked out here.
        promql = dialect.of_metrics("sum" if is_counter(batch[0]) else "max", batch, shape)
        return measurer.api.query_range(promql, grid.span, grid.step)

    parts: defaultdict[tuple[str, str, tuple[tuple[str, str], ...]], list[Row]] = defaultdict(list)
    for rows in side_by_side(fetch, list(_batches(names)), PARALLEL_QUERIES):
        for row in rows:
            labels = {key.removeprefix(WORKLOAD): value for key, value in row.labels.items()}
            name = underscored(labels.pop("__name__", ""))
            if name.startswith(_ABOUT_PODS) and (pods := labels.keys() & set(POD_LABELS)):
                kept = {*pods, *labelling.address_labels, *outcomes}
                labels = {key: value for key, value in labels.items() if key in kept}
            sighting = labelling.sighting(labels)
            if sighting and (service := measurer.directory.key(sighting)):
                outcome = tuple((one, labels[one]) for one in outcomes if one in labels)
                own = _as_rate(row) if is_counter(name) else row
                label = labelling.naming(labels) or ""
                parts[service, name, outcome].append(own._replace(labels={label: labels[label]}))
    found, bare = [], _bare_request_counters(measurer, names, shape, grid)
    for (service, name, outcome), rows in parts.items():
        _, times, values = combined(rows, additive=is_counter(name))
        [(label, value)] = rows[0].labels.items()
        where = [matcher_for(label, [value]), *(any_of(k, [v]) for k, v in outcome), *matchers]
        template = "sum(rate({}[$range]))" if is_counter(name) else "max({})"
        selector = f"{name}{{$where}}"
        query = dialect.render(
            template.format(selector), QueryShape([], where, grid.window, grid.step)
        )
        shown = name + "".join(f" with {key}={value}" for key, value in outcome)
        unit = Unit.PER_SECOND if is_counter(name) else unit_in(name)
        if len(times):
            subtype = Subtype.UNKNOWN_METRIC if name in bare else subtype_of_unknown(name)
            found.append(
                Series(service, Signal.OTHER, shown, unit, times, values, query, subtype=subtype)
            )
    return found


def _bare_request_counters(
    measurer: Measurer, names: Collection[str], shape: QueryShape, grid: Grid
) -> set[str]:
    """With one series for each target and endpoint, no status is left unread in them."""
    totals = [name for name in names if subtype_of_unknown(name) is Subtype.UNREAD_REQUESTS]
    if not (totals := totals[:_NAMES_A_QUERY]):
        return set()
    known = [label for label in _NOT_OUTCOMES if label in measurer.dialect.labels]
    targets = QueryShape(["__name__", *known], shape.matchers, 0, 0)
    promql = measurer.dialect.of_metrics("count", totals, targets)
    rows = measurer.api.query_range(f"max by (__name__) ({promql})", grid.span, grid.step)
    return {underscored(row.labels.get("__name__", "")) for row in rows if row.values.max() == 1}


def _batches(names: Iterable[str]) -> Iterator[list[str]]:
    for counters in (True, False):
        alike = sorted(name for name in names if is_counter(name) is counters)
        yield from (alike[at : at + _NAMES_A_QUERY] for at in range(0, len(alike), _NAMES_A_QUERY))


def _as_rate(row: Row) -> Row:
    """A sum of counters falls where one of them is reset, and that step says nothing."""
    rates = np.diff(row.values) / np.diff(row.times)
    return Row(row.labels, row.times[1:][rates >= 0], rates[rates >= 0])
