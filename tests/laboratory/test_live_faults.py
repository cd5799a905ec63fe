"""The installed command against a running application: one copy of it for each fault."""

import json
import os
import subprocess
import sysconfig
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
    "kill": ("orders", "ConnectionRefusedError"),
}
SOURCES = ("metrics", "metrics and logs")
CALM_SECONDS, FAULT_SECONDS = 60, 40


def ask(lab, since, loki, tenant):
    words = [COMMAND, "investigate", "is anything wrong?", "--since", since, "--format", "json"]
    words += ["--prometheus", lab.prometheus]
    own = {"OPSAGENT_HOME": str(lab.folder), "no_proxy": "127.0.0.1"}
    if loki:
        words += ["--loki", loki]
        own["OPSAGENT_LOKI_TENANT"] = tenant
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPSAGENT_", "OPENAI_"))}
    done = subprocess.run(
        words, env=env | own, cwd=lab.folder, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr + done.stdout
    (lab.folder / f"report-{since}-{'logs' if loki else 'metrics'}.json").write_text(done.stdout)
    return json.loads(done.stdout)


def await_scrapes(lab):
    """Prometheus is ready some seconds before it first scrapes."""
    for _ in range(240):
        found = requests.get(f"{lab.prometheus}/api/v1/query?query=up==1", timeout=30).json()
        if len(found["data"]["result"]) == len(SERVICES):
            return
        time.sleep(0.5)
    pytest.fail("Prometheus does not scrape every service")


def experiment(fault, lab, loki):
    def reports(since):
        asked = zip(SOURCES, [None, loki] if loki else [None], strict=False)
        return {sources: ask(lab, since, url, fault) for sources, url in asked}

    await_scrapes(lab)
    time.sleep(CALM_SECONDS)
    before = reports("30s")
    lab.inject(fault)
    time.sleep(FAULT_SECONDS)
    return {"before": before, "after": reports("1m")}


@pytest.fixture(scope="module")
def experiments(tmp_path_factory):
    servers.required("prometheus")
    folder = tmp_path_factory.mktemp
    with ThreadPoolExecutor(len(CAUSES)) as pool, ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "127.0.0.1")
        loki = None
        if servers.find("loki"):
            loki = stack.enter_context(servers.loki(folder("loki"), tenants=True))
        running = {}
        for fault in CAUSES:
            lab = stack.enter_context(laboratory(folder(fault), loki=loki, tenant=fault))
            running[fault] = pool.submit(experiment, fault, lab, loki)
        return {fault: future.result() for fault, future in running.items()}


def report_of(experiments, fault, when, sources):
    if not (report := experiments[fault][when].get(sources)):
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


@pytest.mark.parametrize("fault", LOGGED)
def test_reads_the_exception_from_real_tracebacks(experiments, fault):
    report = report_of(experiments, fault, "after", "metrics and logs")
    service, exception = LOGGED[fault]
    said = [fact["statement"] for fact in report["evidence"] if fact["service"] == service]
    assert any(exception in statement for statement in said), explained(report)
