"""Reads a cluster through its API server. It sends only GET, and never asks for a Secret."""

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from opsagent.plugin import (
    Context,
    Feed,
    SourceError,
    Span,
    UsageError,
    Wanted,
    one_line,
    side_by_side,
)
from opsagent_kubernetes.cluster import Cluster
from opsagent_kubernetes.files import MAX_LOG_LINES
from opsagent_kubernetes.model import KubernetesSettings, PodLog, Snapshot
from opsagent_kubernetes.objects import NOTED_REASONS, Json, snapshot_of
from opsagent_kubernetes.values import instant

# Each resource's kind and API.
RESOURCES = {
    "pods": ("Pod", "api/v1"),
    "replicasets": ("ReplicaSet", "apis/apps/v1"),
    "events": ("Event", "api/v1"),
    "deployments": ("Deployment", "apis/apps/v1"),
    "statefulsets": ("StatefulSet", "apis/apps/v1"),
    "daemonsets": ("DaemonSet", "apis/apps/v1"),
    "jobs": ("Job", "apis/batch/v1"),
    "services": ("Service", "api/v1"),
    "ingresses": ("Ingress", "apis/networking.k8s.io/v1"),
    "persistentvolumeclaims": ("PersistentVolumeClaim", "api/v1"),
    "resourcequotas": ("ResourceQuota", "api/v1"),
    "nodes": ("Node", "api/v1"),
    "persistentvolumes": ("PersistentVolume", "api/v1"),
}
_CLUSTER_WIDE = ("nodes", "persistentvolumes")
_EVENT_SELECTORS = ("type=Warning", *(f"reason={reason}" for reason in NOTED_REASONS))
_PAGE_SIZE, _PARALLEL_REQUESTS = 2000, 4
_MAX_LOG_BYTES = 200_000
_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class _ForbiddenError(SourceError):
    pass


class LiveCluster(Feed[Snapshot]):
    """The cluster of one kubeconfig context, or the one that opsagent runs in. It is read once."""

    def __init__(self, settings: KubernetesSettings, namespaces: Sequence[str]) -> None:
        self.name = "Kubernetes" + (f" (context {settings.context})" if settings.context else "")
        self._settings, self._namespaces = settings, tuple(namespaces)
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._client, self._own_namespace = _connect(settings)

    def services(self, span: Span, context: Context) -> set[str]:
        return Cluster(self._state(context)).names

    def read(self, wanted: Wanted, context: Context) -> Sequence[Snapshot]:
        snapshot = self._state(context)
        if container := wanted.options.get("log"):
            logs = tuple(self._logs(*container.split("/", 2), context=context))
            return [Snapshot(time=wanted.span.end, taken=snapshot.taken, logs=logs)]
        return [snapshot.model_copy(update={"time": wanted.span.end})]

    def _state(self, context: Context) -> Snapshot:
        with self._lock:
            self._snapshot = self._snapshot or self._read_state(context)
            return self._snapshot

    def _read_state(self, context: Context) -> Snapshot:
        taken = time.time()
        lists = side_by_side(
            partial(self._list, context=context), list(RESOURCES), _PARALLEL_REQUESTS
        )
        unread = tuple(name for name, (_, whole) in zip(RESOURCES, lists, strict=True) if not whole)
        if len(unread) == len(RESOURCES) and not any(items for items, _ in lists):
            raise SourceError(
                f"{self.name} lets this account list nothing.",
                "Give it the role in docs/reference/kubernetes.md, or name its namespace with --namespace.",
            )
        snapshot = snapshot_of((item for items, _ in lists for item in items), taken)
        flag = f"--context {self._settings.context}" if self._settings.context else ""
        return snapshot.model_copy(update={"unread": unread, "context_flag": flag})

    def _list(self, resource: str, context: Context) -> tuple[list[Json], bool]:
        """Return the objects that the account may list, and whether it could list them."""
        is_wide = resource in _CLUSTER_WIDE
        items: list[Json] = []
        refused = False
        for namespace in [""] if is_wide else self._namespaces or [""]:
            try:
                items += self._pages(resource, namespace, context)
            except _ForbiddenError:
                refused = True
        if refused and not (is_wide or self._namespaces):  # the account may have one namespace
            try:
                items = list(self._pages(resource, self._own_namespace, context))
            except _ForbiddenError:
                return [], False
            context.note_gap(
                f"{self.name} shows this account only the namespace {self._own_namespace}."
            )
            return items, True
        return items, not refused

    def _pages(self, resource: str, namespace: str, context: Context) -> Iterator[Json]:
        kind, api = RESOURCES[resource]
        place = f"namespaces/{quote(namespace, safe='')}/" if namespace else ""
        for selector in _EVENT_SELECTORS if kind == "Event" else ("",):
            query = {"limit": str(_PAGE_SIZE)} | ({"fieldSelector": selector} if selector else {})
            while True:
                try:
                    page = json.loads(self._get(f"/{api}/{place}{resource}", query, context))
                    items, query["continue"] = page["items"] or (), page["metadata"].get("continue")
                except (KeyError, TypeError, ValueError):
                    raise SourceError(
                        f"{self.name} did not answer as an API server does.",
                        "Check the server in the kubeconfig.",
                    ) from None
                for item in items:
                    item["metadata"].pop("managedFields", None)  # half of an object's size
                    yield {**item, "kind": kind}
                if not query["continue"]:
                    break

    def _logs(self, namespace: str, pod: str, container: str, context: Context) -> Iterator[PodLog]:
        """Yield the last lines of the container's previous run, and of its current one."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(pod, safe='')}/log"
        query = {"container": container, "timestamps": "true", "tailLines": str(MAX_LOG_LINES)}
        for previous in ("true", "false"):
            try:
                body = self._get(
                    path, query | {"previous": previous, "limitBytes": str(_MAX_LOG_BYTES)}, context
                )
            except _ForbiddenError:
                context.note_gap(f"{self.name} does not let this account read pods/log.")
                return
            except SourceError:
                continue  # there is no such run, or its node does not answer
            split = (line.partition(" ") for line in body.decode(errors="replace").splitlines())
            lines = tuple((when, text) for stamp, _, text in split if (when := instant(stamp)))
            yield PodLog(pod=pod, namespace=namespace, lines=lines)

    def _get(self, path: str, query: dict[str, str], context: Context) -> bytes:
        from urllib3.exceptions import HTTPError

        settings = self._client.configuration
        headers = {
            auth["key"]: auth["value"]
            for auth in settings.auth_settings().values()
            if auth["value"]
        }
        shown = urlencode({key: value for key, value in query.items() if key != "continue"})
        with context.querying(self.name, f"GET {path}?{shown}") as size:
            try:
                answer = self._client.rest_client.pool_manager.request(
                    "GET",
                    f"{settings.host}{path}?{urlencode(query)}",
                    headers=headers | {"Accept": "application/json, */*"},
                    timeout=max(context.deadline.remaining, 0.1),
                    retries=False,  # which also keeps the token from following a redirect
                )
            except HTTPError as error:
                context.deadline.check()
                problem = f"Cannot reach {self.name} at {settings.host}: {type(error).__name__}."
                raise SourceError(problem, "Check that `kubectl get pods` works.") from None
            size["bytes"] = len(answer.data)
            if answer.status == 401:
                raise SourceError(
                    f"{self.name} refused the credentials.", "Log in to the cluster again."
                )
            if answer.status != 200:
                error_type = _ForbiddenError if answer.status == 403 else SourceError
                raise error_type(f"{self.name} answered {answer.status} for {path}.")
            return bytes(answer.data)


def _connect(settings: KubernetesSettings) -> tuple[Any, str]:
    """Return a client, and the namespace that its account is in."""
    try:
        from kubernetes import client, config
    except ImportError:
        fix = "Install it with: pipx install --force '.[kubernetes]'"
        raise UsageError("Reading a cluster needs the extra `kubernetes`.", fix) from None

    configuration = client.Configuration()
    named = str(settings.kubeconfig or os.environ.get("KUBECONFIG", ""))
    file = named or "~/.kube/config"
    in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and not (named or settings.context)
    try:
        if in_cluster and not Path(file).expanduser().exists():
            config.load_incluster_config(configuration)
            return client.ApiClient(configuration), _ACCOUNT_NAMESPACE.read_text("utf-8").strip()
        config.load_kube_config(file, settings.context, configuration, persist_config=False)
        contexts, current = config.list_kube_config_contexts(file)
    except Exception as error:  # noqa: BLE001 - the library raises many types for a bad file
        # Only the library's own messages are known not to quote a credential.
        is_safe = isinstance(error, config.ConfigException) and "Expected key" not in str(error)
        reason = one_line(str(error), 200) if is_safe else type(error).__name__
        problem = f"Cannot use the kubeconfig {file}: {reason.rstrip('.')}."
        raise UsageError(problem, "`kubectl config get-contexts` lists the contexts.") from None
    chosen = next((found for found in contexts if found["name"] == settings.context), current)
    return client.ApiClient(configuration), chosen["context"].get("namespace") or "default"
