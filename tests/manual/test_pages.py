import re
import time

import pytest

import opsagent
from tests.support import servers
from tests.support.exposition import requests_served
from tests.support.manual import DOCS, examples, in_a_shell
from tests.support.stand_ins import serving


def test_the_first_steps_run_as_written(home):
    steps = "Find the cause", "Check the answer", "Share the report"
    found, checked, shared = map(in_a_shell, examples("investigating.md", "sh", *steps))

    assert [one.returncode for one in (found, checked, shared)] == [0, 0, 0]
    assert found.stdout.count("order-service · connection-pool") == 2
    assert "payment-service" in checked.stdout.rpartition("queries in")[2]
    assert "connection-pool.md" in checked.stdout.rpartition("queries in")[2]
    assert "ran out of connections" in (home / "incident.html").read_text()


def test_the_runbook_steps_run_as_written(tmp_path):
    with servers.prometheus(tmp_path, [requests_served("checkout", time.time(), 600)]) as url:
        read, branch = (
            in_a_shell(script, OPSAGENT_PROMETHEUS_URL=url)
            for script in examples("investigating.md", "sh", "In a runbook or a script")
        )

    assert "checkout · errors" in read.stdout, read.stderr
    assert branch.stdout == "errors\n", branch.stderr


@pytest.mark.parametrize(("pages", "verdict"), [(0, "healthy"), (1, "inconclusive")])
def test_the_pager_plugin_runs_as_written(investigate, home, monkeypatch, pages, verdict):
    [source] = examples("plugins.md", "python", "Adding a source")
    (home / "pager.py").write_text(source)
    now = time.time()
    page = {"at": now - 300, "app": "checkout", "title": "Customers cannot pay"}

    with (
        servers.prometheus(home, [requests_served("checkout", now)]) as prometheus,
        serving(lambda request: request.answer(200, [page] * pages)) as url,
    ):
        monkeypatch.setenv("OPSAGENT_PAGER_URL", url)
        run = investigate("is it ok?", "--prometheus", prometheus, "--plugin", home / "pager.py")

    assert (run.report["verdict"], run.report["degraded"]) == (verdict, False), run.gaps
    assert sum(f"{url}/pages?" in fact["query"] for fact in run.report["evidence"]) == pages


def test_the_worked_score_is_that_of_the_demo():
    page = (DOCS / "how-it-works.md").read_text("utf-8")
    table = re.search(r"(?ms)^\| Step \|.*?\n\n", page)[0]
    steps, *columns = zip(
        *(row.split("|")[1:-1] for row in table.strip().splitlines()), strict=True
    )
    question = "why was order-service slow last night at 22:00?"
    report = opsagent.investigate(question, demo=True, tz="Europe/Berlin", now="2026-03-11T09:00")

    for suspect, column in zip(report.suspects, columns, strict=True):
        factors = [one.factor for one in suspect.adjustments]
        figures = [float(found) for found in re.findall(r"\d+\.\d+", " ".join(column))]

        assert column[0].strip() == suspect.service
        assert figures == pytest.approx([suspect.severity, *factors, suspect.score], abs=0.05)
        assert all(f"`{one.rule}`" in " ".join(steps) for one in suspect.adjustments)
