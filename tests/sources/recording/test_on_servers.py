"""Recorded from real Prometheus and Loki, and replayed once they have stopped."""

import numpy as np
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.domain.logs import LogLine
from tests.support import remote_write, servers, stand_ins
from tests.support.exposition import Exposition
from tests.support.telemetry import ONSET

QUESTION = "why is checkout slow?"
TIMES = np.arange(ONSET - 4500, ONSET + 1801, 60)
FAULT = "ERROR HikariPool-1 - Connection is not available, request timed out; password=hunter2"


def fill(prometheus, loki):
    """A checkout in each of two namespaces. The one in shop runs out of connections."""
    metrics = Exposition(TIMES)
    for namespace, failing in (("shop", TIMES >= ONSET), ("staging", TIMES < 0)):
        labels = {"service": "checkout", "namespace": namespace}
        p99 = np.where(failing, 2, 0.2)
        metrics.requests("http_server_requests_seconds", {**labels, "status": "200"}, 20, p99)
        lines = [LogLine(time, "checkout", "INFO paid by ann@example.com") for time in TIMES]
        lines += [LogLine(t + n, "checkout", FAULT) for t in TIMES[failing] for n in range(1, 9)]
        servers.push(loki, lines, namespace=namespace)
    remote_write.write(prometheus, metrics)


def test_replays_give_the_same_reports(investigate, tmp_path, folder, findings, stored_text):
    def record(into, *flags):
        runs[into] = investigate(QUESTION, "--at", int(ONSET), "--record", into, *flags)
        return runs[into]

    runs = {}
    for name in ("prometheus", "loki"):
        (tmp_path / name).mkdir()
    with (
        servers.receiver(tmp_path / "prometheus", "prometheus") as prometheus,
        servers.loki(tmp_path / "loki") as loki,
        stand_ins.serving(lambda request: request.hang()) as hung,
        stand_ins.serving(lambda request: request.answer(403, "token=hunter2")) as refusing,
    ):
        fill(prometheus, loki)
        both = ("--prometheus", prometheus, "--loki", loki)
        staging = ("--prometheus", prometheus, "--namespace", "staging")
        whole = record(folder, *both)
        calm = record(tmp_path / "calm", *staging, "--loki", loki)
        refused = record(tmp_path / "refused", *staging, "--loki", refusing)
        late = record(tmp_path / "late", *staging, "--loki", hung, "--timeout", 1)

    assert whole.cause == ("checkout", "connection-pool")
    assert whole.report["suspects"][0]["labels"]["namespace"] == "shop"
    verdicts = [run.report["verdict"] for run in (calm, refused, late)]
    assert verdicts == ["healthy", "inconclusive", "inconclusive"]
    for into, run in runs.items():
        assert findings(investigate(QUESTION, "--from", into)) == findings(run), into.name
    assert "Connection is not available" in stored_text()
    assert "hunter2" not in stored_text()
    assert "ann@example.com" not in stored_text()
    listed = CliRunner().invoke(app, ["services", "--from", str(folder)]).stdout.splitlines()
    assert [line.split()[0] for line in listed] == ["shop/checkout", "staging/checkout"]
    namesake = investigate(QUESTION, "--from", folder, "--service", "staging/checkout")
    assert namesake.report["verdict"] == "healthy"
    unseen = investigate(QUESTION, "--from", tmp_path / "calm", "--service", "cart")
    assert unseen.report["verdict"] == "inconclusive"
