"""States that no specific check names, and those that only resemble a fault."""

import pytest

from tests.plugins.kubernetes.objects import (
    FLAGS,
    ago,
    crashing,
    deployment,
    event,
    meta,
    node,
    pod,
    service,
    text_in,
    waiting,
    with_event,
    written,
)
from tests.plugins.kubernetes.test_checks import NODES, WEB
from tests.support.scripted_model import calling, restated, sound_finding

CART = [deployment("cart"), pod("cart"), service("cart")]


def changed(item, **parts):
    return item | {part: item[part] | fields for part, fields in parts.items()}


def second(status=None, **more):
    item = pod("cart", {"ready": False} | (status or {}), **{"age": 20} | more)
    return changed(item, metadata={"name": "cart-7d9f8b6c4-k4k8z"})


def one_of_two(*items):
    return [deployment("cart", 2, 1), pod("cart"), service("cart"), *items]


def condition(type_, status, minutes, **more):
    return {"type": type_, "status": status, "lastTransitionTime": ago(minutes), **more}


def job(name, age, *conditions):
    owner = [{"kind": "CronJob", "name": name.partition("-")[0]}]
    metadata = meta(name, age, ownerReferences=owner)
    return {"kind": "Job", "metadata": metadata, "status": {"conditions": conditions}}


def of_job(name, item):
    return changed(item, metadata={"ownerReferences": [{"kind": "Job", "name": name}]})


def ingress(name, port):
    paths = [{"path": "/", "backend": {"service": {"name": name, "port": {"name": port}}}}]
    spec = {"rules": [{"http": {"paths": paths}}]}
    return {"kind": "Ingress", "metadata": meta("front"), "spec": spec}


def unpulled(message):
    return one_of_two(second(waiting("ErrImagePull", message), phase="Pending"))


def unclaimed(hard):
    status = {"hard": {"requests.storage": hard}, "used": {"requests.storage": "10Gi"}}
    said = 'persistentvolumeclaim "data" not found'
    quota = {"kind": "ResourceQuota", "metadata": meta("team"), "status": status}
    return one_of_two(
        quota, *with_event(second(node="", phase="Pending"), "FailedScheduling", said)
    )


def stranded(cpu):
    item = second(node="", phase="Pending", age=3, spec={"resources": {"requests": {"cpu": cpu}}})
    said = "0/3 nodes are available: 1 node(s) had untolerated taint "
    said += "{node.kubernetes.io/unreachable: }, 2 Insufficient cpu."
    lost = node("node-3", ready=False)
    return [deployment("cart", 1, 0), lost, *with_event(item, "FailedScheduling", said)]


INITIALISING = changed(
    second(waiting("PodInitializing"), phase="Pending"),
    spec={"initContainers": [{"name": "migrate"}]},
    status={
        "initContainerStatuses": [{"name": "migrate", "state": {"running": {"startedAt": ago(19)}}}]
    },
)
GATE = condition("Ready", "False", 9, message='the readiness gate "balancer" does not exist')
TERMINATING = changed(second(), metadata={"deletionTimestamp": ago(9)})
EVICTED_LONG_AGO = changed(
    second(age=9000, phase="Failed", reason="Evicted"),
    status={"conditions": [condition("DisruptionTarget", "True", 5000)]},
)
INCIDENTS = {
    "events have expired": (
        one_of_two(second(waiting("ContainerCreating"), phase="Pending")),
        ("cart", "pod", "is stuck in ContainerCreating"),
    ),
    "init container": (one_of_two(INITIALISING), ("cart", "pod", "its init container migrate")),
    "terminating": (one_of_two(TERMINATING), ("cart", "pod", "is stuck in Terminating")),
    "readiness gate": (
        one_of_two(changed(second({"ready": True}), status={"conditions": [GATE]})),
        ("cart", "pod", 'the readiness gate "balancer"'),
    ),
    "scheduling gate": (
        one_of_two(changed(second(node="", phase="Pending"), spec={"schedulingGates": [{}]})),
        ("cart", "pod", "held by a scheduling gate"),
    ),
    "not admitted": (
        one_of_two(second(phase="Failed", reason="OutOfcpu", message="Node didn't have enough")),
        ("cart", "pod", "ended with OutOfcpu: Node didn't have enough"),
    ),
    "hook": (
        one_of_two(second(waiting("PostStartHookError", "Exec lifecycle hook failed"))),
        ("cart", "config", "lifecycle hook failed"),
    ),
    "signature": (
        one_of_two(second(waiting("SignatureValidationFailed"), phase="Pending")),
        ("cart", "image", "SignatureValidationFailed"),
    ),
    "a tag like a status": (
        unpulled('failed to pull "shop/denied:1.429": shop/denied:1.429: not found'),
        ("cart", "image", "has no such image"),
    ),
    "platform": (
        unpulled("no match for platform in manifest: not found"),
        ("cart", "image", "not built for the node's platform"),
    ),
    "a job that loops": (
        [*CART, job("report-1", 9), of_job("report-1", pod("report", crashing(), age=9))],
        ("report", "crash", "exits with code 1"),
    ),
    "a refused run after a finished one": (
        [
            *CART,
            job("report-1", 30, condition("Complete", "True", 29)),
            of_job("report-1", pod("report", {"ready": False}, phase="Succeeded")),
            *with_event(job("report-2", 9), "FailedCreate", "exceeded quota: team, pods=1"),
        ],
        ("shop", "quota", "refuses the pods of report"),
    ),
    "a crash after an old eviction": (
        [deployment("cart", 1, 0), EVICTED_LONG_AGO, pod("cart", crashing(), age=6)],
        ("cart", "crash", "exits with code 1"),
    ),
    "a problem detector": (
        [
            *CART,
            changed(node("n3"), status={"conditions": [condition("KernelDeadlock", "True", 5)]}),
        ],
        ("n3", "node", "reports KernelDeadlock"),
    ),
    "a route's named port": ([*CART, ingress("cart", "htp")], ("cart", "routing", "port htp")),
    "a quota with room": (unclaimed("1Ti"), ("cart", "volume", "claim data does not exist")),
    "a quota with none": (unclaimed("10Gi"), ("shop", "quota", "allows 10 GiB")),
    "a pod that fits the lost node": (stranded("1"), ("node-3", "node", "not ready")),
    "a pod that fits no node": (stranded("4"), ("cart", "scheduling", "asks for 4 CPUs")),
}
LEADS = {
    "short of replicas": ([deployment("cart", 5, 1, existing=1), *CART[1:]], "1 of its 5 replicas"),
    "a leftover": ([*CART, TERMINATING], "stuck in Terminating"),
    "any controller's warning": (
        [*CART, event(service("cart"), "SyncLoadBalancerFailed", "TooManyLoadBalancers", 20)],
        "TooManyLoadBalancers",
    ),
}
HARMLESS = {
    "a start": one_of_two(second(waiting("ContainerCreating"), phase="Pending", age=2)),
    "an old eviction": [*CART, EVICTED_LONG_AGO],
    "an old job": [*CART, job("report-1", 9000, condition("Failed", "True", 8990))],
    "a warning of weeks": [*CART, event(service("cart"), "FailedGetMetric", "no metric", 50_000)],
    "an action of a load balancer": [*CART, ingress("ssl-redirect", "use-annotation")],
    "an external name": [
        changed(
            service("cart"), spec={"type": "ExternalName", "selector": {}, "ports": [{"port": 443}]}
        )
    ],
}


@pytest.mark.parametrize("state", INCIDENTS)
def test_a_rare_fault_is_named(investigate, tmp_path, state):
    items, (suspect, kind, words) = INCIDENTS[state]

    run = investigate("what is wrong?", *written(tmp_path, [*WEB, *NODES, *items]))

    assert (run.report["verdict"], run.cause) == ("incident", (suspect, kind))
    assert words in run.report["summary"]


@pytest.mark.parametrize("state", LEADS)
def test_a_state_that_may_be_harmless_is_a_lead(investigate, tmp_path, state):
    items, words = LEADS[state]

    run = investigate("what is wrong?", *written(tmp_path, [*WEB, *NODES, *items]))

    assert (run.report["verdict"], run.cause[0]) == ("inconclusive", "cart")
    assert words in run.report["summary"]


@pytest.mark.parametrize("state", HARMLESS)
def test_a_harmless_state_has_no_suspect(investigate, tmp_path, state):
    run = investigate("what is wrong?", *written(tmp_path, [*WEB, *NODES, *HARMLESS[state]]))

    assert "The cluster shows no fault" in run.report["summary"]


@pytest.mark.parametrize(
    ("row", "question", "verdict", "kinds"),
    [
        ("0/1    Init:0/1          0              50m", "now", "incident", ["pod"]),
        ("0/1    Error             0              3d", "now", "inconclusive", ["pod"]),
        ("0/1    Evicted           0              3d", "now", "inconclusive", ["eviction"]),
        ("1/1    Running           47 (50s ago)   5h", "now", "inconclusive", ["crash"]),
        ("0/1    CrashLoopBackOff  4 (40s ago)    9d", "now", "incident", ["crash"]),
        ("0/1    CrashLoopBackOff  4 (40s ago)    9d", "last night at 22:00", "inconclusive", []),
        (
            "0/1    ImagePullBackOff  0              1d",
            "last night at 22:00",
            "incident",
            ["image"],
        ),
    ],
)
def test_a_row_of_a_table_says_no_more_than_it_shows(
    investigate, tmp_path, row, question, verdict, kinds
):
    header = "NAME                  READY  STATUS            RESTARTS       AGE"
    (tmp_path / "pods.txt").write_text(f"{header}\ncart-7d9f8b6c4-x2x9q  {row}\n")

    run = investigate(f"what is wrong {question}?", "--from", tmp_path / "pods.txt", *FLAGS)

    assert (run.report["verdict"], [s["kind"] for s in run.report["suspects"]]) == (verdict, kinds)


def test_a_model_gets_a_repeated_warning_once_and_is_not_told_that_there_are_no_logs(
    investigate, tmp_path, model, three_rounds
):
    unpulled = pod("cart", waiting("ErrImagePull"), age=860, phase="Pending")
    probes = [event(unpulled, "Unhealthy", f"dial tcp 10.0.0.{n}:80: refused") for n in range(8)]
    flags = written(tmp_path, [*WEB, unpulled, *probes])[:-1]  # without --no-model
    calls = (calling(tool, service="cart") for tool in ("warnings", "last_lines"))
    model.script("kubernetes-agent", *calls, sound_finding)
    model.script("summary", lambda asked: {"conclusion": restated(asked)})

    investigate("what is wrong with cart?", *flags)

    warnings, lines = model.asked("kubernetes-agent")[-1].results
    assert (warnings.count("reported Unhealthy"), warnings.count("cart found: ")) == (1, 1)
    assert "a log source may have some" in lines


def test_a_model_is_not_given_the_present_as_a_fact_of_last_night(
    investigate, tmp_path, model, three_rounds
):
    unpulled = pod("cart", waiting("ErrImagePull"), age=860, phase="Pending")
    today = event(unpulled, "FailedMount", "the disk of today")
    flags = written(tmp_path, [*WEB, unpulled, today])[:-1]  # without --no-model
    calls = (calling(tool, service="cart") for tool in ("pods", "warnings"))
    model.script("kubernetes-agent", *calls, sound_finding)
    model.script("summary", lambda asked: {"conclusion": restated(asked)})

    investigate("what was wrong with cart last night at 22:00?", *flags)

    pods, warnings = model.asked("kubernetes-agent")[-1].results
    assert "after the window" in pods
    assert "0 of 1 pod ready" not in pods
    assert "the disk of today" not in warnings


def test_no_part_of_a_password_is_taken_for_an_address(investigate, tmp_path):
    spec = {"env": [{"name": "STORE", "value": "postgres://plum:4711/x@db:5432/shop"}]}
    flags = written(tmp_path, [pod("cart", crashing(), spec=spec)])

    investigate("what is wrong?", *flags, "--record", tmp_path / "saved")

    kept = text_in(tmp_path / "saved")
    assert "shop/cart:1" in kept
    assert "plum" not in kept


def replica_set(revision, tag, age, replicas):
    annotations = {"deployment.kubernetes.io/revision": str(revision)}
    template = {"spec": {"containers": [{"name": "cart", "image": f"shop/cart:{tag}"}]}}
    metadata = meta(f"cart-{tag}", age, annotations=annotations)
    spec = {"replicas": replicas, "template": template}
    return {"kind": "ReplicaSet", "metadata": metadata, "spec": spec}


@pytest.mark.parametrize(("stopped", "is_listed"), [(3, True), (50, False)])
def test_a_rollback_is_a_rollout_and_waking_from_zero_is_not(
    investigate, tmp_path, stopped, is_listed
):
    scalings = {"up replica set cart-1 from 0 to 1": 4, "down replica set cart-2 to 0": stopped}
    events = [
        event(CART[0], "ScalingReplicaSet", f"Scaled {text}", when, when) | {"type": "Normal"}
        for text, when in scalings.items()
    ]
    items = [*CART, replica_set(3, "1", 9000, 1), replica_set(2, "2", 8000, 0), *events]

    run = investigate("what is wrong with cart?", *written(tmp_path, items))

    assert ("release 1 (was 2) at 11:56" in run.out) is is_listed
