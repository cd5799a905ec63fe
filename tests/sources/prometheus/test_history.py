"""Looking back, and fetching limits, on a real server and from its recording."""

import numpy as np
import pytest

from opsagent.util.units import HOUR, MINUTE
from tests.support.kubernetes import app, container, healthy, kube_state, onset, target
from tests.support.scenes import Scenes
from tests.support.telemetry import seconds_from

SCENES = Scenes()
POD = target("checkout")
OWN = {key: POD[key] for key in ("namespace", "pod", "container")}


@SCENES.add(before=8 * HOUR, scrape=60)
def old(out, step):
    app(out, POD, failing=np.where(out.times >= onset(out) - 4 * HOUR, 30, 0))


@SCENES.add(before=8 * HOUR, scrape=60)
def leak(out, step):
    hours = (out.times - onset(out)) / HOUR
    app(out, POD)
    mib = 400 + 120 * np.where(hours < 0, np.maximum(hours + 5, 0), hours)
    container(out, POD, mem=mib * 2**20, restarts=step(0, 1))
    reason = kube_state(**OWN, uid="u", reason="OOMKilled")
    out.gauge("kube_pod_container_status_last_terminated_reason", reason, 1)
    limit = kube_state(**OWN, uid="u", resource="memory")
    out.gauge("kube_pod_container_resource_limits", limit, 2**30)


@SCENES.add()
def pool(out, step):
    app(out, POD, p99=step(0.1, 2))
    out.gauge("hikaricp_connections_active", POD | {"pool": "orders"}, step(5, 30))
    out.gauge("hikaricp_connections_max", POD | {"pool": "orders"}, 30)


@SCENES.add()
def throttled(out, step):
    app(out, POD, p99=step(0.1, 2))
    container(out, POD)
    out.counter("container_cpu_cfs_periods_total", OWN, 10)
    out.counter("container_cpu_cfs_throttled_periods_total", OWN, step(0.1, 7))
    out.gauge("container_spec_cpu_quota", OWN, 50_000)
    out.gauge("container_spec_cpu_period", OWN, 100_000)


@SCENES.add()
def filling(out, step):
    healthy(out)
    node = {"job": "node", "instance": "db-1:9100", "fstype": "ext4"}
    out.gauge("node_memory_MemAvailable_bytes", node, 8e9)
    out.gauge("node_memory_MemTotal_bytes", node, 16e9)
    for mount, free in (("/", 60), ("/data", 15 - 5 * (out.times - onset(out)) / HOUR)):
        out.gauge("node_filesystem_avail_bytes", node | {"mountpoint": mount}, free * 1e9)
        out.gauge("node_filesystem_size_bytes", node | {"mountpoint": mount}, 1e11)


@SCENES.add()
def lagging(out, step):
    healthy(out)
    labels = {"job": "kafka", "consumergroup": "billing", "topic": "orders", "partition": "0"}
    out.gauge("kafka_consumergroup_lag", labels, step(20, 50_000))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("history"), "prometheus") as served:
        yield served


@pytest.fixture
def ask(investigate, url):
    def run(name, *flags):
        return investigate("what broke?", "--prometheus", url, "--at", SCENES.onset(name), *flags)

    return run


@pytest.mark.parametrize(
    ("name", "kind", "hours", "minutes_off"), [("old", "errors", 4, 3), ("leak", "memory", 5, 15)]
)
def test_an_old_onset_is_found_and_replays(
    ask, investigate, tmp_path, name, kind, hours, minutes_off
):
    run = ask(name, "--record", tmp_path / "kept")
    again = investigate("what broke?", "--from", tmp_path / "kept").report

    assert run.cause == ("checkout", kind)
    off = seconds_from(run.report["onset"], SCENES.onset(name) - hours * HOUR)
    assert off <= minutes_off * MINUTE
    assert (again["summary"], again["degraded"]) == (run.report["summary"], False)


def test_a_recording_that_never_looked_back_is_not_degraded(
    ask, investigate, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("opsagent.agents.metrics.lookback._LOOKBACK_SECONDS", ())
        run = ask("old", "--service", "checkout", "--record", tmp_path / "kept")
    again = investigate("what broke?", "--from", tmp_path / "kept").report

    assert (again["verdict"], again["degraded"]) == ("incident", False)
    assert again["summary"] == run.report["summary"]


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("leak", ["memory limit from 1 GiB", "12% an hour", "before 12:48"]),
        ("pool", ["the pool orders", "size from 30"]),
        ("throttled", ["CPU limit of checkout from 0.5 cores", "70% of its periods"]),
        ("filling", ["the volume /data", "before it is full at about 15:00"]),
        ("lagging", ["in the group billing", "message of orders"]),
    ],
)
def test_the_advice_names_the_thing_and_its_limit(ask, name, phrases):
    text = ask(name).report["actions"][0]["text"]

    assert all(phrase in text for phrase in phrases), text
