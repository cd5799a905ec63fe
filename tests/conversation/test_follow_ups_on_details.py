"""With no model, follow-ups about whom an incident hit, and what was logged before it."""

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app


@pytest.fixture
def answer(telemetry):
    telemetry.service("checkout", error_ratio=0.2)
    telemetry.log("checkout", "INFO ok tenant=bolt", 20)
    telemetry.log("checkout", "ERROR no tax tenant=Acme status=500", 9, since=0)
    telemetry.log("checkout", "ERROR no tax tenant=bolt status=500", 1, since=0)

    def ask(question):
        flags = (*telemetry.flags()[:2], "--now", int(telemetry.end), "--tz", "UTC", "--no-model")
        typed = f"why is checkout failing at 12:00?\n{question}\n"
        run = CliRunner().invoke(app, ["chat", *map(str, flags)], typed, catch_exceptions=False)
        return " ".join(run.stdout.rpartition(question)[2].split())

    return ask


@pytest.mark.parametrize("question", ["how many 500s?", "how many 503 errors were there?"])
def test_a_server_error_is_counted_with_all_failures(answer, question):
    text = answer(question)

    assert "checkout, failed requests: " in text
    assert "This counts all failures" in text


@pytest.mark.parametrize("whom", ["Acme", "tenant Acme"])
def test_failures_are_counted_for_a_value_in_the_error_lines(answer, whom):
    assert "270 of 300 error lines have that text" in answer(f"how many failed for {whom}?")


def test_a_word_that_no_error_line_has_is_still_asked_about(answer):
    assert 'No service called "billing"' in answer("how many failed for billing?")


@pytest.mark.parametrize(
    "question",
    [
        "what did it log just before?",
        "anything in the logs before it broke?",
        "之前打印了什么日志？",
    ],
)
def test_what_was_logged_before_is_the_rare_line(answer, telemetry, question):
    telemetry.log("checkout", "INFO feature flag tax_v2 switched on", 1, since=-60, until=0)

    assert 'not otherwise, this was logged: - checkout: "feature flag tax_v2' in answer(question)


def test_with_no_rare_line_it_says_how_to_read_the_others(answer):
    how = answer("what did it log just before?").partition("ask: ")[2].partition(" From ")[0]

    assert "The last 20:" in answer(how)
