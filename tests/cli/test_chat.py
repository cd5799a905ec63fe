import json
import queue

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.conversation import investigator
from tests.support.scripted_model import plan
from tests.support.stand_ins import serving
from tests.support.talking import NOW
from tests.support.terminal import PROMPT, terminal

DEMO = ("--demo", "--now", NOW)
LAST_NIGHT = "why was order-service slow last night?"
UP, LEFT, BACKSPACE, CTRL_A, CTRL_C, CTRL_D, CTRL_K = "\x1b[A", "\x1b[D", *"\x7f\x01\x03\x04\x0b"


def piped(lines, *flags):
    return CliRunner().invoke(app, ["chat", *DEMO, *flags], input=lines, catch_exceptions=False)


def questions_in(audit):
    events = map(json.loads, audit.read_text().splitlines())
    return [event["question"] for event in events if event["event"] == "question_asked"]


def test_a_chat_in_a_terminal_edits_lines_and_recalls_them(tmp_path):
    with terminal("chat", *DEMO, "--audit", str(audit := tmp_path / "audit")) as chat:
        chat.until(PROMPT)
        assert "/reset" in chat.enter("/he\t")
        assert "INCIDENT" in chat.enter(f"{LAST_NIGHT[4:]}{CTRL_A}why ")
        assert "Measured:" in chat.enter(f"你为什么这么错认为{LEFT}{LEFT}{BACKSPACE}")
        chat.enter("show E1")
        assert "E2 order-service" in chat.enter(f"{UP}{BACKSPACE}2")
        chat.enter("show E3 password=hunter2hunter2")
        chat.type(UP)
        assert "hunter2" not in chat.until("[masked]")
        chat.type(f"{CTRL_A}{CTRL_K}half a line")
        chat.until("line")
        chat.interrupt_the_prompt()
        assert "order-service, connection-pool" in chat.enter("/scope")
        chat.type(CTRL_D)
        assert chat.process.wait(60) == 0
    assert questions_in(audit)[:4] == [LAST_NIGHT, "你为什么这么认为", "show E1", "show E2"]


@pytest.mark.parametrize("hanging", ["prometheus", "You route", "You plan", "You are the log"])
def test_ctrl_c_hangs_up_on_the_server_and_the_chat_goes_on(hanging, monkeypatch, home):
    arrived, hung_up = queue.Queue(), queue.Queue()

    def respond(request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        if hanging != "prometheus" and hanging not in body:
            content = json.dumps(plan("log-agent")) if "You plan" in body else "no JSON"
            request.answer(200, {"choices": [{"message": {"content": content}}]})
            return
        arrived.put(request.path)
        try:
            request.rfile.read()
        finally:
            hung_up.put(request.path)

    with serving(respond) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        flags = ("--prometheus", url) if hanging == "prometheus" else (*DEMO, "--model", "m")
        with terminal("chat", *flags, "--timeout", "900") as chat:
            chat.until(PROMPT)
            chat.type(f"{LAST_NIGHT}\r")
            arrived.get(timeout=90)
            chat.type(CTRL_C)
            chat.until("Interrupted.")
            chat.until(PROMPT)
            hung_up.get(timeout=60)
            assert '"Then"   not set' in chat.enter("/scope")
            assert "no report" in chat.enter("show E1")
            assert arrived.qsize() == hung_up.qsize()  # less the one that was taken from each
            chat.type("/quit\r")
            assert chat.process.wait(60) == 0
    listed = CliRunner().invoke(app, ["history", "list"])
    assert listed.exit_code == 0
    assert "INC-" not in listed.stdout


def test_piped_questions_give_a_line_of_json_each():
    result = piped(f"{LAST_NIGHT}\n\n/help\r\nshow E1\n/reset\nshow E1", "--format", "json")
    first, shown, forgotten = map(json.loads, result.stdout.splitlines())
    assert (first["route"], first["hops"], first["skills"]) == (["investigator"], 1, [])
    assert [one["id"] for one in shown["citations"]] == ["E1"]
    assert "no report" in forgotten["answer"]
    assert result.exit_code == 0


def test_verbose_is_switched_and_quit_ends():
    out = piped("show E1\n/verbose\nshow E2\n/quit\nshow E3\n").stdout
    assert out.count("route: investigator · 1 hop") == 1
    assert out.index("> show E2") < out.index("route:")
    assert "E3" not in out


@pytest.mark.parametrize("line", [b"/nonsense", b"x" * 5000])
def test_a_bad_line_does_not_end_the_chat(line):
    result = piped(line + b"\nshow E1 \xff\n")
    assert "Error:" in result.stderr
    assert "no report" in result.stdout
    assert result.exit_code == 2


def test_nor_does_a_fault_in_a_role(monkeypatch):
    monkeypatch.setattr(investigator, "respond", lambda turn: 1 / 0)
    result = piped("show E1\n/scope\n")
    assert "ZeroDivisionError" in result.stderr
    assert "Zone     UTC" in result.stdout
    assert result.exit_code == 70


def test_questions_about_a_report_reach_the_investigator():
    asked = [
        "what should I do?",
        "我该怎么办？",
        "会不会是内存？",
        "how sure are you?",
        "what changed?",
    ]
    out = piped("\n".join([LAST_NIGHT, *asked]), "--format", "json").stdout
    answers = [json.loads(line) for line in out.splitlines()[1:]]
    assert [(one["route"], one["usage"]["queries"]) for one in answers] == [
        (["investigator"], 0)
    ] * 5
