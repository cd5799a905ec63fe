"""The tools that a model may use on the cluster, and the checks of `opsagent doctor`."""

import re
from collections.abc import Iterable, Iterator

from opsagent.plugin import (
    Check,
    Context,
    Evidence,
    Feed,
    Host,
    Lead,
    OfService,
    Scope,
    SourceError,
    Status,
    Subject,
    Tool,
    ToolRefusedError,
    ToolResult,
    Wanted,
    counted,
    excerpt,
    listed,
    looked_up,
)
from opsagent_kubernetes.cluster import Cluster, Key
from opsagent_kubernetes.model import Event, Pod, Snapshot
from opsagent_kubernetes.sweep import kubectl, read_cluster, readiness_fact

_MAX_ROWS, _MAX_LINES, _MAX_LINE_LENGTH = 8, 12, 300
_ROLE_FIX = "Give the account the role in opsagent's docs/reference/kubernetes.md."


def cluster_tools(host: Host, lead: Lead) -> list[Tool]:
    def find(arguments: OfService) -> tuple[Cluster, Key, list[Pod]]:
        cluster, service = (
            read_cluster(host.feeds[0], lead.scope, lead.context),
            lead.service(arguments.service),
        )
        keys = (key for key in cluster.keys if service in lead.names.resolve(key.name))
        if not (
            key := next(
                (k for k in keys if host.namespace_of(service) in (None, k.namespace)), None
            )
        ):
            raise ToolRefusedError("The cluster has no workload of that name.")
        return cluster, key, sorted(cluster.pods.get(key, ()), key=_worst_first)

    def found(cluster: Cluster, key: Key, texts: Iterable[str], command: str) -> list[Evidence]:
        when = "now, which is after the window, " if cluster.is_after(lead.scope) else ""
        query = kubectl(cluster, key.namespace, command)
        return [looked_up(key.name, "state", f"{when}{text}", query) for text in texts]

    def pods(arguments: OfService) -> ToolResult:
        cluster, key, own = find(arguments)
        rows = found(cluster, key, map(_describe, own[:_MAX_ROWS]), "get pods -o wide")
        if cluster.is_after(lead.scope):
            return ToolResult(rows)
        return ToolResult([readiness_fact(cluster, key), *rows])

    def warnings(arguments: OfService) -> ToolResult:
        cluster, key, _ = find(arguments)
        events = [
            e
            for e in cluster.snapshot.events
            if e.is_warning and cluster.key_of_event(e) == key
            if e.first <= lead.scope.end or not cluster.is_after(lead.scope)
        ]
        command = kubectl(cluster, key.namespace, "get events --field-selector type=Warning")
        texts = _describe_warnings(events, lead.scope) or ["it has no warning"]
        return ToolResult([looked_up(key.name, "state", text, command) for text in texts])

    def last_lines(arguments: OfService) -> ToolResult:
        cluster, key, own = find(arguments)
        containers = [c for pod in own[:1] for c in pod.spec.containers] or cluster.containers(key)
        if not (own and containers):
            raise ToolRefusedError("That workload has no pod.")
        worst = min(containers, key=lambda container: (bool(container.ready), -container.restarts))
        wanted = Wanted(
            lead.scope.with_baseline, options={"log": f"{key.namespace}/{own[0].name}/{worst.name}"}
        )
        logs = [log for answer in host.feeds[0].read(wanted, lead.context) for log in answer.logs]
        latest = next((log.lines for log in logs if log.lines), ())
        lines = [
            f"it logged: {excerpt(text, _MAX_LINE_LENGTH)}" for _, text in latest[-_MAX_LINES:]
        ]
        command = f"logs {own[0].name} -c {worst.name}"
        none = f"the cluster gave no lines for {own[0].name}, though a log source may have some"
        return ToolResult(found(cluster, key, lines or [none], command))

    return [
        Tool(
            "pods",
            "A workload's pods: their nodes, readiness, restarts and exits.",
            OfService,
            pods,
        ),
        Tool(
            "warnings", "The latest warning events of a workload and its pods.", OfService, warnings
        ),
        Tool(
            "last_lines",
            "The last log lines of a workload's worst container.",
            OfService,
            last_lines,
        ),
    ]


def _describe_warnings(events: Iterable[Event], scope: Scope) -> list[str]:
    """Describe the latest warnings, each once however many pods or events repeat it."""
    alike: dict[tuple[str, str], list[Event]] = {}
    for event in sorted(events, key=lambda event: -event.last):
        # Each pod's warning has its own address.
        alike.setdefault((event.reason, re.sub(r"\d+\.[\d.:]+", "", event.message)), []).append(
            event
        )
    return [
        f"{listed(list(dict.fromkeys(e.about for e in same)), 2)} reported {same[0].reason} "
        f"{counted(sum(e.count for e in same), 'time')}, last at {scope.clock(same[0].last)}: "
        f"{excerpt(same[0].message, _MAX_LINE_LENGTH)}"
        for same in list(alike.values())[:_MAX_ROWS]
    ]


def _worst_first(pod: Pod) -> tuple[bool, bool]:
    """Put last the pods that have ended, which may be days old and have no log left."""
    return pod.phase in ("Succeeded", "Failed"), bool(pod.ready)


def _describe(pod: Pod) -> str:
    readiness = "ready" if pod.ready else "not ready"
    text = f"{pod.name} on {pod.node or 'no node'} is {pod.phase}, and {readiness}"
    for container in (c for c in pod.spec.containers if c.waiting or c.restarts):
        text += f"; {container.name} has {counted(container.restarts, 'restart')}"
        text += f", and waits in {container.waiting}" if container.waiting else ""
        text += f", and last exited with {container.exit.code}" if container.exit else ""
    return text


def check_access(feed: Feed[Snapshot], scope: Scope, context: Context) -> Iterator[Check]:
    """Say what the cluster holds, and what the account may not read."""
    try:
        cluster = read_cluster(feed, scope, context)
        for pod in cluster.snapshot.pods[:1]:  # a refusal leaves a gap
            feed.read(
                Wanted(scope.with_baseline, options={"log": f"{pod.namespace}/{pod.name}/"}),
                context,
            )
    except SourceError as error:
        yield Check.of_error(Subject.AGENTS, error)
        return
    snapshot = cluster.snapshot
    counts = (
        counted(len(cluster.keys), "workload"),
        counted(len(snapshot.pods), "pod"),
        counted(len(snapshot.nodes), "node"),
    )
    services = tuple(sorted({key.name for key in cluster.keys}))
    yield Check(
        Subject.AGENTS, Status.OK, f"{feed.name} has {listed(list(counts))}.", services=services
    )
    if snapshot.unread:
        text = f"{feed.name} does not let this account list {listed(list(snapshot.unread), 13)}."
        yield Check(Subject.AGENTS, Status.WARNING, text, _ROLE_FIX)
    for text in dict.fromkeys(gap.text for gap in context.gaps):
        fix = _ROLE_FIX if "this account" in text else "Check the name given to --namespace."
        yield Check(Subject.AGENTS, Status.WARNING, text, fix)
