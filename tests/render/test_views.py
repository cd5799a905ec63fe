import io
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.domain.evidence import Alert, Curve
from opsagent.domain.report import Moment
from opsagent.render.markdown import as_markdown
from opsagent.render.shared import citation, sparkline
from opsagent.render.terminal import as_text
from tests.render.html.reports import SCOPE, report_of
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION

DEMO = (DEMO_QUESTION, "--demo", *DEMO_FLAGS)
MARKUP = "[/] [bold]b[/bold] <img src=x> ![i](http://x.test/i) | ``` **s** :smile:"
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e"
SECRETS = ["hunter" + "2222", "ann@example.com", "4111 1111 1111 1111", "CUST-" + "77123"]


def test_the_essentials_fit_one_screen_in_order(investigate):
    out = investigate(*DEMO, "--format", "terminal").out

    lines = out.splitlines()
    assert len(lines) < 40
    assert max(map(cell_len, lines)) <= 100
    assert "order-service ran out of connections at 22:03" in lines[1]
    assert "21:45–22:30 CET (Europe/Berlin)" in lines[4]
    assert lines[5] == "Checked errors, latency, traffic, saturation and logs of order-service"
    assert "Simulated data" in lines[6]
    headings = re.findall(r"^(Impact|Timeline|Evidence|Inferred|Ruled out|Do) ", out, re.MULTILINE)
    assert headings == ["Impact", "Timeline", "Evidence", "Inferred", "Ruled out", "Do"]
    assert "Load: CPU and traffic stayed normal." in out
    assert "\x1b" not in out


def test_alerts_leave_room_for_the_evidence():
    out = CliRunner().invoke(app, ["alerts", "HighLatency", "--demo", *DEMO_FLAGS]).stdout

    timeline = out.partition("Timeline")[2].partition("Evidence")[0].rstrip()
    assert len(out.splitlines()) < 40
    assert len(re.findall(r"E\d+ [▁-█]", out)) >= 2
    assert "alert HighLatency fired" in timeline
    assert timeline.endswith("(+3 earlier)")


def test_a_cut_timeline_keeps_the_row_of_the_alert_that_was_asked_about():
    times = [SCOPE.start + 600 * n for n in range(8)]
    moments = [Moment(time=t, text=f"Slow on s{n}", alert="Slow") for n, t in enumerate(times)]
    asked = Alert(name="Slow", started=times[5] + 30)
    report = report_of().model_copy(update={"alerts": (asked,), "timeline": tuple(moments)})

    out = as_text(report, False, io.StringIO())

    assert ("Slow on s5" in out, "Slow on s4" in out) == (True, False)


def test_a_wide_outage_fits_one_screen_too(investigate, telemetry):
    for number in range(9):
        name = f"checkout-backend-{number}"
        telemetry.service(name, since=number * 120, latency_p99_seconds=2, error_ratio=0.2)
        telemetry.log(name, "INFO ok", 2).log(name, "ERROR " + "long words " * 30, 9, since=0)

    out = investigate("what broke?", *telemetry.flags(), "--format", "terminal").out

    assert len(out.splitlines()) < 40
    assert " more" in out


def test_nothing_is_lost_at_80_columns(investigate, monkeypatch):
    def words(out):
        return re.sub(r"[▁-█]+|in [\d.]+ s", "", out).split()

    wide = investigate(*DEMO, "--format", "terminal").out
    monkeypatch.setenv("COLUMNS", "80")
    narrow = investigate(*DEMO, "--format", "terminal").out

    assert max(map(cell_len, narrow.splitlines())) <= 80
    assert words(narrow) == words(wide)


@pytest.mark.parametrize("view", [("--format", "terminal", "-v"), ("--format", "markdown")])
def test_every_query_is_shown_whole(investigate, view):
    evidence, out = investigate(*DEMO).report["evidence"], investigate(*DEMO, *view).out

    assert max(len(fact["query"]) for fact in evidence) > 100
    assert all(fact["query"] in out for fact in evidence)


def on_a_terminal(**env):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "opsagent", "investigate", *DEMO]
    env = os.environ | {"TERM": "xterm-256color"} | env
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown.decode()


def test_a_terminal_gets_live_progress_and_colour_unless_no_color_is_set():
    colour = re.compile(r"\x1b\[(\d+;)*[34][1-7](;\d+)*m")

    shown = on_a_terminal()

    assert "metric-agent" in shown.partition("INCIDENT")[0]
    assert colour.search(shown)
    assert not colour.search(on_a_terminal(NO_COLOR="1"))


def test_an_ascii_terminal_gets_ascii_sparklines():
    assert re.search(r"E1\S* \S*_{5,}", on_a_terminal(PYTHONIOENCODING="ascii"))


@pytest.fixture
def hostile(investigate, telemetry, home):
    (home / "config.toml").write_text("mask = ['CUST-\\d+']")
    leak = "password={} mail {} card {} of {}".format(*SECRETS)
    service = f"[red]<b>api{ESCAPES[:4]}"
    telemetry.service(service, error_ratio=0.3).log(service, "INFO ok", 5)
    telemetry.log(service, f"ERROR {MARKUP}{ESCAPES}", 30, since=0)
    telemetry.log(service, f"ERROR login {leak}", 30, since=0)
    question = f"what broke? {MARKUP} {ESCAPES} {leak}\n# Heading"
    return lambda *view: investigate(question, *telemetry.flags(), *view)


@pytest.mark.parametrize("dry_run", [(), ("--dry-run",)])
@pytest.mark.parametrize("view", ["terminal", "json", "markdown"])
def test_no_secret_or_escape_sequence_gets_out(hostile, view, dry_run):
    run = hostile("--format", view, "-v", *dry_run)

    shown = run.out + run.err
    assert "masked" in shown
    assert not [text for text in (*SECRETS, "\x1b", "\x9b", "\u202e") if text in shown]
    assert view != "json" or "\\x1b" not in repr(run.report)


def test_markup_stays_text_in_the_terminal(hostile):
    out = hostile("--format", "terminal", "-v").out

    assert "[red]<b>api" in out
    assert MARKUP in " ".join(out.split())


def test_markup_stays_text_in_markdown(hostile):
    html = MarkdownIt("commonmark").enable("table").render(hostile("--format", "markdown").out)

    assert set(re.findall(r"<(\w+)", html)) == {
        *("h1", "h2", "p", "ul", "li", "strong", "pre", "code"),
        *("table", "thead", "tbody", "tr", "th", "td"),
    }
    assert html.count("<h1>") == 1
    assert "<strong>s</strong>" not in html
    assert "| ``` **s** :smile:&quot; is new" in html


def test_a_sparkline_shows_a_step_and_a_hole_but_not_noise():
    def drawn(*values):
        return sparkline(Curve(start=0, end=1, values=values), 4)

    assert drawn(0, None, 8, 8) == "▁ ▇▇"
    assert drawn(100, 103, 98, 101) == "▃▃▃▃"


def test_runs_of_citations_are_joined():
    assert citation(["E7", "E1", "E2", "E5", "E6", "E10"]) == "E1, E2, E5–E7, E10"


def test_the_query_that_found_alerts_stands_once_with_the_others():
    alert = Alert(name="Slow", started=SCOPE.start, query="ALERTS{}")
    report = report_of().model_copy(update={"alerts": (alert, alert)})

    for view in (as_markdown(report), as_text(report, True, io.StringIO())):
        assert view.partition("Queries")[2].count("ALERTS{}") == 1
