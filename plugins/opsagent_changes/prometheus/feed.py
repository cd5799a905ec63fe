"""Asks Prometheus only about the metrics that it has, in a bounded number of queries."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from opsagent.plugin import (
    ChangeKind,
    Context,
    DirectPromql,
    Feed,
    Span,
    Wanted,
    attempt,
    side_by_side,
)
from opsagent_changes.prometheus import readings
from opsagent_changes.prometheus.queries import (
    GENERATION,
    HELPERS,
    IMAGES,
    NEW_SETS,
    SETS,
    SHOWN_BY,
    STARTS,
    Queries,
)
from opsagent_changes.record import ChangeRecord

_REPLICAS = {
    "kube_deployment_spec_replicas": "deployment",
    "kube_statefulset_replicas": "statefulset",
}
_VERSIONS = "([a-zA-Z0-9_]+_)?build_info|target_info"
_ALL = "|".join([IMAGES, GENERATION, SETS, NEW_SETS, *_REPLICAS, STARTS, _VERSIONS])
_POINTS, _FINEST_STEP, _WIDTH = 480, 30, 4
# At who is watched. More than one, as a service that has crashed is not there at the end.
_LOOKS = 4
_MAX_CLOSER_LOOKS = 8
_IDENTITY = attrgetter("service", "witness", "version", "previous")


class _ChangeQuery(NamedTuple):
    about: str
    promql: str
    read: Callable[[readings.Rows, int], Iterable[ChangeRecord]]
    coarse: bool = False
    exact: bool = False  # its values are times, which no step blurs


@dataclass
class PrometheusChanges(Feed[ChangeRecord]):
    server: DirectPromql

    def __post_init__(self) -> None:
        self.name = self.server.name

    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        span = wanted.span
        # A server may list a name for a time in which it has no samples.
        have = self.server.metric_names(span, [f'{{__name__=~"{_ALL}"}}'], context)
        if not (have := {name for name in have if re.fullmatch(_ALL, name)}):
            return []
        step = _FINEST_STEP * max(1, math.ceil(span.seconds / _POINTS / _FINEST_STEP))
        # On the same instants as the metrics' steps, so that the two can be put in order.
        end = span.end // _FINEST_STEP * _FINEST_STEP
        grid = Span(end - math.ceil(span.seconds / step) * step, end)
        queries = Queries(self.server, grid, self.server.matchers(span, context))

        questions = list(_questions(queries, have))
        answers = side_by_side(lambda one: self._ask(one, grid, step, context), questions, _WIDTH)
        records = [one for answer in answers for one in answer or ()]
        shown_by = defaultdict(set)
        for watch in (one for one in records if not one.kind):
            shown_by[watch.service].add(watch.witness)
        changes = [one for one in records if one.kind and one.time >= span.start]
        changes = self._sharpened(list(_understood(changes, shown_by, step)), questions, context)
        said = f"the versions and rollouts in {self.name}"
        watches = [ChangeRecord(time=span.end, service=name, query=said) for name in shown_by]
        return [*changes, *([] if None in answers else watches)]

    def _ask(
        self, question: _ChangeQuery, span: Span, step: int, context: Context
    ) -> list[ChangeRecord] | None:
        every = max(1, int(span.seconds // _LOOKS)) if question.coarse else step
        work = partial(self.server.rows, question.promql, span, every)
        if (rows := attempt(f"look for {question.about}", work, context)) is None:
            return None
        more = {"query": question.promql, "blur": 0 if question.exact else step}
        return [one.model_copy(update=more) for one in question.read(rows, step)]

    def _sharpened(
        self, changes: list[ChangeRecord], questions: list[_ChangeQuery], context: Context
    ) -> list[ChangeRecord]:
        """A long window's steps cannot tell a bad release from the fix that followed it."""
        by_promql = {question.promql: question for question in questions}
        blurred = [one for one in changes if one.blur > _FINEST_STEP]
        blurred.sort(key=lambda one: (one.kind is ChangeKind.SCALING, one.vague, -one.time))

        def closer(change: ChangeRecord) -> ChangeRecord:
            span = Span(change.time - change.blur, change.time + change.blur)
            for one in self._ask(by_promql[change.query], span, _FINEST_STEP, context) or ():
                if _IDENTITY(one) == _IDENTITY(change):
                    return change.model_copy(update={"time": one.time, "blur": one.blur})
            return change

        chosen = blurred[:_MAX_CLOSER_LOOKS]
        sharp = dict(zip(chosen, side_by_side(closer, chosen, _WIDTH), strict=True))
        return [sharp.get(one, one) for one in changes]


def _questions(queries: Queries, have: set[str]) -> Iterator[_ChangeQuery]:
    versioned = [one for one in have if re.fullmatch(_VERSIONS, one) and "exporter" not in one]
    if versioned:
        yield _ChangeQuery("new versions", queries.versions(versioned), readings.versions)
    if IMAGES in have:
        yield _ChangeQuery("new images", queries.images(), readings.images)
    if SETS in have:
        yield _ChangeQuery("rollouts", queries.replica_sets(), readings.replica_sets)
    if GENERATION in have:
        yield _ChangeQuery("edits", queries.levels(GENERATION, "deployment"), readings.generations)
    if NEW_SETS in have:
        promql = queries.new_replica_sets()
        yield _ChangeQuery("new replica sets", promql, readings.new_replica_sets, exact=True)
    for metric, owner in _REPLICAS.items():
        if metric in have:
            yield _ChangeQuery("scaling", queries.levels(metric, owner), readings.scalings)
    if STARTS in have:
        # The JMX exporter runs inside the service's own process.
        exporters = [one for one in have if "exporter" in one and not one.startswith("jmx")]
        yield _ChangeQuery("restarts", queries.restarts(exporters), readings.restarts, exact=True)
    own = [one for one in versioned if not re.fullmatch(HELPERS, one)]
    if promql := queries.watched(own, have):
        yield _ChangeQuery("the services whose releases show", promql, _watches, coarse=True)


def _watches(rows: readings.Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        yield ChangeRecord(time=0, service=row.service, witness=row.labels.get(SHOWN_BY, ""))


def _understood(
    changes: list[ChangeRecord], shown_by: Mapping[str, set[str]], step: int
) -> Iterator[ChangeRecord]:
    """What one query's rows mean depends on the others'."""
    scaled = {(one.service, one.time) for one in changes if one.kind is ChangeKind.SCALING}
    for one in changes:
        shown = shown_by.get(one.service, set())
        near = {(one.service, one.time + steps * step) for steps in (-1, 0, 1)}
        # Any edit raises the generation, so it counts only where nothing better tells of rollouts.
        if one.witness == GENERATION and (SETS in shown or near & scaled):
            continue
        if one.vague and IMAGES in shown and one.kind is ChangeKind.RELEASE:
            said = "a rollout with no new image of its own"
            yield one.model_copy(update={"kind": ChangeKind.CONFIGURATION, "description": said})
        else:
            yield one
