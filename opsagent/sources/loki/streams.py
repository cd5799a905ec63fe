"""Finds the label that names a service in Loki, and where each service runs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opsagent.analysis.logs.levels import Level, find_marker
from opsagent.errors import SourceError
from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.identity.sightings import Labelling, Sighting, with_workloads
from opsagent.sources.identity.spellings import POD_LABELS, workload_of
from opsagent.sources.label_filter import Matcher, usable
from opsagent.sources.loki import logql
from opsagent.sources.loki.api import LokiApi, LokiEntry
from opsagent.sources.loki.budget import MAX_LISTED
from opsagent.sources.quoting import alternatives, any_of, quoted
from opsagent.util.units import Span, listed

# Loki 3 fills service_name from most of the others, in about this order.
SERVICE_LABELS = (
    *("service_name", "service", "app", "application", "app_name", "app_kubernetes_io_name"),
    *("container", "container_name", "k8s_container_name", "component", "workload", "name", "job"),
)
_SOUNDS_LIKE_A_SERVICE = re.compile(r"(?i)\w*(service|svc|app|deployment|program|unit)\w*", re.A)
_LAST_RESORTS = ("pod", "k8s_pod_name")
_UNNAMED = "unknown_service"
_RANK = 1
_LEVEL_LABELS = ("severity_text", "level", "severity", "log_level")
_SAMPLED_LINES = 50
Values = tuple[str, ...]  # of the labels in `by`


@dataclass(frozen=True)
class Streams:
    labels: frozenset[str]  # all that the server has
    labelling: Labelling
    by: tuple[str, ...]  # the service's label, then those that tell namesakes apart
    matchers: tuple[str, ...]
    groups: frozenset[Values]
    level_label: str  # where lines do not state their level, but a label does
    workloads: Mapping[Values, set[str]]  # whose pods write each group

    def values_in(self, labels: Mapping[str, str]) -> Values:
        return tuple(labels.get(label, "") for label in self.by)

    def sighting(self, values: Values) -> Sighting:
        labels = with_workloads(dict(zip(self.by, values, strict=True)))
        return self.labelling.sighting(labels) or Sighting(values[0], (), "Loki", _RANK)

    def tell(self, directory: ServiceDirectory) -> None:
        directory.learn(map(self.sighting, self.groups))
        for group, workloads in self.workloads.items():
            for workload in workloads:
                directory.learn_workload(workload, self.sighting(group))

    def selecting(self, groups: frozenset[Values]) -> list[str]:
        """Matchers for at least these groups."""
        narrowing = list(self._narrowing(groups))
        named = narrowing and narrowing[0].startswith(f"{self.by[0]}=")
        return [*([] if named else [f'{self.by[0]}=~".+"']), *narrowing, *self.matchers]

    def _narrowing(self, groups: frozenset[Values]) -> Iterator[str]:
        for index, label in enumerate(self.by):
            values = {group[index] for group in groups}
            others = set() if len(groups) == 1 else {one[index] for one in self.groups} - values
            if (others or len(groups) == 1) and 0 < len(values) <= MAX_LISTED:
                yield any_of(label, values)
            elif 0 < len(others) <= MAX_LISTED:
                yield f"{label}!~{quoted(alternatives(sorted(others)))}"


def find_streams(
    api: LokiApi, span: Span, label: str | None, filters: Sequence[Matcher], tenant: str
) -> Streams | None:
    """None where there are no logs."""
    if not (present := api.labels(span)):
        return None
    label, names = _service_label(api, span, present, label)
    labelling = Labelling("Loki", (label,), tenant=tenant, rank=_RANK)
    matchers = usable(filters, present)
    everything = logql.selector([f'{label}=~".+"', *matchers])
    level = _level_label(api.latest(everything, span, _SAMPLED_LINES))
    by = (label, *(one for one in labelling.address_labels if one in present and one != label))
    pod = next((one for one in POD_LABELS if one in present and one != label), "")
    groups: dict[Values, set[str]] = {(name,): set() for name in names}
    # Only the list of streams pairs labels up, and Loki 2 applies a selector nowhere else.
    if matchers or pod or len(by) > 1:
        groups = {}
        for stream in api.streams(everything, span):
            workloads = groups.setdefault(tuple(stream.get(one, "") for one in by), set())
            workloads.update([workload_of(stream[pod])] if pod in stream else ())
    return Streams(
        frozenset(present), labelling, by, tuple(matchers), frozenset(groups), level, groups
    )


def _level_label(sample: list[LokiEntry]) -> str:
    """OTLP, journald and syslog keep the level out of the line. Only lines show such metadata."""
    for label in _LEVEL_LABELS:
        stated = [find_marker(one.text).level for one in sample if one.labels.get(label)]
        if stated.count(Level.UNKNOWN) > len(stated) / 2:
            return label
    return ""


def _service_label(
    api: LokiApi, span: Span, present: set[str], given: str | None
) -> tuple[str, set[str]]:
    """The first likely label that tells services apart, and its values."""
    likely = [label for label in SERVICE_LABELS if label in present]
    likely += sorted(n for n in present - {*likely} if _SOUNDS_LIKE_A_SERVICE.fullmatch(n))
    single = None
    for label in present & {given} if given else likely:
        values = api.values(label, span)
        if len(values - {_UNNAMED}) > 1:
            return label, values
        single = single or ((label, values) if values - {_UNNAMED} else None)
    if single:
        return single
    if not given and (pods := next((one for one in _LAST_RESORTS if one in present), None)):
        return pods, api.values(pods, span)
    lacking = f"no label {given}" if given else "no label that seems to name a service"
    raise SourceError(
        f"{api.server.name} has {lacking}; it has {listed(sorted(present))}.",
        "Set OPSAGENT_LOKI_SERVICE_LABEL to the right one.",
    )
