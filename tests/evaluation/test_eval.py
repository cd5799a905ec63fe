import json
import os
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from tests.support.plugins import plugin_file
from tests.support.stand_ins import serving
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, ONSET


def rows(run):
    return {case["case"]: case for case in run.report["cases"]}


def test_it_scores_overall_and_by_folder(evaluate, add_case, cases):
    add_case("old/hit", fault="errors", onset=ONSET - 600, ask_at=ONSET)
    add_case("old/wrong", "mail")
    add_case("new/quiet", None, calm=True)
    add_case("new/alarm", None)

    run = evaluate(cases, cases / "old", cases / "new/quiet/case.json", "--jobs", 2)

    assert (run.code, run.report["schema_version"], run.report["model"]) == (0, 1, None)
    assert {name: row["miss"] for name, row in rows(run).items()} == {
        "new/alarm": "false-alarm",
        "new/quiet": None,
        "old/hit": None,
        "old/wrong": "wrong-service",
    }
    overall, (new, old) = run.report["overall"], run.report["folders"]
    assert overall["right"] == {"count": 2, "of": 4}
    assert overall["kind_right"] == {"count": 1, "of": 1}
    assert rows(run)["old/hit"]["onset_error_seconds"] == pytest.approx(600, abs=60)
    assert (old["folder"], old["first"]) == ("old", {"count": 1, "of": 2})
    assert (new["folder"], new["false_alarms"]) == ("new", {"count": 1, "of": 2})
    assert "[4/4] " in run.err


@pytest.mark.parametrize("when", ["exact", "vague", "none"])
def test_a_recording_needs_only_the_answer(evaluate, investigate, cases, when):
    folder = cases / "pool"
    investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, "--record", folder)
    (folder / "case.json").write_text('{"root_cause_service": "order-service"}')
    before = {file: file.read_bytes() for file in folder.iterdir()}

    (row,) = evaluate(folder, "--when", when).report["cases"]

    assert (row["miss"], row["question"], row["degraded"]) == (None, DEMO_QUESTION, False)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_recording_with_no_answer_is_pointed_out(evaluate, add_case, cases):
    add_case("one")
    (cases / "new").mkdir()
    (cases / "new/opsagent-recording.json").touch()

    assert "new: a recording with no case.json" in evaluate(cases).err


def test_an_investigation_passes_over_the_answer(investigate, add_case):
    folder = add_case("one", "the-answer", time="2026-02-10T12:00:00Z", line="ERROR the-answer")
    (folder / "case.json~").write_text("{}")

    run = investigate("what broke?", "--from", folder)

    assert run.cause == ("api", "errors")
    assert "the-answer" not in run.out
    assert "case.json" not in run.out


def test_a_model_is_counted_and_never_told_the_answer(evaluate, add_case, cases, model):
    add_case("named-after-it", "the-answer", fault="the-fault")

    without = evaluate(cases, "--no-model").report
    assert (without["model"], model.requests) == (None, [])
    scores = evaluate(cases).report

    assert scores["model"] == "scripted"
    assert scores["overall"]["model_calls"] == len(model.requests) > 0
    assert scores["overall"]["prompt_tokens"] == 100 * len(model.requests)
    for secret in (b"the-answer", b"the-fault", b"named-after-it", b"case.json"):
        assert not any(secret in asked.raw for asked in model.requests)


def test_neither_live_sources_nor_an_unnamed_model_are_asked(evaluate, add_case, monkeypatch):
    asked = []
    with serving(lambda http: asked.append(http.answer(500, {}))) as url:
        for name in ("OPSAGENT_PROMETHEUS_URL", "OPSAGENT_LOKI_URL", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("OPENAI_API_KEY", "lying-about")
        run = evaluate(add_case("one"))

    assert (rows(run)["one"]["miss"], asked) == (None, [])


def test_bad_cases_are_misses_and_the_rest_go_on(evaluate, add_case, cases):
    (add_case("a-json") / "case.json").write_text("{")
    add_case("b-key", None, ask_at="noon")
    (add_case("c-data") / "metrics.csv").write_bytes(b"\x1f\x8b damaged")
    add_case("d-topic", question="write me a poem")
    add_case("e-good")

    run = evaluate(cases)

    assert run.code == 0
    assert [row["miss"] for row in rows(run).values()] == [*["no-report"] * 4, None]
    assert run.report["overall"]["first"] == {"count": 1, "of": 4}
    assert run.report["overall"]["called_healthy"] == {"count": 0, "of": 1}
    for text in ('b-key/case.json: "ask_at"', "c-data/metrics.csv", 'case.json: "question"'):
        assert text in run.err
    assert evaluate(cases / "a-json").code == 3


def test_a_process_that_dies_costs_one_case(evaluate, add_case, cases, tmp_path):
    body = f"""
    def sweep(self, assignment):
        print("noise")
        if not os.path.exists(mark := {str(tmp_path / "died")!r}):
            os.mkdir(mark)
            os._exit(9)
        return Finding(evidence=[fact()])
    """
    add_case("one")
    add_case("two")

    found = rows(evaluate(cases, "--plugin", plugin_file(tmp_path, body, "import os")))

    assert "exited with 9" in found["one"]["error"]
    assert found["two"]["miss"] is None


@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize(("sent", "code"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_no_process_outlives_the_command(add_case, tmp_path, sent, code):
    body = """
    def sweep(self, assignment):
        print("sweeping", flush=True)
        time.sleep(600)
    """
    plugin = plugin_file(tmp_path, body, "import time")
    words = ["eval", add_case("one"), "--plugin", plugin, "--timeout", "600"]
    with subprocess.Popen(
        [sys.executable, "-m", "opsagent", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert command.stderr.readline() == b"sweeping\n"
        command.send_signal(getattr(signal, sent))
        out, err = command.communicate(timeout=60)  # a worker that lived would hold stderr open

    assert (command.returncode, out) == (code, b"")
    assert err == (b"Interrupted.\n" if code == 130 else b"")


def test_the_gate_counts_cases_that_are_right(evaluate, add_case, cases):
    add_case("one")
    add_case("two", None)

    assert evaluate(cases, "--fail-under", 50).code == 0
    failed = evaluate(cases, "--fail-under", 51)
    assert (failed.code, len(failed.report["cases"])) == (1, 2)
    assert "Right in 1 of 2" in failed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["."], "There is no case.json"),
        (["absent"], "Cannot read absent"),
        (["https://me:hunter2@example.com"], "not an address"),
        ([".", "--jobs", "0"], "--jobs"),
        ([".", "--fail-under", "0.8"], "percentage"),
        ([".", "--fail-under", "nan"], "percentage"),
        ([".", "--plugin", "absent.py"], "absent.py"),
    ],
)
def test_wrong_usage(evaluate, words, message):
    run = evaluate(*words)

    assert (run.code, run.out) == (2, "")
    assert message in run.err
    assert "hunter2" not in run.err


def test_output_goes_to_a_file_but_not_into_a_case(evaluate, add_case, tmp_path):
    folder = add_case("one")

    assert evaluate(folder, "--output", tmp_path / "scores.json").out == ""
    assert json.loads((tmp_path / "scores.json").read_text())["cases"][0]["rank"] == 1
    assert evaluate(folder, "--output", folder / "scores.json").code == 2
    assert not (folder / "scores.json").exists()
    unwritten = evaluate(folder, "--output", tmp_path / "absent/scores.json")
    assert (unwritten.code, len(unwritten.report["cases"])) == (4, 1)


def test_links_are_followed_once(evaluate, add_case, cases, tmp_path):
    folder = add_case("one")
    (chosen := tmp_path / "chosen").mkdir()
    for name, target in {"first": folder, "loop": chosen, "second": folder}.items():
        (chosen / name).symlink_to(target)

    assert list(rows(evaluate(chosen))) == ["first"]


def test_hostile_text_stays_text(evaluate, add_case, cases):
    add_case("[red]a\x1b[2J\nb/c", "[bold]x\x1b]0;title\x07:smile:", fault="password=hunter2")
    add_case("plain/d", None, onset="\x1b[2J\u202e[/]")

    run = evaluate(cases, "--format", "terminal")

    assert "[red]a b/c" in run.out
    assert "[bold]x:smile:" in run.out
    for text in ("\x1b", "\u202e", "hunter2"):
        assert text not in run.out + run.err


@pytest.mark.parametrize(("name", "is_json"), [("scores.json", True), ("scores.txt", False)])
def test_with_no_format_the_files_ending_chooses(add_case, home, name, is_json):
    CliRunner().invoke(app, ["eval", str(add_case("one")), "--jobs", "1", "--output", name])

    assert (home / name).read_text().startswith("{") is is_json
