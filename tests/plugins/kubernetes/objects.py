"""Builds objects in the API's shape, with the reasons and messages that Kubernetes writes."""

import gzip
import json
from datetime import UTC, datetime, timedelta

NOW = datetime(2026, 3, 10, 12, tzinfo=UTC)
FLAGS = ("--now", NOW.isoformat(), "--tz", "UTC", "--no-model")


def ago(minutes):
    return (NOW - timedelta(minutes=minutes)).strftime("%Y-%m-%dT%H:%M:%SZ")


def meta(name, age=600, **more):
    return {"name": name, "namespace": "shop", "creationTimestamp": ago(age), **more}


def container(name, **more):
    return {"name": name, "image": f"shop/{name}:1", "ports": [{"containerPort": 8080}], **more}


def pod(app, status=None, *, age=600, node="node-1", phase="Running", spec=None, **more):
    status = {"ready": True, "state": {"running": {"startedAt": ago(age)}}} | (status or {})
    owner = [{"kind": "ReplicaSet", "name": f"{app}-7d9f8b6c4"}]
    return {
        "kind": "Pod",
        "metadata": meta(f"{app}-7d9f8b6c4-x2x9q", age, labels={"app": app}, ownerReferences=owner),
        "spec": {"nodeName": node, "containers": [container(app, **(spec or {}))]},
        "status": {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(status["ready"])}],
            "containerStatuses": [{"name": app, "restartCount": 0, **status}] if node else [],
            **more,
        },
    }


def waiting(reason, message=""):
    return {"ready": False, "state": {"waiting": {"reason": reason, "message": message}}}


def exited(code, reason="Error", minutes=1):
    times = {"startedAt": ago(minutes + 0.1), "finishedAt": ago(minutes)}
    ended = {"exitCode": code, "reason": reason, **times}
    return {"restartCount": 4, "lastState": {"terminated": ended}}


def crashing(code=1, reason="Error"):
    return waiting("CrashLoopBackOff") | exited(code, reason)


def deployment(app, desired=1, ready=1, spec=None, conditions=(), existing=None):
    template = {
        "metadata": {"labels": {"app": app}},
        "spec": {"containers": [container(app, **(spec or {}))]},
    }
    existing = desired if existing is None else existing
    return {
        "kind": "Deployment",
        "metadata": meta(app),
        "spec": {"replicas": desired, "template": template},
        "status": {"replicas": existing, "readyReplicas": ready, "conditions": list(conditions)},
    }


def service(app, selects=None, target=8080):
    ports = [{"port": 80, "targetPort": target, "protocol": "TCP"}]
    spec = {"selector": {"app": selects or app}, "ports": ports}
    return {"kind": "Service", "metadata": meta(app), "spec": spec}


def node(name, ready=True):
    condition = {"type": "Ready", "status": "True" if ready else "Unknown"}
    condition |= {"lastTransitionTime": ago(600 if ready else 4)}
    status = {"allocatable": {"cpu": "2"}, "conditions": [condition]}
    return {"kind": "Node", "metadata": {"name": name}, "status": status}


def event(about, reason, message, first=5, last=1):
    return {
        "kind": "Event",
        "metadata": meta("event"),
        "involvedObject": {"kind": about["kind"], **about["metadata"]},
        "type": "Warning",
        "reason": reason,
        "message": message,
        "count": 6,
        "firstTimestamp": ago(first),
        "lastTimestamp": ago(last),
    }


def with_event(item, reason, message):
    return [item, event(item, reason, message)]


def written(folder, items):
    path = folder / "cluster.json"
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=1))
    return ("--from", path, *FLAGS)


def text_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    parts = (
        gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files
    )
    return b"".join(parts).decode(errors="replace")
