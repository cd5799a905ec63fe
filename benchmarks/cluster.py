"""Time and memory for a cluster of 5,000 pods, on a real API server. No kubelet runs."""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from processes import compile_opsagent, median_seconds, peak_megabytes, run_opsagent, succeeded
from support import control_plane

WORKLOADS, REPLICAS, RUNS = 500, 10, 3
MAX_SECONDS, MAX_MEGABYTES = 5, 400
PODS = "/api/v1/namespaces/default/pods"


def add_pod(plane: control_plane.ControlPlane, number: int) -> None:
    """Create a pod and write its status. Those of one workload cannot pull their image."""
    app = f"app{number // REPLICAS}"
    name, image = f"{app}-{number % REPLICAS}", f"registry.invalid/{app}:1"
    container = {
        "name": app,
        "image": image,
        "ports": [{"containerPort": 8080}],
        "env": [{"name": f"SETTING_{n}", "value": f"value {n}"} for n in range(10)],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
        "readinessProbe": {"httpGet": {"port": 8080, "path": "/ready"}},
    }
    spec = {"nodeName": f"node{number % 100}", "containers": [container]}
    plane.call("POST", PODS, {"metadata": {"name": name, "labels": {"app": app}}, "spec": spec})
    works = app != "app7"
    state = {"running": {}} if works else {"waiting": {"reason": "ImagePullBackOff"}}
    status = {
        "phase": "Running" if works else "Pending",
        "conditions": [{"type": "Ready", "status": str(works)}],
        "containerStatuses": [{"name": app, "image": image, "ready": works, "state": state}],
    }
    plane.call("PATCH", f"{PODS}/{name}/status", {"status": status})


def main() -> int:
    compile_opsagent()
    with tempfile.TemporaryDirectory() as name, control_plane.control_plane(Path(name)) as plane:
        account = {"metadata": {"name": "default"}}
        plane.call("POST", "/api/v1/namespaces/default/serviceaccounts", account)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: add_pod(plane, number), range(WORKLOADS * REPLICAS)))
        os.environ["KUBECONFIG"] = str(plane.kubeconfig)
        question = ["investigate", "what is wrong?", "--kube-context", "admin", "--format", "json"]
        runs = [succeeded(run_opsagent(question), "the investigation") for _ in range(RUNS)]
    found = [suspect["service"] for suspect in json.loads(runs[-1].output)["suspects"][:1]]
    seconds, megabytes = median_seconds(runs), peak_megabytes(runs)
    print(f"{WORKLOADS * REPLICAS:,} pods: {seconds:.1f} s, peak {megabytes:.0f} MB, found {found}")
    return int(seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES or found != ["app7"])


if __name__ == "__main__":
    sys.exit(main())
