"""Reads what kubectl printed, and merges all the files into one snapshot."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from opsagent.plugin import Context, Feed, Span, UsageError, Wanted, listed, one_line
from opsagent_kubernetes.cluster import Cluster
from opsagent_kubernetes.describe import read_object, split_objects
from opsagent_kubernetes.formats import format_of, sections, without_prompt
from opsagent_kubernetes.model import Json, PodLog, Snapshot
from opsagent_kubernetes.objects import KINDS, at, snapshot_of
from opsagent_kubernetes.tables import read_tables

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

MAX_LOG_LINES = 200
_MAX_CHARACTERS = 200_000_000
_HOUR = 3600
# A file with no ages was most likely written soon after the last thing that it tells of.
_MAX_DELAY_SECONDS = 120
_CLUSTER_WIDE = ("Node", "PersistentVolume")
_DUMPED_LOG = re.compile(
    r"^==== START logs for container \S+ of pod (\S+?)/(\S+) ====\n(.*?)^==== END logs[^\n]*",
    re.M | re.S,
)
_BAD_SHAPE = (AttributeError, IndexError, KeyError, TypeError, ValueError)
_MAIN_KINDS = {"Pod": "pods", "Event": "events", "Node": "nodes", "Service": "Services"}


class _UnreadableError(Exception):
    pass


class FixedCluster(Feed[Snapshot]):
    """A snapshot that is all in memory."""

    is_snapshot = True

    def __init__(self, name: str, snapshot: Snapshot) -> None:
        self.name, self._snapshot = name, snapshot
        self.extent = Span(snapshot.taken - _HOUR, snapshot.taken)

    def services(self, span: Span, context: Context) -> set[str]:
        return Cluster(self._snapshot).names

    def read(self, wanted: Wanted, context: Context) -> Sequence[Snapshot]:
        snapshot = self._snapshot
        if pod := wanted.options.get("log"):
            logs = tuple(
                log for log in snapshot.logs if pod.startswith(f"{log.namespace}/{log.pod}/")
            )
            return [Snapshot(time=wanted.span.end, taken=snapshot.taken, logs=logs)]
        return [snapshot.model_copy(update={"time": wanted.span.end, "logs": ()})]


@dataclass
class _Reader:
    exact: list[Json] = field(default_factory=list)
    described: list[Json] = field(default_factory=list)
    rows: list[Json] = field(default_factory=list)
    logs: defaultdict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    def read(self, file: "DataFile") -> None:
        text = _text_of(file)
        if "==== START" in text:  # `cluster-info dump` has logs between its documents
            for namespace, pod, lines in _DUMPED_LOG.findall(text):
                self.logs[namespace, pod] += lines.splitlines()[-MAX_LOG_LINES:]
            text = _DUMPED_LOG.sub("", text)
        try:
            for section in sections(text):
                self._read_section(section, file.now or file.modified)
        except _UnreadableError as error:
            raise _unreadable(file.name, error) from None

    def _read_section(self, text: str, now: float) -> None:
        if (form := format_of(text)) in ("json", "yaml"):
            documents, text = (_json if form == "json" else _yaml)(without_prompt(text))
            self.exact += _known("a list of objects", _items(documents))
        lines: dict[bool, list[str]] = {True: [], False: []}
        is_described = False
        for line in filter(str.strip, text.split("\n")):
            is_described = line.startswith("Name:") or (is_described and format_of(line) != "table")
            lines[is_described].append(line)
        for block in split_objects(lines[True]):
            self.described += _known(f"the object {block[0][5:]}", read_object(block, now))
        for name, item in read_tables(lines[False], now):
            self.rows += _known(f"the row of {name}", item)


def _known(what: str, items: Iterable[Json]) -> list[Json]:
    """Return the objects of the kinds that are checked."""
    try:
        return [item for item in items if item.get("kind") in KINDS]
    except _BAD_SHAPE:
        raise _UnreadableError(f"{what} has the wrong shape") from None


def _misshapen(objects: Iterable[Json]) -> str:
    """Name the first object that cannot be read alone. Its values may be secrets."""
    for item in objects:
        try:
            snapshot_of(_merged([item]), 0)
        except _BAD_SHAPE:
            parts = [
                str(part) for key in ("namespace", "name") if (part := at(item, "metadata", key))
            ]
            return f"the {item['kind']} {'/'.join(parts) or 'with no name'}"
    return "an object"


def read_files(files: Sequence["DataFile"]) -> list[FixedCluster]:
    """Return one feed for all the files. The fuller formats fill in first."""
    reader = _Reader()
    for file in files:
        reader.read(file)
    name = listed([file.name for file in files])
    taken = max(file.now or file.modified for file in files)
    objects = [*reader.exact, *reader.described, *reader.rows]
    try:
        snapshot = snapshot_of(_merged(objects), taken)
    except _BAD_SHAPE:
        raise _unreadable(name, f"{_misshapen(objects)} has the wrong shape") from None
    # Manifests say what should be, and nothing of what is.
    counted = any(workload.ready is not None for workload in snapshot.workloads)
    if not (snapshot.pods or snapshot.events or snapshot.nodes or snapshot.storage or counted):
        return []
    if not (reader.described or reader.rows or any(file.now for file in files)):
        taken = min(taken, _latest_time(snapshot) + _MAX_DELAY_SECONDS)
    logs = tuple(
        PodLog(pod=pod, namespace=namespace, lines=tuple((taken, line) for line in lines))
        for (namespace, pod), lines in reader.logs.items()
    )
    kinds = {item["kind"] for item in objects}
    absent = tuple(word for kind, word in _MAIN_KINDS.items() if kind not in kinds)
    update = {"taken": taken, "logs": logs, "absent": absent}
    return [FixedCluster(name, snapshot.model_copy(update=update))]


def _text_of(file: "DataFile") -> str:
    lines, size = [], 0
    for line in file.lines():
        if (size := size + len(line)) > _MAX_CHARACTERS:
            raise UsageError(f"{file.name} is over 200 MB.", "Export one namespace, with -n.")
        lines.append(line.rstrip("\r\n"))
    return "\n".join(lines) + "\n"


def _json(text: str) -> tuple[list[Any], str]:
    """Return the JSON documents, and the text after the last."""
    documents, position = [], 0
    while opening := re.compile(r"^\s*([\[{])", re.M).search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, opening.start(1))
        except (ValueError, RecursionError) as error:
            raise _UnreadableError(error) from None
        documents.append(document)
    return documents, text[position:]


def _yaml(text: str) -> tuple[list[Any], str]:
    import yaml

    try:
        return list(yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))), ""
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The error's own text quotes the line, which may hold a secret.
        raise _UnreadableError(getattr(error, "problem", None) or "it is not YAML") from None


def _unreadable(name: str, reason: object) -> UsageError:
    problem = f"Cannot read kubectl's output in {name}: {one_line(str(reason), 200)}."
    return UsageError(problem, "Save it again, whole and unedited.")


def _items(document: Any) -> Iterator[Json]:
    """Yield the objects of a document. Those in a PodList, for one, do not say their kind."""
    if isinstance(document, list):
        yield from chain.from_iterable(map(_items, document))
    elif isinstance(document, dict) and "items" in document:
        kind = str(document.get("kind")).removesuffix("List")
        yield from ({"kind": kind, **item} for item in document["items"] or ())
    elif isinstance(document, dict):
        yield document


def _merged(objects: list[Json]) -> list[Json]:
    """Join the views of each object. An earlier view wins wherever both have a value."""
    places = [
        item.get("involvedObject") or item.get("regarding") or item.setdefault("metadata", {})
        for item in objects
    ]
    namespaces = {place.get("namespace") for place in places} - {None, ""}
    merged: dict[object, Json] = {}
    for item, place in zip(objects, places, strict=True):
        # A table may not say its namespace.
        if (
            len(namespaces) == 1
            and not place.get("namespace")
            and item["kind"] not in _CLUSTER_WIDE
        ):
            place["namespace"] = min(namespaces)
        is_event = item["kind"] == "Event"
        key = (
            id(item)
            if is_event
            else (item["kind"], place.get("namespace") or "", at(place, "name"))
        )
        merged[key] = _filled(merged[key], item) if key in merged else item
    return list(merged.values())


def _filled(first: Any, second: Any, key: str = "") -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)) or (
        key in ("labels", "selector") and first
    ):
        return second if first in (None, "") or (first == [] and key != "subsets") else first
    return {name: _filled(first.get(name), second.get(name), name) for name in first | second}


def _latest_time(snapshot: Snapshot) -> float:
    objects = (*snapshot.pods, *snapshot.workloads, *snapshot.nodes, *snapshot.storage)
    exits = (container.exit for pod in snapshot.pods for container in pod.spec.containers)
    times = [
        *(event.last for event in snapshot.events),
        *(item.created for item in objects),
        *(condition.since for item in objects for condition in item.conditions),
        *(ended.finished for ended in exits if ended),
    ]
    return max(filter(None, times), default=snapshot.taken)
