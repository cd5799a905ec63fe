"""A plugin that works, and every way in which one can fail."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from tests.support.plugins import package, plugin_file
from tests.support.scripted_model import ROLES, calling, sound_finding

HANG = "import threading; threading.Event().wait(30)"
UNFINISHED = "import pydantic\nclass Table(pydantic.BaseModel): size: 'Missing' = None"


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def agents(*flags):
    listed = json.loads(command("agents", "--format", "json", *flags).stdout)["agents"]
    return {agent["id"]: agent for agent in listed}


@pytest.fixture
def site(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    return folder


def plugin_facts(run):
    return [fact for fact in run.report["evidence"] if fact["agent"] == "my-agent"]


def test_evidence_from_a_plugin_moves_the_verdict(investigate, telemetry, tmp_path):
    telemetry.service("api-service").service("mail")
    body = """
        def sweep(self, assignment):
            print("chatter")
            full = fact(service="API", signal="disk", abnormal=True, strength=60, during=9,
                        onset=assignment.scope.focus,
                        statement="disk full, token=hush-hush-1\\x1b[2J")
            return Finding(evidence=[full], calls=[Call("mail", "API")])
    """

    run = investigate("what broke?", *telemetry.flags(), "--plugin", plugin_file(tmp_path, body))

    assert (run.report["verdict"], run.cause) == ("incident", ("api-service", "disk"))
    assert plugin_facts(run)[0]["statement"] == "disk full, token=[masked]"
    assert "chatter" in run.err


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        ({"top": "import no_such_module"}, "failed to import: ModuleNotFoundError"),
        ({"top": "raise SystemExit(3)"}, "failed to import: SystemExit"),
        ({"top": "def broken(:"}, "failed to import: SyntaxError"),
        ({"top": HANG}, "did not import within 2 s"),
        ({"top": "Agent = object"}, "defines no subclass"),
        ({"id_": "log-agent"}, "id is taken by opsagent"),
        ({"id_": "report-agent"}, "id is taken by opsagent itself"),
        ({"id_": "My Agent"}, "needs a short id"),
        ({"body": "description = None"}, "needs a description"),
        ({"body": "settings = {'loki': ServerSettings}"}, "table loki is taken"),
        ({"body": "settings = {'mine': Record}"}, "needs a default"),
        ({"top": UNFINISHED, "body": "settings = {'mine': Table}"}, "not fully defined"),
        ({"body": "settings = 7"}, "failed to import"),
        ({"body": "def __init__(self): pass"}, "failed to start: TypeError"),
        ({"body": f"def unavailable(self): {HANG}"}, "did not start within 2 s"),
        ({"body": "def unavailable(self): return False"}, "neither a reason nor None"),
        ({"body": "reads = classmethod(lambda cls, file: 1 / 0)"}, "failed to recognise a file"),
        ({"body": "def sweep(self, a): 1 / 0"}, "ZeroDivisionError"),
        ({"body": "def sweep(self, a): raise SystemExit"}, "SystemExit"),
        ({"body": f"def sweep(self, a): {HANG}"}, "did not finish within 2 s"),
        ({"body": "def sweep(self, a): return [1]"}, "gave list, not a Finding"),
        ({"body": "def sweep(self, a): return Finding.model_construct(evidence=[1])"}, "not valid"),
        *(
            ({"body": f"def sweep(self, a): return Finding(evidence=[fact({fields})])"}, expected)
            for fields, expected in [
                ("onset=1.7e12", "Unix seconds"),
                ("strength=-50, abnormal=True, signal='errors'", "negative strength"),
                ("onset=a.scope.end + 999, abnormal=True, signal='errors'", "outside the window"),
                ("query=''", "needs a service, a statement and a query"),
                ("during=float('nan')", "finite number"),
            ]
        ),
    ],
)
def test_a_bad_plugin_is_named_and_the_run_goes_on(failing_api, tmp_path, plugin, expected):
    run = failing_api("--plugin", plugin_file(tmp_path, **plugin), "--timeout", 2)

    assert (run.code, run.cause, run.report["degraded"]) == (0, ("api", "errors"), True)
    assert expected in run.gaps
    assert expected in run.err


def test_with_no_agent_left_each_says_why(failing_api, home):
    (home / "config.toml").write_text('disabled_agents = ["metric-agent", "log-agent"]\n')

    run = failing_api()

    assert (run.code, "No agent can run" in run.err) == (2, True)
    assert "metric-agent is switched off" in run.err


def test_a_file_that_only_adds_to_others_is_named(investigate, tmp_path):
    (changes := tmp_path / "changes.csv").write_text("time,service\n1770724800,api\n")

    run = investigate("what broke?", "--from", changes)

    assert (run.code, "changes.csv alone cannot show" in run.err) == (2, True)


def test_a_missing_file_is_wrong_usage(failing_api):
    run = failing_api("--plugin", "absent.py")

    assert (run.code, "Cannot read absent.py" in run.err) == (2, True)


def test_an_installed_plugin_runs_and_is_listed(failing_api, site):
    plugin_file(site, name="acme_mood.py")
    package(site, "acme_mood")

    assert plugin_facts(failing_api())[0]["statement"] == "mood is fine"
    assert agents()["my-agent"]["origin"] == "acme_mood 1.2"


def test_a_broken_package_costs_neither_its_settings_nor_health(investigate, telemetry, site, home):
    plugin_file(site, top="import no_such_module", name="acme_broken.py")
    package(site, "acme_broken")
    (home / "config.toml").write_text("[acme]\nkey = 1\n")
    (home / ".env").write_text("OPSAGENT_ACME_KEY=2\n")
    flags = telemetry.service("api").flags()

    run = investigate("is api ok?", *flags)

    assert (run.report["verdict"], run.report["degraded"]) == ("healthy", False)
    assert "acme_broken (acme_broken 1.2) was left out" in run.err
    assert agents()["acme_broken"]["state"] == "broken"
    assert "acme_broken (acme_broken 1.2) is broken" in command("doctor").stdout
    (home / "config.toml").write_text('disabled_agents = ["acme_broken"]\n')
    assert "left out" not in investigate("is api ok?", *flags).err


@pytest.mark.parametrize(
    "start",
    [
        ["-m", "opsagent", "agents"],
        ["-c", "import opsagent; print(opsagent.investigate('what broke?', demo=True).tasks)"],
    ],
)
def test_nothing_is_loaded_from_the_current_folder(home, start):
    plugin_file(home, top="open('ran', 'w')", name="lurker.py")
    package(home, "lurker")

    done = subprocess.run([sys.executable, *start], capture_output=True, text=True, check=True)

    assert "log-agent" in done.stdout
    assert not (home / "ran").exists()


def test_agents_says_why_each_is_off(monkeypatch):
    monkeypatch.setenv("OPSAGENT_DISABLED_AGENTS", '["change-agent"]')

    listed = agents("--loki", "http://127.0.0.1:9")

    assert [(id_, agent["state"]) for id_, agent in listed.items()] == [
        ("log-agent", "on"),
        ("metric-agent", "off"),
        ("change-agent", "off"),
        ("kubernetes-agent", "off"),
        ("trace-agent", "off"),
    ]
    assert "--prometheus" in listed["metric-agent"]["reason"]
    assert "disabled_agents" in listed["change-agent"]["reason"]
    assert "query_metric" in listed["metric-agent"]["tools"]
    assert "search_logs" in command("agents").stdout


def test_a_misspelt_agent_is_not_left_on(failing_api, monkeypatch):
    monkeypatch.setenv("OPSAGENT_DISABLED_AGENTS", '["trace-agnet"]')

    assert "Did you mean trace-agent?" in failing_api().err


def test_doctor_shows_a_plugins_check(tmp_path):
    body = """
        def check(self, scope, context):
            yield Check(Subject.MODEL, Status.WARNING, "Low on password=hunter22", "Top it up.")
    """

    shown = command("doctor", "--plugin", plugin_file(tmp_path, body), "--format", "json").stdout

    warnings = [check for check in json.loads(shown)["checks"] if check["status"] == "warning"]
    assert [(check["subject"], check["text"]) for check in warnings] == [
        ("agents", "Low on password=[masked]")
    ]


def test_a_model_gets_its_prompt_tools_and_skills(failing_api, model, tmp_path, monkeypatch):
    (skill := tmp_path / "know-how" / "moods").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nagents: my-agent\nkeywords: broke\n---\nMoods pass.")
    body = """
        skills = Path(__file__).with_name("know-how")

        def instructions(self):
            return "You read moods."

        def tools(self, lead):
            def ask(asked):
                found = fact(service=lead.service(asked.service), query="closer()")
                return ToolResult([found], ["secret=hush-hush-1"])
            return [Tool("ask_mood", "A closer look.", OfService, ask)]
    """
    monkeypatch.setitem(ROLES, "You read moods", "my-agent")
    model.script("my-agent", calling("ask_mood", service="api"), sound_finding)

    run = failing_api("--plugin", plugin_file(tmp_path, body, "from pathlib import Path"))

    first, second = model.asked("my-agent")
    assert (first.tools, "Moods pass." in first.text) == ({"ask_mood"}, True)
    assert "secret=[masked]" in second.results[0]
    assert [fact["tool"] for fact in plugin_facts(run)] == [None, "ask_mood"]
