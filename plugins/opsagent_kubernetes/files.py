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
from opsagent_kubernetes.formats import format_of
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
    objects: list[Json] = field(default_factory=list)
    logs: defaultdict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    def read(self, file: "DataFile") -> None:
        form, now = format_of(file.opening), file.now or file.modified
        if form in ("json", "yaml"):
            documents = self._json(file) if form == "json" else _yaml(file)
            self._add(file, (item for document in documents for item in _items(document)))
            return
        # People paste the output of several commands into one file.
        lines: dict[bool, list[str]] = {True: [], False: []}
        is_described = False
        for line in file.lines():
            starts_table = format_of(line) == "table" or (
                " get " in line[:100] and line[0] in "$+#%"
            )
            is_described = line.startswith("Name:") or (is_described and not starts_table)
            lines[is_described].append(line.rstrip("\r\n"))
        for block in split_objects(lines[True]):
            self._add(file, read_object(block, now))
        self._add(file, read_tables(lines[False], now))

    def _add(self, file: "DataFile", items: Iterable[Json]) -> None:
        try:
            self.objects += (item for item in items if item.get("kind") in KINDS)
        except _BAD_SHAPE as error:
            raise _unreadable(file.name, f"{type(error).__name__}: {error}") from None

    def _json(self, file: "DataFile") -> Iterator[Any]:
        """Yield each JSON document. `cluster-info dump` has several, with logs between them."""
        text = _text_of(file)
        for namespace, pod, lines in _DUMPED_LOG.findall(text) if "==== START" in text else ():
            self.logs[namespace, pod] += lines.splitlines()[-MAX_LOG_LINES:]
        text, position = _DUMPED_LOG.sub("", text), 0
        while opening := re.compile(r"^\s*([\[{])", re.M).search(text, position):
            try:
                document, position = json.JSONDecoder().raw_decode(text, opening.start(1))
            except (ValueError, RecursionError) as error:
                raise _unreadable(file.name, error) from None
            yield document


def read_files(files: Sequence["DataFile"]) -> list[FixedCluster]:
    """Return one feed for all the files. The fuller formats fill in first."""
    reader, order = _Reader(), ("json", "yaml", "describe", "table", "events")
    for file in sorted(files, key=lambda file: order.index(format_of(file.opening) or "table")):
        reader.read(file)
    name = listed([file.name for file in files])
    taken = max(file.now or file.modified for file in files)
    try:
        snapshot = snapshot_of(_merged(reader.objects), taken)
    except _BAD_SHAPE as error:
        raise _unreadable(name, f"an object has the wrong shape ({type(error).__name__})") from None
    # Manifests say what should be, and nothing of what is.
    counted = any(workload.ready is not None for workload in snapshot.workloads)
    if not (snapshot.pods or snapshot.events or snapshot.nodes or snapshot.storage or counted):
        return []
    if not any(file.now or format_of(file.opening) in order[2:] for file in files):
        taken = min(taken, _latest_time(snapshot) + _MAX_DELAY_SECONDS)
    logs = tuple(
        PodLog(pod=pod, namespace=namespace, lines=tuple((taken, line) for line in lines))
        for (namespace, pod), lines in reader.logs.items()
    )
    return [FixedCluster(name, snapshot.model_copy(update={"taken": taken, "logs": logs}))]


def _text_of(file: "DataFile") -> str:
    lines, size = [], 0
    for line in file.lines():
        if (size := size + len(line)) > _MAX_CHARACTERS:
            raise UsageError(f"{file.name} is over 200 MB.", "Export one namespace, with -n.")
        lines.append(line.rstrip("\r\n"))
    return "\n".join(lines) + "\n"


def _yaml(file: "DataFile") -> list[Any]:
    import yaml

    text = re.sub(r"(?m)^[$+%] .*", "---", _text_of(file))
    try:
        return list(yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The error's own text quotes the line, which may hold a secret.
        raise _unreadable(file.name, getattr(error, "problem", None) or "it is not YAML") from None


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
