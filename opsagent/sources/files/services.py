"""Finds which service a file's data belongs to, and who calls whom."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opsagent.domain.evidence import Call, Gap
from opsagent.domain.products import product_named
from opsagent.domain.scope import Place
from opsagent.sources.files.input import Input, Rejects, Table
from opsagent.sources.identity import (
    COLLECTOR_JOB,
    NAMESPACE_LABELS,
    POD_LABELS,
    SERVICE_LABELS,
    file_stem,
    service_in_path,
    service_of_unit,
)
from opsagent.sources.protocols import KnownPlaces

UNNAMED = "unnamed"
_SERVICE_LABELS = (
    *(label for label in SERVICE_LABELS if label not in POD_LABELS and not label.endswith("job")),
    *("container_name", "k8s_container_name"),
)
_CONTAINER_LABELS = ("container", "container_name", "k8s_container_name")
_GENERAL_CONTAINERS = ("app", "application", "main", "server")  # every pod may have one so named
_LABEL = re.compile(r'([\w.]++)(?: ?= ?|": ?)"((?>(?:[^"\\]++|\\.)*))"')
# Kubernetes makes suffixes without vowels, so that they spell no words.
_RANDOM_CHARACTER = "[bcdfghjklmnpqrstvwxz2-9]"
_REPLICA_SET = rf"-(?:(?=[a-z]*\d)[a-z\d]{{6,10}}|{_RANDOM_CHARACTER}{{8,10}})-[a-z\d]{{5}}"
_POD_SUFFIX = re.compile(rf"(?<=.)(?:{_REPLICA_SET}|-{_RANDOM_CHARACTER}{{5}}|-\d+)$")
# A file need not be named after a pod, so `-pgsql` and `-2` stay.
_CERTAIN_POD_SUFFIX = re.compile(
    rf"(?<=.)(?:{_REPLICA_SET}|-(?=[a-z]*\d)(?=\d*[a-z]){_RANDOM_CHARACTER}{{5}})$"
)
_KUBELET_LINK = re.compile(r"([^_]+)_([^_]+)_.+-[\da-f]{64}")
_KUBELET_FOLDER = re.compile(r"([^_]+)_([^_]+)_[\da-f-]{32,36}")
_DOCKER_FILE = re.compile(r"([\da-f]{12})[\da-f]{52}-json")
_LOG_PATH = re.compile(r".*[/\\].*\.(?:log|out)\b")

_CALL_COLUMNS = ("caller", "callee")


class Owner(NamedTuple):
    """The service that a series or a log stream belongs to."""

    name: str
    namespace: str = ""
    guessed: bool = False  # from a file's name, which --service may override


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def read_labels(text: str) -> dict[str, str]:
    """Parse labels written as `{a="b", c="d"}`, or as JSON."""
    return {name.lower(): value for name, value in _LABEL.findall(text)}


def first_of(labels: Mapping[str, str], names: Sequence[str]) -> str:
    return next((labels[name] for name in names if labels.get(name)), "")


def workload_of(pod: str) -> str:
    return _POD_SUFFIX.sub("", pod)


def without_pod_suffix(name: str) -> str:
    """Remove the random suffix that Kubernetes adds to a pod's name."""
    return normalize_name(_CERTAIN_POD_SUFFIX.sub("", name))


def owner_from_labels(labels: Mapping[str, str]) -> Owner | None:
    namespace = normalize_name(first_of(labels, NAMESPACE_LABELS))
    names = [labels.get(label, "") for label in _SERVICE_LABELS]
    # One job often scrapes many services, so the pod's name goes before it.
    names.append(workload_of(first_of(labels, POD_LABELS)))
    if name := next((n for n in names if n.strip() and not n.startswith("unknown_service")), ""):
        return Owner(normalize_name(name.removeprefix("/")), namespace)  # Docker adds the slash
    prefix, _, job = first_of(labels, ("exported_job", "job")).rpartition("/")
    return Owner(normalize_name(job), namespace or normalize_name(prefix)) if job.strip() else None


def owner_of_stream(labels: Mapping[str, str]) -> Owner | None:
    """Like `owner_from_labels`, but for logs, where a unit or a file may name the service."""
    owner = owner_from_labels(labels)
    pod = first_of(labels, POD_LABELS)
    container = first_of(labels, _CONTAINER_LABELS)
    if owner and pod and owner.name == container and container in _GENERAL_CONTAINERS:
        return owner._replace(name=normalize_name(workload_of(pod)))
    if owner and not COLLECTOR_JOB.fullmatch(owner.name):
        return owner
    group, stream = (labels.get(f"log_{name}", "").split("/") for name in ("group", "stream"))
    source = labels.get("source", "")  # Splunk's is a file, but others' is a host or a stream
    names = (
        service_of_unit(first_of(labels, ("unit", "systemd_unit"))),
        labels.get("program", ""),
        stream[1] if len(stream) == 3 else "",  # Amazon ECS writes PREFIX/CONTAINER/TASK
        labels.get("function_name", ""),
        service_in_path(first_of(labels, ("filename", "file_path")) or "/".join(group)),
        service_in_path(source) if _LOG_PATH.match(source) else "",
    )
    name = normalize_name(next(filter(None, names), ""))
    return Owner(name, normalize_name(first_of(labels, NAMESPACE_LABELS))) if name else owner


def _owner_from_path(path: Path) -> Owner:
    name = file_stem(path.name)
    if link := _KUBELET_LINK.fullmatch(name):
        return Owner(workload_of(link[1]), link[2], guessed=True)
    if name.isdigit() and (folder := _KUBELET_FOLDER.fullmatch(path.absolute().parent.parent.name)):
        return Owner(workload_of(folder[2]), folder[1], guessed=True)
    if server := _server_that_writes(path):
        return Owner(server, guessed=True)
    docker = _DOCKER_FILE.fullmatch(name)
    return Owner(docker[1] if docker else without_pod_suffix(name), guessed=True)


def _server_that_writes(path: Path) -> str:
    """Return the one name for a datastore's or a proxy's several logs, as in mysql/error.log."""
    name, folder = service_in_path(path.name), path.absolute().parent.name
    if name == file_stem(path.name):
        return ""
    product = product_named(name or folder)
    return "" if not product else folder if product is product_named(folder) else name


def default_owners(logs: Sequence[Input], services: Sequence[str]) -> list[Owner]:
    """Return, for each input, the owner of the lines that name no service."""
    nameless = [source for source in logs if not source.stem]
    named = {_owner_from_path(source.path).name for source in logs if source.stem}
    unused = [name for name in map(normalize_name, services) if name not in named]
    if len(unused) != len(nameless):
        only = normalize_name(services[0]) if len(services) == 1 else ""
        numbers = [f"-{n + 1}" for n in range(len(nameless))] if nameless[1:] else [""]
        unused = [only or UNNAMED + number for number in numbers]
    assigned = dict(zip(nameless, unused, strict=False))
    return [
        Owner(assigned[source]) if source in assigned else _owner_from_path(source.path)
        for source in logs
    ]


def service_names(
    log_owners: Collection[Owner], metric_owners: Collection[Owner], services: Sequence[str]
) -> tuple[dict[Owner, str], list[Gap]]:
    """Return each owner's name in the report. A name in two namespaces gets a prefix."""
    nameless = normalize_name(services[0]) if len(services) == 1 else UNNAMED
    names = {owner: owner.name or nameless for owner in (*log_owners, *metric_owners)}
    notes = []
    guesses = {owner.name for owner in names if owner.guessed}
    if len(services) == len(guesses) == 1:
        asked, [guess] = normalize_name(services[0]), guesses
        certain = any(owner.name == guess and not owner.guessed for owner in names)
        taken = {guess.lower(), *(owner.name.lower() for owner in log_owners)}
        if not certain and asked.lower() not in taken:
            names |= {owner: asked for owner in names if owner.guessed}
            notes.append(Gap(text=f"Assumed that the files named {guess} belong to {asked}."))
    if any(name.startswith(UNNAMED) for name in names.values()):
        notes.append(Gap(text=f"Data that names no service is under {UNNAMED}; give --service."))
    namespaces = defaultdict(set)
    for owner, name in names.items():
        if owner.namespace:
            namespaces[name].add(owner.namespace)
    for owner, name in names.items():
        if owner.namespace and len(namespaces[name]) > 1:
            names[owner] = f"{owner.namespace}/{name}"
    return names, notes


class _NamesakeMap(KnownPlaces):
    """A service map for services that share a name across namespaces."""

    def resolve_calls(self, calls: Iterable[Call]) -> frozenset[Call]:
        """Expand each name to its namesakes. If both ends have some, pair them by namespace."""
        return frozenset(
            Call(caller, callee)
            for call in calls
            for caller, caller_labels in self._named(call.caller)
            for callee, callee_labels in self._named(call.callee)
            if caller_labels == callee_labels or not (caller_labels and callee_labels)
        )

    def _named(self, name: str) -> list[tuple[str, Mapping[str, str]]]:
        matches = [(key, place.labels) for key, place in self.known.items() if place.name == name]
        return matches or [(name, {})]


def namesake_map(names: Mapping[Owner, str]) -> _NamesakeMap | None:
    places = {name: Place(name) for name in names.values()}
    prefixed = {
        name: Place(name.removeprefix(f"{owner.namespace}/"), {"namespace": owner.namespace})
        for owner, name in names.items()
        if owner.namespace and name != owner.name and name.startswith(f"{owner.namespace}/")
    }
    return _NamesakeMap(places | prefixed) if prefixed else None


def is_call_table(table: Table) -> bool:
    return set(_CALL_COLUMNS) <= set(table.names)


def read_calls(table: Table, calls: set[Call]) -> list[Gap]:
    rejects, read = Rejects(table.source), 0
    positions = [table.names.index(column) for column in _CALL_COLUMNS]
    for line_number, row in table.rows(rejects, max(positions) + 1):
        if table.is_filler(row):
            continue
        caller, callee = (normalize_name(row[position]) for position in positions)
        if caller and callee:
            read += 1
            calls.add(Call(caller, callee))
        else:
            rejects.add(line_number, "a caller or callee is missing")
    return rejects.notes(read, "Each row needs a caller and a callee.")
