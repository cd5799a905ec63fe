"""Turns objects in the API's shape into a snapshot. Every format passes through here."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opsagent_kubernetes.model import (
    Address,
    Condition,
    Container,
    Event,
    Exit,
    Ingress,
    Json,
    Node,
    Pod,
    Port,
    Probe,
    Quota,
    Service,
    Snapshot,
    Storage,
    Template,
    Workload,
)
from opsagent_kubernetes.rollouts import rollouts_in
from opsagent_kubernetes.values import amount, amounts, instant

WORKLOAD_KINDS = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job")
KINDS = (
    *WORKLOAD_KINDS,
    *("Pod", "Node", "Service", "Endpoints", "Ingress", "Event", "ResourceQuota"),
    *("PersistentVolumeClaim", "PersistentVolume"),
)
NOTED_REASONS = ("Killing", "ScalingReplicaSet", "NodeNotReady")
_PROTOCOLS = {"httpGet": "http", "tcpSocket": "tcp", "grpc": "grpc", "exec": "exec"}
_MAX_MESSAGE_LENGTH = 1000

_SECRET_NAME = re.compile(r"(?i)pass|pwd|secret|token|key$|cred|auth$")
_NAMES_A_HOST = re.compile(r"(?i)(?:host(?:name)?|addr(?:ess)?|server|endpoint)$")
# Only a name that the cluster's DNS could resolve: cart, cart.shop or cart.shop.svc.
_ADDRESS = re.compile(
    r"(?:(?P<scheme>[a-z][a-z:+]{1,20})://(?:[^/@ ]*@)?)?"
    r"(?P<host>[a-z][a-z\d-]{0,62}(?:\.[a-z\d-]{1,63}){0,2}?(?:\.svc[a-z.]{0,40})?)"
    r"(?::(?P<port>\d{2,5}))?(?:[/?][^@\s]*)?"  # before an @, host and port are a login
)


def snapshot_of(objects: Iterable[Json], taken: float) -> Snapshot:
    """Build a snapshot. An object of the wrong shape raises what Python raises for it."""
    by_kind: dict[str, list[Json]] = {kind: [] for kind in KINDS}
    for item in objects:
        by_kind.get(item["kind"], []).append(item)
    # A replica set that was scaled down long ago matters only to `rollouts_in`.
    active = [item for item in by_kind["ReplicaSet"] if at(item, "spec", "replicas") != 0]
    workloads = [item for kind in WORKLOAD_KINDS if kind != "ReplicaSet" for item in by_kind[kind]]
    templated = {
        (at(i, "metadata", "namespace"), f"{i['kind']}/{_name(i)}")
        for i in (*active, *workloads)
        if at(i, "spec", "template")
    }
    endpoints = {_key(item): bool(item.get("subsets")) for item in by_kind["Endpoints"]}
    events = tuple(_events(by_kind["Event"], taken))
    return Snapshot(
        time=taken,
        taken=taken,
        pods=tuple(_pod(item, templated) for item in by_kind["Pod"]),
        workloads=tuple(map(_workload, (*workloads, *active))),
        nodes=tuple(map(_node, by_kind["Node"])),
        services=tuple(_service(item, endpoints.get(_key(item))) for item in by_kind["Service"]),
        ingresses=tuple(map(_ingress, by_kind["Ingress"])),
        storage=tuple(
            map(_storage, by_kind["PersistentVolumeClaim"] + by_kind["PersistentVolume"])
        ),
        quotas=tuple(map(_quota, by_kind["ResourceQuota"])),
        events=events,
        rollouts=tuple(rollouts_in(by_kind["ReplicaSet"], events)),
    )


def at(item: Any, *path: str) -> Any:
    """Return the value at a path of keys, or None."""
    for key in path:
        item = item.get(key) if isinstance(item, dict) else None
    return item


def _name(item: Json) -> str:
    return str(item["metadata"]["name"])


def _key(item: Json) -> tuple[str, str]:
    return at(item, "metadata", "namespace") or "", _name(item)


def _texts(table: Mapping[Any, Any] | None) -> dict[str, str]:
    return {str(key): str(value) for key, value in (table or {}).items()}


def _message(item: Json) -> str:
    return str(item.get("message") or item.get("note") or "")[:_MAX_MESSAGE_LENGTH]


def _common(item: Json) -> Json:
    conditions = (
        Condition(
            type=row["type"],
            holds={"True": True, "False": False}.get(str(row.get("status"))),
            reason=row.get("reason") or "",
            message=_message(row),
            since=instant(row.get("lastTransitionTime")),
        )
        for row in at(item, "status", "conditions") or ()
    )
    return {
        "kind": item["kind"],
        "name": _name(item),
        "namespace": _key(item)[0],
        "created": instant(at(item, "metadata", "creationTimestamp")),
        "conditions": tuple(conditions),
    }


def _owner(item: Json) -> str:
    owners = at(item, "metadata", "ownerReferences") or ()
    return next((f"{owner['kind']}/{owner['name']}" for owner in owners), "")


def _pod(item: Json, templated: set[tuple[Any, str]]) -> Pod:
    status, owner = item.get("status") or {}, _owner(item)
    states = [
        *(status.get("initContainerStatuses") or ()),
        *(status.get("containerStatuses") or ()),
    ]
    ready = next(
        (
            str(c.get("status")) == "True"
            for c in status.get("conditions") or ()
            if c["type"] == "Ready"
        ),
        None,
    )
    # Most pods are well, and their owner's template says all there is to say about them.
    is_plain = ready and not any(state.get("restartCount") for state in states)
    if is_plain and (at(item, "metadata", "namespace"), owner) in templated:
        common = _common({"kind": "Pod", "metadata": item["metadata"]})
        spec = Template(labels=_texts(at(item, "metadata", "labels")))
    else:
        common, spec = _common(item), _template(item, states)
    return Pod(
        **common,
        owner=owner,
        node=at(item, "spec", "nodeName") or "",
        phase=status.get("phase") or "",
        reason=status.get("reason") or "",
        message=_message(status),
        ready=False if ready is None and status.get("phase") == "Pending" else ready,
        delete_by=instant(at(item, "metadata", "deletionTimestamp")),
        detailed=bool(at(item, "spec", "containers")),
        spec=spec,
    )


def _template(item: Json, states: Sequence[Json] = ()) -> Template:
    spec, state_of = item.get("spec") or {}, {state.get("name"): state for state in states}
    listed = [
        (row, key == "initContainers")
        for key in ("initContainers", "containers")
        for row in spec.get(key) or ()
    ]
    listed = listed or [({"name": name}, False) for name in state_of]
    claims = (
        at(volume, "persistentVolumeClaim", "claimName") for volume in spec.get("volumes") or ()
    )
    scheduler = "gated" if spec.get("schedulingGates") else spec.get("schedulerName")
    return Template(
        labels=_texts(at(item, "metadata", "labels")),
        containers=tuple(
            _container(row, is_init, state_of.get(row["name"], {})) for row, is_init in listed
        ),
        node_selector=_texts(spec.get("nodeSelector")),
        claims=tuple(filter(None, claims)),
        scheduler="" if scheduler in (None, "default-scheduler") else scheduler,
    )


def _container(row: Json, is_init: bool, status: Json) -> Container:
    ended = at(status, "state", "terminated") or at(status, "lastState", "terminated")
    ports = row.get("ports") or ()
    return Container(
        name=row["name"],
        image=row.get("image") or "",
        is_init=is_init and row.get("restartPolicy") != "Always",
        ports=tuple(
            Port(
                number=p["containerPort"],
                name=p.get("name") or "",
                protocol=p.get("protocol") or "TCP",
            )
            for p in ports
        ),
        requests=amounts(at(row, "resources", "requests")),
        memory_limit=amount(at(row, "resources", "limits", "memory")),
        probes=tuple(_probes(row)),
        addresses=tuple(_addresses(row.get("env") or ())),
        mounts=tuple(mount["mountPath"] for mount in row.get("volumeMounts") or ()),
        ready=status.get("ready"),
        restarts=status.get("restartCount") or 0,
        running_since=instant(at(status, "state", "running", "startedAt")),
        waiting=at(status, "state", "waiting", "reason") or "",
        message=_message(at(status, "state", "waiting") or {}),
        exit=Exit(
            reason=ended.get("reason") or "",
            code=ended.get("exitCode"),
            message=_message(ended),
            started=instant(ended.get("startedAt")),
            finished=instant(ended.get("finishedAt")),
        )
        if ended
        else None,
    )


def _probes(container: Json) -> Iterator[Probe]:
    for kind in ("liveness", "readiness", "startup"):
        probe = container.get(f"{kind}Probe") or {}
        for key in _PROTOCOLS.keys() & probe.keys():
            tries = (probe.get("periodSeconds") or 10) * (probe.get("failureThreshold") or 3)
            yield Probe(
                kind=kind,
                protocol=_PROTOCOLS[key],
                port=str(at(probe, key, "port") or ""),
                path=(at(probe, key, "path") or "").partition("?")[0],
                patience=(probe.get("initialDelaySeconds") or 0) + tries,
            )


def _addresses(variables: Iterable[Json]) -> Iterator[Address]:
    """Yield the hosts in the variables. Their values go no further, as they may be secrets."""
    for variable in variables:
        name, match = str(variable["name"]), _ADDRESS.fullmatch(str(variable.get("value")))
        if not (match and variable.get("value")) or _SECRET_NAME.search(name):
            continue
        if match["scheme"] or match["port"] or _NAMES_A_HOST.search(name):
            port = int(match["port"]) if match["port"] else None
            yield Address(variable=name, host=match["host"], port=port)


def _workload(item: Json) -> Workload:
    status = item.get("status")
    desired, ready, existing = at(item, "spec", "replicas"), "readyReplicas", "replicas"
    if item["kind"] == "DaemonSet":
        desired, ready = at(status, "desiredNumberScheduled"), "numberReady"
        existing = "currentNumberScheduled"
    is_counted = status is not None and item["kind"] != "Job"
    return Workload(
        **_common(item),
        owner=_owner(item),
        desired=desired,
        ready=at(status, ready) or 0 if is_counted else None,
        existing=at(status, existing) or 0 if is_counted else None,
        template=_template(at(item, "spec", "template") or {}),
    )


def _node(item: Json) -> Node:
    return Node(
        **_common(item),
        labels=_texts(at(item, "metadata", "labels")),
        allocatable=amounts(at(item, "status", "allocatable")),
        cordoned=bool(at(item, "spec", "unschedulable")),
    )


def _service(item: Json, has_endpoints: bool | None) -> Service:
    ports = (
        Port(
            number=port["port"],
            name=port.get("name") or "",
            protocol=port.get("protocol") or "TCP",
            target=str(port.get("targetPort") or ""),
        )
        for port in at(item, "spec", "ports") or ()
    )
    selector = _texts(at(item, "spec", "selector"))
    is_name = at(item, "spec", "clusterIP") == "None" or at(item, "spec", "type") == "ExternalName"
    return Service(
        **_common(item),
        selector=selector,
        ports=tuple(ports),
        has_endpoints=has_endpoints,
        is_proxied=not is_name,
    )


def _ingress(item: Json) -> Ingress:
    rules = at(item, "spec", "rules") or ()
    paths = [path for rule in rules for path in at(rule, "http", "paths") or ()]
    paths.append({"backend": at(item, "spec", "defaultBackend")})
    backends = (
        Address(
            variable=path.get("path") or "/",
            host=service["name"],
            port=at(service, "port", "number"),
            port_name=at(service, "port", "name") or "",
        )
        for path in paths
        if (service := at(path, "backend", "service"))
    )
    return Ingress(**_common(item), backends=tuple(backends))


def _storage(item: Json) -> Storage:
    spec, holder = item.get("spec") or {}, at(item, "spec", "claimRef")
    is_claim = item["kind"] == "PersistentVolumeClaim"
    size = at(spec, "resources", "requests", "storage") or at(spec, "capacity", "storage")
    labels = at(spec, "selector", "matchLabels") if is_claim else at(item, "metadata", "labels")
    return Storage(
        **_common(item),
        phase=at(item, "status", "phase") or "",
        size=amount(size),
        modes=tuple(spec.get("accessModes") or ()),
        storage_class=spec.get("storageClassName") or "",
        labels=_texts(labels),
        claim=f"{holder.get('namespace')}/{holder.get('name')}" if holder else "",
    )


def _quota(item: Json) -> Quota:
    used, hard = (amounts(at(item, "status", key)) for key in ("used", "hard"))
    return Quota(**_common(item), used=used, hard=hard)


def _events(items: Iterable[Json], taken: float) -> Iterator[Event]:
    """Yield the warnings, and the normal events that explain a restart or a scaling."""
    merged: dict[tuple[str, ...], Event] = {}
    for item in items:
        reason, is_warning = item.get("reason") or "", item.get("type") == "Warning"
        about = item.get("involvedObject") or item.get("regarding") or {}
        if not about.get("name") or not (is_warning or reason in NOTED_REASONS):
            continue
        keys = ("lastTimestamp", "deprecatedLastTimestamp", "eventTime", "firstTimestamp")
        stamps = [at(item, "series", "lastObservedTime"), *map(item.get, keys)]
        stamps.append(at(item, "metadata", "creationTimestamp"))
        last = next(filter(None, map(instant, stamps)), taken)
        starts = map(item.get, ("firstTimestamp", "deprecatedFirstTimestamp", "eventTime"))
        count = at(item, "series", "count") or item.get("count") or item.get("deprecatedCount")
        event = Event(
            about=f"{str(about.get('kind')).lower()}/{about['name']}",
            namespace=""
            if about.get("kind") == "Node"
            else about.get("namespace") or at(item, "metadata", "namespace") or "",
            is_warning=is_warning,
            reason=reason,
            message=_message(item),
            count=count or 1,
            first=min(last, next(filter(None, map(instant, starts)), last)),
            last=last,
        )
        # `describe` and `get events` may both show it.
        key = event.about, event.namespace, reason, event.message
        if known := merged.get(key):
            times = {"first": min(known.first, event.first), "last": max(known.last, event.last)}
            event = event.model_copy(update={**times, "count": max(known.count, event.count)})
        merged[key] = event
    yield from sorted(merged.values(), key=lambda event: event.last)
