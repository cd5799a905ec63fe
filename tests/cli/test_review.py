import json
from datetime import datetime

import pytest

from opsagent.domain.plan import REPORT_AGENT, Plan, Task
from opsagent.errors import UsageError
from opsagent.supervisor.planner import ProposedPlan
from opsagent.util.units import HOUR, MINUTE
from tests.support import servers
from tests.support.exposition import requests_served
from tests.support.terminal import terminal

QUESTION = "why was order-service slow last night at 22:00?"
DEMO = ("--demo", "--now", "2026-03-11T09:00")
PROMPT = "review> "


def reviewed(home, lines, *flags, question=QUESTION):
    """What the screen showed at each prompt, the exit code, and the report."""
    report = home / "report.json"
    words = ["investigate", question, "--review", "--format", "json", "--output", report, *flags]
    with terminal(*map(str, words)) as screen:
        shown = []
        for line in lines:
            shown.append(screen.until(PROMPT))
            screen.type(line + "\r")
        code = screen.process.wait(90)
    return shown, code, json.loads(report.read_text()) if report.exists() else None


def statuses(report):
    return {task["agent"]: task["status"] for task in report["tasks"]}


def test_a_dropped_task_sends_no_query_and_is_named(home):
    lines = ["drop logs, 4", "keep trace-agent", ""]
    shown, code, report = reviewed(home, lines, *DEMO, "--audit", home / "audit")

    assert "21:45–22:30" in shown[0]
    assert [screen.count("Dropped in review") for screen in shown] == [0, 2, 1]
    assert (code, report["verdict"], report["degraded"]) == (0, "incident", False)
    assert [agent for agent, status in statuses(report).items() if status != "ok"] == ["log-agent"]
    assert statuses(report)["log-agent"] == "skipped"
    assert any("log-agent was dropped" in gap["text"] for gap in report["gaps"])
    assert not [fact for fact in report["evidence"] if fact["agent"] == "log-agent"]
    assert '"task-1"' not in "".join(s for s in (home / "audit").open() if '"queried"' in s)


def test_another_window_is_planned_anew_and_keeps_what_was_dropped(home):
    lines = ["drop traces", "window tomorrow", "window 2h", "window 2026-03-09 12:00"]
    lines += ["window 18:00 to 19:00", ""]
    shown, _, report = reviewed(home, lines, *DEMO)

    assert "the window" in shown[2]
    assert "--at" not in shown[2]
    assert "07:00–09:00" in shown[3]
    assert report["scope"]["start"] == "2026-03-09T18:00:00+00:00"
    assert (report["verdict"], statuses(report)["trace-agent"]) == ("healthy", "skipped")


def test_on_a_server_a_window_without_the_service_is_taken_back(home, tmp_path, investigate):
    end = datetime.fromisoformat("2026-03-10T12:00Z").timestamp()
    texts = [requests_served("cart", end - 6 * HOUR), requests_served("checkout", end, 20 * MINUTE)]
    lines = ["window 05:30", "window 11:30 to 12:00", ""]
    with servers.prometheus(tmp_path, texts) as url:
        flags = ["--prometheus", url, "--service", "checkout", "--record", home / "kept"]
        shown, _, report = reviewed(home, lines, *flags, "--at", "2026-03-10 10:45")

    assert "No service 'checkout' has data in that window. The window stays as it was." in shown[1]
    assert "10:30–11:15" in shown[1]
    assert (report["verdict"], report["scope"]["start"]) == (
        "incident",
        "2026-03-10T11:30:00+00:00",
    )
    replayed = investigate(QUESTION, "--from", home / "kept").report
    assert (replayed["scope"], replayed["suspects"]) == (report["scope"], report["suspects"])


@pytest.mark.parametrize("line", ["quit", "\x03", "\x04"])
def test_giving_up_runs_and_saves_nothing(home, telemetry, line):
    telemetry.service("api")
    _, code, report = reviewed(home, [line], *telemetry.flags(), question="is api ok?")

    assert (code, report) == (130, None)
    assert not (home / "history.db").exists()


def test_dropping_all_who_measure_is_not_blamed_on_the_window(home):
    shown, code, report = reviewed(
        home, ["drop logs metrics traces", "window 21:30-23:00", ""], *DEMO
    )

    assert "21:30–23:00" in shown[2]
    assert (code, report["verdict"]) == (3, "inconclusive")
    assert "the tasks that were kept found no data" in report["summary"]
    assert "keep log-agent, metric-agent and trace-agent" in report["actions"][0]["text"]


def test_mistakes_change_nothing(home):
    lines = ["drop 1 nine", "drop report", "drop 1 2 3 4", "dance", ""]
    shown, _, report = reviewed(home, lines, *DEMO)

    assert "No investigating task is called 'nine'. Try: task-1," in shown[1]
    assert "'report'" in shown[2]
    assert "no task to investigate" in shown[3]
    assert "drop TASK" in shown[4]
    assert set(statuses(report).values()) == {"ok"}


def test_it_needs_a_terminal(investigate):
    run = investigate(QUESTION, *DEMO, "--review")

    assert (run.code, run.out) == (2, "")
    assert "--review needs a terminal" in run.err


def test_follow_ups_go_with_their_sweep_and_others_stop_waiting():
    whole = ProposedPlan(
        Plan(
            tasks=(
                Task(id="a", agent="log-agent"),
                Task(id="b", agent="log-agent", depends_on=("a",), sweeps=False),
                Task(id="c", agent="metric-agent", depends_on=("a",)),
                Task(id="d", agent=REPORT_AGENT, depends_on=("a", "b", "c")),
            )
        )
    )

    def graph(selection):
        return {task.id: task.depends_on for task in selection.plan.tasks}

    assert graph(whole.dropping("a")) == {"c": (), "d": ("c",)}
    assert graph(whole.dropping("b")) == {"a": (), "c": ("a",), "d": ("a", "c")}
    assert whole.dropping("b").dropped_gaps == ()
    assert graph(whole.dropping("log").keeping("b")) == graph(whole)
    with pytest.raises(UsageError):
        whole.dropping("a").dropping("c")
