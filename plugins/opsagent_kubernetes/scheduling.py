"""Checks of a pod that has no node: what it asks for, its volumes, and the scheduler itself."""

import re
from collections.abc import Iterator
from dataclasses import replace

from opsagent.plugin import Unit, duration, excerpt, listed, quantity
from opsagent_kubernetes.cluster import GRACE_SECONDS, Cluster, Key, Problem
from opsagent_kubernetes.model import Pod, Storage
from opsagent_kubernetes.pods import MAX_QUOTE
from opsagent_kubernetes.values import shown

_UNSEEN_SECONDS = 30  # a working scheduler looks at a new pod within a second
_INSUFFICIENT = re.compile(r"Insufficient ([\w./-]*\w)")
# A quota with room for this much is not what keeps a claim from being created.
_USUAL_CLAIM = {"requests.storage": 10 * 2**30, "persistentvolumeclaims": 1}
_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")


def scheduling_problems(cluster: Cluster) -> Iterator[Problem]:
    for key, pods in cluster.pods.items():
        waiting = (
            pod for pod in pods if pod.phase == "Pending" and not (pod.node or pod.delete_by)
        )
        for pod in waiting:
            if pod.spec.scheduler != "gated" and (problem := _why_pending(cluster, key, pod)):
                yield problem


def _why_pending(cluster: Cluster, key: Key, pod: Pod) -> Problem | None:
    events, refused = cluster.events(pod, "FailedScheduling"), pod.condition("PodScheduled")
    onset = min(filter(None, [pod.created, *(event.first for event in events)]), default=None)
    waited = cluster.now - (onset or 0)
    if waited < GRACE_SECONDS:
        return None
    problem = Problem(
        "scheduling", key, "", f"describe pod {pod.name}", onset, cluster.impact_on(key), pod=pod
    )
    said = (events[0].message if events else refused.message if refused else "").partition(
        " preemption:"
    )[0]
    if not (events or refused):
        if not pod.detailed:
            return replace(problem, text=f"its pod {pod.name} is still pending", inferred=True)
        return _unseen(cluster, problem, pod) if waited >= _UNSEEN_SECONDS else None
    if volume := _claim_problem(cluster, problem, pod, said):
        return volume
    if re.search(r"(?i)PersistentVolumeClaim|volume (?:node|zone)|max volume count", said):
        return replace(problem, check="volume", text=excerpt(said, MAX_QUOTE).rstrip("."))
    # `describe` does not show a scheduling gate, which leaves no reason either.
    text = explain_refusal(said, _mismatch(cluster, pod, said))
    return replace(problem, text=text, inferred=not said)


def explain_refusal(said: str, mismatch: str = "") -> str:
    reasons = excerpt(said.partition("available: ")[2] or said, MAX_QUOTE).rstrip(". ")
    if not reasons:
        return mismatch or "no node will take its pod"
    return f"{mismatch} ({reasons})" if mismatch else f"no node will take its pod ({reasons})"


def _mismatch(cluster: Cluster, pod: Pod, said: str) -> str:
    """Compare what the pod asks for with what the nodes have."""
    nodes = [node for node in cluster.snapshot.nodes if not node.cordoned]
    wanted = pod.spec.node_selector
    if wanted and nodes and not any(wanted.items() <= node.labels.items() for node in nodes):
        labels = listed([f"{key}={value}" for key, value in wanted.items()])
        return f"it asks for a node with {labels}, and no usable node has that"
    for resource in _INSUFFICIENT.findall(said):
        asked = sum(c.requests.get(resource, 0) for c in pod.spec.containers if not c.is_init)
        largest = max((node.allocatable.get(resource, 0) for node in nodes), default=None)
        if asked and largest is not None:
            has = (
                shown(resource, largest).partition(" of ")[0].removesuffix("s").removesuffix(" CPU")
            )
            taken = ", but other pods have taken too much of it" if asked <= largest else ""
            return f"it asks for {shown(resource, asked)}; the largest node has {has}{taken}"
    return "every node is cordoned" if cluster.snapshot.nodes and not nodes else ""


def _unseen(cluster: Cluster, problem: Problem, pod: Pod) -> Problem:
    """Blame the scheduler for a pod that it has neither placed nor refused."""
    waited = f" for {duration(cluster.now - pod.created)}" if pod.created else ""
    if pod.spec.scheduler:
        text = f"it asks for the scheduler {pod.spec.scheduler}, which has not looked at it{waited}"
        return replace(problem, text=text)
    masters = [
        node.name
        for node in cluster.snapshot.nodes
        if node.labels.keys() & set(_CONTROL_PLANE)
        or node.labels.get("kubernetes.io/role") == "master"
    ]
    key = Key("", masters[0]) if len(masters) == 1 else Key("kube-system", "kube-scheduler")
    text = f"the pod {pod.name} has been neither placed nor refused{waited}"
    command = f"describe pod {pod.name} -n {pod.namespace}" if pod.namespace else problem.command
    return Problem(
        "scheduler",
        key,
        text,
        command,
        problem.onset,
        problem.impact,
        inferred=True,
        explains=frozenset({problem.key}),
    )


def _claim_problem(cluster: Cluster, problem: Problem, pod: Pod, said: str) -> Problem | None:
    if missing := re.search(r'persistentvolumeclaim "([^"]+)" not found', said):
        text = f"the claim {missing[1]} does not exist"
        quotas = (
            (quota, resource)
            for quota in cluster.snapshot.quotas
            for resource in quota.hard
            if quota.namespace == pod.namespace
            for ending, claim in _USUAL_CLAIM.items()
            if resource.endswith(ending)
            and quota.hard[resource] - quota.used.get(resource, 0) < claim
        )
        # A quota refuses a claim at once, and leaves no event of that.
        for quota, resource in quotas:
            text = (
                f"{problem.key.name} waits for the claim {missing[1]}, which does not exist, "
                f"and the quota {quota.name} allows {shown(resource, quota.hard[resource])}"
            )
            command = f"describe resourcequota {quota.name}"
            return Problem(
                "quota",
                Key(pod.namespace, pod.namespace),
                text,
                command,
                problem.onset,
                problem.impact,
                inferred=True,
                explains=frozenset({problem.key}),
            )
        return replace(problem, check="volume", text=text)
    claims = (
        claim
        for claim in cluster.snapshot.storage
        if claim.kind == "PersistentVolumeClaim" and claim.phase in ("Pending", "Lost")
        if claim.namespace == pod.namespace and (claim.name in pod.spec.claims or not pod.detailed)
    )
    # A claim that waits for its first pod is pending because of the pod, and not the reverse.
    if not re.search(r"(?i)volume", said) or not (claim := next(claims, None)):
        return None
    text = f"its claim {claim.name} is not bound{_why_unbound(cluster, claim)}"
    return replace(problem, check="volume", text=text, command=f"describe pvc {claim.name}")


def _why_unbound(cluster: Cluster, claim: Storage) -> str:
    if warnings := cluster.events(claim):
        return f": {excerpt(warnings[0].message, MAX_QUOTE)}"
    volumes = [volume for volume in cluster.snapshot.storage if volume.kind == "PersistentVolume"]
    volumes.sort(key=lambda volume: (volume.phase != "Available", -(volume.created or 0)))
    if not volumes:
        return ""
    best = volumes[0]
    name = f"the volume {best.name}"
    if best.phase != "Available":
        return (
            f": no volume is free, and {name} is {best.phase} for {best.claim or 'another claim'}"
        )
    if claim.storage_class != best.storage_class:
        asked, offered = claim.storage_class or "(none)", best.storage_class or "none"
        return f": it asks for the class {asked}, but {name} has {offered}"
    size = quantity(best.size or 0, Unit.BYTES)
    if claim.size and best.size and claim.size > best.size:
        return f": it asks for {quantity(claim.size, Unit.BYTES)}, but {name} has {size}"
    if not {*claim.modes} <= {*best.modes}:
        asked, offered = listed(list(claim.modes)), listed(list(best.modes))
        return f": it asks for {asked}, but {name} offers {offered}"
    if not claim.labels.items() <= best.labels.items():
        return f": its selector does not match the labels of {name}"
    return f": it does not match {name}, which has {size} and {listed(list(best.modes))}"
