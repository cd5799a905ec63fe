"""Finds which service a file's data belongs to, and who calls whom."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opsagent.domain.evidence import Call, Gap
from opsagent.domain.scope import Place
from opsagent.sources.files.input import Input, Rejects, Table
from opsagent.sources.identity import NAMESPACE_LABELS, POD_LABELS, SERVICE_LABELS
from opsagent.sources.protocols import KnownPlaces

UNNAMED = "unnamed"
_SERVICE_LABELS = (
    *(label for label in SERVICE_LABELS if label not in POD_LABELS and not label.endswith("job")),
    *("container_name", "k8s_container_name"),
)
_LABEL = re.compile(r'([\w.]++) ?= ?"((?:[^"\\]++|\\.)*+)"')
# Kubernetes makes suffixes without vowels, so that they spell no words.
_SUFFIX = "[bcdfghjklmnpqrstvwxz2-9]"
_OF_DEPLOYMENT = rf"-(?:(?=[a-z]*\d)[a-z\d]{{6,10}}|{_SUFFIX}{{8,10}})-[a-z\d]{{5}}"
_POD_END = re.compile(rf"(?<=.)(?:{_OF_DEPLOYMENT}|-{_SUFFIX}{{5}}|-\d+)$")
# A file need not be named after a pod, so `-pgsql` and `-2` stay.
_SURE_POD_END = re.compile(rf"(?<=.)(?:{_OF_DEPLOYMENT}|-(?=[a-z]*\d)(?=\d*[a-z]){_SUFFIX}{{5}})$")
_FILE_END = re.compile(
    r"(?<=.)(?:\.(?:gz|logs?|txt|out|err|jsonl?|ndjson|logfmt|csv|tsv|old|\d+)"
    r"|[-_.]20\d\d-?\d\d-?\d\d(?:[-_T]\d[\d-]*)?|[-_.](?:stdout|stderr|previous))$",
    re.IGNORECASE,
)
_KUBELET_LINK = re.compile(r"([^_]+)_([^_]+)_.+-[\da-f]{64}")
_KUBELET_FOLDER = re.compile(r"([^_]+)_([^_]+)_[\da-f-]{32,36}")
_DOCKER_FILE = re.compile(r"([\da-f]{12})[\da-f]{52}-json")

_COLUMNS = ("caller", "callee")


class Owner(NamedTuple):
    name: str
    namespace: str = ""
    guessed: bool = False  # from a file's name, which --service may overrule


def normal(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def read_labels(text: str) -> dict[str, str]:
    """From `{a="b", c="d"}`."""
    return {name.lower(): value for name, value in _LABEL.findall(text)}


def first_of(labels: Mapping[str, str], names: Sequence[str]) -> str:
    return next((labels[name] for name in names if labels.get(name)), "")


def workload(pod: str) -> str:
    return _POD_END.sub("", pod)


def plain_name(name: str) -> str:
    """Without the part that only tells replicas apart."""
    return normal(_SURE_POD_END.sub("", name))


def owner_in(labels: Mapping[str, str]) -> Owner | None:
    namespace = normal(first_of(labels, NAMESPACE_LABELS))
    names = [labels.get(label, "") for label in _SERVICE_LABELS]
    # A job often stands for a whole scraper, so a pod's name says more.
    names.append(workload(first_of(labels, POD_LABELS)))
    if name := next((n for n in names if n.strip() and not n.startswith("unknown_service")), ""):
        return Owner(normal(name), namespace)
    prefix, _, job = first_of(labels, ("exported_job", "job")).rpartition("/")
    return Owner(normal(job), namespace or normal(prefix)) if job.strip() else None


def bare_name(file_name: str) -> str:
    """Without extensions, and what rotation adds."""
    while (shorter := _FILE_END.sub("", file_name)) != file_name:
        file_name = shorter
    return file_name


def owner_of_file(path: Path) -> Owner:
    name = bare_name(path.name)
    if link := _KUBELET_LINK.fullmatch(name):
        return Owner(workload(link[1]), link[2], guessed=True)
    if name.isdigit() and (folder := _KUBELET_FOLDER.fullmatch(path.absolute().parent.parent.name)):
        return Owner(workload(folder[2]), folder[1], guessed=True)
    docker = _DOCKER_FILE.fullmatch(name)
    return Owner(docker[1] if docker else plain_name(name), guessed=True)


def default_owners(logs: Sequence[Input], services: Sequence[str]) -> list[Owner]:
    """For each input, the owner of the lines that name none."""
    nameless = [source for source in logs if not source.stem]
    named = {owner_of_file(source.path).name for source in logs if source.stem}
    spare = [name for name in map(normal, services) if name not in named]
    if len(spare) != len(nameless):
        only = normal(services[0]) if len(services) == 1 else ""
        numbers = [f"-{n + 1}" for n in range(len(nameless))] if nameless[1:] else [""]
        spare = [only or UNNAMED + number for number in numbers]
    given = dict(zip(nameless, spare, strict=False))
    return [Owner(given[one]) if one in given else owner_of_file(one.path) for one in logs]


def service_names(
    logging: Collection[Owner], measured: Collection[Owner], services: Sequence[str]
) -> tuple[dict[Owner, str], list[Gap]]:
    """What the report calls each owner. Only a name that two namespaces share gets a prefix."""
    nameless = normal(services[0]) if len(services) == 1 else UNNAMED
    names = {owner: owner.name or nameless for owner in (*logging, *measured)}
    notes = []
    guesses = {owner.name for owner in names if owner.guessed}
    if len(services) == len(guesses) == 1:
        asked, [guess] = normal(services[0]), guesses
        certain = any(owner.name == guess and not owner.guessed for owner in names)
        taken = {guess.lower(), *(owner.name.lower() for owner in logging)}
        if not certain and asked.lower() not in taken:
            names |= {owner: asked for owner in names if owner.guessed}
            notes.append(Gap(text=f"Took the files named {guess} to be those of {asked}."))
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


class Namesakes(KnownPlaces):
    """An atlas, so that a report has the plain name, and the namespace among the labels."""

    def among_them(self, calls: Iterable[Call]) -> frozenset[Call]:
        """A plain name means each namesake, but two sets of namesakes pair up by namespace."""
        return frozenset(
            Call(caller, callee)
            for call in calls
            for caller, own in self._called(call.caller)
            for callee, other in self._called(call.callee)
            if own == other or not (own and other)
        )

    def _called(self, name: str) -> list[tuple[str, Mapping[str, str]]]:
        found = [(key, place.labels) for key, place in self.known.items() if place.name == name]
        return found or [(name, {})]


def namesakes_in(names: Mapping[Owner, str]) -> Namesakes | None:
    places = {name: Place(name) for name in names.values()}
    prefixed = {
        name: Place(name.removeprefix(f"{owner.namespace}/"), {"namespace": owner.namespace})
        for owner, name in names.items()
        if owner.namespace and name != owner.name and name.startswith(f"{owner.namespace}/")
    }
    return Namesakes(places | prefixed) if prefixed else None


def holds_calls(table: Table) -> bool:
    return set(_COLUMNS) <= set(table.names)


def read_calls(table: Table, calls: set[Call]) -> list[Gap]:
    rejects, read = Rejects(table.source), 0
    positions = [table.names.index(column) for column in _COLUMNS]
    for line_number, row in table.rows(rejects, max(positions) + 1):
        if table.is_filler(row):
            continue
        caller, callee = (normal(row[position]) for position in positions)
        if caller and callee:
            read += 1
            calls.add(Call(caller, callee))
        else:
            rejects.add(line_number, "a caller or callee is missing")
    return rejects.notes(read, "Each row needs a caller and a callee.")
