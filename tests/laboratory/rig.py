"""Starts one copy of the shop with a Prometheus of its own, and breaks it on request."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import requests

from tests.laboratory.background import load, shipping
from tests.support import servers

SERVICES = ("storefront", "orders", "inventory")
FAULTS = {
    "leak": lambda lab: lab.configure(sale=True),  # orders keeps every other connection
    "slow": lambda lab: lab.configure(warehouse_seconds=8.4),  # seven times the usual
    "exceptions": lambda lab: lab.configure(box_size=0),  # inventory divides by it
    "kill": lambda lab: lab.kill("inventory"),
}


class Laboratory:
    def __init__(self, folder, ports, prometheus):
        self.folder, self.ports, self.prometheus = folder, ports, prometheus
        self.logs = {name: folder / f"{name}.log" for name in SERVICES}
        self.processes = {}
        self._settings = {}

    def inject(self, fault):
        FAULTS[fault](self)

    def mend(self):
        """Undoes every fault. Only a restart gives leaked connections back."""
        if self._settings.get("sale"):
            self.kill("orders")
        self.start()

    def configure(self, **settings):
        self._settings |= settings
        draft = self.folder / "settings.draft"
        draft.write_text(json.dumps(self._settings))
        draft.replace(self.folder / "settings.json")

    def start(self):
        """Restore the usual settings, and start the services that are not running."""
        self._settings = {}
        self.configure()
        for name in reversed(SERVICES):
            if name not in self.processes:
                self._launch(name)

    def kill(self, name):
        if process := self.processes.pop(name, None):
            with process:
                process.kill()

    def stop(self):
        for name in SERVICES:
            self.kill(name)

    def _launch(self, name):
        with self.logs[name].open("ab") as log:
            # A service ends when the pipe closes, even if this process is killed outright.
            process = self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "shop", name],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
            )
        give_up = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < give_up:
            with suppress(requests.RequestException):
                if requests.get(f"http://127.0.0.1:{self.ports[name]}/metrics", timeout=2).ok:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"{name} did not start:\n{self.logs[name].read_text()[-2000:]}")


@contextmanager
def laboratory(folder, *, loki=None, tenant=None, prometheus_config=None):
    """Start the shop and its Prometheus, and yield once they are running under load.

    `prometheus_config` adds sections such as `rule_files` and `alerting`, and further
    `scrape_configs`. Paths in it are relative to `folder`.
    """
    binary = servers.required("prometheus")
    *own, web = _free_ports(len(SERVICES) + 1)
    ports = dict(zip(SERVICES, own, strict=True))
    (folder / "ports.json").write_text(json.dumps(ports))
    (folder / "prometheus.yml").write_text(json.dumps(_config(ports, prometheus_config or {})))
    lab = Laboratory(folder, ports, f"http://127.0.0.1:{web}")
    command = [binary, "--config.file=prometheus.yml", f"--web.listen-address=127.0.0.1:{web}"]
    command += ["--storage.tsdb.path=data"]  # Debian's default is a folder of the system
    with ExitStack() as stack:
        stack.callback(lab.stop)
        lab.start()
        stack.enter_context(load(ports["storefront"]))
        if loki:
            stack.enter_context(shipping(lab.logs.items(), loki, tenant))
        stack.enter_context(servers.running(command, f"{lab.prometheus}/-/ready", folder))
        yield lab


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(servers.free_port())
    return ports


def _config(ports, more):
    jobs = [
        {"job_name": name, "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        for name, port in ports.items()
    ]
    return more | {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s", **more.get("global", {})},
        "scrape_configs": [*jobs, *more.get("scrape_configs", ())],
    }
