"""Asks Prometheus only about the metrics that it has, in at most ten queries."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from opsagent.plugin import ChangeKind, Context, Feed, Span, Wanted, attempt, side_by_side
from opsagent_changes.prometheus import readings
from opsagent_changes.prometheus.queries import HELPERS, Queries
from opsagent_changes.record import ChangeRecord

if TYPE_CHECKING:
    from opsagent.plugin import DirectPromql

_IMAGES, _GENERATION = "kube_pod_container_info", "kube_deployment_metadata_generation"
_SETS, _NEW_SETS = "kube_replicaset_spec_replicas", "kube_replicaset_created"
_REPLICAS = {
    "kube_deployment_spec_replicas": "deployment",
    "kube_statefulset_replicas": "statefulset",
}
_STARTS = "process_start_time_seconds"
_VERSIONS = "([a-zA-Z0-9_]+_)?build_info|target_info"
_ALL = "|".join([_IMAGES, _GENERATION, _SETS, _NEW_SETS, *_REPLICAS, _STARTS, _VERSIONS])
_POINTS, _FINEST_STEP, _WIDTH = 480, 30, 4


class _Question(NamedTuple):
    about: str
    promql: str
    read: Callable[[readings.Rows, int], Iterable[ChangeRecord]]


@dataclass
class PrometheusChanges(Feed[ChangeRecord]):
    server: "DirectPromql"

    def __post_init__(self) -> None:
        self.name = self.server.name

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        span = wanted.span
        have = self.server.metric_names(span, [f'{{__name__=~"{_ALL}"}}'], context)
        if not (have := {name for name in have if re.fullmatch(_ALL, name)}):
            return []
        step = _FINEST_STEP * math.ceil(span.seconds / _POINTS / _FINEST_STEP)
        end = span.end // _FINEST_STEP * _FINEST_STEP
        grid = Span(end - math.ceil(span.seconds / step) * step, end)
        queries = Queries(self.server, grid, self.server.matchers(span, context))

        def ask(question: _Question) -> list[ChangeRecord] | None:
            rows = attempt(
                f"look for {question.about}",
                lambda hurried: self.server.rows(question.promql, grid, step, hurried),
                context,
            )
            found = question.read(rows or [], step)
            quoted = [one.model_copy(update={"query": question.promql}) for one in found]
            return None if rows is None else quoted

        answers = side_by_side(ask, list(_questions(queries, have)), _WIDTH)
        changes = [one for answer in answers for one in answer or () if one.time >= span.start]
        changes = list(_understood(changes, _IMAGES in have, step))
        if None in answers:
            return changes
        return [*changes, *self._watched(queries, have, span, context)]

    def _watched(
        self, queries: Queries, have: set[str], span: Span, context: Context
    ) -> list[ChangeRecord]:
        versioned = [one for one in _versioned(have) if not re.fullmatch(HELPERS, one)]
        if not (promql := queries.watched(versioned, sorted(have & {_IMAGES, _GENERATION}))):
            return []
        # A few looks, as a service that has crashed is not there at the end.
        step = max(1, int(queries.span.seconds // 4))
        rows = attempt(
            "list the services whose releases show",
            lambda hurried: self.server.rows(promql, queries.span, step, hurried),
            context,
        )
        services = sorted({row.service for row in rows or ()})
        said = f"the versions and rollouts in {self.name}"
        return [ChangeRecord(time=span.end, service=name, query=said) for name in services]


def _versioned(have: set[str]) -> list[str]:
    return [name for name in have if re.fullmatch(_VERSIONS, name) and "exporter" not in name]


def _questions(queries: Queries, have: set[str]) -> Iterator[_Question]:
    if versioned := _versioned(have):
        yield _Question("new versions", queries.versions(versioned), readings.versions)
    if _IMAGES in have:
        yield _Question("new images", queries.images(), readings.images)
    if _SETS in have:
        yield _Question("rollouts", queries.replica_sets(), readings.replica_sets)
    elif _GENERATION in have:
        yield _Question("rollouts", queries.levels(_GENERATION, "deployment"), readings.generations)
    if _NEW_SETS in have:
        yield _Question("new replica sets", queries.new_replica_sets(), readings.new_replica_sets)
    for metric, owner in _REPLICAS.items():
        if metric in have:
            yield _Question("scaling", queries.levels(metric, owner), readings.scalings)
    if _STARTS in have:
        # The JMX exporter runs inside the service's own process.
        exporters = [one for one in have if "exporter" in one and not one.startswith("jmx")]
        yield _Question("restarts", queries.restarts(exporters), readings.restarts)


def _understood(
    changes: list[ChangeRecord], images_show: bool, step: int
) -> Iterator[ChangeRecord]:
    """What one query's rows mean depends on the others'."""
    scaled = {(one.service, one.time) for one in changes if one.kind is ChangeKind.SCALING}
    for one in changes:
        near = {(one.service, one.time + steps * step) for steps in (-1, 0, 1)}
        if one.witness == readings.GENERATION and near & scaled:
            continue
        if one.vague and images_show and one.kind is ChangeKind.RELEASE:
            said = "a rollout with no new image of its own"
            yield one.model_copy(update={"kind": ChangeKind.CONFIGURATION, "description": said})
        else:
            yield one
