"""Checks of a pod that was given a node: its images, mounts, settings, probes and exits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opsagent.plugin import Impact, Unit, counted, duration, excerpt, listed, quantity
from opsagent_kubernetes.cluster import FRESH_SECONDS, GRACE_SECONDS, Cluster, Key, Problem
from opsagent_kubernetes.model import Container, Event, Pod, Probe

# The reasons for which a container waits that are errors, such as ErrImagePull.
_IMAGE_ERROR = re.compile("Image|Registry|Signature")
_START_ERROR = re.compile(rf"{_IMAGE_ERROR.pattern}|Err|Failed")
_MOUNT_REASONS = ("FailedMount", "FailedAttachVolume", "FailedMapVolume")
_PULL_FAILURES = {
    r"no space left": "the node's disk is full",
    r"match\w* (?:for platform|manifest for)": "it is not built for the node's platform",
    r"no such host|server misbehaving|lookup \S+ on": "the registry's name does not resolve",
    r"too ?many ?requests|\b429\b": "the registry limits the rate of pulls",
    r"denied|unauthorized|forbidden|\b40[13]\b|no basic auth": (
        "the registry refused the credentials, or has no such repository"
    ),
    r"not ?found|manifest unknown": "the registry has no such image",
    r"x509|certificate": "the registry's certificate is not trusted",
    r"timeout|refused|deadline|unreachable": "the registry cannot be reached",
}
_MISSING_OBJECT = re.compile(r'(?i)(?:secret|configmap)s? "[^"]+" not found|couldn.t find key .*')
_OUT_OF_MEMORY = re.compile(r"(?i)OOM.?kill|memory limit too low")
_KILLED_CODES = (None, 0, 2, 137, 143)  # what a process exits with when the kubelet stops it
_MESH_PORTS = ("15020", "15021", "4191")  # a sidecar's, which takes over the probes
_HASTY_SECONDS = 15  # few processes answer sooner after their start
MAX_QUOTE = 200


def pod_problems(cluster: Cluster) -> Iterator[Problem]:
    for key, pods in cluster.pods.items():
        for pod in pods:
            if (
                pod.phase not in ("Succeeded", "Failed")
                and not pod.delete_by
                and pod.spec.containers
            ):
                yield from _PodCheck(cluster, key, pod).problems()


def pull_failure(message: str) -> str:
    # An image's name or an address may hold any word, such as 429.
    message = re.sub(r'"\S*"|\S*\w[/.:]\w\S*', "…", message)
    reasons = (text for regex, text in _PULL_FAILURES.items() if re.search(regex, message, re.I))
    return next(reasons, "")


@dataclass(frozen=True)
class _PodCheck:
    cluster: Cluster
    key: Key
    pod: Pod

    def problems(self) -> Iterator[Problem]:
        """Yield the pod's first problem. Each later step of its start depends on the earlier."""
        pod = self.pod
        steps = [self._cannot_start, self._dies]
        steps += [] if pod.owner.startswith("Job/") else [self._unready, self._restarted]
        found = (problem for step in steps for c in pod.spec.containers if (problem := step(c)))
        if problem := self._no_sandbox() or next(found, None):
            yield problem

    def _problem(
        self, check: str, text: str, container: Container | None, *events: Event
    ) -> Problem:
        pod, ready = self.pod, self.pod.condition("Ready")
        unready = ready.since if ready and not ready.holds else None
        # An older pod may have worked for days, so its creation would blame it for last night.
        created = None if pod.has_run and self.cluster.age(pod) > 3600 else pod.created
        onset = min((event.first for event in events), default=unready or created)
        impact = self.cluster.impact_on(self.key)
        command = f"describe pod {pod.name}"
        return Problem(check, self.key, text, command, onset, impact, pod=pod, container=container)

    def _no_sandbox(self) -> Problem | None:
        """Check what comes before any container: the volumes and the pod's sandbox."""
        pod = self.pod
        started = any(
            c.running_since or c.exit or _START_ERROR.search(c.waiting) for c in pod.spec.containers
        )
        if pod.ready or started or self.cluster.age(pod) < GRACE_SECONDS:
            return None
        for event in self.cluster.events(
            pod, *_MOUNT_REASONS, "FailedCreatePodSandBox", "NetworkNotReady"
        )[:1]:
            text = excerpt(event.message, MAX_QUOTE)
            if missing := _MISSING_OBJECT.search(event.message):
                return self._problem("missing-object", missing[0], None, event)
            if event.reason in _MOUNT_REASONS:
                return self._problem("mount", text, None, event)
            if _OUT_OF_MEMORY.search(event.message):
                smallest = min(pod.spec.containers, key=lambda c: c.memory_limit or float("inf"))
                return self._problem(
                    "oom", f"it is killed as it starts{_limit_of(smallest)}", None, event
                )
            return self._problem("sandbox", text, None, event)
        return None

    def _cannot_start(self, container: Container) -> Problem | None:
        events = self.cluster.events(self.pod, "Failed", "FailedToRetrieveImagePullSecret")
        said = " ".join([container.message, *(event.message for event in events)])
        if _IMAGE_ERROR.search(container.waiting):
            image = container.image or next(iter(re.findall(r'image "([^"]+)"', said)), "its image")
            secret = re.search(r"image pull secrets \(([^)]+)\)", said)
            why = f"the pull secret {secret[1]} does not exist" if secret else pull_failure(said)
            return self._problem(
                "image",
                f"{image} cannot be pulled ({why or container.waiting})",
                container,
                *events,
            )
        if not _START_ERROR.search(container.waiting):
            return None
        if missing := _MISSING_OBJECT.search(container.message) or _MISSING_OBJECT.search(said):
            return self._problem(
                "missing-object", excerpt(missing[0], MAX_QUOTE), container, *events
            )
        if _OUT_OF_MEMORY.search(said):
            return self._problem(
                "oom", f"it is killed as it starts{_limit_of(container)}", container, *events
            )
        text = excerpt(container.message or said.strip() or container.waiting, MAX_QUOTE)
        return self._problem("cannot-start", text, container, *events)

    def _dies(self, container: Container) -> Problem | None:
        """Check a container that is restarted again and again, or is down after an exit."""
        ended, cluster = container.exit, self.cluster
        recent = bool(ended and cluster.is_fresh(ended.finished))
        killed = [
            e
            for e in cluster.events(self.pod, "Killing")
            if "probe" in e.message and container.name in e.message
        ]
        is_oom = bool(
            ended and (ended.reason == "OOMKilled" or _OUT_OF_MEMORY.search(ended.message))
        )
        # One that is ready between its deaths counts only if the cause is sure to strike again.
        repeats = container.restarts > 1 and recent and (not container.ready or is_oom or killed)
        is_down = (
            recent and not container.ready and (is_oom or killed or not container.running_since)
        )
        is_done = container.is_init and ended and not ended.code and not container.waiting
        is_job = self.pod.owner.startswith("Job/")  # whose containers are meant to exit
        loops = container.waiting == "CrashLoopBackOff"
        if is_done or not (loops or (not is_job and (repeats or is_down))):
            return None
        restarts = counted(container.restarts, "restart")
        who = f"its {'init ' * container.is_init}container {container.name}".rstrip()
        events = cluster.events(self.pod, "BackOff")
        if is_oom:
            problem = self._problem(
                "oom",
                f"{who} was OOM-killed{_limit_of(container)}, with {restarts}",
                container,
                *events,
            )
        elif (not ended or ended.code in _KILLED_CODES) and (
            probe := self._failing_probe(container, "liveness", "startup", killed=bool(killed))
        ):
            times = counted(container.restarts, "time")
            problem = replace(probe, text=f"{probe.text}; the kubelet has restarted it {times}")
        else:
            code = (
                f"exits with code {ended.code}"
                if ended and ended.code is not None
                else "keeps exiting"
            )
            said = f" ({excerpt(ended.message, MAX_QUOTE)})" if ended and ended.message else ""
            problem = self._problem(
                "crash", f"{who} {code}{said}, with {restarts}", container, *events
            )
            named = f" -c {container.name}" if container.name else ""
            problem = replace(problem, command=f"logs {self.pod.name}{named} --previous")
        if self.pod.created and cluster.age(self.pod) <= _time_to_restart(container):
            problem = replace(problem, onset=self.pod.created)  # it has never stayed up
        # A single replica that is up between its deaths is still down for most of the time.
        alone = len(cluster.pods[self.key]) == 1 and not is_job
        return replace(problem, impact=Impact.DOWN) if alone else problem

    def _unready(self, container: Container) -> Problem | None:
        if (
            container.ready is not False
            or container.is_init
            or container.waiting
            or self.pod.phase != "Running"
        ):
            return None
        running = self.cluster.now - (container.running_since or self.pod.created or 0)
        patience = max(
            (probe.patience for probe in self._probes(container) if probe.kind != "liveness"),
            default=0,
        )
        problem = self._failing_probe(container, "readiness", "startup")
        if problem and problem.check != "unready" and running >= GRACE_SECONDS:
            return problem
        if running < max(patience, GRACE_SECONDS) + (0 if problem else FRESH_SECONDS):
            return None
        return problem or self._problem(
            "unready", f"it has run for {duration(running)}, but is not ready", container
        )

    def _restarted(self, container: Container) -> Problem | None:
        """Note an exit that the container has recovered from, unless it was part of its start."""
        ended, pod = container.exit, self.pod
        if not (ended and ended.finished and container.restarts):
            return None
        is_oom = ended.reason == "OOMKilled"
        ran = ended.finished - (ended.started or pod.created or 0)
        if container.is_init or (
            ran < 2 * 60 and ended.finished - (pod.created or 0) < FRESH_SECONDS and not is_oom
        ):
            return None
        code = "" if ended.code is None else f" with code {ended.code}"
        how = f"was OOM-killed{_limit_of(container)}" if is_oom else f"exited{code}"
        who = f"its container {container.name}".rstrip()
        problem = self._problem(
            "oom" if is_oom else "restart",
            f"{who} {how}, and was restarted",
            container,
        )
        impact = Impact.DEGRADED if is_oom else Impact.DOUBT
        return replace(
            problem,
            onset=ended.finished,
            ended=max(ended.finished, container.running_since or 0),
            impact=impact,
        )

    def _probes(self, container: Container) -> tuple[Probe, ...]:
        """Return the probes as they were written, if a mesh has pointed them at its sidecar."""
        if not any(probe.port in _MESH_PORTS for probe in container.probes):
            return container.probes
        written = (c.probes for c in self.cluster.containers(self.key) if c.name == container.name)
        return next(written, container.probes)

    def _failing_probe(
        self, container: Container, *kinds: str, killed: bool = False
    ) -> Problem | None:
        failures = self.cluster.events(self.pod, "Unhealthy")
        for probe in (probe for probe in self._probes(container) if probe.kind in kinds):
            events = [event for event in failures if event.message.lower().startswith(probe.kind)]
            said = events[0].message.partition(": ")[2] if events else ""
            if mismatch := self._probe_mismatch(probe, container, said, kills="liveness" in kinds):
                if events or killed or not failures:
                    return self._problem(
                        "probe", f"its {probe.kind} probe {mismatch}", container, *events
                    )
            elif events and (killed or "liveness" not in kinds):
                text = f"its {probe.kind} probe fails: {excerpt(said, MAX_QUOTE)}"
                return replace(self._problem("unready", text, container, *events), inferred=True)
        return None

    def _probe_mismatch(self, probe: Probe, container: Container, said: str, kills: bool) -> str:
        """Return how a probe is itself wrong, or "" if the process may be at fault."""
        containers = self.cluster.containers(self.key) or (container,)
        own = [str(port.number) for c in containers if c.name == container.name for port in c.ports]
        declared = {
            str(port.number) for c in (*containers, *self.pod.spec.containers) for port in c.ports
        }
        unanswered = not said or re.search("refused|failed to connect", said)
        if (
            own
            and probe.port.isdecimal()
            and probe.port not in (*declared, *_MESH_PORTS)
            and unanswered
        ):
            return f"asks port {probe.port}, but the container listens on {listed(own)}"
        if re.search("malformed HTTP|HTTP response to HTTPS|server preface|http2|tls: ", said):
            return (
                f"speaks {probe.protocol} to port {probe.port}, which answers in another protocol"
            )
        if status := re.search(r"statuscode: (40[0135]|404)", said):
            return f"asks for {probe.path}, which answers {status[1]}"
        if re.search("(?i)not found in \\$PATH|no such file|unimplemented|not implement", said):
            return f"cannot work: {excerpt(said, MAX_QUOTE)}"
        if kills and said and probe.patience <= _HASTY_SECONDS:
            return f"gives the process only {duration(probe.patience)} to start"
        return ""


def _time_to_restart(container: Container) -> float:
    """Return how long its restarts take, if each run is about as short as the last."""
    ended = container.exit
    ran = ended.finished - ended.started if ended and ended.started and ended.finished else 0
    back_offs = sum(min(10 * 2**n, 300) for n in range(min(container.restarts, 20)))
    return back_offs + (container.restarts + 1) * (ran + 10)


def _limit_of(container: Container) -> str:
    limit = container.memory_limit
    return f" at its memory limit of {quantity(limit, Unit.BYTES)}" if limit else ""
