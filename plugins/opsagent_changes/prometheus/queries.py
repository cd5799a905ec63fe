"""PromQL whose answer holds only what changed, summed up by service and never by pod."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from opsagent.plugin import DirectPromql, Span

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
