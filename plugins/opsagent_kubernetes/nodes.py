"""Checks of nodes, and of failures that belong to a node and not to the pods on it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from opsagent.plugin import Impact, counted, excerpt
from opsagent_kubernetes.cluster import Cluster, Key, Problem
from opsagent_kubernetes.model import Node, Pod
from opsagent_kubernetes.pods import MAX_QUOTE

# The kubelet's conditions that are bad if they hold, and those of node problem detectors.
_BAD_CONDITION = re.compile("(?i)pressure|unavailable|problem|deadlock|readonly|corrupt|unhealthy")
_RUNTIME = re.compile(
    r"(?i)\.sock\b|\bcni\b|network (?:plugin|is not ready)|setup network|container runtime"
)
_SYSTEM_PART = re.compile(
    r"kube-proxy|flannel|calico-node|cilium$|aws-node|weave-net|kindnet|node-?local-?dns"
)
# These follow from a pod's own settings, wherever it runs.
_OWN_CHECKS = ("missing-object", "cannot-start", "probe", "oom", "restart")
_MIN_WORKLOADS = 3
_SILENT_SECONDS = 60  # a kubelet reports a new pod within seconds


def with_node_problems(cluster: Cluster, problems: list[Problem]) -> list[Problem]:
    """Add each node's problem, in place of those of the pods that only suffer from it."""
    pods_on: defaultdict[str, list[Pod]] = defaultdict(list)
    for pod in cluster.snapshot.pods:
        if pod.node and pod.phase != "Succeeded":
            pods_on[pod.node].append(pod)
    problems_on = defaultdict(list)
    for problem in problems:
        if problem.pod and problem.pod.node and problem.check not in _OWN_CHECKS:
            problems_on[problem.pod.node].append(problem)
    nodes = {node.name: node for node in cluster.snapshot.nodes}
    found, echoes = [], set[int]()
    for name in sorted({*nodes, *pods_on}):
        node, pods, troubles = (
            nodes.get(name) or Node(kind="Node", name=name),
            pods_on[name],
            problems_on[name],
        )
        ongoing = [problem for problem in troubles if not problem.ended]
        if not (cause := next(_causes(cluster, node, pods, ongoing), None)):
            continue
        text, onset, inferred, is_down = cause
        troubles = (
            troubles if is_down else [p for p in troubles if p.check in ("eviction", "sandbox")]
        )
        hurt = [pod for pod in pods if (is_down and not (inferred and pod.ready))]
        victims = {*map(cluster.key_of, hurt), *(problem.key for problem in troubles)}
        stranded = _stranded(problems, node) if is_down else []
        victims |= {problem.key for problem in stranded}
        echoes |= set(map(id, (*troubles, *stranded)))
        text += f", with {counted(len(hurt), 'pod')} on it affected" if hurt else ""
        # A node that is being removed has been drained, and is not ready for a while.
        is_empty = (
            bool(cluster.snapshot.pods)
            and not victims
            and (node.cordoned or cluster.age(node) < 300)
        )
        impact = (
            Impact.DOUBT if is_empty else Impact.DOWN if is_down and victims else Impact.DEGRADED
        )
        found.append(
            Problem(
                "node",
                Key("", name),
                text,
                f"describe node {name}",
                onset,
                impact,
                inferred=inferred,
                explains=frozenset(victims),
            )
        )
    return found + [problem for problem in problems if id(problem) not in echoes]


def _stranded(problems: Sequence[Problem], node: Node) -> list[Problem]:
    """Return the problems of pods that have no node because this one is down."""
    lost = re.compile(r"node\.kubernetes\.io/(?:not-ready|unreachable)")
    return [
        problem
        for problem in problems
        if problem.check == "scheduling" and lost.search(problem.text)
        if problem.pod and _could_take(node, problem.pod)
    ]


def _could_take(node: Node, pod: Pod) -> bool:
    containers = [container for container in pod.spec.containers if not container.is_init]
    is_roomy = all(
        sum(container.requests.get(resource, 0) for container in containers) <= size
        for resource, size in node.allocatable.items()
    )
    return is_roomy and (not node.labels or pod.spec.node_selector.items() <= node.labels.items())


def _causes(
    cluster: Cluster, node: Node, pods: list[Pod], troubles: list[Problem]
) -> Iterator[tuple[str, float | None, bool, bool]]:
    """Yield what is wrong, its onset, whether that is inferred, and whether pods cannot run."""
    onset = min(filter(None, (problem.onset for problem in troubles)), default=None)
    if (ready := node.condition("Ready")) and not ready.holds:
        said = excerpt(ready.message or ready.reason, MAX_QUOTE).rstrip(".")
        yield "it is not ready" + (f" ({said})" if said else ""), ready.since or onset, False, True
    sandboxes = [problem for problem in troubles if problem.check == "sandbox"]
    if sandboxes and (_RUNTIME.search(sandboxes[0].text) or len({p.key for p in sandboxes}) > 1):
        yield f"it cannot start pods ({sandboxes[0].text})", onset, True, True
    for problem in troubles:
        if problem.key.namespace.startswith(("kube-", "calico")) and _SYSTEM_PART.search(
            problem.key.name
        ):
            yield (
                f"its {problem.key.name} does not work: {problem.text}",
                problem.onset,
                False,
                True,
            )
    silent = [
        pod
        for pod in pods
        if pod.phase == "Pending" and pod.detailed and cluster.age(pod) >= _SILENT_SECONDS
        if all(container.ready is None for container in pod.spec.containers)
    ]
    if len({cluster.key_of(pod) for pod in silent}) > 1:
        started = min(filter(None, (pod.created for pod in silent)), default=None)
        yield "its kubelet has not taken up the pods that it was given", started, True, True
    for condition in node.conditions:
        if condition.holds and _BAD_CONDITION.search(condition.type):
            is_down = condition.type == "NetworkUnavailable"
            yield f"it reports {condition.type}", condition.since, False, is_down
    failing = {problem.key for problem in troubles}
    elsewhere = (
        pod for key in failing for pod in cluster.pods[key] if pod.node not in ("", node.name)
    )
    is_alone = (
        all(pod.ready for pod in elsewhere)
        and any(p.ready and p.node != node.name for p in cluster.snapshot.pods)
        if len(failing) >= _MIN_WORKLOADS
        else False
    )
    if is_alone and len(troubles) >= 0.75 * len(pods):
        yield (
            f"{len(troubles)} of its {len(pods)} pods fail, while those on other nodes work",
            onset,
            True,
            True,
        )
