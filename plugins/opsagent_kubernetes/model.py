"""The state of a cluster, which every source gives and recordings store, and the settings.

A value of None means that the source did not say. Times are Unix seconds.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from opsagent.plugin import Record

Json = dict[str, Any]  # an object as the API gives it


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Port(Part):
    number: int
    name: str = ""
    protocol: str = "TCP"
    target: str = ""  # a Service's: a container's port, by number or by name


class Probe(Part):
    kind: str  # liveness, readiness or startup
    protocol: str  # http, tcp, grpc or exec
    port: str = ""
    path: str = ""
    patience: float = 30  # seconds after the start at which it can fail for good


class Address(Part):
    """A host in a variable. No other part of a variable's value is kept."""

    variable: str
    host: str
    port: int | None = None
    port_name: str = ""  # by which an Ingress may choose a port


class Exit(Part):
    reason: str = ""
    code: int | None = None
    message: str = ""
    started: float | None = None
    finished: float | None = None


class Container(Part):
    name: str
    image: str = ""
    is_init: bool = False
    ports: tuple[Port, ...] = ()
    requests: dict[str, float] = {}
    memory_limit: float | None = None
    probes: tuple[Probe, ...] = ()
    addresses: tuple[Address, ...] = ()
    mounts: tuple[str, ...] = ()
    # The rest is its status in a pod.
    ready: bool | None = None
    restarts: int = 0
    running_since: float | None = None
    waiting: str = ""  # the reason, such as CrashLoopBackOff
    message: str = ""
    exit: Exit | None = None  # the latest


class Template(Part):
    labels: dict[str, str] = {}
    containers: tuple[Container, ...] = ()
    node_selector: dict[str, str] = {}
    claims: tuple[str, ...] = ()
    scheduler: str = ""


class Condition(Part):
    type: str
    holds: bool | None  # None for Unknown
    reason: str = ""
    message: str = ""
    since: float | None = None


class Object(Part):
    kind: str
    name: str
    namespace: str = ""
    created: float | None = None
    conditions: tuple[Condition, ...] = ()

    def condition(self, type_: str) -> Condition | None:
        return next((found for found in self.conditions if found.type == type_), None)


class Pod(Object):
    owner: str = ""  # such as ReplicaSet/cart-7d9f8b6c4
    node: str = ""
    phase: str = ""
    reason: str = ""
    message: str = ""
    ready: bool | None = None
    delete_by: float | None = None  # the end of its grace period, if it is being deleted
    detailed: bool = True  # false for a row of a table
    spec: Template = Template()

    @property
    def has_run(self) -> bool:
        """Whether it may once have worked, so that its creation does not date its trouble."""
        waits = all(c.waiting and not (c.restarts or c.exit) for c in self.spec.containers)
        return self.phase != "Pending" and not waits


class Workload(Object):
    """A Deployment, ReplicaSet, StatefulSet, DaemonSet or Job."""

    owner: str = ""
    desired: int | None = None
    ready: int | None = None
    existing: int | None = None
    template: Template = Template()


class Node(Object):
    labels: dict[str, str] = {}
    allocatable: dict[str, float] = {}
    cordoned: bool = False


class Service(Object):
    selector: dict[str, str] = {}
    ports: tuple[Port, ...] = ()
    has_endpoints: bool | None = None
    is_proxied: bool = True  # a headless Service, or an ExternalName, is only a name in the DNS


class Ingress(Object):
    backends: tuple[Address, ...] = ()  # `variable` holds the path


class Storage(Object):
    """A PersistentVolumeClaim or a PersistentVolume."""

    phase: str = ""
    size: float | None = None
    modes: tuple[str, ...] = ()
    storage_class: str = ""
    labels: dict[str, str] = {}  # a volume's labels, or the selector of a claim
    claim: str = ""  # the claim that holds a volume


class Quota(Object):
    used: dict[str, float] = {}
    hard: dict[str, float] = {}


class Event(Part):
    about: str  # such as pod/cart-7d9f8b6c4-x2x9q
    namespace: str = ""
    is_warning: bool
    reason: str
    message: str
    count: int = 1
    first: float
    last: float


class Rollout(Part):
    workload: str
    namespace: str
    time: float
    version: str | None = None  # the image's tag, if that changed
    previous: str | None = None
    differences: tuple[str, ...] = ()


class PodLog(Part):
    pod: str
    namespace: str
    lines: tuple[tuple[float, str], ...]


class Snapshot(Record):
    """A cluster's state. A request with the option `log` gets only that pod's last lines."""

    taken: float  # `time` is only the end of the span that was asked for
    context_flag: str = ""  # what kubectl needs to reach the same cluster
    pods: tuple[Pod, ...] = ()
    workloads: tuple[Workload, ...] = ()
    nodes: tuple[Node, ...] = ()
    services: tuple[Service, ...] = ()
    ingresses: tuple[Ingress, ...] = ()
    storage: tuple[Storage, ...] = ()
    quotas: tuple[Quota, ...] = ()
    events: tuple[Event, ...] = ()
    rollouts: tuple[Rollout, ...] = ()
    logs: tuple[PodLog, ...] = ()
    unread: tuple[str, ...] = ()  # the resources that the account may not list
    absent: tuple[str, ...] = ()  # the main resources that the files have none of


class KubernetesSettings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    enabled: bool | None = None  # by default, only if `context` is set
    context: str | None = None
    kubeconfig: Path | None = None
    namespaces: tuple[str, ...] = ()

    @property
    def is_wanted(self) -> bool:
        return bool(self.context) if self.enabled is None else self.enabled
