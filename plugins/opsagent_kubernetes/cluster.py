"""A snapshot with its objects linked: pods to workloads, and events to what they are about."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from opsagent.plugin import Impact, Scope
from opsagent_kubernetes.model import (
    Address,
    Container,
    Event,
    Object,
    Pod,
    Service,
    Snapshot,
    Workload,
)

# The kubelet's back-off, and its limit on repeated events, both reach five minutes.
FRESH_SECONDS = 330
GRACE_SECONDS = 15  # for which a pod may be pending, refused or starting without alarm
_SUFFIX = "[bcdfghjklmnpqrstvwxz2456789]"
_GENERATED = re.compile(
    rf"(?:-{_SUFFIX}{{6,10}}|-\d{{8,10}})?-{_SUFFIX}{{5}}$|-\d+$|-{_SUFFIX}{{8,10}}$"
)


class Key(NamedTuple):
    """A workload, a node or a namespace."""

    namespace: str
    name: str


@dataclass(frozen=True)
class Problem:
    """What one check found."""

    check: str  # its table in advice.toml
    key: Key
    text: str  # the mismatch itself
    command: str  # the arguments of the kubectl command that shows it
    onset: float | None
    impact: Impact = Impact.DOWN
    ended: float | None = None
    inferred: bool = False
    explains: frozenset[Key] = frozenset()
    pod: Pod | None = None
    container: Container | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # for the placeholders of its advice


class Cluster:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.now = snapshot, snapshot.taken
        self._owners = {(w.namespace, f"{w.kind}/{w.name}"): w for w in snapshot.workloads}
        self._events: defaultdict[tuple[str, str], list[Event]] = defaultdict(list)
        for event in snapshot.events:
            self._events[event.namespace, event.about].append(event)
        self.pods: defaultdict[Key, list[Pod]] = defaultdict(list)
        for pod in snapshot.pods:
            self.pods[self.key_of(pod)].append(pod)
        self.parts: defaultdict[Key, list[Workload]] = defaultdict(list)  # with its replica sets
        for workload in snapshot.workloads:
            self.parts[self.key_of(workload)].append(workload)
        self.workloads = {key: parts[0] for key, parts in self.parts.items()}
        self.services = {Key(s.namespace, s.name): s for s in snapshot.services}

    @property
    def names(self) -> set[str]:
        """The names that a question may use."""
        keys = (*self.workloads, *self.pods, *map(self.key_of_event, self.snapshot.events))
        return {key.name for key in keys} | {node.name for node in self.snapshot.nodes}

    def key_of(self, item: Pod | Workload) -> Key:
        """Return the Deployment, StatefulSet, DaemonSet or CronJob that an object belongs to."""
        kind, _, name = item.owner.partition("/")
        if owner := self._owners.get((item.namespace, item.owner)):
            return self.key_of(owner) if owner.kind != item.kind else Key(item.namespace, name)
        if kind in ("ReplicaSet", "Job"):
            return Key(item.namespace, _GENERATED.sub("", name))
        if kind == "Node":  # a static pod, such as kube-scheduler-master
            return Key(item.namespace, item.name.removesuffix(f"-{name}"))
        is_generated = item.kind in ("Pod", "ReplicaSet")
        return Key(
            item.namespace, name or (_GENERATED.sub("", item.name) if is_generated else item.name)
        )

    def key_of_event(self, event: Event) -> Key:
        kind, _, name = event.about.partition("/")
        return Key(
            event.namespace,
            _GENERATED.sub("", name) if kind in ("pod", "replicaset", "job") else name,
        )

    def events(self, item: Object, *reasons: str) -> list[Event]:
        """Return an object's events with these reasons, or its warnings, the latest first."""
        events = self._events.get((item.namespace, f"{item.kind.lower()}/{item.name}"), ())
        # A StatefulSet's new pod has the name, and so the events, of the one before it.
        born = (item.created or 0) - FRESH_SECONDS / 5 if item.kind == "Pod" else 0
        wanted = (e for e in reversed(events) if (e.reason in reasons if reasons else e.is_warning))
        return [event for event in wanted if event.last >= born]

    def is_fresh(self, time: float | None) -> bool:
        return time is not None and self.now - time <= FRESH_SECONDS

    def is_after(self, scope: Scope) -> bool:
        """Return whether the question is about an earlier time than the snapshot shows."""
        return scope.end < self.now - FRESH_SECONDS

    def age(self, item: Object) -> float:
        return self.now - (item.created or 0)

    def impact_on(self, key: Key) -> Impact:
        """Return whether a workload has lost all of its pods, or some."""
        # No request waits for a Job.
        pods = self.pods.get(key, ())
        is_partial = any(pod.ready or pod.owner.startswith("Job/") for pod in pods)
        return Impact.DEGRADED if is_partial else Impact.DOWN

    def is_short(self, key: Key) -> bool:
        """Return whether a workload has fewer ready pods than it should."""
        workload = self.workloads.get(key)
        if workload and workload.desired is not None and workload.ready is not None:
            return workload.ready < workload.desired
        return not any(pod.ready for pod in self.pods.get(key, ()))

    def containers(self, key: Key) -> Sequence[Container]:
        """Return a workload's containers as its template has them, before any sidecar is added."""
        specs = (
            *(part.template for part in self.parts.get(key, ())),
            *(p.spec for p in self.pods.get(key, ())),
        )
        return next(
            (spec.containers for spec in specs if any(c.image for c in spec.containers)), ()
        )

    def labels(self, key: Key) -> list[Mapping[str, str]]:
        """Return each set of labels that a workload's pods have, or would have."""
        specs = [pod.spec for pod in self.pods.get(key, ()) if pod.spec.labels]
        specs = specs or [part.template for part in self.parts.get(key, ())[:1]]
        return list(
            {frozenset(spec.labels.items()): spec.labels for spec in specs if spec.labels}.values()
        )

    def behind(self, service: Service) -> list[Key]:
        """Return the workloads that a Service selects."""
        choices = [
            self._by_label.get((service.namespace, *pair), set())
            for pair in service.selector.items()
        ]
        keys = set.intersection(*choices) if choices else ()
        selector = service.selector.items()
        return sorted(
            key for key in keys if any(selector <= labels.items() for labels in self.labels(key))
        )

    def service_key(self, address: Address, namespace: str) -> Key | None:
        """Return the Service that a host name means, or None if it is not in this snapshot."""
        names = address.host.partition(".svc")[0].split(".")
        if len(names) == 1:
            return None if names[0] == "localhost" else Key(namespace, names[0])
        if Key(namespace, names[1]) in self.services and len(names) == 2:  # a StatefulSet's pod
            return Key(namespace, names[1])
        return Key(names[-1], names[-2]) if names[-1] in self.namespaces else None

    def addresses(self, key: Key) -> Iterable[Address]:
        return (address for container in self.containers(key) for address in container.addresses)

    @cached_property
    def keys(self) -> list[Key]:
        return sorted({*self.workloads, *self.pods})

    @cached_property
    def namespaces(self) -> set[str]:
        return {key.namespace for key in self.services}

    @cached_property
    def callees(self) -> dict[Key, set[Key]]:
        """The workloads that each one's variables point at."""
        callees = {}
        for key in self.keys:
            targets = filter(
                None, (self.service_key(a, key.namespace) for a in self.addresses(key))
            )
            behind = (
                (t in self.services and self.behind(self.services[t])) or [t] for t in targets
            )
            callees[key] = {
                k for keys in behind for k in keys if k in self.workloads or k in self.pods
            } - {key}
        return callees

    @cached_property
    def _by_label(self) -> dict[tuple[str, str, str], set[Key]]:
        index = defaultdict(set)
        for key in self.keys:
            for pair in (pair for labels in self.labels(key) for pair in labels.items()):
                index[key.namespace, *pair].add(key)
        return index
