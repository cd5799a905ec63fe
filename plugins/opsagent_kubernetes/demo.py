"""The demo's shop as a cluster: a Deployment, a Service and two pods for each application."""

from collections.abc import Iterator

import numpy as np

from opsagent.plugin import Simulation
from opsagent_kubernetes.files import FixedCluster
from opsagent_kubernetes.model import (
    Address,
    Condition,
    Container,
    Node,
    Pod,
    Port,
    Rollout,
    Service,
    Snapshot,
    Template,
    Workload,
)

_NAMESPACE, _NODES = "shop", ("node-1", "node-2")
_PORTS = (Port(number=8080, target="8080"),)
_WEEK = 7 * 86_400


def demo_cluster(shop: Simulation) -> FixedCluster:
    now = shop.kept.end
    releases = {release.service: release for release in shop.releases if release.time <= now}
    pods: list[Pod] = []
    workloads, services = [], []
    for name in shop.routes:
        release = releases.get(name)
        created = release.time if release else now - _WEEK
        container = _container(shop, name, release.version if release else "stable")
        template = Template(labels={"app": name}, containers=(container,))
        pods += _pods(name, template, created)
        workloads.append(
            Workload(
                kind="Deployment",
                name=name,
                namespace=_NAMESPACE,
                desired=len(_NODES),
                existing=len(_NODES),
                ready=len(_NODES) if container.ready else 0,
                template=template,
            )
        )
        services.append(
            Service(
                kind="Service",
                name=name,
                namespace=_NAMESPACE,
                selector={"app": name},
                ports=_PORTS,
            )
        )
    rollouts = (
        Rollout(
            workload=release.service,
            namespace=_NAMESPACE,
            time=release.time,
            version=release.version,
            previous=release.previous,
            differences=("the image",),
        )
        for release in releases.values()
    )
    ready = (Condition(type="Ready", holds=True),)
    snapshot = Snapshot(
        time=now,
        taken=now,
        pods=tuple(pods),
        workloads=tuple(workloads),
        services=tuple(services),
        nodes=tuple(Node(kind="Node", name=name, conditions=ready) for name in _NODES),
        rollouts=tuple(rollouts),
    )
    return FixedCluster("the demo's cluster", snapshot)


def _container(shop: Simulation, name: str, version: str) -> Container:
    """In this cluster, a service that is down is one whose image cannot be pulled."""
    is_down = bool(shop.down(name, np.array([shop.kept.end]))[0])
    image = f"registry.example/shop/{name}:{version}"
    callees = shop.callees.get(name, ())
    return Container(
        name=name,
        image=image,
        ports=_PORTS,
        addresses=tuple(Address(variable="UPSTREAM", host=c, port=8080) for c in callees),
        ready=not is_down,
        waiting="ImagePullBackOff" if is_down else "",
        message=f'Back-off pulling image "{image}": not found' if is_down else "",
    )


def _pods(name: str, template: Template, created: float) -> Iterator[Pod]:
    is_ready = template.containers[0].ready
    for number, node in enumerate(_NODES):
        yield Pod(
            kind="Pod",
            name=f"{name}-7d9f8b6c4-x2x9{'qz'[number]}",
            namespace=_NAMESPACE,
            created=created,
            owner=f"ReplicaSet/{name}-7d9f8b6c4",
            node=node,
            phase="Running" if is_ready else "Pending",
            ready=is_ready,
            spec=template,
        )
