"""A fleet whose requests are screened first. Each scene is a week after the one before."""

import json

import numpy as np
import pytest

from opsagent.sources.loki.source import Loki
from opsagent.util.units import DAY, HOUR, MINUTE
from tests.support import remote_write, servers
from tests.support.exposition import Exposition
from tests.support.scripted_model import calling, sound_finding
from tests.support.telemetry import ONSET, Telemetry

TIMER = "http_server_requests_seconds"
SCENES = ("incident", "healthy", "pool alone", "pool beside a blip", "pool elsewhere")
SCENES += ("gone", "chain", "chain with a cause on top", "two pools", "starved")
FULL_POOL = {"incident": 7, "healthy": None, "gone": None, "chain": 7}
FULL_POOL["chain with a cause on top"] = 5
# Every service has its place in this graph.
ALL_CALLS = {"svc-6": ["svc-7"], "svc-7": ["svc-8"], "svc-0": [f"svc-{n}" for n in range(9, 45)]}
ALL_CALLS["svc-1"] = ["svc-2", "svc-3", "svc-4", "svc-5"]


def onset_of(scene):
    return ONSET + 8 * DAY * SCENES.index(scene)


def fleet(scene):
    onset = onset_of(scene)
    out = Exposition(np.arange(onset - 90 * MINUTE, onset + HOUR / 2, 30.0))
    after, noise = out.times >= onset, np.random.default_rng(1)
    slow = {"incident": after, "pool beside a blip": after & (out.times < onset + 3 * MINUTE)}
    slow["pool elsewhere"] = slow["two pools"] = after
    for number in range(45):
        labels = {"application": f"svc-{number}"}
        p99 = 0.2 * noise.normal(1, 0.02, len(after))
        p99 *= np.where(slow.get(scene, False), 15, 1) if number == 7 else 1
        if scene.startswith("chain"):
            p99 *= np.where(after, {5: 4, 6: 8, 7: 15}.get(number, 1), 1)
        if scene in ("two pools", "starved") and number == 30:
            p99 *= np.where(after, 30, 1)
        if scene == "gone" and number == 7:
            continue
        rate = np.where(after & ((scene, number) == ("starved", 7)), 0.4, 20)
        out.requests(TIMER, labels | {"status": "200"}, rate, p99, buckets=False)
        is_full = number == FULL_POOL.get(scene, 30) or (scene, number) == ("two pools", 7)
        out.gauge("widgets_on_shelf", labels, 3)
        pool = labels | {"pool": "main"}
        out.gauge("hikaricp_connections_max", pool, 20)
        out.gauge("hikaricp_connections_active", pool, np.where(after & is_full, 20, 4))
        out.gauge("hikaricp_connections_pending", pool, np.where(after & is_full, 80, 0))
    return out


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with servers.receiver(tmp_path_factory.mktemp("prometheus"), "prometheus") as url:
        for scene in SCENES:
            remote_write.write(url, fleet(scene))
            if scene == "gone":
                out = Exposition(np.arange(-90 * MINUTE, 0, 30.0) + onset_of(scene))
                labels = {"application": "svc-7", "status": "200"}
                out.requests(TIMER, labels, 20, 0.2, buckets=False)
                remote_write.write(url, out)
        yield url


@pytest.fixture
def ask(investigate, prometheus):
    def run(scene, *flags):
        when = ("--at", int(onset_of(scene)), "--audit", "audit.jsonl")
        return investigate("what broke?", "--prometheus", prometheus, *when, *flags)

    return run


def pool_queries(home, word="pending"):
    events = map(json.loads, (home / "audit.jsonl").read_text().splitlines())
    return [e["input"] for e in events if "source" in e and word in e["input"]]


def test_an_incident_reads_the_resources_of_the_troubled_alone(ask, home):
    run = ask("incident")

    assert run.cause == ("svc-7", "connection-pool")
    assert "of 44 services that served normally" in run.gaps
    reasons = {row["unchecked"].get("saturation", "") for row in run.report["coverage"]}
    assert {reason[:18] for reason in reasons} == {"", "The fleet is large"}
    assert pool_queries(home)
    assert all('application="svc-7"' in query for query in pool_queries(home))


def test_healthy_reads_everything(ask):
    run = ask("healthy")

    assert (run.report["verdict"], "fleet is large" in run.gaps) == ("healthy", False)


@pytest.mark.parametrize("scene", ["pool alone", "pool beside a blip"])
def test_a_resource_is_not_missed_unless_there_is_an_incident_already(ask, scene):
    run = ask(scene)

    assert any(fact["abnormal"] for fact in run.facts("svc-30", "connection-pool"))


@pytest.mark.parametrize("flags", [(), ("--service", "svc-7")], ids=["fleet", "gate"])
def test_an_incident_that_nothing_explains_reads_everybody(ask, flags):
    run = ask("pool elsewhere", *flags)

    assert run.cause == ("svc-30", "connection-pool")
    assert "fleet is large" not in run.gaps


def test_known_callees_bound_the_search_for_a_cause(ask, monkeypatch):
    monkeypatch.setenv("OPSAGENT_CALLS", '{"svc-7": ["svc-8"]}')

    assert "of 43 services" in ask("pool elsewhere").gaps


@pytest.mark.parametrize(
    ("scene", "full", "unread"),
    [("chain", "svc-7", 42), ("chain with a cause on top", "svc-5", 41)],
)
def test_a_distant_victim_is_read_only_if_no_cause_shows(ask, monkeypatch, scene, full, unread):
    calls = {"svc-5": ["svc-6"], "svc-6": ["svc-7"], "svc-7": ["svc-8"]}
    monkeypatch.setenv("OPSAGENT_CALLS", json.dumps(calls))

    run = ask(scene)

    assert any(fact["abnormal"] for fact in run.facts(full, "connection-pool"))
    assert f"of {unread} services" in run.gaps


def test_a_gate_reads_its_own_services_resources(ask):
    run = ask("pool alone", "--service", "svc-30")

    assert run.report["verdict"] != "healthy"
    assert "of 44 services" in run.gaps


@pytest.mark.parametrize(("scene", "verdict"), [("healthy", "healthy"), ("incident", "incident")])
def test_a_gate_that_needs_no_others_reads_none(ask, home, monkeypatch, scene, verdict):
    monkeypatch.setenv("OPSAGENT_CALLS", json.dumps(ALL_CALLS))

    run = ask(scene, "--service", "svc-7")

    assert run.report["verdict"] == verdict
    assert "the metrics of 42 other services were not read" in run.gaps
    rates = pool_queries(home, "seconds_sum")
    assert rates
    assert all("svc-7" in query or "svc-8" in query for query in rates)


def test_a_failing_gate_whose_calls_are_unknown_reads_all_requests(ask):
    run = ask("incident", "--service", "svc-7")

    assert run.cause == ("svc-7", "connection-pool")
    assert "of 44 services that served normally" in run.gaps


def test_a_failing_gate_reads_those_that_the_graph_lacks(ask, monkeypatch):
    monkeypatch.setenv("OPSAGENT_CALLS", '{"svc-6": ["svc-7"], "svc-7": ["svc-8"]}')

    suspects = ask("two pools", "--service", "svc-7").report["suspects"]

    assert {suspect["service"] for suspect in suspects} == {"svc-7", "svc-30"}


@pytest.mark.parametrize(
    "calls", [{}, {**ALL_CALLS, "svc-30": ["svc-6"]}], ids=["unknown", "upstream"]
)
def test_a_gate_that_loses_its_traffic_looks_for_the_cause(ask, monkeypatch, calls):
    monkeypatch.setenv("OPSAGENT_CALLS", json.dumps(calls))

    run = ask("starved", "--service", "svc-7")

    assert any(fact["abnormal"] for fact in run.facts("svc-30", "connection-pool"))


@pytest.fixture(scope="module")
def logs(loki):
    scene = Telemetry(None, onset_of("starved")).log("svc-11", "ERROR call {n} failed", 60, since=0)
    servers.push(loki, scene.log("svc-10", "INFO ok", 10).log("svc-11", "INFO ok", 10).lines)
    return loki


@pytest.mark.parametrize("large", [False, True], ids=["small logs", "large logs"])
def test_a_gate_that_fails_on_its_logs_reads_the_others(ask, logs, monkeypatch, large):
    monkeypatch.setattr(Loki, "is_large", lambda *_: large)

    calm, failing = (ask("starved", "--service", f"svc-{n}", "--loki", logs) for n in (10, 11))

    assert (calm.report["verdict"], "44 other services" in calm.gaps) == ("healthy", True)
    assert any(fact["abnormal"] for fact in failing.facts("svc-30", "connection-pool"))


@pytest.mark.parametrize("tool", ["get_service_overview", "break_down_metrics"])
def test_a_model_is_not_told_that_unread_metrics_are_missing(ask, model, monkeypatch, tool):
    monkeypatch.setenv("OPSAGENT_CALLS", json.dumps(ALL_CALLS))
    model.script("metric-agent", calling(tool, service="svc-30"), sound_finding)

    run = ask("incident", "--service", "svc-7")

    assert "the metrics of that service were not read" in str(model.requests)
    assert not [fact for fact in run.report["evidence"] if fact["tool"] == tool]


def test_a_gate_sees_that_only_its_own_metrics_stopped(ask):
    run = ask("gone", "--service", "svc-7")

    assert (run.report["verdict"], run.cause[0]) == ("incident", "svc-7")


def test_a_recorded_gate_says_nothing_of_the_fleet(ask, investigate, home):
    recorded = ask("healthy", "--service", "svc-7", "--record", home / "kept").report

    same = investigate("is it ok?", "--from", home / "kept").report
    other = investigate("is it ok?", "--service", "svc-30", "--from", home / "kept")

    assert (same["verdict"], same["evidence"]) == ("healthy", recorded["evidence"])
    assert other.report["verdict"] == "inconclusive"
    assert "lacks the metrics of" in other.gaps


def test_a_replay_says_what_its_recording_lacks(ask, investigate, home):
    recorded = ask("incident", "--record", home / "kept").report

    same = investigate("what broke?", "--from", home / "kept").report
    other = investigate("is it ok?", "--service", "svc-30", "--from", home / "kept")

    assert (same["evidence"], same["degraded"]) == (recorded["evidence"], False)
    assert same["gaps"] == recorded["gaps"]
    assert "lacks the CPU, memory and pools of svc-30" in other.gaps
    assert other.report["degraded"]
