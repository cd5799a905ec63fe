"""Reads a service's name out of a label's value: a job, a pod, a host, a proxy's route."""

import re
import unicodedata

POD_LABELS = ("exported_pod", "pod", "k8s_pod_name", "pod_name", "kubernetes_pod_name")
_HOST_LABELS = ("instance", "server_address", "net_peer_name", "client_name", "envoy_cluster_name")
_PROTOBUF_LABELS = ("grpc_service", "rpc_service")

# Kubernetes draws generated suffixes from these letters alone, so they never spell a word.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
# Of a Deployment, a CronJob, a DaemonSet or Job, and a StatefulSet. Sent to servers too.
POD_SUFFIX = f"(?:(?:-{_RANDOM}{{6,10}}|-[0-9]{{8,10}})?-{_RANDOM}{{5}}|-[0-9]+)?"
_POD = re.compile(f"(.+?){POD_SUFFIX}", re.DOTALL)
_IN_CLUSTER = re.compile(r"(?:[^.]+\.)?([^.]+)\.([^.]+)\.svc(?:\..*)?")
_ADDRESS = re.compile(r"[\d.]+|\[?[\da-f]*:[\da-f:]*\]?|localhost")
_TRAEFIK = re.compile(r"(.+?)(?:-(?:\d+|https?|grpc|web|[\da-f]{20}))?@[a-z]+")
_NOBODY = re.compile(r"unknown(_service(:.*)?)?|(Inbound)?Passthrough\w+|BlackHoleCluster")
_DECORATION = re.compile(
    r"^(?:service|svc)[-_.]|(?<=.)(?:[-_.](?:exporter|metrics|headless|cluster|consumers?|group)"
    r"|[-_.]?(?:service|svc))+$"
)


def workload_of(pod: str) -> str:
    return match[1] if (match := _POD.fullmatch(pod)) else pod


def name_in(label: str, value: str) -> tuple[str, str]:
    """The name, and the namespace if the value holds one. No name where it names nobody."""
    if _NOBODY.fullmatch(value):
        return "", ""
    if label in _HOST_LABELS:
        return _host(value.rpartition("|")[2])  # Istio's clusters: outbound|80||host
    if label in _PROTOBUF_LABELS:
        return value.rpartition(".")[2], ""
    if routed := _TRAEFIK.fullmatch(value):
        return routed[1], ""
    namespace, _, name = value.rpartition("/")
    if label.endswith("job") and namespace and name:
        return name, namespace
    return value, ""


def _host(address: str) -> tuple[str, str]:
    host = re.sub(r":\d+$", "", address)
    if inside := _IN_CLUSTER.fullmatch(host):
        return inside[1], inside[2]
    return "" if _ADDRESS.fullmatch(host) else host, ""


def loosely(name: str) -> str:
    """The same for checkout, checkout-svc and CheckoutService."""
    bare = _DECORATION.sub("", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[-_. ]", "", bare) or name
