"""The Kubernetes agent on a real control plane, whose scheduler and controllers make the faults.

No kubelet runs: the tests write each placed pod's status, and a stand-in serves the logs.
"""

import json
import os
import ssl
import sys
import time
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.plugin import Context, Span, Wanted
from opsagent.util.concurrency import Deadline
from opsagent_kubernetes import live
from opsagent_kubernetes.model import KubernetesSettings
from tests.plugins.kubernetes.objects import text_in
from tests.support.control_plane import control_plane, until
from tests.support.scripted_model import calling, restated, sound_finding
from tests.support.servers import free_port
from tests.support.stand_ins import serving

QUESTION = "what is wrong?"
# Neither its name nor its shape marks it as a secret, so masking would not hide it.
VALUE = "plum-orchard-nine"
# Each namespace's cause, and the words that state the mismatch.
FAULTS = {
    "scheduling": (("cart", "scheduling"), "asks for 4 CPUs; the largest node has 2"),
    "capped": (("capped", "quota"), "the quota small refuses the pods of mail"),
    "routing": (("search", "routing"), "selects app=serach, but the pods have app=search"),
}
LEAST_ROLE = {
    "": ["pods", "events", "services", "nodes", "resourcequotas"]
    + [f"persistentvolume{end}" for end in ("s", "claims")],
    "apps": ["deployments", "replicasets", "statefulsets", "daemonsets"],
    "batch": ["jobs"],
    "networking.k8s.io": ["ingresses"],
}
RBAC = "rbac.authorization.k8s.io"
GRACE_SECONDS = 15  # for which a pod may be pending or refused without alarm


def thing(kind, name, namespace=None, api="v1", **fields):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}


def deployment(name, namespace, cpu="100m"):
    container = {
        "name": name,
        "image": f"registry.invalid/{name}:1.0",
        "ports": [{"containerPort": 8080}],
        "resources": {"requests": {"cpu": cpu}},
        "readinessProbe": {"httpGet": {"port": 8080, "path": f"/ready?as={VALUE}"}},
        "env": [
            {"name": "FLAVOUR", "value": VALUE},
            {"name": "STORE", "value": f"postgres://app:{VALUE}@db.example.invalid:5432/{VALUE}"},
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "key"}}},
        ],
    }
    pod = {"containers": [container], "terminationGracePeriodSeconds": 0}  # no kubelet will end it
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return thing("Deployment", name, namespace, "apps/v1", spec=spec)


def service(name, namespace, selects):
    spec = {"selector": {"app": selects}, "ports": [{"port": 80, "targetPort": 8080}]}
    return thing("Service", name, namespace, spec=spec)


def role(user, namespace=None, without=()):
    """Return the least role, less some resources, and its binding to a user."""
    rules = [
        {"apiGroups": [group], "resources": [name], "verbs": ["get" if "/" in name else "list"]}
        for group, names in (*LEAST_ROLE.items(), ("", ["pods/log"]))
        for name in names
        if name not in without
    ]
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": user},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": user}],
    }
    kind = "RoleBinding" if namespace else "ClusterRoleBinding"
    yield thing("ClusterRole", user, api=f"{RBAC}/v1", rules=rules)
    yield thing(kind, user, namespace, f"{RBAC}/v1", **binding)


def stamp(ago=0):
    return datetime.fromtimestamp(time.time() - ago, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def write_status(plane, pod):
    """Do a kubelet's part. Only `billing` crashes."""
    meta, container = pod["metadata"], pod["spec"]["containers"][0]
    is_well = container["name"] != "billing"
    state = {"name": container["name"], "image": container["image"], "imageID": ""}
    state |= {"ready": is_well, "restartCount": 0, "state": {"running": {"startedAt": stamp()}}}
    if not is_well:
        ended = {"exitCode": 1, "reason": "Error", "startedAt": stamp(1), "finishedAt": stamp()}
        state |= {"restartCount": 5, "lastState": {"terminated": ended}}
        state["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
    ready = {"type": "Ready", "status": str(is_well), "lastTransitionTime": stamp()}
    status = {"phase": "Running", "containerStatuses": [state]}
    status["conditions"] = [*pod["status"]["conditions"], ready]
    path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}/status"
    plane.call("PATCH", path, {"status": status})


def serve_log(request):
    is_previous = parse_qs(urlsplit(request.path).query).get("previous") == ["true"]
    line = "FATAL the ledger is from another year" if is_previous else "INFO starting"
    request.answer(200, f"{stamp()} {line}\n")


def node(kubelet):
    size = {"cpu": "2", "memory": "4Gi", "pods": "110"}
    status = {
        "capacity": size,
        "allocatable": size,
        "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": stamp(86_400)}],
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": urlsplit(kubelet).port}},
    }
    return thing("Node", "node-1", status=status)


def roll_out(plane, namespace, name):
    path = f"/api/v1/namespaces/{namespace}/pods"
    (old,) = (pod["metadata"]["name"] for pod in plane.items(path))
    image = f"{name}=registry.invalid/{name}:2.0"
    plane.kubectl("-n", namespace, "set", "image", f"deployment/{name}", image)
    new = f"{path}?fieldSelector=spec.nodeName=node-1,metadata.name!={old}"
    write_status(plane, until(lambda: plane.items(new), "the new pod")[0])
    until(lambda: len(plane.items(path)) == 1, "the old pod to go")


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with control_plane(tmp_path_factory.mktemp("cluster")) as plane, serving(serve_log, tls) as url:
        plane.authority.issue_cert("127.0.0.1").configure_cert(tls)
        namespaces = (*FAULTS, "crashing", "well")
        plane.create(
            node(url),
            *(thing("Namespace", name) for name in namespaces),
            *(thing("ServiceAccount", "default", name) for name in namespaces),
            *(thing("Secret", "keys", name, stringData={"key": VALUE}) for name in namespaces),
            thing("ResourceQuota", "small", "capped", spec={"hard": {"requests.cpu": "500m"}}),
            *role("reader"),
            *role("tenant", "routing"),
            *role("restricted", without=("nodes", "ingresses", "pods/log")),
        )
        quotas = "/api/v1/resourcequotas"
        until(lambda: plane.items(quotas)[0]["status"].get("used"), "the quota controller")
        plane.create(
            deployment("cart", "scheduling", cpu="4"),
            deployment("mail", "capped", cpu="1"),
            deployment("search", "routing"),
            service("search", "routing", selects="serach"),
            deployment("billing", "crashing"),
            *(deployment("web", name) for name in namespaces),
            *(service("web", name, selects="web") for name in namespaces),
        )
        placed = "/api/v1/pods?fieldSelector=spec.nodeName=node-1"
        until(lambda: len(plane.items(placed)) == len(namespaces) + 2, "the scheduler")
        for pod in plane.items(placed):
            write_status(plane, pod)
        roll_out(plane, "well", "web")
        for namespace, reason in (("scheduling", "FailedScheduling"), ("capped", "FailedCreate")):
            path = f"/api/v1/namespaces/{namespace}/events?fieldSelector=reason={reason}"
            until(lambda path=path: plane.items(path), reason)
        plane.ripe_at = time.monotonic() + GRACE_SECONDS + 1
        yield plane


@pytest.fixture
def cluster(plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    return plane


@pytest.fixture
def ripe(cluster):
    """The cluster once its faults are past their grace. The tests that need it come last."""
    time.sleep(max(0, cluster.ripe_at - time.monotonic()))
    return cluster


def doctor(*flags):
    result = CliRunner().invoke(app, ["doctor", *flags], catch_exceptions=False)
    return " ".join(result.output.split())


def test_a_kubeconfig_alone_reads_no_cluster(cluster, investigate, failing_api):
    before = len(cluster.requests_seen())
    assert failing_api().cause[0] == "api"
    assert investigate(QUESTION).code == 2
    doctor()
    assert len(cluster.requests_seen()) == before
    investigate(QUESTION, "--kubernetes")
    assert len(cluster.requests_seen()) > before


def test_a_well_namespace_has_no_suspect_and_the_least_role_leaves_no_gap(cluster, investigate):
    run = investigate(QUESTION, "--kubernetes", "--namespace", "well")
    assert run.report["verdict"] != "incident"
    assert run.report["suspects"] == []
    assert "1 of 1 pod ready" in run.out
    assert "this account" not in run.gaps
    said = doctor("--kubernetes")
    assert "9 workloads, 8 pods and 1 node" in said
    assert "this account" not in said


def test_a_crash_is_quoted_from_the_previous_container(cluster, investigate):
    run = investigate("why is billing down?", "--kubernetes", "--namespace", "crashing")
    assert run.cause == ("billing", "crash")
    assert "the ledger is from another year" in run.out


def test_a_restricted_account_gets_named_gaps_and_the_rest_goes_on(cluster, investigate):
    run = investigate(QUESTION, "--kube-context", "restricted", "--namespace", "crashing")
    assert run.cause == ("billing", "crash")
    assert "kubectl --context restricted -n crashing" in run.out
    for said in (run.gaps, doctor("--kube-context", "restricted")):
        assert "does not let this account list ingresses and nodes" in said
        assert "does not let this account read pods/log" in said


def test_the_command_reaches_the_cluster_that_was_read(cluster, investigate, monkeypatch):
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("OPSAGENT_KUBERNETES_KUBECONFIG", str(cluster.kubeconfig))
    run = investigate(QUESTION, "--kubernetes", "--namespace", "routing")
    assert f"kubectl --kubeconfig {cluster.kubeconfig} -n routing describe service" in run.out


def test_an_account_of_one_namespace_is_read_there(cluster, investigate):
    run = investigate(QUESTION, "--kube-context", "tenant", "--record", "saved")
    assert run.cause == FAULTS["routing"][0]
    replayed = investigate(QUESTION, "--from", "saved")
    for said in (run.gaps, replayed.gaps, doctor("--kube-context", "tenant")):
        assert said.count("only the namespace routing") == 1


def test_a_forbidden_namespace_is_named(cluster, investigate):
    flags = ("--namespace", "routing", "--namespace", "well")
    run = investigate(QUESTION, "--kube-context", "tenant", *flags)
    assert run.cause == FAULTS["routing"][0]
    assert "list anything in the namespace well" in run.gaps


def test_a_namespace_that_does_not_exist_is_named(cluster, investigate):
    run = investigate(QUESTION, "--kubernetes", "--namespace", "wel")
    assert "nothing in the namespace wel." in run.gaps


def plugin(script):
    api = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": api, "command": sys.executable, "args": ["-c", script]}}


def test_a_credential_plugin_logs_in(cluster, investigate, home, monkeypatch):
    answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
    answer["status"] = {"token": cluster.tokens["reader"]}
    file = cluster.write_kubeconfig(home / "a", "sso", sso=plugin(f"print({json.dumps(answer)!r})"))
    # KUBECONFIG is a list, and kubectl passes over a file that is missing.
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join([str(home / "missing"), str(file)]))
    run = investigate(QUESTION, "--kubernetes", "--namespace", "routing")
    assert run.cause == FAULTS["routing"][0]


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("nobody", "lets this account list nothing"),
        ("expired", "refused the credentials"),
        ("sso", "credential plugin failed"),
        ("unknown", "has no context unknown"),
    ],
)
def test_an_account_that_cannot_read_is_told_why(
    cluster, investigate, home, monkeypatch, caplog, context, expected
):
    # The file has no current context, which a named one does not need.
    users = {"expired": {"token": VALUE}, "sso": plugin(f"raise SystemExit({VALUE!r})")}
    monkeypatch.setenv("KUBECONFIG", str(cluster.write_kubeconfig(home / "a", "", **users)))
    run = investigate(QUESTION, "--kube-context", context)
    assert run.code >= 2
    for said in (" ".join((run.out + run.err).split()), doctor("--kube-context", context)):
        assert expected in said
        assert VALUE not in said + caplog.text


def test_a_server_that_is_down_is_named(cluster, investigate, home, monkeypatch):
    closed = f"https://127.0.0.1:{free_port()}"
    (home / "a").write_text(cluster.kubeconfig.read_text().replace(cluster.url, closed))
    monkeypatch.setenv("KUBECONFIG", str(home / "a"))
    run = investigate(QUESTION, "--kubernetes")
    assert f"Cannot reach Kubernetes at {closed}" in " ".join((run.out + run.err).split())


def test_a_server_that_sheds_load_is_asked_again(cluster, investigate, home, monkeypatch):
    refused = set()

    def relay(request):
        if "/pods?" in request.path and not refused:
            refused.add(request.path)
            return request.answer(429, "", **{"Retry-After": 1})
        return request.answer(200, cluster.call("GET", request.path).text)

    with serving(relay) as url:
        (home / "a").write_text(cluster.kubeconfig.read_text().replace(cluster.url, url + "/"))
        monkeypatch.setenv("KUBECONFIG", str(home / "a"))
        run = investigate(QUESTION, "--kubernetes", "--namespace", "crashing")
    assert refused
    assert run.cause == ("billing", "crash")


def test_a_model_reads_pods_warnings_and_logs(cluster, investigate, model, three_rounds):
    asked = {"pods": "billing", "last_lines": "billing", "warnings": "cart"}
    calls = (calling(tool, service=name) for tool, name in asked.items())
    model.script("kubernetes-agent", *calls, sound_finding)
    model.script("summary", lambda asked: {"conclusion": restated(asked)})
    investigate(QUESTION, "--kubernetes")
    pods, lines, warnings = model.asked("kubernetes-agent")[-1].results
    assert "billing has 5 restarts, and waits in CrashLoopBackOff" in pods
    assert "the ledger is from another year" in lines
    assert "Insufficient cpu" in warnings
    assert not any(VALUE in request.text for request in model.requests)


def test_in_a_cluster_it_uses_its_service_account(cluster, investigate, home, monkeypatch):
    cluster.create(thing("ServiceAccount", "opsagent", "routing"))
    binding = ("rolebinding", "opsagent", "--clusterrole=tenant")
    cluster.kubectl("-n", "routing", "create", *binding, "--serviceaccount=routing:opsagent")
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(cluster.url).port))
    monkeypatch.setattr(live, "_ACCOUNT", home)
    unmounted = investigate(QUESTION, "--kubernetes")
    assert "automountServiceAccountToken" in unmounted.err

    token = cluster.kubectl("-n", "routing", "create", "token", "opsagent").strip()
    authority = (cluster.folder / "ca.pem").read_text()
    for name, text in {"token": token, "ca.crt": authority, "namespace": "routing"}.items():
        (home / name).write_text(text)
    run = investigate(QUESTION, "--kubernetes")
    assert run.cause == FAULTS["routing"][0]
    assert "only the namespace routing" in run.gaps
    assert token not in run.out + run.err


def test_a_snapshot_is_kept_for_30_seconds(cluster, monkeypatch):
    clock = SimpleNamespace(time=time.time, monotonic=lambda: 0)
    monkeypatch.setattr(live, "time", clock)
    feed = live.LiveCluster(KubernetesSettings(), ["well"])

    def taken_at(second):
        clock.monotonic = lambda: second
        return feed.read(Wanted(Span(0, 1)), Context("task", Deadline(30)))[0].taken

    assert taken_at(100) == taken_at(129) < taken_at(131) == taken_at(160)


def test_a_log_that_the_node_does_not_give_is_a_gap(cluster, investigate, home, monkeypatch):
    def relay(request):
        is_log = "/log?" in request.path
        request.answer(*((500, "") if is_log else (200, cluster.call("GET", request.path).text)))

    with serving(relay) as url:
        (home / "a").write_text(cluster.kubeconfig.read_text().replace(cluster.url, url))
        monkeypatch.setenv("KUBECONFIG", str(home / "a"))
        run = investigate(QUESTION, "--kubernetes", "--namespace", "crashing")
    assert run.cause == ("billing", "crash")
    assert "could not give the log of the pod billing-" in run.gaps


def source_flags(plane, folder, source, namespace):
    kinds = "deploy,rs,pods,services,endpoints,resourcequotas,nodes"
    commands = {"json": ("get", f"{kinds},events", "-o", "json"), "describe": ("describe", kinds)}
    if source not in commands:
        return "--kubernetes", "--namespace", namespace
    (folder / "output").write_text(plane.kubectl("-n", namespace, *commands[source]))
    return "--from", folder / "output"


@pytest.mark.parametrize("source", ["live", "json", "describe"])
def test_each_source_shows_the_rollout(cluster, investigate, home, source):
    run = investigate("what is wrong with web?", *source_flags(cluster, home, source, "well"))
    (fact,) = (fact for fact in run.report["evidence"] if fact["change"])
    assert fact["statement"].startswith("release 2.0 (was 1.0)")
    assert fact["statement"].endswith("changed the image of web, to registry.invalid/web:2.0")


def test_every_page_is_read(cluster, monkeypatch):
    monkeypatch.setattr(live, "_PAGE_SIZE", 3)
    assert "9 workloads, 8 pods and 1 node" in doctor("--kubernetes")


@pytest.mark.parametrize("namespace", FAULTS)
@pytest.mark.parametrize("source", ["live", "json", "describe"])
def test_each_source_names_the_fault(ripe, investigate, home, namespace, source):
    flags = source_flags(ripe, home, source, namespace)
    run = investigate(QUESTION, *flags, "--record", "saved")
    cause, mismatch = FAULTS[namespace]
    assert [(s["service"], s["kind"]) for s in run.report["suspects"]] == [cause]
    assert mismatch in run.out
    assert "registry.invalid/" in (kept := text_in(home / "saved"))
    assert VALUE not in run.out + kept


def test_the_service_that_is_asked_about_comes_first(ripe, investigate):
    for name, kind in (("cart", "scheduling"), ("search", "routing")):
        assert investigate(f"what is wrong with {name}?", "--kubernetes").cause == (name, kind)


def test_a_recording_replays_with_no_cluster_and_holds_no_value(ripe, investigate, home):
    recorded = investigate(QUESTION, "--kubernetes", "--record", "saved")
    seen = ripe.requests_seen()
    replayed = investigate(QUESTION, "--from", "saved")
    assert len(ripe.requests_seen()) == len(seen)
    assert len(recorded.report["suspects"]) > 1
    for part in ("verdict", "suspects"):
        assert replayed.report[part] == recorded.report[part]
    assert "the ledger is from another year" in replayed.out

    assert "registry.invalid/cart" in (kept := text_in(home))
    for secret in (VALUE, ripe.tokens["reader"]):
        assert secret not in kept + recorded.out + recorded.err

    # Exactly the least role is used, and so no Secret is asked for.
    asked = {
        (r["verb"], to.get("apiGroup", ""), to["resource"], to.get("subresource"))
        for r in seen
        for to in [r["objectRef"]]
    }
    lists = {("list", group, name, None) for group, names in LEAST_ROLE.items() for name in names}
    assert asked == {*lists, ("get", "", "pods", "log")}
