"""Reads a cluster through its API server. It sends only GET, and never asks for a Secret."""

import json
import logging
import os
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from opsagent.plugin import (
    Context,
    Feed,
    Gap,
    SourceError,
    Span,
    UsageError,
    Wanted,
    install_command,
    listed,
    one_line,
    side_by_side,
)
from opsagent_kubernetes.cluster import Cluster
from opsagent_kubernetes.files import MAX_LOG_LINES
from opsagent_kubernetes.model import Json, KubernetesSettings, PodLog, Snapshot
from opsagent_kubernetes.objects import NOTED_REASONS, snapshot_of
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
_KEPT_SECONDS = 30  # long enough for one run, but a later question in a chat reads it again
_MAX_LOG_BYTES = 200_000
_MAX_TRIES, _PAUSE_SECONDS = 4, 1  # for a server that sheds load
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class _ForbiddenError(SourceError):
    pass


class _Listing(NamedTuple):
    """What came of listing one resource. The namespace "" is the whole cluster."""

    items: list[Json]
    read: list[str]
    refused: list[str]


class LiveCluster(Feed[Snapshot]):
    """The cluster of one kubeconfig context, or the one that opsagent runs in."""

    def __init__(self, settings: KubernetesSettings, namespaces: Sequence[str]) -> None:
        self.name = "Kubernetes" + (f" (context {settings.context})" if settings.context else "")
        self._settings, self._namespaces = settings, tuple(namespaces)
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._expires = 0.0
        self._gaps: list[Gap] = []
        self._client, self._own_namespace = _connect(settings)

    def services(self, span: Span, context: Context) -> set[str]:
        return Cluster(self._state(context)).names

    def read(self, wanted: Wanted, context: Context) -> Sequence[Snapshot]:
        snapshot = self._state(context)
        if container := wanted.options.get("log"):
            namespace, pod, name = container.split("/", 2)
            logs = tuple(self._logs(namespace, pod, name, context))
            return [Snapshot(time=wanted.span.end, taken=snapshot.taken, logs=logs)]
        # Noted here, as the state may have been read for `services`, whose gaps reach no report.
        for gap in self._gaps:
            context.note_gap(gap.text, blind=gap.blind)
        return [snapshot.model_copy(update={"time": wanted.span.end})]

    def _state(self, context: Context) -> Snapshot:
        with self._lock:
            if not self._snapshot or time.monotonic() >= self._expires:
                self._snapshot = self._read_state(context)
                self._expires = time.monotonic() + _KEPT_SECONDS
            return self._snapshot

    def _read_state(self, context: Context) -> Snapshot:
        taken = time.time()
        each = side_by_side(
            partial(self._list, context=context), list(RESOURCES), _PARALLEL_REQUESTS
        )
        lists = dict(zip(RESOURCES, each, strict=True))
        unread = tuple(name for name, listing in lists.items() if not listing.read)
        if len(unread) == len(RESOURCES):
            raise SourceError(
                f"{self.name} lets this account list nothing.",
                "Give it the role in docs/reference/kubernetes.md, "
                "or name its namespace with --namespace.",
            )
        self._gaps = list(self._namespace_gaps(lists))
        snapshot = snapshot_of((item for listing in each for item in listing.items), taken)
        flags = {"--kubeconfig": self._settings.kubeconfig, "--context": self._settings.context}
        flag = " ".join(f"{name} {shlex.quote(str(it))}" for name, it in flags.items() if it)
        return snapshot.model_copy(update={"unread": unread, "context_flag": flag})

    def _list(self, resource: str, context: Context) -> _Listing:
        listing = _Listing([], [], [])

        def add(namespace: str) -> None:
            try:
                listing.items.extend(self._pages(resource, namespace, context))
                listing.read.append(namespace)
            except _ForbiddenError:
                listing.refused.append(namespace)

        is_wide = resource in _CLUSTER_WIDE
        for namespace in [""] if is_wide else self._namespaces or [""]:
            add(namespace)
        if listing.refused == [""] and not is_wide:  # the account may have one namespace
            add(self._own_namespace)
        return listing

    def _namespace_gaps(self, lists: dict[str, _Listing]) -> Iterator[Gap]:
        """Yield what was read in some namespaces only. `unread` has what was read in none."""
        lists = {name: it for name, it in lists.items() if it.read and name not in _CLUSTER_WIDE}
        if narrowed := [name for name, listing in lists.items() if "" in listing.refused]:
            which = "" if len(narrowed) == len(lists) else f" for {listed(narrowed, len(lists))}"
            place = f"the namespace {self._own_namespace}{which}"
            yield Gap(text=f"{self.name} shows this account only {place}.")
        used = {item["metadata"].get("namespace") for it in lists.values() for item in it.items}
        for namespace in self._namespaces:
            place = f"in the namespace {namespace}"
            if refused := [name for name, it in lists.items() if namespace in it.refused]:
                which = "anything" if len(refused) == len(lists) else listed(refused, len(lists))
                text = f"{self.name} does not let this account list {which} {place}."
                yield Gap(text=text, blind=not {"pods", "events"}.isdisjoint(refused))
            elif "pods" in lists and namespace not in used:  # a misspelt one lists as empty
                yield Gap(text=f"{self.name} has nothing {place}.", blind=True)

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
        failures = 0
        for previous in ("true", "false"):
            try:
                body = self._get(
                    path, query | {"previous": previous, "limitBytes": str(_MAX_LOG_BYTES)}, context
                )
            except _ForbiddenError:
                context.note_gap(f"{self.name} does not let this account read pods/log.")
                return
            except SourceError:
                failures += 1  # there is no such run, or its node does not answer
                continue
            split = (line.partition(" ") for line in body.decode(errors="replace").splitlines())
            lines = tuple((when, text) for stamp, _, text in split if (when := instant(stamp)))
            yield PodLog(pod=pod, namespace=namespace, lines=lines)
        if failures == 2 and container:  # `doctor` names none, as it asks only for the right
            context.note_gap(f"{self.name} could not give the log of the pod {pod}.")

    def _get(self, path: str, query: dict[str, str], context: Context) -> bytes:
        shown = urlencode({key: value for key, value in query.items() if key != "continue"})
        with context.querying(self.name, f"GET {path}?{shown}") as size:
            for tries_left in reversed(range(_MAX_TRIES)):
                answer = self._send(f"{path}?{urlencode(query)}", context)
                if answer.status != 429 or not tries_left:
                    break
                time.sleep(min(_PAUSE_SECONDS, context.deadline.remaining))
                context.deadline.check()
            size["bytes"] = len(answer.data)
            if answer.status == 401:
                raise SourceError(
                    f"{self.name} refused the credentials.", "Log in to the cluster again."
                )
            if answer.status != 200:
                error_type = _ForbiddenError if answer.status == 403 else SourceError
                raise error_type(f"{self.name} answered {answer.status} for {path}.")
            return bytes(answer.data)

    def _send(self, target: str, context: Context) -> Any:
        """Use the library's connections, but not its models, which are slow to build."""
        from urllib3.exceptions import HTTPError

        settings = self._client.configuration
        logins = settings.auth_settings().values()
        headers = {login["key"]: login["value"] for login in logins if login["value"]}
        try:
            return self._client.rest_client.pool_manager.request(
                "GET",
                settings.host + target,
                headers=headers | {"Accept": "application/json, */*"},
                timeout=max(context.deadline.remaining, 0.1),
                retries=False,  # which also keeps the token from following a redirect
            )
        except HTTPError as error:
            context.deadline.check()
            problem = f"Cannot reach {self.name} at {settings.host}: {type(error).__name__}."
            raise SourceError(problem, "Check that `kubectl get pods` works.") from None


def _connect(settings: KubernetesSettings) -> tuple[Any, str]:
    """Return a client, and the namespace that its account is in."""
    try:
        import kubernetes
    except ImportError:
        fix = f"Install it with: {install_command('kubernetes')}"
        raise UsageError("Reading a cluster needs the extra `kubernetes`.", fix) from None

    library: Any = kubernetes  # it is only partly typed
    client, config = library.client, library.config
    configuration = client.Configuration()
    named = str(settings.kubeconfig or os.environ.get("KUBECONFIG", ""))
    file = named or "~/.kube/config"
    in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and not (named or settings.context)
    try:
        if in_cluster and not Path(file).expanduser().exists():
            namespace = _log_in_as_pod(config, configuration)
            return client.ApiClient(configuration), namespace
        loader = _loader(config.kube_config, file, settings.context)
        with _login_checked():
            loader.load_and_set(configuration)
        namespace = loader.current_context["context"].get("namespace") or "default"
        return client.ApiClient(configuration), namespace
    except UsageError:
        raise
    except Exception as error:  # noqa: BLE001 - the library raises many types for a bad file
        # Only the library's own messages are known not to quote a credential.
        is_safe = isinstance(error, config.ConfigException) and "Expected key" not in str(error)
        reason = one_line(str(error), 200) if is_safe else type(error).__name__
        problem = f"Cannot use the kubeconfig {file}: {reason.rstrip('.')}."
        raise UsageError(problem, "Check that `kubectl get pods` works.") from None


def _log_in_as_pod(config: Any, configuration: Any) -> str:
    """Use the service account of the pod that opsagent runs in, and return its namespace."""
    files = (str(_ACCOUNT / name) for name in ("token", "ca.crt"))
    try:
        config.incluster_config.InClusterConfigLoader(*files).load_and_set(configuration)
        return (_ACCOUNT / "namespace").read_text("utf-8").strip()
    except (config.ConfigException, OSError) as error:
        problem = f"Cannot use this pod's service account: {str(error).rstrip('.')}."
        raise UsageError(problem, "Set automountServiceAccountToken to true in the pod.") from None


def _loader(kube_config: Any, file: str, context: str | None) -> Any:
    """Return the library's loader. Unlike its shortcuts, this needs no current context."""
    merged = kube_config.KubeConfigMerger(file).config
    if merged is None:
        fix = "Name one with KUBECONFIG, or with the setting kubernetes.kubeconfig."
        raise UsageError(f"There is no kubeconfig at {file}.", fix)
    name = context or merged.safe_get("current-context")
    if not (name and merged["contexts"].get_with_name(name, safe=True)):
        lacks = f"context {name}" if name else "current context"
        fix = "Give --kube-context one of those that `kubectl config get-contexts` lists."
        raise UsageError(f"The kubeconfig {file} has no {lacks}.", fix)
    return kube_config.KubeConfigLoader(merged, active_context=name, config_base_path=None)


@contextmanager
def _login_checked() -> Iterator[None]:
    """Raise if a credential plugin fails. The library logs its output, and goes on as nobody."""
    failures: list[logging.LogRecord] = []

    def is_unrelated(record: logging.LogRecord) -> bool:
        if is_failure := record.module == "kube_config" and record.thread == thread:
            failures.append(record)
        return not is_failure

    thread = threading.get_ident()
    logging.root.addFilter(is_unrelated)
    try:
        yield
    finally:
        logging.root.removeFilter(is_unrelated)
    if failures:
        fix = "`kubectl get pods` shows why. You may have to log in again."
        raise UsageError("The kubeconfig's credential plugin failed.", fix)
