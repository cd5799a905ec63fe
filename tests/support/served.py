"""The real `opsagent serve`, in a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from tests.support.servers import _tether

ROOT = Path(__file__).parents[2]


def eventually(look, seconds=120, explain=lambda: ""):
    give_up = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > give_up:
            pytest.fail(f"It did not happen within {seconds} s.\n{explain()}")
        time.sleep(0.05)
    return found


class Served(str):
    """The server's URL. Its methods send the token, if the server has one."""

    def get(self, path, **more):
        return requests.get(self + path, **{"headers": self.headers, "timeout": 120, **more})

    def post(self, path, body=None, **more):
        more = {"headers": self.headers, "timeout": 120, **more}
        return requests.post(self + path, json=body, **more)

    def until(self, look):
        return eventually(look, explain=self.log)

    def reports(self, least=0):
        """Return the reports, newest first, once there are `least` and no alert is waiting."""

        def settled():
            page = self.get("/api/ops/reports").json()
            return page if len(page["reports"]) >= least and not page["waiting"] else None

        listed = self.until(settled)["reports"]
        return [self.get(f"/reports/{one['id']}.json").json() for one in listed]

    def metric(self, series):
        found = re.search(rf"^{re.escape(series)} (\S+)$", self.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0


@contextmanager
def served(*flags, port=0, stdin=subprocess.DEVNULL, **variables):
    """Start the server and yield its URL, which also has `process` and `log()`.

    The server gets the test's environment and folder, plus `variables`. It is stopped by SIGKILL.
    """
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "plugins")))
    environment = os.environ | {"PYTHONPATH": paths} | {k: str(v) for k, v in variables.items()}
    command = [sys.executable, "-m", "opsagent", "serve", "--port", *map(str, (port, *flags))]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "serve.log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*_tether(), *command], stdin=stdin, stderr=output, env=environment
            )

        def address():
            ended = process.poll() is not None
            found = re.search(r"Listening on (\S+)", log.read_text())
            assert found or not ended, f"opsagent serve did not start:\n{log.read_text()}"
            return found

        try:
            url = Served(eventually(address, explain=log.read_text)[1])
            token = environment.get("OPSAGENT_SERVER_TOKEN")
            url.headers = {"Authorization": f"Bearer {token}"} if token else {}
            url.process, url.log = process, log.read_text
            yield url
        finally:
            process.kill()
            process.wait()
