"""A real Jaeger on free loopback ports, which takes spans in Zipkin's JSON."""

import socket
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest
import requests

from tests.support.servers import required, running

_TCP = (
    "query.http-server.host-port",
    "query.grpc-server.host-port",
    "collector.zipkin.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "admin.http.host-port",
    "http-server.host-port",
)
_UDP = tuple(
    f"processor.{name}.server-host-port"
    for name in ("jaeger-compact", "jaeger-binary", "zipkin-compact")
)


@dataclass
class Jaeger:
    url: str
    zipkin: str
    admin: str
    pushed: int = 0

    def push(self, spans):
        """Send the spans, and wait until they are stored."""
        for start in range(0, len(spans), 5000):
            batch = spans[start : start + 5000]
            answer = requests.post(f"{self.zipkin}/api/v2/spans", json=batch, timeout=60)
            assert answer.ok, answer.text
        self.pushed += len(spans)
        give_up = time.monotonic() + 60
        while self._stored() < self.pushed:
            if time.monotonic() > give_up:
                pytest.fail(f"Jaeger stored {self._stored()} of {self.pushed} spans")
            time.sleep(0.05)

    def _stored(self):
        return sum(
            float(line.split()[-1])
            for line in requests.get(f"{self.admin}/metrics", timeout=10).text.splitlines()
            if "_spans_saved_by_svc_total{" in line and 'svc="jaeger-' not in line
        )


def _free_addresses(flags, kind):
    """Find a free address for each flag. All are held at once, so no two are the same."""
    with ExitStack() as held:
        probes = {flag: held.enter_context(socket.socket(type=kind)) for flag in flags}
        for probe in probes.values():
            probe.bind(("127.0.0.1", 0))
        return {flag: f"127.0.0.1:{probe.getsockname()[1]}" for flag, probe in probes.items()}


@contextmanager
def jaeger(folder):
    binary = required("jaeger-all-in-one")
    at = _free_addresses(_TCP, socket.SOCK_STREAM) | _free_addresses(_UDP, socket.SOCK_DGRAM)
    at["reporter.grpc.host-port"] = at["collector.grpc-server.host-port"]
    # It traces its own queries, and would send those spans to the usual port.
    agent = at["processor.jaeger-compact.server-host-port"].split(":")[1]
    command = ["env", "JAEGER_AGENT_HOST=127.0.0.1", f"JAEGER_AGENT_PORT={agent}", binary]
    command += [f"--{flag}={address}" for flag, address in at.items()]
    command += ["--collector.queue-size=500000", "--log-level=error"]
    server = Jaeger(
        f"http://{at['query.http-server.host-port']}",
        f"http://{at['collector.zipkin.host-port']}",
        f"http://{at['admin.http.host-port']}",
    )
    with running(command, server.admin, folder):
        yield server
