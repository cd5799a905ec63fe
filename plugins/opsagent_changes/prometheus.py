"""Finds rollouts, restarts and scaling in Prometheus's metrics."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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

IMAGES, GENERATION = "kube_pod_container_info", "kube_deployment_metadata_generation"
SETS, NEW_SETS = "kube_replicaset_spec_replicas", "kube_replicaset_created"
STARTS = "process_start_time_seconds"
IMAGE, SHOWN_BY = "opsagent_image", "opsagent_shown_by"  # labels that the queries write
VERSION_LABELS = ("service_version", "version", "app_version", "build_version")
COMMIT_LABELS = ("commit", "git_commit", "git_sha", "sha", "revision")
# What runs beside a service, or watches it, and has versions and restarts of its own.
HELPERS = (
    "(.*[-_])?(exporter|sidecar|reloader)([-_].*)?|(istio|linkerd|envoy|kuma|consul|vault|daprd"
    "|cloud[-_]?sql|oauth2?[-_]proxy|kube|kubernetes|prometheus|promtail|alloy|otel|otelcol|otc"
    "|fluent|fluentd|fluentbit|filebeat|datadog|jaeger|queue-proxy)([-_].*)?"
)
# A CronJob's pods carry the minute or second of their run. No template's hash starts with 1 to 3.
_NOT_OF_A_JOB = [
    f'{label}!~".+-[123][0-9]{{7,9}}-[a-z0-9]{{5}}"' for label in ("pod", "exported_pod")
]
# The start time is worked out from the host's boot time, which wobbles.
_JITTER_SECONDS = 10

# Where the old version stopped at most this long before the new one showed, the rollout began
# with the stop. A longer silence is more likely Prometheus's own.
_START_UP_SECONDS = 600
_NO_VERSION = ("", "unknown", "(devel)", "none")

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


@dataclass(frozen=True)
class Queries:
    server: DirectPromql
    span: Span
    matchers: Sequence[str]

    def versions(self, metrics: Collection[str]) -> str:
        selector = self._selector("", _named(metrics), *_NOT_OF_A_JOB)
        now, ever = (
            self.server.by_workload(one) for one in (selector, self._over("last", selector))
        )
        own = [*self._service, "container"]
        return _several(now, ever, own, ["__name__"], [*VERSION_LABELS, *COMMIT_LABELS])

    def images(self) -> str:
        selector = self._selector(IMAGES, *_NOT_OF_A_JOB)
        now, ever = map(self._of_containers, (selector, self._over("last", selector)))
        return _several(now, ever, self._workload, ["container"], [IMAGE])

    def replica_sets(self) -> str:
        selector = self._selector(SETS)
        now, ever = (self._of_sets(f"{one} > 0") for one in (selector, self._over("max", selector)))
        return _several(now, ever, self._workload, [], ["replicaset"])

    def new_replica_sets(self) -> str:
        created = f"{self._selector(NEW_SETS)} > {math.floor(self.span.start)}"
        return f"max by ({_list(self._workload)}, replicaset) ({self._of_sets(created)})"

    def levels(self, metric: str, owner: str) -> str:
        """Of the deployments or stateful sets whose value moved."""
        selector, by = self._selector(metric), _list([*self.server.place_labels, owner])
        highest, lowest = (
            f"{end} by ({by}) ({self._over(end, selector)})" for end in ("max", "min")
        )
        moved = f"max by ({by}) ({selector}) and ({highest} > {lowest})"
        return f"max by ({_list(self._workload)}) ({self.server.as_workload(moved, owner)})"

    def restarts(self, exporters: Collection[str]) -> str:
        """A new pod is a new series, so only a process that started again in place shows."""
        helpers = f"container!~{json.dumps(HELPERS)}"
        selector = self._selector(STARTS, helpers, *_NOT_OF_A_JOB)
        again = f"({selector} > {self._over('min', selector)} + {_JITTER_SECONDS})"
        if exporters:
            again += f" unless on (job, instance) {{{_named(exporters)}}}"
        return f"max by ({_list(self._service)}) ({self.server.by_workload(again)})"

    def watched(self, versioned: Collection[str], have: Collection[str]) -> str:
        """A row for each service whose release would show, and for each metric that would."""
        parts = []
        for label in (*VERSION_LABELS[:2], COMMIT_LABELS[0]) if versioned else ():
            selector = self._selector("", _named(versioned), f'{label}!=""')
            parts.append(f"count by ({_list(self._service)}) ({self.server.by_workload(selector)})")
        of_workloads = {
            IMAGES: self.server.by_workload(self._selector(IMAGES)),
            SETS: self._of_sets(self._selector(SETS)),
            GENERATION: self.server.as_workload(self._selector(GENERATION), "deployment"),
        }
        for metric in (one for one in of_workloads if one in have):
            counted = f"count by ({_list(self._workload)}) ({of_workloads[metric]})"
            parts.append(f'label_replace({counted}, "{SHOWN_BY}", "{metric}", "job", ".*")')
        return " or ".join(parts)

    @property
    def _service(self) -> list[str]:
        return [*self.server.service_labels, *self.server.place_labels]

    @property
    def _workload(self) -> list[str]:
        """Without `job` and `service`, which name kube-state-metrics itself."""
        return [self.server.WORKLOAD, *self.server.place_labels]

    def _selector(self, metric: str, *matchers: str) -> str:
        return f"{metric}{{{', '.join([*matchers, *self.matchers])}}}"

    def _over(self, function: str, selector: str) -> str:
        """Over the whole span, and so worked out once for all steps."""
        seconds, end = math.ceil(self.span.seconds), math.floor(self.span.end)
        return f"{function}_over_time({selector}[{seconds}s] @ {end})"

    def _of_containers(self, series: str) -> str:
        """`image_spec` is what was asked for; older versions have only what the node reports."""
        series = _copied(_copied(series, "image", IMAGE), "image_spec", IMAGE)
        return self.server.by_workload(_copied(series, "exported_container", "container"))

    def _of_sets(self, series: str) -> str:
        return self.server.as_workload(series, "replicaset", "(.+)-[^-]+")


def _several(now: str, ever: str, owner: list[str], part: list[str], variant: list[str]) -> str:
    """The variants over time of each owner of which some part had more than one."""
    whole = _list([*owner, *part, *variant])
    changed = f"count by ({_list([*owner, *part])}) (count by ({whole}) ({ever})) > 1"
    return f"count by ({whole}) ({now}) and on ({_list(owner)}) ({changed})"


def _copied(series: str, source: str, target: str) -> str:
    return f'label_replace({series}, "{target}", "$1", "{source}", "(.+)")'


def _named(metrics: Collection[str]) -> str:
    return f"__name__=~{json.dumps('|'.join(sorted(metrics)))}"


def _list(labels: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(labels))


Rows = Sequence[MetricRow]


class Succession(NamedTuple):
    time: float
    old: str
    new: str


def successions(rows: Rows, variant: Callable[[MetricRow], str], step: int) -> list[Succession]:
    """When a variant came that was not just there. The first ones, and a gap, are no change."""
    present: defaultdict[float, set[str]] = defaultdict(set)
    for row in rows:
        for time in row.times.tolist() if (name := variant(row)) else ():
            present[time].add(name)
    found: list[Succession] = []
    times = sorted(present)
    arrived = dict.fromkeys(present[times[0]], times[0]) if times else {}
    for last, time in pairwise(times):
        old = max(sorted(present[last]), key=lambda one: arrived[one])
        for new in sorted(present[time] - present[last]):
            # One of two that run side by side missed some scrapes. A rollback replaces the other.
            returned = new in arrived and old in present[times[-1]] and arrived[old] == times[0]
            if returned or (found and found[-1].new == new):
                continue
            began = last + step if time - last <= _START_UP_SECONDS else time
            found.append(Succession(began, old, new))
            arrived[new] = time
    # A rollback before the rollout was through: the new variant goes, and the old one never left.
    if found and (latest := found[-1]).new not in present[times[-1]]:
        gone = max(time for time in times if latest.new in present[time]) + step
        if latest.old in present[times[-1]]:
            found.append(Succession(gone, latest.new, latest.old))
    return found


def versions(rows: Rows, step: int) -> Iterator[ChangeRecord]:
    for (service, metric), own in _grouped(rows, "__name__").items():
        own = [row for row in own if not _is_helper(row.labels.get("container", ""), service)]
        if _is_helper(metric.removesuffix("_build_info"), service):
            continue
        for time, old, new in successions(own, _build, step):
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


def images(rows: Rows, step: int) -> Iterator[ChangeRecord]:
    for (service, workload), of_workload in _grouped(rows, DirectPromql.WORKLOAD).items():
        containers = {name: own for (_, name), own in _grouped(of_workload, "container").items()}
        main = [name for name in containers if not _is_helper(name, service)]
        main = [name for name in main if name in workload or name in service] or main
        for name, own in containers.items():
            for time, old, new in successions(own, _tag, step):
                seen = ChangeRecord(time=time, service=service, witness=f"the image of {name}")
                if name in main:
                    update = {"kind": ChangeKind.RELEASE, "version": new, "previous": old}
                    yield seen.model_copy(update=update)
                elif not _is_helper(name, service):
                    said = f"its container {name} went from {old} to {new}"
                    yield _rollout(seen, ChangeKind.CONFIGURATION, said)


def replica_sets(rows: Rows, step: int) -> Iterator[ChangeRecord]:
    for (service, _), own in _grouped(rows, DirectPromql.WORKLOAD).items():
        for time, _, _ in successions(own, lambda row: row.labels["replicaset"], step):
            yield _rollout(ChangeRecord(time=time, service=service, witness="replica sets"))


def new_replica_sets(rows: Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        time = float(row.values[0])
        yield _rollout(ChangeRecord(time=time, service=row.service, witness="a new replica set"))


def generations(rows: Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        for time in row.times[1:][np.diff(row.values) != 0].tolist():
            yield _rollout(ChangeRecord(time=time, service=row.service, witness=GENERATION))


def scalings(rows: Rows, step: int) -> Iterator[ChangeRecord]:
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


def restarts(rows: Rows, step: int) -> Iterator[ChangeRecord]:
    for row in rows:
        for time in np.unique(row.values.round()).tolist():
            yield ChangeRecord(time=time, kind=ChangeKind.RESTART, service=row.service)


def _rollout(
    seen: ChangeRecord, kind: ChangeKind = ChangeKind.RELEASE, description: str = ""
) -> ChangeRecord:
    return seen.model_copy(update={"kind": kind, "description": description, "vague": True})


def _grouped(rows: Rows, label: str) -> dict[tuple[str, str], list[MetricRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.service, row.labels.get(label, "")].append(row)
    return groups


def _is_helper(name: str, service: str) -> bool:
    """Unless the helper is itself the service."""
    return bool(re.fullmatch(HELPERS, name)) and name.replace("_", "-") not in service


def _build(row: MetricRow) -> str:
    parts = [_first(row.labels, labels) for labels in (VERSION_LABELS, COMMIT_LABELS)]
    return "\0".join(parts) if any(parts) else ""


def _first(labels: Mapping[str, str], names: Iterable[str]) -> str:
    values = (labels.get(name, "").replace("\0", "") for name in names)
    return next((value for value in values if value.lower() not in _NO_VERSION), "")


def _tag(row: MetricRow) -> str:
    """Nodes spell one image with and without its registry, and some give only its id."""
    name, _, digest = row.labels.get(IMAGE, "").rpartition("/")[2].partition("@")
    repository, _, tag = name.partition(":")
    if repository in ("", "sha256"):
        return ""
    return digest[:19] if digest and tag in ("", "latest") else tag or "latest"


class _ChangeQuery(NamedTuple):
    about: str
    promql: str
    read: Callable[[Rows, int], Iterable[ChangeRecord]]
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
        yield _ChangeQuery("new versions", queries.versions(versioned), versions)
    if IMAGES in have:
        yield _ChangeQuery("new images", queries.images(), images)
    if SETS in have:
        yield _ChangeQuery("rollouts", queries.replica_sets(), replica_sets)
    if GENERATION in have:
        yield _ChangeQuery("edits", queries.levels(GENERATION, "deployment"), generations)
    if NEW_SETS in have:
        promql = queries.new_replica_sets()
        yield _ChangeQuery("new replica sets", promql, new_replica_sets, exact=True)
    for metric, owner in _REPLICAS.items():
        if metric in have:
            yield _ChangeQuery("scaling", queries.levels(metric, owner), scalings)
    if STARTS in have:
        # The JMX exporter runs inside the service's own process.
        exporters = [one for one in have if "exporter" in one and not one.startswith("jmx")]
        yield _ChangeQuery("restarts", queries.restarts(exporters), restarts, exact=True)
    own = [one for one in versioned if not re.fullmatch(HELPERS, one)]
    if promql := queries.watched(own, have):
        yield _ChangeQuery("the services whose releases show", promql, _watches, coarse=True)


def _watches(rows: Rows, step: int) -> Iterator[ChangeRecord]:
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
