"""Checks of a pod that does not work, whatever the reason. They catch what no other check names."""

from collections.abc import Iterator

from opsagent.plugin import Impact, excerpt
from opsagent_kubernetes.cluster import FRESH_SECONDS, Cluster, Key, Problem
from opsagent_kubernetes.model import Pod
from opsagent_kubernetes.pods import MAX_QUOTE


def stalled_problems(cluster: Cluster, known: list[Problem]) -> Iterator[Problem]:
    """Yield a problem for each pod that has failed or is stuck, unless it has one in `known`."""
    explained = {id(problem.pod) for problem in known if not problem.ended}
    for key, pods in cluster.pods.items():
        for pod in pods:
            if id(pod) in explained or pod.phase == "Succeeded":
                continue
            check = _failed if pod.phase == "Failed" and not pod.delete_by else _stuck
            if problem := check(cluster, key, pod):
                yield problem


def _stuck(cluster: Cluster, key: Key, pod: Pod) -> Problem | None:
    state, onset = _stuck_state(pod)
    if not state or cluster.now - (onset or pod.created or cluster.now) <= FRESH_SECONDS:
        return None
    text = f"its pod {pod.name} {state}"
    impact = cluster.impact_on(key) if cluster.is_short(key) else Impact.DOUBT
    command = f"describe pod {pod.name}"
    return Problem("stalled", key, text, command, onset, impact, inferred=True, pod=pod)


def _stuck_state(pod: Pod) -> tuple[str, float | None]:
    """Return the state that a pod should soon leave, or "", and when that began."""
    ready, containers = pod.condition("Ready"), pod.spec.containers
    if pod.delete_by:
        return "is stuck in Terminating", pod.delete_by
    if pod.spec.scheduler == "gated" and not pod.owner.startswith("Job/"):  # a Job may be queued
        return "is held by a scheduling gate", pod.created
    if pod.ready is not False or (pod.phase == "Pending" and not pod.node):
        return "", None
    since = ready.since if ready and ready.since else None if pod.has_run else pod.created
    if running := [c for c in containers if c.is_init and c.running_since]:
        return f"waits for its init container {running[0].name}", running[0].running_since
    if waiting := [c.waiting for c in containers if c.waiting]:
        return f"is stuck in {waiting[0]}", since
    if pod.phase != "Running":
        return f"is still {pod.phase or 'not running'}", since
    if all(c.ready for c in containers if not c.is_init):
        said = ready and excerpt(ready.message or ready.reason, MAX_QUOTE).rstrip(".")
        return "is not ready, though its containers are" + (f" ({said})" if said else ""), since
    return "", None


def _failed(cluster: Cluster, key: Key, pod: Pod) -> Problem | None:
    """A failed pod is kept for days, so it still matters only if nothing has taken its place."""
    workload, pods = cluster.workloads.get(key), cluster.pods[key]
    if workload and workload.kind == "Job":  # a Job tries again, and its own condition decides
        return None
    exits = [c.exit for c in pod.spec.containers if c.exit and (c.exit.code or c.exit.reason)]
    last = max(exits, key=lambda ended: bool(ended.code), default=None)
    dated = pod.condition("DisruptionTarget") or pod.condition("Ready")
    times = [event.last for event in cluster.events(pod, "Evicted")]
    known = [*times, dated.since if dated else None, last.finished if last else None]
    when = next(filter(None, known), None)
    live = sum(other.phase != "Failed" for other in pods)
    is_missed = bool(workload and cluster.is_short(key) and live < (workload.desired or 0))
    if live and not is_missed:
        when = when or pod.created
    why = pod.reason or (last.reason if last else "")
    how = "was evicted" if why == "Evicted" else f"ended with {why or 'a failure'}"
    return Problem(
        "eviction" if why == "Evicted" else "stalled",
        key,
        f"its pod {pod.name} {how}: {excerpt(pod.message, MAX_QUOTE)}".strip(": ."),
        f"describe pod {pod.name}",
        when,
        cluster.impact_on(key) if is_missed else Impact.DOUBT,
        ended=None if is_missed else when,
        pod=pod,
    )
