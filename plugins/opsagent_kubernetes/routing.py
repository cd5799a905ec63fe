"""Checks of Services, Ingresses and addresses in variables that lead nowhere."""

from collections.abc import Callable, Iterator
from difflib import get_close_matches

from opsagent.plugin import Impact, listed
from opsagent_kubernetes.cluster import Cluster, Key, Problem
from opsagent_kubernetes.model import Address, Service

_MIN_LIKENESS = 0.85
_NO_SERVICE = "use-annotation"  # the port with which AWS's controller marks an action of its own

# Returns whether a workload's log says that it could not reach a host.
Complains = Callable[[Key, str], bool]


def routing_problems(cluster: Cluster, complains: Complains) -> Iterator[Problem]:
    for service in cluster.services.values():
        if service.selector:
            behind = cluster.behind(service)
            yield from (
                _wrong_ports(cluster, service, behind)
                if behind
                else _wrong_selector(cluster, service)
            )
    for key in cluster.keys if cluster.services else ():
        workload = cluster.workloads.get(key)
        for address in cluster.addresses(key) if not workload or workload.desired != 0 else ():
            yield from _wrong_address(cluster, key, address, complains)
    yield from _wrong_backends(cluster) if cluster.services else ()


def _labels(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _of_service(
    cluster: Cluster, service: Service, key: Key, text: str, inferred: bool = False
) -> Problem:
    # Nothing records when a Service was edited, so only a new one has a date.
    onset = service.created if cluster.age(service) <= 3600 else None
    text = f"the Service {service.name} {text}"
    return Problem(
        "service", key, text, f"describe service {service.name}", onset, inferred=inferred
    )


def _wrong_selector(cluster: Cluster, service: Service) -> Iterator[Problem]:
    """A Service with no pods is often a leftover, so it counts only beside its own workload."""
    key, selector = Key(service.namespace, service.name), service.selector
    if service.has_endpoints:
        return
    near = [key] if cluster.labels(key) else []
    if not near:
        served = {
            k
            for other in cluster.services.values()
            if other.namespace == key.namespace
            for k in cluster.behind(other)
        }
        unserved = (k for k in cluster.keys if k.namespace == key.namespace and k not in served)
        near = [
            k
            for k in unserved
            if k.name in key.name or key.name in k.name or k.name in selector.values()
        ]
    for owner in (owner for owner in near[:1] if cluster.labels(owner)):
        labels = cluster.labels(owner)[0]
        has = {name: labels[name] for name in selector if name in labels}
        lacks = [name for name in selector if name not in labels]
        found = f"have {_labels(has)}" if has else ""
        found += (" and " if has and lacks else "") + (
            f"lack the label {listed(lacks)}" if lacks else ""
        )
        yield _of_service(
            cluster,
            service,
            owner,
            f"selects {_labels(selector)}, but the pods {found}",
            owner != key,
        )


def _wrong_ports(cluster: Cluster, service: Service, behind: list[Key]) -> Iterator[Problem]:
    """A container need not declare its ports, so a Service counts only if none of its own fits."""
    key = min(behind, key=lambda key: key.name != service.name)
    pods = [pod for owner in behind for pod in cluster.pods.get(owner, ())]
    containers = [c for owner in behind for c in cluster.containers(owner)]
    containers += [c for pod in pods for c in pod.spec.containers]
    declared = [port for container in containers for port in container.ports]
    probed = {probe.port for container in containers for probe in container.probes}
    listens = listed(
        list(dict.fromkeys(str(p.number) for c in cluster.containers(key) for p in c.ports))
    )
    listens = f"the container listens on {listens}" if listens else "the container declares no port"
    is_named = any(port.name for port in declared) or service.has_endpoints is None
    is_dead = service.has_endpoints is False and any(pod.ready for pod in pods)
    mismatches = []
    for port in service.ports:
        fits = [own for own in declared if port.target in (str(own.number), own.name)]
        if not port.target or any(own.protocol == port.protocol for own in fits):
            return
        if fits:
            mismatches.append(
                f"sends {port.protocol} to port {port.target}, "
                f"but the container takes {fits[0].protocol} there"
            )
        elif port.target.isdecimal() and declared and port.target not in probed:
            mismatches.append(f"sends port {port.number} to {port.target}, but {listens}")
        elif not port.target.isdecimal() and containers and (is_named or is_dead):
            mismatches.append(
                f"sends port {port.number} to one named {port.target}, "
                f"but no port has that name, and {listens}"
            )
        else:
            return
    if mismatches and (pods or not cluster.snapshot.pods):
        # Beside a Service that works, this one may be for a port that is not declared.
        others = (
            s
            for s in cluster.services.values()
            if s is not service and s.namespace == key.namespace
        )
        is_extra = service.name != key.name and any(
            key in cluster.behind(other) for other in others
        )
        problem = _of_service(cluster, service, key, mismatches[0], inferred=not is_dead)
        if (
            is_dead
            or not is_extra
            or service.name
            in {a.host.split(".")[0] for k in cluster.keys for a in cluster.addresses(k)}
        ):
            yield problem


def _wrong_address(
    cluster: Cluster, key: Key, address: Address, complains: Complains
) -> Iterator[Problem]:
    if not (target := cluster.service_key(address, key.namespace)):
        return
    where = address.host + (f":{address.port}" if address.port else "")
    pods, workload = cluster.pods.get(key, []), cluster.workloads.get(key)
    onset = min(filter(None, (pod.created for pod in pods)), default=None)
    command = (
        f"describe {workload.kind.lower()} {key.name}"
        if workload
        else f"describe pod {pods[0].name}"
    )

    def of_variable(text: str, inferred: bool) -> Problem:
        text = f"its variable {address.variable} points at {where}, but {text}"
        return Problem("address", key, text, command, onset, inferred=inferred)

    if service := cluster.services.get(target):
        yield from _wrong_port(cluster, key, address, service, of_variable)
        return
    if target in cluster.workloads and target != key and address.port:
        yield _missing_service(cluster, target, f"{key.name} calls {where}")
        return
    # Applications come with addresses of parts that are never deployed, so this needs more.
    used = {cluster.service_key(other, key.namespace) for other in cluster.addresses(key)}
    names = [
        k.name
        for k in cluster.services
        if k.namespace == target.namespace and k not in used and k != key
    ]
    near = get_close_matches(target.name, names, 1, _MIN_LIKENESS)
    near += [name for name in names if target.name.startswith(f"{name}-")]
    confirmed = complains(key, target.name)
    if confirmed or (
        near
        and address.port
        in [p.number for p in cluster.services[Key(target.namespace, near[0])].ports]
    ):
        hint = f"; the nearest is {near[0]}" if near else ""
        yield of_variable(f"there is no such Service{hint}", inferred=not confirmed)


def _wrong_port(
    cluster: Cluster,
    key: Key,
    address: Address,
    service: Service,
    of_variable: Callable[..., Problem],
) -> Iterator[Problem]:
    """Check the port in a workload's variable against the Service that the variable names."""
    numbers = [port.number for port in service.ports]
    own_ports = {
        p.number
        for owner in cluster.behind(service)
        for c in cluster.containers(owner)
        for p in c.ports
    }
    if not service.is_proxied:  # the caller goes straight to the pod, or to another host
        if address.port and own_ports and address.port not in {*own_ports, *numbers}:
            listens = listed(list(map(str, sorted(own_ports))))
            yield of_variable(f"the pods behind that name listen on {listens}", inferred=True)
    elif address.port and numbers and address.port not in numbers:
        offers = f"offers only port {listed(list(map(str, numbers)))}"
        if address.port not in own_ports:
            yield of_variable(f"that Service {offers}", inferred=False)
        elif not own_ports & {*numbers} and (behind := cluster.behind(service)):
            yield _of_service(
                cluster,
                service,
                behind[0],
                f"{offers}, but {key.name} calls {address.host}:{address.port}",
                True,
            )


def _missing_service(cluster: Cluster, key: Key, caller: str) -> Problem:
    text, created = f"{caller}, but there is no Service {key.name}", cluster.workloads[key].created
    onset = created if cluster.now - (created or 0) <= 3600 else None
    # A quota refuses a Service at once, and leaves no event of that.
    for quota in (quota for quota in cluster.snapshot.quotas if quota.namespace == key.namespace):
        if 0 <= (hard := quota.hard.get("services", -1)) <= quota.used.get("services", 0):
            text += f", and the quota {quota.name} is used up at {hard:g} Services"
            namespace, command = (
                Key(key.namespace, key.namespace),
                f"describe resourcequota {quota.name}",
            )
            return Problem(
                "quota", namespace, text, command, onset, inferred=True, explains=frozenset({key})
            )
    return Problem("service", key, text, "get services", onset)


def _wrong_backends(cluster: Cluster) -> Iterator[Problem]:
    for ingress in cluster.snapshot.ingresses:
        for backend in ingress.backends:
            key = Key(ingress.namespace, backend.host)
            service = cluster.services.get(key)
            ports = service.ports if service and service.is_proxied else ()
            numbers = [port.number for port in ports]
            names = [port.name or "an unnamed one" for port in ports if port.target]
            if backend.port_name == _NO_SERVICE:
                continue
            if not service:
                why = "which does not exist"
            elif backend.port and numbers and backend.port not in numbers:
                offered = listed(list(map(str, numbers)))
                why = f"on port {backend.port}, but that offers only {offered}"
            elif backend.port_name and names and backend.port_name not in names:
                why = f"on the port {backend.port_name}, but that offers only {listed(names)}"
            else:
                continue
            text = f"the Ingress {ingress.name} sends {backend.variable} "
            text += f"to the Service {key.name}, {why}"
            owner = (
                key if numbers or key in cluster.workloads else Key(ingress.namespace, ingress.name)
            )
            onset = ingress.created if cluster.age(ingress) <= 3600 else None
            yield Problem(
                "ingress", owner, text, f"describe ingress {ingress.name}", onset, Impact.DEGRADED
            )
