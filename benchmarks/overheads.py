"""Measures what the history, tracing and the HTTP server add to an investigation of the demo."""

import os
import re
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import requests
from processes import DEMO, OPSAGENT, compile_opsagent, measure, median_seconds, succeeded

RUNS, CALLERS, QUESTIONS = 7, 20, 100
STORED_REPORTS = (0, 1000, 5000)


class Collector(BaseHTTPRequestHandler):
    """Accepts every export of traces."""

    exports = 0

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        Collector.exports += 1
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def history() -> None:
    from opsagent.app.history import database, insert_report, save_report, similar_incidents
    from opsagent.app.investigation import investigate
    from opsagent.app.options import RunOptions
    from opsagent.app.runtime import Runtime

    report = investigate(Runtime(RunOptions(demo=True)), DEMO[1])
    report, runtime = report.model_copy(update={"simulated": False}), Runtime(RunOptions(save=True))
    stored = 0
    for wanted in STORED_REPORTS:
        with database().writing() as connection:
            for _ in range(wanted - stored):
                insert_report(connection, report, runtime)
        times = []
        for _ in range(RUNS):
            started = time.monotonic()
            similar_incidents(report, runtime, [])
            assert save_report(report, runtime).id
            times.append(time.monotonic() - started)
        stored, megabytes = wanted + RUNS, database().path.stat().st_size / 1e6
        print(
            f"history of {wanted:5}: {statistics.median(times) * 1000:.0f} ms, {megabytes:.0f} MB"
        )


def tracing(home: str) -> None:
    collector = HTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    for name, variables in (("off", {}), ("on", endpoint)):
        env = {**os.environ, **variables}
        runs = [succeeded(measure([OPSAGENT, *DEMO], home, env), name) for _ in range(RUNS)]
        print(f"tracing {name:3}: {median_seconds(runs):.2f} s, {runs[0].megabytes:.0f} MB")
    assert Collector.exports == RUNS


def server(home: str) -> None:
    log = Path(home, "server.log")
    with log.open("w") as output:
        process = subprocess.Popen([OPSAGENT, "serve", "--demo", "--port", "0"], stderr=output)
    try:
        while not (url := re.search(r"http://\S+", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)

        def ask(_: int) -> None:
            answer = requests.post(f"{url[0]}/api/ops/investigate", json={"question": DEMO[1]})
            assert answer.json()["verdict"] == "incident"

        def memory() -> float:
            metrics = requests.get(f"{url[0]}/metrics").text
            return float(re.findall(r"(?m)^process_resident_memory_bytes (\S+)", metrics)[0]) / 1e6

        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(ask, range(CALLERS)))
            before, started = memory(), time.monotonic()
            list(pool.map(ask, range(QUESTIONS)))
        rate = QUESTIONS / (time.monotonic() - started)
        print(
            f"server: {rate:.1f} investigations a second; {before:.0f} MB, then {memory():.0f} MB"
        )
    finally:
        process.terminate()
        process.wait()


def main() -> None:
    compile_opsagent()
    for name in [name for name in os.environ if name.startswith(("OPSAGENT_", "OPENAI_", "OTEL_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"OPSAGENT_HOME": home, "no_proxy": "127.0.0.1"}
        os.chdir(home)
        history()
        tracing(home)
        server(home)


if __name__ == "__main__":
    main()
