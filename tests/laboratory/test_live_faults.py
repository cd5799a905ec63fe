"""The installed command against a running application: one copy of it for each fault."""

import json
import os
import subprocess
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests

from tests.laboratory.rig import SERVICES, laboratory
from tests.support import servers

COMMAND = Path(sysconfig.get_path("scripts")) / "opsagent"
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


def ask(lab, title, flags, settings=""):
    """Run an investigation. Its report stays in the laboratory's folder, for debugging."""
    home = lab.folder / title.replace(" ", "-")
    home.mkdir()
    (home / "config.toml").write_text(settings)
    words = [COMMAND, "investigate", "is anything wrong?", "--prometheus", lab.prometheus, *flags]
    # A starved machine must make the test slow, not the report degraded.
    words += ["--timeout", "600", "--format", "json", "--output", "report.json"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPSAGENT_", "OPENAI_"))}
    env["OPSAGENT_HOME"] = str(home)
    done = subprocess.run(words, env=env, cwd=home, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{home}: {done.stderr}"
    return json.loads((home / "report.json").read_text())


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


def explained(report):
    facts = [fact["statement"] for fact in report["evidence"] if fact["abnormal"]]
    return "\n".join([report["summary"], *facts, *(gap["text"] for gap in report["gaps"])])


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
