"""Series that a collector passes on bear its pod and namespace as well as their own names."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

_RELAY_LABELS = {"exported_job", "exported_service", "exported_pod"}
_COLLECTOR = re.compile(r"otel|opentelemetry|alloy|grafana-agent|pushgateway")
_NAMESPACES = ("namespace", "kubernetes_namespace")
_OF_THE_TARGET = ("service", "pod", "kubernetes_pod_name", "container", "app", "component")
_Labels = Mapping[str, str]


def own_labels(
    rows: Sequence[_Labels], all_relayed: bool, wanted_namespaces: Collection[str]
) -> list[tuple[dict[str, str], bool]]:
    """Each row without what describes its relay, and whether it came through one."""
    honoured = _honoured(rows)
    relayed = [
        all_relayed or is_honoured or not _RELAY_LABELS.isdisjoint(row)
        for row, is_honoured in zip(rows, honoured, strict=True)
    ]
    # One namespace on all that is passed on is probably the relay's.
    passed_on = [row for row, is_relayed in zip(rows, relayed, strict=True) if is_relayed]
    namespaces = {row[label] for row in passed_on for label in _NAMESPACES if label in row}
    trusted = len(namespaces) > 1 or not namespaces.isdisjoint(wanted_namespaces)
    own = []
    for row, is_honoured, is_relayed in zip(rows, honoured, relayed, strict=True):
        dropped = _OF_THE_TARGET * is_honoured + _NAMESPACES * (is_relayed and not trusted)
        own.append(({k: value for k, value in row.items() if k not in dropped}, is_relayed))
    return own


def _honoured(rows: Sequence[_Labels]) -> list[bool]:
    """With honor_labels, `job` names the service, and one target shows many jobs."""
    targets = [(row.get("service", ""), row.get("pod", "")) for row in rows]
    jobs = defaultdict(set)
    for target, row in zip(targets, rows, strict=True):
        jobs[target].add(row.get("job", ""))
    return [
        (all(target) and len(jobs[target]) > 1)
        or bool(
            _COLLECTOR.search(" ".join(target)) and not _COLLECTOR.search(row.get("job", "otel"))
        )
        for target, row in zip(targets, rows, strict=True)
    ]


def is_scraped_twice(rows: Sequence[_Labels]) -> bool:
    """As a pod is that stands behind two Kubernetes Services."""
    jobs = defaultdict(set)
    for row in rows:
        if row.get("pod") and row.get("instance"):
            jobs[row["pod"], row["instance"]].add(row.get("job"))
    return any(len(some) > 1 for some in jobs.values())
