"""Finds rollouts, restarts and scaling in Prometheus's metrics, with no configuration.

Only metrics that the server has are queried. Each query returns only what changed, grouped by
service and never by pod, so the answers stay small.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from opsagent.plugin import (
    ChangeKind,
    Context,
    DirectPromql,
    Feed,
    MetricRow,
    Span,
    Wanted,
    attempt,
    side_by_side,
)
from opsagent_changes.model import ChangeRecord
from opsagent_changes.promql import (
    COMMIT_LABELS,
    GENERATION,
    IMAGE_LABEL,
    IMAGES,
    SET_CREATED,
    SET_REPLICAS,
    SHOWN_BY_LABEL,
    SIDECARS,
    START_TIME,
    VERSION_LABELS,
    PromqlBuilder,
    Variants,
    matchers_for,
)

# If the old version stopped at most this long before the new one appeared, the rollout began at
# the stop. A longer silence is more likely an outage of Prometheus itself.
_MAX_START_UP_SECONDS = 600
_NO_VERSION = ("", "unknown", "(devel)", "none")

_REPLICA_COUNTS = {
    "kube_deployment_spec_replicas": "deployment",
    "kube_statefulset_replicas": "statefulset",
}
_VERSION_METRICS = "[a-zA-Z0-9_]+_info"
# These give the version of a host, a runtime or a library, or none at all.
_NOT_ITS_OWN = re.compile(
    r"(?!.*build_info)(?:kube|node|machine|cadvisor|container|python|go|jvm|nodejs|ruby|php|dotnet|erlang"
    r"|process|otel|django|flask)_.*"
)
_KUBE_METRICS = [IMAGES, GENERATION, SET_REPLICAS, SET_CREATED, *_REPLICA_COUNTS]
_ALL_METRICS = "|".join([*_KUBE_METRICS, START_TIME, _VERSION_METRICS])
_MAX_POINTS, _MIN_STEP = 480, 30  # the step is in seconds
_MAX_PARALLEL = 4
_MAX_VERSION_METRICS = 200
# Coverage is checked at several times, because a service that crashed is absent at the end.
_COVERAGE_STEPS = 4
_MAX_REFINED_CHANGES = 8
_CHANGE_IDENTITY = attrgetter("service", "witness", "version", "previous")

_Rows = Sequence[MetricRow]


class _ChangeQuery(NamedTuple):
    subject: str  # completes "look for ..." in a gap
    promql: str
    read: Callable[[_Rows, int], Iterable[ChangeRecord]]
    coarse: bool = False  # a few steps are enough
    exact: bool = False  # its values are timestamps, so the step does not limit their precision
    # Following every pod through every step is costly, so one step finds those that changed first.
    screen: str = ""
    narrowed: Callable[[Sequence[str]], str] | None = None  # `promql` with further matchers


@dataclass
class PrometheusChanges(Feed[ChangeRecord]):
    server: DirectPromql

    def __post_init__(self) -> None:
        self.name = self.server.name

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        span = wanted.span
        # A server may list a name for a time in which it has no samples.
        if not (metrics := self.server.metrics_matching(_ALL_METRICS, span, context)):
            return []
        step = _MIN_STEP * max(1, math.ceil(span.seconds / _MAX_POINTS / _MIN_STEP))
        # Use the same steps as the metrics do, so that a change and an onset can be ordered.
        end = span.end // _MIN_STEP * _MIN_STEP
        grid = Span(end - math.ceil(span.seconds / step) * step, end)
        builder = PromqlBuilder(self.server, grid, self.server.matchers(span, context))

        queries = list(_change_queries(builder, _capped(metrics, context)))
        run = partial(self._run_query, span=grid, step=step, context=context)
        answers = side_by_side(run, queries, _MAX_PARALLEL)
        records = [record for answer in answers for record in answer or ()]
        shown_by = defaultdict(set)
        for record in records:
            if not record.kind:
                shown_by[record.service].add(record.witness)
        changes = [record for record in records if record.kind and record.time >= span.start]
        changes = self._refine_times(list(_reconcile(changes, shown_by, step)), queries, context)
        changes = [_with_own_query(change, builder, metrics) for change in changes]
        origin = f"the versions and rollouts in {self.name}"
        coverage = [ChangeRecord(time=span.end, service=name, query=origin) for name in shown_by]
        return [*changes, *([] if None in answers else coverage)]

    def _run_query(
        self, query: _ChangeQuery, span: Span, step: int, context: Context
    ) -> list[ChangeRecord] | None:
        every = max(1, int(span.seconds // _COVERAGE_STEPS)) if query.coarse else step

        def work(context: Context) -> _Rows:
            if not query.narrowed:
                return self.server.rows(query.promql, span, every, context)
            changed = self.server.rows(query.screen, Span(span.end, span.end), every, context)
            promql = query.narrowed(list(matchers_for(changed)))
            return self.server.rows(promql, span, every, context) if changed else []

        if (rows := attempt(f"look for {query.subject}", work, context)) is None:
            return None
        update = {"query": query.promql, "blur": 0 if query.exact else step}
        return [record.model_copy(update=update) for record in query.read(rows, step)]

    def _refine_times(
        self, changes: list[ChangeRecord], queries: list[_ChangeQuery], context: Context
    ) -> list[ChangeRecord]:
        """Date changes again with the finest step, to tell a bad release from its later fix."""
        by_promql = {query.promql: query for query in queries}
        blurred = [change for change in changes if change.blur > _MIN_STEP]
        blurred.sort(key=lambda item: (item.kind is ChangeKind.SCALING, item.vague, -item.time))

        def refine(change: ChangeRecord) -> ChangeRecord:
            span = Span(change.time - change.blur, change.time + change.blur)
            for record in self._run_query(by_promql[change.query], span, _MIN_STEP, context) or ():
                if _CHANGE_IDENTITY(record) == _CHANGE_IDENTITY(change):
                    return change.model_copy(update={"time": record.time, "blur": record.blur})
            return change

        chosen = blurred[:_MAX_REFINED_CHANGES]
        refined = dict(zip(chosen, side_by_side(refine, chosen, _MAX_PARALLEL), strict=True))
        return [refined.get(record, record) for record in changes]


def _variants_query(
    subject: str,
    builder: PromqlBuilder,
    variants_of: Callable[[PromqlBuilder], Variants],
    read: Callable[[_Rows, int], Iterable[ChangeRecord]],
) -> _ChangeQuery:
    def narrowed(matchers: Sequence[str]) -> str:
        return variants_of(replace(builder, matchers=[*builder.matchers, *matchers])).over_time

    return _ChangeQuery(
        subject, narrowed(()), read, screen=variants_of(builder).sources, narrowed=narrowed
    )


def _with_own_query(
    change: ChangeRecord, builder: PromqlBuilder, metrics: Collection[str]
) -> ChangeRecord:
    """Cite a query on the one metric that showed a version, and not on its whole batch."""
    if change.witness not in metrics or not re.fullmatch(_VERSION_METRICS, change.witness):
        return change
    return change.model_copy(update={"query": builder.versions([change.witness]).over_time})


def _capped(metrics: set[str], context: Context) -> set[str]:
    """Limit the info metrics, as each needs a selector of its own."""
    infos = {
        name for name in metrics if name.endswith("_info") and not _NOT_ITS_OWN.fullmatch(name)
    }
    ranked = sorted(infos, key=lambda name: (not re.search("build|version|^target_", name), name))
    if skipped := ranked[_MAX_VERSION_METRICS:]:
        context.note_gap(f"Did not look for versions in {len(skipped):,} further info metrics.")
    return metrics.difference(skipped)


def _change_queries(builder: PromqlBuilder, metrics: set[str]) -> Iterator[_ChangeQuery]:
    """Yield the queries that these metrics can answer."""
    exporters = {name for name in metrics if "exporter" in name}
    infos = (name for name in metrics - exporters if re.fullmatch(_VERSION_METRICS, name))
    versioned = [name for name in infos if not _NOT_ITS_OWN.fullmatch(name)]
    for batch in DirectPromql.batches(versioned):
        versions = partial(PromqlBuilder.versions, metrics=batch)
        yield _variants_query("new versions", builder, versions, _read_versions)
    if IMAGES in metrics:
        yield _variants_query("new images", builder, PromqlBuilder.images, _read_images)
    if SET_REPLICAS in metrics:
        yield _variants_query("rollouts", builder, PromqlBuilder.replica_sets, _read_replica_sets)
    if GENERATION in metrics:
        promql = builder.changed_values(GENERATION, "deployment")
        yield _ChangeQuery("edits", promql, _read_generations)
    if SET_CREATED in metrics:
        promql = builder.new_replica_sets()
        yield _ChangeQuery("new replica sets", promql, _read_new_replica_sets, exact=True)
    for metric, owner in _REPLICA_COUNTS.items():
        if metric in metrics:
            yield _ChangeQuery("scaling", builder.changed_values(metric, owner), _read_scalings)
    if START_TIME in metrics:
        # The JMX and Flask exporters run inside the service's own process.
        separate = [name for name in exporters if not name.startswith(("jmx", "flask"))]
        yield _ChangeQuery("restarts", builder.restarts(separate), _read_restarts, exact=True)
    not_sidecars = [name for name in versioned if not re.fullmatch(SIDECARS, name)]
    yield from _coverage_queries(builder, not_sidecars, metrics)


def _coverage_queries(
    builder: PromqlBuilder, versioned: Collection[str], metrics: set[str]
) -> Iterator[_ChangeQuery]:
    for index, batch in enumerate(DirectPromql.batches(versioned) or [()]):
        if promql := builder.coverage(batch, () if index else metrics):
            subject = "the services whose releases show"
            yield _ChangeQuery(subject, promql, _read_coverage, coarse=True)


def _reconcile(
    changes: list[ChangeRecord], shown_by: Mapping[str, set[str]], step: int
) -> Iterator[ChangeRecord]:
    """Drop or reclassify changes in the light of what the other queries found."""
    scaled = {(item.service, item.time) for item in changes if item.kind is ChangeKind.SCALING}
    for change in changes:
        witnesses = shown_by.get(change.service, set())
        near = {(change.service, change.time + steps * step) for steps in (-1, 0, 1)}
        # Any edit raises the generation, so use it only if no better metric shows rollouts.
        if change.witness == GENERATION and (SET_REPLICAS in witnesses or near & scaled):
            continue
        if change.vague and IMAGES in witnesses and change.kind is ChangeKind.RELEASE:
            description = "a rollout with no new image of its own"
            yield _rollout(change, ChangeKind.CONFIGURATION, description)
        else:
            yield change


def _read_versions(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for (service, metric), group in _group_rows(rows, DirectPromql.METRIC).items():
        group = [row for row in group if not _is_sidecar(row.labels.get("container", ""), service)]
        if _is_sidecar(re.sub("(_build)?_info$", "", metric), service):
            continue
        for time, old, new in _transitions(group, _build_id, step):
            (version, commit), (previous, earlier) = new.split("\0"), old.split("\0")
            if version == previous:  # as with a snapshot, only the commit tells them apart
                version, previous = "", earlier[:12]
            yield ChangeRecord(
                time=time,
                kind=ChangeKind.RELEASE,
                service=service,
                version=version or None,
                previous=previous or None,
                commit=commit or None,
                witness=metric,
            )


def _read_images(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for (service, workload), pods in _group_rows(rows, DirectPromql.WORKLOAD).items():
        containers = {name: group for (_, name), group in _group_rows(pods, "container").items()}
        main = [name for name in containers if not _is_sidecar(name, service)]
        main = [name for name in main if name in workload or name in service] or main
        for name, group in containers.items():
            for time, old, new in _transitions(group, _image_tag, step):
                record = ChangeRecord(time=time, service=service, witness=f"the image of {name}")
                if name in main:
                    update = {"kind": ChangeKind.RELEASE, "version": new, "previous": old}
                    yield record.model_copy(update=update)
                elif not _is_sidecar(name, service):
                    description = f"its container {name} went from {old} to {new}"
                    yield _rollout(record, ChangeKind.CONFIGURATION, description)


def _read_replica_sets(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for (service, _), group in _group_rows(rows, DirectPromql.WORKLOAD).items():
        for time, _, _ in _transitions(group, lambda row: row.labels["replicaset"], step):
            yield _rollout(ChangeRecord(time=time, service=service, witness="replica sets"))


def _read_new_replica_sets(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        time = float(row.values[0])
        yield _rollout(ChangeRecord(time=time, service=row.service, witness="a new replica set"))


def _read_generations(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        for time in row.times[1:][np.diff(row.values) != 0].tolist():
            yield _rollout(ChangeRecord(time=time, service=row.service, witness=GENERATION))


def _read_scalings(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        for at in np.flatnonzero(np.diff(row.values)):
            yield ChangeRecord(
                time=float(row.times[at + 1]),
                kind=ChangeKind.SCALING,
                service=row.service,
                version=f"{row.values[at + 1]:.0f}",
                previous=f"{row.values[at]:.0f}",
                witness="the replicas asked for",
            )


def _read_restarts(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        for time in np.unique(row.values.round()).tolist():
            yield ChangeRecord(time=time, kind=ChangeKind.RESTART, service=row.service)


def _read_coverage(rows: _Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        yield ChangeRecord(time=0, service=row.service, witness=row.labels.get(SHOWN_BY_LABEL, ""))


class _Transition(NamedTuple):
    time: float
    old: str
    new: str


def _transitions(rows: _Rows, variant: Callable[[MetricRow], str], step: int) -> list[_Transition]:
    """Find when each new variant appeared. The initial variants and scrape gaps are no change."""
    present: defaultdict[float, set[str]] = defaultdict(set)
    for row in rows:
        for time in row.times.tolist() if (name := variant(row)) else ():
            present[time].add(name)
    transitions: list[_Transition] = []
    times = sorted(present)
    arrived = dict.fromkeys(present[times[0]], times[0]) if times else {}
    for last, time in pairwise(times):
        old = max(sorted(present[last]), key=lambda name: arrived[name])
        for new in sorted(present[time] - present[last]):
            # If the old one stays too, this one only missed some scrapes and is no rollback.
            returned = new in arrived and old in present[times[-1]] and arrived[old] == times[0]
            if returned or (transitions and transitions[-1].new == new):
                continue
            began = last + step if time - last <= _MAX_START_UP_SECONDS else time
            transitions.append(_Transition(began, old, new))
            arrived[new] = time
    # A rollback in the middle of a rollout: the new variant goes, and the old one never left.
    if transitions and (latest := transitions[-1]).new not in present[times[-1]]:
        gone = max(time for time in times if latest.new in present[time]) + step
        if latest.old in present[times[-1]]:
            transitions.append(_Transition(gone, latest.new, latest.old))
    return transitions


def _rollout(
    record: ChangeRecord, kind: ChangeKind = ChangeKind.RELEASE, description: str = ""
) -> ChangeRecord:
    return record.model_copy(update={"kind": kind, "description": description, "vague": True})


def _group_rows(rows: _Rows, label: str) -> dict[tuple[str, str], list[MetricRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.service, row.labels.get(label, "")].append(row)
    return groups


def _is_sidecar(name: str, service: str) -> bool:
    """Return whether `name` is a sidecar or an exporter, and not the service itself."""
    return bool(re.fullmatch(SIDECARS, name)) and name.replace("_", "-") not in service


def _build_id(row: MetricRow) -> str:
    """Return the version and the commit, joined by a NUL, or "" if the row has neither."""
    parts = [_first_label(row.labels, labels) for labels in (VERSION_LABELS, COMMIT_LABELS)]
    return "\0".join(parts) if any(parts) else ""


def _first_label(labels: Mapping[str, str], names: Iterable[str]) -> str:
    values = (labels.get(name, "").replace("\0", "") for name in names)
    return next((value for value in values if value.lower() not in _NO_VERSION), "")


def _image_tag(row: MetricRow) -> str:
    """Return the image's tag or digest, without the registry, which only some nodes report."""
    name, _, digest = row.labels.get(IMAGE_LABEL, "").rpartition("/")[2].partition("@")
    repository, _, tag = name.partition(":")
    if repository in ("", "sha256"):
        return ""
    return digest[:19] if digest and tag in ("", "latest") else tag or "latest"
