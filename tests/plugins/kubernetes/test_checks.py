"""Each check of a cluster's state, the root behind its echoes, and what is only stale."""

import json

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.domain.diagnosis import Kind
from opsagent_kubernetes import KubernetesAgent
from opsagent_kubernetes.sweep import advice
from tests.plugins.kubernetes.objects import (
    ago,
    crashing,
    deployment,
    event,
    exited,
    meta,
    node,
    pod,
    service,
    waiting,
    with_event,
    written,
)

CALLS_CART = {"env": [{"name": "CART_URL", "value": "http://cart:80"}]}
WEB = [deployment("web", spec=CALLS_CART), pod("web", spec=CALLS_CART, node="node-2")]
NODES = [node("node-1"), node("node-2")]
STARTING = waiting("ContainerCreating")


def new_cart(status, **more):
    return pod("cart", status, age=6, **more)


def unplaced(**spec):
    return new_cart({"ready": False}, node="", phase="Pending", spec=spec)


def refused(message):
    failure = {"type": "ReplicaFailure", "status": "True", "message": message}
    return [deployment("cart", 1, 0, None, [failure | {"lastTransitionTime": ago(5)}], 0)]


# The objects, and then the suspect, its kind, and words that the summary must have.
FAULTS = {
    "too large": (
        with_event(
            unplaced(resources={"requests": {"cpu": "4"}}),
            "FailedScheduling",
            "0/2 nodes are available: 2 Insufficient cpu.",
        ),
        ("cart", "scheduling", "asks for 4 CPUs; the largest node has 2"),
    ),
    "missing claim": (
        with_event(unplaced(), "FailedScheduling", 'persistentvolumeclaim "data" not found'),
        ("cart", "volume", "the claim data does not exist"),
    ),
    "mount": (
        with_event(
            new_cart(STARTING, phase="Pending"),
            "FailedAttachVolume",
            'Multi-Attach error for volume "data"',
        ),
        ("cart", "volume", "Multi-Attach"),
    ),
    "image": (
        [new_cart(waiting("ErrImagePull", "manifest unknown"), phase="Pending")],
        ("cart", "image", "shop/cart:1 cannot be pulled (the registry has no such image)"),
    ),
    "secret": (
        [new_cart(waiting("CreateContainerConfigError", 'secret "db" not found'), phase="Pending")],
        ("cart", "config", 'secret "db" not found'),
    ),
    "account": (
        refused('pods "cart-" is forbidden: serviceaccount "cart" not found'),
        ("cart", "config", 'serviceaccount "cart" not found'),
    ),
    "quota": (
        refused('pods "cart-x" is forbidden: exceeded quota: team, requested: pods=1'),
        ("shop", "quota", "the quota team refuses the pods of cart"),
    ),
    "probe": (
        with_event(
            new_cart({"ready": False}, spec={"readinessProbe": {"httpGet": {"port": 8081}}}),
            "Unhealthy",
            "Readiness probe failed: dial tcp 10.0.0.4:8081: connect: connection refused",
        ),
        ("cart", "probe", "asks port 8081, but the container listens on 8080"),
    ),
    "crash loop": ([new_cart(crashing(2))], ("cart", "crash", "exits with code 2")),
    "OOM": (
        [new_cart(crashing(137, "OOMKilled"), spec={"resources": {"limits": {"memory": "64Mi"}}})],
        ("cart", "memory", "OOM-killed at its memory limit"),
    ),
    "eviction": (
        [
            deployment("cart", 1, 0),
            pod(
                "cart", {"ready": False}, phase="Failed", reason="Evicted", message="Over its limit"
            ),
        ],
        ("cart", "eviction", "was evicted: Over its limit"),
    ),
    "no replicas": ([deployment("cart", 0, 0)], ("cart", "scaled-down", "though web calls it")),
    "selector": (
        [pod("cart"), service("cart", selects="kart")],
        ("cart", "routing", "selects app=kart, but the pods have app=cart"),
    ),
    "target port": (
        [pod("cart"), service("cart", target=9090)],
        ("cart", "routing", "sends port 80 to 9090, but the container listens on 8080"),
    ),
    "stuck rollout": (
        [
            pod("cart"),
            deployment(
                "cart",
                conditions=[
                    {
                        "type": "Progressing",
                        "status": "False",
                        "reason": "ProgressDeadlineExceeded",
                        "message": 'ReplicaSet "cart-5c" has timed out progressing.',
                        "lastTransitionTime": ago(3),
                    }
                ],
            ),
        ],
        ("cart", "rollout", "timed out progressing"),
    ),
    "failed job": (
        [
            {
                "kind": "Job",
                "metadata": meta("migrate", 9),
                "status": {
                    "conditions": [
                        {
                            "type": "Failed",
                            "status": "True",
                            "reason": "BackoffLimitExceeded",
                            "message": "Job has reached the specified backoff limit",
                            "lastTransitionTime": ago(3),
                        }
                    ]
                },
            }
        ],
        ("migrate", "job", "BackoffLimitExceeded"),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_mismatch_and_a_command(investigate, tmp_path, fault):
    items, (suspect, kind, words) = FAULTS[fault]

    run = investigate("what is wrong?", *written(tmp_path, [*WEB, *NODES, *items]))

    assert (run.report["verdict"], run.cause) == ("incident", (suspect, kind))
    assert words in run.report["summary"]
    assert any("kubectl -n shop " in action["text"] for action in run.report["actions"])


def test_pods_that_are_down_on_one_node_are_its_fault(investigate, tmp_path):
    pods = [pod(name, crashing()) for name in ("cart", "stock", "mail")]
    items = [*WEB, *pods, node("node-1", ready=False), node("node-2")]

    run = investigate("what is wrong with web?", *written(tmp_path, items))

    assert [(s["service"], s["kind"]) for s in run.report["suspects"]] == [("node-1", "node")]
    assert {"cart", "stock", "mail"} <= set(run.report["suspects"][0]["affects"])


def test_a_caller_that_crashes_for_want_of_a_service_is_a_victim(investigate, tmp_path):
    web = [deployment("web", 1, 0, CALLS_CART), pod("web", crashing(), age=5, spec=CALLS_CART)]
    items = [*web, *NODES, pod("cart"), service("cart", selects="kart")]

    run = investigate("what is wrong with web?", *written(tmp_path, items))

    assert run.cause == ("cart", "routing")
    assert run.report["suspects"][0]["affects"] == ["web"]


def test_an_old_restart_and_a_finished_start_are_no_incident_and_no_all_clear(
    investigate, tmp_path
):
    cart, stock = pod("cart", exited(1, minutes=300)), pod("stock", age=9)
    start = event(stock, "Unhealthy", "Readiness probe failed: connection refused", 9, 8.5)
    items = [*WEB, *NODES, cart, service("cart"), stock, start]

    run = investigate("what is wrong with web?", *written(tmp_path, items))

    assert (run.report["verdict"], run.report["suspects"]) == ("inconclusive", [])
    assert "The cluster shows no fault" in run.report["summary"]
    assert run.report["coverage"][0]["checked"] == ["state"]


def test_a_fault_of_today_does_not_explain_last_night(investigate, tmp_path):
    items = [*WEB, *NODES, new_cart(crashing())]

    run = investigate("what was wrong last night at 22:00?", *written(tmp_path, items))

    assert (run.report["verdict"], run.report["suspects"]) == ("inconclusive", [])
    assert "only what is dated" in str(run.gaps)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("java.sql.SQLException: Access denied for user 'cart'@'10.0.0.4'", ("cart", "config")),
        ("Fatal error: can't open /data/dump.rdb: Permission denied", ("cart", "volume")),
        (
            "java.sql.SQLNonTransientConnectionException: Too many connections",
            ("mysql", "connection-pool"),
        ),
    ],
)
def test_the_last_lines_of_a_dump_decide_the_cause(investigate, tmp_path, line, cause):
    flags = written(tmp_path, [*WEB, *NODES, pod("mysql"), new_cart(crashing())])
    name = "container cart of pod shop/cart-7d9f8b6c4-x2x9q"
    log = f"\n==== START logs for {name} ====\n{line}\nFatal error. Exiting.\n"
    log += f"==== END logs for {name}\n"
    flags[1].write_text(flags[1].read_text() + log)

    run = investigate("what is wrong with web?", *flags)

    assert run.cause == cause
    assert line[-30:] in run.report["summary"]


def test_the_demo_has_a_cluster(investigate):
    question = "why did order-service fail last night at 22:00?"

    run = investigate(question, "--scenario", "kubernetes", "--no-model")

    assert run.cause == ("payment-service", "image")


def test_eval_scores_the_kinds_that_only_this_agent_has(tmp_path):
    for name, fault in (("right", "job"), ("wrong", "rollout"), ("unscored", "a bad migration")):
        (folder := tmp_path / "cases" / name).mkdir(parents=True)
        written(folder, [*WEB, *FAULTS["failed job"][0]])
        label = {"root_cause_service": "migrate", "fault": fault}
        (folder / "case.json").write_text(json.dumps(label))

    words = ["eval", str(tmp_path / "cases"), "--format", "json", "--jobs", "1"]
    cases = json.loads(CliRunner().invoke(app, words).stdout)["cases"]

    scores = {case["case"]: case["kind_right"] for case in cases}
    assert scores == {"right": True, "wrong": False, "unscored": None}
    assert {texts["kind"] for texts in advice().values()} <= {
        *Kind,
        *KubernetesAgent.kinds,
        "{kind}",
    }
