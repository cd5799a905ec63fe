"""Finds problems in events alone: those of pods that are gone, or that the source does not show."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from opsagent.plugin import Impact, counted, excerpt
from opsagent_kubernetes.cluster import Cluster, Problem
from opsagent_kubernetes.model import Event
from opsagent_kubernetes.pods import MAX_QUOTE
from opsagent_kubernetes.workloads import refusal

# The check for an event's reason and message. The first that fits is used, and is the most telling.
_CHECKS = {
    r"NodeNotReady|ContainerGCFailed": "node",
    r"FailedCreate ": "refused",
    r"\w+ .*(?i:oom.?kill)|OOMKilling|SystemOOM": "oom",
    r"Failed\w* .*(?:(?:secret|configmap) \S+ not found|couldn.t find key)": "missing-object",
    r"(?:Failed|BackOff|ErrImage\w+|InspectFailed) .*(?:[Pp]ull|[Ii]mage)": "image",
    r"FailedScheduling .*(?i:volume)": "volume",
    r"FailedScheduling": "scheduling",
    r"FailedMount|FailedAttachVolume": "mount",
    r"FailedCreatePodSandBox": "sandbox",
    r"Evicted": "eviction",
    r"BackoffLimitExceeded|DeadlineExceeded": "job",
    r"BackOff": "crash",
    r"Unhealthy": "unready",
    r"\w*(?:Fail|Err|Unable|Exceed)": "warning",  # from any controller, such as a load balancer's
}
# A start-up brings warnings for a minute or two, so only those that last longer are trouble.
_MIN_SECONDS, _MIN_EVENTS = 150, 3
_ONCE_IS_ENOUGH = ("node", "oom", "eviction", "job")
_LEADS = ("unready", "warning")


def event_problems(cluster: Cluster) -> Iterator[Problem]:
    """Yield a problem for each workload's lasting warnings. It has ended if its pods are well."""
    grouped: defaultdict[tuple[object, str], list[Event]] = defaultdict(list)
    for event in cluster.snapshot.events:
        text = f"{event.reason} {event.message}"
        check = next((check for regex, check in _CHECKS.items() if re.match(regex, text)), None)
        if check and (check != "node" or event.about.startswith("node/")):
            grouped[cluster.key_of_event(event), check].append(event)
    order = list(dict.fromkeys(_CHECKS.values()))
    for (_, check), events in sorted(grouped.items(), key=lambda pair: order.index(pair[0][1])):
        if problem := _problem(cluster, check, events):
            yield problem


def _problem(cluster: Cluster, check: str, events: list[Event]) -> Problem | None:
    # Each pod's start-up is judged apart, or those of a rollout would add up.
    by_object = defaultdict(list)
    for event in events:
        by_object[event.about].append(event)
    events = max(by_object.values(), key=lambda own: (_lasts(own), own[-1].last))
    key, latest = (
        cluster.key_of_event(events[0]),
        max(events, key=lambda e: (len(e.message) > 40, e.last)),
    )
    first, last = min(e.first for e in events), max(e.last for e in events)
    is_shown = bool(cluster.snapshot.nodes if check == "node" else cluster.snapshot.pods)
    is_over = (is_shown and check != "warning") or not cluster.is_fresh(last)
    is_real = _lasts(events) or check in _ONCE_IS_ENOUGH
    if not is_real and (is_over or check in _LEADS):
        return None
    impact = Impact.DEGRADED if is_real and check not in _LEADS else Impact.DOUBT
    kind, _, name = latest.about.partition("/")
    command = f"get events --field-selector involvedObject.name={name}"
    if check == "refused":
        problem = refusal(key, latest.message, command, first, impact)
    else:
        times = counted(sum(event.count for event in events), "time")
        said = excerpt(latest.message, MAX_QUOTE).rstrip(".")
        text = f"the {kind} {name} reported {latest.reason} {times}: {said}"
        problem = Problem(check, key, text, command, first, impact)
    return replace(problem, ended=last if is_over else None, inferred=True)


def _lasts(events: list[Event]) -> bool:
    seconds = max(event.last for event in events) - min(event.first for event in events)
    return seconds >= _MIN_SECONDS and sum(event.count for event in events) >= _MIN_EVENTS
