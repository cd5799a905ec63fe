"""Finds which of Loki's streams make up each service, and learns the layout of their lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, zip_longest
from typing import TypeVar

from opsagent.analysis.logs.access import AccessLayout, learn_access_layout
from opsagent.analysis.logs.layouts import LevelLayout, learn_level_layout, level_named
from opsagent.analysis.logs.levels import find_marker
from opsagent.errors import QueryRefusedError, SourceError
from opsagent.sources.identity import (
    COLLECTOR_JOB,
    POD_LABELS,
    Labelling,
    ServiceDirectory,
    Sighting,
    service_in_path,
    service_of_unit,
    with_workloads,
    workload_of,
)
from opsagent.sources.loki.api import MAX_LISTED_SERVICES, LokiApi, LokiEntry
from opsagent.sources.loki.logql import PRIORITIES, Levels, selector
from opsagent.sources.matchers import Matcher, alternatives, any_of, quoted, usable
from opsagent.util.units import HOUR, Span, listed

# Loki 3 fills service_name from most of the others, in about this order.
_SERVICE_LABELS = (
    *("service_name", "service", "app", "application", "app_name", "app_kubernetes_io_name"),
    *("container", "container_name", "k8s_container_name", "component", "workload", "name", "job"),
)
_SERVICE_LIKE_LABEL = re.compile(r"(?i)\w*(service|svc|app|deployment|program|unit)\w*", re.A)
_FALLBACK_LABELS = ("pod", "k8s_pod_name")
_UNNAMED = "unknown_service"
_NAME_RANK = 1
# What tells services apart in a job that collects the logs of many, best first.
_LABELS_WITHIN_A_JOB = (
    *("container", "container_name", "unit", "systemd_unit"),
    *("syslog_identifier", "identifier", "program", "filename"),
)
_LEVEL_LABELS = ("severity_text", "level", "severity", "log_level", "loglevel", "lvl", *PRIORITIES)

# Busy streams fill a sample, so the others are sampled again, a few times at most.
_SAMPLED_LINES, _MAX_SAMPLES = 400, 4
_MIN_LINES_TO_LEARN, _MAX_LINES_TO_LEARN = 12, 30
_CHUNK_SECONDS = 2 * HOUR  # by default, Loki flushes a chunk at this age
_MAX_LAYOUTS = 6  # of each kind, as each needs queries of its own
_REQUIRED_LABELS = re.compile(r"missing required matchers \[([\w, ]+)\]")

Group = tuple[str, ...]  # the values of the labels in `Streams.by`
_Layout = TypeVar("_Layout", LevelLayout, AccessLayout)


@dataclass(frozen=True)
class Streams:
    """How a Loki's streams are labelled, and the groups of them that make up services."""

    labels: frozenset[str]  # every label that the server has
    labelling: Labelling
    by: tuple[str, ...]  # the service's label, then those that tell namesakes apart
    matchers: tuple[str, ...]
    groups: frozenset[Group]
    workloads: Mapping[Group, set[str]]  # the workloads whose pods write each group
    collectors: frozenset[str] = frozenset()  # values of the service's label that name no service
    # The rest is set by `with_layouts`.
    sampled: frozenset[Group] = frozenset()
    examples: tuple[str, ...] = ()  # lines of the sampled groups, taken from each in turn
    level_label: str = ""  # set if the level is in a label and not in the lines
    level_layouts: Mapping[Group, LevelLayout] = field(default_factory=dict)
    access_layouts: Mapping[Group, AccessLayout] = field(default_factory=dict)

    def values_in(self, labels: Mapping[str, str]) -> Group:
        return tuple(labels.get(label, "") for label in self.by)

    def by_levels(self, groups: frozenset[Group]) -> dict[Levels, frozenset[Group]]:
        """Split the groups into those that can share a query for levels."""
        parts = defaultdict(set)
        for group in sorted(groups):
            layout = self.level_layouts.get(group)
            parts[Levels("" if layout else self.level_label, layout)].add(group)
        return {levels: frozenset(part) for levels, part in parts.items()}

    def sighting(self, values: Group) -> Sighting:
        labels = with_workloads(dict(zip(self.by, values, strict=True)))
        if values[0] in self.collectors:
            labels[self.by[0]] = _name_within_job(labels) or values[0]
        labels[self.by[0]] = service_of_unit(labels[self.by[0]]) or labels[self.by[0]]
        return self.labelling.sighting(labels) or Sighting(values[0], (), "Loki", _NAME_RANK)

    def register(self, directory: ServiceDirectory) -> None:
        directory.learn(map(self.sighting, self.groups))
        for group, workloads in self.workloads.items():
            for workload in workloads:
                directory.learn_workload(workload, self.sighting(group))

    def matchers_for(self, groups: frozenset[Group]) -> list[str]:
        """Return matchers that select at least these groups."""
        narrowing = list(self._group_matchers(groups))
        named = narrowing and narrowing[0].startswith(f"{self.by[0]}=")
        return [*([] if named else [f'{self.by[0]}=~".+"']), *narrowing, *self.matchers]

    def _group_matchers(self, groups: frozenset[Group]) -> Iterator[str]:
        for index, label in enumerate(self.by):
            values = {group[index] for group in groups}
            others = set() if len(groups) == 1 else {group[index] for group in self.groups} - values
            if (others or len(groups) == 1) and 0 < len(values) <= MAX_LISTED_SERVICES:
                yield any_of(label, values)
            elif 0 < len(others) <= MAX_LISTED_SERVICES:
                yield f"{label}!~{quoted(alternatives(sorted(others)))}"


def find_streams(
    api: LokiApi, span: Span, label: str | None, filters: Sequence[Matcher], tenant: str
) -> Streams | None:
    """Find the label that names services, and where each runs. Return None if there are no logs."""
    if not (present := api.labels(span)):
        return None
    configured = bool(label)
    label, names = _service_label(api, span, present, label)
    labelling = Labelling("Loki", (label,), tenant=tenant, rank=_NAME_RANK)
    matchers = usable(filters, present)
    by = (label, *(key for key in labelling.address_labels if key in present and key != label))
    within = [key for key in _LABELS_WITHIN_A_JOB if key in present and key != label]
    may_collect = within and not configured and label in ("job", "service_name")
    collectors = frozenset(filter(COLLECTOR_JOB.fullmatch, names) if may_collect else ())
    pod = next((key for key in POD_LABELS if key in present and key != label), "")
    # Only the series endpoint shows which labels go together, or in Loki 2 accepts a selector.
    streams = [{label: name} for name in names]
    if matchers or pod or len(by) > 1 or collectors or (may_collect and len(names) == 1):
        streams = _list_streams(api, span, label, matchers, names)
    if may_collect and len(names) == 1 and _holds_several_services(streams, label):
        collectors = frozenset(names)
    collected = [stream for stream in streams if stream.get(label) in collectors]
    by += tuple(key for key in within if any(key in stream for stream in collected))
    groups: dict[Group, set[str]] = {}
    for stream in streams:
        workloads = groups.setdefault(tuple(stream.get(key, "") for key in by), set())
        workloads.update([workload_of(stream[pod])] if pod in stream else ())
    return Streams(
        frozenset(present), labelling, by, tuple(matchers), frozenset(groups), groups, collectors
    )


def _list_streams(
    api: LokiApi, span: Span, label: str, matchers: Sequence[str], names: set[str]
) -> list[dict[str, str]]:
    """List the streams of the span, and look further for the names that then have none.

    Loki counts the lines of a chunk that it has just flushed, but may list that stream only for the
    time of its newer chunks, or not at all.
    """
    everything = selector([f'{label}=~".+"', *matchers])
    streams = api.streams(everything, span)
    if unlisted := names - {stream.get(label) for stream in streams}:
        with suppress(SourceError):
            later = api.streams(everything, Span(span.end, span.end + _CHUNK_SECONDS))
            streams += [stream for stream in later if stream.get(label) in unlisted]
    with suppress(SourceError):
        streams += _streams_in_lines(api, span, label, matchers, names, streams)
    return streams


def _streams_in_lines(
    api: LokiApi,
    span: Span,
    label: str,
    matchers: Sequence[str],
    names: set[str],
    known: Sequence[Mapping[str, str]],
) -> Iterator[dict[str, str]]:
    """Yield the labels on lines of the names with no known stream. Usually there are no lines."""
    found = {stream.get(label, "") for stream in known}
    while unlisted := names - found:
        wanted = [any_of(label, unlisted)]
        if len(found) < len(unlisted) > MAX_LISTED_SERVICES:
            wanted = [f'{label}=~".+"', f"{label}!~{quoted(alternatives(sorted(found)))}"]
        read = partial(api.earliest, span=span, limit=_SAMPLED_LINES)
        matchers, entries = _with_required_labels(read, wanted, matchers)
        yield from (entry.labels for entry in entries)
        found |= {entry.labels.get(label, "") for entry in entries}
        if len(entries) < _SAMPLED_LINES or found.isdisjoint(unlisted):
            return


def with_layouts(
    api: LokiApi, streams: Streams, span: Span, groups: frozenset[Group], wanted: frozenset[Group]
) -> Streams:
    """Learn these groups' layouts from their newest lines. The `wanted` ones come first."""
    samples: dict[Group, list[LokiEntry]] = {}
    remaining = groups
    for attempt in range(_MAX_SAMPLES):
        asked = (attempt == _MAX_SAMPLES - 1 and remaining & wanted) or remaining
        if not asked:
            break
        streams, entries = _newest_lines(api, streams, asked, span)
        found = defaultdict(list)
        for entry in entries:
            found[streams.values_in(entry.labels)].append(entry)
        samples |= {g: new for g, new in found.items() if len(new) > len(samples.get(g, ()))}
        remaining -= {group for group in samples if len(samples[group]) >= _MIN_LINES_TO_LEARN}
        if len(entries) < min(_SAMPLED_LINES, api.limits.lines):
            break
    samples = {g: lines[:: 1 + len(lines) // _MAX_LINES_TO_LEARN] for g, lines in samples.items()}
    texts = {g: [entry.text for entry in samples[g]] for g in samples if g not in streams.sampled}
    levels = _commonest({g: learn_level_layout(lines) for g, lines in texts.items()}, wanted)
    access = _commonest({g: learn_access_layout(lines) for g, lines in texts.items()}, wanted)
    label = streams.level_label or _level_label([samples[g] for g in texts if g not in levels])
    streams = replace(
        streams,
        sampled=streams.sampled | groups,
        examples=(*streams.examples, *filter(None, chain(*zip_longest(*texts.values())))),
        level_label=label,
        level_layouts={**streams.level_layouts, **levels},
        access_layouts={**streams.access_layouts, **access},
    )
    # A service that has gone quiet may state its level in a label, as the others do.
    if not label and groups - samples.keys() and (others := streams.groups - streams.sampled):
        _, entries = _newest_lines(api, streams, others, span)
        streams = replace(streams, level_label=_level_label([entries]))
    return streams


def _newest_lines(
    api: LokiApi, streams: Streams, groups: frozenset[Group], span: Span
) -> tuple[Streams, list[LokiEntry]]:
    read = partial(api.latest, span=span, limit=_SAMPLED_LINES)
    wanted = replace(streams, matchers=()).matchers_for(groups)
    matchers, entries = _with_required_labels(read, wanted, streams.matchers)
    return replace(streams, matchers=matchers), entries


def _with_required_labels(
    read: Callable[[str], list[LokiEntry]], wanted: Sequence[str], matchers: Sequence[str]
) -> tuple[tuple[str, ...], list[LokiEntry]]:
    """Read lines. If Loki wants certain labels in every selector, add them to the `matchers`."""
    try:
        return tuple(matchers), read(selector([*wanted, *matchers]))
    except QueryRefusedError as error:
        if not (required := _REQUIRED_LABELS.search(error.server_message)):
            raise
    matchers = (*matchers, *(f'{label}=~".*"' for label in re.findall(r"\w+", required[1])))
    return matchers, read(selector([*wanted, *matchers]))


def _commonest(
    layouts: Mapping[Group, _Layout | None], wanted: frozenset[Group]
) -> dict[Group, _Layout]:
    votes = Counter[_Layout]()
    for group, layout in sorted(layouts.items(), key=lambda item: item[0]):
        if layout:
            votes[layout] += len(layouts) if group in wanted else 1
    kept = dict(votes.most_common(_MAX_LAYOUTS))
    return {group: layout for group, layout in layouts.items() if layout and layout in kept}


def _level_label(samples: Sequence[list[LokiEntry]]) -> str:
    """Return the label that holds the level where the lines do not, as with OTLP or journald.

    It may be structured metadata, which only a sample of lines reveals.
    """
    for label in _LEVEL_LABELS:
        for sample in samples:
            labelled = [entry for entry in sample if level_named(entry.labels.get(label, ""))]
            if sum(not find_marker(entry.text).level for entry in labelled) > len(labelled) / 2:
                return label
    return ""


def _name_within_job(labels: Mapping[str, str]) -> str:
    readers = {
        "filename": service_in_path,
        "unit": service_of_unit,
        "systemd_unit": service_of_unit,
    }
    names = (readers.get(key, str)(labels.get(key, "")) for key in _LABELS_WITHIN_A_JOB)
    return next(filter(None, names), "")


def _holds_several_services(streams: Sequence[Mapping[str, str]], label: str) -> bool:
    """Return whether the only job names no service, but the files or units that it reads do."""
    is_job = all(stream.get("job") == stream.get(label) for stream in streams)
    names = {_name_within_job(stream) for stream in streams} - {""}
    named = any(s.get(label, "") in s.get("filename", "").split("/")[:-1] for s in streams)
    return is_job and len(names) > 1 and not named


def _service_label(
    api: LokiApi, span: Span, present: set[str], configured: str | None
) -> tuple[str, set[str]]:
    """Return the first likely label that tells services apart, and its values."""
    likely = [label for label in _SERVICE_LABELS if label in present]
    likely += sorted(n for n in present - {*likely} if _SERVICE_LIKE_LABEL.fullmatch(n))
    single = None
    for label in present & {configured} if configured else likely:
        values = api.values(label, span)
        if len(values - {_UNNAMED}) > 1:
            return label, values
        single = single or ((label, values) if values - {_UNNAMED} else None)
    if single:
        return single
    if not configured and (pods := next((key for key in _FALLBACK_LABELS if key in present), None)):
        return pods, api.values(pods, span)
    lacking = f"no label {configured}" if configured else "no label that seems to name a service"
    raise SourceError(
        f"{api.server.name} has {lacking}; it has {listed(sorted(present))}.",
        "Set OPSAGENT_LOKI_SERVICE_LABEL to the right one.",
    )
