"""The installed command against a running application: one copy of it for each fault."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import requests

from tests.laboratory.asking import ask, explained
from tests.laboratory.rig import SERVICES, laboratory
from tests.support import servers

CAUSES = {
    "leak": ("orders", "connection-pool"),
    "slow": ("inventory", "latency"),
    "exceptions": ("inventory", "errors"),
    "kill": ("inventory", "crash"),
}
LOGGED = {
    "leak": ("orders", "PoolTimeoutError"),
    "exceptions": ("inventory", "ZeroDivisionError"),
}
SOURCES = ("metrics", "metrics and logs")
CALM_SECONDS, FAULT_SECONDS = 60, 40


def await_scrapes(lab):
    """Wait until every service is scraped, which is some seconds after Prometheus is ready."""
    for _ in range(240):
        found = requests.get(f"{lab.prometheus}/api/v1/query?query=up==1", timeout=30).json()
        if len(found["data"]["result"]) == len(SERVICES):
            return
        time.sleep(0.5)
    pytest.fail("Prometheus does not scrape every service")


def experiment(fault, lab, loki, called_off):
    def look(when, *window):
        reports[when, "metrics"] = ask(lab, f"{when} metrics", window)
        if loki:
            settings = f'loki.tenant = "{fault}"'
            flags = [*window, "--loki", loki]
            reports[when, "metrics and logs"] = ask(lab, f"{when} logs", flags, settings)

    reports = {}
    await_scrapes(lab)
    assert not called_off.wait(CALM_SECONDS)
    look("before", "--since", "30s")
    # A fixed start keeps the onset inside the window, however slow the machine is.
    window = "--since", str(int(time.time()) - 20)
    lab.inject(fault)
    assert not called_off.wait(FAULT_SECONDS)
    look("after", *window)
    if fault == "kill":
        settings = "catalogue.otel-http-client.enabled = false"
        reports["after", "no graph"] = ask(lab, "after no graph", window, settings)
    return reports


@pytest.fixture(scope="module")
def experiments(tmp_path_factory):
    servers.required("prometheus")
    folder = tmp_path_factory.mktemp
    with ThreadPoolExecutor(len(CAUSES)) as pool, ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "127.0.0.1")
        loki, called_off = None, threading.Event()
        stack.callback(called_off.set)
        if servers.find("loki"):
            loki = stack.enter_context(servers.loki(folder("loki"), tenants=True))
        running = {}
        for fault in CAUSES:
            lab = stack.enter_context(laboratory(folder(fault), loki=loki, tenant=fault))
            running[fault] = pool.submit(experiment, fault, lab, loki, called_off)
        return {fault: future.result() for fault, future in running.items()}


def report_of(experiments, fault, when, sources):
    if not (report := experiments[fault].get((when, sources))):
        pytest.skip("no loki on PATH; the laboratory ran on metrics alone")
    assert not report["degraded"], report["gaps"]
    return report


@pytest.mark.parametrize("sources", SOURCES)
@pytest.mark.parametrize("fault", CAUSES)
def test_healthy_before_the_fault(experiments, fault, sources):
    report = report_of(experiments, fault, "before", sources)
    assert report["verdict"] == "healthy", explained(report)


@pytest.mark.parametrize("sources", SOURCES)
@pytest.mark.parametrize("fault", CAUSES)
def test_names_the_service_and_the_kind(experiments, fault, sources):
    report = report_of(experiments, fault, "after", sources)
    assert report["verdict"] == "incident", explained(report)
    first = report["suspects"][0]
    assert (first["service"], first["kind"]) == CAUSES[fault], explained(report)
    assert "storefront" in first["affects"]


def test_names_a_killed_process_with_no_call_graph(experiments):
    report = report_of(experiments, "kill", "after", "no graph")
    assert "No call graph" in explained(report)
    first = report["suspects"][0]
    assert (first["service"], first["kind"]) == CAUSES["kill"], explained(report)


@pytest.mark.parametrize("fault", LOGGED)
def test_reads_the_exception_from_real_tracebacks(experiments, fault):
    report = report_of(experiments, fault, "after", "metrics and logs")
    service, exception = LOGGED[fault]
    said = [fact["statement"] for fact in report["evidence"] if fact["service"] == service]
    assert any(exception in statement for statement in said), explained(report)
