"""Turns the output of `kubectl describe` into objects in the API's shape."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

from opsagent_kubernetes.model import Json
from opsagent_kubernetes.tables import ACCESS_MODES, cells, event, pairs
from opsagent_kubernetes.values import before

_FIELD = re.compile(r"([^\s:][^:]{0,200}):(?:\s+(.*))?")
_EMPTY = ("<none>", "<unset>", "<nil>")
_PORT = re.compile(r"(\d+)/(\w+)(?: \(([\w-]+)\))?")
_PROBE = re.compile(r"(http-get|tcp-socket|grpc|exec) (?:\S*?:([\w-]+)(/\S*)?(?= ))?")
_PROBE_KEYS = {"http-get": "httpGet", "tcp-socket": "tcpSocket", "grpc": "grpc", "exec": "exec"}
_PROBE_FIELDS = {
    "delay": "initialDelaySeconds",
    "period": "periodSeconds",
    "failure": "failureThreshold",
}
_BACKEND = re.compile(r"(?:(/\S*) +)?([a-z][a-z\d-]*):([\w-]+) \(")
# The first field that an object has, of these, tells its kind. `describe` does not print that.
_KINDS = {
    "Containers": "Pod",
    "StrategyType": "Deployment",
    "Desired Number of Nodes Scheduled": "DaemonSet",
    "Update Strategy": "StatefulSet",
    "Pods Statuses": "Job",
    "Pods Status": "ReplicaSet",
    "Taints": "Node",
    "Session Affinity": "Service",
    "Subsets": "Endpoints",
    "Used By": "PersistentVolumeClaim",
    "Reclaim Policy": "PersistentVolume",
    "Default backend": "Ingress",
}


@dataclass
class Field:
    """A `Key: value` line, with the lines that are indented under it."""

    value: str = ""
    lines: list[str] = field(default_factory=list)

    @cached_property
    def children(self) -> list[tuple[str, "Field"]]:
        children: list[tuple[str, Field]] = []
        depth = min(map(_indent, self.lines[:1]), default=0)
        for line in self.lines:
            if _indent(line) == depth and (match := _FIELD.fullmatch(line.strip())):
                children.append((match[1], Field("" if match[2] in _EMPTY else match[2] or "")))
            elif children:
                children[-1][1].lines.append(line)
        return children

    def __getitem__(self, key: str) -> "Field":
        return next((child for name, child in self.children if name == key), Field())

    def __contains__(self, key: str) -> bool:
        return any(name == key for name, _ in self.children)

    @property
    def text(self) -> str:
        return " ".join([self.value, *map(str.strip, self.lines)]).strip()

    @property
    def mapping(self) -> dict[str, str]:
        return {name: child.text for name, child in self.children}

    @property
    def rows(self) -> list[dict[str, str]]:
        """The rows of a table, whose header may be underlined."""
        lines = (line for line in self.lines[1:] if line.strip(" -"))
        return [{k.upper(): v for k, v in cells(self.lines[0], line).items()} for line in lines]


def split_objects(lines: Iterable[str]) -> Iterator[list[str]]:
    block: list[str] = []
    for line in lines:
        if line.startswith("Name:"):
            if block:
                yield block
            block = []
        if block or line.startswith("Name:"):
            block.append(line.rstrip())
    if block:
        yield block


def read_object(lines: list[str], now: float) -> Iterator[Json]:
    """Yield one described object, and its events. Other kinds, such as Secrets, give nothing."""
    top = Field(lines=lines)
    kind = next((kind for key, kind in _KINDS.items() if key in top), None)
    if not kind and any(re.match(r"Resource +Used +Hard", line) for line in lines[:6]):
        kind = "ResourceQuota"
    if not kind:
        return
    name, namespace = top["Name"].value, top["Namespace"].value
    owner_kind, _, owner = top["Controlled By"].value.partition("/")
    annotations = re.findall(r"(\S+/revision): (\d+)", top["Annotations"].text)
    deleted = re.match(r"Terminating(?: \(lasts (\w+))?", top["Status"].value)
    meta = {
        "name": name,
        "namespace": namespace,
        "labels": pairs(top["Labels"].text),
        "annotations": dict(annotations),
        "creationTimestamp": top["CreationTimestamp"].value or top["Start Time"].value,
        "deletionTimestamp": deleted and (before(now, deleted[1] or "") or now),
        "ownerReferences": [{"kind": owner_kind, "name": owner}] if owner else [],
    }
    item = _READERS[kind](top)
    if conditions := top["Conditions"].rows:
        item.setdefault("status", {})["conditions"] = list(map(_condition, conditions))
    yield {**item, "kind": kind, "metadata": meta}
    if kind == "Service" and "Endpoints" in top:
        served = any(":" in child.value for key, child in top.children if key == "Endpoints")
        yield {"kind": "Endpoints", "metadata": meta, "subsets": [True] if served else []}
    about = {"kind": kind, "name": name, "namespace": namespace}
    yield from (event(about, {**row, "LAST SEEN": row["AGE"]}, now) for row in top["Events"].rows)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _condition(row: dict[str, str]) -> Json:
    fields = {key.lower(): row.get(key) for key in ("TYPE", "STATUS", "REASON", "MESSAGE")}
    return fields | {"lastTransitionTime": row.get("LASTTRANSITIONTIME")}


def _pod(top: Field) -> Json:
    status: Json = {
        "phase": top["Status"].value,
        "reason": top["Reason"].value,
        "message": top["Message"].text,
    }
    containers = [*top["Init Containers"].children, *top["Containers"].children]
    status["containerStatuses"] = [
        _status(name, part) for name, part in containers if "State" in part
    ]
    return {
        "spec": _pod_spec(top) | {"nodeName": top["Node"].value.partition("/")[0]},
        "status": status,
    }


def _pod_spec(top: Field) -> Json:
    claims = (volume["ClaimName"].value for _, volume in top["Volumes"].children)
    return {
        "initContainers": [_container(*pair) for pair in top["Init Containers"].children],
        "containers": [_container(*pair) for pair in top["Containers"].children],
        "nodeSelector": pairs(top["Node-Selectors"].text),
        "tolerations": top["Tolerations"].text,
        "serviceAccountName": top["Service Account"].value,
        "volumes": [{"persistentVolumeClaim": {"claimName": name}} for name in claims if name],
    }


def _container(name: str, part: Field) -> Json:
    ports = _PORT.findall(part["Port"].value or part["Ports"].value)
    mounts = (line.split()[0] for line in part["Mounts"].lines)
    container = {
        "name": name,
        "image": part["Image"].value,
        "ports": [
            {"containerPort": int(n), "protocol": protocol, "name": named}
            for n, protocol, named in ports
        ],
        "command": part["Command"].text,
        "args": part["Args"].text,
        "resources": {key.lower(): part[key].mapping for key in ("Requests", "Limits")},
        "env": [{"name": key, "value": text} for key, text in part["Environment"].mapping.items()],
        "envFrom": part["Environment Variables from"].text,
        "volumeMounts": [{"mountPath": path} for path in mounts],
    }
    probes = ((kind, part[kind.title()].text) for kind in ("liveness", "readiness", "startup"))
    return container | {f"{kind}Probe": _probe(text) for kind, text in probes if text}


def _probe(text: str) -> Json:
    if not (match := _PROBE.match(text)):
        return {}
    numbers = re.findall(r"\b(delay|period|failure)=(\d+)", text)
    path = unquote(match[3] or "")  # or its query, which may hold a token, would pass as path
    action = {} if match[1] == "exec" else {"port": match[2], "path": path}
    return {_PROBE_KEYS[match[1]]: action} | {_PROBE_FIELDS[key]: int(n) for key, n in numbers}


def _status(name: str, part: Field) -> Json:
    def state(key: str) -> Json:
        values = part[key].mapping
        code = values.get("Exit Code", "")
        fields = {"reason": values.get("Reason"), "message": values.get("Message")}
        fields |= {"startedAt": values.get("Started"), "finishedAt": values.get("Finished")}
        return {part[key].value.lower(): {**fields, "exitCode": int(code) if code else None}}

    return {
        "name": name,
        "ready": part["Ready"].value == "True",
        "restartCount": int(part["Restart Count"].value or 0),
        "state": state("State"),
        "lastState": state("Last State"),
    }


def _workload(top: Field) -> Json:
    text = " ".join(top[key].value for key in ("Replicas", "Pods Status"))
    counts = {word.lower(): int(number) for number, word in re.findall(r"(\d+) (\w+)", text)}
    desired = counts.get("desired")
    if scheduled := top["Desired Number of Nodes Scheduled"].value:
        desired = int(scheduled)
        counts["available"] = int(top["Number of Nodes Scheduled with Available Pods"].value or 0)
        counts["total"] = int(top["Current Number of Nodes Scheduled"].value or 0)
    ready, existing = (
        counts.get("available", counts.get("running")),
        counts.get("total", counts.get("current")),
    )
    template = {
        "metadata": {"labels": pairs(top["Pod Template"]["Labels"].text)},
        "spec": _pod_spec(top["Pod Template"]),
    }
    status = {"readyReplicas": ready, "numberReady": ready, "replicas": existing}
    status |= {"desiredNumberScheduled": desired, "currentNumberScheduled": existing}
    return {"spec": {"replicas": desired, "template": template}, "status": status}


def _job(top: Field) -> Json:
    """`describe` prints no conditions of a Job, but its events have them."""
    reasons = {row["REASON"]: row["MESSAGE"] for row in top["Events"].rows}
    failed = [
        reason for reason in ("BackoffLimitExceeded", "DeadlineExceeded") if reason in reasons
    ]
    conditions = [
        {"type": "Failed", "status": True, "reason": r, "message": reasons[r]} for r in failed
    ]
    if "Completed At" in top:
        conditions = [{"type": "Complete", "status": True}]
    return _workload(top) | {"status": {"conditions": conditions}}


def _node(top: Field) -> Json:
    return {
        "spec": {"unschedulable": top["Unschedulable"].value == "true"},
        "status": {"allocatable": top["Allocatable"].mapping},
    }


def _service(top: Field) -> Json:
    ports: list[Json] = []
    for key, child in top.children:
        if key == "Port" and (match := _PORT.search(child.value)):
            name = child.value[: match.start()].strip()
            ports.append(
                {
                    "name": "" if name in _EMPTY else name,
                    "port": int(match[1]),
                    "protocol": match[2],
                }
            )
        elif key == "TargetPort" and ports:
            ports[-1]["targetPort"] = child.value.partition("/")[0]
    spec = {"type": top["Type"].value, "clusterIP": top["IP"].value}
    return {"spec": spec | {"selector": pairs(top["Selector"].value), "ports": ports}}


def _storage(top: Field) -> Json:
    modes = [ACCESS_MODES.get(mode, mode) for mode in top["Access Modes"].value.split(",") if mode]
    namespace, _, name = top["Claim"].value.partition("/")
    spec = {"accessModes": modes, "capacity": {"storage": top["Capacity"].value}}
    spec |= {"claimRef": {"namespace": namespace, "name": name}} if name else {}
    return {
        "spec": spec | {"storageClassName": top["StorageClass"].value},
        "status": {"phase": top["Status"].value},
    }


def _ingress(top: Field) -> Json:
    backends = _BACKEND.findall(f"{top['Default backend'].text} {top['Rules'].text}")
    paths = [
        {
            "path": path,
            "backend": {
                "service": {
                    "name": name,
                    "port": {"number": int(port)} if port.isdecimal() else {"name": port},
                }
            },
        }
        for path, name, port in backends
    ]
    return {"spec": {"rules": [{"http": {"paths": paths}}]}}


def _quota(top: Field) -> Json:
    rows = [row for line in top.lines if len(row := line.split()) == 3 and row[1][0].isdigit()]
    return {
        "status": {
            "used": {n: used for n, used, _ in rows},
            "hard": {n: hard for n, _, hard in rows},
        }
    }


_READERS: dict[str, Callable[[Field], Json]] = {
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), _workload),
    **dict.fromkeys(("PersistentVolume", "PersistentVolumeClaim"), _storage),
    "Pod": _pod,
    "Job": _job,
    "Node": _node,
    "Service": _service,
    "Endpoints": lambda top: {
        "subsets": [True] if "Ports" in top["Subsets"] and top["Subsets"]["Addresses"].value else []
    },
    "Ingress": _ingress,
    "ResourceQuota": _quota,
}
