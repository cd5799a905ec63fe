"""PromQL for a plugin's feed: as it is written, with each row put down to a service of the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from opsagent.domain.events import Context
from opsagent.domain.signals import Floats
from opsagent.http.client import HttpClient
from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.identity.sightings import Labelling, with_workloads
from opsagent.sources.identity.spellings import POD_LABELS, POD_SUFFIX
from opsagent.sources.label_filter import Matcher, usable
from opsagent.sources.prometheus.api import PrometheusApi
from opsagent.util.units import Span


class MetricRow(NamedTuple):
    service: str
    labels: Mapping[str, str]
    times: Floats
    values: Floats


@dataclass(frozen=True)
class DirectPromql:
    """One tenant of the run's Prometheus."""

    # The label that `by_workload` and `as_workload` write, so that no answer need go by pod.
    WORKLOAD: ClassVar[str] = "opsagent_workload"

    name: str
    _server: HttpClient
    _directory: ServiceDirectory
    _labelling: Labelling
    _matchers: Sequence[Matcher]

    @property
    def service_labels(self) -> list[str]:
        """For `by (…)`: those that may name a service, after `by_workload`."""
        return [*(one for one in self._labelling.service if one not in POD_LABELS), self.WORKLOAD]

    @property
    def place_labels(self) -> list[str]:
        """For `by (…)`: those that tell namesakes apart, such as the namespace."""
        return self._labelling.address_labels

    def by_workload(self, promql: str) -> str:
        """Labels each series of a pod with the pod's deployment, stateful set or job."""
        for label in reversed(POD_LABELS):
            promql = self.as_workload(promql, label, f"(.+?){POD_SUFFIX}")
        return promql

    def as_workload(self, promql: str, label: str, pattern: str = "(.+)") -> str:
        """Takes the workload's name from the pattern's first group in this label."""
        return f'label_replace({promql}, "{self.WORKLOAD}", "$1", "{label}", "{pattern}")'

    def matchers(self, span: Span, context: Context) -> list[str]:
        """What --label adds to every selector."""
        if not self._matchers:
            return []
        return usable(self._matchers, PrometheusApi(self._server, context).label_names(span))

    def metric_names(self, span: Span, selectors: Sequence[str], context: Context) -> set[str]:
        return PrometheusApi(self._server, context).metric_names(span, selectors)

    def rows(self, promql: str, span: Span, step: int, context: Context) -> list[MetricRow]:
        """Leaves out rows that name no service, or one that the run does not cover."""
        found = []
        labelling = replace(self._labelling, service=(*self._labelling.service, "pod"))
        for row in PrometheusApi(self._server, context).query_range(promql, span, step):
            labels = with_workloads(row.labels)
            if workload := labels.get(self.WORKLOAD):
                labels["pod"] = workload
            sighting = labelling.sighting(labels)
            known = sighting and self._directory.knows(sighting)
            if known and (service := self._directory.key(sighting)):
                found.append(MetricRow(service, *row))
        return found
