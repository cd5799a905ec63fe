"""Turns the tables of `kubectl get` into objects in the API's shape."""

import re
from collections.abc import Callable, Iterable, Iterator

from opsagent_kubernetes.formats import EVENT_ROW
from opsagent_kubernetes.model import Json
from opsagent_kubernetes.values import before

Row = dict[str, str]

_HEADER = re.compile(r"(?:NAMESPACE {2,})?(?:NAME|LAST SEEN) {2,}[A-Z]")
_COMMAND = re.compile(r"\b(?:kubectl|oc|k) (?:.* )?get ")
_NAMESPACE_FLAG = re.compile(r" (?:-n ?|--namespace[= ])([a-z\d-]+)")
_EVENT_COLUMNS = ("NAMESPACE", "LAST SEEN", "TYPE", "REASON", "OBJECT", "MESSAGE")
_EMPTY = ("<none>", "<unset>", "<unknown>")
_AGE = re.compile(r"(\S+)(?: \(x(\d+) over (\S+)\))?")
_RESTARTS = re.compile(r"(\d+)(?: \((\S+) ago\))?")
_SERVICE_PORT = re.compile(r"(\d+)(?::\d+)?/(\w+)")
_PHASES = {"Completed": "Succeeded", "Pending": "Pending", "SchedulingGated": "Pending"}
# The kubelet's reasons for ending a pod, or for not admitting it.
_ENDED = re.compile(
    r"Evicted|Preempting|Terminated|\w*Shutdown|DeadlineExceeded|ContainerStatusUnknown"
    r"|OutOf\S+|UnexpectedAdmissionError|NodeAffinity"
)
_EXITS = ("Error", "OOMKilled", "StartError", "ContainerCannotRun")
ACCESS_MODES = {
    "RWO": "ReadWriteOnce",
    "ROX": "ReadOnlyMany",
    "RWX": "ReadWriteMany",
    "RWOP": "ReadWriteOncePod",
}
# The columns by which a table is known. The first kind that fits wins.
_KINDS = {
    "Event": {"LAST SEEN", "REASON", "OBJECT"},
    "Pod": {"READY", "STATUS", "RESTARTS"},
    "DaemonSet": {"DESIRED", "NODE SELECTOR"},
    "Deployment": {"READY", "UP-TO-DATE", "AVAILABLE"},
    "ReplicaSet": {"DESIRED", "CURRENT", "READY"},
    "Job": {"COMPLETIONS"},
    "Node": {"STATUS", "ROLES", "VERSION"},
    "Service": {"CLUSTER-IP", "PORT(S)"},
    "Endpoints": {"ENDPOINTS"},
    "PersistentVolume": {"RECLAIM POLICY", "CLAIM"},
    "PersistentVolumeClaim": {"STATUS", "VOLUME"},
    "ResourceQuota": {"REQUEST", "LIMIT"},
    "StatefulSet": {"READY", "AGE"},
}
# A custom resource, or an EndpointSlice, can have the same columns as a kind above and others.
_ALL_COLUMNS = {
    "StatefulSet": {"NAMESPACE", "NAME", "READY", "AGE", "CONTAINERS", "IMAGES", "LABELS"},
    "Endpoints": {"NAMESPACE", "NAME", "ENDPOINTS", "AGE", "LABELS"},
}


def read_tables(lines: Iterable[str], now: float) -> Iterator[tuple[str, Iterator[Json]]]:
    """Yield each row's name and its object, which is read on demand so that an error has a name.

    A table's namespace may be in the command above it.
    """
    namespace, header = "", ""
    for line in lines:
        if _HEADER.match(line):
            header = line
        elif _COMMAND.search(line[:100]) and "   " not in line:
            flag, header = _NAMESPACE_FLAG.search(line), ""
            namespace = flag[1] if flag else ""
        elif header and "  " in line and (kind := _kind_of(row := cells(header, line))):
            name = row.get("NAME") or row.get("OBJECT", "")
            yield name, _object(kind, row, row.get("NAMESPACE") or namespace, now)
        elif not header and (match := re.match(EVENT_ROW, line)):
            row = dict(zip(_EVENT_COLUMNS, match.groups(""), strict=True))
            yield row["OBJECT"], _object("Event", row, row["NAMESPACE"] or namespace, now)


def cells(header: str, line: str) -> Row:
    """Cut a line at the header's columns. A cell may hold spaces, or nothing."""
    columns = list(re.finditer(r"\S+(?: \S+)*", header))
    ends = [*(column.start() for column in columns[1:]), None]
    texts = (line[column.start() : end].strip() for column, end in zip(columns, ends, strict=True))
    return {c[0]: "" if text in _EMPTY else text for c, text in zip(columns, texts, strict=True)}


def pairs(text: str) -> dict[str, str]:
    """Read labels or a selector, such as app=cart,tier=web."""
    return dict(re.findall(r"([\w./-]+)=([^,\s]*)", text))


def event(about: Json, row: Row, now: float) -> Json:
    """Build an event from a row with TYPE, REASON, MESSAGE, and its age in LAST SEEN."""
    match = _AGE.match(row["LAST SEEN"])
    last, count, first = match.groups() if match else ("", None, None)
    return {
        "kind": "Event",
        "involvedObject": about,
        **{key.lower(): row.get(key, "") for key in ("TYPE", "REASON", "MESSAGE")},
        "count": int(count or row.get("COUNT") or 1),
        "lastTimestamp": before(now, last),
        "firstTimestamp": before(now, first or row.get("FIRST SEEN") or last),
    }


def _kind_of(row: Row) -> str | None:
    fitting = (kind for kind, columns in _KINDS.items() if columns <= row.keys())
    kind = next(fitting, None)
    return kind if kind and row.keys() <= _ALL_COLUMNS.get(kind, row.keys()) else None


def _object(kind: str, row: Row, namespace: str, now: float) -> Iterator[Json]:
    if kind == "Event":
        about_kind, _, name = row["OBJECT"].partition("/")
        yield event({"kind": about_kind.title(), "name": name, "namespace": namespace}, row, now)
        return
    meta = {
        "name": row["NAME"].rpartition("/")[2],
        "namespace": "" if kind in ("Node", "PersistentVolume") else namespace,
        "creationTimestamp": before(now, row.get("AGE", "")),
        "labels": pairs(row.get("LABELS", "")),
    }
    item = _READERS[kind](row, now)
    yield {**item, "kind": kind, "metadata": meta | item.get("metadata", {})}


def _pod(row: Row, now: float) -> Json:
    ready, total = row["READY"].split("/")
    status, restarts = row["STATUS"].removeprefix("Init:"), _RESTARTS.match(row["RESTARTS"])
    is_ready = ready == total and status == "Running"
    container: Json = {
        "name": "",
        "ready": is_ready,
        "restartCount": int(restarts[1]) if restarts else 0,
    }
    ended = {"finishedAt": before(now, restarts[2] or "") if restarts else None}
    if status in _EXITS or container["restartCount"]:
        container["lastState"] = {
            "terminated": ended | {"reason": status if status in _EXITS else ""}
        }
    # A pod that exits and is not restarted has ended for good, as a Job's does.
    is_over = _ENDED.fullmatch(status) or (status in _EXITS and not container["restartCount"])
    if not is_over and status not in ("Running", "Terminating", *_PHASES):
        reason = row["STATUS"] if "/" in status else status  # as in Init:0/1
        container["state"] = {
            "waiting": {"reason": "CrashLoopBackOff" if status in _EXITS else reason}
        }
    return {
        "metadata": {"deletionTimestamp": now if status == "Terminating" else None},
        "spec": {"nodeName": row.get("NODE"), "schedulingGates": status == "SchedulingGated"},
        "status": {
            "phase": "Failed" if is_over else _PHASES.get(status, "Running"),
            "reason": status if is_over else "",
            "conditions": [{"type": "Ready", "status": is_ready}],
            "containerStatuses": [container],
        },
    }


def _replicas(row: Row, now: float) -> Json:
    ready, _, desired = row["READY"].partition("/")
    counts = int(desired or row["DESIRED"]), int(ready)
    existing = int(row.get("CURRENT") or row.get("UP-TO-DATE") or counts[0])
    template = {"metadata": {"labels": pairs(row.get("SELECTOR", ""))}}
    status = {"readyReplicas": counts[1], "numberReady": counts[1], "replicas": existing}
    status |= {"desiredNumberScheduled": counts[0], "currentNumberScheduled": existing}
    return {"spec": {"replicas": counts[0], "template": template}, "status": status}


def _job(row: Row, now: float) -> Json:
    ended = {"Failed": "Failed", "Complete": "Complete"}.get(row.get("STATUS", ""))
    return {"status": {"conditions": [{"type": ended, "status": True}] if ended else []}}


def _node(row: Row, now: float) -> Json:
    states, roles = row["STATUS"].split(","), filter(None, row["ROLES"].split(","))
    labels = {f"node-role.kubernetes.io/{role}": "" for role in roles}
    return {
        "metadata": {"labels": labels | pairs(row.get("LABELS", ""))},
        "spec": {"unschedulable": "SchedulingDisabled" in states},
        "status": {"conditions": [{"type": "Ready", "status": "Ready" in states}]},
    }


def _service(row: Row, now: float) -> Json:
    ports = [
        {"port": int(n), "protocol": name} for n, name in _SERVICE_PORT.findall(row["PORT(S)"])
    ]
    spec = {"type": row.get("TYPE"), "clusterIP": row["CLUSTER-IP"]}
    return {"spec": spec | {"ports": ports, "selector": pairs(row.get("SELECTOR", ""))}}


def _storage(row: Row, now: float) -> Json:
    modes = [ACCESS_MODES.get(mode, mode) for mode in row["ACCESS MODES"].split(",") if mode]
    namespace, _, name = row.get("CLAIM", "").partition("/")
    spec = {"accessModes": modes, "capacity": {"storage": row["CAPACITY"]}}
    spec |= {"claimRef": {"namespace": namespace, "name": name}} if name else {}
    return {
        "spec": spec | {"storageClassName": row.get("STORAGECLASS")},
        "status": {"phase": row["STATUS"]},
    }


def _quota(row: Row, now: float) -> Json:
    found = re.findall(r"([\w./-]+): ([^\s/]+)/([^\s,]+)", f"{row['REQUEST']} {row['LIMIT']}")
    return {
        "status": {
            "used": {n: used for n, used, _ in found},
            "hard": {n: hard for n, _, hard in found},
        }
    }


_READERS: dict[str, Callable[[Row, float], Json]] = {
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), _replicas),
    **dict.fromkeys(("PersistentVolume", "PersistentVolumeClaim"), _storage),
    "Pod": _pod,
    "Job": _job,
    "Node": _node,
    "Service": _service,
    "Endpoints": lambda row, now: {"subsets": [row["ENDPOINTS"]] if row["ENDPOINTS"] else []},
    "ResourceQuota": _quota,
}
