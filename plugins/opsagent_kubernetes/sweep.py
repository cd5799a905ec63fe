"""Runs the checks on a snapshot, keeps the roots of what they find, and writes the evidence."""

import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files

from opsagent.plugin import (
    Assignment,
    Call,
    Change,
    ChangeKind,
    Context,
    Evidence,
    Fault,
    Feed,
    Finding,
    Gap,
    Host,
    Impact,
    Scope,
    Wanted,
    change_fact,
    counted,
    listed,
    placement_fact,
    state_fact,
)
from opsagent_kubernetes.cluster import FRESH_SECONDS, Cluster, Key, Problem
from opsagent_kubernetes.crashes import LogReader, with_last_words
from opsagent_kubernetes.history import event_problems
from opsagent_kubernetes.model import Snapshot
from opsagent_kubernetes.nodes import with_node_problems
from opsagent_kubernetes.pods import pod_problems
from opsagent_kubernetes.routing import routing_problems
from opsagent_kubernetes.scheduling import scheduling_problems
from opsagent_kubernetes.stalled import stalled_problems
from opsagent_kubernetes.workloads import workload_problems

# These say that a workload is in trouble, but not why. Any other check says more.
_VAGUE = ("crash", "unready", "dns", "restart", "rollout", "stalled", "unavailable", "warning")
_MAX_PROBLEMS, _MAX_NORMAL_FACTS, _MAX_PLACEMENTS = 200, 200, 500
_DAY = 86_400
# Every cluster has some of these for weeks. They count for this many seconds before the window.
_LINGERING = {"job": _DAY, "warning": 3600}


def sweep(host: Host, assignment: Assignment) -> Finding:
    scope = assignment.scope
    cluster = read_cluster(host.feeds[0], scope, assignment.context)
    problems = _problems(cluster, LogReader(host, assignment, cluster, []), scope)
    is_past = cluster.is_after(scope)
    facts = [_fault_fact(cluster, problem) for problem in problems[:_MAX_PROBLEMS]]
    troubled = {key for problem in problems for key in (problem.key, *problem.explains)}
    if not is_past:
        facts += _normal_facts(cluster, troubled, scope)
        facts += _placements(cluster) if host.metrics else ()
    facts += _rollout_facts(cluster, scope)
    calls = (Call(a.name, b.name) for a, callees in cluster.callees.items() for b in callees)
    gaps = tuple(_gaps(cluster, host.feeds[0].name, scope, is_past))
    return Finding(evidence=tuple(facts), calls=tuple(sorted(calls)), gaps=gaps)


def read_cluster(feed: Feed[Snapshot], scope: Scope, context: Context) -> Cluster:
    return Cluster(feed.read(Wanted(scope.with_baseline), context)[0])


def kubectl(cluster: Cluster, namespace: str, arguments: str) -> str:
    flag = f"-n {namespace}" if namespace and " -n " not in arguments else ""
    return " ".join(filter(None, ["kubectl", cluster.snapshot.context_flag, flag, arguments]))


def _problems(cluster: Cluster, reader: LogReader, scope: Scope) -> list[Problem]:
    """Return one problem for each workload, node or namespace that is a root, the worst first."""
    found = [*scheduling_problems(cluster), *pod_problems(cluster)]
    found += stalled_problems(cluster, found.copy())
    found = with_node_problems(cluster, found)
    found += workload_problems(cluster, scope.services, scope.with_baseline)
    found += routing_problems(cluster, reader.complains)
    found += event_problems(cluster)
    dated = filter(None, (_in_window(problem, cluster, scope) for problem in found))
    return _roots(cluster, _one_each(with_last_words(_one_each(dated), reader)))


def _in_window(problem: Problem, cluster: Cluster, scope: Scope) -> Problem | None:
    """Keep what held in the window. The present state says nothing of the past unless dated."""
    is_past = cluster.is_after(scope)
    onset = problem.onset and max(problem.onset, cluster.now - 365 * _DAY)
    if (is_past and (onset or cluster.now) > scope.end) or (
        problem.ended or scope.end
    ) < scope.start:
        return None
    if (
        problem.check in _LINGERING
        and (onset or scope.end) < scope.start - _LINGERING[problem.check]
    ):
        return None
    if problem.ended and not is_past and problem.check != "oom":  # it is over, so it is only a lead
        problem = replace(problem, impact=Impact.DOUBT)
    ended = problem.ended if problem.ended and problem.ended <= scope.end else None
    onset = onset and min(onset, ended or scope.end)
    return replace(problem, onset=onset, ended=ended)


def _one_each(problems: Iterable[Problem]) -> list[Problem]:
    """Keep each key's most telling problem, with the victims and the first onset of its like."""
    by_key = defaultdict(list)
    for problem in problems:
        by_key[problem.key].append(problem)
    chosen = []
    for group in by_key.values():
        best = min(
            group, key=lambda p: (p.impact is Impact.DOUBT, bool(p.ended), p.check in _VAGUE)
        )
        alike = [p for p in group if p.check == best.check and bool(p.ended) == bool(best.ended)]
        onset = min(filter(None, (problem.onset for problem in alike)), default=None)
        impact = min((problem.impact for problem in alike), key=list(Impact).index)
        explains = frozenset().union(*(problem.explains for problem in alike))
        chosen.append(replace(best, onset=onset, impact=impact, explains=explains))
    return chosen


def _roots(cluster: Cluster, problems: list[Problem]) -> list[Problem]:
    """Drop each vague problem that another explains, or that lies in a caller of a broken one."""
    firm = {problem.key: problem for problem in problems if problem.impact is not Impact.DOUBT}
    victims: defaultdict[Key, set[Key]] = defaultdict(set)
    echoes = set()
    for problem in problems:
        key, said = problem.key, problem.values.get("said", "")
        if problem.check not in _VAGUE and problem.impact is not Impact.DOUBT:
            continue
        for root in (root for root in firm.values() if root.key != key and root.key not in echoes):
            broken = {root.key, *root.explains}
            calls = broken & cluster.callees.get(key, set()) or any(
                k.name in said for k in broken - {key}
            )
            in_time = (root.onset or 0) <= (problem.onset or cluster.now) + FRESH_SECONDS
            if key in root.explains or (calls and root.impact is Impact.DOWN and in_time):
                victims[root.key] |= {key, *victims[key]}
                echoes.add(key)
                break
    roots = [
        replace(p, explains=p.explains | victims[p.key]) for p in problems if p.key not in echoes
    ]
    return sorted(
        roots, key=lambda p: (list(Impact).index(p.impact), -len(p.explains), -(p.onset or 0))
    )


@cache
def advice() -> Mapping[str, Mapping[str, str]]:
    return tomllib.loads(files(__package__).joinpath("advice.toml").read_text("utf-8"))


def _fault_fact(cluster: Cluster, problem: Problem) -> Evidence:
    key, texts = problem.key, dict(advice()[problem.check])
    command = kubectl(cluster, key.namespace, problem.command)
    values = {"name": key.name or "the namespace", **problem.values}
    texts = {part: text.format_map(values) for part, text in texts.items()}
    # What is vague may have a cause that the cluster does not show.
    inferred = problem.inferred or problem.check in ("unavailable", "rollout")
    fault = Fault(
        **texts | {"now": f"{texts['now']} To see it, run: {command}"},
        impact=problem.impact,
        explains=tuple(sorted(victim.name for victim in problem.explains - {key})),
        inferred=inferred,
    )
    return state_fact(
        values["name"],
        problem.text,
        command,
        fault,
        onset=problem.onset,
        ended=problem.ended,
        labels=_labels(key),
    )


def _labels(key: Key) -> dict[str, str]:
    return {"namespace": key.namespace} if key.namespace else {}


def readiness_fact(cluster: Cluster, key: Key) -> Evidence:
    pods = [pod for pod in cluster.pods.get(key, ()) if pod.phase not in ("Succeeded", "Failed")]
    workload = cluster.workloads.get(key)
    ready = sum(bool(pod.ready) for pod in pods) if pods or not workload else workload.ready or 0
    total = len(pods) if not workload or workload.desired is None else workload.desired
    command = kubectl(cluster, key.namespace, "get pods -o wide")
    return state_fact(
        key.name, f"{ready} of {counted(total, 'pod')} ready", command, labels=_labels(key)
    )


def _normal_facts(cluster: Cluster, troubled: set[Key], scope: Scope) -> Iterator[Evidence]:
    keys = sorted(cluster.keys, key=lambda key: key.name not in scope.services)
    for key in [key for key in keys if key not in troubled or key.name in scope.services][
        :_MAX_NORMAL_FACTS
    ]:
        yield readiness_fact(cluster, key)
    for node in cluster.snapshot.nodes:
        if (node.name in scope.services or not keys) and Key("", node.name) not in troubled:
            yield state_fact(node.name, "the node is ready", kubectl(cluster, "", "get nodes"))


def _placements(cluster: Cluster) -> Iterator[Evidence]:
    """Yield where each workload runs, by which a saturated node is linked to slow services."""
    placed = Counter(
        (key, pod.node) for key, pods in cluster.pods.items() for pod in pods if pod.node
    )
    for (key, node), count in placed.items() if len(placed) <= _MAX_PLACEMENTS else ():
        command = kubectl(cluster, key.namespace, "get pods -o wide")
        yield placement_fact(key.name, node, count, command, labels=_labels(key))


def _rollout_facts(cluster: Cluster, scope: Scope) -> Iterator[Evidence]:
    for rollout in cluster.snapshot.rollouts:
        if not scope.start - _DAY <= rollout.time <= scope.end:
            continue
        kind = ChangeKind.RELEASE if rollout.version else ChangeKind.CONFIGURATION
        kind = kind if rollout.differences else ChangeKind.RESTART
        change = Change(kind=kind, version=rollout.version, previous=rollout.previous)
        text = f"{change.described} at {scope.clock(rollout.time)}"
        text += (
            f", which changed {listed(list(rollout.differences))}" if rollout.differences else ""
        )
        key = Key(rollout.namespace, rollout.workload)
        command = kubectl(cluster, key.namespace, f"rollout history deployment/{key.name}")
        yield change_fact(
            key.name, text, command, change, rollout.time, blur=30, labels=_labels(key)
        )


def _gaps(cluster: Cluster, source: str, scope: Scope, is_past: bool) -> Iterator[Gap]:
    unread: Sequence[str] = cluster.snapshot.unread
    if unread:
        text = f"{source} does not let this account list {listed(list(unread), 13)}."
        yield Gap(text=text, blind=not {"pods", "events"}.isdisjoint(unread))
    if absent := cluster.snapshot.absent:
        yield Gap(text=f"The cluster's {listed(list(absent), 4)} are not in {source}.")
    if is_past:
        yield Gap(
            text=f"{source} shows the state at {scope.clock(cluster.now)}, and its events expire, "
            "so only what is dated in the window or before it was used."
        )
