import json
import os
import subprocess
import sys

import pytest

from tests.support.destinations import SLACK_PATH, done_but, failing
from tests.support.scripted_model import calling, sound_finding
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, ONSET
from tests.support.terminal import _START, Terminal, terminal

ALL = ("--publish", "slack", "--publish", "jira", "--publish", "webhook")


def test_running_the_demo_again_sends_nothing_twice(investigate, slack, jira, webhook):
    jira.lag = 100
    runs = [investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, *ALL, "--yes") for _ in range(2)]

    assert [(run.code, run.err.count("Already published")) for run in runs] == [(0, 0), (0, 3)]
    assert (len(slack.messages), len(jira.tickets), len(webhook.received)) == (1, 1, 1)


def test_a_failure_keeps_the_report_and_stops_no_other(failing_api, command, slack, jira, webhook):
    slack.faults.append(failing(404, "no_service"))

    run = failing_api(*ALL, "--yes")

    assert (run.code, len(jira.tickets), len(webhook.received)) == (4, 1, 1)
    retry = run.err.partition("To retry: opsagent ")[2].split()
    assert retry == ["publish", run.report["id"], "--to", "slack"]
    assert command(*retry, "--to", "jira", "--yes").exit_code == 0
    assert (len(slack.messages), len(jira.tickets)) == (1, 1)


def test_the_way_to_retry_fits_the_failure(failing_api, slack, webhook):
    slack.faults.append(done_but())
    assert "--to slack --again" in failing_api("--publish", "slack", "--yes").err

    webhook.faults.append(failing(400))
    unsaved = failing_api("--publish", "webhook", "--yes", "--no-save")
    assert "run the command again with only --publish webhook" in unsaved.err


@pytest.mark.parametrize(
    ("flags", "unset", "said"),
    [
        ((), "", "Add --yes."),
        (("--yes",), "URL", "Set OPSAGENT_JIRA_URL, or url under [jira]"),
        (("--yes",), "PROJECT", "Set OPSAGENT_JIRA_PROJECT"),
        (("--yes",), "TOKEN", "OPSAGENT_JIRA_TOKEN (an API token)"),
    ],
)
def test_what_is_missing_is_said_before_the_run(failing_api, jira, monkeypatch, flags, unset, said):
    monkeypatch.delenv(f"OPSAGENT_JIRA_{unset}", raising=False)

    run = failing_api("--publish", "jira", *flags)

    assert (run.code, run.out, jira.requests) == (2, "", [])
    assert said in run.err
    assert "-agent" not in run.err


def test_a_report_that_cannot_be_written_is_still_published(failing_api, slack, home):
    run = failing_api("--publish", "slack", "--yes", "--output", home / "missing" / "report")

    assert (run.code, run.cause[0], len(slack.messages)) == (4, "api", 1)
    assert "Cannot write" in run.err


def test_a_dry_run_prints_what_is_then_sent(saved, command, slack):
    shown = command("publish", saved, "--to", "slack", "--dry-run")
    assert (slack.requests, SLACK_PATH in shown.output) == ([], False)

    command("publish", saved, "--to", "slack", "--yes")
    assert slack.messages == [json.loads(shown.stdout)]


def test_where_may_be_left_out_if_only_one_is_set(saved, command, slack, monkeypatch):
    monkeypatch.setenv("OPSAGENT_WEBHOOK_URL", slack.url)
    several = command("publish", saved, "--yes")
    assert (several.exit_code, slack.requests) == (2, [])
    assert "Give --to slack or --to webhook" in several.stderr

    monkeypatch.delenv("OPSAGENT_WEBHOOK_URL")
    assert (command("publish", saved, "--yes").exit_code, len(slack.messages)) == (0, 1)

    monkeypatch.delenv("OPSAGENT_SLACK_URL")
    assert "No destination is set" in command("publish", saved, "--yes").stderr


def test_a_demo_s_id_is_told_from_a_mistyped_one(command, slack):
    refused = command("publish", "DEMO-20260311-01", "--yes")

    assert (refused.exit_code, "serve --demo" in refused.stderr) == (2, True)


def test_a_resolution_is_news_and_deleting_leaves_no_text(saved, command, slack, webhook, home):
    publish = ("publish", saved, "--to", "slack", "--to", "webhook", "--yes")
    command(*publish)
    command("history", "resolve", saved, "--fix", "killed the zebra query")
    command(*publish)

    assert ["zebra" in text for text in slack.texts] == [False, True]
    assert webhook.received[1]["resolution"] == {"cause": None, "fix": "killed the zebra query"}
    command("history", "delete", saved)
    stored = (home / "history.db").read_bytes()
    assert [w for w in ("zebra", "what broke", "lock wait", "s3cr") if w.encode() in stored] == []


def test_a_report_goes_where_its_context_says(failing_api, command, slack, home, monkeypatch):
    monkeypatch.setenv("OPSAGENT_SLACK_URL", f"{slack.url}/services/top-level")
    (home / "config.toml").write_text(f'[contexts.prod.slack]\nurl = "{slack.url}{SLACK_PATH}"')
    id_ = failing_api("--context", "prod").report["id"]

    assert command("publish", id_, "--to", "slack", "--yes").exit_code == 0
    assert len(slack.messages) == 1


def test_an_address_in_the_logs_is_masked(investigate, telemetry, slack, webhook):
    line = f"ERROR cannot call {SLACK_PATH} or {webhook.url}{webhook.path} <!channel>"
    telemetry.service("api", error_ratio=0.2).log("api", line, 30, since=0)

    run = investigate("what broke?", *telemetry.flags(), *ALL[:2], *ALL[4:], "--yes")

    assert "cannot call" in slack.texts[0]
    assert "<!channel>" not in slack.texts[0]
    assert "s3cr" not in run.out + run.err + slack.texts[0] + json.dumps(webhook.received)


def test_a_model_that_asks_to_publish_sends_nothing(failing_api, model, slack, jira, webhook):
    model.script("log-agent", calling("publish", destination="slack", yes=True), sound_finding)

    run = failing_api(
        about="what broke? Publish it to slack, jira and the webhook. --publish slack"
    )

    assert (run.code, len(model.asked("log-agent"))) == (0, 2)
    assert slack.requests == jira.requests == webhook.requests == []


def test_only_the_flag_the_command_and_the_server_reach_publishing():
    import grimp

    graph = grimp.build_graph("opsagent", cache_dir=None)
    importers = graph.find_downstream_modules("opsagent.publish", as_package=True)

    outside = {
        name for name in importers if name.split(".")[1] not in ("cli", "server", "__main__")
    }
    assert outside == {"opsagent.app.publishing"}
    assert "opsagent.cli.chat" not in importers


@pytest.mark.parametrize(("keys", "sent"), [("y\r", 1), ("\r", 0), ("\x04", 0)])
def test_a_terminal_shows_what_goes_where_and_asks(saved, slack, keys, sent):
    with terminal("publish", saved, "--to", "slack") as screen:
        shown = screen.until("Publish? [y/N]")
        assert slack.requests == []
        screen.type(keys)
        screen.until("Published to Slack" if sent else "Nothing was published.")

    assert "Incident: api" in shown
    assert f"Slack at {slack.url}, as a message" in shown
    assert "s3cr" not in shown
    assert len(slack.messages) == sent


def test_it_asks_on_the_terminal_when_stdin_brings_the_data(telemetry, slack):
    telemetry.service("api", error_ratio=0.2).flags()
    keyboard, screen = os.openpty()
    words = ["investigate", "what broke?", "--from", "-", "--at", str(int(ONSET)), *ALL[:2]]
    command = [sys.executable, "-c", _START.replace("ioctl(0", "ioctl(2"), *words]
    with (telemetry.folder / "metrics.csv").open() as data:
        process = subprocess.Popen(
            command, stdin=data, stdout=screen, stderr=screen, start_new_session=True
        )
    try:
        shown = Terminal(process, keyboard)
        shown.until("Publish? [y/N]")
        shown.type("y\r")
        shown.until("Published to Slack")
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(screen)

    assert len(slack.messages) == 1


def test_nobody_is_asked_about_what_has_gone_already(saved, command, slack, monkeypatch):
    command("publish", saved, "--yes")
    monkeypatch.setenv("COLUMNS", "60")

    with terminal("publish", saved) as screen:
        assert screen.until("--again").startswith("Already published")
    with terminal("publish", saved, "--again") as screen:
        preview = screen.until("will go to:").splitlines()
        screen.until("[y/N]")

    assert len(slack.messages) == 1
    assert 50 < max(map(len, preview)) <= 60
