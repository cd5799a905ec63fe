import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.domain.report import Report
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION
from tests.support.terminal import terminal

DEMO = ("--demo", *DEMO_FLAGS)


def test_the_json_keeps_its_contract(investigate):
    run = investigate(DEMO_QUESTION, *DEMO, "--no-model", "--fail-on", "incident")

    report = run.report
    assert (run.code, report["schema_version"], report["question"]) == (1, 1, DEMO_QUESTION)
    assert (report["verdict"], report["degraded"], report["elsewhere"]) == ("incident", False, [])
    assert report["onset"] == "2026-03-10T22:03:00+01:00"
    assert (
        report["scope"].items()
        >= {
            "services": ["order-service"],
            "start": "2026-03-10T21:45:00+01:00",
            "end": "2026-03-10T22:30:00+01:00",
            "timezone": "Europe/Berlin",
        }.items()
    )
    promised = {
        "suspects": "service labels kind trigger confidence onset ended evidence",
        "evidence": "id agent service signal statement before during unit abnormal query",
        "tasks": "id agent depends_on status error",
        "actions": "text",
    }
    for name, keys in promised.items():
        assert report[name]
        assert all(entry.keys() >= set(keys.split()) for entry in report[name])
    assert report["usage"].keys() >= {
        "queries",
        "model_calls",
        "prompt_tokens",
        "completion_tokens",
    }
    assert Report.model_validate_json(run.out).suspects[0].service == "order-service"


def test_every_claim_cites_evidence_that_has_a_query(investigate):
    report = investigate(DEMO_QUESTION, *DEMO).report

    backed = {fact["id"] for fact in report["evidence"] if fact["query"]}
    for section in ("suspects", "impact", "timeline", "inferences", "ruled_out"):
        assert report[section]
        claims = [claim for claim in report[section] if not claim.get("alert")]
        assert all(set() < set(claim["evidence"]) <= backed for claim in claims)
    alerts = {moment["alert"] for moment in report["timeline"]} - {None}
    assert set() < alerts <= {alert["name"] for alert in report["alerts"] if alert["query"]}


def test_fail_on_passes_a_healthy_shop(investigate):
    gates = ("--fail-on", "incident", "--fail-on", "inconclusive", "--fail-on", "degraded")
    run = investigate("smoke", "--service", "Orders", "--since", "10m", *DEMO, *gates)

    assert (run.code, run.report["verdict"]) == (0, "healthy")
    assert run.report["scope"]["services"] == ["order-service"]
    assert run.report["scope"]["start"] == "2026-03-11T08:50:00+01:00"


def test_a_dry_run_shows_scope_and_plan_with_aliases_from_settings(investigate, home):
    (home / "config.toml").write_text('[aliases]\n"订单服务" = "order-service"', "utf-8")

    run = investigate("昨晚 22 点订单服务为什么变慢了？", *DEMO, "--dry-run")

    assert (run.code, run.err) == (0, "")
    assert run.report["scope"]["services"] == ["order-service"]
    assert run.report["scope"]["start"] == "2026-03-10T21:45:00+01:00"
    assert [(t["agent"], t["depends_on"], t["status"]) for t in run.report["tasks"]] == [
        ("log-agent", [], "planned"),
        ("metric-agent", [], "planned"),
        ("change-agent", [], "planned"),
        ("trace-agent", [], "planned"),
        ("report-agent", ["task-1", "task-2", "task-3", "task-4"], "planned"),
    ]


def test_with_no_time_the_window_is_the_last_hour(investigate):
    scope = investigate("checkout 500s, p99 up on api-2", *DEMO, "--dry-run").report["scope"]

    assert (scope["start"], scope["end"]) == ("2026-03-11T08:00:00+01:00", DEMO_FLAGS[1])
    assert scope["baseline_start"] == "2026-03-11T07:00:00+01:00"


def test_a_source_that_is_not_given_is_noted_and_is_no_degradation(investigate, telemetry):
    run = investigate("what broke?", *telemetry.service("api").flags())

    assert (run.report["verdict"], run.report["degraded"]) == ("healthy", False)
    assert [task["agent"] for task in run.report["tasks"]] == ["metric-agent", "report-agent"]
    assert "No logs were given" in run.gaps


def test_files_replace_configured_servers(investigate, telemetry, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_URL", "http://127.0.0.1:9")

    assert not investigate("what broke?", *telemetry.service("api").flags()).report["degraded"]


@pytest.mark.parametrize("question", ["what is the capital of France?", "weather tomorrow?"])
def test_an_unrelated_question_gets_an_empty_plan(investigate, question):
    run = investigate(question, *DEMO)

    assert (run.code, run.report["verdict"], run.report["tasks"]) == (2, "out_of_scope", [])


def test_a_misspelt_name_in_the_question_is_pointed_out(investigate):
    run = investigate("is paymnt-service slow?", *DEMO)

    assert "No service is called paymnt-service. The nearest: payment-service" in run.gaps


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("why slow?",), "Give --prometheus URL"),
        ((" ", *DEMO), "The question is empty"),
        (("why slow?", *DEMO, "--service", "ordr"), "names for --service: order-service"),
        (("why slow at 25:99?", *DEMO), "--at"),
        (("why slow?", *DEMO, "--at", "2030-01-01T10:00"), "future"),
        (("why slow?", *DEMO, "--since", "soon"), "--since"),
        (("why slow?", "--demo", "--tz", "Europe/Berlinn"), "Europe/Berlin"),
        (("why slow?", *DEMO, "--timeout", "0"), "--timeout"),
        (("why slow?", *DEMO, "--timeout", "nan"), "--timeout"),
        (("why slow?", *DEMO, "--from", "x"), "Give one of the three"),
        (("why slow?", "--loki", "localhost:3100"), "--loki"),
    ],
)
def test_wrong_usage_says_what_and_the_fix(investigate, arguments, said):
    run = investigate(*arguments)

    assert (run.code, run.out) == (2, "")
    assert run.err.startswith("Error: ")
    assert said in run.err


def test_output_goes_to_the_file_and_progress_to_standard_error(investigate, home):
    run = investigate("anything wrong?", *DEMO, "--format", "markdown", "--output", "report.md")

    assert (run.code, run.out) == (0, "")
    assert (home / "report.md").read_text("utf-8").startswith("# Healthy\n")
    assert len(re.findall(r"^(log|metric)-agent: ok in", run.err, re.MULTILINE)) == 2


@pytest.mark.parametrize(
    ("words", "opening"),
    [
        (["report.HTML"], "<!doctype html>"),
        (["report.htm"], "<!doctype html>"),
        (["report.md"], "# healthy"),
        (["report.json"], "{"),
        (["report.txt"], " healthy"),
        (["report.html", "--format", "json"], "{"),
    ],
)
def test_with_no_format_the_files_ending_chooses(home, words, opening):
    CliRunner().invoke(app, ["investigate", "anything wrong?", *DEMO, "--output", *words])

    assert (home / words[0]).read_text("utf-8").lower().startswith(opening)


def test_a_report_that_cannot_be_written_is_not_lost(investigate):
    run = investigate("anything wrong?", *DEMO, "--output", "no/such/folder/report.json")

    assert (run.code, run.report["verdict"]) == (4, "healthy")
    assert "Cannot write no/such/folder/report.json" in run.err


def test_a_fault_of_our_own_exits_with_70_and_no_traceback():
    script = "import opsagent.app.runtime as r; r.demo_sources = None; import opsagent.__main__"
    command = [sys.executable, "-c", script, "investigate", "why slow?", "--demo"]

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 70
    assert done.stderr.startswith("Error: a fault in opsagent itself (TypeError")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["investigate", "--help"], {"numpy", "rich", "requests"}),
        (["investigate", "all ok?", "--demo"], {"requests", "openai", "yaml"}),
    ],
)
def test_heavy_libraries_load_only_when_used(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "opsagent", *arguments]

    done = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & unwanted


def test_a_dash_is_standard_output(failing_api, home):
    assert failing_api("--output", "-").cause == ("api", "errors")
    assert not (home / "-").exists()


def test_on_a_terminal_a_written_report_is_summed_up(telemetry):
    files = telemetry.service("api", error_ratio=0.2).flags()

    with terminal("investigate", "what broke?", *map(str, files), "--output", "a.html") as screen:
        assert "requests failed" in screen.until("Wrote INC-")
        assert screen.until("\n").rstrip().endswith(" to a.html.")


def test_a_failed_gate_says_why(failing_api):
    failed, passed = failing_api("--fail-on", "incident"), failing_api("--fail-on", "degraded")

    assert failed.err.splitlines()[-1] == f"Failing on incident: {failed.report['summary']}"
    assert (failed.code, passed.code, "Failing" in passed.err) == (1, 0, False)


def test_a_closed_standard_error_costs_neither_the_report_nor_the_code():
    unread, stderr = os.pipe()
    os.close(unread)
    command = [sys.executable, "-m", "opsagent", "investigate", DEMO_QUESTION, *DEMO]

    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, text=True)
    os.close(stderr)

    assert (done.returncode, "connection-pool" in done.stdout) == (0, True)


def test_no_standard_error_at_all_costs_nothing_either():
    command = [sys.executable, "-m", "opsagent", "investigate", DEMO_QUESTION, *DEMO]

    done = subprocess.run(["sh", "-c", '"$@" 2>&-', "sh", *command], capture_output=True, text=True)

    assert (done.returncode, "connection-pool" in done.stdout) == (0, True)
