import os

import pytest

import opsagent

SLOW = "why was order-service slow last night at 22:00?"


def files(run):
    return [citation["file"] for citation in run.report["citations"]]


def test_the_demo_cites_its_runbook_in_every_format(investigate, home):
    brief, full = (
        investigate(SLOW, "--demo", "--format", "terminal", *v).out for v in ([], ["-v"])
    )
    assert "Runbook   connection-pool.md:4, Connection pool exhausted" in brief
    assert "pg_stat_activity" not in brief
    assert "pg_stat_activity" in full
    assert "## Runbook\n" in (markdown := investigate(SLOW, "--demo", "--format", "markdown").out)
    assert "````text\nRequests wait" in markdown
    assert not (home / "cache").exists()


@pytest.mark.parametrize(
    ("texts", "cited"),
    [
        (["# Pool\nx", "# order-service\n## Pool\nx"], ["1.md"]),
        (["# Pool\nx", "# 连接池\nConnection is not available, request timed out"], ["1.md"]),
        (["# Stalls\nThe log has: Connection is not available, request timed out"], ["0.md"]),
        (["# payment-service\n## Pool\nx", "# billing-api\n## Pool\nx"], []),
        (["# order-service\nIt has a connection pool.", "# DNS\nx"], []),
    ],
)
def test_kind_service_and_logs_choose_the_section(books, texts, cited):
    folder = books({f"{n}.md": text for n, text in enumerate(texts)})
    report = opsagent.investigate(SLOW, demo=True, runbooks=folder)
    assert [citation.file for citation in report.runbooks] == cited


def test_a_healthy_report_cites_none(investigate):
    run = investigate("was anything wrong last night at 22:00?", "--scenario", "nightly-job")
    assert (run.report["verdict"], run.report["runbooks"]) == ("healthy", [])


def test_a_missing_folder(failing_api, ask_it, monkeypatch):
    run = failing_api("--runbooks", "nowhere")
    assert run.code == 2
    assert "There is no folder nowhere" in run.err
    monkeypatch.setenv("OPSAGENT_RUNBOOKS", "nowhere")
    run = failing_api()
    assert (run.report["verdict"], run.report["degraded"]) == ("incident", False)
    assert "nowhere: No such file" in run.gaps
    assert "nowhere: No such file" in (run := ask_it("pool")).report["answer"]
    assert run.code == 3


def test_a_fault_never_costs_the_report(investigate, monkeypatch):
    monkeypatch.setattr("opsagent.runbooks.search.section_for", lambda *_: 1 / 0)
    run = investigate(SLOW, "--demo")
    assert run.cause == ("order-service", "connection-pool")
    assert "No runbook is cited" in run.gaps


def test_where_the_folders_come_from(books, home, ask_it, monkeypatch):
    for name in "abcd":
        books({f"{name}.md": "# Pool\nx"}, name)
    (home / "config.toml").write_text('runbooks = "../a"\n[contexts.prod]\nrunbooks = ["../b"]')
    monkeypatch.chdir(home.parent)
    assert files(ask_it("pool")) == ["a.md"]
    assert files(ask_it("pool", "--context", "prod")) == ["b.md"]
    monkeypatch.setenv("OPSAGENT_RUNBOOKS", os.pathsep.join("cd"))
    assert files(run := ask_it("pool")) == ["c/c.md"]
    assert "See also d/d.md:1, Pool." in run.report["answer"]
    assert files(ask_it("pool", "--demo")) == ["connection-pool.md"]
    assert files(ask_it("pool", "--demo", "--runbooks", "a")) == ["a.md"]
