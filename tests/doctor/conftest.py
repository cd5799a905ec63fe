"""Real servers that hold a small stack with each kind of gap, and a large stack a day later."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.domain.logs import LogLine
from opsagent.util.units import DAY, HOUR
from tests.support import remote_write, servers
from tests.support.exposition import Exposition
from tests.support.telemetry import ONSET as NOW

TIMER = "http_server_requests_seconds"


def small_stack():
    out = Exposition(np.arange(NOW - HOUR, NOW + 1, 60.0))
    for name in ("cart", "checkout", "search"):
        labels = {"application": name, "namespace": "shop", "status": "200"}
        out.requests(TIMER, labels, 5, 0.2, buckets=name != "search")
    out.gauge("process_cpu_usage", {"application": "batch", "namespace": "jobs"}, 0.2)
    out.gauge("widgets_painted", {"application": "cart"}, 3)
    return out


def large_stack():
    out = Exposition(np.arange(NOW + DAY - 600, NOW + DAY + 1, 60.0))
    for number in range(600):
        out.gauge("process_cpu_usage", {"application": f"svc-{number:03}"}, 0.2)
    return out


def exported_stack():
    out = Exposition(np.arange(NOW + 2 * DAY - 600, NOW + 2 * DAY + 1, 60.0))
    out.gauge("redis_up", {"job": "redis", "instance": "10.0.0.3:9121"}, 1)
    host = {"job": "node", "instance": "vm1:9100"}
    out.gauge("node_memory_MemAvailable_bytes", host, 5e9)
    out.gauge("node_memory_MemTotal_bytes", host, 8e9)
    out.gauge("process_cpu_usage", {"application": "batch"}, 0.2)
    return out


def lines(*services):
    times = range(int(NOW - HOUR) + 5, int(NOW), 10)
    return [LogLine(time, name, "INFO served a request") for name in services for time in times]


@pytest.fixture(scope="package")
def prometheus(tmp_path_factory):
    with servers.receiver(tmp_path_factory.mktemp("prometheus"), "prometheus") as url:
        remote_write.write(url, small_stack())
        remote_write.write(url, large_stack())
        remote_write.write(url, exported_stack())
        yield url


@pytest.fixture(scope="package")
def tenanted_loki(tmp_path_factory):
    with servers.loki(tmp_path_factory.mktemp("loki"), tenants=True) as url:
        servers.push(url, lines("cart", "checkout-v2", "search"), tenant="shop", namespace="shop")
        odd = lines("[bold]web\x1b[31m", "ann@example.com", "acme-billing", "订单")
        servers.push(url, odd, tenant="odd")
        yield url


@pytest.fixture
def stack(prometheus, tenanted_loki, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_TENANT", "shop")
    return "--prometheus", prometheus, "--loki", tenanted_loki, "--now", NOW


@pytest.fixture
def dead():
    return f"http://127.0.0.1:{servers.free_port()}"


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def document(self):
        return json.loads(self.out)

    def checks(self, status, subject=None):
        checks = self.document["checks"]
        return [c for c in checks if c["status"] == status and subject in (None, c["subject"])]

    def saying(self, words):
        [check] = [check for check in self.document["checks"] if words in check["text"]]
        return check


@pytest.fixture
def opsagent():
    def run(*words):
        words = [str(int(word) if isinstance(word, float) else word) for word in words]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code != 70, result.stderr
        return Run(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def doctor(opsagent):
    return lambda *words: opsagent("doctor", "--format", "json", *words)
