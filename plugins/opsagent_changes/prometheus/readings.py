"""Turns the rows of each query into changes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opsagent.plugin import ChangeKind, DirectPromql, MetricRow
from opsagent_changes.prometheus.queries import (
    COMMIT_LABELS,
    GENERATION,
    HELPERS,
    IMAGE,
    VERSION_LABELS,
)
from opsagent_changes.record import ChangeRecord

Rows = Sequence[MetricRow]
# Where the old version stopped at most this long before the new one showed, the rollout began
# with the stop. A longer silence is more likely Prometheus's own.
_START_UP_SECONDS = 600
_NO_VERSION = ("", "unknown", "(devel)", "none")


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
