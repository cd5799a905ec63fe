"""Builds the PromQL that finds rollouts, restarts and scaling."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opsagent.plugin import DirectPromql, MetricRow, Span

IMAGES, GENERATION = "kube_pod_container_info", "kube_deployment_metadata_generation"
SET_REPLICAS, SET_CREATED = "kube_replicaset_spec_replicas", "kube_replicaset_created"
START_TIME = "process_start_time_seconds"
IMAGE_LABEL, SHOWN_BY_LABEL = "opsagent_image", "opsagent_shown_by"  # added by our queries
VERSION_LABELS = ("service_version", "version", "app_version", "build_version")
COMMIT_LABELS = ("commit", "git_commit", "git_sha", "sha", "revision")
# Sidecars, exporters and agents. Their versions and restarts are not those of the service.
SIDECARS = (
    "(.*[-_])?(exporter|sidecar|reloader)([-_].*)?|(istio|linkerd|envoy|kuma|consul|vault|daprd"
    "|cloud[-_]?sql|oauth2?[-_]proxy|kube|kubernetes|prometheus|promtail|alloy|otel|otelcol|otc"
    "|fluent|fluentd|fluentbit|filebeat|datadog|jaeger|queue-proxy)([-_].*)?"
)
# A CronJob's pod names hold the time of the run. No pod template hash starts with 1, 2 or 3.
_NOT_CRON_JOB = [
    f'{label}!~".+-[123][0-9]{{7,9}}-[a-z0-9]{{5}}"' for label in ("pod", "exported_pod")
]
# The start time is derived from the host's boot time, which varies slightly.
_JITTER_SECONDS = 10
_SOURCE_LABELS, _MAX_LISTED_SOURCES = ("pod", "exported_pod", "replicaset", "instance"), 100


class Variants(NamedTuple):
    """The series that show variants, such as versions, and the labels that group them."""

    now: str
    ever: str  # the same over the whole span
    owner: list[str]
    part: list[str]
    variant: list[str]

    @property
    def over_time(self) -> str:
        """Select the variants of each owner in which a part had more than one."""
        return f"count by ({self._labels}) ({self.now}) {self._of_changed}"

    @property
    def sources(self) -> str:
        """Select the pods and targets of those owners. It needs only one step."""
        by = _label_list([*self.owner, *_SOURCE_LABELS])
        return f"count by ({by}) ({self.ever}) {self._of_changed}"

    @property
    def _labels(self) -> str:
        return _label_list([*self.owner, *self.part, *self.variant])

    @property
    def _of_changed(self) -> str:
        variants = f"count by ({self._labels}) ({self.ever})"
        changed = f"count by ({_label_list([*self.owner, *self.part])}) ({variants}) > 1"
        return f"and on ({_label_list(self.owner)}) ({changed})"


@dataclass(frozen=True)
class PromqlBuilder:
    """Builds the PromQL that looks for each kind of change in one span."""

    server: DirectPromql
    span: Span
    matchers: Sequence[str]

    def versions(self, metrics: Collection[str]) -> Variants:
        def selector(metric: str) -> str:
            return self._selector(metric, *_NOT_CRON_JOB)

        now = self.server.of_metrics(metrics, selector)
        ever = self.server.of_metrics(metrics, lambda name: self._over_span("last", selector(name)))
        now, ever = map(self.server.by_workload, (now, ever))
        owner, variant = [*self._service_labels, "container"], [*VERSION_LABELS, *COMMIT_LABELS]
        return Variants(now, ever, owner, [self.server.METRIC], variant)

    def images(self) -> Variants:
        selector = self._selector(IMAGES, *_NOT_CRON_JOB)
        now, ever = map(self._by_container, (selector, self._over_span("last", selector)))
        return Variants(now, ever, self._workload_labels, ["container"], [IMAGE_LABEL])

    def replica_sets(self) -> Variants:
        selector = self._selector(SET_REPLICAS)
        now = self._by_replica_set(f"{selector} > 0")
        ever = self._by_replica_set(f"{self._over_span('max', selector)} > 0")
        return Variants(now, ever, self._workload_labels, [], ["replicaset"])

    def new_replica_sets(self) -> str:
        created = f"{self._selector(SET_CREATED)} > {math.floor(self.span.start)}"
        by = _label_list(self._workload_labels)
        return f"max by ({by}, replicaset) ({self._by_replica_set(created)})"

    def changed_values(self, metric: str, owner: str) -> str:
        """Select `metric` for the deployments or stateful sets in which its value changed."""
        selector, by = self._selector(metric), _label_list([*self.server.place_labels, owner])
        highest = f"max by ({by}) ({self._over_span('max', selector)})"
        lowest = f"min by ({by}) ({self._over_span('min', selector)})"
        changed = f"max by ({by}) ({selector}) and ({highest} > {lowest})"
        workloads = self.server.as_workload(changed, owner)
        return f"max by ({_label_list(self._workload_labels)}) ({workloads})"

    def restarts(self, exporters: Collection[str]) -> str:
        """Select processes that restarted in place. A new pod is a new series, so is left out."""
        not_sidecar = f"container!~{json.dumps(SIDECARS)}"
        selector = self._selector(START_TIME, not_sidecar, *_NOT_CRON_JOB)
        restarted = f"({selector} > {self._over_span('min', selector)} + {_JITTER_SECONDS})"
        if exporters:
            restarted += f" unless on (job, instance) ({' or '.join(sorted(exporters))})"
        by = _label_list(self._service_labels)
        return f"max by ({by}) ({self.server.by_workload(restarted)})"

    def coverage(self, versioned: Collection[str], metrics: Collection[str]) -> str:
        """Select a row for each service and each metric that would show a release of it."""
        parts = []
        for label in (*VERSION_LABELS[:2], COMMIT_LABELS[0]) if versioned else ():
            selector = " or ".join(self._selector(name, f'{label}!=""') for name in versioned)
            by = _label_list(self._service_labels)
            parts.append(f"count by ({by}) ({self.server.by_workload(selector)})")
        by_metric = {
            IMAGES: self.server.by_workload(self._selector(IMAGES)),
            SET_REPLICAS: self._by_replica_set(self._selector(SET_REPLICAS)),
            GENERATION: self.server.as_workload(self._selector(GENERATION), "deployment"),
        }
        for metric in (name for name in by_metric if name in metrics):
            counted = f"count by ({_label_list(self._workload_labels)}) ({by_metric[metric]})"
            parts.append(f'label_replace({counted}, "{SHOWN_BY_LABEL}", "{metric}", "job", ".*")')
        return " or ".join(parts)

    @property
    def _service_labels(self) -> list[str]:
        return [*self.server.service_labels, *self.server.place_labels]

    @property
    def _workload_labels(self) -> list[str]:
        """Leave out `job` and `service`, which would name kube-state-metrics itself."""
        return [self.server.WORKLOAD, *self.server.place_labels]

    def _selector(self, metric: str, *matchers: str) -> str:
        return f"{metric}{{{', '.join([*matchers, *self.matchers])}}}"

    def _over_span(self, function: str, selector: str) -> str:
        """Aggregate over the whole span. With `@`, the server does so once for all steps."""
        seconds, end = math.ceil(self.span.seconds), math.floor(self.span.end)
        return f"{function}_over_time({selector}[{seconds}s] @ {end})"

    def _by_container(self, series: str) -> str:
        """Label by workload, container and image. Older exporters lack `image_spec`."""
        series = _copy_label(_copy_label(series, "image", IMAGE_LABEL), "image_spec", IMAGE_LABEL)
        return self.server.by_workload(_copy_label(series, "exported_container", "container"))

    def _by_replica_set(self, series: str) -> str:
        return self.server.as_workload(series, "replicaset", "(.+)-[^-]+")


def matchers_for(rows: Sequence[MetricRow]) -> Iterator[str]:
    """Yield matchers that select at least the series behind these rows."""
    for label in _SOURCE_LABELS:
        values = sorted({row.labels.get(label, "") for row in rows})
        if any(values) and len(values) <= _MAX_LISTED_SOURCES:
            yield DirectPromql.any_of(label, values)


def _copy_label(series: str, source: str, target: str) -> str:
    return f'label_replace({series}, "{target}", "$1", "{source}", "(.+)")'


def _label_list(labels: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(labels))
