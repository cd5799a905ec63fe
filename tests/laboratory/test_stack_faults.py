"""The installed command against real nginx, Postgres and Redis: one copy for each fault."""

import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pytest

from tests.laboratory.asking import ask, explained
from tests.laboratory.stack.rig import PROGRAMS, Stack, stack
from tests.support import servers

POSTGRES = ("postgres", "postgresql")
DATASTORE_CAUSES = {
    "lock": (POSTGRES, "lock"),
    "connections": (POSTGRES, "connection-pool"),
    "maxmemory": (("redis",), "memory"),
    "stop-redis": (("redis",), "crash"),
}
CAUSES = DATASTORE_CAUSES | {"upstream": (("nginx",), None)}
# opsagent does not take --from beside --prometheus, so without Loki the logs stand alone.
METRICS, LOGS = "metrics", "metrics and logs" if servers.find("loki") else "log files"
CASES = [(fault, LOGS) for fault in CAUSES] + [(fault, METRICS) for fault in DATASTORE_CAUSES]
# What each fault must leave behind, whatever opsagent makes of it: a series, and a log line.
TRACES = {
    "lock": (
        'pg_stat_activity_max_tx_duration{state="idle in transaction"} > 10',
        "postgresql.log",
        "Process holding the lock: {}",
    ),
    "connections": (
        "sum(pg_stat_activity_count) > 0.9 * sum(pg_settings_max_connections)",
        "orders.log",
        "remaining connection slots are reserved",
    ),
    "maxmemory": ("redis_memory_used_bytes > redis_memory_max_bytes", "cart.log", "> '{}'"),
    "stop-redis": ("redis_up == 0", "cart.log", "redis.exceptions.ConnectionError"),
    "upstream": (
        "probe_http_status_code == 502",
        "nginx.log",
        'upstream: "http://127.0.0.1:{}/',
    ),
}
CALM_SECONDS, FAULT_SECONDS = 60, 40
ARRIVAL_SECONDS = 3  # for the last lines and scrapes


@dataclass
class Experiment:
    lab: Stack
    began: int = 0
    fact: object = None
    reports: dict = field(default_factory=dict)

    def report(self, when, sources):
        report = self.reports[when, sources].result()
        assert not report["degraded"], report["gaps"]
        return report


def between(first, last):
    """Fixed times give the same question, however late a slow machine asks it."""
    since, now = (datetime.fromtimestamp(int(moment), UTC).isoformat() for moment in (first, last))
    return ["--since", since, "--now", now]


def look(fault, lab, title, window, sources, loki):
    if sources == METRICS:
        return ask(lab, title, window)
    if loki:
        return ask(lab, title, [*window, "--loki", loki], f'loki.tenant = "{fault}"')
    files = [f"--from={path}" for _, path in lab.logs]
    return ask(lab, title, [*window, *files], metrics=False)


@pytest.fixture(scope="module")
def experiments(tmp_path_factory):
    for program in PROGRAMS:
        servers.required(program)
    folder = tmp_path_factory.mktemp
    with ExitStack() as cleanup:
        cleanup.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "127.0.0.1")
        loki, experiments = None, {}
        if servers.find("loki"):
            loki = cleanup.enter_context(servers.loki(folder("loki"), tenants=True))
        for fault in CAUSES:
            lab = cleanup.enter_context(stack(folder(fault), loki=loki, tenant=fault))
            experiments[fault] = Experiment(lab)
        pool = ThreadPoolExecutor(3)
        cleanup.callback(pool.shutdown, cancel_futures=True)

        def look_at_all(when, windows):
            for fault, sources in CASES:
                lab, reports = experiments[fault].lab, experiments[fault].reports
                question = fault, lab, f"{when} {sources}", windows[fault], sources, loki
                reports[when, sources] = pool.submit(look, *question)
            wait([report for one in experiments.values() for report in one.reports.values()])

        for experiment in experiments.values():
            experiment.lab.await_scrapes()
        time.sleep(CALM_SECONDS)
        calm = time.time() - ARRIVAL_SECONDS
        look_at_all("before", dict.fromkeys(CAUSES, between(calm - 30, calm)))
        windows = {}
        for fault, experiment in experiments.items():
            began = experiment.began = int(time.time())
            experiment.fact = experiment.lab.inject(fault)
            windows[fault] = between(began - 20, began + FAULT_SECONDS)
        time.sleep(FAULT_SECONDS + ARRIVAL_SECONDS)
        look_at_all("after", windows)
        yield experiments


@pytest.mark.parametrize("fault", CAUSES)
def test_the_fault_is_real(experiments, fault):
    experiment, (promql, log, line) = experiments[fault], TRACES[fault]
    lab, ever = experiment.lab, f"count_over_time(({promql})[{FAULT_SECONDS}s:1s])"
    assert not lab.query(ever, experiment.began)
    assert lab.query(ever, experiment.began + FAULT_SECONDS)
    assert line.format(experiment.fact) in (lab.log_folder / log).read_text()


@pytest.mark.parametrize(("fault", "sources"), CASES)
def test_healthy_before_the_fault(experiments, fault, sources):
    report = experiments[fault].report("before", sources)
    assert report["verdict"] == "healthy", explained(report)


@pytest.mark.parametrize(("fault", "sources"), CASES)
def test_names_the_component_and_the_kind(experiments, fault, sources):
    report = experiments[fault].report("after", sources)
    assert report["verdict"] == "incident", explained(report)
    first, (names, kind) = report["suspects"][0], CAUSES[fault]
    assert first["service"] in names, explained(report)
    assert kind in (None, first["kind"]), explained(report)


@pytest.mark.parametrize(
    ("fault", "sources"),
    [("lock", LOGS), ("maxmemory", LOGS), ("maxmemory", METRICS), ("upstream", LOGS)],
)
def test_leads_with_the_concrete_fact(experiments, fault, sources):
    report = experiments[fault].report("after", sources)
    lead = "\n".join([report["summary"], *(action["text"] for action in report["actions"])])
    assert re.search(rf"\b{experiments[fault].fact}\b", lead), lead
