"""A real Kubernetes control plane on free loopback ports. No kubelet runs, and so no container."""

import json
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests
import trustme

from tests.support.servers import required, running, started

# Only `admin` may do anything until a test binds a role.
USERS = ("admin", "reader", "tenant", "restricted", "nobody")
# Without the node life-cycle controller, a node stays ready with no kubelet.
_CONTROLLERS = "deployment,replicaset,statefulset,job,resourcequota,endpoint"


def until(condition, what):
    give_up = time.monotonic() + 120
    while not (found := condition()):
        if time.monotonic() > give_up:
            pytest.fail(f"Gave up waiting for {what}")
        time.sleep(0.1)
    return found


@dataclass
class ControlPlane:
    folder: Path
    url: str
    authority: trustme.CA
    tokens: dict

    @property
    def kubeconfig(self):
        """It has a context for each user, under the user's name. The current one is `reader`."""
        return self.folder / "reader.yaml"

    def write_kubeconfig(self, path, current, **users):
        """Write a kubeconfig, in which `users` are further ways to log in."""
        users = {name: {"token": token} for name, token in self.tokens.items()} | users
        server = {"server": self.url, "certificate-authority": str(self.folder / "ca.pem")}
        contexts = {name: {"cluster": "test", "user": name} for name in users}
        contexts["tenant"]["namespace"] = "routing"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": current,
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": user} for name, user in users.items()],
            "contexts": [{"name": name, "context": body} for name, body in contexts.items()],
        }
        path.write_text(json.dumps(config))
        return path

    def call(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.tokens['admin']}"}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            trusted = str(self.folder / "ca.pem")
            answer = session.request(
                method, self.url + path, json=body, headers=headers, verify=trusted, timeout=60
            )
        answer.raise_for_status()
        return answer

    def items(self, path):
        return self.call("GET", path).json()["items"]

    def kubectl(self, *arguments, given=None):
        command = [required("kubectl"), f"--kubeconfig={self.folder / 'admin.yaml'}"]
        command += [f"--cache-dir={self.folder / 'cache'}", *arguments]
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, *objects):
        everything = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--validate=false", "-f", "-", given=json.dumps(everything))

    def requests_seen(self):
        """Return the audit log: each request that a user other than `admin` has made."""
        lines = (self.folder / "audit.log").read_text().splitlines()
        return list(map(json.loads, lines))

    def is_ready(self):
        with suppress(requests.RequestException):
            return self.call("GET", "/readyz").ok
        return False


def _free_ports(count):
    with ExitStack() as held:
        probes = [held.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def _write_files(plane):
    folder, certificate = plane.folder, plane.authority.issue_cert("127.0.0.1")
    plane.authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    groups = {"admin": "system:masters"}
    (folder / "tokens.csv").write_text(
        "".join(f"{t},{u},{u},{groups.get(u, 'people')}\n" for u, t in plane.tokens.items())
    )
    rule = {"level": "Metadata", "userGroups": ["people"]}
    # A request is logged on arrival, so the log is whole by the time that it is answered.
    rule["omitStages"] = ["ResponseStarted", "ResponseComplete"]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}
    (folder / "audit.yaml").write_text(json.dumps(policy))
    for user in ("admin", "reader"):
        plane.write_kubeconfig(folder / f"{user}.yaml", user)


@contextmanager
def control_plane(folder):
    """Run etcd, the API server, the scheduler and the controllers."""
    names = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl")
    etcd, api_server, scheduler, controllers, _ = map(required, names)
    port, *etcd_ports = _free_ports(3)
    store, peer = (f"http://127.0.0.1:{number}" for number in etcd_ports)
    tokens = {user: secrets.token_hex(16) for user in USERS}
    plane = ControlPlane(folder, f"https://127.0.0.1:{port}", trustme.CA(), tokens)
    _write_files(plane)
    etcd_flags = [
        *(f"--{flag}-client-urls={store}" for flag in ("listen", "advertise")),
        *(f"--{flag}-peer-urls={peer}" for flag in ("listen", "initial-advertise")),
        f"--initial-cluster=default={peer}",
    ]
    api_flags = [
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # any other refuses a loopback address
        "--service-cluster-ip-range=10.96.0.0/16",
        "--tls-cert-file=server.pem",
        "--tls-private-key-file=server.key",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        "--service-account-key-file=server.key",
        "--service-account-signing-key-file=server.key",
        "--disable-admission-plugins=TaintNodesByCondition",
        "--audit-policy-file=audit.yaml",
        "--audit-log-path=audit.log",
    ]
    client_flags = ["--kubeconfig=admin.yaml", "--secure-port=0", "--leader-elect=false"]
    with ExitStack() as stack:
        stack.enter_context(running([etcd, *etcd_flags], f"{store}/health", folder))
        log = folder / "kube-apiserver.log"
        process = stack.enter_context(started([api_server, *api_flags], log))
        until(lambda: process.poll() is not None or plane.is_ready(), "the API server")
        assert process.poll() is None, log.read_text()[-2000:]
        stack.enter_context(started([scheduler, *client_flags], folder / "kube-scheduler.log"))
        command = [controllers, *client_flags, f"--controllers={_CONTROLLERS}"]
        stack.enter_context(started(command, folder / "kube-controller-manager.log"))
        yield plane
