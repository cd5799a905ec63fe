"""Checks of what the controllers could not do: create pods, finish a rollout, or run a job."""

import re
from collections.abc import Collection, Iterator

from opsagent.plugin import Impact, Span, excerpt
from opsagent_kubernetes.cluster import GRACE_SECONDS, Cluster, Key, Problem
from opsagent_kubernetes.model import Workload
from opsagent_kubernetes.pods import MAX_QUOTE

_QUOTA = re.compile(r"(?:exceeded|failed) quota: ([\w.-]*\w)[,:] (.*)")
_ACCOUNT = re.compile(r'serviceaccount "[^"]+" not found')


def workload_problems(cluster: Cluster, asked: Collection[str], span: Span) -> Iterator[Problem]:
    """Yield the problems of whole workloads. `span` is the window with its baseline."""
    served = {key for service in cluster.services.values() for key in cluster.behind(service)}
    called = {callee for callees in cluster.callees.values() for callee in callees}
    for key, workload in cluster.workloads.items():
        if workload.kind == "Job":
            yield from _failed_job(cluster, key)
        elif workload.desired == 0 and workload.kind in ("Deployment", "StatefulSet"):
            is_needed = key in called or key.name in asked
            yield from _scaled_down(cluster, key, span, is_needed, key in served)
        yield from _refused(cluster, key)
        yield from _stuck(cluster, key, workload)


def refusal(key: Key, message: str, command: str, onset: float | None, impact: Impact) -> Problem:
    """Return the problem of a workload whose pod the API server would not create."""
    if quota := _QUOTA.search(message):
        text = (
            f"the quota {quota[1]} refuses the pods of {key.name} ({excerpt(quota[2], MAX_QUOTE)})"
        )
        namespace, command = Key(key.namespace, key.namespace), f"describe resourcequota {quota[1]}"
        return Problem("quota", namespace, text, command, onset, impact, explains=frozenset({key}))
    if account := _ACCOUNT.search(message):
        return Problem("missing-object", key, account[0], command, onset, impact)
    reason = excerpt(message.partition("forbidden: ")[2] or message, MAX_QUOTE)
    return Problem("refused", key, reason, command, onset, impact)


def _refused(cluster: Cluster, key: Key) -> Iterator[Problem]:
    for part in reversed(cluster.parts[key]):  # a replica set says more than its Deployment
        events, failure = cluster.events(part, "FailedCreate"), part.condition("ReplicaFailure")
        if part.desired is None or part.existing is None:
            pods = (p for p in cluster.pods.get(key, ()) if p.phase not in ("Succeeded", "Failed"))
            is_short = any(cluster.is_fresh(event.last) for event in events) and not any(pods)
        else:
            is_short = part.existing < part.desired
        said = events[0].message if events else failure.message if failure and failure.holds else ""
        times = [*(event.first for event in events), failure.since if failure else None]
        onset = min(filter(None, times), default=part.created)
        if is_short and said and cluster.now - (onset or 0) >= GRACE_SECONDS:
            yield refusal(
                key,
                said,
                f"describe {part.kind.lower()} {part.name}",
                onset,
                cluster.impact_on(key),
            )
            return


def _scaled_down(
    cluster: Cluster, key: Key, span: Span, is_needed: bool, is_served: bool
) -> Iterator[Problem]:
    """Many workloads are parked on purpose, so one counts if it is needed, or was just stopped."""
    workload = cluster.workloads[key]
    scalings = cluster.events(workload, "ScalingReplicaSet")
    onset = scalings[0].last if scalings else None
    is_recent = (onset or workload.created or 0) >= span.start - 3600
    if is_needed or (is_served and is_recent):
        callers = sorted(
            caller.name for caller, callees in cluster.callees.items() if key in callees
        )
        user = f"{callers[0]} calls it" if callers else "a Service selects it" if is_served else ""
        text = f"its {workload.kind} asks for 0 replicas" + (f", though {user}" if user else "")
        onset = onset or (workload.created if is_recent else None)
        command = f"describe {workload.kind.lower()} {key.name}"
        yield Problem("scaled-down", key, text, command, onset, inferred=not is_needed)


def _stuck(cluster: Cluster, key: Key, workload: Workload) -> Iterator[Problem]:
    """Yield a problem that counts only if no check says more about the workload."""
    command, progress = (
        f"describe {workload.kind.lower()} {key.name}",
        workload.condition("Progressing"),
    )
    if progress and progress.reason == "ProgressDeadlineExceeded":
        text = (
            excerpt(progress.message, MAX_QUOTE).rstrip(".")
            or "it has passed its progress deadline"
        )
        impact = Impact.DEGRADED if workload.ready else Impact.DOWN
        yield Problem("rollout", key, text, command, progress.since, impact)
    elif workload.desired and cluster.is_short(key) and cluster.age(workload) > 300:
        available, pods = workload.condition("Available"), cluster.pods.get(key, ())
        if workload.ready is None or any(cluster.age(pod) < 300 for pod in pods):
            return
        text = f"{workload.ready} of its {workload.desired} replicas are ready"
        onset = available.since if available and not available.holds else None
        ready = sum(bool(pod.ready) for pod in pods)
        if not (workload.ready or ready):
            yield Problem("unavailable", key, text, command, onset, inferred=True)
        elif ready < workload.desired:  # it may have been scaled up a moment ago
            yield Problem("stalled", key, text, command, onset, Impact.DOUBT, inferred=True)


def _failed_job(cluster: Cluster, key: Key) -> Iterator[Problem]:
    """Check the latest finished run, as a later success mends a CronJob."""
    runs = (
        job for job in cluster.parts[key] if job.condition("Failed") or job.condition("Complete")
    )
    job = max(runs, key=lambda job: (job.created or 0, job.name), default=None)
    if job and (failed := job.condition("Failed")) and failed.holds:
        events = cluster.events(job)
        onset = failed.since or (events[0].last if events else job.created)
        text = f"{job.name} ended with {failed.reason or 'a failure'}"
        exits = [
            c.exit
            for pod in cluster.pods.get(key, ())
            for c in pod.spec.containers
            if c.exit and c.exit.code
        ]
        text += f"; its pod exited with code {exits[-1].code} ({exits[-1].reason})" if exits else ""
        yield Problem("job", key, text, f"logs job/{job.name}", onset, Impact.DEGRADED)
